"""Running the user's code so that weights cost no memory, no time and no download."""

import os
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from typing import Any, NoReturn

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from convcalc.importers.pytorch.failures import SCRIPT_ADVICE, Refusal

_ABSENT = object()
_AUGMENTED = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__"}
_RESHAPING = {"squeeze_", "unsqueeze_", "t_", "transpose_", "resize_"}


def is_in_place(name: str) -> bool:
    return name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))


class Weightless(TorchFunctionMode):
    """Weights, which layers allocate with `torch.empty`, go to the meta device and stay there.

    Every other tensor is real, since models work out widths and rates with them."""

    def __init__(self, *, on_meta: bool) -> None:
        super().__init__()
        self.on_meta = on_meta

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        first = args[0] if args else kwargs.get("tensor")
        if func is torch.empty and self.on_meta:
            return func(*args, **{**kwargs, "device": "meta"})
        if not isinstance(first, torch.Tensor):
            return func(*args, **kwargs)
        if name == "backward":
            raise Refusal("model-error", "the model's code starts to train", SCRIPT_ADVICE)
        if name in ("to", "cpu", "cuda"):
            given = (*args[1:], *kwargs.values())
            dtype = next((each for each in given if isinstance(each, torch.dtype)), None)
            return first.to(dtype) if dtype else first
        # Filling changes no shape, and on the meta device it would load PyTorch's compiler.
        if first.is_meta and is_in_place(name) and name not in {*_RESHAPING, "requires_grad_"}:
            return first
        return func(*args, **kwargs)


class Download(Refusal):
    def __init__(self) -> None:
        super().__init__(
            "download-refused",
            "the model's code opens a network connection, which convcalc never allows",
            "no figure depends on the weights or the data, so build the model without them",
        )


@contextmanager
def patched(owner: object, name: str, value: object) -> Iterator[None]:
    before = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)


def _no_weights(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {}


def _nothing_missing(*args: Any, **kwargs: Any) -> Any:
    return nn.modules.module._IncompatibleKeys([], [])


def _no_connection(*args: Any, **kwargs: Any) -> NoReturn:
    raise Download


@contextmanager
def _printing_to_stderr() -> Iterator[None]:
    """Python's prints, and those of any program that it starts."""
    ours = sys.stdout
    ours.flush()
    descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        ours.flush()
        os.dup2(descriptor, 1)
        os.close(descriptor)


@contextmanager
def sheltered(*, on_meta: bool) -> Iterator[None]:
    """Pretrained weights are neither fetched nor loaded, and prints stay out of our output."""
    loaders = [torch.hub.load_state_dict_from_url]
    if timm := sys.modules.get("timm.models._builder"):
        loaders += [timm.load_pretrained, timm.load_custom_pretrained]
    with ExitStack() as stack:
        for loader in loaders:
            # Libraries import these by name, so only a change of their code reaches every copy.
            stack.enter_context(patched(loader, "__code__", _no_weights.__code__))
        for manager in (
            patched(nn.Module, "load_state_dict", _nothing_missing),
            patched(torch, "save", _no_weights),  # it would replace real weights with empty ones
            patched(socket, "getaddrinfo", _no_connection),
            patched(socket.socket, "connect", _no_connection),
            patched(sys, "argv", sys.argv[:1]),
            _printing_to_stderr(),
            warnings.catch_warnings(action="ignore"),
            Weightless(on_meta=on_meta),
        ):
            stack.enter_context(manager)
        yield
