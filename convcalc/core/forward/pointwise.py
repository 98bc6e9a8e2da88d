"""Activations and normalisation, as at inference."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from convcalc.core import layers
from convcalc.core.forward.context import OPERATIONS, Array, ForwardContext, Role, along, reshaped
from convcalc.core.forward.spatial import slide


def sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _elu(x: Array, alpha: float) -> Array:
    return np.where(x > 0, x, alpha * np.expm1(np.minimum(x, 0)))


def _clip(x: Array, least: float | None, most: float | None) -> Array:
    # Before 2.1, NumPy refuses to clip without a bound.
    return np.clip(x, -np.inf if least is None else least, most)


def _gelu(layer: layers.Gelu, x: Array) -> Any:
    if layer.approximate:
        return x / 2 * (1 + np.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))
    # NumPy has no erf; Abramowitz and Stegun's formula 7.1.26 is within 1.5e-7 of it.
    t = 1 / (1 + 0.3275911 * 0.7071067811865476 * np.abs(x))
    series = t * (
        0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)))
    )
    return np.maximum(x, 0) - np.abs(x) / 2 * series * np.exp(-x * x / 2)


_FUNCTIONS: dict[str, Callable[[Any, Array], Any]] = {
    "identity": lambda _, x: x,
    "dropout": lambda _, x: x,
    "relu": lambda _, x: np.maximum(x, 0),
    "relu6": lambda _, x: np.clip(x, 0, 6),
    "leaky_relu": lambda layer, x: np.where(x > 0, x, layer.alpha * x),
    "elu": lambda layer, x: _elu(x, layer.alpha),
    "selu": lambda _, x: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "gelu": _gelu,
    "silu": lambda _, x: x / (1 + np.exp(-x)),
    "mish": lambda _, x: x * np.tanh(np.logaddexp(0, x)),
    "hardswish": lambda _, x: x * np.clip(x + 3, 0, 6) / 6,
    "sigmoid": lambda _, x: sigmoid(x),
    "hardsigmoid": lambda _, x: np.clip(x + 3, 0, 6) / 6,
    "tanh": lambda _, x: np.tanh(x),
    "softplus": lambda _, x: np.logaddexp(0, x),
    "softsign": lambda _, x: x / (1 + np.abs(x)),
    "exp": lambda _, x: np.exp(x),
    "log": lambda _, x: np.log(x),
    "abs": lambda _, x: np.abs(x),
    "power": lambda layer, x: x**layer.exponent,
    "clip": lambda layer, x: _clip(x, layer.min, layer.max),
}


@OPERATIONS.of(layers.Elementwise)
def function(layer: layers.Elementwise, x: Array, context: ForwardContext) -> Array:
    return np.asarray(_FUNCTIONS[layer.type](layer, x))


@OPERATIONS.of(layers.Softmax)
def softmax(layer: layers.Softmax, x: Array, context: ForwardContext) -> Array:
    logarithms = log_softmax(x, *context.axes(x, layer.axis))
    return logarithms if layer.type == "log_softmax" else np.exp(logarithms)


def _weights_along(
    role: Role, x: Array, axes: Sequence[int], context: ForwardContext, *, counts: bool = True
) -> Array:
    sizes = [x.shape[axis] for axis in sorted(axes)]
    return along(context.take(role, sizes, counts=counts), x, axes)


@OPERATIONS.of(layers.PRelu)
def prelu(layer: layers.PRelu, x: Array, context: ForwardContext) -> Array:
    if layer.shared_axes is not None:
        axes = sorted({*range(1, x.ndim)} - {*context.axes(x, layer.shared_axes)})
    else:
        axes = list(context.axes(x)) if (layer.num_parameters or 1) > 1 else []
    return np.where(x > 0, x, x * _weights_along("slope", x, axes, context))


def _typed_along(values: Sequence[float], x: Array, axes: Sequence[int]) -> Array:
    sizes, typed = [x.shape[axis] for axis in sorted(axes)], np.array(values, x.dtype)
    return along(typed.reshape(sizes) if values[1:] else np.broadcast_to(typed[0], sizes), x, axes)


@OPERATIONS.of(layers.Rescale)
def rescale(layer: layers.Rescale, x: Array, context: ForwardContext) -> Array:
    axes = context.axes(x, layer.axis)
    return np.asarray(x * _typed_along(layer.factor, x, axes) + _typed_along(layer.offset, x, axes))


def _affine(layer: layers.Affine, x: Array, axes: Sequence[int], context: ForwardContext) -> Array:
    if layer.affine and layer.scale:
        x = x * _weights_along("factor", x, axes, context)
    if layer.affine and layer.bias:
        x = x + _weights_along("bias", x, axes, context)
    return x


def _standardized(x: Array, axes: Sequence[int], eps: float) -> Array:
    mean, variance = x.mean(tuple(axes), keepdims=True), x.var(tuple(axes), keepdims=True)
    return np.asarray((x - mean) / np.sqrt(variance + eps))


@OPERATIONS.of(layers.Scale)
def scale(layer: layers.Scale, x: Array, context: ForwardContext) -> Array:
    return _affine(layer, x, context.axes(x, layer.axis), context)


@OPERATIONS.of(layers.BatchNorm)
def batchnorm(layer: layers.BatchNorm, x: Array, context: ForwardContext) -> Array:
    axes = context.axes(x, layer.axis)
    if layer.track_running_stats:
        roles: list[Role] = ["mean", "variance", "mean", "variance", "count"]
        mean, variance, *_ = (
            _weights_along(role, x, axes, context, counts=layer.counts_statistics)
            for role in roles[: 5 if layer.renorm else 2]
        )
        x = (x - mean) / np.sqrt(variance + layer.eps)
    elif len(x):
        x = _standardized(x, [axis for axis in range(x.ndim) if axis not in axes], layer.eps)
    return _affine(layer, x, axes, context)


@OPERATIONS.of(layers.LayerNorm)
def layernorm(layer: layers.LayerNorm, x: Array, context: ForwardContext) -> Array:
    trailing = layer.normalized_shape and tuple(range(-len(layer.normalized_shape), 0))
    axes = context.axes(x, trailing if layer.axis is None else layer.axis)
    return _affine(layer, _standardized(x, axes, layer.eps), axes, context)


@OPERATIONS.of(layers.GroupNorm)
def groupnorm(layer: layers.GroupNorm, x: Array, context: ForwardContext) -> Array:
    maps = context.to_channels_first(x)
    grouped = reshaped(maps, (layer.groups, -1, *maps.shape[2:]))
    maps = _standardized(grouped, range(2, grouped.ndim), layer.eps).reshape(maps.shape)
    return context.to_layout(_affine(layer, maps, [1], context))


@OPERATIONS.of(layers.InstanceNorm)
def instancenorm(layer: layers.InstanceNorm, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    if layer.refuses_small and max(maps.shape[2:]) == 1:
        raise ValueError("one cell has no variance")
    maps = _standardized(maps, range(2, x.ndim), layer.eps)
    return context.to_layout(_affine(layer, maps, [1], context))


@OPERATIONS.of(layers.LocalResponseNorm)
def lrn(layer: layers.LocalResponseNorm, x: Array, context: ForwardContext) -> Array:
    [axis] = context.axes(x)
    margin = (layer.size // 2, (layer.size - 1) // 2)
    squares = np.pad(x * x, [margin if each == axis else (0, 0) for each in range(x.ndim)])
    mean_square = slide(squares, axis, range(layer.size), 1).mean(-1)
    return np.asarray(x / (layer.k + layer.alpha * mean_square) ** layer.beta)


@OPERATIONS.of(layers.Normalize)
def normalize(layer: layers.Normalize, x: Array, context: ForwardContext) -> Array:
    axes = context.axes(x, layer.axis)
    if layer.mean or layer.variance:
        mean = _typed_along(layer.mean or (0.0,), x, axes)
        variance = _typed_along(layer.variance or (1.0,), x, axes)
    else:
        mean = _weights_along("mean", x, axes, context)
        variance = _weights_along("variance", x, axes, context)
        context.take("count", ())
    return np.asarray((x - mean) / np.maximum(np.sqrt(variance), 1e-7))
