"""The tracer. A call becomes a layer where one computes exactly the same, and a `custom` row
otherwise. PyTorch has the last word on whether it runs, and on its shape."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import is_dataclass
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from convcalc.importers.builder import Inexact
from convcalc.importers.pytorch import calls
from convcalc.importers.pytorch.calls import Call, OpInfo, OpKind, op_info, tensors_in, with_tensors
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.custom_rows import batching_of, custom_row, macs_of
from convcalc.importers.pytorch.graph.values import AcrossBatch, Batching, NeedsValues, Traced

# Importing `sequences` and `spatial` fills the table of translations.
from convcalc.importers.pytorch.ops import sequences, spatial, translation_keywords  # noqa: F401
from convcalc.importers.pytorch.ops.shapes import reshaped
from convcalc.importers.pytorch.trace.constants import Constants, per_sample_row
from convcalc.importers.pytorch.trace.edits import ArgumentEdits
from convcalc.importers.pytorch.trace.operands import Operands
from convcalc.importers.pytorch.trace.patches import adapted, is_users, site_of, zero_gradients
from convcalc.importers.pytorch.trace.recipes import RECIPES, keep_recipe
from convcalc.importers.pytorch.trace.replay import PrivateGenerator, Tape
from convcalc.importers.pytorch.trace.shape_probe import stand_in_result
from convcalc.importers.pytorch.trace.snapshot import Snapshot
from convcalc.importers.scripts.failures import Refusal


class Mutation(NamedTuple):
    """An operation in place, which every view of that memory sees."""

    cells: tuple[Any, ...]
    made: Traced


def _view_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class TensorLabels:
    """Keeps each tensor's Traced in an attribute, and on each storage the mutations of it."""

    def __init__(self, graph: Graph, snapshot: Snapshot) -> None:
        self.graph, self.snapshot, self.label = graph, snapshot, graph.weights.label
        self._has_written = self._are_constants_overwritten = False

    def traced(self, tensor: torch.Tensor) -> Traced | None:
        """Return what `tensor` holds now, if that is made from the input."""
        found = tensor.__dict__.get(self.label)
        base = tensor._base if found is None else None
        if base is not None and _view_of(base) == _view_of(tensor):
            return self.traced(base)  # `torch.FloatTensor(x)` makes a view out of our sight
        if not isinstance(found, Traced):
            if not self._are_constants_overwritten or isinstance(tensor, torch.nn.Parameter):
                return None
            found = None
        writes = self._writes(tensor)
        for write in writes[found.writes if found else 0 :]:
            is_whole = write.cells == _view_of(tensor)
            made = write.made if is_whole else self._overwritten(tensor, found, write)
            found = Traced(made.row, *made.form, len(writes))
            setattr(tensor, self.label, found)
        return found

    def _writes(self, tensor: torch.Tensor) -> Sequence[Mutation]:
        if not self._has_written or tensor.layout is not torch.strided:
            return ()
        return getattr(tensor.untyped_storage(), self.label, ())

    def write(self, target: torch.Tensor, made: Traced) -> None:
        memory, self._has_written = target.untyped_storage(), True
        setattr(memory, self.label, (*self._writes(target), Mutation(_view_of(target), made)))
        if not (target.is_meta and isinstance(target.__dict__.get(self.label), Traced)):
            self._are_constants_overwritten = True
            for each in (target, memory):
                self.snapshot.undo(partial(vars(each).pop, self.label, None))

    def _overwritten(self, tensor: torch.Tensor, before: Traced | None, write: Mutation) -> Traced:
        batch, shape = self.graph.plan.batch, tuple(tensor.shape)
        batching = before.batching if before else batching_of(shape, [write.made], batch)
        batching = batching or self.graph.without_batch(shape)
        where = [each[1:] for each in (write.cells, _view_of(tensor))]
        args = before or tensor, write.made, where
        return custom_row(self.graph, "overwritten", args, {}, (batching.sample(shape), batching))

    def attach(self, result: Any, made: Any, *, is_new: bool = True) -> Any:
        """Label each tensor of `result` with its row, and return the result."""
        if made is None:
            return result
        if not isinstance(made, Traced):
            rows = iter(made)
            return with_tensors(result, lambda one: self.attach(one, next(rows), is_new=is_new))
        if is_new and self.label in result.__dict__:
            result = result.detach()  # such as dropout, which gives back its input
        writes = len(self._writes(result))
        setattr(result, self.label, Traced(made.row, made.axes, made.batching, writes))
        return result


REFUSED = "_convcalc_refused"
_SCRIPT = OpInfo("script", OpKind.OTHER, False, None)
_GRADIENT = OpInfo("autograd_grad", OpKind.OTHER, False, None)
_CPU = torch.device("cpu")


class RefusedCall(NamedTuple):
    """Marks an error as PyTorch's answer to a call."""

    name: str
    operands: list[Traced]


class Tracer(TorchFunctionMode):
    """Sees every call of a PyTorch function in this thread, and answers it with stand-ins."""

    def __init__(self, graph: Graph, snapshot: Snapshot, edits: ArgumentEdits) -> None:
        super().__init__()
        self.graph, self.edits = graph, edits
        self.labels = TensorLabels(graph, snapshot)
        self.random = PrivateGenerator()
        self.tape = Tape(self.random, has_stand_ins=not graph.plan.on_values)
        self.constants = Constants(graph, snapshot, self.random)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.autograd.grad:
            return self.follow(_GRADIENT, Call(zero_gradients, args[:2], {}))
        operation = op_info(func)
        if operation.kind is OpKind.METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        call = Call(func, args, kwargs or {})
        if operation.kind is OpKind.SIZE:
            return self._size_or_device(operation.name, call)
        holds = operation.name == "assert" and args[0] is True
        if holds or operation.name in ("assert_async", "retain_grad"):  # they change no result
            return None
        if operation.name.endswith("_hook"):  # a hook on a tensor only serves the backward pass
            if self.graph.training:
                self.graph.note_unwritten("has a backward pass of its own")
            return RemovableHandle(OrderedDict())
        if operation.name == "backward":
            message = "`forward` calls `backward`, which would change the model's gradients"
            raise Refusal("unsupported-operation", message, "give the model that it wraps")
        return self.follow(operation, call)

    def _size_or_device(self, name: str, call: Call) -> Any:
        tensor, *rest = *call.args, *call.kwargs.values()
        if name in ("device", "is_meta", "is_cpu"):
            return _CPU if name == "device" else name == "is_cpu"
        if name == "format" and tensor.is_meta:
            return repr(tensor)
        result = call.func(*call.args, **call.kwargs)
        traced = getattr(tensor, self.labels.label, None)
        if not isinstance(traced, Traced) or name not in ("shape", "size", "numel", "nelement"):
            return result
        if rest != [0] and is_users(sys._getframe(2).f_code.co_filename) is not None:
            self.graph.reads_sizes = True
        if name in ("numel", "nelement"):
            return prod(traced.shape)
        return traced.shape[rest[0]] if rest else torch.Size(traced.shape)

    def follow(self, operation: OpInfo, call: Call) -> Any:
        graph = self.graph
        graph.operation = operation.name
        graph.site = site_of(sys._getframe(2), graph.calls[-1].site)
        try:
            if self.edits.arguments:
                call = self.edits.rewritten(graph, call)
            call = adapted(graph, call)
            operands = Operands(graph, call, self.labels.traced)
            if recipe := RECIPES.get(operands.signature):
                result = self._labelled(operation, call, *recipe.repeat(graph, operands))
            else:
                # An unknown function counts as one that draws, and so gets no recipe either.
                draws = operation.may_draw(call)
                graph.is_repeatable = bool(operands.signature) and not draws
                with self.random if draws else nullcontext():
                    result = self._work_out(operation, operands)
            self.tape.record(operands, result)
            return result
        except Exception as error:
            if hasattr(error, REFUSED):
                raise
            reason = f"{type(error).__name__}: {error}"
            message = f"convcalc cannot express `{operation.name}` ({reason})"
            advice = "this is a fault in convcalc, not in the model"
            raise Refusal("unsupported-operation", message, advice) from error

    def _work_out(self, operation: OpInfo, operands: Operands) -> Any:
        graph, call, tensors, traced = self.graph, operands.call, operands.tensors, operands.traced
        if not traced or _reads_only_metadata(operation.name, operands):
            try:
                result = self.constants.result(operation, call, tensors)
            except Exception as error:
                vars(error)[REFUSED] = RefusedCall(operation.name, [])
                raise
            return self.labels.attach(result, per_sample_row(graph, operation, call, result))
        count = len(graph.rows)
        made, cause = self._translated(operation, operands)
        broken = [row for row in graph.rows[count:] if row.is_broken]
        if broken and broken[0].is_claim:
            return self._stand_ins(made, call)
        target = operation.target(call)
        try:
            if graph.plan.on_values:
                result = self.constants.on_values(operation, call, tensors)
            else:
                result = stand_in_result(operation, operands, made, is_broken=bool(broken))
        except NeedsValues as stop:
            vars(stop)[REFUSED] = RefusedCall(operation.name, list(traced.values()))
            raise
        except Exception as error:
            is_first = not any(row.weights_key for row in graph.rows[:count])
            if broken and "dims" in broken[0].keys and is_first:
                raise Refusal("rank-mismatch", "the input has another number of axes") from None
            if broken:  # the engine knows the cause, and the model goes on to its other mistakes
                return self._stand_ins(made, call)
            graph.forget_since(count)
            vars(error)[REFUSED] = RefusedCall(operation.name, list(traced.values()))
            raise cause or error from None
        given = result if target is None else target
        if broken or not _agrees(graph, made, given, operation, tensors[0].dtype):
            graph.forget_since(count)
            made = self._custom_rows(operation, operands, given)
        if graph.is_repeatable:
            keep_recipe(graph, operation, operands, count, made, given)
        return self._labelled(operation, call, result, made)

    def _labelled(self, operation: OpInfo, call: Call, result: Any, made: Any) -> Any:
        """Return what the model gets from the call, labelled with the rows in `made`."""
        target = operation.target(call)
        if target is None or operation.kind is OpKind.VIEW:
            return self.labels.attach(result, made, is_new=target is None)
        self.labels.write(target, made if isinstance(made, Traced) else made[0])
        return None if operation.name in ("setitem", "data") else target

    def _translated(
        self, operation: OpInfo, operands: Operands
    ) -> tuple[Any, BaseException | None]:
        """Return the call's outputs as layers, or else None and why PyTorch might refuse it."""
        graph, count = self.graph, len(self.graph.rows)
        batch, traced = graph.plan.batch, operands.traced
        is_loose = graph.plan.may_mix and any(x.batching.size != batch for x in traced.values())
        if not operation.translation or is_loose:
            return None, None
        args, kwargs = operands.replaced(traced)
        try:
            made = operation.translation(graph, *args, **(kwargs and translation_keywords(kwargs)))
            if batch > 1:
                return made, None
            is_single = isinstance(made, Traced)
            return self._batch_first(made) if is_single else [*map(self._batch_first, made)], None
        except Exception as error:  # also on arguments that PyTorch is about to refuse
            graph.forget_since(count)
            if isinstance(error, AcrossBatch):
                graph.mixes_samples()
            return None, error.cause if isinstance(error, Inexact) else None

    def _batch_first(self, made: Traced) -> Traced:
        """In a batch of one, take a first axis of size 1 for the batch again."""
        is_back = made.batching.inner and made.sizes[:1] == (1,)
        return reshaped(self.graph, made, made.sizes) if is_back else made

    def _custom_rows(self, operation: OpInfo, operands: Operands, result: Any) -> list[Traced]:
        """Add a `custom` row for each tensor of the result. The first has the counts."""
        graph, name, batch = self.graph, operation.name, self.graph.plan.batch
        args, kwargs = operands.replaced(operands.traced)
        inputs = tensors_in((args, kwargs), Traced)
        has_weights = any(map(graph.weights.derivation, tensors_in((args, kwargs))))
        macs = macs_of(name, operands.call, result, has_weights=has_weights)
        if macs and macs % batch:
            graph.mixes_samples()
        if graph.training and "training" in kwargs:
            # A call that follows the model's mode gets the same row in both modes.
            kwargs = {**kwargs, "training": False if kwargs["training"] else "never"}
        if graph.training and name in calls.RECURRENT:
            at = 7 if isinstance(args[3], list) else 6  # a packed sequence takes two arguments
            args = (*args[:at], False if args[at] else "never", *args[at + 1 :])
        made: list[Traced] = []
        for number, tensor in enumerate(tensors_in(result)):
            shape = tuple(tensor.shape)
            batching = batching_of(shape, inputs, batch) or graph.without_batch(shape)
            form = batching.sample(shape), batching
            if number and made[0].row.is_kept:
                made.append(custom_row(graph, name, [made[0]], {"result": number}, form))
            else:
                more = {**kwargs, "result": number} if number else kwargs
                is_cellwise = operation.kind is OpKind.CELLWISE
                own = macs and macs // batch
                made.append(custom_row(graph, name, args, more, form, own, is_cellwise=is_cellwise))
        return made

    def _stand_ins(self, made: Any, call: Call) -> Any:
        dtype = tensors_in(call)[0].dtype
        on = "cpu" if self.graph.plan.on_values else "meta"
        if isinstance(made, Traced):
            return self.labels.attach(torch.empty(made.sizes, dtype=dtype, device=on), made)
        return tuple(self._stand_ins(each, call) for each in made)

    def call_script(
        self, script: Any, args: Any, kwargs: dict[str, Any], parameters: Sequence[Any] = ()
    ) -> Any:
        """Trace TorchScript as a single call, since it runs out of our sight."""
        call = Call(
            lambda args, kwargs, *_: script(*args, **kwargs), (args, kwargs, *parameters), {}
        )
        with torch._C.DisableTorchFunction():
            return self.follow(_SCRIPT, call)

    def outputs(self, result: object) -> list[Traced]:
        graph, tensors, found = self.graph, list(_outputs_in(result)), []
        # After a round trip through NumPy, the trail from the input ends at the latest row.
        is_lost = not any(map(self.labels.traced, tensors))
        trail = [Traced(row, row.axes, Batching(1)) for row in graph.rows[-1:] if is_lost]
        for tensor in tensors:
            if traced := self.labels.traced(tensor):
                found.append(traced)
            elif graph.weights.derivation(tensor):
                has_batch = is_lost and tensor.shape[:1] == (graph.plan.batch,)
                batching = Batching(graph.plan.batch) if has_batch else Batching(1, 0, 1)
                form = batching.sample(tensor.shape), batching
                found.append(custom_row(graph, "constant", [tensor, *trail], {}, form))
        if not found:
            message = f"`forward` returns {type(result).__name__}, with nothing made from the input"
            raise Refusal("model-error", message, "end it with `return` and the output")
        return found


def _outputs_in(value: object, depth: int = 4) -> Iterator[torch.Tensor]:
    """Yield the tensors of a model's result, also from a dataclass or a distribution."""
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _outputs_in(item, depth)
    elif depth and not isinstance(value, torch.nn.Module | type):
        slots = getattr(value, "__slots__", ()) if is_dataclass(value) else ()
        held = getattr(value, "__dict__", None) or [getattr(value, name) for name in slots]
        yield from _outputs_in(held, depth - 1)


def _reads_only_metadata(name: str, operands: Operands) -> bool:
    """Return whether the call takes only the type, device or shape of a traced tensor."""
    args, traced = operands.call.args, operands.traced
    if name.startswith("new"):
        return not any(id(each) in traced for each in tensors_in(args[1:]))
    is_like_other = name in ("to", "type_as", "expand_as", "view_as", "reshape_as")
    return is_like_other and id(args[0]) not in traced


def _agrees(graph: Graph, made: Any, result: Any, operation: OpInfo, given: torch.dtype) -> bool:
    """Return whether the layers give PyTorch's shape and type. They compute only on floats."""
    if made is None:
        return False
    if not isinstance(made, Traced):
        return [each.sizes for each in made] == [each.shape for each in tensors_in(result)]
    if not isinstance(result, torch.Tensor) or result.shape != made.sizes:
        return False
    if result.is_floating_point() and operation.kind is not OpKind.VIEW:
        return True
    if result.is_floating_point() and operation.name != "view":
        return not graph.is_rounded(given, result.dtype)
    return operation.kind in (OpKind.VIEW, OpKind.IMAGE) and result.dtype == given
