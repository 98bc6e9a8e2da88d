"""One call of a layer or an operator: its settings, and the rows that it becomes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from convcalc.diagnostics import Span, SpecError
from convcalc.importers.builder import Builder, Tensor
from convcalc.importers.keras.config import malformed
from convcalc.importers.operations import Operations
from convcalc.wording import shown

Settings = dict[str, Any]

_WEIGHTED = frozenset(
    [
        *("conv", "depthwise_conv", "separable_conv", "conv_transpose", "dense", "prelu"),
        *("batchnorm", "layernorm", "groupnorm", "instancenorm", "scale", "normalize"),
    ]
)


class NoShape(Exception):
    """The translation depends on a shape, and the model is broken before it."""


class KerasBuilder(Builder):
    is_keras2 = False
    batch: int | None = None
    """The batch size, if the model fixes one."""


@dataclass
class Site(Operations[Tensor]):
    builder: KerasBuilder
    name: str
    kind: str
    settings: Settings
    identities: Sequence[Hashable]
    """Calls that have one of these in common use the same weights."""
    trainable: bool

    def __post_init__(self) -> None:
        self.channels_first = self.builder.context.channels_first

    def refusal(self, detail: str) -> SpecError:
        return self.unsupported(detail)

    def unchanged(self, x: Tensor) -> Tensor:
        """Every layer of the file has a row."""
        return self.add("identity", x)

    def __getitem__(self, key: str) -> Any:
        """A setting that goes into the spec as it is, where its type is checked."""
        if (value := self.settings.get(key)) is None:
            raise self.malformed(f"needs `{key}`")
        return value

    def get(self, *keys: str, default: Any = None) -> Any:
        """The first of `keys` that is set: Keras 2, Keras 3 and TensorFlow often differ."""
        values = (self.settings.get(key) for key in keys)
        return next((value for value in values if value is not None), default)

    def number(self, *keys: str, default: float | None = None) -> float:
        value = self.get(*keys, default=default)
        if type(value) not in (int, float) or not abs(value) < 1e300:
            raise self.malformed(f"needs a number as `{keys[0]}`, not {shown(value)}")
        return value  # type: ignore[no-any-return]

    def integers(self, value: Any, what: str) -> list[int]:
        """One whole number, or a list of them."""
        values = value if isinstance(value, list) else [value]
        if any(type(each) is not int for each in values):
            raise self.malformed(f"needs whole numbers as its {what}, not {shown(value)}")
        return values

    def sizes(self, value: Any, count: int) -> list[int]:
        sizes = self.integers(value, "size")
        if len(sizes) != count or not all(0 < size < 2**31 for size in sizes):
            raise self.malformed(f"cannot have a size of {shown(value)}")
        return sizes

    def malformed(self, problem: str) -> SpecError:
        return malformed(f"{self.name} ({shown(self.kind)}) {problem}", Span(self.builder.source))

    def unsupported(self, detail: str = "", *advice: str) -> SpecError:
        what = f"{shown(self.kind, 80)} {detail}".strip()
        return self.builder.unsupported(f"{what}, in the layer `{self.name}`", None, *advice)

    def axes(self, x: Tensor) -> tuple[int, ...]:
        if x.shape is None:
            raise NoShape(self.name)
        return x.shape.axes

    def axis(self, x: Tensor, value: Any) -> Any:
        """A Keras axis, or several, for a key whose default is the channels."""
        axes = self.integers(value, "axis")
        if 0 in axes:
            raise self.unsupported("along the batch axis")
        if len(axes) != 1:
            return axes
        return self.axis_key(x, axes[0]) if x.shape else axes[0]

    def position(self, value: Any, rank: int) -> int:
        """An axis as an index among a sample's `rank` axes."""
        if type(value) is not int or not -rank - 1 <= value <= rank:
            raise self.malformed(f"has no axis {shown(value)}")
        if value % (rank + 1) == 0:
            raise self.unsupported("along the batch axis")
        return value % (rank + 1) - 1

    def part(self, part: str) -> "Site":
        identities = [(each, part) for each in self.identities]
        return replace(self, name=f"{self.name}_{part}", identities=identities)

    def add(self, kind: str, *inputs: Tensor, part: str = "", **keys: Any) -> Tensor:
        """A row with the layer's name, or, for a step before or after it, with `part` added."""
        name = f"{self.name}_{part}" if part else self.name
        fused = keys.get("activation")
        if kind not in _WEIGHTED and not (isinstance(fused, dict) and fused["type"] in _WEIGHTED):
            return self.builder.add(kind, name, *inputs, **keys)
        row = self.builder.add(
            kind, name, *inputs, **keys, trainable=None if self.trainable else False
        )
        self.builder.share(row.name, [(each, part) for each in self.identities])
        return row

    def in_layout(
        self, x: Tensor, dims: int, add: Callable[[Tensor], Tensor], data_format: Any = None
    ) -> Tensor:
        """A spec has one layout, so a layer that has the other goes between two permutes."""
        data_format = data_format or self.get("data_format", default="channels_last")
        if data_format not in ("channels_first", "channels_last"):
            raise self.malformed(f"cannot have the `data_format` {shown(data_format)}")
        is_first = data_format == "channels_first"
        if is_first == self.builder.context.channels_first:
            return add(x)
        to_last, to_first = [*range(2, dims + 2), 1], [dims + 1, *range(1, dims + 1)]
        there, back = (to_last, to_first) if is_first else (to_first, to_last)
        y = add(self.add("permute", x, part="in", axes=there))
        is_vector = len(self.axes(y)) == 1
        return y if is_vector else self.add("permute", y, part="out", axes=back)
