"""The `custom` rows of nodes that no layer matches, with shapes from ONNX's own inference."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from typing import Any

import numpy as np

from convcalc.diagnostics import UsageError
from convcalc.importers.builder import Inexact, custom_keys
from convcalc.importers.onnx.constants import MOST_VALUES, POINTWISE, Constant, NodeCall, derived
from convcalc.importers.onnx.file import FLOAT, Malformed, dtype_name, has_values, no_values
from convcalc.importers.onnx.graph import COPIES, KERNEL_OPS, GraphValue, OnnxGraph, OnnxNode
from convcalc.importers.onnx.ops.layers import weight_in_arithmetic
from convcalc.importers.onnx.rows import CannotFollow, NoBatch, PerSample, Rows, View, batch_view
from convcalc.importers.onnx.weights import OnnxWeight, takes_weights
from convcalc.importers.options import OpenShape, fits, stated_figure, unknown_shape
from convcalc.wording import format_shape

Values = Mapping[str, View | Constant]

# These keep their input's shape, but ONNX has no working rule to say so.
_KEEP_SHAPE = """
    Gelu FastGelu BiasGelu QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization
    MeanVarianceNormalization
""".split()  # noqa: SIM905
# These are random, or may do much work for a small output.
_NOT_EVALUATED = re.compile("Random|Bernoulli|Multinomial|Dropout|Conv|Pool|Einsum|Roi|Regex")


def inferred_shapes(graph: OnnxGraph, node: OnnxNode, operands: Values) -> dict[str, GraphValue]:
    """Return the outputs' shapes by ONNX's rules, or else as the file records them."""
    keeps_shape = node.op.removeprefix("com.microsoft.") in _KEEP_SHAPE
    found = {} if "." in node.op or keeps_shape else _onnx_inference(graph, node, operands)
    if keeps_shape:
        found[node.outputs[0]] = GraphValue("", operands[node.inputs[0]].shape, FLOAT)
    if node.op == "TopK" and not all(value.is_fixed for value in found.values()):
        sizes: list[int | None] = [*operands[node.inputs[0]].shape]
        sizes[node.attributes.get("axis", -1)] = None  # ONNX's rule leaves them all open
        found = {name: value._replace(sizes=tuple(sizes)) for name, value in found.items()}
    for name in filter(None, node.outputs):
        ruled = found.get(name) or GraphValue(name, None, FLOAT)
        found[name] = ruled if ruled.is_fixed else graph.declared.get(name, ruled)
        graph.types[name] = found[name].type
    return found


def constants_by_onnx(
    graph: OnnxGraph, call: NodeCall[View], operands: Mapping[str, Any], wanted: list[str]
) -> dict[str, View | Constant]:
    """Return a node's outputs on constants, with their values where those are cheap to compute."""
    from onnx.reference import ReferenceEvaluator

    node, constants = call.node, call.of_constants()
    known = inferred_shapes(graph, node, operands)
    arrays = {name: no_values(shape) for name in wanted if (shape := known[name].shape) is not None}
    given = {name: each.array for name, each in operands.items()}
    is_fixed = all(has_values(each.array) and not each.parts for each in operands.values())
    is_small = all(each.size <= MOST_VALUES for each in (*given.values(), *arrays.values()))
    is_bounded = (arrays or node.op == "NonZero") and not (node.subgraphs or node.is_rewritten)
    if is_fixed and is_small and is_bounded and not _NOT_EVALUATED.search(node.op):
        with suppress(Exception):  # the evaluator lacks some operations, whose shapes must do
            results = ReferenceEvaluator(_as_message(node), graph.opsets).run(None, given)
            arrays = dict(zip(node.outputs, map(np.asarray, results), strict=False))
    if not arrays.keys() >= set(wanted):
        raise Inexact
    macs = macs_of(call, arrays[wanted[0]].shape) or 0
    return {name: derived(constants, name, arrays[name], macs) for name in wanted}


def _as_message(node: OnnxNode) -> Any:
    """Return the node as a message of the onnx package, whose classes differ from `schema`'s."""
    from onnx import defs, helper

    alone = helper.make_node(node.op, node.inputs, node.outputs)
    for attribute in node.message.attribute:
        if attribute.name in defs.get_schema(node.op).attributes or not node.is_rewritten:
            alone.attribute.add().ParseFromString(attribute.SerializeToString())
    return alone


def _onnx_inference(graph: OnnxGraph, node: OnnxNode, operands: Values) -> dict[str, GraphValue]:
    from onnx import checker, defs, helper, numpy_helper, shape_inference

    if not defs.has(node.op):
        return {}
    inputs, tensors = [], []
    for name, each in operands.items():
        if isinstance(each, Constant) and has_values(each.array):
            tensors.append(numpy_helper.from_array(each.array, name))
        else:
            kind = FLOAT if node.is_rewritten else graph.types.get(name, FLOAT)
            # onnxruntime also takes a real signal without its last axis, as PyTorch writes it.
            shape = (*each.shape, 1) if (node.op, len(each.shape)) == ("STFT", 2) else each.shape
            inputs.append(helper.make_tensor_value_info(name, kind, shape))
    opsets = [helper.make_opsetid(*pair) for pair in graph.opsets.items()]
    alone = helper.make_graph([_as_message(node)], "node", inputs, [], tensors)
    model: Any = helper.make_model(alone, opset_imports=opsets)
    try:
        # Inference trusts a node to have the inputs and attributes that it needs.
        checker.check_model(model)
        model = shape_inference.infer_shapes(model, strict_mode=not node.subgraphs)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise Malformed(f"breaks ONNX's rules: {str(error).strip().splitlines()[0]}") from None
    return {value.name: GraphValue.of(value) for value in model.graph.value_info}


_ALSO_POINTWISE = "Sin Cos Tan Sign Celu Selu Swish ThresholdedRelu Shrink PRelu Sum Mean Cast"
_PRODUCTS = (*KERNEL_OPS, "DeformConv", "Einsum", "Attention")
# Only these inputs can hold weights. The others hold settings or statistics.
_WEIGHT_SLOTS = {
    "BatchNormalization": slice(3),
    **dict.fromkeys((*COPIES, "Resize", "Upsample", "Pad", "Dropout", "Attention"), slice(1)),
}
_EXAMPLE_SIZE = 100


def custom_rows(
    rows: Rows, call: NodeCall[View], needs: Values, wanted: list[str], shape: Sequence[int] | None
) -> dict[str, View]:
    """Add a row for each `wanted` output. `shape` is the first output's, if it is known."""
    node = call.node
    is_pointwise = node.op in POINTWISE or node.op in _ALSO_POINTWISE.split()
    if is_pointwise and shape is None:
        shape = np.broadcast_shapes(*(each.shape for each in needs.values()))
    known = {node.outputs[0]: GraphValue("", tuple(shape), 0)} if shape is not None else {}
    if not known.keys() >= set(wanted):
        known = inferred_shapes(rows.graph, node, needs) | known
    views = [each for each in needs.values() if isinstance(each, View)]
    for each in needs.values():
        if isinstance(each, Constant):
            rows.model.note_use(each)
    inputs = [row_for(rows, view) for view in views]
    source = views[0] if views else View.of("", (rows.batch, 1))
    made: dict[str, View] = {}
    for name in wanted:
        # A layer may have given the main output already, and has the figures then.
        has_figures = not made and (node.outputs[0] in wanted or call.is_refused)
        if (whole := known[name].shape) is None:
            if not known[name].type or node.op.startswith("ai.onnx.ml."):
                raise CannotFollow("gives a sequence, or is no part of a neural network")
            row = rows.name_for("custom", node.op, aside=not has_figures)
            axes, whole = _stated_shape(rows, row, known[name].sizes, source)
            as_output: Callable[[View], View] = partial(rows.viewed, shape=whole)
        else:
            axes, as_output = batch_view(rows, whole, source)
        if 0 in whole:
            raise CannotFollow("gives an empty tensor")
        macs = macs_of(call, whole) if has_figures else 0
        keys = custom_keys(
            node.op,
            [rows.shape_of(each) for each in inputs],
            axes,
            arguments=_arguments(call, needs, node.outputs.index(name)),
            cellwise=is_pointwise or None,
            macs=macs and macs // rows.batch,
        )
        y = rows.add("custom", *inputs, aside=not has_figures, **keys)
        if has_figures:
            for number, weight in enumerate(weights_of(rows, node)):
                rows.add_weight(y.row, f"weight {number}", weight)
            rows.builder.layers[y.row].setdefault("macs", 0)
        made[name] = as_output(y)
    return made


def _stated_shape(
    rows: Rows, row: str, told: OpenShape | None, x: View
) -> tuple[list[int], tuple[int, ...]]:
    """Return the row's shape from `--set`, and the node's. `told` is what ONNX infers of it."""
    has_batch = told is None or (len(told) > 1 and told[0] == rows.batch)
    own = told[1:] if told and has_batch else told
    if (axes := stated_figure(rows.settings, f"{row}.shape")) is None:
        subject = f"the {rows.node} gives"
        example, kind = x.shape[1:] or [1], "if it is its input's"
        if own:
            subject += ", which depends on values"
            example = [size or _EXAMPLE_SIZE for size in own]
            kind = f"if its open sizes are {_EXAMPLE_SIZE}"
        raise unknown_shape(subject, rows.builder.whole, row, example, kind)
    if 0 in axes:
        raise UsageError(f"--set {row}.shape needs sizes of 1 or more")
    if own and not fits(own, axes):
        sizes = format_shape(size or "?" for size in own)
        given = f"--set {row}.shape gives {format_shape(axes)}"
        raise UsageError(f"{given}, but the {rows.node} gives {sizes}")
    if rows.batch > 1 and not has_batch:
        raise NoBatch
    return list(axes), (rows.batch, *axes) if has_batch else tuple(axes)


def row_for(rows: Rows, x: View) -> View:
    try:
        return PerSample(rows, [x]).rows_in[0]
    except Inexact:
        return x.unmoved


def _arguments(call: NodeCall[View], operands: Values, output: int) -> str:
    """Return all that tells this node from others of its kind, except names and weights."""
    words = call.settings_text
    for at, name in enumerate(dict.fromkeys(call.node.needs), 1):
        if isinstance(each := operands.get(name), Constant):
            words.append(f"input{at}={each.description}")
    if len(set(call.node.inputs)) < len(call.node.inputs):
        words.append(f"inputs={[call.node.inputs.index(name) + 1 for name in call.node.inputs]}")
    return ", ".join([*words, f"output {output + 1}"] if output else words)


def weights_of(rows: Rows, node: OnnxNode) -> Iterator[OnnxWeight]:
    """Yield the weights of a node that has no layer, by the same rules as for a layer."""
    model, names = rows.model, node.needs[_WEIGHT_SLOTS.get(node.op, slice(None))]
    constants = {name: x for name in names if isinstance(x := rows.values.get(name), Constant)}
    weights: list[OnnxWeight | None] = []
    # PyTorch's group norm has its weights in the nodes after this one.
    is_for_groups = (node.op, model.function(node)) == ("InstanceNormalization", "group_norm")
    if takes_weights(node) and not is_for_groups and (kernel := constants.pop(node.needs[1], None)):
        bias = constants.pop([*node.inputs, ""][2], None)
        offset = None if node.op == "MatMul" else model.weight(node, "bias", bias)
        if offset and not bias:  # the exporter dropped its zeros
            is_second = node.op == "ConvTranspose" or node.attributes.get("transB") == 0
            offset = offset._replace(size=kernel.shape[1 if is_second else 0])
        weights += model.weight(node, "weight", kernel), offset
    for each in constants.values():
        if node.op in ("Add", "Sub", "Mul", "Div") and (each.parts or each.learned is False):
            weights.append(weight_in_arithmetic(rows, node, each, is_first=False))
        elif each.parts and (each.learned or each.dtype != "int32"):  # and no indices or sizes
            weights.append(model.stored_weight(node, each, is_kernel=node.op in _PRODUCTS))
    yield from filter(None, weights)
    yield from _inner_weights(rows, node)


def _inner_weights(rows: Rows, node: OnnxNode) -> Iterator[OnnxWeight]:
    tensors = [tensor for graph in node.subgraphs for tensor in graph.initializer]
    if not rows.graph.is_from_pytorch:
        literals = (each.message.attribute for each in node.inner_nodes if each.op == "Constant")
        tensors += (attribute.t for attributes in literals for attribute in attributes)
    for tensor in tensors:
        dtype, size = dtype_name(tensor.data_type), prod(tensor.dims)
        if "float" in dtype and size > 1:
            yield OnnxWeight(f"{node.position} {tensor.name!r}", False, size, dtype)
    for inner in node.inner_nodes:
        yield from _inner_weights(rows, inner)


def _has_products(node: OnnxNode) -> bool:
    """Return whether the node may have MACs, as any operation from outside ONNX may."""
    is_foreign = "." in node.op
    return is_foreign or node.op in _PRODUCTS or any(map(_has_products, node.inner_nodes))


def macs_of(call: NodeCall[View], output: tuple[int, ...]) -> int | None:
    """Return the node's MACs for the whole batch, or None if they are unknown."""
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
    """Return one MAC for each cell of the output and each value of the letters summed over."""
    left, _, result = equation.partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(left.split(","), shapes, strict=True):
        head, _, tail = term.partition("...")
        sizes |= dict(zip(head, shape, strict=False))
        sizes |= dict(zip(tail[::-1], shape[::-1], strict=False))
    uses = Counter(letter for term in left.split(",") for letter in set(term))
    summed = [size for letter, size in sizes.items() if uses[letter] > 1 and letter not in result]
    return prod(output) * prod(summed) if summed else 0
