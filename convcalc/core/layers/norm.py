"""Normalisation, and learned factors and offsets."""

from collections.abc import Iterator, Sequence
from math import prod

from convcalc.core.layers.activation import Cellwise, check_value_counts
from convcalc.core.layers.base import Layer, Parameter, Shape, ShapeError, Spatial, wrong_channels
from convcalc.core.layers.conv import check_groups
from convcalc.core.layers.facts import NORM, Hidden, HiddenUncompared, Inferable, Reach, Uncompared
from convcalc.core.layers.values import Axes, Count, Flag, Fraction, Positive, Real, Reals, Sizes
from convcalc.wording import format_shape


class Affine(Layer):
    """A layer that ends in a learned factor (`scale`) and offset (`bias`), if it is `affine`."""

    family = NORM
    main_key = "in_channels"
    aliases = {
        "affine": "elementwise_affine",
        "bias": "center use_bias",
        "in_channels": "num_features num_channels channels features",
        "eps": "epsilon",
        "axis": "axes dim",
        "groups": "num_groups g",
    }

    affine: Flag = True
    scale: Flag = True
    bias: Flag = True
    in_channels: HiddenUncompared[Count | None] = None

    def feature_axes(self, shape: Shape) -> list[int]:
        """Return the positions of the axes that have a factor and an offset per cell."""
        return [shape.channel_axis]

    def features(self, shape: Shape) -> tuple[int, ...]:
        return tuple(shape.axes[at] for at in sorted(self.feature_axes(shape)))

    def check(self, shape: Shape) -> None:
        self.feature_axes(shape)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        features = self.features(shape)
        factor = [Parameter("weight", features)] if self.affine and self.scale else []
        return [*factor, Parameter("bias", features)] if self.affine and self.bias else factor

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        if self.in_channels is not None:
            yield from wrong_channels(self.in_channels, prod(self.features(shape)), shape)

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells(self.mixed_axes(shape))]

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        """Return the positions of the axes over which it takes statistics of the sample."""
        return range(len(shape.axes))


class Scale(Affine):
    """A learned factor per channel; `axis: []` is one factor for all."""

    axis: Axes | None = None
    bias: Flag = False

    def feature_axes(self, shape: Shape) -> list[int]:
        return shape.positions(self.axis)

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        return ()


class BatchNorm(Scale):
    bias: Flag = True
    eps: HiddenUncompared[Positive] = 1e-5
    momentum: HiddenUncompared[Fraction | None] = None
    """In the convention's own sense, as the frameworks weigh old and new oppositely."""
    track_running_stats: Flag = True
    renorm: Flag = False
    counts_statistics: bool = False

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        tensors = super().parameters(shape)
        if self.counts_statistics and self.track_running_stats:
            tensors += [Parameter("statistic", self.features(shape))] * (5 if self.renorm else 2)
        return tensors

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        return () if self.track_running_stats else range(len(shape.axes))


class LayerNorm(Scale):
    main_key = "normalized_shape"

    bias: Flag = True
    eps: HiddenUncompared[Positive] = 1e-5
    normalized_shape: Inferable[Uncompared[Sizes | None]] = None
    """PyTorch's way: the sizes of the trailing axes, which are checked."""

    def feature_axes(self, shape: Shape) -> list[int]:
        if self.normalized_shape is None or self.axis is not None:
            return super().feature_axes(shape)
        return shape.positions(range(-len(self.normalized_shape), 0), "normalized_shape")

    def mismatches(self, shape: Shape) -> Iterator[ShapeError]:
        yield from super().mismatches(shape)
        if self.normalized_shape and self.normalized_shape != (received := self.features(shape)):
            key, declared = "normalized_shape", format_shape(self.normalized_shape)
            problem = f"declares {key} {declared}, but receives {format_shape(received)} ({shape})"
            yield ShapeError("in-channels-mismatch", problem, key, received=list(received))

    def mixed_axes(self, shape: Shape) -> Sequence[int]:
        return self.feature_axes(shape)


class GroupNorm(Affine):
    main_key = "groups"

    groups: Count = 32
    eps: HiddenUncompared[Positive] = 1e-5

    def check(self, shape: Shape) -> None:
        check_groups(self.groups, shape.channels)


class InstanceNorm(Affine, Spatial):
    affine: Flag = False
    eps: HiddenUncompared[Positive] = 1e-5
    refuses_small: bool = False
    """A map of one cell, which has no variance, is refused."""

    def check(self, shape: Shape) -> None:
        if prod(self.spatial(shape)) == 1 and self.refuses_small:
            problem = f"needs more than one cell per channel, but receives a {format_shape(shape.spatial)} map"
            raise ShapeError("map-too-small", problem)


class LocalResponseNorm(Layer):
    family = NORM
    main_key = "size"
    aliases = {"size": "n local_size"}

    size: Count = 5
    alpha: Real = 1e-4
    beta: Hidden[Real] = 0.75
    k: Hidden[Real] = 1.0

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        return prod(shape.spatial) * (shape.channels + self.size)

    def reach(self, shape: Shape, *others: Shape) -> list[Reach]:
        return [shape.same_cells([shape.channel_axis])]


class Normalize(Cellwise):
    """It subtracts a stored mean, and divides by a stored deviation."""

    aliases = {"variance": "var"}

    axis: Axes | None = None
    mean: Hidden[Reals | None] = None
    variance: Hidden[Reals | None] = None

    def features(self, shape: Shape) -> tuple[int, ...]:
        return shape.sizes(self.axis)

    def check(self, shape: Shape) -> None:
        check_value_counts(prod(self.features(shape)), mean=self.mean, variance=self.variance)

    def parameters(self, shape: Shape, *others: Shape) -> list[Parameter]:
        """Return the mean, variance and count that Keras stores, unless the spec gives them."""
        if self.mean or self.variance:
            return []
        return [*[Parameter("statistic", self.features(shape))] * 2, Parameter("statistic", ())]
