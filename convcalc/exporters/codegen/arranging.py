"""The layers that depend on the order of the axes, from a framework's few plain steps."""

from collections.abc import Callable, Sequence
from math import prod

from convcalc import layers
from convcalc.engine.row import Row
from convcalc.exporters.codegen.code import Code, Value, words
from convcalc.exporters.codegen.steps import (
    Step,
    compact,
    overhangs,
    subscript,
)
from convcalc.exporters.codegen.translator import Translator
from convcalc.layers import Layer, Shape
from convcalc.layers.tables import ByLayer

ARRANGING: ByLayer[list[Step]] = ByLayer()


def reordered(
    to: Translator, order: Sequence[int], wanted: Sequence[int], suffix: str
) -> list[Step]:
    axes = tuple(order.index(at) + 1 for at in wanted)
    return [] if list(order) == list(wanted) else [to.permuted(axes, suffix)]


def in_order(to: Translator, row: Row, order: Sequence[int], steps: list[Step]) -> list[Step]:
    """`steps`, taken while the axes are in `order`."""
    usual = to.order(row.output)
    before = reordered(to, usual, order, "permute")
    return [*before, *steps, *reordered(to, order, usual, "restore")]


def as_channels(to: Translator, row: Row, positions: Sequence[int], step: Step) -> list[Step]:
    """`step`, taken on a sequence whose channels are the cells of the axes at `positions`."""
    shape, chosen = row.output, sorted(positions)
    others = [at for at in to.order(shape) if at not in chosen]
    groups = [chosen, others] if to.channels_first else [others, chosen]
    merged = [prod(shape.axes[at] for at in group) for group in groups]
    order = [*groups[0], *groups[1]]
    split = to.reshaped([shape.axes[at] for at in order], "split")
    return in_order(to, row, order, [to.reshaped(merged, "merge"), step, split])


def _gives_any_order(to: Translator, row: Row) -> bool:
    while len(to.readers[row.position]) == 1 and not (
        row.output.spatial or row.position in to.outputs
    ):
        if not to.treats_cells_alike(row):
            return to.is_free(row)
        row = to.rows[row.node.inputs[0]]
    return False


def _as_in_the_spec(to: Translator, shape: Shape) -> tuple[list[int], list[int]]:
    """The framework's order, and the nearest that holds the cells in the spec's sequence."""
    order = to.order(shape)
    long = [at for at in order if shape.axes[at] > 1]
    return order, order if long == sorted(long) else sorted(order)


def to_vector(to: Translator, row: Row, suffix: str, *, in_any_order: bool) -> list[Step]:
    orders = _as_in_the_spec(to, row.arriving[0])
    before = [] if in_any_order else reordered(to, *orders, "permute")
    return [*before, to.flattened(suffix)]


@ARRANGING.of(layers.Flatten)
def flatten(to: Translator, row: Row, layer: Layer) -> list[Step]:
    return to_vector(to, row, "", in_any_order=to.takes_any_order[row.position])


@ARRANGING.of(layers.Reshape)
def reshape(to: Translator, row: Row, layer: layers.Reshape) -> list[Step]:
    if not row.output.spatial:
        return flatten(to, row, layer)
    usual, order = _as_in_the_spec(to, row.output)
    if _gives_any_order(to, to.rows[row.node.inputs[0]]):
        order = usual
    return [
        *reordered(to, *_as_in_the_spec(to, row.arriving[0]), "permute"),
        to.reshaped([row.shape[at] for at in order], ""),
        *reordered(to, order, usual, "restore"),
    ]


@ARRANGING.of(layers.Permute)
def permute(to: Translator, row: Row, layer: layers.Permute) -> list[Step]:
    taken = row.arriving[0].positions(layer.axes)
    wanted = [taken[at] for at in to.order(row.output)]
    return reordered(to, to.order(row.arriving[0]), wanted, "") or [to.identity()]


def around_dense(to: Translator, row: Row, layer: layers.Dense, step: Step) -> list[Step]:
    shape = row.arriving[0]
    if layer.flattens and shape.spatial:
        return [*to_vector(to, row, "flatten", in_any_order=to.is_free(row)), step]
    last = len(shape.axes) - 1
    return in_order(to, row, [*(at for at in to.order(shape) if at != last), last], [step])


@ARRANGING.of(layers.Slice)
def slice_(to: Translator, row: Row, layer: layers.Slice) -> list[Step]:
    shape = row.arriving[0]
    [axis] = to.axes(shape, [shape.position(layer.axis)])
    start, stop = layer.bounds(shape)
    step = (":", to.key(row, "step", layer.step)) if layer.step > 1 else ()
    cut = words(Value(start, "start"), ":", Value(stop, "stop"), *step)
    return [Step(function=lambda x: subscript(x, *[":"] * axis, cut))]


def shuffle_by_hand(to: Translator, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
    """For channels on the last axis."""
    *spatial, channels = sizes = to.sizes(row.output)
    count = len(spatial)
    return [
        to.reshaped([*spatial, layer.groups, channels // layer.groups], "split"),
        to.permuted((*range(1, count + 1), count + 2, count + 1), ""),
        to.reshaped(sizes, "merge"),
    ]


@ARRANGING.of(layers.Reduce)
def reduce_(to: Translator, row: Row, layer: layers.Reduce) -> list[Step]:
    shape = row.arriving[0]
    reduced = shape.positions(layer.axis)
    if not reduced:
        # Of one cell, only the length is not the cell itself.
        sizes = to.sizes(shape)
        step = to.reduction(layer.mode, Value(len(sizes) + 1, "axis"), False)
        return [to.reshaped([*sizes, 1], "expand"), step]
    axes = Value(compact(to.axes(shape, reduced)), "axis")
    left = [at for at in to.order(shape) if at not in reduced]
    step = to.reduction(layer.mode, axes, layer.keepdims or not left)
    if layer.keepdims or not left:
        return [step] if layer.keepdims or not shape.spatial else [step, to.flattened("flat")]
    wanted = [sorted(left)[at] for at in to.order(row.output)]
    return [step, *reordered(to, left, wanted, "restore")]


def operands(to: Translator, row: Row, inputs: Sequence[Code]) -> list[Code]:
    """The inputs of a cell-by-cell merge, with vectors laid along the channels."""
    new = ["None"] * len(row.output.spatial)
    indices = [":", ":", *new] if to.channels_first else [":", *new, ":"]
    return [
        subscript(x, *indices) if new and not shape.spatial else x
        for x, shape in zip(inputs, row.arriving, strict=True)
    ]


def resized_by_axis(
    to: Translator, row: Row, resize: Callable[[int, int, str], Step]
) -> list[Step]:
    """A framework's resizing of images, used on each axis in turn as an image's height."""
    sizes, steps = list(to.sizes(row.arriving[0])), []
    for axis, wanted in enumerate(to.sizes(row.output)):
        if wanted != sizes[axis]:
            before, after = prod(sizes[:axis]), prod(sizes[axis + 1 :])
            if to.channels_first:
                image = resize(wanted, after, f"axis{axis + 1}")
            else:
                image = resize(before, wanted, f"axis{axis + 1}")
            steps += [to.reshaped([before, sizes[axis], after], f"image{axis + 1}"), image]
            sizes[axis] = wanted
    return [*steps, to.reshaped(sizes, "")]


def average_by_hand(to: Translator, row: Row, layer: layers.AvgPool, unpadded: Step) -> list[Step]:
    """Pads with zeros, pools, and makes up for the cells that should not have counted."""
    shape = row.arriving[0]
    windows = layer.windows(shape)
    steps = [to.padding(overhangs(row, windows), "pad"), unpadded]
    spatial = shape.spatial_axes
    for at, w in zip(spatial, windows, strict=True):
        size = shape.axes[at]
        first, end = (-w.before, size + w.after) if layer.counts_padding else (0, size)
        starts = range(-w.before, row.shape[at] * w.stride - w.before, w.stride)
        counts = [min(start + w.kernel, end) - max(start, first) for start in starts]
        if set(counts) != {w.kernel}:
            factors = to.laid_along(row.output, [at], [w.kernel / count for count in counts])
            step = to.multiplied(factors, f"edges{spatial.index(at) + 1}")
            steps.append(step._replace(note="Windows at the edge average fewer cells."))
    return steps
