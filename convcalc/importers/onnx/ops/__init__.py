"""The table of which function writes the layers of each ONNX operation."""

from collections.abc import Callable, Sequence
from typing import Any

from convcalc.importers.builder import Inexact
from convcalc.importers.onnx.constants import SELU_ALPHA, SELU_GAMMA, Constant, NodeCall, unrounded
from convcalc.importers.onnx.graph import COPIES, RESHAPES
from convcalc.importers.onnx.ops import arranging, layers, spatial
from convcalc.importers.onnx.rows import Rows, View

Outputs = Sequence[View | Constant | None]
_Handler = Callable[[Rows, NodeCall[View], View], View | Constant | list[View | None]]

_FAMILIES: dict[str, _Handler] = {
    "Identity QuantizeLinear DequantizeLinear": lambda rows, call, x: x,
    "Cast CastLike": layers.cast,
    "Conv ConvTranspose": spatial.conv,
    "MaxPool AveragePool": spatial.pool,
    "GlobalAveragePool GlobalMaxPool": spatial.global_pool,
    "MaxUnpool": spatial.unpool,
    "Pad": spatial.pad,
    "Resize Upsample": spatial.resize,
    "RNN GRU LSTM": layers.recurrent,
    "Gemm MatMul": layers.product,
    "BatchNormalization InstanceNormalization GroupNormalization": layers.channel_norm,
    "LayerNormalization": layers.layer_norm,
    "Relu Clip LeakyRelu PRelu Elu Selu Gelu Swish HardSwish Mish Sigmoid": layers.function,
    "HardSigmoid Tanh Softplus Softsign Exp Log Abs Sqrt Reciprocal Neg Pow": layers.function,
    "Dropout": layers.function,
    "Softmax LogSoftmax": layers.softmax,
    "LRN": layers.lrn,
    " ".join(layers.MERGES): layers.arithmetic,
    " ".join(RESHAPES): arranging.reshape,
    "Transpose": arranging.transpose,
    "DepthToSpace SpaceToDepth": arranging.depth_to_space,
    "Tile Expand": arranging.repeat,
    "Concat": arranging.concat,
    "Slice": arranging.slice_,
    "Split SplitAt": arranging.split,
    "Gather": arranging.gather,
    " ".join(arranging.REDUCTIONS): arranging.reduce,
}
_HANDLERS = {op: handler for ops, handler in _FAMILIES.items() for op in ops.split()}
_ANY_SLOT = (*layers.MERGES, "Concat", "MatMul")
# An attribute that no handler asks for makes a `custom` row, unless it has its default value, or
# only repeats what the tensors say, or concerns training or precision.
_DEFAULTS = {
    **dict.fromkeys(("training_mode", "storage_order", "input_forget", "layout"), 0),
    **dict.fromkeys(("antialias", "exclude_outside", "noop_with_empty_axes", "channels_last"), 0),
    **dict.fromkeys(("alpha", "beta", "spatial"), 1),
    "cubic_coeff_a": -0.75,
}
_SELU = {"alpha": SELU_ALPHA, "gamma": SELU_GAMMA}
_IGNORED = {
    *("kernel_shape", "num_outputs", "extrapolation_value", "nearest_mode", "allowzero"),
    *("momentum", "seed", "is_test", "consumed_inputs", "broadcast", "stash_type", "opset"),
}


def write_layers(rows: Rows, call: NodeCall[View], x: View) -> Outputs:
    """Write the node's layers and return its outputs. `x` is its first non-constant input."""
    op, first = call.node.op, call.operands[0]
    if op == "Gather" and isinstance(first, Constant):
        return [layers.embedding(rows, call, first, x)]
    if op not in _HANDLERS or (first is not x and op not in _ANY_SLOT):
        raise Inexact
    if op in ("Transpose", "DepthToSpace", "SpaceToDepth", "Tile", "Expand", *RESHAPES):
        rows.last_moves[x.row] = call.node
    result = _HANDLERS[op](rows, call, x)
    if not all(_is_accounted_for(call, *pair) for pair in call.node.attributes.items()):
        raise Inexact  # with no shape, as the attribute may change it
    return result if isinstance(result, list) else [result]


def _is_accounted_for(call: NodeCall[View], attribute: str, value: Any) -> bool:
    if attribute in call.used or attribute in _IGNORED or call.node.op in COPIES:
        return True
    if call.node.op == "Gemm" and attribute == "beta" and not any(call.operands[2:]):
        return True
    usual = (_SELU if call.node.op == "Selu" else _DEFAULTS).get(attribute)
    return bool(usual == (unrounded(value) if isinstance(value, float) else value))
