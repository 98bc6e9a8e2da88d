"""Pooling, padding, interpolating, repeating and shuffling pixels."""

from collections.abc import Sequence
from math import prod
from typing import Any

from convcalc.importers.builder import Inexact
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.graph.custom_rows import custom_row
from convcalc.importers.pytorch.graph.values import AcrossBatch, Traced, TracedSize, origins_of
from convcalc.importers.pytorch.ops import compact, per_axis, translates, unpacked
from convcalc.importers.pytorch.ops.shapes import permuted, reshaped, transposed
from convcalc.importers.pytorch.ops.weighted import absorb_padding, explicit_dims


def _pool(graph: Graph, kind: str, input: Traced, dims: int, **keys: Any) -> Traced:
    kernel, frames = per_axis(keys["kernel"], dims), input.frames
    is_from_shape = all(isinstance(size, TracedSize) for size in kernel)
    keys["stride"] = keys["stride"] or None
    keys = {key: compact(value) for key, value in keys.items()}
    is_whole = is_from_shape and tuple(kernel) == input.frame[1:] and not keys["padding"]
    if is_whole and not graph.operation.endswith("indices"):
        return graph.add(f"global_{kind}", input, keepdims=True, per_frame=frames)
    input = absorb_padding(graph, kind, input, keys)
    likely = [*input.row.axes[: 1 + bool(frames)], *[1] * dims]
    keys.update(dims=explicit_dims(input, dims), per_frame=frames)
    return graph.add(kind, input, likely=likely, **keys)


@translates("max_pool# max_pool#_with_indices")
def _max_pool(
    graph: Graph,
    input: Traced,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    *,
    dims: int,
) -> Any:
    window = {"kernel": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    output = _pool(graph, "maxpool", input, dims, **window, ceil_mode=ceil_mode)
    if not graph.operation.endswith("indices"):
        return output
    return output, custom_row(graph, "positions", [output], {}, output.form, reads_sizes=False)


@translates("max_unpool#")
def _max_unpool(
    graph: Graph,
    input: Traced,
    indices: Traced,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
    *,
    dims: int,
) -> Traced:
    if not graph.looks_into(indices.row, "custom") or indices.row.keys["operation"] != "positions":
        raise Inexact
    (pool,) = indices.row.inputs
    window = {"kernel": kernel_size, "stride": stride, "padding": padding}
    keys = {} if output_size else {key: compact(value) for key, value in window.items()}
    if output_size and tuple(output_size[-dims:]) != pool.inputs[0].axes[-dims:]:
        raise Inexact
    return graph.add("max_unpool", input, like=pool, per_frame=input.frames, **keys)


@translates("avg_pool#")
def _avg_pool(
    graph: Graph,
    input: Traced,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dims: int,
) -> Traced:
    if divisor_override:
        raise Inexact
    window = {"kernel": kernel_size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    counts = None if count_include_pad else False
    return _pool(graph, "avgpool", input, dims, **window, count_include_pad=counts)


@translates("adaptive_avg_pool#", kind="avgpool")
@translates("adaptive_max_pool#", kind="maxpool")
def adaptive_pool(graph: Graph, input: Traced, output_size: Any, *, kind: str, dims: int) -> Traced:
    sizes = per_axis(output_size, dims)
    keys: dict[str, Any] = {"dims": explicit_dims(input, dims), "per_frame": input.frames}
    if set(sizes) == {1} and not origins_of(*sizes):
        return graph.add(f"global_{kind}", input, keepdims=True, **keys)
    sizes = [-1 if size is None else size for size in sizes]
    return graph.add(f"adaptive_{kind}", input, size=compact(sizes), **keys)


# More copies than these would make a row that nobody can read.
_MOST_COPIES = 16


@translates("pad")
def _pad(
    graph: Graph, input: Traced, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Traced:
    pairs = [[pad[at], pad[at + 1]] for at in range(0, len(pad), 2)]
    batch, channels, *sides = [[0, 0]] * (input.dim() - len(pairs)) + pairs[::-1]
    if not any(pad):
        return input
    if any(batch) or not 0 < len(sides) <= 3:
        raise Inexact
    keys: dict[str, Any] = {"mode": "zeros" if mode == "constant" else mode, "value": value or None}
    keys["per_frame"] = input.frames
    if any(channels):  # a `pad` layer reaches only the spatial axes
        turned = transposed(graph, input, 1, -1)
        padding = [*[[0, 0]] * len(sides[1:]), channels]
        input = transposed(graph, graph.add("pad", turned, padding=padding, **keys), 1, -1)
        if not any(map(any, sides)):
            return input
    output = graph.add("pad", input, padding=sides, **keys)
    output.row.is_from_shape = bool(origins_of(*pad))
    return output


def _resized(graph: Graph, input: Traced, size: Sequence[int], **keys: Any) -> Traced:
    """Resize to another layer's size, or by a factor, if the model computed `size` that way."""
    rows, keys["per_frame"] = graph.rows_measured(*size), input.frames
    if len(rows) == 1 and all(isinstance(each, TracedSize) for each in size) and not input.frames:
        (row,) = rows
        if row.axes[1:] == tuple(size):
            return graph.add("upsample", input, like=row, **keys)
        steps = [divmod(new, old) for new, old in zip(size, input.axes[1:], strict=False)]
        if row is input.row and len(steps) == len(size) and not any(rest for _, rest in steps):
            return graph.add("upsample", input, scale=compact([n for n, _ in steps]), **keys)
    return graph.add("upsample", input, size=size, **keys)


@translates("interpolate")
def _interpolate(
    graph: Graph,
    input: Traced,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Traced:
    dims = input.dim() - 2
    if antialias or mode == "nearest-exact":
        raise Inexact
    if size is None and (recompute_scale_factor or mode == "area"):
        factors = zip(input.frame[1:], per_axis(scale_factor, dims), strict=True)
        size, graph.reads_sizes = [int(old * factor) for old, factor in factors], True
    if mode == "area":
        return adaptive_pool(graph, input, size, kind="avgpool", dims=dims)
    needs = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, dims)
    keys: dict[str, Any] = {"mode": mode, "align_corners": align_corners or None}
    keys.update(dims=explicit_dims(input, needs), per_frame=input.frames)
    if size is None:
        return graph.add("upsample", input, scale=compact(scale_factor), **keys)
    return _resized(graph, input, per_axis(size, dims), **keys)


@translates("expand broadcast_to")
def _expand(graph: Graph, input: Traced, *sizes: Any) -> Traced:
    sides = zip(unpacked(sizes), input.shape, strict=True)
    wanted = [old if new == -1 else new for new, old in sides]
    if wanted == input.shape:
        return input
    if input.frames or wanted[0] != input.sizes[0]:
        raise Inexact
    if tuple(wanted[2:]) != input.axes[1:]:
        if len(wanted) > 5:
            raise Inexact
        input = _resized(graph, input, wanted[2:])
    return _repeat(graph, input, 1, wanted[1] // input.axes[0], *[1] * len(wanted[2:]))


@translates("expand_as")
def _expand_as(graph: Graph, input: Traced, other: Any) -> Traced:
    return _expand(graph, input, other.shape)


@translates("repeat tile")
def _repeat(graph: Graph, input: Traced, *repeats: Any) -> Traced:
    counts = unpacked(repeats)
    if len(counts) != input.dim() or input.frames:
        raise Inexact
    if counts[0] != 1:
        raise AcrossBatch
    if prod(input.axes[1:]) == 1 < prod(counts[2:]) and len(counts) <= 5:
        input, counts = _resized(graph, input, counts[2:]), counts[:2]
    if max(counts) > _MOST_COPIES:
        raise Inexact
    for axis, count in enumerate(counts):
        if count != 1:
            input = graph.add("concat", *[input] * count, axis=axis)
    return input


@translates("pixel_shuffle")
def _pixel_shuffle(graph: Graph, input: Traced, upscale_factor: int) -> Traced:
    (batch, channels, height, width), r = input.shape, upscale_factor
    cells = reshaped(graph, input, batch, max(channels // r**2, 1), r, r, height, width)
    cells = permuted(graph, cells, 0, 1, 4, 2, 5, 3)
    return reshaped(graph, cells, batch, cells.sizes[1], height * r, width * r)


@translates("pixel_unshuffle")
def _pixel_unshuffle(graph: Graph, input: Traced, downscale_factor: int) -> Traced:
    (batch, channels, height, width), r = input.shape, downscale_factor
    cells = reshaped(graph, input, batch, channels, height // r, r, width // r, r)
    cells = permuted(graph, cells, 0, 1, 3, 5, 2, 4)
    return reshaped(graph, cells, batch, channels * r * r, height // r, width // r)
