"""Operations that rearrange, select, join or reduce values."""

from math import prod

import numpy as np

from convcalc.importers.builder import Inexact
from convcalc.importers.onnx.constants import Constant, NodeCall, axis_in
from convcalc.importers.onnx.file import Malformed
from convcalc.importers.onnx.graph import WEIGHT_LAYERS
from convcalc.importers.onnx.rows import CellRun, PerSample, Rows, View, merged
from convcalc.wording import format_shape

REDUCTIONS = {"ReduceMean": "mean", "ReduceMax": "max", "ReduceSum": "sum", "ReduceL2": "l2"}


def transpose(rows: Rows, call: NodeCall[View], x: View) -> View:
    return x.transposed(call.get("perm") or range(x.rank)[::-1])


def reshape(rows: Rows, call: NodeCall[View], x: View) -> View:
    asked, size = call.reshaped(x.shape), prod(x.shape)
    if 0 in asked or asked.count(-1) > 1 or min(asked, default=1) < -1:
        raise Malformed(f"asks for an impossible shape, {asked}")
    shape = [size // -prod(asked) if n == -1 else n for n in asked]
    # [-1, 400] is meant to flatten: more values than 400 must not pass for more samples.
    after = rows.graph.only_reader(call.node.outputs[0])
    spills = len(shape) == 2 and shape[0] != rows.batch and shape[1] not in (1, x.shape[-1])
    feeds_weights = call.node.op == "Reshape" and after and after.op in WEIGHT_LAYERS
    if prod(shape) != size or (spills and feeds_weights and x == x.unmoved):
        rows.add("reshape", PerSample(rows, [x]).rows_in[0], shape=asked[1:] or asked)
        raise Malformed(f"cannot make {format_shape(asked)} of {format_shape(x.shape)} values")
    return rows.viewed(x, shape)


def depth_to_space(rows: Rows, call: NodeCall[View], x: View) -> View:
    (n, c, h, w), b = x.shape, call.get("blocksize")
    if call.node.op == "SpaceToDepth":
        split, order = [n, c, h // b, b, w // b, b], [0, 3, 5, 1, 2, 4]
        shape = [n, c * b * b, h // b, w // b]
        if call.get("mode") == "CRD":
            order = [0, 1, 3, 5, 2, 4]
    else:
        shape = [n, c // b**2, h * b, w * b]
        split, order = [n, b, b, shape[1], h, w], [0, 3, 4, 1, 5, 2]
        if call.get("mode") == "CRD":
            split, order = [n, shape[1], b, b, h, w], [0, 1, 4, 2, 5, 3]
    if b < 1 or prod(split) != prod(x.shape):
        raise Malformed(f"has blocks of {b}, which do not divide its input")
    return rows.viewed(rows.viewed(x, split).transposed(order), shape)


def repeat(rows: Rows, call: NodeCall[View], x: View) -> View:
    """Return the view that a Tile or Expand gives."""
    times = call.numbers(1)
    if call.node.op == "Expand":
        shape = np.broadcast_shapes(x.shape, times)
        x = x.with_rank(len(shape))
        times = [new // old for new, old in zip(shape, x.shape, strict=True)]
    if min(times) < 1:
        raise Inexact
    axes = (merged([CellRun(count, 0), *runs]) for count, runs in zip(times, x.axes, strict=True))
    return x._replace(axes=tuple(axes))


def concat(rows: Rows, call: NodeCall[View], x: View) -> View:
    operands = [each for each in call.operands if each and 0 not in each.shape]
    axis = axis_in(call.get("axis", 1), x.rank)
    if len(operands) == 1:
        return x
    if any(len(each.shape) != x.rank for each in operands):
        raise Malformed("joins tensors with different numbers of axes")
    sample = PerSample(rows, operands, [axis])
    along = rows.axis_key(sample.rows_in[0], sample.axes[0])
    return sample.restore(rows.add("concat", *sample.rows_in, axis=along))


def _select(rows: Rows, x: View, ranges: dict[int, slice]) -> View:
    shape = x.shape
    ranges = {a: part for a, part in ranges.items() if part.indices(shape[a]) != (0, shape[a], 1)}
    if not ranges:
        return x
    if any(part.step < 1 for part in ranges.values()):
        raise Inexact
    sample = PerSample(rows, [x], list(ranges))
    [y] = sample.rows_in
    cuts = {
        axis: slice(part.start, None if part.stop >= y.shape[axis] else part.stop, part.step)
        for axis, part in zip(sample.axes, ranges.values(), strict=True)
    }
    spatial = rows.spatial_axes(y.rank)
    are_trims = all(
        cut.step == 1 and cut.start >= 0 and (cut.stop is None or cut.stop < 0)
        for cut in cuts.values()
    )
    if len(cuts) > 1 and are_trims and cuts.keys() <= {*spatial}:
        sides = {axis: [cut.start, -(cut.stop or 0)] for axis, cut in cuts.items()}
        return sample.restore(rows.add("crop", y, amount=[sides.get(at, [0, 0]) for at in spatial]))
    for axis, cut in cuts.items():
        y = rows.sliced(y, axis, cut)
    return sample.restore(y)


def slice_(rows: Rows, call: NodeCall[View], x: View) -> View | Constant:
    ranges = call.slices(x.rank)
    shape = [len(range(size)[ranges.get(at, slice(None))]) for at, size in enumerate(x.shape)]
    # An empty rest, as where all of a head is rotated, adds nothing to what it is joined to.
    readers = {each.op for each in rows.graph.readers[call.node.outputs[0]]}
    if 0 in shape and readers == {"Concat"}:
        return Constant(np.empty(shape))
    return _select(rows, x, ranges)


def gather(rows: Rows, call: NodeCall[View], x: View) -> View:
    axis, indices = axis_in(call.get("axis", 0), x.rank), call.required(1)
    # PyTorch restrides a pooled map; with one axis above size 1, no value moves.
    is_pooled = x.is_in_order and max(x.whole[1:]) == prod(x.whole[1:])
    if is_pooled and indices.shape == x.whole and rows.model.function(call.node) == "as_strided":
        return x.unmoved
    shape = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    picked = [range(x.shape[axis])[index] for index in call.numbers(1)]
    step = picked[1] - picked[0] if picked[1:] else 1
    if step < 1 or picked != list(range(picked[0], picked[-1] + 1, step)):
        raise Inexact(shape)
    start = call.numbers(1)[0] if len(picked) == 1 else picked[0]
    stop = (start + 1 or x.shape[axis]) if len(picked) == 1 else picked[-1] + 1
    y = _select(rows, x, {axis: slice(start, stop, step)})
    return rows.viewed(y, shape)


def split(rows: Rows, call: NodeCall[View], x: View) -> list[View | None]:
    axis, cuts, drops = call.split_slices(x.shape)
    parts = [
        _select(rows, x, {axis: cut}) if rows.graph.is_used(name) else None
        for name, cut in zip(call.node.outputs, cuts, strict=False)
    ]
    kept = [*x.shape[:axis], *x.shape[axis + 1 :]]
    return [rows.viewed(part, kept) if part and drops else part for part in parts]


def reduce(rows: Rows, call: NodeCall[View], x: View) -> View:
    mode, keeps = REDUCTIONS[call.node.op], bool(call.get("keepdims", 1))
    given = call.numbers(1, "axes")
    if not given and call.get("noop_with_empty_axes"):
        return x
    reduced = sorted({axis_in(axis, x.rank) for axis in given or range(x.rank)})
    sample = PerSample(rows, [x], reduced)
    [y], axes = sample.rows_in, sample.axes
    result = rows.reduced(y, mode, axes, keeps)
    result = rows.viewed(result, [1 if at in axes else n for at, n in enumerate(y.shape)])
    left = [at for at in range(x.rank) if keeps or at not in reduced]
    return rows.viewed(sample.restore(result), [1 if at in reduced else x.shape[at] for at in left])
