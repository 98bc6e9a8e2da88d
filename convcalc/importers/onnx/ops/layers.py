"""Dense layers, norms, sequence layers, activation functions and elementwise arithmetic."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from convcalc.importers.builder import Inexact
from convcalc.importers.onnx.constants import Constant, NodeCall, axis_in, decimal
from convcalc.importers.onnx.file import FLOAT, Malformed, has_values
from convcalc.importers.onnx.graph import OnnxNode
from convcalc.importers.onnx.rows import KERNEL_TYPES, Images, PerSample, Rows, View
from convcalc.importers.onnx.weights import OnnxWeight, Role

MERGES = {
    "Add": "add",
    "Sum": "add",
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Max": "maximum",
    "Min": "minimum",
    "Mean": "average",
}
_AFFINE_TYPES = ("scale", "batchnorm", "layernorm", "groupnorm", "instancenorm")
_LEAST_EPS = 1e-30  # a layer's eps is above 0, and this one changes no value
_NEUTRAL: dict[Role, int] = {"weight": 1, "bias": 0}
_SWITCHES: dict[Role, str] = {"weight": "scale", "bias": "bias"}


def _learned(
    rows: Rows, node: OnnxNode, role: Role, constant: Constant | None
) -> OnnxWeight | None:
    """Return a layer's learned factor or offset. Fixed ones must be all 1 or all 0."""
    weight = rows.model.weight(node, role, constant)
    is_fixed = constant and not (weight or rows.model.lacks(node, role))
    if constant and is_fixed and constant.uniform != _NEUTRAL[role]:
        raise Inexact
    return weight


def add_kernel(rows: Rows, call: NodeCall[View], kind: str, x: View, keys: dict[str, Any]) -> View:
    """Add a convolution or dense layer, with its bias even if the exporter dropped it."""
    node, given = call.node, call.constant(2)
    kernel = rows.model.weight(node, "weight", call.constant(1))
    if kernel is None:
        raise Inexact  # fixed numbers, such as a blur's
    y = rows.add(kind, x, **keys, bias=False)
    rows.add_weight(y.row, "weight", kernel)
    bias = None if node.op == "MatMul" else _learned(rows, node, "bias", given)
    if bias is None:
        return y
    [axis] = _own_axes(rows, y)
    count = given.array.size if given else y.shape[axis]
    if count != y.shape[axis] and (count, kind) != (1, "dense"):
        if kind == "dense":
            raise Inexact
        raise Malformed(f"has {count} biases for {y.shape[axis]} outputs")
    return add_affine(rows, y, "bias", bias, [axis] if count > 1 else [])


def product(rows: Rows, call: NodeCall[View], x: View) -> View:
    """Write a Gemm or MatMul: a dense layer if it has a stored matrix, or else a `matmul`."""
    left, right = call.operands[:2]
    if not (left and right):
        raise Malformed("lacks one of its two inputs")
    if left is x and isinstance(right, Constant) and len(right.shape) <= 2 and x.rank:
        return _dense(rows, call, x, right.shape)
    rank = max(len(left.shape), len(right.shape))
    if call.node.op == "Gemm" or min(len(left.shape), len(right.shape)) < 2:
        raise Inexact
    sample = PerSample(rows, [left, right], [rank - 2, rank - 1], keeps_order=True)
    return sample.restore(rows.add("matmul", *sample.rows_in))


def _dense(rows: Rows, call: NodeCall[View], x: View, matrix: tuple[int, ...]) -> View:
    x = x.transposed([1, 0]) if call.get("transA") else x
    features, units = matrix[::-1] if call.get("transB") else (*matrix, 1)[:2]
    keys, (*leading, width) = {"units": units, "in_features": features}, x.shape
    if x.axes[0] != x.unmoved.axes[0] and x.is_in_order and x.whole[-1] == width:
        # TensorFlow folds the other axes into the batch for the product.
        y = add_kernel(rows, call, "dense", x.unmoved, keys)
    else:
        sample = PerSample(rows, [x], [x.rank - 1], keeps_order=True)
        y = sample.restore(add_kernel(rows, call, "dense", sample.rows_in[0], keys))
    return rows.viewed(y, [*leading, units] if len(matrix) == 2 else leading)


def _own_axes(rows: Rows, x: View) -> list[int]:
    """Return the axes along which the row's own factor and offset vary."""
    keys, rank = rows.builder.layers[x.row], len(x.whole)
    if keys["type"] == "dense" or not (rows.channels_first or "axis" in keys):
        return [rank - 1]
    return list(keys.get("axis", [2 if keys.get("per_frame") else 1]))


def add_affine(rows: Rows, x: View, role: Role, weight: OnnxWeight, axes: list[int]) -> View:
    """Give the row a learned factor or offset, or add a `scale` row if it cannot take one."""
    keys = rows.builder.layers[x.row]
    if keys["type"] in KERNEL_TYPES:
        has_place = role == "bias"
    else:
        has_place = keys["type"] in _AFFINE_TYPES and not keys[_SWITCHES[role]]
    has_place = has_place and not keys["bias"] and x.row not in rows.branching
    if not (has_place and axes == [at for at in _own_axes(rows, x) if x.whole[at] > 1]):
        x = rows.apply("scale", x, scale=False, bias=False, **_axis_key(rows, x, axes))
    rows.builder.layers[x.row][_SWITCHES[role]] = True
    rows.add_weight(x.row, role, weight)
    return x


def _axis_key(rows: Rows, x: View, axes: list[int]) -> dict[str, Any]:
    return {} if axes == [rows.channel_axis(len(x.whole))] else {"axis": axes}


def _varying_axes(rows: Rows, x: View, shape: Sequence[int]) -> tuple[View, list[int]]:
    """Return `x`, and its row's axes along which a tensor of `shape` varies against it."""
    x = x.with_rank(len(shape))
    varying = [at for at, size in enumerate(shape, x.rank - len(shape)) if size != 1]
    if any(shape[at - x.rank] != x.shape[at] for at in varying):
        raise Inexact
    if x.row_axes(varying) is None:
        x = rows.in_order(x)
    axes = x.row_axes(varying)
    if axes is None or 0 in axes:
        raise Inexact
    return x, axes


def _is_statistic(rows: Rows, node: OnnxNode, constant: Constant, is_first: bool) -> bool:
    """Return whether a tensor of unknown origin is a mean or a standard deviation."""
    graph = rows.graph
    before, after = graph.writers.get(node.inputs[0]), graph.only_reader(node.outputs[0])
    while before and before.op == "Cast":
        before = graph.writers.get(before.inputs[0])
    while after and after.op == "Cast":
        after = graph.only_reader(after.outputs[0])
    is_named = bool(re.search(r"mean|std|var|mu\b|sigma", constant.name))
    if not (is_first or is_named) and rows.model.has_own_name(constant):
        return False
    if node.op == "Sub" and after and after.op in ("Mul", "Div"):
        return True
    if node.op == "Div" and before and before.op == "Sub":
        return True
    if not is_first or constant.array.size > 4:
        return False
    return not rows.model.is_torchscript or node.op in ("Sub", "Div") or is_named


def weight_in_arithmetic(
    rows: Rows, node: OnnxNode, constant: Constant, *, is_first: bool
) -> OnnxWeight | None:
    """Return the weight, or None for fixed numbers. `is_first` means no weights precede it."""
    if constant.learned is None and _is_statistic(rows, node, constant, is_first):
        return None
    return rows.model.weight(node, "weight" if node.op in ("Mul", "Div") else "bias", constant)


def merge(rows: Rows, op: str, operands: Sequence[View | Constant]) -> View:
    sample = PerSample(rows, operands)
    return sample.restore(rows.add(MERGES[op], *sample.rows_in))


def _is_affine(rows: Rows, op: str, x: View, constant: Constant, weight: OnnxWeight) -> bool:
    """Return whether a weight is a factor or offset, and not a table of positions."""
    if op in ("Sub", "Div") or weight.formula:
        return False
    is_table = op == "Add" and sum(size > 1 for size in constant.shape) > 1
    if is_table and rows.builder.layers[x.row]["type"] not in _AFFINE_TYPES:
        return False
    sizes = zip(constant.shape[::-1], (*x.shape[::-1], *[1] * len(constant.shape)), strict=False)
    return all(own in (1, size) for own, size in sizes)


def with_constant(
    rows: Rows, node: OnnxNode, op: str, x: View, constant: Constant, *, comes_first: bool = False
) -> View:
    """Write x + c, x - c, x·c or x / c, or the same with the constant first."""
    role: Role = "weight" if op in ("Mul", "Div") else "bias"
    if rows.model.lacks(node, role):
        return x
    weight = weight_in_arithmetic(rows, node, constant, is_first=x.row in rows.before_weights)
    if constant.learned is None and constant.array.size == 1:
        is_after_kernel = constant.shape and rows.builder.layers[x.row]["type"] in KERNEL_TYPES
        if not (is_after_kernel and role == "bias" and 1 in (x.whole[1], x.whole[-1])):
            weight = None  # one number is learned only as the bias of one output
    if weight and not _is_affine(rows, op, x, constant, weight):
        return merge(rows, op, [constant, x] if comes_first else [x, constant])
    if comes_first and op in ("Sub", "Div"):
        x = rows.function(rows.with_own_axes(x), "neg" if op == "Sub" else "reciprocal")
        op = "Add" if op == "Sub" else "Mul"
    if not weight and constant.uniform == _NEUTRAL[role]:
        return _varying_axes(rows, x, constant.shape)[0]
    # Keras adds a bias, or scales a group norm, while the values are still rearranged.
    x = x if weight and not rows.channels_first else rows.with_own_axes(x)
    x, axes = _varying_axes(rows, x, constant.shape)
    if weight:
        return add_affine(rows, x, role, weight, axes)
    values = constant.values.astype("f4").ravel()
    values = {"Sub": -values, "Div": 1 / values}.get(op, values)
    if (axes and _axis_key(rows, x, axes)) or not np.isfinite(values).all():
        raise Inexact
    numbers = list(map(decimal, values)) if axes else decimal(values[0])
    key = "factor" if role == "weight" else "offset"
    keys = rows.builder.layers[x.row]
    is_open = keys["type"] == "rescale" and "offset" not in keys and x.row not in rows.branching
    if key == "offset" and is_open and "factor" in keys:
        keys[key] = numbers
        return x
    return rows.apply("rescale", x, **{key: numbers})


def _bare_norm(eps: float) -> dict[str, Any]:
    eps = decimal(eps) or _LEAST_EPS
    return {"eps": None if eps == 1e-5 else eps, "scale": False, "bias": False}


def normalised(rows: Rows, x: View, axes: Sequence[int], eps: float) -> View:
    """Add a layer norm or group norm that has no factor or offset yet."""
    keys = _bare_norm(eps)
    rank = len(x.whole)
    channel = rows.channel_axis(rank)
    apart = [run for at in range(1, x.rank) if at not in axes for run in x.axes[at]]
    if x.rank != rank or x.is_in_order != (x.shape == x.whole):
        # Each group is a run of neighbouring channels, taken with all of its cells.
        groups, span = apart[0].size if apart else 1, prod(x.whole[channel:])
        is_grouped = len(apart) == 1 and prod(apart[0]) == span and x.whole[channel] % groups == 0
        if is_grouped and x.is_in_order and x.axes[0] == x.unmoved.axes[0]:
            return rows.apply("groupnorm", x, groups=groups, **keys)
    x = rows.with_own_axes(x)
    if not (own := x.row_axes(axes)):
        sample = PerSample(rows, [x], axes, keeps_order=True)
        x, own = sample.restore(sample.rows_in[0]), sample.axes
    if 0 in own:
        raise Inexact
    return rows.apply("layernorm", x, axis=sorted(own), **keys)


def _affine(rows: Rows, call: NodeCall[View], x: View, trailing: int) -> View:
    """Add a norm node's factor and offset, which broadcast over `trailing` more axes."""
    roles: tuple[Role, ...] = "weight", "bias"
    for slot, role in enumerate(roles, 1):
        constant = call.constant(slot)
        if weight := _learned(rows, call.node, role, constant):
            shape = (constant or call.required(1)).shape
            x, axes = _varying_axes(rows, x, (*shape, *[1] * trailing))
            x = add_affine(rows, x, role, weight, axes)
    return x


def layer_norm(rows: Rows, call: NodeCall[View], x: View) -> View:
    axes = range(axis_in(call.get("axis", -1), x.rank), x.rank)
    y = normalised(rows, rows.with_own_axes(x), axes, call.get("epsilon", 1e-5))
    return _affine(rows, call, y, 0)


def channel_norm(rows: Rows, call: NodeCall[View], x: View) -> View:
    """Write a BatchNormalization, InstanceNormalization or GroupNormalization."""
    op, channels = call.node.op, call.required(1).array.size
    keys = _bare_norm(call.get("epsilon", 1e-5))
    if op == "InstanceNormalization" and _stands_for_groups(rows, call, x):
        return rows.apply("groupnorm", x, groups=x.shape[1], **keys)
    keys["in_channels"] = channels
    if op == "GroupNormalization":
        if call.opset < 21 and channels != x.shape[1]:
            raise Inexact(x.shape)  # it has a factor per group
        keys["groups"] = call.get("num_groups")
    elif op == "InstanceNormalization":
        keys["affine"] = True
    y = Images(rows, x).apply(op.lower().removesuffix("alization"), **keys)
    return _affine(rows, call, y, y.rank - 2) if channels == y.shape[1] else y


def _stands_for_groups(rows: Rows, call: NodeCall[View], x: View) -> bool:
    """Detect PyTorch's group norm: an instance norm of [batch, groups, rest], reshaped back."""
    before = rows.graph.writers.get(call.node.inputs[0])
    after = rows.graph.only_reader(call.node.outputs[0])
    is_wrapped = before and after and before.op == after.op == "Reshape"
    factor, offset = call.required(1), call.required(2)
    # An instance norm of the model's own also starts with ones and zeros, but they are learned.
    module, _ = rows.model.names(call.node, "")
    is_named = rows.model.has_own_name(factor) and factor.name == f"{module}.weight"
    if is_named or rows.model.function(call.node) == "instance_norm":
        return False
    is_plain = not has_values(factor.array) or (factor.uniform, offset.uniform) == (1, 0)
    fits = x.rank == 3 and x.is_in_order and x.shape[0] == rows.batch and rows.channels_first
    return bool(is_wrapped and is_plain and fits and x.whole[1] % x.shape[1] == 0)


def prelu(rows: Rows, node: OnnxNode, x: View, slopes: Constant) -> View:
    weight = rows.model.weight(node, "weight", slopes)
    x, axes = _varying_axes(rows, rows.with_own_axes(x), slopes.shape)
    if weight is None:
        if slopes.uniform is None:
            raise Inexact
        return rows.apply("leaky_relu", x, alpha=slopes.uniform)
    if axes and _axis_key(rows, x, axes):
        y = rows.apply("prelu", x, shared_axes=[a for a in range(1, len(x.whole)) if a not in axes])
    else:
        y = rows.apply("prelu", x, num_parameters=slopes.array.size)
    rows.add_weight(y.row, "weight", weight)
    return y


_ACTIVATIONS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def embedding(rows: Rows, call: NodeCall[View], table: Constant, ids: View) -> View:
    weight = rows.model.weight(call.node, "weight", table)
    if len(table.shape) != 2 or call.get("axis", 0) not in (0, -2) or weight is None:
        raise Inexact
    sample = PerSample(rows, [ids], keeps_order=True)
    y = rows.add("embedding", *sample.rows_in, vocabulary=table.shape[0], units=table.shape[1])
    rows.add_weight(y.row, "weight", weight._replace(is_unique=table.uniform is None))
    return rows.viewed(rows.batch_back(y, sample.place), [*ids.shape, table.shape[1]])


def recurrent(rows: Rows, call: NodeCall[View], x: View) -> list[View | None]:
    """Write an RNN, GRU or LSTM. Return all steps' states and the last, where they are used."""
    node = call.node
    directions, width, features = call.required(1).shape
    if node.is_rewritten:  # onnxruntime stores a quantized LSTM's weights transposed
        width, features = features, width
    units, bias = width // _GATES[node.op], call.constant(3)
    if call.get("hidden_size", units) != units or x.rank != 3:
        raise Malformed("has weights or an input that do not fit its hidden size")
    gives_steps, gives_last = map(rows.graph.is_used, [*node.outputs, "", ""][:2])
    x = x.transposed([1, 0, 2])
    weight = rows.model.weight(node, "weight", call.constant(1))
    if not (weight and (gives_steps or gives_last)) or x.axes[0] != x.unmoved.axes[0]:
        raise Inexact
    keys = _recurrent_keys(call, directions)
    keys.update(bias=bool(bias), return_sequences=gives_steps)
    y = rows.add(node.op.lower(), rows.as_row(x), units=units, in_features=features, **keys)
    rows.add_weight(y.row, "weight", weight)
    if learned_bias := rows.model.weight(node, "bias", bias):
        rows.add_weight(y.row, "bias", learned_bias)
    steps = last = None
    if gives_steps:
        steps = rows.viewed(y, [*x.shape[:2], directions, units]).transposed([1, 2, 0, 3])
    # The backward direction ends at the first step, so no one slice holds both last states.
    if gives_last and not (gives_steps and directions == 2):
        last = rows.sliced(y, 1, slice(-1, None)) if gives_steps else y
        last = rows.viewed(last, [rows.batch, directions, units]).transposed([1, 0, 2])
    return [steps, last]


def _recurrent_keys(call: NodeCall[View], directions: int) -> dict[str, Any]:
    op = call.node.op
    lengths, *states, peepholes = map(call.constant, range(4, 8))
    functions = call.get("activations") or _ACTIVATIONS[op] * directions
    is_relu = op == "RNN" and functions == ["Relu"] * directions
    if (
        lengths
        or peepholes
        or any(state and (state.learned or state.uniform != 0) for state in states)
        or call.get("direction", "forward") != ("forward", "bidirectional")[directions - 1]
        or not (is_relu or functions == _ACTIVATIONS[op] * directions)
    ):
        raise Inexact
    keys: dict[str, Any] = {"nonlinearity": "relu"} if is_relu else {}
    keys["bidirectional"] = directions == 2 or None
    if op == "GRU" and not call.get("linear_before_reset"):
        keys |= {"reset_after": False, "recurrent_bias": True}
    return keys


_UNBOUNDED = 1e30


def function(rows: Rows, call: NodeCall[View], x: View) -> View:
    op = call.node.op
    if op == "PRelu":
        return prelu(rows, call.node, x, call.required(1))
    x = rows.with_own_axes(x)
    match op:
        case "LeakyRelu":
            return rows.apply("leaky_relu", x, alpha=decimal(call.get("alpha", 0.01)))
        case "Elu":
            return rows.apply("elu", x, alpha=decimal(call.get("alpha", 1)))
        case "Gelu":
            return rows.apply("gelu", x, approximate=call.get("approximate") == "tanh" or None)
        case "Dropout":
            return rows.apply("dropout", x, rate=decimal([*call.numbers(1, "ratio"), 0.5][0]))
        case "Pow":
            return rows.apply("power", x, exponent=_number(call.required(1)))
        case "Clip":
            return _clip(rows, x, *call.numbers(1, "min") or [None], *call.numbers(2, "max"))
        case "HardSigmoid":  # with a slope of 1/6, it was recognised as an idiom
            slope, offset = decimal(call.get("alpha", 0.2)), decimal(call.get("beta", 0.5))
            return _clip(rows, rows.apply("rescale", x, factor=slope, offset=offset), 0, 1)
    return rows.function(x, op.lower())


def cast(rows: Rows, call: NodeCall[View], x: View) -> View:
    to = call.get("to") or rows.graph.types.get(call.node.inputs[1], FLOAT)
    if not rows.graph.is_exact_cast(rows.graph.dtype(call.node.inputs[0]), to):
        raise Inexact(x.shape)
    return x


def _number(constant: Constant) -> float:
    if constant.learned or constant.array.size != 1:
        raise Inexact
    return decimal(constant.values.item())


def _clip(rows: Rows, x: View, low: float | None, high: float | None = None) -> View:
    low, high = (None if n is None or abs(n) > _UNBOUNDED else decimal(n) for n in (low, high))
    return rows.clipped(x, low, high)


def softmax(rows: Rows, call: NodeCall[View], x: View) -> View:
    shape = x.shape
    axis = axis_in(call.get("axis", -1 if call.opset >= 13 else 1), x.rank)
    if call.opset < 13 and prod(shape[axis + 1 :]) > 1:
        # Then it took all the axes from `axis` on as one.
        x = rows.viewed(x, [*shape[:axis], prod(shape[axis:])])
    sample = PerSample(rows, [x], [axis])
    kind = "softmax" if call.node.op == "Softmax" else "log_softmax"
    [x], [at] = sample.rows_in, sample.axes
    y = rows.add(kind, x, axis=rows.axis_key(x, at))
    return rows.viewed(sample.restore(y), shape)


def lrn(rows: Rows, call: NodeCall[View], x: View) -> View:
    alpha, beta, k = call.get("alpha", 1e-4), call.get("beta", 0.75), call.get("bias", 1)
    keys = {"alpha": decimal(alpha), "beta": decimal(beta), "k": decimal(k)}
    return Images(rows, x).apply("lrn", size=call.get("size"), **keys)


def arithmetic(rows: Rows, call: NodeCall[View], x: View) -> View:
    op, operands = call.node.op, [each for each in call.operands if each]
    constants = [each for each in operands if isinstance(each, Constant)]
    if call.get("axis") is not None:
        raise Inexact(x.shape)  # the broadcasting of opsets before 7
    if len(operands) == 1:
        return x
    if len(constants) == 1 and len(operands) == 2 and op != "Mean":
        if op not in ("Max", "Min"):
            first, op = operands[0] is constants[0], op.replace("Sum", "Add")
            return with_constant(rows, call.node, op, x, constants[0], comes_first=first)
        if not constants[0].parts:
            bound, x = _number(constants[0]), rows.with_own_axes(x)
            return _clip(rows, x, bound) if op == "Max" else _clip(rows, x, None, bound)
    rank = max(len(each.shape) for each in operands)
    views = [each.with_rank(rank) for each in operands if isinstance(each, View)]
    plain = [_unexpanded(each, views) if isinstance(each, View) else each for each in operands]
    return merge(rows, op, plain)


def _unexpanded(x: View, views: list[View]) -> View:
    """Return `x` without the repeats that broadcasting against `views` would bring back."""

    def is_repeat(view: View, at: int) -> bool:
        return not any(run.step for run in view.axes[at])

    def is_given(at: int) -> bool:
        return any(view.shape[at] == x.shape[at] and not is_repeat(view, at) for view in views)

    x = x.with_rank(views[0].rank)
    axes = (() if is_repeat(x, at) and is_given(at) else runs for at, runs in enumerate(x.axes))
    return x._replace(axes=tuple(axes))
