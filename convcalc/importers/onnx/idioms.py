"""Layers that exporters spell out as several nodes.

Each exporter has its own spelling of a GELU or a layer norm, so a group of nodes is recognised
by what it computes on a few numbers, and not by its form.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from convcalc.importers.onnx.constants import Constant, NodeCall, short
from convcalc.importers.onnx.evaluating import CELLWISE, erf
from convcalc.importers.onnx.nodes import OnnxNode
from convcalc.importers.onnx.probing import FACTOR, MOVES, OFFSET, SUMS, Probe, Probing, Values
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.samples import Images
from convcalc.importers.onnx.spatial import pool
from convcalc.importers.onnx.tensors import Array
from convcalc.importers.onnx.views import View
from convcalc.importers.onnx.weighted import normalised, prelu, with_constant

_LONGEST_FUNCTION = 10
_X = np.array([-30, -5, -3.2, -2.5, -1.1, -0.3, 0, 0.4, 1.3, 2.7, 3.4, 5.5, 7, 30])
_HARD = np.clip(_X / 6 + 0.5, 0, 1)
_ELU = np.where(_X > 0, _X, np.expm1(_X))
_CURVES: list[tuple[str, dict[str, Any], Array]] = [
    ("silu", {}, _X / (1 + np.exp(-_X))),
    ("gelu", {}, _X / 2 * (1 + erf(_X / 2**0.5))),
    ("gelu", {"approximate": True}, _X / 2 * (1 + np.tanh(0.7978845608 * (_X + 0.044715 * _X**3)))),
    ("hardsigmoid", {}, _HARD),
    ("hardswish", {}, _X * _HARD),
    ("mish", {}, _X * np.tanh(np.logaddexp(_X, 0))),
    ("softsign", {}, _X / (1 + np.abs(_X))),
    ("softplus", {}, np.logaddexp(_X, 0)),
    ("relu6", {}, np.clip(_X, 0, 6)),
    ("elu", {}, _ELU),
    ("selu", {}, 1.05070098 * np.where(_X > 0, _X, 1.67326324 * _ELU)),
]


class Found(NamedTuple):
    nodes: Iterable[OnnxNode]
    output: str
    value: View
    shapes: Mapping[str, tuple[int, ...]] = {}
    """Of the values inside the layer, as far as they are known."""


def recognise(rows: Rows, node: OnnxNode, values: Values) -> Found | None:
    """Writes the layer that starts at `node`, if one does."""
    sources = {name for name in node.inputs if isinstance(values.get(name), View)}
    x = values[source := sources.pop()] if len(sources) == 1 else None
    if not isinstance(x, View):
        return None
    finders = _norm, _function, _lrn, _adaptive_pool, _window_mean
    return next(filter(None, (find(rows, node, source, x, values) for find in finders)), None)


def _found(probing: Probing, last: OnnxNode, probe: Probe, y: View) -> Found:
    axes = tuple(() if label is None else y.axes[label] for label in probe.labels)
    known = probing.known.items()
    shapes = {name: probing.shape(each) for name, each in known if isinstance(each, Probe)}
    return Found(probe.nodes, last.outputs[0], y._replace(axes=axes), shapes)


def _starts(start: OnnxNode, probe: Probe) -> bool:
    """Whether the group holds `start`, and no node that already has a row."""
    earlier = (node for node in probe.nodes if node.position < start.position)
    return start in probe.nodes and all(node.op in MOVES for node in earlier)


def _norm(rows: Rows, start: OnnxNode, source: str, x: View, values: Values) -> Found | None:
    graph = rows.origins.graph
    may_start = start.op in (*SUMS, "Mul", "Pow", "Transpose") and 1 < x.rank <= 6
    if not (may_start and any(reader.op in SUMS for reader in graph.readers[source][:8])):
        return None
    sizes = [min(size, 3) for size in x.shape]
    sample = np.sin(np.arange(np.prod(sizes)) ** 2.0).reshape(sizes)
    probing = Probing(graph, values, source, sample)
    for last, probe in probing.groups():
        if _starts(start, probe) and _is_norm(probe, sample):
            rows.node = last
            y = normalised(rows, x, probe.axes, probe.eps)
            for user in sorted(probe.stored, key=lambda user: user.op != "Mul"):
                y = with_constant(rows, user, user.op, y, probe.stored[user])
            return _found(probing, last, probe, y)
    return None


def _is_norm(probe: Probe, sample: Array) -> bool:
    ops = [user.op for user in probe.stored]
    if not probe.axes or len(set(ops)) < len(ops) or probe.eps < 0:
        return False
    centred = sample - sample.mean(probe.axes, keepdims=True)
    norm = centred / np.sqrt(sample.var(probe.axes, keepdims=True) + probe.eps)
    return _error(probe, norm * FACTOR ** ("Mul" in ops) + OFFSET * ("Add" in ops)) < 1e-6


def _function(rows: Rows, start: OnnxNode, source: str, x: View, values: Values) -> Found | None:
    if start.op not in CELLWISE and start.op != "Transpose":
        return None
    probing = Probing(rows.origins.graph, values, source, _X)
    # A hard sigmoid may be the start of a hard swish, so the function that ends last wins.
    matches: dict[str, tuple[OnnxNode, Probe, dict[str, Any]]] = {}
    for last, probe in probing.groups():
        steps = [node.op for node in probe.nodes if node.op not in MOVES]
        if len(steps) > _LONGEST_FUNCTION:
            break
        if not _starts(start, probe) or probe.axes or steps in ([], ["Relu"], ["Sigmoid"]):
            continue
        if probe.stored:
            kinked = (np.where(_X > 0, _X, _X * slope) for slope in (FACTOR, -FACTOR))
            if len(probe.stored) == 1 and any(_error(probe, curve) < 1e-9 for curve in kinked):
                rows.node, slopes = next(iter(probe.stored.items()))
                return _found(probing, last, probe, prelu(rows, rows.node, x, slopes))
            continue
        kind, keys, curve = min(_CURVES, key=lambda each: _error(probe, each[2]))
        if _error(probe, curve) < 1e-3 and (kind not in matches or source in last.inputs):
            matches[kind] = last, probe, keys
    if not matches:
        return None
    kind, (last, probe, keys) = matches.popitem()
    rows.node = last
    return _found(probing, last, probe, rows.apply(kind, rows.settled(x), **keys))


def _error(probe: Probe, expected: Array) -> float:
    if probe.array.shape != expected.shape:
        return np.inf
    errors = np.abs(probe.array - expected) / (1 + np.abs(expected))
    return float(errors.max()) if np.isfinite(errors).all() else np.inf


def _lrn(rows: Rows, start: OnnxNode, source: str, x: View, values: Values) -> Found | None:
    """PyTorch's: x / (k + α·(the mean of x² over neighbouring channels))^β."""
    if start.op != "Mul" or start.inputs != [source, source]:
        return None
    chain, moves = [start], ("Reshape", "Unsqueeze", "Squeeze", "If", "Pad")
    while len(chain) < 12 and chain[-1].op != "Div":
        if (after := rows.origins.graph.only_reader(chain[-1].outputs[0])) is None:
            return None
        chain.append(after)
    steps = [node for node in chain[1:] if node.op not in moves]
    if [node.op for node in steps] != ["AveragePool", "Mul", "Add", "Pow", "Div"]:
        return None
    size, *others = steps[0].attributes["kernel_shape"]
    settings = [values.get(node.inputs[1]) for node in steps[1:4]]
    numbers = [short(each.values.item()) for each in settings if isinstance(each, Constant)]
    is_across_channels = len(others) == min(x.rank - 2, 2) and set(others) == {1}
    if len(numbers) < 3 or steps[-1].inputs[0] != source or not is_across_channels:
        return None
    y = Images(rows, x).through("lrn", size=size, alpha=numbers[0], k=numbers[1], beta=numbers[2])
    return Found(chain, chain[-1].outputs[0], y)


def _adaptive_pool(
    rows: Rows, start: OnnxNode, source: str, x: View, values: Values
) -> Found | None:
    """PyTorch's, with uneven windows: it gathers each window's cells, adds them, and divides."""
    graph = rows.origins.graph
    is_start = start.op == "Transpose" and start.attributes.get("perm") == [2, 3, 0, 1]
    node = graph.only_reader(start.outputs[0]) if is_start else None
    cells = values.get(node.inputs[-1]) if node and node.op == "GatherND" else None
    if not (node and isinstance(cells, Constant) and len(cells.shape) == 5):
        return None
    nodes, waiting = {start, node}, [node]
    ends: list[OnnxNode] = []
    while waiting:
        for reader in graph.readers[waiting.pop().outputs[0]]:
            if reader not in nodes:
                nodes.add(reader)
                is_step = reader.op in ("Transpose", "Where", "Gather", "Add")
                (waiting if is_step else ends).append(reader)
    if [end.op for end in ends] not in (["Div"], ["ReduceMean"]):
        return None
    y = Images(rows, x).through("adaptive_avgpool", size=[cells.shape[0], cells.shape[2]])
    return Found(nodes, ends[0].outputs[0], y)


def _window_mean(rows: Rows, start: OnnxNode, source: str, x: View, values: Values) -> Found | None:
    """JAX's average pool: a convolution with ones, over a constant or the same on an image of ones."""
    graph = rows.origins.graph
    ones = values.get(start.inputs[1]) if start.op == "Conv" and x.rank > len(x.whole) + 1 else None
    if not (isinstance(ones, Constant) and ones.uniform == 1 and ones.shape[:2] == (1, 1)):
        return None
    squeeze = graph.only_reader(start.outputs[0])
    divide = graph.only_reader(squeeze.outputs[0]) if squeeze and squeeze.op == "Squeeze" else None
    if not (squeeze and divide and divide.op == "Div"):
        return None
    nodes, divisor = [start, squeeze, divide], divide.inputs[1]
    while divisor not in values and graph.writers[divisor].op in ("Squeeze", "Conv"):
        nodes.append(graph.writers[divisor])
        divisor = nodes[-1].inputs[0]
    if not isinstance(values.get(divisor), Constant):
        return None
    settings = {**start.attributes, "kernel_shape": list(ones.shape[2:])}
    y = pool(
        rows, NodeCall(replace(start, op="AveragePool", attributes=settings), [x], graph.opset), x
    )
    return Found(nodes, divide.outputs[0], y._replace(axes=y.axes[2:]))
