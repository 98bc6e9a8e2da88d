"""Whether two graphs of operations are one, once their weights are matched.

Each graph numbers its weights in the order in which a walk from the outputs meets them. Equal
digests then mean equal outputs whenever weights of the same number are equal.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from convcalc.diff.cells import Run
from convcalc.diff.operations import Digest, Operation, in_order, readers_of
from convcalc.diff.products import is_free_dense


def are_one(old: Sequence[Operation], new: Sequence[Operation]) -> bool:
    """For the operations that give the outputs, in order."""
    if [end.outline for end in old] != [end.outline for end in new]:
        return False
    orders = in_order(old), in_order(new)

    def digests(ends: Sequence[Operation], order: list[Operation], as_listed: bool) -> list[Digest]:
        listed = sorted(order, key=lambda each: each.site.row.position)
        return _digests(ends, order, listed if as_listed else [*_walk(ends, readers_of(order))])

    # The walk cannot order twins that only their later use tells apart, but the two specs may.
    return any(
        digests(old, orders[0], as_listed) == digests(new, orders[1], as_listed)
        for as_listed in (False, True)
    )


def _digests(
    ends: Sequence[Operation], order: Sequence[Operation], met: Sequence[Operation]
) -> list[Digest]:
    numbers: dict[Hashable, int] = {}
    for operation in met:
        if operation.weights:
            numbers.setdefault(operation.weights.identity, len(numbers))
    found: dict[Operation, Digest] = {}
    for operation in order:
        reads = [(found[each.source], each.run, each.order) for each in operation.inputs]
        weights = operation.weights
        found[operation] = operation.digest(reads, numbers[weights.identity] if weights else None)
    return [found[end] for end in ends]


def _walk(
    ends: Sequence[Operation], readers: Mapping[Operation, list[Operation]]
) -> Iterator[Operation]:
    """In an order that does not depend on how a sum or a product is listed or bracketed."""
    seen: set[Operation] = set()
    pending = [*reversed(ends)]
    while pending:
        if (operation := pending.pop()) in seen:
            continue
        seen.add(operation)
        yield operation
        sources = [each.source for each in reversed(operation.inputs)]
        if operation.joins == "in any order":
            terms, parts = [], [operation]
            for part in parts:
                for each in part.inputs:
                    if not part.continues(each):
                        terms.append((each.source.outline, each.run, each.source))
                    elif each.source not in seen:
                        seen.add(each.source)
                        parts.append(each.source)
            terms.sort(key=lambda term: (*term[:2], len(readers[term[2]])))
            sources = [term[2] for term in terms]
        pending += sources


def forget_free_orders(ends: Sequence[Operation]) -> None:
    """Between layouts, the order of cells does not count where weights can be shuffled to match.

    So it is for a dense layer after `flatten`, which takes its features in either layout's order.
    """
    order = in_order(ends)
    readers, outputs = readers_of(order), set(ends)
    orders: dict[Hashable, set[Run]] = defaultdict(set)
    for operation in order:
        if operation.weights:
            own = operation.inputs[0].order if operation.inputs else ()
            orders[operation.weights.identity].add(own)
    takes_any_order: set[Operation] = set()
    for operation in reversed(order):
        is_vector = operation.kind == "concat" and operation.geometry == 1
        is_unseen = operation not in outputs and takes_any_order.issuperset(readers[operation])
        if is_free_dense(operation) or (is_unseen and (is_vector or operation.treats_cells_alike)):
            takes_any_order.add(operation)
        weights = operation.weights
        if (is_vector and is_unseen) or (weights and len(orders[weights.identity]) == 1):
            operation.inputs = [each._replace(order=()) for each in operation.inputs]
