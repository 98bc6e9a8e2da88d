"""A spec being written by an importer, one layer at a time."""

import heapq
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import replace
from graphlib import TopologicalSorter
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from convcalc.core.layers import Layer, Shape, ShapeError
from convcalc.core.layers.catalog import TYPES
from convcalc.core.layers.values import sizes
from convcalc.core.spec.build import build
from convcalc.core.spec.declarations import WIRING_KEYS
from convcalc.core.spec.document import Document, Fields
from convcalc.core.spec.keys import HashedKeys
from convcalc.core.spec.network import Context
from convcalc.core.spec.nodes import ALONG_FEATURES, imported_entry, make_layer, sequences_among
from convcalc.diagnostics import Diagnostic, Source, Span, SpecError, refuse

K = TypeVar("K")
# In a 1-D spec two amounts are before and after, and in a 2-D one a kernel's third size is a depth.
_MISREAD = {
    1: {"pad": "padding", "crop": "amount"},
    2: {"conv": "kernel", "conv_transpose": "kernel"},
}


class Tensor(NamedTuple):
    """A layer's output. It has no shape once the model is broken at or before that layer."""

    name: str
    shape: Shape | None


class Inexact(Exception):
    """No layer computes exactly this operation, so it becomes a `custom` row.

    `shape` is its output's, if that is known. `cause` is the error to report if the framework
    refuses the operation too.
    """

    def __init__(
        self, shape: Sequence[int] | None = None, *, cause: BaseException | None = None
    ) -> None:
        self.shape, self.cause = shape, cause


class Unread(Exception):
    """The translation cannot go on, for the reason in `why`. The rows so far are kept."""

    def __init__(self, why: Diagnostic) -> None:
        self.why = why


def running_order(needs: Mapping[K, Iterable[K]]) -> list[K]:
    """Return each key after those that it needs, and otherwise as given. Raises CycleError."""
    places = {key: at for at, key in enumerate(needs)}
    sorter = TopologicalSorter({key: filter(places.__contains__, needs[key]) for key in needs})
    sorter.prepare()
    ready: list[tuple[int, K]] = []
    ordered = []
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, (places[key], key))
        ordered.append(heapq.heappop(ready)[1])
        sorter.done(ordered[-1])
    return ordered


def descriptor(kind: str, keys: dict[str, Any], context: Context, *, has_like: bool) -> Layer:
    """Return the layer that these keys give. Raises SpecError if they are wrong."""
    entry = imported_entry(
        context, kind, HashedKeys(keys, like="other") if has_like else HashedKeys(keys)
    )
    return entry.layer or make_layer(entry, context._replace(dims=3))


def shapes_for(
    layer: Layer, inputs: Sequence[Shape], like: Sequence[Shape], context: Context
) -> list[Shape]:
    """Return the shapes that the layer's rules take. `like` has the output and then the inputs of
    the layer that it is sized like. A layer that undoes another needs that one's input too."""
    others = like[: 2 if layer.frame_layer.undoes else 1]
    return [*inputs, *others] or [Shape((), context.channels_first)]


def custom_keys(
    operation: str, arriving: Sequence[Shape | None], shape: Sequence[int], **figures: Any
) -> dict[str, Any]:
    """Return the keys of a `custom` row. `macs=None` is unknown, and zeros are left out."""
    if figures.get("macs", 0) is None:
        figures["macs"] = "unknown"
    receives = None if None in arriving else [list(each.axes) for each in arriving if each]
    said = {key: value for key, value in figures.items() if value or value is False}
    if figures.get("params") and "macs" in figures:
        said["macs"] = figures["macs"]
    return {"operation": operation, "shape": list(shape) or [1], "receives": receives, **said}


class WeightOwners(dict[Hashable, K]):
    """The row that counts each set of weights, by a key that stands for those weights."""

    def claim(self, row: K, keys: Sequence[Hashable]) -> K:
        """Return the row that owns the weights of any of `keys`: `row`, unless one came before."""
        owner = next((self[key] for key in keys if key in self), row)
        self.update(dict.fromkeys(keys, owner))
        return owner

    def forget(self, rows: Set[K]) -> None:
        for key in [key for key, row in self.items() if row in rows]:
            del self[key]


class Builder:
    """Layers are given by their spec keys. Shapes come from the layers' own rules, for the
    operations whose meaning depends on them; every figure is left to the engine."""

    def __init__(self, source: Source, name: str, convention: str, *, channels_first: bool) -> None:
        self.source = source
        self.whole = Span(source)
        """The place of a row that has none of its own."""
        self.context = Context(convention, channels_first)
        layout = "channels_first" if channels_first else "channels_last"
        self.header: dict[str, Any] = {"name": name, "convention": convention, "layout": layout}
        self.layers: dict[str, Fields] = {}
        self.notes: list[Diagnostic] = []
        self.spare: set[str] = set()
        """The rows that are kept only if something reads them."""
        self.arriving: dict[str, list[Shape]] = {}
        """The shapes of each row's inputs, as far as they have any."""
        self.classes: dict[str, str] = {}
        """The class of each module or layer of the model, by its dotted name."""
        self.owners = WeightOwners[str]()
        self._taken: Counter[str] = Counter()

    def input(self, name: str, axes: tuple[int, ...], span: Span | None = None) -> Tensor:
        dims = {"dims": min(len(axes) - 1, 3)} if axes[1:] else {}
        tensor = self._append(name, {"type": "input", "shape": list(axes), **dims}, span)
        return tensor._replace(shape=Shape(axes, self.context.channels_first))

    def given_axes(self, shape: Any, dims: int | None) -> tuple[int, ...]:
        """Return the axes that `--input` gave, read as a spec's input is. For a model of `dims`
        dimensions, one number too many is the batch."""
        with suppress(ValueError):
            if dims and len(axes := sizes(shape)) == dims + 2:
                return axes[1:]
        root = {**self.header, "dims": dims, "input": shape, "layers": ["identity"]}
        node = build(Document(root, self.source)).nodes[0]
        if node.problems:
            raise SpecError(*node.problems)
        return node.layer.output_shape(Shape(())).axes

    def add(
        self,
        kind: str,
        name: str,
        *inputs: Tensor,
        span: Span | None = None,
        like: Tensor | None = None,
        **keys: Any,
    ) -> Tensor:
        """Add a row and work out its shape. A taken name gets a number, and None drops a key."""
        keys = {key: value for key, value in keys.items() if value is not None}
        tensor = self.place(kind, name, inputs, keys, span, like)
        shapes = self.arriving[tensor.name] = [each.shape for each in inputs if each.shape]
        if len(shapes) < len(inputs) or (like and not like.shape):
            return tensor
        others = [like.shape, *self.arriving.get(like.name, [])] if like and like.shape else []
        with suppress(ShapeError, SpecError):  # the engine will say what is wrong
            layer = self.layer(tensor.name)
            output = layer.output_shape(*shapes_for(layer, shapes, others, self.context))
            return tensor._replace(shape=output)
        return tensor

    def place(
        self,
        kind: str,
        name: str,
        inputs: Sequence[Tensor],
        keys: dict[str, Any],
        span: Span | None,
        like: Tensor | None = None,
    ) -> Tensor:
        """Add a row without working out its shape."""
        row: dict[str, Any] = {"type": kind, "from": [tensor.name for tensor in inputs]}
        if like:
            row["like"] = like.name
        return self._append(name, row | keys, span)

    def layer(self, name: str) -> Layer:
        """Return the layer of a row that was added. Raises SpecError if its keys are wrong."""
        keys = self.layers[name]
        own = {key: keys[key] for key in keys if key != "type" and key not in WIRING_KEYS}
        try:
            return descriptor(keys["type"], own, self.context, has_like="like" in keys)
        except SpecError as error:
            raise SpecError(
                *(replace(each, span=keys.span) for each in error.diagnostics)
            ) from None

    def rows_since(self, count: int) -> list[str]:
        """Return the names of the rows after the first `count`."""
        return [*islice(reversed(self.layers), len(self.layers) - count)]

    def forget_since(self, count: int) -> None:
        if gone := set(self.rows_since(count)):
            for name in gone:
                del self.layers[name]
            self.spare -= gone
            self.owners.forget(gone)

    def free_name(self, name: str) -> str:
        """Return what the next row of this name will be called."""
        # A spec would read `$x` as an argument, and `None` as no name.
        unique = name = "None_" if name == "None" else name.replace("$", "_")
        while unique in self.layers:
            unique = f"{name}_{self._taken[name] + 2}"
            self._taken[name] += unique in self.layers
        return unique

    def _append(self, name: str, keys: dict[str, Any], span: Span | None) -> Tensor:
        unique = self.free_name(name)
        row = self.layers[unique] = Fields({"name": unique, **keys})
        row.span = span or self.whole
        return Tensor(unique, None)

    @property
    def dtype(self) -> str:
        """Return the type of the weights of a row that does not name its own."""
        return str(self.header.get("dtype", "float32"))

    def take_dtype(self, dtypes: Set[object]) -> None:
        """Set the model's type of weights, if they all have one and it is not the default."""
        if dtypes in ({"float16"}, {"bfloat16"}, {"float64"}):
            [self.header["dtype"]] = dtypes

    def share(self, name: str, identities: Sequence[Hashable]) -> None:
        """Make the row share the weights of an earlier one with any of the same `identities`."""
        if (owner := self.owners.claim(name, identities)) != name:
            self.layers[name]["shares"] = owner

    def end_with(self, outputs: Sequence[str]) -> None:
        """Name the outputs, unless the one output is the only layer that nothing reads.

        The parts of a split that lead nowhere are left out, as nobody computed them on purpose.
        """
        read = {name for keys in self.layers.values() for name in keys.get("from", ())}
        measured = {keys.get("like") for keys in self.layers.values()}
        for name in self.spare - read - measured - set(outputs):
            del self.layers[name]
        named: list[str] = []
        for name in outputs:
            if name in named:  # a spec names a layer once, so a copy stands for it again
                name, _ = self.add("identity", name, Tensor(name, None))
            named.append(name)
        ends = [name for name in self.layers if name not in read]
        if named[1:] or ends != named:
            self.header["outputs"] = named

    def end_short(self, warning: Diagnostic | None = None) -> None:
        """End a model that goes on past these rows, so that unread rows are no mistake. With a
        `warning`, the weights of the rest have been counted, and the total stands."""
        if warning:
            self.header["incomplete"] = True
            self.notes.append(warning)
        read = {name for keys in self.layers.values() for name in keys.get("from", ())}
        self.end_with([name for name in self.layers if name not in read])

    def count_as_unused(self, dtype: str, params: int, frozen: int = 0) -> None:
        """Count weights that no row has. Those of another type than the model's get a row of their
        own, so that their bytes are right."""
        if dtype == self.dtype:
            self.header.update(unused_params=params, unused_frozen_params=frozen)
        else:
            figures = {"params": params, "frozen": frozen, "dtype": dtype, "macs": 0}
            keys = custom_keys("weights", [], [1], batched=False, **figures)
            self.add("custom", f"other_{dtype}", **keys)

    def unsupported(self, what: str, span: Span | None = None, *advice: str) -> SpecError:
        """Return the error for `what`, which names an operation and its place in the model."""
        return refuse(
            "unsupported-operation",
            f"convcalc cannot express {what}",
            span or self.whole,
            *advice,
        )

    def _name_first_axes(self) -> None:
        """Write out the axis of an operation along a sequence's steps, as it is not the default."""
        wired = (
            (name, TYPES[keys["type"]], keys.get("from", ())) for name, keys in self.layers.items()
        )
        for name in sequences_among(wired):
            keys, arriving = self.layers[name], self.arriving.get(name)
            if isinstance(function := keys.get("activation"), str | dict):
                said = {"type": function} if isinstance(function, str) else function
                if TYPES.get(said["type"]) in ALONG_FEATURES and said.get("axis") is None:
                    keys["activation"] = {**said, "axis": 1}
            is_vector = bool(arriving and len(arriving[0].axes) == 1)
            is_unsaid = keys.get("axis") is None and "normalized_shape" not in keys
            if TYPES[keys["type"]] in ALONG_FEATURES and is_unsaid and not is_vector:
                keys["axis"] = 1

    def _name_other_dims(self) -> None:
        """Write out `dims` where a spec with the input's would misread a size for each axis."""
        rows = self.layers.values()
        of_inputs = (row["dims"] for row in rows if row["type"] == "input" and "dims" in row)
        keys = _MISREAD.get(usual := self.header.get("dims") or next(of_inputs, 2), {})
        for row in rows:
            given = row.get(keys.get(row["type"], ""))
            if isinstance(given, (list, tuple)) and len(given) == usual + 1:
                row.setdefault("dims", len(given))

    def document(self) -> Document:
        self._name_other_dims()
        if self.context.channels_first:
            self._name_first_axes()
        root = Fields.at({**self.header, "layers": list(self.layers.values())}, self.whole)
        return Document(root, self.source, notes=tuple(self.notes))
