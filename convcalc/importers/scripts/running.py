"""Running the selected clauses of the user's modules, each at most once."""

import __future__

import ast
import builtins
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec, spec_from_file_location
from math import inf
from numbers import Number
from types import ModuleType
from typing import Any

from convcalc.importers.scripts.failures import FAILURES, Refusal, Unskippable
from convcalc.importers.scripts.guard import Guard, Stopped
from convcalc.importers.scripts.modules import find_own
from convcalc.importers.scripts.places import Place, is_library
from convcalc.importers.scripts.rewriting import EXCUSE, STOPPED, Unopened, rewritten
from convcalc.importers.scripts.selection import Selection
from convcalc.importers.scripts.things import Clause, Condition, Module, Statement, Thing


class _Builtins(dict[str, Any]):
    """Python asks here for a global that no statement has bound, so it can be bound late."""

    find: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        return self.find(name)


class Runner:
    """It is the import finder and loader for the user's modules, too."""

    def __init__(
        self, selection: Selection, guard: Guard, is_model: Callable[[object], bool]
    ) -> None:
        self.survey = selection.survey
        self.guard = guard
        self.is_model = is_model
        self.selection = selection
        self.live: dict[str, ModuleType] = {}
        self._passed: list[Statement] = []
        self._done: set[Clause] = set()
        self._values: dict[Thing, list[object]] = {}
        self._bound: dict[tuple[Module, str], dict[int, object]] = {}
        """What each name has been, by the time of the clause that bound it."""
        self._failures: dict[tuple[Module, str], BaseException] = {}

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        top = name.partition(".")[0]
        if not (module := self.survey.modules.get(name)):
            if top in sys.modules and top not in self.live:
                return None
            # The survey cannot foresee a change of `sys.path`, or a name that is worked out.
            if not (module := find_own(name, path or sys.path)):
                return None
            self.survey.add(module)
        if module.path is None:
            spec = ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
            spec.submodule_search_locations = module.folders
            return spec
        return spec_from_file_location(
            name,
            module.path,
            loader=self,  # type: ignore[arg-type]
            submodule_search_locations=module.folders,
        )

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def load_entry(self) -> ModuleType:
        entry = self.survey.entry
        if package := entry.name.rpartition(".")[0]:
            import_module(package)  # its `__init__.py` may import the file itself
        if entry.name not in self.live and (spec := self.find_spec(entry.name, None)):
            self.exec_module(sys.modules.setdefault(entry.name, module_from_spec(spec)))
        return self.live[entry.name]

    def exec_module(self, live: ModuleType) -> None:
        module = self.survey.modules[live.__name__]
        assert module
        if module.error:
            raise module.error
        self.live[module.name] = live
        missing = _Builtins(
            (name, value) for name, value in vars(builtins).items() if name not in module.history
        )
        missing.update({STOPPED: Stopped, EXCUSE: self._excuse})
        missing.find = lambda name: self._global(module, name)
        vars(live).update(__builtins__=missing, __getattr__=lambda n: self._attribute(module, n))
        self.selection.add(self.survey.objects.environment)
        if "__getattr__" in module.history:
            self.selection.want_name(module, "__getattr__")
        for statement in module.statements:
            self._run(statement)
            self._passed.append(statement)

    def _excuse(self) -> Unopened:
        stop = sys.exception()
        assert isinstance(stop, Stopped)
        # From deeper in the user's code, the stop has cut short more than the one call.
        entry = stop.__traceback__ and stop.__traceback__.tb_next
        while entry and stop in self.guard.stops:
            if not is_library(entry.tb_frame.f_code.co_filename):
                raise stop
            entry = entry.tb_next
        self.guard.excuse(stop)
        return Unopened(stop)

    def _attribute(self, module: Module, name: str) -> Any:
        if name == "__all__" and name not in module.history:
            return [each for each in vars(self.live[module.name]) if not each.startswith("_")]
        try:
            return self._late(module, name)
        except KeyError:
            raise AttributeError(f"module {module.name!r} has no attribute {name!r}") from None

    def _global(self, module: Module, name: str) -> Any:
        try:
            return self._late(module, name)
        except KeyError:
            if hasattr(builtins, name):
                return getattr(builtins, name)
        for star in reversed(module.stars):
            origin = getattr(star.node, "module", None)
            if origin in self.live and hasattr(self.live[origin], name):
                return getattr(self.live[origin], name)
        if failure := self._failures.get((module, "*")):
            raise failure
        raise KeyError(name)

    def _late(self, module: Module, name: str) -> Any:
        """A name that the survey did not see the need for, or whose statement failed."""
        if name in module.history and (module, name) not in self._failures:
            self.selection.want_name(module, name)
            self._catch_up()
        if failure := self._failures.get((module, name)):
            # Python would take either for a name that is merely absent.
            if isinstance(failure, KeyError | AttributeError):
                text = f"the model's code failed with {type(failure).__name__}: {failure}"
                raise Refusal("model-error", text).with_traceback(failure.__traceback__)
            raise failure
        return vars(self.live[module.name])[name]

    def _catch_up(self) -> None:
        for statement in [*self._passed]:
            self._run(statement, is_late=True)

    def _due(self, statement: Statement) -> list[Clause]:
        clauses = statement.clauses.values()
        return [
            clause
            for clause in clauses
            if clause in self.selection.clauses and clause not in self._done
        ]

    def _run(self, statement: Statement, *, is_late: bool = False) -> None:
        self.selection.revise_before(statement.clauses.values())
        while doubtful := [
            clause
            for clause in statement.clauses.values()
            if clause not in self.selection.clauses
            and any(self._meets(*doubt) for doubt in self.selection.doubts.get(clause, ()))
        ]:
            self.selection.add(doubtful, as_changers=True)
            self._catch_up()
        if not (due := self._due(statement)):
            if not is_late:
                self._import_only(statement)
            return
        if is_late and self._is_overtaken(statement, due):
            reason = "the model turns out to need this only after later lines have run"
            raise Unskippable(_place(due[-1]), Refusal("model-error", reason))
        self._done.update(due)
        with self._names_as_at(due[0].time) if is_late else nullcontext():
            self._attempt(statement, due)

    @contextmanager
    def _names_as_at(self, time: int) -> Iterator[None]:
        def rewind(keys: list[tuple[Module, str]], limit: float) -> None:
            for module, name in keys:
                names, values = vars(self.live[module.name]), self._bound[module, name]
                names.pop(name, None)
                if times := [each for each in values if each < limit]:
                    names[name] = values[max(times)]

        rebound = [key for key, values in self._bound.items() if max(values) > time]
        rewind(rebound, time)
        try:
            yield
        finally:
            rewind([key for key in rebound if key not in self._failures], inf)

    def _attempt(self, statement: Statement, due: list[Clause]) -> None:
        earlier_stops = len(self.guard.stops)
        try:
            self._execute(statement, due)
            if stops := self.guard.stops[earlier_stops:]:
                raise stops[0]
        except Unskippable:
            raise
        except FAILURES as failure:
            del self.guard.stops[earlier_stops:]
            self._fail(due, failure)
        else:
            self._note_values(due)

    def _import_only(self, statement: Statement) -> None:
        """A module whose names are not needed may still register or change what is."""
        clause = statement.clauses[statement.node]
        if (name := self.survey.imports.get(clause)) and not self.survey.modules[name].error:  # type: ignore[union-attr]
            import_module(name)

    def _execute(self, statement: Statement, due: list[Clause]) -> None:
        if statement.cell.error:
            raise statement.cell.error
        module = statement.module
        left_out = {node for node, clause in statement.clauses.items() if clause not in due}
        tree = ast.fix_missing_locations(ast.Module([*rewritten(statement.node, left_out)], []))
        imports = (clause.node for clause in module.history.get("annotations", ()))
        is_lazy = any(getattr(node, "module", None) == "__future__" for node in imports)
        flags = __future__.annotations.compiler_flag if is_lazy else 0
        code = compile(tree, statement.cell.file, "exec", flags, dont_inherit=True)
        exec(code, vars(self.live[module.name]))

    def _fail(self, due: list[Clause], failure: BaseException) -> None:
        """What a failed clause binds is an error only once it is looked up."""
        for clause in due:
            if clause in self.selection.changers or ast.unparse(clause.node).startswith("exec("):
                raise Unskippable(_place(clause), failure)
        for clause in due:
            module = clause.statement.module
            if clause in module.stars:
                self._failures[module, "*"] = failure
            for owner, name in clause.binds:
                self._failures[owner, name] = failure
                self.selection.settled |= _made_for(clause, owner, name)
                if owner.name in self.live:
                    vars(self.live[owner.name]).pop(name, None)

    def _note_values(self, due: list[Clause]) -> None:
        for clause in due:
            for (module, name), things in clause.binds.items():
                self._failures.pop((module, name), None)
                names = vars(self.live[module.name]) if module.name in self.live else {}
                if name in names:
                    self._bound.setdefault((module, name), {})[clause.time] = names[name]
                if isinstance(names.get(name), Number | str):
                    self.selection.settled |= _made_for(clause, module, name)
                for thing in things:
                    self._values.setdefault(thing, []).append(names.get(name))

    def _meets(self, thing: Thing, condition: Condition) -> bool:
        while thing.whole and thing not in self._values:
            thing = thing.whole
        if condition == "iterator":
            return any(isinstance(value, Iterator) for value in self._values.get(thing, ()))
        if condition == "no model":
            values = [each for each in self._values.get(thing, ()) if each is not None]
            return bool(values) and not any(map(self._holds_model, values))
        if thing not in self._values:  # nothing tells, unless a statement that is skipped makes it
            return thing.clause in self.selection.clauses and thing.kind in ("object", "unknown")
        return any(map(self._holds_model, self._values[thing]))

    def _holds_model(self, value: object, depth: int = 3) -> bool:
        if self.is_model(value):
            return True
        if isinstance(value, dict):
            value = list(value.values())
        elif not isinstance(value, list | tuple | set | type | ModuleType):
            value = list(getattr(value, "__dict__", {}).values())
        items = value if isinstance(value, list | tuple | set) and depth else ()
        return any(self._holds_model(item, depth - 1) for item in items)

    def _is_overtaken(self, statement: Statement, due: list[Clause]) -> bool:
        """Whether running these now would differ from running them in their turn."""
        if self._done.intersection(statement.clauses.values()):
            return True
        for clause in due:
            later = {each for each in self._done if each.time > clause.time}
            if any(
                change.clause in later
                and change.condition == "always"
                and (None in (attribute, change.attribute) or attribute == change.attribute)
                for thing, attribute in clause.reads
                if not thing.library
                for change in thing.changes
            ):
                return True
        return False


def _made_for(clause: Clause, module: Module, name: str) -> set[Thing]:
    """What stands for the name's new value and for nothing else, if it comes from other objects."""
    things = clause.binds[module, name]
    is_certain = len(things) == len(clause.statement.clauses) == 1
    return {e for e in things if is_certain and e.clause is clause and (e.name or e.held)}


def _place(clause: Clause) -> Place:
    node = clause.node
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    return Place(clause.statement.cell.file, node.lineno, node.col_offset, end)
