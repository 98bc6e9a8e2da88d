"""Convolutions, dense layers, embeddings, recurrent layers and attention, as matrix products."""

from collections.abc import Sequence
from math import prod

import numpy as np

from convcalc.core import layers
from convcalc.core.forward.context import OPERATIONS, Array, ForwardContext, along, cut, reshaped
from convcalc.core.forward.pointwise import log_softmax, sigmoid
from convcalc.core.forward.spatial import each_axis, pad, sides_of, slide, spread_out, taps_of
from convcalc.core.layers import Convolution, Dense

# Windows are copied into a matrix for BLAS a few rows at a time, so that the copy stays in cache.
_VALUES_PER_PRODUCT = 2_000_000


def correlate(
    maps: Array, filters: Array, taps: Sequence[range], strides: Sequence[int], groups: int
) -> Array:
    """Slide `filters` over `maps`. Their axes are the filter, its channels, then the kernel's."""
    count = maps.ndim - 2
    windows = reshaped(maps, (groups, -1, *maps.shape[2:]))
    for axis, (axis_taps, stride) in enumerate(zip(taps, strides, strict=True), start=3):
        windows = slide(windows, axis, axis_taps, stride)
    positions = windows.shape[3 : 3 + count]
    windows = windows.transpose(0, 1, 2, *range(3 + count, 3 + 2 * count), *range(3, 3 + count))
    matrix = filters.reshape(groups, -1, filters[0].size)
    rows = max(_VALUES_PER_PRODUCT * positions[0] // max(windows.size, 1), 1)
    products = []
    for start in range(0, positions[0], rows):
        part = cut(windows, 3 + count, slice(start, start + rows))
        patch, places = prod(part.shape[2 : 3 + count]), prod(part.shape[3 + count :])
        products.append(matrix @ part.reshape(len(maps), groups, patch, places))
    result = np.concatenate(products, axis=-1) if len(products) > 1 else products[0]
    return reshaped(result, (-1, *positions))


def _filters(
    layer: Convolution, maps: Array, context: ForwardContext, count: int, groups: int
) -> Array:
    depth = reshaped(maps, (groups, -1, *maps.shape[2:])).shape[2]
    kernel = each_axis(layer.kernel, maps)
    typed = (count, depth, *kernel) if context.channels_first else (count, *kernel, depth)
    given = context.typed(getattr(layer, "weights", None), typed)
    given = None if given is None else context.to_channels_first(given)
    fan_in = depth * prod(kernel)
    return context.take("weight", (count, depth, *kernel), fan_in, given, counts=_learns(layer))


def _learns(layer: Convolution | Dense) -> bool:
    return not getattr(layer, "constant", False)


def _add_bias(
    layer: Convolution | Dense, x: Array, axis: int, context: ForwardContext, *, typed: bool = True
) -> Array:
    if layer.bias:
        shape = (x.shape[axis],)
        given = context.typed(layer.bias, shape) if typed else None
        x += along(context.take("bias", shape, given=given, counts=_learns(layer)), x, [axis])
    return x


def _convolve(
    layer: Convolution, maps: Array, context: ForwardContext, count: int, groups: int
) -> Array:
    filters = _filters(layer, maps, context, count, groups)
    padded = pad(maps, sides_of(layer, maps), layer.padding_mode)
    result = correlate(padded, filters, taps_of(layer, maps), each_axis(layer.stride, maps), groups)
    _count_products(filters, result.shape[2:], context)
    return result


def _count_products(weights: Array, places: Sequence[int], context: ForwardContext) -> None:
    """Count one MAC for each weight at each place."""
    context.counts["macs"] += weights.size * prod(places)


@OPERATIONS.of(layers.Conv)
def conv(layer: layers.Conv, x: Array, context: ForwardContext) -> Array:
    result = _convolve(layer, context.maps(layer, x), context, layer.filters, layer.groups)
    return context.to_layout(_add_bias(layer, result, 1, context))


@OPERATIONS.of(layers.DepthwiseConv)
def depthwise_conv(layer: layers.DepthwiseConv, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    result = _convolve(layer, maps, context, maps.shape[1] * layer.multiplier, maps.shape[1])
    return context.to_layout(_add_bias(layer, result, 1, context))


@OPERATIONS.of(layers.SeparableConv)
def separable_conv(layer: layers.SeparableConv, x: Array, context: ForwardContext) -> Array:
    maps = context.maps(layer, x)
    maps = _convolve(layer, maps, context, maps.shape[1] * layer.multiplier, maps.shape[1])
    if layer.depthwise_bias:
        maps = _add_bias(layer, maps, 1, context, typed=False)
    ones = [1] * (maps.ndim - 2)
    mixers = context.take("weight", (layer.filters, maps.shape[1], *ones), maps.shape[1])
    result = correlate(maps, mixers, [range(1)] * len(ones), ones, 1)
    _count_products(mixers, result.shape[2:], context)
    return context.to_layout(_add_bias(layer, result, 1, context))


@OPERATIONS.of(layers.ConvTranspose)
def conv_transpose(layer: layers.ConvTranspose, x: Array, context: ForwardContext) -> Array:
    """Spread the cells a stride apart, slide the flipped filters over them, and trim."""
    maps = context.maps(layer, x)
    filters = _filters(layer, maps, context, layer.filters, layer.groups)
    taps, strides = taps_of(layer, maps), each_axis(layer.stride, maps)
    spread = spread_out(maps, strides)
    _count_products(filters, maps.shape[2:], context)  # the zeros between the cells cost nothing
    flipped = np.flip(filters, tuple(range(2, filters.ndim)))
    padded = pad(spread, [(cells[-1], cells[-1]) for cells in taps])
    full = correlate(padded, flipped, taps, [1] * len(taps), layer.groups)
    margins = _margins(layer, maps, full)
    grown = pad(full, [(max(before, 0), max(after, 0)) for before, after in margins])
    result = pad(grown, [(min(before, 0), min(after, 0)) for before, after in margins])
    return context.to_layout(_add_bias(layer, result, 1, context))


def _margins(layer: layers.ConvTranspose, maps: Array, full: Array) -> list[tuple[int, int]]:
    """Return the cells to add on each side of the full result. Negative numbers trim it."""
    margins = []
    extras: Sequence[int | None] = each_axis(layer.output_padding or (None,), maps)
    windows = each_axis(layer.stride, maps), taps_of(layer, maps), sides_of(layer, maps)
    axes = zip(maps.shape[2:], full.shape[2:], *windows, extras, strict=True)
    for size, grown, stride, taps, (before, after), extra in axes:
        if layer.padding == "same":
            # Without output padding, a stride of cells per input; with it, the kernel's halves go.
            surplus = grown - size * stride if extra is None else (taps[-1] + 1) // 2 * 2 - extra
            before = max(surplus // 2, 0)
            margins.append((-before, before - surplus))
        elif layer.padding == "valid" and extra is None:
            margins.append((0, max(size * stride - grown, 0)))
        else:
            margins.append((-before, (extra or 0) - after))
    return margins


@OPERATIONS.of(Dense)
def dense(layer: Dense, x: Array, context: ForwardContext) -> Array:
    if layer.flattens:
        x = reshaped(x, [-1])
    shape = (x.shape[-1], layer.units)
    given = context.typed(layer.weights, shape)
    weights = context.take("weight", shape, shape[0], given, counts=_learns(layer))
    result = x @ weights
    _count_products(weights, result.shape[1:-1], context)
    return _add_bias(layer, result, result.ndim - 1, context)


# The gates lie side by side in the weights, in PyTorch's order.
_GATES = {
    "rnn": ("candidate",),
    "gru": ("reset", "update", "candidate"),
    "lstm": ("input", "forget", "candidate", "output"),
}


@OPERATIONS.of(layers.Embedding)
def embedding(layer: layers.Embedding, x: Array, context: ForwardContext) -> Array:
    table = context.take("weight", (layer.vocabulary, layer.units))
    # Random inputs are no token ids, and any id shows the shape.
    return table[np.clip(x.astype(np.int64), 0, len(table) - 1)]


@OPERATIONS.of(layers.LearnedTensor)
def learned(layer: layers.LearnedTensor, x: Array, context: ForwardContext) -> Array:
    tensor = context.take("weight", layer.shape, layer.shape[-1], counts=not layer.constant)
    return np.broadcast_to(tensor, (len(x), *tensor.shape))


@OPERATIONS.of(layers.Recurrent)
def recurrent(layer: layers.Recurrent, x: Array, context: ForwardContext) -> Array:
    if x.ndim != 3:
        raise ValueError("it reads steps and features")
    passes = [_states(layer, x, context)]
    if layer.bidirectional:
        passes.append(_states(layer, x[:, ::-1], context))
    if not layer.return_sequences:
        return np.concatenate([states[:, -1] for states in passes], -1)
    return np.concatenate([passes[0], *(states[:, ::-1] for states in passes[1:])], -1)


def _states(layer: layers.Recurrent, x: Array, context: ForwardContext) -> Array:
    """Return the hidden state after each step."""
    units, width = layer.units, len(_GATES[layer.type]) * layer.units
    input_weights = context.take("weight", (x.shape[-1], width), x.shape[-1])
    state_weights = context.take("weight", (units, width), units)
    has_second = layer.recurrent_bias
    if has_second is None:
        has_second = "reset" not in _GATES[layer.type] or layer.reset_after
    first, second = (
        context.take("bias", (width,)) if wanted else np.broadcast_to(x.dtype.type(0), width)
        for wanted in (layer.bias, layer.bias and has_second)
    )
    context.counts["macs"] += (input_weights.size + state_weights.size) * x.shape[1]
    nonlinearity = np.tanh if layer.nonlinearity == "tanh" else lambda values: np.maximum(values, 0)
    states = np.empty((*x.shape[:2], units), x.dtype)
    state = cell = np.zeros((len(x), units), x.dtype)
    # With no samples every step is alike.
    for at, step in enumerate((x @ input_weights + first).swapaxes(0, 1)[: None if len(x) else 1]):
        from_state = state @ state_weights + second
        if isinstance(layer, layers.Gru):
            reset, update = np.split(sigmoid((step + from_state)[:, : 2 * units]), 2, -1)
            if layer.reset_after:
                kept = reset * from_state[:, -units:]
            else:
                kept = (reset * state) @ state_weights[:, -units:] + second[-units:]
            state = (1 - update) * nonlinearity(step[:, -units:] + kept) + update * state
        elif layer.type == "lstm":
            input, forget, candidate, output = np.split(step + from_state, 4, -1)
            cell = sigmoid(forget) * cell + sigmoid(input) * nonlinearity(candidate)
            state = sigmoid(output) * nonlinearity(cell)
        else:
            state = nonlinearity(step + from_state)
        states[:, at] = state
    return states


def _project(layer: layers.Attention, x: Array, width: int, context: ForwardContext) -> Array:
    weights = context.take("weight", (x.shape[-1], width), x.shape[-1])
    _count_products(weights, x.shape[1:-1], context)
    result: Array = x @ weights
    return result + context.take("bias", (width,)) if layer.bias else result


@OPERATIONS.of(layers.Attention)
def attention(layer: layers.Attention, x: Array, context: ForwardContext) -> Array:
    memory = context.others or [x]
    if min(each.ndim for each in (x, *memory)) < 3:
        raise ValueError("it reads steps and features")
    key_dim = layer.key_dim or reshaped(x, (*x.shape[1:-1], layer.heads, -1)).shape[-1]

    def by_head(source: Array, width: int) -> Array:
        projected = _project(layer, source, layer.heads * width, context)
        return reshaped(projected, (-1, layer.heads, width)).swapaxes(1, 2)

    queries, keys = by_head(x, key_dim), by_head(memory[0], key_dim)
    values = by_head(memory[-1], layer.value_dim or key_dim)
    scores = context.multiply(queries, keys.swapaxes(2, 3)) / key_dim**0.5
    if layer.causal and len(x):
        scores = np.where(np.tri(scores.shape[2], scores.shape[3]) > 0, scores, -np.inf)
    mixed = context.multiply(np.exp(log_softmax(scores, -1)), values)
    joined = reshaped(mixed.swapaxes(1, 2), (*x.shape[1:-1], -1))
    return _project(layer, joined, layer.units or x.shape[-1], context)
