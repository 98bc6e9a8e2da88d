"""One layer's figures."""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from convcalc.engine.walk import parameters_of
from convcalc.layers import Layer, PerFrame, Shape
from convcalc.layers.fields import stored_bytes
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
    macs: int | None
    """None for a `custom` row that does not state them."""
    weight_bytes: int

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
    def least_macs(self) -> int:
        return self.macs or 0

    @property
    def flops(self) -> int | None:
        """With a multiplication and an addition for each MAC."""
        return self.macs and 2 * self.macs

    @property
    def frames(self) -> int:
        return prod(self.shape[: self.layer.per_frame])

    @property
    def one_frame(self) -> "Row":
        """The row of what one frame goes through; itself, unless the layer has `per_frame`."""
        if not isinstance(layer := self.layer, PerFrame):
            return self
        *arriving, output = layer.one_frame(*self.arriving, self.output)
        return self._replace(
            node=replace(self.node, layer=layer.whole),
            arriving=tuple(arriving),
            output=output,
            macs=self.macs and self.macs // self.frames,
        )

    @property
    def is_weight_layer(self) -> bool:
        """What a network's depth counts: convolutions, dense layers and their like."""
        return self.node.layer.family.adds_depth


def make_row(
    position: int, node: Node, arriving: tuple[Shape, ...], output: Shape, dtype: str = "float32"
) -> Row:
    """`dtype` is the spec's, for weights that have none of their own."""
    layer, given = node.layer, arriving or (output.with_axes(()),)
    counts, weight_bytes = {"weight": 0, "bias": 0, "statistic": 0}, 0
    if node.shares is None:
        for role, shape in parameters_of(layer, given, output):
            counts[role] += (count := prod(shape))
            own = layer.bias_dtype if role == "bias" else None
            weight_bytes += stored_bytes(count, own or layer.dtype or dtype)
    learned = counts["weight"] + counts["bias"]
    params, trainable = learned + counts["statistic"], learned * layer.trainable
    biases, macs = counts["bias"], layer.macs(*given)
    return Row(position, node, arriving, output, params, biases, trainable, macs, weight_bytes)
