"""Running the user's code so that weights cost no memory, no time and no download."""

import re
import sys
from collections.abc import Callable
from math import prod
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

from convcalc.importers.pytorch.calls import Call, is_in_place, tensors_in
from convcalc.importers.pytorch.ops import unpacked
from convcalc.importers.scripts.failures import Refusal
from convcalc.importers.scripts.places import callers, is_library
from convcalc.importers.scripts.run.guard import Guard
from convcalc.importers.scripts.run.patches import Around, Patches

_RESHAPING = {"squeeze_", "unsqueeze_", "t_", "transpose_", "resize_", "requires_grad_"}
_LAYERS = {"conv1d", "conv2d", "conv3d", "batch_norm"}
_READING = {"item", "tolist", "numpy", "nonzero", "argwhere", "unique", "masked_select"}
_READING |= {"__array__", "__bool__", "__int__", "__index__", "__float__"}
_NEW = re.compile("_like$|^new_")
_IS_MADE_UP = "_convcalc_is_made_up"
"""A tensor that comes from weights has this attribute. It is true if they had no values."""
# A smaller tensor costs little, and may hold numbers that the code goes on to read.
_MOST_REAL_CELLS = 256
_MOST_BUFFER_CELLS = 2**24


def _is_meta(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_meta


def _is_from_weights(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter) or _IS_MADE_UP in vars(tensor)


def _reads_values(name: str, args: Any) -> bool:
    """Return whether a call gives Python a tensor's values, or a size that depends on them."""
    if name == "__getitem__":
        return any(e.dtype == torch.bool and _is_from_weights(e) for e in tensors_in(args[1:]))
    return name in _READING or (name == "where" and not args[1:])


def _calling_file() -> str:
    files = (code.co_filename for code, _ in callers(sys._getframe(2)))
    return next((each for each in files if not each.endswith(("_tensor.py", "overrides.py"))), "")


def _with_values(tensor: torch.Tensor) -> torch.Tensor:
    """Give a meta tensor random values, as any will do for weights that start out random."""
    return torch.rand(tensor.shape).to(tensor.dtype) if tensor.is_meta else tensor


class MetaWeights(TorchFunctionMode):
    """Weights, which layers allocate with `torch.empty`, go to the meta device and stay there.
    Every other tensor is real, since models work out widths and rates with them."""

    def __init__(self, guard: Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Refuse to let the user's code decide anything by weights that are not the true ones."""
        weights = [*filter(_is_from_weights, tensors_in(args))]
        is_made_up = any(each.is_meta or vars(each).get(_IS_MADE_UP) for each in weights)
        if weights and _reads_values(func.__name__, args) and not is_library(_calling_file()):
            is_decision = is_made_up and not weights[-1].is_floating_point()
            if self._guard.skipped_weights or is_decision:
                self._guard.refuse_weights()
        result = self._call(func, args, kwargs or {})
        for each in tensors_in(result) if weights and not _NEW.search(func.__name__) else ():
            vars(each)[_IS_MADE_UP] = is_made_up
        return result

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        name = func.__name__
        first = args[0] if args else kwargs.get("tensor")
        if kwargs.get("device") is not None and str(kwargs["device"]) != "meta":
            kwargs = {**kwargs, "device": "cpu"}
        if func is torch.empty and prod(unpacked(args)) > _MOST_REAL_CELLS:
            return func(*args, **{**kwargs, "device": "meta"})
        if isinstance(first, torch.Tensor):
            if name == "backward":
                advice = "name the model's class, or a function that only builds the model"
                raise Refusal("model-error", "the model's code starts to train", advice)
            if name in ("to", "cpu", "cuda"):
                given = (*args[1:], *kwargs.values())
                dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
                return first.to(dtype) if dtype else first
            # Filling changes no shape, and on the meta device it would load PyTorch's compiler.
            if first.is_meta and is_in_place(name) and name not in _RESHAPING:
                return first
            if name == "__set__" and isinstance(args[1], torch.Tensor):
                return func(first, args[1].to("meta") if first.is_meta else _with_values(args[1]))
        # A model may measure itself on real zeros, and the meta device is slow to start on those.
        if name not in _LAYERS or _is_meta(first):
            try:
                return func(*args, **kwargs)
            except (RuntimeError, TypeError):
                if not any(map(_is_meta, tensors_in((args, kwargs)))):
                    raise
        return Call(func, args, kwargs).changed(_with_values).run()


def _no_weights(*args: Any, **kwargs: Any) -> dict[str, Any]:
    __import__("sys").audit("convcalc.weights")  # this runs among a library's globals
    return {}


class _UnknownKeys(list[str]):
    def __contains__(self, key: object) -> bool:
        Guard.refuse_weights()


def _comparing_keys(load: Callable[..., Any]) -> Callable[..., Any]:
    """Load nothing, but tell which keys differ, as code may freeze or replace layers by that."""

    def load_state_dict(module: Any, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
        sys.audit("convcalc.weights")
        if not state_dict:  # it was not downloaded
            return _IncompatibleKeys(_UnknownKeys(), _UnknownKeys())
        own = module.state_dict()
        missing = [key for key in own if key not in state_dict]
        return _IncompatibleKeys(missing, [key for key in state_dict if key not in own])

    return load_state_dict


def _with_real_buffers(register: Callable[..., None]) -> Callable[..., None]:
    """Keep small buffers off the meta device, as the code fills them with numbers that matter."""

    def register_buffer(module: Any, name: str, tensor: Any, *args: Any, **kwargs: Any) -> None:
        modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
        is_building = MetaWeights in map(type, modes)
        if is_building and _is_meta(tensor) and tensor.numel() <= _MOST_BUFFER_CELLS:
            tensor = torch.zeros(tensor.shape, dtype=tensor.dtype)
        register(module, name, tensor, *args, **kwargs)

    return register_buffer


def _eager_compile(compile: Callable[..., Any]) -> Callable[..., Any]:
    """Make `torch.compile` run eagerly, as loading its usual backend would start processes."""
    return lambda model=None, **options: compile(model, backend="eager")


WITHOUT_WEIGHTS: Patches = {
    "torch": {"compile": Around(_eager_compile)},
    "torch.hub": {"load_state_dict_from_url": _no_weights},
    "torch.nn.modules.module": {
        "Module.load_state_dict": Around(_comparing_keys),
        "Module.register_buffer": Around(_with_real_buffers),
    },
    "timm.models._builder": {"load_pretrained": _no_weights, "load_custom_pretrained": _no_weights},
}
"""With these, pretrained weights are neither fetched nor loaded."""
