"""Operations with weights. The weights' own sizes become claims, which the engine checks."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.translations import compact, translates
from convcalc.importers.pytorch.values import Traced
from convcalc.importers.pytorch.windows import absorb_padding, stated_dims
from convcalc.importers.scripts.failures import Refusal, Unsupported
from convcalc.layers import Shape
from convcalc.wording import by

Weight = torch.Tensor | None


def weighted_layer(
    graph: Graph, kind: str, input: Traced, weight: Weight, bias: Weight, /, **keys: Any
) -> Traced:
    """One row for the weight and its bias, where they are frozen or shared as one, or else two."""
    if not isinstance(input, Traced) or isinstance(weight, Traced) or isinstance(bias, Traced):
        raise Unsupported(f"a {kind} layer whose weights are computed from the input")
    weights = graph.weights
    main, gains = _parts(graph, weight)
    offset, _ = _parts(graph, bias)
    along = [-1] if kind == "dense" else keys.get("axis")
    if kind == "layernorm" and bias is not None:
        along = list(range(-bias.dim(), 0))
    is_joint = main is not None and offset is not None and not gains
    if main is not None and offset is not None and is_joint:
        is_joint = main.requires_grad == offset.requires_grad
        is_joint &= weights.counter(main) is weights.counter(offset)
    if kind != "prelu":
        keys["bias"] = is_joint
    held = [each for each in (main, offset if is_joint else None) if each is not None]
    if weight is not None and kind == "conv_transpose":
        for gain in [gain for gain in gains if gain.shape[:1] == weight.shape[:1]]:
            input = scale_row(graph, input, gain, None)
            gains = [other for other in gains if other is not gain]
    output = _holding(graph, kind, input, held, keys)
    for gain in gains:
        output = scale_row(graph, output, gain, along if gain.numel() > 1 else [])
    if offset is not None and not is_joint:
        output = scale_row(graph, output, offset, along, is_offset=True)
    return output


def _parts(graph: Graph, tensor: Weight) -> tuple[Weight, list[torch.Tensor]]:
    """The parameter that `tensor` is made from, and any gains, as weight normalisation has."""
    parameters = sorted(graph.weights.behind(tensor), key=torch.numel, reverse=True)
    if tensor is None or not parameters:
        return None, []
    main, *gains = parameters
    sizes = (1, len(tensor)) if tensor.dim() > 1 else ()
    if main.numel() != tensor.numel() or any(gain.numel() not in sizes for gain in gains):
        raise _made_from(graph, parameters)
    return main, gains


def _made_from(graph: Graph, parameters: Sequence[torch.Tensor]) -> Unsupported:
    names = (f"`{graph.weights.name(each, graph.calls[-1]) or 'weight'}`" for each in parameters)
    return Unsupported(f"weights that are cut or combined from {' and '.join(names)}")


def _holding(
    graph: Graph, kind: str, input: Traced, held: list[torch.Tensor], keys: dict[str, Any]
) -> Traced:
    """The row that counts the parameters `held`, or shares them with the row that does."""
    weights, is_product = graph.weights, kind in ("conv", "conv_transpose", "dense")
    names = [weights.name(each, graph.calls[-1]) for each in held]
    owner = weights.counter(held[0]) if held else None
    is_twin = owner and owner.kind == kind and owner.parameters == set(map(id, held))
    if is_twin and owner and is_product:
        is_twin = all(owner.keys.get(key) == keys.get(key) for key in ("filters", "units"))
    if is_product and not is_twin and (owner or not held):
        # Fixed, or counted in a row of another form, as in an autoencoder with tied weights.
        keys["constant"], held, owner = True, [], None
    elif not (held or is_product):
        keys.update(affine=False, bias=None)
    elif owner and not is_twin:
        raise Unsupported(f"`{names[0]}` shared between layers of different kinds")
    is_frozen = bool(held) and not held[0].requires_grad
    output = graph.add(kind, input, **keys, trainable=False if is_frozen else None)
    row = output.row
    row.is_kept = is_product or bool(held)
    row.name = names[0] if held else None
    row.shares = owner
    if not owner:
        weights.count(row, held)
    if layer := graph.sound_layer(row):
        tensors = layer.parameters(Shape(input.row.axes, channels_first=True))
        if sum(prod(each.shape) for each in tensors) != sum(each.numel() for each in held):
            raise _made_from(graph, held)
    return output


def scale_row(
    graph: Graph,
    input: Traced,
    parameter: torch.Tensor,
    axes: Sequence[int] | None,
    *,
    is_offset: bool = False,
) -> Traced:
    """A learned factor or offset for each cell of `axes`; None is the channels."""
    keys = {"axis": axes, "in_channels": graph.weights.declared(parameter, parameter.numel())}
    if is_offset:
        keys.update(scale=False, bias=True)
    return _holding(graph, "scale", input, [parameter], keys)


def learned(graph: Graph, input: Traced, operand: torch.Tensor, *, is_offset: bool) -> Traced:
    """`input` times or plus a tensor that is made from a parameter."""
    parameters = graph.weights.behind(operand)
    # An axis that `expand` made holds no values of its own.
    sizes = [n if step else 1 for n, step in zip(operand.shape, operand.stride(), strict=True)]
    if len(parameters) > 1 or parameters[0].numel() != prod(sizes):
        raise _made_from(graph, parameters)
    varying = {at: n for at, n in enumerate(sizes, input.dim() - len(sizes)) if n > 1}
    arriving = [input.shape[at] if at > 0 else 0 for at in varying]
    if len(sizes) > input.dim() or 1 in arriving:
        raise Unsupported(f"a parameter of {by(sizes)} that enlarges a tensor of {by(input.axes)}")
    if 0 in arriving or (prod(arriving) == prod(sizes) and arriving != [*varying.values()]):
        message = f"a parameter of {by(sizes)} does not fit a batch of {by(input.axes)}"
        raise Refusal("merge-mismatch", message)
    axes = None if list(varying) == [1] else list(varying)
    return scale_row(graph, input, parameters[0], axes, is_offset=is_offset)


@translates("conv#")
def _conv(
    graph: Graph,
    input: Traced,
    weight: torch.Tensor,
    bias: Weight = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    dims: int,
) -> Traced:
    keys = _window(input, weight, stride, padding, dilation, groups, dims)
    input = absorb_padding(graph, "conv", input, keys)
    claim = graph.weights.declared(weight, weight.shape[1] * groups)
    keys["likely"] = [len(weight), *[1] * dims]
    return weighted_layer(
        graph, "conv", input, weight, bias, filters=weight.shape[0], in_channels=claim, **keys
    )


@translates("conv_transpose#")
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
    *,
    dims: int,
) -> Traced:
    filters = weight.shape[1] * groups
    keys = _window(input, weight, stride, padding, dilation, groups, dims)
    keys.update(output_padding=compact(output_padding) or None, likely=[filters, *[1] * dims])
    claim = graph.weights.declared(weight, weight.shape[0])
    return weighted_layer(
        graph, "conv_transpose", input, weight, bias, filters=filters, in_channels=claim, **keys
    )


def _window(
    input: Traced,
    weight: torch.Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    dims: int,
) -> dict[str, Any]:
    return {
        "kernel": compact(weight.shape[2:]),
        "stride": compact(stride),
        "padding": compact(padding),
        "dilation": compact(dilation),
        "groups": groups,
        "dims": stated_dims(input, dims),
    }


@translates("linear")
def _linear(graph: Graph, input: Traced, weight: torch.Tensor, bias: Weight = None) -> Traced:
    if weight.dim() != 2 or input.dim() == 1:
        raise Unsupported(f"a product of {input.dim()} axes with {weight.dim()}")
    units, features = weight.shape
    claim = graph.weights.declared(weight, features)
    return weighted_layer(graph, "dense", input, weight, bias, units=units, in_features=claim)


@translates("matmul mm")
def _matmul(graph: Graph, input: Traced, other: torch.Tensor) -> Traced:
    if isinstance(other, Traced) or other.dim() != 2:
        raise Unsupported("`matmul` of anything but a layer's output with a matrix of weights")
    weight = other.t()
    graph.weights.note([other], [weight])
    return _linear(graph, input, weight)
