"""The terms in which a layer states its facts, so that no other code needs a list of types."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Literal, NamedTuple, TypeVar

T = TypeVar("T")


@dataclass(eq=False)
class Family:
    """A group of layer types that the table, the lints and the picture treat alike."""

    noun: str = "other layers"
    """The noun under which the footer sums their parameters."""
    color: str = "plain"
    """A key of the picture's colours."""
    depth_noun: str = ""
    """What it is called among the layers with weights, if it counts as one."""
    is_convnet: bool = True
    """Whether the usual advice on ConvNets holds for it and the layers after it."""


INPUT, FUNCTION, NORM, ARRANGING, BORDER = Family(), Family(), Family(), Family(), Family()
CONVOLUTION = Family("convolutions", "conv", "conv")
TRANSPOSED = Family("convolutions", "grow", "conv")
DENSE = Family("dense layers", "dense", "dense")
EMBEDDING = Family("embeddings", "dense", is_convnet=False)
RECURRENT = Family("recurrent layers", "sequence", "recurrent", is_convnet=False)
ATTENTION = Family("attention", "sequence", "attention", is_convnet=False)
CUSTOM = Family("custom rows", "custom", is_convnet=False)
LEARNED, PRODUCT = Family(color="dense", is_convnet=False), Family(color="skip", is_convnet=False)
POOL, UPSAMPLING, MERGE = Family(color="pool"), Family(color="grow"), Family(color="skip")


class KeyTag(Enum):
    """What a field's annotation says of how its key is shown and compared."""

    PER_AXIS = auto()
    """It holds one value, or one for each spatial axis."""
    HIDDEN = auto()
    """The Settings column leaves it out."""
    INFERABLE = auto()
    """It is hidden because the figures tell it, as they do `filters`. A blank table shows it."""
    ALWAYS_SHOWN = auto()
    UNCOMPARED = auto()
    """`diff` ignores it, as it is a claim, a spelling, or a matter of training."""


PerAxis = Annotated[T, KeyTag.PER_AXIS]
Hidden = Annotated[T, KeyTag.HIDDEN]
Inferable = Annotated[T, KeyTag.HIDDEN, KeyTag.INFERABLE]
Shown = Annotated[T, KeyTag.ALWAYS_SHOWN]
Uncompared = Annotated[T, KeyTag.UNCOMPARED]
HiddenUncompared = Annotated[T, KeyTag.HIDDEN, KeyTag.UNCOMPARED]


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
        """Return how far the last of `count` windows ends past the input. It may be negative."""
        return (count - 1) * self.stride + self.extent - size - self.before


WindowKind = Literal["sliding", "transposed", "interpolating"]


class InputAxis(NamedTuple):
    """The input axis that an output axis runs along, through a `window` or else cell for cell."""

    axis: int
    window: Window | None = None
    window_kind: WindowKind = "sliding"


Reach = tuple[InputAxis | None, ...]
"""Which cells of an input an output cell depends on, with an item for each axis of the output.
An output cell depends on the whole of any input axis that no item names."""
