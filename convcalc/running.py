"""The forward pass on real values, kept for showing."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from convcalc.checks.confirmation import DEFAULT_MAX_MEMORY, Progress, confirmed, memory_refusal
from convcalc.diagnostics import SpecError
from convcalc.engine.analysis import Analysis
from convcalc.engine.row import Row
from convcalc.forward.arrays import Array, SeededArrays
from convcalc.forward.loss import Loss, loss_of, read_samples
from convcalc.layers.values import Numbers

LARGEST_SHOWN = 256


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


def run(
    analysis: Analysis,
    *,
    seed: int = 0,
    std: float | None = None,
    data: Path | None = None,
    labels: Sequence[str] = (),
    max_memory: int = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> Run:
    rows = analysis.rows
    if analysis.stated:
        first = analysis.stated[0]
        message = f"{first.name} is a `custom` row, which states figures but computes no values"
        raise SpecError(first.node.finding("cannot-run", message))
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
    for result in confirmed(analysis, SeededArrays(seed, std, samples, dtype), progress):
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
    return Run(flows, count, loss)
