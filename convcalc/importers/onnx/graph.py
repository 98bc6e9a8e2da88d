"""A model's nodes and tensors as plain data."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from convcalc.importers.onnx.problems import Malformed, TooLarge
from convcalc.spec.document import MOST_LAYERS

Array = NDArray[Any]

# Cells of this type take no memory, so weights that were not read can still be rearranged.
_UNREAD = np.dtype([])
_MOST_CELLS = 2**33

# By TensorProto.DataType: NumPy's type, and the field that lists the values when they are not raw.
TYPES = {
    1: ("<f4", "float_data"),
    2: ("u1", "int32_data"),
    3: ("i1", "int32_data"),
    6: ("<i4", "int32_data"),
    7: ("<i8", "int64_data"),
    9: ("?", "int32_data"),
    10: ("<f2", "int32_data"),
    11: ("<f8", "double_data"),
}
_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints"}


def unread(shape: Iterable[int]) -> Array:
    sizes = [int(size) for size in shape]
    if prod(sizes) > _MOST_CELLS:
        raise TooLarge("has a tensor of more than 2³³ values")
    return np.empty(sizes, _UNREAD)


def is_read(array: Array) -> bool:
    return bool(array.dtype != _UNREAD)


def text(value: str | bytes) -> str:
    """Protobuf hands over a string that is not UTF-8 as bytes."""
    return value if isinstance(value, str) else value.decode(errors="replace")


def metadata(message: Any) -> dict[str, str]:
    return {text(entry.key): text(entry.value) for entry in message.metadata_props}


def array_of(tensor: Any) -> Array:
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > 32:
        raise Malformed(f"has a tensor `{text(tensor.name)}` with an impossible shape")
    shape = unread(tensor.dims)
    if tensor.data_type not in TYPES:
        return shape
    dtype, listed = TYPES[tensor.data_type]
    if tensor.raw_data:
        values = np.frombuffer(tensor.raw_data, "u1")
    else:
        # A half-precision number is listed as its bits.
        values = np.array(getattr(tensor, listed)).astype("<u2" if dtype == "<f2" else dtype)
    if shape.size and not values.size:
        return shape
    if values.nbytes != shape.size * np.dtype(dtype).itemsize:
        raise Malformed(f"has a tensor `{text(tensor.name)}` whose data does not fill its shape")
    return values.view(dtype).reshape(shape.shape)


def _attribute(attribute: Any) -> Any:
    name = _ATTRIBUTE_FIELDS.get(attribute.type)
    value: Any = name and getattr(attribute, name)
    match name:
        case "s":
            return text(value)
        case "t":
            return array_of(value)
        case "floats" | "ints":
            return list(value)
    return value


@dataclass(eq=False)
class OnnxNode:
    op: str
    name: str
    inputs: list[str]
    """An optional input that is left out has an empty name."""
    outputs: list[str]
    attributes: dict[str, Any]
    metadata: dict[str, str] = field(default_factory=dict)
    position: int = 0

    @classmethod
    def of(cls, node: Any, position: int) -> "OnnxNode":
        domain = "" if node.domain in ("", "ai.onnx") else f"{text(node.domain)}."
        return cls(
            domain + text(node.op_type),
            text(node.name),
            list(map(text, node.input)),
            list(map(text, node.output)),
            {text(each.name): _attribute(each) for each in node.attribute},
            metadata(node),
            position,
        )

    @property
    def needs(self) -> list[str]:
        """Its inputs, and whatever the nodes of its branches read."""
        branches = (self.attributes.get(key) for key in ("then_branch", "else_branch"))
        inner = (node for branch in branches for node in getattr(branch, "node", ()))
        return [*filter(None, self.inputs), *(text(name) for node in inner for name in node.input)]

    def __str__(self) -> str:
        where = f"`{self.name}`" if self.name else f"number {self.position + 1}"
        return f"{self.op} node {where}"


class GraphInput(NamedTuple):
    name: str
    sizes: tuple[int | None, ...] | None
    """None for an open size, or for no shape at all."""
    type: int

    @classmethod
    def of(cls, value: Any) -> "GraphInput":
        tensor = value.type.tensor_type
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
        return cls(text(value.name), sizes if tensor.HasField("shape") else None, tensor.elem_type)


class OnnxGraph:
    """The nodes that lead to an output, in the order they run."""

    def __init__(self, model: Any) -> None:
        graph = model.graph
        versions = [each.version for each in model.opset_import if each.domain in ("", "ai.onnx")]
        if not (model.HasField("graph") and model.opset_import):
            raise Malformed("is cut short, or not an ONNX model: it lacks a graph or an opset")
        if not graph.output:
            raise Malformed("has no output")
        if len(graph.node) > MOST_LAYERS:
            raise TooLarge(f"has more than {MOST_LAYERS:,} nodes")
        self.opset: int = max(versions, default=1)
        self.is_from_pytorch: bool = model.producer_name == "pytorch"
        self.metadata = metadata(graph)
        self.tensors = {text(tensor.name): array_of(tensor) for tensor in graph.initializer}
        self.tensor_metadata = {
            value.name: metadata(value) for value in graph.value_info if value.name in self.tensors
        }
        self.outputs = [text(value.name) for value in graph.output]
        self.nodes = self._live([OnnxNode.of(node, at) for at, node in enumerate(graph.node)])
        self.writers = {name: node for node in self.nodes for name in node.outputs if name}
        self.readers: dict[str, list[OnnxNode]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.needs):
                self.readers[name].append(node)
        self._output_names = set(self.outputs)
        self.inputs = [
            found
            for found in map(GraphInput.of, graph.input)
            if found.name not in self.tensors and self.is_used(found.name)
        ]
        self._check_order()

    def _live(self, nodes: list[OnnxNode]) -> list[OnnxNode]:
        writers = {name: node for node in nodes for name in node.outputs if name}
        live: set[OnnxNode] = set()
        needed = list(self.outputs)
        while needed:
            if (node := writers.get(needed.pop())) and node not in live:
                live.add(node)
                needed += node.needs
        return [node for node in nodes if node in live]

    def _check_order(self) -> None:
        given = {*self.tensors, *(each.name for each in self.inputs)}
        for node in self.nodes:
            for name in filter(None, node.inputs):
                if name not in given:
                    raise Malformed(
                        f"has a {node} that reads `{name}`, which no earlier node gives"
                    )
            for name in filter(None, node.outputs):
                if name in given:
                    raise Malformed(f"has a {node} that gives `{name}` a second value")
                given.add(name)
        for name in self.outputs:
            if name not in given:
                raise Malformed(f"has an output `{name}` that no node gives")

    def is_output(self, name: str) -> bool:
        return name in self._output_names

    def is_used(self, name: str) -> bool:
        return bool(self.readers[name]) or self.is_output(name)

    def only_reader(self, name: str) -> OnnxNode | None:
        """The one node that reads the values, if nothing else sees more than their shape."""
        readers = (node for node in self.readers[name] if node.op != "Shape")
        first, second = next(readers, None), next(readers, None)
        return None if second or self.is_output(name) else first
