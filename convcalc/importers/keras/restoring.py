"""Putting Keras's objects back as they were, since calling a layer builds it and records the call."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any

import keras
from keras.src.backend.common import global_state
from keras.src.utils.tracking import Tracker

_CONTAINERS = OrderedDict, dict, list, set


def _content(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _is_torch_module(value: Any) -> bool:
    return hasattr(type(value), "named_parameters")


def _containers(roots: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    """Each that the layers hold, their attributes included, with its plain type."""
    pending, seen = list(roots), set()
    while pending:
        each = pending.pop()
        if isinstance(each, tuple):
            pending += each
        elif id(each) not in seen:
            seen.add(id(each))
            if plain := next((kind for kind in _CONTAINERS if issubclass(type(each), kind)), None):
                yield each, plain
                pending += _content(each)
            elif isinstance(each, keras.Operation | Tracker) or _is_torch_module(each):
                pending.append(vars(each))


@contextmanager
def restored(models: Iterable[Any]) -> Iterator[None]:
    """With Keras's settings and name counters, and the random state that seeds its initializers."""
    roots = [*models, vars(global_state.GLOBAL_STATE_TRACKER)]
    kept = [(each, plain, plain(each), _content(each)) for each, plain in _containers(roots)]
    state = random.getstate()
    layout, dtype = keras.config.image_data_format(), keras.config.floatx()
    try:
        yield
    finally:
        for each, plain, copy, before in kept:
            now = _content(each)
            if len(now) != len(before) or not all(map(is_, now, before)):
                plain.clear(each)  # the plain type's own methods, as Keras's track what they get
                (list.extend if plain is list else plain.update)(each, copy)
        random.setstate(state)
        keras.config.set_image_data_format(layout)
        keras.config.set_floatx(dtype)
