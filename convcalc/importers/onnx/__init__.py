"""The reader of ONNX files: it finds the model's inputs, and walks from them node by node."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from convcalc.core.spec.document import Document, ModelFacts
from convcalc.diagnostics import Diagnostic, Source, Span, UsageError, refuse
from convcalc.importers.builder import Builder, Inexact, Unread
from convcalc.importers.onnx.constants import Constant, NodeCall, fold
from convcalc.importers.onnx.custom_rows import constants_by_onnx, custom_rows, row_for, weights_of
from convcalc.importers.onnx.file import Malformed, TooLarge, array_of, no_values, read_model, text
from convcalc.importers.onnx.graph import MOVES, RECURRENT, GraphValue, OnnxGraph, OnnxNode
from convcalc.importers.onnx.idioms import Match, recognise
from convcalc.importers.onnx.ops import Outputs, write_layers
from convcalc.importers.onnx.rows import CannotFollow, NoBatch, Rows, View
from convcalc.importers.onnx.weights import SourceModel, takes_weights
from convcalc.importers.options import OpenShape, fits, input_shapes, with_settings
from convcalc.wording import format_shape

_SLIDING = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")
# What NumPy and plain indexing raise when a node's inputs or attributes are not what ONNX says.
_BAD_NODE_ERRORS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class GraphWalk:
    def __init__(self, rows: Rows) -> None:
        self.rows, self.graph, self.values = rows, rows.graph, rows.values
        self._done: set[OnnxNode] = set()
        self._absorbed: set[str] = set()
        """These are the values inside a recognised layer, and those computed from them."""
        self._shapes: dict[str, tuple[int, ...]] = {}

    def run(self) -> Diagnostic | None:
        """Write the rows. Return the error if the model cannot be followed to its end."""
        builder, counter = self.rows.builder, self.rows.counter
        try:
            builder.end_with(self._walk())
        except Unread as stop:
            counter.count_rows()
            if stop.why.code != "unknown-shape":
                builder.end_short()
                return stop.why
            left = (node for node in self.graph.nodes if node not in self._done)
            counter.count_without_rows(w for node in left for w in weights_of(self.rows, node))
            builder.end_short(stop.why)
        else:
            counter.count_rows()
        return None

    def _walk(self) -> list[str]:
        """Translate every node, and return the rows of the outputs."""
        # Constants come first, so that a layer is recognised whatever order its nodes have.
        for node in self.graph.nodes:
            is_constant = all(isinstance(self.values.get(name), Constant) for name in node.needs)
            if is_constant and node.op != "Conv" and not node.subgraphs:
                self._translate(node)
        for node in self.graph.nodes:
            if node not in self._done:
                self._translate(node)
        ends = []
        for name in self.graph.outputs:
            with self._errors_at(self.graph.writers.get(name, self.rows.node)):
                if isinstance(y := self._value(name), View):
                    ends.append(row_for(self.rows, y).row)
        return ends

    def _value(self, name: str) -> View | Constant:
        if name not in self.values:
            raise CannotFollow(f"needs `{name}`, which is a step inside a layer")
        return self.values[name]

    @contextmanager
    def _errors_at(self, node: OnnxNode) -> Iterator[None]:
        self.rows.node, span = node, self.rows.builder.whole
        try:
            yield
        except (CannotFollow, Inexact) as error:
            is_said = isinstance(error, CannotFollow)
            why = error if is_said else "arranges its output in a way that no row can show"
            raise Unread(Diagnostic("unsupported-operation", f"the {node} {why}", span)) from None
        except TooLarge as error:
            raise refuse("limit", f"the {node} {error}", span) from None
        except _BAD_NODE_ERRORS as error:
            is_said = isinstance(error, Malformed)
            problem = error if is_said else "has inputs or attributes that do not fit it"
            raise refuse("bad-model", f"the {node} {problem}", span) from error

    def _translate(self, node: OnnxNode) -> None:
        with self._errors_at(node):
            if node.op == "Shape" and (shape := self._shapes.get(node.inputs[0])):
                call = NodeCall[View](node, [], self.graph.opset)
                self._bind(node.outputs[0], call.shape_output(shape))
            elif self._absorbed.intersection(node.needs):
                self._absorbed.update(node.outputs)
            elif found := self._idiom(node):
                self._done.update(found.nodes)
                self._shapes.update(found.shapes)
                self._absorbed.update(name for each in found.nodes for name in each.outputs)
                self._absorbed.remove(found.output)
                self.graph.note_types(node, [found.output])
                self._bind(found.output, found.value)
            else:
                for name, value in self._outputs(node).items():
                    self._bind(name, value)
        self._done.add(node)

    def _idiom(self, node: OnnxNode) -> Match | None:
        with suppress(Inexact), self.rows.attempt():
            return recognise(self.rows, node)
        self.rows.node = node
        return None

    def _bind(self, name: str, value: View | Constant) -> None:
        self.values[name] = value
        if not isinstance(value, View):
            return
        self.rows.note_dtype(value.row, name)
        if not self.graph.only_reader(name):
            self.rows.branching.add(value.row)
            is_unread = all(each.op == "Shape" for each in self.graph.readers[name])
            if is_unread and value.row not in self.rows.counter.weights:
                self.rows.builder.spare.add(value.row)

    def _outputs(self, node: OnnxNode) -> dict[str, View | Constant]:
        """Write layers for the outputs that a layer matches, and `custom` rows for the rest."""
        operands = [self._value(name) if name else None for name in node.inputs]
        call: NodeCall[View] = NodeCall(node, operands, self.graph.opset)
        made, shape = dict[str, View | Constant](), None
        try:
            with self.rows.attempt():
                pairs = zip(node.outputs, self._as_layers(call), strict=False)
                made = {name: value for name, value in pairs if value is not None}
        except Inexact as refusal:
            call.is_refused, shape = True, refusal.shape
        self.graph.note_types(node, node.outputs)
        if node.op == "Identity" and node.outputs[1:]:  # a DynamicQuantizeLinear's scale and zero
            made |= {name: Constant(no_values([]), name) for name in node.outputs[1:]}
        if node.op == "MaxPool" and made and node.outputs[1:]:
            self._note_positions(node, made)
        others = (name for name in node.outputs if name and name not in made)
        # A branch's own values are not among the graph's.
        wanted = [n for n in others if self.graph.is_used(n) or n not in self.graph.writers]
        if not wanted:
            return made
        needs = {name: self.values[name] for name in node.needs if name in self.values}
        if all(isinstance(each, Constant) for each in needs.values()):
            with suppress(Inexact):
                return constants_by_onnx(self.graph, call, needs, wanted)
        return made | custom_rows(self.rows, call, needs, wanted, shape)

    def _note_positions(self, node: OnnxNode, made: dict[str, View | Constant]) -> None:
        """Let the pool's own row stand for indices that only MaxUnpool nodes read."""
        pooled, name = made[node.outputs[0]], node.outputs[1]
        readers = self.graph.readers[name]
        is_for_unpooling = all(each.op == "MaxUnpool" for each in readers)
        if isinstance(pooled, View) and is_for_unpooling and name not in self.graph.outputs:
            made[name] = self.rows.pools[name] = pooled

    def _as_layers(self, call: NodeCall[View]) -> Outputs:
        node, operands, model = call.node, call.operands, self.rows.model
        views = [operand for operand in operands if isinstance(operand, View)]
        if node.op == "Constant":
            (value,) = node.attributes.values()
            self.graph.types[node.outputs[0]] = node.stored_type
            return [model.literal(node.outputs[0], np.asarray(value))]
        if node.op in ("Shape", "Size"):
            return [call.shape_output(self._value(node.inputs[0]).shape)]
        if node.op == "If":
            return self._branch(call)
        if node.op == "CastLike" and isinstance(operands[0], Constant) and views:
            return [operands[0]]
        if node.op == "ConstantOfShape" and not views:
            self.graph.types[node.outputs[0]] = node.stored_type
            return [model.filled(*fold(call.of_constants()))]
        if not views:
            if not operands or node.subgraphs:
                raise Inexact
            return fold(call.of_constants())
        return write_layers(self.rows, call, views[0])

    def _branch(self, call: NodeCall[View]) -> Outputs:
        """Follow an If whose condition is a constant, as PyTorch writes for `squeeze`."""
        branch = call.get("then_branch" if call.numbers(0)[0] else "else_branch")
        for tensor in branch.initializer:
            self.graph.types[name := text(tensor.name)] = tensor.data_type
            self.values[name] = self.rows.model.stored(name, array_of(tensor))
        for inner in branch.node:
            self._translate(OnnxNode.of(inner, call.node.position))
        return [self._value(text(output.name)) for output in branch.output]


def split_inputs(graph: OnnxGraph) -> tuple[list[GraphValue], list[GraphValue]]:
    """Split the graph's inputs into data and weights that were exported without their values."""
    if not graph.inputs:
        raise Malformed("has no input that leads to an output")
    sources = {each.name: each.name for each in graph.inputs}
    stacks = {each.name for each in graph.inputs if len(each.sizes or ()) > 2}
    in_weight_slots: set[str | None] = set()
    for node in graph.nodes:
        if node.op in MOVES and node.inputs and node.inputs[0] in sources:
            sources[node.outputs[0]] = sources[node.inputs[0]]
        elif node.op in RECURRENT:
            in_weight_slots.update(map(sources.get, node.inputs[1:4]))
        elif takes_weights(node):
            names = map(sources.get, node.inputs[1:])
            in_weight_slots.update(n for n in names if node.op != "MatMul" or n not in stacks)
    first, *rest = graph.inputs
    inputs = [first]
    weights: list[GraphValue] = []
    has_weights = any(each.name in in_weight_slots for each in rest)
    for each in rest:
        # Exporters list the samples first, and a sample starts with the batch axis.
        is_batched = len(each.sizes or ()) > 1 and (each.sizes or ())[:1] == (first.sizes or ())[:1]
        is_weight = weights or each.name in in_weight_slots or not is_batched
        (weights if has_weights and each.is_fixed and is_weight else inputs).append(each)
    return inputs, weights


def _has_steps_first(graph: OnnxGraph, entry: GraphValue) -> bool:
    """Return whether the input goes straight to a recurrent layer, with its batch second."""
    readers = [node for node in graph.readers[entry.name] if node.op != "Shape"]
    if len(readers) == 1 and readers[0].op == "Gather":  # an embedding
        readers = graph.readers[readers[0].outputs[0]]
    return len(entry.sizes or ()) > 1 and any(
        node.op in RECURRENT and not node.attributes.get("layout") for node in readers
    )


def batch_size(graph: OnnxGraph, first: GraphValue) -> int:
    """Return the batch size, which is 1 if the file leaves it open."""
    sizes = first.sizes or ()
    axis = 1 if _has_steps_first(graph, first) else 0
    return (sizes[axis] or 1) if sizes[1:] else 1


def _sample_axes(graph: OnnxGraph, entry: GraphValue, batch: int) -> OpenShape:
    """Return one sample's sizes. An input with no batch axis, such as a state, is one sample."""
    sizes = entry.sizes
    if sizes is None:
        return ()
    if _has_steps_first(graph, entry) and sizes[1] in (None, batch):
        return (sizes[0], *sizes[2:])
    if sizes and sizes[0] in (None, batch):
        return sizes[1:] or (1,)
    if batch > 1:
        raise NoBatch
    return sizes or (1,)


def add_inputs(rows: Rows, inputs: list[GraphValue], given: Any) -> None:
    """Add a row for each input. `given` is the value of `--input`."""
    graph = rows.graph
    own = {entry.name: _sample_axes(graph, entry, rows.batch) for entry in inputs}
    shapes = input_shapes(rows.builder, own, given)
    for entry in inputs:
        axes, declared = shapes[entry.name], own[entry.name]
        if declared and len(axes) != len(declared):
            sizes = format_shape(size or "?" for size in declared)
            problem = f"the input `{entry.name}` is {sizes}"
            raise UsageError(f"--input gives {format_shape(axes)}, but {problem}")
        if declared and not fits(declared, axes):
            graph.declared = {}
        label = entry.name.replace(".", "_").strip() if inputs[1:] else ""
        x = rows.input(label or "input", axes)
        if entry.name in graph.quantized:
            rows.note_dtype(x.row, entry.name)
        if entry.sizes is not None and len(entry.sizes) < x.rank:
            x = rows.viewed(x, [x.shape[0] * x.shape[1], *x.shape[2:]][: len(entry.sizes)])
        elif _has_steps_first(graph, entry) and (entry.sizes or ())[1] in (None, rows.batch):
            x = x.transposed([1, 0, *range(2, x.rank)])
        rows.values[entry.name] = x


def is_channels_last(graph: OnnxGraph, first: GraphValue) -> bool:
    """Return whether the last axis is moved forward for the first window, as Keras does."""
    sliding = next((node for node in graph.nodes if node.op in _SLIDING), None)
    if sliding is None:
        return False
    if graph.is_from_pytorch:
        # A model that permutes its input once is still a channels-first model.
        after = graph.only_reader(sliding.outputs[0])
        after = graph.only_reader(after.outputs[0]) if after and after.op == "Cast" else after
        if not (after and after.op == "Transpose"):
            return False
    node, is_reshaped = sliding, False
    while node.inputs and (before := graph.writers.get(node.inputs[0])):
        node = before
        order = node.attributes.get("perm") if node.op == "Transpose" else None
        if isinstance(order, list) and len(order) > 2:
            return bool(order[1] == len(order) - 1)
        is_reshaped |= node.op == "Reshape"
    # With one channel, a reshape does the work of the transpose.
    sizes = first.sizes or ()
    return is_reshaped and len(sizes) > 2 and sizes[-1] == 1 != sizes[1]


def read_onnx(path: Path, input: Any) -> Document:
    """Read an ONNX file. `input` is the shape of one sample, and replaces the file's."""
    document = with_settings(partial(_read, path), input)
    # Only a table that stops short is read again for `--set`, which then gives the missing shape.
    stops_short = document.root.get("incomplete")
    return document if stops_short else document.with_model(read_with_settings=None)


def _read(path: Path, input: Any, settings: Mapping[str, Any]) -> Document:
    source = Source(str(path))
    try:
        with np.errstate(all="ignore"):
            model = read_model(path)
            try:
                return _document(OnnxGraph(model, path), source, input, settings, has_batch=True)
            except NoBatch:
                return _document(OnnxGraph(model, path), source, input, settings, has_batch=False)
    except Malformed as error:
        raise refuse("bad-model", f"{path} {error}", Span(source)) from None
    except TooLarge as error:
        raise refuse("limit", f"{path} {error}", Span(source)) from None


def _document(
    graph: OnnxGraph, source: Source, input: Any, settings: Mapping[str, Any], *, has_batch: bool
) -> Document:
    inputs, weights = split_inputs(graph)
    first = inputs[0]
    is_from_keras = is_channels_last(graph, first)
    builder = Builder(source, Path(source.name).stem, "pytorch", channels_first=not is_from_keras)
    # Token ids have no say in the type of the activations.
    floats = {each for each in map(graph.dtype, graph.types) if "float" in each}
    builder.take_dtype({graph.dtype(first.name)} & floats or floats)
    model = SourceModel(graph, is_from_keras=is_from_keras)
    rows = Rows(builder, model, batch_size(graph, first) if has_batch else 1, settings)
    tensors = graph.tensors | {each.name: no_values(each.shape or ()) for each in weights}
    rows.values |= {name: model.stored(name, array) for name, array in tensors.items()}
    add_inputs(rows, inputs, input)
    if not has_batch:
        message = "the model works along its input's first axis, so all of the input is one sample"
        builder.notes.append(Diagnostic("no-batch-axis", message))
    if model.may_lack_batchnorms():
        message = "the total leaves out any batch norm that the exporter folded into another layer"
        builder.notes.append(Diagnostic("folded-batchnorm", message))
    unfinished = GraphWalk(rows).run()
    if model.unread:
        message = f"the fixed numbers of `{min(model.unread)}` could not be read"
        builder.notes.append(Diagnostic("unread-tensor", message))
    facts = ModelFacts(
        stop_reason=unfinished,
        classes=model.classes(),
        custom_figures_from="the ONNX file",
        counts_stored_weights=True,
        possible_buffers=rows.counter.checksums() if model.is_torchscript else None,
    )
    return builder.document().with_model(facts=facts)
