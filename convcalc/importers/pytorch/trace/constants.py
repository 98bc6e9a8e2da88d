"""Calls on weights and constants alone. They are done for real, and make no row until their
result meets the input."""

from functools import partial
from math import prod
from typing import Any

import torch

from convcalc.importers.pytorch.calls import Call, OpInfo, OpKind, tensors_in
from convcalc.importers.pytorch.graph import OTHER_BATCH, USUAL_BATCH, Graph
from convcalc.importers.pytorch.graph.custom_rows import DRAWS, custom_row, derived
from convcalc.importers.pytorch.graph.values import Batching, Derived, Traced, follows_batch
from convcalc.importers.pytorch.ops import unpacked
from convcalc.importers.pytorch.ops.weighted import parameter_row
from convcalc.importers.pytorch.trace.replay import PrivateGenerator
from convcalc.importers.pytorch.trace.shape_probe import probe_full_size
from convcalc.importers.pytorch.trace.snapshot import Snapshot

_FACTORIES = {"zeros", "ones", "empty", "full", "rand", "randn", "randint", "normal"}
_REPEATS = {"expand", "repeat", "tile", "broadcast_to", "expand_as"}
_RESHAPES = {"view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "getitem"}
_COPIES = {"contiguous", "clone", "detach", "data", "to", "type_as", "float", "cpu", "expand"}
_MOST_REAL_CELLS = 2**26


def _is_factory(operation: OpInfo) -> bool:
    return operation.name.removeprefix("new_") in _FACTORIES and not operation.is_in_place


class Constants:
    """Runs the calls that have no operand which is made from the input."""

    def __init__(self, graph: Graph, snapshot: Snapshot, random: PrivateGenerator) -> None:
        self.graph, self.snapshot, self.random = graph, snapshot, random

    def on_values(self, operation: OpInfo, call: Call, tensors: list[torch.Tensor]) -> Any:
        target = operation.target(call)
        # A norm in training updates its statistics, and `max_norm` an embedding's table.
        updates = any(call.kwargs.get(key) for key in ("training", "use_input_stats", "max_norm"))
        # A call may write to a buffer without saying so, as a quantization observer does.
        may_write = operation.kind not in (OpKind.VIEW, OpKind.CELLWISE)
        for at, tensor in enumerate(tensors):
            is_at_risk = updates or (may_write and not isinstance(tensor, torch.nn.Parameter))
            is_layers_input = at == 0 and operation.translation
            if tensor is target or (is_at_risk and not is_layers_input):
                self.snapshot.before_writing(tensor)
        is_ready = all(each.is_cpu for each in tensors)
        return (call if is_ready else call.changed(self.random.any_values)).run()

    def result(self, operation: OpInfo, call: Call, tensors: list[torch.Tensor]) -> Any:
        name, (func, args, kwargs) = operation.name, call
        if any(map(torch.nn.parameter.is_lazy, tensors)):
            return func(*args, **kwargs)
        target = operation.target(call)
        if getattr(func, "__name__", "") in ("__set__", "requires_grad_"):
            return self._set(name, call)
        if _is_factory(operation) or name == "new":
            return self._from_factory(name, call)
        if operation.gives_view(call):
            if target is not None:
                self.snapshot.before_writing(target)
            result = func(*args, **kwargs)
        elif self.graph.plan.on_values or not any(each.is_meta for each in tensors):
            result = self.on_values(operation, call, tensors)
        else:
            result = probe_full_size(operation, call)
        if target is not None and result is not None:
            result = target
        if not name.endswith("_like"):
            self._label(name, call, result if target is None else target)
        elif name in DRAWS:  # it takes only a shape from its tensor
            self._label(name, call._replace(args=(result.shape, *args[1:])), result)
        return result

    def _set(self, name: str, call: Call) -> Any:
        tensor, value = call.args[0], call.args[-1]
        is_other = isinstance(value, torch.Tensor) and value is not tensor
        if is_other and (tensor.is_meta or value.is_meta):
            return None
        self.snapshot.undo(partial(setattr, tensor, name, getattr(tensor, name)))
        return call.func(*call.args, **call.kwargs)

    def _from_factory(self, name: str, call: Call) -> Any:
        args = call.args[1:] if name.startswith("new") else call.args
        sizes = [each for each in unpacked(args) if isinstance(each, int)]
        # `empty` touches no memory, and a lazy layer needs it to be real.
        if prod(sizes) > _MOST_REAL_CELLS and not self.graph.plan.on_values and name != "empty":
            call = call._replace(kwargs={**call.kwargs, "device": "meta"})
        if name == "new":  # it makes its tensor where the first one is
            first = torch.empty(0, dtype=call.args[0].dtype)
            return first.new(*call.args[1:])
        result = call.func(*call.args, **call.kwargs)
        if name in DRAWS:
            self._label(name, call, result)
        return result

    def _label(self, name: str, call: Call, result: Any) -> None:
        """Label the result with the weights and the noise that it was made from."""
        weights = self.graph.weights
        if not (made := derived(self.graph, name, call, result)):
            return
        batch = self.graph.plan.batch
        may_be_batched = made.products and name not in _REPEATS
        if may_be_batched and any(batch in each.shape for each in tensors_in(result)):
            self.graph.mixes_samples()  # its MACs may be those of the whole batch
        first = call.args[0] if call.args else None
        if isinstance(result, torch.Tensor) and (source := weights.derivation(first)):
            is_rounded = self.graph.is_rounded(call.args[0].dtype, result.dtype)
            made.form = "" if is_rounded else _view_form(name, call, source, result)
        results = tensors_in(result)
        for number, tensor in enumerate(results):
            if not isinstance(tensor, torch.nn.Parameter):
                part = Derived(made.parameters, f"{made.recipe}[{number}]", made.products)
                setattr(tensor, weights.label, part if results[1:] else made)


def _view_form(name: str, call: Call, source: Derived, result: torch.Tensor) -> str:
    """Return `Derived.form` for the result of a call on `source`."""
    first = call.args[0]
    if name in _COPIES and result.is_floating_point():
        return source.form
    if source.form != "reshaped" or result.numel() != first.numel():
        return ""
    if name in ("t", "T", "mT", "transpose") and first.dim() == 2:
        return "transposed" if result.stride() == first.stride()[::-1] else ""
    is_view = name != "getitem" or result._base is not None
    is_whole = first.numel() == source.parameters[0].numel()
    return "reshaped" if name in _RESHAPES and is_view and is_whole else ""


def per_sample_row(graph: Graph, operation: OpInfo, call: Call, result: Any) -> Traced | None:
    """Add a row if the result has a copy for each sample, as a class token or noise does."""
    name, batch = operation.name, graph.plan.batch
    is_repeat = name in _REPEATS
    if not (is_repeat or _is_factory(operation)):
        return None
    args = call.args[1:] if is_repeat or name.startswith("new") else call.args
    if name == "expand_as":
        args = getattr(args[0], graph.weights.label, args[0]).shape
    packed = [each for each in (*args, *call.kwargs.values()) if isinstance(each, list | tuple)]
    given = (packed[0] if packed else args)[: result.dim()]
    sizes = [n if isinstance(n, int) else 0 for n in given]
    found = [at for at, size in enumerate(sizes) if follows_batch(size) and size % batch == 0]
    is_prime = batch in (USUAL_BATCH, OTHER_BATCH)
    is_from_len = is_prime and sizes[:1] == [batch] and batch not in sizes[1:]
    if not found and is_from_len and result.dim() > 1:  # `len(x)` gives a plain number
        found = [0]
        graph.guessed_batches.add(graph.site)
    if not found or not result.numel():
        return None
    at = found[0] + result.dim() - len(sizes)
    batching = Batching(batch).along(at, result.shape[at])
    axes = batching.sample(result.shape)
    if is_repeat and (token := parameter_row(graph, call.args[0], axes, batching)):
        return token
    if batch == 1 and "rand" not in name and not graph.weights.derivation(result):
        return None
    if is_repeat:
        return custom_row(graph, name, call.args[:1], {}, (axes, batching))
    numbers = [each for each in (args if packed else ()) if each is not packed[0]]
    named = {key: value for key, value in call.kwargs.items() if key not in ("size", "dtype")}
    return custom_row(graph, name.removeprefix("new_"), numbers, named, (axes, batching))
