"""Keras's layers that convolve, pool, pad and resize."""

from collections.abc import Sequence
from typing import Any

from convcalc.core import layers
from convcalc.core.layers import Window
from convcalc.core.layers.base import per_axis
from convcalc.exporters import common
from convcalc.exporters.code import Code, Const, Keyword
from convcalc.exporters.common import along_axes, overhangs
from convcalc.exporters.keras.layers import STEPS, Keras, padded_by_hand, starting_from
from convcalc.exporters.translator import CodeStep, Steps, compact, nested, subscript

_WINDOW_KEYS = ("kernel", "stride", "dilation")


def sliding(to: Keras, windows: list[Window], padding: str | None) -> list[Code | None]:
    return [
        to.key("kernel", along_axes(windows, "kernel")),
        to.option("strides", along_axes(windows, "stride"), 1),
        padding and to.option("padding", to.key("padding", padding), "valid"),
        to.option("dilation_rate", along_axes(windows, "dilation"), 1),
    ]


def padding_word(to: Keras, layer: layers.Convolution) -> str | None:
    """Return "valid", "same" or "causal" if that gives the layer's padding, or else None."""
    windows = layer.windows(to.input)
    # A number that a block's arguments decide stays a number, whatever they are in this use.
    arguments = to.bound.get(to.owner(to.row).position, {}).keys()
    if "padding" in arguments and not isinstance(layer.padding, str):
        return None
    if layer.padding == "valid" or layer.padding == ((0, 0),):
        return "valid"
    if layer.padding_mode != "zeros" or not to.is_alike():
        return None
    takes_causal = type(layer) is layers.Conv and len(windows) == 1
    if layer.padding == "same" or (layer.padding == "causal" and takes_causal):
        return str(layer.padding)
    if not any(w.before or w.after for w in windows):
        return "valid"
    # With a stride, `same` pads by other cells than a number does.
    may_differ = max(layer.stride) > 1 or arguments & {"stride", "kernel", "dilation"}
    same = layer.copy_with(padding="same")
    return "same" if not may_differ and same.windows(to.input) == windows else None


@STEPS.of(layers.Convolution)
def convolution(to: Keras, layer: layers.Convolution) -> Steps:
    windows, word = layer.windows(to.input), padding_word(to, layer)
    becomes_conv, after = isinstance(layer, layers.Conv) or len(windows) == 3, []
    if becomes_conv and max(layer.stride) > 1 and max(layer.dilation) > 1:
        cuts = [f"::{w.stride}" for w in windows]
        note = "Keras takes a stride or a dilation, so the stride is a slice."
        after = [CodeStep("stride", function=lambda x: subscript(x, ":", *cuts), note=note)]
        windows = [w._replace(stride=1) for w in windows]
        word = word if word == "valid" else None
    sides = [(w.before, w.after) for w in windows]
    before = [] if word else [to.padded(sides, layer.padding_mode, "pad")]
    first, *rest = _filters(to, layer, sliding(to, windows, word))
    return [*before, first, *after, *rest]


def _filters(to: Keras, layer: layers.Convolution, window: list[Code | None]) -> Steps:
    """Return a convolution's steps with weights. `window` has the arguments from `sliding`."""
    dims, bias = len(to.input.spatial), starting_from(bias=to.typed_bias)
    if isinstance(layer, layers.Conv):
        start = starting_from(kernel=_kernel(to, layer)) | bias
        settings = {"groups": layer.groups, "use_bias": to.has_bias, **start}
        return [to.weighted(f"layers.Conv{dims}D", to.key("filters"), *window, **settings)]
    if not isinstance(layer, layers.SeparableConv):
        return [_depthwise(to, layer, window, use_bias=to.has_bias, **bias)]
    has_first_bias, filters = to.has_bias and layer.depthwise_bias, to.key("filters")
    if dims < 3 and not has_first_bias:
        settings = {"depth_multiplier": layer.multiplier, "use_bias": to.has_bias, **bias}
        return [to.weighted(f"layers.SeparableConv{dims}D", filters, *window, **settings)]
    spread = _depthwise(to, layer, window, use_bias=has_first_bias)
    mix = to.weighted(f"layers.Conv{dims}D", filters, "1", use_bias=to.has_bias, **bias)
    return [spread._replace(suffix="depthwise"), mix._replace(suffix="pointwise")]


def _depthwise(
    to: Keras, layer: layers.Convolution, window: list[Code | None], **bias: Any
) -> CodeStep:
    dims, multiplier = len(to.input.spatial), to.key("multiplier")
    if dims == 3:  # Keras has no depthwise layer for volumes
        filters = Const(to.input.channels * multiplier.literal, "channels")
        start = starting_from(kernel=_kernel(to, layer))
        return to.weighted("layers.Conv3D", filters, *window, groups=to.channels(), **bias, **start)
    start = starting_from(depthwise=_kernel(to, layer, "kernel group filter", to.input.channels))
    name = f"layers.DepthwiseConv{dims}D"
    return to.weighted(name, *window, depth_multiplier=multiplier, **bias, **start)


def _kernel(
    to: Keras, layer: layers.Convolution, order: str = "kernel channel filter", groups: int = 1
) -> Any:
    """Return the typed filters with their axes in `order`, which may omit an axis of size 1."""
    if not (weights := getattr(layer, "weights", None)):
        return None
    count, *one = layer.filter_bank(to.input)
    *kernel, channel = (at + 2 for at in to.order(to.input))
    axes = {"group": [0], "filter": [1], "kernel": kernel, "channel": [channel]}
    chosen = [axis for word in order.split() for axis in axes[word]]
    return nested(weights.flat, (groups, count // groups, *one), chosen)


@STEPS.of(layers.ConvTranspose)
def conv_transpose(to: Keras, layer: layers.ConvTranspose) -> Steps:
    windows, steps = layer.windows(to.input), []
    same = layer.copy_with(padding="same", output_padding=None)
    is_native = layer.groups == 1 and 1 in (max(layer.stride), max(layer.dilation))
    takes_words = is_native and to.is_alike()
    if takes_words and layer.padding == "same":
        return [_transposed(to, layer, "same", layer.output_padding)]
    if takes_words and same.windows(to.input) == windows and any(w.after > 0 for w in windows):
        return [_transposed(to, layer, "same", None)]
    # `valid` gives a stride of cells at the least. More takes output padding, or more input.
    grown, extras = [max(w.stride - w.extent, 0) if is_native else 0 for w in windows], None
    more = [max(-((w.after + n) // w.stride), 0) for w, n in zip(windows, grown, strict=True)]
    if any(more) and takes_words and all(-w.after < w.stride for w in windows):
        grown = extras = [max(-w.after, 0) for w in windows]
    elif any(more):
        steps.append(to.padding([(0, cells) for cells in more], "pad"))
        grown = [cells + n * w.stride for w, cells, n in zip(windows, grown, more, strict=True)]
    steps.append(_transposed(to, layer, "valid", extras) if is_native else _by_hand(to, layer))
    cuts = [(w.before, w.after + cells) for w, cells in zip(windows, grown, strict=True)]
    return [*steps, to.cropping(cuts, "crop")] if any(map(any, cuts)) else steps


def _transposed(
    to: Keras, layer: layers.ConvTranspose, padding: str, extras: Sequence[int] | None
) -> CodeStep:
    windows = layer.windows(to.input)
    given = to.key("filters"), *sliding(to, windows, padding)
    settings = {"output_padding": extras and compact(extras), "use_bias": to.has_bias}
    start = starting_from(kernel=_kernel(to, layer, "kernel filter channel"), bias=to.typed_bias)
    return to.weighted(f"layers.Conv{len(windows)}DTranspose", *given, **settings, **start)


def _by_hand(to: Keras, layer: layers.ConvTranspose) -> CodeStep:
    windows = layer.windows(to.input)
    return to.weighted(
        to.helper("ConvTranspose"),
        to.key("filters"),
        *(to.option(key, tuple(getattr(w, key) for w in windows)) for key in _WINDOW_KEYS),
        "padding=0",
        to.option("groups", default=1),
        to.option("bias", to.typed_bias or to.has_bias, True),
        weights=_kernel(to, layer, "filter kernel channel"),
    )


@STEPS.of(layers.Pool)
def pool(to: Keras, layer: layers.Pool) -> Steps:
    windows = layer.windows(to.input)
    sides = overhangs(to.row, windows)
    name, kernel = to.pool(layer, len(windows)), along_axes(windows, "kernel")
    settings = to.key("kernel", kernel), to.option("strides", along_axes(windows, "stride"), kernel)
    step = to.step(name, *settings)
    if max(layer.dilation) > 1:
        keys = [Const(tuple(getattr(w, key) for w in windows), key) for key in _WINDOW_KEYS]
        step = to.step(to.helper("DilatedMaxPool"), *keys)
    if not any(map(any, sides)):
        return [step]
    same = layer.copy_with(padding="same", ceil_mode=False)
    if (
        max(layer.dilation) == 1
        and [(w.before, w.after) for w in same.windows(to.input)] == sides
        and same.output_spatial(to.input) == list(to.output.spatial)
        and (layer.padding == "same" or layer.ceil_mode or max(layer.stride) == 1)
        and not (layer.counts_padding and any(w.before or w.after for w in windows))
    ):
        return [to.step(name, *settings, padding='"same"')]
    if isinstance(layer, layers.AvgPool):
        return common.average_by_hand(to, layer, step)
    if to.never_negative[to.row.node.inputs[0]] and max(layer.dilation) == 1:
        return [to.padding(sides, "pad"), step]
    return [padded_by_hand(sides, "pad", constant_values='float("-inf")'), step]


@STEPS.of(layers.GlobalPool)
def global_pool(to: Keras, layer: layers.GlobalPool) -> Steps:
    return [to.step(to.pool(layer, len(to.input.spatial), "Global"), keepdims=layer.keepdims)]


@STEPS.of(layers.Pad)
def pad(to: Keras, layer: layers.Pad) -> Steps:
    cuts, sides = common.cuts_and_margins(layer.sides(to.input))
    if layer.mode == "zeros" and layer.value:
        step = padded_by_hand(sides, "", constant_values=to.key("value"))
    else:
        step = to.padded(sides, layer.mode, "")
    if not any(map(any, cuts)):
        return [step]
    if not any(map(any, sides)):
        return [to.cropping(cuts, "")]
    # Keras cannot crop a map to nothing, but the other modes copy from what is left.
    crop = to.cropping(cuts, "crop")
    return [step, crop] if layer.mode == "zeros" else [crop, step]


@STEPS.of(layers.Upsample)
def upsample(to: Keras, layer: layers.Upsample) -> Steps:
    old, new = to.input.spatial, to.output.spatial
    is_scaled = not (layer.size or to.row.arriving[1:])
    factors = [after / before for before, after in zip(old, new, strict=True)]
    factors = list(per_axis(layer.scale, len(new), "scale")) if is_scaled else factors
    corners = layer.align_corners and layer.mode != "nearest"
    is_bilinear = layer.mode == "linear" and len(new) == 2 and not corners
    if all(factor.is_integer() for factor in factors) and (is_bilinear or layer.mode == "nearest"):
        scale = to.key("scale", compact([int(factor) for factor in factors]))
        mode = '"bilinear"' if is_bilinear else None
        return [to.step(f"layers.UpSampling{len(new)}D", scale, interpolation=mode)]
    if is_bilinear and not is_scaled:
        return [to.step("layers.Resizing", Const(new[0], "height"), Const(new[1], "width"))]
    key, value = ("scale", tuple(factors)) if is_scaled else ("size", new)
    settings = to.key("mode"), Keyword(key, Const(value, key))
    return [to.step(to.helper("Upsample"), *settings, align_corners="True" if corners else None)]


@STEPS.of(layers.MaxUnpool)
def max_unpool(to: Keras, layer: layers.MaxUnpool) -> Steps:
    source, undone = common.undone_pool(to)
    windows = undone.windows(source.arriving[0])
    are_tiles = all(w.stride == w.kernel == w.extent for w in windows)
    if not are_tiles or any(map(any, overhangs(source, windows))):
        problem = f"undoes {source.name}; for Keras its windows must lie side by side, unpadded"
        raise to.refusal(problem)
    kernel = Const(tuple(w.kernel for w in windows), "kernel")
    return [to.step(to.helper("MaxUnpool"), kernel)]
