"""Finding the specs in a folder."""

import glob
import os
from collections import deque
from collections.abc import Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

from convcalc.diagnostics import Source, Span, SpecError, refuse
from convcalc.spec.document import MOST_BYTES, Document
from convcalc.spec.resemblance import could_be_spec, looks_like_spec
from convcalc.spec.yaml_reader import read_yaml

_ENDINGS = (".yaml", ".yml", ".json")
_PACKAGE_FOLDERS = ("node_modules", "site-packages")
_ENVIRONMENT_MARKS = {"pyvenv.cfg", "conda-meta"}


class Found(NamedTuple):
    """A file or folder that a search met."""

    path: Path
    skipped: str = ""
    """Why it is not looked at."""
    error: SpecError | None = None

    def read(self) -> Document | None:
        """None if it is no spec. Raises SpecError for one that cannot be opened or parsed."""
        if self.error:
            raise self.error
        return None if self.skipped else _read_if_spec(self.path)


def expanded(paths: Sequence[str]) -> list[str]:
    """With wildcards filled in, as the shells of Windows leave that to the program."""
    return [
        match
        for path in paths
        for match in ([] if os.path.lexists(path) else sorted(glob.glob(path, recursive=True)))
        or [path]
    ]


def search(folder: Path, exclude: Sequence[str] = ()) -> list[Found]:
    """The YAML and JSON files below `folder`, and the folders that could not or must not be opened."""
    return sorted(_walk(folder, _patterns(exclude)), key=lambda found: found.path.parts)


def unreadable(path: Path, error: OSError) -> SpecError:
    is_dangling = isinstance(error, FileNotFoundError) and path.is_symlink()
    reason = f"it links to {path.readlink()}, which is missing" if is_dangling else error.strerror
    return refuse("unreadable-file", f"cannot read {path}: {reason}", Span(Source(str(path))))


def _patterns(exclude: Sequence[str]) -> set[str]:
    patterns = {each.replace(os.sep, "/").removeprefix("./").rstrip("/") for each in exclude}
    patterns |= {pattern.removeprefix("**/") for pattern in patterns}
    return patterns | {pattern.removesuffix("/**").removesuffix("/*") for pattern in patterns}


def _walk(top: Path, patterns: set[str]) -> Iterator[Found]:
    def is_excluded(path: Path) -> bool:
        names = path.name, path.relative_to(top).as_posix(), path.as_posix()
        return any(fnmatch(name, pattern) for name in names for pattern in patterns)

    # A link back to the folder, or to one around it, would lead in a circle.
    pending, seen = deque([top]), set(top.resolve().parents)
    while pending:
        folder = pending.popleft()
        if (real := folder.resolve()) in seen:
            yield Found(folder, "a link to a folder that is searched, or that holds this one")
            continue
        seen.add(real)
        try:
            names = sorted(os.listdir(folder))
        except OSError as error:
            yield Found(folder, error=unreadable(folder, error))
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
                yield Found(path, "excluded")
            elif is_folder:
                # Links go last, so that a folder that is met twice goes by its own name.
                (pending.append if path.is_symlink() else pending.appendleft)(path)
            elif os.path.isfile(path) or not os.path.exists(path):
                yield Found(path)
            else:
                yield Found(path, "a pipe or a device")


def _read_if_spec(path: Path) -> Document | None:
    try:
        with path.open("rb") as file:
            source = Source(str(path), file.read(MOST_BYTES + 1))
    except OSError as error:
        raise unreadable(path, error) from None
    if not could_be_spec(source):
        return None
    try:
        document = read_yaml(source)
    except SpecError:
        if looks_like_spec(source, None):
            raise
        return None
    return document if looks_like_spec(source, document) else None
