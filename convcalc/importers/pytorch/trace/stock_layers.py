"""A short way for the commonest layers of torch.nn, which make most of a model's calls.

Such a module only passes its attributes to one function. So its row can be added without running
its `forward`, if nothing has been hooked or patched. Anything unusual goes the tracer's long way.
"""

from contextlib import suppress
from inspect import isbuiltin
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode

from convcalc.importers.pytorch.calls import OpKind, op_info
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import Traced
from convcalc.importers.pytorch.ops import TRANSLATIONS
from convcalc.importers.pytorch.trace.recipes import RECIPES, remember
from convcalc.importers.pytorch.trace.shape_probe import new_stand_in
from convcalc.importers.pytorch.trace.tracer import Tracer

_CONV = "weight bias stride padding dilation groups"
_NORM = "running_mean running_var weight bias training momentum eps"
# Each class's function, and the attributes that it passes after the input.
_CALLS: dict[type, str] = {
    nn.Conv1d: f"conv1d {_CONV}",
    nn.Conv2d: f"conv2d {_CONV}",
    nn.Linear: "linear weight bias",
    nn.BatchNorm1d: f"batch_norm {_NORM}",
    nn.BatchNorm2d: f"batch_norm {_NORM}",
    nn.LayerNorm: "layer_norm normalized_shape weight bias eps",
    nn.Dropout: "dropout p training",
    nn.ReLU: "relu",
    nn.ReLU6: "hardtanh min_val max_val",
    nn.LeakyReLU: "leaky_relu negative_slope",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.Hardsigmoid: "hardsigmoid",
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks, _global_hooks = itemgetter(*_HOOKS), attrgetter(*(f"_global{name}" for name in _HOOKS))
_METHODS = ("forward", "_conv_forward", "_check_input_dim")


class StockLayer:
    """A class of torch.nn, with its code as it was when convcalc was imported."""

    def __init__(self, kind: type) -> None:
        self.name, *self._attributes = _CALLS[kind].split()
        self._may_be_in_place = "inplace" in getattr(kind, "__constants__", ())
        names = [name for name in _METHODS if hasattr(kind, name)]
        self._methods_of, self._function = attrgetter(*names), getattr(functional, self.name)
        self._methods, self._operation = self._methods_of(kind), op_info(self._function)
        self._is_cellwise = self._operation.kind is OpKind.CELLWISE
        code = [self._function, *(getattr(kind, name) for name in names)]
        scopes = [getattr(each, "__globals__", {}) for each in code if not isbuiltin(each)]
        self.is_pytorchs = all(each.get("__name__", "").startswith("torch.nn.") for each in scopes)

    def call(self, tracer: Tracer, module: nn.Module, input: Any) -> Tensor | None:
        """Add the module's row and return its result, or return None to have the module run."""
        own = vars(module)
        is_changed = (
            self._methods_of(type(module)) != self._methods
            or getattr(functional, self.name) is not self._function
            or not own.keys().isdisjoint(_METHODS)
            or any(_own_hooks(own) + _global_hooks(nn.modules.module))
            or _get_current_function_mode() is not tracer  # type: ignore[no-untyped-call]
        )
        is_usual = own.get("padding_mode", "zeros") == "zeros" and own.get("track_running_stats", 1)
        if is_changed or not is_usual or own["training"] or type(input) is not Tensor:
            return None
        with torch._C.DisableTorchFunction():
            is_plain = input.is_meta and input.is_floating_point()
            if not is_plain or torch.is_autocast_enabled("cpu"):
                return None
            graph = tracer.graph
            graph.operation, graph.site = self.name, graph.calls[-1].site
            x = tracer.labels.traced(input)
            if x and x.row.kind != "pad" and x.batching.size == graph.plan.batch:
                return self._result(tracer, module, input, x)
        return None

    def _result(self, tracer: Tracer, module: nn.Module, input: Tensor, x: Traced) -> Tensor | None:
        graph, labels, own, dtype = tracer.graph, tracer.labels, vars(module), input.dtype
        args = [*map((own["_parameters"] | own["_buffers"] | own).get, self._attributes)]
        form = len(x.axes) if self._is_cellwise else x.axes  # such a layer fits any sizes
        parts: list[Any] = [type(module), form, x.batching, dtype]
        tensors, parameters = [input], []
        for each in args:
            if not isinstance(each, Tensor):
                parts.append(repr(each))
                continue
            if type(each) is nn.Parameter and graph.weights.is_uncounted(each):
                parameters.append(each)
            elif type(each) is not Tensor or self.name != "batch_norm" or labels.traced(each):
                return None
            tensors.append(each)
            parts.append((type(each), each.shape, each.dtype, each.requires_grad))
        if recipe := RECIPES.get(signature := tuple(parts)):
            kind, keys, axes, use = recipe
            row = graph.append(kind, keys, (x.row,), x.axes if self._is_cellwise else axes)
            if use:
                graph.hold_weights(row, use, parameters)
        elif self._add_checked_row(graph, module, x, dtype, args):
            row = graph.rows[-1]
            remember(signature, (row.kind, row.keys, row.axes, parameters and row.weights_key[0]))
        else:
            return None
        made = Traced(row, row.axes, x.batching)
        if self._may_be_in_place and own["inplace"]:
            args.append(True)  # each of these functions takes `inplace` next
            labels.write(result := input, made)
        elif self.name == "dropout":
            result = labels.attach(input, made)
        else:
            result = new_stand_in(self._operation, tensors, made.sizes, dtype)
            setattr(result, labels.label, made)
        tracer.tape.record_layer(self._function, input, args, result)
        return result

    def _add_checked_row(
        self, graph: Graph, module: Any, x: Traced, dtype: torch.dtype, args: list[Any]
    ) -> bool:
        """Add the call's row if it is one sound layer, and PyTorch gives its shape on no samples."""
        if any(isinstance(each, Tensor) and each.dtype is not dtype for each in args):
            return False  # with no samples, PyTorch would not check the types
        count = len(graph.rows)
        parameters = [id(each) for each in args if type(each) is nn.Parameter]
        with suppress(Exception):
            row = TRANSLATIONS[self.name](graph, x, *args).row
            samples = torch.empty(x.batching.full(x.axes, 0), dtype=dtype)
            if self.name == "batch_norm":
                module._check_input_dim(samples)
            result = self._function(samples, *map(_on_cpu, args))
            held = row.weights_key[1] if row.weights_key else ()
            is_whole = graph.rows[count:] == [row] and [*held] == parameters and not row.is_broken
            if is_whole and (result.shape, result.dtype) == (x.batching.full(row.axes, 0), dtype):
                return True
        graph.forget_since(count)
        return False


def _on_cpu(value: Any) -> Any:
    is_elsewhere = isinstance(value, Tensor) and not value.is_cpu
    return torch.empty(value.shape, dtype=value.dtype) if is_elsewhere else value


STOCK = {kind: layer for kind in _CALLS if (layer := StockLayer(kind)).is_pytorchs}
