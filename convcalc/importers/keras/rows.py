"""The spec that a Keras model is written into, and the call of one layer that adds rows to it.

A layer that no type stands for gets `custom` rows, with figures from the file, Keras or `--set`.
"""

import json
import re
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import prod
from typing import Any, NamedTuple

from convcalc.core.layers import Layer, Shape
from convcalc.core.layers.catalog import TYPES
from convcalc.core.spec.document import RawLayer
from convcalc.core.spec.entries import read_entry
from convcalc.core.spec.nodes import make_layer
from convcalc.core.spec.overrides import by_layer
from convcalc.diagnostics import Diagnostic, Fix, Source, SpecError
from convcalc.importers.builder import Builder, Inexact, Tensor, Unread
from convcalc.importers.keras import structure
from convcalc.importers.keras.structure import Arguments, KerasWeight, LayerConfig
from convcalc.importers.operations import Operations
from convcalc.importers.options import fits, stated_figure, unknown_shape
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
    return [leaf for leaf in structure.leaves(value) if isinstance(leaf, Tensor)]


def map_tensors(value: Any, change: Callable[[Tensor], Any]) -> Any:
    return structure.map_leaves(value, lambda x: change(x) if isinstance(x, Tensor) else x)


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
            dtype = structure.dtype_of(self.layer.config)
            if dtype != self.builder.dtype and "dtype" not in keys:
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

    def image_size(self, x: Tensor) -> tuple[int, int]:
        axes = self.axes(x)
        if len(axes) != 3:
            raise Inexact
        return (axes[1], axes[2]) if self.channels_first else (axes[0], axes[1])

    def custom_resize(self, x: Tensor, size: list[int]) -> Tensor:
        axes = self.axes(x)
        return self.custom([axes[0], *size] if self.channels_first else [*size, axes[-1]], x)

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


Axes = tuple[int, ...]
_MULTIPLIES = re.compile(
    r"lambda|attention|dot|matmul|einsum|conv(?!ert)|correlate|inner|outer|fft|spectrogram",
    re.IGNORECASE,
)


def with_stored_weights(
    call: LayerCall, arguments: Arguments, before: int, results: list[Any]
) -> list[Any]:
    """Return `results` if the rows after the first `before` hold the weights that the layer has.

    Otherwise those rows give way to a `custom` row with the right weights.
    """
    builder, layer = call.builder, call.layer
    is_quantized, rank = "_from_" in structure.policy_of(layer.config), call.get("lora_rank")
    weights = layer.weights if builder.has_own_input else None
    if is_quantized and not weights:
        raise Inexact
    if not (rank or (weights and all(x.shape for x in tensors_in(results)))):
        return results
    shape = call.axes(results[0])
    figures = builder.figures_since(before)
    if weights and (is_quantized or not rank):
        trained = sum(each.size for each in weights if each.is_trained and call.trainable)
        # Only a live layer tells which of its weights are trained.
        is_as_trained = not layer.measure or figures.trainable == trained
        if figures.params == sum(e.size for e in weights) and is_as_trained and not is_quantized:
            return results
        if (layer.module is None and not is_quantized) or len(results) > 1:
            layer.is_custom = True
            raise Inexact
    else:
        weights = _with_lora(call, figures)
    builder.forget_since(before)
    return [_with_weights(call, weights, shape, arguments, macs=figures.macs)]


def _with_lora(call: LayerCall, plain: Figures) -> list[KerasWeight]:
    """Return a frozen kernel and two thin factors, which a .keras file stores merged."""
    [rank, width] = call.sizes([call["lora_rank"], call.get("units", "filters", "output_dim")], 2)
    kernel, dtype = plain.params - plain.biases, structure.dtype_of(call.settings)
    factors = rank * (kernel // width + width)
    trained = KerasWeight(plain.biases + factors, dtype)
    return [KerasWeight(kernel, dtype, is_trained=False), trained]


def add_custom_rows(call: LayerCall, arguments: Arguments) -> list[Any]:
    layer, arriving = call.layer, [call.axes(x) for x in tensors_in(list(arguments))]
    shapes = layer.output_shapes.get(call.call_number) or {0: None}
    saved_for = layer.input_shapes.get(call.call_number)
    if not (_fits(saved_for, arriving) if saved_for else call.builder.has_own_input):
        shapes = dict.fromkeys(shapes)
    is_known = all(isinstance(shape, list) and None not in shape[1:] for shape in shapes.values())
    if layer.measure and not (is_known and layer.weights is not None):
        shapes = dict(enumerate(layer.measure(arguments)))
    if max(shapes) >= 4096 or min(shapes) < 0:
        raise call.malformed(f"has no output {max(shapes, key=abs)}")
    results: list[Any] = [None] * (max(shapes) + 1)
    weights = [] if layer.kind == "Lambda" and layer.weights is None else layer.weights
    multiplies = layer.is_custom or layer.module is None or _MULTIPLIES.search(call.kind)
    keys = {"macs": "unknown" if multiplies or weights != [] else None}
    for position, shape in sorted(shapes.items()):
        part = f"part{position + 1}" if results[1:] else ""
        name = f"{call.name}_{part}" if part else call.name
        axes = _shape(call, name, shape, arriving)
        if weights is None:
            weights = [KerasWeight(_params(call, name), structure.dtype_of(layer.config))]
        results[position] = _with_weights(call, weights, axes, arguments, part=part, **keys)
        if not weights and part:
            call.builder.spare.add(results[position].name)
        weights, keys = [], {}  # the first row has them all
    return results


def _fits(saved: Sequence[Any], arriving: list[Axes]) -> bool:
    return len(saved) == len(arriving) and all(
        isinstance(shape, list) and fits(shape[1:] or [1], axes)
        for shape, axes in zip(saved, arriving, strict=True)
    )


def _shape(call: LayerCall, name: str, known: Any, arriving: list[Axes]) -> Axes:
    if axes := stated_figure(call.builder.overrides, f"{name}.shape"):
        return tuple(axes)
    if call.kind == "Lambda" and not known and call.builder.has_own_input:
        known = [None, *own] if isinstance(own := call.get("output_shape"), list) else None
    if isinstance(known, list) and all(type(size) is int for size in known[1:]):
        if not known or known[0] not in (None, call.builder.batch):
            raise call.moves_batch()
        return tuple(known[1:] or [1])
    subject = f"`{name}` ({excerpt(call.kind)}) gives"
    subject += "" if call.builder.has_own_input else " for this input"
    example = arriving[0] if arriving else (8, 8, 16)
    raise unknown_shape(subject, call.span, name, example, "if it is its input's")


def _params(call: LayerCall, name: str) -> int:
    if (params := stated_figure(call.builder.overrides, key := f"{name}.params")) is not None:
        return int(params)
    message = f"nothing tells how many parameters `{name}` ({excerpt(call.kind)}) has"
    state = Fix(f"give their number; if it has none: --set {key}=0")
    save = Fix('give a file with the weights, from model.save("model.keras")')
    raise Unread(Diagnostic("unsupported-operation", message, call.span, fixes=(state, save)))


def _with_weights(
    call: LayerCall, weights: list[KerasWeight], shape: Axes, arguments: Arguments, **keys: Any
) -> Tensor:
    """Add a `custom` row. A row has one dtype, so weights of another get a row before it."""
    trainable = None if call.trainable and call.flag("trainable", True) else False
    counts: dict[str, Keys] = {}
    for dtype, params, frozen in structure.sizes_by_dtype(weights):
        said = None if dtype == call.builder.dtype else dtype
        counts[dtype] = {"params": params, "frozen": frozen or None, "dtype": said}
        counts[dtype]["trainable"] = trainable
    own = counts.pop(max(counts, key=lambda dtype: counts[dtype]["params"])) if counts else {}
    add_weights = partial(call.custom, [1], operation="weights", macs=0, batched=False)
    others = [add_weights(part=dtype, **figures) for dtype, figures in counts.items()]
    constants = map_tensors(list(arguments), lambda _: None)
    keys["arguments"] = digest([call.computing_settings, constants])
    inputs = [*tensors_in(list(arguments)), *others]
    return call.custom(shape, *inputs, **keys, **own)
