"""Searches for an input: the fixes that change one, and the one to assume if none is given."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from itertools import takewhile
from math import prod

from convcalc.core.layers import Conv, GlobalPool, Shape
from convcalc.core.layers.facts import DENSE, POOL
from convcalc.core.spec.inputs import looks_swapped
from convcalc.core.spec.network import Network, chain
from convcalc.diagnostics import Fix, SpecError
from convcalc.importers import NeedsInput
from convcalc.solver.trials import Repair, Trials, with_layer
from convcalc.solver.variants import InputShape
from convcalc.wording import counted, excerpt, format_shape, with_article

Axes = tuple[int, ...]
Works = Callable[[int], bool]
Judge = Callable[[Network], bool]

_FARTHEST = 640
_LONGEST_RUN = 130
_USUAL_SIZES = (32, 224, 28, 64, 128, 256, 96, 48, 150, 100, 227, 299)
_USUAL_IMAGES = ((1, 28, 28), (3, 32, 32), (3, 64, 64), (3, 224, 224))
_MOST_READINGS = 12
# These errors are about the product of the axes, and those below about a single axis.
_OF_A_PRODUCT = ("in-features-mismatch", "reshape-mismatch", "custom-mismatch")
_OF_AN_AXIS = (
    "kernel-too-large",
    "merge-mismatch",
    "empty-output",
    "map-too-small",
    "crop-mismatch",
    "padding-too-large",
    "unpool-mismatch",
)


def _nearest_sizes(
    trials: Trials, position: int, present_shape: InputShape, judge: Judge, *, one_by_one: bool
) -> list[tuple[Axes, str]]:
    """Return the nearest sizes that `judge` accepts, each with a rule such as "32 and up work".

    It tries squares around the size of each axis and then, with `one_by_one`, each axis alone.
    """
    present = present_shape.frame.spatial
    count = len(present)

    def works_at(spatial: Sequence[int]) -> bool:
        axes = tuple(present_shape.with_spatial(spatial).axes)
        network = with_layer(trials.network, position, shape=axes, values=None)
        return min(spatial) > 0 and judge(network)

    works_as_square = cache(lambda size: works_at([size] * count))
    hits = [_nearest(works_as_square, size) for size in present]
    if all(hits):
        if len(set(present)) == 1:
            return [((size,) * count, rule) for size, rule in hits[0]]
        sizes, rules = zip(*(hit[0] for hit in hits), strict=True)
        changed = {rules[axis] for axis in range(count) if sizes[axis] != present[axis]}
        if works_at(sizes):
            return [(sizes, changed.pop() if len(changed) == 1 else "")]
    for axis in range(count if one_by_one and count > 1 else 0):

        def with_size(size: int, axis: int = axis) -> tuple[int, ...]:
            return (*present[:axis], size, *present[axis + 1 :])

        works = cache(lambda size: works_at(with_size(size)))
        if hit := _nearest(works, present[axis]):
            return [(with_size(hit[0][0]), hit[0][1])]
    return []


def _sizes_around(start: int) -> Iterator[int]:
    yield start
    for distance in range(1, _FARTHEST):
        yield start + distance
        if distance < start:
            yield start - distance


def _nearest(works: Works, present: int) -> list[tuple[int, str]]:
    """Return the nearest size that works, with its rule, and perhaps one on the other side."""
    hit = next(filter(works, _sizes_around(present)), None)
    if hit is None:
        return []
    if hit == present:
        return [(hit, "")]
    above = len(list(takewhile(works, range(hit + 1, hit + _LONGEST_RUN))))
    below = len(list(takewhile(works, range(hit - 1, max(hit - _LONGEST_RUN, 0), -1))))
    if above == _LONGEST_RUN - 1:
        is_open = works(2 * hit + _LONGEST_RUN) and works(4 * hit + _LONGEST_RUN + 1)
        return [(hit, f"{hit} and up work" if is_open else "")]
    if below == _LONGEST_RUN - 1:
        return [(hit, "")]
    run = range(hit - below, hit + above + 1)
    # Of a run, the size that halves most often is the one that the network was made for.
    best = max(run, key=lambda size: size & -size)
    step = next((step for step in range(len(run) + 1, _LONGEST_RUN) if works(run[0] + step)), 0)
    later_runs = (size + step * times for size in (run[0], run[-1]) for times in (1, 2))
    if not (step and all(map(works, later_runs))):
        return [(best, f"{run[0]} to {run[-1]} work" if len(run) > 1 else "")]
    if len(run) > 1:
        rule = f"{run[0]} to {run[-1]} work, and so on every {step}"
    elif hit % step == 0:
        rule = f"multiples of {step} work"
    else:
        rule = f"{hit}, {hit + step}, … every {step} work"
    beyond = best - step if hit > present else best + step
    return [(best, rule), (beyond, "")] if works(beyond) else [(best, rule)]


def _with_input(repair: Repair, message: str, shape: Shape | InputShape) -> Fix:
    key = f"{repair.nodes[repair.origin].name}.shape" if repair.origin else "input"
    return Fix(message, {key: list(shape.axes)})


def other_layout(repair: Repair) -> Iterator[Fix]:
    shape = repair.trials.shapes[repair.origin]
    declared = repair.error.facts.get("declared")
    if not (shape and shape.spatial):
        return
    other = Shape(shape.axes, not shape.channels_first)
    if declared == shape.channels:  # the network permutes its input
        moved = other.with_spatial(shape.spatial, shape.channels)
        yield _with_input(repair, f"write the input as {moved}", moved)
    if not (looks_swapped(shape) or declared == other.channels):
        return
    reordered = shape.with_spatial(other.spatial, other.channels)
    yield _with_input(repair, f"write the input as {reordered}", reordered)
    if not repair.is_model:  # a model's layout is its framework's
        sizes, channels = format_shape(other.spatial), counted(other.channels, "channel")
        layout = "channels_first" if other.channels_first else "channels_last"
        yield Fix(f"read it as {sizes} with {channels}", {"layout": layout})


def other_channels(repair: Repair) -> Iterator[Fix]:
    shape, declared = repair.input, repair.error.facts.get("declared")
    if not shape or (shape.frame.spatial and repair.error.code == "in-features-mismatch"):
        return
    if declared and repair.error.facts.get("received") == shape.frame.channels:
        other = shape.with_spatial(shape.frame.spatial, declared)
        yield _with_input(repair, f"use {with_article(format_shape(other.axes))} input", other)


def other_sizes(repair: Repair) -> Iterator[Fix]:
    """Offer sizes that suit the whole network or, failing that, the layers up to the error."""
    shape, trials = repair.input, repair.trials
    if not (shape and shape.frame.spatial and _depends_on_size(repair)):
        return
    for whole in (True, False) if repair.position < len(repair.nodes) - 1 else (True,):
        limit = repair.work_limit()

        def judge(network: Network, whole: bool = whole, limit: int = limit) -> bool:
            return trials.work < limit and repair.mends(network, whole=whole)

        one_by_one = repair.error.code in _OF_A_PRODUCT
        found = _nearest_sizes(trials, repair.origin, shape, judge, one_by_one=one_by_one)
        for spatial, rule in found:
            # A search that was cut short has not seen enough to state a rule.
            # Nor has one for a model that may treat each size in its own way.
            is_sure = whole and trials.work < limit and not repair.model_facts.code_reads_sizes
            said = f" ({rule})" if rule and is_sure else ""
            resized = shape.with_spatial(spatial)
            # One number would not say which axis it is for.
            size = format_shape(spatial if spatial[1:] else resized.axes)
            yield _with_input(repair, f"use {with_article(size)} input{said}", resized)
        if found:
            return


def _depends_on_size(repair: Repair) -> bool:
    if repair.error.code == "merge-mismatch":
        sizes = {shape.spatial or shape.axes for shape in repair.arriving}
        # Branches a whole stride apart agree only on inputs too small to be meant.
        return len(sizes) > 1 and not repair.stride_between()
    if repair.error.code not in (*_OF_A_PRODUCT, *_OF_AN_AXIS):
        return False
    upstream = (repair.nodes[at].layer for at in chain(repair.nodes, repair.node.inputs[0]))
    return not any(
        layer.family is DENSE or (layer.family is POOL and layer.summarizes) for layer in upstream
    )


def assumed_input(
    needs: NeedsInput, read: Callable[[str], Network], may_guess: bool
) -> tuple[str, str]:
    """Return the input that the script or else the model suggests, and where it comes from."""
    shapes = [clue.axes for clue in needs.clues if clue.is_sure]
    if shapes:
        axes = (shapes[1:] and _first_that_runs(shapes, read)) or shapes[0]
        return _typed(axes), f"it is taken from `{excerpt(needs.clues[0].origin, 60)}`"
    clues = [*dict.fromkeys(clue.axes for clue in needs.clues)]
    shapes = [axes for shape in needs.open_shapes for axes in _filled(shape, clues)]
    if may_guess and (found := _first_that_runs(shapes, read)):
        return _typed(found), "it is a guess: the first layer's width, and a size that runs"
    if proposals := [*clues, *shapes]:
        needs.args = (re.sub(r"\d+x[\dx]+(?=\W*$)", _typed(proposals[0]), str(needs)),)
    raise needs


def _typed(axes: Axes) -> str:
    return "x".join(map(str, axes))


def _filled(shape: Sequence[int | None], clues: list[Axes]) -> list[Axes]:
    """Return the inputs that a first layer takes, the likeliest first."""
    if None not in shape:
        images = [each for each in (*clues, *_USUAL_IMAGES) if [prod(each)] == [*shape]]
        return [*images[:1], tuple(filter(None, shape))]
    sizes = dict.fromkeys([28 if 1 in shape else 32, *_USUAL_SIZES, *range(1, 1025)])
    # Where the script tells a size, even in doubt, another that happens to run would hide a bug.
    images = [axes for axes in clues if len(axes) == len(shape)]
    images = images or [(size,) * len(shape) for size in sizes]
    return [tuple(own or size for own, size in zip(shape, axes, strict=True)) for axes in images]


def _first_that_runs(shapes: list[Axes], read: Callable[[str], Network]) -> Axes | None:
    cramped, trials, readings = None, None, 0
    for at, axes in enumerate(shapes):
        # The engine rules sizes out far more quickly than the model's code would.
        if at > 2 and trials and not trials.run(with_layer(trials.network, 0, shape=axes)).passed:
            continue
        if (readings := readings + 1) > (2 if cramped else _MOST_READINGS):
            break
        with suppress(SpecError):
            trials = Trials(network := read(_typed(axes)))
            if not (trials.faults or network.document.model_facts.stop_reason):
                if at or not _is_cramped(trials):
                    return axes
                cramped = axes
    return cramped


def _is_cramped(trials: Trials) -> bool:
    """Return whether a layer has almost nothing to slide over, as if made for larger images."""
    for node, shape in zip(trials.network.nodes, trials.shapes, strict=True):
        layer = node.layer
        if shape and isinstance(layer, Conv) and min(shape.spatial) < 3 <= max(layer.kernel):
            return True
        maps = isinstance(layer, GlobalPool) and trials.shapes[node.inputs[0]]
        if maps and prod(maps.spatial) == 1:
            return True
    return False
