"""The arithmetic behind a row, written out: each formula, with the numbers in, and its result."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.engine.walk import parameters_of
from convcalc.layers import Shape, Window
from convcalc.wording import by, counted, listed


class Sum(NamedTuple):
    """`result` always comes from the engine, so a test can hold `numbers` to it."""

    label: str
    formula: str
    numbers: str
    result: int

    def __str__(self) -> str:
        return f"{self.numbers} = {self.result:,}"


Line = Sum | str
_AXIS_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
_AXIS_LETTERS = {1: "L", 2: "HW", 3: "DHW"}


def times(factors: Iterable[int]) -> str:
    return "·".join(f"{factor:,}" for factor in factors) or "1"


def working(row: Row) -> list[Line]:
    """Sums, and remarks as plain sentences."""
    lines = [*_shape_lines(row)]
    if len(row.shape) > 1:
        letters = [f"n_{letter}" for letter in _AXIS_LETTERS.get(len(row.shape) - 1, "")]
        names = ["n_c", *letters] if row.output.channels_first else [*letters, "n_c"]
        lines.append(Sum("size", "·".join(names) if letters else "", times(row.shape), row.size))
    if row.node.shares is not None:
        lines.append("It reuses another layer's weights, which are counted there.")
    elif parameters := parameter_sum(row):
        lines += [parameters, *_parameter_remarks(row)]
    elif row.arriving:
        lines.append("It has no parameters.")
    return [*lines, *_mac_lines(row)]


def _by_axis(lines: Sequence[Sequence[Line]]) -> Iterator[Line]:
    """Each axis's lines under its name; axes that work out alike are said once."""
    axes: dict[tuple[Line, ...], list[str]] = {}
    for name, own in zip(_AXIS_NAMES[len(lines)], lines, strict=True):
        axes.setdefault(tuple(own), []).append(name)
    for own, names in axes.items():
        for line in own:
            if isinstance(line, Sum):
                yield line._replace(label=", ".join(names))
            else:
                yield line.replace("{axis}", f"the {listed(names)}")


def _shape_lines(row: Row) -> Iterator[Line]:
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


def position_sum(layer: layers.Sliding, size: int, window: Window, result: int) -> Sum:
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
    total = position_sum(layer, size, window, result)
    yield total
    if isinstance(layer.padding, str) and layer.padding != "valid":
        aim = (
            f", to give ⌈{size:,}/{window.stride:,}⌉ = {result:,}"
            if layer.padding == "same"
            else ""
        )
        yield f"`{layer.padding}` pads {{axis}} by {window.before:,} before and {window.after:,} after{aim}."
    unread = size + window.before + window.after - (result - 1) * window.stride - window.extent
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


def _filter_terms(layer: layers.Convolution, shape: Shape) -> tuple[str, str]:
    """The weights of one filter."""
    kernel = layer.kernel_sizes(shape)
    names = (
        ["f"] * len(kernel)
        if len(set(kernel)) == 1
        else [f"f_{letter}" for letter in _AXIS_LETTERS[len(kernel)]]
    )
    formula, numbers = "·".join(names), times(kernel)
    if not isinstance(layer, layers.Conv):
        return formula, numbers
    if layer.groups == 1:
        return f"{formula}·n_c_prev", f"{numbers}·{shape.channels:,}"
    return f"{formula}·(n_c_prev/g)", f"{numbers}·({shape.channels:,}/{layer.groups:,})"


def _bank(one: tuple[str, str], count: tuple[str, str], *, bias: object) -> tuple[str, str]:
    formula, numbers = (
        f"({each} + 1)·{many}" if bias else f"{each}·{many}"
        for each, many in zip(one, count, strict=True)
    )
    return formula, numbers


def _weight_terms(
    layer: layers.Convolution | layers.Dense, shape: Shape, *, bias: object
) -> tuple[str, str]:
    if isinstance(layer, layers.Dense):
        return _bank(("n_prev", f"{layer.features(shape):,}"), ("n", f"{layer.units:,}"), bias=bias)
    one, filters = _filter_terms(layer, shape), ("n_c", f"{layer.filter_count(shape):,}")
    if not isinstance(layer, layers.DepthwiseConv | layers.SeparableConv):
        return _bank(one, filters, bias=bias)
    middle = (
        ("n_c_prev·m", times([shape.channels, layer.multiplier]))
        if layer.multiplier > 1
        else ("n_c_prev", f"{shape.channels:,}")
    )
    if isinstance(layer, layers.DepthwiseConv):
        return _bank(one, middle, bias=bias)
    first, second = (
        _bank(one, middle, bias=bias and layer.depthwise_bias),
        _bank(middle, filters, bias=bias),
    )
    return f"{first[0]} + {second[0]}", f"{first[1]} + {second[1]}"


def parameter_sum(row: Row) -> Sum | None:
    if not row.params:
        return None
    layer, shape = row.layer, row.arriving[0]
    tensors = parameters_of(layer, shape, row.output)
    terms = []
    if isinstance(layer, layers.Convolution | layers.Dense) and (own := layer.parameters(shape)):
        terms.append(_weight_terms(layer, shape, bias=layer.bias))
        tensors = tensors[len(own) :]
    shapes = [tensor.shape for tensor in tensors]
    for each in dict.fromkeys(shapes):
        count = shapes.count(each)
        name = (
            "1"
            if prod(each) == 1 != shape.channels
            else "n_c"
            if each == (row.output.channels,)
            else "cells"
        )
        terms.append(
            (name, times(each)) if count == 1 else (f"{count}·{name}", f"{count}·{times(each)}")
        )
    formula, numbers = (" + ".join(side) for side in zip(*terms, strict=True))
    return Sum("parameters", formula, numbers, row.params)


def _parameter_remarks(row: Row) -> Iterator[str]:
    layer = row.layer
    biases = counted(row.biases, "bias", "biases") if row.biases else "no biases"
    if isinstance(layer, layers.Dense):
        yield f"Its weight matrix is {layer.units:,} × {layer.features(row.arriving[0]):,}, and it has {biases}."
    elif isinstance(layer, layers.BatchNorm) and layer.track_running_stats:
        how = (
            "count as parameters that are not trained"
            if layer.counts_statistics
            else "are not parameters"
        )
        yield f"Its running mean and variance {how}."
    if not layer.trainable:
        yield "It is frozen, so training leaves it as it is."


def _mac_lines(row: Row) -> Iterator[Sum]:
    layer = row.layer
    if isinstance(layer, layers.Convolution | layers.Dense):
        shape = row.arriving[0]
        formula, numbers = _weight_terms(layer, shape, bias=False)
        if isinstance(layer, layers.SeparableConv):
            formula, numbers = f"({formula})", f"({numbers})"
        places, name = row.output.spatial, "positions"
        if isinstance(layer, layers.Dense):
            places = row.shape[:-1]
        elif isinstance(layer, layers.ConvTranspose):
            places, name = shape.spatial, "input positions"
        if places:
            formula, numbers = f"{formula}·{name}", f"{numbers}·{times(places)}"
        yield Sum("MACs", formula, numbers, row.macs)
