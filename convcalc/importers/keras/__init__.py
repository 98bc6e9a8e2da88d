"""Keras 2 and 3 models: saved ones, code, and live ones.

Each becomes the structure in `config`: a file through `dialects`, code through `standin`, and a
live model through `live`. `graph` walks that structure to write the spec.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.spec.document import MOST_BYTES, Document

Reader = Callable[[Any], Document]


def file_reader(source: Source) -> Reader:
    """A .keras, .h5 or JSON file, which is opened unless `source` holds all of it."""
    from convcalc.importers.keras.dialects import read_config
    from convcalc.importers.keras.files import config_bytes, parse
    from convcalc.importers.keras.translation import translate
    from convcalc.importers.keras.weights import note_stored_weights
    from convcalc.importers.options import with_settings

    path = Path(source.name) if source.is_file and not 0 < len(source.data) <= MOST_BYTES else None
    # The JSON is one long line that nobody typed, so findings point at the file as a whole.
    span = Span(Source(source.name, is_file=source.is_file))
    too_deep = refuse("limit", "the model's configuration is nested too deeply", span)
    try:
        config = read_config(parse(config_bytes(path) if path else source.data, span), span)
    except RecursionError:
        raise too_deep from None
    if path:
        note_stored_weights(config.model, path)
    # Only the file's own input shows which classes of an .h5 file are not what their names say.
    is_checked = not any(each.weights and each.module is None for each in config.model.walk())

    def translated(input: Any, stated: Mapping[str, Any]) -> Document:
        nonlocal is_checked
        try:
            if (input is not None or stated) and not is_checked:
                with suppress(SpecError, UsageError):
                    translate(config, span.source, None, {})
            is_checked = True
            return translate(config, span.source, input, stated)
        except RecursionError:
            raise too_deep from None

    return partial(with_settings, translated)


def is_keras_code(source: str) -> bool:
    """Whether the model of a script, a notebook or a module is Keras's. Nothing is run."""
    from convcalc.importers.keras.recognising import is_keras

    return is_keras(source)


def code_reader(source: str, args: Mapping[str, Any]) -> Reader:
    from convcalc.importers.keras.code import read_code

    return read_code(source, args)


def live_reader(model: Any) -> Reader:
    """Each reading leaves the model as it was."""
    from convcalc.importers.keras.installed import live_translation
    from convcalc.importers.options import with_settings

    return partial(with_settings, live_translation(model))
