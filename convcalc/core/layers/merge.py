"""Layers that join branches."""

from collections.abc import Sequence
from itertools import zip_longest

from convcalc.core.layers.base import Layer, Shape, ShapeError
from convcalc.core.layers.facts import MERGE, PRODUCT, Reach
from convcalc.core.layers.values import Axis
from convcalc.wording import listed


def cell_by_cell(shape: Shape, output: Shape) -> Reach:
    """Return the reach into an input that may be broadcast to `output`."""
    if len(shape.axes) != len(output.axes):
        return (None,) * len(output.axes)
    return shape.same_cells([at for at, size in enumerate(output.axes) if shape.axes[at] != size])


class Merge(Layer):
    family = MERGE
    arity = range(2, 2**31)

    def refusal(self, shapes: Sequence[Shape], rule: str) -> ShapeError:
        problem = f"cannot join {listed(dict.fromkeys(shapes))}"
        return ShapeError("merge-mismatch", problem, "from", rule)


class Arithmetic(Merge):
    """It joins cell by cell. Axes of size 1 broadcast, and a vector goes along the channels."""

    @property
    def is_gate(self) -> bool:
        return self.type in ("multiply", "divide")

    def aligned(self, shapes: Sequence[Shape]) -> list[Shape]:
        """Return the inputs, each with as many axes as the output."""
        rank = max(len(shape.axes) for shape in shapes)
        if any(len(shape.axes) not in (1, rank) for shape in shapes):
            raise self.refusal(shapes, "the inputs need the same number of axes")
        return [
            shape if shape.spatial else shape.with_spatial([1] * (rank - 1)) for shape in shapes
        ]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        if all(other == shape for other in others):
            return shape
        shapes = (shape, *others)
        by_axis = list(zip(*(each.axes for each in self.aligned(shapes)), strict=True))
        if any(len({*sizes, 1}) > 2 for sizes in by_axis):
            raise self.refusal(shapes, "each axis must be equal, or 1")
        return shape.with_axes(map(max, by_axis))

    def broadcast_inputs(self, shapes: Sequence[Shape]) -> set[int]:
        if len(set(shapes)) == 1 or len({len(shape.axes) for shape in shapes} - {1}) > 1:
            return set()
        aligned = [shape.axes for shape in self.aligned(shapes)]
        largest = [max(sizes) for sizes in zip(*aligned, strict=True)]
        paired = (zip(axes, largest, strict=True) for axes in aligned)
        return {at for at, sizes in enumerate(paired) if any(n == 1 < most for n, most in sizes)}

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        output = self.output_shape(shape, *others)
        return [cell_by_cell(each, output) for each in (shape, *others)]


class Concat(Merge):
    aliases = {"axis": "dim"}

    axis: Axis | None = None

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        shapes = (shape, *others)
        at = shape.position(self.axis)
        rest = {(len(each.axes), each.axes[:at], each.axes[at + 1 :]) for each in shapes}
        if len(rest) > 1:
            joined = "the channels" if at == shape.channel_axis else f"axis {self.axis}"
            raise self.refusal(shapes, f"every axis but {joined} must be equal")
        return shape.with_axis(at, sum(each.axes[at] for each in shapes))

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells([shape.position(self.axis)])] * (1 + len(others))


class MatMul(Merge):
    """The matrix product over the last two axes, as NumPy has it: the axes before broadcast."""

    family = PRODUCT
    arity = range(2, 3)
    reach = Layer.whole_reach

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        left, right = shape.axes, others[0].axes
        pairs = list(zip_longest(left[-3::-1], right[-3::-1], fillvalue=1))[::-1]
        if left[-1] != (rows := right[-2:][0]):
            rule = f"the first has {left[-1]} columns, and the second {rows} rows"
        elif any(len({*sizes, 1}) > 2 for sizes in pairs):
            rule = "each axis before the last two must be equal, or 1"
        else:
            return shape.with_axes([*map(max, pairs), *left[-2:-1], *right[1:][-1:]] or [1])
        raise ShapeError("merge-mismatch", f"cannot multiply {shape} by {others[0]}", "from", rule)

    def macs(self, shape: Shape, *others: Shape) -> int:
        return self.output_shape(shape, *others).size * shape.axes[-1]
