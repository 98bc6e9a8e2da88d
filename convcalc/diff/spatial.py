"""Rules for convolutions, pools, padding and resizing, which work with the channels first."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from math import inf, prod
from typing import Any, NamedTuple, TypeVar

from convcalc.core import layers
from convcalc.core.layers import Layer, Shape
from convcalc.core.layers.resize import Sides
from convcalc.diff import strides
from convcalc.diff.combining import axis_op, fixed_numbers, reduced, sliced
from convcalc.diff.graph import LayerSite, Op, OpView, OpWeights
from convcalc.diff.pointwise import OP_RULES, pointwise_op, rescaled, settings_of, with_affine

SpatialRule = TypeVar("SpatialRule", bound=Callable[..., OpView])

_MONOTONIC = ("clip", "sigmoid", "tanh")
# Along a longer axis, an average's divisors are not worth listing.
_MOST_DIVISORS = 100_000


class SpatialDetails(NamedTuple):
    """The layer behind a spatial op, its input and the axes of its result."""

    form: Any
    source: OpView
    axes: strides.AxisLoops


def _on_maps(*classes: type[Layer]) -> Callable[[SpatialRule], SpatialRule]:
    """Register a rule that takes and returns tensors with their channels first."""

    def enter(rule: SpatialRule) -> SpatialRule:
        @OP_RULES.of(*classes)
        def in_any_layout(site: LayerSite, layer: Layer, *inputs: OpView) -> OpView:
            order = site.order()
            result = rule(site, layer, *(x.permuted(order) for x in inputs)).unpermuted(order)
            is_flattened = len(site.row.shape) < len(order)
            return result.reshaped(site, site.row.shape) if is_flattened else result

        return rule

    return enter


def _one_frame(site: LayerSite, x: OpView) -> Shape:
    return Shape(x.sizes[site.frames :], channels_first=True)


def _pad_before(site: LayerSite, x: OpView) -> SpatialDetails | None:
    """Return the pad that made `x`, if there is one and no axis has moved since."""
    made = x.source.details if x.source.kind == "pad" else None
    return made if made and (made.axes, x.source.site.frames) == (x.axes, site.frames) else None


def _spatial_op(
    site: LayerSite,
    form: Layer,
    x: OpView,
    settings: Hashable,
    *others: OpView,
    weights: OpWeights | None = None,
) -> OpView:
    shape, frames = _one_frame(site, x), x.sizes[: site.frames]
    likes = [_one_frame(site, other) for other in others]
    output = form.output_shape(shape, *([shape, *likes] if others else []))
    axes = strides.row_major(frames + output.axes)
    operands = [each.as_input() for each in (x, *others)]
    size = prod(frames) * output.size
    made = Op(site, form.type, operands, size, settings, (shape.axes, *likes), weights)
    made.details = SpatialDetails(form, x, axes)
    return OpView(made, axes)


@OP_RULES.of(layers.Upsample)
def upsample(site: LayerSite, layer: layers.Upsample, x: OpView) -> OpView:
    """Resize one axis after another, as code does when a framework has no layer for them all."""
    for form in layer.canonical(*site.shapes):
        assert isinstance(form, layers.Upsample)
        for at, scale in zip(site.order()[site.frames + 1 :], form.scale, strict=True):
            if scale != 1:
                settings = form.mode, form.align_corners, float(scale)
                x = axis_op(site, x, at, site.row.shape[at], "upsample", settings)
    return x


@OP_RULES.of(layers.GroupNorm, layers.InstanceNorm)
def groupnorm(site: LayerSite, layer: layers.GroupNorm | layers.InstanceNorm, x: OpView) -> OpView:
    order, groups = site.order(), getattr(layer, "groups", site.shapes[0].channels)
    form = layers.GroupNorm(type="groupnorm", groups=groups)
    maps = _spatial_op(site, form, x.permuted(order), (groups, site.assumptions.eps(layer.eps)))
    return with_affine(site, layer, maps.unpermuted(order))


@_on_maps(layers.MaxUnpool)
def max_unpool(site: LayerSite, layer: Layer, maps: OpView, *pooled: OpView) -> OpView:
    """Add the op. `pooled` is the input of the pool that it undoes."""
    [form], pool = layer.canonical(*site.shapes), site.like and site.like.one_frame
    windows = settings_of(pool.layer.canonical(*pool.arriving)[0]) if pool else ()
    return _spatial_op(site, form, maps, (settings_of(form), windows), *pooled)


def _added(*sides: Sides) -> tuple[tuple[int, int], ...]:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(*sides, strict=True))


def _window_settings(site: LayerSite, form: layers.Sliding, maps: OpView) -> tuple[Any, ...]:
    """Return the layer's settings, with stride 1 where the window fits only once."""
    strides = zip(form.stride, form.output_spatial(_one_frame(site, maps)), strict=True)
    return *settings_of(form, "stride"), tuple(step if n > 1 else 1 for step, n in strides)


def _with_pads_absorbed(site: LayerSite, form: Any, maps: OpView) -> tuple[Any, OpView]:
    """Move the pads before a layer into its own padding, which must be given as numbers."""
    while (pad := _pad_before(site, maps)) and (wider := _with_own_padding(form, *pad[:2])):
        form, maps = wider, pad.source._replace(via=maps.via)
    return form.canonical(_one_frame(site, maps))[0], maps


@_on_maps(layers.Convolution)
def convolution(site: LayerSite, layer: layers.Convolution, maps: OpView) -> OpView:
    for number, form in enumerate(layer.canonical(_one_frame(site, maps))):
        site = replace(site, part=number, params=0, macs=0) if number else site
        maps = _conv_op(site, *_with_pads_absorbed(site, form, maps))
    return maps


def _conv_op(site: LayerSite, form: layers.Conv, maps: OpView) -> OpView:
    if not any(map(any, form.padding)):
        form = form.copy_with(padding_mode="zeros")
    is_transposed = form.window_kind == "transposed"
    keys = settings_of(form) if is_transposed else _window_settings(site, form, maps)
    settings = keys, fixed_numbers(site, site.shapes[0])
    return _spatial_op(site, form, maps, settings, weights=site.weights("kernel"))


def _with_own_padding(layer: Any, pad: layers.Pad, source: OpView) -> Layer | None:
    """Return the layer with the pad before it as its own padding, or None if that differs."""
    sides, fits = pad.padding, (pad.mode, pad.value) == ("zeros", 0)
    if layer.type == "conv_transpose":  # it trims less, since a padded input gives a larger output
        sides = tuple((-a * s, -b * s) for (a, b), s in zip(sides, layer.stride, strict=True))
    wider: Layer = layer.copy_with(padding=_added(layer.padding, sides))
    if layer.type == "conv":
        is_alone = not (pad.value or any(map(any, layer.padding)))
        fits = is_alone or (fits and layer.padding_mode == "zeros")
        wider = wider.copy_with(padding_mode=pad.mode)
    elif layer.type == "maxpool":
        # Zeros do no harm if each window also has a cell that is not negative.
        is_harmless = fits and source.source.is_never_negative and _reads_cells(wider, source)
        fits = is_harmless or pad.value == -inf
    return wider if fits else None


def _reads_cells(layer: Any, maps: OpView) -> bool:
    """Return whether every window is sure to hold more than padding."""
    shape = Shape(maps.sizes[-len(layer.kernel) - 1 :], channels_first=True)
    return all(
        not (w.before or w.after) or (max(w.before, w.after) < w.extent and w.dilation <= size)
        for w, size in zip(layer.windows(shape), shape.spatial, strict=True)
    )


@_on_maps(layers.Pool)
def pool(site: LayerSite, layer: layers.Pool, maps: OpView) -> OpView:
    """Add a pool. Here an average pads with zeros and divides by the whole window."""
    form = layer.written_out(site.shapes[0], ceil_mode=False, refuses_small=False)
    form, maps = _with_pads_absorbed(site, form, maps)
    if form.summarizes:
        return reduced(site, maps, layer.summary, range(site.frames + 1, len(maps.axes)))
    if {*form.kernel, *form.stride} == {1} and not any(map(any, form.padding)):
        return maps
    function, reads_cells = maps.source, _reads_cells(form, maps)
    settings = _window_settings(site, form, maps)
    if form.summary == "max" and function.kind in _MONOTONIC and reads_cells:
        # The two commute, so the pool always comes first.
        pooled = _spatial_op(site, form, maps._replace(source=function.inputs[0].source), settings)
        pooled.source.is_never_negative = function.inputs[0].source.is_never_negative
        result = pointwise_op(function.site, pooled, function.kind, function.settings)
    else:
        result = _spatial_op(site, form, maps, settings)
    result.source.is_never_negative = function.is_never_negative and reads_cells
    return result


@_on_maps(layers.AvgPool)
def average_pool(site: LayerSite, layer: layers.AvgPool, maps: OpView) -> OpView:
    """Pool, and then rescale the edges if their padded cells should not have counted."""
    shape, result = site.shapes[0], pool(site, layer, maps)
    if not any(map(any, layer.written_out(shape).padding)):
        return result
    if max(shape.spatial) > _MOST_DIVISORS:
        return pointwise_op(site, result, "edges", (*layer.windows(shape), layer.counts_padding))
    for at, factors in enumerate(layer.edge_factors(shape), start=site.frames + 1):
        if set(factors) != {1}:
            result = rescaled(site, result, result.axes[at], factors)
    return result


@_on_maps(layers.GlobalPool, layers.AdaptivePool)
def pool_to_size(site: LayerSite, layer: layers.Pooling, maps: OpView) -> OpView:
    """Use a plain pool if all the windows have one size, as an ONNX export does."""
    shape = site.shapes[0]
    wanted = layer.output_shape(shape).spatial or [1] * len(shape.spatial)
    kernel, left_over = zip(*map(divmod, shape.spatial, wanted), strict=True)
    if any(left_over):
        return _spatial_op(site, layer, maps, tuple(wanted))
    kind = layers.MaxPool if layer.summary == "max" else layers.AvgPool
    plain = layer.converted_to(kind, layer.type.partition("_")[2], kernel=kernel, stride=kernel)
    return pool(site, plain, maps)


@_on_maps(layers.Crop)
def crop(site: LayerSite, layer: layers.Crop, maps: OpView) -> OpView:
    return pad(site, layer.as_padding(*site.shapes), maps)


@_on_maps(layers.Pad)
def pad(site: LayerSite, layer: layers.Pad, maps: OpView) -> OpView:
    """Pad and crop. A constant is filled in before the crop, and other modes copy after it."""
    sides, is_filled = layer.sides(site.shapes[0]), layer.mode == "zeros"
    margins = tuple((max(before, 0), max(after, 0)) for before, after in sides)
    form = layer.copy_with(padding=margins, value=float(layer.value) if is_filled else 0.0)
    maps = _padded(site, form, maps) if is_filled else maps
    for at, (before, after) in enumerate(sides, start=site.frames + 1):
        maps = _cut(site, maps, at, range(-min(before, 0), maps.sizes[at] + min(after, 0)))
    return maps if is_filled else _padded(site, form, maps)


def _padded(site: LayerSite, form: layers.Pad, maps: OpView) -> OpView:
    if not any(map(any, form.padding)):
        return maps
    inner = _pad_before(site, maps)
    if inner and (inner.form.mode, form.mode, inner.form.value) == ("zeros", "zeros", form.value):
        form, maps = form.copy_with(padding=_added(form.padding, inner.form.padding)), inner.source
    return _spatial_op(site, form, maps, settings_of(form))


@OP_RULES.of(layers.Slice)
def slice_(site: LayerSite, layer: layers.Slice, x: OpView) -> OpView:
    [at] = site.positions(layer.axis)
    return _cut(site, x, at, range(*layer.bounds(site.shapes[0]), layer.step))


def _cut(site: LayerSite, x: OpView, at: int, taken: range) -> OpView:
    """Slice `x`, by changing the stride or padding of the layer that made it if possible."""
    maker, made = x.source, x.source.details
    is_map = maker.kind in ("conv", "conv_transpose", "pad") and isinstance(made, SpatialDetails)
    if is_map and len(taken) < x.sizes[at] and x.has_axes(made.axes):
        axis = made.axes.index(x.axes[at]) - maker.site.frames - 1
        if axis >= 0 and (remade := _with_cut_absorbed(site, maker, axis, taken, x.sizes[at])):
            return x.replaced(made.axes, remade)
    return sliced(site, x, at, taken)


def _with_cut_absorbed(
    site: LayerSite, maker: Op, axis: int, taken: range, size: int
) -> OpView | None:
    """Return `maker` with settings that give only the cells `taken` of an axis, or None."""
    form, source, _ = maker.details
    cuts = [(0, 0)] * len(form.padding)
    if maker.kind == "pad" and form.mode == "zeros" and taken.step == 1:
        before, after = form.padding[axis]
        if inner := range(max(taken.start - before, 0), min(taken.stop, size - after) - before):
            cuts[axis] = -min(taken.start, before), -min(size - taken.stop, after)
            source = _cut(site, source, maker.site.frames + 1 + axis, inner)
            return _padded(maker.site, form.copy_with(padding=_added(form.padding, cuts)), source)
    if maker.kind == "conv_transpose" and taken.step == 1:
        cuts[axis] = taken.start, size - taken.stop
        return _conv_op(maker.site, form.copy_with(padding=_added(form.padding, cuts)), source)
    if maker.kind == "conv" and taken == range(0, size, taken.step):
        strides = (step * taken.step if n == axis else step for n, step in enumerate(form.stride))
        form = form.copy_with(stride=tuple(strides)).written_out(_one_frame(maker.site, source))
        return _conv_op(maker.site, form, source)
    return None
