"""Finding the specs in a folder."""

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path

from convcalc.diagnostics import Source, SpecError
from convcalc.layers.values import folded
from convcalc.spec.document import MOST_BYTES, Document
from convcalc.spec.yaml_reader import read_yaml

_ENDINGS = (".yaml", ".yml", ".json")
_PACKAGE_FOLDERS = ("node_modules", "site-packages")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}
_FIRST_KEY = re.compile(r"""^([ \t]*)["']?\w""", re.MULTILINE)


def _raise(error: OSError) -> None:
    raise error


def candidates(folder: Path, exclude: Sequence[str]) -> Iterator[tuple[Path, bool]]:
    """The YAML and JSON files below `folder`, each with whether `exclude` names it."""
    patterns = [pattern.removeprefix("./").rstrip("/") for pattern in exclude]
    patterns += [pattern.removeprefix("**/") for pattern in patterns]

    def is_excluded(path: Path) -> bool:
        inner = path.relative_to(folder)
        names = {
            part
            for each in (inner, *inner.parents[:-1])
            for part in (each.name, each.as_posix(), (folder / each).as_posix())
        }
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)

    for place, folders, files in os.walk(folder, onerror=_raise):
        if place != str(folder) and _ENVIRONMENT_MARKS & {*folders, *files}:
            folders.clear()
            continue
        folders[:] = sorted(
            name for name in folders if name[0] != "." and name not in _PACKAGE_FOLDERS
        )
        for name in sorted(files):
            if name.lower().endswith(_ENDINGS) and (path := Path(place, name)).is_file():
                yield path, bool(patterns) and is_excluded(path)


def _has_top_level_layers(text: str) -> bool:
    """For text that does not parse: a `layers` line as indented as the first key, or one that
    stands directly inside the outermost braces."""
    first = _FIRST_KEY.search(text)
    if re.search(
        rf"""^(?:{first[1] if first else ""})?["']?layers["']?\s*:""",
        text,
        re.IGNORECASE | re.MULTILINE,
    ):
        return True
    depth = 0
    for found in re.finditer(
        r"""[{}]|\blayers["']?\s*:""", text if text.lstrip()[:1] == "{" else ""
    ):
        depth += {"{": 1, "}": -1}.get(found[0], 0)
        if depth == 1 and len(found[0]) > 1:
            return True
    return False


def read_if_spec(path: Path) -> Document | None:
    """None for some other file. One that has a top-level `layers` and does not parse raises."""
    with path.open("rb") as file:
        source = Source(str(path), file.read(MOST_BYTES + 1))
    text = "\n".join(source.lines)
    if "layers" not in text.lower():
        return None
    try:
        document = read_yaml(source)
    except SpecError:
        if _has_top_level_layers(text):
            raise
        return None
    # A bare list opens as a spec when it is named, but in a folder it could be anything.
    return (
        document
        if any(hasattr(key, "span") and folded(key) == "layers" for key in document.root)
        else None
    )
