"""Keras's basic steps, and its dense, activation, norm, merge and sequence layers."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from convcalc.core import layers
from convcalc.core.engine.analysis import Row
from convcalc.core.layers import Layer
from convcalc.core.layers.base import LayerDispatch
from convcalc.core.layers.resize import Sides
from convcalc.diff.pointwise import NEVER_NEGATIVE
from convcalc.exporters import common
from convcalc.exporters.code import Code, Const, Keyword, call, infix, literal
from convcalc.exporters.translator import CodeStep, Steps, Translator, compact, nested, subscript
from convcalc.importers.keras.signatures import keras_signature

STEPS = LayerDispatch(common.COMMON_STEPS)
_PAD_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
_SPELLINGS = {
    "max": "layers.{kind}MaxPooling{}D",
    "mean": "layers.{kind}AveragePooling{}D",
    "dropout": "layers.Dropout",
    "dropout of maps": "layers.SpatialDropout{}D",
    "identity": "layers.Identity",
    "power": "power",
}
_SAME_NAMES = "relu relu6 selu silu mish sigmoid tanh softplus softsign gelu elu leaky_relu"
FUNCTIONS = {
    **{name: name for name in _SAME_NAMES.split()},
    "hardswish": "hard_silu",
    "hardsigmoid": "hard_sigmoid",
    "exp": "exponential",
}
# A function has these settings when it is given by its name.
_IMPLIED: dict[str, dict[str, float]] = {
    "gelu": {"approximate": False},
    "elu": {"alpha": 1},
    "leaky_relu": {"alpha": 0.2},
}
_PADDING_KEYS = ("padding", "padding_mode", "output_padding")


def _pairs(sides: Sides) -> Any:
    """Return the sides as ZeroPadding and Cropping take them. In 1-D that is a single pair."""
    if len(sides) == 1 or len({side for pair in sides for side in pair}) == 1:
        return compact(sides[0])
    return tuple(sides)


def padded_by_hand(sides: Sides, suffix: str, **settings: Code) -> CodeStep:
    widths = Const(((0, 0), *sides, (0, 0)), "padding")
    return CodeStep(suffix, function=lambda x: call("keras.ops.pad", x, widths, **settings))


class Keras(Translator):
    channels_first = False
    functions = "keras.ops"
    spellings = _SPELLINGS
    table = STEPS
    signature = staticmethod(keras_signature)

    def permuted(self, axes: tuple[int, ...], suffix: str) -> CodeStep:
        return CodeStep(suffix, call("layers.Permute", literal(axes)))

    def reshaped(self, sizes: Sequence[int], suffix: str) -> CodeStep:
        return CodeStep(suffix, call("layers.Reshape", Const(tuple(sizes), "shape")))

    def rebatched(self, sizes: Sequence[int], suffix: str) -> CodeStep:
        shape = Const((-1, *sizes), "shape")
        return CodeStep(suffix, function=lambda x: self.applied("reshape", x, shape))

    def over_frames(self, row: Row, steps: Steps, before: list[Steps]) -> Steps:
        if len(before) > 1 or not all(step.layer for step in steps):
            return super().over_frames(row, steps, before)
        for _ in range(row.layer.per_frame):
            steps = [s._replace(layer=call("layers.TimeDistributed", s.layer)) for s in steps]
        return steps

    def flattened(self, suffix: str) -> CodeStep:
        return CodeStep(suffix, call("layers.Flatten"))

    def reduction(self, mode: str, axes: Const, keepdims: bool) -> CodeStep:
        def reduced(x: Code) -> Code:
            keep = "True" if keepdims else None
            if mode != "l2":
                return call(f"keras.ops.{mode}", x, axis=axes, keepdims=keep)
            total = call("keras.ops.sum", call("keras.ops.square", x), axis=axes, keepdims=keep)
            return call("keras.ops.sqrt", total)

        return CodeStep(function=reduced)

    def multiplied(self, factors: Any, suffix: str) -> CodeStep:
        return CodeStep(suffix, call("layers.Rescaling", Const(factors, "factor")))

    def weighted(self, name: str, *given: Code | None, **settings: Any) -> CodeStep:
        """Return the step of a layer with weights."""
        trainable = None if self.is_trained else "False"
        return self.step(name, *given, **settings, trainable=trainable)._replace(has_weights=True)

    def with_activation(self, steps: Steps, function: Layer) -> Steps:
        name, last = self._function_name(function), steps[-1].layer if steps else None
        takes_one = last and re.search("Conv[123]|Dense", str(last.head))
        if not (name and last and takes_one and self.is_alike("activation")):
            return super().with_activation(steps, function)
        fused = call(last.head, *last.items, activation=self.key("activation", name))
        return [*steps[:-1], steps[-1]._replace(layer=fused)]

    def _function_name(self, function: Layer) -> str | None:
        """Return the function's name for `activation=`, or None if it cannot be given so."""
        if isinstance(function, layers.Softmax):
            return function.type if self.axis([self.input.position(function.axis)]) == -1 else None
        is_plain = _IMPLIED.get(function.type, {}).items() <= vars(function).items()
        return FUNCTIONS.get(function.type) if is_plain else None

    def axis(self, positions: Sequence[int]) -> Any:
        """Return the value of `axis=` for the input's axes at `positions`."""
        axes = self.axes(positions)
        return -1 if axes == [len(self.input.axes)] else compact(axes)

    def is_alike(self, *keys: str) -> bool:
        """Return whether all rows that share this one's weights agree on padding and on `keys`."""
        return self.unlike[self.owner(self.row).position].isdisjoint((*_PADDING_KEYS, *keys))

    @cached_property
    def unlike(self) -> dict[int, set[str]]:
        """Return, for each owner of weights, the keys in which a row that shares them differs."""
        found: dict[int, set[str]] = defaultdict(set)
        for owner, (first, *others) in self.sharing.items():
            own = vars(first.one_frame.layer)
            for row in others:
                theirs = vars(row.one_frame.layer)
                found[owner].update(key for key in theirs if theirs[key] != own[key])
        return found

    def padding(self, sides: Sides, suffix: str) -> CodeStep:
        cells = Const(_pairs(sides), "padding")
        return CodeStep(suffix, call(f"layers.ZeroPadding{len(sides)}D", cells))

    def cropping(self, sides: Sides, suffix: str) -> CodeStep:
        amounts = Const(_pairs(sides), "cropping")
        return CodeStep(suffix, call(f"layers.Cropping{len(sides)}D", amounts))

    def padded(self, sides: Sides, mode: str, suffix: str) -> CodeStep:
        """Return the step for the layer's own `padding`."""
        if mode != "zeros":
            return padded_by_hand(sides, suffix, mode=literal(_PAD_MODES[mode]))
        cells = self.key("padding", _pairs(sides))
        return CodeStep(suffix, call(f"layers.ZeroPadding{len(sides)}D", cells))

    @cached_property
    def never_negative(self) -> list[bool]:
        """Return whether each row is never negative, so that a max pool can pad it with zeros."""
        known: list[bool] = []
        for row in self.rows:
            last = row.layer.activation or row.layer
            passes_on = isinstance(last, layers.Pool | layers.Dropout | layers.Concat)
            inputs = (known[at] for at in row.node.inputs)
            known.append(all(inputs) if passes_on else last.type in NEVER_NEGATIVE)
        return known


_RECURRENT = {"rnn": "layers.SimpleRNN", "gru": "layers.GRU", "lstm": "layers.LSTM"}
_MERGES = ("add", "multiply", "maximum", "minimum", "average")


def starting_from(**tensors: Any) -> dict[str, Code]:
    """Return the initializers for those of these tensors whose numbers the spec gives."""
    given = {name: Const(values, name) for name, values in tensors.items() if values}
    return {
        f"{name}_initializer": call("keras.initializers.Constant", given[name]) for name in given
    }


@STEPS.of(layers.Dense)
def dense(to: Keras, layer: layers.Dense) -> Steps:
    kernel = layer.weights and nested(layer.weights.flat, (layer.features(to.input), layer.units))
    start = starting_from(kernel=kernel, bias=to.typed_bias)
    step = to.weighted("layers.Dense", to.key("units"), use_bias=to.has_bias, **start)
    return common.around_dense(to, layer, step)


@STEPS.of(layers.Activation, layers.LeakyRelu, layers.Gelu, layers.Clip)
def activation(to: Keras, layer: Layer) -> Steps:
    match layer:
        case Layer(type="identity") | layers.Clip(min=None, max=None):
            return [to.identity()]
        case layers.Clip(min=None):
            return [to.function("minimum", to.key("max"))]
        case layers.Clip(max=None):
            return [to.function("maximum", to.key("min"))]
        case layers.Clip():
            return [to.function("clip", to.key("min"), to.key("max"))]
        case layers.LeakyRelu():
            name = "layers.ELU" if layer.type == "elu" else "layers.LeakyReLU"
            return [to.step(name, to.key("alpha"))]
        case layers.Gelu(approximate=True):
            return [to.function("gelu", "approximate=True")]
        case Layer(type="relu"):
            return [to.step("layers.ReLU")]
    word = FUNCTIONS.get(layer.type)
    return [to.step("layers.Activation", literal(word)) if word else to.function(layer.type)]


@STEPS.of(layers.Softmax)
def softmax(to: Keras, layer: layers.Softmax) -> Steps:
    axis = to.axis([to.input.position(layer.axis)])
    if layer.type == "softmax":
        return [to.step("layers.Softmax", axis=axis)]
    if axis == -1:
        return [to.step("layers.Activation", '"log_softmax"')]
    return [to.function("log_softmax", to.option("axis", axis, -1))]


@STEPS.of(layers.PRelu)
def prelu(to: Keras, layer: layers.PRelu) -> Steps:
    own = layer.slope_axes(to.input)
    shared = to.axes([at for at in range(len(to.input.axes)) if at not in own])
    return [to.weighted("layers.PReLU", to.option("shared_axes", shared, []))]


@STEPS.of(layers.Rescale)
def rescale(to: Keras, layer: layers.Rescale) -> Steps:
    positions = to.input.positions(layer.axis)
    factor = to.key("factor", to.laid_along(positions, layer.factor))
    return [to.step("layers.Rescaling", factor, offset=to.laid_along(positions, layer.offset))]


@STEPS.of(layers.Normalize)
def normalize(to: Keras, layer: layers.Normalize) -> Steps:
    positions = sorted(to.input.positions(layer.axis))
    axis = to.axis(positions) if positions else "None"
    if not (layer.mean or layer.variance):
        step = to.weighted("layers.Normalization", axis=axis)
        return [step._replace(note="Call this layer's `adapt` on the data.")]
    order = [positions.index(at) for at in to.order(to.input) if at in positions]
    given = {"mean": layer.mean or (0.0,), "variance": layer.variance or (1.0,)}
    # Keras wants the two in one shape.
    count, sizes = max(map(len, given.values())), layer.features(to.input)
    mean, variance = (
        Const(nested(each * (count // len(each)), sizes, order) if count > 1 else each[0], key)
        for key, each in given.items()
    )
    return [to.step("layers.Normalization", axis=axis, mean=mean, variance=variance)]


@STEPS.of(layers.Scale)
def scale(to: Keras, layer: layers.Scale) -> Steps:
    if not layer.parameters(to.input):
        return [to.identity()]
    from_end = [at - len(to.input.axes) - 1 for at in to.axes(layer.feature_axes(to.input))]
    axis = to.option("axis", from_end, [-1])
    learned = to.option("scale", default=True), to.option("bias", default=False)
    return [to.weighted(to.helper("Scale"), axis, *learned)]


def norm(to: Keras, layer: layers.Affine, kind: str, **settings: Any) -> CodeStep:
    learned = {"center": layer.affine and layer.bias, "scale": layer.affine and layer.scale}
    return to.weighted(f"layers.{kind}Normalization", **settings, epsilon=to.key("eps"), **learned)


@STEPS.of(layers.BatchNorm)
def batchnorm(to: Keras, layer: layers.BatchNorm) -> Steps:
    if not layer.track_running_stats:
        raise to.refusal("has `track_running_stats: false`, but Keras always keeps statistics")
    positions = layer.feature_axes(to.input)
    axis = to.axis(positions) if len(positions) == 1 else None
    renorm = "True" if layer.renorm else None
    step = norm(to, layer, "Batch", axis=axis, momentum=to.momentum(layer), renorm=renorm)
    return [step] if len(positions) == 1 else common.as_channels(to, positions, step)


@STEPS.of(layers.LayerNorm, layers.GroupNorm, layers.InstanceNorm)
def sample_norm(to: Keras, layer: layers.Affine) -> Steps:
    if isinstance(layer, layers.GroupNorm | layers.InstanceNorm):
        return [norm(to, layer, "Group", groups=getattr(layer, "groups", "-1"))]
    if positions := layer.feature_axes(to.input):
        return [norm(to, layer, "Layer", axis=to.axis(positions))]
    return common.as_channels(to, [], norm(to, layer, "Layer"))


@STEPS.of(layers.LocalResponseNorm)
def lrn(to: Keras, layer: layers.LocalResponseNorm) -> Steps:
    settings = map(to.option, ("size", "alpha", "beta", "k"))
    return [to.step(to.helper("LocalResponseNorm"), *settings)]


@STEPS.of(layers.Arithmetic, layers.Concat)
def merge(to: Keras, layer: Layer) -> Steps:
    if isinstance(layer, layers.Concat):
        return [to.step("layers.Concatenate", axis=to.axis([to.input.position(layer.axis)]))]
    if layer.type in _MERGES or (layer.type == "subtract" and len(to.row.arriving) == 2):
        return [to.step(f"layers.{layer.type.title()}")]
    operator, row = {"subtract": "-", "divide": "/"}[layer.type], to.row
    return [CodeStep(function=lambda *inputs: infix(operator, *common.operands(to, row, inputs)))]


@STEPS.of(layers.Embedding)
def embedding(to: Keras, layer: layers.Embedding) -> Steps:
    return [to.weighted("layers.Embedding", to.key("vocabulary"), to.key("units"))]


@STEPS.of(layers.LearnedTensor)
def parameter(to: Keras, layer: layers.LearnedTensor) -> Steps:
    return [to.weighted(to.helper("Parameter"), Const(to.sizes(to.output), "shape"))]


@STEPS.of(layers.Recurrent)
def recurrent(to: Keras, layer: layers.Recurrent) -> Steps:
    if layer.reset_after and layer.bias_count == 1:
        raise to.refusal("has `reset_after` with one bias, which Keras's GRU lacks")
    step = to.weighted(
        _RECURRENT[layer.type],
        to.key("units"),
        activation=to.key("nonlinearity"),
        use_bias=layer.bias,
        return_sequences=layer.return_sequences,
        reset_after="False" if layer.type == "gru" and not layer.reset_after else None,
    )
    step = to.with_biases(layer, step, 1 + layer.reset_after)
    if layer.bidirectional:
        trainable = None if layer.trainable else "False"
        step = step._replace(layer=call("layers.Bidirectional", step.layer, trainable=trainable))
    return [step]


@STEPS.of(layers.Attention)
def attention(to: Keras, layer: layers.Attention) -> Steps:
    key_dim, value_dim, units = layer.widths(to.input)
    sizes = to.key("heads"), to.key("key_dim", key_dim), to.option("value_dim", value_dim, key_dim)
    output = Keyword("output_shape", to.key("units", units), to.input.axes[-1])
    name = "layers.MultiHeadAttention"
    made = to.weighted(name, *sizes, output, dropout=layer.dropout, use_bias=layer.bias)

    def attended(module: Code, query: Code, *context: Code) -> Code:
        # Keras takes the values before the keys.
        given = context[::-1] or (query,)
        mask = "True" if layer.causal else None
        if key_dim == value_dim:
            return call(module, query, *given, use_causal_mask=mask)
        # Asked for its scores, Keras leaves its fused kernel, which needs the two widths equal.
        both = call(module, query, *given, use_causal_mask=mask, return_attention_scores="True")
        return subscript(both, "0")

    return common.over_steps(to, made.used_by(attended))
