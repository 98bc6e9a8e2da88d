"""The many ways to write an item of `layers`, each read as a RawLayer."""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from convcalc.core.layers.catalog import POOL_MODES, TYPES, spelling_of
from convcalc.core.layers.values import normalized
from convcalc.core.spec import document
from convcalc.core.spec.document import POSITIONAL, CallReader, Fields, RawLayer, Text, span_of
from convcalc.core.spec.words import read_line, type_named_by
from convcalc.diagnostics import Span, SpecError, refuse
from convcalc.wording import excerpt

_TYPE_KEYS = frozenset({"type", "layer", "kind", "layertype", "op"})
# These name the type only where nothing else does, as a block's argument may be called so.
_OR_ELSE = frozenset({"class", "module"})
_ALSO_KEYS = frozenset({"activation", "pad", "scale", "input"})
_EVERY_LAYER = frozenset({"name", "from", "shares", "repeat", "expect", "trainable"})


def read_layers(
    layers: Any, blocks: Container[str], span: Span | None, call_reader: CallReader | None
) -> list[RawLayer]:
    """Read a list of layers. An unreadable item keeps its place in it, with its problem."""
    raw: list[RawLayer] = []
    for item in _items(layers):
        try:
            raw += read_item(item, blocks, span, is_named=isinstance(layers, dict))
        except SpecError as error:
            problems = error.as_one_mistake(str(error))
            raw.append(RawLayer(None, [], span_of(item) or span, problems))
        if len(raw) > document.MOST_LAYERS:
            raise too_many_layers(span)
    if not raw:
        raise refuse("bad-value", "`layers` must list at least one layer", span_of(layers) or span)
    if call_reader and any(layer.call for layer in raw):
        return call_reader.read_calls(raw, blocks)
    return raw


def too_many_layers(span: Span | None) -> SpecError:
    return refuse("limit", f"the spec expands to more than {document.MOST_LAYERS:,} layers", span)


def _items(layers: Any) -> Iterator[Any]:
    if isinstance(layers, dict):
        for name, layer in layers.items():
            yield Fields.at({name: layer}, span_of(name))
    elif isinstance(layers, list):
        for item in layers:
            if not isinstance(item, list):
                yield item
            elif any(excerpt(part)[0].isdecimal() for part in item[1:3]):  # [conv, 16, 3x3]
                yield Text.at(" ".join(map(excerpt, item)), span_of(item))
            else:  # an alias may stand for a run of layers
                yield from _items(item)
    elif isinstance(layers, str) and layers:
        yield layers


def _unpacked(key: str, value: Any) -> Iterable[tuple[str, Any]]:
    """Return the settings that many tools keep one level down, as in `params: {filters: 8}`."""
    if key == "args" and isinstance(value, list):
        return [(POSITIONAL, each) for each in value]
    holds_settings = normalized(key) in ("params", "parameters", "args", "kwargs", "config")
    return value.items() if holds_settings and isinstance(value, dict) else [(key, value)]


def _type_pairs(item: dict[str, Any], blocks: Container[str]) -> list[tuple[str, Any]]:
    """Return the keys that name the item's type, with their values."""
    pairs = [pair for pair in item.items() if normalized(pair[0]) in _TYPE_KEYS]
    if not pairs and not any(normalized(key) in blocks for key in item):
        pairs = [pair for pair in item.items() if normalized(pair[0]) in _OR_ELSE]
    # In a pool, `type: max` is the mode.
    modes = [pair for pair in pairs if excerpt(pair[1]).lower() in ("max", "avg")]
    if modes and any(map(_names_a_pool, item.values())):
        return [pair for pair in pairs if pair not in modes]
    return pairs


def _names_a_pool(word: object) -> bool:
    may_be_one = isinstance(word, str) and "pool" in word.lower()
    return may_be_one and normalized(type_named_by(word) or "") == "pool"


def _is_a_whole_layer(keys: list[str]) -> bool:
    """Return whether the first key is a type that takes the rest, as in `pad: 2, mode: reflect`."""
    spelling = spelling_of(keys[0]) if keys and isinstance(keys[0], str) else None
    if spelling is None:
        return False
    takes = TYPES[spelling.type].spellings() if spelling.type in TYPES else {}
    return all(normalized(key) in takes for key in keys[1:])


def read_item(
    item: Any, blocks: Container[str] = (), span: Span | None = None, *, is_named: bool = False
) -> list[RawLayer]:
    """Read one item. It `is_named` if it comes from a `layers` that maps names to layers."""
    if isinstance(item, RawLayer):
        return [item]
    span = span_of(item) or span
    if isinstance(item, str):
        return read_line(item, blocks)
    if not isinstance(item, dict) or not item:
        raise refuse("bad-value", f"a layer needs a type, but this one is {excerpt(item)}", span)

    def is_type(word: object) -> bool:
        return isinstance(word, str) and (normalized(word) in blocks or bool(spelling_of(word)))

    pairs = list(item.items())
    kinds = [] if is_named else _type_pairs(item, blocks)
    if len(kinds) > 1:
        raise refuse("repeated-key", "the layer is given `type` twice", span_of(kinds[1][0]))
    if kinds:
        pairs = [pair for pair in pairs if pair[0] is not kinds[0][0]]
        may_nest = any(isinstance(value, dict) or key == "args" for key, value in pairs)
        if may_nest and normalized(excerpt(kinds[0][1])) not in blocks:
            pairs = [inner for pair in pairs for inner in _unpacked(*pair)]
        return [RawLayer(kinds[0][1], pairs, span)]

    name = next((value for key, value in pairs if normalized(key) == "name" and not is_named), None)
    own = [pair for pair in pairs if normalized(pair[0]) not in _EVERY_LAYER]
    keyed_by_type = any(is_type(key) and key not in _ALSO_KEYS for key in item)
    if type_named_by(name) and not (keyed_by_type or _is_a_whole_layer([key for key, _ in own])):
        return [RawLayer(name, pairs, span)]

    head = (own or pairs)[0]
    (word, body), rest = head, [pair for pair in pairs if pair is not head]
    if isinstance(body, dict):
        first = next(iter(body), None)
        modes = POOL_MODES if _names_a_pool(word) else ()
        naming = _TYPE_KEYS if is_type(word) else _TYPE_KEYS | _OR_ELSE
        says_type = any(
            normalized(key) in naming and normalized(excerpt(value)) not in modes
            for key, value in body.items()
        )
        is_name = says_type or (not is_type(word) and is_type(first))
    else:
        first = body.partition("(")[0].split()[:1] if isinstance(body, str) else None
        is_name = bool(first and is_type(first[0]) and (is_named or not is_type(word)))
    if is_name and not rest:
        layer, *more = read_item(body, blocks, span)
        return [layer._replace(pairs=[("name", word), *layer.pairs]), *more]
    if (rest or is_named) and not is_type(word) and not type_named_by(word):
        glued = next((key for key in item if normalized(key).startswith(("type:", "type="))), None)
        advice = "add `type: conv`, or its like"
        if glued:
            advice = f"write `type: {excerpt(glued[5:])}`, with a space"
        if "layers" in map(normalized, item):
            advice = (
                "name the group under `blocks`, as in `blocks: {stage: {layers: [...]}}`, "
                "and use it here as `- {type: stage, repeat: 2}`"
            )
        raise refuse("missing-key", "the layer needs `type`", span_of(glued) or span, advice)
    if isinstance(body, dict):
        return [RawLayer(word, [*body.items(), *rest], span)]
    if isinstance(body, str) and "=" in body:
        layer, *more = read_line(Text.at(f"{word}  {body}", span_of(word)), blocks)
        return [layer._replace(pairs=[*layer.pairs, *rest]), *more]
    return [RawLayer(word, rest if body in (None, "") else [(POSITIONAL, body), *rest], span)]
