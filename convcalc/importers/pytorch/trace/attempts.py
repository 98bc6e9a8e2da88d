"""Running the model, in one way after another until it works."""

import inspect
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from math import prod
from traceback import clear_frames, format_exception_only
from typing import Any

import torch
from torch import nn

from convcalc.diagnostics import Diagnostic, Fix, Source, SpecError
from convcalc.importers.pytorch.calls import Call, with_tensors
from convcalc.importers.pytorch.graph import OTHER_BATCH, USUAL_BATCH, Graph, Modules, RunPlan
from convcalc.importers.pytorch.graph.values import (
    Batching,
    NeedsBatch,
    NeedsValues,
    Retry,
    Traced,
    upstream_rows,
)
from convcalc.importers.pytorch.inputs import InputGuess, Sample
from convcalc.importers.pytorch.trace.edits import ArgumentEdits
from convcalc.importers.pytorch.trace.operands import Operands
from convcalc.importers.pytorch.trace.patches import FAILED_IN, module_caller, patch_pytorch
from convcalc.importers.pytorch.trace.snapshot import Snapshot
from convcalc.importers.pytorch.trace.stock_layers import STOCK
from convcalc.importers.pytorch.trace.strict import StrictTracer
from convcalc.importers.pytorch.trace.tracer import REFUSED, Tracer
from convcalc.importers.scripts.failures import FAILURES, Refusal, explained
from convcalc.importers.scripts.places import Places
from convcalc.importers.time_limit import OutOfTime
from convcalc.wording import format_shape, listed

CodeRunner = Callable[[Callable[[], None]], None]
_TAKE_IDS = {"embedding", "embedding_bag", "one_hot", "getitem", "index_select", "gather"}
# Up to this size of input, running on values is quick enough to settle a doubt.
_MOST_CELLS_IN_DOUBT = 2**20
# Words of PyTorch's message, and the cure that is well known for them.
_CURES = {
    "view size is not compatible": "use `reshape` in place of `view`",
    "doesn't match the broadcast shape": "an operation in place cannot grow its tensor: "
    "write `a = a * b` in place of `a *= b` or `a.mul_(b)`",
    "align_corners option can only": "leave out `align_corners`, or give a `mode` such as bilinear",
    **dict.fromkeys(
        ["of type float", "not float", "got float", "<class 'float'>", "(int, float", "(float, "],
        "sizes are whole numbers: divide with `//` in place of `/`",
    ),
    "must be Tensor, not tuple": "a recurrent layer or attention returns a pair: "
    "take its first item, as in `out, _ = self.lstm(x)`",
    "'padding' (position 4) must be tuple of ints, not str": "PyTorch's pools take no `same`: "
    "give a number, such as half the kernel",
}


@dataclass
class Attempt:
    """The result of running the model once."""

    guess: InputGuess
    graph: Graph
    outputs: list[Traced] = field(default_factory=list)
    stop: BaseException | None = None
    error: Diagnostic | None = None
    only_batch: int | None = None
    """It is set if the model runs on a batch of this size, and not on the usual one."""
    needs_values: bool = False

    @property
    def works(self) -> bool:
        return not (self.stop or self.graph.is_broken)

    @property
    def progress(self) -> int:
        """Return how many rows with weights come before the first mistake."""
        rows = self.graph.rows
        sound = next((at for at, row in enumerate(rows) if row.is_broken), len(rows))
        if isinstance(self.stop, Retry) and sound == len(rows):
            return -1  # it found no mistake, and was only cut short
        return sum(bool(row.weights_key) for row in rows[:sound])


@dataclass
class PlanRunner:
    """Runs a model under one plan after another."""

    modules: Modules
    edits: ArgumentEdits
    run_code: CodeRunner
    """Runs the user's code."""
    places: Places
    source: Source

    def best(self, guess: InputGuess) -> Attempt:
        if guess.at == 1:  # the steps may come first only if the samples then stay apart
            attempt = self._run(guess, RunPlan())
            if ids := _ids_wanted(attempt):
                attempt = self._run(guess, RunPlan(ids=ids))
        else:
            first = RunPlan(1, may_mix=True) if guess.at is None else RunPlan()
            attempt = self._best(guess, first, {first})
        if attempt.works and _has_unknown_id(attempt):
            on_example = self._run(guess, RunPlan(guess.batch or 1, may_mix=True, on_values=True))
            return attempt if on_example.works else on_example
        return attempt

    def _best(self, guess: InputGuess, plan: RunPlan, tried: set[RunPlan]) -> Attempt:
        """Return the first attempt that works, or else the one that gets furthest."""
        best = first = self._run(guess, plan)
        for other in () if first.works else _other_plans(first):
            if other in tried:
                continue
            tried.add(other)
            second = self._best(guess, other, tried)
            second.needs_values |= isinstance(first.stop, NeedsValues) and other.on_values
            is_written = other.batch == getattr(first.stop, "written", None)
            if other.trusts_folds > plan.trusts_folds:
                # Frames and windows go back into their samples. Otherwise the batch has changed.
                if second.works and not any(each.batching.inner for each in second.outputs):
                    return second
            elif second.works:
                is_other = other.batch != plan.batch and not other.on_values
                if is_other and (is_written or self._refuses_batch(first)):
                    second.only_batch = other.batch
                return second
            elif second.progress + is_written > best.progress:
                best = second
        return best

    def _refuses_batch(self, attempt: Attempt) -> bool:
        """Return whether the model fails on this batch, once it is allowed to run to its end."""
        if not isinstance(attempt.stop, NeedsBatch):
            return not isinstance(attempt.stop, Retry)
        stop = self._run(attempt.guess, attempt.graph.plan._replace(may_mix=True)).stop
        return isinstance(stop, Exception) and hasattr(stop, REFUSED)

    def _run(self, guess: InputGuess, plan: RunPlan) -> Attempt:
        """Run the model, and again on another batch if a size may only happen to equal it."""
        attempt = self._run_once(guess, plan)
        if attempt.graph.guessed_batches and plan.batch == USUAL_BATCH:
            other = self._run_once(guess, plan._replace(batch=OTHER_BATCH))
            if attempt.graph.guessed_batches - other.graph.guessed_batches:
                return other
        return attempt

    def _run_once(self, guess: InputGuess, plan: RunPlan) -> Attempt:
        modules, training = self.modules, self.edits.training
        model = modules[0][1]
        snapshot, attempt = Snapshot(model), Attempt(guess, Graph(modules, plan, training))
        tracer = (Tracer if training is None else StrictTracer)(attempt.graph, snapshot, self.edits)

        def run() -> None:
            if self.edits.arguments:
                self.edits.write_into(dict(modules))
                attempt.graph.weights.find_parameters(modules)
            for _, module in modules:
                vars(module).pop("_compiled_call_impl", None)  # `module.compile()` sets it
            args, kwargs = _arguments(guess, tracer)
            is_plain = training is None and not (plan.on_values or self.edits.arguments)
            stock = STOCK if is_plain and plan.batch > 1 else {}
            short_ways = {kind: partial(layer.call, tracer) for kind, layer in stock.items()}
            call_module = module_caller(modules, attempt.graph, tracer.call_script, short_ways)
            patch_pytorch(snapshot, call_module, tracer.call_script)
            before = None if training is None else snapshot.random_state()
            with torch.set_grad_enabled(bool(training)), tracer:
                _set_mode(modules, training=bool(training))
                result = model(*args, **kwargs)
            if before and before != snapshot.random_state():
                attempt.graph.unwritten["draws a number from `random` or NumPy"] = None
            if before and {*attempt.graph.weights.parameters} - {*model.parameters()}:
                attempt.graph.unwritten["edits its weights"] = None
            attempt.outputs = tracer.outputs(result)

        try:
            self.run_code(run)
        except (*FAILURES, Retry) as stop:
            attempt.error = _explained(stop, attempt.graph, self.places, self.source)
            attempt.stop = stop
            stop.__traceback__ = stop.__context__ = stop.__cause__ = None  # they hold stand-ins
            if isinstance(stop, OutOfTime):  # another attempt would only take as long
                raise SpecError(attempt.error) from None
        except BaseException as interrupt:
            clear_frames(interrupt.__traceback__)
            raise
        finally:
            snapshot.restore()
            tracer.tape.settle(tracer.labels.label, attempt.graph.weights.device)
        return attempt


def _set_mode(modules: Modules, *, training: bool) -> None:
    """Set the mode. `train` is slow, so it is called only if a class overrides it, and never if
    it takes no mode: that of Ultralytics' YOLO starts training."""
    own = {type(each).train for _, each in modules} - {nn.Module.train}
    if own and all(map(_takes_mode, own)):
        modules[0][1].train(training)
        return
    for _, each in modules:
        if "training" in vars(each):
            vars(each)["training"] = training
        else:  # TorchScript holds it
            each.training = training


def _takes_mode(train: Callable[..., Any]) -> bool:
    first = [*inspect.signature(train).parameters.values()][1:2]
    return any(each.name in ("mode", "args") or each.default is True for each in first)


def _arguments(guess: InputGuess, tracer: Tracer) -> Any:
    """Return the positional and keyword arguments of `forward`, with a batch for each input."""
    graph, plan = tracer.graph, tracer.graph.plan
    floats = (each.dtype for each in graph.weights.parameters if each.is_floating_point())
    usual = next(floats, torch.float32)

    def batch_of(sample: Sample) -> Any:
        traced, example = graph.input(sample.name, sample.axes), sample.example
        at = min(guess.at or 0, len(sample.axes))
        traced.batching = Batching(plan.batch, at, sample.axes[0] if guess.at is None else 0)
        dtype = torch.int64 if sample.name in plan.ids else getattr(example, "dtype", usual)
        graph.has_made_up_input |= plan.on_values and (example is None or example.is_meta)

        def values() -> torch.Tensor:
            if example is None or example.is_meta:
                return torch.rand(traced.sizes, generator=tracer.random.generator).to(dtype)
            given = example.detach().cpu().reshape(-1, *sample.axes)
            return given[torch.arange(plan.batch) % len(given)].reshape(traced.sizes)

        tensor = (
            values() if plan.on_values else torch.empty(traced.sizes, dtype=dtype, device="meta")
        )
        tracer.tape.record(Operands(graph, Call(values, (), {}), tracer.labels.traced), tensor)
        return tracer.labels.attach(tensor, traced)

    return with_tensors((guess.args, guess.kwargs), batch_of, Sample)


def _other_plans(attempt: Attempt) -> Iterator[RunPlan]:
    """Yield other ways to run a model that did not work, the likeliest first."""
    graph, stop, guess = attempt.graph, attempt.stop, attempt.guess
    plan, text = graph.plan, str(stop).lower()
    if graph.rejected_a_fold:
        yield plan._replace(trusts_folds=True)
    if graph.is_broken or (isinstance(stop, Refusal) and stop.code != "merge-mismatch"):
        return
    if ids := _ids_wanted(attempt):
        yield plan._replace(ids=plan.ids | ids)
    mixing, refused = plan._replace(may_mix=True), getattr(stop, REFUSED, None)
    if isinstance(stop, NeedsValues) or (not refused and re.search(r"\bmeta\b", text)):
        # For a batch of one, a mask of ones or the like is a constant, and so has its values.
        operands = refused.operands if refused else []
        if operands and not any(row.kind == "input" for row in upstream_rows(*operands)):
            yield mixing._replace(batch=1)
        yield mixing._replace(on_values=True, batch=1)
        yield mixing._replace(on_values=True, batch=2)
    elif not plan.may_mix:
        # Our stand-ins may lie otherwise in memory, so a refused `view` is run for real.
        cells = sum(prod(each.axes) for each in guess.samples)
        if "view size is not compatible" in text and cells <= _MOST_CELLS_IN_DOUBT:
            yield mixing._replace(on_values=True, batch=2)
        written = stop.written if isinstance(stop, NeedsBatch) else None
        for batch in filter(None, (written and guess.batch, 1, written, guess.batch)):
            yield mixing._replace(batch=batch)
        if isinstance(stop, NeedsBatch):
            yield mixing


def _ids_wanted(attempt: Attempt) -> frozenset[str]:
    """Return the inputs that the model used as indices, if that is what PyTorch refused."""
    refused = getattr(attempt.stop, REFUSED, None)
    if not (refused and refused.name in _TAKE_IDS and refused.operands):
        return frozenset()
    rows = upstream_rows(refused.operands[0 if "embedding" in refused.name else -1])
    are_plain = not any(row.weights_key for row in rows)
    typeless = {each.name for each in attempt.guess.samples if each.example is None}
    return frozenset(typeless & {row.name for row in rows if row.kind == "input" and are_plain})


def _has_unknown_id(attempt: Attempt) -> bool:
    """Return whether an example holds an id that its embedding does not have."""
    examples = {each.name: each.example for each in attempt.guess.samples}
    for row in attempt.graph.rows:
        if row.kind == "embedding" and row.inputs[0].kind == "input":
            ids = examples.get(row.inputs[0].name or "")
            if ids is not None and not ids.is_meta and (ids >= row.keys["vocabulary"]).any():
                return True
    return False


def _explained(stop: BaseException, graph: Graph, places: Places, source: Source) -> Diagnostic:
    """Return the error that says why the model stopped, at its line."""
    call = getattr(stop, FAILED_IN, graph.calls[0])
    where = f"in `{call.path or 'forward'}` ({type(call.module).__name__})"
    place = call.made_at if call.is_stock and call.path else None
    if isinstance(stop, Retry):
        message = "convcalc cannot express what the model does here"
        stop = Refusal("unsupported-operation", message).with_traceback(stop.__traceback__)
    [found] = explained(stop, where, places, source, place).diagnostics
    if not (found.span and found.span.line):
        found = replace(found, span=call.printed_span(source) or found.span)
    if not isinstance(stop, Exception):
        return found
    text = format_exception_only(stop)[0]
    cures = dict.fromkeys(cure for words, cure in _CURES.items() if words in text)
    # After its first line, PyTorch lists every signature that the function has.
    found = replace(found, message=found.message.partition("\n")[0], fixes=tuple(map(Fix, cures)))
    message, notes = found.message, []
    if refused := getattr(stop, REFUSED, None):
        message = f"PyTorch refuses `{refused.name}` {where}: {text.splitlines()[0]}"
        if shapes := [format_shape(each.axes) or "one number" for each in refused.operands]:
            notes.append(f"for each sample it receives {listed(shapes)}")
    if (batch := graph.plan.batch) >= OTHER_BATCH and re.search(rf"\b{batch}\b", text):
        notes.append(f"it was tried on a batch of {batch}")
    return replace(found, message=message, notes=(*found.notes, *notes))
