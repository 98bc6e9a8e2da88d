"""Reading .keras, .h5 and JSON files: the configuration, and the sizes of the stored tensors."""

import io
import json
import re
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any, NamedTuple

from convcalc.core.spec.document import MOST_BYTES, Document
from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.importers import Reader
from convcalc.importers.keras.dialects import check_no_twins, read_config
from convcalc.importers.keras.structure import KerasWeight, LayerConfig, snake_case, unwrapped
from convcalc.importers.keras.translation import translate
from convcalc.importers.options import with_settings
from convcalc.wording import byte_size

# This is ten times the largest of keras.applications.
MOST_CONFIG_BYTES = 16 * 2**20
# Parsed JSON can take 40 times its size, so its parts are bounded too.
_MOST_CONTAINERS = 500_000
_MOST_VALUES = 1_000_000
_ARCHIVES = (".keras", ".h5", ".hdf5")
_SAVE_WHOLE = 'save the whole model, with model.save("model.keras")'


def _too_large(span: Span) -> SpecError:
    most = f"{byte_size(MOST_CONFIG_BYTES)}, or {_MOST_VALUES:,} values"
    return refuse("limit", f"the model's configuration is larger than convcalc reads: {most}", span)


class _BoundedFile(io.FileIO):
    """A file that refuses large reads, since HDF5 cannot tell a text's length without reading it."""

    def readinto(self, buffer: Any) -> int | None:
        if len(buffer) > 2 * MOST_CONFIG_BYTES:
            raise _too_large(Span(Source(str(self.name))))
        return super().readinto(buffer)


def config_bytes(path: Path) -> bytes:
    """Return the file's JSON. Its content decides: before 2.12, Keras wrote HDF5 into .keras files."""
    span = Span(Source(str(path)))
    with io.BufferedReader(_BoundedFile(path)) as file:
        start = file.peek(4)[:4]
        if start not in (b"PK\x03\x04", b"\x89HDF"):
            if path.suffix.lower() in _ARCHIVES and not start.startswith(b"{"):
                message = "the file is neither a .keras archive nor an HDF5 file"
                raise refuse("bad-model", message, span, _SAVE_WHOLE)
            return file.read(MOST_CONFIG_BYTES + 1)
        try:
            config = _from_zip(file) if start.startswith(b"PK") else _from_hdf5(file)
        except (SpecError, UsageError):
            raise
        except Exception as error:  # both libraries raise a dozen types for damaged files
            message = f"the file is damaged or cut short ({error})"
            raise refuse("bad-model", message, span) from None
    if config is None:
        message = "the file holds no model configuration; it may hold only weights"
        raise refuse("bad-model", message, span, _SAVE_WHOLE)
    return config


def _from_zip(file: IO[bytes]) -> bytes | None:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        if "config.json" not in archive.namelist():
            return None
        # Python unpacks the other methods without a bound.
        if archive.getinfo("config.json").compress_type > zipfile.ZIP_DEFLATED:
            raise ValueError("Keras does not use its kind of compression")
        with archive.open("config.json") as member:
            return member.read(MOST_CONFIG_BYTES + 1)


def _opened(hdf5_file: IO[bytes] | io.RawIOBase) -> Any:
    try:
        import h5py
    except (ImportError, ValueError):  # the second comes if it was built for another NumPy
        raise UsageError("reading an HDF5 file needs h5py: run pip install -U h5py") from None
    return h5py.File(hdf5_file, "r")


def _from_hdf5(file: IO[bytes]) -> bytes | None:
    with _opened(file) as archive:
        config = archive.attrs.get("model_config")
    if isinstance(config, str):
        return config.encode(errors="surrogateescape")
    return config if isinstance(config, bytes) else None


def parse(data: bytes, span: Span) -> Any:
    containers, values = data.count(b"{") + data.count(b"["), data.count(b",")
    if len(data) > MOST_CONFIG_BYTES or containers > _MOST_CONTAINERS or values > _MOST_VALUES:
        raise _too_large(span)
    try:
        root = json.loads(data, object_hook=unwrapped)
    except ValueError as error:
        message = f"the model's configuration is not valid JSON ({error})"
        raise refuse("bad-model", message, span) from None
    if isinstance(root, str):  # json.dump(model.to_json(), file)
        return parse(root.encode(errors="replace"), span)
    return root


_MOST_TENSORS = 200_000
_TRAINING = re.compile(r"optimizer|_?(compile_)?metrics|_loss")
_STATISTIC = re.compile(r"/(moving_\w+|mean|variance|count|vector_u)(:0)?$")


class StoredTensor(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: str


class _ZipMember(io.RawIOBase):
    """An uncompressed file inside a zip. It seeks at once, where `zipfile` reads up to the place."""

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        import zipfile

        entry = zipfile.ZipFile(file).getinfo(name)
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError("Keras does not compress its weights")
        file.seek(entry.header_offset + 26)
        self._start = entry.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        self._file, self._size = file, entry.file_size

    def seek(self, offset: int, whence: int = 0) -> int:
        origin = (0, self.tell(), self._size)[whence]
        return self._file.seek(self._start + origin + offset) - self._start

    def tell(self) -> int:
        return self._file.tell() - self._start

    def readinto(self, buffer: Any) -> int:
        return self._file.readinto(buffer)


def read_stored_weights(model: LayerConfig, path: Path) -> None:
    """Give each layer its `weights`. If they cannot be read, the configuration alone counts."""
    with suppress(Exception), path.open("rb") as file:  # h5py may be absent, or the part damaged
        start = file.peek(4)[:4]
        if start == b"\x89HDF":
            with _opened(file) as archive:
                _restore_names(model, archive["model_weights"].attrs.get("layer_names", ()))
                _assign_by_name(model, _tensors(archive["model_weights"]))
        elif start.startswith(b"PK"):
            with _opened(_ZipMember(file, "model.weights.h5")) as archive:
                _assign_by_class(model, _tensors(archive["/"]))


def _restore_names(model: LayerConfig, names: Sequence[str | bytes]) -> None:
    """Restore the names of custom layers, which Keras 2 may leave out of a Sequential."""
    for layer, name in zip(reversed(model.layers or ()), reversed(names), strict=False):
        if model.kind == "Sequential" and "name" not in layer.config:
            layer.name = name if isinstance(name, str) else name.decode()


def _tensors(group: Any) -> list[StoredTensor]:
    """List the tensors through h5py's low-level interface, which is several times as fast."""
    import h5py

    found: list[StoredTensor] = []

    def visit(name: bytes, info: Any) -> None:
        if info.type == h5py.h5o.TYPE_DATASET:
            if len(found) > _MOST_TENSORS:
                raise OverflowError
            tensor = h5py.h5d.open(group.id, name)
            dtype = "bfloat16" if tensor.dtype.str[1:] == "V2" else tensor.dtype.name
            found.append(StoredTensor(name.decode().replace("\\", "/"), tensor.shape, dtype))

    h5py.h5o.visit(group.id, visit, info=True)
    return found


def _grouped(
    tensors: Iterable[StoredTensor], key: Callable[[StoredTensor], Any]
) -> dict[Any, list[StoredTensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor)].append(tensor)
    return groups


def _as_weights(tensors: list[StoredTensor]) -> list[KerasWeight]:
    """Return the weights. A .keras file has no names, so four equal vectors are a batch norm's."""
    weights = []
    for group in _grouped(tensors, lambda each: each.path.rpartition("/")[0]).values():
        is_norm = len(group) == 4 and all(each.shape == group[0].shape[:1] for each in group)
        for path, shape, dtype in group:
            is_statistic = _STATISTIC.search(path) or (is_norm and path.endswith(("/2", "/3")))
            weights.append(KerasWeight(prod(shape), dtype, "float" in dtype and not is_statistic))
    return weights


def _assign_by_class(model: LayerConfig, tensors: list[StoredTensor], depth: int = 0) -> None:
    """Assign a .keras file's tensors. The second Conv2D of a model is at `layers/conv2d_1`."""
    if model.kind == "SpectralNormalization":  # it stores its layer's kernel a second time
        is_own = _grouped(tensors, lambda each: each.path.split("/")[depth] == "vars")
        vector = _as_weights(is_own[True])[-1]
        model.weights = [*_as_weights(is_own[False]), vector._replace(is_trained=False)]
        return
    if model.layers is None:
        model.weights = _as_weights(tensors)
        return
    if model.kind == "TimeDistributed":
        _assign_by_class(model.layers[0], tensors, depth + 1)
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
            _assign_by_class(layer, groups.get(name, []), depth + 2)


def _assign_by_name(model: LayerConfig, tensors: list[StoredTensor]) -> None:
    """Assign an .h5 file's tensors. Each layer of the outermost model has a group of its name."""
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
                each.weights = _as_weights(groups[each.name])


def _owner(path: str, names: set[str]) -> str | None:
    """Return the first of `names` along a path. A name may hold slashes itself."""
    parts = path.split("/")[:-1]
    runs = (parts[at:end] for at in range(len(parts)) for end in range(len(parts), at, -1))
    return next((run for run in map("/".join, runs) if run in names), None)


def read_file(source: Source) -> Reader:
    """Return the reader of a .keras, .h5 or JSON file. It is opened unless `source` holds all of it."""
    path = Path(source.name) if source.is_file and not 0 < len(source.data) <= MOST_BYTES else None
    # The JSON is one long line that nobody typed, so findings point at the file as a whole.
    span = Span(Source(source.name, is_file=source.is_file))
    too_deep = refuse("limit", "the model's configuration is nested too deeply", span)
    try:
        config = read_config(parse(config_bytes(path) if path else source.data, span), span)
    except RecursionError:
        raise too_deep from None
    if not source.name.lower().endswith(_ARCHIVES):
        check_no_twins(config.model, span)
    if path:
        read_stored_weights(config.model, path)
    # Only the file's own input shows which classes of an .h5 file are not what their names say.
    is_checked = not any(each.weights and each.module is None for each in config.model.walk())

    def translated(input: Any, overrides: Mapping[str, Any]) -> Document:
        nonlocal is_checked
        try:
            if (input is not None or overrides) and not is_checked:
                with suppress(SpecError, UsageError):
                    translate(config, span.source, None, {})
            is_checked = True
            return translate(config, span.source, input, overrides)
        except RecursionError:
            raise too_deep from None

    return partial(with_settings, translated)
