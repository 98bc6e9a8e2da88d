"""The layers that are written in the same way for both frameworks."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convcalc.core import layers
from convcalc.core.engine.analysis import Row
from convcalc.core.layers import Layer, Shape
from convcalc.core.layers.base import LayerDispatch
from convcalc.core.layers.resize import Sides
from convcalc.exporters.code import Code, Const, join
from convcalc.exporters.translator import CodeStep, Steps, Translator, compact, subscript
from convcalc.wording import excerpt

COMMON_STEPS: LayerDispatch[Steps] = LayerDispatch()


def along_axes(windows: Sequence[layers.Window], key: str) -> Any:
    """Return the windows' `kernel`, `stride` or `dilation`, or the padding `before` them."""
    return compact([getattr(window, key) for window in windows])


def overhangs(row: Row, windows: Sequence[layers.Window]) -> list[tuple[int, int]]:
    """Return the padding that gives a pool the same windows without ceil mode."""
    axes = zip(row.arriving[0].spatial, row.output.spatial, windows, strict=True)
    return [(w.before, max(w.overhang(size, count), w.after)) for size, count, w in axes]


def cuts_and_margins(sides: Sides) -> tuple[Sides, Sides]:
    """Split signed padding into the amounts that it crops and those that it adds."""
    cuts = [(max(-before, 0), max(-after, 0)) for before, after in sides]
    return cuts, [(max(before, 0), max(after, 0)) for before, after in sides]


def in_order(to: Translator, order: Sequence[int], steps: Steps) -> Steps:
    """Return `steps` between the permutes that put the axes in `order` and back."""
    usual = to.order(to.output)
    before = to.reordered(usual, order, "permute")
    return [*before, *steps, *to.reordered(order, usual, "restore")]


def as_channels(to: Translator, positions: Sequence[int], step: CodeStep) -> Steps:
    """Return `step` between reshapes that make the axes at `positions` its channels."""
    shape, chosen = to.output, sorted(positions)
    others = [at for at in to.order(shape) if at not in chosen]
    groups = [chosen, others] if to.channels_first else [others, chosen]
    merged = [prod(shape.axes[at] for at in group) for group in groups]
    order = [*groups[0], *groups[1]]
    split = to.reshaped([shape.axes[at] for at in order], "split")
    return in_order(to, order, [to.reshaped(merged, "merge"), step, split])


def _gives_any_order(to: Translator, row: Row) -> bool:
    """Return whether the row's vector comes from a dense layer, which can learn any order."""
    while len(to.readers[row.position]) == 1 and row.position not in to.outputs:
        if row.output.spatial:
            break
        if not to.treats_cells_alike(row):
            return to.learns_any_order(row)
        row = to.rows[row.node.inputs[0]]
    return False


def _flattening_orders(to: Translator, shape: Shape) -> tuple[list[int], list[int]]:
    """Return the framework's order of axes, and one that flattens as the spec does."""
    order = to.order(shape)
    long = [at for at in order if shape.axes[at] > 1]
    return order, order if long == sorted(long) else sorted(order)


def to_vector(to: Translator, suffix: str, *, in_any_order: bool) -> Steps:
    orders = _flattening_orders(to, to.input)
    before = [] if in_any_order else to.reordered(*orders, "permute")
    return [*before, to.flattened(suffix)]


@COMMON_STEPS.of(layers.Input)
def input_(to: Translator, layer: Layer) -> Steps:
    return []


@COMMON_STEPS.of(layers.Flatten)
def flatten(to: Translator, layer: Layer) -> Steps:
    return to_vector(to, "", in_any_order=to.takes_any_order[to.row.position])


@COMMON_STEPS.of(layers.Reshape)
def reshape(to: Translator, layer: layers.Reshape) -> Steps:
    if not to.output.spatial:
        return flatten(to, layer)
    usual, order = _flattening_orders(to, to.output)
    if _gives_any_order(to, to.rows[to.row.node.inputs[0]]):
        order = usual
    before = to.reordered(*_flattening_orders(to, to.input), "permute")
    step = to.reshaped([to.output.axes[at] for at in order], "")
    return [*before, step, *to.reordered(order, usual, "restore")]


@COMMON_STEPS.of(layers.Permute)
def permute(to: Translator, layer: layers.Permute) -> Steps:
    taken = to.input.positions(layer.axes)
    wanted = [taken[at] for at in to.order(to.output)]
    return to.reordered(to.order(to.input), wanted, "") or [to.identity()]


def around_dense(to: Translator, layer: layers.Dense, step: CodeStep) -> Steps:
    """Return a dense layer's `step`, after a flatten or between permutes if it needs them."""
    if layer.flattens and to.input.spatial:
        return [*to_vector(to, "flatten", in_any_order=to.learns_any_order(to.row)), step]
    last = len(to.input.axes) - 1
    return in_order(to, [*(at for at in to.order(to.input) if at != last), last], [step])


@COMMON_STEPS.of(layers.Slice)
def slice_(to: Translator, layer: layers.Slice) -> Steps:
    [axis] = to.axes([to.input.position(layer.axis)])
    start, stop = layer.bounds(to.input)
    step = (":", to.key("step")) if layer.step > 1 else ()
    cut = join(Const(start, "start"), ":", Const(stop, "stop"), *step)
    return [CodeStep(function=lambda x: subscript(x, *[":"] * axis, cut))]


@COMMON_STEPS.of(layers.ChannelShuffle)
def channel_shuffle(to: Translator, layer: layers.ChannelShuffle) -> Steps:
    """Reshape and permute, as Keras has no such layer and PyTorch 2.4's cannot be trained."""
    sizes, at = to.sizes(to.output), to.order(to.output).index(to.output.channel_axis)
    split = [*sizes[:at], layer.groups, sizes[at] // layer.groups, *sizes[at + 1 :]]
    axes = (*range(1, at + 1), at + 2, at + 1, *range(at + 3, len(split) + 1))
    return [to.reshaped(split, "split"), to.permuted(axes, ""), to.reshaped(sizes, "merge")]


@COMMON_STEPS.of(layers.Reduce)
def reduce_(to: Translator, layer: layers.Reduce) -> Steps:
    shape = to.input
    reduced = shape.positions(layer.axis)
    if not reduced:
        # Reducing over no axis still changes the values for `l2`, so an axis of size 1 is added.
        sizes = to.sizes(shape)
        step = to.reduction(layer.mode, Const(len(sizes) + 1, "axis"), False)
        return [to.reshaped([*sizes, 1], "expand"), step]
    axes = Const(compact(to.axes(reduced)), "axis")
    left = [at for at in to.order(shape) if at not in reduced]
    step = to.reduction(layer.mode, axes, layer.keepdims or not left)
    if layer.keepdims or not left:
        return [step] if layer.keepdims or not shape.spatial else [step, to.flattened("flat")]
    wanted = [sorted(left)[at] for at in to.order(to.output)]
    return [step, *to.reordered(left, wanted, "restore")]


def operands(to: Translator, row: Row, inputs: Sequence[Code]) -> list[Code]:
    """Return the inputs of an elementwise merge, with vectors laid along the channels."""
    new = ["None"] * len(row.output.spatial)
    indices = [":", ":", *new] if to.channels_first else [":", *new, ":"]
    return [
        subscript(x, *indices) if new and not shape.spatial else x
        for x, shape in zip(inputs, row.arriving, strict=True)
    ]


@COMMON_STEPS.of(layers.Roll)
def roll(to: Translator, layer: layers.Roll) -> Steps:
    order, shifts = to.order(to.output), layer.shifts(to.output)
    shift = to.key("shift", tuple(shifts.values()))
    axes = Const(tuple(order.index(at) + 1 for at in shifts), "axis")
    return [to.function("roll", shift, axes) if shifts else to.identity()]


@COMMON_STEPS.of(layers.Crop)
def crop(to: Translator, layer: layers.Crop) -> Steps:
    return [to.cropping(layer.sides(*to.row.arriving), "")]


@COMMON_STEPS.of(layers.AdaptivePool)
def adaptive_pool(to: Translator, layer: layers.AdaptivePool) -> Steps:
    sizes = to.output.spatial
    return [to.step(to.pool(layer, len(sizes), "Adaptive"), to.key("size", compact(sizes)))]


@COMMON_STEPS.of(layers.Power)
def power(to: Translator, layer: layers.Power) -> Steps:
    return [to.function(to.spellings["power"], to.key("exponent"))]


@COMMON_STEPS.of(layers.Dropout)
def dropout(to: Translator, layer: layers.Dropout) -> Steps:
    count = len(to.output.spatial) if layer.whole_channels else 0
    name = to.spellings["dropout of maps" if count else "dropout"]
    if count > 3:
        return as_channels(to, [to.output.channel_axis], to.step(name.format(1), to.key("rate")))
    return [to.step(name.format(count), to.key("rate"))]


@COMMON_STEPS.of(layers.MatMul)
def matmul(to: Translator, layer: Layer) -> Steps:
    """Give both inputs the same number of axes first, so that their batch axes line up."""
    left, right = (shape.axes for shape in to.row.arriving)
    given = left, right if right[1:] else (*right, 1)
    rank = max(2, *map(len, given))
    before = [
        [to.reshaped([*[1] * (rank - len(sizes)), *sizes], "")] if len(shape.axes) < rank else []
        for shape, sizes in zip(to.row.arriving, given, strict=True)
    ]
    product = CodeStep(function=lambda a, b: to.applied("matmul", a, b))
    steps = to.after_each_input(before, [product])
    wanted = to.output.axes
    return steps if len(wanted) == rank else [*steps, to.reshaped(wanted, "squeeze")]


def over_steps(to: Translator, *steps: CodeStep) -> Steps:
    """Return `steps` between reshapes that put all of each input's time steps on one axis."""
    before = [
        [to.reshaped([prod(axes[:-1]), axes[-1]], "merge")] if len(axes) > 2 else []
        for axes in (shape.axes for shape in to.row.arriving)
    ]
    split = [to.reshaped(to.output.axes, "split")] if len(to.output.axes) > 2 else []
    return to.after_each_input(before, [*steps, *split])


@COMMON_STEPS.of(layers.Custom, layers.PerFrame)
def no_code(to: Translator, layer: Layer) -> Steps:
    """Refuse a `custom` row. No `PerFrame` gets here, as `translate` unwraps it."""
    what = f"a `custom` row ({excerpt(getattr(layer, 'operation', ''))})"
    raise to.refusal(f"is {what}, which has figures but no code; `--to yaml` keeps it")


def undone_pool(to: Translator) -> tuple[Row, layers.Pool]:
    """Return the pool whose indices a `max_unpool` takes, as it acts on one frame."""
    if not to.row.arriving[1:]:
        raise to.refusal("has no positions to put its values at; name its pool with `like`")
    pool = to.rows[to.row.node.needs[1]].one_frame
    assert isinstance(pool.layer, layers.Pool)
    if to.output.axes != pool.arriving[0].axes:
        raise to.refusal(f"gives another size than {pool.name} reads, so positions would shift")
    return pool, pool.layer


def average_by_hand(to: Translator, layer: layers.AvgPool, unpadded: CodeStep) -> Steps:
    """Pad with zeros, pool, and correct for the padded cells that should not have counted."""
    steps = [to.padding(overhangs(to.row, layer.windows(to.input)), "pad"), unpadded]
    by_axis = zip(to.input.spatial_axes, layer.edge_factors(to.input), strict=True)
    for number, (at, factors) in enumerate(by_axis, start=1):
        if set(factors) != {1}:
            step = to.multiplied(to.laid_along([at], factors), f"edges{number}")
            steps.append(step._replace(note="Windows at the edge average fewer cells."))
    return steps
