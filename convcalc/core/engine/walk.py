"""The walk through a network that finds each layer's shape, from the inputs onward."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from convcalc.core.layers import Layer, MaxPool, Parameter, Shape, ShapeError
from convcalc.core.spec.network import Node
from convcalc.wording import format_shape, listed

# Far past any real network, and short enough to print.
_LARGEST_AXIS = 2**128


class Outcome(NamedTuple):
    """What a layer does with the shapes that reach it. Without a shape, its readers are skipped."""

    shape: Shape | None
    errors: tuple[ShapeError, ...] = ()


_SKIPPED = Outcome(None)
Memo = dict[tuple[int, tuple[Shape, ...]], tuple[Outcome, Layer]]
"""The outcomes that are known, by the id of a layer and the shapes that reach it."""


def walk(
    nodes: Sequence[Node], channels_first: bool, memo: Memo | None = None
) -> Iterator[Outcome]:
    """Yield one outcome per node. A layer is worked out once for each input, as `memo` holds."""
    memo = {} if memo is None else memo
    nothing = (Shape((), channels_first),)
    shapes: list[Shape | None] = []
    for node in nodes:
        arriving: tuple[Shape, ...] = tuple([shapes[source] for source in node.needs]) or nothing  # type: ignore[misc]
        if node.problems or None in arriving:
            outcome = _SKIPPED
        elif len(node.needs) > len(node.inputs) and (error := _unpool_error(node, nodes)):
            outcome = Outcome(None, (error,))
        elif known := memo.get((id(node.layer), arriving)):
            outcome = known[0]
        else:
            outcome = _outcome(node.layer, arriving)
            # Holding the layer keeps its id from being used again.
            memo[id(node.layer), arriving] = outcome, node.layer
        if node.shares is not None and outcome.shape:
            outcome = _check_sharing(outcome, node, nodes, shapes, node.shares)
        shapes.append(outcome.shape)
        yield outcome


def _unpool_error(node: Node, nodes: Sequence[Node]) -> ShapeError | None:
    other = nodes[node.needs[len(node.inputs)]]
    if not node.entry.layer_class.undoes or other.entry.layer_class is MaxPool:
        return None
    return ShapeError("bad-wiring", f"can undo only a maxpool, which {other.title} is not", "like")


def _outcome(layer: Layer, arriving: tuple[Shape, ...]) -> Outcome:
    try:
        shape = layer.output_shape(*arriving)
        errors = tuple(layer.mismatches(arriving[0]))
        if layer.activation:
            layer.activation.output_shape(shape)
            errors += tuple(layer.activation.mismatches(shape))
    except ShapeError as error:
        # Channels that are not the declared ones explain why the groups do not divide them.
        declared = tuple(layer.mismatches(arriving[0])) if error.code == "groups-mismatch" else ()
        return Outcome(None, declared[:1] or (error,))
    if max(shape.axes) > _LARGEST_AXIS:
        return Outcome(None, (ShapeError("limit", "gives an axis of more than 2¹²⁸ cells"),))
    return Outcome(shape, errors[:1])


def parameters_of(layer: Layer, arriving: Sequence[Shape], output: Shape) -> list[Parameter]:
    own = layer.parameters(*arriving)
    return own + layer.activation.parameters(output) if layer.activation else own


def _check_sharing(
    outcome: Outcome, node: Node, nodes: Sequence[Node], shapes: Sequence[Shape | None], owner: int
) -> Outcome:
    original, original_output = nodes[owner], shapes[owner]
    if not (original_output and outcome.shape):
        return outcome
    arriving, original_arriving = (
        [shape for at in each.needs if (shape := shapes[at])] or [original_output]
        for each in (node, original)
    )
    needed = parameters_of(node.layer, arriving, outcome.shape)
    held = parameters_of(original.layer, original_arriving, original_output)
    if needed == held and node.entry.layer_class is original.entry.layer_class:
        return outcome
    wanted, has = (
        listed(format_shape(each.shape) for each in side) or "none" for side in (needed, held)
    )
    problem = f"needs weights of {wanted}, but shares those of {original.title}, a {original.layer.type} with {has}"
    error = ShapeError("shares-mismatch", problem, "shares")
    return Outcome(outcome.shape, outcome.errors or (error,))
