"""Means, sums, maxima and what is made of them."""

from collections.abc import Sequence
from math import prod
from typing import Any, NoReturn

import torch

from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.pointwise import arithmetic, power
from convcalc.importers.pytorch.translations import spread, translates
from convcalc.importers.pytorch.values import Stack, Traced
from convcalc.importers.scripts.failures import Unsupported

# What each reduction is across stacked outputs.
MERGES = {"mean": "average", "sum": "add", "max": "maximum"}


@translates("mean", mode="mean")
@translates("sum", mode="sum")
@translates("amax", mode="max")
def _reduce(
    graph: Graph,
    input: Traced,
    dim: Any = None,
    keepdim: bool = False,
    *,
    mode: str,
    dtype: Any = None,
) -> Traced:
    if isinstance(input, Stack):
        if dim != 0 or keepdim or len({part.axes for part in input.parts}) > 1:
            raise Unsupported(f"this `{mode}` of outputs that are stacked in front of the batch")
        parts = input.parts
        return graph.add(MERGES[mode], *parts) if parts[1:] else parts[0]
    axes = sorted(input.axis(each, mode) for each in spread((dim or 0,)))
    output = graph.reduced(input, mode, axes, keepdim)
    if not keepdim and len(axes) == len(input.axes):
        output.axes = ()
    return output


class _Indices:
    """Where each maximum lies. Most models unpack these and never use them."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Unsupported("the indices that `max` gives")

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported("the indices that `max` gives")


@translates("max")
def _max(graph: Graph, input: Traced, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, torch.Tensor):
        return arithmetic(graph, input, dim, kind="maximum")
    indices: Any = _Indices()
    return torch.return_types.max((_reduce(graph, input, dim, keepdim, mode="max"), indices))


@translates("norm linalg_norm linalg_vector_norm")
def _norm(
    graph: Graph,
    input: Traced,
    p: Any = None,
    dim: Any = None,
    keepdim: bool = False,
    *,
    ord: Any = None,
    dtype: Any = None,
) -> Traced:
    if not {p, ord} <= {None, 2, "fro"}:
        raise Unsupported("a norm other than the Euclidean")
    return _reduce(graph, input, dim, keepdim, mode="l2")


@translates("normalize")
def _normalize(graph: Graph, input: Traced, p: float = 2, dim: int = 1, eps: float = 0) -> Traced:
    return arithmetic(graph, input, _norm(graph, input, p, dim, keepdim=True), kind="divide")


@translates("rms_norm")
def _rms_norm(
    graph: Graph,
    input: Traced,
    normalized_shape: Sequence[int],
    weight: Any = None,
    eps: Any = None,
) -> Traced:
    axes = range(input.dim() - len(normalized_shape), input.dim())
    output = graph.by_root_mean_square(input, axes, eps or torch.finfo().eps)
    return output if weight is None else arithmetic(graph, output, weight, kind="multiply")


@translates("var", exponent=1)
@translates("std", exponent=0.5)
def _variance(
    graph: Graph,
    input: Traced,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    exponent: float,
    correction: int | None = None,
) -> Traced:
    mean = _reduce(graph, input, dim, keepdim=True, mode="mean")
    squares = power(graph, arithmetic(graph, input, mean, kind="subtract"), 2)
    output = _reduce(graph, squares, dim, keepdim, mode="mean")
    count, lost = (
        prod(input.axes) // prod(mean.axes),
        unbiased if correction is None else correction,
    )
    output = arithmetic(graph, output, count / max(count - lost, 1), kind="multiply")
    return output if exponent == 1 else power(graph, output, exponent)
