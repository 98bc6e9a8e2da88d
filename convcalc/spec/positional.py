"""Bare values that have no sure reading, refused with the likeliest rewrite."""

import re
from typing import Any

from convcalc.layers import Layer, Pool, Sliding
from convcalc.layers.catalog import Spelling
from convcalc.layers.values import folded
from convcalc.spec.document import span_of
from convcalc.spec.keys import Keys
from convcalc.spec.words import MAIN, Typed
from convcalc.wording import shown

_KERAS_CONV = ["filters", "kernel", "stride", "padding"]
_ORDERS = {
    "filters": ["in_channels", *_KERAS_CONV, "dilation", "groups"],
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
        keys.complain(
            "positional-arguments", f"{kind} takes no bare value", span, "write key=value"
        )
        return
    if kind == "softmax" and values in (["1"], ["-1"]):
        message = f"`softmax {values[0]}` would be a dense layer with that many units"
        keys.complain(
            "positional-arguments",
            message,
            span,
            f"write `softmax axis={values[0]}` for the function",
        )
        return
    if len(values) == 1 and isinstance(listed := values[0], list):
        is_call = spelling.framework == "pytorch" and len(set(map(shown, listed))) > 1
        if main in ("filters", "units", "in_channels", "groups") or (
            is_call and issubclass(declaration, Pool)
        ):
            values = listed
    if len(values) > 1:
        words = [shown(value).replace(" ", "") for value in values[:8]]
        named = zip(_likely_order(main, typed, words), words, strict=False)
        rewrite = " ".join(f"{key}={word}" for key, word in named)
        message = f"{kind} is given {len(values)} values without names, whose order is not certain"
        keys.complain("positional-arguments", message, span, f"name them, as in `{kind} {rewrite}`")


def _likely_order(main: str, typed: Typed, words: list[str]) -> list[str]:
    if main == "filters" and all(
        Sliding.spellings().get(folded(key)) != "kernel" for key, _ in typed.pairs
    ):
        if re.search("[123]D", typed.type) or not all(map(str.isdecimal, words[:2])):
            return _KERAS_CONV if words[0].isdecimal() else ["kernel", "filters"]
        if len(words) == 2:
            return _KERAS_CONV if int(words[0]) >= int(words[1]) else ["kernel", "filters"]
    return _ORDERS.get(main, [main])


def check_bare_pad(keys: Keys, typed: Typed, before: Keys) -> None:
    """In `conv 10 f=5 pad 2`, the `pad 2` is more likely the conv's padding than a layer."""
    here, there = typed.span, before.span
    is_bare_pad = folded(str(typed.type)) == "pad" and [key for key, _ in typed.pairs[:1]] == [MAIN]
    lacks_padding = "kernel" in before.spellings and "padding" not in before.values
    if is_bare_pad and lacks_padding and here and there and here.line == there.line:
        cells = shown(typed.pairs[0][1])
        keys.complain(
            "positional-arguments",
            f"`pad {cells}` may be the padding of {before.owner}, or a layer",
            here,
            f"write `p={cells}` for its padding",
            f"write `pad padding={cells}` for a layer",
        )
