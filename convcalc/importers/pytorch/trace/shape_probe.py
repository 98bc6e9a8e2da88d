"""Asking PyTorch whether a call runs, and for the shape, type and strides of its result.

The meta device answers without computing, but its first use takes a second, and it checks less
than the CPU does. So a call that became a layer is tried on the CPU on a batch of no samples, and
any other call in miniature, or on zeros if it is small.
"""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from functools import partial
from itertools import zip_longest
from math import prod
from typing import Any

import torch

from convcalc.importers.pytorch import calls
from convcalc.importers.pytorch.calls import Call, OpInfo, OpKind, on_meta, tensors_in, with_tensors
from convcalc.importers.pytorch.graph.custom_rows import MATRIX_PRODUCTS
from convcalc.importers.pytorch.graph.values import NeedsValues, Traced
from convcalc.importers.pytorch.trace.operands import Operands

Tensors = list[torch.Tensor]

_SMALL, _MOST_CELLS = 2**20, 2**28
# The size of their result depends on values.
_DATA_DEPENDENT = {
    *("nonzero", "argwhere", "masked_select", "unique", "unique_consecutive", "bincount"),
    *("pack_padded_sequence", "pad_packed_sequence"),
}
# Like cellwise calls, these only ask which sizes of their operands are equal.
_SIZELESS = {
    *("scaled_dot_product_attention", "normalize", "mean", "sum", "var", "std", "cumsum"),
    *("flip", "argmax", "argmin", "amin", "prod", "logsumexp", "any", "all", "tril", "triu"),
    *("rand_like", "randn_like", *MATRIX_PRODUCTS),
}
_GROWING = {
    *("one_hot", "repeat", "tile", "repeat_interleave", "interpolate"),
    *("outer", "kron", "cdist"),
}


def _probe_few_samples(
    operation: OpInfo, operands: Operands, made: Traced, is_broken: bool
) -> torch.dtype | None:
    """Return the result's type if PyTorch gives the shape of `made`. Raise what PyTorch does."""
    call, traced, stand_ins = operands.call, operands.traced, {}
    dtypes = {id(each): each.dtype for each in operands.tensors}
    for tensor in operands.tensors:
        if id(tensor) in traced:
            continue
        if tensor.numel() > _MOST_CELLS:
            return None
        if tensor.dim() == 0 and not tensor.is_meta:
            stand_ins[id(tensor)] = tensor.cpu().clone()
        else:
            stand_ins[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype)

    def tried(samples: int) -> torch.dtype | None:
        new = torch.zeros if samples else torch.empty
        for key, each in traced.items():
            stand_ins[key] = new(each.batching.full(each.axes, samples), dtype=dtypes[key])
        result = Call(call.func, *operands.replaced(stand_ins)).run()
        expected = made.batching.full(made.axes, samples)
        is_same = isinstance(result, torch.Tensor) and result.shape == expected
        return result.dtype if is_same else None

    # With no samples, PyTorch leaves out some of its checks, and refuses some calls.
    if not is_broken and len({*dtypes.values()}) == 1:
        with suppress(Exception):
            if answer := tried(0):
                return answer
    if max(prod(each.axes) for each in (made, *traced.values())) > _MOST_CELLS:
        return None
    return tried(min(made.batching.size, 2))


def probe_full_size(operation: OpInfo, call: Call, traced: Container[int] = ()) -> Any:
    """Return stand-ins for the result, or raise NeedsValues or what PyTorch does."""
    name, tensors = operation.name, tensors_in(call)

    def is_known(tensor: torch.Tensor) -> bool:
        return id(tensor) not in traced and not tensor.is_meta

    if name in _DATA_DEPENDENT or _selects_by_value(name, call, is_known):
        raise NeedsValues
    is_sizeless = operation.kind is OpKind.CELLWISE or name in _SIZELESS
    if is_sizeless and not call.kwargs.get("enable_gqa"):
        with suppress(Exception):  # a refusal is to quote the true sizes
            return _probe_miniature(call, tensors)

    def for_cpu(tensor: torch.Tensor) -> torch.Tensor:
        if is_known(tensor):
            return tensor.detach().cpu().clone()
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).zero_()

    def for_meta(tensor: torch.Tensor) -> torch.Tensor:
        is_index = name in ("getitem", "setitem") and not tensor.is_floating_point()
        is_read = is_known(tensor) and (is_index or not tensor.dim())
        return tensor.cpu().clone() if is_read else on_meta(tensor)

    cells = sum(each.numel() for each in tensors)
    # Only its meta rule tells whether an extension's operation depends on values.
    is_small = cells <= _SMALL and not (_may_grow(name, tensors) or call.is_from_extension)
    first, second = (for_cpu, for_meta) if is_small else (for_meta, for_cpu)
    try:
        result = call.changed(first).run()
    except Exception as error:
        if cells > _MOST_CELLS:
            raise
        try:
            call.changed(second).run()
        except Exception as other:
            raise (error if is_small else other) from None
        raise NeedsValues from None
    if result is not None and not tensors_in(result):
        raise NeedsValues
    return with_tensors(result, on_meta)


def _probe_miniature(call: Call, tensors: Tensors) -> torch.Tensor:
    """Probe the call with a small number in the place of each size."""
    sizes = sorted({0, 1}.union(*[each.shape for each in tensors]))

    def miniature(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 1 and not tensor.is_meta:  # it may name an axis
            return tensor.detach().cpu().clone()
        shape = [*map(sizes.index, tensor.shape)]
        steps = sorted({0, 1, *tensor.stride()})  # the order of the axes in memory is kept too
        strides = [step and len(sizes) ** (steps.index(step) - 1) for step in tensor.stride()]
        return torch.empty_strided(shape, strides, dtype=tensor.dtype).zero_()

    result = call.changed(miniature).run()
    return _laid_out_like(result, [sizes[number] for number in result.shape], result.dtype)


def _laid_out_like(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
    return torch.empty_permuted(shape, order, dtype=dtype, device="meta")


def _may_grow(name: str, tensors: Sequence[torch.Tensor]) -> bool:
    """Return whether small operands can give a large result."""
    by_axis = zip_longest(*(each.shape[::-1] for each in tensors), fillvalue=1)
    return name in _GROWING or prod(map(max, by_axis)) > 16 * _SMALL


def _selects_by_value(name: str, call: Call, is_known: Callable[[torch.Tensor], bool]) -> bool:
    others = [each for each in tensors_in((call.args[1:], call.kwargs)) if not is_known(each)]
    match name:
        case "getitem":
            is_mask = any(each.dtype in (torch.bool, torch.uint8) for each in others)
            index = call.args[1] if isinstance(call.args[1], tuple) else call.args[1:]
            ends = [(part.start, part.stop) for part in index if isinstance(part, slice)]
            return is_mask or not all(map(is_known, tensors_in(ends)))
        case "where" | "one_hot":
            return len(call.args) + len(call.kwargs) == 1
    # As a size or a count, such as `k` of `topk`.
    return any(
        not each.is_floating_point() and (name == "repeat_interleave" or not each.dim())
        for each in others
    )


def stand_in_result(operation: OpInfo, operands: Operands, made: Any, *, is_broken: bool) -> Any:
    """Return stand-ins with the strides of the real result, on which `view` depends."""
    kind, call, tensors, traced = operation.kind, operands.call, operands.tensors, operands.traced
    if operation.gives_view(call):
        return call.func(*call.args, **call.kwargs)
    if isinstance(made, Traced) and kind is not OpKind.SEQUENCE:
        is_layout_known = kind is not OpKind.OTHER or all(map(torch.Tensor.is_contiguous, tensors))
        if is_layout_known and (dtype := _probe_few_samples(operation, operands, made, is_broken)):
            if "dropout" in operation.name and not call.is_training:
                return call.args[0]
            return new_stand_in(operation, tensors, made.sizes, dtype)
    if operation.name in calls.RECURRENT:
        with suppress(Exception):
            return _probe_recurrent(call)
    if operation.name == "multi_head_attention_forward" and not is_broken:
        with suppress(Exception):
            return _probe_attention(operands)
    return probe_full_size(operation, call, traced)


def _probe_recurrent(call: Call) -> tuple[torch.Tensor, ...]:
    """Probe one step of no samples, as the meta device takes milliseconds for every step."""
    input, order = call.args[0], (1, 0, 2) if call.args[-1] else (0, 1, 2)  # `batch_first`
    steps, batch, features = input.permute(order).shape

    def shortened(tensor: torch.Tensor) -> torch.Tensor:
        if tensor is input:
            return torch.empty(min(steps, 1), 0, features, dtype=tensor.dtype).permute(order)
        shape = [*tensor.shape]
        if shape[2:]:  # a state
            shape[1] -= batch
        return torch.empty(shape, dtype=tensor.dtype)

    output, *states = call.changed(shortened).run()
    new = partial(torch.empty, dtype=output.dtype, device="meta")
    finals = (new(len(each), batch, each.shape[2]) for each in states)
    return new(steps, batch, output.shape[2]).permute(order), *finals


def _probe_attention(operands: Operands) -> Any:
    """Probe attention on no samples, which must lie on its batch axis. Its outputs are contiguous."""
    call, traced = operands.call, operands.traced
    query, key, value, *_ = call.args

    def without_samples(tensor: torch.Tensor) -> torch.Tensor:
        x = traced.get(id(tensor))
        return torch.empty(x.batching.full(x.axes, 0) if x else tensor.shape, dtype=tensor.dtype)

    def stand_in(result: torch.Tensor) -> torch.Tensor:
        shape = [size or query.shape[1] for size in result.shape]
        return torch.empty(shape, dtype=result.dtype, device="meta")

    # With no samples, any multiple of the batch would fit any other.
    places = {(each.dim(), traced[id(each)].batching[1:]) for each in (query, key, value)}
    if places != {(3, (1, 0))} or id(call.kwargs.get("attn_mask")) in traced:
        raise ValueError
    return with_tensors(call.changed(without_samples).run(), stand_in)


def new_stand_in(
    operation: OpInfo, tensors: Tensors, shape: tuple[int, ...], dtype: torch.dtype
) -> torch.Tensor:
    """Return the stand-in for a layer's result, which lies in memory as PyTorch would lay it."""
    is_usual = all(map(torch.Tensor.is_contiguous, tensors))
    if is_usual or (like := _layout_source(operation, tensors, shape)) is None:
        return torch.empty(shape, dtype=dtype, device="meta")
    return _laid_out_like(like, shape, dtype)


def _layout_source(
    operation: OpInfo, tensors: Tensors, shape: tuple[int, ...]
) -> torch.Tensor | None:
    """Return the operand whose order in memory the result takes, if it is not the usual one."""
    if operation.kind is OpKind.CELLWISE:
        return next((each for each in tensors if each.shape == shape and all(each.stride())), None)
    last = [each for each in tensors if each.dim() == len(shape) and _is_channels_last(each)]
    if operation.kind is not OpKind.IMAGE or ("cat" in operation.name and len(last) < len(tensors)):
        return None
    return last[0] if last else None


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.dim() not in (4, 5) or tensor.is_contiguous():
        return False
    order = [1, *range(tensor.dim() - 1, 1, -1), 0]
    strides = [tensor.stride(at) for at in order if tensor.shape[at] > 1]
    return strides == sorted(strides) and all(strides)
