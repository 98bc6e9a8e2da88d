"""The usual mistakes, each worked out to see whether it gives a wrong answer exactly.

A sum has parts, and a slip puts something else in the place of one. Two slips go together when
they change different parts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from math import prod
from typing import Any, NamedTuple, TypeVar

from convcalc import layers
from convcalc.engine.row import Row
from convcalc.layers import Window
from convcalc.teaching.working import times

DESCRIPTIONS = {
    "bias-forgotten": "the bias forgotten",
    "bias-once": "one bias for the whole layer, though each filter or unit has its own",
    "bias-added": "biases counted where there are none to count",
    "channels-forgotten": "the input channels forgotten",
    "groups-ignored": "the groups ignored",
    "one-filter": "only one filter or unit counted",
    "times-positions": "the parameters multiplied by the positions, though all positions share them",
    "batchnorm-other-framework": (
        "batch norm's running mean and variance, which Keras counts as parameters "
        "and PyTorch and textbooks do not"
    ),
    "positions-forgotten": "the filters applied once, not at every position",
    "input-positions": "the input's positions counted, not the output's",
    "macs-doubled": "doubled, though a multiplication and its addition are one MAC",
    "flops-halved": "the MACs given, though here each MAC is two FLOPs",
    "rounded-up": "rounded up, where the formula rounds down",
    "plus-one-forgotten": "the + 1 forgotten",
    "padding-once": "the padding added once, though it goes on both sides",
    "padding-ignored": "the padding ignored",
    "dilation-ignored": "the dilation ignored",
    "stride-ignored": "the stride ignored",
    "size-kept": "the height and width left as they came in",
    "depth-from-input": "the depth taken from the input, though each filter gives one channel",
    "depth-multiplied": "the depth multiplied by the input's, though a filter sums over those channels",
    "depth-resized": "the depth resized, though only the height and width are",
    "depth-forgotten": "the depth left out of the size",
    "other-layout": "the channels written at the other end",
    "field-without-stride": "the strides of the earlier layers ignored",
    "field-of-one-layer": "the layer's own window, without the layers before it",
}

# Among small numbers, two slips give almost any count by chance, and one slip any size.
_SMALLEST_FOR_PAIRS = 100
_SMALLEST_SIZE = 40

Names = tuple[str, ...]
Changes = Mapping[str, tuple[str, Any]]
"""For each slip, the part of the sum that it changes, and to what."""


class Slip(NamedTuple):
    names: Names
    numbers: str = ""
    """The wrong working, with its result."""

    @property
    def name(self) -> str:
        return "+".join(self.names)

    def __str__(self) -> str:
        said = "; and ".join(DESCRIPTIONS[name] for name in self.names)
        return f"{said}: {self.numbers}" if self.numbers else said


class _Count(NamedTuple):
    """(face·depth + 1)·filters, at each of some places."""

    face: tuple[int, ...]
    depth: tuple[int, ...]
    filters: int
    biases: int | None
    """None for one to each filter."""
    places: tuple[int, ...] = ()
    doubled: bool = False

    def value(self, figure: str) -> int:
        weights = prod([*self.face, *self.depth, self.filters]) * (figure != "biases")
        biases = (self.filters if self.biases is None else self.biases) * (figure != "weights")
        return (weights + biases) * prod(self.places) * (1 + self.doubled)

    def __str__(self) -> str:
        one, more = times([*self.face, *self.depth]), [*self.places, *[2] * self.doubled]
        filters = [self.filters] * (self.filters != 1)
        if self.biases:
            one, filters = f"{times([*self.face, *self.depth, *filters])} + {self.biases:,}", []
        elif self.biases is None:
            one += " + 1"
        if not filters + more:
            return one
        return f"{one if self.biases == 0 else f'({one})'}·{times(filters + more)}"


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


S = TypeVar("S", _Count, _Side)


def _slipped(right: S, changes: Changes, names: Names) -> S:
    return right._replace(**dict(changes[name] for name in names if name in changes))


def _alone_then_in_pairs(parts: Mapping[str, str], size: int) -> Iterator[list[Names]]:
    """`parts` has the part that each slip changes, and `size` is the right answer."""
    names = [name for name in DESCRIPTIONS if name in parts]
    yield [(name,) for name in names]
    if size >= _SMALLEST_FOR_PAIRS:
        yield [(one, two) for one, two in combinations(names, 2) if parts[one] != parts[two]]


def _real(right: _Count | _Side, changes: Changes) -> Changes:
    return {name: (part, to) for name, (part, to) in changes.items() if getattr(right, part) != to}


def _miscounts(row: Row, figure: str) -> tuple[_Count, Changes] | None:
    layer, counts_products = row.layer, figure in ("macs", "flops")
    if not (row.arriving and (row.macs if counts_products else row.params)):
        return None
    shape = row.arriving[0]
    changes: dict[str, tuple[str, Any]] = {}
    if isinstance(layer, layers.BatchNorm):
        cells, learned = prod(layer.features(shape)), layer.affine * (layer.scale + layer.bias)
        other = learned if layer.counts_statistics else learned + 2
        right = _Count((row.params // cells,), (), cells, 0)
        return (
            (right, {"batchnorm-other-framework": ("face", (other,))})
            if figure == "params"
            else None
        )
    if isinstance(layer, layers.Dense):
        spreads = layer.flattens and shape.spatial
        face, depth = (shape.spatial, shape.channels) if spreads else ((), layer.features(shape))
        right = _Count(face, (depth,), layer.units, None if row.biases else 0)
        places = row.shape[:-1]
    elif isinstance(layer, layers.Convolution):
        face, depth = layer.kernel_sizes(shape), layer.filter_depth(shape)
        right = _Count(face, (depth,), layer.filter_count(shape), None if row.biases else 0)
        places = shape.spatial if layer.motion == "paints" else row.output.spatial
        changes["groups-ignored"] = "depth", (shape.channels,)
    else:
        right, face, places = _Count((), (), 1, 0), (), ()
    changes["one-filter"] = "filters", 1
    if face and right.depth != (1,):
        changes["channels-forgotten"] = "depth", ()
    if counts_products:
        right = right._replace(biases=0, places=places)
        if places:
            changes["positions-forgotten"] = "places", ()
            changes["input-positions"] = "places", shape.spatial
        if right.value("macs") != row.macs:
            right, changes = _Count((row.macs or 0,), (), 1, 0), {}
        elif row.biases:
            changes["bias-added"] = "biases", None
        right = right._replace(doubled=figure == "flops")
        changes["flops-halved" if right.doubled else "macs-doubled"] = "doubled", not right.doubled
        return right, _real(right, changes)
    if (right.value("weights"), right.value("biases")) != (row.weights, row.biases):
        right, changes = _Count((row.weights,), (), 1, row.biases), {}
    elif not row.biases:
        changes["bias-added"] = "biases", None
    if row.biases:
        changes |= {"bias-forgotten": ("biases", 0), "bias-once": ("biases", 1)}
    if isinstance(layer, layers.Convolution):
        changes["times-positions"] = "places", places
    return right, _real(right, changes)


def count_slips(rows: Sequence[Row], figure: str, given: int, right: int) -> list[Slip]:
    """Slips that turn `right` into `given` when made in every one of `rows` where they can be."""
    alike = {(id(row.layer), row.arriving, row.params): row for row in rows}
    repeats = Counter((id(row.layer), row.arriving, row.params) for row in rows)
    sums = [
        (*found, repeats[key]) for key, row in alike.items() if (found := _miscounts(row, figure))
    ]
    parts = {name: part for _, changes, _ in sums for name, (part, _) in changes.items()}

    def error(names: Names) -> int:
        return sum(
            (_slipped(count, changes, names).value(figure) - count.value(figure)) * repeat
            for count, changes, repeat in sums
        )

    def working(names: Names) -> str:
        if len(rows) > 1 or figure in ("weights", "biases"):
            return ""
        return f"{_slipped(*sums[0][:2], names)} = {given:,}"

    for choices in _alone_then_in_pairs(parts, right):
        if fitting := [names for names in choices if right + error(names) == given]:
            return [Slip(names, working(names)) for names in fitting]
    return []


def _wrong_sides(layer: layers.Layer, size: int, window: Window) -> tuple[_Side, Changes]:
    before, after = window.before, window.after
    rounds_up = getattr(layer, "ceil_mode", False)
    right = _Side(size, (before, after), window.extent, window.stride, rounds_up)
    if not isinstance(layer, layers.Sliding):
        return right, {"padding-once": ("padding", (before,))}
    changes: dict[str, tuple[str, Any]] = {
        "rounded-up": ("rounds_up", True),
        "plus-one-forgotten": ("plus", 0),
        "dilation-ignored": ("extent", window.kernel),
        "stride-ignored": ("stride", 1),
    }
    if before and after:
        changes["padding-once"] = "padding", (before,)
    if before or after:
        changes["padding-ignored"] = "padding", ()
    return right, _real(right, changes)


def _wrong_maps(row: Row) -> Iterator[Iterable[tuple[Slip, Sequence[int]]]]:
    """Heights and widths that one slip gives, and then those that two give."""
    layer, shape = row.layer, row.arriving[0]
    if isinstance(layer, layers.Pad):
        windows = [Window(1, 1, 1, *sides) for sides in layer.sides(shape)]
    elif isinstance(layer, layers.Sliding) and not isinstance(layer, layers.ConvTranspose):
        windows = layer.windows(shape)
    else:
        yield ()
        return
    axes = [_wrong_sides(layer, *axis) for axis in zip(shape.spatial, windows, strict=True)]
    parts = {name: part for _, changes in axes for name, (part, _) in changes.items()}

    def worked(names: Names) -> tuple[Slip, Sequence[int]]:
        if names == ("stride-ignored",) and layer.padding == "same":
            return Slip(names), shape.spatial
        sides = [_slipped(*axis, names) for axis in axes]
        numbers = " and ".join(dict.fromkeys(map(str, sides)))
        return Slip(names, numbers * isinstance(layer, layers.Sliding)), [s.value for s in sides]

    alone, *in_pairs = _alone_then_in_pairs(parts, min(row.output.spatial))
    wrong = list(map(worked, alone))
    if shape.spatial not in (row.output.spatial, *(tuple(sides) for _, sides in wrong)):
        wrong.append((Slip(("size-kept",)), shape.spatial))
    yield wrong
    yield from (map(worked, pairs) for pairs in in_pairs)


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

    alone, *in_pairs = map(list, _wrong_maps(row))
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
        [slip for pairs in in_pairs for slip, sides in pairs if gives(sides, right.channels)],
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
    wrong = {
        Slip(
            ("field-without-stride",), f"1{steps} = {unstrided[0]:,}" * (len(axes[0]) < 9)
        ): unstrided,
        Slip(("field-of-one-layer",)): tuple(extents[-1] for extents in axes),
    }
    return [slip for slip, field in wrong.items() if given in (field, tuple({*field}))]
