"""Windows, padding, resizing and pooling, one spatial axis at a time."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Literal, TypeVar

import numpy as np
from numpy.lib.stride_tricks import as_strided

from convcalc.core import layers
from convcalc.core.forward.context import OPERATIONS, Array, ForwardContext, cut
from convcalc.core.layers import Pool, Sliding

T = TypeVar("T")
Sides = tuple[int, int]
_NUMPY_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def each_axis(setting: Sequence[T], maps: Array) -> list[T]:
    count = maps.ndim - 2
    if len(setting) not in (1, count):
        raise ValueError(f"{len(setting)} settings for {count} axes")
    return list(setting) * (count // len(setting))


def pad(maps: Array, sides: Sequence[Sides], mode: str = "zeros", value: float = 0.0) -> Array:
    """Pad the spatial axes. Negative padding trims them."""
    if not any(map(any, sides)):
        return maps
    for axis, (before, after) in enumerate(sides, start=2):
        if before < 0 or after < 0:
            is_refilled = mode == "zeros" and max(before, after) > 0
            is_overcut = -min(before, after) > maps.shape[axis]
            maps = cut(maps, axis, slice(max(-before, 0), min(after, 0) or None))
            if is_overcut or not (maps.shape[axis] or is_refilled):
                raise ValueError("nothing is left of an axis")
    widths = [(max(before, 0), max(after, 0)) for before, after in sides]
    sizes = maps.shape[2:]
    if mode == "zeros":
        grown = [before + size + after for size, (before, after) in zip(sizes, widths, strict=True)]
        padded = np.full((*maps.shape[:2], *grown), value, maps.dtype)
        inside = [slice(before, -after or None) for before, after in widths]
        padded[:, :, *inside] = maps
        return padded
    for size, width in zip(sizes, widths, strict=True):
        to_copy = range(size)[1:] if mode == "reflect" else range(size)
        if mode != "replicate" and max(width) > len(to_copy):
            raise ValueError("there are too few cells to copy the padding from")
    return np.pad(maps, [(0, 0), (0, 0), *widths], _NUMPY_MODES[mode])


def taps_of(layer: Sliding, maps: Array) -> list[range]:
    """Return, for each axis, the offsets of the kernel's cells from its first."""
    settings = zip(each_axis(layer.kernel, maps), each_axis(layer.dilation, maps), strict=True)
    return [range(0, kernel * dilation, dilation) for kernel, dilation in settings]


def sides_of(layer: Sliding, maps: Array) -> list[Sides]:
    if not isinstance(layer.padding, str):
        return each_axis(layer.padding, maps)
    sides = []
    strides = each_axis(layer.stride, maps)
    for size, taps, stride in zip(maps.shape[2:], taps_of(layer, maps), strides, strict=True):
        cells = range(size)
        # `same` starts a window at every stride, and pads by what the last one overhangs.
        overhang = max(cells[::stride][-1] + taps[-1] - cells[-1], 0)
        by_word = {
            "valid": (0, 0),
            "same": (overhang // 2, (overhang + 1) // 2),
            "full": (taps[-1], taps[-1]),
            "causal": (taps[-1], 0),
        }
        sides.append(by_word[layer.padding])
    return sides


def slide(x: Array, axis: int, taps: range, stride: int, stop: int | None = None) -> Array:
    """Return the windows on `axis` that start before `stop`, with their cells as a last axis."""
    roomy = cut(x, axis, slice(-taps[-1] or None))  # the cells with a whole window after them
    starts = cut(roomy, axis, slice(None, stop, stride))
    if not starts.shape[axis]:
        raise ValueError("the window is larger than the input")
    if not taps[-1]:
        return starts[..., None]
    strides = *starts.strides, x.strides[axis] * taps.step
    return as_strided(starts, (*starts.shape, len(taps)), strides, writeable=False)


def spread_out(maps: Array, strides: Sequence[int]) -> Array:
    """Return `maps` with their cells a stride apart, and zeros between them."""
    sizes = [(n - 1) * stride + 1 for n, stride in zip(maps.shape[2:], strides, strict=True)]
    spread = np.zeros((*maps.shape[:2], *sizes), maps.dtype)
    spread[:, :, *(slice(None, None, stride) for stride in strides)] = maps
    return spread


def resized_empty(maps: Array, axis: int, size: int) -> Array:
    """Resize an empty batch without indices, which alone could fill the memory."""
    return np.empty((*maps.shape[:axis], size, *maps.shape[axis + 1 :]), maps.dtype)


@OPERATIONS.of(layers.Pad)
def pad_layer(layer: layers.Pad, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    return context.to_layout(pad(maps, each_axis(layer.padding, maps), layer.mode, layer.value))


def _sizes_like(maps: Array, context: ForwardContext) -> tuple[int, ...]:
    if context.others[0].ndim != maps.ndim:
        raise ValueError("the other layer has other axes")
    return context.to_channels_first(context.others[0]).shape[2:]


@OPERATIONS.of(layers.Crop)
def crop(layer: layers.Crop, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    if layer.amount is not None:
        sides = [(-before, -after) for before, after in each_axis(layer.amount, maps)]
        return context.to_layout(pad(maps, sides))
    sizes = each_axis(layer.size, maps) if layer.size else _sizes_like(maps, context)
    for axis, wanted in enumerate(sizes, start=2):
        centres = slide(maps, axis, range(wanted), 1)
        maps = np.moveaxis(np.moveaxis(centres, axis, 0)[(centres.shape[axis] - 1) // 2], -1, axis)
    return context.to_layout(maps)


@OPERATIONS.of(layers.Upsample)
def upsample(layer: layers.Upsample, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    targets = _sizes_like(maps, context) if context.others else layer.size
    for axis, setting in enumerate(each_axis(targets or layer.scale, maps), start=2):
        size = maps.shape[axis]
        if not targets and layer.mode == "nearest" and setting == int(setting):
            maps = maps.repeat(int(setting), axis)
            continue
        wanted = int(setting if targets else size * setting)
        if not wanted:
            raise ValueError("nothing is left of an axis")
        step = size / wanted if targets else 1 / setting
        maps = _interpolate(layer, maps, axis, wanted, step)
    return context.to_layout(maps)


def _interpolate(layer: layers.Upsample, maps: Array, axis: int, wanted: int, step: float) -> Array:
    if not len(maps):
        return resized_empty(maps, axis, wanted)
    last, cells = maps.shape[axis] - 1, np.arange(wanted)
    if layer.mode == "nearest":
        # PyTorch finds the nearest cell in float32.
        nearest = (cells.astype(np.float32) * np.float32(step)).astype(int)
        return np.asarray(maps.take(nearest, axis, mode="clip"))
    centres = (cells + 0.5) * step - 0.5
    if layer.align_corners:
        centres = cells * (last / max(wanted - 1, 1))
    result = np.zeros((), maps.dtype)
    for offset in (0, 1) if layer.mode == "linear" else (-1, 0, 1, 2):
        neighbours = np.floor(centres).astype(int) + offset
        away = np.abs(centres - neighbours)
        share = 1 - away if layer.mode == "linear" else _cubic(away)
        share = share.astype(maps.dtype).reshape(-1, *[1] * (maps.ndim - axis - 1))
        result = result + maps.take(neighbours, axis, mode="clip") * share
    return result


def _cubic(away: Array) -> Array:
    """Return Keys's cubic interpolation kernel, with PyTorch's constant of -0.75."""
    near: Array = (1.25 * away - 2.25) * away**2 + 1
    far: Array = -0.75 * (away - 1) * (away - 2) ** 2
    return np.where(away <= 1, near, far)


def _combine(function: np.ufunc, windows: Array) -> Array:
    # NumPy reduces a short last axis far slower than it combines a few whole arrays.
    cells = windows.shape[-1]
    if cells <= 16:
        return np.asarray(reduce(function, (windows[..., cell] for cell in range(cells))))
    return np.asarray(function.reduce(windows, axis=-1))


def _pad_axis(maps: Array, axis: int, before: int, after: int, value: float) -> Array:
    sides = [(before, after) if each == axis else (0, 0) for each in range(2, maps.ndim)]
    return pad(maps, sides, value=value)


def _settings_by_axis(layer: Pool, maps: Array) -> list[tuple[int, range, int, tuple[int, int]]]:
    """Return each spatial axis with its kernel's offsets, its stride and its padding."""
    settings = taps_of(layer, maps), each_axis(layer.stride, maps), sides_of(layer, maps)
    return list(zip(range(2, maps.ndim), *settings, strict=True))


@OPERATIONS.of(Pool)
def pool(layer: Pool, x: Array, context: ForwardContext) -> Array:
    maps, is_average = context.maps(layer, x), layer.summary == "mean"
    for axis, taps, stride, (before, after) in _settings_by_axis(layer, maps):
        size = maps.shape[axis]
        if layer.refuses_small and maps.ndim == 5 and size < len(taps):
            raise ValueError("the input is smaller than the kernel")
        # In ceil mode a window may hang over the end, if it starts before the input does end.
        overhang, stop = (stride - 1, before + size) if layer.ceil_mode else (0, None)
        padded = _pad_axis(maps, axis, before, after + overhang, 0 if is_average else -np.inf)
        windows = slide(padded, axis, taps, stride, stop)
        maps = _combine(np.add if is_average else np.maximum, windows)
        if is_average:
            sizes = [size if each == axis else 1 for each in range(1, x.ndim)]
            ones = np.ones([min(len(x), 1), *sizes], x.dtype)
            counted = _pad_axis(ones, axis, before, after, layer.counts_padding)
            counted = _pad_axis(counted, axis, 0, overhang, 0)
            maps = maps / _combine(np.add, slide(counted, axis, taps, stride, stop))
    return context.to_layout(maps)


def _places_of_maxima(layer: Pool, maps: Array, pooled: Array) -> Array:
    """Return, for each window, the index of its first largest value in the flattened map."""
    places = np.arange(prod(maps.shape[2:]), dtype=float).reshape(maps.shape[2:])
    places = np.broadcast_to(places, maps.shape)
    # From the last axis to the first, so that a tie goes to the earliest cell.
    for axis, taps, stride, (before, after) in reversed(_settings_by_axis(layer, maps)):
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


@OPERATIONS.of(layers.MaxUnpool)
def max_unpool(layer: layers.MaxUnpool, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    if context.others and context.others[0].shape != x.shape:
        raise ValueError("the values are not as many as their positions")
    if layer.kernel:
        # With no pool to ask, each value goes to the first cell of its window.
        kernels = each_axis(layer.kernel, maps)
        strides = each_axis(layer.stride or layer.kernel, maps)
        result = pad(spread_out(maps, strides), [(0, kernel - 1) for kernel in kernels])
        result = pad(result, [(-a, -b) for a, b in each_axis(layer.padding, maps)])
    else:
        result = context.to_channels_first(context.others[-1])
    pool = context.like and context.like.frame_layer
    if isinstance(pool, Pool) and len(x):
        places = _places_of_maxima(pool, context.to_channels_first(context.others[-1]), maps)
        flat = np.zeros((*maps.shape[:2], prod(result.shape[2:])), x.dtype)
        places = np.minimum(places.reshape(*maps.shape[:2], -1), flat.shape[-1] - 1)
        np.put_along_axis(flat, places, maps.reshape(places.shape), -1)
        result = flat.reshape(result.shape)
    return context.to_layout(result)


@OPERATIONS.of(layers.GlobalPool)
def global_pool(layer: layers.GlobalPool, x: Array, context: ForwardContext) -> Array:
    function = np.mean if layer.summary == "mean" else np.max
    maps = context.maps(layer, x)
    return context.to_layout(function(maps, tuple(range(2, x.ndim)), keepdims=layer.keepdims))


@OPERATIONS.of(layers.AdaptivePool)
def adaptive_pool(layer: layers.AdaptivePool, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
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
    return context.to_layout(maps)
