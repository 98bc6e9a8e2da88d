"""Embeddings, recurrent layers and attention."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from convcalc.importers.builder import Inexact
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.custom_rows import custom_row
from convcalc.importers.pytorch.graph.values import AcrossBatch, Traced
from convcalc.importers.pytorch.ops import translates, unpacked
from convcalc.importers.pytorch.ops.arithmetic import softmax
from convcalc.importers.pytorch.ops.shapes import joined, permuted, reshaped, transposed
from convcalc.importers.pytorch.ops.weighted import Weight, matmul, row_with_weights


@translates("embedding")
def _embedding(
    graph: Graph,
    input: Traced,
    weight: torch.Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    **training: Any,
) -> Traced:
    if max_norm is not None:
        raise Inexact
    vocabulary, units = weight.shape
    keys = {"units": units, "vocabulary": vocabulary}
    table = row_with_weights(graph, "embedding", [input], [weight], keys)
    return table if input.axes else reshaped(graph, table, input.shape[0], units)


@translates("lstm", kind="lstm")
@translates("gru", kind="gru")
@translates("rnn_tanh", kind="rnn")
@translates("rnn_relu", kind="rnn", nonlinearity="relu")
def _recurrent(
    graph: Graph,
    input: Traced,
    states: Any,
    params: Sequence[torch.Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    kind: str,
    nonlinearity: str | None = None,
) -> tuple[Traced, ...]:
    states, directions = states if kind == "lstm" else [states], 1 + bidirectional
    tensors_each = directions * (4 if has_biases else 2)
    starts_at_rest = all(
        graph.is_zeros(each)
        if isinstance(each, Traced)
        else not (graph.weights.derivation(each) or each.any())
        for each in states
    )
    if input.batching.at != (0 if batch_first else 1) or input.dim() != 3:
        raise AcrossBatch
    if not starts_at_rest or len(params) != num_layers * tensors_each or input.batching.inner:
        raise Inexact
    dropout = graph.dropout_rate(dropout, train)
    path, remaining, rows, finals = graph.calls[-1].path, iter(params), [], []
    for number in range(num_layers):
        tensors = list(islice(remaining, tensors_each))
        units = tensors[1].shape[1]
        keys = {"units": units, "bias": has_biases, "nonlinearity": nonlinearity}
        keys.update(bidirectional=bidirectional or None, input_size=tensors[0].shape[1])
        input = graph.add("dropout", input, rate=dropout) if number and dropout else input
        input = row_with_weights(graph, kind, [input], tensors, keys)
        input.row.name = f"{path}.l{number}".lstrip(".") if num_layers > 1 else path
        form = (directions * units,), input.batching._replace(at=0)
        final = custom_row(graph, "final_state", [input], {}, form, reads_sizes=False)
        final.row.is_final_state = True
        apart = reshaped(graph, final, final.shape[0], directions, -1)
        rows.append(input)
        finals.append(transposed(graph, apart, 0, 1))
    hidden = joined(graph, finals, 0)
    if kind != "lstm":
        return input, hidden
    cell = custom_row(graph, "final_cell_state", rows, {}, hidden.form, reads_sizes=False)
    return input, hidden, cell


@translates("multi_head_attention_forward")
def _multi_head_attention(
    graph: Graph,
    query: Traced,
    key: Traced,
    value: Traced,
    features: int,
    heads: int,
    in_weight: Weight,
    in_bias: Weight,
    bias_k: Weight,
    bias_v: Weight,
    add_zero_attn: bool,
    dropout: float,
    out_weight: torch.Tensor,
    out_bias: Weight,
    **options: Any,
) -> tuple[Traced, ...]:
    if query.batching.at == 0:
        raise AcrossBatch
    # PyTorch takes the hint's word for what the mask is, unless it has to give the weights.
    is_causal = options.get("is_causal") and not options.get("need_weights")
    masks = ["key_padding_mask"] if is_causal else ["key_padding_mask", "attn_mask"]
    extras = map(options.get, [*masks, "static_k", "static_v"])
    if add_zero_attn or any(each is not None for each in (bias_k, *extras)):
        raise Inexact
    if any(each.batching[1:] != (1, 0) or each.dim() != 3 for each in (query, key, value)):
        raise Inexact
    inputs = [query, key, value] if key.row is not value.row else [query, key]
    inputs = [query] if query.row is key.row is value.row else inputs
    separate = [options.get(f"{name}_proj_weight") for name in "qkv"]
    dropout = graph.dropout_rate(dropout, options.get("training", True))
    keys = {"heads": heads, "bias": in_bias is not None, "dropout": dropout or None}
    keys.update(causal=is_causal or None, embed_dim=features)
    tensors = [in_weight, *separate, out_weight, in_bias, out_bias]
    output = row_with_weights(graph, "attention", inputs, tensors, keys)
    output.row.name = graph.calls[-1].path
    if not options.get("need_weights", True):
        return (output,)
    each_head = () if options.get("average_attn_weights", True) else (heads,)
    form = (*each_head, query.axes[0], key.axes[0]), query.batching._replace(at=0)
    return output, custom_row(graph, "attention_weights", [output], {}, form, reads_sizes=False)


@translates("scaled_dot_product_attention")
def _scaled_dot_product_attention(
    graph: Graph,
    query: Traced,
    key: Traced,
    value: Traced,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Traced:
    if enable_gqa:
        raise Inexact
    scores = matmul(graph, query, transposed(graph, key, -2, -1))
    scores = graph.rescaled(scores, query.axes[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None or is_causal:
        arguments = scores, attn_mask, is_causal
        scores = custom_row(graph, "mask", arguments, {}, scores.form, is_cellwise=True)
    weights, rate = softmax(graph, scores, -1, kind="softmax"), graph.dropout_rate(dropout_p, True)
    weights = graph.add("dropout", weights, rate=rate) if rate else weights
    return matmul(graph, weights, value)


@translates("einsum")
def _einsum(graph: Graph, equation: str, *operands: Any) -> Traced:
    """Translate an `einsum` that is a matrix product, as those of attention are."""
    first, second = unpacked(operands)
    left, right, wanted = re.split(",|->", equation.replace(" ", ""))
    [inner], [rows], [columns] = {*left} - {*wanted}, {*left} - {*right}, {*right} - {*left}
    shared = [letter for letter in left if letter not in (inner, rows)]
    if "." in equation or len({*left}) != len(left) or len(left) != len(right):
        raise Inexact
    if first.sizes[left.index(inner)] == 1:  # PyTorch then only multiplies
        raise Inexact
    first = permuted(graph, first, [*map(left.index, [*shared, rows, inner])])
    second = permuted(graph, second, [*map(right.index, [*shared, inner, columns])])
    order = [*map([*shared, rows, columns].index, wanted)]
    return permuted(graph, matmul(graph, first, second), order)
