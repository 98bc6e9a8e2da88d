"""Calls among a spec's layers: its own words in brackets, or a framework's pasted code.

Each call is read alone, whatever stands beside it. With `nn.` or `layers.` it is that framework's.
Without, it is words if it can be: `Softmax(10)` is a dense layer with 10 units.
"""

import ast
import re
from collections.abc import Container

from convcalc.core.layers import Input, Pad
from convcalc.core.layers.values import normalized
from convcalc.core.spec.document import RawLayer, Text
from convcalc.core.spec.entries import Entry, read_entry
from convcalc.core.spec.inputs import typed_shape
from convcalc.core.spec.network import Context
from convcalc.core.spec.nodes import make_layer
from convcalc.core.spec.notations import call_as_words
from convcalc.diagnostics import SpecError
from convcalc.pasted.calls import NotItsSignature, frameworks_of
from convcalc.pasted.snippet import Snippet
from convcalc.pasted.statements import read_code

_PREFIX = re.compile(r"\b(nn|layers)\.")
_WIRING = re.compile(r"\b(name|from|shares|repeat|expect[\w.]*)\s*=\s*(\[[^]]*]|[^,()]+),?")


def with_calls_read(layers: list[RawLayer], blocks: Container[str]) -> list[RawLayer]:
    """Return `layers`, whose calls were read as words, with the frameworks' calls read anew."""
    return [read for layer in layers for read in _read_call(layer, blocks)]


def _read_call(layer: RawLayer, blocks: Container[str]) -> list[RawLayer]:
    if not (call := layer.call) or normalized(layer.type) in blocks:
        return [layer]
    words = None if _PREFIX.search(layer.type) else _as_words(layer)
    # Keras's own names take Keras's arguments, as in `Normalization(axis=None)`.
    if words and not (words.spelling.framework == "keras" or layer.type == "Activation"):
        return [layer]
    try:
        read = _as_code(call)
    except SpecError as error:
        problems = error.as_one_mistake(str(error))
        return [layer if words else RawLayer(None, [], layer.span, problems)]
    if not read:
        return [layer]
    # The keys beside the call, and those within it that place it in the network, stay.
    own = [pair for pair in call_as_words(call).pairs if not _WIRING.match(f"{pair[0]}=0")]
    read[-1].pairs.extend(pair for pair in layer.pairs if pair not in own)
    return [read[0]._replace(framework=words.spelling.framework)] if words else read


def _as_words(layer: RawLayer) -> Entry | None:
    """Return the layer's entry, if it is a right one in a spec's own words."""
    try:
        entry = read_entry(layer)
        if entry.layer_class is Input:
            typed_shape(entry)
            return None if entry.keys.problems else entry
        entry.keys.values.pop("input_shape", None)
        made = make_layer(entry, Context("textbook", False, 2))
    except SpecError:
        return None
    lists_sides = isinstance(made, Pad) and len(made.padding) > max(made.dims or 2, 2)
    return entry if made.family.is_convnet and not (layer.problems or lists_sides) else None


def _as_code(call: Text) -> list[RawLayer]:
    """Return the call's layers, or none if it is not a framework's."""
    is_container = call.partition("(")[0].endswith(("Sequential", ".add"))
    text = call if is_container else _WIRING.sub(lambda found: " " * len(found[0]), call)
    code = Snippet([text.replace("\n", " ")], [call.span])
    try:
        statements = code.parse()
    except SpecError as error:
        if error.diagnostics[0].code == "limit":
            raise
        return []
    match statements:
        case [ast.Expr(value=ast.Call() as node)] if is_container or frameworks_of(node):
            try:
                return list(read_code(code)["layers"])
            except NotItsSignature:
                # One bare value and keys of our own, as in Conv2d(16, f=3), are words.
                if len(node.args) > 1 or is_container:
                    raise
    return []
