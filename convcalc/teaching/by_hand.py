"""What goes into each output cell of a convolution, a pool or a dense layer."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from convcalc.engine.row import Row
from convcalc.forward.arrays import Array, Role, SeededArrays
from convcalc.forward.run import Result
from convcalc.forward.turn import each_axis
from convcalc.forward.windows import pad, sides_of, taps_of
from convcalc.layers import Conv, Convolution, ConvTranspose, Dense, DepthwiseConv, Pool, Sliding
from convcalc.layers.values import Numbers

_MOST_CELLS = 256
_CELLS_OF_A_LARGE_LAYER = 2


class Cell(NamedTuple):
    at: tuple[int, ...]
    """Its channel, then its place on the map."""
    reads: Array
    """A row for each channel that it reads."""
    weights: Array | None
    bias: float
    score: float
    """Before the layer's activation."""
    value: float


def is_by_hand(row: Row) -> bool:
    if isinstance(layer := row.layer, Dense):
        return not row.output.spatial
    return isinstance(layer, Conv | DepthwiseConv | Pool) and not isinstance(layer, ConvTranspose)


class Watch(SeededArrays):
    """Draws the pass's weights, and keeps what one layer reads and weighs it with."""

    def __init__(self, row: Row, rows: Sequence[Row], *drawing: Any) -> None:
        super().__init__(*drawing)
        self.row = row
        self.owner = row if row.node.shares is None else rows[row.node.shares]
        self.cells: list[Cell] = []

    def draw(self, role: Role, shape: tuple[int, ...], fan_in: int) -> Array:
        drawn = super().draw(role, shape, fan_in)
        if role == "weight":
            self._last_drawn = drawn
        return drawn

    def see(self, result: Result) -> None:
        row = self.row
        if result.position == row.node.inputs[0]:
            self._reads = result.values[0].copy()
        if result.position == self.owner.position and not isinstance(row.layer, Pool):
            self._weights = self._owners_weights()
        if result.position == row.position:
            values = self._channels_first(result.values[0])
            scores = self._channels_first(result.scores[0]) if row.layer.activation else values
            count = row.size if row.size <= _MOST_CELLS else _CELLS_OF_A_LARGE_LAYER
            self.cells = [
                Cell(at, *self._terms(at), float(scores[at]), float(values[at]))
                for at in islice(np.ndindex(values.shape), count)
            ]

    def _channels_first(self, values: Array, axis: int = 0) -> Array:
        return values if self.row.output.channels_first else np.moveaxis(values, -1, axis)

    def _owners_weights(self) -> Array:
        layer, shape = self.owner.layer, self.owner.arriving[0]
        if not (typed := getattr(layer, "weights", None)):
            return self._last_drawn
        if isinstance(layer, Convolution):
            return self._channels_first(np.reshape(typed.flat, layer.filter_bank(shape)), 1)
        return np.reshape(typed.flat, (shape.size, -1))

    def _terms(self, at: tuple[int, ...]) -> tuple[Array, Array | None, float]:
        """What a cell reads, the weights for that, and its bias."""
        layer, (channel, *place) = self.row.layer, at
        typed = getattr(self.owner.layer, "bias", None)
        bias = typed.flat[channel] if isinstance(typed, Numbers) else 0.0
        if not isinstance(layer, Sliding):
            return self._reads.reshape(1, -1), self._weights.T[channel, None], bias
        maps = self._channels_first(self._reads)
        if isinstance(layer, Pool):
            # Only an average may count the padding.
            fill = 0.0 if getattr(layer, "counts_padding", False) else np.nan
            window = _window(layer, maps[channel, None], place, fill)
            return window[~np.isnan(window)][None], None, 0.0
        count, depth = self._weights.shape[:2]
        first = channel // (count * depth // len(maps)) * depth
        window = _window(layer, maps[first : first + depth], place)
        return window, self._weights[channel].reshape(window.shape), bias


def _window(layer: Sliding, maps: Array, place: Sequence[int], fill: float = 0.0) -> Array:
    batch = maps[None]
    padded = pad(batch, sides_of(layer, batch), getattr(layer, "padding_mode", "zeros"), fill)[0]
    axes = zip(place, each_axis(layer.stride, batch), taps_of(layer, batch), strict=True)
    cuts = (slice(at * stride, at * stride + taps[-1] + 1, taps.step) for at, stride, taps in axes)
    return np.reshape(padded[:, *cuts], (len(maps), -1))
