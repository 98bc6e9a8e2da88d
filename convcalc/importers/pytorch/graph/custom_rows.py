"""`custom` rows: the calls that no layer says exactly, with the figures that PyTorch gives."""

import zlib
from collections.abc import Sequence
from functools import cache
from math import prod
from numbers import Number
from typing import Any

import torch

from convcalc.core.layers import Shape
from convcalc.importers.builder import custom_keys
from convcalc.importers.pytorch.calls import RECURRENT, Call, on_meta, tensors_in
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import Batching, Derived, Traced, follows_batch
from convcalc.wording import format_shape

_LONGEST_RECIPE = 200
DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like", "random"),
    *("normal", "uniform", "bernoulli", "multinomial", "poisson", "binomial", "exponential"),
    *("geometric", "cauchy", "log_normal", "standard_gamma", "sample_dirichlet", "gumbel_softmax"),
}


_CONVOLUTIONS = {
    *("conv1d", "conv2d", "conv3d", "deform_conv2d"),
    *("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
}
MATRIX_PRODUCTS = {"linear", "matmul", "linalg_matmul", "mm", "bmm", "addmm", "baddbmm"}
# These are made of several products, which PyTorch's own counter sees on the meta device.
_COMPOSITE = {
    *("einsum", "tensordot", "inner", "linalg_multi_dot", "chain_matmul", "rmatmul", "addbmm"),
    *("scaled_dot_product_attention", "multi_head_attention_forward", "convolution", "script"),
}
_UNCOUNTED = {"bilinear", "conv_tbc", "autograd_grad"}


def macs_of(name: str, call: Call, result: Any, *, has_weights: bool) -> int | None:
    """Return the MACs of the call for the whole batch, or None if they are unknown."""
    try:
        if name in _CONVOLUTIONS:
            cells = _argument(call, 0, "input") if "transpose" in name else result
            return int(cells.numel() * prod(_argument(call, 1, "weight").shape[1:]))
        if name in MATRIX_PRODUCTS:
            left = call.args[1] if "add" in name else _argument(call, 0, "input")
            return int(result.numel() * left.shape[-1])
        if name.removesuffix("_cell") in RECURRENT:  # each step goes through each matrix
            matrices = (each for each in tensors_in(call.args[2:]) if each.dim() == 2)
            return prod(call.args[0].shape[:-1]) * sum(map(torch.numel, matrices))
        if name == "multi_head_attention_forward" and call.kwargs.get("static_k") is None:
            query, key, value, features, _, _, _, bias_k, _, adds_zeros, *_ = call.args
            keys = len(key) + (bias_k is not None) + adds_zeros
            projected = 2 * query.numel() + key.numel() + value.numel()
            return int(projected * features + 2 * query.numel() * keys)
        if name in _COMPOSITE:
            from torch.utils.flop_counter import FlopCounterMode

            with FlopCounterMode(display=False) as counter:
                # Whole numbers may be sizes or lengths, so they keep their values.
                call.changed(lambda each: on_meta(each) if each.is_floating_point() else each).run()
            return int(counter.get_total_flops()) // 2
    except Exception:
        return None
    has_weights |= any(isinstance(each, torch.ScriptObject) for each in call.args)  # quantized
    return None if name in _UNCOUNTED or (has_weights and call.is_from_extension) else 0


def _argument(call: Call, position: int, name: str) -> Any:
    return call.args[position] if position < len(call.args) else call.kwargs[name]


def _argument_text(graph: Graph, value: Any) -> str:
    """Return enough of an argument for `diff` to tell it from another."""
    if isinstance(value, Traced):
        return f"x@{value.batching.at}" if value.batching.at else "x"
    if isinstance(value, torch.Tensor):
        return _constant_text(graph, value)
    if isinstance(value, list | tuple):
        return f"[{', '.join(_argument_text(graph, item) for item in value)}]"
    if isinstance(value, slice):
        ends = value.start, value.stop, value.step
        return ":".join("" if end is None else _argument_text(graph, end) for end in ends)
    if follows_batch(value):
        return f"batch*{value / graph.plan.batch:g}"
    is_plain = isinstance(value, Number | str | torch.dtype | None) or value is ...
    return repr(value).replace("$", "_") if is_plain else type(value).__name__


def _constant_text(graph: Graph, tensor: torch.Tensor) -> str:
    weights, shape = graph.weights, format_shape(tensor.shape)
    if weights.owns(tensor):
        if id(tensor) in weights.read:  # tied: say to which, by how far back it was first used
            return f"weights-{len(weights.read) - weights.read[id(tensor)]}({shape})"
        weights.read[id(tensor)] = len(weights.read)
        return f"weights({shape})"
    if derived := weights.derivation(tensor):
        return derived.recipe
    if tensor.is_meta or tensor.layout != torch.strided:
        graph.note_unwritten("uses fixed numbers that could not be read")
        return f"fixed({shape})"
    if tensor.numel() == 1:
        return repr(tensor.item())
    cells = tensor.detach().cpu().resolve_conj().reshape(-1).contiguous().view(torch.uint8)
    return f"fixed({shape} {zlib.crc32(cells.numpy().data):08x})"


def _arguments_text(graph: Graph, args: Sequence[Any], kwargs: dict[str, Any]) -> str:
    keys = sorted(kwargs.keys() - {"device"})
    named = (f"{key}={_argument_text(graph, kwargs[key])}" for key in keys)
    text = ", ".join([*(_argument_text(graph, each) for each in args), *named])
    return text if len(text) <= _LONGEST_RECIPE else f"{text[:80]}… {zlib.crc32(text.encode()):08x}"


def _sources(graph: Graph, values: object) -> list[Derived]:
    return [each for tensor in tensors_in(values) if (each := graph.weights.derivation(tensor))]


def _merged(sources: Sequence[Derived]) -> Derived:
    """Return all the parameters and products that these constants were made from."""
    parameters = {id(each): each for source in sources for each in source.parameters}
    products = {step: macs for source in sources for step, macs in source.products.items()}
    return Derived(tuple(parameters.values()), "", products)


def derived(graph: Graph, name: str, call: Call, result: Any) -> Derived | None:
    """Describe the result of a call on weights and constants, unless it is fixed numbers."""
    sources, macs = _sources(graph, call), macs_of(name, call, result, has_weights=False)
    if not (sources or macs or name in DRAWS):
        return None
    made = _merged(sources)
    if macs:
        made.products[object()] = macs
    made.recipe = f"{name}({_arguments_text(graph, call.args, call.kwargs)})"
    return made


def custom_row(
    graph: Graph,
    name: str,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    result: tuple[tuple[int, ...], Batching],
    macs: int | None = 0,
    *,
    is_cellwise: bool = False,
    reads_sizes: bool = True,
) -> Traced:
    """Add a `custom` row. `result` has one sample's axes, and `macs` are for one sample.

    The row counts the parameters and products behind its constants, unless an earlier row does.
    """
    weights, (axes, batching) = graph.weights, result
    inputs = tuple(each.row for each in tensors_in((args, kwargs), Traced))
    behind = _merged(_sources(graph, (args, kwargs)))
    own = [each for each in behind.parameters if not weights.owner(each)]
    steps = behind.products.keys() - weights.counted_products
    weights.counted_products |= steps
    if macs is not None:
        macs += sum(behind.products[step] for step in steps)
    names = {id(each): weights.name(each, graph.calls[-1]) for each in own}
    trainable = [each for each in own if each.requires_grad]
    keys = custom_keys(
        name,
        [Shape(row.axes) for row in inputs],
        [*map(int, axes)],
        arguments=_arguments_text(graph, args, kwargs),
        params=sum(each.numel() for each in own),
        biases=sum(each.numel() for each in trainable if names[id(each)].endswith("bias")),
        frozen=sum(each.numel() for each in own if not each.requires_grad),
        macs=macs,
        cellwise=is_cellwise or None,
    )
    row = graph.append("custom", keys, inputs, tuple(keys["shape"]))
    row.is_kept, row.weights_key = bool(own) or macs != 0, bool(own)
    if own:
        keys["dtype"] = dtype_name(max(own, key=torch.numel).dtype)
    weights.count(row, own)
    graph.reads_sizes |= reads_sizes
    return Traced(row, axes, batching)


@cache
def dtype_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    return name.partition("_")[0]  # the kinds of float8 are all as large


def batching_of(shape: Sequence[int], operands: Sequence[Traced], size: int) -> Batching | None:
    """Return where the samples lie in the result of an unknown call, if its shape tells."""
    if not shape:
        return None
    multiples = [at for at, length in enumerate(shape) if length and length % size == 0]
    most = max((sum(n % size == 0 for n in each.sizes) for each in operands), default=1)
    for each in operands:
        sizes, at = each.sizes, each.batching.at
        if size > 1 and len(multiples) > most:
            return None  # every sample has met every other
        if each.batching.size == size and sizes:
            equal = [other for other in multiples if shape[other] == sizes[at]]
            from_the_end = at + len(shape) - len(sizes)
            near = [other for other in (at, from_the_end) if other in equal]
            if found := near if size == 1 else near or equal:
                return each.batching._replace(at=found[0])
    exact = [at for at in multiples if shape[at] == size and size > 1]
    return next((Batching(size).along(at, shape[at]) for at in exact or multiples), None)
