"""Normalisations, and PReLU: layers with a weight for each channel."""

from collections.abc import Sequence

import torch

from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.translations import translates
from convcalc.importers.pytorch.values import Traced
from convcalc.importers.pytorch.weighted import Weight, weighted_layer
from convcalc.importers.scripts.failures import Unsupported


def _channels(graph: Graph, *tensors: Weight) -> int | None:
    known = next((each for each in tensors if each is not None), None)
    return None if known is None else graph.weights.declared(known, known.numel())


@translates("batch_norm")
def _batch_norm(
    graph: Graph,
    input: Traced,
    running_mean: Weight,
    running_var: Weight,
    weight: Weight = None,
    bias: Weight = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Traced:
    keys = {
        "in_channels": _channels(graph, weight, running_mean),
        "eps": eps,
        "momentum": None if momentum == 0.1 else momentum or None,
        "track_running_stats": False if running_mean is None else None,
    }
    return weighted_layer(graph, "batchnorm", input, weight, bias, **keys)


@translates("instance_norm")
def _instance_norm(
    graph: Graph,
    input: Traced,
    running_mean: Weight = None,
    running_var: Weight = None,
    weight: Weight = None,
    bias: Weight = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Traced:
    if not use_input_stats:  # with stored statistics, it is a batch norm
        return _batch_norm(graph, input, running_mean, running_var, weight, bias, eps=eps)
    claim = _channels(graph, weight, running_mean)
    return weighted_layer(
        graph, "instancenorm", input, weight, bias, in_channels=claim, affine=True, eps=eps
    )


@translates("group_norm")
def _group_norm(
    graph: Graph,
    input: Traced,
    num_groups: int,
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
) -> Traced:
    claim = _channels(graph, weight)
    return weighted_layer(
        graph, "groupnorm", input, weight, bias, groups=num_groups, in_channels=claim, eps=eps
    )


@translates("layer_norm")
def _layer_norm(
    graph: Graph,
    input: Traced,
    normalized_shape: Sequence[int],
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
) -> Traced:
    return weighted_layer(
        graph, "layernorm", input, weight, bias, normalized_shape=normalized_shape, eps=eps
    )


@translates("prelu")
def _prelu(graph: Graph, input: Traced, weight: torch.Tensor) -> Traced:
    if not graph.weights.behind(weight):
        raise Unsupported("`prelu` with slopes that are not parameters")
    return weighted_layer(graph, "prelu", input, weight, None, num_parameters=weight.numel())
