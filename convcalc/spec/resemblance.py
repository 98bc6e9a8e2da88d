"""Whether a file was meant as a spec, however broken it is."""

import re
from contextlib import suppress
from itertools import islice

from convcalc.diagnostics import Source, SpecError, UsageError
from convcalc.layers.catalog import TYPES, spelling_of
from convcalc.layers.facts import POOL
from convcalc.layers.values import folded
from convcalc.spec.declarations import Header
from convcalc.spec.document import Document, span_of
from convcalc.spec.outermost import spec_in
from convcalc.wording import nearest

_SCHEMA_LINE = re.compile(r"\$schema\W+\S{0,200}convcalc")
# In text that does not parse, neither the indent nor the colon can be relied on.
_KEY = re.compile(r"""^[^\S\n]*+["']?([A-Za-z]\w*)|"(\w+)"\s*:""", re.MULTILINE)
_INPUT_SHAPE = re.compile(
    r"""\b(?:input|(?:input|image)_?(?:shape|size|dims?))["']?[\s:=,\[({"'-]{1,80}+"""
    r"(?:\d|\$\w|(?:None|null)\s*[,x]|(?:height|width|length|channels|shape|values|[hwc])\b)",
    re.IGNORECASE,
)
_LISTED_WORD = re.compile(r"""(?:- |[\[,]|\btype["']?:)[\s{"']{0,80}+(?:\w+\.)?([A-Za-z]\w*)""")


def could_be_spec(source: Source) -> bool:
    """A quick test, which spares parsing most other files."""
    text = "\n".join([source.name, *source.lines]).lower()
    return any(word in text for word in ("layer", "input", "image", "convcalc"))


def looks_like_spec(source: Source, document: Document | None) -> bool:
    """`document` is None if the text does not parse.

    Neither `layers` nor `input` is enough beside other keys, as many tools use those words.
    """
    text = "\n".join(source.lines)
    if re.search(r"\.convcalc\.\w+$", source.name) or _SCHEMA_LINE.search(text[:1000]):
        return True
    is_mapping = bool(document and any(map(span_of, document.root)))
    if document and is_mapping:
        # Where the layers stand under another key, that key says nothing for them.
        with suppress(SpecError, UsageError):
            if spec_in(document) is not document.root and _lists_layers(text, 1):
                return True
        keys = {folded(key) for key in document.root if key not in document.anchor_keys}
    else:
        keys = {folded(first or quoted) for first, quoted in _KEY.findall(text)}
    layers = {key for key in keys if _means_layers(key)}
    # A bare list has no keys to speak for it.
    strangers = len(keys - layers - Header.spellings().keys()) + bool(document and not is_mapping)
    if layers and not strangers:
        return True
    has_input = "input" in map(Header.spellings().get, keys) or not is_mapping or not strangers
    has_shape = has_input and bool(_INPUT_SHAPE.search(text))
    if layers:
        return has_shape or _lists_layers(text, 1)
    # `model` with `input_size` is how many a training run is set up.
    least = max(min(strangers, 2), "model" in keys)
    return has_shape and _lists_layers(text, least)


def _means_layers(key: str) -> bool:
    """`layers` or a slip for it, but not `players` or `layer_sizes`."""
    return key == "layers" or (key[:1] == "l" and len(key) < 8 and bool(nearest(key, ["layers"])))


def _lists_layers(text: str, least: int) -> bool:
    """Whether that many list items or `type` keys name a convolution, a dense layer or a pool."""
    words = (found[1] for found in _LISTED_WORD.finditer(text))
    return len(list(islice(filter(_is_main_type, words), least))) == least


def _is_main_type(word: str) -> bool:
    spelling = spelling_of(word) or spelling_of(word.rstrip("0123456789"))
    if spelling is None or spelling.type not in TYPES:
        return bool(spelling and spelling.type == "pool")
    family = TYPES[spelling.type].family
    return family.adds_depth or family is POOL
