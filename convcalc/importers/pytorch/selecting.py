"""Slicing, splitting and joining."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch

from convcalc.importers.pytorch.arranging import squeezed, unsqueezed
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.operations import translates
from convcalc.importers.pytorch.pointwise import as_traced
from convcalc.importers.pytorch.values import BATCH, Row, Size, Stack, Traced, origins_of
from convcalc.importers.scripts.failures import Refusal, Unsupported


def _sliced(graph: Graph, input: Traced, axis: int, part: slice) -> Traced:
    size = input.axes[axis - 1]
    start, stop, step = part.indices(size)
    if (part.start or 0, part.stop, step) == (0, None, 1):
        return input.same()
    if (start, stop, step) == (0, size, 1) and (axis == 1 or isinstance(part.stop, Size)):
        return input.same()
    first = start if (part.start or 0) >= 0 or start == 0 else part.start
    last = None if part.stop is None or part.stop > size else int(part.stop)
    keys: dict[str, Any] = {
        "axis": None if axis == 1 else axis,
        "step": None if step == 1 else step,
    }
    return graph.add("slice", input, channels=[first, last], **keys)


@translates("narrow")
def _narrow(graph: Graph, input: Traced, dim: int, start: int, length: int) -> Traced:
    return _sliced(graph, input, input.axis(dim, "narrow"), slice(start, start + length or None))


@translates("select")
def _select(graph: Graph, input: Traced, dim: int, index: int) -> Traced:
    at = input.axis(dim, "select")
    cell = graph.add(
        "slice",
        input,
        channels=[index, index + 1 or None],
        axis=at,
        likely=[1 if each == at else n for each, n in enumerate(input.axes, 1)],
    )
    return squeezed(graph, cell, at)


@translates("unbind")
def _unbind(graph: Graph, input: Traced, dim: int = 0) -> tuple[Traced, ...]:
    size = input.shape[input.axis(dim, "unbind")]
    return tuple(_select(graph, input, dim, index) for index in range(size))


@translates("getitem")
def _getitem(graph: Graph, input: Traced, index: Any) -> Traced:
    parts = list(index) if isinstance(index, tuple) else [index]
    if not all(part is None or part is ... or isinstance(part, int | slice) for part in parts):
        raise Unsupported("indexing with a tensor or a list")
    spare = input.dim() - sum(isinstance(part, int | slice) for part in parts)
    if spare < 0:
        raise IndexError(f"too many indices for a tensor of {input.dim()} axes")
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * spare
    if not isinstance(parts[0], slice) or parts[0].indices(BATCH) != (0, BATCH, 1):
        raise Unsupported("indexing along the batch axis")
    if like := _cropped_like(input, parts):
        return graph.add("crop", input, like=like)
    axis, input = 1, input.same()
    for part in parts[1:]:
        if isinstance(part, int):
            input = _select(graph, input, axis, part)
            continue
        is_new = part is None
        input = unsqueezed(graph, input, axis) if is_new else _sliced(graph, input, axis, part)
        axis += 1
    return input


def _cropped_like(input: Traced, parts: list[Any]) -> Row | None:
    """The other layer, if `parts` keep the centre that is as large as it."""
    if not all(isinstance(part, slice) and part.step is None for part in parts):
        return None
    bounds = [bound for part in parts[2:] for bound in (part.start, part.stop)]
    others = {row for row, _ in origins_of(*bounds)} - {input.row}
    if len(others) != 1 or parts[1] != slice(None):
        return None
    (like,) = others
    sizes = list(zip(input.axes[1:], like.axes[1:], strict=False))
    centre = [((have - want) // 2, (have - want) // 2 + want, 1) for have, want in sizes]
    kept = [part.indices(size) for part, size in zip(parts[2:], input.axes[1:], strict=True)]
    return like if kept == centre else None


@translates("split split_with_sizes")
def _split(
    graph: Graph, input: Traced, split_size_or_sections: Any, dim: int = 0
) -> tuple[Traced, ...]:
    at = input.axis(dim, "split")
    size, sections = input.axes[at - 1], split_size_or_sections
    if isinstance(sections, int):
        edges = [*range(0, size, sections), size]
    elif (edges := [0, *accumulate(sections)])[-1] != size:
        raise Refusal("bad-slice", f"`split` takes {edges[-1]} from an axis that has {size}")
    return tuple(_sliced(graph, input, at, slice(*pair)) for pair in pairwise(edges))


@translates("chunk")
def _chunk(graph: Graph, input: Traced, chunks: int, dim: int = 0) -> tuple[Traced, ...]:
    return _split(graph, input, -(-input.shape[input.axis(dim, "chunk")] // chunks), dim)


@translates("glu")
def _glu(graph: Graph, input: Traced, dim: int = -1) -> Traced:
    values, gates = _chunk(graph, input, 2, dim)
    return graph.add("multiply", values, graph.add("sigmoid", gates))


def _joined(graph: Graph, tensors: Sequence[torch.Tensor]) -> list[Traced]:
    beside = next(each for each in tensors if isinstance(each, Traced))
    return [as_traced(graph, each, beside) for each in tensors if each.numel()]


@translates("cat concat concatenate")
def _cat(graph: Graph, tensors: Sequence[torch.Tensor], dim: int = 0) -> Traced:
    first, *rest = parts = _joined(graph, tensors)
    if not rest:
        return first.same()
    at = first.axis(dim, "cat")
    likely = list(first.axes)
    likely[at - 1] = sum(sum(part.axes[at - 1 : at]) for part in parts)
    return graph.add("concat", *parts, axis=None if at == 1 else at, likely=likely)


@translates("stack")
def _stack(graph: Graph, tensors: Sequence[torch.Tensor], dim: int = 0) -> Traced:
    parts = _joined(graph, tensors)
    if dim:
        return _cat(graph, [unsqueezed(graph, each, dim) for each in parts], dim)
    stack = Stack.of(parts[0].row, (BATCH, *parts[0].axes))
    stack.parts = [each.same() for each in parts]
    return stack
