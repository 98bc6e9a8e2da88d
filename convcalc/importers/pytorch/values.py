"""What the model's code handles in place of tensors and their sizes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from math import prod
from typing import Any, NoReturn, Self

import torch

from convcalc.importers.builder import Tensor
from convcalc.importers.scripts.failures import Refusal, Unsupported
from convcalc.importers.scripts.places import Place

# A prime that no model has as a size, so that the batch is known even after `len` or `int`.
BATCH = 10_007


@dataclass(eq=False)
class ModuleCall:
    """One call of a module."""

    path: str
    module: torch.nn.Module
    rows: list["Recorded"] = field(default_factory=list)
    """Those that it made itself."""
    has_inner_rows: bool = False


@dataclass(eq=False)
class Recorded:
    """A layer that an operation became. It is named once the whole model has run."""

    kind: str
    keys: dict[str, Any]
    inputs: tuple["Recorded", ...]
    like: "Recorded | None"
    tensor: Tensor
    axes: tuple[int, ...]
    """For a broken layer, a likely shape with which the model's code can go on."""
    is_broken: bool
    call: ModuleCall
    place: Place | None
    name: str | None = None
    """Set for an input, and for a layer that goes by the name of its weights."""
    is_kept: bool = False
    """It has a row even if nothing reads it, as an input does, or whatever has a count."""
    parameters: frozenset[int] = frozenset()
    """The `id` of each parameter that it counts."""
    shares: "Recorded | None" = None
    is_claim: bool = False
    """A reshape that holds numbers which the user wrote, and so may fail on another input."""
    is_measured: bool = False
    """A pad whose amounts were worked out from a shape."""


class Size(int):
    """A number that was read from a shape, or worked out from one: it follows the input."""

    origins: frozenset[tuple[Recorded, int]]
    """The rows and axes that it came from."""

    @classmethod
    def of(cls, value: int, origins: frozenset[tuple[Recorded, int]]) -> Self:
        made = cls(value)
        made.origins = origins
        return made


def _keeping_origins(operation: Callable[..., Any]) -> Callable[..., Any]:
    def method(size: Size, *other: Any) -> Any:
        result = operation(size, *other)
        return Size.of(result, origins_of(size, *other)) if isinstance(result, int) else result

    return method


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "mod", "pow", "neg"):
    setattr(Size, f"__{_name}__", _keeping_origins(getattr(int, f"__{_name}__")))


def origins_of(*sizes: object) -> frozenset[tuple[Recorded, int]]:
    return frozenset().union(*(size.origins for size in sizes if isinstance(size, Size)))


class Traced(torch.Tensor):
    """A batch of a row's outputs. It has a shape and no values; the tracer takes its operations."""

    row: Recorded
    axes: tuple[int, ...]
    """The row's, except that one number per sample may have no axis at all."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, row: Recorded, axes: tuple[int, ...] | None = None) -> Self:
        made: Self = torch.Tensor._make_wrapper_subclass(cls, (), device=torch.device("cpu"))
        made.row, made.axes = row, row.axes if axes is None else axes
        return made

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only what the tracer cannot see gets here, such as an old script's `Variable(x)`."""
        if func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            return args[0].same()
        raise Unsupported(f"`{func}` called from TorchScript, an extension or another thread")

    def same(self) -> "Traced":
        """A copy, which an operation in place on this one leaves as it is."""
        return Traced.of(self.row, self.axes)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        sizes = (Size.of(n, frozenset({(self.row, at)})) for at, n in enumerate(self.axes, 1))
        return torch.Size([BATCH, *sizes])

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return len(self.axes) + 1

    def numel(self) -> int:
        return prod(self.shape)

    def __len__(self) -> int:
        return BATCH

    def __iter__(self) -> NoReturn:
        raise Unsupported("a loop over the samples of a batch")

    def __repr__(self) -> str:  # type: ignore[override]
        return f"tensor(..., size=(batch, {', '.join(map(str, self.axes))}))"

    def __format__(self, spec: str) -> str:
        return repr(self)

    ndimension, nelement, ndim = dim, numel, property(dim)

    def axis(self, dim: int, operation: str) -> int:
        """`dim` counted from the front, where 0 would be the batch."""
        if not -self.dim() <= dim < self.dim():
            message = f"`{operation}` names axis {dim} of a tensor that has {self.dim()}"
            raise Refusal("bad-axis", message)
        if dim % self.dim() == 0:
            raise Unsupported(f"`{operation}` along the batch axis")
        return dim % self.dim()


class Stack(Traced):
    """Outputs stacked in front of the batch axis, which only a reduction makes a layer again."""

    parts: list[Traced]

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size([len(self.parts), *self.parts[0].shape])

    def __len__(self) -> int:
        return len(self.parts)


def tensors_in(value: object) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors_in(item)
    elif isinstance(value, Mapping):
        yield from tensors_in(list(value.values()))
    elif is_dataclass(value):
        yield from tensors_in(getattr(value, "__dict__", None))
    elif isinstance(value, torch.distributions.Distribution):
        yield from tensors_in(vars(value))
