"""`custom` rows, for the nodes that no layer says exactly."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from convcalc.importers.builder import custom_keys
from convcalc.importers.onnx.constants import Constant, NodeCall, settings_text
from convcalc.importers.onnx.evaluating import CELLWISE
from convcalc.importers.onnx.inference import inferred_shapes
from convcalc.importers.onnx.nodes import OnnxNode
from convcalc.importers.onnx.origins import Weight
from convcalc.importers.onnx.problems import Unfollowable, Unsupported
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.samples import OneSample, batch_view
from convcalc.importers.onnx.tensors import dtype_name
from convcalc.importers.onnx.views import View

_ALSO_CELLWISE = "Sin Cos Tan Sign Celu Selu Swish ThresholdedRelu Shrink PRelu Sum Mean Cast"
_PRODUCTS = "Conv ConvTranspose DeformConv Gemm MatMul Einsum RNN GRU LSTM Attention"
# The inputs that hold weights, where the others hold settings or statistics.
_WEIGHT_SLOTS = {
    "BatchNormalization": (1, 2),
    **dict.fromkeys(("Resize", "Upsample", "Pad", "Dropout", "Attention"), ()),
}
Operands = Mapping[str, View | Constant]


def custom_rows(
    rows: Rows,
    call: NodeCall[View],
    operands: Operands,
    wanted: Sequence[str],
    shape: Sequence[int] | None,
) -> dict[str, View]:
    """A row for each `wanted` output. `shape` is the first output's, if it is known."""
    node = call.node
    is_cellwise = node.op in CELLWISE or node.op in _ALSO_CELLWISE.split()
    if is_cellwise and shape is None:
        shape = np.broadcast_shapes(*(each.shape for each in operands.values()))
    shapes = {node.outputs[0]: tuple(shape)} if shape is not None else {}
    if not shapes.keys() >= set(wanted):
        shapes = inferred_shapes(rows.origins.graph, node, operands, wanted) | shapes
    views = [each for each in operands.values() if isinstance(each, View)]
    for each in operands.values():
        if isinstance(each, Constant):
            rows.origins.note_use(each)
    inputs = [as_row(rows, view) for view in views]
    made: dict[str, View] = {}
    for name in wanted:
        if 0 in shapes[name]:
            raise Unfollowable("gives an empty tensor")
        axes, as_output = batch_view(rows, shapes[name], views[0])
        # A layer may have given the main output already, and has the figures then.
        has_figures = not made and (node.outputs[0] in wanted or call.is_refused)
        keys = custom_keys(
            node.op,
            [rows.shape_of(each) for each in inputs],
            axes,
            arguments=_arguments(call, operands, node.outputs.index(name)),
            cellwise=is_cellwise or None,
            macs=_per_sample(rows, macs_of(call, shapes[name])) if has_figures else 0,
        )
        y = rows.add("custom", *inputs, aside=not has_figures, **keys)
        if has_figures:
            for number, weight in enumerate(_weights(rows, call, operands)):
                rows.hold(y.row, f"weight {number}", weight)
            rows.builder.layers[y.row].setdefault("macs", 0)
        made[name] = as_output(y)
    return made


def as_row(rows: Rows, x: View) -> View:
    try:
        return OneSample(rows, [x]).rows_in[0]
    except Unsupported:
        return x.plain


def _arguments(call: NodeCall[View], operands: Operands, output: int) -> str:
    """All that tells this node from another of its kind, but for names and learned values."""
    words = settings_text(call.node)
    for at, name in enumerate(dict.fromkeys(call.node.needs), 1):
        if isinstance(each := operands.get(name), Constant):
            words.append(f"input{at}={each.description}")
    if len(set(call.node.inputs)) < len(call.node.inputs):
        words.append(f"inputs={[call.node.inputs.index(name) + 1 for name in call.node.inputs]}")
    return ", ".join([*words, *[f"output {output + 1}"] * bool(output)])


def _weights(rows: Rows, call: NodeCall[View], operands: Operands) -> Iterator[Weight]:
    node = call.node
    slots = _WEIGHT_SLOTS.get(node.op)
    names = operands if slots is None else [node.inputs[at] for at in slots]
    for each in map(operands.get, names):
        # Other integers are indices or sizes.
        if isinstance(each, Constant) and each.parts and (each.learned or each.dtype != "int32"):
            yield rows.origins.stored_weight(node, each, is_kernel=node.op in _PRODUCTS.split())
    yield from _inner_weights(rows, node)


def _inner_weights(rows: Rows, node: OnnxNode) -> Iterator[Weight]:
    for graph in node.subgraphs:
        for tensor in graph.initializer:
            dtype, size = dtype_name(tensor.data_type), prod(tensor.dims)
            if "float" in dtype and size > 1:
                yield Weight(f"{node.position} {tensor.name!r}", False, size, dtype)
    for inner in node.inner_nodes:
        yield from _inner_weights(rows, inner)


def _per_sample(rows: Rows, macs: int | None) -> int | None:
    return macs and macs // rows.batch


def _has_products(node: OnnxNode) -> bool:
    """Whether it may multiply and accumulate. Only ONNX's own operations are known not to."""
    is_foreign = "." in node.op
    return is_foreign or node.op in _PRODUCTS.split() or any(map(_has_products, node.inner_nodes))


def macs_of(call: NodeCall[View], output: tuple[int, ...]) -> int | None:
    """For the whole batch; None if unknown."""
    if not _has_products(call.node):
        return 0
    shapes: list[Any] = [each and each.shape for each in call.operands]
    match call.node.op:
        case "Conv" | "DeformConv":
            return prod(output) * prod(shapes[1][1:])
        case "ConvTranspose":
            return prod(shapes[0]) * prod(shapes[1][1:])
        case "Gemm" | "MatMul":
            return prod(output) * int(shapes[0][0 if call.get("transA") else -1])
        case "RNN" | "GRU" | "LSTM":
            return prod(shapes[0][:2]) * (prod(shapes[1]) + prod(shapes[2]))
        case "Attention" if not any(shapes[4:6]):
            return (prod(shapes[0]) + prod(output)) * int(shapes[1][-2])
        case "Einsum" if len(shapes) < 3:
            return _einsum_macs(call.get("equation").replace(" ", ""), shapes, output)
    return None


def _einsum_macs(equation: str, shapes: list[Any], output: tuple[int, ...]) -> int:
    """Each cell of the output sums over the letters that both operands have and it lacks."""
    left, _, result = equation.partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(left.split(","), shapes, strict=True):
        head, _, tail = term.partition("...")
        sizes |= dict(zip(head, shape, strict=False))
        sizes |= dict(zip(tail[::-1], shape[::-1], strict=False))
    uses = Counter(letter for term in left.split(",") for letter in set(term))
    summed = [size for letter, size in sizes.items() if uses[letter] > 1 and letter not in result]
    return prod(output) * prod(summed) if summed else 0
