"""Questions about how layers are joined."""

from collections.abc import Iterator, Sequence

from convcalc.layers import Arithmetic, Shape
from convcalc.spec.network import Node


def chain(nodes: Sequence[Node], position: int) -> Iterator[int]:
    """`position`, then the layers before it, by each one's first input."""
    yield position
    while nodes[position].inputs:
        position = nodes[position].inputs[0]
        yield position


def ancestors(nodes: Sequence[Node], position: int) -> set[int]:
    """`position` and every layer that feeds it."""
    found, pending = {position}, [position]
    while pending:
        for source in nodes[pending.pop()].inputs:
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def branch_layers(nodes: Sequence[Node], position: int) -> list[int]:
    """The layers between a merge and the fork where its branches part, nearest first."""
    sides = [ancestors(nodes, source) for source in nodes[position].inputs[:8]]
    return sorted(set.union(*sides) - set.intersection(*sides), reverse=True)


def gate_layers(nodes: Sequence[Node], position: int) -> list[int]:
    """The short run from a summary of whole maps to `position`; empty if there is none."""
    run = []
    for at in chain(nodes, position):
        run.append(at)
        if nodes[at].layer.summarizes:
            return run
        if len(run) > 12:
            break
    return []


def stretched(node: Node, arriving: Sequence[Shape]) -> set[int]:
    """The inputs of a cell-by-cell merge that are broadcast, by their place in `from`."""
    layer = node.layer
    if not isinstance(layer, Arithmetic) or len(set(arriving)) == 1:
        return set()
    if len({len(shape.axes) for shape in arriving} - {1}) > 1:
        return set()
    aligned = [shape.axes for shape in layer.aligned(arriving)]
    largest = [max(sizes) for sizes in zip(*aligned, strict=True)]
    return {
        place
        for place, axes in enumerate(aligned)
        if any(size == 1 < most for size, most in zip(axes, largest, strict=True))
    }
