"""The tensors that the model gets back. They lie in memory as real ones would, since `view` minds."""

from typing import Any

import torch

from convcalc.importers.pytorch import asking
from convcalc.importers.pytorch.asking import META, Call
from convcalc.importers.pytorch.kinds import Kind, Operation, is_view
from convcalc.importers.pytorch.nested import tensors_in
from convcalc.importers.pytorch.values import Traced


def stand_in_result(
    operation: Operation,
    call: Call,
    tensors: list[torch.Tensor],
    traced: dict[int, Traced],
    made: Any,
    *,
    is_doubted: bool,
) -> Any:
    """What the call gives, without values. `made` is what it became as layers. Raises what PyTorch does."""
    kind = operation.kind
    if is_view(operation, call):
        return call.func(*call.args, **call.kwargs)
    if isinstance(made, Traced) and kind is not Kind.SEQUENCE:
        loose = [each for each in tensors if not each.is_contiguous()]
        if (not loose or kind is not Kind.OTHER) and (
            dtype := asking.on_few_samples(call, traced, made, is_doubted=is_doubted)
        ):
            if "dropout" in operation.name and not _is_training(call):
                return call.args[0]
            like = _lies_like(operation, call, made.sizes) if loose else None
            if like is None:
                return torch.empty(made.sizes, dtype=dtype, device=META)
            order = sorted(range(like.dim()), key=like.stride().__getitem__, reverse=True)
            return torch.empty_permuted(made.sizes, order, dtype=dtype, device=META)
    return asking.in_full(
        operation.name, call, lambda tensor: id(tensor) not in traced and not tensor.is_meta
    )


def _is_training(call: Call) -> bool:
    return bool(call.kwargs.get("training", call.kwargs.get("train", call.args[2:] != (False,))))


def _lies_like(operation: Operation, call: Call, shape: tuple[int, ...]) -> torch.Tensor | None:
    """The operand that the result's order in memory follows, if that is not the usual order."""
    tensors = tensors_in(call.args)
    if operation.kind is Kind.CELLWISE:
        return next((each for each in tensors if each.shape == shape and all(each.stride())), None)
    last = [each for each in tensors if each.dim() == len(shape) and _is_channels_last(each)]
    if operation.kind is not Kind.IMAGE or ("cat" in operation.name and len(last) < len(tensors)):
        return None
    return last[0] if last else None


def _is_channels_last(tensor: torch.Tensor) -> bool:
    if tensor.dim() not in (4, 5) or tensor.is_contiguous():
        return False
    order = [1, *range(tensor.dim() - 1, 1, -1), 0]
    strides = [tensor.stride(at) for at in order if tensor.shape[at] > 1]
    return strides == sorted(strides) and all(strides)
