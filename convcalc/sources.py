"""What a SOURCE is, and the Network that it gives."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from convcalc.diagnostics import Diagnostic, Source, UsageError
from convcalc.importers.formats import CODE, Format, Request, format_named, format_of, runs_code
from convcalc.spec.build import build
from convcalc.spec.bundled import bundled_specs, find_bundled
from convcalc.spec.document import MOST_BYTES, Document
from convcalc.spec.network import Network
from convcalc.spec.overrides import split_key
from convcalc.spec.words import looks_like_words, read_words
from convcalc.spec.yaml_reader import read_yaml
from convcalc.wording import nearest

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin", ".joblib")


@dataclass(frozen=True)
class Changes:
    """What --input, --set and --arg ask for."""

    input: Any = None
    settings: Sequence[tuple[str, Any]] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    keep_claims: bool = False

    def applied(self, document: Document) -> Network:
        for key, value in [*[("input", self.input)] * (self.input is not None), *self.settings]:
            document = document.with_settings({key: value}, keep_claims=self.keep_claims)
        return build(document)

    def imported(self, format: Format, source: Source) -> Network:
        """A model is translated for its input, so that is known first, also when --set gives it."""
        others = [setting for setting in self.settings if setting[0] != "input"]
        given = [self.input, *(value for key, value in self.settings if key == "input")][-1]
        read = format.open(Request(source, given, self.args))
        # A list of shapes is one for each input, of which solving changes only the first.
        is_several = isinstance(given, list | tuple) and any(
            isinstance(each, list | tuple) or re.search("[x×]", str(each)) for each in given
        )
        document = read(given)
        if not document.reread:
            document = replace(
                document, reread=lambda first: read([first, *given[1:]] if is_several else first)
            )
        if document.in_code and (of_layers := list(filter(_changes_a_layer, others))):
            document = document.in_code(dict(of_layers))
            others = [setting for setting in others if setting not in of_layers]
        return replace(self, input=None, settings=others).applied(document)


def _changes_a_layer(setting: tuple[str, Any]) -> bool:
    layer, key = split_key(setting[0])
    return bool(layer) and not key.startswith("expect")


def read_source(source: str, changes: Changes, *, bundled: bool = True) -> Network:
    if runs_code(source):
        return changes.imported(CODE, Source(source))
    if changes.args:
        raise UsageError("--arg is for a Python model such as model.py:Net; a spec takes --set")
    if source == "-":
        return _read_text(Source("<stdin>", sys.stdin.buffer.read(MOST_BYTES + 1)), changes)
    found = find_bundled(source) if bundled else None
    if os.path.exists(source) and not (found and os.path.isdir(source)):
        return _read_file(Path(source), changes)
    if looks_like_words(source):
        return changes.applied(read_words(source))
    if found:
        document = read_yaml(Source(f"{found.name} (bundled)", found.read_bytes()))
        note = Diagnostic("bundled-spec", f"no file {source} here; using the bundled spec")
        return changes.applied(replace(document, notes=(note,)))
    raise UsageError(_no_such_source(source, bundled))


def _no_such_source(source: str, bundled: bool) -> str:
    if len(source.split()) > 1 and not Path(source).suffix:
        return f"there is no file {source!r}; a network in words starts with its shape: 32x32x3 conv 6 f=5"
    if find_bundled(source):
        return f"there is no file {source}; this command never falls back on a bundled spec"
    close = (
        nearest(Path(source).stem.lower(), list(bundled_specs()))
        if bundled and Path(source).name == source
        else None
    )
    return f"there is no file {source}" + (
        f"; did you mean the bundled spec `{close}`?" if close else ""
    )


def _read_file(path: Path, changes: Changes) -> Network:
    if path.suffix.lower() in _PICKLES:
        raise UsageError(
            f"{path} is a pickle, which could run code when opened; "
            "name the model's class, as in model.py:Net"
        )
    try:
        if format := format_named(str(path)):
            return changes.imported(format, Source(str(path)))
        with path.open("rb") as file:
            return _read_text(Source(str(path), file.read(MOST_BYTES + 1)), changes)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None


def _read_text(source: Source, changes: Changes) -> Network:
    format = format_of(source)
    return changes.imported(format, source) if format else changes.applied(read_yaml(source))
