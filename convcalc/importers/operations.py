"""The operations that every format has, written as layers in one way.

An importer subclasses `Operations` to say how a row is added. Axes count as in the frameworks.
"""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any, Generic, TypeVar

from convcalc.importers.builder import Inexact

T = TypeVar("T")
"""The importer's own kind of tensor."""
LayerKeys = dict[str, Any]

_PLAIN = "relu relu6 selu silu mish hardswish sigmoid tanh softplus softsign exp log abs"
_NEGATED = {"type": "rescale", "factor": -1}
_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1}
FUNCTIONS: dict[str, list[LayerKeys]] = {
    **{name: [{"type": name}] for name in _PLAIN.split()},
    **{name: [{"type": "power", "exponent": value}] for name, value in _EXPONENTS.items()},
    **{name: [_NEGATED] for name in ("neg", "negative")},
    "swish": [{"type": "silu"}],
    "hardsilu": [{"type": "hardswish"}],
    "exponential": [{"type": "exp"}],
    "absolute": [{"type": "abs"}],
    "logsigmoid": [_NEGATED, {"type": "softplus"}, _NEGATED],
}
"""The layers of each function that takes no settings, by its name without case and `_`."""

# Going backwards takes a row per cell, which suits RGB to BGR and little else.
_MOST_REVERSED = 8


def clip_keys(low: Any, high: Any) -> LayerKeys:
    if low == 0 and high in (None, 6):
        return {"type": "relu6" if high else "relu"}
    return {"type": "clip", "min": low, "max": high}


class Operations(Generic[T]):
    channels_first: bool

    def add(self, kind: str, *inputs: T, part: str = "", **keys: Any) -> T:
        """Add a row. `part` names one that only leads up to the operation's own."""
        raise NotImplementedError

    def axes(self, x: T) -> Sequence[int]:
        """Return the axes of one sample."""
        raise NotImplementedError

    def refusal(self, detail: str) -> BaseException:
        """Return the error to raise. `detail` continues a sentence after the operation's name."""
        return Inexact()

    def unchanged(self, x: T) -> T:
        return x

    def cellwise(self, x: T, keys: LayerKeys, part: str = "") -> T:
        settings = {key: value for key, value in keys.items() if key != "type"}
        return self.add(keys["type"], x, part=part, **settings)

    def reshaped(self, x: T, sizes: Sequence[int]) -> T:
        if not sizes:
            raise self.refusal("that leaves a sample no axis")
        return self.add("reshape", x, shape=list(sizes))

    def axis_key(self, x: T, axis: int) -> int | None:
        """Return `axis` for a key whose default is the channels, or None if it is those."""
        rank = len(self.axes(x))
        return None if axis in ((1, -rank) if self.channels_first else (-1, rank)) else axis

    def function(self, x: T, name: str) -> T:
        for keys in FUNCTIONS[name]:
            x = self.cellwise(x, keys)
        return x

    def clipped(self, x: T, low: Any, high: Any) -> T:
        return self.cellwise(x, clip_keys(low, high))

    def rescaled(self, x: T, factor: Any = 1, offset: Any = 0, axis: Any = None) -> T:
        if (factor, offset) == (1, 0):
            return self.unchanged(x)
        factor, offset = None if factor == 1 else factor, offset or None
        along = {"axis": axis} if axis else {}
        return self.cellwise(x, {"type": "rescale", "factor": factor, "offset": offset, **along})

    def with_numbers(
        self,
        kind: str,
        x: T,
        values: Sequence[float],
        *,
        come_first: bool = False,
        axis: Any = None,
    ) -> T:
        """Do arithmetic with one fixed number, or with one for each channel or cell of `axis`."""
        rescaled = partial(self.rescaled, axis=axis)

        def tidy(numbers: Sequence[float]) -> Any:
            return list(numbers) if numbers[1:] else numbers[0]

        match kind:
            case "add":
                return rescaled(x, offset=tidy(values))
            case "subtract" if come_first:
                return rescaled(x, -1, tidy(values))
            case "subtract":
                return rescaled(x, offset=tidy([-value for value in values]))
            case "multiply":
                return rescaled(x, tidy(values))
            case "divide" if come_first:
                return rescaled(
                    self.cellwise(x, FUNCTIONS["reciprocal"][0], "inverse"), tidy(values)
                )
            case "divide" if all(values):
                return rescaled(x, tidy([1 / value for value in values]))
            case "power" if not (values[1:] or come_first):
                return self.cellwise(x, {"type": "power", "exponent": values[0]})
            case "maximum" if not values[1:]:
                return self.clipped(x, values[0], None)
            case "minimum" if not values[1:]:
                return self.clipped(x, None, values[0])
        raise self.refusal("with this constant")

    def reduced(self, x: T, mode: str, axes: Sequence[int], keeps: bool, part: str = "") -> T:
        """Reduce over `axes`, which count from the front."""
        rank, first = len(self.axes(x)), 1 + self.channels_first
        is_global = sorted(axes) == [*range(first, first + rank - 1)] and 0 < len(axes) <= 3
        if is_global and mode in ("mean", "max"):
            kind = "global_avgpool" if mode == "mean" else "global_maxpool"
            return self.add(kind, x, part=part, keepdims=keeps or None)
        return self.add("reduce", x, part=part, axis=list(axes), mode=mode, keepdims=keeps or None)

    def by_root_mean_square(self, x: T, axes: Sequence[int], eps: float) -> T:
        squares = self.add("power", x, part="squares", exponent=2)
        mean = self.reduced(squares, "mean", axes, True, "mean")
        root = {"type": "power", "exponent": 0.5}
        root_mean = self.add("rescale", mean, part="root", offset=eps, activation=root)
        return self.add("divide", x, root_mean, part="divided")

    def sliced(self, x: T, axis: int, cut: slice, part: str = "") -> T:
        """Slice one axis. The bounds stay as written, so that they hold for any input size."""
        size, along = self.axes(x)[axis - 1], self.axis_key(x, axis)
        step = 1 if cut.step is None else cut.step
        if step < 0:
            if len(cells := range(size)[cut]) > _MOST_REVERSED or not cells:
                raise self.refusal(f"that reverses more than {_MOST_REVERSED} cells, or none")
            ones = [self.sliced(x, axis, slice(at, at + 1), f"at{at}") for at in cells]
            return self.add("concat", *ones, part=part, axis=along) if ones[1:] else ones[0]
        start = max(cut.start or 0, -size)
        stop = None if cut.stop is None or cut.stop > size else cut.stop
        if (start, stop, step) == (0, None, 1):
            return self.unchanged(x)
        step = min(step, size) if min(step, size) > 1 else None
        return self.add("slice", x, part=part, channels=[start, stop], axis=along, step=step)

    def split(self, x: T, axis: int, edges: Sequence[int]) -> list[T]:
        cuts = enumerate(pairwise(edges), 1)
        return [self.sliced(x, axis, slice(*ends), f"part{number}") for number, ends in cuts]

    def written_out(self, x: T, index: Sequence[Any]) -> list[Any]:
        """Return `index` with an item for each axis, the batch first, and None for a new axis."""
        items, rank = list(index), len(self.axes(x)) + 1
        if not all(item is None or item is ... or isinstance(item, int | slice) for item in items):
            raise self.refusal("with an index that is not a number or a slice")
        if (spare := rank - sum(isinstance(item, int | slice) for item in items)) < 0:
            raise IndexError(f"has more indices than its input's {rank} axes")
        gap = items.index(...) if ... in items else len(items)
        items[gap : gap + 1] = [slice(None)] * spare
        return items

    def indexed(self, x: T, items: Sequence[Any]) -> T:
        """Index `x` with `items`, which come from `written_out` and leave out the batch."""
        named = [item for item in items if item is not None]
        reshapes = not all(isinstance(item, slice) for item in items)
        cuts = [(axis, item) for axis, item in enumerate(named, 1) if item != slice(None)]
        for axis, item in cuts:
            part = f"axis{axis}" if reshapes or axis != cuts[-1][0] else ""
            if isinstance(item, slice):
                x = self.sliced(x, axis, item, part)
            else:
                cell = [item, item + 1 or None]
                x = self.add("slice", x, part=part, channels=cell, axis=self.axis_key(x, axis))
        if not reshapes:
            return x if cuts else self.unchanged(x)
        sizes = iter(self.axes(x))
        after = [(item, 1 if item is None else next(sizes)) for item in items]
        return self.reshaped(x, [size for item, size in after if not isinstance(item, int)])
