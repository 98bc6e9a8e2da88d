"""Going on past a line that is left out or fails.

What that line would have bound becomes `Unknown`, and so does each object that it may have changed.
A line that reads one fails in turn. So a model that is not unknown is the one that Python builds.
"""

import ast
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib.util import find_spec
from types import FrameType
from typing import Any

from convcalc.importers.scripts.failures import FAILURES, FailedStatement, Interruption, Refusal
from convcalc.importers.scripts.parse import syntax
from convcalc.importers.scripts.places import Place
from convcalc.importers.scripts.run.guard import Guard, Stopped
from convcalc.importers.scripts.run.models import Models
from convcalc.importers.scripts.run.patches import patched
from convcalc.importers.scripts.run.values import Unknown, is_layer, is_weight, layers_in, reachable
from convcalc.importers.scripts.select import Selection, known
from convcalc.importers.scripts.select.changes import Change

_SPOILED = "_convcalc_spoiled"
_LEFT_OUT = Refusal("model-error", "the model needs what training or a data set gives")


class Tracker:
    """A rewritten script calls its methods. `at` is the number of a line in `lines`."""

    def __init__(self, selection: Selection, guard: Guard) -> None:
        self.selection, self.guard, self.models = selection, guard, Models(selection)
        self.lines: list[tuple[Any, Place]] = []
        self.namespaces: list[dict[str, Any]] = []
        self.caught: list[Any] = [BaseException]
        """These exceptions must go on. A layer's own code is ended by any."""
        self._saved: set[str] = set()
        self._spoiled: dict[int, Unknown] = {}

    def catching(self, *kinds: Any, only: bool = False) -> AbstractContextManager[None]:
        return patched(self, "caught", [*([] if only else self.caught), *kinds])

    def known(self, value: Any) -> Any:
        value = self._spoiled.get(id(value), value)
        return value.fail() if type(value) is Unknown else value

    def known_whole(self, model: Any) -> Any:
        """Return a model, unless it or any part of it is unknown."""
        for layer in layers_in(model) if is_layer(self.known(model)) else ():
            for each in (vars(layer).get(_SPOILED), *vars(layer).get("_parameters", {}).values()):
                self.known(each)
        return model

    def entered(self, manager: Any) -> Any:
        return nullcontext(manager) if type(manager) is Unknown else manager

    def assigned(self, at: int, value: Any) -> Any:
        [target, *_] = *syntax.targets_of(node := self.lines[at][0]), node
        if BaseException not in self.caught and (type(value) is not Unknown or value.may_be_layer):
            self.models.note(target, value, sys._getframe(1))
        is_unpacked = type(value) is Unknown and isinstance(target, ast.Tuple)
        return [value] * len(target.elts) if is_unpacked else value  # type: ignore[attr-defined]

    def unless_saved(self, at: int, exists: Any) -> Any:
        """Return whether a file exists, unless a line that was left out would have saved it."""
        node, place = self.lines[at]
        if not exists and ast.unparse(node.args[0]) in self._saved:
            raise FailedStatement(_LEFT_OUT, place)
        return exists

    def maybe(self, at: int, work_out: Callable[[], Any]) -> Any:
        """Return an argument or the like, which may be unknown without ending its line."""
        try:
            return work_out()
        except FAILURES:
            return self.failed(at, sys._getframe(1))

    def left_out(self, at: int) -> Unknown:
        node, place = self.lines[at]
        if isinstance(node, ast.Import | ast.ImportFrom):  # a `try` may depend on this
            package = getattr(node, "module", node.names[0].name).partition(".")[0]
            if package not in sys.modules and not find_spec(package):
                raise ModuleNotFoundError(f"No module named {package!r}", name=package)
        return self._without(at, FailedStatement(_LEFT_OUT, place), sys._getframe(1))

    def failed(self, at: int, frame: FrameType | None = None) -> Unknown:
        """Go on past the exception that is being handled, unless it must go on itself."""
        (node, place), error, frame = self.lines[at], sys.exception(), frame or sys._getframe(1)
        assert error
        is_excused = isinstance(error, Stopped | FailedStatement) and self.selection.is_output(node)
        is_caught = isinstance(error, tuple(self.caught)) and not is_excused
        if is_caught or (isinstance(error, Refusal) and error.is_final):
            raise error
        if isinstance(error, NameError) and "*" in frame.f_globals:  # an `import *` has failed
            error = frame.f_globals["*"].failure
        failure = error if isinstance(error, FailedStatement) else FailedStatement(error, place)
        return self._without(at, failure, frame)

    def bindings(self, at: int, unknown: Unknown) -> Iterator[Any]:
        """Yield the value of each name that a line binds, now that it has not run."""
        node, frame, changes = self.lines[at][0], sys._getframe(1), self.selection.changes
        assignments = [each for each in syntax.own_nodes(node) if isinstance(each, ast.Assign)]
        for name in syntax.bound_names(node):
            values = [each.value for each in assignments if name in syntax.bound_names(each)]
            is_same = values and all((name,) in changes.sources(each) for each in values)
            before = self._look_up((name,), frame)[0]
            if is_same and is_layer(before) and not any(map(self.selection.gives_model, values)):
                yield before  # as in `model = train(model)`
            elif syntax.blocks(node) and not isinstance(node, syntax.DEFINITIONS):
                yield self._from(changes.sources_after(node, name), unknown.failure, frame)
            else:
                yield unknown

    def _from(self, paths: set[syntax.Path], failure: FailedStatement, frame: FrameType) -> Unknown:
        """Return an unknown value that may be one of these objects, or a part of one."""
        layers = filter(is_layer, (self._look_up(each[:1], frame)[0] for each in paths))
        return Unknown(failure, *layers, *(self._look_up(each, frame)[0] for each in paths))

    def _without(self, at: int, failure: FailedStatement, frame: FrameType) -> Unknown:
        """Return a line's result, and make what it may have changed unknown."""
        (node, place), selection = self.lines[at], self.selection
        unknown = self._from(selection.changes.sources(node), failure, frame)
        unknown.may_be_layer |= (makes_layer := selection.may_make_layer(node))
        if failure.cause is not _LEFT_OUT and (makes_layer or type(failure.cause) is Refusal):
            self.models.failures.append(failure)
        self.models.note_failed(node, unknown, frame)
        for change in selection.changes.of(node):
            if change.kind == "settings":
                raise failure.blaming(place, is_final=True)
            if change.kind == "weights":
                self.guard.skipped_weights = True
            elif change.kind == "saves":
                self._saved.add(change.name)
            elif change.kind == "rebinds":
                for names in self.namespaces:
                    names.update(dict.fromkeys(names.keys() & change.path, unknown))
            elif change.kind != "is":
                self._spoil(at, change, unknown, frame)
        return unknown

    def _spoil(self, at: int, change: Change, value: Unknown, frame: FrameType) -> None:
        """Make the objects that a line's change may be to unknown."""
        node, place = self.lines[at]
        owner, is_exact = self._look_up(change.path, frame)
        if type(owner) is Unknown and (value.may_be_layer or known.FREEZES.fullmatch(change.name)):
            self.models.note(ast.Name(change.path[0]), owner, frame)  # a loaded model is altered
        is_meant = change.is_direct or node in self.selection.needed
        change = change._replace(is_direct=change.is_direct and is_exact)
        for each in reachable(owner)[: 1 if change.is_direct else None]:
            if not (is_layer(each) or is_weight(each)):
                self._change_data(each, change, value)
            elif self._changes_layer(each, change, value, is_meant):
                for part in layers_in(each) if is_layer(each) else [each]:
                    self._spoiled.setdefault(id(part), Unknown(value.failure.blaming(place), part))
                    vars(part)[_SPOILED] = self._spoiled[id(part)]  # so that a copy has it too

    def _look_up(self, path: syntax.Path, frame: FrameType) -> tuple[Any, bool]:
        """Return the object at a path, or else the last on the way, and whether it is that one."""
        scopes = frame.f_locals, frame.f_globals, *self.namespaces
        value = next((names[path[0]] for names in scopes if path[0] in names), None)
        for key in path[1:]:
            try:
                value = value[key] if isinstance(value, dict) else getattr(value, key)
            except FAILURES:
                return value, False
        return value, type(value) is not Unknown

    def _changes_layer(self, layer: Any, change: Change, unknown: Unknown, is_meant: bool) -> bool:
        kind, _, name, is_direct = change
        if kind in ("layers", "anything") or known.FREEZES.fullmatch(name):
            return True
        if is_weight(layer):
            return is_direct and name == "data"
        if kind in ("method", "grows"):  # to call one of its layers is no change
            is_method = name != "__iadd__" and any(hasattr(type(e), name) for e in layers_in(layer))
            is_method |= is_direct and (kind == "grows" or name not in dir(layer))
            is_method |= isinstance(unknown.failure.cause, Interruption)  # a stand-in lacks it
            return is_method and not known.TRAINS.fullmatch(name)
        if not is_direct:
            is_setting = any(name in vars(each) for each in layers_in(layer))
            return is_setting or (is_meant and (unknown.may_be_layer or name in ("weight", "bias")))
        is_single = not layers_in(layer)[1:]  # so an attribute is a setting, such as its stride
        is_part = not name or (name in dir(layer) and (is_single or name not in vars(layer)))
        if kind == "sets" and not (is_part or unknown.may_be_layer):
            vars(layer)[name] = unknown  # as in `model.classes = images.classes`
            return False
        return kind == "sets"

    def _change_data(self, value: Any, change: Change, unknown: Unknown) -> None:
        kind, _, name, is_direct = change
        is_cache = hasattr(type(value), "cache_info")  # it may be empty still
        is_to_any_part = is_direct and (kind == "grows" or not name) and kind != "layers"
        kind = "anything" if is_cache or is_to_any_part else kind
        method = name or "__setitem__"
        if kind == "sets" and name:
            with suppress(*FAILURES):
                if isinstance(value, dict):
                    value.update({name: unknown} if is_direct or name in value else {})
                elif is_direct or name in dir(value):
                    setattr(value, name, unknown)
                return
        elif kind == "layers" or not (kind == "anything" or hasattr(type(value), method)):
            return
        self._spoiled.setdefault(id(value), Unknown(unknown.failure, value, unknown))
        # A library may reach it through another object.
        if type(value) is list and is_direct:
            value.append(unknown)
        elif type(value) is dict and is_direct:
            value.update(dict.fromkeys(value, unknown))
