"""Activations, arithmetic and reductions."""

from collections.abc import Sequence
from math import prod
from numbers import Real
from typing import Any

import torch

from convcalc.importers.builder import Inexact
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.custom_rows import custom_row
from convcalc.importers.pytorch.graph.values import AcrossBatch, Traced, follows_batch
from convcalc.importers.pytorch.ops import FUNCTIONS, translates, unpacked
from convcalc.importers.pytorch.ops.weighted import varying_axes, with_parameter
from convcalc.importers.scripts.failures import Refusal
from convcalc.wording import format_shape

# More fixed numbers than these would make a spec that nobody can read.
_MOST_NUMBERS = 4096


@translates("contiguous clone detach data to requires_grad deepcopy float double half bfloat16")
@translates("long int bool type type_as cpu cuda")
def _unchanged(graph: Graph, input: Traced, *args: Any, **kwargs: Any) -> Traced:
    if graph.operation == "data" and args:  # `x.data = y`
        return Traced(args[0].row, *args[0].form)
    return input


def _function(graph: Graph, input: Traced, *, name: str) -> Traced:
    return graph.function(input, name)


for _name in FUNCTIONS:
    translates(_name.replace("logsig", "log_sig"), name=_name)(_function)


@translates("hardsigmoid")
def _hardsigmoid(graph: Graph, input: Traced) -> Traced:
    return graph.add("hardsigmoid", input)


@translates("leaky_relu")
def _leaky_relu(graph: Graph, input: Traced, negative_slope: float = 0.01) -> Traced:
    return graph.add("leaky_relu", input, alpha=negative_slope)


@translates("elu")
def _elu(graph: Graph, input: Traced, alpha: float = 1.0) -> Traced:
    return graph.add("elu", input, alpha=alpha)


@translates("gelu")
def _gelu(graph: Graph, input: Traced, approximate: str = "none") -> Traced:
    return graph.add("gelu", input, approximate=approximate != "none" or None)


@translates("softplus")
def _softplus(graph: Graph, input: Traced, beta: float = 1, threshold: float = 20) -> Traced:
    if beta != 1 or threshold < 20:
        raise Inexact
    return graph.add("softplus", input)


@translates("clamp clip clamp_min")
def _clamp(graph: Graph, input: Traced, min: Any = None, max: Any = None) -> Traced:
    if not all(isinstance(each, Real | None) for each in (min, max)):
        raise Inexact
    return graph.clipped(input, min, max)


@translates("hardtanh")
def _hardtanh(graph: Graph, input: Traced, min_val: float = -1, max_val: float = 1) -> Traced:
    return _clamp(graph, input, min_val, max_val)


@translates("softmax", kind="softmax")
@translates("log_softmax", kind="log_softmax")
def softmax(graph: Graph, input: Traced, dim: int | None = None, *, kind: str) -> Traced:
    if dim is None:
        dim = 0 if input.dim() in (1, 3) else 1  # PyTorch's old rule
    axis = input.axis(dim)
    return graph.add(kind, input, axis=None if axis == 1 else axis)


@translates("dropout dropout#")
def _dropout(graph: Graph, input: Traced, p: float, training: bool, *, dims: int = 0) -> Traced:
    p = graph.dropout_rate(p, training)
    if not dims:
        return graph.add("dropout", input, rate=p)
    if dims != 2 and input.dim() != dims + 2:  # the batch is then taken for the channels
        raise Inexact
    return graph.add("dropout", input, rate=p, whole_channels=True, per_frame=input.frames)


@translates("local_response_norm")
def _local_response_norm(
    graph: Graph, input: Traced, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> Traced:
    return graph.add("lrn", input, size=size, alpha=alpha, beta=beta, k=k, per_frame=input.frames)


@translates("pow")
def _power(graph: Graph, input: Traced, exponent: Any) -> Traced:
    if not isinstance(exponent, Real):
        raise Inexact
    return graph.add("power", input, exponent=exponent)


@translates("zeros_like", fill_value=0)
@translates("ones_like", fill_value=1)
@translates("full_like")
def _filled(graph: Graph, input: Traced, fill_value: float, **placement: Any) -> Traced:
    return graph.rescaled(input, 0, fill_value)


@translates("add radd", kind="add")
@translates("sub subtract", kind="subtract")
@translates("mul multiply rmul", kind="multiply")
@translates("div divide truediv true_divide", kind="divide")
@translates("maximum", kind="maximum")
@translates("minimum", kind="minimum")
def arithmetic(graph: Graph, input: Any, other: Any, *, kind: str, alpha: float = 1) -> Traced:
    if alpha != 1:
        other = graph.rescaled(other, alpha) if isinstance(other, Traced) else float(other) * alpha
    if isinstance(input, Traced) and isinstance(other, Traced):
        return _merged(graph, kind, input, other)
    comes_first = not isinstance(input, Traced)
    input, operand = (other, input) if comes_first else (input, other)
    if follows_batch(operand):
        raise AcrossBatch
    if isinstance(operand, Real):
        return graph.with_numbers(kind, input, [float(operand)], come_first=comes_first)
    if not graph.weights.derivation(operand):
        return _with_fixed(graph, kind, input, operand, comes_first)
    if kind not in ("add", "multiply"):
        raise Inexact
    return with_parameter(graph, input, operand, is_offset=kind == "add")


def _with_fixed(
    graph: Graph, kind: str, input: Traced, tensor: torch.Tensor, comes_first: bool
) -> Traced:
    axes = varying_axes(input, tensor.shape)
    if tensor.is_meta or tensor.numel() > _MOST_NUMBERS:
        raise Inexact
    numbers = [*map(float, tensor.flatten().tolist())]
    if len(set(numbers)) == 1:
        return graph.with_numbers(kind, input, numbers[:1], come_first=comes_first)
    axis = None if axes == [1] else axes
    return graph.with_numbers(kind, input, numbers, come_first=comes_first, axis=axis)


def _merged(graph: Graph, kind: str, input: Traced, other: Traced) -> Traced:
    if input.dim() != other.dim():
        refusal = Refusal(
            "merge-mismatch",
            f"cannot {kind} {format_shape(input.row.axes)} and {format_shape(other.row.axes)}: "
            "PyTorch lines up the last axes, so the batch of one meets another axis of the other",
            "give both the same number of axes, as in `y[:, :, None, None]`",
        )
        raise Inexact(cause=refusal if input.batching.at == other.batching.at == 0 else None)
    if not input.is_batched_like(other):
        raise Inexact
    if kind != "add":  # where a broadcast would be taken for a mistake
        other = _unexpanded(graph, other, input)
        input = _unexpanded(graph, input, other)
    elif graph.is_zeros(input) and input.axes == other.axes:  # a sum that starts from nothing
        return other
    return graph.add(kind, input, other)


def _unexpanded(graph: Graph, tensor: Traced, beside: Traced) -> Traced:
    """Undo the expansion of one cell to the size of `beside`, as broadcasting does the same."""
    row = tensor.row
    is_sized_like = graph.looks_into(row, "upsample") and row.like is beside.row
    is_one_cell = is_sized_like and prod(row.inputs[0].axes[1:]) == 1
    return tensor.of(row.inputs[0]) if is_one_cell else tensor


@translates("rsub", kind="subtract")
@translates("rdiv rtruediv", kind="divide")
def _reflected(graph: Graph, input: Any, other: Any, *, kind: str) -> Traced:
    return arithmetic(graph, other, input, kind=kind)


@translates("addcmul")
def _addcmul(graph: Graph, input: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Traced:
    product = arithmetic(graph, tensor1, tensor2, kind="multiply")
    return arithmetic(graph, input, product, kind="add", alpha=value)


@translates("mean", mode="mean")
@translates("sum", mode="sum")
@translates("amax", mode="max")
def _reduce(
    graph: Graph, input: Traced, dim: Any = None, keepdim: bool = False, *, mode: str
) -> Traced:
    dims = [*map(input.position, range(input.dim()) if dim is None else unpacked((dim,)))]
    axes, (_, at, inner) = sorted(map(input.axis, dims)), input.batching
    if at in dims:
        raise Inexact
    batching = input.batching._replace(at=at if keepdim else at - sum(each < at for each in dims))
    if inner and not at and axes == [*range(3, len(input.axes) + 1)] and mode == "mean":
        row = graph.add("global_avgpool", input, keepdims=keepdim or None, per_frame=True).row
    else:
        row = graph.reduced(input, mode, axes, keepdim).row
    return Traced(row, row.axes if keepdim or len(axes) < len(input.axes) else (), batching)


@translates("max", kind="maximum")
@translates("min", kind="minimum")
def _max_or_min(graph: Graph, input: Traced, dim: Any, keepdim: bool = False, *, kind: str) -> Any:
    if not isinstance(dim, int):
        return arithmetic(graph, input, dim, kind=kind)
    if kind == "minimum":
        raise Inexact
    values = _reduce(graph, input, dim, keepdim, mode="max")
    return values, custom_row(graph, "argmax", [input, dim], {}, values.form)


@translates("norm linalg_vector_norm")
def _norm(
    graph: Graph, input: Traced, p: Any = None, dim: Any = None, keepdim: bool = False
) -> Traced:
    if p not in (None, 2, "fro"):
        raise Inexact
    return _reduce(graph, input, dim, keepdim, mode="l2")


@translates("normalize")
def _normalize(graph: Graph, input: Traced, p: float, dim: int, eps: float) -> Traced:
    length = graph.add("clip", _norm(graph, input, p, dim, keepdim=True), min=eps)
    return graph.add("divide", input, length)


@translates("rms_norm")
def _rms_norm(
    graph: Graph,
    input: Traced,
    normalized_shape: Sequence[int],
    weight: Any = None,
    eps: Any = None,
) -> Traced:
    axes = [*map(input.axis, range(-len(normalized_shape), 0))]
    output = graph.by_root_mean_square(input, axes, torch.finfo().eps if eps is None else eps)
    return output if weight is None else arithmetic(graph, output, weight, kind="multiply")
