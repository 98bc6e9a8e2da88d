"""The shapes of one node's outputs, by ONNX's own rules. Only this loads the onnx package."""

from collections.abc import Mapping, Sequence
from typing import Any

from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.graph import GraphValue, OnnxGraph
from convcalc.importers.onnx.nodes import OnnxNode
from convcalc.importers.onnx.problems import Malformed, Unfollowable
from convcalc.importers.onnx.tensors import FLOAT, is_read, unread
from convcalc.importers.onnx.views import View


def inferred_shapes(
    graph: OnnxGraph, node: OnnxNode, operands: Mapping[str, View | Constant], wanted: Sequence[str]
) -> dict[str, tuple[int, ...]]:
    """Where the rules do not tell, as for another maker's operation, the file may."""
    found = {} if "." in node.op else _by_rule(graph, node, operands)
    shapes = {}
    for name in wanted:
        known = (each for each in (found.get(name), graph.declared(name)) if each)
        value = next((each for each in known if each.is_fixed), None)
        if value is None:
            raise Unfollowable(
                "gives a shape that neither ONNX's rules nor the file tell"
                + (", as it depends on values" if name in found else "")
            )
        graph.types[name] = value.type
        shapes[name] = unread(size or 0 for size in value.sizes or ()).shape
    return shapes


def _by_rule(
    graph: OnnxGraph, node: OnnxNode, operands: Mapping[str, View | Constant]
) -> dict[str, GraphValue]:
    from onnx import checker, defs, helper, numpy_helper, shape_inference

    if not defs.has(node.op):
        return {}
    alone = helper.make_node(node.op, node.inputs, node.outputs)
    for attribute in node.message.attribute:
        if attribute.name in defs.get_schema(node.op).attributes or not node.is_rewritten:
            alone.attribute.add().ParseFromString(attribute.SerializeToString())
    inputs, tensors = [], []
    for name, each in operands.items():
        if isinstance(each, Constant) and is_read(each.array):
            tensors.append(numpy_helper.from_array(each.array, name))
        else:
            kind = FLOAT if node.is_rewritten else graph.types.get(name, FLOAT)
            inputs.append(helper.make_tensor_value_info(name, kind, each.shape))
    opsets = [helper.make_opsetid(*pair) for pair in graph.opsets.items()]
    model: Any = helper.make_model(
        helper.make_graph([alone], "node", inputs, [], tensors), opset_imports=opsets
    )
    try:
        # Inference trusts a node to have the inputs and attributes that it needs.
        checker.check_model(model)
        model = shape_inference.infer_shapes(model, strict_mode=not node.subgraphs)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise Malformed(f"breaks ONNX's rules: {str(error).strip().splitlines()[0]}") from None
    return {value.name: GraphValue.of(value) for value in model.graph.value_info}
