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

from convcalc.core.spec.document import MOST_BYTES, MOST_LAYERS, MOST_NESTING, Document
from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.importers import Reader
from convcalc.importers.keras import structure
from convcalc.importers.keras.structure import Arguments, KerasWeight, LayerConfig, Output
from convcalc.importers.keras.translation import translate
from convcalc.importers.options import with_settings
from convcalc.wording import byte_size, excerpt

# This is ten times the largest of keras.applications.
MOST_CONFIG_BYTES = 16 * 2**20
# Parsed JSON can take 40 times its size, so its parts are bounded too.
_MOST_CONTAINERS = 500_000
_MOST_VALUES = 1_000_000
_ARCHIVES = (".keras", ".h5", ".hdf5")
_SAVE_WHOLE = 'save the whole model, with model.save("model.keras")'
_MOST_TENSORS = 200_000
_TRAINING = re.compile(r"optimizer|_?(compile_)?metrics|_loss")
_STATISTIC = re.compile(r"/(moving_\w+|mean|variance|count|vector_u)(:0)?$")
_KEEP_SHAPE = ("Activation", "ReLU", "LeakyReLU", "Softmax", "Dropout", "SpatialDropout2D")


def _read_config(root: Any, span: Span) -> structure.ModelConfig:
    match root:
        case {"modelTopology": {"node": _}}:
            message = "the file is a TensorFlow.js graph model, which no longer has layers"
            raise refuse("bad-model", message, span, "give the Keras model that it was made from")
        case {"modelTopology": {"model_config": inner} | inner}:  # TensorFlow.js
            root = inner
    model = _read_layer(root, "the model", span)
    if any(map(_is_keras1, model.walk())):
        message = "the model was saved by Keras 1, whose settings have other names and meanings"
        raise refuse("bad-model", message, span, "load it with Keras 2.2, and save it again")
    if model.layers is None:
        cause = f"`{excerpt(model.kind)}` is not a Sequential or functional model"
        message = f"{cause}, so the file does not say how its layers are connected"
        way = "give the script that defines it, as in model.py:Net, or call convcalc.summary(model)"
        raise refuse("unsupported-operation", message, span, way)
    _mark_first_copies(model)
    # Keras 3 never writes the first two, and writes `trainable` for every model.
    is_keras2 = any(
        "batch_input_shape" in layer.config
        or (layer.kind == "Sequential" and "trainable" not in layer.config)
        for layer in model.walk()
    )
    is_keras2 &= not str(root.get("keras_version")).startswith("3")
    return structure.ModelConfig(model, is_keras2)


def _is_keras1(layer: LayerConfig) -> bool:
    is_old_dense = layer.kind == "Dense" and "output_dim" in layer.config
    return is_old_dense or (layer.module is None and "border_mode" in layer.config)


def _mark_first_copies(model: LayerConfig) -> None:
    """Keras gives a layer its `shared_object_id` on meeting it again, which is too late for a
    first copy inside a nested model."""
    unmarked: dict[str, LayerConfig] = {}
    seen = set()
    for layer in model.walk():
        if layer.shared_id is None:
            unmarked[layer.name] = layer
        elif layer.shared_id not in seen:
            seen.add(layer.shared_id)
            first = unmarked.pop(layer.name, None)
            if first and _plain_settings(first) == _plain_settings(layer):
                first.shared_id = layer.shared_id


def _check_no_twins(model: LayerConfig, span: Span) -> None:
    """Refuse equal layers with weights that have one name, as JSON does not mark a shared layer."""
    seen = set()
    for layer in model.walk():
        has_weights = layer.kind == "Bidirectional" or "_initializer" in " ".join(layer.config)
        twin = repr([layer.name, _plain_settings(layer), layer.input_shapes])
        if has_weights and layer.shared_id is None and twin in seen:
            doubt = "JSON does not say whether that is one shared layer or two"
            message = f"the layer `{excerpt(layer.name)}` is in the model twice, and {doubt}"
            raise refuse("bad-model", message, span, "give the .keras file, or the script")
        seen.add(twin)


def _plain_settings(layer: LayerConfig) -> dict[str, Any]:
    """Return the settings without objects such as initializers, whose ids differ between copies."""
    settings = layer.config.items()
    return {key: each for key, each in settings if key != "layers" and not isinstance(each, dict)}


def _read_layer(entry: Any, where: str, span: Span, depth: int = 0) -> LayerConfig:
    match entry:
        case {"class_name": "Sequential" as kind, "config": list(layers)}:  # before Keras 2.2.3
            config: dict[str, Any] = {"layers": layers}
        case {"class_name": str(kind), "config": dict(config)}:
            pass
        case _:
            raise structure.malformed(f"{where} needs `class_name` and `config`", span)
    name = entry.get("name") or config.get("name") or kind.lower()
    if not isinstance(name, str) or not name.strip():
        raise structure.malformed(f"the name of {where} is {excerpt(name)}", span)
    layer = LayerConfig(name, kind, config)
    layer.batch_shape = config.get("batch_shape") or config.get("batch_input_shape")
    if isinstance(shared_id := entry.get("shared_object_id"), int):
        layer.shared_id = shared_id
    if kind in ("Sequential", "Pipeline", "Functional", "Model") or "input_layers" in config:
        _read_model(layer, entry, span, depth)
    elif kind == "TimeDistributed":
        layer.layers = [_read_layer(config.get("layer"), f"the layer of {name}", span, depth + 1)]
        layer.size += layer.layers[0].size
    if "module" in entry:
        layer.module = str(entry["module"])
        layer.is_custom = not structure.is_keras_own(layer.module)
    if str(registered := entry.get("registered_name")).startswith(structure.EXPORTED):
        layer.kind, layer.is_custom = registered, False
    match entry:
        case {"build_config": {"input_shape": [[*_], *_] as shapes}}:
            layer.input_shapes[0] = shapes
        case {"build_config": {"input_shape": [_, *_] as shape}}:
            layer.input_shapes[0] = [shape]
    return layer


def _infer_sequence_shapes(layers: list[LayerConfig]) -> None:
    """Give each layer the output shape that the next one was built for."""
    shape = None
    for layer in reversed(layers):
        layer.note_shape(0, 0, shape)
        if 0 in layer.input_shapes and layer.shared_id is None:
            shape = layer.input_shapes[0][0]
        elif layer.is_custom or layer.kind not in _KEEP_SHAPE:
            shape = None


def _read_model(model: LayerConfig, entry: dict[str, Any], span: Span, depth: int) -> None:
    if depth > MOST_NESTING:
        raise refuse("limit", f"models nest more than {MOST_NESTING} levels deep", span)
    entries = model.config.get("layers")
    if not isinstance(entries, list):
        raise structure.malformed(f"{model.name} needs a list of `layers`", span)
    _check_size(len(entries), span)
    model.layers = [
        _read_layer(each, f"layer {number} of {model.name}", span, depth + 1)
        for number, each in enumerate(entries, 1)
    ]
    if model.kind in ("Sequential", "Pipeline"):
        model.size += sum(layer.size for layer in model.layers)
        _infer_sequence_shapes(model.layers)
        built = entry.get("build_config")
        model.batch_shape = (
            (model.layers and model.layers[0].batch_shape)
            or model.config.get("build_input_shape")
            or (built.get("input_shape") if isinstance(built, dict) else None)
        )
    else:
        _read_graph(model, entries, span)
        structure.infer_output_shapes(model)
        model.size += sum(layer.size * len(layer.calls) for layer in model.layers)
    _check_size(model.size - 1, span)


def _check_size(layers: int, span: Span) -> None:
    if layers > MOST_LAYERS + 1:
        raise refuse("limit", f"the model has more than {MOST_LAYERS:,} layers", span)


def _read_graph(model: LayerConfig, entries: list[Any], span: Span) -> None:
    layers = model.layers or []
    if len({layer.name for layer in layers}) < len(layers):
        raise structure.malformed(f"two layers of {model.name} have one name", span)
    # A nested model's own graph counts as its call 0: throughout in Keras 2, and in Keras 3
    # only among the outputs, and only if it is functional.
    skipped: set[str] = set()
    skipped_in_outputs = {layer.name for layer in layers if layer.outputs is not None}
    for layer, entry in zip(layers, entries, strict=True):
        nodes = entry.get("inbound_nodes", [])
        if not isinstance(nodes, list):
            raise structure.malformed(f"`inbound_nodes` of {layer.name} must be a list", span)
        if layer.layers and nodes and not _is_keras3_call(nodes[0]) and layer.layers[0].batch_shape:
            skipped.add(layer.name)
    for layer, entry in zip(layers, entries, strict=True):
        for node in entry.get("inbound_nodes", []):
            call = Arguments(**node) if _is_keras3_call(node) else _old_call(node, skipped)
            if not (isinstance(call.args, list) and isinstance(call.kwargs, dict)):
                raise structure.malformed(f"a call of {layer.name} needs `args` and `kwargs`", span)
            layer.calls.append(call)
    model.inputs = _with_outputs(model.config.get("input_layers"), set())
    model.outputs = _with_outputs(model.config.get("output_layers"), skipped | skipped_in_outputs)
    for key, ends in ("input_layers", model.inputs), ("output_layers", model.outputs):
        if {type(end) for end in structure.leaves(ends)} != {Output}:
            what = f"`{key}` of {model.name} must hold [layer, call, output]"
            raise structure.malformed(what, span)


def _is_keras3_call(node: Any) -> bool:
    return isinstance(node, dict) and node.keys() == {"args", "kwargs"}


def _with_outputs(value: Any, skipped: set[str]) -> Any:
    """Return `value` with an Output for each [layer, call, output], its calls counted from 0."""
    if output := structure.as_output(value):
        return output._replace(call=output.call - (output.layer in skipped))
    if isinstance(value, dict):
        return {key: _with_outputs(item, skipped) for key, item in value.items()}
    return [_with_outputs(item, skipped) for item in value] if isinstance(value, list) else value


def _old_call(node: Any, skipped: set[str]) -> Arguments:
    """Read a call from Keras 2, which keeps the other arguments inside the first one's tensors."""
    kwargs: dict[str, Any] = {}

    def argument(value: Any) -> Any:
        match value:
            case [str(layer), int(call), third, *rest]:
                if rest and isinstance(rest[0], dict):
                    kwargs.update(_with_outputs(rest[0], skipped))
                if layer == "_CONSTANT_VALUE":
                    return third
                return _with_outputs([layer, call, third], skipped)
            case list():
                return [*map(argument, value)]
            case dict():
                return {key: argument(item) for key, item in value.items()}
        return value

    return Arguments([argument(node)], kwargs)


def _too_large(span: Span) -> SpecError:
    most = f"{byte_size(MOST_CONFIG_BYTES)}, or {_MOST_VALUES:,} values"
    return refuse("limit", f"the model's configuration is larger than convcalc reads: {most}", span)


class _BoundedFile(io.FileIO):
    """A file that refuses large reads, since HDF5 cannot tell a text's length without reading it."""

    def readinto(self, buffer: Any) -> int | None:
        if len(buffer) > 2 * MOST_CONFIG_BYTES:
            raise _too_large(Span(Source(str(self.name))))
        return super().readinto(buffer)


def _config_bytes(path: Path) -> bytes:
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


def _parse(data: bytes, span: Span) -> Any:
    containers, values = data.count(b"{") + data.count(b"["), data.count(b",")
    if len(data) > MOST_CONFIG_BYTES or containers > _MOST_CONTAINERS or values > _MOST_VALUES:
        raise _too_large(span)
    try:
        root = json.loads(data, object_hook=structure.unwrapped)
    except ValueError as error:
        message = f"the model's configuration is not valid JSON ({error})"
        raise refuse("bad-model", message, span) from None
    if isinstance(root, str):  # json.dump(model.to_json(), file)
        return _parse(root.encode(errors="replace"), span)
    return root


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


def _read_stored_weights(model: LayerConfig, path: Path) -> None:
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
            name = structure.snake_case(layer.kind)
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
        config = _read_config(_parse(_config_bytes(path) if path else source.data, span), span)
    except RecursionError:
        raise too_deep from None
    if not source.name.lower().endswith(_ARCHIVES):
        _check_no_twins(config.model, span)
    if path:
        _read_stored_weights(config.model, path)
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
