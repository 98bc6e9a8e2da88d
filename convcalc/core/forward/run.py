"""The pass itself, which runs the layers in order and keeps only what is still to be read."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from convcalc.core import layers
from convcalc.core.forward import arranging, pointwise, spatial, weighted  # noqa: F401  (they register)
from convcalc.core.forward.context import OPERATIONS, Array, EmptyArrays, ForwardContext, Role
from convcalc.core.layers.facts import CUSTOM
from convcalc.core.spec.network import Network

OPERATIONS.of(layers.Input)(lambda layer, x, context: x)


class LayerResult(NamedTuple):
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
    """Yield each layer's result. Raise ValueError if NumPy cannot run a layer on what arrives."""
    channels_first = network.context.channels_first
    alive: dict[int, Array] = {}
    owners = {node.shares for node in network.nodes}
    kept: dict[int | None, list[Array]] = {}
    if len(_OF_MODELS) > _MOST_RESULTS:
        _OF_MODELS.clear()
    known = _OF_MODELS if network.document.model else {}
    for position, node in enumerate(network.nodes):
        like = None if node.entry.like is None else network.nodes[node.entry.like].layer
        # An empty batch has no values, so the same layer on the same shapes gives the same.
        is_repeatable = not arrays.count and node.shares is None and position not in owners
        key = id(node.layer), id(like), channels_first, *[alive[at].shape for at in node.needs]
        if is_repeatable and (earlier := known.get(key)):
            result = earlier[0]
        else:
            # A layer that reads nothing still needs to know how many samples there are.
            x, *others = [alive[at] for at in node.needs] or [np.empty(arrays.count, arrays.dtype)]
            context = ForwardContext(arrays, channels_first, others, kept.get(node.shares), like)
            result = _run_layer(position, node.layer, x, context)
            if position in owners:
                kept[position] = context.tensors
            if is_repeatable:
                known[key] = result, node.layer, like
            del context, x, others
        alive[position] = result.values
        for at in {*node.needs, position} if arrays.count else ():
            if not network.readers[at] or network.readers[at][-1] == position:
                del alive[at]
        yield result
        result.tensors.clear()


@np.errstate(all="ignore")  # untrained weights may overflow, which changes no shape
def _run_layer(
    position: int, layer: layers.Layer, x: Array, context: ForwardContext
) -> LayerResult:
    if isinstance(layer, layers.Input):
        x = context.arrays.samples(position, layer.shape, context.typed(layer.values, layer.shape))
    values = OPERATIONS[layer](layer, x, context)
    if layer.activation:
        x, values = values, OPERATIONS[layer.activation](layer.activation, values, context)
    if layer.family is CUSTOM:
        return LayerResult(values, x, context.used, {})
    if context.shared is not None and len(context.tensors) != len(context.shared):
        raise ValueError("some of the shared weights have no use")
    counts, macs = context.counts, context.counts.pop("macs", 0)
    learned = counts["weight"] + counts["bias"] + counts["factor"] + counts["slope"]
    figures = {"params": sum(counts.values()), "biases": counts["bias"], "macs": macs}
    figures["trainable"] = learned if layer.trainable else 0
    return LayerResult(values, x, context.used, figures)
