"""The tensors of a call, and its signature, by which a repeated call is worked out only once."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from convcalc.importers.pytorch.calls import Call, with_tensors
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import GraphRow, Traced, TracedSize

_EXACT = {int, type(None)}
_BOUNDS = {*_EXACT, TracedSize}
# These go by their text, as 1, 1.0 and True are equal.
_BY_TEXT = {float, bool, str, type(...), torch.dtype}


class Operands:
    """What one walk through a call's arguments finds."""

    def __init__(
        self, graph: Graph, call: Call, label_of: Callable[[Tensor], Traced | None]
    ) -> None:
        self.call, self._graph, self._label_of = call, graph, label_of
        self.tensors: list[Tensor] = []
        self.traced: dict[int, Traced] = {}
        """Those of `tensors` that are made from the input, by their ids."""
        self.rows: list[GraphRow] = []
        """The rows that the call's own may read."""
        self.parameters: list[Tensor] = []
        """Those of `tensors` that are parameters which no row counts yet."""
        self._is_flat, self._has_signature = True, not graph.plan.on_values
        func, args, kwargs = call
        parts = self._walk((*args, *kwargs.values()) if kwargs else args)
        self.signature: Hashable = None
        """All that the call's rows and result depend on. It is None if values may matter too."""
        # A recipe names a row by its place, so no row may have two.
        if self._has_signature and 0 < len(self.rows) == len({*self.rows}):
            autocast = torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
            run = graph.plan, graph.training, graph.reads_sizes
            self.signature = func, run, autocast, torch.get_default_dtype(), parts, *kwargs

    def _walk(self, values: Iterable[Any]) -> tuple[Hashable, ...]:
        parts: list[Any] = []
        for each in values:
            kind = type(each)
            if kind in _EXACT or (kind is tuple and _EXACT.issuperset(map(type, each))):
                parts.append(each)
            elif kind in _BY_TEXT:
                parts.append(repr(each))
            elif kind is Parameter and self._graph.weights.is_uncounted(each):
                self.tensors.append(each)
                self.parameters.append(each)
                parts.append((each.shape, each.dtype, each.requires_grad, each.is_contiguous()))
            elif isinstance(each, Tensor):
                parts.append(self._note_tensor(each))
            elif kind is TracedSize:
                parts.append((kind, int(each), frozenset([axis for _, axis in each.origins])))
            elif isinstance(each, (tuple, list, dict)):
                count = len(self.tensors)
                parts.append((kind, self._walk(each.items() if isinstance(each, dict) else each)))
                self._is_flat &= len(self.tensors) == count
            elif kind is slice and {type(each.start), type(each.stop), type(each.step)} <= _BOUNDS:
                parts.append((kind, self._walk((each.start, each.stop, each.step))))
            else:
                self._has_signature = False
        return tuple(parts)

    def _note_tensor(self, tensor: Tensor) -> Hashable:
        self.tensors.append(tensor)
        if not (found := self._label_of(tensor)):
            self._has_signature &= self._graph.operation == "batch_norm"  # these are its statistics
            return self._has_signature and (tensor.shape, tensor.dtype)
        self.traced[id(tensor)], row, trail = found, found.row, []
        self.rows.append(row)
        # A reshape may merge with the reshapes and permutes before it.
        while row.kind in ("reshape", "permute"):
            facts = repr(row.keys), row.is_claim, row.is_broken, row.call in self._graph.calls
            self.rows.append(row := row.inputs[0])
            trail.append((facts, row.axes, row.is_final_state))
        self._has_signature &= tensor.layout is torch.strided
        layout = self._has_signature and (tensor.stride(), tensor.dtype, tensor.is_meta)
        return found.axes, found.batching, layout, row.kind, *trail

    def replaced(self, others: Mapping[int, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Return the arguments with `others` in the place of the tensors that have those ids."""
        _, args, kwargs = self.call
        if self._is_flat and others.keys().isdisjoint(map(id, kwargs.values())):
            return tuple(map(others.get, map(id, args), args)), kwargs
        return with_tensors((args, kwargs), lambda each: others.get(id(each), each))  # type: ignore[no-any-return]
