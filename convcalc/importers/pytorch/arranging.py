"""Reshaping and reordering axes. Where it can, a row holds no size that follows the input."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.translations import spread, translates
from convcalc.importers.pytorch.values import BATCH, Recorded, Size, Traced, origins_of
from convcalc.importers.scripts.failures import Unsupported


@translates("view reshape")
def reshaped(graph: Graph, input: Traced, *sizes: Any, shape: Any = ()) -> Traced:
    first, *axes = spread(sizes or (shape,))
    axes = [each if isinstance(each, int) else each.__index__() for each in axes]
    total, known = prod(input.axes), prod(each for each in axes if each != -1)
    if first == -1 and -1 in axes:
        raise ValueError("only one size of a reshape can be -1")
    # A batch size that is written out is the batch all the same, if the rest is one sample.
    if first not in (BATCH, -1) and (first % BATCH == 0 or (first != 1 and known != total)):
        raise Unsupported(
            "a reshape that fixes the batch size or moves values between samples",
            "keep the batch axis as it is, as in `x.view(x.size(0), -1)`",
        )
    fits = known > 0 and (total % known == 0 if -1 in axes else total == known)
    if not fits:
        output = graph.add("reshape", input, shape=axes or [1], likely=axes or [1])
    else:
        output = _fitting(graph, input, axes, [total // known if n == -1 else n for n in axes])
    return Traced.of(output.row, None if axes else ())


def _fitting(graph: Graph, input: Traced, asked: list[int], axes: list[int]) -> Traced:
    """`asked` is the shape as the model gave it, and `axes` the same without a -1."""
    row, wanted = input.row, tuple(axes or [1])
    is_claim = -1 not in asked and not origins_of(*asked)
    if shuffled := _as_shuffle(row, wanted):
        return graph.add("channel_shuffle", Traced.of(shuffled[0]), groups=shuffled[1])
    while row.kind == "reshape" and not (row.is_claim or row.is_broken):
        row = row.inputs[0]
    source = Traced.of(row)
    if row.axes == wanted and (not is_claim or not asked):
        return source
    if len(asked) == 1 and not is_claim:
        return graph.add("flatten", source)
    # One size may follow the input. With more, all are fixed, so that another input is an error.
    measured = [at for at, n in enumerate(asked) if n == -1 or _is_spatial(n)]
    measured = measured or [at for at, n in enumerate(asked) if isinstance(n, Size) and n > 1][:1]
    shape = [-1 if measured == [at] else n for at, n in enumerate(wanted)]
    output = graph.add("reshape", source, shape=shape)
    output.row.is_claim = is_claim
    return output


def _is_spatial(size: int) -> bool:
    return size > 1 and any(axis > 1 for _, axis in origins_of(size))


def _as_shuffle(row: Recorded, wanted: tuple[int, ...]) -> tuple[Recorded, int] | None:
    """The source and groups, if reshaping `row` ends a split, swap and merge of the channels."""
    if row.kind != "permute" or (split := row.inputs[0]).kind != "reshape" or split.is_broken:
        return None
    source = split.inputs[0]
    swaps = row.keys["axes"] == [2, 1, *range(3, len(wanted) + 2)]
    if swaps and source.axes == wanted and split.axes[2:] == wanted[1:]:
        return source, split.axes[0]
    return None


@translates("view_as reshape_as")
def _view_as(graph: Graph, input: Traced, other: torch.Tensor) -> Traced:
    return reshaped(graph, input, other.shape)


@translates("flatten")
def _flatten(graph: Graph, input: Traced, start_dim: int = 0, end_dim: int = -1) -> Traced:
    if start_dim == 0:
        if prod(input.axes) == 1:
            return reshaped(graph, input, BATCH)
        raise Unsupported(
            "`flatten` of the batch axis", "keep the samples apart with `torch.flatten(x, 1)`"
        )
    first, last = input.axis(start_dim, "flatten"), input.axis(end_dim, "flatten")
    if (first, last) == (1, len(input.axes)):
        return graph.add("flatten", input)
    return reshaped(graph, input, *input.shape[:first], -1, *input.shape[last + 1 :])


@translates("unflatten")
def _unflatten(graph: Graph, input: Traced, dim: int, sizes: Sequence[int]) -> Traced:
    at = input.axis(dim, "unflatten")
    return reshaped(graph, input, *input.shape[:at], *sizes, *input.shape[at + 1 :])


@translates("squeeze")
def squeezed(graph: Graph, input: Traced, *dims: Any, dim: Any = None) -> Traced:
    named = spread(dims or (list(range(input.dim())) if dim is None else dim,))
    dropped = {input.axis(at, "squeeze") for at in named if at and input.shape[at] == 1}
    return reshaped(graph, input, [n for at, n in enumerate(input.shape) if at not in dropped])


@translates("unsqueeze")
def unsqueezed(graph: Graph, input: Traced, dim: int) -> Traced:
    at = dim + input.dim() + 1 if dim < 0 else dim
    if not 0 < at <= input.dim():
        raise Unsupported(f"a new axis {dim} in a tensor of {input.dim()} axes, batch first")
    return reshaped(graph, input, *input.shape[:at], 1, *input.shape[at:])


@translates("permute")
def permuted(graph: Graph, input: Traced, *order: Any, dims: Any = ()) -> Traced:
    first, *rest = spread(order or (dims,))
    if first not in (0, -input.dim()):
        raise Unsupported("moving the batch axis")
    axes = [at + input.dim() if at < 0 else at for at in rest]
    if axes == list(range(1, input.dim())):
        return input.same()
    return graph.add("permute", input, axes=axes)


@translates("transpose swapaxes swapdims")
def transposed(graph: Graph, input: Traced, dim0: int, dim1: int) -> Traced:
    order = list(range(input.dim()))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return permuted(graph, input, order)


@translates("movedim moveaxis")
def _movedim(graph: Graph, input: Traced, source: int, destination: int) -> Traced:
    order = list(range(input.dim()))
    order.insert(order.index(order[destination]), order.pop(source))
    return permuted(graph, input, order)


@translates("channel_shuffle")
def _channel_shuffle(graph: Graph, input: Traced, groups: int) -> Traced:
    return graph.add("channel_shuffle", input, groups=groups)
