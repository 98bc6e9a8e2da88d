"""Every class of layer in Keras."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.code import Code, Keyword, Value, call, infix, literal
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
    subscript,
    typed_bias,
)
from convcalc.layers import Layer, Window

_FUNCTIONS = {
    **{
        name: name
        for name in ("relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh", "softplus")
    },
    "hardswish": "hard_silu",
    "hardsigmoid": "hard_sigmoid",
    "exp": "exponential",
}
_MERGES = {"add": "Add", "multiply": "Multiply", "maximum": "Maximum", "average": "Average"}
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softplus", "softmax", "abs", "exp")
_INTERPOLATIONS = {"nearest": "nearest", "linear": "bilinear", "cubic": "bicubic"}


def _pairs(sides: Sides) -> Any:
    """As ZeroPadding and Cropping take them; in one dimension, a pair is before and after."""
    if len(sides) == 1 or len({side for pair in sides for side in pair}) == 1:
        return compact(sides[0])
    return tuple(sides)


def _cropping(sides: Sides, suffix: str) -> Step:
    return Step(suffix, call(f"layers.Cropping{len(sides)}D", Value(_pairs(sides), "cropping")))


def _padded_by_hand(sides: Sides, suffix: str, **settings: Code) -> Step:
    widths = Value(((0, 0), *sides, (0, 0)), "padding")
    return Step(suffix, function=lambda x: call("keras.ops.pad", x, widths, **settings))


def _function_name(row: Row, function: Layer) -> str | None:
    """What `activation=` calls the function, if it is one of those."""
    if isinstance(function, layers.Softmax):
        on_channels = row.output.position(function.axis) == row.output.channel_axis
        return function.type if on_channels else None
    if isinstance(function, layers.Gelu):
        return None if function.approximate else "gelu"
    if isinstance(function, layers.Leaky):
        return function.type if function.alpha == (1 if function.type == "elu" else 0.2) else None
    return _FUNCTIONS.get(function.type)


class KerasLayers(Translator):
    channels_first = False

    def permuted(self, axes: tuple[int, ...], suffix: str) -> Step:
        return Step(suffix, call("layers.Permute", literal(axes)))

    def reshaped(self, sizes: Sequence[int], suffix: str) -> Step:
        return Step(suffix, call("layers.Reshape", Value(tuple(sizes), "shape")))

    def flattened(self, suffix: str) -> Step:
        return Step(suffix, call("layers.Flatten"))

    def identity(self) -> Step:
        return Step(layer=call("layers.Identity"))

    def reduction(self, mode: str, axes: Value, keepdims: bool) -> Step:
        def reduced(x: Code) -> Code:
            keep = "True" if keepdims else None
            if mode != "l2":
                return call(f"keras.ops.{mode}", x, axis=axes, keepdims=keep)
            total = call("keras.ops.sum", call("keras.ops.square", x), axis=axes, keepdims=keep)
            return call("keras.ops.sqrt", total)

        return Step(function=reduced)

    def padding(self, sides: Sides, suffix: str, row: Row | None = None) -> Step:
        cells = Value(_pairs(sides), "padding", row and (row.position, "padding"))
        return Step(suffix, call(f"layers.ZeroPadding{len(sides)}D", cells))

    def padded(self, row: Row, sides: Sides, mode: str, suffix: str) -> Step:
        if mode == "zeros":
            return self.padding(sides, suffix, row)
        return _padded_by_hand(sides, suffix, mode=literal(_PAD_MODES[mode]))

    def multiplied(self, factors: Any, suffix: str) -> Step:
        return Step(suffix, call("layers.Rescaling", Value(factors, "factor")))

    def weighted(
        self, layer: Layer, name: str, *settings: Code | None, suffix: str = "", **start: Any
    ) -> Step:
        """`start` holds the values that the layer's tensors start from, by their names."""
        given = {
            f"{tensor}_initializer": call("keras.initializers.Constant", Value(values, tensor))
            for tensor, values in start.items()
            if values
        }
        trainable = None if is_trained(layer) else "False"
        return Step(suffix, call(name, *settings, **given, trainable=trainable), has_weights=True)

    def with_activation(self, row: Row, layer: Layer, steps: list[Step]) -> list[Step]:
        assert layer.activation
        name, last = _function_name(row, layer.activation), steps[-1]
        if not (name and row.is_weight_layer and last.layer and last.has_weights) or not all(
            other.layer.activation == layer.activation and self._lies_alike(row, other)
            for other in self.sharers(row)
        ):
            return super().with_activation(row, layer, steps)
        items = (*last.layer.items, self.option("activation", row, "activation", name))
        return [*steps[:-1], last._replace(layer=replace(last.layer, items=items))]

    def _lies_alike(self, row: Row, other: Row) -> bool:
        """Whether two rows with one set of weights also take the same steps around them."""
        sides = [
            getattr(each.layer, key, None)
            for each in (row, other)
            for key in ("padding", "output_padding", "padding_mode")
        ]
        return sides[:3] == sides[3:] and len(row.shape) == len(other.shape)

    def sliding(self, row: Row, windows: list[Window], padding: str) -> list[Code]:
        return [
            self.key(row, "kernel", compact([w.kernel for w in windows])),
            self.option("strides", row, "stride", compact([w.stride for w in windows]), 1),
            self.option("padding", row, "padding", padding, "valid"),
            self.option(
                "dilation_rate", row, "dilation", compact([w.dilation for w in windows]), 1
            ),
        ]

    def padding_word(self, row: Row, layer: layers.Convolution) -> str | None:
        """Keras's word for the layer's padding, if it has one."""
        shape = row.arriving[0]
        windows = layer.windows(shape)
        if layer.padding == "valid" or layer.padding == ((0, 0),):
            return "valid"
        if layer.padding_mode != "zeros" or not all(
            self._lies_alike(row, other) for other in self.sharers(row)
        ):
            return None
        if layer.padding == "same" or (layer.padding == "causal" and type(layer) is layers.Conv):
            return str(layer.padding)
        if not any(w.before or w.after for w in windows):
            return "valid"
        # With a stride, `same` pads by other cells than a number does.
        is_strided = max(layer.stride) > 1 or "stride" in self.bound.get(row.position, ())
        same = layer.model_copy(update={"padding": "same"})
        return "same" if not is_strided and same.windows(shape) == windows else None

    def convolution(self, row: Row, layer: layers.Convolution) -> list[Step]:
        shape = row.arriving[0]
        windows = layer.windows(shape)
        count, after = len(windows), []
        is_plain = isinstance(layer, layers.Conv) or count == 3
        word = self.padding_word(row, layer)
        if is_plain and max(layer.stride) > 1 and max(layer.dilation) > 1:
            cuts = [f"::{w.stride}" for w in windows]
            note = "Keras takes a stride or a dilation, so the stride is a slice."
            after = [Step("stride", function=lambda x: subscript(x, ":", *cuts), note=note)]
            word, windows = (
                word if word == "valid" else None,
                [w._replace(stride=1) for w in windows],
            )
        sides = [(w.before, w.after) for w in windows]
        before = [] if word else [self.padded(row, sides, layer.padding_mode, "pad")]
        settings = self.sliding(row, windows, word or "valid")
        filters = self.key(row, "filters", row.output.channels)
        has_bias, bias = (
            self.option("use_bias", row, "bias", bool(layer.bias), True),
            typed_bias(layer),
        )
        kernel = None
        if given := getattr(layer, "weights", None):
            kernel = nested(
                given.flat, layer.filter_bank(shape), [*(at + 1 for at in self.order(shape)), 0]
            )
        if isinstance(layer, layers.Conv):
            groups = self.option("groups", row, "groups", layer.groups, 1)
            step = self.weighted(
                layer,
                f"layers.Conv{count}D",
                filters,
                *settings,
                groups,
                has_bias,
                kernel=kernel,
                bias=bias,
            )
            return [*before, step, *after]
        assert isinstance(layer, layers.DepthwiseConv | layers.SeparableConv)
        multiplier = self.option("depth_multiplier", row, "multiplier", layer.multiplier, 1)
        if count == 3:  # Keras has no depthwise layer for volumes
            name, middle = "layers.Conv3D", Value(shape.channels * layer.multiplier, "channels")
            settings, start = (
                [middle, *settings, Keyword("groups", self.channels(row))],
                {"kernel": kernel},
            )
        else:
            name, settings = f"layers.DepthwiseConv{count}D", [*settings, multiplier]
            start = {"depthwise": given and self._by_group(row, layer, shape.channels, (0, 1))}
        if isinstance(layer, layers.DepthwiseConv):
            return [
                *before,
                self.weighted(layer, name, *settings, has_bias, **start, bias=bias),
                *after,
            ]
        if count < 3 and not (layer.bias and layer.depthwise_bias):
            name = f"layers.SeparableConv{count}D"
            return [*before, self.weighted(layer, name, filters, *settings, has_bias, bias=bias)]
        first_bias = has_bias if layer.depthwise_bias else Keyword("use_bias", "False")
        return [
            *before,
            self.weighted(layer, name, *settings, first_bias, suffix="depthwise"),
            *after,
            self.weighted(
                layer, f"layers.Conv{count}D", filters, "1", has_bias, suffix="pointwise", bias=bias
            ),
        ]

    def _by_group(self, row: Row, layer: Any, groups: int, last: tuple[int, int] | None) -> Any:
        """Typed filters, with the kernel's axes first: the group's and filter's axes are `last`,
        or else each group has a tensor of its own, ending in filter and channel."""
        shape = row.arriving[0]
        count, *one = layer.filter_bank(shape)
        *kernel, channel = (at + 2 for at in self.order(shape))
        order = [*kernel, *last] if last else [0, *kernel, 1, channel]
        return nested(layer.weights.flat, (groups, count // groups, *one), order)

    def conv_transpose(self, row: Row, layer: layers.ConvTranspose) -> list[Step]:
        shape = row.arriving[0]
        windows, steps = layer.windows(shape), []
        if max(layer.stride) > 1 and max(layer.dilation) > 1:
            steps = self._spread_out(row, windows)
            windows = [w._replace(stride=1, after=w.after + w.stride - 1) for w in windows]
        is_alike = all(self._lies_alike(row, other) for other in self.sharers(row))
        word, extras = "valid", None
        same = layer.model_copy(update={"padding": "same", "output_padding": None})
        if (
            is_alike
            and not steps
            and (
                layer.padding == "same"
                or (
                    layer.padding != "valid"
                    and same.windows(shape) == windows
                    and any(w.after for w in windows)
                )
            )
        ):
            word, extras = "same", layer.output_padding if layer.padding == "same" else None
            cuts = []
        else:
            # `valid` paints a stride of cells at the least. More than that takes more input.
            grown = [max(w.stride - w.extent, 0) for w in windows]
            more = [
                max(-((w.after + cells) // w.stride), 0)
                for w, cells in zip(windows, grown, strict=True)
            ]
            if is_alike and any(more) and all(-w.after < w.stride for w in windows):
                grown, more = [max(-w.after, 0) for w in windows], [0] * len(windows)
                extras = tuple(grown)
            if any(more):
                steps.append(self.padding([(0, cells) for cells in more], "pad"))
            cuts = [
                (w.before, w.after + cells + inputs * w.stride)
                for w, cells, inputs in zip(windows, grown, more, strict=True)
            ]
        name = f"layers.Conv{len(windows)}DTranspose"
        settings = [
            self.key(row, "filters", layer.filters),
            *self.sliding(row, windows, word),
            self.option("output_padding", row, "output_padding", extras and compact(extras), None),
            self.option("use_bias", row, "bias", bool(layer.bias), True),
        ]
        kernels, bias = (
            layer.weights and self._by_group(row, layer, layer.groups, None),
            typed_bias(layer),
        )
        if layer.groups == 1:
            steps.append(
                self.weighted(layer, name, *settings, kernel=kernels and kernels[0], bias=bias)
            )
        else:
            self.helpers.add("grouped")
            biases = bias and nested(bias, (layer.groups, layer.filters // layer.groups))
            start = [
                Keyword(key, Value(values, key))
                for key, values in (("kernel", kernels), ("bias", biases))
                if values
            ]
            groups = self.option("groups", row, "groups", layer.groups)
            steps.append(self.weighted(layer, "grouped", name, *settings, groups, *start))
        return [*steps, _cropping(cuts, "crop")] if any(map(any, cuts)) else steps

    def _spread_out(self, row: Row, windows: list[Window]) -> list[Step]:
        shape = row.arriving[0]
        apart = [size for cells in shape.spatial for size in (cells, 1)]
        sides = [pair for w in windows for pair in ((0, 0), (0, w.stride - 1))]
        sizes = [size * w.stride for size, w in zip(shape.spatial, windows, strict=True)]
        note = "Keras takes a stride or a dilation, so zeros set the cells a stride apart."
        return [
            self.reshaped([*apart, shape.channels], "split")._replace(note=note),
            _padded_by_hand(sides, "zeros"),
            self.reshaped([*sizes, shape.channels], "spread"),
        ]

    def dense(self, row: Row, layer: layers.Dense) -> list[Step]:
        features = layer.features(row.arriving[0])
        step = self.weighted(
            layer,
            "layers.Dense",
            self.key(row, "units", layer.units),
            self.option("use_bias", row, "bias", bool(layer.bias), True),
            kernel=layer.weights and nested(layer.weights.flat, (features, layer.units)),
            bias=typed_bias(layer),
        )
        return self.around_dense(row, layer, step)

    @cached_property
    def never_negative(self) -> list[bool]:
        """For each row, whether it is; zeros are then as good as any padding for a maximum."""
        known: list[bool] = []
        for row in self.rows:
            last = row.layer.activation or row.layer
            passes_on = isinstance(last, layers.Pool | layers.Dropout | layers.Concat)
            known.append(
                all(known[at] for at in row.node.inputs)
                if passes_on
                else last.type in _NEVER_NEGATIVE
            )
        return known

    def pool(self, row: Row, layer: layers.Pool) -> list[Step]:
        shape = row.arriving[0]
        windows = layer.windows(shape)
        sides = overhangs(row, windows)
        name = f"layers.{'Max' if isinstance(layer, layers.MaxPool) else 'Average'}Pooling{len(windows)}D"
        kernel = compact([w.kernel for w in windows])
        settings = (
            self.key(row, "kernel", kernel),
            self.option("strides", row, "stride", compact([w.stride for w in windows]), kernel),
        )
        step = Step(layer=call(name, *settings))
        if max(layer.dilation) > 1:
            self.helpers.add("dilated_max_pool")
            keys = [
                Value(tuple(getattr(w, key) for w in windows), key)
                for key in ("kernel", "stride", "dilation")
            ]
            step = Step(function=lambda x: call("dilated_max_pool", x, *keys))
        if not any(map(any, sides)):
            return [step]
        same = layer.model_copy(update={"padding": "same", "ceil_mode": False})
        counts_padding = isinstance(layer, layers.AvgPool) and layer.counts_padding
        if (
            step.layer
            and [(w.before, w.after) for w in same.windows(shape)] == sides
            and same.output_spatial(shape) == list(row.output.spatial)
            and (layer.padding == "same" or layer.ceil_mode or max(layer.stride) == 1)
            and not (counts_padding and any(w.before or w.after for w in windows))
        ):
            return [Step(layer=call(name, *settings, padding='"same"'))]
        if isinstance(layer, layers.AvgPool):
            return self.average_by_hand(row, layer, step)
        if self.never_negative[row.node.inputs[0]]:
            return [self.padding(sides, "pad"), step]
        return [_padded_by_hand(sides, "pad", constant_values='float("-inf")'), step]

    def global_pool(self, row: Row, layer: layers.GlobalPool) -> list[Step]:
        kind = "Average" if layer.type == "global_avgpool" else "Max"
        keepdims = self.option("keepdims", row, "keepdims", layer.keepdims, False)
        return [
            Step(layer=call(f"layers.Global{kind}Pooling{len(row.arriving[0].spatial)}D", keepdims))
        ]

    def adaptive_pool(self, row: Row, layer: layers.AdaptivePool) -> list[Step]:
        kind, sizes = "Average" if layer.type == "adaptive_avgpool" else "Max", row.output.spatial
        size = self.key(row, "size", compact(sizes))
        return [Step(layer=call(f"layers.Adaptive{kind}Pooling{len(sizes)}D", size))]

    def pad(self, row: Row, layer: layers.Pad) -> list[Step]:
        cuts, sides = cuts_and_margins(layer.sides(row.arriving[0]))
        if layer.mode == "zeros" and layer.value:
            step = _padded_by_hand(sides, "", constant_values=self.key(row, "value", layer.value))
        else:
            step = self.padded(row, sides, layer.mode, "")
        if not any(map(any, cuts)):
            return [step]
        return [_cropping(cuts, "crop"), step] if any(map(any, sides)) else [_cropping(cuts, "")]

    def crop(self, row: Row, layer: layers.Crop) -> list[Step]:
        return [_cropping(layer.sides(*row.arriving), "")]

    def upsample(self, row: Row, layer: layers.Upsample) -> list[Step]:
        old, new = row.arriving[0].spatial, row.output.spatial
        word = _INTERPOLATIONS[layer.mode]

        def resize(height: int, width: int, suffix: str = "") -> Step:
            sizes = Value(height, "height"), Value(width, "width")
            mode = self.option("interpolation", row, "mode", word, "bilinear")
            return Step(suffix, call("layers.Resizing", *sizes, mode))

        is_whole = not any(after % before for before, after in zip(old, new, strict=True))
        if is_whole and (len(new) == 2 or layer.mode == "nearest"):
            factors = compact([after // before for before, after in zip(old, new, strict=True)])
            mode = self.option("interpolation", row, "mode", word, "nearest")
            steps = [
                Step(
                    layer=call(
                        f"layers.UpSampling{len(new)}D", self.key(row, "scale", factors), mode
                    )
                )
            ]
        else:
            steps = [resize(*new)] if len(new) == 2 else self.resized_by_axis(row, resize)
        is_exact = {"nearest": is_whole, "cubic": False}.get(
            layer.mode,
            not layer.align_corners and (is_whole or "scale" not in layer.model_fields_set),
        )
        note = (
            ""
            if is_exact
            else "Keras samples between the cells in its own way: values differ a little."
        )
        return [steps[0]._replace(note=note), *steps[1:]]

    def activation(self, row: Row, layer: Layer) -> list[Step]:
        if layer.type in ("log", "abs"):
            return [Step(function=lambda x: call(f"keras.ops.{layer.type}", x))]
        if layer.type in ("identity", "relu"):
            return [Step(layer=call("layers.ReLU")) if layer.type == "relu" else self.identity()]
        return [Step(layer=call("layers.Activation", literal(_FUNCTIONS[layer.type])))]

    def leaky(self, row: Row, layer: layers.Leaky) -> list[Step]:
        name = "layers.ELU" if layer.type == "elu" else "layers.LeakyReLU"
        return [Step(layer=call(name, self.key(row, "alpha", layer.alpha)))]

    def gelu(self, row: Row, layer: layers.Gelu) -> list[Step]:
        if layer.approximate:
            return [Step(function=lambda x: call("keras.ops.gelu", x, approximate="True"))]
        return [Step(layer=call("layers.Activation", '"gelu"'))]

    def clip(self, row: Row, layer: layers.Clip) -> list[Step]:
        least = 'float("-inf")' if layer.min is None else self.key(row, "min", layer.min)
        most = 'float("inf")' if layer.max is None else self.key(row, "max", layer.max)
        return [Step(function=lambda x: call("keras.ops.clip", x, least, most))]

    def power(self, row: Row, layer: layers.Power) -> list[Step]:
        exponent = self.key(row, "exponent", layer.exponent)
        return [Step(function=lambda x: call("keras.ops.power", x, exponent))]

    def axis(self, row: Row, positions: Sequence[int]) -> Keyword:
        axes = self.axes(row.output, positions)
        return self.option(
            "axis", row, "axis", -1 if axes == [len(row.shape)] else compact(axes), -1
        )

    def softmax(self, row: Row, layer: layers.Softmax) -> list[Step]:
        axis = self.axis(row, [row.output.position(layer.axis)])
        if layer.type == "softmax":
            return [Step(layer=call("layers.Softmax", axis))]
        if axis.is_needless:
            return [Step(layer=call("layers.Activation", '"log_softmax"'))]
        return [Step(function=lambda x: call("keras.ops.log_softmax", x, axis))]

    def dropout(self, row: Row, layer: layers.Dropout) -> list[Step]:
        return [Step(layer=call("layers.Dropout", self.key(row, "rate", layer.rate)))]

    def prelu(self, row: Row, layer: layers.PRelu) -> list[Step]:
        own = slope_axes(row.output, layer)
        shared = self.axes(row.output, [at for at in range(len(row.shape)) if at not in own])
        axes = self.option("shared_axes", row, "shared_axes", shared, [])
        return [self.weighted(layer, "layers.PReLU", axes)]

    def rescale(self, row: Row, layer: layers.Rescale) -> list[Step]:
        factor, offset = (
            self.laid_along(row.output, [row.output.channel_axis], values)
            for values in (layer.factor, layer.offset)
        )
        settings = self.key(row, "factor", factor), self.option("offset", row, "offset", offset, 0)
        return [Step(layer=call("layers.Rescaling", *settings))]

    def normalize(self, row: Row, layer: layers.Normalize) -> list[Step]:
        shape, positions = row.output, row.output.positions(layer.axis)
        axis = self.axis(row, positions) if positions else "axis=None"
        if not (layer.mean or layer.variance):
            step = self.weighted(layer, "layers.Normalization", axis)
            return [step._replace(note="Call this layer's `adapt` on the data.")]
        chosen = sorted(positions)
        order = [chosen.index(at) for at in self.order(shape) if at in chosen]
        mean, variance = (
            Value(
                values[0] if len(values) == 1 else nested(values, layer.features(shape), order), key
            )
            for key, values in (
                ("mean", layer.mean or [0.0]),
                ("variance", layer.variance or [1.0]),
            )
        )
        return [Step(layer=call("layers.Normalization", axis, mean=mean, variance=variance))]

    def affine(self, row: Row, layer: layers.Affine, offsets: bool = True) -> list[Code]:
        return [
            self.option("center", row, "bias", layer.affine and layer.bias, offsets),
            self.option("scale", row, "scale", layer.affine and layer.scale, True),
        ]

    def scale(self, row: Row, layer: layers.Scale) -> list[Step]:
        if not layer.parameters(row.output):
            return [self.identity()]
        self.helpers.add("Scale")
        sizes = self.spread(row.output, layer.feature_axes(row.output))
        while len(sizes) > 1 and sizes[0] == 1:
            sizes = sizes[1:]
        return [
            self.weighted(layer, "Scale", Value(sizes, "shape"), *self.affine(row, layer, False))
        ]

    def norm(self, row: Row, layer: layers.Affine, kind: str, *settings: Code | None) -> Step:
        eps = self.option("epsilon", row, "eps", getattr(layer, "eps", None), 1e-3)
        return self.weighted(
            layer, f"layers.{kind}Normalization", *settings, eps, *self.affine(row, layer)
        )

    def batchnorm(self, row: Row, layer: layers.BatchNorm) -> list[Step]:
        positions = layer.feature_axes(row.output)
        step = self.norm(
            row,
            layer,
            "Batch",
            self.axis(row, positions) if len(positions) == 1 else None,
            self.momentum(row, layer, 0.99),
            "renorm=True" if layer.renorm else None,
        )
        if not layer.track_running_stats:
            step = step._replace(
                note="Keras always keeps running statistics, and predicts with them."
            )
        return [step] if len(positions) == 1 else self.as_channels(row, positions, step)

    def layernorm(self, row: Row, layer: layers.LayerNorm) -> list[Step]:
        if positions := layer.feature_axes(row.output):
            return [self.norm(row, layer, "Layer", self.axis(row, positions))]
        return self.as_channels(row, [], self.norm(row, layer, "Layer"))

    def groupnorm(self, row: Row, layer: layers.GroupNorm) -> list[Step]:
        return [self.norm(row, layer, "Group", self.option("groups", row, "groups", layer.groups))]

    def instancenorm(self, row: Row, layer: layers.InstanceNorm) -> list[Step]:
        return [self.norm(row, layer, "Group", "groups=-1")]

    def lrn(self, row: Row, layer: layers.LocalResponseNorm) -> list[Step]:
        self.helpers.add("local_response_norm")
        settings = [
            self.option(key, row, key, getattr(layer, key))
            for key in ("size", "alpha", "beta", "k")
        ]
        return [Step(function=lambda x: call("local_response_norm", x, *settings))]

    def channel_shuffle(self, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
        return self.shuffle_by_hand(row, layer)

    def arithmetic(self, row: Row, layer: layers.Arithmetic) -> list[Step]:
        if layer.type == "subtract" and len(row.arriving) == 2:
            return [Step(layer=call("layers.Subtract"))]
        if layer.type in _MERGES:
            return [Step(layer=call(f"layers.{_MERGES[layer.type]}"))]
        operator = {"subtract": "-", "divide": "/"}[layer.type]
        return [Step(function=lambda *inputs: infix(operator, *self.operands(row, inputs)))]

    def concat(self, row: Row, layer: layers.Concat) -> list[Step]:
        axis = self.axis(row, [row.output.position(layer.axis)])
        return [Step(layer=call("layers.Concatenate", axis))]
