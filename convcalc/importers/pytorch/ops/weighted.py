"""Operations with weights. The sizes of the weights become claims, which the engine checks."""

from collections.abc import Sequence
from math import inf, prod
from typing import Any

import torch

from convcalc.core.layers import Shape
from convcalc.core.layers.pool import MaxPool
from convcalc.importers.builder import Inexact
from convcalc.importers.operations import LayerKeys
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.custom_rows import dtype_name
from convcalc.importers.pytorch.graph.values import AcrossBatch, Batching, Traced
from convcalc.importers.pytorch.ops import compact, per_axis, translates
from convcalc.importers.scripts.failures import Refusal
from convcalc.wording import format_shape

Weight = torch.Tensor | None


def explicit_dims(input: Traced, dims: int) -> int | None:
    """Return the key `dims` if the input has another rank, so that the engine reports it."""
    return None if input.dim() == dims + 2 else dims


def absorb_padding(graph: Graph, kind: str, input: Traced, keys: dict[str, Any]) -> Traced:
    """Move the module's own `pad` into `keys` if possible, and return the input to use."""
    pad, call = input.row, graph.calls[-1]
    is_own_pad = graph.looks_into(pad, "pad") and pad.call is call and not pad.is_broken
    if not is_own_pad or keys["padding"] != 0 or input.frames:
        return input
    source = input.of(pad.inputs[0])
    if pad.keys["mode"] == getattr(call.module, "padding_mode", None) != "zeros":
        keys.update(padding=compact(call.module.padding), padding_mode=pad.keys["mode"])
        return source
    fill = -inf if kind == "maxpool" else None
    if not pad.is_from_shape or (pad.keys["mode"], pad.keys.get("value")) != ("zeros", fill):
        return input
    dims = len(pad.keys["padding"])
    window: dict[str, Any] = {
        key: per_axis(keys[key], dims) for key in ("kernel", "stride", "dilation") if keys.get(key)
    }
    pool = MaxPool.from_keys({"type": "maxpool", "padding": "same", **window})
    same = pool.windows(Shape(source.axes, True))
    if pad.keys["padding"] != [[each.before, each.after] for each in same] or keys.get("ceil_mode"):
        return input
    keys["padding"] = "same"
    if kind == "avgpool":
        keys["count_include_pad"] = True
    elif kind == "conv" and any(each.stride > 1 for each in same):
        # PyTorch has no strided `same`, but padding of f - 1 in all gives its size on any input.
        keys["padding"] = [[each.before, each.extent - 1 - each.before] for each in same]
    return source


def parameter_behind(graph: Graph, tensor: Any, *, may_be_transposed: bool = False) -> torch.Tensor:
    """Return the parameter that `tensor` is a view of. Computed weights are no layer's."""
    if graph.weights.owns(tensor):
        return tensor  # type: ignore[no-any-return]
    if isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad:
        raise Refusal(
            "unregistered-parameter",
            "the model uses weights that are not among its parameters(), so they never train",
            "create layers in __init__, and hold several in an nn.ModuleList, not in a list",
        )
    derived = graph.weights.derivation(tensor)
    if not (derived and derived.form) or (derived.form == "transposed" and not may_be_transposed):
        raise Inexact
    return derived.parameters[0]


def row_with_weights(
    graph: Graph, kind: str, inputs: Sequence[Traced], tensors: Sequence[Weight], keys: LayerKeys
) -> Traced:
    """Add a row that counts or shares the parameters behind `tensors`."""
    weights, given = graph.weights, [each for each in tensors if each is not None]
    if not given:
        return graph.add(kind, *inputs, **keys)
    held = [parameter_behind(graph, each, may_be_transposed=kind == "dense") for each in given]
    main, sizes = held[0], () if kind == "scale" else given[0].shape
    is_transposed = (view := weights.derivation(given[0])) and view.form == "transposed"
    use = kind, is_transposed, sizes, keys.get("scale")
    # A layer shares or freezes all of its parameters, or none.
    if len({(weights.owner(each), each.requires_grad) for each in held}) > 1:
        raise Inexact
    if (owner := weights.owner(main)) and owner.weights_key != (use, tuple(map(id, held))):
        raise Inexact
    if main.dtype != torch.float32:
        keys["dtype"] = dtype_name(main.dtype)
    if held[-1].dtype != main.dtype:
        keys["bias_dtype"] = dtype_name(held[-1].dtype)
    output = graph.add(kind, *inputs, **keys, trainable=None if main.requires_grad else False)
    row = output.row
    if not row.is_broken and row.params != sum([each.numel() for each in held]):
        raise Inexact
    graph.hold_weights(row, use, held)
    return output


def weighted_layer(
    graph: Graph,
    kind: str,
    input: Traced,
    weight: Weight,
    bias: Weight,
    /,
    along: Sequence[int] | None = None,
    **keys: Any,
) -> Traced:
    """Add one row for a weight and its bias, or two if they are frozen or shared apart.

    `along` gives the axes of the bias, if they are not the channels.
    """
    is_joint = weight is not None and bias is not None
    if is_joint:
        main = parameter_behind(graph, weight, may_be_transposed=True)
        offset = parameter_behind(graph, bias)
        is_joint = main.requires_grad == offset.requires_grad
        is_joint &= graph.weights.owner(main) is graph.weights.owner(offset)
    keys.update({"affine": False} if weight is None else {"bias": is_joint})
    output = row_with_weights(graph, kind, [input], [weight, bias if is_joint else None], keys)
    if bias is None or is_joint:
        return output
    return _scale_row(graph, output, bias, along, is_offset=True, per_frame=keys.get("per_frame"))


def _scale_row(
    graph: Graph,
    input: Traced,
    tensor: torch.Tensor,
    axes: Sequence[int] | None,
    *,
    is_offset: bool,
    **keys: Any,
) -> Traced:
    """Add a learned factor or offset for each cell of `axes`. None means the channels."""
    keys.update(axis=axes, in_channels=parameter_behind(graph, tensor).numel())
    if is_offset:
        keys.update(scale=False, bias=True)
    return row_with_weights(graph, "scale", [input], [tensor], keys)


def varying_axes(input: Traced, sizes: Sequence[int]) -> list[int]:
    """Return the axes of a sample along which a broadcast constant of these sizes varies."""
    varying = {dim: n for dim, n in enumerate(sizes, input.dim() - len(sizes)) if n > 1}
    if len(sizes) > input.dim():
        raise Inexact
    arriving = [input.sizes[dim] for dim in varying]
    if 1 in arriving:
        raise Inexact
    # Where just the number differs, the engine can tell, and mend it.
    is_misplaced = prod(arriving) == prod(sizes) and arriving != [*varying.values()]
    if is_misplaced or input.batching.at in varying:
        fixed, sample = format_shape(sizes), format_shape(input.axes)
        message = f"a tensor of {fixed} does not fit a batch of {sample}"
        raise Inexact(cause=Refusal("merge-mismatch", message))
    return [*map(input.axis, varying)]


def with_parameter(
    graph: Graph, input: Traced, operand: torch.Tensor, *, is_offset: bool
) -> Traced:
    """Multiply `input` by a parameter, or add one to it."""
    # An axis that `expand` made holds no values of its own.
    sizes = [n if step else 1 for n, step in zip(operand.shape, operand.stride(), strict=True)]
    if parameter_behind(graph, operand).numel() != prod(sizes):
        raise Inexact
    axes = varying_axes(input, sizes)
    return _scale_row(graph, input, operand, None if axes == [1] else axes, is_offset=is_offset)


def parameter_row(
    graph: Graph, tensor: torch.Tensor, axes: tuple[int, ...], batching: Batching
) -> Traced | None:
    """Add a row that gives a parameter to each sample, if `tensor` is one of that size."""
    count, keys = len(graph.rows), {"shape": axes, "batching": batching}
    try:
        return row_with_weights(graph, "parameter", [], [tensor], keys)
    except Inexact:
        graph.forget_since(count)
        return None


@translates("conv1d conv2d conv3d")
def _conv(
    graph: Graph,
    input: Traced,
    weight: torch.Tensor,
    bias: Weight = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Traced:
    filters, depth = weight.shape[:2]
    keys = _window(input, filters, weight, stride=stride, padding=padding, dilation=dilation)
    keys.update(groups=groups, in_channels=graph.weights.declared(weight, depth * groups))
    input = absorb_padding(graph, "conv", input, keys)
    return weighted_layer(graph, "conv", input, weight, bias, **keys)


@translates("conv_transpose1d conv_transpose2d conv_transpose3d")
def _conv_transpose(
    graph: Graph,
    input: Traced,
    weight: torch.Tensor,
    bias: Weight = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Traced:
    channels, filters = weight.shape[0], weight.shape[1] * groups
    keys = _window(input, filters, weight, stride=stride, padding=padding, dilation=dilation)
    keys.update(groups=groups, output_padding=compact(output_padding) or None)
    claim = graph.weights.declared(weight, channels)
    return weighted_layer(graph, "conv_transpose", input, weight, bias, in_channels=claim, **keys)


def _window(input: Traced, filters: int, weight: torch.Tensor, **per_axis: Any) -> dict[str, Any]:
    """Return the keys that a convolution and a transposed one have in common."""
    dims = weight.dim() - 2
    return {
        "filters": filters,
        "kernel": compact(weight.shape[2:]),
        **{key: compact(value) for key, value in per_axis.items()},
        "dims": explicit_dims(input, dims),
        "per_frame": input.frames,
        "likely": [*input.axes[: bool(input.frames)], filters, *[1] * dims],
    }


@translates("linear")
def _linear(graph: Graph, input: Traced, weight: torch.Tensor, bias: Weight = None) -> Traced:
    units, features = weight.shape
    is_one_sample = input.batching.inner and graph.plan.batch == 1
    if input.batching.at == input.dim() - 1 and not is_one_sample:
        raise AcrossBatch
    claim = graph.weights.declared(weight, features)
    return weighted_layer(graph, "dense", input, weight, bias, [-1], units=units, in_features=claim)


@translates("matmul mm bmm")
def matmul(graph: Graph, input: Traced, other: Any) -> Traced:
    if isinstance(other, Traced):
        is_alike = input.is_batched_like(other) and input.batching.at < input.dim() - 2
        if not is_alike:
            raise Inexact
        return graph.add("matmul", input, other, likely=[*input.axes[:-1], other.axes[-1]])
    # `x @ w` is `linear(x, w.t())`, and `x @ w.t()` is `linear(x, w)`.
    weight = other.t()
    graph.weights.note_transposed(other, weight)
    return _linear(graph, input, weight)


def _declared_channels(graph: Graph, *tensors: Weight) -> int | None:
    """Return the number of channels that a norm's weights or statistics are made for."""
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
    if isinstance(running_mean, Traced) or (running_mean is None and input.frames):
        raise Inexact
    if graph.training and not training:  # no layer keeps to its stored statistics in training
        raise Inexact
    uses_stored = running_mean is not None and (graph.training or not training)
    keys: dict[str, Any] = {
        "num_features": _declared_channels(graph, weight, running_mean),
        "per_frame": input.frames,
        "eps": eps,
        "momentum": None if momentum == 0.1 else momentum or None,
        "track_running_stats": None if uses_stored else False,
    }
    output = weighted_layer(graph, "batchnorm", input, weight, bias, **keys)
    if weight is None and bias is None and running_mean is not None:
        # A second call shares the statistics.
        output.row.is_kept, output.row.weights_key = True, id(running_mean)
    return output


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
    channels = _declared_channels(graph, weight, running_mean)
    keys: dict[str, Any] = {"num_features": channels, "eps": eps, "per_frame": input.frames}
    return weighted_layer(graph, "instancenorm", input, weight, bias, affine=True, **keys)


@translates("group_norm")
def _group_norm(
    graph: Graph,
    input: Traced,
    num_groups: int,
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
) -> Traced:
    channels = _declared_channels(graph, weight)
    keys: dict[str, Any] = {"num_channels": channels, "eps": eps, "per_frame": input.frames}
    return weighted_layer(graph, "groupnorm", input, weight, bias, groups=num_groups, **keys)


@translates("layer_norm")
def _layer_norm(
    graph: Graph,
    input: Traced,
    normalized_shape: Sequence[int],
    weight: Weight = None,
    bias: Weight = None,
    eps: float = 1e-5,
) -> Traced:
    last = range(-len(normalized_shape), 0)
    if 0 < input.dim() - len(last) <= input.batching.at:
        raise AcrossBatch
    keys: dict[str, Any] = {"normalized_shape": normalized_shape, "eps": eps}
    return weighted_layer(graph, "layernorm", input, weight, bias, list(last), **keys)


@translates("prelu")
def _prelu(graph: Graph, input: Traced, weight: torch.Tensor) -> Traced:
    keys = {"num_parameters": weight.numel(), "per_frame": input.frames}
    return row_with_weights(graph, "prelu", [input], [weight], keys)
