"""A layer as an Entry: its type is known and its keys have their own names, but are unchecked."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

from convcalc.core.layers import Dense, Input, Layer, Pool, Sliding
from convcalc.core.layers.base import Spatial
from convcalc.core.layers.catalog import NAMES, POOL_MODES, TYPES, Spelling, spelling_of
from convcalc.core.layers.values import normalized
from convcalc.core.spec.declarations import WIRING_KEYS, Wiring
from convcalc.core.spec.document import POSITIONAL, CallReader, Fields, RawLayer, Text, span_of
from convcalc.core.spec.keys import Keys
from convcalc.core.spec.notations import as_words, expand_notation, with_filters_named
from convcalc.diagnostics import Span, SpecError, refuse
from convcalc.wording import excerpt, nearest

_KERAS_CONV = ["filters", "kernel", "stride", "padding"]
_ORDERS = {
    "filters": ["in_channels", *_KERAS_CONV],
    "units": ["in_features", "units"],
    "kernel": ["kernel", "stride", "padding"],
    "groups": ["groups", "in_channels"],
}


def _check_bare_values(entry: "Entry", call_reader: CallReader | None) -> None:
    """Allow one value without a key, and no more, as the frameworks order them differently."""
    keys, layer_class, spelling, raw = entry.keys, entry.layer_class, entry.spelling, entry.raw
    values = [value for key, value in raw.pairs if key == POSITIONAL]
    main, kind, span = layer_class.main_key, spelling.type, span_of(values[-1])
    if main is None:
        message = f"{kind} takes no number on its own"
        keys.complain("positional-arguments", message, span, "remove it, or write it as key=value")
        return
    if kind == "softmax" and values in (["1"], ["-1"]):
        message = f"`softmax {values[0]}` would be a dense layer with that many units"
        advice = f"write `softmax axis={values[0]}` for the function"
        keys.complain("positional-arguments", message, span, advice)
        return
    if maps := re.fullmatch(r"(\d+)@(\d+(?:[x×]\d+)?)", excerpt(values[0])):
        message = f"in `{maps[0]}`, {maps[2]} may be the size of the filters or of the output"
        advice = f"give the filters' size as `f`, as in `{kind} {maps[1]} f={maps[2]}`"
        keys.complain("positional-arguments", message, span, advice, mistake="@")
        return
    if len(values) == 1 and isinstance(listed := values[0], list):
        is_pytorch_pool = spelling.framework == "pytorch" and issubclass(layer_class, Pool)
        is_call = is_pytorch_pool and len(set(map(excerpt, listed))) > 1
        if is_call or main in ("filters", "units", "in_channels", "groups"):
            values = listed
    if len(values) > 1:
        message = f"{kind} is given {len(values)} values without names, whose order is not certain"
        order = _frameworks_order(raw, keys, call_reader)
        order = order or _likely_order(main, raw, list(map(excerpt, values)))
        advice = _with_names(entry, order, values) or f"give each value its key, as in {main}=…"
        keys.complain("positional-arguments", message, span, advice, mistake="bare values")


def _with_names(entry: "Entry", order: list[str], values: list[Any]) -> str | None:
    """Return advice that gives the whole layer with named values, if they fit `order`."""
    spelling, raw, names = entry.spelling, entry.raw, order[: len(values)]
    named = [pair for pair in raw.pairs if pair[0] != POSITIONAL]
    if len(names) < len(values) or entry.layer_class.keys_among(named) & {*names}:
        return None
    # A framework's name for the type also says its convention and dims.
    is_plain_pool = normalized(raw.type).startswith("pool")
    says_framework = (spelling.framework or spelling.dims) and not is_plain_pool
    kind = raw.type.replace(" ", "_") if says_framework else spelling.type
    rewrite = as_words(kind, [*zip(names, values, strict=True), *named])
    return rewrite and f"name them, as in `{rewrite}`"


def _frameworks_order(raw: RawLayer, keys: Keys, call_reader: CallReader | None) -> list[str]:
    """Return the keys in a framework's order, up to the first argument that a spec lacks."""
    names = call_reader.argument_names(raw.type.rpartition(".")[2]) if call_reader else ()
    order = [keys.spellings.get(normalized(name), "") for name in names]
    return order[: [*order, ""].index("")]


def _likely_order(main: str, raw: RawLayer, words: list[str]) -> list[str]:
    if main == "filters" and "kernel" not in Sliding.keys_among(raw.pairs):
        if not words[0].isdecimal():
            return ["kernel", *_KERAS_CONV[:1], *_KERAS_CONV[2:]]
        if not words[1].isdecimal():
            return _KERAS_CONV
        if len(words) == 2:
            return _KERAS_CONV if int(words[0]) >= int(words[1]) else ["kernel", "filters"]
        if int(words[0]) > int(words[1]) <= 7:
            return _KERAS_CONV  # in `conv 16 3 1`, the 3 is no number of filters
    return _ORDERS.get(main, [main])


def check_bare_pad(keys: Keys, raw: RawLayer, before: Keys) -> None:
    """Complain of `conv 10 f=5 pad 2`, where `pad 2` is more likely padding than a layer."""
    here, there = raw.span, before.span
    is_bare_pad = normalized(str(raw.type)) == "pad" and POSITIONAL in dict(raw.pairs[:1])
    lacks_padding = "kernel" in before.spellings and "padding" not in before.values
    is_same_line = here.line == there.line if here and there else raw.follows_words
    if is_bare_pad and lacks_padding and is_same_line:
        cells = excerpt(raw.pairs[0][1]).replace(" ", "")
        message = f"`pad {cells}` may be the padding of {before.owner}, or a layer"
        advice = f"write `p={cells}` for its padding", f"write `pad padding={cells}` for a layer"
        keys.complain("positional-arguments", message, here, *advice)


def check_ambiguous_values(entry: "Entry", raw: RawLayer) -> None:
    """Complain of the values that have two readings, once the block's arguments are put in."""
    keys = entry.keys
    for key, value in keys.values.items():
        is_size = isinstance(value, str) and key != "shape" and key not in WIRING_KEYS
        if is_size and " " in value and (found := _SIZE_OR_REPEAT.fullmatch(value)):
            _check_size_or_repeat(keys, key, found, in_words=raw.in_words)
    typed_keys = [key for key, _ in raw.pairs]
    if "k" in typed_keys and "f" in map(normalized, typed_keys) and not keys.problems:
        _check_f_and_k(keys)


_SIZE_OR_REPEAT = re.compile(r"(\d[\d.x×* ]*?) +[x×*] *(\d+)")


def _check_size_or_repeat(keys: Keys, key: str, found: re.Match[str], *, in_words: bool) -> None:
    """Complain of `f=3 x2`, which is more often two layers than a 3×2 kernel."""
    value, size, times = found[0], found[1], found[2]
    is_evenly_spaced = re.fullmatch(r"\d+(?: +[x×*] +\d+)+", value)
    # `5 x 5` and `5 x 5 x 3` are plainly sizes, and so is `1 x 7` as a YAML key's whole value.
    if is_evenly_spaced and (size == times or not size.isdecimal() or not in_words):
        return
    message = f"`{excerpt(value)}` may be one size, or {excerpt(size)} and a repeat of the layer"
    as_repeat = f"for {times} such layers, write `{key}={excerpt(size)} repeat={times}`"
    as_size = f"for one size, leave out the spaces: `{excerpt(value.replace(' ', ''))}`"
    keys.complain("positional-arguments", message, keys.place(key), as_repeat, as_size)


def _check_f_and_k(keys: Keys) -> None:
    """Complain of `f: 32, k: 3`. CS231n's K is the filters, but elsewhere k is the kernel."""
    f, k = (excerpt(keys.values.get(key)) for key in ("kernel", "filters"))
    if f.isdecimal() and k.isdecimal() and int(f) > int(k):
        message = f"`f` and `k` may be {f} filters of size {k}, or {k} of size {f}"
        span = keys.place("kernel")
        many = f"for {f} filters, name the keys `filters: {f}` and `kernel: {k}`"
        few = f"for {k}, name them `filters: {k}` and `kernel: {f}`"
        keys.complain("positional-arguments", message, span, many, few, mistake="f and k")


_AXES = ("height", "width", "depth", "length", "channels", "h", "w", "c")
_NAME_A_MODE = ("mode", "pooltype", "type")
_NAME_A_FUNCTION = (POSITIONAL, "activation", "function", "fn")
_DECLARED_SIZES = {
    **dict.fromkeys(["num_features", "num_channels"], "in_channels"),
    **dict.fromkeys(["input_size", "embed_dim"], "in_features"),
}


class Block(NamedTuple):
    name: str
    args: Keys
    """Its `spellings` name every argument, and its `values` hold the defaults."""
    layers: list[RawLayer]


@dataclass(slots=True)
class Entry:
    """A layer or a block's use, with its keys, its place in the source and in the graph."""

    spelling: Spelling
    layer_class: type[Layer]
    keys: Keys
    raw: RawLayer
    name: str = ""
    inputs: tuple[int, ...] = ()
    like: int | None = None
    shares: int | None = None
    uses: tuple[Span, ...] = ()
    typed_shape: Any = None
    """An input's shape as it was typed; its keys hold the shape written out in full."""
    undone: tuple[int, ...] = ()
    """What the layer that `like` names reads, if this layer undoes it."""
    features_last: bool = False
    """Whether it works on a sequence, in a spec whose channels come first."""
    layer: Layer | None = None
    """The layer of these keys, if an importer has made it already."""
    block: Block | None = None

    @property
    def may_read_nothing(self) -> bool:
        return 0 in self.layer_class.arity

    def word_for(self, key: str) -> str:
        """Return what a message calls `key`: PyTorch's word for a size, if it was given so."""
        return next((name for name, _ in self.raw.pairs if _DECLARED_SIZES.get(name) == key), key)

    def with_values(self, values: Mapping[str, Any]) -> "Entry":
        keys = replace(self.keys, values={**self.keys.values, **values})
        return replace(self, keys=keys, layer=None)


@cache
def spellings_for(layer_class: type[Layer]) -> dict[str, str]:
    wiring = dict(Wiring.spellings())
    if "like" not in layer_class.exclusive_keys:
        del wiring["like"]
    # Keras lets the first layer name the network's input.
    own = layer_class.spellings()
    return {**own, **wiring, "inputshape": "input_shape", **own}


@cache
def _usual_keys(layer_class: type[Layer]) -> list[str]:
    """Return the keys to suggest for a layer: its main key and its first few settings."""
    own = {*layer_class.spellings().values()} - Spatial.fields().keys()
    in_order = [key for key in layer_class.fields() if key in own]
    keys = dict.fromkeys(filter(None, [layer_class.main_key, *in_order]))
    return list(keys)[:4] or ["name", "from"]


def read_entry(
    raw: RawLayer, blocks: Iterable[str] = (), call_reader: CallReader | None = None
) -> Entry:
    """Return a layer's Entry. An unknown type raises SpecError; other problems stay on its keys."""
    spelling = spelling_of(raw.type) if isinstance(raw.type, str) else None
    if spelling is None and isinstance(raw.type, str):
        raw = expand_notation(raw)
        spelling = spelling_of(raw.type)
    if spelling is None:
        raise SpecError(*_unknown_type(raw, blocks).as_one_mistake(excerpt(raw.type)))
    if raw.framework:
        spelling = spelling._replace(framework=raw.framework)
    pairs = raw.pairs
    if renames := spelling.renames:
        pairs = [
            (Text.at(renames.get(normalized(key), key), span_of(key, value)), value)
            for key, value in pairs
        ]
    if spelling.type in ("pool", "activation"):
        spelling, pairs = _with_type_from_key(spelling, raw)
    layer_class = TYPES[spelling.type]
    if spelling.type == "softmax" and Dense.keys_among(pairs) & {POSITIONAL, "units"}:
        layer_class = Dense
    if layer_class.main_key == "filters":
        pairs = with_filters_named(pairs)
    elif layer_class is Input and (axes := [one for one in pairs if normalized(one[0]) in _AXES]):
        shape = Fields.at(dict(axes), span_of(axes[0][0]))
        pairs = [("shape", shape), *(pair for pair in pairs if pair not in axes)]
    # mypy takes the `__hash__` of a layer for that of its class.
    spellings, usual = spellings_for(layer_class), _usual_keys(layer_class)  # type: ignore[arg-type]
    keys = Keys(spelling.type, spellings, raw.span, usual=usual)
    if mains := [value for key, value in pairs if key == POSITIONAL]:
        so_far = Entry(spelling, layer_class, keys, raw._replace(pairs=pairs))
        _check_bare_values(so_far, call_reader)
        main = Text.at(layer_class.main_key or "", span_of(mains[0]))
        pairs = [pair for pair in pairs if pair[0] != POSITIONAL]
        if not keys.problems:
            pairs.insert(0, (main, mains[0]))
    keys.values.update(spelling.preset)
    return Entry(spelling, layer_class, keys.read(pairs), raw)


def _unknown_type(raw: RawLayer, blocks: Iterable[str]) -> SpecError:
    word = normalized(str(excerpt(raw.type)))
    if word in ("same", "valid", "full", "causal"):
        advice = f"write `padding={word}`"
    elif word in ("filters", "filter", "with", "of", "and", "then", "by", "x"):
        advice = "write a layer as its type and then its numbers: `conv 16 f=5 s=1 p=2`"
    elif times := re.fullmatch(r"[x×*](\d+)", word):
        advice = f"write `repeat={times[1]}` to repeat a layer, or `scale={times[1]}` to upsample"
    elif word == "view":
        advice = "write `flatten`, or `reshape` with one sample's shape and no batch axis"
    elif raw.in_words and word in Sliding.spellings():
        value = excerpt(raw.pairs[0][1]) if raw.pairs else "…"
        advice = f"write `{raw.type}={value}`, as a bare word starts a layer"
    elif close := nearest(word, [*blocks, *(name.replace("#", "2d") for name in NAMES)]):
        found = spelling_of(close)
        advice = f"did you mean `{found.type if found else close}`?"
    else:
        advice = "the usual types are conv, maxpool, avgpool, batchnorm, relu, flatten, dense and softmax"
    message = f"there is no layer type `{excerpt(raw.type)}`"
    return refuse("unknown-type", message, span_of(raw.type) or raw.span, advice)


def _with_type_from_key(
    spelling: Spelling, raw: RawLayer
) -> tuple[Spelling, list[tuple[str, Any]]]:
    """Return the type that a pool's mode or an activation's function names, and the other keys."""
    is_pool = spelling.type == "pool"
    names = _NAME_A_MODE if is_pool else _NAME_A_FUNCTION

    def says_type(key: str, value: Any) -> bool:
        is_bare_mode = key == POSITIONAL and normalized(excerpt(value)) in POOL_MODES
        return is_bare_mode or normalized(key) in names

    said = next((pair for pair in raw.pairs if says_type(*pair)), None)
    word = normalized(excerpt(said[1])) if said else ""
    if is_pool:
        kind, wanted = POOL_MODES.get(word or "max"), "`mode` must be max or avg"
    else:
        found = spelling_of("identity" if word == "linear" else word)
        kind = found.type if found and TYPES.get(found.type) not in (None, Dense) else None
        wanted = "`activation` must name a function, such as relu"
    if kind is None:
        raise refuse("bad-value", wanted, span_of(said and said[1]) or raw.span)
    return spelling._replace(type=kind), [pair for pair in raw.pairs if pair is not said]
