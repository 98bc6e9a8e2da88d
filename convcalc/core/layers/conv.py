"""Learned filters slid over any number of spatial axes."""

from collections.abc import Iterator
from math import prod
from typing import ClassVar

from convcalc.core.layers import base, facts
from convcalc.core.layers.base import Layer, Parameter, Shape, ShapeError, per_axis
from convcalc.core.layers.facts import HiddenUncompared, Inferable, PerAxis, Uncompared
from convcalc.core.layers.resize import check_pad_mode
from convcalc.core.layers.values import Array, Bias, Count, Flag, PadMode, SizesOrZero
from convcalc.core.layers.window import Sliding
from convcalc.wording import counted, format_shape


class Convolution(Sliding):
    family: ClassVar[facts.Family] = facts.CONVOLUTION
    window_kind: ClassVar[facts.WindowKind] = "sliding"
    aliases = {
        "filters": "n nc num_filters n_filters nb_filter out out_channels channels maps",
        "groups": "g",
        "bias": "use_bias biases",
        "in_channels": "in input_channels",
        "multiplier": "depth_multiplier m",
    }

    bias: Bias = True
    in_channels: HiddenUncompared[Count | None] = None
    padding_mode: PadMode = "zeros"

    def filter_count(self, shape: Shape) -> int:
        """Return how many channels come out."""
        raise NotImplementedError

    def filter_depth(self, shape: Shape) -> int:
        """Return how many input channels one filter reads."""
        return 1

    def kernel_sizes(self, shape: Shape) -> tuple[int, ...]:
        return per_axis(self.kernel, len(shape.axes) - 1, "kernel")

    def filter_bank(self, shape: Shape) -> tuple[int, ...]:
        """Return the weights' shape: the filter count, then one filter in the spec's layout."""
        one = shape.with_spatial(self.kernel_sizes(shape), self.filter_depth(shape))
        return self.filter_count(shape), *one.axes

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        sizes = self.output_spatial(shape)
        if self.padding_mode != "zeros":
            sides = [(window.before, window.after) for window in self.windows(shape)]
            check_pad_mode(self.padding_mode, shape.spatial, sides)
        return shape.with_spatial(sizes, self.filter_count(shape))

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        """Return the filters and a bias for each, which make (f·f·C + 1)·n parameters."""
        biases = [Parameter("bias", (self.filter_count(shape),))] if self.bias else []
        return [Parameter("weight", self.filter_bank(shape)), *biases]

    def macs(self, shape: Shape, *others: Shape) -> int:
        return prod(self.filter_bank(shape)) * prod(self.output_spatial(shape))

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        if shape.spatial:
            yield from base.wrong_channels(self.in_channels, shape.channels, shape)
            yield from base.wrong_numbers("bias", self.bias, (self.filter_count(shape),))
            if weights := self.__dict__.get("weights"):
                yield from base.wrong_numbers("weights", weights, self.filter_bank(shape))

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        patch = prod(self.kernel_sizes(shape)) * shape.channels
        return super().workspace(output, shape) + patch * prod(output.spatial[1:])

    def reach(self, shape: Shape, *others: Shape) -> list[facts.Reach]:
        reach = shape.through(self.windows(shape), self.window_kind)
        return [tuple(None if each and not each.window else each for each in reach)]

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        groups = shape.channels // self.filter_depth(shape)
        conv = self.converted_to(Conv, "conv", filters=self.filter_count(shape), groups=groups)
        return [conv.written_out(shape, bias=bool(self.bias))]


class Conv(Convolution):
    main_key = "filters"

    filters: Inferable[Count]
    groups: Count = 1
    weights: HiddenUncompared[Array | None] = None
    constant: Uncompared[Flag] = False
    """The filters are fixed numbers, as in a blur, and so are not parameters."""

    def filter_count(self, shape: Shape) -> int:
        return self.filters

    def filter_depth(self, shape: Shape) -> int:
        return shape.channels // self.groups

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return [] if self.constant else super().parameters(shape)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        output = super().output_shape(shape)
        check_groups(self.groups, shape.channels)
        if self.filters % self.groups:
            problem = f"has {self.groups} groups, which do not divide its {counted(self.filters, 'filter')}"
            raise ShapeError("groups-mismatch", problem, "groups", groups=self.groups)
        return output


class DepthwiseConv(Convolution):
    """Each input channel has `multiplier` filters to itself."""

    main_key = "kernel"

    multiplier: Count = 1
    weights: HiddenUncompared[Array | None] = None

    def filter_count(self, shape: Shape) -> int:
        return shape.channels * self.multiplier


class SeparableConv(Convolution):
    """A depthwise convolution, then a 1×1 convolution that mixes its channels."""

    main_key = "filters"

    filters: Inferable[Count]
    multiplier: Count = 1
    depthwise_bias: Inferable[Flag] = True
    """Whether `bias` covers the depthwise half too."""

    def filter_count(self, shape: Shape) -> int:
        return self.filters

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        middle = shape.channels * self.multiplier
        tensors = [Parameter("weight", (middle, *self.kernel_sizes(shape)))]
        if self.bias and self.depthwise_bias:
            tensors.append(Parameter("bias", (middle,)))
        tensors.append(Parameter("weight", (self.filters, middle)))
        return [*tensors, Parameter("bias", (self.filters,))] if self.bias else tensors

    def macs(self, shape: Shape, *others: Shape) -> int:
        weights = (prod(each.shape) for each in self.parameters(shape) if each.role == "weight")
        return sum(weights) * prod(self.output_spatial(shape))

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        middle = prod(output.spatial) * shape.channels * self.multiplier
        return super().workspace(output, shape) + middle

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        has_bias = self.bias and self.depthwise_bias
        spread = self.converted_to(DepthwiseConv, "depthwise_conv", bias=has_bias)
        mix = Conv(type="conv", filters=self.filters, kernel=(1,), bias=self.bias)
        return [*spread.canonical(shape), *mix.canonical(spread.output_shape(shape))]


class ConvTranspose(Conv):
    """Each input cell adds a scaled filter to the output, and the padding is trimmed from that."""

    family = facts.TRANSPOSED
    window_kind = "transposed"
    aliases = {"output_padding": "op out_padding"}
    internal = Conv.internal | {"padding_mode"}

    output_padding: PerAxis[SizesOrZero | None] = None

    def windows(self, shape: Shape) -> list[facts.Window]:
        """Return windows whose `before` and `after` are cells trimmed, less the output padding."""
        windows = super().windows(shape)
        extras = per_axis(self.output_padding or (None,), len(windows), "output_padding")
        return list(map(self._trimmed, windows, extras))

    def _trimmed(self, window: facts.Window, extra: int | None) -> facts.Window:
        extent, stride = window.extent, window.stride
        if self.padding == "same":
            # Keras: n·s, or (n - 1)·s + (f mod 2) + op when op is given.
            total = extent - (stride if extra is None else extent % 2 + extra)
            before = max(total // 2, 0)
            return window._replace(before=before, after=total - before)
        if extra is None:
            extra = max(stride - extent, 0) if self.padding == "valid" else 0
        return window._replace(after=window.after - extra)

    def positions(self, size: int, window: facts.Window) -> int:
        return (size - 1) * window.stride + window.extent - window.before - window.after

    def too_large(self, shape: Shape, windows: list[facts.Window]) -> ShapeError:
        axes = zip(shape.spatial, windows, strict=True)
        full = format_shape((size - 1) * window.stride + window.extent for size, window in axes)
        trimmed = format_shape(window.before + window.after for window in windows)
        problem = f"grows its input to {full}, and its padding trims {trimmed} away"
        return ShapeError("empty-output", problem, "padding")

    def macs(self, shape: Shape, *others: Shape) -> int:
        return prod(self.filter_bank(shape)) * prod(shape.spatial)

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        windows = zip(shape.spatial, self.windows(shape), strict=True)
        spread = [n * w.stride + 2 * w.extent for n, w in windows]
        patch = prod(self.kernel_sizes(shape)) * shape.channels
        return prod(spread) * (2 * shape.channels + self.filters) + patch * prod(spread[1:])

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        in_numbers = self.with_windows(self.windows(shape))
        return [in_numbers.copy_with(output_padding=None, bias=bool(self.bias))]


def check_groups(groups: int, channels: int) -> None:
    if channels % groups:
        arriving = counted(channels, "input channel")
        problem = f"has {groups} groups, which do not divide its {arriving}"
        label = f"{channels} is not a multiple of {groups}"
        raise ShapeError("groups-mismatch", problem, "groups", label, groups=groups)
