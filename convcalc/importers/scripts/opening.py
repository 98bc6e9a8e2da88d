"""A script with the body of `main()` in place of its call, so that what it builds has a name."""

import ast
from collections.abc import Iterator
from copy import copy

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef | ast.Lambda


def with_main_opened(script: list[ast.stmt]) -> list[ast.stmt]:
    """`script` itself, unless the result surely does the same."""
    functions = {node.name: node for node in script if isinstance(node, ast.FunctionDef)}
    # `main` is whatever the last line calls, be that under `if __name__ == "__main__":` or not.
    guard = script[-1] if script and isinstance(script[-1], ast.If) else None
    *before, last = guard.body if guard else script or [ast.Pass()]
    match last:
        case ast.Expr(ast.Call(ast.Name(name)) as call) if name in functions:
            body = _in_place(functions[name], call, {*_bound_in(script), *_declared(script)})
        case _:
            return script
    if body is None:
        return script
    if not guard:
        return [*before, *body]
    guard = copy(guard)
    guard.body = [*before, *body]
    return [*script[:-1], guard]


def _in_place(main: ast.FunctionDef, call: ast.Call, taken: set[str]) -> list[ast.stmt] | None:
    parameters = [each.arg for each in ast.walk(main.args) if isinstance(each, ast.arg)]
    is_plain = len(parameters) == len(main.args.args) == len(call.args) and not call.keywords
    if main.decorator_list or not is_plain or any(isinstance(e, ast.Starred) for e in call.args):
        return None
    body: list[ast.stmt] = [
        ast.copy_location(ast.Assign([ast.Name(name, ast.Store())], value), call)
        for name, value in zip(parameters, call.args, strict=True)
        if ast.unparse(value) != name
    ]
    body += main.body[:-1] if isinstance(main.body[-1], ast.Return) else main.body
    shared = [node for node in _own(body) if isinstance(node, ast.Global)]
    # A local would hide a name that the model's class may read.
    hides = taken & {*_bound_in(body)} - {name for node in shared for name in node.names}
    leaves = any(isinstance(node, ast.Return | ast.Yield | ast.YieldFrom) for node in _own(body))
    return None if hides or leaves else [node for node in body if node not in shared]


def _declared(script: list[ast.stmt]) -> Iterator[str]:
    """The names that some function sets outside itself."""
    for node in ast.walk(ast.Module(script, [])):
        if isinstance(node, ast.Global | ast.Nonlocal):
            yield from node.names


def _own(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """The nodes that are not within a function or a class of their own."""
    pending: list[ast.AST] = [*body]
    for node in pending:
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def _bound_in(body: list[ast.stmt]) -> Iterator[str]:
    for node in _own(body):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                yield name
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0]
