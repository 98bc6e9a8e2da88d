"""A script or a notebook as syntax trees."""

import ast
import json
import linecache
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from convcalc.diagnostics import Source, Span, refuse

# These magics run the Python that follows them, so leaving that out could change the model.
_RUNS_CELL = re.compile(r"%%(time|capture|prun)\b")
_RUNS_LINE = re.compile(r"%time\s+")
_MAGIC = re.compile(r"(\s*)(?:[%!?]|(?:pip|conda|cd|ls)\s|[\w.]+\?\??\s*$)")
_ASSIGNED_MAGIC = re.compile(r"(\s*[\w, ]+=\s*)[%!]")
_DEFINES = re.compile(r"^(?:(?:class|def)\s+(\w+)|(\w+)(?:\S*\s*=|\.add\())", re.MULTILINE)


class Cell(NamedTuple):
    """A whole script, or one cell of a notebook."""

    file: str
    """The name that its code is compiled under."""
    body: list[ast.stmt]
    error: SyntaxError | None = None
    """Why it does not parse. `body` then only binds the names that it seems to define."""


def read_cells(path: Path) -> Iterator[Cell]:
    if path.suffix.lower() != ".ipynb":
        yield Cell(str(path), ast.parse(path.read_bytes(), str(path)).body)
        return
    for number, text in _code_cells(path):
        file = f"{path}:cell {number}"
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
        try:
            yield Cell(file, _without_magics(text, file))
        except SyntaxError as error:
            names = filter(str.isidentifier, map("".join, _DEFINES.findall(text)))
            targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
            binding = ast.Assign(targets, ast.Constant(None), lineno=error.lineno or 1)
            yield Cell(file, [ast.fix_missing_locations(binding)], error)


def _code_cells(path: Path) -> list[tuple[int, str]]:
    """Each with its number among all the cells, as editors count them."""
    try:
        cells = json.loads(path.read_bytes())["cells"]
        return [
            (number, "".join(cell["source"]).replace("\r\n", "\n"))
            for number, cell in enumerate(cells, 1)
            if cell["cell_type"] == "code"
        ]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it has no list of `cells`"
        message = f"the file is not a Jupyter notebook of format 4: {cause}"
        advice = "open it in Jupyter and save it again"
        raise refuse("bad-model", message, Span(Source(path.name)), advice) from None


def _without_magics(text: str, file: str) -> list[ast.stmt]:
    """Only lines that Python trips over are taken for magics, as `%` is an operator too."""
    if text.lstrip().startswith("%%") and not _RUNS_CELL.match(text.lstrip()):
        return []
    lines = text.split("\n")
    while True:
        try:
            return ast.parse("\n".join(lines), file).body
        except SyntaxError as error:
            # An apostrophe in a later shell line is reported before the first magic is.
            at = min(error.lineno or 1, len(lines)) - 1
            if (python := _as_python(lines[at])) is None:
                raise
            while lines[at].endswith("\\") and at + 1 < len(lines):
                lines[at], python, at = python, "", at + 1
            lines[at] = python


def _as_python(line: str) -> str | None:
    if _RUNS_LINE.search(line):
        return _RUNS_LINE.sub("", line)
    if assigned := _ASSIGNED_MAGIC.match(line):
        return f"{assigned[1]}get_ipython()"
    magic = _MAGIC.match(line)
    return magic and f"{magic[1]}pass"
