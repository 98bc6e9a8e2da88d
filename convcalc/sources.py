"""What a SOURCE is, and the Document that it gives."""

import os
import re
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from convcalc.diagnostics import Diagnostic, Source, UsageError
from convcalc.spec.bundled import bundled_specs, find_bundled
from convcalc.spec.document import MOST_BYTES, Document
from convcalc.spec.words import looks_like_words, read_words
from convcalc.spec.yaml_reader import read_yaml
from convcalc.wording import nearest

_PICKLES = (".pt", ".pth", ".pkl", ".pickle", ".ckpt", ".bin", ".joblib")
_CODE = re.compile(r"(.+\.py|[A-Za-z_]\w*(?:\.\w+)*):([A-Za-z_][\w.]*)")
_KERAS_FILES = (".keras", ".h5", ".hdf5")


def _is_keras_json(data: bytes) -> bool:
    start = "".join(Source("", data[:2000]).lines)
    return bool(re.match(r'\s*\{.*?"class_name"\s*:', start))


def is_code(source: str) -> bool:
    return bool(_CODE.fullmatch(source)) and not os.path.exists(source)


def read_source(
    source: str,
    input: Any = None,
    args: Mapping[str, Any] | None = None,
    *,
    bundled: bool = True,
    keep_claims: bool = False,
) -> Document:
    """`input` replaces the input's shape; `args` go to a Python class or function."""
    if is_code(source):
        from convcalc.importers.pytorch import read_pytorch

        return read_pytorch(source, input, args or {})
    if args:
        raise UsageError("--arg is for a Python model such as model.py:Net; a spec takes --set")
    path = Path(source)
    if source == "-":
        return _read_text("<stdin>", sys.stdin.buffer.read(MOST_BYTES + 1), input, keep_claims)
    if os.path.exists(source) and not (os.path.isdir(source) and bundled and find_bundled(source)):
        return _read_file(path, input, keep_claims)
    if looks_like_words(source):
        return _with_input(read_words(source), input, keep_claims)
    if bundled and (found := find_bundled(source)):
        document = _read_text(f"{found.name} (bundled)", found.read_bytes(), input, keep_claims)
        note = Diagnostic(
            "bundled-spec",
            f"no file {source} here; using the bundled spec",
        )
        return replace(document, notes=(note,))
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


def _read_file(path: Path, input: Any, keep_claims: bool) -> Document:
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise UsageError(
            f"{path} is a pickle, which could run code when opened; name the model's class, as in model.py:Net"
        )
    if suffix == ".py":
        raise UsageError(f"say which class or function makes the model, as in {path}:Net")
    try:
        if suffix == ".onnx":
            from convcalc.importers.onnx import read_onnx

            return read_onnx(path, input)
        with path.open("rb") as file:
            data = b"" if suffix in _KERAS_FILES else file.read(MOST_BYTES + 1)
        if suffix in _KERAS_FILES or (len(data) > MOST_BYTES and _is_keras_json(data)):
            from convcalc.importers.keras import read_keras_file

            return read_keras_file(path, input)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None
    return _read_text(str(path), data, input, keep_claims)


def _read_text(name: str, data: bytes, input: Any, keep_claims: bool) -> Document:
    if _is_keras_json(data):
        from convcalc.importers.keras import read_keras_json

        return read_keras_json(Source(name, data), input)
    return _with_input(read_yaml(Source(name, data)), input, keep_claims)


def _with_input(document: Document, input: Any, keep_claims: bool) -> Document:
    return (
        document
        if input is None
        else document.with_settings({"input": input}, keep_claims=keep_claims)
    )
