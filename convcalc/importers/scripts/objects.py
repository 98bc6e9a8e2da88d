"""What reading, storing and changing do to the survey's objects."""

from collections.abc import Iterable
from typing import Any

from convcalc.importers.scripts import vocabulary
from convcalc.importers.scripts.things import (
    CONSTANT,
    CONSTANTS,
    NOTHING,
    Change,
    Clause,
    Condition,
    Thing,
    Things,
    union,
    within,
)


class Objects:
    """Everything is put down to `clause`, the top-level clause that is being surveyed."""

    clause: Clause

    def __init__(self, *, obeys_main: bool) -> None:
        self.obeys_main = obeys_main
        """Whether code under `__main__` may change what was made outside it."""
        self.time = 0
        self.environment: set[Clause] = set()
        """Clauses that bear on everything after them, such as `sys.path.append`."""
        self._libraries: dict[str, Thing] = {}

    def new(self, held: Iterable[Thing] = (), **facts: Any) -> Things:
        return frozenset({Thing(self.clause, set(held), **facts)})

    def literal(self, items: Things) -> Things:
        """A list, or another collection, of these."""
        return self.new(kind="literal", attributes={None: items})

    def row(self, items: Iterable[Things]) -> Things:
        """A tuple, whose items stay apart when it is unpacked."""
        return self.new(
            kind="literal", attributes={f"at {at}": each for at, each in enumerate(items)}
        )

    def library(self, name: str) -> Things:
        if name not in self._libraries:
            top = name.partition(".")[0]
            self._libraries[name] = Thing(library=name)
            if top != name:
                self._libraries[name].held |= self.library(top)
        return frozenset({self._libraries[name]})

    def read(self, things: Things, attribute: str | None = None) -> None:
        self.clause.reads.update((thing, attribute) for thing in things)

    def namespace(self, things: Things) -> Things:
        """Their `__dict__`, whose items are their attributes."""
        self.read(frozenset(each for each in things if each.module), "__dict__")
        return things

    def parts(self, things: Things, name: str | None = None) -> Things:
        """An attribute or an item of each. Without a name, any of them."""
        return union(self._part(thing, name) for thing in things)

    def _part(self, thing: Thing, name: str | None) -> Things:
        if thing is CONSTANT or thing.module:
            return CONSTANTS
        if thing.library:
            return self.library(f"{thing.library}.{name}") if name else frozenset({thing})
        known = union(each.attributes.get(name, NOTHING) for each in thing.lineage())
        if thing.kind == "literal":
            anywhere = thing.attributes.get(None, NOTHING)
            return known | anywhere if known and name else union(thing.attributes.values())
        if name and known:
            return known
        if not any(each.whole is thing for each in known):
            kind = "result" if thing.kind == "result" else "object"
            known |= self.new(whole=thing, name=name, kind=kind)
            thing.attributes[name] = known
        return known

    def store(self, things: Things, name: str | None, value: Things) -> None:
        for thing in things - CONSTANTS:
            if not thing.library:
                thing.attributes[name] = thing.attributes.get(name, NOTHING) | value
        self.change(things, name)
        wholes = {thing.outermost for thing in things}
        if name == "trainable":  # Keras passes it on to layers, which other models may hold too
            self._spread(wholes, name)
        elif name == "requires_grad":  # of a parameter in an optimizer's `param_groups`
            self._spread((each for each in wholes if ".optim" in each.maker), None)

    def _spread(self, things: Iterable[Thing], name: str | None) -> None:
        """Changes the models and layers that these were made from."""
        for each in within(things) - {CONSTANT}:
            if not (each.library or each.code or each.module or each.kind in ("result", "literal")):
                self._record(each, name, "model")

    def change(
        self,
        things: Things,
        attribute: str | None = None,
        condition: Condition = "always",
        *,
        is_deep: bool = False,
    ) -> None:
        """A deep change may also reach the models that a thing holds."""
        for thing in things - CONSTANTS:
            if thing.library:
                self._change_library(thing, attribute, condition)
                continue
            self._record(thing, attribute, condition)
            reaches_inside = is_deep or bool(thing.whole) or thing.kind == "unknown"
            may_be_any_layer = is_deep
            while thing.whole:
                may_be_any_layer |= thing.name is None  # as one of `model.parameters()` is
                self._record(thing.whole, thing.name, condition)
                thing = thing.whole
            if reaches_inside and thing.kind != "result":
                inside = thing.inner() if may_be_any_layer else thing.held
                reached = within([*inside], through_results=False) - {thing, CONSTANT}
                for each in {part.outermost for part in reached}:
                    if not (each.library or each.code or each.kind == "result"):
                        self._record(each, None, "model")

    def _change_library(self, thing: Thing, attribute: str | None, condition: Condition) -> None:
        name = f"{thing.library}.{attribute}"
        if condition != "always" or vocabulary.NO_SETTING.match(name):
            return
        if vocabulary.ENVIRONMENT.match(name):
            self.environment.add(self.clause)
        elif thing.library == "os.environ":
            self._record(thing, attribute, condition)
        else:
            [top] = self.library(name.partition(".")[0])
            self._record(top, None, condition)

    def _record(self, thing: Thing, attribute: str | None, condition: Condition) -> None:
        is_outside_main = not (thing.clause and thing.clause.statement.is_under_main)
        if self.clause.statement.is_under_main and is_outside_main and not self.obeys_main:
            return
        change = Change(self.clause, self.time, attribute, condition)
        if thing.changes[-1:] != [change]:
            thing.changes.append(change)
