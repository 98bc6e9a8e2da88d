"""From a model and `--input` to a Document."""

import inspect
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from convcalc.diagnostics import Fix, Source, Span, SpecError, UsageError, refuse
from convcalc.importers.pytorch.graph import Graph, new_builder
from convcalc.importers.pytorch.loading import is_stock, made_at
from convcalc.importers.pytorch.tracing import trace
from convcalc.importers.pytorch.values import Recorded
from convcalc.importers.scripts.failures import FAILURES, explained
from convcalc.importers.scripts.session import Session
from convcalc.spec.document import Document, span_of
from convcalc.wording import by, counted, listed

Inputs = dict[str, tuple[int, ...]]


class Attempt(NamedTuple):
    """What came of running the model once."""

    graph: Graph
    outputs: list[Recorded]
    unused: list[torch.Tensor]
    failure: SpecError | None

    @property
    def works(self) -> bool:
        return not (self.failure or self.graph.is_broken)


def read_model(model: nn.Module, session: Session, input: Any) -> Document:
    source = Source(session.source)
    usual, typed = _readings(model, input, source)
    first = usual if isinstance(usual, dict) else typed
    run = _run(model, first, source, session)
    if not run.works and typed != first:
        other = _run(model, typed, source, session)
        run = other if other.works else run
    if not run.works:
        if isinstance(usual, SpecError):
            raise usual
        _refuse_channels_last(run.graph, span_of(input) or Span(source))
    if run.failure and not run.graph.is_broken:
        raise run.failure
    return _document(model, session.name, run, source, span_of(input))


def _readings(model: nn.Module, input: Any, source: Source) -> tuple[Inputs | SpecError, Inputs]:
    """The input as the first convolution would take it, and as typed, as it may be reshaped."""
    names = _input_names(model)
    if len(names) > 1:
        if not (isinstance(input, list | tuple) and len(input) == len(names)):
            example = ", ".join(["3x32x32"] * len(names))
            raise UsageError(
                f"the model's `forward` takes {listed(names)}: give a shape for each, "
                f'as in --input "[{example}]"'
            )
        inputs = {name: _as_typed(each, source) for name, each in zip(names, input, strict=True)}
        return inputs, inputs
    convolutions = (each for each in model.modules() if isinstance(each, nn.modules.conv._ConvNd))
    dims = next((len(each.kernel_size) for each in convolutions), None)
    typed = {"input": _as_typed(input, source)}
    try:
        return {"input": new_builder(source).given_axes(input, dims)}, typed
    except SpecError as error:
        return error if dims else typed, typed


def _as_typed(shape: Any, source: Source) -> tuple[int, ...]:
    """The numbers as they stand, with no channel axis added."""
    for dims in (1, 2):
        with suppress(SpecError):
            return new_builder(source).given_axes(shape, dims)
    return new_builder(source).given_axes(shape, 3)


def _input_names(model: nn.Module) -> list[str]:
    with suppress(ValueError):
        return [
            each.name
            for each in inspect.signature(model.forward).parameters.values()
            if each.default is each.empty and each.kind <= each.POSITIONAL_OR_KEYWORD
        ]
    return []


def _run(model: nn.Module, inputs: Inputs, source: Source, session: Session) -> Attempt:
    if any(map(nn.parameter.is_lazy, model.parameters())):
        # Running it fixes its sizes, and it may be read for another input. PyTorch cannot copy these.
        lazy = filter(nn.parameter.is_lazy, model.buffers())
        model = deepcopy(model, {id(each): nn.UninitializedBuffer() for each in lazy})
    graph = Graph(model, source, session.places)
    stand_ins = [graph.input(name, axes) for name, axes in inputs.items()]
    try:
        outputs = session.call(lambda: trace(model, graph, stand_ins))
        return Attempt(graph, outputs, graph.weights.unused(), None)
    except FAILURES as error:
        call = graph.calls[-1]
        where = f"in `{call.path or 'forward'}` ({type(call.module).__name__})"
        place = made_at(call.module) if is_stock(call.module) and call.path else None
        return Attempt(
            graph, graph.rows, [], explained(error, where, session.places, source, place)
        )


def _refuse_channels_last(graph: Graph, span: Span) -> None:
    *spatial, last = axes = graph.rows[0].axes
    first = next((row for row in graph.rows if row.kind in ("conv", "conv_transpose")), None)
    if not (first and spatial and graph.rows[0].name == "input"):
        return
    if first.keys.get("in_channels") == last != axes[0] == first.inputs[0].axes[0]:
        raise refuse(
            "channels-last-input",
            f"PyTorch puts channels first, so {by(axes)} has {counted(axes[0], 'channel')}, "
            f"but {first.name or first.kind} takes {last}",
            span,
            Fix("put the channels first", {"input": [last, *spatial]}),
        )


def _document(
    model: nn.Module, name: str, run: Attempt, source: Source, input_span: Span | None
) -> Document:
    builder = new_builder(source)
    builder.header["name"] = name
    outputs = run.graph.write(builder, run.outputs, input_span)
    if not run.failure:
        builder.end_with(outputs)
    dtypes = {str(each.dtype).removeprefix("torch.") for each in model.parameters()}
    builder.take_dtype(dtypes)
    if run.unused:
        frozen = [each for each in run.unused if not each.requires_grad]
        builder.header["unused_params"] = sum(each.numel() for each in run.unused)
        builder.header["unused_frozen_params"] = sum(each.numel() for each in frozen)
    document = builder.document()
    return replace(document, unfinished=run.failure.diagnostics[0]) if run.failure else document
