"""The user's code, found by a SOURCE such as `train.py`, `lab.ipynb:Net` or `package.module:make`."""

import ast
import faulthandler
import inspect
import io
import os
import shlex
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, chdir, contextmanager, nullcontext, redirect_stdout
from dataclasses import replace
from functools import partial, wraps
from importlib import import_module, invalidate_caches
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

from convcalc.core.spec.document import Document
from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.importers import KERAS_PACKAGES
from convcalc.importers.scripts.failures import FAILURES, FailedStatement, Interruption, explained
from convcalc.importers.scripts.parse import Files, package_root
from convcalc.importers.scripts.places import Places
from convcalc.importers.scripts.run import Runner, guard, patches
from convcalc.importers.scripts.run.models import Models
from convcalc.importers.scripts.run.patches import finding_first, patched
from convcalc.importers.scripts.select import Selection
from convcalc.importers.scripts.select.program import Program
from convcalc.importers.time_limit import seconds_allowed, time_limit
from convcalc.wording import listed, nearest

T = TypeVar("T")
_SECONDS_OF_GRACE = 10
SUFFIXES = (".py", ".ipynb")


class Script:
    """What is known of a SOURCE before any of it runs. `file` is None for an installed module."""

    def __init__(self, source: str, args: Mapping[str, Any] = {}) -> None:
        self.source, self.where, self.name = source, source, ""
        if not source.lower().endswith(SUFFIXES):
            self.where, _, self.name = source.rpartition(":")
        invalidate_caches()
        self.file = self._own_file()
        near = [self.file.parent, package_root(self.file)] if self.file else []
        self.folders = [*map(str, dict.fromkeys([*near, Path.cwd()]))]
        self.selection: Selection | None = None
        self.definitions: dict[str, Any] = {}
        self.is_keras = self.where.partition(".")[0] in KERAS_PACKAGES
        whole = Source(self.where)
        try:
            if self.file:
                self._select(Program(self.file, self.folders), args)
        except SyntaxError as error:
            raise explained(error, f"while reading {self.where}", Places(), whole) from None
        except RecursionError:
            raise refuse("limit", "the code is nested too deeply", Span(whole)) from None

    def _own_file(self) -> Path | None:
        if self.where.lower().endswith(SUFFIXES):
            if not Path(self.where).is_file():
                raise UsageError(f"there is no file {self.where}")
            return Path(self.where).resolve()
        modules = Files().along(self.where, [str(Path.cwd()), *sys.path])
        return modules[-1].path if modules and modules[-1].name == self.where else None

    def _select(self, program: Program, args: Mapping[str, Any]) -> None:
        self.definitions = program.outermost_definitions()
        self.name = self.name or self._taker_of(args.keys() - program.options)
        self.selection = Selection(program, self.name.partition(".")[0])
        self.is_keras = _is_keras(self.selection, self.name)
        if self.is_keras and not self.name and program.words.isdisjoint(["keras", "tf_keras"]):
            raise UsageError(
                f"{self.where} uses TensorFlow without Keras, which convcalc does not read; give a "
                "Keras or PyTorch model, or type the layers, as in `convcalc 784 fc 100 fc 10`"
            )

    def _taker_of(self, keys: set[str]) -> str:
        """Return the file's one class or function if it has any of these parameters, or else ""."""
        nodes = (node for each in self.definitions.values() for node in ast.walk(each))
        takes_any = any(isinstance(each, ast.arg) and each.arg in keys for each in nodes)
        return next(iter(self.definitions)) if takes_any and len(self.definitions) == 1 else ""

    def only_model(self, models: Models) -> tuple[str, dict[str, Any]]:
        """Return the name of the file's one model and the instances, or else say how to name one."""
        assert self.selection
        program, built = self.selection.program, models.outermost()
        # An instance of a class that another class is built from only tries that part out.
        classes = [each for each in self.definitions.values() if isinstance(each, ast.ClassDef)]
        parts = program.parts_of(classes, with_bases=False)
        built = {name: each for name, each in built.items() if type(each).__name__ not in parts}
        built = built if built or self.definitions else models.outermost(with_layers=True)
        names = [*(built or self.definitions)]
        is_unseen = not built and any(map(program.is_given_arguments, names))
        if models.failures and (is_unseen or not names):
            raise models.failures[0]
        if not names:
            raise UsageError(
                f"found no model in {self.where}; name its class or function, as in {self.where}:Net"
            )
        example = shlex.quote(f"{self.where}:{names[-1]}")
        if names[1:]:
            raise UsageError(
                f"{self.where} has several models, {listed(names, most=30)}; name one, as in {example}"
            )
        if is_unseen:
            raise UsageError(
                f"{self.where} builds `{names[0]}` where convcalc cannot see its arguments; "
                f"give them, as in {example} --arg NAME=VALUE"
            )
        return names[0], built


def _is_keras(selection: Selection, name: str) -> bool:
    """A file may import both frameworks, if only for a data set. Its layers then decide."""
    program = selection.program
    makers = (getattr(each, "func", each) for each in program.assigned.get(name, {}).values())
    if any(program.dotted(each).startswith("torch.nn.") for each in makers):
        return False
    words = selection.layer_packages if "torch" in program.words else program.words
    return not words.isdisjoint(KERAS_PACKAGES)


class Session:
    """Runs a script's code. It outlives the building of the model, as `forward` is that code too."""

    def __init__(
        self,
        script: Script,
        places: Places,
        context: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """The user's code runs within `context`."""
        self.script, self.name, self.places, self._context = script, script.name, places, context
        self.guard, self.options = guard.Guard(script.folders), patches.RequiredOptions()
        self._runner = script.selection and Runner(script.selection, self.guard, script.name)
        self._folder = str(self._runner.program.home) if self._runner else os.getcwd()
        # As in IPython, a notebook imports from whichever folder it has changed to.
        current = [""] if script.where.endswith(".ipynb") else []
        self._path = [*current, *script.folders, *sys.path]
        patches.prepare_process(script.where, self.options)

    def call(self, action: Callable[[], T]) -> T:
        """Run `action`, which calls the user's code, under the guard and the time limit."""
        # The command goes on to import, read and print, so it gets these back between calls.
        with (
            patched(sys, "path", self._path),
            patched(sys, "stdin", io.StringIO()),
            finding_first(self._runner) if self._runner else nullcontext(),
            chdir(self._folder),
            _printing_to_stderr(),
            warnings.catch_warnings(action="ignore"),
            self._context(),
            _ending_if_stuck(),
            time_limit(),
            patched(guard, "on_duty", self.guard),
        ):
            result = action()
            self._folder = os.getcwd()
            return result

    @property
    def building(self) -> str:
        return f"while building {self.name or 'the model'}"

    def explained(self, error: BaseException, doing: str) -> SpecError:
        return explained(error, doing, self.places, Source(self.script.source))

    def run(self, action: Callable[[], T], doing: str) -> T:
        """Do as `call` does, and turn what the user's code raises into a diagnostic."""
        try:
            return self.call(action)
        except (UsageError, SpecError):
            raise
        except FAILURES as error:
            if isinstance(cause := getattr(error, "cause", error), Interruption):
                raise cause from None
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if missing and f"{self.script.where}.".startswith(f"{missing}."):
                advice = "install it, or name a file, as in model.py:Net"
                raise UsageError(f"there is no module {missing}; {advice}") from None
            raise self.explained(error, doing) from None

    def find(self, args: Mapping[str, Any]) -> object:
        """Return what the source names: a class, a function or an instance."""
        return self.run(partial(self._find, args), f"while importing {self.script.where}")

    def built(self, args: Mapping[str, Any], kind: type[T], called: str) -> T:
        """Return what the source names, called with `args` unless it is of `kind` already."""

        def build() -> T:
            found, rest = self._find(args), self.options.others(args)
            if isinstance(found, kind) and rest:
                raise UsageError(f"`{self.name}` is already built, so it takes no --arg")
            if callable(found) and not isinstance(found, kind):
                check_arguments(found, self.name, rest)
                found = found(**rest)
            if not isinstance(found, kind):
                raise UsageError(f"`{self.name}` gives a {type(found).__name__}, not {called}")
            return found

        return self.run(build, self.building)

    def _find(self, args: Mapping[str, Any]) -> object:
        self.options.given = self.options.given or args
        if not self._runner:
            return self._part(import_module(self.script.where), self.name.split("."))
        tracker, entry = self._runner.tracker, self._runner.load_entry()
        # A variable of a function, such as `main`, counts where no global has its name.
        names = tracker.models.by_name() | vars(entry)
        if not self.script.name:
            self.name, built = self.script.only_model(tracker.models)
            names |= built
        found = self._part(SimpleNamespace(**names), self.name.split("."))
        if not inspect.isroutine(tracker.known_whole(found)):
            return found

        @wraps(found)
        def make(*args: Any, **kwargs: Any) -> Any:
            with tracker.catching(only=True):
                return tracker.known_whole(found(*args, **kwargs))

        return make

    def _part(self, found: Any, path: list[str]) -> Any:
        for part in path:
            if not hasattr(found, part):
                by_lower_case = {each.lower(): each for each in dir(found) if each[0] != "_"}
                close = nearest(part.lower(), list(by_lower_case))
                built = [*self._runner.tracker.models.outermost()] if self._runner else []
                models = built or [*self.script.definitions]
                hint = f"; it has {listed(models)}" if models else ""
                hint = f"; did you mean `{by_lower_case[close]}`?" if close else hint
                raise UsageError(f"{self.script.where} has no `{self.name}`{hint}")
            found = getattr(found, part)
        return found

    def with_data_files(self, read: Callable[..., Document], *args: Any) -> Document:
        """Return `read(*args)` with the data files that were read, also when it is read again."""
        try:
            document = read(*args)
        except FailedStatement as failure:  # a layer has kept a setting that is unknown
            raise self.explained(failure, self.building) from None
        if not (self.guard.files_read and document.model):
            return document
        readers = {name: each for name, each in vars(document.model).items() if callable(each)}
        again = {name: partial(self.with_data_files, each) for name, each in readers.items()}
        files = tuple(map(self.places.relative, self.guard.files_read))
        return document.with_model(facts=replace(document.model_facts, data_files=files), **again)


def check_arguments(factory: Callable[..., Any], name: str, args: Mapping[str, Any]) -> None:
    try:
        inspect.signature(factory).bind(**args)
    except TypeError as error:
        advice = "arguments are given as --arg NAME=VALUE"
        raise UsageError(f"cannot call `{name}`: {error}; {advice}") from None


@contextmanager
def _ending_if_stuck() -> Iterator[None]:
    """Native code may never let the time limit in. Then print its lines, and end the process."""
    faulthandler.dump_traceback_later(seconds_allowed() + _SECONDS_OF_GRACE, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Send Python's prints, and those of native code, to standard error."""
    ours = sys.stdout
    ours.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr), patched(sys, "stderr", sys.stderr):
            yield
    finally:
        ours.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)
