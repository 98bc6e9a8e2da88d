"""The model's parameters: which tensors are made from them, and which row counts each."""

import re
from collections.abc import Iterable

import torch
from torch import nn
from torch.nn.parameter import UninitializedParameter

from convcalc.importers.pytorch.values import ModuleCall, Recorded
from convcalc.importers.scripts.failures import Refusal, Unsupported

_WEIGHT = re.compile(r"(?:^|\.)(?:parametrizations\.)?weight(?:_v|_orig|\.original\d?)?$")


class Ownership:
    """Tensors compare by value, so they are looked up by `id`, and held so that it stays theirs."""

    def __init__(self, model: nn.Module) -> None:
        self._named = {id(each): (name, each) for name, each in model.named_parameters()}
        self._lazy = {
            key
            for key, (_, each) in self._named.items()
            if isinstance(each, UninitializedParameter)
        }
        self._made: dict[int, tuple[torch.Tensor, list[torch.Tensor]]] = {}
        self._read: set[int] = set()
        self._counted: dict[int, Recorded] = {}

    def behind(self, *tensors: object) -> list[torch.Tensor]:
        """The parameters that these are, or were computed from."""
        found: dict[int, torch.Tensor] = {}
        for tensor in tensors:
            if id(tensor) in self._made:
                found.update((id(each), each) for each in self._made[id(tensor)][1])
            elif isinstance(tensor, nn.Parameter):
                found[id(tensor)] = tensor
        return list(found.values())

    def note(self, operands: Iterable[torch.Tensor], results: Iterable[torch.Tensor]) -> None:
        """An operation has read the values of `operands` to give `results`."""
        if parameters := self.behind(*operands):
            self._read.update(map(id, parameters))
            for result in results:
                if not isinstance(result, nn.Parameter):
                    self._made[id(result)] = result, parameters

    def declared(self, tensor: torch.Tensor, size: int) -> int | None:
        """A size of `tensor` as a claim. A lazy module makes none: it fits what arrives."""
        return None if any(id(each) in self._lazy for each in self.behind(tensor)) else size

    def counter(self, parameter: torch.Tensor) -> Recorded | None:
        return self._counted.get(id(parameter))

    def count(self, row: Recorded, parameters: Iterable[torch.Tensor]) -> None:
        row.parameters = frozenset(map(id, parameters))
        self._counted.update(dict.fromkeys(row.parameters, row))

    def name(self, parameter: torch.Tensor, call: ModuleCall) -> str:
        """Its path; a module's `weight` goes by the module's own."""
        if id(parameter) not in self._named:
            raise Refusal(
                "unregistered-parameter",
                "the model uses weights that are not among its parameters(), so they never train",
                "create layers in __init__, and hold several in an nn.ModuleList, not in a list",
            )
        own = call.module.named_parameters(call.path, recurse=False)
        paths = [path for path, each in (*own, self._named[id(parameter)]) if each is parameter]
        return _WEIGHT.sub("", paths[0])

    def unused(self) -> list[torch.Tensor]:
        """The parameters that no row counts. Raises if the model reads one all the same."""
        left = {key: pair for key, pair in self._named.items() if key not in self._counted}
        for key, (name, parameter) in left.items():
            if key in self._read:
                raise Unsupported(f"the way that the parameter `{name}` is used")
            if isinstance(parameter, UninitializedParameter):
                raise Unsupported(f"`{name}`, a lazy parameter that is never used and has no size")
        return [parameter for _, parameter in left.values()]
