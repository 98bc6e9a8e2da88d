"""Layers that rearrange, select or join arrays."""

from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from convcalc import layers
from convcalc.forward.call import Call, cut, reshaped
from convcalc.forward.supply import Array

_JOINS = {
    "add": np.add,
    "average": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": np.divide,
    "maximum": np.maximum,
}


def flatten(layer: layers.Flatten, x: Array, call: Call) -> Array:
    return reshaped(x, [-1])


def reshape(layer: layers.Reshape, x: Array, call: Call) -> Array:
    return reshaped(x, [size or -1 for size in layer.shape])


def permute(layer: layers.Permute, x: Array, call: Call) -> Array:
    return x.transpose(0, *call.axes(x, layer.axes))


def slice_(layer: layers.Slice, x: Array, call: Call) -> Array:
    [axis] = call.axes(x, layer.axis)
    # NumPy would clamp a bound past the end without a word.
    if any(abs(bound or 0) > x.shape[axis] for bound in layer.channels):
        raise ValueError("the slice runs past the axis")
    part = cut(x, axis, slice(*layer.channels, layer.step))
    if not part.shape[axis]:
        raise ValueError("the slice is empty")
    return part


def channel_shuffle(layer: layers.ChannelShuffle, x: Array, call: Call) -> Array:
    maps = call.to_channels_first(x)
    grouped = reshaped(maps, (layer.groups, -1, *maps.shape[2:]))
    return call.to_layout(grouped.swapaxes(1, 2).reshape(maps.shape))


def reduce_(layer: layers.Reduce, x: Array, call: Call) -> Array:
    functions: dict[str, Callable[..., Any]] = {"mean": np.mean, "sum": np.sum, "max": np.max}
    axes = call.axes(x, layer.axis)
    if layer.mode == "l2":
        result: Array = np.sqrt(np.sum(x * x, axes, keepdims=layer.keepdims))
    else:
        result = functions[layer.mode](x, axes, keepdims=layer.keepdims)
    return result[:, None] if result.ndim == 1 else result


def arithmetic(layer: layers.Arithmetic, x: Array, call: Call) -> Array:
    operands = [x, *call.others]
    fullest = max(operands, key=lambda operand: operand.ndim)
    [channels] = call.axes(fullest)
    spatial = [axis for axis in range(1, fullest.ndim) if axis != channels]
    operands = [np.expand_dims(each, spatial) if each.ndim == 2 else each for each in operands]
    if any(operand.ndim != fullest.ndim for operand in operands):
        raise ValueError("the inputs have different numbers of axes")
    result: Array = reduce(_JOINS[layer.type], operands)
    return result / len(operands) if layer.type == "average" else result


def concat(layer: layers.Concat, x: Array, call: Call) -> Array:
    [axis] = call.axes(x, layer.axis)
    return np.concatenate([x, *call.others], axis)
