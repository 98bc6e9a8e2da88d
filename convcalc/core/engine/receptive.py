"""The receptive field: how much of the input one cell of a layer's output depends on.

Each axis is followed by itself, on an input without edges. After upsampling, neighbouring cells
see windows of different sizes, so an axis keeps one whole period of windows and reports the widest.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from fractions import Fraction
from math import floor, gcd, lcm
from operator import attrgetter
from typing import NamedTuple

from convcalc.core.layers import Layer, Shape, Window
from convcalc.core.layers.facts import EMBEDDING, INPUT, InputAxis, Reach
from convcalc.core.spec.network import Node

Interval = tuple[int, int] | None
_LONGEST_PERIOD = 4096


class _NotAWindow(Exception):
    """A cell depends on more than a window, as it does after a dense layer."""


class Dependence(NamedTuple):
    """Which cells of one input axis the cells of one tensor axis depend on."""

    input_axis: int
    shift: int
    """How far the windows move on the input in one period."""
    windows: tuple[Interval, ...]

    def at(self, cell: int) -> Interval:
        periods, phase = divmod(cell, len(self.windows))
        window = self.windows[phase]
        return window and (window[0] + periods * self.shift, window[1] + periods * self.shift)

    @property
    def width(self) -> int:
        """Return the receptive field, which is the widest of the windows."""
        return max((last - first + 1 for first, last in filter(None, self.windows)), default=0)

    @property
    def stride(self) -> int | Fraction:
        """Return the jump. It is an int where it can be, as a Fraction cannot hold a letter."""
        period = len(self.windows)
        return self.shift // period if self.shift % period == 0 else Fraction(self.shift, period)

    def through(
        self, reads: Callable[[int], Iterable[int]], down: int = 1, up: int = 1
    ) -> "Dependence":
        """Return the dependence after a layer that gives `up` cells for every `down` it takes.

        `reads` gives the cells that one of the layer's output cells reads.
        """
        before = len(self.windows)
        period = before * up // gcd(before, down)
        if period > _LONGEST_PERIOD:
            raise _NotAWindow
        windows = tuple(_covering(map(self.at, reads(cell))) for cell in range(period))
        return Dependence(self.input_axis, self.shift * period * down // (before * up), windows)


Dependences = tuple[Dependence | None, ...]
"""One per tensor axis; None for an axis that is not a direction on the input."""


def _covering(intervals: Iterable[Interval]) -> Interval:
    filled = [interval for interval in intervals if interval]
    return (min(filled)[0], max(last for _, last in filled)) if filled else None


def trace(nodes: Sequence[Node], shapes: dict[int, Shape]) -> dict[int, list[Dependence]]:
    """Return what each node in `shapes` sees along each axis of the input, if that is a window."""
    traced: dict[int, Dependences] = {}
    first_readers = {each: nodes[at].layer for at in reversed(shapes) for each in nodes[at].inputs}
    for at, output in shapes.items():
        node, layer = nodes[at], nodes[at].layer
        if not all(source in traced for source in node.inputs):
            continue
        sources = [traced[source] for source in node.inputs]
        with suppress(_NotAWindow):
            if layer.family is INPUT:
                axes = _of_input(output, first_readers.get(at, layer))
            elif any(map(any, sources)):
                axes = _after_layer(layer.reach(*(shapes[each] for each in node.needs)), sources)
            else:
                axes = (None,) * len(output.axes)
            if function := layer.activation:
                axes = _after_layer(function.reach(output), [axes])
            traced[at] = axes
    in_order = attrgetter("input_axis")
    return {at: sorted(filter(None, traced.get(at, ())), key=in_order) for at in shapes}


def _of_input(shape: Shape, reader: Layer) -> Dependences:
    """Return an input's dependence on itself, on all axes but the channels. Token ids have none."""
    axes: list[Dependence | None] = [Dependence(at, 1, ((0, 0),)) for at in range(len(shape.axes))]
    if reader.family is not EMBEDDING:
        axes[reader.per_frame if shape.channels_first else -1] = None
    return tuple(axes)


def _after_layer(reaches: list[Reach], sources: list[Dependences]) -> Dependences:
    # A learned table, or a vector that comes in beside the image, widens no window.
    pairs = zip(reaches, sources, strict=False)
    moved = [_through_reach(reach, source) for reach, source in pairs if any(source)] or sources
    return tuple(map(_merged, zip(*moved, strict=True))) if moved[1:] else moved[0]


def _through_reach(reach: Reach, source: Dependences) -> Dependences:
    followed = {along.axis for along in reach if along}
    if any(seen and at not in followed for at, seen in enumerate(source)):
        raise _NotAWindow
    return tuple(along and _through_window(source[along.axis], along) for along in reach)


def _through_window(seen: Dependence | None, along: InputAxis) -> Dependence | None:
    if not (seen and along.window):
        return seen
    if along.window_kind == "sliding":
        return _after_sliding(seen, along.window)
    after = _after_transposed if along.window_kind == "transposed" else _after_interpolating
    return after(seen, along.window)


def _after_sliding(seen: Dependence, window: Window) -> Dependence:
    # The taps more than a period from both ends lie inside what those at the ends read.
    ends = min(len(seen.windows), window.kernel)
    taps = {*range(ends), *(window.kernel - 1 - back for back in range(ends))}
    return seen.through(
        lambda cell: (cell * window.stride - window.before + tap * window.dilation for tap in taps),
        down=window.stride,
    )


def _after_transposed(seen: Dependence, window: Window) -> Dependence:
    if window.kernel > _LONGEST_PERIOD:
        raise _NotAWindow

    def reads(cell: int) -> Iterable[int]:
        origins = (cell + window.before - tap * window.dilation for tap in range(window.kernel))
        return (origin // window.stride for origin in origins if origin % window.stride == 0)

    return seen.through(reads, up=window.stride)


def _after_interpolating(seen: Dependence, window: Window) -> Dependence:
    def reads(cell: int) -> Iterable[int]:
        if window.kernel == 1:
            return [cell // window.stride]
        centre = Fraction(2 * cell + 1, 2 * window.stride) - Fraction(1, 2)
        first = floor(centre) - window.kernel // 2 + 1
        return [int(centre)] if centre.denominator == 1 else range(first, first + window.kernel)

    return seen.through(reads, up=window.stride)


def _merged(candidates: Sequence[Dependence | None]) -> Dependence | None:
    """Return the dependence of one axis of a layer that reads several inputs."""
    axes = list(dict.fromkeys(filter(None, candidates)))
    if not axes:
        return None
    period = lcm(*(len(seen.windows) for seen in axes))
    directions = {(seen.input_axis, seen.stride) for seen in axes}
    if None in candidates or period > _LONGEST_PERIOD or len(directions) > 1:
        raise _NotAWindow
    windows = tuple(_covering(seen.at(cell) for seen in axes) for cell in range(period))
    return Dependence(axes[0].input_axis, int(axes[0].stride * period), windows)
