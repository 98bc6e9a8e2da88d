"""What replaces parts of PyTorch while a model is traced."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from functools import cache, partial, partialmethod
from inspect import getattr_static
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch._functorch.vmap import _process_batched_inputs
from torch.jit import ScriptFunction
from torch.nn import RNNBase
from torch.nn.modules.instancenorm import _InstanceNorm
from torch.utils import _pytree as pytree

from convcalc.importers.pytorch.calls import RECURRENT, Call
from convcalc.importers.pytorch.graph import Graph, Modules
from convcalc.importers.pytorch.graph.values import CallSite, ModuleCall
from convcalc.importers.pytorch.modules import new_places
from convcalc.importers.pytorch.trace.snapshot import Snapshot

FAILED_IN = "_convcalc_failed_in"
is_users = cache(new_places().is_users)


def site_of(frame: FrameType | None, outer: CallSite | None = None) -> CallSite | None:
    """Return the innermost call in the user's own code, or else in a library of models.

    The search ends at the call of the running module, whose site is `outer`.
    """
    found = None
    while frame and (code := frame.f_code).co_name != "_calling_module":
        if own := is_users(code.co_filename):
            return CallSite(True, code, frame.f_lasti)
        if own is not None and not found:
            found = CallSite(False, code, frame.f_lasti)
        frame = frame.f_back
    return outer if outer and outer.is_users else found or outer


def module_caller(
    modules: Modules, graph: Graph, call_script: Callable[..., Any], short_ways: Mapping[type, Any]
) -> Callable[..., Any]:
    """Return a replacement for `Module._call_impl` that keeps `graph.calls` up to date.

    `short_ways` has, for some classes, a function that may give a module's result without running it.
    """
    original: Callable[..., Any] = nn.Module._call_impl
    calls, uses, paths_of = graph.calls, Counter[str](), defaultdict(list)
    for path, module in modules[1:]:
        paths_of[id(module)].append(path)

    def path_from(caller: str, paths: list[str]) -> str:
        """Return a module's path. One that has several goes by the one inside its caller."""
        inside = f"{caller}." if caller else ""
        if len(paths) == 1 and paths[0].startswith(inside):
            return paths[0]
        own = [path for path in paths if path.startswith(inside)]
        if not own:
            return inside + paths[0].rpartition(".")[2]
        path = min(own, key=lambda path: (path.count("."), uses[path]))
        uses[path] += 1
        return path

    def _calling_module(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        caller = calls[-1]
        is_root = module is calls[0].module and len(calls) == 1
        site = None if is_root else site_of(sys._getframe(2), caller.site)
        paths = paths_of.get(id(module))
        # A module that is no part of the model, such as one made in `forward`, adds to its caller.
        call = ModuleCall(path_from(caller.path, paths), module) if paths else caller
        outer_site, call.site, count = call.site, site, len(graph.rows)
        calls.append(call)
        try:
            short_way = len(args) == 1 and not kwargs and short_ways.get(type(module))
            if short_way and (result := short_way(module, *args)) is not None:
                return result
            if isinstance(module, torch.jit.ScriptModule):
                return call_script(module.forward, args, kwargs, list(module.parameters()))
            return original(module, *args, **kwargs)
        except BaseException as error:
            vars(error).setdefault(FAILED_IN, call)
            raise
        finally:
            calls.pop()
            call.site = outer_site
            caller.has_inner_rows |= call is not caller and len(graph.rows) > count

    return _calling_module


class _InThisThread:
    """Stands in for an attribute of PyTorch's. Every other thread still gets the original."""

    def __init__(self, original: Any, replacement: Any) -> None:
        self._original, self._replacement, self._thread = original, replacement, get_ident()

    def _value(self) -> Any:
        return self._replacement if get_ident() == self._thread else self._original

    def __get__(self, instance: object, owner: type) -> Any:
        # A module that is imported meanwhile may keep what it finds on the class.
        is_ours = instance is not None and get_ident() == self._thread
        value = self._replacement if is_ours else self._original
        return value.__get__(instance, owner) if hasattr(value, "__get__") else value

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._value()(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value(), name)


def patch_pytorch(
    snapshot: Snapshot, call_module: Callable[..., Any], call_script: Callable[..., Any]
) -> None:
    """Replace what a TorchFunctionMode does not see, until the snapshot is restored."""
    norm, check, script = _InstanceNorm.forward, RNNBase.check_input, ScriptFunction.__call__
    patches: list[tuple[object, str, Any]] = [
        # Global hooks would do, but they make each call several times slower.
        (nn.Module, "_call_impl", call_module),
        (ScriptFunction, "__call__", lambda f, *a, **k: call_script(partial(script, f), a, k)),
        (_InstanceNorm, "forward", partialmethod(_unchecked_instance_norm, norm)),
        (RNNBase, "check_input", partialmethod(_unchecked_input_size, check)),
        (nn.DataParallel, "forward", _on_one_device),
        (nn.parallel.DistributedDataParallel, "forward", _on_one_device),
        (torch._functorch.apis, "vmap_impl", _vmap_as_loop),
        # Its checks would need values.
        (torch.distributions.Distribution, "_validate_args", False),
        # An old script's `Variable(x)` would give a tensor that we know nothing of.
        (type(torch.autograd.Variable), "__call__", lambda _, data, *a, **k: data),
    ]
    # Compiled code is run as it was written.
    if hasattr(compiler := sys.modules.get("torch._dynamo.eval_frame"), "_stance"):
        patches.append((compiler, "_stance", vars(compiler)["DynamoStance"]("force_eager")))
    elif compiler:  # before PyTorch 2.6
        patches.append((compiler, "set_eval_frame", lambda callback: None))
    for owner, name, replacement in patches:
        original = getattr_static(owner, name)
        snapshot.replace(owner, name, _InThisThread(original, replacement))


def _on_one_device(wrapper: Any, *args: Any, **kwargs: Any) -> Any:
    return wrapper.module(*args, **kwargs)


def adapted(graph: Graph, call: Call) -> Call:
    """Return the call as it can run here, without any move to another device."""
    name, (func, args, kwargs) = graph.operation, call
    if name in RECURRENT:
        return call._replace(func=partial(_with_input_size_checked, func))
    if name == "pack_padded_sequence" and graph.has_made_up_input and not args[1].all():
        # Made-up ids and lengths are zeros, which would make every sequence empty.
        padded, lengths, batch_first = args
        full = torch.full(lengths.shape, padded.shape[1 if batch_first else 0])
        return call._replace(args=(padded, full, batch_first))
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


def zero_gradients(outputs: Any, inputs: Any) -> tuple[torch.Tensor, ...]:
    """Return zeros in place of gradients, since stand-ins have no history to differentiate."""
    return tuple(map(torch.zeros_like, inputs))


def _vmap_as_loop(func: Any, in_dims: Any, out_dims: Any, *given: Any, **kwargs: Any) -> Any:
    """Run `torch.vmap` as a loop, since the real one would hide which tensor is which."""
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


def _unchecked_input_size(module: Any, check: Callable[..., None], *args: Any) -> None:
    """Skip a recurrent module's own check of the features, so that the engine makes it."""
    try:
        check(module, *args)
    except RuntimeError as error:
        if "input_size" not in str(error):
            raise


def _with_input_size_checked(kernel: Callable[..., Any], input: torch.Tensor, *args: Any) -> Any:
    """Make that check just before the kernel runs, which relies on it."""
    weights = next(each for each in reversed(args) if isinstance(each, list))
    if (size := input.shape[-1]) != (expected := weights[0].shape[1]):
        raise RuntimeError(f"its input_size is {expected}, but it receives {size} features")
    return kernel(input, *args)


def _unchecked_instance_norm(module: Any, original: Callable[..., Any], input: torch.Tensor) -> Any:
    """Skip the module's own check of the channels, so that the engine makes it."""
    if input.dim() == module._get_no_batch_dim() + 1:
        return module._apply_instance_norm(input)
    return original(module, input)
