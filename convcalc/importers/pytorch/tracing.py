"""Running `forward` on stand-ins, and translating each operation as it is called."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import instancenorm
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.overrides import TorchFunctionMode

from convcalc.importers.pytorch import norms, selecting, spatial  # noqa: F401  (they register)
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.meta_device import is_in_place
from convcalc.importers.pytorch.reducing import MERGES
from convcalc.importers.pytorch.translations import TRANSLATIONS, spread
from convcalc.importers.pytorch.values import BATCH, ModuleCall, Recorded, Stack, Traced, tensors_in
from convcalc.importers.scripts.failures import Refusal, Unsupported
from convcalc.importers.scripts.patching import patched

# These read no values, so they make no row and do not use a parameter.
_FACTS = {
    *("shape", "size", "dim", "ndim", "numel", "len", "stride", "dtype", "device", "layout"),
    *("requires_grad", "grad", "grad_fn", "element_size", "get_device", "hash", "repr", "format"),
    *("register_hook", "retain_grad", "names", "_version", "_base"),
}
_VALUES = {"bool", "item", "int", "index", "tolist", "numpy", "array"}
# These take only the type, device or shape of their second tensor.
_LIKE_OTHER = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_FACTORIES = {"zeros", "ones", "empty", "full", "rand", "randn"}
_NUMPY_KEYS = {"axis": "dim", "keepdims": "keepdim"}


def _name_of(func: Callable[..., Any]) -> str:
    """One name for a function, its method, its operator and its form in place."""
    name = func.__name__
    if name in ("__get__", "__set__"):
        attribute: str = func.__self__.__name__  # type: ignore[attr-defined]
        return attribute if name == "__get__" or attribute in _FACTS else f"{attribute} = …"
    if name.startswith("__i") and is_in_place(name):
        return name[3:-2]
    return name.strip("_")


class Tracer(TorchFunctionMode):
    def __init__(self, graph: Graph) -> None:
        super().__init__()
        self.graph = graph
        self._overwritten: dict[int, object] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = _name_of(func), kwargs or {}
        is_fact = name in _FACTS and not is_in_place(func.__name__)
        if is_fact or name.startswith("is_") or (name == "type" and len(args) == 1):
            return func(*args, **kwargs)
        operands = list(tensors_in((args, kwargs)))
        if any(id(each) in self._overwritten for each in operands):
            raise Unsupported("a tensor that a layer's output was written into")
        if name.startswith("new_") and name[4:] in _FACTORIES:
            func, name, args, operands = getattr(torch, name[4:]), name[4:], args[1:], []
        if name in _FACTORIES and BATCH in spread(args[:1]):
            kwargs = {**kwargs, "device": "meta"}
        if name in _LIKE_OTHER and not isinstance(args[0], Traced):
            if name in ("to", "type_as"):
                return args[0]
            return self._compute(getattr(torch.Tensor, name[:-3]), [args[0], args[1].shape], {})
        if any(isinstance(each, Traced) for each in operands):
            return self._translate(func, name, args, kwargs)
        return self._compute(func, args, kwargs)

    def _compute(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """An operation on weights and constants alone is done for real."""
        operands = list(tensors_in((args, kwargs)))
        is_change = is_in_place(func.__name__) or func.__name__ == "__set__"
        if any(each.is_meta for each in operands) and not is_change:
            args = [_on_meta(each) for each in args]
        result = func(*args, **kwargs)
        if not func.__name__.endswith("_like") and func.__name__ != "__set__":
            changed = args[0] if func.__name__ == "__setitem__" else result
            self.graph.weights.note(operands, tensors_in(changed))
        return result

    def _translate(
        self, func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        if name in _VALUES or func.__name__ == "__float__":
            raise Unsupported("code that depends on a tensor's values")
        if name not in MERGES and any(
            isinstance(each, Stack) for each in tensors_in((args, kwargs))
        ):
            raise Unsupported(f"`{name}` of outputs that are stacked in front of the batch axis")
        if name not in TRANSLATIONS:
            what = "assignment to part of a tensor" if name == "setitem" else f"`{name}`"
            raise Unsupported(what)
        translation = TRANSLATIONS[name]
        given = {
            _NUMPY_KEYS.get(key, key): value
            for key, value in kwargs.items()
            if value is not None or key not in ("out", "rounding_mode")
        }
        try:
            result = translation(self.graph, *args, **given)
        except TypeError:
            try:
                inspect.signature(translation).bind(self.graph, *args, **given)
            except TypeError as error:
                raise Unsupported(f"`{name}` with these arguments ({error})") from None
            raise
        target = args[0] if args else None
        if isinstance(target, Traced) and (is_in_place(func.__name__) or given.get("inplace")):
            # Done to a slice, it counts even if only the whole is read afterwards.
            result.row.is_kept |= target.row.kind == "slice"
            target.row, target.axes = result.row, result.axes
            return target
        if is_in_place(func.__name__):
            # `total = torch.zeros(...)`, then `total += x`: the tensor itself cannot become a row.
            self._overwritten[id(target)] = target
        return result


def _on_meta(value: Any) -> Any:
    is_real = isinstance(value, torch.Tensor) and not value.is_meta and value.dim() > 0
    return value.to("meta") if is_real and value.is_floating_point() else value


def _instance_norm(module: Any, input: torch.Tensor) -> Any:
    """Without the module's own check of the channels, so that the engine makes it."""
    module._check_input_dim(input)
    return module._apply_instance_norm(input)


@contextmanager
def _following_calls(model: nn.Module, graph: Graph) -> Iterator[None]:
    paths = {id(module): path for path, module in model.named_modules() if path}

    def enter(module: nn.Module, args: Any) -> None:
        if isinstance(module, torch.jit.ScriptModule):
            raise Unsupported("a TorchScript module", "name the model as it is before scripting")
        if id(module) in paths:
            graph.calls.append(ModuleCall(paths[id(module)], module))

    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if id(module) in paths:
            while graph.calls.pop().module is not module:
                pass  # an inner module raised, and the model went on

    with register_module_forward_pre_hook(enter), register_module_forward_hook(leave):
        yield


def trace(model: nn.Module, graph: Graph, inputs: Sequence[Traced]) -> list[Recorded]:
    """Adds the model's rows to `graph`, and gives those that it returns."""
    with (
        torch.no_grad(),
        _following_calls(model, graph),
        patched(instancenorm._InstanceNorm, "forward", _instance_norm),
        Tracer(graph),
    ):
        result = model(*inputs)
    outputs = [each.row for each in tensors_in(result) if isinstance(each, Traced)]
    if not outputs:
        message = f"`forward` returns {type(result).__name__}, with nothing made from the input"
        raise Refusal("model-error", message, "end it with `return` and the output")
    return list(dict.fromkeys(outputs))
