"""Convolution, pooling, padding and resizing, by ONNX's rules."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from convcalc.importers.builder import Inexact
from convcalc.importers.onnx.constants import NodeCall, axis_in, decimal
from convcalc.importers.onnx.file import Malformed
from convcalc.importers.onnx.ops.layers import add_kernel
from convcalc.importers.onnx.rows import Images, Rows, View
from convcalc.importers.operations import LayerKeys

Sides = list[list[int]]


class _Window:
    """A node's window settings for each spatial axis, and its input in the table's layout."""

    def __init__(self, rows: Rows, call: NodeCall[View], x: View, kernel: Sequence[int]) -> None:
        count = len(kernel)
        if x.rank != count + 2:
            raise Malformed(f"has a {count}-D kernel, but its input has {x.rank} axes")
        self.call, self.count = call, count
        pads = call.get("pads") or [0] * 2 * count
        strides = call.get("strides") or [1] * count
        axes = enumerate(zip(kernel, strides, pads[:count], pads[count:], strict=True))
        idle = [at for at, settings in axes if settings == (1, 1, 0, 0) and not rows.channels_first]
        # JAX pools over all of a batch's axes, behind two of size 1 that it adds.
        self.is_whole = count == len(x.whole) and {0, count - 1} <= {*idle}
        self.is_whole &= x.shape[:3] == (1, 1, rows.batch) and "Pool" in call.node.op
        if self.is_whole:
            self.idle = [0, count - 1]
            x = x._replace(axes=x.axes[2:]).untransposed(rows.layout_order(count))
        else:
            # TensorFlow runs a 1-D layer as a 2-D one, on an axis of size 1 that it adds.
            is_lifted = count == 2 and len(x.whole) == 3
            self.idle = [at for at in idle if is_lifted and x.shape[at + 2] == 1][:1]
            x = x._replace(axes=(*x.axes[:2], *self._kept(x.axes[2:])))
        self.sizes = x.shape[2:]
        self.images = Images(rows, x)
        self.kernel = self._kept(kernel)
        self.stride, self.dilation = self.setting("strides", 1), self.setting("dilations", 1)
        self.extents = [d * (k - 1) + 1 for k, d in zip(self.kernel, self.dilation, strict=True)]
        self.auto = call.get("auto_pad") or "NOTSET"
        if self.auto not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
            raise Malformed(f"has an unknown auto_pad, {self.auto}")
        if min(*self.kernel, *self.stride, *self.dilation) < 1:
            raise Malformed("has a kernel, a stride or a dilation below 1")
        pairs = zip(self._kept(pads[:count]), self._kept(pads[count:]), strict=True)
        given = [list(pair) if self.auto == "NOTSET" else [0, 0] for pair in pairs]
        self.is_same = "SAME" in self.auto
        self.sides: Sides = self._same_sides() if self.is_same else given

    def _kept(self, values: Sequence[Any]) -> list[Any]:
        if len(values) != self.count:
            raise Malformed(f"has {len(values)} numbers where it needs {self.count}")
        return [value for at, value in enumerate(values) if at not in self.idle]

    def setting(self, attribute: str, default: int) -> list[int]:
        return self._kept((self.call.get(attribute) or [default] * self.count)[-self.count :])

    def halves(self, total: int) -> list[int]:
        less, more = total // 2, total - total // 2
        return [less, more] if self.auto == "SAME_UPPER" else [more, less]

    def _same_sides(self) -> Sides:
        """Return the padding of SAME, with enough at the end that any size gives ceil(n / s)."""
        axes = zip(self.sizes, self.stride, self.extents, strict=True)
        starts = [self.halves(max((-(-n // s) - 1) * s + k - n, 0))[0] for n, s, k in axes]
        return [[start, k - 1 - start] for start, k in zip(starts, self.extents, strict=True)]

    def keys(self) -> dict[str, Any]:
        dilation = self.dilation if max(self.dilation) > 1 else None  # which a mean has no key for
        sizes = {"kernel": self.kernel, "stride": self.stride, "dilation": dilation}
        return {**sizes, "per_frame": self.images.per_frame}

    def result(self, y: View) -> View:
        if self.is_whole:
            return y.with_rank(self.count + 2)
        axes = list(self.images.restore(y).axes)
        for at in self.idle:
            axes.insert(at + 2, ())
        return y._replace(axes=tuple(axes))


def conv(rows: Rows, call: NodeCall[View], x: View) -> View:
    first, second, *kernel = call.required(1).shape
    window, groups = _Window(rows, call, x, kernel), call.get("group", 1)
    keys = {**window.keys(), "groups": groups}
    if call.node.op == "ConvTranspose":
        keys |= {"filters": second * groups, "in_channels": first, **_transposed_padding(window)}
    else:
        is_same = window.auto == "SAME_UPPER" and max(window.stride) == 1
        padding = "same" if is_same else window.sides
        keys |= {"filters": first, "in_channels": second * groups, "padding": padding}
    kind = "conv" if call.node.op == "Conv" else "conv_transpose"
    return window.result(add_kernel(rows, call, kind, window.images.x, keys))


def _transposed_padding(window: _Window) -> dict[str, Any]:
    extras, sides = window.setting("output_padding", 0), window.sides
    wanted = window.setting("output_shape", 0)
    if any(wanted) or window.is_same:
        axes = zip(window.sizes, window.stride, window.extents, extras, wanted, strict=True)
        totals = [(n - 1) * s + k + extra - (size or n * s) for n, s, k, extra, size in axes]
        sides = [window.halves(max(total, 0)) for total in totals]
        if any(wanted):
            extras = [extra - min(total, 0) for extra, total in zip(extras, totals, strict=True)]
    return {"padding": sides, "output_padding": extras if any(extras) else None}


def pool(rows: Rows, call: NodeCall[View], x: View) -> View:
    window = _Window(rows, call, x, call.get("kernel_shape") or [])
    is_max, counts_padding = call.node.op == "MaxPool", bool(call.get("count_include_pad"))
    is_same_upper = window.auto == "SAME_UPPER"
    ceils = bool(call.get("ceil_mode")) and not window.is_same
    padding = "same" if is_same_upper else window.sides
    keys = {**window.keys(), "padding": padding, "ceil_mode": ceils or None}
    is_dilated_mean = not is_max and max(window.dilation) > 1
    if is_dilated_mean or (not is_same_upper and _pads_too_much(window, is_max)):
        # ONNX's inference keeps a last window that onnxruntime drops.
        axes = zip(window.sizes, window.stride, window.extents, window.sides, strict=True)
        sizes = [_window_count(*axis, ceils) for axis in axes]
        raise Inexact(None if window.idle or min(sizes) < 1 else [*x.shape[:2], *sizes])
    if not is_max and (is_same_upper or any(map(any, window.sides))):
        keys["count_include_pad"] = counts_padding
    return window.result(rows.add("maxpool" if is_max else "avgpool", window.images.x, **keys))


def _pads_too_much(window: _Window, is_max: bool) -> bool:
    """Return whether ONNX allows the padding but a pool layer, like PyTorch's, does not."""
    axes = list(zip(window.sizes, window.kernel, window.sides, strict=True))
    if any(max(pair) >= k for _, k, pair in axes):
        return window.is_same
    is_small_volume = not is_max and len(axes) == 3 and any(n < k for n, k, _ in axes)
    return is_small_volume or any(before == after > k // 2 for _, k, (before, after) in axes)


def _window_count(size: int, stride: int, extent: int, pair: list[int], ceils: bool) -> int:
    room = size + sum(pair) - extent
    steps = -(-room // stride) if ceils else room // stride
    return steps + (not ceils or steps * stride < size + pair[0])


def unpool(rows: Rows, call: NodeCall[View], x: View) -> View:
    """Write a MaxUnpool whose indices come straight from a MaxPool."""
    pooled, wanted = rows.pools.get(call.node.inputs[1]), call.numbers(2)
    window = _Window(rows, call, x, call.get("kernel_shape"))
    if not pooled or window.images.per_frame:
        raise Inexact(wanted or None)
    keys: LayerKeys = {"kernel": window.kernel, "stride": window.stride, "padding": window.sides}
    if wanted and tuple(wanted[2:]) == rows.builder.arriving[pooled.row][0].spatial:
        keys = {}
    y = window.result(rows.add("max_unpool", window.images.x, like=pooled, **keys))
    if wanted and tuple(wanted) != y.shape:
        raise Inexact(wanted)
    return y


def global_pool(rows: Rows, call: NodeCall[View], x: View) -> View:
    kind = "global_maxpool" if "Max" in call.node.op else "global_avgpool"
    return Images(rows, x).apply(kind, keepdims=True)


def _spatial_order(rows: Rows, x: View, changed: Mapping[int, object]) -> list[int]:
    """Return an order of the axes in which every changed axis is spatial."""
    order = rows.order(x)
    still = [axis for axis in order[1:] if axis not in changed]
    if 0 in changed or not still:
        raise Inexact
    channel = rows.channel_axis(x.rank)
    if order[channel] in changed:
        order.remove(still[0])
        order.insert(channel, still[0])
    return order


def pad(rows: Rows, call: NodeCall[View], x: View) -> View:
    pads = call.numbers(1, "pads") or call.get("paddings")
    axes = [axis_in(axis, x.rank) for axis in call.numbers(3)] or range(x.rank)
    pairs = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    changed = {axis: pair for axis, *pair in pairs if any(pair)}
    mode, value = call.get("mode", "constant"), [*call.numbers(2, "value"), 0][0]
    if not changed:
        return x
    order = _spatial_order(rows, x, changed)
    modes = {"constant": None, "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    padding = [changed.get(order[at], [0, 0]) for at in rows.spatial_axes(x.rank)]
    keys: LayerKeys = {"padding": padding, "mode": modes[mode], "value": decimal(value) or None}
    # Padding inside a module leaves the module's name to the layer after it.
    after = rows.graph.only_reader(call.node.outputs[0])
    aside = bool(after and rows.model.names(after, "") == rows.model.names(call.node, ""))
    y = rows.add("pad", rows.as_row(x.transposed(order)), aside=aside, **keys)
    return y.untransposed(order)


def resize(rows: Rows, call: NodeCall[View], x: View) -> View:
    transform = call.get("coordinate_transformation_mode", "half_pixel")
    keeps_proportions = call.get("keep_aspect_ratio_policy", "stretch") != "stretch"
    if transform == "tf_crop_and_resize" or keeps_proportions:
        raise Inexact
    axes = [axis_in(axis, x.rank) for axis in call.get("axes", range(x.rank))]
    has_region = call.node.op == "Resize" and call.opset > 10
    scales, sizes = call.numbers(2 if has_region else 1, "scales"), call.numbers(3)
    if not sizes:
        # onnxruntime floors in single precision.
        pairs = zip(axes, scales, strict=True)
        sizes = [int(np.float32(x.shape[axis]) * np.float32(scale)) for axis, scale in pairs]
    wanted = dict(enumerate(x.shape)) | dict(zip(axes, sizes, strict=True))
    changed = {axis: size for axis, size in wanted.items() if size != x.shape[axis]}
    sampling = transform if has_region else "asymmetric"
    matches = (_resamples_as_pytorch(call, sampling, x.shape[at], wanted[at]) for at in changed)
    if min(sizes) > 0 and not all(matches):
        raise Inexact(list(wanted.values()))
    order = _spatial_order(rows, x, changed)
    spatial = [order[at] for at in rows.spatial_axes(x.rank)]
    old, new = [x.shape[axis] for axis in spatial], [wanted[axis] for axis in spatial]
    factors = dict(zip(axes, map(decimal, scales), strict=False))
    target = call.constant(3)
    sources = map(rows.values.get, target.shape_sources if target else ())
    measured = [each for each in sources if isinstance(each, View)]
    size = _target(rows, x, old, new, [factors.get(axis, 1.0) for axis in spatial], measured)
    mode, x = call.get("mode", "nearest"), rows.as_row(x.transposed(order))
    aligns = transform == "align_corners" and mode in ("linear", "cubic")
    y = rows.add("upsample", x, mode=mode, align_corners=aligns or None, **size)
    return y.untransposed(order)


def _resamples_as_pytorch(call: NodeCall[View], transform: str, old: int, new: int) -> bool:
    """Return whether each new cell comes from where the `upsample` layer would take it."""
    if call.get("mode", "nearest") != "nearest":
        is_centred = transform == "half_pixel" or (transform == "pytorch_half_pixel" and new > 1)
        return is_centred or transform == "align_corners"
    cells = np.arange(min(new, 4096))
    places = {
        "asymmetric": cells * old / new,
        "align_corners": cells * (old - 1) / max(new - 1, 1),
        "tf_half_pixel_for_nn": (cells + 0.5) * old / new,
    }.get(transform, (cells + 0.5) * old / new - 0.5)
    rounding = call.get("nearest_mode", "round_prefer_floor" if call.opset > 10 else "floor")
    taken = {
        "floor": np.floor(places),
        "ceil": np.ceil(places),
        "round_prefer_floor": np.ceil(places - 0.5),
        "round_prefer_ceil": np.floor(places + 0.5),
    }[rounding]
    return bool((taken.clip(0, old - 1) == cells * old // new).all())


def _target(
    rows: Rows, x: View, old: list[int], new: list[int], factors: list[float], measured: list[View]
) -> dict[str, Any]:
    """Return the keys for the new size, as `like` or `scale` where the file allows."""
    for other in measured:
        sizes = [other.whole[at] for at in rows.spatial_axes(len(other.whole))]
        if other.row != x.row and sizes == new:
            return {"like": other}
    if [int(size * factor) for size, factor in zip(old, factors, strict=True)] == new != old:
        return {"scale": factors}
    return {"size": new}
