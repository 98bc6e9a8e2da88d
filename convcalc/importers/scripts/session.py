"""The user's code, found by a SOURCE such as `train.py`, `lab.ipynb:Net` or `package.module:make`."""

import ast
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import NamedTuple, TypeVar

from convcalc.diagnostics import Source, UsageError
from convcalc.importers.scripts.choosing import only_model, outermost_models
from convcalc.importers.scripts.failures import FAILURES, explained
from convcalc.importers.scripts.guard import UNSEEN, Guard
from convcalc.importers.scripts.modules import entry_module, find_own, package_root
from convcalc.importers.scripts.patching import finding_first, patching
from convcalc.importers.scripts.places import Places
from convcalc.importers.scripts.running import Runner
from convcalc.importers.scripts.selection import Selection
from convcalc.importers.scripts.surroundings import surroundings
from convcalc.importers.scripts.survey import Survey
from convcalc.wording import listed, nearest

T = TypeVar("T")
SUFFIXES = (".py", ".ipynb")


class Framework(NamedTuple):
    """All that finding a model needs to know about its framework."""

    package: str
    layers: re.Pattern[str]
    """Matches the dotted names of the classes and functions that make a layer or a model."""
    models: re.Pattern[str]
    """Matches those that make more than one layer."""
    is_model: Callable[[object], bool]
    """Whether a live object is a model, a layer or a parameter."""
    context: Callable[[], AbstractContextManager[object]]
    """What the user's code runs in."""


class Session:
    """It outlives the building of the model, as `forward` is the user's code too."""

    def __init__(self, source: str, framework: Framework, places: Places) -> None:
        self.source, self.framework, self.places = source, framework, places
        self.where, self.name = source, ""
        if not source.lower().endswith(SUFFIXES):
            self.where, _, self.name = source.rpartition(":")
        invalidate_caches()
        self._file = self._own_file()
        near = [self._file.parent, package_root(self._file)] if self._file else []
        self._folders = [*map(str, dict.fromkeys([*near, Path.cwd()]))]
        self._path = [*self._folders, *sys.path]
        self._guard = Guard(self._folders)
        self._runner: Runner | None = None
        if self._file:
            selection = Selection(self._survey(self._file), framework.layers)
            self._runner = Runner(selection, self._guard, framework.is_model)

    def _own_file(self) -> Path | None:
        if self.where.lower().endswith(SUFFIXES):
            if not Path(self.where).is_file():
                raise UsageError(f"there is no file {self.where}")
            return Path(self.where).resolve()
        folders, module, parts = [str(Path.cwd()), *sys.path], None, self.where.split(".")
        for count in range(1, len(parts) + 1):
            if not (module := find_own(".".join(parts[:count]), folders)):
                return None
            folders = module.folders or []
        return module.path if module else None

    def _survey(self, file: Path) -> Survey:
        """A class or a function is as an import gives it, and an instance as the script leaves it."""
        survey = Survey(entry_module(file), self._folders, obeys_main=True)
        if error := survey.entry.error:
            raise explained(error, f"while reading {self.where}", self.places, Source(self.where))
        is_named = bool(self.name)
        self.name = self.name or only_model(self._models(survey), self.where)
        clauses = survey.entry.history.get(self.name.partition(".")[0], [])
        is_definition = any(
            isinstance(clause.node, ast.ClassDef | ast.FunctionDef | ast.ImportFrom)
            and not clause.statement.is_under_main
            for clause in clauses
        )
        has_main = any(each.is_under_main for each in survey.entry.statements)
        if is_named and not (is_definition and has_main):
            return survey
        return Survey(entry_module(file), self._folders, obeys_main=not is_definition)

    def _models(self, survey: Survey) -> list[str]:
        return outermost_models(survey, self.framework.layers, self.framework.models)

    def call(self, action: Callable[[], T]) -> T:
        """Runs `action`, which calls the user's code, under the guard."""
        earlier = len(self._guard.stops)
        with (
            surroundings(self.where, self._path),
            self._own_modules(),
            patching(UNSEEN),
            self.framework.context(),
            self._guard.watching(),
        ):
            result = action()
        if stops := self._guard.stops[earlier:]:
            raise stops[0]  # a bare `except` swallowed it, and the code took another way
        return result

    @contextmanager
    def _own_modules(self) -> Iterator[None]:
        """They are only partly run, so they stay out of `sys.modules` between calls."""
        if not self._runner:
            yield
            return
        live = self._runner.live
        hidden = {name: sys.modules[name] for name in live if name in sys.modules}
        sys.modules.update(live)
        try:
            with finding_first(self._runner):
                yield
        finally:
            for name in live:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)

    def find(self) -> object:
        """What the source names: a class, a function or an instance."""
        try:
            return self.call(self._find)
        except UsageError:
            raise
        except FAILURES as error:
            if isinstance(error, ModuleNotFoundError) and f"{self.where}.".startswith(
                f"{error.name}."
            ):
                raise UsageError(
                    f"there is no module {error.name}; install it, or name a file, as in model.py:Net"
                ) from None
            doing = f"while importing {self.where}"
            raise explained(error, doing, self.places, Source(self.source)) from None

    def _find(self) -> object:
        found: object
        if runner := self._runner:
            runner.selection.want_name(runner.survey.entry, self.name.partition(".")[0])
            runner.selection.want_objects(runner.survey.objects.library(self.framework.package))
            found = runner.load_entry()
        else:
            found = import_module(self.where)
        for at, part in enumerate(self.name.split(".")):
            if not hasattr(found, part):
                known = [*runner.survey.entry.history] if runner and not at else dir(found)
                raise UsageError(f"{self.where} has no `{self.name}`{self._hint(part, known)}")
            found = getattr(found, part)
        return found

    def _hint(self, name: str, known: list[str]) -> str:
        names = {each.lower(): each for each in known}
        if close := nearest(name.lower(), list(names)):
            return f"; did you mean `{names[close]}`?"
        models = self._models(self._runner.survey) if self._runner else []
        return f"; it has {listed(models)}" if models else ""
