"""The classes and functions of a script that make a model, for when it builds none itself."""

import ast
from typing import Any

from convcalc.importers.scripts.parse import syntax
from convcalc.importers.scripts.parse.syntax import last_name, walk
from convcalc.importers.scripts.select import known
from convcalc.importers.scripts.select.program import Program


def outermost_definitions(program: Program) -> dict[str, Any]:
    """Return those that no other one uses. If the script has none, the imported ones count."""
    body = program.body(program.entry)
    own = (each for each in body if isinstance(each, syntax.DEFINITIONS))
    found = {each.name: each for each in own if program.makes(known.MODELS, each)}
    others = (e for name in syntax.bound_names(*body) for e in program.definitions.get(name, ()))
    found = found or {each.name: each for each in others if program.makes(known.LAYERS, each)}
    found = {name: each for name, each in found.items() if not _only_picks(each, found)}
    parts = parts_of(program, [*found.values()], with_bases=True)
    return {name: each for name, each in found.items() if name not in parts}


def _only_picks(function: Any, models: dict[str, Any]) -> bool:
    """Return whether a function must be told which of the file's models to return."""
    if isinstance(function, ast.ClassDef) or len(function.args.args) == len(function.args.defaults):
        return False
    returns = (e for e in syntax.own_nodes(*function.body) if isinstance(e, ast.Return) and e.value)
    called = {last_name(each.value) for each in returns}  # type: ignore[arg-type]
    return len(called) > 1 and called.issubset(models)


def parts_of(program: Program, wholes: list[Any], *, with_bases: bool) -> set[str]:
    """Return the names of the other definitions that these mention, directly or in turn."""
    parts: set[str] = set()
    for whole in (pending := [*wholes]):
        roots = [whole] if with_bases or whole.name in parts else whole.body
        names = {e.id for root in roots for e in walk(root) if isinstance(e, ast.Name)}
        for name in names - parts - {whole.name}:
            pending += program.definitions.get(name, ())
            parts.add(name)
    return parts


def is_built_unseen(program: Program, name: str) -> bool:
    """Return whether a line that never ran keeps an instance, which it gives arguments."""
    values = (value for each in program.assigned.values() for value in each.values())
    calls = (each for value in values for each in walk(value) if isinstance(each, ast.Call))
    return any(last_name(each) == name and (each.args or each.keywords) for each in calls)
