"""One node's outputs, by ONNX's own rules. Only this loads the onnx package."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from convcalc.importers.onnx.constants import Constant
from convcalc.importers.onnx.graph import GraphValue, OnnxGraph
from convcalc.importers.onnx.nodes import OnnxNode
from convcalc.importers.onnx.problems import Malformed
from convcalc.importers.onnx.tensors import FLOAT, MOST_VALUES, Array, is_read
from convcalc.importers.onnx.views import View

# onnxruntime's optimizer writes these, and ONNX has no rules for them.
_KEEP_SHAPE = """
    Gelu FastGelu BiasGelu QuickGelu SkipLayerNormalization SkipSimplifiedLayerNormalization
""".split()  # noqa: SIM905
# They draw their values, or may do much work for a small output.
_NOT_EVALUATED = re.compile("Random|Bernoulli|Multinomial|Dropout|Conv|Pool|Einsum|Roi|Regex")


def inferred_shapes(
    graph: OnnxGraph, node: OnnxNode, operands: Mapping[str, View | Constant]
) -> dict[str, GraphValue]:
    """As far as they are known. Where the rules do not tell, the file may."""
    found = {} if "." in node.op else _by_rule(graph, node, operands)
    if node.op.partition("com.microsoft.")[2] in _KEEP_SHAPE:
        found[node.outputs[0]] = GraphValue("", operands[node.inputs[0]].shape, FLOAT)
    if node.op == "TopK" and not all(value.is_fixed for value in found.values()):
        sizes: list[int | None] = [*operands[node.inputs[0]].shape]
        sizes[node.attributes.get("axis", -1)] = None  # ONNX's rule leaves them all open
        found = {name: value._replace(sizes=tuple(sizes)) for name, value in found.items()}
    for name in filter(None, node.outputs):
        ruled = found.get(name) or GraphValue(name, None, FLOAT)
        found[name] = ruled if ruled.is_fixed else graph.declared(name) or ruled
        graph.types[name] = found[name].type
    return found


def evaluated(
    graph: OnnxGraph, node: OnnxNode, operands: Mapping[str, Any], sized: Mapping[str, Array]
) -> dict[str, Array]:
    """The outputs of a small node on fixed numbers. `sized` has those whose shapes are known."""
    from onnx.reference import ReferenceEvaluator

    given = {name: each.array for name, each in operands.items()}
    is_fixed = all(is_read(each.array) and not each.parts for each in operands.values())
    is_small = all(each.size <= MOST_VALUES for each in (*given.values(), *sized.values()))
    is_bounded = (sized or node.op == "NonZero") and not (node.subgraphs or node.is_rewritten)
    if is_fixed and is_small and is_bounded and not _NOT_EVALUATED.search(node.op):
        with suppress(Exception):  # it lacks some operations, and the shapes then do
            results = ReferenceEvaluator(_alone(node), graph.opsets).run(None, given)
            return dict(zip(node.outputs, map(np.asarray, results), strict=False))
    return {}


def _alone(node: OnnxNode) -> Any:
    """The node as a message of the onnx package, whose classes are not those of `file`."""
    from onnx import defs, helper

    alone = helper.make_node(node.op, node.inputs, node.outputs)
    for attribute in node.message.attribute:
        if attribute.name in defs.get_schema(node.op).attributes or not node.is_rewritten:
            alone.attribute.add().ParseFromString(attribute.SerializeToString())
    return alone


def _by_rule(
    graph: OnnxGraph, node: OnnxNode, operands: Mapping[str, View | Constant]
) -> dict[str, GraphValue]:
    from onnx import checker, defs, helper, numpy_helper, shape_inference

    if not defs.has(node.op):
        return {}
    inputs, tensors = [], []
    for name, each in operands.items():
        if isinstance(each, Constant) and is_read(each.array):
            tensors.append(numpy_helper.from_array(each.array, name))
        else:
            kind = FLOAT if node.is_rewritten else graph.types.get(name, FLOAT)
            # onnxruntime also takes a real signal without its last axis, as PyTorch writes it.
            shape = (*each.shape, 1) if (node.op, len(each.shape)) == ("STFT", 2) else each.shape
            inputs.append(helper.make_tensor_value_info(name, kind, shape))
    opsets = [helper.make_opsetid(*pair) for pair in graph.opsets.items()]
    model: Any = helper.make_model(
        helper.make_graph([_alone(node)], "node", inputs, [], tensors), opset_imports=opsets
    )
    try:
        # Inference trusts a node to have the inputs and attributes that it needs.
        checker.check_model(model)
        model = shape_inference.infer_shapes(model, strict_mode=not node.subgraphs)
    except (checker.ValidationError, shape_inference.InferenceError) as error:
        raise Malformed(f"breaks ONNX's rules: {str(error).strip().splitlines()[0]}") from None
    return {value.name: GraphValue.of(value) for value in model.graph.value_info}
