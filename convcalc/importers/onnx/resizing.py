"""Padding and resizing, along whichever axes a node names."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from convcalc.importers.onnx.constants import NodeCall, axis_in, short
from convcalc.importers.onnx.problems import Unsupported
from convcalc.importers.onnx.rows import Rows
from convcalc.importers.onnx.views import View


def _along(rows: Rows, x: View, changed: Mapping[int, object]) -> list[int]:
    """An order of the axes in which every changed one is spatial."""
    order = rows.order(x)
    still = [axis for axis in order[1:] if axis not in changed]
    if 0 in changed or not still:
        raise Unsupported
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
    order = _along(rows, x, changed)
    modes = {"constant": None, "reflect": "reflect", "edge": "replicate", "wrap": "circular"}
    y = rows.add(
        "pad",
        rows.placed(x.transposed(order)),
        aside=_serves_next(rows, call),
        padding=[changed.get(order[at], [0, 0]) for at in rows.spatial_axes(x.rank)],
        mode=modes[mode],
        value=short(np.nan_to_num(np.float32(value))) or None,
    )
    return y.untransposed(order)


def _serves_next(rows: Rows, call: NodeCall[View]) -> bool:
    """Whether the node only prepares the input of the next one in its module."""
    after = rows.origins.graph.only_reader(call.node.outputs[0])
    return bool(after and rows.origins.names(after, "") == rows.origins.names(call.node, ""))


def resize(rows: Rows, call: NodeCall[View], x: View, find: Callable[[str], object]) -> View:
    transform = call.get("coordinate_transformation_mode", "half_pixel")
    if transform == "tf_crop_and_resize":
        raise Unsupported
    axes = [axis_in(axis, x.rank) for axis in call.get("axes", range(x.rank))]
    has_region = call.node.op == "Resize" and call.opset > 10
    scales, sizes = call.numbers(2 if has_region else 1, "scales"), call.numbers(3)
    if not sizes:
        # onnxruntime floors in single precision.
        pairs = zip(axes, scales, strict=True)
        sizes = [int(np.float32(x.shape[axis]) * np.float32(scale)) for axis, scale in pairs]
    elif (policy := call.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
        ratios = [size / x.shape[axis] for axis, size in zip(axes, sizes, strict=True)]
        ratio = min(ratios) if policy == "not_larger" else max(ratios)
        sizes = [int(ratio * x.shape[axis] + 0.5) for axis in axes]
    wanted = dict(enumerate(x.shape)) | dict(zip(axes, sizes, strict=True))
    changed = {axis: size for axis, size in wanted.items() if size != x.shape[axis]}
    if min(sizes) > 0 and not all(
        _samples_as_pytorch(call, transform if has_region else "asymmetric", x.shape[axis], size)
        for axis, size in changed.items()
    ):
        raise Unsupported(list(wanted.values()))
    order = _along(rows, x, changed)
    spatial = [order[at] for at in rows.spatial_axes(x.rank)]
    old, new = [x.shape[axis] for axis in spatial], [wanted[axis] for axis in spatial]
    factors = dict(zip(axes, map(short, scales), strict=False))
    target = call.constant(3)
    measured = [
        each for each in map(find, target.measures if target else ()) if isinstance(each, View)
    ]
    size = _target(rows, x, old, new, [factors.get(axis, 1.0) for axis in spatial], measured)
    y = rows.add(
        "upsample",
        rows.placed(x.transposed(order)),
        mode=call.get("mode", "nearest"),
        align_corners=(transform == "align_corners" and call.get("mode") in ("linear", "cubic"))
        or None,
        **size,
    )
    return y.untransposed(order)


def _samples_as_pytorch(call: NodeCall[View], transform: str, old: int, new: int) -> bool:
    """Whether each cell along an axis comes from where the `upsample` layer takes it."""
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
    """The new size in a form that follows the input's, where the file has it so."""
    for other in measured:
        sizes = [other.whole[at] for at in rows.spatial_axes(len(other.whole))]
        if other.row != x.row and sizes == new:
            return {"like": other}
    if [int(size * factor) for size, factor in zip(old, factors, strict=True)] == new != old:
        return {"scale": factors}
    return {"size": new}
