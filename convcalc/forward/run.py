"""The pass itself: every layer in order, holding only what is still to be read."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from convcalc import layers
from convcalc.forward import arranging, pointwise, pooling, weighted
from convcalc.forward.call import Call
from convcalc.forward.supply import Array, Supply
from convcalc.spec.network import Network, Node

_OPERATIONS: dict[type, Callable[[Any, Array, Call], Array]] = {
    layers.Input: lambda layer, x, call: x,
    layers.Conv: weighted.conv,
    layers.DepthwiseConv: weighted.depthwise_conv,
    layers.SeparableConv: weighted.separable_conv,
    layers.ConvTranspose: weighted.conv_transpose,
    layers.Dense: weighted.dense,
    layers.MaxPool: pooling.pool,
    layers.AvgPool: pooling.pool,
    layers.GlobalPool: pooling.global_pool,
    layers.AdaptivePool: pooling.adaptive_pool,
    layers.Pad: pooling.pad_layer,
    layers.Crop: pooling.crop,
    layers.Upsample: pooling.upsample,
    **dict.fromkeys(layers.Elementwise.__subclasses__(), pointwise.function),
    layers.Softmax: pointwise.softmax,
    layers.PRelu: pointwise.prelu,
    layers.Rescale: pointwise.rescale,
    layers.Scale: pointwise.scale,
    layers.BatchNorm: pointwise.batchnorm,
    layers.LayerNorm: pointwise.layernorm,
    layers.GroupNorm: pointwise.groupnorm,
    layers.InstanceNorm: pointwise.instancenorm,
    layers.LocalResponseNorm: pointwise.lrn,
    layers.Normalize: pointwise.normalize,
    layers.Flatten: arranging.flatten,
    layers.Reshape: arranging.reshape,
    layers.Permute: arranging.permute,
    layers.Slice: arranging.slice_,
    layers.ChannelShuffle: arranging.channel_shuffle,
    layers.Reduce: arranging.reduce_,
    layers.Arithmetic: arranging.arithmetic,
    layers.Concat: arranging.concat,
}


class Refused(Exception):
    """NumPy could not run a layer on what arrived."""

    def __init__(self, position: int, reason: str) -> None:
        super().__init__(reason)
        self.position = position


class Result(NamedTuple):
    position: int
    values: Array
    scores: Array
    """What the layer's last function received: its `activation`, or else the layer itself."""
    params: int
    """The sizes of the tensors that the layer made."""


def forward(network: Network, supply: Supply) -> Iterator[Result]:
    """Raises Refused, or MemoryError for an array with more cells than NumPy can index."""
    alive: dict[int, Array] = {}
    kept: dict[int, list[Array]] = {
        node.shares: [] for node in network.nodes if node.shares is not None
    }
    for position, node in enumerate(network.nodes):
        arriving = [alive[source] for source in node.needs]
        shared = None if node.shares is None else kept[node.shares]
        call = Call(supply, network.context.channels_first, arriving[1:], shared)
        result = _run_layer(position, node, arriving, call)
        if position in kept:
            kept[position] = call.tensors
        del call, arriving
        for source in node.needs:
            if network.readers[source][-1] == position:
                alive.pop(source, None)
        if network.readers[position]:
            alive[position] = result.values
        yield result


def _run_layer(position: int, node: Node, arriving: list[Array], call: Call) -> Result:
    layer = node.layer
    try:
        # Untrained weights may overflow, which changes no shape.
        with np.errstate(all="ignore"):
            if isinstance(layer, layers.Input):
                arriving = [
                    call.supply.samples(
                        position, layer.shape, call.typed(layer.values, layer.shape)
                    )
                ]
            scores = arriving[0]
            values = _OPERATIONS[type(layer)](layer, scores, call)
            if layer.activation:
                scores = values
                values = _OPERATIONS[type(layer.activation)](layer.activation, scores, call)
        if call.shared is not None and len(call.tensors) != len(call.shared):
            raise ValueError("some of the shared weights have no use")
    except OverflowError as error:
        raise MemoryError from error
    except ValueError as error:
        # NumPy has no exception of its own for these.
        if any(words in str(error) for words in ("too big", "too large", "Maximum allowed")):
            raise MemoryError from error
        raise Refused(position, str(error)) from error
    return Result(position, values, scores, call.params)
