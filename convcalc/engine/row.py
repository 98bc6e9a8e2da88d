"""One layer's figures."""

from math import prod
from typing import NamedTuple

from convcalc.engine.walk import parameters_of
from convcalc.layers import Layer, Shape
from convcalc.spec.network import Node


class Row(NamedTuple):
    """One layer's figures, for one sample."""

    position: int
    """Its index in `Network.nodes`."""
    node: Node
    arriving: tuple[Shape, ...]
    output: Shape
    params: int
    biases: int
    trainable: int
    macs: int

    @property
    def name(self) -> str:
        return self.node.name

    @property
    def layer(self) -> Layer:
        return self.node.layer

    @property
    def shape(self) -> tuple[int, ...]:
        return self.output.axes

    @property
    def size(self) -> int:
        return self.output.size

    @property
    def weights(self) -> int:
        return self.params - self.biases

    @property
    def non_trainable(self) -> int:
        return self.params - self.trainable

    @property
    def is_weight_layer(self) -> bool:
        """A convolution or a dense layer: what a network's depth counts."""
        return self.node.layer.family.adds_depth


def make_row(position: int, node: Node, arriving: tuple[Shape, ...], output: Shape) -> Row:
    layer = node.layer
    if not arriving:
        return Row(position, node, arriving, output, 0, 0, 0, 0)
    counts = {"weight": 0, "bias": 0, "statistic": 0}
    if node.shares is None:
        for parameter in parameters_of(layer, arriving, output):
            counts[parameter.role] += prod(parameter.shape)
    learned = counts["weight"] + counts["bias"]
    params, trainable = learned + counts["statistic"], learned * layer.trainable
    biases, macs = counts["bias"], layer.macs(*arriving)
    return Row(position, node, arriving, output, params, biases, trainable, macs)
