"""Two networks, lined up by what their layers do."""

from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import takewhile
from typing import Literal, NamedTuple

from convcalc.diff.operations import Operation, in_order, outputs_of, reader_counts
from convcalc.diff.rewrites import simplified
from convcalc.engine.analysis import Analysis, Totals
from convcalc.layers import Spatial

Pair = tuple[Operation | None, Operation | None]
Kind = Literal["added", "removed", "changed", "rewired", "resized"]

# Past this many comparisons, difflib's shortcuts are worth their coarser answer.
_MOST_COMPARISONS = 1_000_000


class Change(NamedTuple):
    kind: Kind
    """`resized` is a layer that is the same, but receives or gives another shape."""
    before: Operation | None
    after: Operation | None


@dataclass(frozen=True)
class Comparison:
    analyses: tuple[Analysis, Analysis]
    totals: tuple[Totals, Totals]
    changes: list[Change]
    is_same: bool


def compare(before: Analysis, after: Analysis, dropped: Set[str] = frozenset()) -> Comparison:
    """Both networks must work. `dropped` is what either's format leaves out, and so is not compared."""
    assert before.totals and after.totals
    outputs = [
        simplified(outputs_of(each, dropout="dropout" not in dropped)) for each in (before, after)
    ]
    if "final softmax" in dropped:
        outputs = [
            [end.inputs[0] if _is_class_softmax(end) else end for end in ends] for ends in outputs
        ]
    old, new = map(in_order, outputs)
    known: dict[Hashable, int] = {}
    is_same = (
        _identities(old, outputs[0], known) == _identities(new, outputs[1], known)
        and before.totals.trainable == after.totals.trainable
    )
    changes = [] if is_same else [*_changes([*_aligned(old, new, [_settings, _kind])])]
    return Comparison((before, after), (before.totals, after.totals), changes, is_same)


def _is_class_softmax(operation: Operation) -> bool:
    return operation.kind in ("softmax", "log_softmax") and operation.settings == ((0,),)


def _identities(
    operations: list[Operation], outputs: list[Operation], known: dict[Hashable, int]
) -> list[int]:
    """A number for each operation, equal for two that do the same to equal inputs.

    Twins with weights of their own are told apart by how often they are read, and by whose
    weights they share.
    """
    readers = reader_counts(operations, outputs)
    numbers: dict[Operation, int] = {}
    first_sharers: dict[int, int] = {}
    for operation in operations:
        inputs = [numbers[source] for source in operation.inputs]
        owner = operation.weights_of
        identity = (
            _settings(operation),
            readers[operation],
            None if owner is None else first_sharers.get(owner, -1),
            *(sorted(inputs) if operation.is_commutative else inputs),
        )
        numbers[operation] = known.setdefault(identity, len(known))
        if owner is not None:
            first_sharers.setdefault(owner, numbers[operation])
    return sorted(numbers.values())


def _kind(operation: Operation) -> Hashable:
    return "pool" if operation.kind.endswith("pool") else operation.kind


def _settings(operation: Operation) -> Hashable:
    return operation.kind, operation.settings, operation.is_frozen


def _aligned(
    old: Sequence[Operation],
    new: Sequence[Operation],
    keys: Sequence[Callable[[Operation], Hashable]],
) -> Iterator[Pair]:
    """Matched by the first key, and what that leaves by the next."""
    if not (keys and old and new):
        yield from ((each, None) for each in old)
        yield from ((None, each) for each in new)
        return
    left, right = ([*map(keys[0], side)] for side in (old, new))
    head = _shared_length(left, right)
    is_long = (len(left) - head) * (len(right) - head) > _MOST_COMPARISONS
    tail = _shared_length(left[head:][::-1], right[head:][::-1]) if is_long else 0
    yield from zip(old[:head], new[:head], strict=True)
    middles = left[head : len(left) - tail], right[head : len(right) - tail]
    matcher = SequenceMatcher(
        None, *middles, autojunk=len(middles[0]) * len(middles[1]) > _MOST_COMPARISONS
    )
    for tag, old_start, old_end, new_start, new_end in matcher.get_opcodes():
        parts = old[head + old_start : head + old_end], new[head + new_start : head + new_end]
        yield from zip(*parts, strict=True) if tag == "equal" else _aligned(*parts, keys[1:])
    yield from zip(old[len(old) - tail :], new[len(new) - tail :], strict=True)


def _shared_length(left: Sequence[Hashable], right: Sequence[Hashable]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(left, right, strict=False))))


def _figures(operation: Operation) -> tuple[int, ...]:
    """What makes a layer that only follows another worth a line."""
    row = operation.row
    if operation.layer is not row.layer:
        return ()
    return row.trainable, row.macs, row.size * isinstance(row.layer, Spatial)


def _changes(pairs: Sequence[Pair]) -> Iterator[Change]:
    # Each operation stands for the nearest matched pair at or before it.
    anchors: dict[Operation, int | None] = {}
    for number, (old, new) in enumerate(pairs):
        for each in filter(None, (old, new)):
            anchors[each] = (
                number if old and new else anchors[each.inputs[0]] if each.inputs else None
            )

    # Sharers stand for the first matched pair that has their weights.
    firsts: dict[tuple[int, int], int] = {}
    owners = {
        each: None
        if each.weights_of is None
        else firsts.setdefault((side, each.weights_of), number)
        for number, pair in enumerate(pairs)
        for side, each in enumerate(pair)
        if each
    }

    def sources(operation: Operation) -> list[int]:
        found = [anchors[source] or 0 for source in operation.inputs]
        return sorted(found) if operation.is_commutative else found

    for old, new in pairs:
        if not (old and new):
            yield Change("removed" if old else "added", old, new)
        elif sources(old) != sources(new) or owners[old] != owners[new]:
            yield Change("rewired", old, new)
        elif _settings(old) != _settings(new) and old.layer != new.layer:
            yield Change("changed", old, new)
        elif _figures(old) != _figures(new):
            yield Change("resized", old, new)
