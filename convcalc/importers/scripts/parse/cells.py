"""A script or a notebook as syntax trees."""

import ast
import json
import linecache
import re
import warnings
from collections.abc import Iterator
from importlib.util import decode_source
from itertools import count
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

from convcalc.diagnostics import Source, Span, refuse
from convcalc.importers.scripts.places import own_files_read
from convcalc.wording import byte_size

RUN, WRITE = "__run__", "__write__"
_MOST_CODE = 4 * 2**20
_MOST_LINES = 50_000
_MOST_TOKENS = 400_000  # Python's parser takes hundreds of bytes for each
_MOST_NOTEBOOK = 200 * 2**20
_MOST_VALUES = 3_000_000
_MOST_REPARSED = 200_000
"""Once so many characters were parsed in vain, whatever looks like a magic is one."""
_TOKEN = re.compile(r"\w+|\S")
# One emoji would make the text of the pictures take four times their size.
_PICTURE = re.compile(rb'"image/(?:png|jpeg|gif)": *"[^"]*+"')

# These magics run the Python that follows them, so leaving that out could change the model.
_RUNS_CELL = re.compile(r"%%(time|capture|prun)\b")
_RUNS_LINE = re.compile(r"%time\s+")
_WRITES_FILE = re.compile(r"\s*%%(?:write)?file +(-a +|--append +)?(.+)\n?")
_ACTS = re.compile(r"(\s*)%?(cd|env|set_env|run) +(?:-\w +)*(.+)")
_QUOTES = "'\" "
_MAGIC = re.compile(r"(\s*)(?:[%!?]|(?:pip|conda|cd|ls)\s|[\w.]+\?\??\s*$)")
_ASSIGNED_MAGIC = re.compile(r"([\w,\s]++=\s*)[%!]")
_DEFINES = re.compile(r"^(?:(?:class|def)\s+(\w+)|(\w++)(?:[^\s=]*+ *+=|\.add\())", re.MULTILINE)


class Cell(NamedTuple):
    """A whole script, or one cell of a notebook."""

    file: str
    """The name that its code is compiled under."""
    body: list[ast.stmt]
    error: SyntaxError | None = None
    """Why it does not parse. `body` then only binds the names that it seems to define."""


def read_cells(path: Path, text: str | None = None) -> Iterator[Cell]:
    """Return a file's cells. `text` stands in for a script that is not on disk."""
    if path.suffix.lower() != ".ipynb":
        if text is None:
            text = _script_text(path)
        else:
            _remember(str(path), text)
        _check_size(text, path)
        # Colab leaves the shell lines in a notebook that it exports as a script.
        yield Cell(str(path), _without_magics(text, str(path)))
        return
    cells = _code_cells(path)
    _check_size("\n".join(cells.values()), path)
    for number, text in cells.items():
        file = f"{path}:cell {number}"
        _remember(file, text := dedent(text))  # IPython dedents it too
        if writes := _WRITES_FILE.match(text):
            text = f"{WRITE}({writes[2].strip(_QUOTES)!r}, {text[writes.end() :]!r}, {bool(writes[1])})"
        try:
            is_python = not text.lstrip().startswith("%%") or _RUNS_CELL.match(text.lstrip())
            yield Cell(file, _without_magics(text, file) if is_python else [])
        except SyntaxError as error:
            names = filter(str.isidentifier, map("".join, _DEFINES.findall(text)))
            targets: list[ast.expr] = [ast.Name(name, ast.Store()) for name in names]
            binding = ast.Assign(targets, ast.Constant(None), lineno=error.lineno or 1)
            yield Cell(file, [ast.fix_missing_locations(binding)], error)


def _whole(path: Path) -> Span:
    return Span(Source(path.name))


def _bytes(path: Path, most: int) -> bytes:
    if path.stat().st_size > most:
        raise refuse("limit", f"the file is larger than {byte_size(most)}", _whole(path))
    own_files_read.add(path)
    return path.read_bytes()


def _check_size(code: str, path: Path) -> None:
    is_too_long = len(code) > _MOST_CODE or code.count("\n") > _MOST_LINES
    if is_too_long or sum(1 for _ in _TOKEN.finditer(code)) > _MOST_TOKENS:
        most = (
            f"{byte_size(_MOST_CODE)}, {_MOST_LINES:,} lines, or {_MOST_TOKENS:,} words and signs"
        )
        raise refuse("limit", f"the file has more code than convcalc reads: {most}", _whole(path))


def _remember(file: str, text: str) -> None:
    """Keep text that is on no disk, so that diagnostics can quote its lines."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file


def _script_text(path: Path) -> str:
    try:
        return decode_source(_bytes(path, _MOST_CODE))
    except (SyntaxError, UnicodeError) as error:
        message = f"Python cannot read the file's encoding ({error})"
        raise refuse("bad-model", message, _whole(path), "save it as UTF-8") from None


def _code_cells(path: Path) -> dict[int, str]:
    """Return the code cells by their numbers among all the cells, as editors count them."""
    data = _PICTURE.sub(b'"":0', _bytes(path, _MOST_NOTEBOOK))
    if data.count(b",") + data.count(b"[") + data.count(b"{") > _MOST_VALUES:
        message = f"the notebook holds more than {_MOST_VALUES:,} values"
        raise refuse("limit", message, _whole(path), "clear its outputs")
    try:
        cells = enumerate(json.loads(data)["cells"], 1)
        code = [(n, "".join(cell["source"])) for n, cell in cells if cell["cell_type"] == "code"]
        return {n: text.replace("\r\n", "\n").encode(errors="replace").decode() for n, text in code}
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        cause = error if isinstance(error, ValueError) else "it has no list of `cells`"
        message = f"the file is not a Jupyter notebook of format 4: {cause}"
        advice = "open it in Jupyter and save it again"
        raise refuse("bad-model", message, _whole(path), advice) from None


def _without_magics(text: str, file: str) -> list[ast.stmt]:
    """Only lines that Python trips over are taken for magics, as `%` is an operator too."""
    lines = text.split("\n")
    for attempt in count(1):
        try:
            with warnings.catch_warnings(action="ignore"):  # such as for "C:\data"
                return ast.parse("\n".join(lines), file).body
        except MemoryError:
            raise RecursionError from None  # the parser's word for too deep a nesting
        except (SyntaxError, ValueError) as failure:
            error = failure if isinstance(failure, SyntaxError) else SyntaxError(str(failure))
        # An apostrophe in a later shell line is reported before the first magic is.
        at = min(error.lineno or 1, len(lines)) - 1
        if (python := _as_python(lines[at])) is None:
            break
        while lines[at].endswith("\\") and at + 1 < len(lines):
            lines[at], python, at = python, "", at + 1
        lines[at] = python
        if attempt * len(text) > _MOST_REPARSED:
            lines = [_as_python(line) or line for line in lines]
    raise error


def _as_python(line: str) -> str | None:
    if _RUNS_LINE.search(line):
        return _RUNS_LINE.sub("", line)
    if acts := _ACTS.match(line):
        return acts[1] + _acting(acts[2], acts[3].strip())
    if assigned := _ASSIGNED_MAGIC.match(line):
        return f"{assigned[1]}get_ipython()"
    magic = _MAGIC.match(line)
    return magic and f"{magic[1]}pass"


def _acting(magic: str, argument: str) -> str:
    """Return the Python for `%cd`, `%env` or `%run`. The last is an import that `program` knows."""
    if magic == "run":
        return f"from {RUN}{argument.encode().hex()} import *"
    argument = re.sub(r"\$\{?(\w+)\}?", r"{\1}", argument)
    prefix = "f" if re.search(r"\{\w+\}", argument) else ""
    if magic == "cd":
        return f"import os as __os__; __os__.chdir({prefix}{argument.strip(_QUOTES)!r})"
    name, *value = re.split(r"\s*=\s*|\s+", argument, maxsplit=1)
    if not value:
        return "pass"  # it only shows the variable
    return f"import os as __os__; __os__.environ[{name!r}] = {prefix}{value[0]!r}"
