"""Networks that build, but probably not as their author meant."""

import re
from collections.abc import Iterator

from convcalc import layers
from convcalc.diagnostics import Diagnostic, Fix
from convcalc.engine.analysis import Analysis, Row
from convcalc.engine.graph import gate_layers, stretched
from convcalc.layers import Layer
from convcalc.spec.inputs import looks_swapped
from convcalc.wording import by, listed

_STEEPEST_DROP = 16
_OUTPUT_FUNCTIONS = ("softmax", "log_softmax", "sigmoid", "tanh")
_OUTPUT_NAMES = re.compile("out|head|logit|pred|aux", re.IGNORECASE)


def lint(analysis: Analysis) -> Iterator[Diagnostic]:
    for rule in (
        _pool_before_conv,
        _double_dense,
        _broadcast_add,
        _missing_flatten,
        _unused_layer,
        _swapped_layout,
        _activation_drop,
    ):
        yield from rule(analysis)


def _advice(*messages: str) -> tuple[Fix, ...]:
    return tuple(map(Fix, messages))


def _last_weight_layer(analysis: Analysis) -> Row | None:
    return next((row for row in reversed(analysis.rows) if row.is_weight_layer), None)


def _pool_before_conv(analysis: Analysis) -> Iterator[Diagnostic]:
    last = _last_weight_layer(analysis)
    raw: set[int] = set()
    for row in analysis.rows[: last.position if last else 0]:
        if row.is_weight_layer or not raw.issuperset(row.node.inputs):
            continue
        if not isinstance(row.layer, layers.Pool):
            raw.add(row.position)
        elif row.size < row.arriving[0].size:
            message = f"{row.name} pools before any convolution, so it throws input away unseen"
            yield row.node.finding(
                "pool-before-conv",
                message,
                fixes=_advice("put a convolution first, or use a smaller input"),
            )


def _double_dense(analysis: Analysis) -> Iterator[Diagnostic]:
    for row in analysis.rows:
        if row.layer.type == "softmax" and isinstance(row.layer, layers.Dense):
            before = analysis.by_position[row.node.inputs[0]]
            if (
                before.layer.type == "dense"
                and not before.layer.activation
                and before.shape == row.shape
            ):
                units = row.layer.units
                message = (
                    f"{row.name} is a second dense layer of {units} after {before.name}, "
                    f"with {row.params:,} more parameters"
                )
                advice = "write `softmax` without units for the function alone"
                yield row.node.finding("double-dense", message, "units", fixes=_advice(advice))


def _broadcast_add(analysis: Analysis) -> Iterator[Diagnostic]:
    for row in analysis.rows:
        if row.layer.type == "add" and (places := stretched(row.node, row.arriving)):
            small = listed(row.arriving[place] for place in sorted(places))
            message = f"{row.name} broadcasts {small} to {row.output}"
            yield row.node.finding(
                "broadcast-add",
                message,
                "from",
                fixes=_advice("give both branches of a residual the same shape"),
            )


def _missing_flatten(analysis: Analysis) -> Iterator[Diagnostic]:
    last = _last_weight_layer(analysis)
    if (
        analysis.is_broken
        or not last
        or not isinstance(last.layer, layers.Dense)
        or not analysis.rows[-1].output.spatial
    ):
        return
    if (
        last.output.spatial
        and analysis.rows[-1].output == last.output
        and not any(row.node.inputs[1:] for row in analysis.rows[last.position :])
    ):
        first = last
        while not isinstance(
            (before := analysis.by_position[first.node.inputs[0]]).layer,
            layers.Input | layers.Spatial | layers.Merge,
        ):
            first = before
        dense = next(
            row for row in analysis.rows[first.position :] if isinstance(row.layer, layers.Dense)
        )
        message = (
            f"{dense.name} acts on the last axis of {dense.arriving[0]}, "
            f"so the network gives {last.output} and not {last.layer.units} scores"
        )
        yield dense.node.finding(
            "missing-flatten",
            message,
            fixes=_advice(f"put a `flatten` or `global_avgpool` before {dense.name}"),
        )


def _is_plausible_output(row: Row) -> bool:
    layer: Layer = row.layer.activation or row.layer
    named = bool(_OUTPUT_NAMES.search(row.name)) or "expect" in row.node.entry.keys.values
    return named or layer.type in (*_OUTPUT_FUNCTIONS, "dense")


def _unused_layer(analysis: Analysis) -> Iterator[Diagnostic]:
    network = analysis.network
    if any(node.problems for node in network.nodes):
        return  # a layer that could not be read may be the one that reads it
    reported = {note.layer for note in network.document.notes}  # an importer knows the real outputs
    for row in analysis.rows:
        if row.name in reported:
            continue
        is_last = row.position == len(network.nodes) - 1
        if not (network.readers[row.position] or is_last or _is_plausible_output(row)):
            advice = "name it in a later layer's `from`, or remove it"
            yield row.node.finding(
                "unused-layer",
                f"nothing reads {row.name}, and it does not look like an output",
                fixes=_advice(advice),
            )


def _swapped_layout(analysis: Analysis) -> Iterator[Diagnostic]:
    network = analysis.network
    for row in analysis.rows:
        shape = row.output
        starts_maps = not row.arriving or (
            isinstance(row.layer, layers.Reshape) and not row.arriving[0].spatial
        )
        if not starts_maps or len(shape.axes) < 3 or analysis.is_broken:
            continue
        # A generator's first maps are small and deep, so only equal sides tell there.
        if looks_swapped(shape) and not (row.arriving and len(set(shape.spatial)) == 1):
            other = "channels_last" if shape.channels_first else "channels_first"
            message = f"under {network.layout}, {shape} is {by(shape.spatial)} with {shape.channels} channels"
            yield row.node.finding(
                "swapped-layout",
                message,
                "shape",
                fixes=_advice(f"reorder the shape, or write `layout: {other}`"),
            )


def _activation_drop(analysis: Analysis) -> Iterator[Diagnostic]:
    nodes, last = analysis.network.nodes, _last_weight_layer(analysis)
    for row in analysis.rows:
        before = row.arriving[0].size if row.arriving else 0
        if before <= _STEEPEST_DROP * row.size:
            continue
        is_global = not row.is_weight_layer and row.size == row.output.channels
        is_output = row is last or not analysis.network.readers[row.position]
        if not (
            is_global
            or is_output
            or isinstance(row.layer, layers.Reduce | layers.Slice)
            or _feeds_gate(analysis, row)
        ):
            message = (
                f"{row.name} cuts the activation size from {before:,} to {row.size:,}, "
                f"by {before // row.size:,}× in one layer"
            )
            yield nodes[row.position].finding(
                "activation-drop",
                message,
                notes=("sizes that fall gradually usually train better",),
            )


def _feeds_gate(analysis: Analysis, row: Row) -> bool:
    """Whether the row leads straight to a `multiply`, as the squeeze of a gate does."""
    network, position = analysis.network, row.position
    for _ in range(12):
        if not network.readers[position]:
            break
        position = network.readers[position][0]
        if isinstance(network.nodes[position].layer, layers.Merge):
            if network.nodes[position].layer.type == "multiply":
                return True
            if not gate_layers(network.nodes, row.position):
                break
    return False
