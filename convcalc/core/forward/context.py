"""What a layer is given in the forward pass: its arrays, and the tools that all layers share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import prod, sqrt
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from convcalc.core.layers import Layer, Spatial
from convcalc.core.layers.base import LayerDispatch
from convcalc.core.layers.values import Numbers

Array = NDArray[Any]
Role = Literal["weight", "bias", "factor", "slope", "mean", "variance", "count"]

_FRESH: Mapping[Role, float] = {"factor": 1.0, "variance": 1.0, "slope": 0.25}
_NO_BYTES = np.dtype([])


class EmptyArrays:
    """The arrays for a pass on shapes alone: an empty batch, and weights that take no memory."""

    dtype: type[np.floating[Any]] = np.float32
    count = 0
    """The samples in the batch."""

    def samples(self, position: int, shape: tuple[int, ...], given: Array | None) -> Array:
        return np.empty((0, *shape), self.dtype)

    def draw(self, role: Role, shape: tuple[int, ...], fan_in: int) -> Array:
        # One value stands in every cell, as with the far slower `broadcast_to`.
        value = self.dtype(_FRESH.get(role, 0.0))
        return np.ndarray(shape, self.dtype, value, 0, (0,) * len(shape))


class SeededArrays(EmptyArrays):
    """The arrays for a pass on values: random samples and weights, and fresh norms and biases."""

    def __init__(
        self,
        seed: int = 0,
        std: float | None = None,
        data: Array | None = None,
        dtype: type[np.floating[Any]] = np.float32,
    ) -> None:
        self.seed, self.std, self.data, self.dtype = seed, std, data, dtype
        self.count = 1 if data is None else len(data)
        self.random = np.random.default_rng(seed)

    def samples(self, position: int, shape: tuple[int, ...], given: Array | None) -> Array:
        if self.data is not None and position == 0:
            return self.data.astype(self.dtype, copy=False)
        if given is not None:
            return np.broadcast_to(given, (self.count, *shape))
        # A stream of its own, so that the weights do not depend on the input.
        stream = np.random.default_rng([self.seed, position + 1])
        return stream.random((self.count, *shape), np.float32).astype(self.dtype, copy=False)

    def draw(self, role: Role, shape: tuple[int, ...], fan_in: int) -> Array:
        if role != "weight":
            return super().draw(role, shape, fan_in)
        if self.std is not None:
            return self.random.normal(0, self.std, shape).astype(self.dtype, copy=False)
        weights = self.random.random(shape, np.float32)
        weights -= 0.5
        weights *= 2 * sqrt(6 / max(fan_in, 1))
        return weights.astype(self.dtype, copy=False)


@dataclass
class ForwardContext:
    """What one layer is given, and what it counts. A layer that cannot run raises ValueError.

    Every array has the batch axis first, and then the spec's own axes.
    """

    arrays: EmptyArrays
    channels_first: bool
    others: Sequence[Array] = ()
    shared: list[Array] | None = None
    """Another layer's tensors, to use in place of new ones."""
    like: Layer | None = None
    """The layer that `like` names."""
    tensors: list[Array] = field(default_factory=list)
    used: dict[Role, Array] = field(default_factory=dict)
    """The last tensor of each role, even a fixed one."""
    counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))
    """The cells of the tensors that the layer made, by their role, and its `macs`."""

    def take(
        self,
        role: Role,
        shape: Sequence[int],
        fan_in: int = 1,
        given: Array | None = None,
        *,
        counts: bool = True,
    ) -> Array:
        """Return the layer's next tensor, whether it is shared, `given` in the spec or drawn."""
        shape = tuple(shape)
        if counts and self.shared is not None:
            at = len(self.tensors)
            if at == len(self.shared) or self.shared[at].shape != shape:
                raise ValueError("the shared weights do not fit")
            given = self.shared[at]
        tensor = self.used[role] = self.arrays.draw(role, shape, fan_in) if given is None else given
        if counts:
            self.tensors.append(tensor)
        if counts and self.shared is None:
            self.counts[role] += tensor.size
        return tensor

    def multiply(self, left: Array, right: Array) -> Array:
        """Return the matrix product of two activations, and count its MACs."""
        result: Array = left @ right
        self.counts["macs"] += prod(result.shape[1:]) * left.shape[-1]
        return result

    def typed(self, numbers: object, shape: Sequence[int]) -> Array | None:
        if not isinstance(numbers, Numbers):
            return None
        return np.array(numbers.flat, self.arrays.dtype).reshape(shape)

    def axes(self, x: Array, declared: int | Sequence[int] | None = None) -> tuple[int, ...]:
        """Return the positions in `x` of the declared axes, or else of the channels."""
        if declared is None:
            return (1 if self.channels_first else x.ndim - 1,)
        named = [declared] if isinstance(declared, int) else declared
        axes = tuple(axis % x.ndim for axis in named if 0 < abs(axis) < x.ndim)
        if len(set(axes)) < len(named):
            raise ValueError("an axis is the batch axis, is absent, or is named twice")
        return axes

    def maps(self, layer: Spatial, x: Array) -> Array:
        """Return `x` with its channels first, if it has as many spatial axes as `layer` takes."""
        if x.ndim - 2 not in ([layer.dims] if layer.dims else [1, 2, 3]):
            raise ValueError(f"it cannot work on {x.ndim - 2} spatial axes")
        return self.to_channels_first(x)

    def to_channels_first(self, x: Array) -> Array:
        return x if self.channels_first else x.transpose(0, -1, *range(1, x.ndim - 1))

    def to_layout(self, x: Array) -> Array:
        return x if self.channels_first else x.transpose(0, *range(2, x.ndim), 1)


OPERATIONS: LayerDispatch[Array] = LayerDispatch()
"""The function that runs each layer. It takes the layer, its first input and the context."""


def along(tensor: Array, x: Array, axes: Sequence[int]) -> Array:
    """Return `tensor` shaped to broadcast along `axes` of `x`. It is empty for an empty batch."""
    sizes = [1] * x.ndim
    for axis, size in zip(sorted(axes), tensor.shape, strict=True):
        sizes[axis] = size
    return tensor.reshape(sizes)[: len(x)]


def cut(x: Array, axis: int, part: slice) -> Array:
    return x[(slice(None),) * axis + (part,)]


def reshaped(x: Array, sample: Sequence[int]) -> Array:
    """Reshape each sample. As any reshape of an empty batch succeeds, one sample is tried first."""
    if len(x):
        return x.reshape(len(x), *sample)
    one = np.empty(x.shape[1:], _NO_BYTES).reshape(sample)
    return x.reshape(len(x), *one.shape)
