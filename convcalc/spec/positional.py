"""Bare values that have no sure reading, refused with the likeliest rewrite."""

import re
from typing import Any

from convcalc.layers import Layer, Pool, Sliding
from convcalc.layers.catalog import Spelling
from convcalc.layers.values import folded
from convcalc.spec.document import span_of
from convcalc.spec.keys import Keys
from convcalc.spec.words import MAIN, Typed, as_words
from convcalc.wording import shown

_KERAS_CONV = ["filters", "kernel", "stride", "padding"]
_ORDERS = {
    "filters": ["in_channels", *_KERAS_CONV],
    "units": ["in_features", "units"],
    "kernel": ["kernel", "stride", "padding"],
    "groups": ["groups", "in_channels"],
}


def check_bare_values(
    keys: Keys, declaration: type[Layer], spelling: Spelling, typed: Typed, values: list[Any]
) -> None:
    """One bare value sets the main key. The frameworks order several differently."""
    main, kind, span = declaration.main_key, spelling.type, span_of(values[-1])
    if main is None:
        message = f"{kind} takes no number on its own"
        keys.complain("positional-arguments", message, span, "remove it, or write it as key=value")
        return
    if kind == "softmax" and values in (["1"], ["-1"]):
        message = f"`softmax {values[0]}` would be a dense layer with that many units"
        advice = f"write `softmax axis={values[0]}` for the function"
        keys.complain("positional-arguments", message, span, advice)
        return
    if maps := re.fullmatch(r"(\d+)@(\d+(?:[x×]\d+)?)", shown(values[0])):
        message = f"in `{maps[0]}`, {maps[2]} may be the size of the filters or of the output"
        advice = f"give the filters' size as `f`, as in `{kind} {maps[1]} f={maps[2]}`"
        keys.complain("positional-arguments", message, span, advice, mistake="@")
        return
    if len(values) == 1 and isinstance(listed := values[0], list):
        is_call = spelling.framework == "pytorch" and len(set(map(shown, listed))) > 1
        if main in ("filters", "units", "in_channels", "groups") or (
            is_call and issubclass(declaration, Pool)
        ):
            values = listed
    if len(values) > 1:
        message = f"{kind} is given {len(values)} values without names, whose order is not certain"
        advice = _with_names(keys, main, spelling, typed, values)
        keys.complain("positional-arguments", message, span, advice, mistake="bare values")


def _with_names(keys: Keys, main: str, spelling: Spelling, typed: Typed, values: list[Any]) -> str:
    """The whole layer again, so that copying it loses nothing."""
    named = [pair for pair in typed.pairs if pair[0] != MAIN]
    taken = {keys.spellings.get(folded(key)) for key, _ in named}
    order = _frameworks_order(typed, keys) or _likely_order(main, typed, list(map(shown, values)))
    names = order[: len(values)]
    if len(names) == len(values) and not taken & {*names}:
        # A framework's name for the type also says its convention and dims.
        is_telling = (spelling.framework or spelling.dims) and not folded(typed.type).startswith(
            "pool"
        )
        kind = typed.type.replace(" ", "_") if is_telling else spelling.type
        if rewrite := as_words(kind, [*zip(names, values, strict=True), *named]):
            return f"name them, as in `{rewrite}`"
    return f"give each value its key, as in {main}=…"


def _frameworks_order(typed: Typed, keys: Keys) -> list[str]:
    """For a class spelled as its framework spells it, as far as a spec has its arguments."""
    from convcalc.spec.signatures import signature_of

    name = typed.type.rpartition(".")[2]
    signature = signature_of("pytorch", name) or signature_of("keras", name)
    order = [keys.spellings.get(folded(key), "") for key in signature.defaults] if signature else []
    return order[: [*order, ""].index("")]


def _likely_order(main: str, typed: Typed, words: list[str]) -> list[str]:
    if main == "filters" and all(
        Sliding.spellings().get(folded(key)) != "kernel" for key, _ in typed.pairs
    ):
        if not words[0].isdecimal():
            return ["kernel", *_KERAS_CONV[:1], *_KERAS_CONV[2:]]
        if not words[1].isdecimal():
            return _KERAS_CONV
        if len(words) == 2:
            return _KERAS_CONV if int(words[0]) >= int(words[1]) else ["kernel", "filters"]
        if int(words[0]) > int(words[1]) <= 7:
            return _KERAS_CONV  # in `conv 16 3 1`, the 3 is no number of filters
    return _ORDERS.get(main, [main])


def check_bare_pad(keys: Keys, typed: Typed, before: Keys) -> None:
    """In `conv 10 f=5 pad 2`, the `pad 2` is more likely the conv's padding than a layer."""
    here, there = typed.span, before.span
    is_bare_pad = folded(str(typed.type)) == "pad" and [key for key, _ in typed.pairs[:1]] == [MAIN]
    lacks_padding = "kernel" in before.spellings and "padding" not in before.values
    if is_bare_pad and lacks_padding and here and there and here.line == there.line:
        cells = shown(typed.pairs[0][1]).replace(" ", "")
        keys.complain(
            "positional-arguments",
            f"`pad {cells}` may be the padding of {before.owner}, or a layer",
            here,
            f"write `p={cells}` for its padding",
            f"write `pad padding={cells}` for a layer",
        )
