"""From an Entry to a Node, whose Layer has its keys checked and its convention's defaults."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, TypeVar

from convcalc.core import layers
from convcalc.core.layers import Layer, Shape, ShapeError
from convcalc.core.layers.catalog import ACTIVATIONS
from convcalc.core.layers.values import MOST_AXES, normalized, sizes
from convcalc.core.spec import convention
from convcalc.core.spec.declarations import WIRING_KEYS
from convcalc.core.spec.document import RawLayer
from convcalc.core.spec.entries import Entry, read_entry
from convcalc.core.spec.inputs import in_the_specs_layout
from convcalc.core.spec.keys import HashedKeys
from convcalc.core.spec.network import Context, Node, explain_error
from convcalc.core.spec.notations import read_item
from convcalc.diagnostics import SpecError, refuse
from convcalc.wording import excerpt, listed, nearest

RowId = TypeVar("RowId", bound=Hashable)

ALONG_FEATURES = (layers.Softmax, layers.LayerNorm, layers.Concat)
"""Without an `axis`, these act on a sequence's features as they do on an image's channels."""
_ON_ANY_SHAPE = (layers.Cellwise, layers.Dense, layers.Arithmetic, layers.LearnedTensor)
_KEEP_STEPS = ALONG_FEATURES + _ON_ANY_SHAPE


def sequences_among(
    rows: Iterable[tuple[RowId, type[layers.Layer], Iterable[RowId]]],
) -> set[RowId]:
    """Return the rows that hold sequences. Each row comes with its class and the rows it reads."""
    found: set[RowId] = set()
    for row, kind, inputs in rows:
        starts_one = kind.reads_sequence or kind is layers.Embedding
        if starts_one or (not found.isdisjoint(inputs) and issubclass(kind, _KEEP_STEPS)):
            found.add(row)
    return found


@lru_cache(maxsize=4096)
def imported_entry(context: Context, kind: str, keys: HashedKeys) -> Entry:
    """Return the entry of an importer's row, with its layer if the keys are right.

    The importer and then the build both need it, and a model has the same few rows many times.
    """
    entry = read_entry(RawLayer(kind, list(keys.items()), None))
    if entry.layer_class is not layers.Input:
        with suppress(SpecError):
            # A kernel of three numbers is 3-D here, never a claim of its depth.
            entry.layer = make_layer(entry, context._replace(dims=3))
    return entry


def make_nodes(entries: Iterable[Entry], context: Context) -> Iterator[Node]:
    """Yield a node for each entry. A broken layer keeps its place, so the rest can be analysed.

    Entries with the same keys get the same Layer object, so that it is validated only once.
    """
    made: dict[object, Layer] = {}
    for entry in entries:
        known, problems = None if entry.features_last else entry.layer, []
        layer_key = id(known) if known else _layer_key(entry)
        if (layer := made.get(layer_key)) is None:
            try:
                layer = known or make_layer(entry, context)
                convention.check(context.convention, layer, context.dims)
                made[layer_key] = layer
            except ShapeError as error:
                problems = [explain_error(entry, error)]
            except SpecError as error:
                problems = error.in_layer(entry.name, entry.uses)
        needs = entry.inputs if entry.like is None else (*entry.inputs, entry.like, *entry.undone)
        layer = layer or Layer(type=entry.spelling.type)
        yield Node(entry.name, layer, entry.inputs, needs, entry.shares, entry, tuple(problems))


def with_calls_settled(nodes: Iterable[Node], context: Context) -> Iterator[Node]:
    """Read anew each pasted call that depends on its inputs' shapes, once those are known."""
    shapes: dict[int, Shape] = {}
    for at, node in enumerate(nodes):
        if not node.problems and all(source in shapes for source in node.needs):
            arriving = [shapes[each] for each in node.needs] or [Shape((), context.channels_first)]
            if (entry := node.entry).raw.for_shapes:
                try:
                    new = read_entry(entry.raw.for_shapes(arriving))
                except SpecError as error:
                    yield replace(node, problems=error.diagnostics)
                    continue
                if new.layer_class is not entry.layer_class or new.layer_class is layers.Custom:
                    wiring = WIRING_KEYS & entry.keys.values.keys()
                    new.keys.values.update({key: entry.keys.values[key] for key in wiring})
                    entry.spelling, entry.layer_class = new.spelling, new.layer_class
                    entry.keys = replace(new.keys, owner=entry.keys.owner)
                    [node] = make_nodes([entry], context)
            with suppress(ShapeError):
                shapes[at] = node.layer.output_shape(*arriving)
        yield node


def _layer_key(entry: Entry) -> object:
    values = entry.keys.values
    own = [(key, _hashable(value)) for key, value in values.items() if key not in WIRING_KEYS]
    if entry.keys.problems:
        return object()
    kind = entry.layer_class, entry.spelling.type, entry.spelling.dims
    return *kind, entry.features_last, "like" in values, *own


def _hashable(value: Any, depth: int = 2) -> Hashable:
    """Return a key that is equal for equal short values. Unlike in Python, True is not 1."""
    if value is None or isinstance(value, (str, int, float)):
        return type(value).__name__, value
    if depth and isinstance(value, (list, tuple)) and len(value) <= MOST_AXES:
        return tuple([_hashable(item, depth - 1) for item in value])
    return object()


def make_layer(entry: Entry, context: Context, *, fused: bool = False) -> Layer:
    keys, layer_class, spelled = entry.keys, entry.layer_class, entry.spelling.type
    # `softmax 10` is a dense layer with that activation, and only keeps the name.
    kind = "dense" if layer_class is layers.Dense else spelled
    given = keys.values
    # Keras passes over an `input_shape` once the input is known, and its tutorials are full of them.
    if "input_shape" in given and not entry.raw.framework:
        message = "only the first layer can give `input_shape`, in place of `input`"
        raise refuse("bad-wiring", message, keys.place("input_shape"))
    _check_exclusive_keys(entry)
    values = convention.defaults(context.convention, kind, given, fused=fused)
    if entry.spelling.dims:
        values["dims"] = entry.spelling.dims
    values |= {key: value for key, value in given.items() if key not in WIRING_KEYS}
    values["type"] = kind
    values.pop("input_shape", None)
    if entry.features_last and layer_class in ALONG_FEATURES and "normalized_shape" not in values:
        values.setdefault("axis", -1)
    if isinstance(features := values.get("in_features"), str) and "*" in features:
        with suppress(ValueError):
            values["in_features"] = prod(sizes(features))  # 16*5*5, as PyTorch code has it
    if kind != spelled and normalized(excerpt(values.setdefault("activation", spelled))) != spelled:
        message = f"{entry.name} ends in a softmax, so it takes no other activation"
        raise refuse("bad-value", message, keys.place("activation"))
    if "activation" in values:
        values["activation"] = _activation(entry, values["activation"], context)
    layer = keys.validate(layer_class, values)
    dims = vars(layer).get("dims") or context.dims
    if isinstance(layer, layers.Pad | layers.Crop) and dims == 1:
        return _with_before_and_after(layer)
    if isinstance(layer, layers.Convolution) and len(layer.kernel) == 3 and dims == 2:
        layer = _with_claimed_depth(layer, entry, context)
    return layer if context.channels_first else in_the_specs_layout(layer, context)


def _check_exclusive_keys(entry: Entry) -> None:
    exclusive_keys = entry.layer_class.exclusive_keys
    given = [key for key in exclusive_keys if key in entry.keys.values]
    if len(given) > 1:
        message = f"{entry.name} takes only one of {listed(f'`{key}`' for key in given)}"
        raise refuse("repeated-key", message, entry.keys.place(given[-1]))
    if entry.layer_class is layers.Crop and not given and not entry.keys.problems:
        message = f"{entry.name} needs `amount`, `size` or `like`"
        raise refuse("missing-key", message, entry.keys.span)


def _activation(entry: Entry, value: Any, context: Context) -> Layer | None:
    """Read `activation`: a function's name, or a layer such as `{type: elu, alpha: 0.2}`."""
    if isinstance(value, str) and normalized(value) in ("linear", "none", "identity"):
        return None
    span = entry.keys.place("activation")
    try:
        raw, *more = read_item(value, span=span)
        inner = read_entry(raw)
        is_function = not more and ACTIVATIONS.get(inner.spelling.type) is inner.layer_class
    except SpecError:
        is_function = False
    if not is_function or inner.keys.values.keys() & {*WIRING_KEYS, "activation", "trainable"}:
        close = nearest(excerpt(value).lower(), list(ACTIVATIONS))
        choices = listed(ACTIVATIONS, "or", most=24)
        advice = f"did you mean `{close}`?" if close else f"it takes {choices}"
        message = f"`activation` of {entry.name} cannot be {excerpt(value)}"
        raise refuse("bad-value", message, span, advice)
    inner.name = inner.keys.owner = f"the activation of {entry.name}"
    inner.features_last = entry.features_last
    return make_layer(inner, context, fused=True)


def _with_before_and_after(layer: layers.Pad | layers.Crop) -> Layer:
    """Read two numbers for a layer with one spatial axis as its before and after."""
    key = layer.main_key or ""
    match getattr(layer, key):
        case [(before, same), (after, also)] if (before, after) == (same, also):
            return layer.copy_with(**{key: ((before, after),)})
    return layer


def _with_claimed_depth(layer: layers.Convolution, entry: Entry, context: Context) -> Layer:
    """Read a 5x5x3 kernel on an image as 5x5, with the claim that a filter reads 3 channels."""
    first, second, third = layer.kernel
    depth_first = context.channels_first and first != second == third
    depth, kernel = (first, (second, third)) if depth_first else (third, (first, second))
    channels: int | None = depth * layer.groups if isinstance(layer, layers.Conv) else depth
    if depth == 1 and not isinstance(layer, layers.Conv):
        channels = layer.in_channels  # a depthwise filter is one channel deep
    if layer.in_channels not in (None, channels):
        message = f"{entry.name} has a kernel {depth} deep, but in_channels {layer.in_channels}"
        raise refuse("repeated-key", message, entry.keys.place("kernel"))
    return layer.copy_with(kernel=kernel, in_channels=channels)
