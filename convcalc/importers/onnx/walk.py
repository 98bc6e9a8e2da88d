"""The walk that turns a graph's nodes into rows."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np

from convcalc.diagnostics import Diagnostic, refuse
from convcalc.importers.builder import Inexact, Unread
from convcalc.importers.onnx.constants import Constant, NodeCall, fold
from convcalc.importers.onnx.custom_rows import constants_by_onnx, custom_rows, row_for, weights_of
from convcalc.importers.onnx.file import Malformed, TooLarge, array_of, no_values, text
from convcalc.importers.onnx.graph import OnnxNode
from convcalc.importers.onnx.idioms import Match, recognise
from convcalc.importers.onnx.ops import Outputs, write_layers
from convcalc.importers.onnx.rows import CannotFollow, Rows
from convcalc.importers.onnx.views import View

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
            if node.op != "Conv" and not node.subgraphs and all(map(self._is_constant, node.needs)):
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

    def _is_constant(self, name: str) -> bool:
        return isinstance(self.values.get(name), Constant)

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
