"""Reshaping, reordering, slicing and joining. Where possible, a row fits any input size."""

from collections.abc import Sequence
from itertools import accumulate
from math import prod
from typing import Any

from convcalc.importers.builder import Inexact
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import (
    AcrossBatch,
    Batching,
    GraphRow,
    NeedsBatch,
    Traced,
    TracedSize,
    follows_batch,
    origins_of,
)
from convcalc.importers.pytorch.ops import translates, unpacked
from convcalc.importers.scripts.failures import Refusal


@translates("view reshape")
def reshaped(graph: Graph, input: Traced, *sizes: Any, shape: Any = (), size: Any = ()) -> Traced:
    given = unpacked(sizes or (shape or size,))
    asked = [n if isinstance(n, int) else n.__index__() for n in given]
    total, known = input.numel(), prod(n for n in asked if n != -1)
    if asked.count(-1) > 1 or known < 1:
        raise Inexact
    fits = total % known == 0 if -1 in asked else total == known
    full = [total // known if n == -1 else n for n in asked]
    batching = _batching_after(input, full) if fits else None
    if _misfits_sample(graph, input, asked, batching):
        output = graph.add("reshape", input, shape=asked[1:], likely=asked[1:])
        output.row.is_claim = True
        return output
    if not batching:
        first = asked[0] if asked else 1
        if not (isinstance(first, TracedSize) or first == -1 or graph.plan.may_mix):
            raise NeedsBatch(written=first)
        raise AcrossBatch if fits else Inexact
    axes, at = batching.sample(full), batching.at
    frames = [-1 if asked[at] == -1 else axes[at]] if batching.inner and axes else []
    axes = tuple(map(int, axes))
    row = _reshape_row(graph, input, [*asked[:at], *frames, *asked[at + 1 :]], axes)
    return Traced(row, axes, batching)


def _batching_after(input: Traced, shape: list[int]) -> Batching | None:
    """Return where the samples lie in `shape`, or None if they spread over several axes."""
    size, at, inner = input.batching
    if size == 1 and inner and shape[:1] == [1]:
        return Batching(1)
    lengths = [*map(int, shape)]  # arithmetic on a Size is slow
    step = prod(input.sizes[at + 1 :]) * (inner or 1)
    fitting = []
    for axis, length in enumerate(lengths):
        after = prod(lengths[axis + 1 :])
        if step % after == 0 and length * after % (step * size) == 0:
            fitting.append(input.batching.along(axis, length, step // after))
    # A batch of one fits in several places.
    named = (each for each in fitting if follows_batch(shape[each.at]))
    return next(named, fitting[0] if fitting else None)


def _misfits_sample(
    graph: Graph, input: Traced, asked: list[int], batching: Batching | None
) -> bool:
    """Return whether the sizes after the first are meant for one sample, and do not fit it."""
    first, *rest = asked or [0]
    if input.batching[1:] != (0, 0) or not rest or first not in (-1, input.batching.size):
        return False
    if first != -1 or not batching:
        is_one = first == 1 and not follows_batch(first) and graph.plan.on_values
        return not batching and not is_one
    if batching[1:] == (0, 0) or graph.plan.trusts_folds or graph.plan.on_values:
        return False
    # PyTorch runs it, and makes several rows of each sample. Some models mean that.
    is_meant = origins_of(*rest) or prod(rest) == 1 or tuple(rest) == input.axes[-len(rest) :]
    is_turned = input.row.kind == "permute"
    is_meant = is_meant or (is_turned and input.axes[-1] % prod(rest) == 0)
    graph.rejected_a_fold |= not is_meant
    return not is_meant


def _reshape_row(graph: Graph, input: Traced, asked: list[int], axes: tuple[int, ...]) -> GraphRow:
    """Return the row that reshapes a sample to `axes`, which the model wrote as `asked`."""
    row, wanted = input.row, axes or (1,)
    is_claim = -1 not in asked and not origins_of(*asked) and graph.operation in ("view", "reshape")
    if shuffled := _as_shuffle(row, wanted):
        return graph.add("channel_shuffle", input.of(shuffled[0]), groups=shuffled[1]).row
    # A module that has returned keeps its last reshape, which gives it its shape in the table.
    while row.kind == "reshape" and row.call in graph.calls and not (row.is_claim or row.is_broken):
        row = row.inputs[0]
    if row.axes == wanted and (not is_claim or not asked):
        return row
    if len(asked) == 1 and not is_claim:
        return graph.add("flatten", input.of(row)).row
    # One size may follow the input. With more, all are fixed, so that another input is an error.
    measured = [at for at, n in enumerate(asked) if n == -1 or _is_spatial(n)]
    if not measured:
        measured = [at for at, n in enumerate(asked) if isinstance(n, TracedSize) and n > 1][:1]
    shape = [-1 if measured == [at] else n for at, n in enumerate(wanted)]
    row = graph.add("reshape", input.of(row), shape=shape).row
    row.is_claim = is_claim
    graph.reads_sizes |= not is_claim
    return row


def _is_spatial(size: int) -> bool:
    return size > 1 and any(axis > 1 for _, axis in origins_of(size))


def _as_shuffle(row: GraphRow, wanted: tuple[int, ...]) -> tuple[GraphRow, int] | None:
    """Return the source and groups, if reshaping `row` completes a channel shuffle."""
    if row.kind != "permute" or (split := row.inputs[0]).kind != "reshape" or split.is_broken:
        return None
    source = split.inputs[0]
    swaps = row.keys["axes"] == [2, 1, *range(3, len(wanted) + 2)]
    if swaps and source.axes == wanted and split.axes[2:] == wanted[1:] and wanted[2:]:
        return source, split.axes[0]
    return None


@translates("view_as reshape_as")
def _view_as(graph: Graph, input: Traced, other: Any) -> Traced:
    return reshaped(graph, input, other.shape)


@translates("flatten ravel")
def _flatten(graph: Graph, input: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    first, last = input.position(start_dim), input.position(end_dim)
    if (first, last) == (1, len(input.axes)) and input.batching[1:] == (0, 0):
        return graph.add("flatten", input)
    shape = input.shape
    return reshaped(graph, input, *shape[:first], -1, *shape[last + 1 :])


@translates("unflatten")
def _unflatten(graph: Graph, input: Traced, dim: int, sizes: Sequence[int]) -> Traced:
    at, shape = input.position(dim), input.shape
    if at != input.batching.at:
        graph.operation = "view"  # its numbers are a claim, as those of a view are
    return reshaped(graph, input, *shape[:at], *sizes, *shape[at + 1 :])


@translates("squeeze")
def squeezed(graph: Graph, input: Traced, *dims: Any, dim: Any = None) -> Traced:
    named = unpacked(dims or (list(range(input.dim())) if dim is None else dim,))
    dropped, shape = set(map(input.position, named)), input.shape
    graph.reads_sizes = True
    return reshaped(graph, input, [n for at, n in enumerate(shape) if n > 1 or at not in dropped])


@translates("unsqueeze")
def unsqueezed(graph: Graph, input: Traced, dim: int) -> Traced:
    at, shape = dim + input.dim() + 1 if dim < 0 else dim, input.shape
    return reshaped(graph, input, [*shape[:at], 1, *shape[at:]])


@translates("permute")
def permuted(graph: Graph, input: Traced, *order: Any, dims: Any = ()) -> Traced:
    positions, (_, at, inner) = [*map(input.position, unpacked(order or (dims,)))], input.batching
    batching = input.batching._replace(at=positions.index(at))
    axes = [each + (bool(inner) or each < at) for each in positions if inner or each != at]
    if axes == list(range(1, len(input.axes) + 1)):
        return Traced(input.row, input.axes, batching)
    return graph.add("permute", input, axes=axes, batching=batching)


@translates("transpose swapaxes swapdims")
@translates("mT", dim0=-2, dim1=-1)
def transposed(graph: Graph, input: Traced, dim0: int, dim1: int) -> Traced:
    order = list(range(input.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permuted(graph, input, order)


@translates("t T")
def _reversed(graph: Graph, input: Traced) -> Traced:
    return permuted(graph, input, [*reversed(range(input.dim()))])


@translates("movedim moveaxis")
def _movedim(graph: Graph, input: Traced, source: int, destination: int) -> Traced:
    order = list(range(input.dim()))
    order.insert(order.index(order[destination]), order.pop(source))
    return permuted(graph, input, order)


@translates("roll")
def _roll(graph: Graph, input: Traced, shifts: Any, dims: Any) -> Traced:
    return graph.add("roll", input, shift=shifts, axis=[*map(input.axis, unpacked((dims,)))])


@translates("channel_shuffle")
def _channel_shuffle(graph: Graph, input: Traced, groups: int) -> Traced:
    return graph.add("channel_shuffle", input, groups=groups, per_frame=input.frames)


_ALL = slice(None)


@translates("narrow")
def _narrow(graph: Graph, input: Traced, dim: int, start: int, length: int) -> Traced:
    return graph.sliced(input, input.axis(dim), slice(start, start + length or None))


@translates("select")
def _select(graph: Graph, input: Traced, dim: int, index: int) -> Traced:
    return _getitem(graph, input, (*[_ALL] * input.position(dim), index))


@translates("unbind")
def _unbind(graph: Graph, input: Traced, dim: int = 0) -> tuple[Traced, ...]:
    graph.reads_sizes = True
    return tuple(_select(graph, input, dim, index) for index in range(input.sizes[dim]))


@translates("getitem")
def _getitem(graph: Graph, input: Traced, index: Any) -> Traced:
    whole = Traced(input.row, input.sizes[1:], input.batching)  # frames may share the batch's axis
    items = graph.written_out(whole, index if isinstance(index, tuple) else [index])
    if like := _cropped_like(graph, input, items):
        return graph.add("crop", input, like=like)
    sizes = input.sizes
    for dim, item in enumerate(item for item in items if item is not None):
        is_batch = dim == input.batching.at
        if type(item) in (int, TracedSize):
            input = _cell(graph, input, input.axis(dim), item)
        elif item != _ALL and not (is_batch and item.indices(sizes[dim]) == (0, sizes[dim], 1)):
            input = graph.sliced(input, input.axis(dim), item)
    if all(type(item) is slice for item in items):
        return input
    shape = iter(input.shape)
    after = [(item, 1 if item is None else next(shape)) for item in items]
    return reshaped(graph, input, [size for item, size in after if not isinstance(item, int)])


def _cell(graph: Graph, input: Traced, axis: int, index: int) -> Traced:
    row = input.row
    is_stack = graph.looks_into(row, "concat") and row.keys.get("axis", 1) == axis
    if is_stack and len(row.inputs) == input.axes[axis - 1] and not row.is_broken:
        return input.of(row.inputs[index])
    is_state = row.kind == "reshape" and row.inputs[0].is_final_state
    if is_state and input.axes[axis - 1] == 1:
        return input
    cell = [index, index + 1 or None]
    return graph.add("slice", input, channels=cell, axis=graph.axis_key(input, axis))


def _cropped_like(graph: Graph, input: Traced, parts: list[Any]) -> GraphRow | None:
    """Return the other row, if the slices in `parts` keep a centre that is as large as it."""
    if not all(isinstance(part, slice) and part.step is None for part in parts):
        return None
    if parts[:2] != [_ALL, _ALL] or input.batching[1:] != (0, 0):
        return None
    bounds = [bound for part in parts[2:] for bound in (part.start, part.stop)]
    if len(others := graph.rows_measured(*bounds) - {input.row}) != 1:
        return None
    (like,) = others
    sizes = list(zip(input.axes[1:], like.axes[1:], strict=False))
    centre = [((have - want) // 2, (have - want) // 2 + want, 1) for have, want in sizes]
    kept = [part.indices(size) for part, size in zip(parts[2:], input.axes[1:], strict=True)]
    return like if kept == centre and len(like.axes) == len(input.axes) else None


@translates("split split_with_sizes")
def _split(
    graph: Graph, input: Traced, split_size_or_sections: Any, dim: int = 0
) -> tuple[Traced, ...]:
    at = input.axis(dim)
    size, sections = input.axes[at - 1], split_size_or_sections
    if isinstance(sections, int):
        edges = [*range(0, size, sections), size]
    elif (edges := [0, *accumulate(sections)])[-1] != size:
        message = f"`split` takes {edges[-1]} from an axis of {size}"
        raise Inexact(cause=Refusal("bad-slice", message))
    return tuple(graph.split(input, at, edges))


@translates("chunk")
def _chunk(graph: Graph, input: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
    return _split(graph, input, -(-input.sizes[dim] // chunks), dim)


@translates("cat concat concatenate")
def joined(graph: Graph, tensors: Sequence[Any], dim: int = 0) -> Traced:
    first, *rest = parts = [each for each in tensors if each.numel()]
    if not all(isinstance(each, Traced) and each.batching == first.batching for each in parts):
        raise Inexact
    if not rest:
        return first  # type: ignore[no-any-return]
    at = first.axis(dim)
    likely = list(first.axes)
    likely[at - 1] = sum(sum(part.axes[at - 1 : at]) for part in parts)
    return graph.add("concat", *parts, axis=None if at == 1 else at, likely=likely)


@translates("stack")
def _stack(graph: Graph, tensors: Sequence[Traced], dim: int = 0) -> Traced:
    return joined(graph, [unsqueezed(graph, each, dim) for each in tensors], dim)
