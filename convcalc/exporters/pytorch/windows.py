"""PyTorch's layers with filters and windows, and those that resize."""

from convcalc.core import layers
from convcalc.core.engine.analysis import Row
from convcalc.core.layers import Window
from convcalc.exporters import common
from convcalc.exporters.code import Brackets, Code, Const, Keyword, call, join
from convcalc.exporters.common import overhangs
from convcalc.exporters.pytorch.layers import STEPS, PyTorch
from convcalc.exporters.translator import CodeStep, Steps, along_axes, compact, nested, subscript


def _pools_alike(row: Row, layer: layers.Pool, windows: list[Window], ceil_mode: bool) -> bool:
    """Return whether PyTorch's pool does the same, given the leading padding on both sides."""
    native = layer.copy_with(ceil_mode=ceil_mode)
    sizes = row.arriving[0].spatial
    axes = zip(sizes, row.output.spatial, windows, overhangs(row, windows), strict=True)
    for size, count, w, (_, reach) in axes:
        if w.before > w.kernel // 2 or native.positions(size, w._replace(after=w.before)) != count:
            return False
        if layer.counts_padding and min(w.before, reach) != w.after:
            return False
        if layer.summary == "mean" and len(sizes) == 3 and size < w.kernel:
            return False
    return True


def sliding(to: PyTorch, windows: list[Window], *, is_pool: bool = False) -> list[Code]:
    """Return the arguments for the kernel, stride and dilation. A pool's stride is its kernel."""
    kernel = along_axes(windows, "kernel")
    stride = to.option("stride", along_axes(windows, "stride"), kernel if is_pool else 1)
    dilation = to.option("dilation", along_axes(windows, "dilation"), 1)
    return [to.option("kernel_size", kernel), stride, dilation]


def _conv_module(
    to: PyTorch, layer: layers.Convolution, bias: Code | bool
) -> tuple[Steps, Brackets]:
    """Return any padding step that must come first, and the convolution module."""
    channels = filters = groups = to.channels()
    if isinstance(layer, layers.Conv):
        filters, groups = to.key("filters"), to.key("groups")
    elif (multiplier := getattr(layer, "multiplier", 1)) > 1:
        filters = Const(channels.literal * multiplier, "channels")
    windows = layer.windows(to.input)
    sides = [(w.before, w.after) for w in windows]
    padding, mode, steps = along_axes(windows, "before"), layer.padding_mode, []
    if any(before != after for before, after in sides):
        padding, mode, steps = 0, "zeros", [to.padding(sides, "pad", mode)]
    elif layer.padding == "same" and max(layer.stride) == 1:
        padding = "same"
    given = channels, filters, *sliding(to, windows)
    padded = {"padding": to.key("padding", padding), "padding_mode": to.key("padding_mode", mode)}
    return steps, to.new(f"nn.Conv{len(windows)}d", *given, **padded, groups=groups, bias=bias)


@STEPS.of(layers.Conv, layers.DepthwiseConv)
def convolution(to: PyTorch, layer: layers.Conv | layers.DepthwiseConv) -> Steps:
    steps, module = _conv_module(to, layer, to.has_bias)
    order = [0, *(at + 1 for at in to.order(to.input))]
    weight = layer.weights and nested(layer.weights.flat, layer.filter_bank(to.input), order)
    return [*steps, to.weighted(module, weight=weight, bias=to.typed_bias)]


@STEPS.of(layers.SeparableConv)
def separable_conv(to: PyTorch, layer: layers.SeparableConv) -> Steps:
    steps, spread = _conv_module(to, layer, to.has_bias if layer.depthwise_bias else "False")
    sizes = spread.items[1], to.key("filters")
    mix = to.new(f"nn.Conv{len(to.input.spatial)}d", *sizes, kernel_size="1", bias=to.has_bias)
    pointwise = to.weighted(mix, "pointwise", bias=to.typed_bias)
    return [*steps, to.weighted(spread, "depthwise"), pointwise]


@STEPS.of(layers.ConvTranspose)
def conv_transpose(to: PyTorch, layer: layers.ConvTranspose) -> Steps:
    windows = layer.windows(to.input)
    paddings, extras, cuts = [], [], []
    for w in windows:
        fits = 0 <= w.before - w.after < max(w.stride, w.dilation)
        padding = w.before if fits else max(min(w.before, w.after), 0)
        extra = max(padding - w.after, 0)
        paddings.append(padding)
        extras.append(extra)
        cuts.append((w.before - padding, w.after + extra - padding))
    name = f"nn.ConvTranspose{len(windows)}d"
    given = to.channels(), to.key("filters"), *sliding(to, windows)
    padded = {"padding": compact(paddings), "output_padding": compact(extras)}
    module = to.new(name, *given, **padded, groups=layer.groups, bias=to.has_bias)
    weight = None
    if layer.weights:
        # PyTorch holds, for each input channel, the filters of its group.
        _, *one = layer.filter_bank(to.input)
        channel, *kernel = (at + 2 for at in to.order(to.input))
        grouped = layer.groups, layer.filters // layer.groups, *one
        groups = nested(layer.weights.flat, grouped, [0, channel, 1, *kernel])
        weight = [filters for group in groups for filters in group]
    step = to.weighted(module, weight=weight, bias=to.typed_bias)
    return [step, to.cropping(cuts, "crop")] if any(map(any, cuts)) else [step]


@STEPS.of(layers.Pool)
def pool(to: PyTorch, layer: layers.Pool) -> Steps:
    windows = layer.windows(to.input)
    is_average, name = layer.summary == "mean", to.pool(layer, len(windows))
    window = sliding(to, windows, is_pool=True)[: 2 if is_average else 3]
    for ceil_mode in (layer.ceil_mode, not layer.ceil_mode):
        if _pools_alike(to.row, layer, windows, ceil_mode):
            settings = {"padding": along_axes(windows, "before"), "ceil_mode": ceil_mode}
            if is_average and settings["padding"] != 0 and not layer.counts_padding:
                settings["count_include_pad"] = "False"
            return [to.step(name, *window, **settings)]
    sides, step = overhangs(to.row, windows), to.step(name, *window)
    if isinstance(layer, layers.AvgPool):
        return common.average_by_hand(to, layer, step)
    return [to.padding(sides, "pad", value="-torch.inf"), step]


@STEPS.of(layers.GlobalPool)
def global_pool(to: PyTorch, layer: layers.GlobalPool) -> Steps:
    step = to.step(to.pool(layer, len(to.input.spatial), "Adaptive"), "1")
    return [step] if layer.keepdims else [step, to.flattened("flatten")]


@STEPS.of(layers.Pad)
def pad(to: PyTorch, layer: layers.Pad) -> Steps:
    sides = layer.sides(to.input)
    if layer.mode == "zeros":
        value = to.key("value") if layer.value else None
        return [to.padding(sides, "", value=value)]
    cuts, margins = common.cuts_and_margins(sides)
    step = to.padding(margins, "", layer.mode)
    return [to.cropping(cuts, "crop"), step] if any(map(any, cuts)) else [step]


@STEPS.of(layers.Upsample)
def upsample(to: PyTorch, layer: layers.Upsample) -> Steps:
    count = len(to.output.spatial)
    corners = "True" if layer.align_corners and layer.mode != "nearest" else None
    if layer.mode == "cubic" and count != 2:
        raise to.refusal("has `mode: cubic`, which PyTorch has only for images; use `linear`")
    if layer.size or len(to.row.arriving) > 1:
        target = to.option("size", compact(to.output.spatial))
    else:
        factors = [int(each) if each.is_integer() else each for each in layer.scale]
        target = to.option("scale_factor", compact(factors))
    prefix = "" if layer.mode == "nearest" else ("", "bi", "tri")[count - 1]
    mode = to.key("mode", prefix + layer.mode)
    return [to.step("nn.Upsample", target, mode=mode, align_corners=corners)]


@STEPS.of(layers.MaxUnpool)
def max_unpool(to: PyTorch, layer: layers.MaxUnpool) -> Steps:
    source, undone = common.undone_pool(to)
    windows = undone.windows(source.arriving[0])
    modes = [mode for mode in (False, True) if _pools_alike(source, undone, windows, mode)]
    # It takes an output size within a stride of (n - 1)·s - 2p + k.
    axes = zip(windows, source.output.spatial, to.output.spatial, strict=True)
    gaps = [(w._replace(dilation=1).overhang(size, n) - w.before, w.stride) for w, n, size in axes]
    if not modes or any(abs(gap) >= stride for gap, stride in gaps):
        raise to.refusal(f"undoes {source.name}, whose windows PyTorch cannot undo")
    to.row, to.layer = source, undone  # the pool's keys set these arguments
    kernel, stride, dilation = sliding(to, windows, is_pool=True)
    padding = Keyword("padding", Const(along_axes(windows, "before"), "padding"), 0)

    def unpooled(x: Code, pooled: Code) -> Code:
        name, ceil_mode = f"pool{len(windows)}d", "True" if modes[0] else None
        settings = pooled, kernel, stride, padding, dilation
        again = call(f"F.max_{name}", *settings, ceil_mode=ceil_mode, return_indices="True")
        indices, size = subscript(again, "1"), join(pooled, ".shape[2:]")
        return call(f"F.max_un{name}", x, indices, kernel, stride, padding, output_size=size)

    return [CodeStep(function=unpooled)]
