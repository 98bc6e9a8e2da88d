"""What is run in place of the calls that cannot work on stand-ins as they were written."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.vmap import _process_batched_inputs
from torch.utils import _pytree as pytree

from convcalc.importers.pytorch.asking import Call


def on_this_device(name: str, call: Call) -> Call:
    """The call, without any move to another device."""
    func, args, kwargs = call
    if name in ("to", "cpu", "cuda", "type_as") or (name == "type" and (args[1:] or kwargs)):
        given = (*args[1:], *kwargs.values())
        if name == "type":
            kind = getattr(torch, str(getattr(given[0], "__name__", given[0])).rpartition(".")[2])
            given = (kind,)
        dtypes = (getattr(each, "dtype", each) for each in given)
        dtype = next((each for each in dtypes if isinstance(each, torch.dtype)), args[0].dtype)
        layout = {key: kwargs[key] for key in kwargs.keys() & {"memory_format", "copy"}}
        return Call(torch.Tensor.to, (args[0], dtype), layout)
    if name.startswith("new") or kwargs.get("device") is not None:
        return Call(func, args, {**kwargs, "device": "cpu"})
    return call


def like_gradients(outputs: Any, inputs: Any) -> tuple[torch.Tensor, ...]:
    """Stand-ins have no history to differentiate, and a gradient has its input's shape."""
    return tuple(map(torch.zeros_like, inputs))


def at_full_length(call: Call) -> Call:
    """Made-up ids and lengths are zeros, which would make every sequence empty."""
    padded, lengths, batch_first = call.args
    if lengths.all():
        return call
    full = torch.full(lengths.shape, padded.shape[1 if batch_first else 0])
    return call._replace(args=(padded, full, batch_first))


def looped(func: Any, in_dims: Any, out_dims: Any, *given: Any, **kwargs: Any) -> Any:
    """`torch.vmap` as the loop that it stands for, since it would hide which tensor is which."""
    _randomness, _chunk_size, *args = given
    count, dims, leaves, layout = _process_batched_inputs(in_dims, tuple(args), func)

    def one(at: int) -> Any:
        pairs = zip(leaves, dims, strict=True)
        cut = [leaf if dim is None else leaf.select(dim, at) for leaf, dim in pairs]
        return func(*pytree.tree_unflatten(cut, layout), **kwargs)

    results = [pytree.tree_flatten(one(at)) for at in range(count)]
    form = results[0][1]
    if form.is_leaf() and isinstance(out_dims, tuple):
        [out_dims] = out_dims
    axes = pytree._broadcast_to_and_flatten(out_dims, form) or []
    columns = zip(axes, *(parts for parts, _ in results), strict=True)
    joined = [parts[0] if axis is None else torch.stack(parts, axis) for axis, *parts in columns]
    return pytree.tree_unflatten(joined, form)


def unchecked_input_size(check: Callable[..., None], *args: Any) -> None:
    """Without a recurrent module's own check of the features, so that the engine makes it."""
    try:
        check(*args)
    except RuntimeError as error:
        if "input_size" not in str(error):
            raise


def with_input_size_checked(call: Call) -> Call:
    """The kernels of recurrent layers rely on that check, and crash without it."""

    def checked(input: torch.Tensor, *args: Any) -> Any:
        weights = next(each for each in reversed(args) if isinstance(each, list))
        if (size := input.shape[-1]) != (expected := weights[0].shape[1]):
            raise RuntimeError(f"its input_size is {expected}, but it receives {size} features")
        return call.func(input, *args)

    return call._replace(func=checked)


def unchecked_instance_norm(original: Callable[..., Any], module: Any, input: torch.Tensor) -> Any:
    """Without the module's own check of the channels, so that the engine makes it."""
    if input.dim() == module._get_no_batch_dim() + 1:
        return module._apply_instance_norm(input)
    return original(module, input)
