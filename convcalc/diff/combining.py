"""Rules for the layers that rearrange, reduce, merge or multiply tensors, and for all others."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import reduce
from math import prod
from typing import Any, cast

from convcalc.core import layers
from convcalc.core.layers import Layer, Shape
from convcalc.diff import pointwise, strides
from convcalc.diff.graph import LayerSite, Op, OpView
from convcalc.diff.pointwise import OP_RULES, pointwise_op, rescaled, settings_of
from convcalc.diff.strides import Loops

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum")
# The limit keeps a long chain of reshapes from taking quadratic time.
_MOST_REMEMBERED = 4


def _passed_through(site: LayerSite, x: OpView) -> OpView:
    return x._replace(via=(*x.via, site)[-_MOST_REMEMBERED:])


@OP_RULES.of(layers.Reshaping)
def reshape(site: LayerSite, layer: Layer, x: OpView) -> OpView:
    return _passed_through(site, x.reshaped(site, site.row.shape))


@OP_RULES.of(layers.Permute)
def permute(site: LayerSite, layer: layers.Permute, x: OpView) -> OpView:
    return _passed_through(site, x.permuted([*range(site.frames), *site.positions(layer.axes)]))


@OP_RULES.of(layers.ChannelShuffle)
def channel_shuffle(site: LayerSite, layer: layers.ChannelShuffle, x: OpView) -> OpView:
    order = site.order(channels_first=False)
    *rest, channels = (x := x.permuted(order)).sizes
    groups = x.reshaped(site, [*rest, layer.groups, channels // layer.groups])
    swapped = groups.permuted([*range(len(rest)), len(rest) + 1, len(rest)])
    return _passed_through(site, swapped.reshaped(site, [*rest, channels]).unpermuted(order))


def axis_op(
    site: LayerSite, x: OpView, at: int, count: int, kind: str, settings: Hashable
) -> OpView:
    """Add an op that turns the cells along axis `at` into `count` cells."""
    [rest], axes = strides.broadcast([strides.without(x.axes, [at])])
    axes = strides.with_outermost(axes, at, count)
    operand = x.as_input(strides.joined([x.axes[at], rest]))
    made = Op(site, kind, [operand], strides.size(axes), settings, (x.sizes[at], count))
    return OpView(made, axes)


def sliced(site: LayerSite, x: OpView, at: int, taken: range) -> OpView:
    """Slice `x`. Slices in a row become one op for each axis, in storage order."""
    if len(taken) == x.sizes[at]:
        return x
    whole, ranges, axes = x, [*map(range, x.sizes)], x.axes
    if x.source.kind == "slice" and x.has_axes(x.source.details[2]):
        whole, ranges, axes = x.source.details
    own, ranges, result = axes.index(x.axes[at]), [*ranges], whole
    ranges[own] = ranges[own][taken.start : taken.stop : taken.step]
    for _, axis in sorted((loops[0][1], axis) for axis, loops in enumerate(whole.axes) if loops):
        if len(kept := ranges[axis]) < whole.sizes[axis]:
            settings = kept.start, len(kept), kept.step if kept[1:] else 1
            result = axis_op(site, result, axis, len(kept), "slice", settings)
    result.source.details = whole, ranges, result.axes
    result.source.is_never_negative = x.source.is_never_negative
    return x.replaced(axes, result)


def reduced(site: LayerSite, x: OpView, mode: str, positions: Sequence[int]) -> OpView:
    """Reduce the axes at `positions` to size 1."""
    if not x.loops(positions):
        return x
    source, rank = x.source, len(x.axes)
    if (source.kind, source.settings) == ("reduce", mode):
        # A mean of means is one mean.
        try:
            earlier = (*strides.composed(x.axes, source.details[0]), source.details[1])
            x, positions = OpView(source.inputs[0].source, earlier), [*positions, rank]
        except ValueError:
            pass
    [kept], axes = strides.broadcast([strides.without(x.axes, positions)])
    taken = strides.as_stored(x.loops(positions))
    made = Op(site, "reduce", [x.as_input(strides.joined([kept, taken]))], strides.size(axes), mode)
    made.details, made.is_never_negative = (kept, taken), source.is_never_negative
    return OpView(made, axes[:rank])


@OP_RULES.of(layers.Reduce)
def reduce_(site: LayerSite, layer: layers.Reduce, x: OpView) -> OpView:
    positions = site.positions(layer.axis)
    if layer.mode == "l2":
        total = reduced(site, pointwise_op(site, x, "power", (2.0,)), "sum", positions)
        return pointwise_op(site, total, "power", (0.5,)).reshaped(site, site.row.shape)
    return reduced(site, x, layer.mode, positions).reshaped(site, site.row.shape)


@OP_RULES.of(layers.Concat)
def concat(site: LayerSite, layer: layers.Concat, *inputs: OpView) -> OpView:
    [at] = site.positions(layer.axis)
    rests, axes = strides.broadcast([strides.without(x.axes, [at]) for x in inputs])
    operands = []
    for x, others in zip(inputs, rests, strict=True):
        loops = strides.joined([strides.as_stored(x.axes[at]), others])
        operands.append(x.as_input(loops, strides.permutation(x.axes[at])))
    rest, axes = strides.size(axes), strides.with_outermost(axes, at, site.row.shape[at])
    made = Op(site, "concat", operands, strides.size(axes), (), rest, joins="in order")
    made.is_never_negative = all(x.source.is_never_negative for x in inputs)
    return OpView(made, axes)


def _with_rank(x: OpView, rank: int, at: int) -> OpView:
    """Return `x` with `rank` axes, by inserting axes of size 1 at the position `at`."""
    return x._replace(axes=(*x.axes[:at], *[()] * (rank - len(x.axes)), *x.axes[at:]))


@OP_RULES.of(layers.Arithmetic)
def arithmetic(site: LayerSite, layer: layers.Arithmetic, *inputs: OpView) -> OpView:
    is_mean = layer.type == "average"
    rank, kind = len(site.row.shape), "add" if is_mean else layer.type
    # A vector is laid along the channels.
    aligned = (_with_rank(x, rank, site.frames + site.shapes[0].channels_first) for x in inputs)
    result = reduce(lambda a, b: _combined(site, kind, a, b), aligned)
    return rescaled(site, result, (), [1 / len(inputs)]) if is_mean else result


def _combined(site: LayerSite, kind: str, a: OpView, b: OpView) -> OpView:
    commutes = kind in _COMMUTATIVE
    for x, other in [(a, b), (b, a)] if commutes else [(a, b)]:
        if simpler := _as_one_function(site, kind, x, other):
            return simpler
    # The larger input decides how the result is stored.
    ranks = [(x.source.size, x.source.fingerprint if commutes else ()) for x in (a, b)]
    step = 1 if ranks[0] >= ranks[1] else -1
    all_loops, axes = strides.broadcast([a.axes, b.axes][::step])
    operands = [x.as_input(loops) for x, loops in zip((a, b), all_loops[::step], strict=True)]
    made = Op(site, kind, operands, strides.size(axes), joins="in any order" if commutes else "")
    return OpView(made, axes)


def _as_one_function(site: LayerSite, kind: str, x: OpView, other: OpView) -> OpView | None:
    """Turn x·sigmoid(x) into `silu`, and arithmetic with a parameter into a `scale`."""
    source = other.source
    if (kind, source.kind) == ("multiply", "sigmoid"):
        is_silu = (source.inputs[0].source, other.axes) == (x.source, x.axes)
        return pointwise_op(site, x, "silu") if is_silu else None
    if kind in ("add", "multiply") and source.kind == "parameter" and source.weights:
        own = sorted((-loops[0][1], at) for at, loops in enumerate(other.axes) if loops)
        if all(len(other.axes[at]) == 1 and other.sizes[at] == x.sizes[at] for _, at in own):
            along = x.loops(at for _, at in own)
            result = pointwise.weights_op(site, x, kind, along, source.weights)
            result.source.treats_cells_alike = False  # others may read the parameter too
            return result
    return None


# This is the `custom` row of PyTorch's `scaled_dot_product_attention(is_causal=True)`.
_CAUSAL_MASK = "mask", "x, None, True"


def dense(
    site: LayerSite, x: OpView, units: int, settings: tuple[Any, ...], name: str = "kernel"
) -> OpView:
    """Add a dense layer on the last axis."""
    features = x.axes[-1]
    [rest], axes = strides.broadcast([(*x.axes[:-1], ())])
    axes = strides.with_outermost(axes, len(axes) - 1, units)
    loops = strides.joined([rest, strides.as_stored(features)])
    operand = x.as_input(loops, strides.permutation(features))
    weights = site.weights(name)
    made = Op(site, "dense", [operand], strides.size(axes), (units, *settings), (), weights)
    return OpView(made, axes)


def part_of_dense(site: LayerSite, layer: layers.Slice, x: OpView) -> OpView | None:
    """Return a slice of a dense layer's units as a dense layer of its own, if it can be one."""
    [at], (start, stop), whole = site.positions(layer.axis), layer.bounds(site.shapes[0]), x.source
    if whole.kind != "dense" or not whole.weights or layer.step > 1:
        return None
    step, (units, *settings) = whole.size // x.sizes[at], cast(tuple[Any, ...], whole.settings)
    per_unit, size = whole.size // units, (stop - start) * step
    if x.axes[at] != ((x.sizes[at], step),) or size % per_unit or start * step % per_unit:
        return None
    weights = whole.weights._replace(identity=(whole.weights.identity, start))
    part = replace(whole, size=size, settings=(size // per_unit, *settings), weights=weights)
    return OpView(part, strides.with_outermost(strides.without(x.axes, [at]), at, stop - start))


def fixed_numbers(site: LayerSite, shape: Shape) -> tuple[Any, ...]:
    """Return the numbers that were typed for a layer, if they are compared."""
    owner = site.owner.layer.frame_layer
    kind = "constants" if getattr(owner, "constant", False) else "weights"
    if site.ignores(kind) or not (kind == "constants" or getattr(owner, "weights", None)):
        return ()
    typed = [getattr(owner, key) for key in ("weights", "bias")]
    numbers = [tuple(map(float, getattr(each, "flat", ()))) for each in typed]
    return *numbers, bool(typed[0] and shape.spatial and shape.channels_first)


@OP_RULES.of(layers.Dense)
def dense_layer(site: LayerSite, layer: layers.Dense, x: OpView) -> OpView:
    if layer.flattens:
        x = x._replace(axes=(*x.axes[: site.frames], strides.joined(x.axes[site.frames :])))
    if not (numbers := fixed_numbers(site, Shape((1,)))):
        result = dense(site, x, layer.units, (bool(layer.bias),))
        result.source.details = result.source.size == layer.units and not site.is_shared
        return result
    settings = x.sizes[-1], bool(layer.bias), strides.permutation(x.axes[-1])
    return dense(site, x, layer.units, (*settings, numbers))


@OP_RULES.of(layers.LearnedTensor)
def parameter(site: LayerSite, layer: layers.LearnedTensor) -> OpView:
    made = Op(site, "parameter", [], site.row.size, site.row.size, (), site.weights("all"))
    return OpView(made, strides.row_major(layer.shape))


def product(site: LayerSite, a: OpView, b: OpView) -> OpView:
    """Add a matrix product over the last two axes."""
    (a, left), (b, right) = pointwise.unscaled(a), pointwise.unscaled(b)
    rank = max(len(a.axes), len(b.axes))
    stacks = [_with_rank(x, rank, 0).axes[:-2] for x in (a, b)]
    all_loops, axes = strides.broadcast(stacks)
    operands = [
        x.as_input(strides.joined([loops, *x.axes[-2:]]))
        for x, loops in zip((a, b), all_loops, strict=True)
    ]
    (rows, inner), columns = a.sizes[-2:], b.sizes[-1]
    stack: list[Loops] = [tuple((n, step * rows * columns) for n, step in loops) for loops in axes]
    axes = (*stack, *strides.row_major([rows, columns]))
    made = Op(site, "matmul", operands, strides.size(axes), (), (rows, inner, columns))
    return rescaled(site, OpView(made, axes), (), [left * right])


@OP_RULES.of(layers.MatMul)
def matmul(site: LayerSite, layer: Layer, a: OpView, b: OpView) -> OpView:
    rank = site.frames + max(2, *(len(shape.axes) for shape in site.shapes))
    if len(b.axes) == site.frames + 1:  # a vector is a column on the right, and a row on the left
        b = b._replace(axes=(*b.axes, ()))
    a, b = (_with_rank(x, rank, site.frames) for x in (a, b))
    return product(site, a, b).reshaped(site, site.row.shape)


@OP_RULES.of(layers.Attention)
def attention(site: LayerSite, layer: layers.Attention, x: OpView, *context: OpView) -> OpView:
    """Spell attention out as its dense layers, products and softmax, as models often do."""
    key_dim, value_dim, units = layer.widths(site.shapes[0])
    frames, last = x.sizes[: site.frames], site.frames + 2

    def by_head(source: OpView, width: int, name: str) -> OpView:
        projected = dense(site, source, layer.heads * width, (layer.bias,), name)
        steps = prod(source.sizes[site.frames : -1])
        split = projected.reshaped(site, [*frames, steps, layer.heads, width])
        return split.permuted([*range(last - 2), last - 1, last - 2, last])

    context = context or (x,)
    keys = by_head(context[0], key_dim, "key").permuted([*range(last - 1), last, last - 1])
    scores = rescaled(site, product(site, by_head(x, key_dim, "query"), keys), (), [key_dim**-0.5])
    if layer.causal:
        scores = _causal(site, scores)
    shares = pointwise_op(site, scores, "softmax", along=scores.axes[-1])
    shares = pointwise.dropout(site, layers.Dropout(type="dropout", rate=layer.dropout), shares)
    mixed = product(site, shares, by_head(context[-1], value_dim, "value"))
    mixed = mixed.permuted([*range(last - 2), last - 1, last - 2, last])
    joined = mixed.reshaped(site, [*x.sizes[:-1], layer.heads * value_dim])
    return dense(site, joined, units, (layer.bias,), "output")


def _causal(site: LayerSite, scores: OpView) -> OpView:
    queries = scores.sizes[-2]
    return pointwise_op(site, scores, "causal", queries, scores.loops([-2, -1]), is_ordered=True)


@OP_RULES.of(Layer)
def as_written(site: LayerSite, layer: Layer, *inputs: OpView) -> OpView:
    """Add one op for a layer without a rule of its own. All its keys and its layout count."""
    shapes = site.shapes or [site.row.output.with_axes(())]
    layout = shapes[0].channels_first
    forms = [settings_of(form) for form in layer.canonical(*shapes)]
    return _opaque_op(site, layer.type, (*forms, layout), inputs)


@OP_RULES.of(layers.Custom)
def custom(site: LayerSite, layer: layers.Custom, *inputs: OpView) -> OpView:
    is_mask = (layer.operation, layer.arguments) == _CAUSAL_MASK
    if is_mask and [x.sizes for x in inputs] == [site.row.shape] and site.row.shape[1:]:
        return _causal(site, *inputs)
    return in_any_layout(site, layer, *inputs)


@OP_RULES.of(layers.Embedding)
def in_any_layout(site: LayerSite, layer: Layer, *inputs: OpView) -> OpView:
    [form] = layer.canonical(*(site.shapes or [site.row.output.with_axes(())]))
    trainable = 0 if site.ignores("freezing") else site.owner.trainable
    return _opaque_op(site, layer.type, (*settings_of(form, "shape"), trainable), inputs)


@OP_RULES.of(layers.Recurrent)
def recurrent(site: LayerSite, layer: layers.Recurrent, x: OpView) -> OpView:
    # Two biases that are only ever added up are one, whichever the convention has.
    gated_bias = layer.reset_after and layer.bias_count == 2
    if layer.return_sequences or layer.bidirectional:
        settings = *settings_of(layer, "recurrent_bias"), gated_bias
        steps = x.sizes[:-1] if layer.return_sequences else x.sizes[:-2]
        return _opaque_op(site, layer.type, settings, [x], (*steps, site.row.shape[-1]))
    every_step, count = recurrent(site, layer.copy_with(return_sequences=True), x), x.sizes[-2]
    last = sliced(site, every_step, site.frames, range(count - 1, count))
    return last.reshaped(site, site.row.shape)


def _opaque_op(
    site: LayerSite, kind: str, settings: Any, inputs: Sequence[OpView], sizes: Sequence[int] = ()
) -> OpView:
    sizes, operands = sizes or site.row.shape, [x.as_input() for x in inputs]
    geometry = site.frames, sizes, *(x.sizes for x in inputs)
    weights = site.weights("all") if site.owner.params else None
    axes = strides.row_major(sizes)
    made = Op(site, kind, operands, strides.size(axes), settings, geometry, weights)
    return OpView(made, axes)
