"""The order in which the cells of a result are read, as counts and steps, like NumPy's strides.

A 2×3 result has cells 0 to 5. Read row by row, that is the run ((6, 1),): six cells, one apart.
Transposed, it is ((3, 1), (2, 3)). So any mix of reshapes and permutes has one short form, whatever
the size of the tensor.
"""

from collections.abc import Iterable, Sequence
from itertools import chain
from math import prod

Run = tuple[tuple[int, int], ...]
"""Nested loops, the outermost first, each as a count and a step. A step of 0 repeats a cell."""
Axes = tuple[Run, ...]


def length(run: Run) -> int:
    return prod([count for count, _ in run])


def joined(runs: Iterable[Run]) -> Run:
    """One within the other, in the fewest loops."""
    loops: list[tuple[int, int]] = []
    for count, step in chain.from_iterable(runs):
        if loops and loops[-1][1] == count * step:
            loops[-1] = loops[-1][0] * count, step
        elif count > 1:
            loops.append((count, step))
    return tuple(loops)


def as_stored(run: Run) -> Run:
    """The same cells, in the order in which they lie."""
    return joined([tuple(sorted(run, key=lambda loop: -loop[1]))])


def row_major(sizes: Sequence[int], step: int = 1) -> Axes:
    axes: list[Run] = []
    for count in reversed(sizes):
        axes.append(((count, step),) if count > 1 else ())
        step *= max(count, 1)
    return tuple(reversed(axes))


def without(axes: Axes, positions: Sequence[int]) -> Axes:
    """With one cell on those axes."""
    return tuple(() if at in positions else run for at, run in enumerate(axes))


def with_outermost(axes: Axes, at: int, count: int) -> Axes:
    """With an axis at `at` whose cells are each a whole tensor of `axes`."""
    [run] = row_major([count], size(axes))
    return (*axes[:at], run, *axes[at + 1 :])


def size(axes: Axes) -> int:
    return prod(map(length, axes))


def is_plain(run: Run) -> bool:
    return not run or (len(run) == 1 and run[0][1] == 1)


def shuffle(run: Run) -> Run:
    """How the run orders its own cells, wherever they lie; nothing if it takes them as stored."""
    if len(run) < 2:
        return ()
    ranked = joined(
        ((count, length(tuple(loop for loop in run if loop[1] < step))),) for count, step in run
    )
    return () if is_plain(ranked) else ranked


def indices(run: Run) -> list[int]:
    found = [0]
    for count, step in run:
        found = [start + step * each for start in found for each in range(count)]
    return found


def part(run: Run, count: int, step: int) -> Run:
    """The loops for `count` of the run's cells, `step` apart. ValueError if there are none such."""
    loops, inner = [], 1
    for own_count, own_step in reversed(run):
        low, high = max(inner, step), min(inner * own_count, step * count)
        if low < high:
            if low % inner or high % low or inner * own_count % high:
                raise ValueError("a loop would be cut unevenly")
            loops.append((high // low, own_step * low // inner))
        inner *= own_count
    return tuple(reversed(loops))


def through(axes: Iterable[Run], run: Run) -> Axes:
    """`axes`, which index the cells that `run` reads, as axes of what it reads them from."""
    return tuple(joined(part(run, *loop) for loop in axis) for axis in axes)


def in_step(tensors: Sequence[Axes]) -> tuple[list[Run], Axes]:
    """Runs that take matching cells of all the tensors, and the axes of a result in that order.

    The order is the one in which the first tensor is stored, so that permuting them all alike
    changes no run. Axes of one cell are broadcast.
    """
    loops = []
    for at, runs in enumerate(zip(*tensors, strict=True)):
        leader = next((number for number, run in enumerate(runs) if run), 0)
        inner = 1
        for count, step in reversed(runs[leader]):
            loops.append((leader, -step, at, count, inner))
            inner *= count
    loops.sort()
    try:
        return _stepping(tensors, [loop[2:] for loop in loops])
    except ValueError:
        order = dict.fromkeys(loop[2] for loop in loops)
        return _stepping(tensors, [(at, max(length(t[at]) for t in tensors), 1) for at in order])


def _stepping(
    tensors: Sequence[Axes], loops: Sequence[tuple[int, int, int]]
) -> tuple[list[Run], Axes]:
    """Each loop is an axis, a count, and a step along that axis."""
    runs = [
        joined(part(axes[at], count, step) or ((count, 0),) for at, count, step in loops)
        for axes in tensors
    ]
    made = zip(loops, row_major([count for _, count, _ in loops]), strict=True)
    outermost_first = sorted(made, key=lambda pair: -pair[0][2])
    return runs, tuple(
        joined(run for loop, run in outermost_first if loop[0] == at)
        for at in range(len(tensors[0]))
    )
