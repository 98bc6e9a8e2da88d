"""A graph's nodes, in the order they run, and in their plainest form."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from graphlib import CycleError
from typing import Any

from convcalc.importers.builder import running_order
from convcalc.importers.onnx.problems import Malformed
from convcalc.importers.onnx.tensors import FLOAT, INT64, array_of, metadata, text, unread

_ATTRIBUTE_FIELDS = {1: "f", 2: "i", 3: "s", 4: "t", 5: "g", 6: "floats", 7: "ints", 8: "strings"}
_SPARSE_TENSOR = 11
# What each quantized operation does, and which of its inputs are not scales or zero points.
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
    **{
        f"QLinear{op}": (op, [0])
        for op in ("Sigmoid", "LeakyRelu", "Softmax", "AveragePool", "GlobalAveragePool")
    },
    "QLinearConcat": ("Concat", list(range(2, 3000, 3))),
}


def _attribute(attribute: Any) -> Any:
    if attribute.type == _SPARSE_TENSOR:
        return unread(attribute.sparse_tensor.dims)
    name = _ATTRIBUTE_FIELDS.get(attribute.type)
    value: Any = name and getattr(attribute, name)
    match name:
        case "s":
            return text(value)
        case "t":
            return array_of(value)
        case "floats" | "ints":
            return list(value)
        case "strings":
            return list(map(text, value))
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
    message: Any = None
    """The NodeProto."""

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
            node,
        )

    @property
    def is_rewritten(self) -> bool:
        return self.message is None or self.message.op_type != self.op.rpartition(".")[2]

    @property
    def stored_type(self) -> int:
        """Of the value that a Constant or a ConstantOfShape gives."""
        for each in self.message.attribute:
            listed = INT64 if each.name.startswith("value_int") else FLOAT
            return int(each.t.data_type or each.sparse_tensor.values.data_type or listed)
        return FLOAT

    @property
    def subgraphs(self) -> list[Any]:
        """The branches of an If, or the body of a loop."""
        return [value for value in self.attributes.values() if hasattr(value, "node")]

    @cached_property
    def inner_nodes(self) -> list["OnnxNode"]:
        return [OnnxNode.of(node, self.position) for each in self.subgraphs for node in each.node]

    @cached_property
    def needs(self) -> list[str]:
        """Its inputs, and whatever the nodes inside it read."""
        inner = (name for node in self.inner_nodes for name in node.needs)
        return [*filter(None, self.inputs), *inner]

    def __str__(self) -> str:
        where = f"`{self.name}`" if self.name else f"number {self.position + 1}"
        return f"{self.op} node {where}"


def in_running_order(nodes: list[OnnxNode], stored: Container[str]) -> list[OnnxNode]:
    """Each after those that it reads, and otherwise as the file has them."""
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
    """`nodes` are in running order."""
    needed, live = set(outputs), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            live.append(node)
            needed.update(node.needs)
    return live[::-1]


def dequantized(nodes: list[OnnxNode], stored: Container[str]) -> Iterator[OnnxNode]:
    """The nodes of the model that was quantized. Scales and zero points are no part of it."""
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


def without_sequences(nodes: list[OnnxNode]) -> Iterator[OnnxNode]:
    """Taking one part of a SplitToSequence is a node of our own: SplitAt(x, sizes, index)."""
    splits = {name: node for node in nodes if node.op == "SplitToSequence" for name in node.outputs}
    for node in nodes:
        if node.op == "SequenceAt" and node.inputs and (split := splits.get(node.inputs[0])):
            inputs = [*split.inputs, "", ""][:2] + node.inputs[1:]
            yield replace(node, op="SplitAt", inputs=inputs, attributes=split.attributes)
        else:
            yield node
