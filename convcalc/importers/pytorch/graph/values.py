"""What is known of the tensors and sizes that the model's code handles."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import prod
from types import CodeType
from typing import Any, NamedTuple, Self

import torch

from convcalc.diagnostics import Source, Span
from convcalc.importers.builder import Inexact
from convcalc.importers.scripts.failures import Refusal
from convcalc.importers.scripts.places import Place, Places, is_library

MADE_AT = "_convcalc_made_at"


class AcrossBatch(Inexact):
    """The call mixes the samples of the batch, or takes them apart."""


class Retry(BaseException):
    """Stops the model, which has to be run in another way."""


class NeedsValues(Retry):
    """The model reads the values of a tensor, which a stand-in does not have."""


class NeedsBatch(Retry):
    def __init__(self, written: int | None = None) -> None:
        self.written = written
        """The size that the model's code gives its batch, if it does."""


class CallSite(NamedTuple):
    """A call in the model's code."""

    is_users: bool
    code: CodeType
    instruction: int

    def span(self, places: Places) -> Span | None:
        return places.span(places.at(self.code, self.instruction))


@dataclass(eq=False, slots=True)
class ModuleCall:
    path: str
    module: torch.nn.Module
    site: CallSite | None = None
    has_inner_rows: bool = False

    @property
    def made_at(self) -> Place | None:
        """Return the place of the call that made a script's module."""
        return vars(self.module).get(MADE_AT)

    @property
    def is_stock(self) -> bool:
        """Return whether `forward` is a library's, so that its only line is where it was made."""
        code = getattr(self.module.forward, "__code__", None)
        return code is None or is_library(code.co_filename)

    def printed_span(self, model: Source) -> Span | None:
        """Return the module as PyTorch prints it, for a live model's layer that has no line."""
        if model.is_file or not self.path:
            return None
        text = f"{type(self.module).__name__}({self.module.extra_repr()})".partition("\n")[0]
        return Span(Source.typed(f"{model.name}.{self.path}", text), 1, 1, len(text))


@dataclass(eq=False, slots=True)
class GraphRow:
    """A layer that an operation became. It is named once the whole model has run."""

    kind: str
    keys: dict[str, Any]
    inputs: tuple["GraphRow", ...]
    axes: tuple[int, ...]
    """The output shape. For a broken layer, it is a guess with which the model can go on."""
    call: ModuleCall
    site: CallSite | None
    operation: str
    """PyTorch's name for the call that it came from."""
    is_kept: bool = False
    """Whether it is written even if nothing reads it, as inputs and rows with counts are."""
    is_claim: bool = False
    """Whether it is a reshape to numbers that the user wrote, which another input may not fit."""
    is_from_shape: bool = False
    """Whether it is a pad whose amounts were computed from a shape."""
    like: "GraphRow | None" = None
    is_broken: bool = False
    params: int = 0
    """How many parameters the engine counts in a layer."""
    name: str | None = None
    """It is set for an input, and for a layer that goes by the name of its weights."""
    weights_key: Any = None
    """A key for the parameters that it counts. Layers with equal keys share their weights."""
    is_final_state: bool = False
    """Whether it is the state in which its input, a recurrent layer, ends."""

    @property
    def is_by_product(self) -> bool:
        """Return whether it is a call's extra result, such as a pool's positions."""
        return self.kind == "custom" and self.keys["operation"] != self.operation


Origin = tuple[GraphRow, int]
"""A row, and one of its axes. Axis 0 is the batch."""


class TracedSize(int):
    """A number that was read from a shape, or worked out from one: it follows the input."""

    origins: frozenset[Origin]

    @classmethod
    def of(cls, value: int, origins: frozenset[Origin]) -> Self:
        made = cls(value)
        made.origins = origins
        return made

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


def _with_origins(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(size: TracedSize, *others: Any) -> Any:
        result = operation(size, *others)
        if not isinstance(result, int):
            return result
        is_both = others and isinstance(others[0], TracedSize)
        return TracedSize.of(result, size.origins | others[0].origins if is_both else size.origins)

    return method


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod", "pow", "neg"):
    setattr(TracedSize, f"__{_name}__", _with_origins(getattr(int, f"__{_name}__")))


def origins_of(*sizes: object) -> set[Origin]:
    """Return the axes that these sizes were computed from, apart from the batch."""
    traced = (size for size in sizes if isinstance(size, TracedSize))
    return {each for size in traced for each in size.origins if each[1]}


def follows_batch(size: object) -> bool:
    return isinstance(size, TracedSize) and any(axis == 0 for _, axis in size.origins)


class Batching(NamedTuple):
    """Where the samples lie in a tensor."""

    size: int
    at: int = 0
    """The axis of the batch."""
    inner: int = 0
    """It is 0 if the axis holds nothing else. If frames or windows are folded into it, it is
    how many of them lie between one sample and the next."""

    def full(self, axes: Sequence[int], size: int) -> tuple[int, ...]:
        """Return the shape of a batch of `size` samples, given one sample's."""
        _, at, inner = self
        if inner:
            return (*axes[:at], axes[at] * size, *axes[at + 1 :]) if axes else ()
        return (*axes[:at], size, *axes[at:]) if at else (size, *axes)

    def sample(self, shape: Sequence[int]) -> tuple[int, ...]:
        frames = [shape[self.at] // self.size] if self.inner and shape else []
        return (*shape[: self.at], *frames, *shape[self.at + 1 :])

    def along(self, at: int, length: int, inner: int = 0) -> "Batching":
        """Return the same samples as they lie along axis `at`, which has `length` cells."""
        frames = length // self.size
        return Batching(self.size, at, 0 if frames == 1 else (self.size > 1 and inner) or frames)


@dataclass(slots=True)
class Traced:
    """A tensor that is made from the input: the outputs of a row, for a batch of samples."""

    row: GraphRow
    axes: tuple[int, ...]
    """The axes of the row, except that one number per sample may have no axis at all."""
    batching: Batching
    writes: int = 0
    """How often its memory had been written to when it was made."""

    def of(self, row: GraphRow) -> "Traced":
        """Return the outputs of another row, batched like these."""
        return Traced(row, row.axes, self.batching)

    @property
    def form(self) -> tuple[tuple[int, ...], Batching]:
        return self.axes, self.batching

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.batching.full(self.axes, self.batching.size)

    @property
    def shape(self) -> list[TracedSize]:
        """Return `sizes`, each of which remembers where it came from."""
        row, (_, at, inner) = self.row, self.batching
        origins = [frozenset({(row, axis)}) for axis in range(1, len(self.axes) + 1)]
        batch = frozenset({(row, 0)})
        origins[at : at + bool(inner)] = [batch.union(*origins[at : at + bool(inner)])]
        return list(map(TracedSize.of, self.sizes, origins))

    def dim(self) -> int:
        return len(self.axes) + (not self.batching.inner)

    def numel(self) -> int:
        return prod(self.axes) * self.batching.size

    def position(self, dim: int) -> int:
        if not -(rank := self.dim()) <= dim < rank:
            message = f"the call names axis {dim} of a tensor that has {rank}"
            raise Inexact(cause=Refusal("bad-axis", message))
        return dim % rank

    def axis(self, dim: int) -> int:
        """Return PyTorch's `dim` as a spec counts the axes of one sample."""
        dim, (size, at, inner) = self.position(dim), self.batching
        if dim == at and (size > 1 or not inner):
            raise AcrossBatch
        return dim + 1 if inner or dim < at else dim

    @property
    def frames(self) -> bool | None:
        """Return the key `per_frame` for a layer that takes the batch first."""
        if self.batching.at:
            raise AcrossBatch
        return True if self.batching.inner else None

    @property
    def frame(self) -> tuple[int, ...]:
        """Return the axes of one frame, or of the sample if it has no frames."""
        return self.axes[1:] if self.frames else self.axes

    def is_batched_like(self, other: "Traced") -> bool:
        _, at, inner = self.batching
        is_alike = (self.batching, len(self.axes)) == (other.batching, len(other.axes))
        return is_alike and (not inner or self.axes[at : at + 1] == other.axes[at : at + 1])


@dataclass(slots=True)
class Derived:
    """A tensor that is worked out from weights, noise and constants alone."""

    parameters: tuple[torch.Tensor, ...]
    recipe: str
    products: dict[object, int] = field(default_factory=dict)
    """The MACs of each step that has some. The first row to use a step counts it."""
    form: str = ""
    """It is "reshaped" or "transposed" if the tensor is just such a view of one parameter."""


def upstream_rows(*tensors: Traced) -> set[GraphRow]:
    """Return all the rows that the tensors are made from."""
    seen, pending = set(), [each.row for each in tensors]
    while pending:
        if (row := pending.pop()) not in seen:
            seen.add(row)
            pending += row.inputs
    return seen
