"""The forward pass on real values, kept for showing."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np

from convcalc.checks.confirmation import DEFAULT_MAX_MEMORY, Progress, confirmed, memory_refusal
from convcalc.diagnostics import SpecError, refuse
from convcalc.engine.analysis import Analysis
from convcalc.engine.row import Row
from convcalc.forward.arrays import Array, Role, SeededArrays
from convcalc.forward.cells import Cell, cells, is_by_hand
from convcalc.forward.loss import Loss, loss_of, read_samples
from convcalc.forward.run import Result
from convcalc.layers import Convolution, Dense, Pool
from convcalc.layers.values import Numbers

LARGEST_SHOWN = 256
_FIRST_CELLS = 2


@dataclass(frozen=True)
class Flow:
    """What a layer gave for the first sample."""

    row: Row
    values: Array | None
    """None when there are too many to show."""
    stats: dict[str, float]


@dataclass(frozen=True)
class Run:
    flows: list[Flow]
    samples: int
    loss: Loss | None
    cells: list[tuple[Cell, float, float]]
    """Of the layer that was watched: each cell, with its value before and after the activation."""


class _Remembering(SeededArrays):
    weights: Array

    def draw(self, role: Role, shape: tuple[int, ...], fan_in: int) -> Array:
        drawn = super().draw(role, shape, fan_in)
        if role == "weight":
            self.weights = drawn
        return drawn


class _Watch:
    """Keeps, as the pass goes by, what one layer reads and weighs it with."""

    def __init__(self, row: Row, rows: Sequence[Row]) -> None:
        self.row, self.owner = (
            row,
            rows[row.position if row.node.shares is None else row.node.shares],
        )
        self.tensors: list[Array] = []
        self.cells: list[tuple[Cell, float, float]] = []

    def see(self, result: Result, arrays: _Remembering) -> None:
        row, layer = self.row, self.row.layer
        if result.position == row.node.inputs[0]:
            self.reads = result.values[0].copy()
        if result.position == self.owner.position and not isinstance(layer, Pool):
            self.tensors = self._tensors(arrays)
        if result.position == row.position:
            reads = self.reads.ravel() if isinstance(layer, Dense) else self._first(self.reads)
            before = self._first((result.scores if layer.activation else result.values)[0])
            after = self._first(result.values[0])
            self.cells = [
                (cell, float(before[cell.at]), float(after[cell.at]))
                for cell in islice(
                    cells(layer, reads, after.shape, self.tensors),
                    LARGEST_SHOWN if row.size <= LARGEST_SHOWN else _FIRST_CELLS,
                )
            ]

    def _first(self, values: Array, axis: int = 0) -> Array:
        """With the channels at `axis`, ahead of the map."""
        return values if self.row.output.channels_first else np.moveaxis(values, -1, axis)

    def _tensors(self, arrays: _Remembering) -> list[Array]:
        layer, shape = self.owner.layer, self.owner.arriving[0]
        typed, bias = getattr(layer, "weights", None), getattr(layer, "bias", None)
        if not typed:
            weights = arrays.weights
        elif isinstance(layer, Convolution):
            weights = self._first(np.reshape(typed.flat, layer.filter_bank(shape)), 1)
        else:
            weights = np.reshape(typed.flat, (shape.size, -1))
        count = self.row.output.channels
        return [weights, np.array(bias.flat) if isinstance(bias, Numbers) else np.zeros(count)]


def _exact(values: Array) -> Array:
    """By hand 2 − 6·(1/3) is 0, where floating point leaves 1e-16."""
    return np.where(np.abs(values) < 1e-12, 0.0, values)


def run(
    analysis: Analysis,
    *,
    seed: int = 0,
    std: float | None = None,
    data: Path | None = None,
    labels: Sequence[str] = (),
    max_memory: int = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
    watched: Row | None = None,
) -> Run:
    rows = analysis.rows
    if analysis.stated:
        first = analysis.stated[0]
        message = f"{first.name} is a `custom` row, which states figures but computes no values"
        raise SpecError(first.node.finding("cannot-run", message))
    if analysis.network.header.incomplete:
        raise refuse("cannot-run", "not all of the model could be read, so it cannot be run", None)
    samples = None if data is None else read_samples(data, rows[0].shape)
    has_numbers = any(
        isinstance(value, Numbers) for row in rows for value in vars(row.one_frame.layer).values()
    )
    # An exercise's numbers should come back as they were typed; 0.1 does not in float32.
    dtype = (
        np.float64
        if has_numbers or std is not None or (samples is not None and samples.dtype == np.float64)
        else np.float32
    )
    count = 1 if samples is None else len(samples)
    if refusal := memory_refusal(analysis, max_memory, count, np.dtype(dtype).itemsize):
        raise SpecError(refusal)
    flows, loss = [], None
    watch = _Watch(watched, rows) if watched and is_by_hand(watched.layer, watched.output) else None
    arrays = (_Remembering if watch else SeededArrays)(seed, std, samples, dtype)
    for result in confirmed(analysis, arrays, progress):
        if has_numbers:
            result = result._replace(values=_exact(result.values), scores=_exact(result.scores))
        if watch and isinstance(arrays, _Remembering):
            watch.see(result, arrays)
        first = result.values[0]
        if labels and result.position == (last := analysis.last_output).position:
            loss = loss_of(last.layer, result, labels, analysis.network.header.classes)
        with np.errstate(all="ignore"):
            stats = {
                "min": first.min(),
                "mean": first.mean(),
                "max": first.max(),
                "std": first.std(),
            }
        shown = first.copy() if first.size <= LARGEST_SHOWN else None
        flows.append(
            Flow(
                rows[result.position], shown, {name: float(value) for name, value in stats.items()}
            )
        )
    return Run(flows, count, loss, watch.cells if watch else [])
