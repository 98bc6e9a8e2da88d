"""Leaving a model exactly as it was, whatever its `forward` does to it."""

import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from operator import is_
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from convcalc.importers.pytorch.ownership import Modules

_TORCHS_OWN = vars(nn.Module()).keys()
_REGISTERS = ("_parameters", "_buffers", "_modules")
_CONTAINERS = (dict, list, set, deque, tuple, SimpleNamespace)
_TENSORS = {torch.Tensor, nn.Parameter}


class Keeper:
    """Copying a model takes longer than reading it, so what changes is put back instead."""

    def __init__(self, modules: Modules) -> None:
        self._undoings: list[Callable[[], object]] = []
        self._held: list[tuple[Any, Any]] = []
        pending: list[Any] = []
        for _, module in modules:
            attributes = vars(module)
            self._held.append((attributes, attributes.copy()))
            for name in _REGISTERS:
                if isinstance(held := attributes.get(name), dict):
                    self._held.append((held, held.copy()))
            pending += [attributes[name] for name in attributes.keys() - _TORCHS_OWN]
            if "training" not in attributes:  # TorchScript holds it
                self.undo(partial(setattr, module, "training", module.training))
        self._hold_containers(pending)

    def _hold_containers(self, pending: list[Any]) -> None:
        """However deeply they are nested."""
        seen: set[int] = set()
        for held in pending:
            if not isinstance(held, _CONTAINERS) or id(held) in seen:
                continue
            seen.add(id(held))
            held = vars(held) if isinstance(held, SimpleNamespace) else held
            pending += _items(held)
            if not isinstance(held, tuple):
                self._held.append((held, dict(held) if isinstance(held, dict) else [*held]))

    def undo(self, action: Callable[[], object]) -> None:
        self._undoings.append(action)

    @cached_property
    def _unsaved(self) -> dict[int, list[torch.Tensor]]:
        """The model's tensors, by the memory that they lie in."""
        found = defaultdict(list)
        for each in (each for _, saved in self._held for each in _items(saved)):
            if type(each) in _TENSORS and _has_values(each):
                found[each.untyped_storage()._cdata].append(each)
        return found

    def before_writing(self, tensor: torch.Tensor) -> None:
        if _has_values(tensor):
            for own in self._unsaved.pop(tensor.untyped_storage()._cdata, ()):
                self.undo(partial(_put_back, own, own.data, own.data.clone()))

    def restore(self) -> None:
        for action in reversed(self._undoings):
            action()
        for held, saved in self._held:
            # One that has not changed is not written to, as a library's own kind may refuse that.
            if (held or saved) and not _is_same(held, saved):
                held.clear()
                held.extend(saved) if isinstance(held, list | deque) else held.update(saved)


def _items(held: Any) -> Any:
    return held.values() if isinstance(held, dict) else held


def _is_same(held: Any, saved: Any) -> bool:
    return (
        len(held) == len(saved)
        and all(map(is_, held, saved))
        and all(map(is_, _items(held), _items(saved)))
    )


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta


def _put_back(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    if not torch.equal(tensor, values):
        tensor.data = memory.copy_(values)


@contextmanager
def keeping(modules: Modules) -> Iterator[Keeper]:
    """Random numbers are the same in every run, and the user's own go on where they were."""
    keeper, generator = Keeper(modules), torch.default_generator
    keeper.undo(partial(generator.set_state, generator.get_state()))
    keeper.undo(partial(random.setstate, random.getstate()))
    if numpy_random := sys.modules.get("numpy.random"):
        keeper.undo(partial(numpy_random.set_state, numpy_random.get_state()))
    generator.manual_seed(0)
    try:
        yield keeper
    finally:
        keeper.restore()
