"""The reader of ONNX files: it finds the model's inputs and starts the walk from them."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from convcalc.core.spec.document import Document, ModelFacts
from convcalc.diagnostics import Diagnostic, Source, Span, UsageError, refuse
from convcalc.importers.builder import Builder
from convcalc.importers.onnx.file import Malformed, TooLarge, no_values, read_model
from convcalc.importers.onnx.graph import COPIES, RECURRENT, RESHAPES, GraphValue, OnnxGraph
from convcalc.importers.onnx.rows import NoBatch, Rows
from convcalc.importers.onnx.walk import GraphWalk
from convcalc.importers.onnx.weights import SourceModel, takes_weights
from convcalc.importers.options import OpenShape, fits, input_shapes, with_settings
from convcalc.wording import format_shape

_SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")


def split_inputs(graph: OnnxGraph) -> tuple[list[GraphValue], list[GraphValue]]:
    """Split the graph's inputs into data and weights that were exported without their values."""
    if not graph.inputs:
        raise Malformed("has no input that leads to an output")
    sources = {each.name: each.name for each in graph.inputs}
    stacks = {each.name for each in graph.inputs if len(each.sizes or ()) > 2}
    in_weight_slots: set[str | None] = set()
    for node in graph.nodes:
        is_move = node.op in (*COPIES, *RESHAPES, "Transpose")
        if is_move and node.inputs and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif node.op in RECURRENT:
            in_weight_slots.update(map(sources.get, node.inputs[1:4]))
        elif takes_weights(node):
            names = map(sources.get, node.inputs[1:])
            in_weight_slots.update(n for n in names if node.op != "MatMul" or n not in stacks)
    first, *rest = graph.inputs
    inputs = [first]
    weights: list[GraphValue] = []
    has_weights = any(each.name in in_weight_slots for each in rest)
    for each in rest:
        # Exporters list the samples first, and a sample starts with the batch axis.
        is_batched = len(each.sizes or ()) > 1 and (each.sizes or ())[:1] == (first.sizes or ())[:1]
        is_weight = weights or each.name in in_weight_slots or not is_batched
        (weights if has_weights and each.is_fixed and is_weight else inputs).append(each)
    return inputs, weights


def _has_steps_first(graph: OnnxGraph, entry: GraphValue) -> bool:
    """Return whether the input goes straight to a recurrent layer, with its batch second."""
    readers = [node for node in graph.readers[entry.name] if node.op != "Shape"]
    if len(readers) == 1 and readers[0].op == "Gather":  # an embedding
        readers = graph.readers[readers[0].outputs[0]]
    return len(entry.sizes or ()) > 1 and any(
        node.op in RECURRENT and not node.attributes.get("layout") for node in readers
    )


def batch_size(graph: OnnxGraph, first: GraphValue) -> int:
    """Return the batch size, which is 1 if the file leaves it open."""
    sizes = first.sizes or ()
    axis = 1 if _has_steps_first(graph, first) else 0
    return (sizes[axis] or 1) if sizes[1:] else 1


def _sample_axes(graph: OnnxGraph, entry: GraphValue, batch: int) -> OpenShape:
    """Return one sample's sizes. An input with no batch axis, such as a state, is one sample."""
    sizes = entry.sizes
    if sizes is None:
        return ()
    if _has_steps_first(graph, entry) and sizes[1] in (None, batch):
        return (sizes[0], *sizes[2:])
    if sizes and sizes[0] in (None, batch):
        return sizes[1:] or (1,)
    if batch > 1:
        raise NoBatch
    return sizes or (1,)


def add_inputs(rows: Rows, inputs: list[GraphValue], given: Any) -> None:
    """Add a row for each input. `given` is the value of `--input`."""
    graph = rows.graph
    own = {entry.name: _sample_axes(graph, entry, rows.batch) for entry in inputs}
    shapes = input_shapes(rows.builder, own, given)
    for entry in inputs:
        axes, declared = shapes[entry.name], own[entry.name]
        if declared and len(axes) != len(declared):
            sizes = format_shape(size or "?" for size in declared)
            problem = f"the input `{entry.name}` is {sizes}"
            raise UsageError(f"--input gives {format_shape(axes)}, but {problem}")
        if declared and not fits(declared, axes):
            graph.declared = {}
        label = entry.name.replace(".", "_").strip() if inputs[1:] else ""
        x = rows.input(label or "input", axes)
        if entry.name in graph.quantized:
            rows.note_dtype(x.row, entry.name)
        if entry.sizes is not None and len(entry.sizes) < x.rank:
            x = rows.viewed(x, [x.shape[0] * x.shape[1], *x.shape[2:]][: len(entry.sizes)])
        elif _has_steps_first(graph, entry) and (entry.sizes or ())[1] in (None, rows.batch):
            x = x.transposed([1, 0, *range(2, x.rank)])
        rows.values[entry.name] = x


def is_channels_last(graph: OnnxGraph, first: GraphValue) -> bool:
    """Return whether the last axis is moved forward for the first window, as Keras does."""
    sliding = next((node for node in graph.nodes if node.op in _SLIDING), None)
    if sliding is None:
        return False
    if graph.is_from_pytorch:
        # A model that permutes its input once is still a channels-first model.
        after = graph.only_reader(sliding.outputs[0])
        after = graph.only_reader(after.outputs[0]) if after and after.op == "Cast" else after
        if not (after and after.op == "Transpose"):
            return False
    node, is_reshaped = sliding, False
    while node.inputs and (before := graph.writers.get(node.inputs[0])):
        node = before
        order = node.attributes.get("perm") if node.op == "Transpose" else None
        if isinstance(order, list) and len(order) > 2:
            return bool(order[1] == len(order) - 1)
        is_reshaped |= node.op == "Reshape"
    # With one channel, a reshape does the work of the transpose.
    sizes = first.sizes or ()
    return is_reshaped and len(sizes) > 2 and sizes[-1] == 1 != sizes[1]


def read_onnx(path: Path, input: Any) -> Document:
    """Read an ONNX file. `input` is the shape of one sample, and replaces the file's."""
    document = with_settings(partial(_read, path), input)
    # Only a table that stops short is read again for `--set`, which then gives the missing shape.
    stops_short = document.root.get("incomplete")
    return document if stops_short else document.with_model(read_with_settings=None)


def _read(path: Path, input: Any, settings: Mapping[str, Any]) -> Document:
    source = Source(str(path))
    try:
        with np.errstate(all="ignore"):
            model = read_model(path)
            try:
                return _document(OnnxGraph(model, path), source, input, settings, has_batch=True)
            except NoBatch:
                return _document(OnnxGraph(model, path), source, input, settings, has_batch=False)
    except Malformed as error:
        raise refuse("bad-model", f"{path} {error}", Span(source)) from None
    except TooLarge as error:
        raise refuse("limit", f"{path} {error}", Span(source)) from None


def _document(
    graph: OnnxGraph, source: Source, input: Any, settings: Mapping[str, Any], *, has_batch: bool
) -> Document:
    inputs, weights = split_inputs(graph)
    first = inputs[0]
    is_from_keras = is_channels_last(graph, first)
    builder = Builder(source, Path(source.name).stem, "pytorch", channels_first=not is_from_keras)
    # Token ids have no say in the type of the activations.
    floats = {each for each in map(graph.dtype, graph.types) if "float" in each}
    builder.take_dtype({graph.dtype(first.name)} & floats or floats)
    model = SourceModel(graph, is_from_keras=is_from_keras)
    rows = Rows(builder, model, batch_size(graph, first) if has_batch else 1, settings)
    tensors = graph.tensors | {each.name: no_values(each.shape or ()) for each in weights}
    rows.values |= {name: model.stored(name, array) for name, array in tensors.items()}
    add_inputs(rows, inputs, input)
    if not has_batch:
        message = "the model works along its input's first axis, so all of the input is one sample"
        builder.notes.append(Diagnostic("no-batch-axis", message))
    if model.may_lack_batchnorms():
        message = "the total leaves out any batch norm that the exporter folded into another layer"
        builder.notes.append(Diagnostic("folded-batchnorm", message))
    unfinished = GraphWalk(rows).run()
    if model.unread:
        message = f"the fixed numbers of `{min(model.unread)}` could not be read"
        builder.notes.append(Diagnostic("unread-tensor", message))
    facts = ModelFacts(
        stop_reason=unfinished,
        classes=model.classes(),
        custom_figures_from="the ONNX file",
        counts_stored_weights=True,
        possible_buffers=rows.counter.checksums() if model.is_torchscript else None,
    )
    return builder.document().with_model(facts=facts)
