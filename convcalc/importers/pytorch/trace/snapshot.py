"""Undoing whatever `forward` does to the model.

There is one rule: everything that the model can reach is put back. That is its attributes however
deep, its hooks and their closures, and the classes and globals that the user's own code names.
Copying all that would take longer than reading the model, so only references are saved.
"""

import dis
import io
import os
import pickle
import random
import sys
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from logging import Logger
from operator import is_
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from convcalc.importers.scripts.places import is_library

_ABSENT = object()
_CACHED_FUNCTION = type(lru_cache(len))
_IMMUTABLE = {int, float, bool, str, bytes, type(None)}
_CONTAINERS = dict.fromkeys([OrderedDict, dict, list, set, deque])  # in order, and quick to search
# These belong to the whole process, and so does an object that holds a lock, a thread or a file.
_SHARED = (ModuleType, Logger, DataLoader, Dataset, type(os.environ))
_SIGNS_OF_SHARING = (type(threading.Lock()), type(threading.RLock()), threading.Thread, io.IOBase)
# Beyond this, NumPy arrays are data and not state, and copying them would double the memory.
_ARRAY_BYTES = 2**24


class Snapshot:
    """The state of a model, which `restore` brings back."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._undoings: list[Callable[[], object]] = []
        self._contents: list[tuple[Any, Any, list[Any]]] = []
        self._modules: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._classes: list[tuple[object, type]] = []
        self._tensors: list[torch.Tensor] = []
        self._generators: list[Callable[[], object]] = [random.getstate]
        self._array_bytes = 0
        self._empty: list[Any] = []
        shared = vars(torch.nn.modules.module)
        global_hooks = [shared[name] for name in shared if name.startswith("_global_")]
        pending: list[Any] = [model, *global_hooks]
        seen = {id(sys.modules), id(sys.path)}
        for value in pending:
            kind = type(value)
            if kind in _IMMUTABLE:
                continue
            if kind in _CONTAINERS and not value:  # each module has a dozen, so they go quickly
                self._empty.append(value)
            elif kind is tuple:
                pending += value
            elif id(value) not in seen:
                seen.add(id(value))
                pending += self._save(value)

    def random_state(self) -> bytes:
        """Return the state of Python's and NumPy's generators, the model's own among them."""
        return pickle.dumps([np.random.get_state(), *(state() for state in self._generators)])

    def _save(self, value: Any) -> Iterable[Any]:
        """Save the state of one object, and return the objects that it refers to."""
        kind = type(value)
        if kind in _CONTAINERS:
            return self._save_contents(value, kind)
        if issubclass(kind, type):
            return self._save_class(value)
        attributes = _instance_dict(value)
        if issubclass(kind, torch.Tensor):
            self._tensors.append(value)
            if torch.nn.parameter.is_lazy(value):
                # A lazy module's first call gives it a size and another class.
                self._classes.append((value, kind))
                self.undo(partial(setattr, value, "data", value.data))
            return [attributes]
        is_module = issubclass(kind, torch.nn.Module)
        if not is_module and _is_shared(kind, attributes):
            return ()
        self._classes.append((value, kind))  # a parametrization changes its module's class
        if is_module and not issubclass(kind, torch.jit.ScriptModule):
            self._modules.append((attributes, attributes.copy()))
            return [kind, *attributes.values()]
        return [kind, attributes, *self._save_native_state(value, kind)]

    def _save_contents(self, container: Any, base: Any) -> list[Any]:
        contents = _contents(container, base)
        self._contents.append((container, base, contents))
        return contents

    def _save_class(self, kind: type) -> list[Any]:
        if not _is_users_class(kind):
            return []
        self.undo(partial(_refill_class, kind, dict(vars(kind))))
        members = [each for name, each in vars(kind).items() if not name.startswith("_abc_")]
        return [*kind.__bases__, *members]

    def _save_native_state(self, value: Any, kind: Any) -> Iterator[Any]:
        """Save what an object holds outside its `__dict__`, and yield what that refers to."""
        if issubclass(kind, torch.jit.ScriptModule):
            self.undo(partial(setattr, value, "training", value.training))
            for buffer in value.buffers(recurse=False):
                self._save_values(buffer)
        elif base := next((each for each in _CONTAINERS if issubclass(kind, each)), None):
            yield from self._save_contents(value, base)
        elif issubclass(kind, tuple):
            yield from value
        elif kind is FunctionType:
            yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
            if not is_library(value.__code__.co_filename):
                yield from self._save_globals(value.__globals__, *_names_in(value.__code__))
        elif kind is _CACHED_FUNCTION and not value.cache_info().currsize:
            self.undo(value.cache_clear)
        elif issubclass(kind, random.Random):
            self.undo(partial(random.Random.setstate, value, random.Random.getstate(value)))
            self._generators.append(partial(random.Random.getstate, value))
        elif kind is torch.Generator or _is_numpys(kind, "RandomState"):
            self.undo(partial(value.set_state, value.get_state()))
            self._generators.append(lambda: kind is torch.Generator or value.get_state())
        elif _is_numpys(kind, "Generator"):
            self.undo(partial(setattr, value.bit_generator, "state", value.bit_generator.state))
            self._generators.append(lambda: value.bit_generator.state)
        elif kind is np.ndarray and self._array_bytes + value.nbytes <= _ARRAY_BYTES:
            self._array_bytes += value.nbytes
            self.undo(partial(_refill_array, value, value.copy()))
        for slot in _slots(kind):
            yield (held := _slot_value(value, slot))
            self.undo(partial(_refill_slot, value, slot, held))

    def _save_globals(
        self, scope: dict[str, Any], names: frozenset[str], attributes: frozenset[str]
    ) -> Iterator[Any]:
        """Save the globals of these names, and of a module among them, these attributes."""
        pending, seen = [(scope, names)], set()
        for scope, names in pending:
            saved = {name: scope.get(name, _ABSENT) for name in names}
            if not is_library(scope.get("__file__") or "") and scope is not vars(sys):
                self.undo(partial(_refill_globals, scope, saved))
            for value in saved.values():
                if not issubclass(type(value), ModuleType):
                    yield value
                elif id(value) not in seen:
                    seen.add(id(value))
                    pending.append((_instance_dict(value), attributes))

    def undo(self, action: Callable[[], object]) -> None:
        """Have `restore` call `action`, which must do no harm if it is called twice."""
        self._undoings.append(action)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Replace an attribute of a class or a Python module, until `restore`."""
        self.undo(partial(_refill_attribute, owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    @cached_property
    def _unsaved(self) -> dict[int, list[torch.Tensor]]:
        """Return the tensors whose values are not saved yet, by the storage that they lie in."""
        found = defaultdict(list)
        for each in filter(_has_values, self._tensors):
            found[each.untyped_storage()._cdata].append(each)
        return found

    def before_writing(self, tensor: torch.Tensor) -> None:
        """Save the values of the model's tensors that share their storage with `tensor`."""
        if _has_values(tensor):
            for own in self._unsaved.pop(tensor.untyped_storage()._cdata, ()):
                self._save_values(own)

    def _save_values(self, tensor: torch.Tensor) -> None:
        self.undo(partial(_refill_tensor, tensor, tensor.data, tensor.data.clone()))

    def restore(self) -> None:
        """Put everything back. An interrupt has to wait until that is done."""
        try:
            while self._undoings:
                with suppress(Exception):  # one object that refuses must not keep the rest
                    self._undoings[-1]()
                self._undoings.pop()
            for container in filter(None, self._empty):
                container.clear()
            for attributes, before in self._modules:
                attributes.update(before)
                if len(attributes) > len(before):
                    _refill_container(attributes, dict, _contents(before, dict))
            for container, base, saved in self._contents:
                _refill_container(container, base, saved)
            for value, kind in self._classes:
                if type(value) is not kind:
                    object.__setattr__(value, "__class__", kind)
        except KeyboardInterrupt:
            self.restore()
            raise


def _instance_dict(value: object) -> Any:
    """Return the object's `__dict__` or None, without running any code of its class."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None


def _is_shared(kind: type, attributes: dict[str, Any] | None) -> bool:
    held = map(type, [*(attributes or {}).values()])
    return issubclass(kind, _SHARED) or any(issubclass(each, _SIGNS_OF_SHARING) for each in held)


@lru_cache(maxsize=1024)
def _is_users_class(kind: type) -> bool:
    name = str(kind.__module__)
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name.partition(".")[0] not in sys.stdlib_module_names and not is_library(file)


def _is_numpys(kind: type, name: str) -> bool:
    """Recognise a class of `numpy.random` without importing that, which is slow."""
    return kind.__name__ == name and kind.__module__.startswith("numpy.random")


@lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Return the globals that the code uses, and all its names, nested functions included."""
    used = {step.argval for step in dis.get_instructions(code) if "_GLOBAL" in step.opname}
    nested = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    names = frozenset(code.co_names).union(*(each[1] for each in nested))
    return frozenset(used).union(*(each[0] for each in nested)), names


@lru_cache(maxsize=1024)
def _slots(kind: type) -> list[Any]:
    """Return the descriptors of `__slots__`, and of such fields as a method's `__self__`."""
    if kind is FunctionType:  # its fields include all its globals
        return []
    return [
        each
        for base in kind.__mro__
        for name, each in vars(base).items()
        if type(each) is MemberDescriptorType or name in ("__self__", "cell_contents")
    ]


def _slot_value(owner: object, slot: Any) -> Any:
    with suppress(AttributeError, ValueError):  # an empty slot or cell
        return slot.__get__(owner)
    return _ABSENT


def _refill_slot(owner: object, slot: Any, saved: object) -> None:
    if _slot_value(owner, slot) is not saved:
        slot.__delete__(owner) if saved is _ABSENT else slot.__set__(owner, saved)


def _contents(container: Any, base: Any) -> list[Any]:
    """Return the items, or a dict's keys and then its values. A subclass's methods are not run."""
    if base in (dict, OrderedDict):
        return [*base.keys(container), *base.values(container)]
    return [*base.__iter__(container)]


def _refill_container(container: Any, base: Any, saved: list[Any]) -> None:
    now = _contents(container, base)
    if len(now) == len(saved) and all(map(is_, now, saved)):
        return
    base.clear(container)
    if base in (dict, OrderedDict):  # `update` may run a subclass's `__setitem__`
        for key, value in zip(saved, saved[len(saved) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (base.update if base is set else base.extend)(container, saved)


def _refill_attribute(owner: object, name: str, saved: object) -> None:
    if vars(owner).get(name, _ABSENT) is not saved:
        delattr(owner, name) if saved is _ABSENT else setattr(owner, name, saved)


def _refill_class(kind: type, saved: dict[str, Any]) -> None:
    for name in vars(kind).keys() | saved.keys():
        _refill_attribute(kind, name, saved.get(name, _ABSENT))


def _refill_globals(scope: dict[str, Any], saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        if value is _ABSENT:
            scope.pop(name, None)
        else:
            scope[name] = value


def _refill_array(array: Any, saved: Any) -> None:
    if array.tobytes() != saved.tobytes():
        array[...] = saved


def _has_values(tensor: torch.Tensor) -> bool:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_plain and tensor.layout is torch.strided and not tensor.is_meta


def _refill_tensor(tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor) -> None:
    if not torch.equal(tensor, values):
        tensor.data = memory.copy_(values)
