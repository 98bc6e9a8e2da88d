"""Layers that rearrange, select or sum up values."""

from itertools import cycle
from math import prod
from typing import Annotated

from convcalc.core.layers.base import Layer, Shape, ShapeError
from convcalc.core.layers.conv import check_groups
from convcalc.core.layers.facts import ARRANGING, Inferable, InputAxis, Reach, Uncompared, Window
from convcalc.core.layers.values import Axes, Axis, Count, Flag, OpenSizes, Range, Shifts, choice
from convcalc.wording import counted, format_shape


class Reshaping(Layer):
    """A layer that gives the same values in the same order, under another shape."""

    family = ARRANGING
    rearranges = True

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        output = self.output_shape(shape)
        return [shape.same_cells() if output == shape else (None,) * len(output.axes)]


class Flatten(Reshaping):
    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes([shape.size])


class Reshape(Reshaping):
    main_key = "shape"
    aliases = {"shape": "target_shape size", "axis": "dim"}

    shape: Inferable[OpenSizes]
    axis: Inferable[Uncompared[Axis | None]] = None
    """If given, `shape` takes the place of this axis alone."""

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if self.axis is None:
            return self._regrouped(shape)
        at = shape.position(self.axis)
        parts = self._regrouped(shape.with_axes([shape.axes[at]])).axes
        return shape.with_axes((*shape.axes[:at], *parts, *shape.axes[at + 1 :]))

    def _regrouped(self, shape: Shape) -> Shape:
        if self.shape.count(None) > 1:
            raise ShapeError("bad-value", "has more than one -1 in its shape", "shape")
        known = prod(filter(None, self.shape))
        rest, left_over = divmod(shape.size, known)
        if left_over or (None not in self.shape and rest != 1):
            needs = f"a multiple of {known}" if None in self.shape else known
            received = f"{shape.size} ({shape})" if shape.spatial else shape.size
            problem = f"needs {needs} values for {format_shape(n or -1 for n in self.shape)}, but receives {received}"
            raise ShapeError("reshape-mismatch", problem, "shape")
        return shape.with_axes(size or rest for size in self.shape)


class Permute(Layer):
    family = ARRANGING
    rearranges = True
    main_key = "axes"
    aliases = {"axes": "dims order perm"}

    axes: Axes

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        order = shape.positions(self.axes, "axes")
        if len(order) != len(shape.axes):
            problem = f"orders {counted(len(order), 'axis', 'axes')}, but its {shape} input has {len(shape.axes)}"
            raise ShapeError("bad-axis", problem, "axes")
        return shape.with_axes(shape.axes[at] for at in order)

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [tuple(map(InputAxis, shape.positions(self.axes)))]


class Slice(Layer):
    """A range of the channels, or of `axis`. Negative bounds count from the end."""

    family = ARRANGING
    main_key = "channels"
    aliases = {"channels": "range", "axis": "dim"}

    channels: Range
    axis: Axis | None = None
    step: Count = 1

    def bounds(self, shape: Shape) -> tuple[int, int]:
        size = shape.axes[shape.position(self.axis)]
        start, stop = self.channels[0] or 0, size if self.channels[1] is None else self.channels[1]
        first, end = (bound + size if bound < 0 else bound for bound in (start, stop))
        if not 0 <= first < end <= size:
            problem = f"takes {start} to {stop} of an axis that has {size}"
            raise ShapeError("bad-slice", problem, "channels")
        return first, end

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        first, end = self.bounds(shape)
        return shape.with_axis(shape.position(self.axis), -(-(end - first) // self.step))

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        cut = shape.position(self.axis)
        window = Window(stride=self.step, before=-self.bounds(shape)[0])
        return [
            tuple(InputAxis(at, window if at == cut else None) for at in range(len(shape.axes)))
        ]


class ChannelShuffle(Layer):
    family = ARRANGING
    main_key = "groups"
    aliases = {"groups": "g"}

    groups: Count

    def check(self, shape: Shape) -> None:
        check_groups(self.groups, shape.channels)

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells([shape.channel_axis])]


class Roll(Layer):
    """It shifts the cells along some axes. Those that leave at one end come in at the other."""

    family = ARRANGING
    main_key = "shift"
    aliases = {"shift": "shifts", "axis": "axes dim dims"}

    shift: Shifts
    axis: Axes | None = None

    def shifts(self, shape: Shape) -> dict[int, int]:
        """Return the shift for each axis, by position. One number serves all that are named."""
        moved = shape.positions(self.axis)
        if len(self.shift) not in (1, len(moved)):
            problem = f"has {len(self.shift)} shifts for {counted(len(moved), 'axis', 'axes')}"
            raise ShapeError("bad-axis", problem, "shift")
        return dict(zip(moved, cycle(self.shift)))

    def check(self, shape: Shape) -> None:
        self.shifts(shape)

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells(self.shifts(shape))]


class Reduce(Layer):
    """The mean, sum, maximum or Euclidean length along some axes."""

    family = ARRANGING
    summarizes = True
    main_key = "axis"
    aliases = {"axis": "axes dim", "keepdims": "keepdim"}

    axis: Axes | None = None
    mode: Annotated[str, choice("mean", "sum", "max", "l2", avg="mean")] = "mean"
    keepdims: Inferable[Uncompared[Flag]] = False

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        reduced = shape.positions(self.axis)
        if self.keepdims:
            return shape.with_axes(1 if at in reduced else n for at, n in enumerate(shape.axes))
        return shape.with_axes([n for at, n in enumerate(shape.axes) if at not in reduced] or [1])

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        reach = shape.same_cells(shape.positions(self.axis))
        return [reach if self.keepdims else tuple(filter(None, reach)) or (None,)]
