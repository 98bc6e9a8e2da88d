"""What a SOURCE is, and the Network that it gives."""

import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from convcalc.diagnostics import Diagnostic, Source, UsageError
from convcalc.spec.build import build
from convcalc.spec.bundled import bundled_specs, find_bundled
from convcalc.spec.document import MOST_BYTES, Document
from convcalc.spec.network import Network
from convcalc.spec.words import looks_like_words, read_words
from convcalc.spec.yaml_reader import read_yaml
from convcalc.wording import nearest

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin", ".joblib")
_CODE = re.compile(r"(.+\.(?:py|ipynb)|[A-Za-z_]\w*(?:\.\w+)*):([^\W\d][\w.]*)", re.IGNORECASE)
_KERAS_FILES = (".keras", ".h5", ".hdf5")


def _is_keras_json(data: bytes) -> bool:
    start = "".join(Source("", data[:2000]).lines)
    return bool(re.match(r'\s*\{.*?"class_name"\s*:', start))


def is_code(source: str) -> bool:
    if source.lower().endswith((".py", ".ipynb")):
        return not os.path.isdir(source)
    return bool(_CODE.fullmatch(source)) and not os.path.exists(source)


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

    @property
    def last_input(self) -> Any:
        return [self.input, *(value for key, value in self.settings if key == "input")][-1]

    def imported(self, read: Callable[[Any], Document]) -> Network:
        """A model is translated for its input, so that is known first, also when --set gives it."""
        others = [setting for setting in self.settings if setting[0] != "input"]
        given = self.last_input
        # A list of shapes is one for each input, of which solving changes only the first.
        is_several = isinstance(given, list | tuple) and any(
            isinstance(each, list | tuple) or re.search("[x×]", str(each)) for each in given
        )
        document = replace(
            read(given), reread=lambda first: read([first, *given[1:]] if is_several else first)
        )
        return replace(self, input=None, settings=others).applied(document)


def read_source(source: str, changes: Changes, *, bundled: bool = True) -> Network:
    if is_code(source):
        from convcalc.importers.pytorch import pytorch_reader

        return changes.imported(pytorch_reader(source, changes.last_input, changes.args))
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
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise UsageError(
            f"{path} is a pickle, which could run code when opened; "
            "name the model's class, as in model.py:Net"
        )
    try:
        if suffix == ".onnx":
            from convcalc.importers.onnx import read_onnx

            return changes.imported(partial(read_onnx, path))
        with path.open("rb") as file:
            data = b"" if suffix in _KERAS_FILES else file.read(MOST_BYTES + 1)
        if suffix in _KERAS_FILES or (len(data) > MOST_BYTES and _is_keras_json(data)):
            from convcalc.importers.keras import read_keras_file

            return changes.imported(partial(read_keras_file, path))
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    return _read_text(Source(str(path), data), changes)


def _read_text(source: Source, changes: Changes) -> Network:
    if _is_keras_json(source.data):
        from convcalc.importers.keras import read_keras_json

        return changes.imported(partial(read_keras_json, source))
    return changes.applied(read_yaml(source))
