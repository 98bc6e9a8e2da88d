"""Embeddings and recurrent layers."""

from typing import Any

from convcalc.importers.onnx.constants import Constant, NodeCall
from convcalc.importers.onnx.problems import Malformed, Unsupported
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.samples import OneSample
from convcalc.importers.onnx.views import View

_USUAL_FUNCTIONS = {
    "RNN": ["Tanh"],
    "GRU": ["Sigmoid", "Tanh"],
    "LSTM": ["Sigmoid", "Tanh", "Tanh"],
}
_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def embedding(rows: Rows, call: NodeCall[View], table: Constant, ids: View) -> View:
    weight = rows.origins.weight(call.node, "weight", table)
    if len(table.shape) != 2 or call.get("axis", 0) not in (0, -2) or weight is None:
        raise Unsupported
    sample = OneSample(rows, [ids], keeps_order=True)
    y = rows.add("embedding", *sample.rows_in, vocabulary=table.shape[0], units=table.shape[1])
    rows.hold(y.row, "weight", weight._replace(is_unique=table.uniform is None))
    return rows.viewed(rows.lowered(y, sample.place), [*ids.shape, table.shape[1]])


def recurrent(rows: Rows, call: NodeCall[View], x: View) -> list[View | None]:
    """Every step's state and the last one, as far as they are used and the layer gives them."""
    node, graph = call.node, rows.origins.graph
    directions, width, features = call.needed(1).shape
    if node.is_rewritten:  # onnxruntime stores a quantized LSTM's weights transposed
        width, features = features, width
    units, bias = width // _GATES[node.op], call.constant(3)
    if call.get("hidden_size", units) != units or x.rank != 3:
        raise Malformed("has weights or an input that do not fit its hidden size")
    gives_steps, gives_last = map(graph.is_used, [*node.outputs, "", ""][:2])
    is_batch_first = bool(call.get("layout"))
    x = x if is_batch_first else x.transposed([1, 0, 2])
    weight = rows.origins.weight(node, "weight", call.constant(1))
    if not (weight and (gives_steps or gives_last)) or x.axes[0] != x.plain.axes[0]:
        raise Unsupported
    keys: dict[str, Any] = _cell(call, directions) | {
        "bias": bool(bias),
        "return_sequences": gives_steps,
    }
    y = rows.add(node.op.lower(), rows.placed(x), units=units, in_features=features, **keys)
    rows.hold(y.row, "weight", weight)
    if learned_bias := rows.origins.weight(node, "bias", bias):
        rows.hold(y.row, "bias", learned_bias)
    steps = last = None
    if gives_steps:
        steps = rows.viewed(y, [*x.shape[:2], directions, units])
        steps = steps if is_batch_first else steps.transposed([1, 2, 0, 3])
    # The backward direction ends at the first step, so no one slice holds both last states.
    if gives_last and not (gives_steps and directions == 2):
        last = rows.sliced(y, 1, slice(-1, None)) if gives_steps else y
        last = rows.viewed(last, [rows.batch, directions, units])
        last = last if is_batch_first else last.transposed([1, 0, 2])
    return [steps, last]


def _cell(call: NodeCall[View], directions: int) -> dict[str, Any]:
    op = call.node.op
    lengths, *states, peepholes = map(call.constant, range(4, 8))
    functions = call.get("activations") or _USUAL_FUNCTIONS[op] * directions
    is_relu = op == "RNN" and functions == ["Relu"] * directions
    if (
        lengths
        or peepholes
        or any(state and (state.learned or state.uniform != 0) for state in states)
        or call.get("direction", "forward") != ("forward", "bidirectional")[directions - 1]
        or not (is_relu or functions == _USUAL_FUNCTIONS[op] * directions)
    ):
        raise Unsupported
    keys: dict[str, Any] = {
        "bidirectional": directions == 2 or None,
        "nonlinearity": "relu" if is_relu else None,
    }
    if op == "GRU" and not call.get("linear_before_reset"):
        keys |= {"reset_after": False, "recurrent_bias": True}
    return keys
