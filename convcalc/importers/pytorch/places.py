"""Where in the user's code something happens."""

import os
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from convcalc.diagnostics import Source, Span

_LIBRARIES = tuple(
    os.path.join(folder, "")
    for folder in (sysconfig.get_path("stdlib"), Path(torch.__file__).parent.parent)
)
_OURS = os.path.join(Path(__file__).parent, "")
_HIDDEN = (os.path.join(Path(torch.__file__).parent, ""), _OURS, "<")
_ENTRIES = {f"{__package__}.loading", f"{__package__}.reading"}


class Place(NamedTuple):
    """Columns count bytes from 0, as Python's do. Without an end, it runs to the line's."""

    file: str
    line: int
    start: int = 0
    end: int | None = None


def _is_library(code: CodeType) -> bool:
    return code.co_filename.startswith(_LIBRARIES)


def is_stock(module: torch.nn.Module) -> bool:
    """Whether its `forward` is a library's, so that the user's only line is where it was made."""
    code = getattr(module.forward, "__code__", None)
    return code is None or _is_library(code)


def callers(frame: FrameType | None) -> Iterator[tuple[CodeType, int]]:
    """The calls that led to `frame`, innermost first, as far back as our own code."""
    while frame and frame.f_globals.get("__name__") not in _ENTRIES:
        yield frame.f_code, frame.f_lasti
        frame = frame.f_back


class Places:
    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._positions: dict[tuple[str, CodeType], list[tuple[int | None, ...]]] = {}

    def here(self) -> Place | None:
        return self.among(callers(sys._getframe(1)))

    def among(self, calls: Iterable[tuple[CodeType, int]]) -> Place | None:
        """The innermost call in the user's own code, or else in a library of models."""
        shown = [call for call in calls if not call[0].co_filename.startswith(_HIDDEN)]
        if not shown:
            return None
        code, instruction = next((call for call in shown if not _is_library(call[0])), shown[0])
        key = code.co_filename, code
        if key not in self._positions:
            self._positions[key] = list(code.co_positions())
        line, last_line, start, end = self._positions[key][instruction // 2]
        return Place(code.co_filename, line or 0, start or 0, end if last_line == line else None)

    def span(self, place: Place | None) -> Span | None:
        if place is None:
            return None
        source = self._source(place.file)
        if not 0 < place.line <= len(source.lines):
            return Span(source, place.line)
        line = source.lines[place.line - 1].encode()
        before = line[: place.start].decode(errors="replace")
        marked = line[place.start : place.end].decode(errors="replace")
        return Span(source, place.line, len(before) + 1, len(marked))

    def _source(self, file: str) -> Source:
        if file not in self._sources:
            path, data = Path(file), b""
            with suppress(OSError):
                data = path.read_bytes()
            with suppress(ValueError):
                path = path.relative_to(Path.cwd())
            self._sources[file] = Source(str(path), data)
        return self._sources[file]
