"""The layers that work on maps, as operations on frames, channels and then the spatial axes."""

from collections.abc import Sequence
from dataclasses import replace
from math import inf, isclose, prod
from typing import Any, NamedTuple

from convcalc import layers
from convcalc.diff import cells
from convcalc.diff.arranging import along_axis, reduced, sliced, whole_shape
from convcalc.diff.layouts import axis_order
from convcalc.diff.operations import Operation, Site, Tensor
from convcalc.diff.pointwise import RULES, in_place, rescaled, settings_of, with_affine
from convcalc.diff.products import fixed_numbers
from convcalc.layers import Layer, Shape

_RISING = ("relu", "relu6", "sigmoid", "tanh")


class MapDetails(NamedTuple):
    """How an operation on maps came about."""

    form: Any
    source: Tensor
    axes: cells.Axes
    padded: frozenset[int] = frozenset()
    """The axes on which an average pool counts the cells of a `pad` layer."""


def _order(site: Site, x: Tensor) -> list[int]:
    return axis_order(whole_shape(site, x), site.frames)


def _one_frame(site: Site, x: Tensor) -> Shape:
    return Shape(x.sizes[site.frames :], channels_first=True)


def _details_if(site: Site, x: Tensor, *kinds: str) -> MapDetails | None:
    """If `x` is the result of one of these, with every axis still in its place."""
    made = x.source.details if x.source.kind in kinds else None
    return made if made and (made.axes, x.source.site.frames) == (x.axes, site.frames) else None


def _applied(site: Site, form: Layer, x: Tensor, *others: Tensor, more: Any = ()) -> Tensor:
    shape, frames = _one_frame(site, x), x.sizes[: site.frames]
    if isinstance(form, layers.GlobalPool):
        mode = "mean" if form.type == "global_avgpool" else "max"
        return reduced(site, x, mode, range(site.frames + 1, len(x.axes)))
    likes = [_one_frame(site, other) for other in others]
    output = form.output_shape(shape, *[shape] * bool(others), *likes)
    compared = form
    if isinstance(form, layers.Sliding) and form.type != "conv_transpose":
        # A window that has one place takes no stride, and no padding has no mode.
        strides = zip(form.stride, output.spatial, strict=True)
        compared = form.but(stride=tuple(step if count > 1 else 1 for step, count in strides))
        if form.type == "conv" and not any(map(any, form.padding)):
            compared = compared.but(padding_mode="zeros")
    if getattr(form, "constant", False):
        more = fixed_numbers(form, site.shapes[0])
    weights = site.weights(str(site.part)) if isinstance(form, layers.Convolution) else None
    axes, operands = cells.row_major(frames + output.axes), [each.read() for each in (x, *others)]
    settings, size = (*settings_of(compared), more), prod(frames) * output.size
    made = Operation(site, form.type, operands, size, settings, (shape.axes, *likes), weights)
    made.details = MapDetails(form, x, axes)
    made.is_never_negative = isinstance(form, layers.Pool) and x.source.is_never_negative
    return made.result(axes)


@RULES.of(layers.Spatial)
def spatial(site: Site, layer: Layer, x: Tensor) -> Tensor:
    order = _order(site, x)
    maps = x.permuted(order)
    for form in layer.canonical(*site.shapes):
        maps = _applied(site, form, maps)
    return maps.restored(order).reshaped(site, site.row.shape)


@RULES.of(layers.AdaptivePool)
def adaptive_pool(site: Site, layer: layers.AdaptivePool, x: Tensor) -> Tensor:
    """With windows of one size it is a plain pool, which is how ONNX has it."""
    shape = site.shapes[0]
    sizes = zip(shape.spatial, layer.output_shape(shape).spatial, strict=True)
    kernel, left_over = zip(*(divmod(old, new) for old, new in sizes), strict=True)
    if any(left_over):
        return spatial(site, layer, x)
    kind = layers.AvgPool if layer.type == "adaptive_avgpool" else layers.MaxPool
    pool = layer.as_a(kind, layer.type.removeprefix("adaptive_"), kernel=kernel, stride=kernel)
    return sliding(site, pool, x)


@RULES.of(layers.Upsample)
def upsample(site: Site, layer: layers.Upsample, x: Tensor) -> Tensor:
    """One axis after another, which is how a framework resizes those that it has no layer for."""
    for form in layer.canonical(*site.shapes):
        assert isinstance(form, layers.Upsample)
        for at, scale in zip(_order(site, x)[site.frames + 1 :], form.scale, strict=True):
            if scale != 1:
                settings = form.mode, form.align_corners, float(scale)
                x = along_axis(site, x, at, site.row.shape[at], "upsample", settings)
    return x


@RULES.of(layers.GroupNorm, layers.InstanceNorm)
def groupnorm(site: Site, layer: layers.GroupNorm | layers.InstanceNorm, x: Tensor) -> Tensor:
    order, groups = _order(site, x), getattr(layer, "groups", site.shapes[0].channels)
    form = layers.GroupNorm.model_construct(type="groupnorm", groups=groups)
    return with_affine(site, layer, _applied(site, form, x.permuted(order)).restored(order))


@RULES.of(layers.MaxUnpool)
def max_unpool(site: Site, layer: Layer, x: Tensor, *pooled: Tensor) -> Tensor:
    """`pooled` is what the pool that it undoes has read."""
    order, [form] = _order(site, x), layer.canonical(*site.shapes)
    pool = site.like and site.like.one_frame
    windows = settings_of(pool.layer.canonical(*pool.arriving)[0]) if pool else ()
    tensors = [each.permuted(order) for each in (x, *pooled)]
    return _applied(site, form, *tensors, more=windows).restored(order)


@RULES.of(layers.Pad, layers.Crop)
def pad(site: Site, layer: layers.Pad | layers.Crop, x: Tensor) -> Tensor:
    form = layer.as_padding(*site.shapes) if isinstance(layer, layers.Crop) else layer
    order, sides = _order(site, x), form.sides(site.shapes[0])
    for at, (before, after) in zip(order[site.frames + 1 :], sides, strict=True):
        x = _cut(site, x, at, range(-min(before, 0), x.sizes[at] + min(after, 0)))
    sides, maps = [(max(before, 0), max(after, 0)) for before, after in sides], x.permuted(order)
    if not any(map(any, sides)):
        return x
    form = form.but(value=float(form.value) if form.mode == "zeros" else 0.0)
    inner = _details_if(site, maps, "pad")
    if inner and (inner.form.mode, form.mode, inner.form.value) == ("zeros", "zeros", form.value):
        sides, maps = _added(sides, inner.form.padding), inner.source
    return _applied(site, form.but(padding=tuple(sides)), maps).restored(order)


def _added(*sides: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    return [(a + c, b + d) for (a, b), (c, d) in zip(*sides, strict=True)]


@RULES.of(layers.Sliding)
def sliding(site: Site, layer: layers.Sliding, x: Tensor) -> Tensor:
    order = _order(site, x)
    maps = x.permuted(order)
    layer = layer.with_windows(layer.windows(site.shapes[0]))
    if isinstance(layer, layers.ConvTranspose):
        layer = layer.but(output_padding=None)
    elif isinstance(layer, layers.Pool):
        layer = layer.written_out(site.shapes[0], ceil_mode=False, refuses_small=False)
    padded: set[int] = set()
    while (before := _details_if(site, maps, "pad")) and (wider := _with_pad(layer, before)):
        layer, maps = wider, before.source._replace(via=maps.via)
        padded |= {at for at, pair in enumerate(before.form.padding) if any(pair)}
    for number, form in enumerate(layer.canonical(_one_frame(site, maps))):
        if _keeps_every_cell(form):
            continue
        site = replace(site, part=number, params=0, macs=0) if number else site
        if form.type == "maxpool" and maps.source.kind in _RISING:
            # The two commute, so the pool always comes first.
            function = maps.source
            pooled = _applied(site, form, maps._replace(source=function.inputs[0].source))
            maps = in_place(function.site, pooled, function.kind)
        else:
            maps = _applied(site, form, maps)
            if form.type == "avgpool" and padded:
                maps.source.details = maps.source.details._replace(padded=frozenset(padded))
    return maps.restored(order)


def _keeps_every_cell(form: Layer) -> bool:
    if not isinstance(form, layers.Pool):
        return False
    return {*form.kernel, *form.stride} == {1} and not any(map(any, form.padding))


def _with_pad(layer: layers.Sliding, before: MapDetails) -> layers.Sliding | None:
    """The layer with padding of its own in place of the pad before it, if that does the same."""
    pad, own = before.form, layer.padding
    assert not isinstance(own, str)
    sides, is_zeros = _added(own, pad.padding), (pad.mode, pad.value) == ("zeros", 0)
    if isinstance(layer, layers.ConvTranspose):
        # More input paints more cells, as if fewer were trimmed.
        strides = zip(pad.padding, layer.stride, strict=True)
        sides, fits = _added(own, [(-a * s, -b * s) for (a, b), s in strides]), is_zeros
    elif isinstance(layer, layers.Convolution):
        fits = (is_zeros and layer.padding_mode == "zeros") or not (pad.value or any(map(any, own)))
        layer = layer.but(padding_mode=pad.mode)
    elif isinstance(layer, layers.MaxPool):
        # A zero never wins against a cell that is not negative, if its window has one.
        is_harmless = max(layer.dilation) == 1 and before.source.source.is_never_negative
        windows = zip(sides, layer.kernel, layer.dilation, strict=True)
        has_cells = all(max(pair) <= (size - 1) * gap for pair, size, gap in windows)
        fits = has_cells and (pad.value == -inf or (is_zeros and is_harmless))
    else:
        fits = is_zeros
    return layer.but(padding=tuple(sides)) if fits else None


@RULES.of(layers.Slice)
def slice_(site: Site, layer: layers.Slice, x: Tensor) -> Tensor:
    [at] = site.positions(layer.axis)
    return _cut(site, x, at, range(*layer.bounds(site.shapes[0]), layer.step))


def _cut(site: Site, x: Tensor, at: int, taken: range) -> Tensor:
    """What is cut from a convolution's result may be what its stride or its padding would cut."""
    order, size = _order(site, x), x.sizes[at]
    made = _details_if(site, x.permuted(order), "conv", "conv_transpose")
    if not made or (axis := order.index(at) - site.frames - 1) < 0 or len(taken) == size:
        return sliced(site, x, at, taken)
    shape = _one_frame(site, made.source)
    windows = made.form.windows(shape)
    window = windows[axis]
    if (
        made.form.type == "conv"
        and not taken.start
        and len(taken) == len(range(size)[:: taken.step])
    ):
        windows[axis] = window._replace(stride=window.stride * taken.step)
    elif made.form.type == "conv_transpose" and taken.step == 1:
        before, after = window.before + taken.start, window.after + size - taken.stop
        windows[axis] = window._replace(before=before, after=after)
    else:
        return sliced(site, x, at, taken)
    [form] = made.form.with_windows(windows).canonical(shape)
    return _applied(x.source.site, form, made.source).restored(order)


@RULES.of(layers.Rescale)
def rescale(site: Site, layer: layers.Rescale, x: Tensor) -> Tensor:
    positions = sorted(site.positions(layer.axis))
    along = x.run(positions)
    x = _as_count_include_pad(site, x, positions, layer.factor) or rescaled(
        site, x, along, layer.factor
    )
    return rescaled(site, x, along, offsets=layer.offset)


def _as_count_include_pad(
    site: Site, x: Tensor, positions: list[int], factors: Sequence[float]
) -> Tensor | None:
    """An average pool, if the factors only take padding out of its counts: `count_include_pad`."""
    order = _order(site, x)
    if not (made := _details_if(site, x.permuted(order), "avgpool")) or set(factors) == {1}:
        return None
    shape = _one_frame(site, made.source)
    for axis in sorted(made.padded):
        at, w, size = (
            order[site.frames + 1 + axis],
            made.form.windows(shape)[axis],
            shape.spatial[axis],
        )
        if factors[1:] and positions != [at]:
            continue
        starts = range(-w.before, x.sizes[at] * w.stride - w.before, w.stride)
        counts = [w.kernel / factor if factor else 0 for factor in factors]
        if all(
            isclose(count, round(count), rel_tol=1e-5)
            and max(min(start + w.kernel, size) - max(start, 0), 1) <= round(count) <= w.kernel
            for number, start in enumerate(starts)
            for count in [counts[number % len(counts)]]
        ):
            details = made._replace(padded=made.padded - {axis})
            return x._replace(source=replace(x.source, details=details))
    return None
