"""Nodes that rearrange, select, join or sum up values."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import numpy as np

from convcalc.importers.onnx.constants import NodeCall, axis_in, reshaped, slices
from convcalc.importers.onnx.problems import Malformed, Unsupported
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.views import Stretch, View, joined
from convcalc.importers.onnx.weighted import needed

REDUCTIONS = {"ReduceMean": "mean", "ReduceMax": "max", "ReduceSum": "sum", "ReduceL2": "l2"}


def transpose(rows: Rows, call: NodeCall[View], x: View) -> View:
    return x.transposed(call.get("perm") or range(x.rank)[::-1])


def reshape(rows: Rows, call: NodeCall[View], x: View) -> View:
    asked, size = reshaped(call, x.shape), prod(x.shape)
    if 0 in asked or asked.count(-1) > 1 or min(asked, default=1) < -1:
        raise Malformed(f"asks for an impossible shape, {asked}")
    shape = [size // -prod(asked) if n == -1 else n for n in asked]
    # [-1, 400] is meant to flatten: more values than 400 must not pass for more samples.
    spills = len(shape) == 2 and shape[0] != rows.batch and shape[1] not in (1, x.shape[-1])
    if prod(shape) != size or (spills and call.node.op == "Reshape"):
        rows.add("reshape", rows.placed(x), shape=asked[1:] or asked)
        raise Unsupported("when it changes the batch size")
    return rows.viewed(x, shape)


def depth_to_space(rows: Rows, call: NodeCall[View], x: View) -> View:
    (n, c, h, w), b = x.shape, call.get("blocksize")
    if call.node.op == "SpaceToDepth":
        split, order = [n, c, h // b, b, w // b, b], [0, 3, 5, 1, 2, 4]
        shape = [n, c * b * b, h // b, w // b]
    else:
        shape = [n, c // b**2, h * b, w * b]
        split, order = [n, b, b, shape[1], h, w], [0, 3, 4, 1, 5, 2]
        if call.get("mode") == "CRD":
            split, order = [n, shape[1], b, b, h, w], [0, 1, 4, 2, 5, 3]
    if b < 1 or prod(split) != prod(x.shape):
        raise Malformed(f"has blocks of {b}, which do not divide its input")
    return rows.viewed(rows.viewed(x, split).transposed(order), shape)


def repeat(rows: Rows, call: NodeCall[View], x: View) -> View:
    """Tile and Expand."""
    times = call.numbers(1)
    if call.node.op == "Expand":
        shape = np.broadcast_shapes(x.shape, times)
        x = x.with_rank(len(shape))
        times = [new // old for new, old in zip(shape, x.shape, strict=True)]
    if min(times) < 1:
        raise Unsupported("when it gives no values")
    axes = (joined([Stretch(count, 0), *runs]) for count, runs in zip(times, x.axes, strict=True))
    return x._replace(axes=tuple(axes))


def framed(rows: Rows, x: View, axes: Sequence[int]) -> tuple[View, list[int], list[int]]:
    """`x` as a row, the order of its axes there, and where `axes` went."""
    if x.rank == 1 and rows.batch == 1:
        return rows.placed(x), [0, 1], [1]
    if 0 in axes:
        raise Unsupported("along the batch axis")
    order = rows.order(x)
    return rows.placed(x.transposed(order)), order, [order.index(axis) for axis in axes]


def concat(rows: Rows, call: NodeCall[View], x: View) -> View:
    views = activations(call)
    if len(views) == 1:
        return x
    if any(view.rank != x.rank for view in views):
        raise Malformed("joins tensors with different numbers of axes")
    first, order, (axis,) = framed(rows, x, [axis_in(call.get("axis", 1), x.rank)])
    others = [rows.placed(view.transposed(order)) for view in views[1:]]
    return rows.add("concat", first, *others, axis=rows.axis_key(x, axis)).untransposed(order)


def activations(call: NodeCall[View]) -> list[View]:
    views = [operand for operand in call.operands if isinstance(operand, View)]
    if len(views) < len(call.operands):
        raise Unsupported("with a stored tensor")
    return views


def _select(rows: Rows, x: View, ranges: dict[int, slice]) -> View:
    shape = x.shape
    ranges = {a: part for a, part in ranges.items() if part.indices(shape[a]) != (0, shape[a], 1)}
    if not ranges:
        return x
    if any(part.step < 1 for part in ranges.values()):
        raise Unsupported("with a negative step")
    y, order, axes = framed(rows, x, list(ranges))
    bounds: dict[int, list[Any]] = {
        axis: [max(part.start, -y.shape[axis]), None if part.stop >= y.shape[axis] else part.stop]
        for axis, part in zip(axes, ranges.values(), strict=True)
    }
    spatial = rows.spatial_axes(y.rank)
    trims = {axis: [start, -(stop or 0)] for axis, (start, stop) in bounds.items() if stop != 0}
    is_crop = len(trims) == len(axes) > 1 and all(min(pair) >= 0 for pair in trims.values())
    if is_crop and {*axes} <= {*spatial} and all(part.step == 1 for part in ranges.values()):
        y = rows.add("crop", y, amount=[trims.get(axis, [0, 0]) for axis in spatial])
        return y.untransposed(order)
    for axis, part in zip(axes, ranges.values(), strict=True):
        start, stop = bounds[axis]
        y = rows.sliced(y, axis, slice(start, stop, part.step))
    return y.untransposed(order)


def slice_(rows: Rows, call: NodeCall[View], x: View) -> View:
    return _select(rows, x, slices(call, x.rank))


def gather(rows: Rows, call: NodeCall[View], x: View) -> View:
    axis, indices = axis_in(call.get("axis", 0), x.rank), needed(call, 1)
    # PyTorch restrides a pooled map; with one axis above size 1, no value moves.
    is_pooled = x.is_in_order and max(x.whole[1:]) == prod(x.whole[1:])
    if is_pooled and indices.shape == x.whole and rows.origins.function(call.node) == "as_strided":
        return x.plain
    picked = [range(x.shape[axis])[index] for index in call.numbers(1)]
    step = picked[1] - picked[0] if picked[1:] else 1
    if step < 1 or picked != list(range(picked[0], picked[-1] + 1, step)):
        raise Unsupported("with indices that are not a range")
    start = call.numbers(1)[0] if len(picked) == 1 else picked[0]
    stop = (start + 1 or x.shape[axis]) if len(picked) == 1 else picked[-1] + 1
    y = _select(rows, x, {axis: slice(start, stop, step)})
    return rows.viewed(y, [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def split(rows: Rows, call: NodeCall[View], x: View) -> list[View | None]:
    axis, outputs = axis_in(call.get("axis", 0), x.rank), call.node.outputs
    size = x.shape[axis]
    sizes = call.numbers(1, "split")
    if sizes and sum(sizes) != size:
        raise Malformed(f"cuts an axis of {size} into parts that add up to {sum(sizes)}")
    edges = accumulate(sizes or [-(-size // len(outputs))] * len(outputs), initial=0)
    return [
        _select(rows, x, {axis: slice(*ends, 1)}) if rows.origins.graph.is_used(name) else None
        for name, ends in zip(outputs, pairwise(edges), strict=True)
    ]


def reduce(rows: Rows, call: NodeCall[View], x: View) -> View:
    mode, keeps = REDUCTIONS[call.node.op], bool(call.get("keepdims", 1))
    given = call.numbers(1, "axes")
    if not given and call.get("noop_with_empty_axes"):
        return x
    reduced = sorted({axis_in(axis, x.rank) for axis in given or range(x.rank)})
    y, order, axes = framed(rows, x, reduced)
    result = rows.reduced(y, mode, axes, keeps)
    result = rows.viewed(result, [1 if at in axes else n for at, n in enumerate(y.shape)])
    shape = [
        1 if at in reduced else n for at, n in enumerate(x.shape) if keeps or at not in reduced
    ]
    return rows.viewed(result.untransposed(order), shape)
