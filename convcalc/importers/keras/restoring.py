"""Putting Keras's objects back as they were, since calling a layer builds it and records the call."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from operator import is_
from typing import Any

from convcalc.importers.keras.config import is_keras_own
from convcalc.importers.keras.versions import Keras3

_CONTAINERS = OrderedDict, dict, list, set
_HOLDERS = ("Operation", "Tracker", "Layer", "TrackableDataStructure")


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


@cache
def _holds_state(kind: type) -> bool:
    """Layers, what tracks their parts, and the modules that they are on PyTorch's backend."""
    bases = (each for each in kind.__mro__ if is_keras_own(each.__module__))
    return hasattr(kind, "named_parameters") or any(each.__name__ in _HOLDERS for each in bases)


def _containers(roots: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each that the layers hold, their attributes included, with its plain type."""
    pending, seen = list(roots), set()
    while pending:
        each = pending.pop()
        if isinstance(each, tuple):
            pending += each
        elif id(each) not in seen:
            seen.add(id(each))
            kind: type = type(each)
            if plain := next((plain for plain in _CONTAINERS if issubclass(kind, plain)), None):
                yield each, plain
                pending += _content(each)
            if _holds_state(kind):
                # Keras 2 puts a proxy around a dict.
                pending.append(each.__wrapped__ if kind.__name__ == "_DictWrapper" else vars(each))


@contextmanager
def restored(version: Keras3, models: Iterable[Any]) -> Iterator[None]:
    """With Keras's settings and name counters, and the random state that seeds its initializers."""
    roots, settings = [*models, version.global_state()], version.keras.backend
    kept = [(each, plain, plain(each), _content(each)) for each, plain in _containers(roots)]
    state = random.getstate()
    layout, dtype = settings.image_data_format(), settings.floatx()
    try:
        yield
    finally:
        for each, plain, copy, before in kept:
            now = _content(each)
            if len(now) != len(before) or not all(map(is_, now, before)):
                plain.clear(each)  # the plain type's own methods, as Keras's track what they get
                (list.extend if plain is list else plain.update)(each, copy)
        random.setstate(state)
        settings.set_image_data_format(layout)
        settings.set_floatx(dtype)
