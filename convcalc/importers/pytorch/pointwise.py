"""Activations and arithmetic."""

from math import prod
from numbers import Real
from typing import Any

import torch

from convcalc.importers.operations import FUNCTIONS
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.translations import spread, translates
from convcalc.importers.pytorch.values import BATCH, Traced
from convcalc.importers.pytorch.weighted import learned
from convcalc.importers.scripts.failures import Refusal, Unsupported
from convcalc.wording import by


@translates("contiguous clone detach data to type type_as cpu cuda requires_grad")
@translates("float double half bfloat16")
def _same(graph: Graph, input: Traced, *args: Any, **kwargs: Any) -> Traced:
    return input.same()


def _function(graph: Graph, input: Traced, inplace: bool = False, *, name: str) -> Traced:
    return graph.function(input, name)


for _name in FUNCTIONS:
    translates(_name.replace("logsig", "log_sig"), name=_name)(_function)


@translates("hardsigmoid")
def _hardsigmoid(graph: Graph, input: Traced, inplace: bool = False) -> Traced:
    return graph.add("hardsigmoid", input)


@translates("leaky_relu")
def _leaky_relu(
    graph: Graph, input: Traced, negative_slope: float = 0.01, inplace: bool = False
) -> Traced:
    return graph.add("leaky_relu", input, alpha=negative_slope)


@translates("rrelu")
def _rrelu(
    graph: Graph,
    input: Traced,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Traced:
    return _leaky_relu(graph, input, (lower + upper) / 2)


@translates("elu")
def _elu(graph: Graph, input: Traced, alpha: float = 1.0, inplace: bool = False) -> Traced:
    return graph.add("elu", input, alpha=alpha)


@translates("celu")
def _celu(graph: Graph, input: Traced, alpha: float = 1.0, inplace: bool = False) -> Traced:
    return graph.rescaled(_elu(graph, graph.rescaled(input, 1 / alpha)), alpha)


@translates("gelu")
def _gelu(graph: Graph, input: Traced, approximate: str = "none") -> Traced:
    return graph.add("gelu", input, approximate=approximate != "none" or None)


@translates("softplus")
def _softplus(graph: Graph, input: Traced, beta: float = 1, threshold: float = 20) -> Traced:
    return graph.rescaled(graph.add("softplus", graph.rescaled(input, beta)), 1 / beta)


@translates("clamp clip clamp_min")
def _clamp(graph: Graph, input: Traced, min: Any = None, max: Any = None) -> Traced:
    if isinstance(min, torch.Tensor) or isinstance(max, torch.Tensor):
        raise Unsupported("`clamp` between tensors")
    return graph.clipped(input, min, max)


@translates("clamp_max")
def _clamp_max(graph: Graph, input: Traced, max: float) -> Traced:
    return _clamp(graph, input, max=max)


@translates("hardtanh")
def _hardtanh(
    graph: Graph, input: Traced, min_val: float = -1, max_val: float = 1, inplace: bool = False
) -> Traced:
    return _clamp(graph, input, min_val, max_val)


@translates("softmax", kind="softmax")
@translates("log_softmax", kind="log_softmax")
def _softmax(
    graph: Graph,
    input: Traced,
    dim: int | None = None,
    _stacklevel: int = 3,
    dtype: Any = None,
    *,
    kind: str,
) -> Traced:
    if dim is None:
        dim = 0 if input.dim() in (1, 3) else 1  # PyTorch's old rule
    axis = input.axis(dim, kind)
    return graph.add(kind, input, axis=None if axis == 1 else axis)


@translates("dropout dropout# alpha_dropout feature_alpha_dropout")
def _dropout(
    graph: Graph,
    input: Traced,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    train: bool = True,
    dims: int = 0,
) -> Traced:
    return graph.add("dropout", input, rate=p)


@translates("local_response_norm")
def _local_response_norm(
    graph: Graph, input: Traced, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1
) -> Traced:
    return graph.add("lrn", input, size=size, alpha=alpha, beta=beta, k=k)


@translates("pow")
def power(graph: Graph, input: Traced, exponent: Any) -> Traced:
    if isinstance(exponent, torch.Tensor):
        raise Unsupported("`pow` with a tensor as the exponent")
    return graph.add("power", input, exponent=exponent)


@translates("zeros_like", fill_value=0)
@translates("ones_like", fill_value=1)
@translates("full_like")
def _filled(graph: Graph, input: Traced, fill_value: float, **placement: Any) -> Traced:
    return graph.rescaled(input, 0, fill_value)


@translates("randn_like rand_like")
def _noise(graph: Graph, input: Traced, **placement: Any) -> Traced:
    return graph.input(graph.within("noise"), input.row.axes)


def as_traced(graph: Graph, tensor: torch.Tensor, beside: Traced) -> Traced:
    """A tensor that the model made up, such as noise or coordinates, is one more input."""
    if isinstance(tensor, Traced):
        return tensor
    if graph.weights.behind(tensor):
        raise Unsupported("a parameter that is joined to a layer's output")
    batch, *axes = [*[1] * (beside.dim() - tensor.dim()), *tensor.shape]
    if batch not in (1, BATCH):
        message = f"a tensor of {by(tensor.shape)} does not fit a batch of {by(beside.axes)}"
        raise Refusal("merge-mismatch", message)
    return graph.input(graph.within("constant"), axes or [1])


def _constants(tensor: torch.Tensor, input: Traced) -> Any:
    """The numbers in `tensor`, if it has one for all cells or one for each channel."""
    sizes = [*[1] * (input.dim() - tensor.dim()), *tensor.shape]
    if tensor.is_meta or len(sizes) != input.dim():
        return None
    if prod(sizes) == 1:
        return tensor.item()
    return tensor.flatten().tolist() if sizes[0] == 1 and sizes[1] == prod(sizes) else None


@translates("add radd", kind="add")
@translates("sub subtract", kind="subtract")
@translates("mul multiply rmul", kind="multiply")
@translates("div divide truediv true_divide", kind="divide")
@translates("maximum", kind="maximum")
def arithmetic(graph: Graph, input: Any, other: Any, *, kind: str, alpha: float = 1) -> Traced:
    if alpha != 1:
        other = _product(graph, other, alpha)
    if isinstance(input, Real):
        return graph.with_numbers(kind, other, [float(input)], come_first=True)
    if not isinstance(input, Traced):
        if kind == "subtract":
            return arithmetic(graph, graph.rescaled(other, -1), input, kind="add")
        if kind == "divide":
            return arithmetic(graph, power(graph, other, -1), input, kind="multiply")
        input, other = other, input
    if graph.weights.behind(other):
        if kind == "maximum":  # relu(x - t) + t
            above = graph.add("relu", learned(graph, input, other, is_offset=True))
            return learned(graph, above, other, is_offset=True)
        return learned(graph, input, other, is_offset=kind in ("add", "subtract"))
    if not isinstance(other, Traced):
        numbers = _constants(other, input) if isinstance(other, torch.Tensor) else other
        if numbers is not None and (isinstance(numbers, Real) or kind != "maximum"):
            return graph.with_numbers(kind, input, [*map(float, spread((numbers,)))])
        other = as_traced(graph, other, input)
    if input.dim() != other.dim():
        raise Refusal(
            "merge-mismatch",
            f"cannot {kind} {by(input.row.axes)} and {by(other.row.axes)}: PyTorch lines up the "
            "last axes, so the batch of one meets another axis of the other",
            "give both the same number of axes, as in `y[:, :, None, None]`",
        )
    if kind != "add":  # where a broadcast would be taken for a mistake
        other = _unexpanded(other, input)
        input = _unexpanded(input, other)
    return graph.add(kind, input, other)


def _unexpanded(tensor: Traced, beside: Traced) -> Traced:
    """A single cell that was expanded to the size of `beside` may as well be broadcast."""
    row = tensor.row
    if row.kind == "upsample" and row.like is beside.row and prod(row.inputs[0].axes[1:]) == 1:
        return Traced.of(row.inputs[0])
    return tensor


def _product(graph: Graph, first: Any, second: Any) -> Any:
    if isinstance(first, Traced) or isinstance(second, Traced):
        return arithmetic(graph, first, second, kind="multiply")
    product = first * second
    graph.weights.note([first, second], [product])
    return product


@translates("rsub", kind="subtract")
@translates("rdiv rtruediv", kind="divide")
def _reflected(graph: Graph, input: Any, other: Any, *, kind: str) -> Traced:
    return arithmetic(graph, other, input, kind=kind)


@translates("addcmul")
def _addcmul(graph: Graph, input: Any, tensor1: Any, tensor2: Any, *, value: float = 1) -> Traced:
    return arithmetic(graph, input, _product(graph, tensor1, tensor2), kind="add", alpha=value)
