"""Rules for the layers that change values and leave each in its cell."""

from collections.abc import Hashable, Sequence
from math import inf, sqrt
from typing import Any, cast

from convcalc.core import layers
from convcalc.core.layers import KeyTag, Layer
from convcalc.core.layers.base import LayerDispatch
from convcalc.diff import strides
from convcalc.diff.graph import LayerSite, Op, OpView, OpWeights
from convcalc.diff.strides import Loops

OP_RULES: LayerDispatch[OpView] = LayerDispatch()
"""A rule takes the site, the layer for one frame and its inputs, and returns the layer's output."""
NEVER_NEGATIVE = ("relu", "relu6", "sigmoid", "hardsigmoid", "softplus", "softmax", "abs", "exp")
_BOUNDS = {"relu": (0.0, inf), "relu6": (0.0, 6.0)}


def settings_of(layer: Layer, *left_out: str) -> tuple[Any, ...]:
    """Return the values of the layer's keys, except those that do not change its result."""
    ignored = layer.keys_tagged(KeyTag.UNCOMPARED)
    return tuple(
        value
        for key, value in vars(layer).items()
        if not (key in ignored or key in layer.internal or key in left_out or key == "per_frame")
    )


def pointwise_op(
    site: LayerSite,
    x: OpView,
    kind: str,
    settings: Hashable = (),
    along: Loops = (),
    weights: OpWeights | None = None,
    *,
    is_ordered: bool = False,
) -> OpView:
    """Add an op that keeps the shape. A softmax or a norm works `along` some of the cells."""
    source = x.source
    order = strides.permutation(along) if weights or is_ordered else ()
    operand = x.as_input(strides.joined(strides.row_major([source.size])), order)
    made = Op(site, kind, [operand], source.size, settings, strides.as_stored(along), weights)
    is_own = not (is_ordered or (weights and site.is_shared))
    made.treats_cells_alike = not along or (is_own and strides.length(along) == source.size)
    made.is_never_negative = kind in NEVER_NEGATIVE
    return OpView(made, x.axes)


@OP_RULES.of(layers.Elementwise)
def function(site: LayerSite, layer: Layer, x: OpView) -> OpView:
    if layer.type in _BOUNDS:
        return _clipped(site, x, *_BOUNDS[layer.type])
    for form in layer.canonical(*site.shapes):
        if not (form.type == "abs" and x.source.is_never_negative):
            x = pointwise_op(site, x, form.type, settings_of(form))
    return x


@OP_RULES.of(layers.Clip)
def clip(site: LayerSite, layer: layers.Clip, x: OpView) -> OpView:
    low, high = -inf if layer.min is None else layer.min, inf if layer.max is None else layer.max
    return _clipped(site, x, float(low), float(high))


def _clipped(site: LayerSite, x: OpView, low: float, high: float) -> OpView:
    """Clip `x`, merging with a clip just before. A clip that changes nothing adds no op."""
    inner, earlier = x, (0.0 if x.source.is_never_negative else -inf, inf)
    if x.source.kind == "clip":
        inner, earlier = x._replace(source=x.source.inputs[0].source), cast(Any, x.source.settings)
    bounds = tuple(min(max(each, low), high) for each in earlier)
    if bounds == earlier:
        return x
    result = pointwise_op(site, inner, "clip", bounds)
    result.source.is_never_negative = bounds[0] >= 0
    return result


@OP_RULES.of(layers.Dropout)
def dropout(site: LayerSite, layer: layers.Dropout, x: OpView) -> OpView:
    if not layer.rate or site.ignores("dropout"):
        return x
    kept = [*range(site.frames), *site.positions(None)]
    masked = x.loops(kept if layer.whole_channels else range(len(x.axes)))
    # Each draws a mask of its own, so two of one input differ as if they had weights.
    mask = OpWeights((site.row.position, "mask"))
    result = pointwise_op(site, x, "dropout", layer.rate, strides.as_stored(masked), mask)
    result.source.is_never_negative = x.source.is_never_negative
    return result


@OP_RULES.of(layers.Softmax)
def softmax(site: LayerSite, layer: layers.Softmax, x: OpView) -> OpView:
    return pointwise_op(site, x, layer.type, along=x.loops(site.positions(layer.axis)))


@OP_RULES.of(layers.PRelu)
def prelu(site: LayerSite, layer: layers.PRelu, x: OpView) -> OpView:
    along = x.loops(at + site.frames for at in layer.slope_axes(site.shapes[0]))
    return pointwise_op(site, x, "prelu", along=along, weights=site.weights("slope"))


@OP_RULES.of(layers.LocalResponseNorm)
def lrn(site: LayerSite, layer: Layer, x: OpView) -> OpView:
    along = x.loops(site.positions(None))
    return pointwise_op(site, x, "lrn", settings_of(layer), along, is_ordered=True)


@OP_RULES.of(layers.Roll)
def roll(site: LayerSite, layer: layers.Roll, x: OpView) -> OpView:
    shifts = layer.shifts(site.shapes[0]).items()
    for along, shift in sorted((x.axes[at + site.frames], shift) for at, shift in shifts):
        if left := shift % strides.length(along):
            x = pointwise_op(site, x, "roll", left, along, is_ordered=True)
    return x


def _features(site: LayerSite, layer: layers.Affine, x: OpView) -> Loops:
    return x.loops(sorted(at + site.frames for at in layer.feature_axes(site.shapes[0])))


@OP_RULES.of(layers.Scale)
def with_affine(site: LayerSite, layer: layers.Affine, x: OpView) -> OpView:
    along = _features(site, layer, x)
    for kind, is_learned in ("multiply", layer.scale), ("add", layer.bias):
        if layer.affine and is_learned:
            x = weights_op(site, x, kind, along, site.weights(kind))
    return x


def weights_op(site: LayerSite, x: OpView, kind: str, along: Loops, weights: OpWeights) -> OpView:
    return pointwise_op(site, x, f"{kind} weights", along=along, weights=weights)


@OP_RULES.of(layers.LayerNorm)
def norm(site: LayerSite, layer: layers.LayerNorm | layers.BatchNorm, x: OpView) -> OpView:
    eps, along = site.assumptions.eps(layer.eps), _features(site, layer, x)
    return with_affine(site, layer, pointwise_op(site, x, layer.type, eps, along))


@OP_RULES.of(layers.BatchNorm)
def batchnorm(site: LayerSite, layer: layers.BatchNorm, x: OpView) -> OpView:
    if not layer.track_running_stats:
        return norm(site, layer, x)
    along = _features(site, layer, x)
    statistics = OpWeights((site.owner.position, strides.length(along)))
    momentum = 0.1 if layer.momentum is None else layer.momentum
    if site.network.convention == "keras":  # there it weighs the old statistics, not the new
        momentum = 0.01 if layer.momentum is None else round(1 - momentum, 7)
    numbers = {"batchnorm eps": layer.eps, "momentum": float(momentum)}
    settings = layer.renorm, *(numbers[name] for name in numbers if not site.ignores(name))
    return with_affine(site, layer, pointwise_op(site, x, layer.type, settings, along, statistics))


@OP_RULES.of(layers.Rescale)
def rescale(site: LayerSite, layer: layers.Rescale, x: OpView) -> OpView:
    along = x.loops(sorted(site.positions(layer.axis)))
    return rescaled(site, rescaled(site, x, along, layer.factor), along, offsets=layer.offset)


@OP_RULES.of(layers.Normalize)
def normalize(site: LayerSite, layer: layers.Normalize, x: OpView) -> OpView:
    along = x.loops(sorted(site.positions(layer.axis)))
    if not (layer.mean or layer.variance):
        for kind in "add", "multiply":
            x = weights_op(site, x, kind, along, OpWeights((site.owner.position, kind)))
        return x
    x = rescaled(site, x, along, offsets=[-mean for mean in layer.mean or [0.0]])
    deviations = (max(sqrt(max(each, 0)), 1e-7) for each in layer.variance or [1.0])
    return rescaled(site, x, along, [1 / each for each in deviations])


def unscaled(x: OpView) -> tuple[OpView, float]:
    """Return `x` as it was before it was last multiplied by one number, and that number."""
    if x.source.kind == "rescale":
        (factor, offset), *others = x.source.details[1]
        if not (offset or others):
            return x._replace(source=x.source.inputs[0].source), factor
    return x, 1.0


def rescaled(
    site: LayerSite,
    x: OpView,
    along: Loops,
    factors: Sequence[float] = (1.0,),
    offsets: Sequence[float] = (0.0,),
) -> OpView:
    """Return x·factors + offsets, merged with a rescaling just before."""
    count = max(len(factors), len(offsets))
    pairs = [(factors[at % len(factors)], offsets[at % len(offsets)]) for at in range(count)]
    if len(set(pairs)) == 1:
        pairs, along = pairs[:1], ()
    pairs = [pair for _, pair in sorted(zip(strides.indices(along), pairs, strict=True))]
    along, source = strides.as_stored(along), x.source
    if source.kind == "rescale" and (along == (was := source.details[0]) or () in (along, was)):
        along, earlier = along or was, source.details[1]
        count = strides.length(along)
        both = zip(*(each * (count // len(each)) for each in (earlier, pairs)), strict=True)
        pairs = [(a * c, b * c + d) for (a, b), (c, d) in both]
        x = x._replace(source=source.inputs[0].source)
    numbers = site.assumptions.tolerance.snapped(tuple(pairs))
    if len(set(numbers)) == 1:
        numbers, along = numbers[:1], ()
    if numbers == ((1, 0),):
        return x
    result = pointwise_op(site, x, "rescale", numbers, along, is_ordered=True)
    result.source.details = along, list(numbers)
    result.source.is_never_negative = x.source.is_never_negative and min(map(min, numbers)) >= 0
    return result
