"""What is known of a module apart from its calls: how it was made, and what it wraps."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from convcalc.diagnostics import UsageError
from convcalc.importers.pytorch.inputs import forward_parameters
from convcalc.importers.scripts.places import Places

Built = tuple[nn.Module, Mapping[str, Any]]
"""A model, and the arguments for its `forward` that are no inputs."""
Build = Callable[[Mapping[str, Any]], Built]
WROTE_STRIDE = "_convcalc_wrote_stride"
_WRAPPERS = ("OptimizedModule", "DataParallel", "DistributedDataParallel")


def stride_was_written(pool: nn.Module) -> bool:
    """Return whether a pool was given a stride. PyTorch fills in the kernel, and so cannot tell."""
    return bool(vars(pool).get(WROTE_STRIDE, True))


def new_places() -> Places:
    return Places(Path(torch.__file__).parent)


def unwrapped(model: nn.Module, name: str, args: Mapping[str, Any]) -> Built:
    """Return the model without its wrappers, and `args`, which its `forward` must take."""
    while _is_wrapper(type(model)):
        model = next(model.children())
    if unknown := args and args.keys() - forward_parameters(model.forward).keys():
        raise UsageError(
            f"neither making `{name}` nor its `forward` takes an argument {min(unknown)!r}"
        )
    return model, args


def _is_wrapper(kind: type) -> bool:
    """Return whether the class only wraps a model. To call Ultralytics' `YOLO` is to predict."""
    is_yolo = any(base.__module__ == "ultralytics.engine.model" for base in kind.__mro__)
    return is_yolo or kind.__name__ in _WRAPPERS
