"""Padding and windows, by slicing."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from convcalc.forward.arrays import Array
from convcalc.forward.turn import cut, each_axis
from convcalc.layers import Sliding

Sides = tuple[int, int]
_NUMPY_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "replicate": "edge",
    "circular": "wrap",
}


def pad(maps: Array, sides: Sequence[Sides], mode: str = "zeros", value: float = 0.0) -> Array:
    """Pads the spatial axes; negative padding trims them."""
    for axis, (before, after) in enumerate(sides, start=2):
        if before < 0 or after < 0:
            is_refilled = mode == "zeros" and max(before, after) > 0
            is_overcut = -min(before, after) > maps.shape[axis]
            maps = cut(maps, axis, slice(max(-before, 0), min(after, 0) or None))
            if is_overcut or not (maps.shape[axis] or is_refilled):
                raise ValueError("nothing is left of an axis")
    widths = [(max(before, 0), max(after, 0)) for before, after in sides]
    if not any(map(any, widths)):
        return maps
    sizes = maps.shape[2:]
    if mode == "zeros":
        grown = [before + size + after for size, (before, after) in zip(sizes, widths, strict=True)]
        padded = np.full((*maps.shape[:2], *grown), value, maps.dtype)
        inside = [
            slice(before, before + size) for size, (before, _) in zip(sizes, widths, strict=True)
        ]
        padded[:, :, *inside] = maps
        return padded
    for size, width in zip(sizes, widths, strict=True):
        to_copy = range(size)[1:] if mode == "reflect" else range(size)
        if mode != "replicate" and max(width) > len(to_copy):
            raise ValueError("there are too few cells to copy the padding from")
    return np.pad(maps, [(0, 0), (0, 0), *widths], _NUMPY_MODES[mode])


def taps_of(layer: Sliding, maps: Array) -> list[range]:
    """For each axis, where the kernel's cells lie from its first."""
    settings = zip(each_axis(layer.kernel, maps), each_axis(layer.dilation, maps), strict=True)
    return [range(0, kernel * dilation, dilation) for kernel, dilation in settings]


def sides_of(layer: Sliding, maps: Array) -> list[Sides]:
    if not isinstance(layer.padding, str):
        return each_axis(layer.padding, maps)
    sides = []
    for size, taps, stride in zip(
        maps.shape[2:], taps_of(layer, maps), each_axis(layer.stride, maps), strict=True
    ):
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
    """The windows along `axis` that start before `stop`, with their cells as a new last axis."""
    windows = sliding_window_view(x, taps[-1] + 1, axis) if taps[-1] else x[..., None]
    return cut(windows, axis, slice(None, stop, stride))[..., :: taps.step]
