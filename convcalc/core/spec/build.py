"""From a Document to a Network: the top-level keys, then the layers, then the claims."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import starmap
from pathlib import PurePath
from typing import Any

from convcalc.core.layers import Dense
from convcalc.core.layers.key_schema import KeySchema
from convcalc.core.layers.values import normalized
from convcalc.core.spec.blocks import Scope, check_size, read_args, read_blocks
from convcalc.core.spec.declarations import WIRING_KEYS, Budget, Header, LayerExpect, NetworkExpect
from convcalc.core.spec.document import Document, Fields, RawLayer, Text, span_of
from convcalc.core.spec.entries import Entry
from convcalc.core.spec.expansion import Expansion, no_input
from convcalc.core.spec.inputs import resize, resolve_inputs
from convcalc.core.spec.keys import Keys, read_keys
from convcalc.core.spec.network import Claim, Context, Network, PlacedItem, known_name
from convcalc.core.spec.nodes import make_nodes, sequences_among, with_calls_settled
from convcalc.core.spec.notations import read_item, read_layers, type_named_by
from convcalc.core.spec.overrides import Pairs, by_layer
from convcalc.diagnostics import Diagnostic, Fix, Span, SpecError, UsageError, refuse
from convcalc.wording import excerpt, listed, nearest

_PADDED = ("conv", "depthwise_conv", "separable_conv")


def build(document: Document) -> Network:
    """Return the Network, or raise SpecError if there is none. Layers keep their own errors."""
    overrides = by_layer(document.settings, document.model_facts.repeated_calls)
    own = overrides.pop("", [])
    of_input = [pair for pair in own if Header.spellings().get(normalized(pair[0])) == "input"]
    new_inputs = [value for _, value in of_input]
    keys = _top_level_keys(document, [pair for pair in own if pair[0] not in dict(of_input)])
    header = keys.validate(Header)
    scope = _top_scope(header, keys)
    blocks = read_blocks(header.blocks, keys.place("blocks"), document.call_reader)
    if header.layers is None:
        raise refuse("missing-key", "the spec needs `layers`", keys.span)

    def expand() -> Expansion:
        expansion = Expansion(document, blocks, scope, overrides)
        if document.model and not document.settings:
            context = Context(header.convention or "textbook", header.layout == "channels_first")
            expansion.place_imported(header.layers, context)
            return expansion
        layers = []  # words may give an input alone
        if header.layers != [] or document.source.is_file:
            layers = read_layers(header.layers, blocks, keys.place("layers"), document.call_reader)
        layers = _with_input(layers, header, keys, new_inputs)
        check_size(layers[1:], blocks, repeats=not overrides)
        expansion.expand(layers, scope)
        return expansion

    expansion = expand()
    if overrides.keys() - expansion.names.placed.keys():
        # Names that differ only in case are known once the layers have been named.
        typed, overrides = overrides, {}
        for name, pairs in typed.items():
            overrides.setdefault(known_name(name, expansion.names.placed), []).extend(pairs)
        expansion = expand()
    entries = expansion.entries
    if new_inputs and new_inputs[-1] is not None:
        resize(entries[0], new_inputs[-1])
    _pad_convolutions(entries, scope.fill(header.padding))
    if document.in_words and (note := _one_filter_each(entries)):
        document = replace(document, notes=(note,))
    context = resolve_inputs(entries, header, resized=bool(new_inputs))
    if context.channels_first:
        wired = ((at, entry.layer_class, entry.inputs) for at, entry in enumerate(entries))
        for at in sequences_among(wired):
            entries[at].features_last = True
    nodes = make_nodes((_with_shared_settings(entry, entries) for entry in entries), context)
    if any(entry.raw.for_shapes for entry in entries):
        nodes = with_calls_settled(nodes, context)
    problems: list[Diagnostic] = []
    claims = list(_layer_claims(expansion, problems))
    try:
        claims += _claims(scope.fill(header.expect), NetworkExpect, keys.place("expect"))
    except SpecError as error:
        if not document.in_words:
            raise
        problems += error.diagnostics  # it may be a formula in the network's letters
    default_name = PurePath(document.source.name).stem if document.source.is_file else "network"
    return Network(
        name=header.name or default_name,
        nodes=tuple(nodes),
        context=context,
        header=header,
        claims=tuple(claims),
        unreadable_claims=tuple(problems),
        budgets=tuple(_claims(scope.fill(header.budget), Budget, keys.place("budget"))),
        placed=expansion.names.placed,
        document=document,
        named_outputs=_outputs(header, keys, expansion, scope),
    )


def _outputs(header: Header, keys: Keys, expansion: Expansion, scope: Scope) -> tuple[int, ...]:
    if not header.outputs:
        return ()
    try:
        outputs = expansion.names.sources(keys, scope, "outputs")
    except SpecError as error:
        message = "`outputs` names a layer that the spec does not have"
        raise SpecError(replace(error.diagnostics[0], message=message)) from None
    if len(set(outputs)) < len(outputs):
        raise refuse("bad-wiring", "`outputs` names one layer twice", keys.place("outputs"))
    return outputs


def _top_level_keys(document: Document, settings: Pairs) -> Keys:
    known = Header.spellings()
    root = spec_in(document)
    span = span_of(root) or Span(document.source)
    keys = Keys("the spec", known, span, usual=("name", "input", "layers"))
    # A key of the user's own is fine when it is there to hold anchors, as in `padding: &p 1`.
    ours = known.keys() - {"padding", "p", "model", "network"}
    if excerpt(root.get("outputs")).isdecimal():  # a count of classes, and no layer's name
        ours.remove("outputs")
    only_anchors = {key for key in document.anchor_keys if normalized(key) not in ours}
    keys.read((key, value) for key, value in root.items() if key not in only_anchors)
    for key in "name", "description":
        if keys.values.get(key) == "":
            del keys.values[key]
    if not document.keeps_claims:
        keys.values.pop("expect", None)
    args = keys.values.get("args")
    names = {normalized(name) for name in args} if isinstance(args, dict) else set()
    names = {name for name in names if known.get(name) in (None, "padding")}
    keys.override(
        (Text.at(f"args.{key}", span_of(key)) if normalized(key) in names else key, value)
        for key, value in settings
    )
    return keys


def _top_scope(header: Header, keys: Keys) -> Scope:
    args = read_args(header.args, "the spec", keys.place("args"))
    scope = Scope()
    for name in args.spellings.values():
        if name not in args.values:
            message = f"the spec's argument `{name}` has no value"
            raise refuse("missing-key", message, args.span, f"give it one, or pass --set {name}=…")
    scope.args = {
        short: scope.fill(args.values[name], passing=True) for short, name in args.spellings.items()
    }
    return scope


def _with_input(
    layers: list[RawLayer], header: Header, keys: Keys, new_inputs: list[Any]
) -> list[RawLayer]:
    """Return `layers` after the input, from `input`, the first `input_shape` or `--input`."""
    shape = header.input
    first = layers[0] if layers else RawLayer("", [], None)
    starts_with_input = normalized(str(first.type)) in ("input", "inputlayer")
    given = next((pair for pair in first.pairs if normalized(pair[0]) == "inputshape"), None)
    if shape is None and given and not starts_with_input:
        shape = given[1]
        others = [pair for pair in first.pairs if pair is not given]
        layers = [first._replace(pairs=others), *layers[1:]]
    elif shape is None and new_inputs and not starts_with_input:
        shape = new_inputs[-1]
    if shape is None:
        if not layers:
            raise no_input(keys.span, first)
        return layers
    span = span_of(shape) or keys.place("input")
    if isinstance(shape, dict) and {"shape", "values"} & set(map(normalized, shape)):
        return [*read_item({"type": "input", **shape}, span=span), *layers]
    return [RawLayer("input", [("shape", shape)], span), *layers]


def _pad_convolutions(entries: list[Entry], padding: Any) -> None:
    """Apply the spec's own `padding`, or ask for it where the notation leaves it out."""
    for entry in entries:
        is_padded = entry.spelling.type in _PADDED and "shares" not in entry.keys.values
        if is_padded and "padding" not in entry.keys.values:
            if padding is not None:
                entry.keys.override([("padding", padding)])
            elif entry.raw.hides_padding:
                raise refuse(
                    "missing-key",
                    "this notation does not say the padding; say it once, for every convolution",
                    entry.keys.span,
                    Fix("the convolutions keep the height and width", {"padding": "same"}),
                    Fix("the convolutions have no padding", {"padding": 0}),
                )


def _one_filter_each(entries: list[Entry]) -> Diagnostic | None:
    """Give each convolution one filter, with a note, if words such as `7x7 conv f=3` count none."""
    counting = [each for each in entries if each.layer_class.main_key in ("filters", "units")]
    for each in counting:
        if each.keys.problems or each.layer_class is Dense or "filters" in each.keys.values:
            return None
    convolutions = [each for each in counting if each.layer_class.main_key == "filters"]
    for entry in convolutions:
        entry.keys.values["filters"] = 1
    message = "no number of filters is given, so it is 1; `conv 8` has 8"
    return Diagnostic("one-filter", message) if convolutions else None


def _with_shared_settings(entry: Entry, entries: list[Entry]) -> Entry:
    """Return the entry with the settings of the layer that it `shares`, if it has none itself."""
    while entry.shares is not None and (further := entries[entry.shares].shares) is not None:
        entry.shares = further
    if entry.shares is None or entry.keys.values.keys() - WIRING_KEYS - {"activation"}:
        return entry
    original = entries[entry.shares]
    if original.spelling.type != entry.spelling.type:
        return entry
    settings = {key: value for key, value in original.keys.values.items() if key not in WIRING_KEYS}
    entry = replace(entry, layer_class=original.layer_class)
    return entry.with_values(settings | entry.keys.values)


def _layer_claims(expansion: Expansion, problems: list[Diagnostic]) -> Iterator[Claim]:
    for placed in expansion.names.placed.values():
        if (expect := placed.keys.values.get("expect")) is not None:
            try:
                yield from _claims(expect, LayerExpect, placed.keys.place("expect"), placed)
            except SpecError as error:
                problems += error.in_layer(placed.name, placed.uses)


def _claims(
    value: Any, schema: type[KeySchema], span: Span | None, subject: PlacedItem | None = None
) -> list[Claim]:
    if value is None:
        return []
    key = "`budget`" if schema is Budget else "`expect`"
    owner = f"{key} of {subject.name}" if subject else key
    keys = read_keys(value, schema.spellings(), owner, span)
    figures = keys.validate(schema)
    return [
        Claim(figure, getattr(figures, figure), keys.place(figure), subject, keys.values[figure])
        for figure in keys.values
    ]


_OF_THE_LAST_LAYER = ("output", "outputsize", "numclasses", "nclasses")
_OF_THE_INPUT = re.compile(r"(in|input|image|img)?(height|width|channels|size|shape|dims?)")
NETWORK_KEYS = ("model", "network", "net", "architecture", "arch", "cnn")


def spec_in(document: Document) -> Mapping[str, Any]:
    """Return the mapping that is the spec. Without `layers`, look for it or say what is wrong."""
    root = document.root
    keys = {normalized(key): key for key in root}
    if "layers" in keys:
        _check_foreign_keys(document)
        return root
    if {"backbone", "head"} <= keys.keys() and isinstance(root[keys["head"]], list):
        raise UsageError(
            f"{document.source.name} is an Ultralytics model, which convcalc does not read; "
            "run `yolo export model=MODEL format=onnx`, and give the .onnx file"
        )
    for key in filter(None, map(keys.get, NETWORK_KEYS)):
        if isinstance(root[key], list) or _names_layers(root[key]):
            renamed = {Text.at("layers", span_of(k)) if k is key else k: root[k] for k in root}
            return Fields.at(renamed, span_of(root))
    inner = [key for key, value in root.items() if key != "blocks" and _has_layers(value)]
    if len(inner) == 1:
        beside = {key: value for key, value in root.items() if key != inner[0]}
        spec = root[inner[0]]
        if all(normalized(key) in Header.spellings() and key not in spec for key in beside):
            return Fields.at(beside | spec, span_of(root))
    if inner:
        name = document.source.name if document.source.is_file else "FILE"
        message = f"the top level has no `layers`, but `{excerpt(inner[0])}` has"
        advice = [f"to read that part alone, name it: {name}:{excerpt(key)}" for key in inner[:4]]
        raise refuse("missing-key", message, span_of(inner[0]), *advice)
    layers = [key for key, value in root.items() if _is_a_layer(key, value)]
    if layers and not nearest("layers", list(keys)):
        first, names = layers[0], listed((f"`{excerpt(key)}`" for key in layers), most=4)
        advice = [f"put a line `layers:` above `{excerpt(first)}`, and indent them all under it"]
        message = f"{names} must stand under `layers`, not at the top level"
        raise refuse("missing-key", message, span_of(first), *advice)
    return root


def _check_foreign_keys(document: Document) -> None:
    """Refuse top-level keys that are no typos, but belong to a layer or to the training."""
    known = Header.spellings()
    unknown = [key for key in document.root if normalized(key) not in known and "." not in key]
    unknown = [key for key in unknown if key not in document.anchor_keys and "expect" not in key]
    for key in unknown:
        count = excerpt(document.root[key])
        if _OF_THE_INPUT.fullmatch(normalized(key)):
            example = "`input: [32, 32, 3]`"
            advice = f"give the input's sizes as one shape, in place of such keys: {example}"
        elif normalized(key) in _OF_THE_LAST_LAYER and count.isdecimal():
            advice = f"remove it, and end the layers with `- fc: {count}` if they lack that"
        else:
            continue
        raise refuse("unknown-key", f"the spec has no key `{key}`", span_of(key), advice)
    foreign = [key for key in unknown[:100] if not nearest(normalized(key), list(known))]
    if len(foreign) > 1:
        names = listed((f"`{excerpt(key)}`" for key in foreign), "or", most=6)
        advice = "remove them, or move the network under a key `model:` and read FILE:model"
        raise refuse("unknown-key", f"the spec has no key {names}", span_of(foreign[0]), advice)


def _has_layers(value: Any) -> bool:
    return isinstance(value, dict) and "layers" in map(normalized, value)


def _names_layers(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(starmap(_is_a_layer, value.items()))


def _is_a_layer(key: str, value: Any) -> bool:
    says_type = isinstance(value, dict) and "type" in map(normalized, value)
    return not normalized(key).startswith("input") and (says_type or bool(type_named_by(key)))
