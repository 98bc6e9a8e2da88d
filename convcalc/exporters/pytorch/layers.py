"""PyTorch's dense layer, functions, norms and merges."""

from collections.abc import Sequence
from functools import reduce
from math import prod, sqrt

from convcalc import layers
from convcalc.engine.row import Row
from convcalc.exporters.codegen import arranging
from convcalc.exporters.codegen.code import Code, Value, call, infix, listing
from convcalc.exporters.codegen.steps import (
    Step,
    nested,
    slope_axes,
    typed_bias,
)
from convcalc.exporters.pytorch.translator import STEPS, PyTorch

_FUNCTIONS = {
    "relu": "ReLU",
    "relu6": "ReLU6",
    "selu": "SELU",
    "silu": "SiLU",
    "mish": "Mish",
    "hardswish": "Hardswish",
    "sigmoid": "Sigmoid",
    "hardsigmoid": "Hardsigmoid",
    "tanh": "Tanh",
    "softplus": "Softplus",
    "softsign": "Softsign",
    "leaky_relu": "LeakyReLU",
    "elu": "ELU",
    "gelu": "GELU",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_SOFTMAX_NOTE = "The final softmax is left to the loss: nn.CrossEntropyLoss takes scores."


def _function(kind: str, *settings: Code) -> Step:
    name = f"torch.{kind}" if kind in ("sigmoid", "tanh") else f"F.{kind}"
    module = call(f"nn.{_FUNCTIONS[kind]}", *settings)
    return Step(layer=module, function=lambda x: call(name, x, *settings), nests=True)


@STEPS.of(layers.Dense)
def dense(to: PyTorch, row: Row, layer: layers.Dense) -> list[Step]:
    features = layer.features(row.arriving[0])
    module = call(
        "nn.Linear",
        to.channels(row, features),
        to.key(row, "units", layer.units),
        to.option("bias", row, "bias", bool(layer.bias), True),
    )
    weight = layer.weights and nested(layer.weights.flat, (features, layer.units), (1, 0))
    step = to.weighted(layer, module, weight=weight, bias=typed_bias(layer))
    return arranging.around_dense(to, row, layer, step)


@STEPS.of(layers.Activation)
def activation(to: PyTorch, row: Row, layer: layers.Activation) -> list[Step]:
    if layer.type in ("exp", "log", "abs"):
        return [Step(function=lambda x: call(f"torch.{layer.type}", x), nests=True)]
    return [to.identity() if layer.type == "identity" else _function(layer.type)]


@STEPS.of(layers.Leaky)
def leaky(to: PyTorch, row: Row, layer: layers.Leaky) -> list[Step]:
    name, default = ("alpha", 1.0) if layer.type == "elu" else ("negative_slope", 0.01)
    return [_function(layer.type, to.option(name, row, "alpha", layer.alpha, default))]


@STEPS.of(layers.Gelu)
def gelu(to: PyTorch, row: Row, layer: layers.Gelu) -> list[Step]:
    return [_function("gelu", *['approximate="tanh"'] * layer.approximate)]


@STEPS.of(layers.Clip)
def clip(to: PyTorch, row: Row, layer: layers.Clip) -> list[Step]:
    if layer.min is None and layer.max is None:
        return [to.identity()]
    bounds = [to.option(key, row, key, getattr(layer, key), None) for key in ("min", "max")]
    return [Step(function=lambda x: call("torch.clamp", x, *bounds), nests=True)]


@STEPS.of(layers.Power)
def power(to: PyTorch, row: Row, layer: layers.Power) -> list[Step]:
    exponent = to.key(row, "exponent", layer.exponent)
    return [Step(function=lambda x: call("torch.pow", x, exponent), nests=True)]


@STEPS.of(layers.Softmax)
def softmax(to: PyTorch, row: Row, layer: layers.Softmax) -> list[Step]:
    [axis] = to.axes(row.output, [row.output.position(layer.axis)])
    is_last = not (layer.activation or to.readers[row.position]) and row.position in to.outputs
    if layer.type == "softmax" and axis == 1 and is_last:
        return [Step(note=_SOFTMAX_NOTE)]
    return [_function(layer.type, to.option("dim", row, "axis", axis))]


@STEPS.of(layers.Dropout)
def dropout(to: PyTorch, row: Row, layer: layers.Dropout) -> list[Step]:
    return [Step(layer=call("nn.Dropout", to.key(row, "rate", layer.rate)))]


@STEPS.of(layers.PRelu)
def prelu(to: PyTorch, row: Row, layer: layers.PRelu) -> list[Step]:
    shape = row.output
    own = [at for at in slope_axes(shape, layer) if shape.axes[at] > 1]
    count = prod(shape.axes[at] for at in own)
    step = to.weighted(layer, call("nn.PReLU", to.channels(row, count) if own else None))
    return (
        [step] if own in ([], [shape.channel_axis]) else arranging.as_channels(to, row, own, step)
    )


@STEPS.of(layers.Rescale)
def rescale(to: PyTorch, row: Row, layer: layers.Rescale) -> list[Step]:
    shape = row.output
    changes = [("*", layer.factor, "factor", 1), ("+", layer.offset, "offset", 0)]
    return [
        to.constant(operator, to.laid_along(shape, [shape.channel_axis], values), suffix)
        for operator, values, suffix, neutral in changes
        if set(values) != {neutral}
    ] or [to.identity()]


@STEPS.of(layers.Normalize)
def normalize(to: PyTorch, row: Row, layer: layers.Normalize) -> list[Step]:
    shape, positions = row.output, row.output.positions(layer.axis)
    if layer.mean or layer.variance:
        deviation = [max(sqrt(max(each, 0)), 1e-7) for each in layer.variance or [1.0]]
        return [
            to.constant("-", to.laid_along(shape, positions, layer.mean or [0.0]), "mean"),
            to.constant("/", to.laid_along(shape, positions, deviation), "std"),
        ]
    first, second = (
        filled(to, row, positions, fill, operator, suffix, "nn.Buffer")
        for fill, operator, suffix in (("zeros", "-", "mean"), ("ones", "/", "std"))
    )
    return [first._replace(note="Copy the data's mean and deviation into these."), second]


def filled(
    to: PyTorch,
    row: Row,
    positions: Sequence[int],
    fill: str,
    operator: str,
    suffix: str,
    holder: str,
) -> Step:
    """A tensor of ones or zeros along `positions`, which `operator` joins with the input."""
    first, *rest = to.spread(row.output, positions)
    sizes = [to.channels(row, first), *(Value(size, "size") for size in rest)]
    is_frozen = holder == "nn.Parameter" and not to.owner(row).layer.trainable
    tensor = call(
        holder, call(f"torch.{fill}", *sizes), requires_grad="False" if is_frozen else None
    )
    return Step(suffix, None, lambda x, held: infix(operator, x, held), tensor, True)


def offset(to: PyTorch, row: Row, layer: layers.Affine) -> Step:
    return filled(to, row, layer.feature_axes(row.output), "zeros", "+", "bias", "nn.Parameter")


@STEPS.of(layers.Scale)
def scale(to: PyTorch, row: Row, layer: layers.Scale) -> list[Step]:
    positions, steps = layer.feature_axes(row.output), []
    if layer.affine and layer.scale:
        steps.append(filled(to, row, positions, "ones", "*", "weight", "nn.Parameter"))
    if layer.affine and layer.bias:
        steps.append(offset(to, row, layer))
    return steps or [to.identity()]


def norm(
    to: PyTorch,
    row: Row,
    layer: layers.Affine,
    name: str,
    *settings: Code | None,
    affine: str = "affine",
) -> tuple[Step, list[Step]]:
    """The module, and the offset that must follow it if it has no factor."""
    scales = layer.affine and layer.scale
    module = call(
        name,
        *settings,
        to.option("eps", row, "eps", getattr(layer, "eps", None), 1e-5),
        to.option(affine, row, "affine", scales, "Instance" not in name),
        to.option("bias", row, "bias", layer.bias or not scales, True),
    )
    needs_offset = layer.affine and layer.bias and not scales
    return to.weighted(layer, module), [offset(to, row, layer)] * needs_offset


@STEPS.of(layers.BatchNorm)
def batchnorm(to: PyTorch, row: Row, layer: layers.BatchNorm) -> list[Step]:
    shape = row.output
    positions = layer.feature_axes(shape)
    is_usual = positions == [shape.channel_axis] and len(shape.spatial) <= 3
    step, after = norm(
        to,
        row,
        layer,
        f"nn.BatchNorm{max(len(shape.spatial), 1) if is_usual else 1}d",
        to.channels(row, prod(layer.features(shape))),
        to.momentum(row, layer, 0.1),
        None if layer.track_running_stats else "track_running_stats=False",
    )
    if layer.renorm:
        step = step._replace(note="PyTorch has no batch renormalisation: this is the plain kind.")
    return [*([step] if is_usual else arranging.as_channels(to, row, positions, step)), *after]


@STEPS.of(layers.LayerNorm)
def layernorm(to: PyTorch, row: Row, layer: layers.LayerNorm) -> list[Step]:
    shape = row.output
    chosen = [at for at in to.order(shape) if at in layer.feature_axes(shape)]
    sizes = tuple(shape.axes[at] for at in chosen) or (1,)
    size = to.channels(row, sizes[0]) if len(sizes) == 1 else Value(sizes, "shape")
    step, after = norm(to, row, layer, "nn.LayerNorm", size, affine="elementwise_affine")
    if not chosen:
        whole = to.reshaped(to.sizes(shape), "split")
        return [to.reshaped([shape.size, 1], "merge"), step, whole, *after]
    order = [*(at for at in to.order(shape) if at not in chosen), *chosen]
    return [*arranging.in_order(to, row, order, [step]), *after]


@STEPS.of(layers.GroupNorm)
def groupnorm(to: PyTorch, row: Row, layer: layers.GroupNorm) -> list[Step]:
    groups = to.key(row, "groups", layer.groups)
    step, after = norm(to, row, layer, "nn.GroupNorm", groups, to.channels(row))
    return [step, *after]


@STEPS.of(layers.InstanceNorm)
def instancenorm(to: PyTorch, row: Row, layer: layers.InstanceNorm) -> list[Step]:
    channels, spatial = to.channels(row), row.output.spatial
    if prod(spatial) > 1:
        step, after = norm(to, row, layer, f"nn.InstanceNorm{len(spatial)}d", channels)
    else:
        # InstanceNorm refuses a map of one cell; a group per channel is the same function.
        step, after = norm(to, row, layer, "nn.GroupNorm", channels, channels)
    return [step, *after]


@STEPS.of(layers.LocalResponseNorm)
def lrn(to: PyTorch, row: Row, layer: layers.LocalResponseNorm) -> list[Step]:
    defaults = {"alpha": 1e-4, "beta": 0.75, "k": 1.0}
    settings = (to.option(key, row, key, getattr(layer, key), defaults[key]) for key in defaults)
    step = Step(layer=call("nn.LocalResponseNorm", to.key(row, "size", layer.size), *settings))
    return [step] if row.output.spatial else arranging.as_channels(to, row, [0], step)


@STEPS.of(layers.ChannelShuffle)
def channel_shuffle(to: PyTorch, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
    if not row.output.spatial:
        return arranging.shuffle_by_hand(to, row, layer)
    return [Step(layer=call("nn.ChannelShuffle", to.key(row, "groups", layer.groups)))]


@STEPS.of(layers.Arithmetic)
def arithmetic(to: PyTorch, row: Row, layer: layers.Arithmetic) -> list[Step]:
    def joined(*inputs: Code) -> Code:
        operands = arranging.operands(to, row, inputs)
        if layer.type == "maximum":
            return reduce(lambda a, b: call("torch.maximum", a, b), operands)
        return infix(_OPERATORS["add" if layer.type == "average" else layer.type], *operands)

    step = Step(function=joined)
    if layer.type == "average":
        return [step, to.constant("/", len(row.arriving), "count")]
    return [step]


@STEPS.of(layers.Concat)
def concat(to: PyTorch, row: Row, layer: layers.Concat) -> list[Step]:
    [axis] = to.axes(row.output, [row.output.position(layer.axis)])
    dim = to.key(row, "axis", axis)
    return [Step(function=lambda *inputs: call("torch.cat", listing(inputs), dim=dim))]
