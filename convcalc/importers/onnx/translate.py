"""The walk over a graph's nodes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from convcalc.diagnostics import Span, refuse
from convcalc.importers.onnx import arranging, pointwise, spatial, weighted
from convcalc.importers.onnx.constants import COPIES, RESHAPES, Constant, NodeCall, fold, measure
from convcalc.importers.onnx.graph import OnnxNode, array_of, text
from convcalc.importers.onnx.idioms import recognise
from convcalc.importers.onnx.problems import Malformed, TooLarge, Unsupported
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.views import View

_Handler = Callable[[Rows, NodeCall[View], View], View]

_HANDLERS: dict[str, _Handler] = {
    op: handler
    for handler, ops in list[tuple[_Handler, str]](
        [
            (lambda rows, call, x: x, " ".join(COPIES)),
            (spatial.conv, "Conv ConvTranspose"),
            (spatial.pool, "MaxPool AveragePool"),
            (spatial.global_pool, "GlobalAveragePool GlobalMaxPool"),
            (spatial.pad, "Pad"),
            (weighted.dense, "Gemm MatMul"),
            (weighted.channel_norm, "BatchNormalization InstanceNormalization GroupNormalization"),
            (weighted.layer_norm, "LayerNormalization"),
            (pointwise.function, pointwise.FUNCTIONS),
            (pointwise.function, "LeakyRelu PRelu Elu Gelu Dropout Pow Clip HardSigmoid"),
            (pointwise.softmax, "Softmax LogSoftmax"),
            (pointwise.lrn, "LRN"),
            (pointwise.arithmetic, " ".join([*pointwise.MERGES, "Min"])),
            (arranging.reshape, " ".join(RESHAPES)),
            (arranging.transpose, "Transpose"),
            (arranging.depth_to_space, "DepthToSpace SpaceToDepth"),
            (arranging.repeat, "Tile Expand"),
            (arranging.concat, "Concat"),
            (arranging.slice_, "Slice"),
            (arranging.gather, "Gather"),
            (arranging.reduce, " ".join(arranging.REDUCTIONS)),
        ]
    )
    for op in ops.split()
}
_ANY_SLOT = (*pointwise.MERGES, "Min", "Concat")
# What NumPy and plain indexing raise when a node's inputs or attributes are not what ONNX says.
_MISFITS = (ValueError, TypeError, LookupError, ArithmeticError, AttributeError)


class Translation:
    def __init__(self, rows: Rows, values: dict[str, View | Constant]) -> None:
        self.rows = rows
        self.graph = rows.origins.graph
        self.values = values
        self._done: set[OnnxNode] = set()
        self._absorbed: set[str] = set()
        """Values inside a recognised layer, and whatever was worked out from them."""
        self._shapes: dict[str, tuple[int, ...]] = {}

    def run(self) -> None:
        # Constants come first, so that a layer is recognised whatever order its nodes have.
        for node in self.graph.nodes:
            if node.op not in ("If", "Conv") and all(
                self._is_constant(name) for name in node.needs
            ):
                self._translate(node)
                self._done.add(node)
        for node in self.graph.nodes:
            if node not in self._done:
                self._translate(node)
        ends = []
        for name in self.graph.outputs:
            with self._blaming(self.graph.writers.get(name, self.rows.node)):
                if isinstance(y := self._value(name), View):
                    ends.append(self.rows.placed(y.transposed(self.rows.order(y))).row)
        self.rows.builder.end_with(ends)

    def _is_constant(self, name: str) -> bool:
        return isinstance(self.values.get(name), Constant)

    def _value(self, name: str) -> View | Constant:
        if name not in self.values:
            raise Unsupported(f"with `{name}`, which is not the main output of a layer")
        return self.values[name]

    @contextmanager
    def _blaming(self, node: OnnxNode) -> Iterator[None]:
        builder = self.rows.builder
        self.rows.node = node
        try:
            yield
        except Unsupported as error:
            raise builder.unsupported(f"the {node} {error}".strip()) from None
        except TooLarge as error:
            raise refuse("limit", f"the {node} {error}", Span(builder.source)) from None
        except _MISFITS as error:
            problem = (
                error
                if isinstance(error, Malformed)
                else "has inputs or attributes that do not fit it"
            )
            raise refuse("bad-model", f"the {node} {problem}", Span(builder.source)) from error

    def _translate(self, node: OnnxNode) -> None:
        with self._blaming(node):
            if node.op == "Shape" and (shape := self._shapes.get(node.inputs[0])):
                self._bind(node.outputs[0], measure(NodeCall(node, [], self.graph.opset), shape))
            elif self._absorbed.intersection(node.needs):
                self._absorbed.update(node.outputs)
            elif found := recognise(self.rows, node, self.values):
                self._done.update(found.nodes)
                self._shapes.update(found.shapes)
                self._absorbed.update(name for each in found.nodes for name in each.outputs)
                self._absorbed.remove(found.output)
                self._bind(found.output, found.value)
            else:
                for name, value in zip(node.outputs, self._outputs(node), strict=False):
                    if value is not None:
                        self._bind(name, value)

    def _bind(self, name: str, value: View | Constant) -> None:
        self.values[name] = value
        if isinstance(value, View) and not self.graph.only_reader(name):
            self.rows.branching.add(value.row)

    def _outputs(self, node: OnnxNode) -> list[View | Constant | None]:
        operands = [self._value(name) if name else None for name in node.inputs]
        views = [operand for operand in operands if isinstance(operand, View)]
        call: NodeCall[View] = NodeCall(node, operands, self.graph.opset)
        if node.op == "Constant":
            (value,) = node.attributes.values()
            return [self.rows.origins.literal(node.outputs[0], np.asarray(value))]
        if node.op in ("Shape", "Size"):
            return [measure(call, self._value(node.inputs[0]).shape)]
        if node.op == "If":
            return self._branch(call)
        if node.op == "CastLike" and isinstance(operands[0], Constant) and views:
            return [operands[0]]
        if not views:
            if not operands:
                raise Unsupported
            return [
                fold(NodeCall(node, [call.constant(at) for at in range(len(operands))], call.opset))
            ]
        if node.op not in (*_HANDLERS, "Split", "Resize", "Upsample"):
            raise Unsupported
        if operands[0] is not views[0] and node.op not in _ANY_SLOT:
            raise Unsupported("when the samples are not its first input")
        if node.op in ("Transpose", "DepthToSpace", "SpaceToDepth", "Tile", "Expand", *RESHAPES):
            self.rows.last_moves[views[0].row] = node
        if node.op == "Split":
            return [*arranging.split(self.rows, call, views[0])]
        if node.op in ("Resize", "Upsample"):
            return [spatial.resize(self.rows, call, views[0], self.values.get)]
        return [_HANDLERS[node.op](self.rows, call, views[0])]

    def _branch(self, call: NodeCall[View]) -> list[View | Constant | None]:
        """An If on a shape, as PyTorch writes for `squeeze`."""
        branch = call.get("then_branch" if call.numbers(0)[0] else "else_branch")
        for tensor in branch.initializer:
            name = text(tensor.name)
            self.values[name] = self.rows.origins.stored(name, array_of(tensor))
        for inner in branch.node:
            self._translate(OnnxNode.of(inner, call.node.position))
        return [self._value(text(output.name)) for output in branch.output]
