"""A model's nodes as plain data, in the order in which they run."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError
from pathlib import Path
from typing import Any, NamedTuple

from convcalc.core.layers.values import DTYPE_BITS
from convcalc.core.spec.document import MOST_LAYERS
from convcalc.importers.builder import running_order
from convcalc.importers.onnx import file
from convcalc.importers.onnx.file import FLOAT, Array, Malformed, dtype_name, no_values, text

COPIES = ("Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear")
RESHAPES = ("Reshape", "Flatten", "Squeeze", "Unsqueeze")
MOVES = (*COPIES, *RESHAPES, "Transpose")
SPLITS = ("Split", "SplitAt")
RECURRENT = ("RNN", "GRU", "LSTM")
WEIGHT_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
KERNEL_OPS = (*WEIGHT_LAYERS, *RECURRENT)

# Each type of attribute, by its number, has its value in another field.
_ATTRIBUTE_READERS: dict[int, Callable[[Any], Any]] = {
    1: lambda attribute: attribute.f,
    2: lambda attribute: attribute.i,
    3: lambda attribute: text(attribute.s),
    4: lambda attribute: file.array_of(attribute.t),
    5: lambda attribute: attribute.g,
    6: lambda attribute: list(attribute.floats),
    7: lambda attribute: list(attribute.ints),
    8: lambda attribute: list(map(text, attribute.strings)),
    11: lambda attribute: no_values(attribute.sparse_tensor.dims),
}
_INT64, _UINT8 = 7, 2
_UNSIGNED_BY_BITS = {"2": 25, "4": 21, "8": _UINT8}
# Each quantized operation maps to its plain form, and to the inputs that this form takes.
_QUANTIZED = {
    "QLinearConv": ("Conv", [0, 3, 8]),
    "QLinearMatMul": ("MatMul", [0, 3]),
    "QGemm": ("Gemm", [0, 3, 6]),
    "ConvInteger": ("Conv", [0, 1]),
    "MatMulInteger": ("MatMul", [0, 1]),
    "DynamicQuantizeLinear": ("Identity", [0]),
    "DynamicQuantizeLSTM": ("LSTM", [0, 1, 2, 3, 4, 5, 6, 7]),
    **{op: (op, [0, 1, 2]) for op in ("QuantizeLinear", "DequantizeLinear")},
    **{f"QLinear{op}": (op, [0, 3]) for op in ("Add", "Mul")},
    **{f"QLinear{op}": (op, [0]) for op in ("Sigmoid", "LeakyRelu", "Softmax")},
    **{f"QLinear{op}": (op, [0]) for op in ("AveragePool", "GlobalAveragePool")},
    "QLinearConcat": ("Concat", list(range(2, 3000, 3))),
}


def _attribute(attribute: Any) -> Any:
    read = _ATTRIBUTE_READERS.get(attribute.type)
    return read(attribute) if read else None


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
    message: Any = None
    """This is the NodeProto that the node was read from."""

    @classmethod
    def of(cls, node: Any, position: int) -> "OnnxNode":
        domain = "" if node.domain in ("", "ai.onnx") else f"{text(node.domain)}."
        op, name = domain + text(node.op_type), text(node.name)
        inputs, outputs = list(map(text, node.input)), list(map(text, node.output))
        attributes = {text(each.name): _attribute(each) for each in node.attribute}
        return cls(op, name, inputs, outputs, attributes, file.metadata(node), position, node)

    @property
    def is_rewritten(self) -> bool:
        return self.message is None or self.message.op_type != self.op.rpartition(".")[2]

    @property
    def stored_type(self) -> int:
        """Return the type of the value that a Constant or ConstantOfShape node gives."""
        for each in self.message.attribute:
            listed = _INT64 if each.name.startswith("value_int") else FLOAT
            return int(each.t.data_type or each.sparse_tensor.values.data_type or listed)
        return FLOAT

    @property
    def subgraphs(self) -> list[Any]:
        """Return the branches of an If, or the body of a loop."""
        return [value for value in self.attributes.values() if hasattr(value, "node")]

    @cached_property
    def inner_nodes(self) -> list["OnnxNode"]:
        return [OnnxNode.of(node, self.position) for each in self.subgraphs for node in each.node]

    @cached_property
    def needs(self) -> list[str]:
        """Return the names of its inputs, and of all that the nodes in its subgraphs read."""
        inner = (name for node in self.inner_nodes for name in node.needs)
        return [*filter(None, self.inputs), *inner]

    def __str__(self) -> str:
        where = f"`{self.name}`" if self.name else f"number {self.position + 1}"
        return f"{self.op} node {where}"


def in_running_order(nodes: list[OnnxNode], stored: Container[str]) -> list[OnnxNode]:
    """Sort the nodes so that each comes after those that it reads, keeping the file's order."""
    writers: dict[str, OnnxNode] = {}
    for node in nodes:
        for name in filter(None, node.outputs):
            if name in writers or name in stored:
                raise Malformed(f"has a {node} that gives `{name}` a second value")
            writers[name] = node
    try:
        needs = {node: [writers[name] for name in node.needs if name in writers] for node in nodes}
        nodes = running_order(needs)
    except CycleError as cycle:
        raise Malformed(f"has a {cycle.args[1][0]} in a cycle of nodes") from None
    for position, node in enumerate(nodes):
        node.position = position
    return nodes


def leading_to(outputs: Iterable[str], nodes: list[OnnxNode]) -> list[OnnxNode]:
    """Return the nodes that `outputs` depend on. `nodes` must be in running order."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            live.append(node)
            needed.update(node.needs)
    return live[::-1]


def dequantized(nodes: list[OnnxNode], stored: Container[str]) -> Iterator[OnnxNode]:
    """Yield the nodes as they were before quantization, without scales and zero points."""
    scales: set[str] = set()
    biases: set[str] = set()
    for node in nodes:
        if node.op == "DynamicQuantizeLinear":
            scales.update(node.outputs[1:2])
        if node.op == "Mul" and scales.intersection(node.inputs):
            # The input's scale is multiplied by the weights', and the integer result by that.
            others = [name for name in node.inputs if name not in scales]
            if all(name in stored for name in others):
                scales.update(node.outputs)
            else:
                yield replace(node, op="Identity", inputs=others)
        elif (node.op == "Div" and scales.intersection(node.inputs[1:])) or (
            node.op == "Floor" and biases.intersection(node.inputs)
        ):
            # A bias is rounded to that scale, to be added to the integers.
            biases.update(node.outputs)
            yield replace(node, op="Identity", inputs=node.inputs[:1])
        elif form := _QUANTIZED.get(node.op.removeprefix("com.microsoft.")):
            op, slots = form[0], [at for at in form[1] if at < len(node.inputs)]
            inputs = [node.inputs[at] for at in slots]
            for place, at in enumerate(slots):
                if op in ("Add", "Mul") and inputs[place] in stored:
                    # Its value may matter, and its scale and zero point come after it.
                    inputs[place] = f"{node.outputs[0]} {inputs[place]}"
                    sources, real = node.inputs[at : at + 3], [inputs[place]]
                    yield OnnxNode("DequantizeLinear", node.name, sources, real, {})
            yield replace(node, op=op, inputs=inputs)
        else:
            yield node


def _quantized_types(nodes: list[OnnxNode], types: Mapping[str, int]) -> dict[str, int]:
    """Return the integer type of each activation that is kept only in quantized form."""
    found: dict[str, int] = {}
    others = (node for node in nodes if not node.op.endswith(("QuantizeLinear", "Shape")))
    read_as_is = {name for node in others for name in node.needs}
    for node in nodes:
        x, _, zero_point, *_ = *node.inputs, "", "", ""
        integer = types.get(zero_point) or node.attributes.get("output_dtype") or _UINT8
        if node.op.endswith(("DequantizeLinear", "QLinearConv")):
            found.setdefault(x, integer)  # the model's input may be quantized already
        if node.op.removeprefix("com.microsoft.") == "QuantizeLinear":
            found |= dict.fromkeys({x} - read_as_is | {*node.outputs}, integer)
        elif not node.op.endswith(("DequantizeLinear", "Integer", "Cast", "Shape")):
            for name in found.keys() & node.inputs:
                found |= dict.fromkeys(node.outputs, found[name])
    return found


def without_sequences(nodes: list[OnnxNode]) -> Iterator[OnnxNode]:
    """Replace SplitToSequence and SequenceAt with a node of our own, SplitAt(x, sizes, index)."""
    splits = {name: node for node in nodes if node.op == "SplitToSequence" for name in node.outputs}
    for node in nodes:
        if node.op == "SequenceAt" and node.inputs and (split := splits.get(node.inputs[0])):
            inputs = [*split.inputs, "", ""][:2] + node.inputs[1:]
            yield replace(node, op="SplitAt", inputs=inputs, attributes=split.attributes)
        else:
            yield node


class GraphValue(NamedTuple):
    name: str
    sizes: tuple[int | None, ...] | None
    """An open size is None, and so is the whole shape if the file gives none."""
    type: int

    @classmethod
    def of(cls, value: Any, batch_name: str = "") -> "GraphValue":
        """Read a ValueInfoProto. An open size that is named `batch_name` becomes 1."""
        tensor = value.type.tensor_type
        sizes = tuple(
            max(axis.dim_value, 0) or (1 if axis.dim_param == batch_name != "" else None)
            for axis in tensor.shape.dim
        )
        return cls(text(value.name), sizes if tensor.HasField("shape") else None, tensor.elem_type)

    @property
    def is_fixed(self) -> bool:
        return self.sizes is not None and None not in self.sizes

    @property
    def shape(self) -> tuple[int, ...] | None:
        """Return the shape, or None if any size is open."""
        return no_values(size or 0 for size in self.sizes or ()).shape if self.is_fixed else None


class OnnxGraph:
    """A model's stored tensors and the nodes that lead to its outputs, in running order."""

    def __init__(self, model: Any, path: Path) -> None:
        self._large = file.LargeTensors(path)
        graph = self._message = model.graph
        if not (model.HasField("graph") and model.opset_import):
            raise Malformed("is cut short, or not an ONNX model: it lacks a graph or an opset")
        if not graph.output:
            raise Malformed("has no output")
        if len(graph.node) > MOST_LAYERS:
            raise file.TooLarge(f"has more than {MOST_LAYERS:,} nodes")
        self.opsets = {text(each.domain): int(each.version) for each in model.opset_import}
        self.opset = self.opsets.get("", self.opsets.get("ai.onnx", 1))
        self.producer = text(model.producer_name)
        self.metadata = file.metadata(graph)
        self.tensors = {text(tensor.name): file.array_of(tensor) for tensor in graph.initializer}
        self.types = {text(tensor.name): int(tensor.data_type) for tensor in graph.initializer}
        """This holds the ONNX type of each value, as far as the types are known."""
        for sparse in graph.sparse_initializer:
            self.tensors[text(sparse.values.name)] = no_values(max(size, 0) for size in sparse.dims)
            self.types[text(sparse.values.name)] = sparse.values.data_type
        stored = (value for value in graph.value_info if value.name in self.tensors)
        self.tensor_metadata = {value.name: file.metadata(value) for value in stored}
        self.outputs = dict.fromkeys(text(value.name) for value in graph.output)
        nodes = [OnnxNode.of(node, at) for at, node in enumerate(graph.node)]
        nodes = in_running_order(nodes, {*self.tensors, *(text(each.name) for each in graph.input)})
        self.quantized = _quantized_types(nodes, self.types)
        nodes = [*map(self._unpacked, nodes)]
        nodes = list(without_sequences(list(dequantized(nodes, self.tensors))))
        self.nodes = leading_to(self.outputs, nodes)
        # onnxruntime's quantizer puts its own name in place of the exporter's.
        self.is_from_pytorch = self.producer == "pytorch" or (
            self.producer == "onnx.quantize" and any(node.name[:1] == "/" for node in nodes)
        )
        self.writers = {name: node for node in self.nodes for name in node.outputs if name}
        self.readers: dict[str, list[OnnxNode]] = defaultdict(list)
        for node in self.nodes:
            for name in dict.fromkeys(node.needs):
                self.readers[name].append(node)
        inputs = (GraphValue.of(each) for each in graph.input)
        self.inputs = [x for x in inputs if x.name not in self.tensors and self.is_used(x.name)]
        self.types |= {each.name: each.type for each in self.inputs}
        self._check_names()

    def _unpacked(self, node: OnnxNode) -> OnnxNode:
        """Return a MatMulNBits node as a plain MatMul, and any other node as it is."""
        match node.op, node.inputs, node.attributes:
            case "com.microsoft.MatMulNBits", [x, packed, *rest], {"K": int(k), "N": int(n)}:
                if packed in self.tensors and not any(rest[3:]) and min(k, n) > 0:  # with no bias
                    self.tensors[packed] = no_values([k, n])
                    bits = str(node.attributes.get("bits", 4))
                    self.types[packed] = _UNSIGNED_BY_BITS.get(bits, FLOAT)
                    return replace(node, op="MatMul", inputs=[x, packed], attributes={})
        return node

    def _check_names(self) -> None:
        given = {*self.types, *self.writers}
        for node in self.nodes:
            for name in filter(None, node.inputs):
                if name not in given:
                    raise Malformed(f"has a {node} that reads `{name}`, which no node gives")
        for name in self.outputs:
            if name not in given:
                raise Malformed(f"has an output `{name}` that no node gives")

    @cached_property
    def declared(self) -> dict[str, GraphValue]:
        """Return the fixed shapes that the file records, or none if `--input` has other sizes."""
        graph = self._message
        first = next(each for each in graph.input if text(each.name) == self.inputs[0].name)
        batch_name = "".join(text(axis.dim_param) for axis in first.type.tensor_type.shape.dim[:1])
        values = (GraphValue.of(each, batch_name) for each in (*graph.output, *graph.value_info))
        return {value.name: value for value in values if value.is_fixed}

    @cached_property
    def _tensor_messages(self) -> dict[str, Any]:
        literals = (node for node in self.nodes if node.op == "Constant" and node.attributes)
        found = {node.outputs[0]: node.message.attribute[0].t for node in literals}
        return found | {text(tensor.name): tensor for tensor in self._message.initializer}

    def with_values(self, name: str, array: Array) -> Array:
        """Return a stored tensor with its values, however large, if they can be read."""
        tensor = None if file.has_values(array) else self._tensor_messages.get(name)
        raw = tensor and self._large.bytes_of(tensor)
        return file.array_of(tensor, raw) if raw else array

    @cached_property
    def precision(self) -> str:
        """Return the floating-point type that the model computes in: that of its largest weight."""
        names = sorted(self.tensors, key=lambda name: -self.tensors[name].size)
        dtypes = (self.dtype(name) for name in names if self.tensors[name].size > 1)
        return next((each for each in dtypes if "float" in each), "float32")

    def dtype(self, name: str) -> str:
        return dtype_name(self.types.get(name, FLOAT))

    def note_types(self, node: OnnxNode, outputs: list[str]) -> None:
        """Record the type of `outputs`, as the model had it before any quantization."""
        slot = 1 if node.op in ("CastLike", "Where") else 0
        source = node.inputs[slot] if node.inputs else ""
        kind = node.attributes.get("to") or self.types.get(source, FLOAT)
        if node.op in (*WEIGHT_LAYERS, "DequantizeLinear") and "float" not in dtype_name(kind):
            kind = FLOAT
        for name in outputs:
            self.types.setdefault(name, kind)

    def is_exact_cast(self, old: str, to: int) -> bool:
        """Return whether a cast keeps the values, at the precision that the model computes in."""
        new = dtype_name(to)
        if "float" in new:
            return new in (old, self.precision) or DTYPE_BITS[new] > DTYPE_BITS[self.precision]
        return old == new or ("int" in new and "float" not in old)

    def is_used(self, name: str) -> bool:
        return bool(self.readers[name]) or name in self.outputs

    def only_reader(self, name: str) -> OnnxNode | None:
        """Return the node that reads `name`, if there is only one. Shape nodes do not count."""
        readers = (node for node in self.readers[name] if node.op != "Shape")
        first, second = next(readers, None), next(readers, None)
        return None if second or name in self.outputs else first
