"""Pasted Python, parsed and never run: its places, and the arithmetic in its arguments."""

import ast
import operator
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from convcalc.core.spec.document import Fields, Items, Text
from convcalc.diagnostics import Span, SpecError, refuse
from convcalc.wording import excerpt

Spans = dict[str, Span | None]
"""The place of each argument of a call, and under "" that of the whole call."""

MOST_CHARACTERS = 500_000
_LARGEST = 2**63
_MOST_ITEMS = 64
_OPERATORS: dict[type[ast.AST], Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: operator.pow,
}
# Web pages and word processors put these in place of plain characters.
_PLAIN = str.maketrans("\xa0“”‘’−×", " \"\"''-*")
_MARGIN = re.compile(r"\s*(?:```.*|[%!].*|(?:>>>|\.\.\.|In \[\d*\]:) \s*)?")
AS_A_SCRIPT = "save the code, with its imports, as model.py, and run `convcalc model.py`"


class Snippet:
    """Lines of code, whose indentation is dropped. `starts` has the place of each line's start."""

    def __init__(self, lines: Sequence[str], starts: Sequence[Span | None]) -> None:
        if sum(map(len, lines)) > MOST_CHARACTERS:
            raise refuse("limit", "the pasted code is larger than 500 kB", starts[0])
        plain = [line.translate(_PLAIN) for line in lines]
        self.lines = [_MARGIN.sub("", line, count=1) for line in plain]
        self.starts = [
            start and start._replace(column=start.column + len(whole) - len(line))
            for start, whole, line in zip(starts, plain, self.lines, strict=True)
        ]
        self.constants: dict[str, Any] = {}

    def parse(self) -> list[ast.stmt]:
        try:
            with self.within_depth(), warnings.catch_warnings(action="ignore"):
                return ast.parse("\n".join(self.lines)).body
        except (SyntaxError, ValueError) as error:
            line, column = getattr(error, "lineno", 1) or 1, getattr(error, "offset", 1) or 1
            span = self.place(min(line, len(self.lines)), column - 1, 1)
            problem = getattr(error, "msg", error)
            raise refuse("bad-value", f"this is not valid Python: {problem}", span) from None

    @contextmanager
    def within_depth(self) -> Iterator[None]:
        try:
            yield
        except (RecursionError, MemoryError):
            raise refuse("limit", "the pasted code is nested too deeply", self.starts[0]) from None

    def place(self, line: int, offset: int, length: int) -> Span | None:
        start = self.starts[line - 1]
        return start and start._replace(column=start.column + offset, length=length)

    def span(self, node: ast.expr | ast.stmt) -> Span | None:
        on_one_line = node.end_lineno == node.lineno
        end = node.end_col_offset if on_one_line else len(self.lines[node.lineno - 1])
        return self.place(node.lineno, node.col_offset, (end or 0) - node.col_offset)

    def needs_running(self, node: ast.expr | ast.stmt, what: str = "") -> SpecError:
        what = what or f"`{excerpt(ast.unparse(node), 60)}`"
        message = f"pasted code is never run, and {what} cannot be read without running it"
        return refuse("unsupported-operation", message, self.span(node), AS_A_SCRIPT)

    def value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value=int() | float() as number):
                return self._bounded(number, node)
            case ast.Constant(value=str() | None):
                return node.value
            case ast.Name(id=name) if name in self.constants:
                return self.constants[name]
            case ast.Name(id=name):
                message = f"`{excerpt(name)}` has no value here, as pasted code is never run"
                advice = f"write its value in place of `{excerpt(name)}`"
                raise refuse("unknown-argument", message, self.span(node), advice)
            case ast.Tuple(elts=parts) | ast.List(elts=parts):
                return self._bounded(tuple(map(self.value, parts)), node)
            case ast.UnaryOp(op=ast.USub()):
                return self._computed(operator.sub, 0, self.value(node.operand), node)
            case ast.BinOp(op=sign) if type(sign) in _OPERATORS:
                left, right = self.value(node.left), self.value(node.right)
                return self._computed(_OPERATORS[type(sign)], left, right, node)
        raise self.needs_running(node)

    def _computed(self, work: Callable[..., Any], left: Any, right: Any, node: ast.expr) -> Any:
        are_numbers = isinstance(left, int | float) and isinstance(right, int | float)
        joins_tuples = work is operator.add and type(left) is type(right) is tuple
        if not (are_numbers or joins_tuples):
            raise self.needs_running(node)
        if work is operator.pow and abs(right) > 64:
            raise self._too_large(node)
        try:
            return self._bounded(work(left, right), node)
        except OverflowError:
            raise self._too_large(node) from None
        except ZeroDivisionError:
            raise refuse("bad-value", "this divides by zero", self.span(node)) from None

    def _bounded(self, value: Any, node: ast.expr) -> Any:
        if _count(value) > _MOST_ITEMS if isinstance(value, tuple) else abs(value) > _LARGEST:
            raise self._too_large(node)
        return value

    def _too_large(self, node: ast.expr) -> SpecError:
        return refuse("limit", "this value is too large for a layer", self.span(node))


def _count(value: Any) -> int:
    return 1 + sum(map(_count, value)) if isinstance(value, tuple) else 1


def as_typed(value: Any, span: Span | None) -> Any:
    """Return a Python value as a spec would hold it."""
    if isinstance(value, dict):
        return Fields.at({key: as_typed(item, span) for key, item in value.items()}, span)
    if isinstance(value, tuple | list):
        return Items.at([as_typed(item, span) for item in value], span)
    return None if value is None else Text.at(str(value), span)


def input_keys(shape: Sequence[Any]) -> dict[str, Any]:
    """Return an input's keys. A framework's shape has all its axes, so (28, 28) gets no channel."""
    dims = {"dims": len(shape) - 1} if 2 <= len(shape) <= 4 else {}
    # An open first size must not pass for the batch axis.
    return {"shape": [None, *shape] if shape and shape[0] is None else shape, **dims}


def dotted_name(node: ast.expr) -> str:
    """Return a name such as `tf.keras.layers.Dense`, or "" if `node` is more than a name."""
    if isinstance(node, ast.Attribute):
        return (owner := dotted_name(node.value)) and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else ""
