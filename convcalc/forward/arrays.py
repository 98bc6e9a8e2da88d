"""Where the pass gets its inputs and weights."""

from collections.abc import Mapping
from math import sqrt
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Role = Literal["weight", "bias", "factor", "slope", "mean", "variance", "count"]

_FRESH: Mapping[Role, float] = {"factor": 1.0, "variance": 1.0, "slope": 0.25}


class EmptyArrays:
    """No samples, and weights that take no memory: NumPy derives the shapes and nothing else."""

    dtype: type[np.floating[Any]] = np.float32
    count = 0
    """The samples in the batch."""

    def samples(self, position: int, shape: tuple[int, ...], given: Array | None) -> Array:
        return np.empty((0, *shape), self.dtype)

    def draw(self, role: Role, shape: tuple[int, ...], fan_in: int) -> Array:
        return np.broadcast_to(self.dtype(_FRESH.get(role, 0.0)), shape)


class SeededArrays(EmptyArrays):
    """Random weights in layer order, with everything else as a fresh layer has it."""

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
        values = np.random.default_rng([self.seed, position + 1]).random(
            (self.count, *shape), np.float32
        )
        return values.astype(self.dtype, copy=False)

    def draw(self, role: Role, shape: tuple[int, ...], fan_in: int) -> Array:
        if role != "weight":
            return super().draw(role, shape, fan_in)
        if self.std is not None:
            return self.random.normal(0, self.std, shape).astype(self.dtype, copy=False)
        weights = self.random.random(shape, np.float32)
        weights -= 0.5
        weights *= 2 * sqrt(6 / max(fan_in, 1))
        return weights.astype(self.dtype, copy=False)
