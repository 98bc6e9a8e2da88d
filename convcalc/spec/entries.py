"""A layer's type and keys under their own names, before their values are read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from convcalc.diagnostics import Diagnostic, Span, refuse
from convcalc.layers import Crop, Dense, Input, Layer, Pool, Sliding, Upsample
from convcalc.layers.catalog import NAMES, TYPES, Spelling, spelling_of
from convcalc.layers.values import folded, items
from convcalc.spec.declarations import Wiring
from convcalc.spec.document import Text, span_of
from convcalc.spec.keys import Keys
from convcalc.spec.words import MAIN, Typed
from convcalc.wording import nearest, shown

_POOL_MODES = {"max": "maxpool", **dict.fromkeys(["avg", "average", "mean"], "avgpool")}


@dataclass(slots=True)
class Entry:
    """One layer with its keys, its place in the source and its place in the graph."""

    spelling: Spelling
    declaration: type[Layer]
    keys: Keys
    name: str = ""
    inputs: tuple[int, ...] = ()
    like: int | None = None
    shares: int | None = None
    uses: tuple[Span, ...] = ()
    typed_shape: Any = None
    """An input's shape as it was typed; its keys hold the shape written out in full."""

    def with_values(self, values: Mapping[str, Any]) -> "Entry":
        return replace(self, keys=replace(self.keys, values={**self.keys.values, **values}))


def unreadable(span: Span | None, problems: Sequence[Diagnostic]) -> Entry:
    return Entry(Spelling("layer"), Layer, Keys("the layer", {}, span, problems=list(problems)))


@cache
def spellings_for(declaration: type[Layer]) -> dict[str, str]:
    wiring = dict(Wiring.spellings())
    if not issubclass(declaration, Crop | Upsample):
        del wiring["like"]
    # Keras lets the first layer name the network's input.
    return {
        **declaration.spellings(),
        **wiring,
        "inputshape": "input_shape",
        **declaration.spellings(),
    }


def read_entry(typed: Typed, blocks: Iterable[str] = ()) -> Entry:
    """Raises SpecError if the type is unknown; other problems stay with the entry's keys."""
    spelling = spelling_of(typed.type) if isinstance(typed.type, str) else None
    if spelling is None:
        raise _unknown_type(typed, blocks)
    pairs = typed.pairs
    if spelling.type in ("pool", "activation"):
        spelling, pairs = _settled(spelling, typed)
    declaration = TYPES[spelling.type]
    if spelling.type == "softmax" and any(
        key == MAIN or Dense.spellings().get(folded(key)) == "units" for key, _ in pairs
    ):
        declaration = Dense
    keys = Keys(spelling.type, spellings_for(declaration), typed.span)
    if mains := [value for key, value in pairs if key == MAIN]:
        _check_main(keys, declaration, spelling, mains)
        main = Text.at(declaration.main_key or "", span_of(mains[0]))
        pairs = [pair for pair in pairs if pair[0] != MAIN]
        if not keys.problems:
            pairs.insert(0, (main, mains[0]))
    keys.values.update(spelling.preset)
    return Entry(spelling, declaration, keys.read(pairs))


def _unknown_type(typed: Typed, blocks: Iterable[str]) -> Exception:
    word = folded(str(shown(typed.type)))
    if word in ("same", "valid", "full", "causal"):
        advice = f"write `padding={word}`"
    elif typed.in_words and word in Sliding.spellings():
        value = shown(typed.pairs[0][1]) if typed.pairs else "…"
        advice = f"write `{typed.type}={value}`, as a bare word starts a layer"
    elif close := nearest(word, [*blocks, *(name.replace("#", "2d") for name in NAMES)]):
        found = spelling_of(close)
        advice = f"did you mean `{found.type if found else close}`?"
    else:
        advice = "the usual types are conv, maxpool, avgpool, batchnorm, relu, flatten, dense and softmax"
    message = f"there is no layer type `{shown(typed.type)}`"
    return refuse("unknown-type", message, span_of(typed.type) or typed.span, advice)


def _settled(spelling: Spelling, typed: Typed) -> tuple[Spelling, list[tuple[str, Any]]]:
    """`pool` takes its type from `mode`, and `activation` from the function that it names."""
    is_pool = spelling.type == "pool"
    names = ("mode", "pooltype") if is_pool else (MAIN, "activation", "function", "fn")
    said = next((pair for pair in typed.pairs if folded(pair[0]) in names), None)
    word = folded(shown(said[1])) if said else ""
    if is_pool:
        kind = _POOL_MODES.get(word or "max")
    else:
        found = spelling_of("identity" if word == "linear" else word)
        kind = (
            found.type if found and found.type in TYPES and TYPES[found.type] is not Dense else None
        )
    if kind is None:
        wanted = (
            "`mode` must be max or avg"
            if is_pool
            else "`activation` must name a function, such as relu"
        )
        raise refuse("bad-value", wanted, span_of(said and said[1]) or typed.span)
    return spelling._replace(type=kind), [pair for pair in typed.pairs if pair is not said]


def _check_main(keys: Keys, declaration: type[Layer], spelling: Spelling, mains: list[Any]) -> None:
    """A bare value sets the main key. Frameworks order several differently, so they are refused."""
    main = declaration.main_key
    span = span_of(mains[-1])
    if main is None:
        keys.complain(
            "positional-arguments", f"{spelling.type} takes no bare value", span, "write key=value"
        )
        return
    values = mains
    if len(mains) == 1 and isinstance(mains[0], list) and declaration is not Input:
        is_call = spelling.framework == "pytorch" and len(set(map(shown, mains[0]))) > 1
        if main in ("filters", "units", "in_channels", "groups") or (
            is_call and issubclass(declaration, Pool)
        ):
            values = items(mains[0])
    if len(values) > 1:
        words = [shown(value) for value in values[:8]]
        if main == "filters" and len(words) == 2:
            words.sort(key=lambda word: (len(word), word), reverse=True)
            order = ["filters", "kernel"]
        elif main == "filters":
            order = ["in_channels", "filters", "kernel", "stride", "padding", "dilation", "groups"]
        else:
            order = {
                "units": ["in_features", "units"],
                "kernel": ["kernel", "stride", "padding"],
            }.get(main, [main])
        rewrite = " ".join(f"{key}={word}" for key, word in zip(order, words, strict=False))
        message = f"{spelling.type} is given {len(values)} values without names, whose order is not certain"
        keys.complain(
            "positional-arguments", message, span, f"name them, as in `{spelling.type} {rewrite}`"
        )


def check_bare_pad(entry: Entry, typed: Typed, before: Entry) -> None:
    """In `conv 10 f=5 pad 2`, the `pad 2` is more likely the conv's padding than a layer."""
    here, there = typed.span, before.keys.span
    if (
        typed.in_words
        and folded(typed.type) == "pad"
        and typed.pairs[:1] != []
        and typed.pairs[0][0] == MAIN
        and issubclass(before.declaration, Sliding)
        and "padding" not in before.keys.values
        and here
        and there
        and here.line == there.line
    ):
        cells = shown(typed.pairs[0][1])
        entry.keys.complain(
            "positional-arguments",
            f"`pad {cells}` may be the padding of the {before.spelling.type} before it, or a layer",
            here,
            f"write `p={cells}` for its padding",
            f"write `pad padding={cells}` for a layer",
        )
