"""Reading a network again, with other settings or in training mode, as its source would give it."""

import gc
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from convcalc.core.engine.analysis import compute
from convcalc.core.layers import Shape, Slice, Sliding
from convcalc.core.spec.build import build
from convcalc.core.spec.document import Document, ImportedModel
from convcalc.core.spec.network import Network
from convcalc.core.spec.overrides import changes_a_layer, split_key
from convcalc.diagnostics import Span, UsageError, refuse

ARGUMENT = "args."
"""What starts the key of a spec's argument, or of a constructor's."""
_KERAS_PADDINGS = ("valid", "same", "causal", ((0, 0),))


def rebuild(network: Network, settings: Mapping[str, Any], *, keep_claims: bool = False) -> Network:
    """Return what `--set`, `--input` and `--arg` would give, reading a model again if need be."""
    rest = dict(settings)
    # A layer that the network lacks may be one that only training runs.
    unseen = [key for key in settings if changes_a_layer(key) and not _has_layer(network, key)]
    training = in_mode(network, training=True) if unseen else network
    if keys := [key for key in unseen if _has_layer(training, key)]:
        network = in_mode(rebuild(training, {key: rest.pop(key) for key in keys}), training=False)
    document = network.document
    model = document.model or ImportedModel()
    of_code = [key for key in rest if changes_a_layer(key) or key.startswith(ARGUMENT)]
    written = {key: rest.pop(key) for key in of_code if model.read_with_settings}
    if model.read_with_settings and written:
        input = {"input": rest.pop("input")} if "input" in rest else {}
        document = _in_place_of(document, model.read_with_settings(written | input))
    elif model.read_with_input and "input" in rest:
        document = _in_place_of(document, model.read_with_input(rest.pop("input")))
    variant = build(document.with_settings(rest, keep_claims=keep_claims))
    _check_writable(variant)
    return variant


def in_mode(network: Network, *, training: bool) -> Network:
    """Return a PyTorch model as it trains or evaluates, and any other network as it is."""
    read = network.document.model and network.document.model.read_in_mode
    return build(_in_place_of(network.document, read(training))) if read else network


def _has_layer(network: Network, key: str) -> bool:
    return split_key(key)[0].lower() in map(str.lower, network.placed)


def _in_place_of(old: Document, new: Document) -> Document:
    """Return a model's new reading, with the settings of its old one."""
    gc.collect(0)  # the command runs without the collector, and each reading leaves cycles
    new = replace(new, keeps_claims=old.keeps_claims, call_reader=old.call_reader)
    return replace(new, settings=(*old.settings, *new.settings))


def _check_writable(network: Network) -> None:
    """Refuse settings that a spec would take, but that could not be written into this model."""
    document = network.document
    keys = [key for key, _ in document.settings if changes_a_layer(key)]
    if not (keys and document.model):
        return
    if not document.model.read_with_settings:
        _check_cuts(network)
    elif network.convention == "keras":
        for key in keys:
            _check_keras_padding(network, *split_key(key))


def _check_keras_padding(network: Network, name: str, key: str) -> None:
    node = network.nodes[network.find(name).rows[-1]]
    layer = node.layer.frame_layer
    is_padding = node.entry.keys.spellings.get(key.lower()) == "padding"
    if is_padding and isinstance(layer, Sliding) and layer.padding not in _KERAS_PADDINGS:
        raise UsageError(
            f"Keras takes `valid` or `same` for the padding of {node.title}, and no number; "
            "for other amounts, put a ZeroPadding layer before it in the code"
        )


def _check_cuts(network: Network) -> None:
    """Refuse to resize a tensor that is cut: a file has the cuts, but not the code behind them."""
    if not any(isinstance(node.layer, Slice) for node in network.nodes):
        return
    document = network.document
    others = tuple(each for each in document.settings if not changes_a_layer(each[0]))
    before, after = _shapes(build(replace(document, settings=others))), _shapes(network)
    for node in network.nodes:
        if not (isinstance(node.layer, Slice) and node.inputs):
            continue
        source = network.nodes[node.inputs[0]].name
        old, new, part = before.get(source), after.get(source), before.get(node.name)
        sizes = zip(old.axes, new.axes, part.axes, strict=False) if old and new and part else ()
        if any(size != kept and size != resized for size, resized, kept in sizes):
            message = f"{source} would give {new}, but the file says only how to cut {old}"
            advice = "make the change in the code that the file was exported from"
            raise refuse("unsupported-operation", message, Span(document.source), advice)


def _shapes(network: Network) -> dict[str, Shape]:
    return {row.name: row.output for row in compute(network).rows}
