"""Leaving a model exactly as it was, whatever its `forward` does to it."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from operator import is_
from typing import Any

import torch
from torch import nn

from convcalc.importers.pytorch.ownership import Modules

_TORCHS_OWN = vars(nn.Module()).keys() - {"_parameters", "_buffers", "_modules"}
_TENSORS = {torch.Tensor, nn.Parameter}


class Keeper:
    """Copying a model takes longer than reading it, so what changes is put back instead."""

    def __init__(self, modules: Modules) -> None:
        self._undoings: list[Callable[[], object]] = []
        self._held: list[tuple[Any, Any]] = []
        for _, module in modules:
            attributes = vars(module)
            self._held.append((attributes, attributes.copy()))
            for name in attributes.keys() - _TORCHS_OWN:
                if isinstance(held := attributes[name], dict | list | set):
                    self._held.append((held, dict(held) if isinstance(held, dict) else [*held]))
            if "training" not in attributes:  # TorchScript holds it
                self.undo(partial(setattr, module, "training", module.training))

    def undo(self, action: Callable[[], object]) -> None:
        self._undoings.append(action)

    @cached_property
    def _memories(self) -> set[int]:
        held = [each for _, saved in self._held for each in _items(saved)]
        tensors = [each for each in held if type(each) in _TENSORS and each.layout is torch.strided]
        return {each.untyped_storage()._cdata for each in tensors}

    def before_writing(self, tensor: torch.Tensor) -> None:
        is_real = tensor.layout == torch.strided and not tensor.is_meta
        if is_real and tensor.untyped_storage()._cdata in self._memories:
            self.undo(partial(_put_back, tensor, tensor.data, tensor.data.clone()))

    def restore(self) -> None:
        for action in reversed(self._undoings):
            action()
        for held, saved in self._held:
            # One that has not changed is not written to, as a library's own kind may refuse that.
            if (held or saved) and not _is_same(held, saved):
                held.clear()
                held.extend(saved) if isinstance(held, list) else held.update(saved)


def _items(held: Any) -> Any:
    return held.values() if isinstance(held, dict) else held


def _is_same(held: Any, saved: Any) -> bool:
    return (
        len(held) == len(saved)
        and all(map(is_, held, saved))
        and all(map(is_, _items(held), _items(saved)))
    )


def _put_back(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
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
