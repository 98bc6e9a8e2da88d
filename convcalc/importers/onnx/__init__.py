"""ONNX files, read without their weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convcalc.diagnostics import Diagnostic, Source, Span, refuse
from convcalc.importers.builder import Builder
from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.file import read_model
from convcalc.importers.onnx.graph import GraphValue, OnnxGraph
from convcalc.importers.onnx.inputs import (
    all_axes,
    batch_first,
    has_steps_first,
    is_channels_last,
    split_inputs,
)
from convcalc.importers.onnx.origins import Origins
from convcalc.importers.onnx.problems import Broken, Malformed, TooLarge, Unfollowable
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.tensors import dtype_name, unread
from convcalc.importers.onnx.translate import Translation
from convcalc.importers.onnx.views import View
from convcalc.spec.document import Document


def read_onnx(path: Path, input: Any) -> Document:
    """`input` is the shape of one sample, in place of the file's."""
    source = Source(str(path))
    try:
        with np.errstate(all="ignore"):
            return _document(OnnxGraph(read_model(path)), source, path.stem, input)
    except Malformed as error:
        raise refuse("bad-model", f"{path} {error}", Span(source)) from None
    except TooLarge as error:
        raise refuse("limit", f"{path} {error}", Span(source)) from None


def _document(graph: OnnxGraph, source: Source, name: str, input: Any) -> Document:
    samples, weights = split_inputs(graph)
    turned = {each.name for each in samples if has_steps_first(graph, each)}
    samples = [batch_first(each) if each.name in turned else each for each in samples]
    first = samples[0]
    is_from_keras = is_channels_last(graph, first)
    builder = Builder(source, name, "pytorch", channels_first=not is_from_keras)
    # Token ids have no say in the type of the activations.
    floats = [each for each in map(dtype_name, graph.types.values()) if "float" in each]
    builder.take_dtype({dtype_name(first.type)} & {*floats} or {*floats})
    origins = Origins(graph, is_from_keras=is_from_keras)
    # A dynamic batch is a batch of one.
    rows = Rows(builder, origins, batch=(first.sizes and first.sizes[1:] and first.sizes[0]) or 1)
    tensors = graph.tensors | {
        each.name: unread(filter(None, each.sizes or ())) for each in weights
    }
    values: dict[str, View | Constant] = {
        name: origins.stored(name, array) for name, array in tensors.items()
    }
    samples = [_with_batch(builder, each, rows.batch) for each in samples]
    for sample, axes in zip(samples, all_axes(builder, samples, input), strict=True):
        label = sample.name.replace(".", "_").strip() if samples[1:] else ""
        x = rows.input(label or "input", axes)
        if sample.name in turned:
            x = x.transposed([1, 0, *range(2, x.rank)])
        rank = next(len(each.sizes or ()) for each in graph.inputs if each.name == sample.name)
        values[sample.name] = rows.viewed(x, _as_declared(x, rank)) if sample.sizes else x
        graph.is_resized |= any(
            size not in (None, own)
            for size, own in zip((sample.sizes or ())[1:], axes, strict=False)
        )
    if origins.may_lack_batchnorms():
        message = "the total leaves out any batch norm that the exporter folded into another layer"
        builder.notes.append(Diagnostic("folded-batchnorm", message))
    unfinished = None
    try:
        Translation(rows, values).run()
    except Broken:
        message = f"the model cannot be followed past its {rows.node}"
        unfinished = Diagnostic("bad-model", message, Span(source))
    except Unfollowable as error:
        unfinished = Diagnostic("unsupported-operation", f"the {rows.node} {error}", Span(source))
    rows.ledger.settle()
    return replace(
        builder.document(), unfinished=unfinished, stated_by="the ONNX file", stored_weights=True
    )


def _with_batch(builder: Builder, sample: GraphValue, batch: int) -> GraphValue:
    """An input without a batch axis, such as a state or a number, is all one sample's."""
    sizes = sample.sizes
    if sizes is None or (sizes and sizes[0] in (None, batch)):
        return sample
    if batch > 1:
        raise builder.unsupported(
            f"the input `{sample.name}`, whose first axis is not the batch of {batch}",
            None,
            "export the model with a batch of 1, or an open one",
        )
    return sample._replace(sizes=(1, *sizes))


def _as_declared(x: View, rank: int) -> tuple[int, ...]:
    """The shape without the axes of size 1 that only a row needs."""
    return (x.shape[0] * x.shape[1], *x.shape[2:])[:rank] if rank < x.rank else x.shape
