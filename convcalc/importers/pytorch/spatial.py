"""Pooling, padding and resizing."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch

from convcalc.importers.pytorch.arranging import permuted, reshaped, transposed
from convcalc.importers.pytorch.graph import Graph
from convcalc.importers.pytorch.pointwise import power
from convcalc.importers.pytorch.translations import compact, per_axis, spread, translates
from convcalc.importers.pytorch.values import BATCH, Recorded, Size, Traced, origins_of
from convcalc.importers.pytorch.windows import LOWEST, absorb_padding, stated_dims
from convcalc.importers.scripts.failures import Unsupported


def _pool(graph: Graph, kind: str, input: Traced, dims: int, **keys: Any) -> Traced:
    kernel = per_axis(keys["kernel"], dims)
    is_measured = all(isinstance(size, Size) for size in kernel)
    keys["stride"] = keys["stride"] or None
    keys = {key: compact(value) for key, value in keys.items()}
    if is_measured and tuple(kernel) == input.axes[1:] and not keys["padding"]:
        return graph.add(f"global_{kind}", input, keepdims=True)
    input = absorb_padding(graph, kind, input, keys)
    likely = [input.row.axes[0], *[1] * dims]
    return graph.add(kind, input, likely=likely, dims=stated_dims(input, dims), **keys)


@translates("max_pool#")
def _max_pool(
    graph: Graph,
    input: Traced,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    dims: int,
) -> Traced:
    window = {"kernel": kernel_size, "stride": stride, "padding": padding, "dilation": dilation}
    return _pool(graph, "maxpool", input, dims, **window, ceil_mode=ceil_mode)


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
    window = {"kernel": kernel_size, "stride": stride, "padding": padding, "ceil_mode": ceil_mode}
    counts = None if count_include_pad or divisor_override else False
    output = _pool(graph, "avgpool", input, dims, **window, count_include_pad=counts)
    if divisor_override:
        factor = prod(per_axis(kernel_size, dims)) / divisor_override
        return graph.add("rescale", output, factor=factor)
    return output


@translates("lp_pool#")
def _lp_pool(
    graph: Graph,
    input: Traced,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
    *,
    dims: int,
) -> Traced:
    powers = power(graph, input, norm_type)
    sums = _avg_pool(
        graph, powers, kernel_size, stride, 0, ceil_mode, divisor_override=1, dims=dims
    )
    return power(graph, sums, 1 / norm_type)


@translates("adaptive_avg_pool#", kind="avgpool")
@translates("adaptive_max_pool#", kind="maxpool")
def _adaptive_pool(
    graph: Graph,
    input: Traced,
    output_size: Any,
    return_indices: bool = False,
    *,
    kind: str,
    dims: int,
) -> Traced:
    sizes = per_axis(output_size, dims)
    keys: dict[str, Any] = {"dims": stated_dims(input, dims)}
    if set(sizes) == {1} and not origins_of(*sizes):
        return graph.add(f"global_{kind}", input, keepdims=True, **keys)
    kept = [(input.row, at) for at in range(2, dims + 2)]
    sizes = [
        -1 if size is None or _is_axis(size, *axis) else size
        for size, axis in zip(sizes, kept, strict=False)
    ]
    return graph.add(f"adaptive_{kind}", input, size=compact(sizes), **keys)


def _is_axis(size: int, row: Recorded, axis: int) -> bool:
    return origins_of(size) == {(row, axis)} and size == row.axes[axis - 1]


@translates("pad")
def _pad(
    graph: Graph, input: Traced, pad: Sequence[int], mode: str = "constant", value: Any = None
) -> Traced:
    if len(pad) % 2 or len(pad) > 2 * input.dim():
        raise ValueError(f"{len(pad)} numbers cannot pad a tensor of {input.dim()} axes")
    pairs = [[pad[at], pad[at + 1]] for at in range(0, len(pad), 2)]
    batch, channels, *sides = [[0, 0]] * (input.dim() - len(pairs)) + pairs[::-1]
    if any(batch) or not sides:
        raise Unsupported("`pad` of a vector or of the batch axis")
    keys: dict[str, Any] = {
        "mode": "zeros" if mode == "constant" else mode,
        "value": max(value or 0, LOWEST) or None,
    }
    if any(channels):  # a `pad` layer reaches only the spatial axes
        turned = transposed(graph, input, 1, -1)
        padding = [*[[0, 0]] * len(sides[1:]), channels]
        input = transposed(graph, graph.add("pad", turned, padding=padding, **keys), 1, -1)
        if not any(map(any, sides)):
            return input
    output = graph.add("pad", input, padding=sides, **keys)
    output.row.is_measured = bool(origins_of(*pad))
    return output


def resized(graph: Graph, input: Traced, size: Sequence[int], **keys: Any) -> Traced:
    """To the size of another layer, or by a factor, where the model worked `size` out so."""
    rows = {row for row, _ in origins_of(*size)}
    if len(rows) == 1 and all(isinstance(each, Size) for each in size):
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
    if (size is None) == (scale_factor is None):
        raise ValueError("`interpolate` takes either size or scale_factor")
    dims = input.dim() - 2
    if mode == "area":
        factors = zip(input.axes[1:], per_axis(scale_factor or 1, dims), strict=False)
        size = size or [int(old * factor) for old, factor in factors]
        return _adaptive_pool(graph, input, size, kind="avgpool", dims=dims)
    needs = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}.get(mode, dims)
    keys: dict[str, Any] = {
        "mode": mode.removesuffix("-exact"),
        "align_corners": align_corners or None,
        "dims": stated_dims(input, needs),
    }
    if size is None:
        return graph.add("upsample", input, scale=compact(scale_factor), **keys)
    sizes = [each if isinstance(each, int) else int(each) for each in per_axis(size, dims)]
    return resized(graph, input, sizes, **keys)


@translates("expand broadcast_to")
def _expand(graph: Graph, input: Traced, *sizes: Any) -> Traced:
    wanted = spread(sizes)
    if len(wanted) != input.dim() or wanted[0] not in (-1, BATCH):
        raise Unsupported("`expand` of the batch axis")
    wanted = [old if new == -1 else new for new, old in zip(wanted, input.shape, strict=True)]
    if any(old not in (1, new) for new, old in zip(wanted, input.shape, strict=True)):
        raise ValueError(f"cannot expand {list(input.axes)} to {wanted[1:]}")
    if tuple(wanted[2:]) != input.axes[1:]:
        input = resized(graph, input, wanted[2:])
    return _repeat(graph, input, 1, wanted[1] // input.axes[0], *[1] * len(wanted[2:]))


@translates("expand_as")
def _expand_as(graph: Graph, input: Traced, other: torch.Tensor) -> Traced:
    return _expand(graph, input, other.shape)


@translates("repeat tile")
def _repeat(graph: Graph, input: Traced, *repeats: Any) -> Traced:
    counts = spread(repeats)
    if len(counts) != input.dim() or counts[0] != 1:
        raise Unsupported("`repeat` of the batch axis")
    if prod(input.axes[1:]) == 1 < prod(counts[2:]):
        input, counts = resized(graph, input, counts[2:]), counts[:2]
    for axis, count in enumerate(counts):
        if count != 1:
            input = graph.add("concat", *[input] * count, axis=axis)
    return input.same()


@translates("pixel_shuffle")
def _pixel_shuffle(graph: Graph, input: Traced, upscale_factor: int) -> Traced:
    (_, channels, height, width), r = input.shape, upscale_factor
    cells = reshaped(graph, input, BATCH, max(channels // r**2, 1), r, r, height, width)
    cells = permuted(graph, cells, 0, 1, 4, 2, 5, 3)
    return reshaped(graph, cells, BATCH, cells.axes[0], height * r, width * r)


@translates("pixel_unshuffle")
def _pixel_unshuffle(graph: Graph, input: Traced, downscale_factor: int) -> Traced:
    (_, channels, height, width), r = input.shape, downscale_factor
    cells = reshaped(graph, input, BATCH, channels, height // r, r, width // r, r)
    cells = permuted(graph, cells, 0, 1, 3, 5, 2, 4)
    return reshaped(graph, cells, BATCH, channels * r * r, height // r, width // r)
