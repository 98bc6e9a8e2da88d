"""A short way for the commonest layers of torch.nn, which make most of a model's calls.

Such a module only passes its attributes to one function. So its row can be added without running
its `forward`, if nothing has been hooked or patched. Anything unusual goes the tracer's long way.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from inspect import isbuiltin
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import _get_current_function_mode

from convcalc.importers.pytorch.calls import META
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import GraphRow, Traced
from convcalc.importers.pytorch.ops import TRANSLATIONS
from convcalc.importers.pytorch.trace.tracer import Tracer

_CONV = "weight bias stride padding dilation groups"
_NORM = "running_mean running_var weight bias training momentum eps"
# Each class's function, and the attributes that it passes after the input.
_CALLS: dict[type, tuple[str, str]] = {
    nn.Conv1d: ("conv1d", _CONV),
    nn.Conv2d: ("conv2d", _CONV),
    nn.Linear: ("linear", "weight bias"),
    nn.BatchNorm1d: ("batch_norm", _NORM),
    nn.BatchNorm2d: ("batch_norm", _NORM),
    nn.LayerNorm: ("layer_norm", "normalized_shape weight bias eps"),
    nn.Dropout: ("dropout", "p training"),
    nn.LeakyReLU: ("leaky_relu", "negative_slope"),
    nn.ReLU6: ("hardtanh", "min_val max_val"),
    **{
        kind: (kind.__name__.lower(), "")
        for kind in (nn.ReLU, nn.SiLU, nn.Hardswish, nn.Hardsigmoid)
    },
}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_own_hooks, _global_hooks = itemgetter(*_HOOKS), attrgetter(*(f"_global{name}" for name in _HOOKS))
_METHODS = ("forward", "_conv_forward", "_check_input_dim")


class _Stock(NamedTuple):
    name: str
    attributes: list[str]
    methods: Callable[[type], Any]
    code: tuple[Any, Any]
    """The class's methods and its function, as PyTorch has them."""


def _unpatched_classes() -> dict[type, _Stock]:
    found = {}
    for kind, (name, attributes) in _CALLS.items():
        names, function = (
            [each for each in _METHODS if hasattr(kind, each)],
            getattr(functional, name),
        )
        code = [function, *(getattr(kind, each) for each in names)]
        homes = [
            getattr(each, "__globals__", {}).get("__name__", "")
            for each in code
            if not isbuiltin(each)
        ]
        if all(home.startswith("torch.nn.") for home in homes):
            methods = attrgetter(*names)
            found[kind] = _Stock(name, attributes.split(), methods, (methods(kind), function))
    return found


STOCK = _unpatched_classes()
_KNOWN: dict[Hashable, tuple[Any, ...]] = {}
_MOST_KNOWN = 10_000


def call_stock_layer(tracer: Tracer, module: nn.Module, input: Any) -> Tensor | None:
    """Add the module's row and return its result, or return None to have the module run."""
    kind, own = type(module), vars(module)
    stock = STOCK[kind]
    is_changed = (
        (stock.methods(kind), getattr(functional, stock.name)) != stock.code
        or not own.keys().isdisjoint(_METHODS)
        or any(_own_hooks(own) + _global_hooks(nn.modules.module))
    )
    is_usual = not own["training"] and own.get("padding_mode", "zeros") == "zeros"
    if (
        is_changed
        or not is_usual
        or type(input) is not Tensor
        or _get_current_function_mode() is not tracer  # type: ignore[no-untyped-call]
    ):
        return None
    with torch._C.DisableTorchFunction():
        return _add_row(tracer, stock, module, input)


def _add_row(tracer: Tracer, stock: _Stock, module: nn.Module, input: Tensor) -> Tensor | None:
    graph, labels, own, dtype = tracer.graph, tracer.labels, vars(module), input.dtype
    graph.operation, graph.site = stock.name, graph.calls[-1].site
    x = labels.traced(input)
    if not (x and input.is_meta and input.is_contiguous()) or torch.is_autocast_enabled("cpu"):
        return None
    if x.row.kind == "pad" or x.batching.size != graph.plan.batch:
        return None
    args = [*map((own["_parameters"] | own["_buffers"] | own).get, stock.attributes)]
    parameters, key = [], [type(module), x.axes, x.batching, dtype]
    for each in args:
        if not isinstance(each, Tensor):
            key.append(repr(each))
            continue
        if type(each) is nn.Parameter and graph.weights.is_uncounted(each):
            parameters.append(each)
        elif type(each) is not Tensor or stock.name != "batch_norm" or labels.traced(each):
            return None
        if each.dtype is not dtype or not each.is_contiguous():
            return None
        key.append((type(each), each.shape, each.requires_grad))
    row: GraphRow | None
    if known := _KNOWN.get(tuple(key)):
        kind, keys, axes, use, sizes = known
        row = GraphRow(kind, keys, (x.row,), axes, graph.calls[-1], graph.site, stock.name)
        graph.rows.append(row)
        if use:
            graph.hold_weights(row, use, parameters)
    elif row := _worked_out(graph, stock, module, x, dtype, args, parameters):
        if len(_KNOWN) > _MOST_KNOWN:
            _KNOWN.clear()
        sizes = x.batching.full(row.axes, x.batching.size)
        _KNOWN[tuple(key)] = row.kind, row.keys, row.axes, parameters and row.weights_key[0], sizes
    else:
        return None
    made = Traced(row, row.axes, x.batching)
    if own.get("inplace"):
        labels.write(result := input, made)
    elif stock.name == "dropout":
        result = labels.attach(input, made)
    else:
        result = torch.empty(sizes, dtype=dtype, device=META)
        setattr(result, labels.label, made)
    tracer.tape.record_layer(stock.code[1], input, args, result)
    return result


def _worked_out(
    graph: Graph,
    stock: _Stock,
    module: nn.Module,
    x: Traced,
    dtype: torch.dtype,
    args: list[Any],
    parameters: Sequence[Tensor],
) -> GraphRow | None:
    """Add and return the call's row, if it is one sound layer whose shape PyTorch confirms."""
    count = len(graph.rows)
    with suppress(Exception):
        row: GraphRow = TRANSLATIONS[stock.name](graph, x, *args).row
        samples = torch.empty(x.batching.full(x.axes, 0), dtype=dtype)
        if stock.name == "batch_norm":
            module._check_input_dim(samples)  # type: ignore[operator]
        on_cpu = [
            torch.empty(each.shape, dtype=dtype)
            if isinstance(each, Tensor) and not each.is_cpu
            else each
            for each in args
        ]
        result = stock.code[1](samples, *on_cpu)
        held = row.weights_key[1] if row.weights_key else ()
        is_whole = graph.rows[count:] == [row] and held == tuple(map(id, parameters))
        is_same = result.shape == x.batching.full(row.axes, 0) and result.dtype is dtype
        if is_whole and is_same and not row.is_broken:
            return row
    graph.forget_since(count)
    return None
