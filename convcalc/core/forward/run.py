"""The pass itself, which runs the layers in order and keeps only what is still to be read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convcalc.core import layers
from convcalc.core.forward import arranging, pointwise, spatial, weighted  # noqa: F401  (they register)
from convcalc.core.forward.context import OPERATIONS, Array, EmptyArrays, ForwardContext, Role
from convcalc.core.layers.facts import CUSTOM
from convcalc.core.spec.network import Network, Node

OPERATIONS.of(layers.Input)(lambda layer, x, context: x)


class Refused(Exception):
    """NumPy could not run a layer on what arrived."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


class LayerResult(NamedTuple):
    position: int
    values: Array
    scores: Array
    """What the layer's last function received: its `activation`, or else the layer itself."""
    tensors: dict[Role, Array]
    """The weights and biases that it used. They are let go before the next layer runs."""
    figures: dict[str, int]
    """Counted on the arrays that the layer used, under the names that a row has for them."""


# Imported models share their layers. A result is kept with its layers, whose ids are in its key.
_OF_MODELS: dict[object, tuple[LayerResult, layers.Layer, layers.Layer | None]] = {}
_MOST_RESULTS = 10_000


def forward(network: Network, arrays: EmptyArrays) -> Iterator[LayerResult]:
    """Yield each layer's result. Raise Refused, or MemoryError if NumPy cannot index an array."""
    channels_first = network.context.channels_first
    alive: dict[int, Array] = {}
    owners = {node.shares for node in network.nodes}
    kept: dict[int, list[Array]] = {}
    if len(_OF_MODELS) > _MOST_RESULTS:
        _OF_MODELS.clear()
    known = _OF_MODELS if network.document.model else {}
    for position, node in enumerate(network.nodes):
        arriving = [alive[source] for source in node.needs]
        like = None if node.entry.like is None else network.nodes[node.entry.like].layer
        # An empty batch has no values, so the same layer on the same shapes gives the same.
        is_repeatable = not arrays.count and node.shares is None and position not in owners
        kinds = [(each.shape, each.dtype) for each in arriving]
        key = id(node.layer), id(like), channels_first, *kinds
        if is_repeatable and (earlier := known.get(key)):
            result = LayerResult(position, *earlier[0][1:])
        else:
            shared = None if node.shares is None else kept[node.shares]
            context = ForwardContext(arrays, channels_first, arriving[1:], shared, like)
            # A layer that reads nothing still needs to know how many samples there are.
            arriving = arriving or [np.empty(arrays.count, arrays.dtype)]
            result = _run_layer(position, node, arriving, context)
            if position in owners:
                kept[position] = context.tensors
            if is_repeatable:
                known[key] = result, node.layer, like
            del context
        del arriving
        for source in node.needs:
            if network.readers[source][-1] == position:
                alive.pop(source, None)
        if network.readers[position]:
            alive[position] = result.values
        yield result
        result.tensors.clear()


def _run_layer(
    position: int, node: Node, arriving: list[Array], context: ForwardContext
) -> LayerResult:
    layer = node.layer
    try:
        # Untrained weights may overflow, which changes no shape.
        with np.errstate(all="ignore"):
            if isinstance(layer, layers.Input):
                given = context.typed(layer.values, layer.shape)
                arriving = [context.arrays.samples(position, layer.shape, given)]
            scores = arriving[0]
            values = OPERATIONS[layer](layer, scores, context)
            if layer.activation:
                scores = values
                values = OPERATIONS[layer.activation](layer.activation, scores, context)
        if layer.family is CUSTOM:
            return LayerResult(position, values, scores, context.used, {})
        if context.shared is not None and len(context.tensors) != len(context.shared):
            raise ValueError("some of the shared weights have no use")
    except OverflowError as error:
        raise MemoryError from error
    except ValueError as error:
        # NumPy has no exception of its own for these.
        if any(words in str(error) for words in ("too big", "too large", "Maximum allowed")):
            raise MemoryError from error
        raise Refused(position, str(error)) from error
    counts, macs = context.counts, context.counts.pop("macs", 0)
    learned = counts["weight"] + counts["bias"] + counts["factor"] + counts["slope"]
    figures = {"params": sum(counts.values()), "biases": counts["bias"], "macs": macs}
    figures["trainable"] = learned if layer.trainable else 0
    return LayerResult(position, values, scores, context.used, figures)
