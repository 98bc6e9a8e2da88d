"""The rows that a model's calls become, and the parameters that they count."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, count
from math import prod
from typing import Any, NamedTuple

import torch
from torch import nn

from convcalc.core.layers import Shape, ShapeError
from convcalc.core.spec import convention
from convcalc.core.spec.keys import HashedKeys
from convcalc.core.spec.network import Context
from convcalc.diagnostics import SpecError
from convcalc.importers.builder import Inexact, WeightOwners, descriptor, shapes_for
from convcalc.importers.operations import Operations
from convcalc.importers.pytorch.graph.values import (
    Batching,
    CallSite,
    Derived,
    GraphRow,
    ModuleCall,
    NeedsBatch,
    Traced,
    TracedSize,
    origins_of,
)

Modules = Sequence[tuple[str, nn.Module]]
_RUNS = count()


class Weights:
    """A model's parameters and the row that counts each. Tensors compare by value, hence `id`."""

    def __init__(self, modules: Modules) -> None:
        self._model = modules[0][1]
        self.classes = {path: type(module).__name__ for path, module in modules}
        self.find_parameters(modules)
        self.owners = WeightOwners[GraphRow]()
        self.counted_products: set[object] = set()
        self.read: dict[int, int] = {}
        """The order in which parameters were first used."""
        self.label = f"_convcalc_{next(_RUNS)}"
        """The attribute in which a tensor holds what this run knows of it."""

    def find_parameters(self, modules: Modules) -> None:
        self._named = _named_parameters(modules)
        self._lazy = {key for key, (_, each) in self._named.items() if nn.parameter.is_lazy(each)}

    @property
    def device(self) -> torch.device:
        real = (each.device for _, each in self._named.values() if not each.is_meta)
        return next(real, torch.device("cpu"))

    @property
    def parameters(self) -> list[torch.Tensor]:
        return [each for _, each in self._named.values()]

    def owns(self, tensor: object) -> bool:
        is_known = id(tensor) in self._named or type(tensor) is torch.Tensor
        if not is_known and isinstance(tensor, nn.Parameter):
            self._named |= _named_parameters(list(self._model.named_modules()))  # made in `forward`
        return id(tensor) in self._named

    def is_in_buffer(self, tensor: torch.Tensor) -> bool:
        """Return whether it is part of a buffer of real numbers, and so not a norm's counter."""
        plain = (each for each in self._model.buffers() if type(each) is torch.Tensor)
        real = (each for each in plain if each.is_floating_point() and not each.is_sparse)
        return any(each.untyped_storage() is tensor.untyped_storage() for each in real)

    def derivation(self, tensor: object) -> Derived | None:
        """Return how the tensor was computed from weights or noise, or None if it was not."""
        if self.owns(tensor):
            return Derived((self._named[id(tensor)][1],), "", form="reshaped")
        known = getattr(tensor, self.label, None)
        return known if isinstance(known, Derived) else None

    def note_transposed(self, source: torch.Tensor, result: torch.Tensor) -> None:
        if derived := self.derivation(source):
            form = {"reshaped": "transposed", "transposed": "reshaped"}.get(derived.form, "")
            setattr(result, self.label, replace(derived, form=form))

    def declared(self, tensor: torch.Tensor, size: int) -> int | None:
        """Return `size` as a claim for the engine to check. A lazy module makes none."""
        return None if id(tensor) in self._lazy else size

    def owner(self, parameter: torch.Tensor) -> GraphRow | None:
        return self.owners.get(id(parameter))

    def is_uncounted(self, tensor: torch.Tensor) -> bool:
        """Return whether it is a parameter with a size of its own that no row counts yet."""
        key = id(tensor)
        is_new = key in self._named and key not in self.owners and key not in self._lazy
        return is_new and tensor.layout is torch.strided

    def count(self, row: GraphRow, parameters: Iterable[torch.Tensor]) -> None:
        for each in parameters:
            self.owners.setdefault(id(each), row)
            self.read.setdefault(id(each), len(self.read))

    def name(self, parameter: torch.Tensor, call: ModuleCall) -> str:
        """Return the parameter's path. A module's `weight` goes by the path of the module."""
        for name, each in call.module._parameters.items():
            if each is parameter:
                return f"{call.path}.{name}".removesuffix(".weight").lstrip(".")
        return f".{self._named[id(parameter)][0]}".removesuffix(".weight").lstrip(".")

    def unused(self) -> list[torch.Tensor]:
        """Return the parameters that no row counts, except lazy ones, which have no size."""
        latest = dict(self._named.values())  # `forward` may have replaced a parameter
        left = (each for each in latest.values() if id(each) not in self.owners)
        return [each for each in left if not nn.parameter.is_lazy(each)]

    def unused_modules(self) -> tuple[str, ...]:
        """Return the outermost names under which no parameter is counted."""
        paths = {key: name.lstrip(".").split(".") for key, (name, _) in self._named.items()}
        used = {name for key in paths.keys() & self.owners for name in _prefixes(paths[key])}
        left = (_prefixes(paths[id(each)]) for each in self.unused())
        return tuple({next(name for name in names if name not in used): 0 for names in left})


def _prefixes(parts: Sequence[str]) -> Iterable[str]:
    return accumulate(parts, "{}.{}".format)


def _named_parameters(modules: Modules) -> dict[int, tuple[str, torch.Tensor]]:
    named: dict[int, tuple[str, torch.Tensor]] = {}
    for path, module in modules:
        for name, each in module._parameters.items():
            if each is not None:
                named.setdefault(id(each), (f"{path}.{name}", each))
    return named


# A prime that few models have as a size, so that the batch is known even after `len` or `int`,
# and small, as code may take another branch for a large batch.
USUAL_BATCH = 13
# A second prime tells a size that came from the batch from one that only happens to equal it.
OTHER_BATCH = 11
_CONTEXT = Context("pytorch", channels_first=True)


class RunPlan(NamedTuple):
    """One way to run the model."""

    batch: int = USUAL_BATCH
    may_mix: bool = False
    """Whether to go on when the model mixes the samples of its batch."""
    on_values: bool = False
    trusts_folds: bool = False
    """Whether `view(-1, 400)` may be meant to make several rows of one sample."""
    ids: frozenset[str] = frozenset()
    """The inputs that hold token ids."""


class EngineResult(NamedTuple):
    """The engine's output shape for a layer, whether it finds no mistake, and its parameters."""

    axes: tuple[int, ...] | None
    is_sound: bool
    params: int = 0


class Graph(Operations[Traced]):
    """The rows of one run. They are named, and given to a Builder, once the run has ended."""

    channels_first = True

    def __init__(self, modules: Modules, plan: RunPlan, training: bool | None) -> None:
        self.plan, self.training = plan, training
        self.unwritten: dict[str, CallSite | None] = {}
        """What `forward` does that no row holds, such as "edits its weights", and where."""
        self.weights = Weights(modules)
        self.rows: list[GraphRow] = []
        self.calls = [ModuleCall("", modules[0][1])]
        """The modules that are running, outermost first."""
        self.operation = ""
        self.site: CallSite | None = None
        self.rejected_a_fold = False
        """Whether a `view(-1, 400)` was taken for a mistake, though PyTorch runs it."""
        self.guessed_batches: set[CallSite | None] = set()
        """The calls in which a plain number was taken for the size of the batch."""
        self.has_made_up_input = False
        """Whether it runs on values that are no example of the user's."""
        self.reads_sizes = plan.on_values
        self.is_repeatable = False
        """Whether the rows of the running call may follow from its signature alone."""

    @property
    def is_broken(self) -> bool:
        """Return whether the engine will have an error to report."""
        return any(row.is_broken for row in self.rows)

    def input(self, name: str, axes: tuple[int, ...]) -> Traced:
        row = self.append("input", {}, (), axes or (1,))
        row.name, row.is_kept = name, True
        return Traced(row, axes, Batching(self.plan.batch))

    def add(
        self,
        kind: str,
        *inputs: Traced,
        part: str = "",
        like: GraphRow | None = None,
        likely: Sequence[int] | None = None,
        batching: Batching | None = None,
        **keys: Any,
    ) -> Traced:
        """Add a layer. If it is broken, the model goes on with `likely`, or the input's shape."""
        rows = tuple([each.row for each in inputs])
        others = tuple([row.axes for row in (like, *like.inputs)]) if like else ()
        plain = HashedKeys({key: _plain(value) for key, value in keys.items() if value is not None})
        outcome = _engine_result(kind, plain, tuple([row.axes for row in rows]), others)
        axes = outcome.axes or tuple(max(int(n), 1) for n in likely or rows[0].axes)
        row = self.append(kind, plain, rows, axes)
        row.like, row.is_broken, row.params = like, not outcome.is_sound, outcome.params
        is_scalar = axes == (1,) and inputs and not any(each.axes for each in inputs)
        return Traced(row, () if is_scalar else axes, batching or inputs[0].batching)

    def append(
        self, kind: str, keys: dict[str, Any], inputs: tuple[GraphRow, ...], axes: tuple[int, ...]
    ) -> GraphRow:
        row = GraphRow(kind, keys, inputs, axes, self.calls[-1], self.site, self.operation)
        self.rows.append(row)
        return row

    def hold_weights(self, row: GraphRow, use: object, parameters: Sequence[torch.Tensor]) -> None:
        """Have the row count or share the parameters, and go by the name of the first."""
        row.is_kept, row.weights_key = True, (use, tuple(map(id, parameters)))
        row.name = self.weights.name(parameters[0], self.calls[-1])
        self.weights.count(row, parameters)

    def looks_into(self, row: GraphRow, *kinds: str) -> bool:
        """Return whether an operand's row is of one of `kinds`. A translation must ask this before
        it reads a row that is no reshape or permute, as a signature has only its kind and axes."""
        self.is_repeatable &= row.kind not in kinds
        return row.kind in kinds

    def is_zeros(self, x: Traced) -> bool:
        may_be = self.looks_into(x.row, "custom", "rescale")
        return may_be and x.row.operation in ("zeros", "new_zeros", "zeros_like")

    def rows_measured(self, *sizes: object) -> set[GraphRow]:
        """Return the rows whose shapes the sizes were computed from."""
        rows = {row for row, _ in origins_of(*sizes)}
        self.is_repeatable &= not rows
        return rows

    def forget_since(self, count: int) -> None:
        """Remove all rows after the first `count`."""
        if holders := {row for row in self.rows[count:] if row.weights_key}:
            self.weights.owners.forget(holders)
        del self.rows[count:]

    def note_unwritten(self, action: str) -> None:
        self.unwritten.setdefault(action, self.site)

    def dropout_rate(self, rate: float, is_on: bool) -> float:
        """Return the rate of a layer that drops as this call does: in training and only then."""
        if rate and is_on and self.training is False:
            raise Inexact
        return 0.0 if self.training and not is_on else rate

    def is_rounded(self, before: torch.dtype, after: torch.dtype) -> bool:
        """Return whether a cast loses precision that the model otherwise keeps."""
        is_float_cast = before != after and before.is_floating_point
        is_narrow = is_float_cast and after.itemsize <= before.itemsize
        self.is_repeatable &= not is_narrow
        return is_narrow and all(each.dtype != after for each in self.weights.parameters)

    def mixes_samples(self) -> None:
        """Stop a run that mixes its samples, so that the model is first tried on just one."""
        if self.plan.batch > 1 and not self.plan.may_mix:
            raise NeedsBatch

    def without_batch(self, shape: Sequence[int]) -> Batching:
        self.mixes_samples()
        return Batching(1).along(0, shape[0]) if shape and shape[0] else Batching(1, 0, 1)

    def axes(self, x: Traced) -> Sequence[int]:
        return x.axes

    def sliced(self, x: Traced, axis: int, cut: slice, part: str = "") -> Traced:
        # All the channels, or as many cells as the code measured, are the whole on any input.
        size = x.axes[axis - 1]
        start, stop, step = cut.indices(size)
        if (start, stop, step) == (0, size, 1) and (axis == 1 or isinstance(cut.stop, TracedSize)):
            return x
        if step < 1:
            raise Inexact
        return super().sliced(x, axis, cut)


@lru_cache(maxsize=10_000)  # a model makes the same few calls many times over
def _engine_result(
    kind: str,
    keys: HashedKeys,
    inputs: tuple[tuple[int, ...], ...],
    like: tuple[tuple[int, ...], ...],
) -> EngineResult:
    try:
        layer = descriptor(kind, keys, _CONTEXT, has_like=bool(like))
    except SpecError:
        raise Inexact from None
    arriving, others = ([Shape(axes, True) for axes in each] for each in (inputs, like))
    shapes = shapes_for(layer, arriving, others, _CONTEXT)
    try:
        convention.check(_CONTEXT.convention, layer, len(shapes[0].spatial))
        axes = layer.output_shape(*shapes).axes
    except ShapeError:
        return EngineResult(None, is_sound=False)
    params = sum(prod(each.shape) for each in layer.parameters(*shapes))
    return EngineResult(axes, not any(layer.mismatches(shapes[0])), params)


def _plain(value: Any) -> Any:
    """Return a key's value as a spec would hold it."""
    if value is None or type(value) is int or isinstance(value, (bool, str, float, dict)):
        return value
    if isinstance(value, (list, tuple)):
        return [*map(_plain, value)]
    if hasattr(value, "shape") and value.shape != ():
        raise Inexact
    return value.item() if hasattr(value, "item") else int(value)
