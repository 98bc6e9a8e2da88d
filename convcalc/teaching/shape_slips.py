"""The slips behind a wrong shape, activation size or receptive field."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from convcalc import layers
from convcalc.engine.row import Row
from convcalc.layers import Window
from convcalc.teaching.slips import (
    Changes,
    Names,
    Slip,
    alone_and_in_pairs,
    changed_parts,
    effective,
)
from convcalc.teaching.working import times

# Among small numbers, two slips give almost any side by chance, and one slip any size.
_SMALLEST_FOR_PAIRS = 100
_SMALLEST_SIZE = 40
_MOST_TERMS = 8

_WrongMap = tuple[Slip, Sequence[int]]
"""A slip, and the height and width that it gives."""


class _Side(NamedTuple):
    """⌊(n + 2p − f)/s⌋ + 1, along one axis."""

    size: int
    padding: tuple[int, ...]
    extent: int
    stride: int
    rounds_up: bool = False
    plus: int = 1

    @property
    def value(self) -> int:
        room = self.size + sum(self.padding) - self.extent
        return (-(-room // self.stride) if self.rounds_up else room // self.stride) + self.plus

    def __str__(self) -> str:
        sides = self.padding
        added = [f"2·{sides[0]:,}"] if sides[1:] and sides[0] == sides[1] else map(str, sides)
        room = f"({' + '.join([f'{self.size:,}', *added])} − {self.extent:,})"
        opening, closing = "⌈⌉" if self.rounds_up else "⌊⌋"
        return f"{opening}{room}/{self.stride:,}{closing}{' + 1' * self.plus} = {self.value:,}"


def _wrong_sides(layer: layers.Layer, size: int, window: Window) -> tuple[_Side, Changes]:
    before, after = window.before, window.after
    rounds_up = getattr(layer, "ceil_mode", False)
    right = _Side(size, (before, after), window.extent, window.stride, rounds_up)
    if not isinstance(layer, layers.Sliding):
        return right, {"padding-once": ("padding", (before,))}
    changes: Changes = {
        "rounded-up": ("rounds_up", True),
        "plus-one-forgotten": ("plus", 0),
        "dilation-ignored": ("extent", window.kernel),
        "stride-ignored": ("stride", 1),
    }
    if before and after:
        changes["padding-once"] = "padding", (before,)
    if before or after:
        changes["padding-ignored"] = "padding", ()
    return right, effective(right, changes)


def _wrong_maps(row: Row) -> tuple[list[_WrongMap], list[_WrongMap]]:
    """Those that one slip gives, and those that two give."""
    layer, shape = row.layer, row.arriving[0]
    if isinstance(layer, layers.Pad):
        windows = [Window(1, 1, 1, *sides) for sides in layer.sides(shape)]
    elif isinstance(layer, layers.Sliding) and not isinstance(layer, layers.ConvTranspose):
        windows = layer.windows(shape)
    else:
        return [], []
    axes = [_wrong_sides(layer, *axis) for axis in zip(shape.spatial, windows, strict=True)]
    parts = {name: part for _, changes in axes for name, (part, _) in changes.items()}

    def worked(names: Names) -> _WrongMap:
        if names == ("stride-ignored",) and layer.padding == "same":
            return Slip(names), shape.spatial
        sides = [side._replace(**changed_parts(changes, names)) for side, changes in axes]
        numbers = " and ".join(dict.fromkeys(map(str, sides)))
        return Slip(names, numbers * isinstance(layer, layers.Sliding)), [s.value for s in sides]

    alone, pairs = alone_and_in_pairs(parts)
    wrong = list(map(worked, alone))
    if shape.spatial not in (row.output.spatial, *(tuple(sides) for _, sides in wrong)):
        wrong.append((Slip(("size-kept",)), shape.spatial))
    is_large = min(row.output.spatial) >= _SMALLEST_FOR_PAIRS
    return wrong, list(map(worked, pairs)) if is_large else []


def _wrong_depths(row: Row) -> list[tuple[str, int]]:
    layer, shape, depth = row.layer, row.arriving[0], row.output.channels
    depths = []
    if isinstance(layer, layers.Convolution):
        depths = [
            ("depth-from-input", shape.channels),
            ("depth-multiplied", depth * shape.channels),
        ]
    elif isinstance(layer, layers.Pool):
        depths = [("depth-resized", layer.positions(depth, layer.windows(shape)[0]))]
    elif isinstance(layer, layers.Pad):
        before, after = layer.sides(shape)[0]
        depths = [("depth-resized", depth + more) for more in {before, before + after}]
    return [(name, wrong) for name, wrong in depths if 0 < wrong != depth]


def shape_slips(row: Row, given: tuple[int, ...] | int) -> list[Slip]:
    """`given` is a shape, or an activation size."""
    right = row.output
    if not row.arriving or (isinstance(given, int) and given < _SMALLEST_SIZE):
        return []
    if isinstance(row.layer, layers.Flatten):
        face = prod(row.arriving[0].spatial)
        return [Slip(("depth-forgotten",))] * (given in (face, (face,), (face, 1)))
    if given == prod(right.spatial) and right.spatial:
        return [Slip(("depth-forgotten",), f"{times(right.spatial)} = {given:,}")]
    if given in ((right.channels, *right.spatial), (*right.spatial, right.channels)):
        return [Slip(("other-layout",))]
    depths = _wrong_depths(row)

    def gives(sides: Sequence[int], depth: int) -> bool:
        wrong = right.with_(sides, depth)
        return min(wrong.axes) > 0 and given in (wrong.axes, wrong.size)

    alone, pairs = _wrong_maps(row)
    # A shape shows its sides and its depth apart, so chance does not join those two.
    joins = isinstance(given, tuple) or right.size >= _SMALLEST_FOR_PAIRS
    tries = [
        [slip for slip, sides in alone if gives(sides, right.channels) or given == tuple(sides)]
        + [Slip((name,)) for name, depth in depths if gives(right.spatial, depth)],
        [
            slip._replace(names=(*slip.names, name))
            for slip, sides in alone * joins
            for name, depth in depths
            if gives(sides, depth)
        ],
        [slip for slip, sides in pairs if gives(sides, right.channels)],
    ]
    return next(filter(None, tries), [])


def field_slips(rows: Sequence[Row], given: tuple[int, ...]) -> list[Slip]:
    """`rows` lead from the input to the layer whose receptive field was asked."""
    windows = [
        row.layer.windows(row.arriving[0]) for row in rows if isinstance(row.layer, layers.Sliding)
    ]
    if len(set(map(len, windows))) != 1:
        return []
    axes = [[window.extent for window in axis] for axis in zip(*windows, strict=True)]
    unstrided = tuple(1 + sum(extents) - len(extents) for extents in axes)
    steps = "".join(f" + ({extent:,} − 1)" for extent in axes[0])
    numbers = f"1{steps} = {unstrided[0]:,}" if len(windows) <= _MOST_TERMS else ""
    wrong = {
        Slip(("field-without-stride",), numbers): unstrided,
        Slip(("field-of-one-layer",)): tuple(extents[-1] for extents in axes),
    }
    return [slip for slip, field in wrong.items() if given in (field, tuple({*field}))]
