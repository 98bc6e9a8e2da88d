"""The slips behind a wrong count of parameters or operations."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from math import log, prod
from typing import NamedTuple

from convcalc import layers
from convcalc.engine.row import Row
from convcalc.teaching.slips import (
    Changes,
    Names,
    Slip,
    alone_and_in_pairs,
    changed_parts,
    effective,
)
from convcalc.teaching.working import times

_MOST_CHANCE = 0.018
"""How often a random wrong count may be given a slip."""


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


def _product(row: Row) -> tuple[_Count, tuple[int, ...], Changes]:
    """A layer's parameters, the places where they are used, and the slips in multiplying out."""
    layer, shape = row.layer, row.arriving[0]
    biases = None if row.biases else 0
    changes: Changes = {"one-filter": ("filters", 1)}
    if isinstance(layer, layers.Dense):
        on_a_map = layer.flattens and shape.spatial
        face, depth = (shape.spatial, shape.channels) if on_a_map else ((), layer.features(shape))
        count, places = _Count(face, (depth,), layer.units, biases), row.shape[:-1]
    elif isinstance(layer, layers.Convolution):
        face, depth = layer.kernel_sizes(shape), layer.filter_depth(shape)
        count = _Count(face, (depth,), layer.filter_count(shape), biases)
        places = shape.spatial if layer.motion == "paints" else row.output.spatial
        changes["groups-ignored"] = "depth", (shape.channels,)
    else:
        return _Count((), (), 1, 0), (), {}
    if face and depth != 1:
        changes["channels-forgotten"] = "depth", ()
    return count, places, changes


def _operations(row: Row, figure: str) -> tuple[_Count, Changes]:
    count, places, changes = _product(row)
    count = count._replace(biases=0, places=places)
    if places:
        changes["positions-forgotten"] = "places", ()
        changes["input-positions"] = "places", row.arriving[0].spatial
    if row.biases:
        changes["bias-added"] = "biases", None
    if count.value("macs") != row.macs:  # it is no single product, as in a separable convolution
        count, changes = _Count((row.least_macs,), (), 1, 0), {}
    is_doubled = figure == "flops"
    changes["flops-halved" if is_doubled else "macs-doubled"] = "doubled", not is_doubled
    return count._replace(doubled=is_doubled), changes


def _parameters(row: Row, figure: str) -> tuple[_Count, Changes]:
    layer = row.layer
    if isinstance(layer, layers.BatchNorm):
        cells = prod(layer.features(row.arriving[0]))
        learned = layer.affine * (layer.scale + layer.bias)
        other = learned if layer.counts_statistics else learned + 2
        count = _Count((row.params // cells,), (), cells, 0)
        return count, {
            "batchnorm-other-framework": ("face", (other,))
        } if figure == "params" else {}
    count, places, changes = _product(row)
    if (count.value("weights"), count.value("biases")) != (row.weights, row.biases):
        count, changes = _Count((row.weights,), (), 1, row.biases), {}
    elif not row.biases:
        changes["bias-added"] = "biases", None
    if row.biases:
        changes |= {"bias-forgotten": ("biases", 0), "bias-once": ("biases", 1)}
    if isinstance(layer, layers.Convolution):
        changes["times-positions"] = "places", places
    return count, changes


def _sums(rows: Sequence[Row], figure: str) -> Iterator[tuple[_Count, Changes, int]]:
    """Each different sum among the rows, its slips, and how many rows have it."""
    keys = [(id(row.layer), row.arriving, row.params) for row in rows]
    repeats, counts_operations = Counter(keys), figure in ("macs", "flops")
    for key, row in dict(zip(keys, rows, strict=True)).items():
        if row.arriving and (row.macs if counts_operations else row.params):
            count, changes = (_operations if counts_operations else _parameters)(row, figure)
            yield count, effective(count, changes), repeats[key]


def _telling(results: Mapping[Names, int], right: int) -> set[int]:
    """The results that say more than chance would, as any small number is some slip's.

    A guess within a factor of ten of `right` is n about once in n·ln(100) times. The commonest
    slip always counts, and the others while all their chances together stay small.
    """
    kept: set[int] = set()
    chance = 0.0
    for result in dict.fromkeys(results.values()):
        is_near = right <= 10 * result <= 100 * right and result != right
        more = 1 / result / log(100) if is_near and result else 0
        if not (kept and more) or chance + more <= _MOST_CHANCE:
            kept.add(result)
            chance += more
    return kept


def count_slips(rows: Sequence[Row], figure: str, given: int, right: int) -> list[Slip]:
    """Slips that turn `right` into `given` when made in every one of `rows` where they can be."""
    sums = list(_sums(rows, figure))

    def result(names: Names) -> int:
        return right + sum(
            (count._replace(**changed_parts(changes, names)).value(figure) - count.value(figure))
            * repeat
            for count, changes, repeat in sums
        )

    def working(names: Names) -> str:
        count, changes, _ = sums[0]
        numbers = str(count._replace(**changed_parts(changes, names)))
        says_more = (
            len(rows) == 1 and figure not in ("weights", "biases") and numbers != f"{given:,}"
        )
        return f"{numbers} = {given:,}" if says_more else ""

    parts = {name: part for _, changes, _ in sums for name, (part, _) in changes.items()}
    alone, pairs = alone_and_in_pairs(parts)
    results = {names: result(names) for names in alone + pairs}
    if given not in _telling(results, right):
        return []
    fitting = [names for names in results if results[names] == given]
    return [Slip(names, working(names)) for names in fitting if len(names) == len(fitting[0])]
