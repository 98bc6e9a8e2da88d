"""The receptive field: how much of the input one cell of a layer's output depends on.

Each axis is followed by itself, on an input without edges. After upsampling, neighbouring cells
see windows of different sizes, so an axis keeps one whole period of windows and reports the widest.
"""

from collections.abc import Callable, Iterable, Sequence
from fractions import Fraction
from math import floor, gcd, lcm
from typing import NamedTuple

from convcalc import layers
from convcalc.engine.analysis import Row
from convcalc.layers import Layer, Shape, Window

Interval = tuple[int, int] | None
_LONGEST_PERIOD = 4096


class _NotAWindow(Exception):
    pass


class Reach(NamedTuple):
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
    def stride(self) -> Fraction:
        return Fraction(self.shift, len(self.windows))

    def through(self, reads: Callable[[int], Iterable[int]], down: int = 1, up: int = 1) -> "Reach":
        """After a layer that moves `down` input cells per `up` of its own, which `reads` them."""
        before = len(self.windows)
        period = before * up // gcd(before, down)
        if period > _LONGEST_PERIOD:
            raise _NotAWindow
        windows = tuple(_hull(map(self.at, reads(cell))) for cell in range(period))
        return Reach(self.input_axis, self.shift * period * down // (before * up), windows)


Reaches = tuple[Reach | None, ...]
"""One per tensor axis; None for an axis that is not a direction on the input."""


def _hull(intervals: Iterable[Interval]) -> Interval:
    filled = [interval for interval in intervals if interval]
    return (min(filled)[0], max(last for _, last in filled)) if filled else None


def trace(rows: Sequence[Row]) -> dict[int, Reaches | None]:
    traced: dict[int, Reaches | None] = {}
    for row in rows:
        sources = [traced[source] for source in row.node.inputs]
        try:
            reaches = _after(row, [_required(source) for source in sources])
            if isinstance(row.layer.activation, layers.Softmax):
                _mixes(reaches, [row.output.position(row.layer.activation.axis)])
            traced[row.position] = reaches
        except _NotAWindow:
            traced[row.position] = None
    return traced


def directions(reaches: Reaches | None) -> list[Reach]:
    """In the order of the input's spatial axes."""
    return sorted(filter(None, reaches or ()), key=lambda reach: reach.input_axis)


def receptive_fields(rows: Sequence[Row]) -> dict[int, tuple[int, ...] | None]:
    return {
        position: tuple(
            max((window[1] - window[0] + 1 for window in reach.windows if window), default=0)
            for reach in directions(reaches)
        )
        or None
        for position, reaches in trace(rows).items()
    }


def _required(reaches: Reaches | None) -> Reaches:
    if reaches is None:
        raise _NotAWindow
    return reaches


def _mixes(reaches: Reaches, positions: Iterable[int]) -> Reaches:
    """After a layer whose every cell depends on the whole of these axes."""
    if any(reaches[at] for at in positions):
        raise _NotAWindow
    return reaches


def _after(row: Row, sources: list[Reaches]) -> Reaches:
    layer = row.layer
    if isinstance(layer, layers.Input):
        spatial = [Reach(axis, 1, ((0, 0),)) for axis in range(len(row.output.spatial))]
        return (None, *spatial) if row.output.channels_first else (*spatial, None)
    reaches, shape = sources[0], row.arriving[0]
    channels = [shape.channel_axis]
    match layer:
        case layers.Elementwise() | layers.PRelu() | layers.Rescale() | layers.Normalize():
            return reaches
        case layers.LayerNorm():
            return _mixes(reaches, layer.feature_axes(shape))
        case (
            layers.BatchNorm(track_running_stats=False) | layers.GroupNorm() | layers.InstanceNorm()
        ):
            return _mixes(reaches, range(len(reaches)))
        case layers.Scale():
            return reaches
        case layers.Softmax():
            return _mixes(reaches, [shape.position(layer.axis)])
        case layers.LocalResponseNorm() | layers.ChannelShuffle():
            return _mixes(reaches, channels)
        case layers.Dense(flattens=False):
            return _mixes(reaches, [-1])
        case layers.Flatten() | layers.Reshape() | layers.Dense():
            if row.output == shape and not isinstance(layer, layers.Dense):
                return reaches
            raise _NotAWindow
        case layers.Permute():
            return tuple(reaches[at] for at in shape.positions(layer.axes))
        case layers.Reduce():
            reduced = shape.positions(layer.axis)
            kept = [reach for at, reach in enumerate(_mixes(reaches, reduced)) if at not in reduced]
            return reaches if layer.keepdims else tuple(kept or [None])
        case layers.Slice():
            at, first = shape.position(layer.axis), layer.bounds(shape)[0]
            reach = reaches[at]
            sliced = reach and _slid(reach, Window(1, layer.step, 1, -first, 0))
            return (*reaches[:at], sliced, *reaches[at + 1 :])
        case layers.Merge():
            return _merged(row, sources)
        case layers.Spatial():
            moves = _moves(layer, row)
            if isinstance(layer, layers.Convolution):
                _mixes(reaches, channels)
            spatial_axes = [at for at in range(len(reaches)) if at not in channels]
            moved = dict(zip(spatial_axes, moves, strict=True))
            return tuple(
                moved[at](reach) if reach and at in moved else reach
                for at, reach in enumerate(reaches)
            )
    raise TypeError(f"no receptive field rule for {layer.type}")


def _moves(layer: Layer, row: Row) -> list[Callable[[Reach], Reach]]:
    """What a spatial layer does to each spatial axis."""

    def sliding(
        windows: Iterable[Window], rule: Callable[[Reach, Window], Reach] = _slid
    ) -> list[Callable[[Reach], Reach]]:
        return [lambda reach, window=window: rule(reach, window) for window in windows]  # type: ignore[misc]

    shape: Shape = row.arriving[0]
    sizes = list(zip(shape.spatial, row.output.spatial, strict=False))
    match layer:
        case layers.ConvTranspose():
            return sliding(layer.windows(shape), _painted)
        case layers.Sliding():
            return sliding(layer.windows(shape))
        case layers.Pad():
            return sliding(Window(1, 1, 1, before, 0) for before, _ in layer.sides(shape))
        case layers.Crop():
            return sliding(Window(1, 1, 1, -before, 0) for before, _ in layer.sides(*row.arriving))
        case layers.AdaptivePool() if row.output.size > shape.channels and all(
            old % new == 0 for old, new in sizes
        ):
            return sliding(Window(old // new, old // new, 1, 0, 0) for old, new in sizes)
        case layers.Upsample(align_corners=False) if all(new % old == 0 for old, new in sizes):
            taps = {"nearest": 1, "linear": 2, "cubic": 4}[layer.mode]
            return sliding((Window(taps, new // old, 1, 0, 0) for old, new in sizes), _interpolated)
    raise _NotAWindow


def _slid(reach: Reach, window: Window) -> Reach:
    # The taps more than a period from both ends lie inside what those at the ends read.
    ends = min(len(reach.windows), window.kernel)
    taps = {*range(ends), *range(window.kernel - ends, window.kernel)}
    return reach.through(
        lambda cell: (cell * window.stride - window.before + tap * window.dilation for tap in taps),
        down=window.stride,
    )


def _painted(reach: Reach, window: Window) -> Reach:
    if window.kernel > _LONGEST_PERIOD:
        raise _NotAWindow

    def reads(cell: int) -> Iterable[int]:
        origins = (cell + window.before - tap * window.dilation for tap in range(window.kernel))
        return (origin // window.stride for origin in origins if origin % window.stride == 0)

    return reach.through(reads, up=window.stride)


def _interpolated(reach: Reach, window: Window) -> Reach:
    def reads(cell: int) -> Iterable[int]:
        if window.kernel == 1:
            return [cell // window.stride]
        centre = Fraction(2 * cell + 1, 2 * window.stride) - Fraction(1, 2)
        first = floor(centre) - window.kernel // 2 + 1
        return [int(centre)] if centre.denominator == 1 else range(first, first + window.kernel)

    return reach.through(reads, up=window.stride)


def _merged(row: Row, sources: list[Reaches]) -> Reaches:
    layer = row.layer
    joined = row.output.position(layer.axis) if isinstance(layer, layers.Concat) else None
    if len({len(source) for source in sources}) > 1:
        raise _NotAWindow
    merged: list[Reach | None] = []
    for at, candidates in enumerate(zip(*sources, strict=True)):
        reaches = list(dict.fromkeys(filter(None, candidates)))
        if not reaches:
            merged.append(None)
            continue
        period = lcm(*(len(reach.windows) for reach in reaches))
        if (
            at == joined
            or None in candidates
            or period > _LONGEST_PERIOD
            or any(shape.axes[at] != row.shape[at] for shape in row.arriving)
            or len({(reach.input_axis, reach.stride) for reach in reaches}) > 1
        ):
            raise _NotAWindow
        windows = tuple(_hull(reach.at(cell) for reach in reaches) for cell in range(period))
        merged.append(Reach(reaches[0].input_axis, int(reaches[0].stride * period), windows))
    return tuple(merged)
