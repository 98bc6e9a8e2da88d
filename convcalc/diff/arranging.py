"""The layers that rearrange, select, sum up or join values, as operations."""

from collections.abc import Sequence
from functools import reduce
from math import prod
from typing import Any

from convcalc import layers
from convcalc.diff import cells
from convcalc.diff.cells import Axes, Run
from convcalc.diff.layouts import axis_order
from convcalc.diff.operations import Operation, Site, Tensor
from convcalc.diff.pointwise import RULES, by_weights, in_place, rescaled, settings_of
from convcalc.layers import Layer, Shape

_IN_ANY_ORDER = ("add", "multiply", "maximum", "minimum")
# Enough to say what was rearranged, without a long chain of reshapes costing its square.
_MOST_REMEMBERED = 4


def whole_shape(site: Site, x: Tensor) -> Shape:
    return site.shapes[0].with_axes(x.sizes)


def _noted(site: Site, x: Tensor) -> Tensor:
    return x._replace(via=(*x.via, site)[-_MOST_REMEMBERED:])


@RULES.of(layers.Regrouping)
def reshape(site: Site, layer: Layer, x: Tensor) -> Tensor:
    return _noted(site, x.reshaped(site, site.row.shape))


@RULES.of(layers.Permute)
def permute(site: Site, layer: layers.Permute, x: Tensor) -> Tensor:
    return _noted(site, x.permuted([*range(site.frames), *site.positions(layer.axes)]))


@RULES.of(layers.ChannelShuffle)
def channel_shuffle(site: Site, layer: layers.ChannelShuffle, x: Tensor) -> Tensor:
    order = axis_order(whole_shape(site, x), site.frames, channels_first=False)
    *rest, channels = (x := x.permuted(order)).sizes
    groups = x.reshaped(site, [*rest, layer.groups, channels // layer.groups])
    swapped = groups.permuted([*range(len(rest)), len(rest) + 1, len(rest)])
    return _noted(site, swapped.reshaped(site, [*rest, channels]).restored(order))


def _without(axes: Axes, positions: Sequence[int]) -> Axes:
    return tuple(() if at in positions else run for at, run in enumerate(axes))


def _with_outermost(axes: Axes, at: int, size: int) -> Axes:
    """With an axis at `at` whose cells are each a whole tensor of `axes`."""
    [run] = cells.row_major([size], prod(map(cells.length, axes)))
    return (*axes[:at], run, *axes[at + 1 :])


def _size(axes: Axes) -> int:
    return prod(map(cells.length, axes))


def sliced(site: Site, x: Tensor, at: int, taken: range) -> Tensor:
    if len(taken) == x.sizes[at]:
        return x
    [rest], axes = cells.in_step([_without(x.axes, [at])])
    axes = _with_outermost(axes, at, len(taken))
    operand = x.read(cells.joined([x.axes[at], rest]))
    settings = taken.start, len(taken), taken.step if taken[1:] else 1
    made = Operation(site, "slice", [operand], _size(axes), settings, x.sizes[at])
    made.is_never_negative = x.source.is_never_negative
    return made.result(axes)


def reduced(site: Site, x: Tensor, mode: str, positions: Sequence[int]) -> Tensor:
    """The axes stay, with one cell each."""
    if not x.run(positions):
        return x
    source, rank = x.source, len(x.axes)
    if (source.kind, source.settings) == ("reduce", mode):
        # A mean of means is one mean.
        try:
            earlier = (*cells.through(x.axes, source.details[0]), source.details[1])
            x, positions = Tensor(source.inputs[0].source, earlier), [*positions, rank]
        except ValueError:
            pass
    [kept], axes = cells.in_step([_without(x.axes, positions)])
    taken = cells.as_stored(x.run(positions))
    made = Operation(site, "reduce", [x.read(cells.joined([kept, taken]))], _size(axes), mode)
    made.details, made.is_never_negative = (kept, taken), source.is_never_negative
    return made.result(axes[:rank])


@RULES.of(layers.Reduce)
def reduce_(site: Site, layer: layers.Reduce, x: Tensor) -> Tensor:
    positions = site.positions(layer.axis)
    if layer.mode == "l2":
        total = reduced(site, in_place(site, x, "power", (2.0,)), "sum", positions)
        return in_place(site, total, "power", (0.5,)).reshaped(site, site.row.shape)
    return reduced(site, x, layer.mode, positions).reshaped(site, site.row.shape)


def dense(
    site: Site, x: Tensor, units: int, settings: tuple[Any, ...], name: str = "kernel"
) -> Tensor:
    """On the last axis."""
    features = x.axes[-1]
    [rest], axes = cells.in_step([(*x.axes[:-1], ())])
    axes = _with_outermost(axes, len(axes) - 1, units)
    operand = x.read(cells.joined([rest, cells.as_stored(features)]), cells.shuffle(features))
    weights = site.weights(name)
    return Operation(site, "dense", [operand], _size(axes), (units, *settings), (), weights).result(
        axes
    )


def fixed_numbers(layer: Layer, shape: Shape) -> tuple[Any, ...]:
    """A constant layer's numbers are part of the network. Others' are only where training starts."""
    typed = [getattr(layer, key) for key in ("weights", "bias")]
    numbers = [tuple(map(float, getattr(each, "flat", ()))) for each in typed]
    return *numbers, bool(typed[0] and shape.spatial and shape.channels_first)


@RULES.of(layers.Dense)
def dense_layer(site: Site, layer: layers.Dense, x: Tensor) -> Tensor:
    if layer.flattens:
        x = x._replace(axes=(*x.axes[: site.frames], cells.joined(x.axes[site.frames :])))
    if not layer.constant:
        result = dense(site, x, layer.units, (bool(layer.bias),))
        result.source.details = result.source.size == layer.units and not site.is_shared
        return result
    settings = x.sizes[-1], bool(layer.bias), cells.shuffle(x.axes[-1])
    return dense(site, x, layer.units, (*settings, fixed_numbers(layer, Shape((1,)))))


def is_free_dense(operation: Operation) -> bool:
    """Whether it can learn its weights for any order of the cells that it reads or gives."""
    return operation.kind == "dense" and bool(operation.details)


@RULES.of(layers.Concat)
def concat(site: Site, layer: layers.Concat, *inputs: Tensor) -> Tensor:
    [at] = site.positions(layer.axis)
    rests, axes = cells.in_step([_without(x.axes, [at]) for x in inputs])
    operands = [
        x.read(cells.joined([cells.as_stored(x.axes[at]), rest]), cells.shuffle(x.axes[at]))
        for x, rest in zip(inputs, rests, strict=True)
    ]
    rest, axes = _size(axes), _with_outermost(axes, at, site.row.shape[at])
    made = Operation(site, "concat", operands, _size(axes), (), rest, joins="in order")
    made.is_never_negative = all(x.source.is_never_negative for x in inputs)
    return made.result(axes)


@RULES.of(layers.Arithmetic)
def arithmetic(site: Site, layer: layers.Arithmetic, *inputs: Tensor) -> Tensor:
    rank, kind = len(site.row.shape), "add" if layer.type == "average" else layer.type

    def along_the_channels(x: Tensor) -> Tensor:
        at = site.frames + site.shapes[0].channels_first
        return x._replace(axes=(*x.axes[:at], *[()] * (rank - len(x.axes)), *x.axes[at:]))

    result = reduce(lambda a, b: _combined(site, kind, a, b), map(along_the_channels, inputs))
    return rescaled(site, result, (), [1 / len(inputs)]) if layer.type == "average" else result


def _combined(site: Site, kind: str, a: Tensor, b: Tensor) -> Tensor:
    is_symmetric = kind in _IN_ANY_ORDER
    for x, other in [(a, b), (b, a)][: 1 + is_symmetric]:
        if simpler := _as_one_function(site, kind, x, other):
            return simpler
    # The larger input decides how the result is stored.
    ranks = [(x.source.size, x.source.outline if is_symmetric else ()) for x in (a, b)]
    step = 1 if ranks[0] >= ranks[1] else -1
    runs, axes = cells.in_step([a.axes, b.axes][::step])
    operands = [x.read(run) for x, run in zip((a, b), runs[::step], strict=True)]
    made = Operation(
        site, kind, operands, _size(axes), joins="in any order" if is_symmetric else ""
    )
    return made.result(axes)


def _as_one_function(site: Site, kind: str, x: Tensor, other: Tensor) -> Tensor | None:
    """x·sigmoid(x) is `silu`, and a parameter that is added or multiplied is a `scale`."""
    source = other.source
    if (kind, source.kind) == ("multiply", "sigmoid"):
        is_silu = (source.inputs[0].source, other.axes) == (x.source, x.axes)
        return in_place(site, x, "silu") if is_silu else None
    if kind in ("add", "multiply") and source.kind == "parameter" and source.weights:
        own = sorted((-run[0][1], at) for at, run in enumerate(other.axes) if run)
        if all(len(other.axes[at]) == 1 and other.sizes[at] == x.sizes[at] for _, at in own):
            result = by_weights(site, x, kind, x.run(at for _, at in own), source.weights)
            result.source.treats_cells_alike = False  # others may read the parameter too
            return result
    return None


@RULES.of(layers.Learned)
def parameter(site: Site, layer: layers.Learned) -> Tensor:
    weights = site.weights("values")
    weights = weights._replace(is_trainable=weights.is_trainable and not layer.constant)
    made = Operation(site, "parameter", [], site.row.size, site.row.size, (), weights)
    return made.result(cells.row_major(layer.shape))


def product(site: Site, a: Tensor, b: Tensor) -> Tensor:
    """Of matrices, along the last two axes."""
    rank = max(len(a.axes), len(b.axes))
    stacks = [(*[()] * (rank - len(x.axes)), *x.axes[:-2]) for x in (a, b)]
    runs, axes = cells.in_step(stacks)
    operands = [
        x.read(cells.joined([run, *x.axes[-2:]])) for x, run in zip((a, b), runs, strict=True)
    ]
    (rows, inner), columns = a.sizes[-2:], b.sizes[-1]
    stack: list[Run] = [tuple((n, step * rows * columns) for n, step in run) for run in axes]
    axes = (*stack, *cells.row_major([rows, columns]))
    return Operation(site, "matmul", operands, _size(axes), (), (rows, inner, columns)).result(axes)


@RULES.of(layers.MatMul)
def matmul(site: Site, layer: Layer, a: Tensor, b: Tensor) -> Tensor:
    frames = site.frames
    rank = max(2, *(len(shape.axes) for shape in site.shapes))
    if len(b.axes) == frames + 1:  # a vector is one column on the right, and one row on the left
        b = b._replace(axes=(*b.axes, ()))
    a, b = (
        x._replace(axes=(*x.axes[:frames], *[()] * (frames + rank - len(x.axes)), *x.axes[frames:]))
        for x in (a, b)
    )
    return product(site, a, b).reshaped(site, site.row.shape)


@RULES.of(layers.Attention)
def attention(site: Site, layer: layers.Attention, x: Tensor, *context: Tensor) -> Tensor:
    """As the steps that it is made of, which is how models often spell it."""
    key_dim, value_dim, units = layer.widths(site.shapes[0])
    frames, last = x.sizes[: site.frames], site.frames + 2

    def by_head(source: Tensor, width: int, name: str) -> Tensor:
        projected = dense(site, source, layer.heads * width, (layer.bias,), name)
        steps = prod(source.sizes[site.frames : -1])
        split = projected.reshaped(site, [*frames, steps, layer.heads, width])
        return split.permuted([*range(last - 2), last - 1, last - 2, last])

    context = context or (x,)
    keys = by_head(context[0], key_dim, "key").permuted([*range(last - 1), last, last - 1])
    scores = rescaled(site, product(site, by_head(x, key_dim, "query"), keys), (), [key_dim**-0.5])
    if layer.causal:
        scores = in_place(site, scores, "causal", (), scores.run([-2, -1]), is_ordered=True)
    shares = in_place(site, scores, "softmax", along=scores.axes[-1])
    mixed = product(site, shares, by_head(context[-1], value_dim, "value"))
    mixed = mixed.permuted([*range(last - 2), last - 1, last - 2, last])
    joined = mixed.reshaped(site, [*x.sizes[:-1], layer.heads * value_dim])
    return dense(site, joined, units, (layer.bias,), "output")


@RULES.of(Layer)
def as_written(site: Site, layer: Layer, *inputs: Tensor) -> Tensor:
    """Any other layer is the same only with the same keys, on the same cells, in the same layout."""
    shapes = site.shapes or [site.row.output.with_axes(())]
    layout = shapes[0].channels_first
    forms = [settings_of(form) for form in layer.canonical(*shapes)]
    return _opaque(site, layer, (*forms, layout), inputs)


@RULES.of(layers.Custom, layers.Embedding)
def in_any_layout(site: Site, layer: Layer, *inputs: Tensor) -> Tensor:
    [form] = layer.canonical(*(site.shapes or [site.row.output.with_axes(())]))
    return _opaque(site, layer, (*settings_of(form, "shape"), site.owner.trainable), inputs)


@RULES.of(layers.Recurrent)
def recurrent(site: Site, layer: layers.Recurrent, x: Tensor) -> Tensor:
    # Two biases that are only ever added up are one, whichever the convention has.
    gated_bias = isinstance(layer, layers.Gru) and layer.reset_after and layer.bias_count == 2
    if layer.return_sequences or layer.bidirectional:
        settings = *settings_of(layer, "recurrent_bias"), gated_bias
        steps = x.sizes[:-1] if layer.return_sequences else x.sizes[:-2]
        return _opaque(site, layer, settings, [x], (*steps, site.row.shape[-1]))
    every_step, count = recurrent(site, layer.but(return_sequences=True), x), x.sizes[-2]
    last = sliced(site, every_step, site.frames, range(count - 1, count))
    return last.reshaped(site, site.row.shape)


def _opaque(
    site: Site, layer: Layer, settings: Any, inputs: Sequence[Tensor], sizes: Sequence[int] = ()
) -> Tensor:
    sizes, operands = sizes or site.row.shape, [x.read() for x in inputs]
    geometry = site.frames, sizes, *(x.sizes for x in inputs)
    weights = site.weights("all") if site.owner.params else None
    axes = cells.row_major(sizes)
    made = Operation(site, layer.type, operands, _size(axes), settings, geometry, weights)
    return made.result(axes)
