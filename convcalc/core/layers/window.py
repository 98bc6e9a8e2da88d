"""A window sliding along each spatial axis: what convolution and pooling share."""

from collections.abc import Iterator
from math import prod
from typing import Self

from convcalc.core.layers.base import Shape, ShapeError, Spatial, per_axis
from convcalc.core.layers.facts import PerAxis, Reach, Shown, Window
from convcalc.core.layers.values import Sizes, WindowPadding
from convcalc.wording import format_shape, with_article


def count_positions(size: int, window: Window) -> int:
    """Return floor((n + 2p - f) / s) + 1, the places where the window fits along one axis."""
    return (size + window.before + window.after - window.extent) // window.stride + 1


class Sliding(Spatial):
    """A layer that slides a window over its input: a convolution or a pool."""

    aliases = {
        "kernel": "f k size filter_size kernel_size ksize window",
        "stride": "s strides",
        "padding": "p pad zero_padding",
        "dilation": "d dilation_rate",
    }

    kernel: Shown[PerAxis[Sizes]]
    stride: Shown[PerAxis[Sizes]] = (1,)
    padding: PerAxis[WindowPadding] = ((0, 0),)
    dilation: PerAxis[Sizes] = (1,)

    def windows(self, shape: Shape) -> list[Window]:
        """Return a window for each spatial axis, with padding such as `same` as numbers."""
        sizes = self.spatial(shape)
        count = len(sizes)
        kernels = per_axis(self.kernel, count, "kernel")
        strides = per_axis(self.stride, count, "stride")
        dilations = per_axis(self.dilation, count, "dilation")
        if isinstance(self.padding, str):
            extents = [d * (k - 1) + 1 for k, d in zip(kernels, dilations, strict=True)]
            sides = tuple(map(self.named_padding, sizes, extents, strides))
        else:
            sides = per_axis(self.padding, count, "padding")
        axes = zip(kernels, strides, dilations, sides, strict=True)
        return [Window(kernel, stride, dilation, *pair) for kernel, stride, dilation, pair in axes]

    def named_padding(self, size: int, extent: int, stride: int) -> tuple[int, int]:
        match self.padding:
            case "same":
                # Just enough for ceil(n / s) positions; an odd cell goes at the end.
                total = max((-(-size // stride) - 1) * stride + extent - size, 0)
                return total // 2, total - total // 2
            case "full":
                return extent - 1, extent - 1
            case "causal":
                return extent - 1, 0
        return 0, 0

    def positions(self, size: int, window: Window) -> int:
        return count_positions(size, window)

    def output_spatial(self, shape: Shape) -> list[int]:
        windows = self.windows(shape)
        sizes = list(map(self.positions, shape.spatial, windows))
        if min(sizes) < 1:
            raise self.too_large(shape, windows)
        return sizes

    def by_axis(self, shape: Shape) -> Iterator[tuple[Window, int, int]]:
        """Yield each spatial axis's window, its size in the input, and its size in the output."""
        return zip(self.windows(shape), shape.spatial, self.output_spatial(shape), strict=True)

    def too_large(self, shape: Shape, windows: list[Window]) -> ShapeError:
        needed = format_shape(window.extent for window in windows)
        padded, has = format_shape(self.padded_sizes(shape)), format_shape(shape.spatial)
        dilated = " once dilated" if max(self.dilation) > 1 else ""
        kernel = f"{with_article(needed)} kernel{dilated}"
        problem = f"has {kernel}, which is larger than its {has} input"
        if padded != has:
            problem += f" ({padded} with padding)"
        label = f"needs {needed}, but the input is {has}"
        return ShapeError("kernel-too-large", problem, "kernel", label)

    def padded_sizes(self, shape: Shape) -> list[int]:
        axes = zip(shape.spatial, self.windows(shape), strict=True)
        return [size + window.before + window.after for size, window in axes]

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        return shape.channels * prod(self.padded_sizes(shape))

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.through(self.windows(shape))]

    def written_out(self, shape: Shape, **changes: object) -> Self:
        """Return a copy with numbers on every axis, and only the end padding that it reads."""
        axes = self.by_axis(shape)
        windows = [w._replace(after=max(w.overhang(size, count), 0)) for w, size, count in axes]
        return self.with_windows(windows).copy_with(**changes)

    def with_windows(self, windows: list[Window]) -> Self:
        return self.copy_with(
            kernel=tuple(w.kernel for w in windows),
            stride=tuple(w.stride for w in windows),
            dilation=tuple(w.dilation if w.kernel > 1 else 1 for w in windows),
            padding=tuple((w.before, w.after) for w in windows),
        )
