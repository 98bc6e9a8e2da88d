"""Keras 2 and 3 models, read from their configuration alone, without Keras."""

from pathlib import Path
from typing import Any

from convcalc.diagnostics import Source, Span, refuse
from convcalc.importers.keras.config import read_config
from convcalc.importers.keras.files import config_bytes, parse
from convcalc.importers.keras.graph import translate
from convcalc.spec.document import Document

__all__ = ["read_keras_file", "read_keras_json"]


def read_keras_file(path: Path, input: Any) -> Document:
    """A .keras, .h5 or .json file. `input` is what --input gave, or None."""
    return read_keras_json(Source(str(path), config_bytes(path)), input)


def read_keras_json(source: Source, input: Any) -> Document:
    # The JSON is one long line that nobody typed, so findings point at the file as a whole.
    span = Span(Source(source.name, is_file=source.is_file))
    try:
        return translate(read_config(parse(source.data, span), span), input, span)
    except RecursionError:
        raise refuse("limit", "the model's configuration is nested too deeply", span) from None
