"""The canonical form of a network: a graph of ops, and the test of whether two graphs are equal.

What only rearranges values is no operation: it changes the order in which the next one reads.

Each graph numbers its weights in the order in which a walk from the outputs meets them. Equal
digests then mean equal outputs whenever weights of the same number are equal.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from hashlib import blake2b
from math import log
from typing import Any, Literal, NamedTuple

from convcalc.core.engine.analysis import Row
from convcalc.core.layers import Layer, Shape
from convcalc.core.spec.network import Network
from convcalc.diff import strides
from convcalc.diff.strides import AxisLoops, Loops, axis_order

Digest = tuple[int, int]
"""A hash, and a factor with which the hash of a concatenation can be continued."""

_PRIME = 31415926535897932384626433832795028841
_BASE = 27182818284590452353602874713526624977
_PRECISION = 1e-6


class Tolerance:
    """Treats floats that are nearly equal as one number, since files keep single precision."""

    def __init__(self) -> None:
        self.known: dict[tuple[bool, int], tuple[int, float]] = {}
        """Each number and how early it was seen, by its sign and its rounded logarithm."""

    def snapped(self, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(self.snapped, value))
        if not isinstance(value, float):
            return value
        if not 0 < abs(value) < float("inf"):
            return value + 0.0  # -0.0 is 0.0
        sign, place = value > 0, round(log(abs(value)) / _PRECISION)
        near = [each for step in (-1, 0, 1) if (each := self.known.get((sign, place + step)))]
        # The earliest wins, so that later neighbours cannot change what a number becomes.
        if near:
            return min(near)[1]
        self.known[sign, place] = len(self.known), value
        return value


@dataclass(frozen=True)
class Assumptions:
    """The choices with which both networks are put into canonical form."""

    ignored: Set[str]
    """The differences that do not count, as keys of `comparison.EXCEPTIONS`."""
    usual_eps: Set[float]
    """The values of `eps` that count as one, since each is a side's default."""
    kept_by_inputs: Sequence[int] | None = None
    """For each input, how many leading axes do not move. It is None if the layouts are alike."""
    kept_by_parameters: Mapping[tuple[int, int], int] = field(default_factory=dict)
    """The same counts for `parameter` layers, by the keys of `parameters_of`."""
    reshapes_freely: bool = False
    """Whether a dense layer's units may be reordered to suit a reshape that follows it."""
    tells_buffers: bool = False
    """Whether to compare the values of stored tensors that may be buffers."""
    tolerance: Tolerance = field(default_factory=Tolerance)

    def eps(self, value: float) -> float | None:
        return None if value in self.usual_eps else value


@dataclass(eq=False, slots=True)
class LayerSite:
    """A layer, or its activation, at its place in the network. It is one line of a diff."""

    row: Row
    layer: Layer
    shapes: Sequence[Shape]
    """The shapes that it receives, for one frame."""
    owner: Row
    """The row that holds its weights."""
    is_shared: bool
    network: Network
    assumptions: Assumptions
    params: int = 0
    macs: int = 0
    part: int = 0
    """It is 1 for the second convolution of a separable one, and -1 for an activation."""
    like: Row | None = None
    """The pool that it undoes."""

    @property
    def frames(self) -> int:
        """Return how many leading axes count frames."""
        return self.layer.per_frame

    def ignores(self, exception: str) -> bool:
        return exception in self.assumptions.ignored

    def positions(self, axes: int | Sequence[int] | None) -> list[int]:
        """Return the positions of the axes that a key names, in the shape with its frames."""
        found = self.shapes[0].positions([axes] if isinstance(axes, int) else axes)
        return [at + self.frames for at in found]

    def order(self, *, channels_first: bool = True) -> list[int]:
        """Return the first input's axes in a layout's order."""
        return axis_order(self.row.arriving[0], self.frames, channels_first=channels_first)

    def weights(self, name: str) -> "OpWeights":
        layer = self.owner.layer
        usual = self.network.header.dtype
        types = tuple(each for each in (layer.dtype, layer.bias_dtype) if each and each != usual)
        is_trained = layer.trainable or self.ignores("freezing")
        is_trained &= not getattr(layer.frame_layer, "constant", False)
        buffers = self.network.document.model_facts.possible_buffers or {}
        checksum = buffers.get(self.owner.name, "") if self.assumptions.tells_buffers else ""
        identity = self.owner.position, self.part, name
        return OpWeights(identity, is_trained, types, checksum)


class OpWeights(NamedTuple):
    identity: Hashable
    """It is equal for two ops that share their weights."""
    is_trainable: bool = False
    dtypes: tuple[str, ...] = ()
    checksum: str = ""


class OpInput(NamedTuple):
    """An earlier op, and the order in which its result is read."""

    source: "Op"
    loops: Loops
    order: Loops = ()
    """How the cells are permuted before they meet weights or are joined. `loops` omits that."""
    via: tuple[LayerSite, ...] = ()
    """The last few reshapes and permutes since `source`, for the report."""


@dataclass(eq=False, slots=True)
class Op:
    """One step of the computation. It is a node of the canonical graph."""

    site: LayerSite
    kind: str
    inputs: Sequence[OpInput]
    size: int
    settings: Hashable = ()
    geometry: Hashable = ()
    """The sizes that decide the result too. They follow from the input, unlike `settings`."""
    weights: OpWeights | None = None
    joins: Literal["", "in any order", "in order"] = ""
    """It is set if nesting makes no difference, as in (a + b) + c."""
    treats_cells_alike: bool = False
    """Whether shuffling its input, and its weights alike, only shuffles its result."""
    is_never_negative: bool = False
    details: Any = None
    """What a later layer's rule needs in order to merge with this op."""
    depth: int = field(init=False)
    """The length of the longest path from an input."""
    fingerprint: Digest = field(init=False)
    """A hash of all that leads to it, apart from the order of cells and the sharing of weights."""

    def __post_init__(self) -> None:
        self.settings = self.site.assumptions.tolerance.snapped(self.settings)
        self.depth = 1 + max([each.source.depth for each in self.inputs], default=0)
        self.fingerprint = self.digest([(each.source.fingerprint,) for each in self.inputs])

    @property
    def label(self) -> Hashable:
        return self.kind, self.settings, self.weights and self.weights[1:]

    def continues(self, operand: OpInput) -> bool:
        """Return whether the input is a part of the same sum, product or concatenation."""
        source = operand.source
        is_alike = bool(self.joins) and (source.kind, source.geometry) == (self.kind, self.geometry)
        return is_alike and strides.is_contiguous(operand.loops)

    def digest(self, reads: Sequence[tuple[Any, ...]], weights: int | None = None) -> Digest:
        """Return the op's hash. `reads` has each input's digest, and then how it is read."""
        if not self.joins:
            return _hashed(self.label, self.geometry, weights, reads), 1
        # A sum of hashes, or a polynomial, comes to the same however its terms are bracketed.
        total, power, base = 0, 1, _BASE if self.joins == "in order" else 1
        for operand, read in zip(self.inputs, reads, strict=True):
            if self.continues(operand) and not any(read[2:]):
                term, shift = read[0]
            else:
                term, shift = _hashed(self.kind, self.geometry, read), base
            total, power = (total * shift + term) % _PRIME, power * shift % _PRIME
        return total, power


def _hashed(*parts: object) -> int:
    return int.from_bytes(blake2b(repr(parts).encode(), digest_size=16).digest())


class OpView(NamedTuple):
    """An op's result, arranged in axes. It is what a layer's rule takes and returns."""

    source: Op
    axes: AxisLoops
    via: tuple[LayerSite, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(strides.length, self.axes))

    def loops(self, positions: Iterable[int]) -> Loops:
        return strides.joined([self.axes[at] for at in positions])

    def as_input(self, loops: Loops | None = None, order: Loops = ()) -> OpInput:
        """Return this as an op's input, which by default is read row by row."""
        loops = strides.joined(self.axes) if loops is None else loops
        return OpInput(self.source, loops, order, self.via)

    def permuted(self, order: Iterable[int]) -> "OpView":
        return OpView(self.source, tuple([self.axes[at] for at in order]), self.via)

    def unpermuted(self, order: Sequence[int]) -> "OpView":
        """Undo `permuted(order)`."""
        return self.permuted(map(order.index, range(len(order))))

    def has_axes(self, axes: AxisLoops) -> bool:
        """Return whether it has these axes, in any order and apart from those of size 1."""
        return {*self.axes, ()} == {*axes, ()}

    def replaced(self, axes: AxisLoops, result: "OpView") -> "OpView":
        """Return `result`, which has an axis for each of `axes`, in this view's order of those."""
        moved = dict(zip(axes, result.axes, strict=True))
        return result._replace(axes=tuple(loops and moved[loops] for loops in self.axes))

    def reshaped(self, site: LayerSite, sizes: Sequence[int]) -> "OpView":
        source, loops, axes = self.source, strides.joined(self.axes), strides.row_major(sizes)
        if source.kind == "copy" and strides.is_contiguous(loops):
            source, loops, *_ = source.inputs[0]
        try:
            return OpView(source, strides.composed(axes, loops), self.via)
        except ValueError:  # no loops give this order, so the cells are stored anew
            copy = Op(site, "copy", [OpInput(source, loops, (), self.via)], source.size)
            copy.is_never_negative = source.is_never_negative
            return OpView(copy, axes)


def sorted_ops(ends: Iterable[Op]) -> list[Op]:
    """Return each op after its inputs, with the longer of two branches first."""
    ordered: dict[Op, None] = {}
    pending = [(end, False) for end in sorted(ends, key=lambda op: (op.depth, op.fingerprint))]
    while pending:
        op, is_ready = pending.pop()
        if is_ready:
            ordered[op] = None
        elif op not in ordered:
            pending.append((op, True))
            sources = [each.source for each in reversed(op.inputs)]
            pending += [(source, False) for source in sorted(sources, key=lambda s: s.depth)]
    return list(ordered)


def readers_of(ops: Sequence[Op]) -> Mapping[Op, list[Op]]:
    readers: dict[Op, list[Op]] = {each: [] for each in ops}
    for op in ops:
        for operand in op.inputs:
            readers[operand.source].append(op)
    return readers


def are_equal(old: Sequence[Op], new: Sequence[Op]) -> bool:
    """Return whether two lists of output ops compute the same, once their weights are matched."""
    if [end.fingerprint for end in old] != [end.fingerprint for end in new]:
        return False
    # The walk cannot order two equal layers that differ only in their use, but the specs may.
    return any(_digests(old, as_listed) == _digests(new, as_listed) for as_listed in (False, True))


def _digests(ends: Sequence[Op], as_listed: bool) -> list[Digest]:
    order = sorted_ops(ends)
    listed = sorted(order, key=lambda op: op.site.row.position)
    numbers: dict[Hashable, int] = {}
    for op in listed if as_listed else _walk(ends, readers_of(order)):
        if op.weights:
            numbers.setdefault(op.weights.identity, len(numbers))
    found: dict[Op, Digest] = {}
    for op in order:
        reads = [(found[each.source], each.loops, each.order) for each in op.inputs]
        weights = op.weights
        found[op] = op.digest(reads, numbers[weights.identity] if weights else None)
    return [found[end] for end in ends]


def _walk(ends: Sequence[Op], readers: Mapping[Op, list[Op]]) -> Iterator[Op]:
    """Yield the ops in an order that does not depend on how a sum or product is written."""
    seen: set[Op] = set()
    pending = [*reversed(ends)]
    while pending:
        if (op := pending.pop()) in seen:
            continue
        seen.add(op)
        yield op
        sources = [each.source for each in reversed(op.inputs)]
        if op.joins == "in any order":
            terms, parts = [], [op]
            for part in parts:
                for each in part.inputs:
                    if not part.continues(each):
                        terms.append((each.source.fingerprint, each.loops, each.source))
                    elif each.source not in seen:
                        seen.add(each.source)
                        parts.append(each.source)
            terms.sort(key=lambda term: (*term[:2], len(readers[term[2]])))
            sources = [term[2] for term in terms]
        pending += sources


def is_order_free_dense(op: Op) -> bool:
    """Return whether `op` is a dense layer whose weights can be shuffled to suit any order."""
    return op.kind == "dense" and bool(op.details)


def forget_free_orders(ends: Sequence[Op]) -> None:
    """Drop the order of cells wherever weights can be shuffled to make up for it.

    A dense layer after `flatten` can so take its features in either layout's order.
    """
    order = sorted_ops(ends)
    readers, outputs = readers_of(order), set(ends)
    orders: dict[Hashable, set[Loops]] = defaultdict(set)
    for op in order:
        if op.weights:
            own = op.inputs[0].order if op.inputs else ()
            orders[op.weights.identity].add(own)
    takes_any_order: set[Op] = set()
    for op in reversed(order):
        is_vector = op.kind == "concat" and op.geometry == 1
        is_unseen = op not in outputs and takes_any_order.issuperset(readers[op])
        if is_order_free_dense(op) or (is_unseen and (is_vector or op.treats_cells_alike)):
            takes_any_order.add(op)
        weights = op.weights
        if (is_vector and is_unseen) or (weights and len(orders[weights.identity]) == 1):
            op.inputs = [each._replace(order=()) for each in op.inputs]
