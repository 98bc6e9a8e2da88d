"""Layers that exporters spell out as several nodes.

Each exporter has its own spelling of a GELU or a layer norm, so a group of nodes is recognised
by what it computes on a few numbers, and not by its form.
"""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from convcalc.importers.onnx.constants import CELLWISE, Call, Constant, axis_in, erf, short
from convcalc.importers.onnx.graph import Array, Graph, Node, is_read
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.spatial import brief, in_layout
from convcalc.importers.onnx.views import View
from convcalc.importers.onnx.weighted import normalised, prelu, with_constant

Values = Mapping[str, View | Constant]

_MOST_NODES = 32
_MOVES = ("Identity", "Cast", "Transpose")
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
    ("softplus", {}, np.logaddexp(_X, 0)),
    ("relu6", {}, np.clip(_X, 0, 6)),
    ("elu", {}, _ELU),
    ("selu", {}, 1.05070098 * np.where(_X > 0, _X, 1.67326324 * _ELU)),
]
# What stands in for a stored tensor, whose values may not have been read.
_FACTOR, _OFFSET = 0.625, 0.375


class Found(NamedTuple):
    nodes: set[Node]
    output: str
    value: View


@dataclass
class _Probe:
    """A value that depends on the group's one input, worked out on sample numbers."""

    array: Array
    order: tuple[int, ...]
    """How its axes have been transposed; `array` stays as the input has them."""
    nodes: set[Node] = field(default_factory=set)
    stored: dict[Node, Constant] = field(default_factory=dict)
    axes: tuple[int, ...] = ()
    """What the first mean was taken over."""
    eps: float = 0


def recognise(rows: Rows, node: Node, values: Values) -> Found | None:
    """Writes the layer that starts at `node`, if one does."""
    sources = {name for name in node.inputs if isinstance(values.get(name), View)}
    x = values[source := sources.pop()] if len(sources) == 1 else None
    if not isinstance(x, View):
        return None
    found = None
    if node.op in CELLWISE or node.op in ("ReduceMean", *_MOVES):
        found = _function(rows, node, source, x, values)
    return found or _lrn(rows, node, source, x, values) or _adaptive_pool(rows, node, x, values)


def _descendants(graph: Graph, source: str, reached: Mapping[str, object]) -> Iterator[Node]:
    """The readers of `source`, and of the outputs that the caller puts in `reached`, in order."""
    waiting: list[tuple[int, Node]] = []
    seen: set[Node] = set()
    names = [source]
    for _ in range(2 * _MOST_NODES):
        for reader in (each for name in names for each in graph.readers[name][:_MOST_NODES]):
            if reader not in seen:
                seen.add(reader)
                heapq.heappush(waiting, (reader.position, reader))
        if not waiting:
            return
        node = heapq.heappop(waiting)[1]
        yield node
        names = [name for name in node.outputs if name in reached]


def _is_closed(graph: Graph, nodes: set[Node], output: str) -> bool:
    inner = [name for node in nodes for name in node.outputs if name != output]
    return not any(
        graph.is_output(name) or not nodes.issuperset(graph.readers[name]) for name in inner
    )


def _probes(
    graph: Graph, source: str, sample: Array, rank: int, values: Values
) -> Iterator[tuple[Node, _Probe]]:
    probes = {source: _Probe(sample, tuple(range(rank)))}
    for node in _descendants(graph, source, probes):
        if probe := _step(graph, node, probes, values):
            probes[node.outputs[0]] = probe
            yield node, probe


def _step(graph: Graph, node: Node, probes: Mapping[str, _Probe], values: Values) -> _Probe | None:
    inputs = [probes[name] for name in node.inputs if name in probes]
    others = {name: values.get(name) for name in node.inputs if name and name not in probes}
    constants = {name: each for name, each in others.items() if isinstance(each, Constant)}
    if len(constants) < len(others) or len({each.order for each in inputs}) != 1:
        return None
    first = inputs[0]
    probe = _Probe(
        first.array,
        first.order,
        {node}.union(*(each.nodes for each in inputs)),
        {user: stored for each in inputs for user, stored in each.stored.items()},
        next((each.axes for each in inputs if each.axes), ()),
        max(each.eps for each in inputs),
    )
    rank = len(first.order)
    if node.op == "Transpose" and sorted(node.attributes.get("perm", [])) == list(range(rank)):
        probe.order = tuple(first.order[at] for at in node.attributes["perm"])
    elif node.op == "ReduceMean" and first.array.ndim == rank > 1:
        call: Call[View] = Call(node, [constants.get(name) for name in node.inputs], graph.opset)
        axes = tuple(sorted({first.order[axis_in(a, rank)] for a in call.numbers(1, "axes")}))
        if not (axes and call.get("keepdims", 1)):
            return None
        probe.array, probe.axes = first.array.mean(axes, keepdims=True), probe.axes or axes
    elif node.op in CELLWISE:
        arrays: dict[str, Any] = {
            name: probes[name].array for name in node.inputs if name in probes
        }
        for name, constant in constants.items():
            if constant.array.size == 1 and is_read(constant.array) and not constant.learned:
                arrays[name] = constant.array.astype(float).reshape(())
                if node.op == "Add" and probe.axes and not probe.eps:
                    probe.eps = float(arrays[name])
            elif node.op in ("Mul", "Add") and first.order == tuple(range(rank)):
                arrays[name] = np.array(_FACTOR if node.op == "Mul" else _OFFSET)
                probe.stored[node] = constant
            else:
                return None
        probe.array = np.asarray(CELLWISE[node.op](node, *map(arrays.get, node.inputs)))
    elif node.op not in ("Identity", "Cast"):
        return None
    return probe


def _function(rows: Rows, start: Node, source: str, x: View, values: Values) -> Found | None:
    graph = rows.origins.graph

    def groups(sample: Array) -> Iterator[tuple[Node, _Probe]]:
        for node, probe in _probes(graph, source, sample, x.rank, values):
            is_several = sum(each.op not in _MOVES for each in probe.nodes) > 1
            if (
                is_several
                and start in probe.nodes
                and _is_closed(graph, probe.nodes, node.outputs[0])
            ):
                yield node, probe

    def found(node: Node, probe: _Probe, y: View) -> Found:
        return Found(probe.nodes, node.outputs[0], y.transposed(probe.order))

    if start.op in ("ReduceMean", "Mul", *_MOVES) and 1 < x.rank <= 6:
        sample = np.sin(np.arange(3.0**x.rank) ** 2).reshape([3] * x.rank)
        for node, probe in groups(sample):
            if _is_norm(probe, sample):
                rows.node = node
                y = normalised(rows, x, probe.axes, probe.eps)
                for user in sorted(probe.stored, key=lambda user: user.op != "Mul"):
                    y = with_constant(rows, user, user.op, y, probe.stored[user])
                return found(node, probe, y)
    # A hard sigmoid may be the start of a hard swish, so the function that ends last wins.
    matches: dict[str, tuple[Node, _Probe, dict[str, Any]]] = {}
    for node, probe in groups(_X):
        if probe.stored:
            kinked = (np.where(_X > 0, _X, _X * slope) for slope in (_FACTOR, -_FACTOR))
            if len(probe.stored) == 1 and any(_error(probe, curve) < 1e-9 for curve in kinked):
                rows.node, slopes = next(iter(probe.stored.items()))
                return found(node, probe, prelu(rows, rows.node, x, slopes))
            continue
        kind, keys, curve = min(_CURVES, key=lambda each: _error(probe, each[2]))
        if _error(probe, curve) < 1e-3:
            matches.setdefault(kind, (node, probe, keys))
    if not matches:
        return None
    kind, (rows.node, probe, keys) = matches.popitem()
    return found(rows.node, probe, rows.apply(kind, rows.settled(x), **keys))


def _error(probe: _Probe, expected: Array) -> float:
    if probe.array.shape != expected.shape:
        return np.inf
    return float(
        np.nan_to_num(np.abs(probe.array - expected) / (1 + np.abs(expected)), nan=1).max()
    )


def _is_norm(probe: _Probe, sample: Array) -> bool:
    ops = [user.op for user in probe.stored]
    if not probe.axes or len(set(ops)) < len(ops) or probe.eps < 0:
        return False
    centred = sample - sample.mean(probe.axes, keepdims=True)
    norm = centred / np.sqrt(sample.var(probe.axes, keepdims=True) + probe.eps)
    return _error(probe, norm * _FACTOR ** ("Mul" in ops) + _OFFSET * ("Add" in ops)) < 1e-6


def _lrn(rows: Rows, start: Node, source: str, x: View, values: Values) -> Found | None:
    """PyTorch's: x / (k + α·(the mean of x² over neighbouring channels))^β."""
    if start.op != "Mul" or start.inputs != [source, source]:
        return None
    chain, moves = [start], ("Reshape", "Unsqueeze", "Squeeze", "If")
    while len(chain) < 12 and chain[-1].op != "Div":
        if (after := rows.origins.graph.only_reader(chain[-1].outputs[0])) is None:
            return None
        chain.append(after)
    steps = [node for node in chain[1:] if node.op not in moves]
    if [node.op for node in steps] != ["Pad", "AveragePool", "Mul", "Add", "Pow", "Div"]:
        return None
    size, *others = steps[1].attributes["kernel_shape"]
    settings = [values.get(node.inputs[1]) for node in steps[2:5]]
    numbers = [short(each.values.item()) for each in settings if isinstance(each, Constant)]
    is_across_channels = len(others) == min(x.rank - 2, 2) and set(others) == {1}
    if len(numbers) < 3 or steps[-1].inputs[0] != source or not is_across_channels:
        return None
    y = in_layout(rows, "lrn", x, size=size, alpha=numbers[0], k=numbers[1], beta=numbers[2])
    return Found(set(chain), chain[-1].outputs[0], y)


def _adaptive_pool(rows: Rows, start: Node, x: View, values: Values) -> Found | None:
    """PyTorch's, with uneven windows: it gathers each window's cells, adds them, and divides."""
    graph = rows.origins.graph
    is_start = start.op == "Transpose" and start.attributes.get("perm") == [2, 3, 0, 1]
    node = graph.only_reader(start.outputs[0]) if is_start else None
    cells = values.get(node.inputs[-1]) if node and node.op == "GatherND" else None
    if not (node and isinstance(cells, Constant) and len(cells.shape) == 5):
        return None
    nodes, waiting, ends = {start, node}, [node], []
    while waiting:
        for reader in graph.readers[waiting.pop().outputs[0]]:
            if reader not in nodes:
                nodes.add(reader)
                is_step = reader.op in ("Transpose", "Where", "Gather", "Add")
                (waiting if is_step else ends).append(reader)
    if [end.op for end in ends] not in (["Div"], ["ReduceMean"]):
        return None
    y = in_layout(rows, "adaptive_avgpool", x, size=brief([cells.shape[0], cells.shape[2]]))
    return Found(nodes, ends[0].outputs[0], y)
