"""PyTorch's layers with filters and windows, and those that resize."""

from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.code import Code, Keyword, Value, call
from convcalc.exporters.pytorch_layers import PyTorchLayers
from convcalc.exporters.steps import (
    Sides,
    Step,
    compact,
    cuts_and_margins,
    nested,
    overhangs,
    typed_bias,
)
from convcalc.layers import Window

_PADS = {"reflect": "Reflection", "replicate": "Replication", "circular": "Circular"}


def pad_step(sides: Sides, suffix: str, mode: str = "zeros", value: Code | None = None) -> Step:
    kind = _PADS.get(mode, "Constant" if value else "Zero")
    cells = Value(compact([side for pair in reversed(sides) for side in pair]), "padding")
    return Step(suffix, call(f"nn.{kind}Pad{len(sides)}d", cells, value))


def cropping(sides: Sides, suffix: str) -> Step:
    step = pad_step([(-before, -after) for before, after in sides], suffix)
    return step._replace(note="Negative padding crops.")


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


class PyTorchWindows(PyTorchLayers):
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
            padding, mode, steps = 0, "zeros", [pad_step(sides, "pad", mode)]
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
        return [step, cropping(cuts, "crop")] if any(map(any, cuts)) else [step]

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
        return [pad_step(sides, "pad", value="-torch.inf"), step]

    def padding(self, sides: Sides, suffix: str) -> Step:
        return pad_step(sides, suffix)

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
            return [pad_step(sides, "", value=value)]
        cuts, margins = cuts_and_margins(sides)
        step = pad_step(margins, "", layer.mode)
        return [cropping(cuts, "crop"), step] if any(map(any, cuts)) else [step]

    def crop(self, row: Row, layer: layers.Crop) -> list[Step]:
        return [cropping(layer.sides(*row.arriving), "")]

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
