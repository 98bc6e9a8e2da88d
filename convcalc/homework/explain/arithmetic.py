"""The written arithmetic behind a row: its shape, receptive field, parameters and MACs."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from math import prod
from typing import Any, NamedTuple

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.engine.walk import parameters_of
from convcalc.core.layers import Shape, Window
from convcalc.core.layers.base import per_axis
from convcalc.wording import counted, format_shape, listed

AXIS_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
AXIS_LETTERS = {1: "L", 2: "HW", 3: "DHW"}


class Equation(NamedTuple):
    """One line of arithmetic. `result` is the engine's, so a test can check `numbers` by it."""

    label: str
    formula: str
    numbers: str
    result: int
    axes: tuple[str, ...] = ()
    """The spatial axes whose size it gives."""

    def __str__(self) -> str:
        return f"{self.numbers} = {self.result:,}"

    def to_json(self) -> dict[str, object]:
        about = {"label": self.label, "formula": self.formula, "numbers": self.numbers}
        return {**about, "result": getattr(self.result, "for_sympy", self.result)}


Step = Equation | str
"""An equation, or a remark as a plain sentence."""


class Term(NamedTuple):
    """A part of a formula in letters, the same with the numbers in, and its value."""

    formula: str
    numbers: str
    value: int
    is_sum: bool = False


def times(factors: Iterable[int]) -> str:
    # A plain number is written with its commas, and a formula as `str` has it, in brackets.
    return "·".join(f"{each:,}" if type(each) is int else str(each) for each in factors) or "1"


def term(formula: str, *factors: int) -> Term | None:
    """Return the product of `factors` under the name `formula`, or None if there are none."""
    return Term(formula, times(factors), prod(factors)) if factors else None


def added(*terms: Term | None) -> Term:
    formulas, numbers, values, _ = zip(*filter(None, terms), strict=True)
    return Term(" + ".join(formulas), " + ".join(numbers), sum(values), len(values) > 1)


def multiplied(*terms: Term | None) -> Term:
    factors = [each for each in terms if each] or [Term("1", "1", 1)]
    if len(factors) == 1:
        return factors[0]
    formula = "·".join(f"({each.formula})" if each.is_sum else each.formula for each in factors)
    numbers = "·".join(f"({each.numbers})" if each.is_sum else each.numbers for each in factors)
    return Term(formula, numbers, prod(each.value for each in factors))


class Filters(NamedTuple):
    """The count (f·f·n_c_prev + 1)·n_c, times the positions for MACs. A unit is a filter too."""

    kernel: Term | None
    depth: Term | None
    number: Term | None
    bias_each: int = 0
    bias_once: int = 0
    """Biases that are added to the whole, and not to each filter."""
    positions: Term | None = None
    is_doubled: bool = False

    @property
    def total(self) -> Term:
        one = multiplied(self.kernel, self.depth)
        if self.bias_each:
            one = added(one, term(str(self.bias_each), self.bias_each))
        whole = multiplied(one, self.number)
        if self.bias_once:
            whole = added(whole, term("biases", self.bias_once))
        return multiplied(whole, self.positions, term("2", 2) if self.is_doubled else None)


class OutputSize(NamedTuple):
    """The size ⌊(n + 2p − f)/s⌋ + 1 along one axis."""

    size: int
    padding: tuple[int, ...]
    kernel: Term
    stride: int
    rounds_up: bool = False
    adds_one: bool = True

    @property
    def total(self) -> Term:
        letters, padding = padding_terms(self.padding, "+")
        opening, closing = "⌈⌉" if self.rounds_up else "⌊⌋"
        closing += " + 1" if self.adds_one else ""
        room = self.size + sum(self.padding) - self.kernel.value
        return Term(
            f"{opening}(n{letters} − {self.kernel.formula})/s{closing}",
            f"{opening}({self.size:,}{padding} − {self.kernel.numbers})/{self.stride:,}{closing}",
            (-(-room // self.stride) if self.rounds_up else room // self.stride) + self.adds_one,
        )


def padding_terms(sides: tuple[int, ...], sign: str) -> tuple[str, str]:
    """Return the padding in letters and in numbers, each with `sign` before it."""
    if len(sides) == 2 and sides[0] == sides[1]:
        return f" {sign} 2p", f" {sign} {times([2, sides[0]])}"
    numbers = "".join(f" {sign} {times([side])}" for side in sides)
    return f" {sign} p_before {sign} p_after", numbers


def kernel_term(window: Window) -> Term:
    if window.dilation == 1:
        return Term("f", f"{window.kernel:,}", window.kernel)
    numbers = f"({window.dilation:,}·({window.kernel:,} − 1) + 1)"
    return Term("(d·(f − 1) + 1)", numbers, window.extent)


def shape_steps(row: Row) -> Iterator[Step]:
    """Yield the arithmetic of a row's shape or, where there is none, a sentence about it."""
    if not row.arriving:
        return
    shape, output = row.arriving[0], row.output
    match layer := row.layer:
        case layers.ConvTranspose():
            extras = per_axis(layer.output_padding or (None,), len(shape.spatial), "")
            yield from _by_axis(row, partial(_transposed_axis, layer), layer.windows(shape), extras)
        case layers.Sliding():
            yield from _by_axis(row, partial(_sliding_axis, layer), layer.windows(shape))
        case layers.MaxUnpool():
            yield "Each value goes back to where its max pool found it, and the other cells are 0."
            if windows := layer.windows(shape):
                yield from _by_axis(row, _widened_axis, windows)
        case layers.Pad() | layers.Crop():
            sign = "+" if isinstance(layer, layers.Pad) else "−"
            yield from _by_axis(row, partial(_bordered_axis, sign), layer.sides(*row.arriving))
        case layers.Upsample() if not (layer.size or row.arriving[1:]):
            scales = per_axis(layer.scale, len(shape.spatial), "")
            yield from _by_axis(row, _scaled_axis, scales)
        case layers.Upsample() | layers.AdaptivePool():
            old, new = format_shape(shape.spatial), format_shape(output.spatial)
            yield f"Each {old} map becomes {new}, whatever its size."
        case layers.GlobalPool():
            maps = counted(shape.channels, "map")
            yield f"Each of the {maps} of {format_shape(shape.spatial)} becomes one number."
        case layers.Flatten():
            yield Equation("length", "the axes multiplied", times(shape.axes), row.size)
        case layers.Reshape() | layers.Permute() | layers.ChannelShuffle() | layers.Roll():
            yield f"The same {counted(row.size, 'value')}, rearranged."
        case layers.Slice():
            first, end = layer.bounds(shape)
            formula, numbers = "stop − start", f"{end:,} − {first:,}"
            if layer.step > 1:
                formula, numbers = f"⌈({formula})/step⌉", f"⌈({numbers})/{layer.step:,}⌉"
            yield Equation("kept", formula, numbers, row.shape[shape.position(layer.axis)])
        case layers.Reduce():
            if row.size:  # A `custom` row may hand on an empty axis.
                yield f"Each value is the {layer.mode} of {shape.size // row.size:,}."
        case layers.Concat():
            at = shape.position(layer.axis)
            label = "channels" if at == shape.channel_axis else "joined axis"
            parts = " + ".join(f"{each.axes[at]:,}" for each in row.arriving)
            yield Equation(label, "the inputs added", parts, row.shape[at])
        case layers.Arithmetic():
            broadcast = ", with axes of size 1 repeated" if len(set(row.arriving)) > 1 else ""
            yield f"It joins {len(row.arriving)} inputs cell by cell{broadcast}."
        case layers.MatMul():
            product = "a row of the first input times a column of the second"
            yield f"Each value is {product}, both {shape.axes[-1]:,} long."
        case layers.Dense():
            if shape.spatial and layer.flattens:
                yield Equation("inputs", "the axes multiplied", times(shape.axes), shape.size)
            elif shape.spatial:
                positions = counted(prod(shape.axes[:-1]), "position")
                yield f"It acts on the last axis alone, at each of {positions}."
        case layers.Embedding():
            numbers = counted(layer.units, "number")
            yield f"Each token id is looked up in a table, and becomes {numbers}."
        case layers.Recurrent():
            kept = "the state after each" if layer.return_sequences else "only its last state"
            yield f"It reads {counted(shape.axes[0], 'step')} one after another, and gives {kept}."
            if layer.bidirectional:
                yield Equation("features", "directions·n", times([2, layer.units]), row.shape[-1])
        case layers.Attention():
            queries, keys = layer.steps(*row.arriving)
            heads, asking = counted(layer.heads, "head"), counted(queries, "query", "queries")
            others = f"{counted(keys, 'key')} of {layer.widths(shape).key_dim:,} numbers"
            yield f"In each of {heads}, each of {asking} is compared with {others}."
        case layers.PerFrame():
            frame, frames = row.one_frame, counted(row.frames, "frame")
            yield f"It acts on each of {frames} of {frame.arriving[0]} by itself."
            yield from shape_steps(frame)
        case layers.Cellwise() | layers.Softmax() | layers.Affine() | layers.LocalResponseNorm():
            yield "The shape stays the same."
        case layers.Custom():
            yield "Its figures are stated, and follow from no formula."
        case _:
            raise LookupError(f"`explain` has no case for {layer.type}")


def size_steps(row: Row) -> Iterator[Equation]:
    if len(row.shape) > 1:
        letters = [f"n_{letter}" for letter in AXIS_LETTERS.get(len(row.shape) - 1, "")]
        names = ["n_c", *letters] if row.output.channels_first else [*letters, "n_c"]
        yield Equation("size", "·".join(names) if letters else "", times(row.shape), row.size)


def _by_axis(
    row: Row, steps: Callable[..., Iterable[Step]], *settings: Iterable[Any]
) -> Iterator[Step]:
    """Yield `steps(old size, new size, *settings)` of each axis, once for axes that are alike."""
    sizes = row.arriving[0].spatial, row.output.spatial
    axes: dict[tuple[Step, ...], list[str]] = {}
    for name, own in zip(AXIS_NAMES[len(sizes[0])], map(steps, *sizes, *settings), strict=True):
        axes.setdefault(tuple(own), []).append(name)
    for lines, names in axes.items():
        for line in lines:
            if isinstance(line, Equation):
                yield line._replace(label=", ".join(names), axes=tuple(names))
            else:
                yield line.format(axis=f"the {listed(names)}")


def _bordered_axis(sign: str, size: int, result: int, sides: tuple[int, int]) -> Iterator[Step]:
    amounts = (f"(−{-side:,})" if side < 0 else f"{side:,}" for side in sides)
    numbers = f" {sign} ".join([f"{size:,}", *amounts])
    yield Equation("", f"n {sign} before {sign} after", numbers, result)


def _scaled_axis(size: int, result: int, scale: float) -> Iterator[Step]:
    if scale.is_integer():
        yield Equation("", "n·scale", times([size, int(scale)]), result)
    else:
        yield Equation("", "⌊n·scale⌋", f"⌊{size:,}·{scale}⌋", result)


def _sliding_axis(layer: layers.Sliding, size: int, result: int, window: Window) -> Iterator[Step]:
    padding, rounds_up = (window.before, window.after), getattr(layer, "ceil_mode", False)
    total = OutputSize(size, padding, kernel_term(window), window.stride, rounds_up).total
    dropped = " − 1" if rounds_up and result == total.value - 1 else ""
    yield Equation("", total.formula + dropped, total.numbers + dropped, result)
    if isinstance(layer.padding, str) and layer.padding != "valid":
        aim = f", to give ⌈{size:,}/{window.stride:,}⌉ = {result:,}"
        sides = f"{window.before:,} before and {window.after:,} after"
        yield f"`{layer.padding}` pads {{axis}} by {sides}{aim if layer.padding == 'same' else ''}."
    unread = window.after - window.overhang(size, result)
    if dropped:
        yield "The − 1 is a last window on {axis} that would start in the padding, and is dropped."
    elif unread < 0:
        yield f"Rounding up keeps a last window that hangs over {{axis}} by {-unread:,}."
    elif unread:
        what = f"{counted(unread, 'cell')} of padding"
        if (real := unread - window.after) > 0:
            what = f"the last {counted(real, 'cell').removeprefix('1 ')} of the input"
        yield f"The floor drops {what} along {{axis}}: no whole window fits there."


def _transposed_axis(
    layer: layers.ConvTranspose, size: int, result: int, window: Window, extra: int | None
) -> Iterator[Step]:
    if extra is None and (layer.padding == "same" or window.after < 0):
        yield Equation("", "n·s", times([size, window.stride]), result)
    elif layer.padding == "same":
        numbers = f"({size:,} − 1)·{window.stride:,} + {window.extent % 2} + {extra:,}"
        yield Equation("", "(n − 1)·s + (f mod 2) + op", numbers, result)
    else:
        yield from _widened_axis(size, result, window, extra or 0)


def _widened_axis(size: int, result: int, window: Window, extra: int = 0) -> Iterator[Step]:
    kernel = kernel_term(window)
    letters, padding = padding_terms((window.before, window.after + extra), "−")
    formula = f"(n − 1)·s{letters} + {kernel.formula}"
    numbers = f"({size:,} − 1)·{window.stride:,}{padding} + {kernel.numbers}"
    if extra:
        formula, numbers = f"{formula} + op", f"{numbers} + {extra:,}"
    yield Equation("", formula, numbers, result)


def field_steps(analysis: Analysis, row: Row) -> Iterator[Step]:
    """Yield the receptive field and the jump, unless the layer leaves them as they were."""
    fields, jumps, sources = analysis.receptive_fields, analysis.jumps, row.node.inputs
    field, jump = fields[row.position], jumps[row.position]
    before = [(fields[source], jumps[source]) for source in sources]
    if not field or all(each == (field, jump) for each in before):
        return
    reach = filter(None, row.layer.reach(*row.arriving)[0])
    windows = [each.window for each in reach if each.window and each.window_kind == "sliding"]
    axes: dict[tuple[Equation, ...], list[str]] = {}
    olds, steps = (each or () for each in before[0])
    names = AXIS_NAMES.get(len(field), [])
    for name, window, old, step, new in zip(names, windows, olds, steps, field, strict=False):
        # Once maps have been enlarged, cells differ in what they see, and the formula fails.
        if isinstance(step, int) and new == old + (window.extent - 1) * step:
            letter, kernel, *_ = kernel_term(window)
            numbers = f"{old:,} + ({kernel} − 1)·{times([step])}"
            grown = Equation("receptive field", f"r_prev + ({letter} − 1)·j_prev", numbers, new)
            moved = Equation("jump", "j_prev·s", times([step, window.stride]), step * window.stride)
            axes.setdefault((grown, moved) if jump else (grown,), []).append(name)
    if sum(map(len, axes.values())) < len(field):
        why = "which covers those of its inputs" if sources[1:] else "the most that any cell sees"
        yield f"Its receptive field is {format_shape(field)}, {why}."
        return
    for lines, names in axes.items():
        which = f" ({', '.join(names)})" if len(axes) > 1 else ""
        yield from (line._replace(label=line.label + which) for line in lines)


class CountTerms(NamedTuple):
    """A layer's parameters, and its MACs, which are `weights` at each of `positions`."""

    parameters: Term | None = None
    weights: Term | None = None
    positions: Term | None = None
    filters: Filters | None = None
    """The parts of `parameters`, where it is a single product that a slip can change."""


def count_terms(row: Row) -> CountTerms:
    """Return the terms of a layer that has MACs or a table of weights. Any other has none."""
    shape, positions = (row.arriving or [row.output])[0], term("positions", *row.output.spatial)
    match layer := row.layer:
        case layers.Dense():
            inputs, units = term("n_prev", layer.features(shape)), term("n", layer.units)
            filters = Filters(None, inputs, units, int(bool(layer.bias)))
            return _of_filters(filters, term("positions", *row.shape[:-1]))
        case layers.ConvTranspose():
            return _of_filters(_conv_filters(layer, shape), term("input positions", *shape.spatial))
        case layers.Conv():
            return _of_filters(_conv_filters(layer, shape), positions)
        case layers.DepthwiseConv():
            return _of_filters(_depthwise_filters(layer, shape), positions)
        case layers.SeparableConv():
            first = _depthwise_filters(layer, shape)
            second = Filters(None, first.number, term("n_c", layer.filters), first.bias_each)
            halves = first if layer.depthwise_bias else first._replace(bias_each=0), second
            weights = added(*(half._replace(bias_each=0).total for half in halves))
            return CountTerms(added(*(half.total for half in halves)), weights, positions)
        case layers.Recurrent():
            steps, features = shape.axes
            directions = term("directions", layer.directions) if layer.bidirectional else None
            units = multiplied(directions, term("gates", layer.gates), term("n", layer.units))
            inputs = added(term("n_prev", features), term("n", layer.units))
            gates = Filters(None, inputs, units, layer.bias_count)
            return CountTerms(gates.total, gates._replace(bias_each=0).total, term("steps", steps))
        case layers.Attention():
            return _attention_terms(layer, row)
        case layers.Embedding():
            return CountTerms(term("vocabulary·n", layer.vocabulary, layer.units))
        case layers.MatMul():
            return CountTerms(None, term("length", shape.axes[-1]), term("outputs", *row.shape))
        case layers.Custom():
            own = sum(prod(tensor.shape) for tensor in layer.parameters(row.output))
            return CountTerms(term("", own), term("", row.least_macs))
        case layers.PerFrame():
            parameters, macs, positions, _ = count_terms(row.one_frame)
            if macs and not positions:
                macs = macs._replace(formula=macs.formula or "MACs", is_sum=True)
            return CountTerms(parameters, macs, multiplied(positions, term("frames", row.frames)))
    return CountTerms()


def _of_filters(filters: Filters, positions: Term | None) -> CountTerms:
    return CountTerms(filters.total, filters._replace(bias_each=0).total, positions, filters)


def _kernel(layer: layers.Convolution, shape: Shape) -> Term | None:
    kernel = layer.kernel_sizes(shape)
    letters = [f"f_{letter}" for letter in AXIS_LETTERS[len(kernel)]]
    return term("·".join(["f"] * len(kernel) if len(set(kernel)) == 1 else letters), *kernel)


def _conv_filters(layer: layers.Conv, shape: Shape) -> Filters:
    depth = term("n_c_prev", shape.channels)
    if layer.groups > 1:
        numbers = f"({times([shape.channels])}/{layer.groups:,})"
        depth = Term("(n_c_prev/g)", numbers, layer.filter_depth(shape))
    return Filters(_kernel(layer, shape), depth, term("n_c", layer.filters), int(bool(layer.bias)))


def _depthwise_filters(layer: layers.DepthwiseConv | layers.SeparableConv, shape: Shape) -> Filters:
    multiplier = term("m", layer.multiplier) if layer.multiplier > 1 else None
    number = multiplied(term("n_c_prev", shape.channels), multiplier)
    return Filters(_kernel(layer, shape), None, number, int(bool(layer.bias)))


def _attention_terms(layer: layers.Attention, row: Row) -> CountTerms:
    query, key, value, output = sizes = layer.projections(*row.arriving)
    queries, keys = layer.steps(*row.arriving)
    dense = (Filters(None, term("", a), term("", b), int(bool(layer.bias))) for a, b in sizes)
    parameters = added(*(each.total for each in dense))
    macs = added(
        term("queries", queries, *query),
        term("keys", keys, *key),
        term("values", keys, *value),
        term("scores", queries, keys, key[1]),
        term("mixing", queries, keys, value[1]),
        term("output", queries, *output),
    )
    return CountTerms(parameters._replace(formula="queries + keys + values + output"), macs)


def _parameter_equation(row: Row) -> Equation:
    layer, arriving = row.layer, row.arriving or (row.output,)
    tensors = parameters_of(layer, arriving, row.output)
    terms = []
    if (whole := count_terms(row).parameters) and (own := layer.parameters(*arriving)):
        terms.append(whole)
        tensors = tensors[len(own) :]
    for shape, count in Counter(tensor.shape for tensor in tensors).items():
        is_scalar = prod(shape) == 1 != arriving[0].channels
        name = "1" if is_scalar else "n_c" if shape == (row.output.channels,) else "cells"
        copies = term(str(count), count) if count > 1 else None
        terms.append(multiplied(copies, term(name, *shape)))
    return Equation("parameters", *added(*terms)[:2], row.params)


def count_steps(row: Row) -> Iterator[Step]:
    """Yield the arithmetic of a row's parameters, and then of its MACs and FLOPs."""
    if row.node.shares is not None:
        yield "It reuses another layer's weights, which are counted there."
    elif row.params:
        yield _parameter_equation(row.one_frame)
        yield from _parameter_remarks(row.one_frame)
    elif row.arriving:
        yield "It has no parameters."
    if row.macs is None:
        yield "Its MACs are not known."
    elif row.macs:
        _, weights, positions, _ = count_terms(row)
        yield Equation("MACs", *multiplied(weights, positions)[:2], row.macs)
        yield flops_equation(row.macs)


def _parameter_remarks(row: Row) -> Iterator[str]:
    layer = row.layer
    if isinstance(layer, layers.Dense):
        matrix = f"{layer.units:,} × {layer.features(row.arriving[0]):,}"
        biases = counted(row.biases, "bias", "biases") if row.biases else "no biases"
        yield f"Its weight matrix is {matrix}, and it has {biases}."
    elif isinstance(layer, layers.BatchNorm) and layer.track_running_stats:
        if layer.counts_statistics:
            yield "Its running mean and variance count as parameters that are not trained."
        else:
            yield "Its running mean and variance are not parameters."
    if not layer.trainable:
        yield "It is frozen, so training leaves it as it is."


def flops_equation(macs: int) -> Equation:
    return Equation("FLOPs", "2·MACs", times([2, macs]), 2 * macs)
