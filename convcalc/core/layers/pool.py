"""The maximum or the average over windows, over all of each map, or down to a given size."""

from collections.abc import Mapping
from typing import Any, Literal

from convcalc.core.layers import facts
from convcalc.core.layers.base import Layer, Shape, ShapeError, Spatial, per_axis
from convcalc.core.layers.facts import HiddenUncompared, Inferable, PerAxis, Shown, Uncompared
from convcalc.core.layers.values import Flag, OpenSizes, Pairs, Sizes
from convcalc.core.layers.window import Sliding, count_positions
from convcalc.wording import format_shape


class Pooling(Spatial):
    family = facts.POOL

    @property
    def summary(self) -> Literal["max", "mean"]:
        """Return what it keeps of the cells that it joins."""
        return "max" if self.type.endswith("maxpool") else "mean"


class Pool(Sliding, Pooling):
    main_key = "kernel"
    aliases = {"kernel": "pool_size", "ceil_mode": "ceil"}

    kernel: Shown[PerAxis[Sizes]] = (2,)
    ceil_mode: Flag = False
    refuses_small: bool = False
    """A 3-D input smaller than the kernel is refused, whatever the padding."""

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Any:
        """The stride defaults to the kernel."""
        return super().from_keys({"stride": keys.get("kernel", 2), **keys})

    @property
    def counts_padding(self) -> bool:
        """Return whether the padding's zeros enter the result."""
        return False

    def positions(self, size: int, window: facts.Window) -> int:
        if not self.ceil_mode:
            return count_positions(size, window)
        count = count_positions(size + window.stride - 1, window)
        starts_past_input = (count - 1) * window.stride >= size + window.before
        return count - starts_past_input

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        output = shape.with_spatial(self.output_spatial(shape))
        if self.refuses_small and len(shape.spatial) == 3:
            kernel = per_axis(self.kernel, 3, "kernel")
            if any(size < k for size, k in zip(shape.spatial, kernel, strict=True)):
                needed, has = format_shape(kernel), format_shape(shape.spatial)
                problem = f"has a {needed} kernel, which is larger than its {has} input"
                label = "PyTorch's AvgPool3d refuses this whatever the padding"
                raise ShapeError("kernel-too-large", problem, "kernel", label)
        return output

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        axes = self.by_axis(shape)
        if all(w.kernel == w.extent == size and not w.before and n == 1 for w, size, n in axes):
            return [self.converted_to(GlobalPool, f"global_{self.type}", keepdims=True)]
        return [self.written_out(shape, ceil_mode=False)]


class MaxPool(Pool):
    pass


class AvgPool(Pool):
    internal = Pool.internal | {"dilation"}

    count_include_pad: HiddenUncompared[Flag | None] = None

    @property
    def counts_padding(self) -> bool:
        """Follow `count_include_pad`, or else the framework that has this kind of padding."""
        return self.padding != "same" if self.count_include_pad is None else self.count_include_pad

    def edge_factors(self, shape: Shape) -> list[list[float]]:
        """Return, for each window on each axis, the kernel's size over the cells averaged."""
        factors = []
        for w, size, count in self.by_axis(shape):
            first, end = (-w.before, size + w.after) if self.counts_padding else (0, size)
            starts = range(-w.before, count * w.stride - w.before, w.stride)
            factors.append([w.kernel / (min(at + w.kernel, end) - max(at, first)) for at in starts])
        return factors


class MaxUnpool(Spatial):
    """Puts each value back where the max pool that `like` names found it, among zeros.

    The output has the size of that pool's input, or else the size that `kernel` gives.
    """

    family = facts.UPSAMPLING
    exclusive_keys = ("like",)
    undoes = True
    reach = Layer.whole_reach  # where a value lands depends on the values that the pool saw
    main_key = "kernel"
    aliases = {key: Sliding.aliases[key] for key in ("kernel", "stride", "padding")}

    kernel: PerAxis[Sizes | None] = None
    stride: PerAxis[Sizes | None] = None
    padding: PerAxis[Pairs] = ((0, 0),)

    def windows(self, shape: Shape) -> list[facts.Window]:
        """Return the windows of the pool that `kernel` describes, or [] without a kernel."""
        if not self.kernel:
            return []
        pool = self.converted_to(MaxPool, "maxpool", stride=self.stride or self.kernel)
        return pool.windows(shape)

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        sizes = self.spatial(shape)
        if others and others[0] != shape:
            problem = f"receives {shape}, but its pool gave {others[0]}"
            raise ShapeError("unpool-mismatch", problem, "like", "each value needs a position")
        if not self.kernel:
            if not others or self.stride or any(map(any, self.padding)):
                raise ShapeError("missing-key", "needs `kernel`, or `like` alone")
            return others[-1]
        windows = zip(sizes, self.windows(shape), strict=True)
        grown = [(n - 1) * w.stride + w.kernel - w.before - w.after for n, w in windows]
        if min(grown) < 1:
            raise ShapeError("empty-output", "has padding that trims every cell away", "padding")
        return shape.with_spatial(grown)

    def workspace(self, output: Shape, shape: Shape, *others: Shape) -> int:
        return 4 * output.size

    def canonical(self, shape: Shape, *others: Shape) -> list[Layer]:
        if others and self.output_shape(shape, *others) == others[-1]:
            return [self.copy_with(kernel=None, stride=None, padding=((0, 0),))]
        kernel, stride, _, *sides = zip(*self.windows(shape), strict=True)
        padding = tuple(zip(*sides, strict=True))
        return [self.copy_with(kernel=kernel, stride=stride, padding=padding)]


class GlobalPool(Pooling):
    summarizes = True
    reach = Layer.whole_reach
    aliases = {"keepdims": "keepdim"}

    keepdims: Inferable[Uncompared[Flag]] = False

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        sizes = self.spatial(shape)
        return shape.with_spatial([1] * len(sizes) if self.keepdims else [])


class AdaptivePool(Pooling):
    summarizes = True
    main_key = "size"
    aliases = {"size": "output_size out"}

    size: PerAxis[OpenSizes]

    def output_shape(self, shape: Shape, *others: Shape) -> Shape:
        sizes = self.spatial(shape)
        wanted = per_axis(self.size, len(sizes), "size")
        return shape.with_spatial(new or old for new, old in zip(wanted, sizes, strict=True))

    def reach(self, shape: Shape, *others: Shape) -> list[facts.Reach]:
        sizes = list(zip(shape.spatial, self.output_shape(shape).spatial, strict=True))
        if all(new == 1 for _, new in sizes) or any(old % new for old, new in sizes):
            return [(None,) * len(shape.axes)]
        return [shape.through(facts.Window(old // new, old // new) for old, new in sizes)]
