"""Keras's image data sets, of which a model may ask the shape. Nothing is downloaded."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

from convcalc.importers.keras.standin.unknown import ACTIVE, NeedsKeras
from convcalc.importers.scripts.failures import Refusal

# An image's shape, a label's, the size of the training set, and the number of classes.
SETS = {
    "mnist": ((28, 28), (), 60_000, 10),
    "fashion_mnist": ((28, 28), (), 60_000, 10),
    "cifar10": ((32, 32, 3), (1,), 50_000, 10),
    "cifar100": ((32, 32, 3), (1,), 50_000, 100),
}


class Unloaded:
    """An array that has a shape, and no values."""

    def __init__(self, shape: Sequence[int], classes: int | None = None) -> None:
        self.shape, self.ndim, self.classes = tuple(shape), len(shape), classes

    def __len__(self) -> int:
        return self.shape[0]

    def _hollow(self) -> Any:
        import numpy as np

        return np.broadcast_to(np.uint8(0), self.shape)

    def reshape(self, *sizes: Any) -> "Unloaded":
        return Unloaded(self._hollow().reshape(*sizes).shape, self.classes)

    def __getitem__(self, key: Any) -> "Unloaded":
        return Unloaded(self._hollow()[key].shape)

    def astype(self, *args: Any, **kwargs: Any) -> "Unloaded":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        self.classes = None

    def _combined(self, other: Any) -> "Unloaded":
        import numpy as np

        return Unloaded(np.broadcast_shapes(self.shape, getattr(other, "shape", ())))

    __add__ = __sub__ = __mul__ = __truediv__ = __rmul__ = _combined

    def mean(self, axis: Any = None) -> "Unloaded":
        gone = range(self.ndim) if axis is None else axis if isinstance(axis, tuple) else [axis]
        kept = (at for at in range(self.ndim) if at not in gone and at - self.ndim not in gone)
        return Unloaded([self.shape[at] for at in kept])

    std = max = min = mean

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Unloaded":
        if function.__name__ == "unique" and self.classes and not (args[1:] or kwargs):
            return Unloaded([self.classes])
        if function.__name__ in ("mean", "std", "max", "min"):
            return self.mean(*args[1:], **kwargs)
        if function.__name__ not in ("expand_dims", "reshape", "squeeze", "transpose"):
            self._values()
        return Unloaded(function(self._hollow(), *args[1:], **kwargs).shape, self.classes)

    def _values(self, *args: Any, **kwargs: Any) -> NoReturn:
        advice = "write out the sizes that the model takes from the data"
        raise Refusal("download-refused", "the model needs the values of a data set", advice)

    __array__ = __iter__ = __bool__ = __eq__ = __lt__ = __gt__ = _values
    __int__ = __index__ = __float__ = _values


def load_data(name: str, data_format: Callable[[], str], *args: Any, **kwargs: Any) -> Any:
    image, label, count, classes = SETS[name]
    if data_format() == "channels_first" and image[2:]:
        image = image[::-1]
    if "coarse" in (*args, *kwargs.values()):
        classes = 20
    return tuple((Unloaded([n, *image]), Unloaded([n, *label], classes)) for n in (count, 10_000))


def to_categorical(labels: Any, num_classes: int | None = None, **_: Any) -> Unloaded:
    if not (count := num_classes or getattr(labels, "classes", None)):
        raise NeedsKeras("`to_categorical` without `num_classes`")
    return Unloaded([len(labels), count])


def also_unloaded(real: Callable[..., Any]) -> Callable[..., Any]:
    """Keras's own `to_categorical`, for all other labels."""
    return lambda y, *a, **k: (to_categorical if isinstance(y, Unloaded) else real)(y, *a, **k)


def provided(dotted: str) -> Any:
    match dotted.split("."):
        case ["keras", "datasets", name, "load_data"] if name in SETS:
            return partial(load_data, name, lambda: ACTIVE[-1].data_format)
        case ["keras", "utils", *_, "to_categorical"]:
            return to_categorical
    return None
