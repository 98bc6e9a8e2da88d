"""The fully connected layer."""

from collections.abc import Iterator

from convcalc.core.layers import base
from convcalc.core.layers.base import Layer, Parameter, Shape, ShapeError
from convcalc.core.layers.facts import DENSE, HiddenUncompared, Inferable, Reach, Uncompared
from convcalc.core.layers.values import Array, Bias, Count, Flag


class Dense(Layer):
    family = DENSE
    main_key = "units"
    aliases = {
        "units": "n neurons classes num_classes out out_features outputs size nodes",
        "bias": "use_bias biases",
        "in_features": "in input_dim",
    }

    units: Inferable[Count]
    bias: Bias = True
    in_features: HiddenUncompared[Count | None] = None
    weights: HiddenUncompared[Array | None] = None
    constant: Uncompared[Flag] = False
    """The weights are fixed numbers, or another layer's, and so are not parameters."""
    flattens: bool = True
    """Whether a volume is flattened first; otherwise the layer acts on its last axis."""

    def features(self, shape: Shape) -> int:
        return shape.size if self.flattens else shape.axes[-1]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        return shape.with_axes([self.units] if self.flattens else [*shape.axes[:-1], self.units])

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        if self.constant:
            return []
        biases = [Parameter("bias", (self.units,))] if self.bias else []
        return [Parameter("weight", (self.features(shape), self.units)), *biases]

    def macs(self, shape: Shape, *others: Shape) -> int:
        return shape.size * self.units

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        received = self.features(shape)
        yield from base.wrong_features(self.in_features, received)
        yield from base.wrong_numbers("weights", self.weights, (received, self.units))
        yield from base.wrong_numbers("bias", self.bias, (self.units,))

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [(None,) if self.flattens else shape.same_cells([len(shape.axes) - 1])]
