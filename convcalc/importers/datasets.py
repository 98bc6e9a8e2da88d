"""What is known of the usual image data sets, and of the transforms that reshape their images."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from convcalc.importers.scripts.run.patches import Around, Patches

# An image's channels and side, the classes (0 if an argument sets them), and the training images.
DATA_SETS = {
    **dict.fromkeys(["MNIST", "FashionMNIST", "KMNIST"], (1, 28, 10, 60_000)),
    "EMNIST": (1, 28, 0, 0),
    "CIFAR10": (3, 32, 10, 50_000),
    "CIFAR100": (3, 32, 100, 50_000),
    "SVHN": (3, 32, 10, 73_257),
    "STL10": (3, 96, 10, 5_000),
    **dict.fromkeys(["ImageFolder", "ImageNet", "CelebA", "Flowers102", "Food101"], (3, 0, 0, 0)),
}
KERAS_SETS = {name.lower(): DATA_SETS[name] for name in ("MNIST", "CIFAR10", "CIFAR100")}
KERAS_SETS["fashion_mnist"] = DATA_SETS["FashionMNIST"]
_KEEPS_SHAPE = re.compile(
    r"To(Tensor\w*|Image|PILImage|Dtype)|PILToTensor|ConvertImageDtype|Normalize|ColorJitter|\w*Flip"
    r"|GaussianBlur|\w+Augment(Wide)?|Random(Rotation|Affine|Erasing|Perspective|Grayscale|Invert)"
)


class LibraryCall(NamedTuple):
    name: str
    args: tuple[Any, ...]
    keywords: dict[str | None, Any]


def data_shape(owner: Any, call: LibraryCall) -> tuple[tuple[Any, ...], bool]:
    """Return the shape of a sample, if `owner.call` makes a data set, and whether that is sure."""
    name, args, keywords = call
    if name == "load_data" and str(owner) in KERAS_SETS:
        channels, side, *_ = KERAS_SETS[owner]
        return (side, side, 3) if channels == 3 else (side, side), True
    if name.endswith(("_from_directory", "_from_dataframe")):
        size = keywords.get("image_size", keywords.get("target_size", (256, 256)))
        depth = {"rgb": 3, "grayscale": 1}.get(str(keywords.get("color_mode", "rgb")))
        return (*size, depth) if type(size) is tuple else (), not args[1:]
    if name in DATA_SETS:
        transforms = (each for each in args if isinstance(each, LibraryCall))
        return _transformed(*DATA_SETS[name][:2], keywords.get("transform", next(transforms, None)))
    return _transformed(3, 0, call)[0] if name == "Compose" else (), False


def _transformed(channels: Any, side: int, transform: Any) -> tuple[tuple[Any, ...], bool]:
    size, is_size_sure, is_known, steps = (side, side), True, True, [transform]
    while steps:
        step = steps.pop(0)
        name, args, keywords = step if isinstance(step, LibraryCall) else ("", (), {})
        first = [*args, *keywords.values(), None][0]
        numbers = first if type(first) is tuple and first else (first,)
        if name == "Compose":
            steps[:0] = numbers
        elif re.fullmatch("Resize|Scale|(Center|Random|RandomResized)Crop", name):
            # With one number, `Resize` sets the shorter side and keeps the proportions.
            is_square = is_size_sure and size[0] == size[1] != 0 and not args[1:]
            size, is_size_sure = (numbers * 2)[:2], len(numbers) == 2 or "Crop" in name or is_square
        elif name == "Pad" and all(type(each) is int for each in (*numbers, *size)) and all(size):
            left, top, right, bottom = (numbers * 4)[:4]
            size = size[0] + top + bottom, size[1] + left + right
        elif name == "Grayscale":
            channels = first if args or keywords else 1
        else:
            is_known &= bool(_KEEPS_SHAPE.fullmatch(name)) and "expand" not in keywords
    return (channels, *size), is_size_sure and is_known


def _loading_late(load: Callable[..., None]) -> Callable[..., None]:
    """Wrap a data set's `__init__`, so that it loads only if its samples are asked for."""

    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        kind = type(self)
        if kind.__module__.startswith("torchvision.") and kind.__name__ in _WITH_CLASSES:
            self.classes = getattr(kind, "classes", [*map(str, range(DATA_SETS[kind.__name__][2]))])
            self.train = args[1] if args[1:] else kwargs.get("train", True)
            self._length = DATA_SETS[kind.__name__][3] if self.train else 10_000
            self._load, kind.__getattr__ = lambda: load(self, *args, **kwargs), _after_loading
        else:
            load(self, *args, **kwargs)

    return init


def _length(measure: Callable[[Any], int]) -> Callable[[Any], int]:
    """Wrap `__len__`, which `random_split` calls. These sets all have 10,000 test images."""
    return lambda self: vars(self).get("_length") or measure(self)


def _after_loading(self: Any, name: str) -> Any:
    if not name.startswith("_") and "_load" in vars(self):
        del self._length  # the script may go on to cut the data
        vars(self).pop("_load")()
    return object.__getattribute__(self, name)


_WITH_CLASSES = [name for name, (_, _, classes, _) in DATA_SETS.items() if classes]
_LATE, _LENGTH = Around(_loading_late), Around(_length)
WITHOUT_DATA: Patches = {
    "torchvision.datasets.mnist": {"MNIST.__init__": _LATE, "MNIST.__len__": _LENGTH},
    "torchvision.datasets.cifar": {"CIFAR10.__init__": _LATE, "CIFAR10.__len__": _LENGTH},
    "torchvision.datasets.stl10": {"STL10.__init__": _LATE},
}
