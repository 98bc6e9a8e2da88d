"""The models that a script has built, by the names that it gave them."""

import ast
import re
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from convcalc.importers.scripts.failures import FAILURES, FailedStatement
from convcalc.importers.scripts.parse.syntax import last_name, own_nodes
from convcalc.importers.scripts.places import callers
from convcalc.importers.scripts.run.values import Unknown, is_layer, is_pytorch, layers_in
from convcalc.importers.scripts.select import Selection, known

_UNNAMED = 10**6


class Built(NamedTuple):
    name: str
    value: Any
    depth: int
    """This counts the calls around its assignment. The outermost name is the one to show."""


class Models:
    def __init__(self, selection: Selection) -> None:
        self._selection = selection
        self.latest: dict[tuple[str, str], Built] = {}
        """Each function's variable, and each class that is made with no name, has its last here."""
        self.failures: list[FailedStatement] = []
        """These lines could not run, and may have been about to make a model."""
        self._all: dict[int, Any] = {}

    def note(self, target: ast.expr, value: Any, frame: FrameType) -> None:
        """Note an assignment, or a call that makes a model just to hand it over."""
        is_failed = type(value) is Unknown and last_name(target) in self._selection.models
        if isinstance(target, ast.Tuple) and type(value) is tuple:
            for each, part in zip(target.elts, value, strict=False):
                self.note(each, part, frame)
        elif is_layer(value) or is_failed:
            is_named = isinstance(target, ast.Name | ast.Attribute)
            name = last_name(target) if is_named else type(value).__name__
            depth = sum(1 for _ in callers(frame)) if is_named else _UNNAMED
            self.latest.pop(key := (frame.f_code.co_qualname, name), None)
            self.latest[key], self._all[id(value)] = Built(name, value, depth), value

    def note_failed(self, line: ast.AST, unknown: Unknown, frame: FrameType) -> None:
        """A model that cannot be loaded is seldom another than the one that the script has built."""
        for each in own_nodes(line):
            if not (isinstance(each, ast.Assign) and self._selection.gives_model(each.value)):
                continue
            if not (self._selection.program.is_loaded(each.value) and self.outermost()):
                for target in getattr(each.targets[0], "elts", each.targets):
                    self.note(target, unknown, frame)

    def by_name(self) -> dict[str, Any]:
        built = sorted(self.latest.values(), key=lambda each: -each.depth)
        return {each.name: each.value for each in built if each.depth < _UNNAMED}

    def outermost(self, *, with_layers: bool = False) -> dict[str, Any]:
        """Return those that are no part or twin of another, in the script's order."""
        built = [each for each in self.latest.values() if with_layers or _is_model(each.value)]
        if built[1:]:
            leaves = {key: _leaves(each) for key, each in self._all.items()}
            built = [each for each in built if not self._is_part(each.value, leaves)] or built
        built = [each for each in built if each.depth < _UNNAMED] or built
        kept: dict[str, Any] = {}
        for name, value, _ in sorted(built, key=lambda each: each.depth):
            is_copy = name in self._selection.program.copies
            if name not in kept and not any(_are_twins(value, e, is_copy) for e in kept.values()):
                kept[name] = value
        return {name: value for name, value, _ in built if kept.get(name) is value}

    def _is_part(self, model: Any, leaves: dict[int, set[int]]) -> bool:
        """Return whether another model has all its layers, or a later one builds on some of them."""
        own, later = leaves[id(model)], [*leaves][[*leaves].index(id(model)) + 1 :]
        replaced = {*later} - {id(each.value) for each in self.latest.values()}
        is_reused = any(own & leaves[key] and leaves[key] - own for key in later)
        is_within = any(own < each for each in leaves.values())
        return is_reused or is_within or any(own == leaves[key] for key in replaced)


def _is_model(value: Any) -> bool:
    """Return whether it is more than one of a library's layers, a loss or an augmentation."""
    if type(value) is Unknown:
        return True
    if known.LOSSES.search(type(value).__name__):
        return False
    if layers_in(value)[1:]:
        return bool(_leaves(value))
    is_own = is_pytorch(value) and not type(value).__module__.startswith("torch")
    return is_own or hasattr(type(value), "get_layer")


def _leaves(value: Any) -> set[int]:
    """Return the identities of a model's own layers. A failure counts as one."""
    if type(value) is Unknown:
        return {id(value.failure.cause)}.union(*map(_leaves, filter(is_layer, value.sources)))
    leaves = (each for each in layers_in(value) if not layers_in(each)[1:])
    return {id(each) for each in leaves if not known.ADDS_NOTHING.search(str(type(each)))}


def _are_twins(one: Any, other: Any, is_copy: bool) -> bool:
    """A copy, such as one that takes saved weights, is a twin even if it is not frozen alike."""
    is_alike = _description(one, is_copy) == _description(other, is_copy)
    return is_alike or _leaves(one) == _leaves(other)


def _description(model: Any, is_copy: bool) -> object:
    """Return what models of the same layers and settings have in common."""
    with suppress(*FAILURES):
        if is_pytorch(model):
            weights = [(each.shape, is_copy or each.requires_grad) for each in model.parameters()]
            return is_copy or repr(model), weights
        layers = [each for each in layers_in(model) if not layers_in(each)[1:]]
        ignored = {"name": "", "trainable": ""} if is_copy else {"name": ""}
        settings = [(type(e), (vars(e).get("_config") or e.get_config()) | ignored) for e in layers]
        return re.sub(r" at 0x\w+", "", repr(settings)), getattr(model, "given_shape", None)
    return id(model)
