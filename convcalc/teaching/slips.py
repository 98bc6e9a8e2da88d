"""The usual mistakes, each worked out to see whether it gives a wrong claim exactly."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from convcalc import layers
from convcalc.engine.row import Row
from convcalc.layers import Window
from convcalc.teaching.working import times

DESCRIPTIONS = {
    "bias-forgotten": "the bias forgotten",
    "bias-once": "the bias counted once for the layer, not once per filter or unit",
    "channels-forgotten": "the input channels forgotten",
    "groups-ignored": "the groups ignored",
    "times-positions": "the parameters multiplied by the positions, though all positions share them",
    "batchnorm-other-framework": "batch norm counted the other framework's way",
    "rounded-up": "rounded up, where the formula rounds down",
    "plus-one-forgotten": "the + 1 forgotten",
    "padding-once": "the padding added once, though it goes on both sides",
    "stride-ignored": "the stride ignored",
}


class Slip(NamedTuple):
    name: str
    numbers: str = ""
    """The wrong working, with its result."""


class _Count(NamedTuple):
    weights: int
    biases: int
    numbers: str


def _miscounts(row: Row) -> dict[str, _Count]:
    layer = row.layer
    if not row.params:
        return {}
    shape = row.arriving[0]
    if isinstance(layer, layers.BatchNorm):
        cells, learned = prod(layer.features(shape)), layer.affine * (layer.scale + layer.bias)
        tensors = learned if layer.counts_statistics else learned + 2
        return {
            "batchnorm-other-framework": _Count(
                tensors * cells - row.biases, row.biases, f"{tensors}·{cells:,}"
            )
        }
    if not isinstance(layer, layers.Convolution | layers.Dense):
        return {}
    weights, biases = row.weights, row.biases
    if isinstance(layer, layers.Dense):
        factors = [layer.features(shape), layer.units]
    else:
        factors = [*layer.kernel_sizes(shape), layer.filter_depth(shape), layer.filter_count(shape)]
    product = times(factors) if prod(factors) == weights else f"{weights:,}"
    counts = {}
    if biases:
        counts["bias-forgotten"] = _Count(weights, 0, product)
        counts["bias-once"] = _Count(weights, 1, f"{product} + 1")
    if isinstance(layer, layers.Conv | layers.DepthwiseConv):
        *kernel, _, filters = factors
        for name, depth in ("channels-forgotten", []), ("groups-ignored", [shape.channels]):
            one = times([*kernel, *depth])
            numbers = f"({one} + 1)·{filters:,}" if biases else f"{one}·{filters:,}"
            counts[name] = _Count(prod([*kernel, *depth, filters]), biases, numbers)
    if isinstance(layer, layers.Convolution):
        places = row.output.spatial
        counts["times-positions"] = _Count(
            weights * prod(places), biases * prod(places), f"{row.params:,}·{times(places)}"
        )
    return {name: count for name, count in counts.items() if count[:2] != (weights, biases)}


def count_slips(rows: Sequence[Row], figure: str, claimed: int, right: int) -> Iterator[Slip]:
    """Slips that give `claimed` when made in every one of `rows` where they can be."""
    errors: dict[str, int] = {}
    numbers = {}
    for row in rows:
        for name, count in _miscounts(row).items():
            wrong = {"weights": count.weights - row.weights, "biases": count.biases - row.biases}
            errors[name] = errors.get(name, 0) + wrong.get(figure, sum(wrong.values()))
            numbers[name] = (
                f"{count.numbers} = {claimed:,}" if len(rows) == 1 and figure == "params" else ""
            )
    return (
        Slip(name, numbers[name])
        for name in DESCRIPTIONS
        if name in errors and right + errors[name] == claimed
    )


def _room(size: int, window: Window) -> tuple[int, str]:
    padding = (
        f"2·{window.before}"
        if window.before == window.after
        else f"{window.before} + {window.after}"
    )
    return (
        size + window.before + window.after - window.extent,
        f"({size:,} + {padding} − {window.extent})",
    )


def _padding_once(size: int, window: Window) -> tuple[int, str]:
    return size + window.before - window.extent, f"({size:,} + {window.before} − {window.extent})"


_Rule = Callable[[int, int], int]
_WRONG_SIZES: dict[str, tuple[Callable[[int, Window], tuple[int, str]], _Rule, str]] = {
    "rounded-up": (_room, lambda room, stride: -(-room // stride) + 1, "⌈{}/{}⌉ + 1"),
    "plus-one-forgotten": (_room, lambda room, stride: room // stride, "⌊{}/{}⌋"),
    "padding-once": (_padding_once, lambda room, stride: room // stride + 1, "⌊{}/{}⌋ + 1"),
    "stride-ignored": (_room, lambda room, _: room + 1, "{} + 1"),
}


def shape_slips(row: Row, claimed: tuple[int, ...] | int) -> Iterator[Slip]:
    """`claimed` is a shape, or an activation size."""
    layer = row.layer
    if not isinstance(layer, layers.Sliding) or isinstance(layer, layers.ConvTranspose):
        return
    axes = list(zip(row.arriving[0].spatial, layer.windows(row.arriving[0]), strict=True))
    unstrided = row.output.with_(row.arriving[0].spatial)
    if layer.padding == "same" and claimed in (unstrided.axes, unstrided.size):
        yield Slip("stride-ignored")
        return
    for name, (room_of, rule, written) in _WRONG_SIZES.items():
        rooms = [(*room_of(size, window), window.stride) for size, window in axes]
        sizes = [rule(room, stride) for room, _, stride in rooms]
        wrong = row.output.with_(sizes)
        short = wrong.spatial if wrong.channels == 1 else None
        if min(sizes) > 0 and claimed in (wrong.axes, short, wrong.size):
            sums = (
                f"{written.format(text, stride)} = {size:,}"
                for (_, text, stride), size in zip(rooms, sizes, strict=True)
            )
            yield Slip(name, " and ".join(dict.fromkeys(sums)))
