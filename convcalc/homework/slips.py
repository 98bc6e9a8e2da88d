"""The usual mistakes, each worked out to see whether it gives a wrong answer exactly.

A slip replaces one part of a formula that `explain` shows. Two slips go together when they
replace different parts.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import combinations, islice, product
from math import log, prod
from typing import Any, NamedTuple

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers import Shape, Window
from convcalc.core.layers.facts import TRANSPOSED
from convcalc.core.spec.network import chain
from convcalc.homework.explain.arithmetic import Filters, OutputSize, Term, count_terms, term, times

_MOST_CHANCE = 0.0195
"""How often a random wrong count may be given a slip."""
# Among small numbers, two slips give almost any side by chance.
_SMALLEST_FOR_PAIRS = 100
_MOST_TERMS = 8

# Within each figure, the commonest come first.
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
    "depth-forgotten": "the depth left out",
    "other-layout": "the channels written at the other end",
    "field-without-stride": "the strides of the earlier layers ignored",
    "field-of-one-layer": "the layer's own window, without the layers before it",
}

_Names = tuple[str, ...]
_Edits = dict[str, dict[str, Any]]
"""For each slip that a formula is open to, the parts that it replaces."""


class Slip(NamedTuple):
    names: _Names
    numbers: str = ""
    """The wrong arithmetic, with its result."""

    @property
    def name(self) -> str:
        return "+".join(self.names)

    def __str__(self) -> str:
        said = "; and ".join(DESCRIPTIONS[name] for name in self.names)
        return f"{said}: {self.numbers}" if self.numbers else said


def find_slips(
    analysis: Analysis, rows: Sequence[Row], figure: str, given: Any, right: Any
) -> list[Slip]:
    """Return the slips that turn the `right` figure of `rows` into the `given` one."""
    slips: list[Slip] = []
    if figure == "shape" and rows[-1].arriving:
        slips = _shape_slips(rows[-1], given)
    elif figure == "size" and len(rows) == 1 and rows[0].arriving:
        slips = _size_slips(rows[0], given)
    elif figure == "receptive_field":
        path = analysis.rows_in(chain(analysis.network.nodes, rows[-1].position))
        slips = _field_slips(path[::-1], given)
    elif figure in ("params", "weights", "biases", "macs", "flops"):
        slips = _count_slips(analysis, rows, figure, given, right)
    # Two slips together are named only where no single one fits.
    return [slip for slip in slips if len(slip.names) == 1] or slips


def _combinations(edits: Iterable[_Edits]) -> list[_Names]:
    """Return each slip alone, the commonest first, and then each pair that can go together."""
    parts = {name: own.keys() for each in edits for name, own in each.items()}
    names = [name for name in DESCRIPTIONS if name in parts]
    pairs = [(one, two) for one, two in combinations(names, 2) if not parts[one] & parts[two]]
    return [*zip(names), *pairs]


@lru_cache(maxsize=4096)
def _total(formula: Filters | OutputSize) -> Term:
    return formula.total


def _edited(formula: Any, edits: _Edits, names: _Names) -> Any:
    return formula._replace(**{k: v for name in names for k, v in edits.get(name, {}).items()})


def _beyond_chance(results: Iterable[int], right: int) -> set[int]:
    """Return the first of the slips' `results`, as many as a random guess would rarely hit."""

    def share(count: int) -> float:
        """Return how many guesses round to `count`, if they spread log-uniformly within 10×."""
        is_near = count > 0 and right < 10 * count + 5 and count <= 10 * right
        return log((2 * count + 1) / (2 * count - 1), 100) if is_near else 0

    # A guess that rounds to 0, or to the right count, is no wrong count.
    noughts = log(5 / right, 100) if 0 < right < 5 else 0
    kept, room = set(), _MOST_CHANCE * (1 - share(right) - noughts)
    for result in dict.fromkeys(results):
        if result != right and share(result) <= room:
            kept.add(result)
            room -= share(result)
    return kept


def _size_formula(size: int, window: Window, rounds_up: bool) -> tuple[OutputSize, _Edits]:
    padding, extent = (window.before, window.after), Term("f", f"{window.extent:,}", window.extent)
    edits: _Edits = {
        "rounded-up": {"rounds_up": True},
        "plus-one-forgotten": {"adds_one": False},
        "dilation-ignored": {"kernel": term("f", window.kernel)},
        "stride-ignored": {"stride": 1},
    }
    if all(padding):
        edits["padding-once"] = {"padding": padding[:1]}
    if any(padding):
        edits["padding-ignored"] = {"padding": ()}
    right = OutputSize(size, padding, extent, window.stride, rounds_up)
    return right, {name: parts for name, parts in edits.items() if right._replace(**parts) != right}


def _wrong_sides(row: Row) -> Iterator[tuple[Slip, tuple[int, ...]]]:
    """Yield each slip in the height and width, with the sides that it gives."""
    layer, shape = row.layer, row.arriving[0]
    if isinstance(layer, layers.Pad):
        sides = zip(shape.spatial, layer.sides(shape), strict=True)
        yield Slip(("padding-once",)), tuple(size + before for size, (before, _) in sides)
    if not isinstance(layer, layers.Convolution | layers.Pool) or layer.family is TRANSPOSED:
        return
    windows = zip(shape.spatial, layer.windows(shape), strict=True)
    axes = [_size_formula(*each, getattr(layer, "ceil_mode", False)) for each in windows]
    for names in _combinations(edits for _, edits in axes):
        if names == ("stride-ignored",) and layer.padding == "same":
            yield Slip(names), shape.spatial
        elif len(names) == 1 or min(row.output.spatial) >= _SMALLEST_FOR_PAIRS:
            sizes = [_total(_edited(formula, edits, names)) for formula, edits in axes]
            numbers = dict.fromkeys(f"{size.numbers} = {size.value:,}" for size in sizes)
            yield Slip(names, " and ".join(numbers)), tuple(size.value for size in sizes)


def _wrong_depths(row: Row) -> Iterator[tuple[str, int]]:
    layer, shape = row.layer, row.arriving[0]
    if isinstance(layer, layers.Convolution):
        yield "depth-from-input", shape.channels
        yield "depth-multiplied", row.output.channels * shape.channels
    elif isinstance(layer, layers.Pool):
        yield "depth-resized", layer.positions(shape.channels, layer.windows(shape)[0])
    elif isinstance(layer, layers.Pad):
        before, after = layer.sides(shape)[0]
        yield from (("depth-resized", shape.channels + more) for more in {before, before + after})


def _wrong_shapes(row: Row) -> list[tuple[Slip, Shape]]:
    """Return the shapes that one slip gives, and then those that two give."""
    shape, right, maps = row.arriving[0], row.output, [*_wrong_sides(row)]
    depths = [(name, depth) for name, depth in _wrong_depths(row) if 0 < depth != right.channels]
    alone = [each for each in maps if len(each[0].names) == 1 and each[1] != right.spatial]
    if maps and shape.spatial not in (right.spatial, *(sides for _, sides in alone)):
        alone.append((Slip(("size-kept",)), shape.spatial))
    wrong = [(slip, right.with_spatial(sides)) for slip, sides in alone]
    wrong += [(Slip((name,)), right.with_spatial(right.spatial, depth)) for name, depth in depths]
    for (slip, sides), (name, depth) in product(alone, depths):
        wrong.append((slip._replace(names=(*slip.names, name)), right.with_spatial(sides, depth)))
    wrong += [(slip, right.with_spatial(sides)) for slip, sides in maps if len(slip.names) > 1]
    return [each for each in wrong if min(each[1].axes) > 0]


def _without_depth(row: Row) -> tuple[int, ...]:
    """Return the sides of the row's map, or of the map that it flattens."""
    return (row.arriving[0] if isinstance(row.layer, layers.Flatten) else row.output).spatial


def _shape_slips(row: Row, given: tuple[int, ...]) -> list[Slip]:
    right, face = row.output, prod(_without_depth(row))
    is_flat = not right.spatial and _without_depth(row)
    if given == right.spatial or (is_flat and given in ((face,), (face, 1))):
        return [Slip(("depth-forgotten",))]
    if given in ((right.channels, *right.spatial), (*right.spatial, right.channels)):
        return [Slip(("other-layout",))]
    if len(given) == len(right.spatial):
        given = right.with_spatial(given).axes
    return [slip for slip, wrong in _wrong_shapes(row) if given == wrong.axes]


def _size_slips(row: Row, given: int) -> list[Slip]:
    wrong = [(slip, shape.size) for slip, shape in _wrong_shapes(row)]
    if sides := _without_depth(row):
        wrong.insert(0, (Slip(("depth-forgotten",), f"{times(sides)} = {given:,}"), prod(sides)))
    if given not in _beyond_chance((size for _, size in wrong), row.size):
        return []
    return [slip for slip, size in wrong if size == given]


def _field_slips(rows: Sequence[Row], given: tuple[int, ...]) -> list[Slip]:
    """Return the slips in the receptive field of the last of `rows`, which start at the input."""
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


def _flattened_map(analysis: Analysis, row: Row) -> Shape:
    """Return the input of a dense layer, as it was before any flatten."""
    for before in analysis.rows_in(islice(chain(analysis.network.nodes, row.position), 1, 5)):
        if isinstance(before.layer, layers.Flatten) and before.size == row.arriving[0].size:
            return before.arriving[0]
        if before.is_weight_layer or row.arriving[0].spatial:
            break
    return row.arriving[0]


def _count_formula(analysis: Analysis, row: Row, figure: str) -> tuple[Filters, _Edits]:
    """Return the formula of a row's parameters or operations, and the slips that it is open to."""
    layer, shape, is_operations = row.layer, row.arriving[0], figure in ("macs", "flops")
    edits: _Edits = {}
    if isinstance(layer, layers.BatchNorm):
        cells = prod(layer.features(shape))
        learned = layer.scale + layer.bias if layer.affine else 0
        other = term("", learned if layer.counts_statistics else learned + 2)
        edits = {"batchnorm-other-framework": {"kernel": other}} if figure == "params" else {}
        return Filters(term("", row.params // cells), None, term("", cells)), edits
    terms = count_terms(row)
    filters = terms.filters
    if filters and (is_operations or filters.total.value == row.params):
        if isinstance(layer, layers.Dense) and (layer.flattens or not shape.spatial):
            shape = _flattened_map(analysis, row)
            kernel, depth = term("", *shape.spatial), term("", shape.channels)
            filters = filters._replace(kernel=kernel, depth=depth)
        edits["one-filter"] = {"number": None}
        if filters.kernel:
            edits["groups-ignored"] = {"depth": term("", shape.channels)}
            edits["channels-forgotten"] = {"depth": None}
        if bool(row.biases) == is_operations:
            edits["bias-added"] = {"bias_each": 1}
        if is_operations:
            filters = filters._replace(bias_each=0, positions=terms.positions)
    else:  # The count is no single product, so only the slips that take it whole remain.
        whole, biases = (row.least_macs, 0) if is_operations else (row.weights, row.biases)
        filters = Filters(term("", whole), None, None, bias_once=biases)
    if filters.positions:
        edits["positions-forgotten"] = {"positions": None}
        edits["input-positions"] = {"positions": term("", *shape.spatial)}
    if is_operations:
        is_flops = figure == "flops"
        edits["flops-halved" if is_flops else "macs-doubled"] = {"is_doubled": not is_flops}
        return filters._replace(is_doubled=is_flops), edits
    if row.biases:
        edits["bias-forgotten"] = {"bias_each": 0, "bias_once": 0}
        edits["bias-once"] = {"bias_each": 0, "bias_once": 1}
    if isinstance(layer, layers.Convolution):
        edits["times-positions"] = {"positions": terms.positions}
    return filters, edits


def _count(filters: Filters, figure: str) -> int:
    if figure not in ("weights", "biases"):
        return _total(filters).value
    weights = _total(filters._replace(bias_each=0, bias_once=0)).value
    return weights if figure == "weights" else _total(filters).value - weights


def _count_slips(
    analysis: Analysis, rows: Sequence[Row], figure: str, given: int, right: int
) -> list[Slip]:
    """Return the slips that give `given` when they are made in every row that is open to them."""
    keys = [(id(row.layer), row.arriving, row.params) for row in rows]
    repeats = Counter(keys)
    formulas = [
        (*_count_formula(analysis, row, figure), repeats[key])
        for key, row in dict(zip(keys, rows, strict=True)).items()
        if row.arriving and (row.macs if figure in ("macs", "flops") else row.params)
    ]
    results = dict.fromkeys(_combinations(edits for _, edits, _ in formulas), right)
    for names, (filters, edits, repeat) in product(results, formulas):
        change = _count(_edited(filters, edits, names), figure) - _count(filters, figure)
        results[names] += change * repeat
    # These two are worth saying even of a layer so small that chance may give them.
    classics = [results.get((name,)) for name in ("bias-forgotten", "batchnorm-other-framework")]
    is_classic = len(rows) == 1 and figure == "params" and given in classics
    if not (is_classic or given in _beyond_chance(results.values(), right)):
        return []
    slips = []
    shows_numbers = len(rows) == 1 and figure not in ("weights", "biases")
    for names in (names for names, result in results.items() if result == given):
        numbers = _total(_edited(*formulas[0][:2], names)).numbers
        says_more = shows_numbers and numbers != f"{given:,}"
        slips.append(Slip(names, f"{numbers} = {given:,}" if says_more else ""))
    return slips
