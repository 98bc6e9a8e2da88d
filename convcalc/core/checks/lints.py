"""Warnings and notes on networks that build, but probably not as their author meant."""

import re
from collections.abc import Iterator

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers.facts import ARRANGING, DENSE, INPUT
from convcalc.core.spec.inputs import looks_swapped
from convcalc.core.spec.network import chain, gate_layers
from convcalc.diagnostics import Diagnostic, Fix
from convcalc.wording import format_shape, listed

_STEEPEST_DROP = 16
_OUTPUT_FUNCTIONS = ("softmax", "log_softmax", "sigmoid", "tanh")
_OUTPUT_NAMES = re.compile("out|head|logit|pred|aux", re.IGNORECASE)


def lint(analysis: Analysis) -> Iterator[Diagnostic]:
    yield from _pool_before_conv(analysis)
    yield from _double_dense(analysis)
    yield from _broadcast_add(analysis)
    yield from _missing_flatten(analysis)
    yield from _unused_layer(analysis)
    yield from _swapped_layout(analysis)
    yield from _activation_drop(analysis)


def _warning(row: Row, code: str, message: str, advice: str, key: str | None = None) -> Diagnostic:
    return row.node.diagnostic(code, message, key, fixes=(Fix(advice),))


def _last_weight_layer(analysis: Analysis) -> Row | None:
    return next((row for row in reversed(analysis.rows) if row.is_weight_layer), None)


def _pool_before_conv(analysis: Analysis) -> Iterator[Diagnostic]:
    last = _last_weight_layer(analysis)
    raw: set[int] = set()
    for row in analysis.rows[: last.position if last else 0]:
        if row.params or row.macs != 0 or not raw.issuperset(row.node.inputs):
            continue
        if not isinstance(row.layer, layers.Pool):
            raw.add(row.position)
        elif row.size < row.arriving[0].size:
            message = f"{row.title} pools before any convolution, so it throws input away unseen"
            advice = "put a convolution first, or use a smaller input"
            yield _warning(row, "pool-before-conv", message, advice)


def _double_dense(analysis: Analysis) -> Iterator[Diagnostic]:
    for row in analysis.rows:
        if row.layer.family is not DENSE or row.node.type != "softmax":
            continue
        before = analysis.by_position[row.node.inputs[0]]
        is_linear = before.layer.family is DENSE and not before.layer.activation
        if is_linear and before.shape == row.shape:
            message = (
                f"{row.title} is a second dense layer of {row.shape[-1]} after {before.title}, "
                f"with {row.params:,} more parameters"
            )
            advice = "write `softmax` without units for the function alone"
            yield _warning(row, "double-dense", message, advice, "units")


def _broadcast_add(analysis: Analysis) -> Iterator[Diagnostic]:
    for row in analysis.rows:
        if row.layer.type != "add" or not (places := row.layer.broadcast_inputs(row.arriving)):
            continue
        # An offset worked out from another input is no residual.
        is_residual = len({analysis.origins[source] for source in row.node.inputs}) == 1
        if is_residual and row.position not in analysis.beyond_convnet:
            small = listed(row.arriving[place] for place in sorted(places))
            message = f"{row.title} broadcasts {small} to {row.output}"
            advice = "give both branches of a residual the same shape"
            yield _warning(row, "broadcast-add", message, advice, "from")


def _missing_flatten(analysis: Analysis) -> Iterator[Diagnostic]:
    last = _last_weight_layer(analysis)
    if analysis.is_broken or not last or last.layer.family is not DENSE:
        return
    gives_maps = last.output.spatial and analysis.last_output.output == last.output
    is_joined = any(row.node.inputs[1:] for row in analysis.rows[last.position :])
    is_plain = gives_maps and not (last.layer.per_frame or is_joined)
    if is_plain and last.position not in analysis.beyond_convnet:
        dense = last
        for row in analysis.rows_in(chain(analysis.network.nodes, last.position)):
            if isinstance(row.layer, layers.Spatial) or len(row.node.inputs) != 1:
                break
            dense = row if row.layer.family is DENSE else dense
        message = (
            f"{dense.title} acts on the last axis of {dense.arriving[0]}, "
            f"so the network gives {last.output} and not {last.shape[-1]} scores"
        )
        missing = "`flatten` or `global_avgpool`"
        if analysis.network.document.model:
            missing = "flatten or a global average pool"
        yield _warning(dense, "missing-flatten", message, f"put a {missing} before {dense.title}")


def _is_plausible_output(row: Row) -> bool:
    layer = row.layer.activation or row.layer
    named = bool(_OUTPUT_NAMES.search(row.name)) or "expect" in row.node.entry.keys.values
    return named or layer.type in (*_OUTPUT_FUNCTIONS, "dense")


def _unused_layer(analysis: Analysis) -> Iterator[Diagnostic]:
    network = analysis.network
    if any(node.problems for node in network.nodes):
        return  # a layer that could not be read may be the one that reads it
    outputs, are_named = set(network.outputs), bool(network.named_outputs)
    for row in analysis.rows:
        if network.readers[row.position]:
            continue
        is_meant = row.position in outputs and (
            are_named or row.position == network.outputs[-1] or _is_plausible_output(row)
        )
        # Such a row only counts unused weights.
        if not is_meant and getattr(row.layer, "operation", "") != "weights":
            verdict = "it is not an output" if are_named else "it does not look like an output"
            advice = "name it in a later layer's `from` or in `outputs`, or remove it"
            message = f"nothing reads {row.title}, and {verdict}"
            fixes = () if network.document.model else (Fix(advice),)
            yield row.node.diagnostic("unused-layer", message, fixes=fixes)


def _is_permuted_first(analysis: Analysis, row: Row) -> bool:
    """Return whether the row's axes are reordered before any layer depends on their order."""
    readers = analysis.rows_in(analysis.network.readers[row.position])
    while len(readers) == 1 and readers[0].shape == row.shape and not readers[0].params:
        readers = analysis.rows_in(analysis.network.readers[readers[0].position])
    return any(isinstance(each.layer, layers.Permute) for each in readers)


def _swapped_layout(analysis: Analysis) -> Iterator[Diagnostic]:
    network = analysis.network
    for row in analysis.rows:
        shape = row.output
        starts_maps = row.layer.family is INPUT or (
            isinstance(row.layer, layers.Reshape) and not row.arriving[0].spatial
        )
        if not starts_maps or len(shape.axes) < 3 or analysis.is_broken or not looks_swapped(shape):
            continue
        beyond = analysis.beyond_convnet
        readers = analysis.rows_in(network.readers[row.position])
        is_no_image = any(each.layer.per_frame or each.position in beyond for each in readers)
        if is_no_image or row.position in beyond or _is_permuted_first(analysis, row):
            continue
        # A generator's first maps are small and deep, so only equal sides tell there.
        if not (row.arriving and len(set(shape.spatial)) == 1):
            other = "channels_last" if shape.channels_first else "channels_first"
            advice = f"reorder the shape, or write `layout: {other}`"
            if network.document.model:
                advice = f"reorder the shape, with the channels {network.layout.removeprefix('channels_')}"
            message = f"under {network.layout}, {shape} is {format_shape(shape.spatial)} with {shape.channels} channels"
            yield _warning(row, "swapped-layout", message, advice, "shape")


def _activation_drop(analysis: Analysis) -> Iterator[Diagnostic]:
    last = _last_weight_layer(analysis)
    outputs = set(analysis.network.outputs)
    for row in analysis.rows:
        before = analysis.by_position[row.node.needs[0]].size if row.arriving else 0
        if before <= _STEEPEST_DROP * row.size:
            continue
        is_global = not row.is_weight_layer and row.one_frame.size == row.one_frame.output.channels
        is_output = row is last or row.position in outputs
        is_meant = is_global or is_output or row.layer.family is ARRANGING or _embeds_patches(row)
        if not (is_meant or _feeds_gate(analysis, row) or row.position in analysis.beyond_convnet):
            message = (
                f"{row.title} cuts the activation size from {before:,} to {row.size:,}, "
                f"by {before // row.size:,}× in one layer"
            )
            note = "sizes that fall gradually usually train better"
            yield row.node.diagnostic("activation-drop", message, notes=(note,))


def _embeds_patches(row: Row) -> bool:
    """Return whether the row is a convolution on patches that lie side by side, as in a ViT."""
    frame = row.one_frame
    if not isinstance(frame.layer, layers.Conv):
        return False
    windows = frame.layer.windows(frame.arriving[0])
    is_tiled = all(window.stride == window.kernel for window in windows)
    return is_tiled and any(window.stride > 1 for window in windows)


def _feeds_gate(analysis: Analysis, row: Row) -> bool:
    """Return whether the row leads to a `multiply`, as in a squeeze-and-excitation block."""
    network, position = analysis.network, row.position
    for _ in range(12):
        if not network.readers[position]:
            break
        position = network.readers[position][0]
        node = network.nodes[position]
        if node.layer.is_gate:
            return True
        if len(node.inputs) > 1 and not gate_layers(network.nodes, row.position):
            break
    return False
