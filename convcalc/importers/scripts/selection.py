"""The clauses that one name needs."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property

from convcalc.importers.scripts.mentions import (
    attributes_read,
    functions_in,
    mentions,
    model_methods,
)
from convcalc.importers.scripts.survey import Survey
from convcalc.importers.scripts.things import (
    UNBOUND,
    Change,
    Clause,
    Condition,
    Module,
    Thing,
    Things,
    within,
)

_END = 2**62
_DEFINITIONS = ast.FunctionDef | ast.ClassDef | ast.Import | ast.ImportFrom


class Selection:
    def __init__(self, survey: Survey, layers: re.Pattern[str]) -> None:
        """`layers` matches the names of what makes a model or a layer."""
        self.survey = survey
        self.layers = layers
        self._requests: list[Callable[[], None]] = []
        self.settled: set[Thing] = set()
        """What has turned out to be a number or a text, or was never made. A size that was read
        from `env` stays as it is, however a training loop goes on to use `env`."""
        self._start()

    def _start(self) -> None:
        self._settled_before = len(self.settled)
        self.clauses: set[Clause] = set()
        self.changers: set[Clause] = set()
        """Those that are there for what they do to an object, so that they must not fail."""
        self.doubts: dict[Clause, set[tuple[Thing, Condition]]] = defaultdict(set)
        """Clauses that are needed only if an object turns out to meet a condition."""
        self._pending: list[Clause] = []
        self._seen: dict[tuple[Thing, str | None], int] = {}
        self._wanted: set[tuple[Module, str, str | None, int]] = set()
        self._watched: set[tuple[Module, str]] = set()

    def want_name(self, module: Module, name: str) -> None:
        """As it is once the module has run."""
        self._request(lambda: self._want(module, name, None, _END))

    def want_objects(self, things: Things) -> None:
        self._request(lambda: self._read(((thing, None) for thing in things), _END))

    def add(self, clauses: Collection[Clause], *, as_changers: bool = False) -> None:
        self._request(lambda: self.changers.update(clauses if as_changers else ()))
        self._request(lambda: self._pending.extend(clauses))

    def revise_before(self, clauses: Iterable[Clause]) -> None:
        """Selects anew, in case these are there only for what has since been settled. It waits
        for a share of news, so that a long script is not gone through again at every line."""
        has_news = len(self.settled) > self._settled_before * 1.05
        if not (has_news and any(e in self.changers or e in self.doubts for e in clauses)):
            return
        self._start()
        for request in self._requests:
            request()
        self._take_pending()

    def _request(self, request: Callable[[], None]) -> None:
        self._requests.append(request)
        request()
        self._take_pending()

    def _take_pending(self) -> None:
        while self._pending:
            while self._pending:
                if (clause := self._pending.pop()) not in self.clauses:
                    self._take(clause)
            # A function that may never be called must still not find a name half up to date.
            for module, name in [*self._watched]:
                if taken := self.clauses.intersection(module.history.get(name, ())):
                    self._want(module, name, None, min(clause.time for clause in taken) + 1)

    def _take(self, clause: Clause) -> None:
        self.clauses.add(clause)
        self._pending += clause.needs
        self._read(clause.reads, clause.time)
        module = clause.statement.module
        for function, is_likely in functions_in(clause.node):
            for name, attribute in mentions(function):
                if not is_likely:
                    self._watched.add((module, name))
                elif name in ("globals", "eval"):
                    self._want_definitions(module)
                else:
                    self._want(module, name, attribute, clause.time)

    def _want(self, module: Module, name: str, attribute: str | None, since: int) -> None:
        """Every value that the name has from a time on, as a function may be called at any."""
        if (module, name, attribute, since) in self._wanted:
            return
        self._wanted.add((module, name, attribute, since))
        last = module.scope.names.get(name, UNBOUND)
        history = module.history.get(name, [])
        earlier = [clause for clause in history if clause.time < since and since != _END]
        clauses = {*last.clauses, *(clause for clause in history if clause.time >= since)}
        if earlier and not clauses.issuperset(earlier[-1:]):
            statement = earlier[-1].statement
            clauses.update(
                e for e in earlier if e.statement is statement or len(statement.clauses) > 1
            )
        self._pending += clauses or module.stars
        things = last.things.union(*(clause.binds[module, name] for clause in clauses))
        self._read(((thing, attribute) for thing in things), _END)

    def _want_definitions(self, module: Module) -> None:
        """For code that looks a class or a function up by a name that it works out."""
        for name, clauses in list(module.history.items()):
            self._watched.add((module, name))
            if any(isinstance(clause.node, _DEFINITIONS) for clause in clauses):
                self._want(module, name, None, _END)

    def _read(self, reads: Iterable[tuple[Thing, str | None]], time: int) -> None:
        pending = list(reads)
        while pending:
            thing, attribute = read = pending.pop()
            if self._seen.get(read, -1) >= time:
                continue
            self._seen[read] = time
            if module := thing.module:
                if attribute == "__dict__":
                    self._want_definitions(module)
                elif attribute is None:
                    self._watched.update((module, name) for name in module.history)
                elif time == _END:
                    self._want(module, attribute, None, _END)
                continue
            if thing.classes and attribute not in thing.attributes:
                attribute = None  # a property may read any other
            for change in thing.changes:
                if change.time <= time and self._concerns(thing, attribute, change):
                    self._need(change.clause, thing, change.condition)
            if thing in self.settled:
                continue
            pending += self._inner(thing, attribute)
            while thing.whole:
                for change in (each for each in thing.whole.changes if each.time <= time):
                    is_same_part = (
                        None in (thing.name, change.attribute) or thing.name == change.attribute
                    )
                    self._need(
                        change.clause, thing.whole, change.condition if is_same_part else "model"
                    )
                thing = thing.whole

    def _need(self, clause: Clause, thing: Thing, condition: Condition) -> None:
        if clause is thing.clause:
            return  # making it is a matter of the name that it gets
        if condition == "always" or (condition == "model" and thing.comes_from(self.layers)):
            self.changers.add(clause)
            self._pending.append(clause)
        else:
            self.doubts[clause].add((thing, condition))

    def _inner(self, thing: Thing, attribute: str | None) -> Iterator[tuple[Thing, None]]:
        for name, things in thing.attributes.items():
            is_read = attribute in (name, None) or name is None
            if is_read and (attribute or not self._is_bookkeeping(thing, name)):
                yield from ((each, None) for each in things)
        yield from ((each, None) for each in (*thing.held, *thing.classes))

    def _concerns(self, thing: Thing, attribute: str | None, change: Change) -> bool:
        if attribute:
            return change.attribute in (attribute, None)
        return not self._is_bookkeeping(thing, change.attribute)

    def _is_bookkeeping(self, thing: Thing, attribute: str | None) -> bool:
        """Of `self.losses = []` in a model: it holds no layer, and no `forward` reads it."""
        lineage = list(thing.lineage())
        return (
            attribute is not None
            and any("forward" in each.attributes for each in lineage[1:])
            and all(each.library.endswith("Module") for each in lineage if each.library)
            and attribute not in self._read_by_models
            and all(
                each.kind == "literal" or (each.kind == "result" and not _may_be_layer(each))
                for each in within(thing.attributes.get(attribute, ()), through_results=False)
            )
        )

    @cached_property
    def _read_by_models(self) -> set[str]:
        methods = (each for node in self.survey.classes for each in model_methods(node))
        return set().union(*map(attributes_read, methods))


def _may_be_layer(result: Thing) -> bool:
    return not result.maker.startswith(("builtins.", "torch.optim.")) and bool(result.maker)
