"""The sizes and types of the tensors that a file stores, by layer. Their values are never read."""

import io
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

from convcalc.importers.keras.config import Saved, Weight, snake_case

_MOST_TENSORS = 200_000
_MOST_UNPACKED = 64 * 2**20
_TRAINING = re.compile(r"optimizer|_?(compile_)?metrics|_loss")
_STATISTIC = re.compile(r"/(moving_\w+|mean|variance|count|vector_u)(:0)?$")


class Stored(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str


class _Member(io.RawIOBase):
    """An uncompressed file inside a zip. Python's own reader seeks by reading up to the place."""

    def __init__(self, file: io.BufferedReader, header: int, size: int) -> None:
        file.seek(header + 26)
        self._start = header + 30 + sum(struct.unpack("<HH", file.read(4)))
        self._file, self._size = file, size

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (0, self.tell(), self._size)[whence]
        return self._file.seek(self._start + origin + offset) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)


def note_stored_weights(model: Saved, path: Path) -> None:
    """Where they cannot be read, they stay unknown, and the configuration alone counts."""
    with suppress(Exception), path.open("rb") as file:  # h5py may be absent, or the part damaged
        start = file.peek(4)[:4]
        if start == b"\x89HDF":
            _take_names(model, file)
            _note_by_name(model, _tensors(file, "model_weights"))
        elif start.startswith(b"PK") and (member := _weights_in(file)):
            _note_by_class(model, _tensors(member, "/"))


def _take_names(model: Saved, file: IO[bytes]) -> None:
    """Keras 2 may leave a custom layer's name out of a Sequential's configuration."""
    import h5py

    with h5py.File(file, "r") as archive:
        names = archive["model_weights"].attrs.get("layer_names", ())
    for layer, name in zip(reversed(model.layers or ()), reversed(names), strict=False):
        if model.kind == "Sequential" and "name" not in layer.config:
            layer.name = name if isinstance(name, str) else name.decode()


def _weights_in(file: io.BufferedReader) -> Any:
    import zipfile

    archive = zipfile.ZipFile(file)
    entry = archive.getinfo("model.weights.h5")
    if entry.compress_type == zipfile.ZIP_STORED:
        return _Member(file, entry.header_offset, entry.file_size)
    if entry.compress_type == zipfile.ZIP_DEFLATED:
        with archive.open(entry) as member:
            return io.BytesIO(member.read(_MOST_UNPACKED))
    return None


def _tensors(file: IO[bytes], group: str) -> list[Stored]:
    """Through h5py's lower level, which is several times as fast."""
    import h5py

    found: list[Stored] = []
    with h5py.File(file, "r") as archive:
        root = archive[group].id

        def visit(name: bytes, info: Any) -> None:
            if info.type == h5py.h5o.TYPE_DATASET:
                if len(found) > _MOST_TENSORS:
                    raise OverflowError
                tensor = h5py.h5d.open(root, name)
                dtype = "bfloat16" if tensor.dtype.str[1:] == "V2" else tensor.dtype.name
                found.append(Stored(name.decode().replace("\\", "/"), tensor.shape, dtype))

        h5py.h5o.visit(root, visit, info=True)
    return found


def _grouped(tensors: Iterable[Stored], key: Callable[[Stored], Any]) -> dict[Any, list[Stored]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return groups


def _weights(tensors: list[Stored]) -> list[Weight]:
    """A .keras file only numbers them: four vectors of one length are a batch norm's."""
    weights = []
    for group in _grouped(tensors, lambda each: each.path.rpartition("/")[0]).values():
        is_norm = len(group) == 4 and all(each.shape == group[0].shape[:1] for each in group)
        for path, shape, dtype in group:
            is_statistic = _STATISTIC.search(path) or (is_norm and path.endswith(("/2", "/3")))
            weights.append(Weight(prod(shape), dtype, "float" in dtype and not is_statistic))
    return weights


def _note_by_class(model: Saved, tensors: list[Stored], depth: int = 0) -> None:
    """In .keras, the second Conv2D of a model is at `layers/conv2d_1`. A shared layer is stored once."""
    if model.kind == "SpectralNormalization":  # it stores its layer's kernel a second time
        is_own = _grouped(tensors, lambda each: each.path.split("/")[depth] == "vars")
        vector = _weights(is_own[True])[-1]
        model.weights = [*_weights(is_own[False]), vector._replace(is_trained=False)]
        return
    if model.layers is None:
        model.weights = _weights(tensors)
        return
    if model.kind == "TimeDistributed":
        _note_by_class(model.layers[0], tensors, depth + 1)
        return
    own = (each for each in tensors if not _TRAINING.match(each.path.split("/")[depth]))
    groups = _grouped(own, lambda each: each.path.split("/")[depth + 1])
    counts: Counter[str] = Counter()
    named = {}
    for layer in model.layers:
        if ".ops" not in (layer.module or ""):
            name = snake_case(layer.kind)
            named[f"{name}_{counts[name]}" if counts[name] else name] = layer
            counts[name] += 1
    if groups.keys() <= named.keys():
        for name, layer in named.items():
            _note_by_class(layer, groups.get(name, []), depth + 2)


def _note_by_name(model: Saved, tensors: list[Stored]) -> None:
    """In .h5, each layer of the outermost model has a group, within which paths only hint."""
    outermost = {layer.name for layer in model.layers or ()}
    found = _grouped(tensors, lambda each: _owner(each.path, outermost))
    for layer in model.layers or () if None not in found else ():
        inner = [each for each in layer.walk() if each.layers is None]
        names = {each.name for each in inner}
        groups = defaultdict(list)
        for tensor in found.get(layer.name, ()):
            path = tensor.path.removeprefix(layer.name)
            groups[inner[0].name if len(inner) == 1 else _owner(path, names)].append(tensor)
        if len(names) == len(inner) and None not in groups:
            for each in inner:
                each.weights = _weights(groups[each.name])


def _owner(path: str, names: set[str]) -> str | None:
    """The first of `names` along a path. A name may hold slashes itself."""
    parts = path.split("/")[:-1]
    runs = (
        "/".join(parts[at:end]) for at in range(len(parts)) for end in range(len(parts), at, -1)
    )
    return next((run for run in runs if run in names), None)
