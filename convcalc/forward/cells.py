"""What goes into each output cell of a convolution, a pool or a dense layer."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convcalc import layers
from convcalc.forward.arrays import Array
from convcalc.forward.turn import each_axis
from convcalc.forward.windows import pad, sides_of, taps_of
from convcalc.layers import Layer, Shape


class Cell(NamedTuple):
    at: tuple[int, ...]
    """Its channel, then its place on the map."""
    reads: Array
    """A row for each channel that it reads."""
    weights: Array | None = None
    bias: float = 0.0


def is_by_hand(layer: Layer, output: Shape) -> bool:
    if isinstance(layer, layers.Dense):
        return not output.spatial
    slides = isinstance(layer, layers.Conv | layers.DepthwiseConv | layers.Pool)
    return slides and not isinstance(layer, layers.ConvTranspose)


def cells(
    layer: Layer, maps: Array, shape: tuple[int, ...], tensors: list[Array]
) -> Iterator[Cell]:
    """`maps` and the output's `shape` have their channels first. A dense layer's are vectors."""
    for index in np.ndindex(shape):
        bias = float(tensors[1][index[0]]) if getattr(layer, "bias", False) else 0.0
        if not isinstance(layer, layers.Sliding):
            yield Cell(index, maps[None], tensors[0].T[index[0]][None], bias)
        elif isinstance(layer, layers.Pool):
            # Only an average may count the padding.
            fill = 0.0 if getattr(layer, "counts_padding", False) else np.nan
            window = _window(layer, maps[index[0], None], index[1:], fill=fill)
            yield Cell(index, window[~np.isnan(window)][None])
        else:
            filters = tensors[0]
            depth = filters.shape[1]
            first = index[0] // (len(filters) * depth // len(maps)) * depth
            window = _window(layer, maps[first : first + depth], index[1:])
            yield Cell(index, window, filters[index[0]].reshape(window.shape), bias)


def _window(layer: layers.Sliding, maps: Array, place: tuple[int, ...], fill: float = 0.0) -> Array:
    batch = maps[None]
    padded = pad(batch, sides_of(layer, batch), getattr(layer, "padding_mode", "zeros"), fill)[0]
    axes = zip(place, each_axis(layer.stride, batch), taps_of(layer, batch), strict=True)
    cuts = (slice(at * stride, at * stride + taps[-1] + 1, taps.step) for at, stride, taps in axes)
    return np.reshape(padded[:, *cuts], (len(maps), -1))
