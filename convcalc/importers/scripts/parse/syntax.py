"""Questions about syntax trees."""

import ast
from functools import lru_cache
from typing import Any

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
DEFINITIONS = FUNCTIONS | ast.ClassDef
_SCOPES = DEFINITIONS | ast.Lambda | ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
Path = tuple[str, ...]


def blocks(node: Any) -> list[list[ast.stmt]]:
    """Return the lists of statements under a statement's header."""
    branches = [each.body for each in getattr(node, "handlers", getattr(node, "cases", []))]
    body, *endings = (getattr(node, name, []) for name in ("body", "orelse", "finalbody"))
    return [each for each in (body, *branches, *endings) if each]


def path_of(node: ast.AST) -> Path:
    """Return `a.b["c"][0]` as ("a", "b", "c", ""), where "" is a part that is not spelled out."""
    match node:
        case ast.Attribute(owner, "__dict__") | ast.Call(ast.Name("vars"), [owner]):
            return path_of(owner)
        case ast.Attribute(owner, key) | ast.Subscript(owner, ast.Constant(str(key))):
            return *path_of(owner), key
        case ast.Subscript(owner):
            return *path_of(owner), ""
    return (getattr(node, "id", ""),)


def last_name(node: ast.AST) -> str:
    """Return `c` for `a.b.c`, and for a call of it."""
    return path_of(node.func if isinstance(node, ast.Call) else node)[-1]


def targets_of(node: ast.AST) -> list[ast.expr]:
    """Return what an assignment, a loop or a `with` assigns to."""
    items = [each.optional_vars for each in getattr(node, "items", ())]
    return [*filter(None, [*getattr(node, "targets", ()), getattr(node, "target", None), *items])]


def arguments_of(call: ast.Call) -> dict[int | str, ast.expr]:
    """Return a call's arguments by position or keyword. The key of an unpacked one is `*`."""
    given: dict[int | str, ast.expr] = {each.arg or "**": each.value for each in call.keywords}
    for at, each in enumerate(call.args):
        given |= {"*" * (at + 1): each.value} if isinstance(each, ast.Starred) else {at: each}
    return given


def parameters_of(function: Any) -> list[str]:
    return [each.arg for each in walk(function.args) if isinstance(each, ast.arg)]


@lru_cache(2**16)
def walk(root: ast.AST, ends: Any = ()) -> list[ast.AST]:
    """Return a node and those in it, but none within a node of the classes `ends`."""
    for node in (nodes := [root]):
        parts = () if isinstance(node, ends) else ast.iter_child_nodes(node)
        nodes += (each for each in parts if not isinstance(each, ast.expr_context))
    return nodes


def own_nodes(*roots: ast.AST) -> list[ast.AST]:
    """Return some nodes and those in them, apart from what lies within a scope of its own."""
    return [each for root in roots for each in walk(root, _SCOPES)]


def bound_names(*roots: ast.AST) -> list[str]:
    names = []
    for node in own_nodes(*roots):
        match node:
            case ast.Name(name, ast.Store()) | ast.FunctionDef(name) | ast.ClassDef(name):
                names.append(name)
            case ast.alias(name, other):
                names.append(other or name.partition(".")[0])
    return [*dict.fromkeys(names)]


def outer_names(*body: ast.AST) -> set[str]:
    """Return the names that a function's body declares `global` or `nonlocal`."""
    declarations = (e for e in own_nodes(*body) if isinstance(e, ast.Global | ast.Nonlocal))
    return {name for each in declarations for name in each.names}


def is_main_block(node: ast.stmt) -> bool:
    tests = "__name__ == '__main__'", "'__main__' == __name__"
    return isinstance(node, ast.If) and ast.unparse(node.test) in tests
