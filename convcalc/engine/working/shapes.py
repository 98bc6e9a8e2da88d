"""How a row's shape comes about."""

from collections.abc import Iterator, Sequence
from math import prod

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.engine.working.sums import AXIS_NAMES, Line, Sum, times
from convcalc.layers import Window
from convcalc.wording import by, counted, listed


def _by_axis(lines: Sequence[Sequence[Line]]) -> Iterator[Line]:
    """Each axis's lines under its name; axes that work out alike are said once."""
    axes: dict[tuple[Line, ...], list[str]] = {}
    for name, own in zip(AXIS_NAMES[len(lines)], lines, strict=True):
        axes.setdefault(tuple(own), []).append(name)
    for own, names in axes.items():
        for line in own:
            if isinstance(line, Sum):
                yield line._replace(label=", ".join(names))
            else:
                yield line.replace("{axis}", f"the {listed(names)}")


def shape_lines(row: Row) -> Iterator[Line]:
    layer = row.layer
    if not row.arriving:
        return
    shape = row.arriving[0]
    sizes = list(zip(shape.spatial, row.output.spatial, strict=False))
    match layer:
        case layers.ConvTranspose():
            extras = layers.per_axis(layer.output_padding or (None,), len(sizes), "")
            each = zip(sizes, layer.windows(shape), extras, strict=True)
            yield from _by_axis(
                [[_painted(layer, *size, window, extra)] for size, window, extra in each]
            )
        case layers.Sliding():
            windows = zip(sizes, layer.windows(shape), strict=True)
            yield from _by_axis([list(_slid(layer, *size, window)) for size, window in windows])
        case layers.Pad() | layers.Crop():
            sign = "+" if isinstance(layer, layers.Pad) else "−"
            formula = f"n {sign} before {sign} after"
            yield from _by_axis(
                [
                    [
                        Sum(
                            "",
                            formula,
                            f"{old:,} {sign} {_signed(before)} {sign} {_signed(after)}",
                            new,
                        )
                    ]
                    for (old, new), (before, after) in zip(
                        sizes, layer.sides(*row.arriving), strict=True
                    )
                ]
            )
        case layers.Upsample(size=None) if len(row.arriving) == 1:
            yield from _by_axis(
                [
                    [
                        Sum("", "n·scale", f"{old:,}·{factor:.0f}", new)
                        if factor.is_integer()
                        else Sum("", "⌊n·scale⌋", f"⌊{old:,}·{factor}⌋", new)
                    ]
                    for (old, new), factor in zip(
                        sizes, layers.per_axis(layer.scale, len(sizes), ""), strict=True
                    )
                ]
            )
        case layers.Upsample() | layers.AdaptivePool():
            yield f"Each {by(shape.spatial)} map becomes {by(row.output.spatial)}, whatever its size."
        case layers.GlobalPool():
            yield f"Each of the {counted(shape.channels, 'map')} of {by(shape.spatial)} becomes one number."
        case layers.Flatten():
            yield Sum("length", "the axes multiplied", times(shape.axes), row.size)
        case layers.Reshape() | layers.Permute() | layers.ChannelShuffle():
            yield f"The same {counted(row.size, 'value')}, rearranged."
        case layers.Slice():
            first, end = layer.bounds(shape)
            formula, numbers = "stop − start", f"{end:,} − {first:,}"
            if layer.step > 1:
                formula, numbers = f"⌈({formula})/step⌉", f"⌈({numbers})/{layer.step:,}⌉"
            yield Sum("kept", formula, numbers, row.shape[shape.position(layer.axis)])
        case layers.Reduce():
            yield f"Each value is the {layer.mode} of {shape.size // row.size:,}."
        case layers.Concat():
            at = shape.position(layer.axis)
            parts = " + ".join(f"{each.axes[at]:,}" for each in row.arriving)
            yield Sum(
                "channels" if at == shape.channel_axis else "joined axis",
                "the inputs added",
                parts,
                row.shape[at],
            )
        case layers.Arithmetic():
            broadcast = ", with axes of size 1 repeated" if len(set(row.arriving)) > 1 else ""
            yield f"It joins {len(row.arriving)} inputs cell by cell{broadcast}."
        case layers.Dense():
            if shape.spatial and layer.flattens:
                yield Sum("inputs", "the axes multiplied", times(shape.axes), layer.features(shape))
            elif shape.spatial:
                yield f"It acts on the last axis alone, at each of {counted(prod(shape.axes[:-1]), 'position')}."
        case _ if row.output == shape:
            yield "The shape stays the same."
        case _:
            raise TypeError(f"no working for {layer.type}")


def _signed(number: int) -> str:
    return f"(−{-number:,})" if number < 0 else f"{number:,}"


def _kernel_terms(window: Window) -> tuple[str, str]:
    if window.dilation == 1:
        return "f", f"{window.kernel:,}"
    return "(d·(f − 1) + 1)", f"({window.dilation:,}·({window.kernel:,} − 1) + 1)"


def _padding_terms(before: int, after: int, sign: str) -> tuple[str, str]:
    if before == after:
        return f"{sign} 2p", f"{sign} 2·{before:,}"
    return f"{sign} p_before {sign} p_after", f"{sign} {before:,} {sign} {after:,}"


def _position_sum(layer: layers.Sliding, size: int, window: Window, result: int) -> Sum:
    kernel, padding = _kernel_terms(window), _padding_terms(window.before, window.after, "+")
    opening, closing = "⌈⌉" if getattr(layer, "ceil_mode", False) else "⌊⌋"
    room = size + window.before + window.after - window.extent
    dropped = " − 1" if opening == "⌈" and result == -(-room // window.stride) else ""
    return Sum(
        "",
        f"{opening}(n {padding[0]} − {kernel[0]})/s{closing} + 1{dropped}",
        f"{opening}({size:,} {padding[1]} − {kernel[1]})/{window.stride:,}{closing} + 1{dropped}",
        result,
    )


def _slid(layer: layers.Sliding, size: int, result: int, window: Window) -> Iterator[Line]:
    total = _position_sum(layer, size, window, result)
    yield total
    if isinstance(layer.padding, str) and layer.padding != "valid":
        aim = (
            f", to give ⌈{size:,}/{window.stride:,}⌉ = {result:,}"
            if layer.padding == "same"
            else ""
        )
        yield f"`{layer.padding}` pads {{axis}} by {window.before:,} before and {window.after:,} after{aim}."
    unread = window.after - window.overhang(size, result)
    if total.numbers.endswith(" − 1"):
        yield "The − 1 is a last window on {axis} that would start in the padding, and is dropped."
    elif unread < 0:
        yield f"Rounding up keeps a last window that hangs over {{axis}} by {-unread:,}."
    elif unread:
        real = unread - window.after
        what = (
            f"the last {counted(real, 'cell').removeprefix('1 ')} of the input"
            if real > 0
            else f"{counted(unread, 'cell')} of padding"
        )
        yield f"The floor drops {what} along {{axis}}: no whole window fits there."


def _painted(
    layer: layers.ConvTranspose, size: int, result: int, window: Window, extra: int | None
) -> Sum:
    start = f"({size:,} − 1)·{window.stride:,}"
    if extra is None and (layer.padding == "same" or window.after < 0):
        return Sum("", "n·s", times([size, window.stride]), result)
    if layer.padding == "same":
        return Sum(
            "", "(n − 1)·s + (f mod 2) + op", f"{start} + {window.extent % 2} + {extra:,}", result
        )
    kernel = _kernel_terms(window)
    padding = _padding_terms(window.before, window.after + (extra or 0), "−")
    more = (" + op", f" + {extra:,}") if extra else ("", "")
    return Sum(
        "",
        f"(n − 1)·s {padding[0]} + {kernel[0]}{more[0]}",
        f"{start} {padding[1]} + {kernel[1]}{more[1]}",
        result,
    )
