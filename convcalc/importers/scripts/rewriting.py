"""A statement as it is run: without its unneeded lines, and able to go on past a stopped write."""

import ast
from collections.abc import Container, Iterator
from copy import copy
from typing import Any, NoReturn, Self

from convcalc.importers.scripts.guard import Stopped
from convcalc.importers.scripts.vocabulary import OPENS_OUTPUT, OUTPUT

STOPPED, EXCUSE, _OPENED = "__stopped__", "__excuse__", "__opened__"
_BODIES = ("body", "orelse", "finalbody")


class Unopened:
    """Stands for a file that was not opened for writing. Using it is stopped in turn."""

    def __init__(self, stop: Stopped) -> None:
        self._stop = stop

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._stop

    def __setitem__(self, key: object, value: object) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass


def rewritten(node: ast.stmt, left_out: Container[ast.stmt]) -> Iterator[ast.stmt]:
    if node in left_out or (isinstance(node, ast.FunctionDef) and node.name == "__del__"):
        return
    node = _with_bodies(node, left_out)
    match node:
        case ast.Expr(call) if OUTPUT.fullmatch(_callee(call)):
            yield _excusing(node, [])
        case ast.Assign(targets, call) if OPENS_OUTPUT.fullmatch(_callee(call)):
            yield _excusing(node, targets)
        case ast.With([first, *rest]) if OPENS_OUTPUT.fullmatch(_callee(first.context_expr)):
            target: list[ast.expr] = [ast.Name(_OPENED, ast.Store())]
            yield _excusing(ast.copy_location(ast.Assign(target, first.context_expr), node), target)
            node.items = [ast.withitem(ast.Name(_OPENED, ast.Load()), first.optional_vars), *rest]
            yield node
        case _:
            yield node


def _with_bodies(node: Any, left_out: Container[ast.stmt]) -> Any:
    if not hasattr(node, "body") and not hasattr(node, "cases"):
        return node
    node = copy(node)
    for name in _BODIES:
        if body := getattr(node, name, None):
            kept = [new for each in body for new in rewritten(each, left_out)]
            setattr(node, name, kept or [ast.copy_location(ast.Pass(), body[0])])
    for name in ("handlers", "cases"):
        if branches := getattr(node, name, None):
            setattr(node, name, [_with_bodies(each, left_out) for each in branches])
    return node


def _callee(node: ast.expr) -> str:
    match node:
        case ast.Call(ast.Name(name) | ast.Attribute(_, name)):
            return name
    return ""


def _excusing(node: ast.stmt, targets: list[ast.expr]) -> ast.stmt:
    excuse = ast.Call(ast.Name(EXCUSE, ast.Load()), [], [])
    handling = ast.Assign(targets, excuse) if targets else ast.Expr(excuse)
    handler = ast.ExceptHandler(ast.Name(STOPPED, ast.Load()), None, [handling])
    return ast.copy_location(ast.Try([node], [handler], [], []), node)
