"""Every class of layer in PyTorch."""

from collections.abc import Sequence
from functools import reduce
from math import prod, sqrt
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.code import Brackets, Code, Keyword, Value, call, infix, listing, words
from convcalc.exporters.steps import (
    Sides,
    Step,
    Translator,
    compact,
    cuts_and_margins,
    is_trained,
    nested,
    overhangs,
    slope_axes,
    typed_bias,
)
from convcalc.layers import Layer, Window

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
    "leaky_relu": "LeakyReLU",
    "elu": "ELU",
    "gelu": "GELU",
    "softmax": "Softmax",
    "log_softmax": "LogSoftmax",
}
_PADS = {"reflect": "Reflection", "replicate": "Replication", "circular": "Circular"}
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_REDUCTIONS = {"mean": "mean", "sum": "sum", "max": "amax", "l2": "linalg.vector_norm"}
_SOFTMAX_NOTE = "The final softmax is left to the loss: nn.CrossEntropyLoss takes scores."


def _function(kind: str, *settings: Code) -> Step:
    name = f"torch.{kind}" if kind in ("sigmoid", "tanh") else f"F.{kind}"
    module = call(f"nn.{_FUNCTIONS[kind]}", *settings)
    return Step(layer=module, function=lambda x: call(name, x, *settings), nests=True)


def _padding(sides: Sides, suffix: str, mode: str = "zeros", value: Code | None = None) -> Step:
    kind = _PADS.get(mode, "Constant" if value else "Zero")
    cells = Value(compact([side for pair in reversed(sides) for side in pair]), "padding")
    return Step(suffix, call(f"nn.{kind}Pad{len(sides)}d", cells, value))


def _cropping(sides: Sides, suffix: str) -> Step:
    step = _padding([(-before, -after) for before, after in sides], suffix)
    return step._replace(note="Negative padding crops.")


def _tensor(values: Any) -> Code:
    return call("torch.tensor", Value(values, "values"))


class PyTorchLayers(Translator):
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

    def sliding(self, row: Row, windows: list[Window], stride: Any = 1) -> list[Code]:
        """The kernel, the stride unless it is `stride`, and the dilation."""
        return [
            self.option("kernel_size", row, "kernel", compact([w.kernel for w in windows])),
            self.option("stride", row, "stride", compact([w.stride for w in windows]), stride),
            self.option("dilation", row, "dilation", compact([w.dilation for w in windows]), 1),
        ]

    def convolution(self, row: Row, layer: layers.Convolution) -> list[Step]:
        shape = row.arriving[0]
        windows = layer.windows(shape)
        sides = [(w.before, w.after) for w in windows]
        padding, mode, steps = compact([w.before for w in windows]), layer.padding_mode, []
        if any(before != after for before, after in sides):
            padding, mode, steps = 0, "zeros", [_padding(sides, "pad", mode)]
        elif layer.padding == "same" and max(layer.stride) == 1:
            padding = "same"
        name, channels = f"nn.Conv{len(windows)}d", self.channels(row)
        filters: Code = self.key(row, "filters", row.output.channels)
        middle, groups = channels, channels
        if isinstance(layer, layers.Conv):
            groups = self.key(row, "groups", layer.groups)
        elif (count := shape.channels * getattr(layer, "multiplier", 1)) != shape.channels:
            middle = Value(count, "channels")
        settings = [
            *self.sliding(row, windows),
            self.option("padding", row, "padding", padding, 0),
            self.option("padding_mode", row, "padding_mode", mode, "zeros"),
            Keyword("groups", groups, 1),
        ]
        has_bias = self.option("bias", row, "bias", bool(layer.bias), True)
        if isinstance(layer, layers.SeparableConv):
            first_bias = has_bias if layer.depthwise_bias else Keyword("bias", "False")
            depthwise = call(name, channels, middle, *settings, first_bias)
            pointwise = call(name, middle, filters, "kernel_size=1", has_bias)
            return [
                *steps,
                self.weighted(layer, depthwise, "depthwise"),
                self.weighted(layer, pointwise, "pointwise", bias=typed_bias(layer)),
            ]
        filters = filters if isinstance(layer, layers.Conv) else middle
        module = call(name, channels, filters, *settings, has_bias)
        weight = None
        if given := getattr(layer, "weights", None):
            order = [0, *(at + 1 for at in self.order(shape))]
            weight = nested(given.flat, layer.filter_bank(shape), order)
        return [*steps, self.weighted(layer, module, weight=weight, bias=typed_bias(layer))]

    def conv_transpose(self, row: Row, layer: layers.ConvTranspose) -> list[Step]:
        shape = row.arriving[0]
        windows = layer.windows(shape)
        paddings, extras, cuts = [], [], []
        for w in windows:
            fits = 0 <= w.before - w.after < max(w.stride, w.dilation)
            padding = w.before if fits else max(min(w.before, w.after), 0)
            extra = max(padding - w.after, 0)
            paddings.append(padding)
            extras.append(extra)
            cuts.append((w.before - padding, w.after + extra - padding))
        module = call(
            f"nn.ConvTranspose{len(windows)}d",
            self.channels(row),
            self.key(row, "filters", layer.filters),
            *self.sliding(row, windows),
            self.option("padding", row, "padding", compact(paddings), 0),
            self.option("output_padding", row, "output_padding", compact(extras), 0),
            self.option("groups", row, "groups", layer.groups, 1),
            self.option("bias", row, "bias", bool(layer.bias), True),
        )
        weight = None
        if layer.weights:
            # PyTorch holds, for each input channel, the filters of its group.
            _, *one = layer.filter_bank(shape)
            channel, *kernel = (at + 2 for at in self.order(shape))
            grouped = layer.groups, layer.filters // layer.groups, *one
            groups = nested(layer.weights.flat, grouped, [0, channel, 1, *kernel])
            weight = [filters for group in groups for filters in group]
        step = self.weighted(layer, module, weight=weight, bias=typed_bias(layer))
        return [step, _cropping(cuts, "crop")] if any(map(any, cuts)) else [step]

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

    def pool(self, row: Row, layer: layers.Pool) -> list[Step]:
        windows = layer.windows(row.arriving[0])
        is_average = isinstance(layer, layers.AvgPool)
        counts_padding = isinstance(layer, layers.AvgPool) and layer.counts_padding
        name = f"nn.{'Avg' if is_average else 'Max'}Pool{len(windows)}d"
        settings = self.sliding(row, windows, compact([w.kernel for w in windows]))
        settings = settings[:2] if is_average else settings
        for ceil_mode in (layer.ceil_mode, not layer.ceil_mode):
            if _pools_alike(row, layer, windows, ceil_mode):
                padding = compact([w.before for w in windows])
                skips_padding = is_average and padding != 0 and not counts_padding
                module = call(
                    name,
                    *settings,
                    self.option("padding", row, "padding", padding, 0),
                    self.option("ceil_mode", row, "ceil_mode", ceil_mode, False),
                    count_include_pad="False" if skips_padding else None,
                )
                return [Step(layer=module)]
        sides, step = overhangs(row, windows), Step(layer=call(name, *settings))
        if isinstance(layer, layers.AvgPool):
            return self.average_by_hand(row, layer, step)
        return [_padding(sides, "pad", value="-torch.inf"), step]

    def padding(self, sides: Sides, suffix: str) -> Step:
        return _padding(sides, suffix)

    def multiplied(self, factors: Any, suffix: str) -> Step:
        return self.constant("*", factors, suffix)

    def global_pool(self, row: Row, layer: layers.GlobalPool) -> list[Step]:
        kind = "Avg" if layer.type == "global_avgpool" else "Max"
        step = Step(layer=call(f"nn.Adaptive{kind}Pool{len(row.arriving[0].spatial)}d", "1"))
        return [step] if layer.keepdims else [step, self.flattened("flatten")]

    def adaptive_pool(self, row: Row, layer: layers.AdaptivePool) -> list[Step]:
        kind, sizes = "Avg" if layer.type == "adaptive_avgpool" else "Max", row.output.spatial
        size = self.key(row, "size", compact(sizes))
        return [Step(layer=call(f"nn.Adaptive{kind}Pool{len(sizes)}d", size))]

    def pad(self, row: Row, layer: layers.Pad) -> list[Step]:
        sides = layer.sides(row.arriving[0])
        if layer.mode == "zeros":
            value = self.key(row, "value", layer.value) if layer.value else None
            return [_padding(sides, "", value=value)]
        cuts, margins = cuts_and_margins(sides)
        step = _padding(margins, "", layer.mode)
        return [_cropping(cuts, "crop"), step] if any(map(any, cuts)) else [step]

    def crop(self, row: Row, layer: layers.Crop) -> list[Step]:
        return [_cropping(layer.sides(*row.arriving), "")]

    def upsample(self, row: Row, layer: layers.Upsample) -> list[Step]:
        count = len(row.output.spatial)
        corners = "True" if layer.align_corners and layer.mode != "nearest" else None
        if layer.mode == "cubic" and count != 2:

            def resize(height: int, width: int, suffix: str) -> Step:
                size = Value((height, width), "size")
                module = call("nn.Upsample", size=size, mode='"bicubic"', align_corners=corners)
                return Step(suffix, module)

            return self.resized_by_axis(row, resize)
        if layer.size or len(row.arriving) > 1:
            target = self.option("size", row, "size", compact(row.output.spatial))
        else:
            factors = [int(each) if each.is_integer() else each for each in layer.scale]
            target = self.option("scale_factor", row, "scale", compact(factors))
        prefix = "" if layer.mode == "nearest" else ("", "bi", "tri")[count - 1]
        mode = self.option("mode", row, "mode", prefix + layer.mode, "nearest")
        return [Step(layer=call("nn.Upsample", target, mode, align_corners=corners))]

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


def _pools_alike(row: Row, layer: layers.Pool, windows: list[Window], ceil_mode: bool) -> bool:
    """Whether PyTorch's pool, padded on both sides as the layer is at the start, does the same."""
    native = layer.model_copy(update={"ceil_mode": ceil_mode})
    counts_padding = isinstance(layer, layers.AvgPool) and layer.counts_padding
    sizes = row.arriving[0].spatial
    for size, count, w, (_, reach) in zip(
        sizes, row.output.spatial, windows, overhangs(row, windows), strict=True
    ):
        if w.before > w.kernel // 2 or native.positions(size, w._replace(after=w.before)) != count:
            return False
        if counts_padding and min(w.before, reach) != w.after:
            return False
        if isinstance(layer, layers.AvgPool) and len(sizes) == 3 and size < w.kernel:
            return False
    return True
