"""The spec that a Keras model is written into, and the call of one layer that adds rows to it."""

import json
import re
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any, NamedTuple

from convcalc.core.layers import Layer, Shape
from convcalc.core.layers.catalog import TYPES
from convcalc.core.spec.document import RawLayer
from convcalc.core.spec.entries import read_entry
from convcalc.core.spec.nodes import make_layer
from convcalc.core.spec.overrides import by_layer
from convcalc.diagnostics import Diagnostic, Source, SpecError
from convcalc.importers.builder import Builder, Tensor, Unread
from convcalc.importers.keras.structure import LayerConfig, dtype_of, leaves, map_leaves
from convcalc.importers.operations import Operations
from convcalc.wording import excerpt

Keys = dict[str, Any]

_NOT_COMPUTING = ("name", "trainable", "dtype")


class Figures(NamedTuple):
    params: int
    trainable: int
    biases: int
    macs: int


class KerasBuilder(Builder):
    """A Builder that knows frames: inside a TimeDistributed, tensors have the shape of one frame."""

    def __init__(self, source: Source, name: str, *, channels_first: bool) -> None:
        super().__init__(source, name, "keras", channels_first=channels_first)
        self.is_keras2 = False
        self.batch: int | None = None
        self.has_own_input = True
        """Whether the input, and each setting so far, is one that the model was built with."""
        self.is_resized = False
        """Whether the input differs from the one that the model was built with."""
        self.overrides: Mapping[str, Any] = {}
        """What `--set` gave for `ROW.shape` and `ROW.params`."""
        self.changes: dict[str, list[tuple[str, Any]]] = {}
        """The keys that `--set` gave for each row, by the name of its layer's first call."""
        self.code_reads_sizes = False
        """Whether a row's keys were worked out from a shape."""
        self.frames: tuple[int, ...] = ()
        self.folded: dict[str, tuple[int, ...]] = {}
        """The frames of each row that the model has moved into its batch."""
        self.repeated_calls: dict[Hashable, list[str]] = {}
        self.refused: Mapping[Hashable, Diagnostic] = {}
        self.done: set[LayerConfig] = set()

    def take_overrides(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = overrides
        for name, pairs in by_layer(overrides.items()).items():
            self.changes[_without_call_number(name)] = pairs

    def row(self, kind: str, name: str, *inputs: Tensor, **keys: Any) -> Tensor:
        whole = [with_frames(x, self.frames) for x in inputs]
        keys.setdefault("per_frame", len(self.frames) or None)
        if like := keys.get("like"):
            keys["like"] = with_frames(like, self.frames)
        return without_frames(self.add(kind, name, *whole, **keys), len(self.frames))

    def layer(self, name: str) -> Layer:
        keys = self.layers[name]
        if not (changes := self.changes.get(_without_call_number(name)) if self.changes else None):
            return super().layer(name)
        self.has_own_input &= keys["type"] == "custom"
        own = [pair for pair in keys.items() if pair[0] != "type"]
        entry = read_entry(RawLayer(keys["type"], own, keys.span))
        entry.keys.override(changes)
        return make_layer(entry, self.context._replace(dims=3))

    def figures_since(self, count: int) -> Figures:
        """Return the figures of the rows after the first `count`. None of them may be broken."""
        params = trainable = biases = macs = 0
        for name in self.rows_since(count):
            layer = self.layer(name)
            shapes = self.arriving[name] or [Shape(())]
            tensors = layer.parameters(*shapes)
            if layer.activation:
                tensors = [*tensors, *layer.activation.parameters(layer.output_shape(*shapes))]
            for role, shape in tensors:
                params += prod(shape)
                trainable += prod(shape) if role != "statistic" and layer.trainable else 0
                biases += prod(shape) if role == "bias" else 0
            macs += layer.macs(*shapes) or 0
        return Figures(params, trainable, biases, macs // prod(self.frames))


def _without_call_number(name: str) -> str:
    return re.sub(r"_call\d+(?=\.|$)", "", name).lower()


def with_frames(x: Tensor, frames: tuple[int, ...]) -> Tensor:
    return x._replace(shape=x.shape and x.shape.with_axes(frames + x.shape.axes)) if frames else x


def without_frames(x: Tensor, count: int) -> Tensor:
    return x._replace(shape=x.shape and x.shape.with_axes(x.shape.axes[count:])) if count else x


def digest(value: Any) -> str:
    """Return a short text that is equal for equal settings."""
    text = json.dumps(value, sort_keys=True, default=lambda each: type(each).__name__)
    text = re.sub(r', "shared_object_id": \d+', "", text)  # an address, which differs in each file
    return f"#{zlib.crc32(text.encode()):08x}"


def tensors_in(value: Any) -> list[Tensor]:
    return [leaf for leaf in leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    return map_leaves(value, lambda leaf: change(leaf) if isinstance(leaf, Tensor) else leaf)


def _may_have_weights(keys: Any) -> bool:
    if not isinstance(keys, dict):
        return False
    if keys["type"] == "custom":
        return bool(keys.get("params"))
    has_own = TYPES[keys["type"]].parameters is not Layer.parameters
    return has_own or _may_have_weights(keys.get("activation"))


@dataclass
class LayerCall(Operations[Tensor]):
    """One call of a layer, and where it stands among the models around it."""

    builder: KerasBuilder
    layer: LayerConfig
    path: str = ""
    """Its name within the outermost model, which itself has none."""
    identities: Sequence[Hashable] = (None,)
    """Calls that have one of these in common use the same weights."""
    trainable: bool = True
    call_number: int = 0

    def __post_init__(self) -> None:
        self.channels_first = self.builder.context.channels_first
        self.name = self.path or self.layer.name
        self.span = self.layer.span or self.builder.whole
        self.kind, self.settings = self.layer.kind, self.layer.config

    def of_setting(self, kind: str, settings: Keys) -> "LayerCall":
        """Return the call of what one of its settings holds, such as a function or a cell."""
        return replace(self, layer=LayerConfig(self.name, kind, settings, span=self.span))

    def unchanged(self, x: Tensor) -> Tensor:
        """Add an `identity`, since every Keras layer gets a row."""
        return self.add("identity", x)

    def __getitem__(self, key: str) -> Any:
        """Return a required setting. Its type is checked later, as a key of the spec."""
        if (value := self.settings.get(key)) is None:
            raise self.malformed(f"needs `{key}`")
        return value

    def get(self, *keys: str, default: Any = None) -> Any:
        """Return the first of `keys` that is set, as versions of Keras name settings differently."""
        values = (self.settings.get(key) for key in keys)
        return next((value for value in values if value is not None), default)

    def number(self, *keys: str, default: float | None = None) -> float:
        value = self.get(*keys, default=default)
        if type(value) not in (int, float) or not abs(value) < 1e300:
            raise self.malformed(f"needs a number as `{keys[0]}`, not {excerpt(value)}")
        return value  # type: ignore[no-any-return]

    def integers(self, value: Any, what: str) -> list[int]:
        """Return one whole number, or a list of them, as a list."""
        values = value if isinstance(value, list) else [value]
        if any(type(each) is not int for each in values):
            raise self.malformed(f"needs whole numbers as its {what}, not {excerpt(value)}")
        return values

    def sizes(self, value: Any, count: int) -> list[int]:
        sizes = self.integers(value, "size")
        if len(sizes) != count or not all(0 < size < 2**31 for size in sizes):
            raise self.malformed(f"cannot have a size of {excerpt(value)}")
        return sizes

    def malformed(self, problem: str) -> Unread:
        message = f"{self.name} ({excerpt(self.kind)}) {problem}"
        return Unread(Diagnostic("bad-model", message, self.span))

    def moves_batch(self) -> SpecError:
        what = f"{excerpt(self.kind, 80)} along the batch axis, in the layer `{self.name}`"
        return self.builder.unsupported(what, self.span)

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self.settings.get(key, default))

    def axes(self, x: Tensor) -> tuple[int, ...]:
        if x.shape is None:
            problem = "and the layers after it were not read, as its input had no shape"
            raise Unread(Diagnostic("bad-model", f"`{self.name}` {problem}", self.span))
        return x.shape.axes

    def axis(self, x: Tensor, value: Any) -> Any:
        """Return a Keras axis, or several, as the value of a key whose default is the channels."""
        axes = self.integers(value, "axis")
        if 0 in axes:
            raise self.moves_batch()
        if len(axes) != 1:
            return axes
        if x.shape:
            return self.axis_key(x, axes[0])
        return None if axes == [-1] and not self.channels_first else axes[0]

    def position(self, value: Any, rank: int) -> int:
        """Return a Keras axis as an index among a sample's `rank` axes."""
        if type(value) is not int or not -rank - 1 <= value <= rank:
            raise self.malformed(f"has no axis {excerpt(value)}")
        if value % (rank + 1) == 0:
            raise self.moves_batch()
        return value % (rank + 1) - 1

    def part(self, part: str) -> "LayerCall":
        identities = [(each, part) for each in self.identities]
        return replace(self, path=f"{self.name}_{part}", identities=identities)

    def add(self, kind: str, *inputs: Tensor, part: str = "", **keys: Any) -> Tensor:
        """Add a row with the layer's name. A step before or after it gets `part` added to that name."""
        name = f"{self.name}_{part}" if part else self.name
        row = self.builder.row(kind, name, *inputs, span=self.span, **keys)
        if part or (kind == "reshape" and self.kind != "Reshape"):
            self.builder.code_reads_sizes = True
        if not part:
            calls = self.builder.repeated_calls
            known = (calls[each, kind] for each in self.identities if (each, kind) in calls)
            rows = next(known, [])
            rows.append(row.name)
            calls.update({(each, kind): rows for each in self.identities})
        if _may_have_weights(keys | {"type": kind}):
            written = self.builder.layers[row.name]
            if not self.trainable:
                written["trainable"] = False
            if (dtype := dtype_of(self.layer.config)) != self.builder.dtype and "dtype" not in keys:
                written["dtype"] = dtype
            self.builder.share(row.name, [(each, part) for each in self.identities])
        return row

    @property
    def computing_settings(self) -> Keys:
        return {key: value for key, value in self.settings.items() if key not in _NOT_COMPUTING}

    def custom(self, shape: Sequence[int], *inputs: Tensor, **keys: Any) -> Tensor:
        """Add a `custom` row, whose figures hold only for the shapes that reach it now."""
        facts: Keys = {
            "operation": self.kind,
            "arguments": digest(self.computing_settings),
            "shape": list(shape),
            "receives": [list(self.axes(x)) for x in inputs],
        }
        return self.add("custom", *inputs, **facts | keys)

    @property
    def has_spec_layout(self) -> bool:
        return (self.get("data_format") == "channels_first") is self.channels_first

    def in_layout(
        self, x: Tensor, dims: int, add: Callable[[Tensor], Tensor], data_format: Any = None
    ) -> Tensor:
        """Call `add`, between two permutes if the layer's layout is not the spec's."""
        data_format = data_format or self.get("data_format", default="channels_last")
        if data_format not in ("channels_first", "channels_last"):
            raise self.malformed(f"cannot have the `data_format` {excerpt(data_format)}")
        is_first = data_format == "channels_first"
        if is_first == self.channels_first:
            return add(x)
        to_last, to_first = [*range(2, dims + 2), 1], [dims + 1, *range(1, dims + 1)]
        there, back = (to_last, to_first) if is_first else (to_first, to_last)
        y = add(self.add("permute", x, part="in", axes=there))
        is_vector = len(self.axes(y)) == 1
        return y if is_vector else self.add("permute", y, part="out", axes=back)
