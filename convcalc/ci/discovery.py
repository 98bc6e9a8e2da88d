"""The networks that a command is given: those named, and the specs in folders, however broken."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatch
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from convcalc.core.layers.catalog import TYPES, spelling_of
from convcalc.core.layers.facts import POOL
from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import spec_in
from convcalc.core.spec.declarations import Header
from convcalc.core.spec.document import MOST_BYTES, Document, span_of
from convcalc.core.spec.network import Network
from convcalc.core.spec.yaml_reader import read_yaml
from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.sources import Overrides, read_source
from convcalc.wording import nearest

_SCHEMA_LINE = re.compile(r"\$schema\W+\S{0,200}convcalc")
# In text that does not parse, neither the indent nor the colon can be relied on.
_KEY = re.compile(r"""^[^\S\n]*+["']?([A-Za-z]\w*)|"(\w+)"\s*:""", re.MULTILINE)
_INPUT_SHAPE = re.compile(
    r"""\b(?:input|(?:input|image)_?(?:shape|size|dims?))["']?[\s:=,\[({"'-]{1,80}+"""
    r"(?:\d|\$\w|(?:None|null)\s*[,x]|(?:height|width|length|channels|shape|values|[hwc])\b)",
    re.IGNORECASE,
)
_LISTED_WORD = re.compile(r"""(?:- |[\[,]|\btype["']?:)[\s{"']{0,80}+(?:\w+\.)?([A-Za-z]\w*)""")
_CIRCLE = "a link to a folder that is searched, or that holds this one"
_ENDINGS = (".yaml", ".yml", ".json")
_PACKAGE_FOLDERS = ("node_modules", "site-packages")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


class Target(NamedTuple):
    """A source that the user named, or a file that was found in a folder."""

    name: str
    is_named: bool = False
    skipped: str = ""
    """Why it is not opened."""
    error: SpecError | None = None

    def read(self, overrides: Overrides, *, bundled: bool) -> Network | None:
        """Return None for a file in a folder that is no spec. A file's own fault is a SpecError."""
        if self.error:
            raise self.error
        if self.is_named:
            if os.path.islink(self.name) or os.path.isfile(self.name):
                _read_bytes(Path(self.name), 0)
            return read_source(self.name, overrides, bundled=bundled)
        document = None if self.skipped else _read_if_spec(Path(self.name))
        try:
            return overrides.applied(document) if document else None
        except UsageError as error:  # --set may name a layer that only the other files have
            raise refuse("bad-value", str(error), Span(Source(self.name))) from None


def find_targets(sources: Sequence[str], exclude: Sequence[str] = ()) -> list[Target]:
    """Return each source once, in order, with folders replaced by their YAML and JSON files."""
    targets: dict[str, Target] = {}
    for given in sources:
        # The shells of Windows leave wildcards to the program.
        matches = [] if os.path.lexists(given) else sorted(glob.glob(given, recursive=True))
        for source in matches or [given]:
            if os.path.isdir(source):
                for found in sorted(_walk(Path(source), exclude), key=lambda each: Path(each.name)):
                    targets.setdefault(found.name, found)
            else:
                name = os.path.normpath(source) if os.path.lexists(source) else source
                targets[name] = Target(name, is_named=True)
    return list(targets.values())


def _looks_like_spec(source: Source, document: Document | None) -> bool:
    """Guess whether a file is meant as a spec. `document` is None if its text does not parse."""
    text = "\n".join(source.lines)
    if re.search(r"\.convcalc\.\w+$", source.name) or _SCHEMA_LINE.search(text[:1000]):
        return True
    is_mapping = bool(document and any(map(span_of, document.root)))
    if document and is_mapping:
        # Where the layers stand under another key, that key says nothing for them.
        with suppress(SpecError, UsageError):
            if spec_in(document) is not document.root and _lists_layers(text, 1):
                return True
        keys = {normalized(key) for key in document.root if key not in document.anchor_keys}
    else:
        keys = {normalized(first or quoted) for first, quoted in _KEY.findall(text)}
    layers = {key for key in keys if _means_layers(key)}
    # A bare list has no keys to speak for it.
    strangers = len(keys - layers - Header.spellings().keys()) + bool(document and not is_mapping)
    if layers and not strangers:
        return True
    # Neither `layers` nor `input` is enough beside other keys, as many tools use those words.
    has_input = "input" in map(Header.spellings().get, keys) or not is_mapping or not strangers
    has_shape = has_input and bool(_INPUT_SHAPE.search(text))
    if layers:
        return has_shape or _lists_layers(text, 1)
    # `model` with `input_size` is how many a training run is set up.
    least = max(min(strangers, 2), "model" in keys)
    return has_shape and _lists_layers(text, least)


def _means_layers(key: str) -> bool:
    """Accept `layers` or a typo of it, but not `players` or `layer_sizes`."""
    return key == "layers" or (key[:1] == "l" and len(key) < 8 and bool(nearest(key, ["layers"])))


def _lists_layers(text: str, least: int) -> bool:
    """Return whether `least` list items or `type` keys name a conv, a dense layer or a pool."""
    words = (found[1] for found in _LISTED_WORD.finditer(text))
    return len(list(islice(filter(_is_main_type, words), least))) == least


def _is_main_type(word: str) -> bool:
    spelling = spelling_of(word) or spelling_of(word.rstrip("0123456789"))
    if spelling is None or spelling.type not in TYPES:
        return bool(spelling and spelling.type == "pool")
    family = TYPES[spelling.type].family
    return bool(family.depth_noun) or family is POOL


def _unreadable(path: Path, error: OSError) -> SpecError:
    is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
    reason = f"it links to {path.readlink()}, which is missing" if is_dangling else error.strerror
    return refuse("unreadable-file", f"cannot read {path}: {reason}", Span(Source(str(path))))


def _walk(top: Path, exclude: Sequence[str]) -> Iterator[Target]:
    patterns = {each.replace(os.sep, "/").removeprefix("./").rstrip("/") for each in exclude}
    patterns |= {pattern.removeprefix("**/") for pattern in patterns}
    patterns |= {pattern.removesuffix("/**").removesuffix("/*") for pattern in patterns}

    def is_excluded(path: Path) -> bool:
        names = path.name, path.relative_to(top).as_posix(), path.as_posix()
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)

    # A link back to the folder, or to one around it, would lead in a circle.
    pending, seen = deque([top]), set(top.resolve().parents)
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in seen:
            yield Target(str(folder), skipped=_CIRCLE)
            continue
        seen.add(real)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield Target(str(folder), error=_unreadable(folder, error))
            continue
        if folder != top and _ENVIRONMENT_MARKS.intersection(names):
            continue
        for name in names:
            path = folder / name
            is_folder = os.path.isdir(path)
            # A link that leads nowhere may have been a folder of specs.
            may_be_folder = is_folder or not (path.suffix or os.path.exists(path))
            if may_be_folder and (name[0] == "." or name in _PACKAGE_FOLDERS):
                continue
            if not (may_be_folder or name.lower().endswith(_ENDINGS)):
                continue
            if patterns and is_excluded(path):
                yield Target(str(path), skipped="excluded")
            elif is_folder:
                # Links go last, so that a folder that is met twice goes by its own name.
                (pending.append if path.is_symlink() else pending.appendleft)(path)
            elif os.path.isfile(path) or not os.path.exists(path):
                yield Target(str(path))
            else:
                yield Target(str(path), skipped="a pipe or a device")


def _read_bytes(path: Path, most: int) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise _unreadable(path, error) from None


def _read_if_spec(path: Path) -> Document | None:
    source = Source(str(path), _read_bytes(path, MOST_BYTES + 1))
    text = "\n".join([source.name, *source.lines]).lower()
    # This quick test spares parsing most other files.
    if not any(word in text for word in ("layer", "input", "image", "convcalc")):
        return None
    try:
        document = read_yaml(source)
    except SpecError:
        if _looks_like_spec(source, None):
            raise
        return None
    if _looks_like_spec(source, document):
        return document
    # A training configuration may hold a spec under a key. With several, the reader asks which.
    parts = {key: part for key, part in document.root.items() if isinstance(part, dict)}
    keys = [key for key, part in parts.items() if isinstance(part.get("layers"), list | dict)]
    if not (keys and _lists_layers("\n".join(source.lines), 1)):
        return None
    return document if keys[1:] else read_yaml(source, keys[0])
