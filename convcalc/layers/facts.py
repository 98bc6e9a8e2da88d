"""The words in which a layer states its facts, so that no other part needs a list of types."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Literal, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Family:
    """What the layers of one kind are to a reader of the table or the picture."""

    noun: str = "other layers"
    """Under which the footer sums their parameters."""
    hue: str = "plain"
    """A key of the picture's colours."""
    adds_depth: bool = False
    """Whether it counts among the layers with weights."""


INPUT, FUNCTION, NORM, ARRANGING, BORDER = Family(), Family(), Family(), Family(), Family()
CONVOLUTION = Family("convolutions", "conv", adds_depth=True)
TRANSPOSED = Family("convolutions", "grow", adds_depth=True)
DENSE = Family("dense layers", "dense", adds_depth=True)
EMBEDDING = Family("embeddings", "dense")
RECURRENT = Family("recurrent layers", "dense", adds_depth=True)
ATTENTION = Family("attention", "dense", adds_depth=True)
CUSTOM = Family("custom rows")
POOL, UPSAMPLING, MERGE = Family(hue="pool"), Family(hue="grow"), Family(hue="skip")


class Mark(Enum):
    """What a field's annotation may say about its key."""

    PER_AXIS = auto()
    """It holds one value, or one for each spatial axis."""
    AXES = auto()
    """It names axes, which mean something else in another layout."""
    HIDDEN = auto()
    """The Settings column leaves it out."""
    ALWAYS_SHOWN = auto()
    UNCOMPARED = auto()
    """It makes no other network: it is a claim, a spelling, or a matter of training."""


PerAxis = Annotated[T, Mark.PER_AXIS]
NamesAxes = Annotated[T, Mark.AXES]
Hidden = Annotated[T, Mark.HIDDEN]
Shown = Annotated[T, Mark.ALWAYS_SHOWN]
Uncompared = Annotated[T, Mark.UNCOMPARED]
Incidental = Annotated[T, Mark.HIDDEN, Mark.UNCOMPARED]


class Window(NamedTuple):
    """A kernel's settings on one axis, with padding in cells."""

    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    def overhang(self, size: int, count: int) -> int:
        """How far the last of `count` windows reaches past the input; negative if it stops short."""
        return (count - 1) * self.stride + self.extent - size - self.before


Motion = Literal["slides", "paints", "interpolates"]


class Along(NamedTuple):
    """An axis of the output that runs along an `axis` of an input: through a window, or else
    cell for cell."""

    axis: int
    window: Window | None = None
    motion: Motion = "slides"


Reach = tuple[Along | None, ...]
"""One for each axis of the output. Every cell depends on all of an input's axis that none names."""
