"""The steps that one name needs."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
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
    Condition,
    Module,
    Step,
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
        self.steps: set[Step] = set()
        self.changers: set[Step] = set()
        """Those that are there for what they do to an object, so that they must not fail."""
        self.doubts: dict[Step, set[tuple[Thing, Condition]]] = defaultdict(set)
        """Steps that are needed only if an object turns out to be a model or an iterator."""
        self._pending: list[Step] = []
        self._seen: dict[tuple[Thing, str | None], int] = {}
        self._wanted: set[tuple[Module, str, str | None, int]] = set()
        self._watched: set[tuple[Module, str]] = set()

    def want_name(self, module: Module, name: str) -> None:
        """As it is once the module has run."""
        self._want(module, name, None, _END)
        self.add([*module.stars] * (name not in module.scope.names))

    def want_objects(self, things: Things) -> None:
        self._read(((thing, None) for thing in things), _END)
        self.add([])

    def add(self, steps: Iterable[Step]) -> None:
        self._pending += steps
        while self._pending:
            while self._pending:
                if (step := self._pending.pop()) not in self.steps:
                    self._take(step)
            # A function that may never be called must still not find a name half up to date.
            for module, name in [*self._watched]:
                if taken := self.steps.intersection(module.history.get(name, ())):
                    self._want(module, name, None, min(step.time for step in taken) + 1)

    def _take(self, step: Step) -> None:
        self.steps.add(step)
        self._pending += step.needs
        self._read(step.reads, step.time)
        module = step.statement.module
        for function, is_likely in functions_in(step.node):
            for name, attribute in mentions(function):
                if not is_likely:
                    self._watched.add((module, name))
                elif name in ("globals", "eval"):
                    self._want_definitions(module)
                else:
                    self._want(module, name, attribute, step.time)

    def _want(self, module: Module, name: str, attribute: str | None, since: int) -> None:
        """Every value that the name has from a time on, as a function may be called at any."""
        if (module, name, attribute, since) in self._wanted:
            return
        self._wanted.add((module, name, attribute, since))
        last = module.scope.names.get(name, UNBOUND)
        history = module.history.get(name, [])
        earlier = [step for step in history if step.time < since and since != _END]
        steps = {*last.steps, *(step for step in history if step.time >= since)}
        if earlier and not steps.issuperset(earlier[-1:]):
            statement = earlier[-1].statement
            steps.update(e for e in earlier if e.statement is statement or len(statement.steps) > 1)
        self._pending += steps or module.stars
        things = last.things.union(*(step.binds[module, name] for step in steps))
        self._read(((thing, attribute) for thing in things), _END)

    def _want_definitions(self, module: Module) -> None:
        """For code that looks a class or a function up by a name that it works out."""
        for name, steps in list(module.history.items()):
            self._watched.add((module, name))
            if any(isinstance(step.node, _DEFINITIONS) for step in steps):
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
            pending += self._inner(thing, attribute)
            for change in thing.changes:
                if change.time <= time and self._concerns(thing, attribute, change):
                    self._need(change.step, thing, change.condition)
            while thing.whole:
                for change in (each for each in thing.whole.changes if each.time <= time):
                    is_same_part = (
                        None in (thing.name, change.attribute) or thing.name == change.attribute
                    )
                    self._need(
                        change.step, thing.whole, change.condition if is_same_part else "model"
                    )
                thing = thing.whole

    def _need(self, step: Step, thing: Thing, condition: Condition) -> None:
        if step is thing.step:
            return  # making it is a matter of the name that it gets
        if condition == "always" or (condition == "model" and thing.comes_from(self.layers)):
            self.changers.add(step)
            self._pending.append(step)
        else:
            self.doubts[step].add((thing, condition))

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
