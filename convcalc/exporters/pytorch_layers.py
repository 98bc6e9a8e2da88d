"""PyTorch's dense layer, functions, norms and merges."""

from collections.abc import Sequence
from functools import reduce
from math import prod, sqrt
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.arranging import Arranging
from convcalc.exporters.code import Brackets, Code, Value, call, infix, listing, words
from convcalc.exporters.steps import (
    Step,
    is_trained,
    nested,
    slope_axes,
    typed_bias,
)
from convcalc.layers import Layer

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
_REDUCTIONS = {"mean": "mean", "sum": "sum", "max": "amax", "l2": "linalg.vector_norm"}
_SOFTMAX_NOTE = "The final softmax is left to the loss: nn.CrossEntropyLoss takes scores."


def _function(kind: str, *settings: Code) -> Step:
    name = f"torch.{kind}" if kind in ("sigmoid", "tanh") else f"F.{kind}"
    module = call(f"nn.{_FUNCTIONS[kind]}", *settings)
    return Step(layer=module, function=lambda x: call(name, x, *settings), nests=True)


def _tensor(values: Any) -> Code:
    return call("torch.tensor", Value(values, "values"))


class PyTorchLayers(Arranging):
    channels_first = True

    def permuted(self, axes: tuple[int, ...], suffix: str) -> Step:
        return Step(suffix, function=lambda x: call(words(x, ".permute"), *map(str, (0, *axes))))

    def reshaped(self, sizes: Sequence[int], suffix: str) -> Step:
        given = [Value(size, "size") for size in sizes]
        return Step(suffix, function=lambda x: call(words(x, ".reshape"), "-1", *given))

    def flattened(self, suffix: str) -> Step:
        return Step(suffix, call("nn.Flatten"), lambda x: call("torch.flatten", x, "1"), nests=True)

    def identity(self) -> Step:
        return Step(layer=call("nn.Identity"))

    def reduction(self, mode: str, axes: Value, keepdims: bool) -> Step:
        name = f"torch.{_REDUCTIONS[mode]}"
        keep = "True" if keepdims else None
        return Step(function=lambda x: call(name, x, dim=axes, keepdim=keep))

    def weighted(self, layer: Layer, module: Brackets, suffix: str = "", **start: Any) -> Step:
        """`start` holds the values that the module's tensors start from, by their names."""
        if given := {name: Value(values, name) for name, values in start.items() if values}:
            self.helpers.add("starting_from")
            module = call("starting_from", module, **given)
        if not is_trained(layer):
            self.helpers.add("frozen")
            module = call("frozen", module)
        return Step(suffix, module, has_weights=True)

    def dense(self, row: Row, layer: layers.Dense) -> list[Step]:
        features = layer.features(row.arriving[0])
        module = call(
            "nn.Linear",
            self.channels(row, features),
            self.key(row, "units", layer.units),
            self.option("bias", row, "bias", bool(layer.bias), True),
        )
        weight = layer.weights and nested(layer.weights.flat, (features, layer.units), (1, 0))
        step = self.weighted(layer, module, weight=weight, bias=typed_bias(layer))
        return self.around_dense(row, layer, step)

    def multiplied(self, factors: Any, suffix: str) -> Step:
        return self.constant("*", factors, suffix)

    def activation(self, row: Row, layer: layers.Activation) -> list[Step]:
        if layer.type in ("exp", "log", "abs"):
            return [Step(function=lambda x: call(f"torch.{layer.type}", x), nests=True)]
        return [self.identity() if layer.type == "identity" else _function(layer.type)]

    def leaky(self, row: Row, layer: layers.Leaky) -> list[Step]:
        name, default = ("alpha", 1.0) if layer.type == "elu" else ("negative_slope", 0.01)
        return [_function(layer.type, self.option(name, row, "alpha", layer.alpha, default))]

    def gelu(self, row: Row, layer: layers.Gelu) -> list[Step]:
        return [_function("gelu", *['approximate="tanh"'] * layer.approximate)]

    def clip(self, row: Row, layer: layers.Clip) -> list[Step]:
        if layer.min is None and layer.max is None:
            return [self.identity()]
        bounds = [self.option(key, row, key, getattr(layer, key), None) for key in ("min", "max")]
        return [Step(function=lambda x: call("torch.clamp", x, *bounds), nests=True)]

    def power(self, row: Row, layer: layers.Power) -> list[Step]:
        exponent = self.key(row, "exponent", layer.exponent)
        return [Step(function=lambda x: call("torch.pow", x, exponent), nests=True)]

    def softmax(self, row: Row, layer: layers.Softmax) -> list[Step]:
        [axis] = self.axes(row.output, [row.output.position(layer.axis)])
        is_last = layer.activation is None
        if layer.type == "softmax" and axis == 1 and is_last and not self.readers[row.position]:
            return [Step(note=_SOFTMAX_NOTE)]
        return [_function(layer.type, self.option("dim", row, "axis", axis))]

    def dropout(self, row: Row, layer: layers.Dropout) -> list[Step]:
        return [Step(layer=call("nn.Dropout", self.key(row, "rate", layer.rate)))]

    def prelu(self, row: Row, layer: layers.PRelu) -> list[Step]:
        shape = row.output
        own = [at for at in slope_axes(shape, layer) if shape.axes[at] > 1]
        count = prod(shape.axes[at] for at in own)
        step = self.weighted(layer, call("nn.PReLU", self.channels(row, count) if own else None))
        return [step] if own in ([], [shape.channel_axis]) else self.as_channels(row, own, step)

    def constant(self, operator: str, values: Any, suffix: str) -> Step:
        if not isinstance(values, list):
            number = Value(values, suffix)
            return Step(suffix, function=lambda x: infix(operator, x, number))
        buffer = call("nn.Buffer", _tensor(values))
        return Step(suffix, function=lambda x, held: infix(operator, x, held), tensor=buffer)

    def rescale(self, row: Row, layer: layers.Rescale) -> list[Step]:
        shape = row.output
        changes = [("*", layer.factor, "factor", 1), ("+", layer.offset, "offset", 0)]
        return [
            self.constant(operator, self.laid_along(shape, [shape.channel_axis], values), suffix)
            for operator, values, suffix, neutral in changes
            if set(values) != {neutral}
        ] or [self.identity()]

    def normalize(self, row: Row, layer: layers.Normalize) -> list[Step]:
        shape, positions = row.output, row.output.positions(layer.axis)
        if layer.mean or layer.variance:
            deviation = [max(sqrt(max(each, 0)), 1e-7) for each in layer.variance or [1.0]]
            return [
                self.constant("-", self.laid_along(shape, positions, layer.mean or [0.0]), "mean"),
                self.constant("/", self.laid_along(shape, positions, deviation), "std"),
            ]
        first, second = (
            self.filled(row, positions, fill, operator, suffix, "nn.Buffer")
            for fill, operator, suffix in (("zeros", "-", "mean"), ("ones", "/", "std"))
        )
        return [first._replace(note="Copy the data's mean and deviation into these."), second]

    def filled(
        self, row: Row, positions: Sequence[int], fill: str, operator: str, suffix: str, holder: str
    ) -> Step:
        """A tensor of ones or zeros along `positions`, which `operator` joins with the input."""
        first, *rest = self.spread(row.output, positions)
        sizes = [self.channels(row, first), *(Value(size, "size") for size in rest)]
        is_frozen = holder == "nn.Parameter" and not self.owner(row).layer.trainable
        tensor = call(
            holder, call(f"torch.{fill}", *sizes), requires_grad="False" if is_frozen else None
        )
        return Step(suffix, None, lambda x, held: infix(operator, x, held), tensor, True)

    def offset(self, row: Row, layer: layers.Affine) -> Step:
        return self.filled(
            row, layer.feature_axes(row.output), "zeros", "+", "bias", "nn.Parameter"
        )

    def scale(self, row: Row, layer: layers.Scale) -> list[Step]:
        positions, steps = layer.feature_axes(row.output), []
        if layer.affine and layer.scale:
            steps.append(self.filled(row, positions, "ones", "*", "weight", "nn.Parameter"))
        if layer.affine and layer.bias:
            steps.append(self.offset(row, layer))
        return steps or [self.identity()]

    def norm(
        self,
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
            self.option("eps", row, "eps", getattr(layer, "eps", None), 1e-5),
            self.option(affine, row, "affine", scales, "Instance" not in name),
            self.option("bias", row, "bias", layer.bias or not scales, True),
        )
        needs_offset = layer.affine and layer.bias and not scales
        return self.weighted(layer, module), [self.offset(row, layer)] * needs_offset

    def batchnorm(self, row: Row, layer: layers.BatchNorm) -> list[Step]:
        shape = row.output
        positions = layer.feature_axes(shape)
        is_usual = positions == [shape.channel_axis] and len(shape.spatial) <= 3
        step, after = self.norm(
            row,
            layer,
            f"nn.BatchNorm{max(len(shape.spatial), 1) if is_usual else 1}d",
            self.channels(row, prod(layer.features(shape))),
            self.momentum(row, layer, 0.1),
            None if layer.track_running_stats else "track_running_stats=False",
        )
        if layer.renorm:
            step = step._replace(
                note="PyTorch has no batch renormalisation: this is the plain kind."
            )
        return [*([step] if is_usual else self.as_channels(row, positions, step)), *after]

    def layernorm(self, row: Row, layer: layers.LayerNorm) -> list[Step]:
        shape = row.output
        chosen = [at for at in self.order(shape) if at in layer.feature_axes(shape)]
        sizes = tuple(shape.axes[at] for at in chosen) or (1,)
        size = self.channels(row, sizes[0]) if len(sizes) == 1 else Value(sizes, "shape")
        step, after = self.norm(row, layer, "nn.LayerNorm", size, affine="elementwise_affine")
        if not chosen:
            whole = self.reshaped(self.sizes(shape), "split")
            return [self.reshaped([shape.size, 1], "merge"), step, whole, *after]
        order = [*(at for at in self.order(shape) if at not in chosen), *chosen]
        return [*self.in_order(row, order, [step]), *after]

    def groupnorm(self, row: Row, layer: layers.GroupNorm) -> list[Step]:
        groups = self.key(row, "groups", layer.groups)
        step, after = self.norm(row, layer, "nn.GroupNorm", groups, self.channels(row))
        return [step, *after]

    def instancenorm(self, row: Row, layer: layers.InstanceNorm) -> list[Step]:
        channels, spatial = self.channels(row), row.output.spatial
        if prod(spatial) > 1:
            step, after = self.norm(row, layer, f"nn.InstanceNorm{len(spatial)}d", channels)
        else:
            # InstanceNorm refuses a map of one cell; a group per channel is the same function.
            step, after = self.norm(row, layer, "nn.GroupNorm", channels, channels)
        return [step, *after]

    def lrn(self, row: Row, layer: layers.LocalResponseNorm) -> list[Step]:
        defaults = {"alpha": 1e-4, "beta": 0.75, "k": 1.0}
        settings = (
            self.option(key, row, key, getattr(layer, key), defaults[key]) for key in defaults
        )
        step = Step(
            layer=call("nn.LocalResponseNorm", self.key(row, "size", layer.size), *settings)
        )
        return [step] if row.output.spatial else self.as_channels(row, [0], step)

    def channel_shuffle(self, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
        if not row.output.spatial:
            return self.shuffle_by_hand(row, layer)
        return [Step(layer=call("nn.ChannelShuffle", self.key(row, "groups", layer.groups)))]

    def arithmetic(self, row: Row, layer: layers.Arithmetic) -> list[Step]:
        def joined(*inputs: Code) -> Code:
            operands = self.operands(row, inputs)
            if layer.type == "maximum":
                return reduce(lambda a, b: call("torch.maximum", a, b), operands)
            return infix(_OPERATORS["add" if layer.type == "average" else layer.type], *operands)

        step = Step(function=joined)
        if layer.type == "average":
            return [step, self.constant("/", len(row.arriving), "count")]
        return [step]

    def concat(self, row: Row, layer: layers.Concat) -> list[Step]:
        [axis] = self.axes(row.output, [row.output.position(layer.axis)])
        dim = self.key(row, "axis", axis)
        return [Step(function=lambda *inputs: call("torch.cat", listing(inputs), dim=dim))]
