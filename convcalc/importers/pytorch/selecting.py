"""Slicing, splitting and joining."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch

from convcalc.importers.pytorch.arranging import unsqueezed
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.pointwise import as_traced
from convcalc.importers.pytorch.translations import translates
from convcalc.importers.pytorch.values import BATCH, Recorded, Stack, Traced, origins_of
from convcalc.importers.scripts.failures import Refusal, Unsupported


@translates("narrow")
def _narrow(graph: Graph, input: Traced, dim: int, start: int, length: int) -> Traced:
    return graph.sliced(input, input.axis(dim, "narrow"), slice(start, start + length or None))


@translates("select")
def _select(graph: Graph, input: Traced, dim: int, index: int) -> Traced:
    return graph.indexed(
        input, graph.written_out(input, [slice(None)] * input.axis(dim, "select") + [index])[1:]
    )


@translates("unbind")
def _unbind(graph: Graph, input: Traced, dim: int = 0) -> tuple[Traced, ...]:
    size = input.shape[input.axis(dim, "unbind")]
    return tuple(_select(graph, input, dim, index) for index in range(size))


@translates("getitem")
def _getitem(graph: Graph, input: Traced, index: Any) -> Traced:
    parts = graph.written_out(input, index if isinstance(index, tuple) else [index])
    if not isinstance(parts[0], slice) or parts[0].indices(BATCH) != (0, BATCH, 1):
        raise Unsupported("indexing along the batch axis")
    if like := _cropped_like(input, parts):
        return graph.add("crop", input, like=like)
    return graph.indexed(input, parts[1:])


def _cropped_like(input: Traced, parts: list[Any]) -> Recorded | None:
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
    return tuple(graph.split(input, at, edges))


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
