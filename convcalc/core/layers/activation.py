"""Layers that change each value and keep the shape."""

from collections.abc import Iterator
from math import prod
from typing import Any

from convcalc.core.layers import facts
from convcalc.core.layers.base import Layer, Parameter, Shape, ShapeError
from convcalc.core.layers.facts import Hidden, HiddenUncompared, Inferable, Reach, Shown, Uncompared
from convcalc.core.layers.values import Axes, Axis, Count, Flag, Fraction, Real, Reals
from convcalc.wording import counted


class Cellwise(Layer):
    """A layer in which each output cell depends on the same input cell alone."""

    family = facts.FUNCTION

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells()]


class Elementwise(Cellwise):
    """A cellwise layer that applies one function to all cells."""

    inplace: HiddenUncompared[Flag] = False
    """Accepted as PyTorch spells it; no figure depends on it."""


class Activation(Elementwise):
    """A function without settings; `type` says which."""

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        return [] if self.type == "identity" else [self]


class LeakyRelu(Elementwise):
    """`leaky_relu` and `elu`: `alpha` scales the negative side."""

    main_key = "alpha"
    aliases = {"alpha": "slope negative_slope"}

    alpha: Real = 1.0


class Gelu(Elementwise):
    approximate: Flag = False


class Clip(Elementwise):
    aliases = {"min": "min_val", "max": "max_val max_value"}

    min: Real | None = None
    max: Real | None = None


class Power(Elementwise):
    main_key = "exponent"

    exponent: Real


class Softmax(Layer):
    """The layer behind both `softmax` and `log_softmax`."""

    family = facts.FUNCTION
    aliases = {"axis": "dim"}

    axis: Axis | None = None

    def check(self, shape: Shape) -> None:
        shape.position(self.axis)

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells([shape.position(self.axis)])]


class PRelu(Cellwise):
    """It learns one slope, one per channel (`num_parameters`), or one per unshared cell."""

    exclusive_keys = ("num_parameters", "shared_axes")
    main_key = "num_parameters"

    num_parameters: Count | None = None
    shared_axes: Inferable[Uncompared[Axes | None]] = None

    def check(self, shape: Shape) -> None:
        self.parameters(shape)

    def slope_axes(self, shape: Shape) -> list[int]:
        """Return the positions of the axes that have a slope for each cell."""
        if self.shared_axes is None:
            return [shape.channel_axis] if (self.num_parameters or 1) > 1 else []
        shared = shape.positions(self.shared_axes, "shared_axes")
        return [at for at in range(len(shape.axes)) if at not in shared]

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        return [Parameter("weight", tuple(shape.axes[at] for at in self.slope_axes(shape)) or (1,))]

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        if self.num_parameters not in (None, 1, shape.channels):
            arriving = counted(shape.channels, "channel")
            problem = f"has {self.num_parameters} slopes, but receives {arriving}"
            numbers: dict[str, Any] = {"declared": self.num_parameters, "received": shape.channels}
            yield ShapeError("in-channels-mismatch", problem, "num_parameters", **numbers)


class Dropout(Elementwise):
    main_key = "rate"
    aliases = {"rate": "p prob probability"}

    rate: Shown[Fraction] = 0.5
    whole_channels: Flag = False
    """It drops whole maps, as Dropout2d and SpatialDropout do."""

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        return [self] if self.rate else []


class Rescale(Cellwise):
    """It gives x·factor + offset. Each is one fixed number, or one per cell along `axis`."""

    main_key = "factor"
    aliases = {"factor": "scale"}

    factor: Hidden[Reals] = (1.0,)
    offset: Hidden[Reals] = (0.0,)
    axis: Axes | None = None

    def check(self, shape: Shape) -> None:
        check_value_counts(prod(shape.sizes(self.axis)), factor=self.factor, offset=self.offset)


def check_value_counts(needed: int, **given: tuple[float, ...] | None) -> None:
    for key, values in given.items():
        if values and len(values) not in (1, needed):
            problem = f"has {len(values)} numbers for `{key}`, but needs 1 or {needed}"
            raise ShapeError("values-mismatch", problem, key)
