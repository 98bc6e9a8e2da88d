"""Layers that rearrange, select or sum up values."""

from math import prod
from typing import Annotated

from convcalc.layers.base import Layer, Shape, ShapeError
from convcalc.layers.conv import check_groups
from convcalc.layers.fields import Axes, Axis, Count, Flag, OpenSizes, Range, choice
from convcalc.wording import by, counted


class Flatten(Layer):
    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes([shape.size])


class Reshape(Layer):
    main_key = "shape"
    aliases = {"shape": "target_shape size"}

    shape: OpenSizes

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if self.shape.count(None) > 1:
            raise ShapeError("bad-value", "has more than one -1 in its shape", "shape")
        known = prod(filter(None, self.shape))
        rest, left_over = divmod(shape.size, known)
        if left_over or (None not in self.shape and rest != 1):
            needs = f"a multiple of {known}" if None in self.shape else known
            raise ShapeError(
                "reshape-mismatch",
                f"needs {needs} values for {by(n or -1 for n in self.shape)}, "
                f"but receives {shape.size}" + f" ({shape})" * bool(shape.spatial),
                "shape",
            )
        return shape.with_axes(size or rest for size in self.shape)


class Permute(Layer):
    main_key = "axes"
    aliases = {"axes": "dims order perm"}

    axes: Axes

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        order = shape.positions(self.axes, "axes")
        if len(order) != len(shape.axes):
            raise ShapeError(
                "bad-axis",
                f"orders {counted(len(order), 'axis', 'axes')}, "
                f"but its {shape} input has {len(shape.axes)}",
                "axes",
            )
        return shape.with_axes(shape.axes[at] for at in order)


class Slice(Layer):
    """A range of the channels, or of `axis`. Negative bounds count from the end."""

    main_key = "channels"
    aliases = {"channels": "range", "axis": "dim"}

    channels: Range
    axis: Axis | None = None
    step: Count = 1

    def bounds(self, shape: Shape) -> tuple[int, int]:
        size = shape.axes[shape.position(self.axis)]
        start, stop = self.channels[0] or 0, size if self.channels[1] is None else self.channels[1]
        first, end = start + size * (start < 0), stop + size * (stop < 0)
        if not 0 <= first < end <= size:
            raise ShapeError(
                "bad-slice", f"takes {start} to {stop} of an axis that has {size}", "channels"
            )
        return first, end

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        first, end = self.bounds(shape)
        return shape.with_axis(shape.position(self.axis), -(-(end - first) // self.step))


class ChannelShuffle(Layer):
    main_key = "groups"
    aliases = {"groups": "g"}

    groups: Count

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        check_groups(self.groups, shape.channels)
        return shape


class Reduce(Layer):
    """The mean, sum, maximum or Euclidean length along some axes."""

    main_key = "axis"
    aliases = {"axis": "axes dim", "keepdims": "keepdim"}

    axis: Axes | None = None
    mode: Annotated[str, choice("mean", "sum", "max", "l2", avg="mean")] = "mean"
    keepdims: Flag = False

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        reduced = shape.positions(self.axis)
        if self.keepdims:
            return shape.with_axes(1 if at in reduced else n for at, n in enumerate(shape.axes))
        return shape.with_axes([n for at, n in enumerate(shape.axes) if at not in reduced] or [1])
