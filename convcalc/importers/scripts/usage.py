"""What some clauses take from libraries, as far as their text tells."""

import ast
import builtins
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from convcalc.importers.scripts.things import UNBOUND, Clause, Module, union


class Usage(NamedTuple):
    names: set[frozenset[str]]
    """The dotted names that each mention may stand for: several, after more than one `import *`."""
    bases: set[str]
    """Those that classes derive from."""
    attributes: set[str]
    """What is read of anything else."""


def usage_of(clauses: Iterable[Clause]) -> Usage:
    usage = Usage(set(), set(), set())
    for clause in clauses:
        nodes = list(_own_nodes(clause))
        local = _bound_within(nodes)
        within_chains = {each.value for each in nodes if isinstance(each, ast.Attribute)}
        bases = {base for each in nodes if isinstance(each, ast.ClassDef) for base in each.bases}
        for node in nodes:
            if isinstance(node, ast.Name | ast.Attribute):
                meanings = _meanings(node, clause.statement.module, local)
                if isinstance(node, ast.Attribute) and not meanings:
                    usage.attributes.add(node.attr)
                elif meanings and node not in within_chains:
                    usage.names.add(meanings)
                    usage.bases.update(meanings if node in bases else ())
    return usage


def _own_nodes(clause: Clause) -> Iterator[ast.AST]:
    """Without the statements under a header, which are clauses themselves."""
    pending: list[ast.AST] = [clause.node]
    while pending:
        yield (node := pending.pop())
        pending += (e for e in ast.iter_child_nodes(node) if e not in clause.statement.clauses)


def _bound_within(nodes: Iterable[ast.AST]) -> dict[str, str]:
    """Each name with the dotted name that it imports, or with nothing."""
    local: dict[str, str] = {}
    for node in nodes:
        match node:
            case ast.Import(names):
                for each in names:
                    top = each.name.partition(".")[0]
                    local[each.asname or top] = each.name if each.asname else top
            case ast.ImportFrom(origin, names):
                local |= {each.asname or each.name: f"{origin}.{each.name}" for each in names}
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name):
                local.setdefault(name, "")
    return local


def _meanings(node: ast.AST, module: Module, local: dict[str, str]) -> frozenset[str]:
    match node:
        case ast.Attribute(owner, name):
            return frozenset(f"{each}.{name}" for each in _meanings(owner, module, local))
        case ast.Name(name) if name in local:
            return frozenset(filter(None, [local[name]]))
        case ast.Name(name) if name in module.scope.names or hasattr(builtins, name):
            bound = (each.binds[module, name] for each in module.history.get(name, ()))
            things = union(bound) or module.scope.names.get(name, UNBOUND).things
            return frozenset(each.library for each in things if each.library)
        case ast.Name(name):
            return frozenset(f"{getattr(star.node, 'module', '')}.{name}" for star in module.stars)
    return frozenset()
