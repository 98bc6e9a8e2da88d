"""Any layer, applied to each of several frames or windows."""

from collections.abc import Iterator
from math import prod

from convcalc.layers.base import Layer, Parameter, Shape, ShapeError
from convcalc.layers.facts import Along, Family, Reach
from convcalc.wording import by, listed


class PerFrame(Layer):
    """The first `per_frame` axes of each input count frames, and `layer` sees one frame."""

    layer: Layer
    """Without its activation, which is this layer's own, and goes frame by frame too."""

    @classmethod
    def around(cls, layer: Layer, axes: int) -> "PerFrame":
        inner = layer.but(per_frame=0, activation=None)
        function = layer.activation and cls.around(layer.activation, axes)
        return layer.as_a(cls, layer.type, layer=inner, per_frame=axes, activation=function)

    @property
    def family(self) -> Family:  # type: ignore[override]
        return self.layer.family

    @property
    def whole(self) -> Layer:
        return self.layer.but(activation=self.activation and self.activation.whole)

    def frames(self, shape: Shape) -> tuple[int, ...]:
        return shape.axes[: self.per_frame]

    def one_frame(self, *shapes: Shape) -> list[Shape]:
        return [shape.with_axes(shape.axes[self.per_frame :]) for shape in shapes]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        shapes = (shape, *others)
        for each in shapes:
            if len(each.axes) <= self.per_frame:
                problem = f"works per frame, but its {each} input has no axis beside the frames"
                raise ShapeError("rank-mismatch", problem, "per_frame")
        if len(counts := dict.fromkeys(map(self.frames, shapes))) > 1:
            problem = f"works per frame, but receives {listed(map(by, counts))} frames"
            raise ShapeError("merge-mismatch", problem, "from")
        frame = self.layer.output_shape(*self.one_frame(*shapes))
        return shape.with_axes(self.frames(shape) + frame.axes)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return self.layer.parameters(*self.one_frame(shape, *others))

    def macs(self, shape: Shape, *others: Shape) -> int | None:
        each = self.layer.macs(*self.one_frame(shape, *others))
        return each and each * prod(self.frames(shape))

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        return self.layer.mismatches(*self.one_frame(shape))

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        return self.layer.workspace(*self.one_frame(output, shape, *others)) * prod(
            self.frames(shape)
        )

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        count = self.per_frame
        return [
            (
                *map(Along, range(count)),
                *(along and along._replace(axis=along.axis + count) for along in reach),
            )
            for reach in self.layer.reach(*self.one_frame(shape, *others))
        ]
