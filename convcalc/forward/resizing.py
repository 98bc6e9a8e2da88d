"""Padding, cropping and upsampling, one spatial axis at a time."""

import numpy as np

from convcalc.forward.arrays import Array
from convcalc.forward.turn import OPERATIONS, Turn, each_axis
from convcalc.forward.windows import pad, slide
from convcalc.layers import Crop, Pad, Upsample


def resized_empty(maps: Array, axis: int, size: int) -> Array:
    """With no samples there is nothing to index, and the indices alone could fill the memory."""
    return np.empty((*maps.shape[:axis], size, *maps.shape[axis + 1 :]), maps.dtype)


@OPERATIONS.of(Pad)
def pad_layer(layer: Pad, x: Array, turn: Turn) -> Array:
    maps = turn.maps(layer, x)
    return turn.to_layout(pad(maps, each_axis(layer.padding, maps), layer.mode, layer.value))


def _sizes_like(maps: Array, turn: Turn) -> tuple[int, ...]:
    if turn.others[0].ndim != maps.ndim:
        raise ValueError("the other layer has other axes")
    return turn.to_channels_first(turn.others[0]).shape[2:]


@OPERATIONS.of(Crop)
def crop(layer: Crop, x: Array, turn: Turn) -> Array:
    maps = turn.maps(layer, x)
    if layer.amount is not None:
        return turn.to_layout(
            pad(maps, [(-before, -after) for before, after in each_axis(layer.amount, maps)])
        )
    sizes = each_axis(layer.size, maps) if layer.size else _sizes_like(maps, turn)
    for axis, wanted in enumerate(sizes, start=2):
        centres = slide(maps, axis, range(wanted), 1)
        maps = np.moveaxis(np.moveaxis(centres, axis, 0)[(centres.shape[axis] - 1) // 2], -1, axis)
    return turn.to_layout(maps)


@OPERATIONS.of(Upsample)
def upsample(layer: Upsample, x: Array, turn: Turn) -> Array:
    maps = turn.maps(layer, x)
    targets = _sizes_like(maps, turn) if turn.others else layer.size
    for axis, setting in enumerate(each_axis(targets or layer.scale, maps), start=2):
        size = maps.shape[axis]
        if not targets and layer.mode == "nearest" and setting == int(setting):
            maps = maps.repeat(int(setting), axis)
            continue
        wanted = int(setting if targets else size * setting)
        if not wanted:
            raise ValueError("nothing is left of an axis")
        step = size / wanted if targets else 1 / setting
        maps = (
            _interpolate(layer, maps, axis, wanted, step)
            if len(maps)
            else resized_empty(maps, axis, wanted)
        )
    return turn.to_layout(maps)


def _interpolate(layer: Upsample, maps: Array, axis: int, wanted: int, step: float) -> Array:
    last, cells = maps.shape[axis] - 1, np.arange(wanted)
    if layer.mode == "nearest":
        # PyTorch finds the nearest cell in float32.
        nearest = (cells.astype(np.float32) * np.float32(step)).astype(int)
        return np.asarray(maps.take(nearest, axis, mode="clip"))
    centres = (
        cells * (last / max(wanted - 1, 1)) if layer.align_corners else (cells + 0.5) * step - 0.5
    )
    result = np.zeros((), maps.dtype)
    for offset in (0, 1) if layer.mode == "linear" else (-1, 0, 1, 2):
        neighbours = np.floor(centres).astype(int) + offset
        away = np.abs(centres - neighbours)
        share = 1 - away if layer.mode == "linear" else _cubic(away)
        share = share.astype(maps.dtype).reshape(-1, *[1] * (maps.ndim - axis - 1))
        result = result + maps.take(neighbours, axis, mode="clip") * share
    return result


def _cubic(away: Array) -> Array:
    """Keys's cubic kernel, with PyTorch's constant of -0.75."""
    near: Array = (1.25 * away - 2.25) * away**2 + 1
    far: Array = -0.75 * (away - 1) * (away - 2) ** 2
    return np.where(away <= 1, near, far)
