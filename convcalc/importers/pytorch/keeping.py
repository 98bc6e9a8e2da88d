"""Leaving a model exactly as it was, whatever its `forward` does to it."""

import random
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from operator import is_
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import nn

from convcalc.importers.pytorch import belongings
from convcalc.importers.pytorch.belongings import CONTAINERS, items
from convcalc.importers.pytorch.ownership import Modules

_TORCHS_OWN = vars(nn.Module()).keys()
_REGISTERS = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
_TENSORS = {torch.Tensor, nn.Parameter}
# Beyond this, NumPy arrays are data and not state, and copying them would double the memory.
_ARRAY_BYTES = 2**24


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
            pending += [hooks for name in _HOOKS if (hooks := attributes.get(name))]
            if "training" not in attributes:  # TorchScript holds it
                self.undo(partial(setattr, module, "training", module.training))
        self._reached = belongings.reached_from(pending)
        for held in self._reached:
            self.hold(held)
        self._hold_arrays()

    def hold(self, held: Any) -> None:
        kind = type(held)
        if issubclass(kind, CONTAINERS):
            self._held.append((held, dict(held) if isinstance(held, dict) else [*held]))
        elif kind is FunctionType:
            self.undo(partial(held.__globals__.update, belongings.globals_of(held)))
        elif kind is random.Random or held is random:
            self.undo(partial(held.setstate, held.getstate()))
        elif kind is torch.Generator or _is_numpys(kind, "RandomState"):
            self.undo(partial(held.set_state, held.get_state()))
        elif _is_numpys(kind, "Generator"):
            self.undo(partial(setattr, held.bit_generator, "state", held.bit_generator.state))
        elif belongings.slots(held):
            self.undo(partial(_refill_slots, held, belongings.slot_values(held)))

    def _hold_arrays(self) -> None:
        arrays = (each for each in self._reached if type(each) is np.ndarray)
        room = _ARRAY_BYTES
        for array in arrays:
            if array.flags.writeable and array.nbytes <= room:
                room -= array.nbytes
                self.undo(partial(_refill_array, array, array.copy()))

    def undo(self, action: Callable[[], object]) -> None:
        self._undoings.append(action)

    @cached_property
    def _unsaved(self) -> dict[int, list[torch.Tensor]]:
        """The model's tensors, by the memory that they lie in."""
        held = chain(self._reached, *(items(saved) for _, saved in self._held))
        tensors = {id(each): each for each in held if type(each) in _TENSORS}
        found = defaultdict(list)
        for each in filter(_has_values, tensors.values()):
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


def _is_numpys(kind: type, name: str) -> bool:
    """Without importing `numpy.random`, which is slow to load."""
    return kind.__name__ == name and kind.__module__.startswith("numpy.random")


def _refill_slots(held: Any, saved: dict[str, Any]) -> None:
    now = belongings.slot_values(held)
    for name in now.keys() - saved.keys():
        delattr(held, name)
    for name, value in saved.items():
        if name not in now or now[name] is not value:
            setattr(held, name, value)


def _refill_array(array: Any, saved: Any) -> None:
    if array.tobytes() != saved.tobytes():
        array[...] = saved


def _is_same(held: Any, saved: Any) -> bool:
    return (
        len(held) == len(saved)
        and all(map(is_, held, saved))
        and all(map(is_, items(held), items(saved)))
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
    keeper.hold(generator)
    keeper.hold(random)
    if numpy_random := sys.modules.get("numpy.random"):
        keeper.undo(partial(numpy_random.set_state, numpy_random.get_state()))
    generator.manual_seed(0)
    try:
        yield keeper
    finally:
        keeper.restore()
