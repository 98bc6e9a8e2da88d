"""Layers as courses write them: `CONV1` with its keys, `CONV5-10`, `POOL2`, `FC-10`, `K=2 F=3`."""

import re

from convcalc.diagnostics import refuse
from convcalc.layers import Conv, Dense, Pool
from convcalc.layers.catalog import spelling_of
from convcalc.layers.values import folded
from convcalc.spec.document import Text, span_of
from convcalc.spec.words import MAIN, Typed

_NUMBERED = re.compile(r"([A-Za-z][A-Za-z_ ]*?(?:[123][dD])?)[-_ ]?\d+[a-z]?(?:[-_.]\d+[a-z]?)*")
_CONV = re.compile(r"conv-?(\d+(?:[x×]\d+)?)[-–](\d+)", re.IGNORECASE)
_POOL = re.compile(r"((?:max|avg)?[-_]?pool)([-–]?)(\d+)", re.IGNORECASE)
_DENSE = re.compile(r"(fc|dense|softmax)[-–](\d+)", re.IGNORECASE)
_WINDOW = re.compile(r"\d+(?:\s*[x×]\s*\d+)+")
_ROLES = {"output": "dense", "out": "dense", "hidden": "dense"}


def type_named_by(name: object) -> str | None:
    """The type that a layer's name starts with: CONV1, conv2_1, Softmax, output."""
    if not isinstance(name, str) or len(name) > 80:
        return None
    numbered = _NUMBERED.fullmatch(name)
    stems = (_ROLES.get(stem.lower(), stem) for stem in (name, numbered[1] if numbered else ""))
    return next(filter(spelling_of, stems), None)


def in_plain_terms(typed: Typed) -> Typed:
    """`typed`, whose type is none that a spec knows, as the layer that it stands for, if any."""
    word, span = typed.type, span_of(typed.type)

    def says(*spellings: dict[str, str], keys: tuple[str, ...]) -> bool:
        names = {each.get(folded(key)) for key, _ in typed.pairs for each in spellings}
        return any(key == MAIN for key, _ in typed.pairs) or bool(names & {*keys})

    def layer(kind: str, **keys: str) -> Typed:
        pairs = [(key, Text.at(value, span)) for key, value in keys.items()]
        return typed._replace(type=Text.at(kind, span), pairs=[*pairs, *typed.pairs])

    if (found := _CONV.fullmatch(word)) and not says(Conv.spellings(), keys=("filters", "kernel")):
        return layer("conv", kernel=found[1], filters=found[2])._replace(hides_padding=True)
    if found := re.fullmatch(f"(?i)(conv|maxpool|avgpool|pool)({_WINDOW.pattern})", word):
        return layer(found[1], kernel=found[2])
    if (found := _DENSE.fullmatch(word)) and not says(Dense.spellings(), keys=("units",)):
        return layer(found[1], units=found[2])
    if (found := _POOL.fullmatch(word)) and not says(Pool.spellings(), keys=("kernel",)):
        # POOL2 has a window of 2 whether it is CS231n's notation or the second pool.
        if not found[2] and found[3] != "2":
            message = f"`{word}` may be a pool's name, or a pool with a window of {found[3]}"
            advice = f"say the window: `{word} f={max(int(found[3][:9]), 2)}`"
            raise refuse("missing-key", message, span, advice)
        return layer(found[1], kernel=found[3])
    if kind := type_named_by(word):
        is_named = any(folded(key) == "name" for key, _ in typed.pairs)
        return layer(kind) if is_named else layer(kind, name=word)
    return typed


def with_filters_named(pairs: list[tuple[str, object]]) -> list[tuple[str, object]]:
    """Beside a kernel of 5x5, a number is the filters; and so is CS231n's K beside its F. A last
    `same` or `valid` is the padding."""
    bare = [value for key, value in pairs if key == MAIN]
    if len(bare) > 1 and str(bare[-1]).lower() in ("same", "valid"):
        return with_filters_named([("padding" if v is bare[-1] else key, v) for key, v in pairs])
    kernels = [value for value in bare if isinstance(value, str) and _WINDOW.fullmatch(value)]
    if len(bare) == 2 and len(kernels) == 1:
        return [("kernel" if value is kernels[0] else key, value) for key, value in pairs]
    keys = [folded(key) for key, _ in pairs]
    has_filters = MAIN in keys or "filters" in map(Conv.spellings().get, keys)
    if has_filters or "k" not in keys or "f" not in keys:
        return pairs
    return [
        (Text.at("filters", span_of(key)) if folded(key) == "k" else key, value)
        for key, value in pairs
    ]
