"""Which model a file means, when no name is given."""

import ast
import re
import shlex

from convcalc.diagnostics import UsageError
from convcalc.importers.scripts.calls import Arguments
from convcalc.importers.scripts.mentions import functions_in, mentions
from convcalc.importers.scripts.survey import Survey
from convcalc.importers.scripts.things import UNBOUND, Clause, Thing, Things, union, within
from convcalc.wording import listed

_LOSS = re.compile(r"Loss|Criterion", re.IGNORECASE)


def outermost_models(survey: Survey, layers: re.Pattern[str], models: re.Pattern[str]) -> list[str]:
    """`layers` and `models` match the library's classes and functions that make one."""
    found = {
        name: things
        for name, binding in list(survey.entry.scope.names.items())
        if not _is_bound_by(survey, name, ast.For)
        and (things := frozenset(e for e in binding.things if _is_model(survey, e, layers)))
    }
    own = {name: things for name, things in found.items() if _is_whole(survey, things, models)}
    imported = {name for name in found if _is_bound_by(survey, name, ast.Import, ast.ImportFrom)}
    found = own or {name: found[name] for name in found if name not in imported} or found
    inside = {
        name: _parts(survey, things) | _earlier_parts(survey, name)
        for name, things in found.items()
    }

    def is_within(name: str, other: str) -> bool:
        things = found[name]
        if things & found[other]:  # two names for one model
            return list(found).index(other) < list(found).index(name)
        # An instance of a class that another class is built from only tries that part out.
        classes = {base for each in things if not each.code for base in each.classes}
        is_class = all(isinstance(each.code, ast.ClassDef) for each in found[other])
        return bool(things & inside[other] or (is_class and classes & inside[other]))

    return [
        name for name in found if not any(is_within(name, each) for each in found if each != name)
    ]


def stands_for_model(survey: Survey, name: str, layers: re.Pattern[str]) -> bool:
    things = survey.entry.scope.names.get(name, UNBOUND).things
    return any(_is_model(survey, each, layers) for each in things)


def only_model(names: list[str], file: str) -> str:
    if not names:
        raise UsageError(f"found no model in {file}; name its class or function, as in {file}:Net")
    if len(names) > 1:
        example = shlex.quote(f"{file}:{names[-1]}")
        raise UsageError(
            f"{file} has several models, {listed(names, most=30)}; name one, as in {example}"
        )
    return names[0]


def _is_bound_by(survey: Survey, name: str, *kinds: type[ast.stmt]) -> bool:
    return all(isinstance(each.node, kinds) for each in survey.entry.scope.names[name].clauses)


def _earlier_parts(survey: Survey, name: str) -> set[Thing]:
    """The layers of the models that a name has stood for: a notebook often builds its model anew."""
    earlier = union(each.binds[survey.entry, name] for each in survey.entry.history.get(name, ()))
    return {each for each in within(earlier) - earlier if not each.code}


def _is_whole(survey: Survey, things: Things, models: re.Pattern[str]) -> bool:
    """Whether this file makes it, and it is more than one of a library's layers."""
    return any(
        each.clause
        and each.clause.statement.module is survey.entry
        and any(
            part.classes or models.search(part.maker)
            for part in within(_products(survey, each), through_results=False)
        )
        for each in things
    )


def _products(survey: Survey, thing: Thing) -> Things:
    """What a function returns; anything else stands for itself."""
    if not isinstance(thing.code, ast.FunctionDef | ast.Lambda) or not thing.clause:
        return frozenset({thing})
    # A clause that nothing selects, and a time after all others, keep this call out of the program.
    clause = survey.objects.clause = Clause(thing.clause.node, thing.clause.statement)
    survey.expressions.results = {}
    made = survey.expressions.call_each(frozenset({thing}), Arguments(None, ()))
    return frozenset(each for each in made if each.clause is clause and not each.code)


def _is_model(survey: Survey, thing: Thing, layers: re.Pattern[str]) -> bool:
    return any(
        not each.library and each.comes_from(layers) and not each.comes_from(_LOSS)
        for each in _products(survey, thing)
    )


def _parts(survey: Survey, things: Things) -> set[Thing]:
    """What these hold, and the definitions that their code or their making mentions."""
    parts = {inner for thing in things for inner in within(thing.inner())}
    clauses = {each.clause for each in things if each.clause}
    definitions = (thing for clause in clauses for thing, _ in clause.reads if thing.code)
    pending = [*things, *parts, *definitions]
    while pending:
        thing = pending.pop()
        parts.add(thing)
        for function, _ in functions_in(thing.code) if thing.code and thing.clause else ():
            names = thing.clause.statement.module.scope.names if thing.clause else {}
            for name, _ in mentions(function):
                used = names[name].things if name in names else ()
                pending += (each for each in used if each not in parts and each not in pending)
    return parts - things
