"""Working out a call once. A model makes the same few calls many times over, on other tensors and
with other parameters, and a solver reads a model many times."""

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch

from convcalc.importers.pytorch.calls import OpInfo, OpKind
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import GraphRow, Traced
from convcalc.importers.pytorch.trace.operands import Operands

RECIPES: dict[Hashable, Any] = {}
"""The recipes by the signatures of their calls."""
_MOST_RECIPES = 10_000
_FACTS = attrgetter("operation", "is_kept", "is_claim", "is_from_shape")


class Recipe:
    """What a call became. It holds nothing of the model, and so names each row by its place among
    the operands' rows and the call's own."""

    def __init__(self, graph: Graph, operands: Operands, rows: list[GraphRow], made: Any) -> None:
        place = [*operands.rows, *rows].index
        self._rows = [
            (row.kind, row.keys, [*map(place, row.inputs)], row.axes, _FACTS(row)) for row in rows
        ]
        self._use = operands.parameters and rows[0].weights_key[0]
        self._is_single = isinstance(made, Traced)
        outputs = [made] if self._is_single else made
        self._outputs = [(place(each.row), each.axes, each.batching) for each in outputs]
        self._reads_sizes = graph.reads_sizes
        self.gives_view = False
        self.layout: tuple[Any, Any, torch.dtype] | None = None
        """The shape, strides and type of its result, unless that is a view or the input itself."""

    def repeat(self, graph: Graph, operands: Operands) -> tuple[Any, Any]:
        """Add the same rows after these operands. Return the stand-ins and their rows."""
        rows, call = [*operands.rows], graph.calls[-1]
        for kind, keys, places, axes, facts in self._rows:
            inputs = tuple(map(rows.__getitem__, places))
            rows.append(GraphRow(kind, keys, inputs, axes, call, graph.site, *facts))
            graph.rows.append(rows[-1])
        if self._use:
            graph.hold_weights(rows[-1], self._use, operands.parameters)
        graph.reads_sizes |= self._reads_sizes
        made = [Traced(rows[at], axes, batching) for at, axes, batching in self._outputs]
        if self.layout:
            shape, strides, dtype = self.layout
            result = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        else:
            result = operands.call.run() if self.gives_view else operands.tensors[0]
        return result, made[0] if self._is_single else made


def keep_recipe(
    graph: Graph, operation: OpInfo, operands: Operands, count: int, made: Any, result: Any
) -> None:
    """Keep the recipe of the rows after the first `count`."""
    rows, first = graph.rows[count:], operands.tensors[0]
    if len(operands.tensors) > len(operands.traced):  # then it must be one layer with its weights
        key = rows[0].weights_key if len(rows) == 1 else None
        holds_all = isinstance(key, tuple) and key[1] == tuple(map(id, operands.parameters))
        if not holds_all or operation.kind is OpKind.SEQUENCE:
            return
    recipe = Recipe(graph, operands, rows, made)
    recipe.gives_view = operation.gives_view(operands.call)
    if operation.name in ("reshape", "contiguous") and result.is_meta:  # these may give a copy
        recipe.gives_view = result.untyped_storage() is first.untyped_storage()
    if not recipe.gives_view and result is not first:
        if not isinstance(result, torch.Tensor):
            return
        recipe.layout = result.shape, result.stride(), result.dtype
    remember(operands.signature, recipe)


def remember(signature: Hashable, recipe: object) -> None:
    if len(RECIPES) > _MOST_RECIPES:
        RECIPES.clear()
    RECIPES[signature] = recipe
