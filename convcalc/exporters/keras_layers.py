"""Keras's dense layer, functions, norms and merges."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.exporters.arranging import Arranging
from convcalc.exporters.code import Code, Keyword, Value, call, infix, literal
from convcalc.exporters.steps import (
    Step,
    compact,
    is_trained,
    nested,
    slope_axes,
    typed_bias,
)
from convcalc.layers import Layer

_FUNCTIONS = {
    **{
        name: name
        for name in ("relu", "relu6", "selu", "silu", "mish", "sigmoid", "tanh", "softplus")
    },
    "softsign": "softsign",
    "hardswish": "hard_silu",
    "hardsigmoid": "hard_sigmoid",
    "exp": "exponential",
}
_MERGES = {"add": "Add", "multiply": "Multiply", "maximum": "Maximum", "average": "Average"}
_PADDING_KEYS = ("padding", "padding_mode", "output_padding")


def _function_name(row: Row, function: Layer) -> str | None:
    """What `activation=` calls the function, if it is one of those."""
    if isinstance(function, layers.Softmax):
        on_channels = row.output.position(function.axis) == row.output.channel_axis
        return function.type if on_channels else None
    if isinstance(function, layers.Gelu):
        return None if function.approximate else "gelu"
    if isinstance(function, layers.Leaky):
        return function.type if function.alpha == (1 if function.type == "elu" else 0.2) else None
    return _FUNCTIONS.get(function.type)


class KerasLayers(Arranging):
    channels_first = False

    def permuted(self, axes: tuple[int, ...], suffix: str) -> Step:
        return Step(suffix, call("layers.Permute", literal(axes)))

    def reshaped(self, sizes: Sequence[int], suffix: str) -> Step:
        return Step(suffix, call("layers.Reshape", Value(tuple(sizes), "shape")))

    def flattened(self, suffix: str) -> Step:
        return Step(suffix, call("layers.Flatten"))

    def identity(self) -> Step:
        return Step(layer=call("layers.Identity"))

    def reduction(self, mode: str, axes: Value, keepdims: bool) -> Step:
        def reduced(x: Code) -> Code:
            keep = "True" if keepdims else None
            if mode != "l2":
                return call(f"keras.ops.{mode}", x, axis=axes, keepdims=keep)
            total = call("keras.ops.sum", call("keras.ops.square", x), axis=axes, keepdims=keep)
            return call("keras.ops.sqrt", total)

        return Step(function=reduced)

    def multiplied(self, factors: Any, suffix: str) -> Step:
        return Step(suffix, call("layers.Rescaling", Value(factors, "factor")))

    def weighted(self, layer: Layer, name: str, *settings: Code | None, **start: Any) -> Step:
        """`start` holds the values that the layer's tensors start from, by their names."""
        given = {
            f"{tensor}_initializer": call("keras.initializers.Constant", Value(values, tensor))
            for tensor, values in start.items()
            if values
        }
        trainable = None if is_trained(layer) else "False"
        return Step(layer=call(name, *settings, **given, trainable=trainable), has_weights=True)

    def with_activation(self, row: Row, layer: Layer, steps: list[Step]) -> list[Step]:
        assert layer.activation
        name, last = _function_name(row, layer.activation), steps[-1]
        # `grouped` would take a softmax of each group by itself.
        is_whole = last.layer and last.has_weights and last.layer.head != "grouped"
        fuses = is_whole and row.is_weight_layer and self.is_alike(row, "activation")
        if not (name and fuses and last.layer):
            return super().with_activation(row, layer, steps)
        items = (*last.layer.items, self.option("activation", row, "activation", name))
        return [*steps[:-1], last._replace(layer=replace(last.layer, items=items))]

    def is_alike(self, row: Row, *keys: str) -> bool:
        """Whether all the rows with this one's weights have its padding, and its `keys`."""
        return self.unlike[self.owner(row).position].isdisjoint((*_PADDING_KEYS, *keys))

    @cached_property
    def unlike(self) -> dict[int, set[str]]:
        return {
            owner: {
                key
                for row in rows[1:]
                for key, value in row.layer
                if value != getattr(rows[0].layer, key)
            }
            for owner, rows in self.sharing.items()
        }

    def dense(self, row: Row, layer: layers.Dense) -> list[Step]:
        features = layer.features(row.arriving[0])
        step = self.weighted(
            layer,
            "layers.Dense",
            self.key(row, "units", layer.units),
            self.option("use_bias", row, "bias", bool(layer.bias), True),
            kernel=layer.weights and nested(layer.weights.flat, (features, layer.units)),
            bias=typed_bias(layer),
        )
        return self.around_dense(row, layer, step)

    def activation(self, row: Row, layer: Layer) -> list[Step]:
        if layer.type in ("log", "abs"):
            return [Step(function=lambda x: call(f"keras.ops.{layer.type}", x))]
        if layer.type in ("identity", "relu"):
            return [Step(layer=call("layers.ReLU")) if layer.type == "relu" else self.identity()]
        return [Step(layer=call("layers.Activation", literal(_FUNCTIONS[layer.type])))]

    def leaky(self, row: Row, layer: layers.Leaky) -> list[Step]:
        name = "layers.ELU" if layer.type == "elu" else "layers.LeakyReLU"
        return [Step(layer=call(name, self.key(row, "alpha", layer.alpha)))]

    def gelu(self, row: Row, layer: layers.Gelu) -> list[Step]:
        if layer.approximate:
            return [Step(function=lambda x: call("keras.ops.gelu", x, approximate="True"))]
        return [Step(layer=call("layers.Activation", '"gelu"'))]

    def clip(self, row: Row, layer: layers.Clip) -> list[Step]:
        least = 'float("-inf")' if layer.min is None else self.key(row, "min", layer.min)
        most = 'float("inf")' if layer.max is None else self.key(row, "max", layer.max)
        return [Step(function=lambda x: call("keras.ops.clip", x, least, most))]

    def power(self, row: Row, layer: layers.Power) -> list[Step]:
        exponent = self.key(row, "exponent", layer.exponent)
        return [Step(function=lambda x: call("keras.ops.power", x, exponent))]

    def axis(self, row: Row, positions: Sequence[int]) -> Keyword:
        axes = self.axes(row.output, positions)
        return self.option(
            "axis", row, "axis", -1 if axes == [len(row.shape)] else compact(axes), -1
        )

    def softmax(self, row: Row, layer: layers.Softmax) -> list[Step]:
        axis = self.axis(row, [row.output.position(layer.axis)])
        if layer.type == "softmax":
            return [Step(layer=call("layers.Softmax", axis))]
        if axis.is_needless:
            return [Step(layer=call("layers.Activation", '"log_softmax"'))]
        return [Step(function=lambda x: call("keras.ops.log_softmax", x, axis))]

    def dropout(self, row: Row, layer: layers.Dropout) -> list[Step]:
        return [Step(layer=call("layers.Dropout", self.key(row, "rate", layer.rate)))]

    def prelu(self, row: Row, layer: layers.PRelu) -> list[Step]:
        own = slope_axes(row.output, layer)
        shared = self.axes(row.output, [at for at in range(len(row.shape)) if at not in own])
        axes = self.option("shared_axes", row, "shared_axes", shared, [])
        return [self.weighted(layer, "layers.PReLU", axes)]

    def rescale(self, row: Row, layer: layers.Rescale) -> list[Step]:
        factor, offset = (
            self.laid_along(row.output, [row.output.channel_axis], values)
            for values in (layer.factor, layer.offset)
        )
        settings = self.key(row, "factor", factor), self.option("offset", row, "offset", offset, 0)
        return [Step(layer=call("layers.Rescaling", *settings))]

    def normalize(self, row: Row, layer: layers.Normalize) -> list[Step]:
        shape, positions = row.output, row.output.positions(layer.axis)
        axis = self.axis(row, positions) if positions else "axis=None"
        if not (layer.mean or layer.variance):
            step = self.weighted(layer, "layers.Normalization", axis)
            return [step._replace(note="Call this layer's `adapt` on the data.")]
        chosen = sorted(positions)
        order = [chosen.index(at) for at in self.order(shape) if at in chosen]
        given = {"mean": layer.mean or (0.0,), "variance": layer.variance or (1.0,)}
        # Keras wants the two in one shape.
        count = max(map(len, given.values()))
        sizes = layer.features(shape)
        mean, variance = (
            Value(
                nested(values * (count // len(values)), sizes, order) if count > 1 else values[0],
                key,
            )
            for key, values in given.items()
        )
        return [Step(layer=call("layers.Normalization", axis, mean=mean, variance=variance))]

    def affine(self, row: Row, layer: layers.Affine, offsets: bool = True) -> list[Code]:
        return [
            self.option("center", row, "bias", layer.affine and layer.bias, offsets),
            self.option("scale", row, "scale", layer.affine and layer.scale, True),
        ]

    def scale(self, row: Row, layer: layers.Scale) -> list[Step]:
        if not layer.parameters(row.output):
            return [self.identity()]
        self.helpers.add("Scale")
        sizes = self.spread(row.output, layer.feature_axes(row.output))
        while len(sizes) > 1 and sizes[0] == 1:
            sizes = sizes[1:]
        return [
            self.weighted(layer, "Scale", Value(sizes, "shape"), *self.affine(row, layer, False))
        ]

    def norm(self, row: Row, layer: layers.Affine, kind: str, *settings: Code | None) -> Step:
        eps = self.option("epsilon", row, "eps", getattr(layer, "eps", None), 1e-3)
        return self.weighted(
            layer, f"layers.{kind}Normalization", *settings, eps, *self.affine(row, layer)
        )

    def batchnorm(self, row: Row, layer: layers.BatchNorm) -> list[Step]:
        positions = layer.feature_axes(row.output)
        step = self.norm(
            row,
            layer,
            "Batch",
            self.axis(row, positions) if len(positions) == 1 else None,
            self.momentum(row, layer, 0.99),
            "renorm=True" if layer.renorm else None,
        )
        if not layer.track_running_stats:
            step = step._replace(
                note="Keras always keeps running statistics, and predicts with them."
            )
        return [step] if len(positions) == 1 else self.as_channels(row, positions, step)

    def layernorm(self, row: Row, layer: layers.LayerNorm) -> list[Step]:
        if positions := layer.feature_axes(row.output):
            return [self.norm(row, layer, "Layer", self.axis(row, positions))]
        return self.as_channels(row, [], self.norm(row, layer, "Layer"))

    def groupnorm(self, row: Row, layer: layers.GroupNorm) -> list[Step]:
        return [self.norm(row, layer, "Group", self.option("groups", row, "groups", layer.groups))]

    def instancenorm(self, row: Row, layer: layers.InstanceNorm) -> list[Step]:
        return [self.norm(row, layer, "Group", "groups=-1")]

    def lrn(self, row: Row, layer: layers.LocalResponseNorm) -> list[Step]:
        self.helpers.add("local_response_norm")
        settings = [
            self.option(key, row, key, getattr(layer, key))
            for key in ("size", "alpha", "beta", "k")
        ]
        return [Step(function=lambda x: call("local_response_norm", x, *settings))]

    def channel_shuffle(self, row: Row, layer: layers.ChannelShuffle) -> list[Step]:
        return self.shuffle_by_hand(row, layer)

    def arithmetic(self, row: Row, layer: layers.Arithmetic) -> list[Step]:
        if layer.type == "subtract" and len(row.arriving) == 2:
            return [Step(layer=call("layers.Subtract"))]
        if layer.type in _MERGES:
            return [Step(layer=call(f"layers.{_MERGES[layer.type]}"))]
        operator = {"subtract": "-", "divide": "/"}[layer.type]
        return [Step(function=lambda *inputs: infix(operator, *self.operands(row, inputs)))]

    def concat(self, row: Row, layer: layers.Concat) -> list[Step]:
        axis = self.axis(row, [row.output.position(layer.axis)])
        return [Step(layer=call("layers.Concatenate", axis))]
