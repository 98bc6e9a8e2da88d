"""Pooling, one spatial axis at a time."""

from functools import reduce
from math import prod

import numpy as np

from convcalc.forward.arrays import Array
from convcalc.forward.resizing import resized_empty
from convcalc.forward.turn import OPERATIONS, Turn, cut, each_axis
from convcalc.forward.windows import pad, sides_of, slide, taps_of
from convcalc.layers import AdaptivePool, GlobalPool, MaxUnpool, Pool


def _combine(function: np.ufunc, windows: Array) -> Array:
    # NumPy reduces a short last axis far slower than it combines a few whole arrays.
    cells = windows.shape[-1]
    result: Array = (
        reduce(function, (windows[..., cell] for cell in range(cells)))
        if cells <= 16
        else function.reduce(windows, axis=-1)
    )
    return result


def _pad_axis(maps: Array, axis: int, before: int, after: int, value: float) -> Array:
    sides = [(before, after) if each == axis else (0, 0) for each in range(2, maps.ndim)]
    return pad(maps, sides, value=value)


def _sweeps(layer: Pool, maps: Array) -> list[tuple[int, range, int, tuple[int, int]]]:
    """Each spatial axis, with its taps, stride and padding."""
    settings = taps_of(layer, maps), each_axis(layer.stride, maps), sides_of(layer, maps)
    return list(zip(range(2, maps.ndim), *settings, strict=True))


@OPERATIONS.of(Pool)
def pool(layer: Pool, x: Array, turn: Turn) -> Array:
    maps, is_average = turn.maps(layer, x), layer.summary == "mean"
    for axis, taps, stride, (before, after) in _sweeps(layer, maps):
        size = maps.shape[axis]
        if layer.refuses_small and maps.ndim == 5 and size < len(taps):
            raise ValueError("the input is smaller than the kernel")
        # In ceil mode a window may hang over the end, if it starts before the input does end.
        overhang, stop = (stride - 1, before + size) if layer.ceil_mode else (0, None)
        padded = _pad_axis(maps, axis, before, after + overhang, 0 if is_average else -np.inf)
        maps = _combine(
            np.add if is_average else np.maximum, slide(padded, axis, taps, stride, stop)
        )
        if is_average:
            ones = np.ones(
                [min(len(x), 1), *(size if each == axis else 1 for each in range(1, x.ndim))],
                x.dtype,
            )
            counted = _pad_axis(
                _pad_axis(ones, axis, before, after, layer.counts_padding), axis, 0, overhang, 0
            )
            maps = maps / _combine(np.add, slide(counted, axis, taps, stride, stop))
    return turn.to_layout(maps)


def _places_of_maxima(layer: Pool, maps: Array, pooled: Array) -> Array:
    """For each window, the place of its first largest value in the flattened map."""
    places = np.arange(prod(maps.shape[2:]), dtype=float).reshape(maps.shape[2:])
    places = np.broadcast_to(places, maps.shape)
    # From the last axis to the first, so that a tie goes to the earliest cell.
    for axis, taps, stride, (before, after) in reversed(_sweeps(layer, maps)):
        stop = pooled.shape[axis] * stride
        values, origins = (
            slide(_pad_axis(each, axis, before, after + stride, fill), axis, taps, stride, stop)
            for each, fill in ((maps, -np.inf), (places, 0))
        )
        maps, places = values[..., 0], origins[..., 0]
        for tap in range(1, len(taps)):
            places = np.where(values[..., tap] > maps, origins[..., tap], places)
            maps = np.maximum(maps, values[..., tap])
    return places.astype(int)


@OPERATIONS.of(MaxUnpool)
def max_unpool(layer: MaxUnpool, x: Array, turn: Turn) -> Array:
    maps = turn.maps(layer, x)
    if turn.others and turn.others[0].shape != x.shape:
        raise ValueError("the values are not as many as their positions")
    if layer.kernel:
        # With no pool to ask, each value goes to the first cell of its window.
        kernels, strides = (
            each_axis(each or layer.kernel, maps) for each in (layer.kernel, layer.stride)
        )
        spread = [(n - 1) * s + 1 for n, s in zip(maps.shape[2:], strides, strict=True)]
        result = np.zeros((*maps.shape[:2], *spread), x.dtype)
        result[:, :, *(slice(None, None, stride) for stride in strides)] = maps
        result = pad(result, [(0, kernel - 1) for kernel in kernels])
        result = pad(result, [(-a, -b) for a, b in each_axis(layer.padding, maps)])
    else:
        result = turn.to_channels_first(turn.others[-1])
    pool = turn.like and turn.like.whole
    if isinstance(pool, Pool) and len(x):
        places = _places_of_maxima(pool, turn.to_channels_first(turn.others[-1]), maps)
        flat = np.zeros((*maps.shape[:2], prod(result.shape[2:])), x.dtype)
        places = np.minimum(places.reshape(*maps.shape[:2], -1), flat.shape[-1] - 1)
        np.put_along_axis(flat, places, maps.reshape(places.shape), -1)
        result = flat.reshape(result.shape)
    return turn.to_layout(result)


@OPERATIONS.of(GlobalPool)
def global_pool(layer: GlobalPool, x: Array, turn: Turn) -> Array:
    function = np.mean if layer.summary == "mean" else np.max
    return turn.to_layout(
        function(turn.maps(layer, x), tuple(range(2, x.ndim)), keepdims=layer.keepdims)
    )


@OPERATIONS.of(AdaptivePool)
def adaptive_pool(layer: AdaptivePool, x: Array, turn: Turn) -> Array:
    maps = turn.maps(layer, x)
    function = np.mean if layer.summary == "mean" else np.max
    for axis, wanted in enumerate(each_axis(layer.size, maps), start=2):
        size = maps.shape[axis]
        if wanted and not len(maps):
            maps = resized_empty(maps, axis, wanted)
        elif wanted and wanted != size:
            parts = (
                slice(cell * size // wanted, -(-(cell + 1) * size // wanted))
                for cell in range(wanted)
            )
            maps = np.stack([function(cut(maps, axis, part), axis) for part in parts], axis)
    return turn.to_layout(maps)
