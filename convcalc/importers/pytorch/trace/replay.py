"""Real values for the stand-ins that outlive a run, as those in a queue or a library do.

No snapshot reaches such a place. So the calls of the run are done again on real values, and the
tensors that were kept become what an ordinary call of the model would have left there.
"""

import gc
import weakref
from contextlib import suppress
from itertools import zip_longest
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from convcalc.importers.pytorch.calls import tensors_in, with_tensors
from convcalc.importers.pytorch.trace.operands import Operands


class PrivateGenerator(TorchDispatchMode):
    """Makes this thread draw from a generator of its own, which starts alike in every run.
    Seeding and restoring the global one would disturb the other threads."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.generator = torch.Generator().manual_seed(0)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise PyTorch imports its compiler, which takes a second

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, composite = kwargs or {}, torch._C.DispatchKey.CompositeExplicitAutograd
        is_draw = torch.Tag.nondeterministic_seeded in func.tags
        if is_draw and not tensors_in((args, kwargs), torch.Generator):
            if any(each.name == "generator" for each in func._schema.arguments):
                kwargs = {**kwargs, "generator": self.generator}
            elif func.has_kernel_for_dispatch_key(composite):  # it calls one that takes a generator
                with self:
                    return func._op_dk(composite, *args, **kwargs)
        return func(*args, **kwargs)

    def any_values(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the tensor on the CPU. If it has no values, draw some that suit weights."""
        if not tensor.is_meta:
            return tensor.cpu()
        if tensor.dim() < 2 or not tensor.is_floating_point():
            return torch.zeros(tensor.shape, dtype=tensor.dtype)
        bound = (3 / max(prod(tensor.shape[1:]), 1)) ** 0.5  # activations then keep their size
        empty = torch.empty(tensor.shape, dtype=tensor.dtype)
        return empty.uniform_(-bound, bound, generator=self.generator)


class Tape:
    """The calls of one run, and weak references to the tensors that they gave."""

    def __init__(self, random: PrivateGenerator, *, has_stand_ins: bool) -> None:
        self._random, self._has_stand_ins = random, has_stand_ins
        self._steps: list[tuple[Any, Any, list[weakref.ref[torch.Tensor]]]] = []
        self._made: dict[int, weakref.ref[torch.Tensor]] = {}

    def record(self, operands: Operands, result: Any) -> None:
        made, weak = self._made, {}
        for each in operands.tensors:
            if (known := made.get(id(each))) and known() is each and each.is_meta:
                weak[id(each)] = known
        results = []
        for each in [result] if isinstance(result, torch.Tensor) else tensors_in(result):
            results.append(weakref.ref(each))
            if id(each) not in map(id, operands.tensors):  # it may be one of the model's own
                made[id(each)] = results[-1]
        if self._has_stand_ins:
            self._steps.append((operands.call.func, operands.replaced(weak), results))

    def record_layer(self, func: Any, input: torch.Tensor, args: list[Any], result: Any) -> None:
        """Record a call whose only stand-ins are its first argument and its result."""
        made = self._made[id(result)] = weakref.ref(result)
        self._steps.append((func, ((weakref.ref(input), *args), {}), [made]))

    def _survivors(self) -> list[torch.Tensor]:
        return [each for made in self._made.values() if (each := made()) is not None]

    def settle(self, label: str, device: torch.device) -> None:
        """Turn each tensor of the run that is still alive into an ordinary one on `device`."""
        for generation in (1, 2):  # some may only be garbage, and a full collection is slow
            if any(each.is_meta for each in self._survivors()):
                gc.collect(generation)
        survivors = self._survivors()
        values = self._replay() if any(each.is_meta for each in survivors) else {}
        for tensor in survivors:
            vars(tensor).pop(label, None)
            if tensor.is_meta:
                real = values.get(id(weakref.ref(tensor)))
                if real is None or real.shape != tensor.shape:  # the model is broken before it
                    real = torch.zeros(tensor.shape, dtype=tensor.dtype)
                torch._C._swap_tensor_impl(tensor, real.detach().to(device, copy=True))
        self._steps.clear()

    def _replay(self) -> dict[int, torch.Tensor]:
        """Return each result's values, by the id of the one weak reference that it has."""
        values: dict[int, Any] = {}

        def real(operand: Any) -> Any:
            if isinstance(operand, weakref.ref):
                return values[id(operand)]
            return self._random.any_values(operand).clone()  # the call may write to it

        for func, arguments, results in self._steps:
            made = []
            with suppress(Exception), torch.no_grad(), self._random:
                args, kwargs = with_tensors(arguments, real, (torch.Tensor, weakref.ref))
                made = tensors_in(func(*args, **kwargs))
            values.update(zip_longest(map(id, results), made[: len(results)]))
        return values
