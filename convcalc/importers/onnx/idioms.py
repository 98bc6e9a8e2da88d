"""Layers that exporters spell out as several nodes.

Each exporter has its own spelling of a GELU or a layer norm, so a group of nodes is recognised
by what it computes on a few numbers, and not by its form.
"""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import erf, prod
from typing import Any, NamedTuple

import numpy as np

from convcalc.core.layers.values import squeezed
from convcalc.importers.builder import Inexact
from convcalc.importers.onnx import constants
from convcalc.importers.onnx.constants import POINTWISE, Constant, NodeCall, axis_in, decimal, fold
from convcalc.importers.onnx.file import Array, has_values
from convcalc.importers.onnx.graph import COPIES, MOVES, RESHAPES, OnnxNode
from convcalc.importers.onnx.ops.layers import normalised, prelu, with_constant
from convcalc.importers.onnx.ops.spatial import pool
from convcalc.importers.onnx.rows import Images, Rows, View

Labels = tuple[int | None, ...]

_SAME_VALUES = (*MOVES, "Expand")
SUMS = ("ReduceMean", "ReduceSum", "ReduceSumSquare")
# These stand in for a stored tensor, whose values may not have been read.
FACTOR, OFFSET = 0.625, 0.375
_MOST_NODES = 96
_ROUNDINGS = ("Floor", "Ceil", "Round", "Mod")
_BOUNDS = ("Clip", "Min", "Max", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")


@dataclass(frozen=True)
class TestValue:
    """The value that a group of nodes computes from the test numbers."""

    array: Array
    """The array keeps the source's axes, however the nodes move them."""
    labels: Labels
    """This gives the source's axis for each axis in the graph, and None for a size of 1."""
    nodes: frozenset[OnnxNode] = frozenset()
    stored: dict[OnnxNode, Constant] = field(default_factory=dict)
    """These are the stored tensors that it was multiplied by or added to."""
    axes: tuple[int, ...] = ()
    """These are the axes of the first sum or mean."""
    eps: float = 0


class TrialRun:
    """Runs the nodes after `source` on a few test numbers, to see what they compute."""

    def __init__(self, rows: Rows, source: str, numbers: Array) -> None:
        self.graph, self.values, self.source = rows.graph, rows.values, source
        self.sizes = rows.values[source].shape
        labels = tuple(at if size > 1 else None for at, size in enumerate(self.sizes))
        self.known: dict[str, TestValue | Constant] = {source: TestValue(numbers, labels)}

    def shape(self, tested: TestValue) -> tuple[int, ...]:
        return tuple(1 if label is None else self.sizes[label] for label in tested.labels)

    def groups(self) -> Iterator[tuple[OnnxNode, TestValue]]:
        """Yield each node that ends a group from which no other value leaves, with its value."""
        for node in self._descendants():
            try:
                value = self._step(node)
            except Inexact:
                continue
            self.known[node.outputs[0]] = value
            if isinstance(value, TestValue) and self._has_one_exit(value.nodes, node):
                yield node, value

    def _has_one_exit(self, group: frozenset[OnnxNode], last: OnnxNode) -> bool:
        inner = {node.outputs[0] for node in group - {last}}
        readers = (each for name in inner for each in self.graph.readers[name])
        is_read_inside = all(each in group or each.op == "Shape" for each in readers)
        return is_read_inside and inner.isdisjoint(self.graph.outputs)

    def _descendants(self) -> Iterator[OnnxNode]:
        waiting: list[tuple[int, OnnxNode]] = []
        seen: set[OnnxNode] = set()
        name = self.source
        for _ in range(_MOST_NODES):
            for reader in self.graph.readers[name][:_MOST_NODES] if name in self.known else ():
                if reader not in seen:
                    seen.add(reader)
                    heapq.heappush(waiting, (reader.position, reader))
            if not waiting:
                return
            node = heapq.heappop(waiting)[1]
            yield node
            name = node.outputs[0]

    def _operand(self, name: str) -> TestValue | Constant | None:
        value = self.known.get(name) or self.values.get(name)
        if name and not isinstance(value, TestValue | Constant):
            raise Inexact
        return None if isinstance(value, View) else value

    def _step(self, node: OnnxNode) -> TestValue | Constant:
        call = NodeCall[Any](node, list(map(self._operand, node.inputs)), self.graph.opset)
        inputs = [operand for operand in call.operands if isinstance(operand, TestValue)]
        if not inputs:
            return fold(call)[0]
        if node.op == "Shape":
            return call.shape_output(self.shape(inputs[0]))
        tested = TestValue(
            inputs[0].array,
            inputs[0].labels,
            frozenset({node}).union(*(each.nodes for each in inputs)),
            {user: stored for each in inputs for user, stored in each.stored.items()},
            next((each.axes for each in inputs if each.axes), ()),
            max(each.eps for each in inputs),
        )
        before = "bool" if tested.array.dtype == bool else "float32"
        is_lossy_cast = node.op == "Cast" and not self.graph.is_exact_cast(before, call.get("to"))
        if is_lossy_cast or node.op in _ROUNDINGS:
            raise Inexact  # a few test numbers cannot show what rounding does
        if node.op in POINTWISE:
            return self._pointwise(call, replace(tested, labels=_broadcast(inputs)))
        if call.operands[0] is not inputs[0]:
            raise Inexact
        if node.op in SUMS:
            return self._summed(call, tested)
        return replace(tested, labels=self._moved(call, tested))

    def _moved(self, call: NodeCall[Any], tested: TestValue) -> Labels:
        op, shape = call.node.op, self.shape(tested)
        if op == "Transpose" and sorted(call.get("perm", [])) == list(range(len(shape))):
            return tuple(tested.labels[at] for at in call.get("perm"))
        if op in RESHAPES and 0 not in (asked := call.reshaped(shape)):
            sizes = [prod(shape) // -prod(asked) if size == -1 else size for size in asked]
            if squeezed(sizes) == squeezed(shape):
                labels = (label for label in tested.labels if label is not None)
                return tuple(None if size == 1 else next(labels) for size in sizes)
        if op in COPIES or (op == "Expand" and tuple(call.numbers(1)) == shape):
            return tested.labels
        raise Inexact

    def _summed(self, call: NodeCall[Any], tested: TestValue) -> TestValue:
        places = {axis_in(axis, len(tested.labels)) for axis in call.numbers(1, "axes")}
        axes = tuple(sorted(label for at in places if (label := tested.labels[at]) is not None))
        if not axes or tested.array.ndim != len(self.sizes):
            raise Inexact
        cells = tested.array**2 if call.node.op == "ReduceSumSquare" else tested.array
        count = 1 if call.node.op == "ReduceMean" else prod(self.sizes[axis] for axis in axes)
        labels = tuple(
            None if at in places else label
            for at, label in enumerate(tested.labels)
            if at not in places or call.get("keepdims", 1)
        )
        array = cells.mean(axes, keepdims=True) * float(count)
        return replace(tested, array=array, labels=labels, axes=tested.axes or axes)

    def _pointwise(self, call: NodeCall[Any], tested: TestValue) -> TestValue:
        node, operands = call.node, call.operands
        if node.op == "Where" and isinstance(operands[0], Constant):
            if operands[0].uniform == 1 and isinstance(operands[1], TestValue):
                return tested
            raise Inexact
        arrays: list[Any] = []
        for operand in operands:
            if not isinstance(operand, Constant):
                arrays.append(operand and operand.array)
            elif operand.array.size == 1 and has_values(operand.array) and not operand.learned:
                arrays.append(np.array(constants.unrounded(operand.array.flat[0])))
                if node.op == "Add" and tested.axes and not tested.eps:
                    tested = replace(tested, eps=float(arrays[-1]))
            elif node.op in ("Mul", "Add"):
                arrays.append(np.array(FACTOR if node.op == "Mul" else OFFSET))
                tested = self._with_stored(tested, node, operand)
            else:
                raise Inexact
        if node.op in _BOUNDS:
            bounds = [each for each in arrays if each is not None and not each.ndim]
            for bound in filter(None, [*bounds, *node.attributes.values()]):
                if not tested.array.min() < bound < tested.array.max():
                    raise Inexact  # no test number passes this bound, so its effect would go unseen
        return replace(tested, array=np.asarray(POINTWISE[node.op](node, *arrays)))

    def _with_stored(self, tested: TestValue, node: OnnxNode, constant: Constant) -> TestValue:
        labels, sizes = list(tested.labels), [1] * len(self.sizes)
        if len(constant.shape) > len(labels):
            raise Inexact
        varying = []
        for at, size in enumerate(constant.shape, -len(constant.shape)):
            if size != 1:
                # A factor may meet the spread before the values, along an axis that was summed.
                summed = (a for a in tested.axes if a not in labels and self.sizes[a] == size)
                label = next(summed, None) if labels[at] is None else labels[at]
                if label is None or self.sizes[label] != size:
                    raise Inexact
                labels[at], sizes[label] = label, size
                varying.append(label)
        array = constant.array.squeeze().transpose(np.argsort(varying)).reshape(sizes)
        stored = {**tested.stored, node: replace(constant, array=array)}
        return replace(tested, labels=tuple(labels), stored=stored)


def _broadcast(operands: Sequence[TestValue]) -> Labels:
    rank = max(len(tested.labels) for tested in operands)
    padded = ((None,) * (rank - len(tested.labels)) + tested.labels for tested in operands)
    by_axis = [set(labels) - {None} for labels in zip(*padded, strict=True)]
    if sum(map(len, by_axis)) != len(set().union(*by_axis)) or any(len(s) > 1 for s in by_axis):
        raise Inexact
    return tuple(next(iter(labels), None) for labels in by_axis)


_LONGEST_FUNCTION = 10
_X = np.array([-30, -5, -3.2, -2.5, -1.1, -0.3, 0, 0.4, 1.3, 2.7, 3.4, 5.5, 7, 30])
_HARD = np.clip(_X / 6 + 0.5, 0, 1)
_ELU = np.where(_X > 0, _X, np.expm1(_X))
_GELU_TANH = np.tanh(constants.GELU_SLOPE * (_X + constants.GELU_CUBIC * _X**3))
_CURVES: list[tuple[str, dict[str, Any], Array]] = [
    ("silu", {}, _X / (1 + np.exp(-_X))),
    ("gelu", {}, _X / 2 * (1 + np.vectorize(erf)(_X / 2**0.5))),
    ("gelu", {"approximate": True}, _X / 2 * (1 + _GELU_TANH)),
    ("hardsigmoid", {}, _HARD),
    ("hardswish", {}, _X * _HARD),
    ("mish", {}, _X * np.tanh(np.logaddexp(_X, 0))),
    ("softsign", {}, _X / (1 + np.abs(_X))),
    ("softplus", {}, np.logaddexp(_X, 0)),
    ("relu6", {}, np.clip(_X, 0, 6)),
    ("elu", {}, _ELU),
    ("selu", {}, constants.SELU_GAMMA * np.where(_X > 0, _X, constants.SELU_ALPHA * _ELU)),
]


class Match(NamedTuple):
    nodes: Iterable[OnnxNode]
    output: str
    value: View
    shapes: Mapping[str, tuple[int, ...]] = {}
    """These are the shapes of the values inside the layer, as far as they are known."""


def recognise(rows: Rows, node: OnnxNode) -> Match | None:
    """Write the layer that starts at `node`, if there is one."""
    sources = {name for name in node.inputs if isinstance(rows.values.get(name), View)}
    x = rows.values[source := sources.pop()] if len(sources) == 1 else None
    if not isinstance(x, View):
        return None
    finders = _norm, _function, _lrn, _uneven_pool, _window_mean
    return next(filter(None, (find(rows, node, source, x) for find in finders)), None)


def _match(trial: TrialRun, last: OnnxNode, tested: TestValue, y: View) -> Match:
    axes = tuple(() if label is None else y.axes[label] for label in tested.labels)
    known = trial.known.items()
    shapes = {name: trial.shape(each) for name, each in known if isinstance(each, TestValue)}
    return Match(tested.nodes, last.outputs[0], y._replace(axes=axes), shapes)


def _starts(start: OnnxNode, tested: TestValue) -> bool:
    """Return whether the group includes `start` and no node that already has a row."""
    earlier = (node for node in tested.nodes if node.position < start.position)
    return start in tested.nodes and all(node.op in _SAME_VALUES for node in earlier)


def _norm(rows: Rows, start: OnnxNode, source: str, x: View) -> Match | None:
    may_start = start.op in (*SUMS, "Mul", "Pow", "Transpose") and 1 < x.rank <= 6
    if not (may_start and any(each.op in SUMS for each in rows.graph.readers[source][:8])):
        return None
    sizes = [min(size, 3) for size in x.shape]
    numbers = np.sin(np.arange(np.prod(sizes)) ** 2.0).reshape(sizes)
    trial = TrialRun(rows, source, numbers)
    for last, tested in trial.groups():
        if _starts(start, tested) and _is_norm(tested, numbers):
            rows.node = last
            y = normalised(rows, x, tested.axes, tested.eps)
            for user in sorted(tested.stored, key=lambda user: user.op != "Mul"):
                y = with_constant(rows, user, user.op, y, tested.stored[user])
            return _match(trial, last, tested, y)
    return None


def _is_norm(tested: TestValue, numbers: Array) -> bool:
    ops = [user.op for user in tested.stored]
    if not tested.axes or len(set(ops)) < len(ops) or tested.eps < 0:
        return False
    centred = numbers - numbers.mean(tested.axes, keepdims=True)
    norm = centred / np.sqrt(numbers.var(tested.axes, keepdims=True) + tested.eps)
    factor, offset = FACTOR if "Mul" in ops else 1, OFFSET if "Add" in ops else 0
    # A mean may be a sum times 1/n, which the file holds in single precision.
    return _is_close(tested, norm * factor + offset, 1e-6)


def _function(rows: Rows, start: OnnxNode, source: str, x: View) -> Match | None:
    if start.op not in POINTWISE and start.op != "Transpose":
        return None
    trial = TrialRun(rows, source, _X)
    # A quantized constant comes back as an integer times a scale, with its last digit off.
    tolerance = 1e-6 if rows.graph.quantized else 1e-12
    # A hard sigmoid may be the start of a hard swish, so the function that ends last wins.
    matches: dict[str, tuple[OnnxNode, TestValue, dict[str, Any]]] = {}
    for last, tested in trial.groups():
        steps = [node.op for node in tested.nodes if node.op not in _SAME_VALUES]
        if len(steps) > _LONGEST_FUNCTION:
            break
        if not _starts(start, tested) or tested.axes or steps in ([], ["Relu"], ["Sigmoid"]):
            continue
        if tested.stored:
            kinked = (np.where(_X > 0, _X, _X * slope) for slope in (FACTOR, -FACTOR))
            is_prelu = any(_is_close(tested, curve, tolerance) for curve in kinked)
            if is_prelu and len(tested.stored) == 1:
                rows.node, slopes = next(iter(tested.stored.items()))
                return _match(trial, last, tested, prelu(rows, rows.node, x, slopes))
            continue
        for kind, keys, curve in _CURVES:
            is_better = kind not in matches or source in last.inputs
            if is_better and _is_close(tested, curve, tolerance):
                matches[kind] = last, tested, keys
    if not matches:
        return None
    kind, (last, tested, keys) = matches.popitem()
    rows.node = last
    return _match(trial, last, tested, rows.apply(kind, rows.with_own_axes(x), **keys))


def _is_close(tested: TestValue, expected: Array, tolerance: float) -> bool:
    is_near = np.abs(tested.array - expected) < tolerance * (1 + np.abs(expected))
    return tested.array.shape == expected.shape and bool(is_near.all())


def _lrn(rows: Rows, start: OnnxNode, source: str, x: View) -> Match | None:
    """Recognise PyTorch's LRN: x / (k + α·(the mean of x² over neighbouring channels))^β."""
    if start.op != "Mul" or start.inputs != [source, source]:
        return None
    chain, moves = [start], ("Reshape", "Unsqueeze", "Squeeze", "If", "Pad")
    while len(chain) < 12 and chain[-1].op != "Div":
        if (after := rows.graph.only_reader(chain[-1].outputs[0])) is None:
            return None
        chain.append(after)
    steps = [node for node in chain[1:] if node.op not in moves]
    if [node.op for node in steps] != ["AveragePool", "Mul", "Add", "Pow", "Div"]:
        return None
    size, *others = steps[0].attributes["kernel_shape"]
    settings = [rows.values.get(node.inputs[1]) for node in steps[1:4]]
    numbers = [decimal(each.values.item()) for each in settings if isinstance(each, Constant)]
    is_across_channels = len(others) == min(x.rank - 2, 2) and set(others) == {1}
    if len(numbers) < 3 or steps[-1].inputs[0] != source or not is_across_channels:
        return None
    y = Images(rows, x).apply("lrn", size=size, alpha=numbers[0], k=numbers[1], beta=numbers[2])
    return Match(chain, chain[-1].outputs[0], y)


def _uneven_pool(rows: Rows, start: OnnxNode, source: str, x: View) -> Match | None:
    """Recognise PyTorch's adaptive pool with uneven windows, which gathers, adds and divides."""
    is_start = start.op == "Transpose" and start.attributes.get("perm") == [2, 3, 0, 1]
    node = rows.graph.only_reader(start.outputs[0]) if is_start else None
    cells = rows.values.get(node.inputs[-1]) if node and node.op == "GatherND" else None
    if not (node and isinstance(cells, Constant) and len(cells.shape) == 5):
        return None
    nodes, waiting = {start, node}, [node]
    ends: list[OnnxNode] = []
    while waiting:
        for reader in rows.graph.readers[waiting.pop().outputs[0]]:
            if reader not in nodes:
                nodes.add(reader)
                is_step = reader.op in ("Transpose", "Where", "Gather", "Add")
                (waiting if is_step else ends).append(reader)
    if [end.op for end in ends] not in (["Div"], ["ReduceMean"]):
        return None
    y = Images(rows, x).apply("adaptive_avgpool", size=[cells.shape[0], cells.shape[2]])
    return Match(nodes, ends[0].outputs[0], y)


def _window_mean(rows: Rows, start: OnnxNode, source: str, x: View) -> Match | None:
    """Recognise JAX's average pool: a convolution with ones, divided by each window's size."""
    if start.op != "Conv" or x.rank <= len(x.whole) + 1:
        return None
    graph, ones = rows.graph, rows.values.get(start.inputs[1])
    if not (isinstance(ones, Constant) and ones.uniform == 1 and ones.shape[:2] == (1, 1)):
        return None
    squeeze = graph.only_reader(start.outputs[0])
    divide = graph.only_reader(squeeze.outputs[0]) if squeeze and squeeze.op == "Squeeze" else None
    if not (squeeze and divide and divide.op == "Div"):
        return None
    nodes, divisor = [start, squeeze, divide], divide.inputs[1]
    while divisor not in rows.values and graph.writers[divisor].op in ("Squeeze", "Conv"):
        nodes.append(graph.writers[divisor])
        divisor = nodes[-1].inputs[0]
    if not isinstance(rows.values.get(divisor), Constant):
        return None
    settings = {**start.attributes, "kernel_shape": list(ones.shape[2:])}
    as_pool = replace(start, op="AveragePool", attributes=settings)
    y = pool(rows, NodeCall(as_pool, [x], graph.opset), x)
    return Match(nodes, divide.outputs[0], y._replace(axes=y.axes[2:]))
