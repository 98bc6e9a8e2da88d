"""ONNX files, read without their weights."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from convcalc.diagnostics import Diagnostic, Source, Span, refuse
from convcalc.importers.builder import Builder
from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.file import read_model
from convcalc.importers.onnx.graph import OnnxGraph, unread
from convcalc.importers.onnx.inputs import all_axes, is_channels_last, split_inputs
from convcalc.importers.onnx.origins import Origins
from convcalc.importers.onnx.problems import Broken, Malformed, TooLarge
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.translate import Translation
from convcalc.importers.onnx.views import View
from convcalc.spec.document import Document

_DTYPES = {10: "float16", 11: "float64", 16: "bfloat16"}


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
    first = samples[0]
    builder = Builder(source, name, "pytorch", channels_first=not is_channels_last(graph, first))
    if first.type in _DTYPES:
        builder.header["dtype"] = _DTYPES[first.type]
    origins = Origins(graph)
    # A dynamic batch is a batch of one.
    rows = Rows(builder, origins, batch=(first.sizes and first.sizes[0]) or 1)
    tensors = graph.tensors | {
        each.name: unread(filter(None, each.sizes or ())) for each in weights
    }
    values: dict[str, View | Constant] = {
        name: origins.stored(name, array) for name, array in tensors.items()
    }
    for sample, axes in zip(samples, all_axes(builder, samples, input), strict=True):
        label = sample.name.replace(".", "_").strip() if samples[1:] else ""
        values[sample.name] = rows.input(label or "input", axes)
    if any(map(origins.has_folded_batchnorm, graph.nodes)):
        message = "batch norms that the exporter folded into other layers are not in the count"
        builder.notes.append(Diagnostic("folded-batchnorm", message))
    unfinished = None
    try:
        Translation(rows, values).run()
    except Broken:
        message = f"the model cannot be followed past its {rows.node}"
        unfinished = Diagnostic("bad-model", message, Span(source))
    rows.share_weights()
    return replace(builder.document(), unfinished=unfinished)
