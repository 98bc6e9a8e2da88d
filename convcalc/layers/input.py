"""Where samples enter."""

from collections.abc import Iterator

from convcalc.layers.base import Layer, Shape, ShapeError, wrong_numbers
from convcalc.layers.fields import Array, Dims, Sizes


class Input(Layer):
    main_key = "shape"
    aliases = {"shape": "size input_shape input_size batch_shape", "values": "data"}

    shape: Sizes
    values: Array | None = None
    dims: Dims | None = None

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes(self.shape)

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        return wrong_numbers("values", self.values, self.shape)
