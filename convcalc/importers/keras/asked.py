"""The shapes that code asks for while it builds a model. What it works out from them holds for
that input alone."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from convcalc.diagnostics import Span


class Sizes(tuple[Any, ...]):
    """A shape with its batch axis, which notes the axes that are looked at."""

    used: set[int]

    def __new__(cls, sizes: Iterable[Any]) -> Self:
        shape = super().__new__(cls, sizes)
        shape.used = set()
        return shape

    def __getitem__(self, key: Any) -> Any:
        found, axes = super().__getitem__(key), range(len(self))[key]
        self.used.update(axes if isinstance(axes, range) else [axes])
        return found

    def __iter__(self) -> Iterator[Any]:
        self.used.update(range(len(self)))
        return super().__iter__()

    def __eq__(self, other: object) -> bool:
        return bool(self[:] == other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__

    # TensorFlow's shapes have these too.
    def as_list(self) -> list[Any]:
        return list(self)

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank


class Asked(NamedTuple):
    position: int
    """Among the outputs of its layer."""
    sizes: Sizes
    span: Span | None

    def holds_for(self, axes: Sequence[int]) -> bool:
        """Whether a sample of this shape has each size that the code used."""
        now = dict(enumerate(axes, 1))
        used = {at: self.sizes[at] for at in self.sizes.used - {0}}
        return all(now.get(at) == size for at, size in used.items() if type(size) is int)
