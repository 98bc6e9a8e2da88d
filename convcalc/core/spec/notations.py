"""The ways to write a layer, each read as a RawLayer: in words (`conv 6 f=5`) or as a mapping."""

import re
from collections.abc import Container, Iterable, Iterator
from itertools import takewhile
from typing import Any

from convcalc.core.layers import Conv, Dense, Layer, Pool
from convcalc.core.layers.catalog import ACTIVATIONS, POOL_MODES, TYPES, spelling_of
from convcalc.core.layers.values import normalized
from convcalc.core.spec import document
from convcalc.core.spec.document import POSITIONAL, Fields, RawLayer, Text, part_of, span_of
from convcalc.core.spec.overrides import typed_value
from convcalc.diagnostics import Source, Span, SpecError, refuse
from convcalc.wording import excerpt


def _brackets_regex(depth: int) -> str:
    return rf"[(\[](?:[^()\[\]]++|{_brackets_regex(depth - 1) if depth else '(?!)'})*+[)\]]"


# A word runs to the next space outside brackets, and spaces around `=` and `×` do not end it.
# It stays text, as a spec without words should not wait for it to be compiled.
_WORD = rf"""(?x)(?:{_brackets_regex(6)}|"[^"]*+"|'[^']*+'
    |(?<!\s)\s*+=\s*+|(?<=\d)\s*+[x×]\s*+(?=\d)|\S)++"""
_VALUE = re.compile(r"[-+−.(\[$]|\d|(?:None|null)[x×,]")
LETTER = r"[A-Z](?:_[a-zA-Z\d]+?|\d*)"
"""A size that is left open: K, C_in, N1."""
_LETTERED = re.compile(rf"[(\[]?(?:{LETTER}|\d+)(?:[x×*,] ?(?:{LETTER}|\d+))*[)\]]?")
_CALL = re.compile(r"[\w.]+\(.*\)", re.DOTALL)
_SEPARATORS = frozenset({"", "->", "→", "|"})
_SETTLED_BY = {"pool": {*POOL_MODES}, "activation": {*map(normalized, ACTIVATIONS)}}
_NOTATION = re.compile(r"conv\d+-\d+$", re.IGNORECASE)
_DENSE = re.compile("fc|dense|softmax", re.IGNORECASE)
_OF_THE_NETWORK = ("expect.total", "expect.totalparams")
# The letters of ⌊(n + 2p − f)/s⌋ + 1, in any course's notation.
_SIDES = ("n", "h", "w", "i", "size", "input")
_TERM = r"(?:(?:[nhwi]|size|input) ?= ?[^\s×x]+|(?:[fkspd]|kernel|stride|padding|dilation) ?= ?\S+)"
_FORMULA = rf"(?i)(?=(?:.* )?(?:{'|'.join(_SIDES)}) ?=)(?:{_TERM}(?: |$)){{2,7}}"
_STARTS_WITH_SHAPE = r"[(\[]\s*(?:-1|\d|None|null)|(?:-1|None|null|\d+)(?:[x×*,]\d+)*[,;]?(?:\s|$)"
_MOST_CHARACTERS = 100_000
_TYPED = "<words>"

COMMENT = re.compile(r"(?:#|^```).*", re.MULTILINE)


def looks_like_words(text: str) -> bool:
    """Return whether `text` starts with a shape or a layer, perhaps after some `key=value`."""
    if is_one_formula(text) or text.startswith("values="):
        return True
    start = re.sub(r"^(?:[\w.]+=(?![\w.]+\()\S+\s+)*", "", text.strip())
    first, *more = re.findall(_WORD, start[:200]) or [""]
    if more and not first.endswith(":") and (spelling_of(first) or _NOTATION.match(first)):
        return True
    if _LETTERED.fullmatch(first) and (more or re.search("[x×*,]", first)):
        return True
    return bool(re.match(_STARTS_WITH_SHAPE, start))


def is_one_formula(text: str) -> bool:
    """Return whether `text` asks for one output size, as `n=7 f=3 s=2` does."""
    return bool(re.fullmatch(_FORMULA, " ".join(text.split())))


def read_words(text: str) -> document.Document:
    return read_words_in(Source.typed(_TYPED, " ".join(text.split())))


def read_words_in(source: Source) -> document.Document:
    """Read a shape and then layers. Keys before the first layer are the spec's own."""
    lines = [line if source.name == _TYPED else COMMENT.sub("", line) for line in source.lines]
    if sum(map(len, lines)) > _MOST_CHARACTERS:
        raise refuse("limit", "the line of words is too long", Span(source))
    placed = [Text.at(line, Span(source, at, 1, len(line))) for at, line in enumerate(lines, 1)]
    words = [word for line in placed for word in _words(line)]
    if is_one_formula(" ".join(lines)):
        return _one_formula(words, source)
    head = list(takewhile(lambda word: not _starts_layer(word), words))
    root = Fields.at({}, placed[0].span)
    for key, value in map(_pair, head):
        key = key or Text.at("input", span_of(value))
        if key in root:
            hint = ["write the shape as one word, such as 32x32x3"] if key == "input" else []
            if any(_pair(word)[0] == "f" for word in head):
                hint = ["start each layer with its type, as in `conv 10 f=3`"]
            raise refuse("repeated-key", f"`{key}` is given twice", span_of(key), *hint)
        root[key] = value
    if "values" in root:
        given = {"shape": root.get("input"), "values": root.pop("values")}
        root["input"] = Fields.at(given, span_of(*given.values()))
    root["layers"] = layers = _layers(words[len(head) :])
    if layers and layers[0].type.lower() in ("input", "image") and not layers[0].pairs:
        del layers[0]  # 32x32x3 input
    for layer in layers[-1:]:
        # At the end of the line, these can only be about the whole network.
        whole = (*_OF_THE_NETWORK, "p", "padding") if _DENSE.match(layer.type) else _OF_THE_NETWORK
        for pair in [each for each in layer.pairs if normalized(each[0]) in whole]:
            layer.pairs.remove(pair)
            root[document.RepeatedKey.at(pair[0], span_of(pair[0]))] = pair[1]
    return document.Document(root, source, in_words=True)


def _one_formula(words: list[Text], source: Source) -> document.Document:
    """Read `n=7 f=3 s=2` as one filter on an n × n input."""
    pairs = list(map(_pair, words))
    sides = [pair for pair in pairs if pair[0].lower() in _SIDES]
    sides.sort(key=lambda pair: pair[0].lower())
    if len(sides) > 1 and [key.lower() for key, _ in sides] != ["h", "w"]:
        raise refuse("repeated-key", "the input's size is given twice", span_of(sides[1][0]))
    height, width = sides[0][1], sides[-1][1]
    keys = [("filters", "1"), *(pair for pair in pairs if pair not in sides)]
    shape = Text.at(f"{excerpt(height)}x{excerpt(width)}x1", span_of(height))
    conv = RawLayer("conv", keys, words[0].span)
    root = {"layout": "channels_last", "input": shape, "layers": [conv]}
    return document.Document(root, source, one_formula=True)


def as_words(kind: str, pairs: list[tuple[str, Any]]) -> str | None:
    """Return a layer written in words, or None if that is long or would read back otherwise."""

    def word(value: Any, room: int = 3) -> str:
        if isinstance(value, list) and room and len(value) <= 8:
            return f"[{','.join(word(item, room - 1) for item in value)}]"
        is_plain = value is None or isinstance(value, str | int | float)
        return ("null" if value is None else str(value)) if is_plain else "?"

    words = [f"{key.replace(' ', '_')}={word(value)}" for key, value in pairs]
    is_short = len(text := " ".join([kind, *words])) <= 200 and "?" not in text
    return text if is_short and re.findall(_WORD, text) == [kind, *words] else None


def read_line(line: str, blocks: Container[str] = ()) -> list[RawLayer]:
    """Return the layers in one item of a spec's `layers` that is written in words."""
    if "\n" in line:  # inside `layers: |`, YAML leaves the comments in
        line = Text.at(re.sub("#.*", "", line), span_of(line))
    words = list(_words(line))
    if not words or not (_starts_layer(words[0], blocks) or words[0].startswith("$")):
        message = "a layer in words starts with its type: conv 16 f=5"
        raise refuse("bad-value", message, span_of(line))
    return _layers(words, blocks)


def _layers(words: list[Text], blocks: Container[str] = ()) -> list[RawLayer]:
    layers: list[RawLayer] = []
    for word in _with_phrases_joined(words):
        if layers and _is_main_value(word, layers[-1]):
            layers[-1].pairs.append((POSITIONAL, word))
        elif layers and not _starts_layer(word, blocks):
            layers[-1].pairs.append(_pair(word))
        elif _CALL.fullmatch(word):
            layers.append(call_as_words(word))
        else:
            layers.append(RawLayer(word, [], word.span, in_words=True, follows_words=bool(layers)))
    return layers


def call_as_words(call: Text) -> RawLayer:
    """Read `conv(16, f=3)` as `conv 16 f=3`."""
    bracket = call.index("(")
    layer = RawLayer(part_of(call, 0, bracket), [], call.span, in_words=True, call=call)
    try:
        arguments = _words(part_of(call, bracket + 1, len(call) - 1), commas_part=True)
        return layer._replace(pairs=list(map(_pair, arguments)))
    except SpecError as error:  # it may yet be read as Python
        return layer._replace(problems=error.diagnostics)


def _is_main_value(word: Text, layer: RawLayer) -> bool:
    """Return whether a word completes the layer before it, as in `pool max` or `custom fft`."""
    kind = "" if layer.pairs else normalized(layer.type)
    if kind == "custom":
        return word.isidentifier() and not spelling_of(word)
    return kind in _SETTLED_BY and normalized(word) in _SETTLED_BY[kind]


def _with_phrases_joined(words: list[Text]) -> Iterator[Text]:
    """Yield the words, with a type such as `global average pool` joined into one."""
    at = 0
    while at < len(words):
        phrases = (words[at : at + count] for count in (3, 2) if words[at].isalpha())
        phrase = next(
            (each for each in phrases if each[-1][0].isalpha() and spelling_of("".join(each))),
            words[at : at + 1],
        )
        yield Text.at("_".join(phrase), words[at].span) if len(phrase) > 1 else words[at]
        at += len(phrase)


def _words(line: str, *, commas_part: bool = False) -> Iterator[Text]:
    if len(line) > _MOST_CHARACTERS or line.count("(") + line.count("[") > 1000:
        raise refuse("limit", "the line of words is too long", span_of(line))
    spaced = re.sub(r",(?![^()]*\))", " ", line) if commas_part else line
    for found in re.finditer(_WORD, spaced):
        word = part_of(line, found.start(), found.start() + len(found[0].rstrip(",;")))
        if word not in _SEPARATORS:
            yield word


def _starts_layer(word: Text, blocks: Container[str] = ()) -> bool:
    is_value = _VALUE.match(word) or (_LETTERED.fullmatch(word) and normalized(word) not in blocks)
    return not is_value and ("=" not in word or bool(_CALL.fullmatch(word)))


def _pair(word: Text) -> tuple[str, Any]:
    key, equals, rest = word.partition("=")
    if not equals:
        return POSITIONAL, _value(word)
    if not key.strip():
        raise refuse("bad-value", "`=` needs a key before it", word.span)
    value = part_of(word, len(word) - len(rest.lstrip()), len(word))
    return part_of(word, 0, len(key.rstrip())), _value(value)


def _value(word: Text) -> Any:
    if word.startswith("["):
        return typed_value(word)
    if len(word) > 1 and word[0] == word[-1] and word[0] in "'\"":
        return part_of(word, 1, len(word) - 1)
    return None if word == "null" else word


_NUMBERED = re.compile(r"([A-Za-z][A-Za-z_ ]*?(?:[123][dD])?)[-_ ]?\d+[a-z]?(?:[-_.]\d+[a-z]?)*")
_CONV = re.compile(r"conv-?(\d+(?:[x×]\d+)?)[-–](\d+)", re.IGNORECASE)
_POOL = re.compile(r"((?:max|avg)?[-_]?pool)([-–]?)(\d+)", re.IGNORECASE)
_DENSE_NAME = re.compile(r"(fc|dense|softmax)[-–](\d+)", re.IGNORECASE)
_WINDOW = re.compile(r"\d+(?:\s*[x×]\s*\d+)+")
_ROLES = {"output": "dense", "out": "dense", "hidden": "dense"}


def type_named_by(name: object) -> str | None:
    """Return the type that a name such as CONV1, conv2_1 or output stands for, if any."""
    if not isinstance(name, str) or len(name) > 80:
        return None
    numbered = _NUMBERED.fullmatch(name)
    stems = (_ROLES.get(stem.lower(), stem) for stem in (name, numbered[1] if numbered else ""))
    return next(filter(spelling_of, stems), None)


def expand_notation(raw: RawLayer) -> RawLayer:
    """Return the layer that a notation such as CONV5-10, or a name such as FC3, stands for."""
    word, span = raw.type, span_of(raw.type)

    def lacks(layer_class: type[Layer], *keys: str) -> bool:
        return layer_class.keys_among(raw.pairs).isdisjoint([POSITIONAL, *keys])

    def layer(kind: str, **keys: str) -> RawLayer:
        pairs = [(key, Text.at(value, span)) for key, value in keys.items()]
        return raw._replace(type=Text.at(kind, span), pairs=[*pairs, *raw.pairs])

    if (found := _CONV.fullmatch(word)) and lacks(Conv, "filters", "kernel"):
        return layer("conv", kernel=found[1], filters=found[2])._replace(hides_padding=True)
    if found := re.fullmatch(f"(?i)(conv|maxpool|avgpool|pool)({_WINDOW.pattern})", word):
        return layer(found[1], kernel=found[2])
    if (found := _DENSE_NAME.fullmatch(word)) and lacks(Dense, "units"):
        return layer(found[1], units=found[2])
    if (found := _POOL.fullmatch(word)) and lacks(Pool, "kernel"):
        # POOL2 has a window of 2 whether it is CS231n's notation or the second pool.
        if not found[2] and found[3] != "2":
            message = f"`{word}` may be a pool's name, or a pool with a window of {found[3]}"
            advice = f"say the window: `{word} f={max(int(found[3][:9]), 2)}`"
            raise refuse("missing-key", message, span, advice)
        return layer(found[1], kernel=found[3])
    if kind := type_named_by(word):
        is_named = any(normalized(key) == "name" for key, _ in raw.pairs)
        return layer(kind) if is_named else layer(kind, name=word)
    return raw


def with_filters_named(pairs: list[tuple[str, object]]) -> list[tuple[str, object]]:
    """Name a convolution's values where that is safe, as in `conv 8 5x5 same`.

    Beside an `f`, and with no other count, `k` is the number of filters, as in CS231n.
    """
    bare = [value for key, value in pairs if key == POSITIONAL]
    if len(bare) > 1 and str(bare[-1]).lower() in ("same", "valid"):
        return with_filters_named([("padding" if v is bare[-1] else key, v) for key, v in pairs])
    kernels = [value for value in bare if isinstance(value, str) and _WINDOW.fullmatch(value)]
    if len(bare) == 2 and len(kernels) == 1:
        return [("kernel" if value is kernels[0] else key, value) for key, value in pairs]
    keys = [normalized(key) for key, _ in pairs]
    if bare or "k" not in keys or "f" not in keys or "filters" in Conv.keys_among(pairs):
        return pairs
    return [
        (Text.at("filters", span_of(key)) if normalized(key) == "k" else key, value)
        for key, value in pairs
    ]


_TYPE_KEYS = frozenset({"type", "layer", "kind", "layertype", "op"})
# These name the type only where nothing else does, as a block's argument may be called so.
_OR_ELSE = frozenset({"class", "module"})
_ALSO_KEYS = frozenset({"activation", "pad", "scale", "input"})
_EVERY_LAYER = frozenset({"name", "from", "shares", "repeat", "expect", "trainable"})


def read_layers(
    layers: Any, blocks: Container[str], span: Span | None, call_reader: document.CallReader | None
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
