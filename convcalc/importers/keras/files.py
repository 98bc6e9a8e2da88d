"""The configuration inside a .keras, .h5 or JSON file, read within fixed bounds."""

import io
import json
from pathlib import Path
from typing import IO, Any, NamedTuple

from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.wording import byte_size

# Ten times the largest of keras.applications.
MOST_BYTES = 16 * 2**20
# Parsed JSON can take 40 times its size, so its parts are bounded too.
_MOST_CONTAINERS = 500_000
_MOST_VALUES = 1_000_000
_SAVE_WHOLE = 'save the whole model, with model.save("model.keras")'


class Output(NamedTuple):
    """One output of one call of a layer, as the file refers to it."""

    layer: str
    call: int
    position: int
    shape: Any = None
    """With the batch axis, where the file tells it."""


def as_output(value: Any) -> Output | None:
    match value:
        case [str(layer), int(call), int(position)]:
            return Output(layer, call, position)
    return None


def _too_large(span: Span) -> SpecError:
    return refuse(
        "limit",
        f"the model's configuration is larger than convcalc reads: "
        f"{byte_size(MOST_BYTES)}, or {_MOST_VALUES:,} values",
        span,
    )


class _Bounded(io.FileIO):
    """HDF5 cannot tell a text's length without reading it, so the bound is put on the reads."""

    def readinto(self, buffer: Any) -> int | None:
        if len(buffer) > 2 * MOST_BYTES:
            raise _too_large(Span(Source(str(self.name))))
        return super().readinto(buffer)


def config_bytes(path: Path) -> bytes:
    """The content decides, not the suffix: before 2.12, Keras wrote HDF5 into .keras files."""
    span = Span(Source(str(path)))
    with io.BufferedReader(_Bounded(path)) as file:
        start = file.peek(4)[:4]
        if start not in (b"PK\x03\x04", b"\x89HDF"):
            if path.suffix.lower() in (".keras", ".h5", ".hdf5") and not start.startswith(b"{"):
                message = "the file is neither a .keras archive nor an HDF5 file"
                raise refuse("bad-model", message, span, _SAVE_WHOLE)
            return file.read(MOST_BYTES + 1)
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
            return member.read(MOST_BYTES + 1)


def _from_hdf5(file: IO[bytes]) -> bytes | None:
    try:
        import h5py
    except (ImportError, ValueError):  # the second, if it was built for another NumPy
        raise UsageError("reading an HDF5 file needs h5py: run pip install -U h5py") from None

    with h5py.File(file, "r") as archive:
        config = archive.attrs.get("model_config")
    if isinstance(config, str):
        return config.encode(errors="surrogateescape")
    return config if isinstance(config, bytes) else None


def parse(data: bytes, span: Span) -> Any:
    if (
        len(data) > MOST_BYTES
        or data.count(b"{") + data.count(b"[") > _MOST_CONTAINERS
        or data.count(b",") > _MOST_VALUES
    ):
        raise _too_large(span)
    try:
        root = json.loads(data, object_hook=unwrapped)
    except ValueError as error:
        message = f"the model's configuration is not valid JSON ({error})"
        raise refuse("bad-model", message, span) from None
    if isinstance(root, str):  # json.dump(model.to_json(), file)
        return parse(root.encode(errors="replace"), span)
    return root


def unwrapped(fields: dict[str, Any]) -> Any:
    """Python's values, out of the wrappers that Keras writes around them."""
    if str(fields.get("class_name", ""))[:2] != "__":
        return fields
    match fields:
        case {"class_name": "__keras_tensor__", "config": {"keras_history": history} as tensor}:
            output = as_output(history)
            return output._replace(shape=tensor.get("shape")) if output else fields
        case {"class_name": "__slice__", "config": bounds}:
            return bounds
        case {"class_name": "__ellipsis__"}:
            return ...
        case {"config": {"value": value}} | {"items": value}:  # tuples and arrays
            return value
    return fields
