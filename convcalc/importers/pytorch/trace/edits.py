"""Writing `LAYER.KEY` settings into the model, as its author would write them into the code."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from convcalc.core.layers import Layer
from convcalc.core.layers.values import normalized
from convcalc.diagnostics import UsageError
from convcalc.importers.pytorch.calls import Call
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.values import GraphRow
from convcalc.importers.pytorch.modules import stride_was_written
from convcalc.importers.pytorch.ops import TRANSLATIONS, compact, unpacked

# A call may have only one of the two.
_RIVALS = {"size": "scale_factor", "scale_factor": "size"}
# The constructors of recurrent layers take `*args`, so their signatures do not tell these.
_RECURRENT = "input_size hidden_size num_layers bias batch_first dropout bidirectional nonlinearity"


@dataclass
class ArgumentEdits:
    arguments: dict[object, dict[str, Any]] = field(default_factory=dict)
    """The changed arguments: a constructor's by its module's path, a function's by its place."""
    training: bool | None = None
    """The mode of a strict reading. None is evaluation, read only as closely as a table needs."""

    def with_setting(self, name: str, row: GraphRow, key: str, layer: Layer) -> "ArgumentEdits":
        """Return these edits and one more, which sets `key` of `row` to the value in `layer`."""
        value, module = _pytorch_value(row, key, getattr(layer, key)), row.call.module
        stock, where = _stock_class(module), _place_of(row.site, row.operation, module)
        known = []
        if stock:
            known, where = _argument_names(stock), row.call.path
        elif row.operation in TRANSLATIONS and not row.weights_key:
            known = list(inspect.signature(TRANSLATIONS[row.operation]).parameters)
        # A layer knows PyTorch's names for its keys, such as `out_channels` for `filters`.
        found = [each for each in known if layer.spellings().get(normalized(each)) == key]
        if value is None or not found:
            raise UsageError(
                f"`{name}.{key}` cannot be set so in the model's code, which has no such argument "
                f"for `{type(module).__name__ if stock else row.operation}`; change the code itself"
            )
        changed = {**self.arguments.get(where, {}), found[0]: value}
        if found[0] in _RIVALS:
            changed[_RIVALS[found[0]]] = None
        return replace(self, arguments={**self.arguments, where: changed})

    def write_into(self, modules: Mapping[str, nn.Module]) -> None:
        for path in modules.keys() & self.arguments.keys():
            _construct_again(modules[path], self.arguments[path])

    def rewritten(self, graph: Graph, call: Call) -> Call:
        where = _place_of(graph.site, graph.operation, graph.calls[-1].module)
        if where not in self.arguments:
            return call
        args, kwargs = list(call.args), dict(call.kwargs)
        order = list(inspect.signature(TRANSLATIONS[graph.operation]).parameters)[1:]
        for name, value in self.arguments[where].items():
            if name in ("shape", "dims"):  # they may have been given one by one
                first = unpacked(call.args[1:] or tuple(kwargs.values()))[0]
                args, kwargs = [args[0], (first, *value)], {}
            elif order.index(name) < len(args):
                args[order.index(name)] = value
            else:
                kwargs[name] = value
        return Call(call.func, tuple(args), kwargs)


def repeat_key(row: GraphRow) -> object:
    """Return a key that is equal for the rows that one setting changes together."""
    if _stock_class(row.call.module):
        return id(row.call.module), row.kind
    return _place_of(row.site, row.operation, row.call.module), row.kind


def _place_of(site: object, operation: str, module: nn.Module) -> object:
    return site, operation, type(module)


def _pytorch_value(row: GraphRow, key: str, value: Any) -> Any:
    """Return a key's value as PyTorch takes it, or None if PyTorch cannot say it."""
    if key == "padding" and not isinstance(value, str):
        if row.kind == "pad":
            sides = value * (len(row.axes) - 1) if len(value) == 1 else value
            return tuple(cells for pair in reversed(sides) for cells in pair)
        if any(before != after for before, after in value):
            return None
        value = tuple(before for before, _ in value)
    if key == "mode" and row.kind == "upsample" and value != "nearest":
        return ["", "bi", "tri"][len(row.axes) - 2] + value
    if key == "mode" and value == "zeros":
        return "constant"
    if not isinstance(value, tuple):
        return value
    if key == "shape":
        return tuple(size or -1 for size in value)
    several = value if key in ("axes", "normalized_shape") else compact(value)
    return tuple(several) if isinstance(several, list) else several


def _stock_class(module: nn.Module) -> type[nn.Module] | None:
    """Return the layer class of torch.nn that `module` is, or is derived from."""
    for kind in type(module).__mro__:
        if kind.__module__.startswith("torch.nn.modules.") and not kind.__name__.startswith("_"):
            return None if kind is nn.Module or kind.__module__.endswith("container") else kind
    return None


def _argument_names(kind: type[nn.Module]) -> list[str]:
    """Return the names of the constructor's arguments."""
    if issubclass(kind, nn.RNNBase):
        return _RECURRENT.split()
    return [name for name in inspect.signature(kind).parameters if name not in ("device", "dtype")]


def _construct_again(module: nn.Module, changes: dict[str, Any]) -> None:
    kind = _stock_class(module)
    assert kind
    given = {name: getattr(module, name) for name in _argument_names(kind) if hasattr(module, name)}
    if "bias" in given and not isinstance(given["bias"], bool):
        given["bias"] = given["bias"] is not None
    if not stride_was_written(module) and given.get("stride") == given.get("kernel_size"):
        given.pop("stride", None)  # a pool's stride then follows its new kernel
    has_weights = "device" in inspect.signature(kind).parameters or issubclass(kind, nn.RNNBase)
    placed = {}
    if has_weights and (old := next(module.parameters(recurse=False), None)) is not None:
        placed = {"dtype": old.dtype, "device": "cpu" if nn.parameter.is_lazy(old) else "meta"}
    made = kind(**{**given, **changes}, **placed)
    for name, parameter in made.named_parameters(recurse=False):
        parameter.requires_grad = getattr(getattr(module, name, None), "requires_grad", True)
    hooks = {name for name in vars(made) if "hook" in name}
    vars(module).update({name: value for name, value in vars(made).items() if name not in hooks})
