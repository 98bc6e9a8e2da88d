"""Fixes for a broken network. Each is a `--set`, tried before it is offered."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis
from convcalc.core.layers.facts import MERGE
from convcalc.core.spec.network import Node
from convcalc.diagnostics import Fix
from convcalc.solver import input_fixes
from convcalc.solver.causes import branch_layers, lacks_flatten, with_cause
from convcalc.solver.key_fixes import key_fixes
from convcalc.solver.trials import Repair, Trials, with_layer
from convcalc.wording import counted

_MOST_ERRORS = 10
_MOST_FIXES = 4


def diagnose(analysis: Analysis) -> None:
    """Add causes and fixes to the errors that keep the network from being built."""
    trials = Trials(analysis.network)
    _drop_echoes_of_layout(analysis, trials)
    faults = [at for at, found in enumerate(analysis.diagnostics) if "key" in found.facts]
    # Each fix is tried on the whole network, so a very long one gets them for fewer errors.
    for at in faults[: min(_MOST_ERRORS, 1 + 5000 // len(trials.shapes))]:
        error = analysis.diagnostics[at]
        repair = Repair(trials, error)
        flatten = _flatten_fix(repair) if lacks_flatten(analysis, error) else None
        # Where a flatten is missing, any other fix would only hide that.
        fixes = (flatten,) if flatten else (*_fixes(repair), *map(Fix, _advice(repair)))
        explained = with_cause(analysis, error, repair.position)
        analysis.diagnostics[at] = replace(explained, fixes=fixes)


def _drop_echoes_of_layout(analysis: Analysis, trials: Trials) -> None:
    """Report a swapped layout as one mistake, however many declared numbers it makes wrong."""
    faults = [found for found in analysis.diagnostics if "key" in found.facts]
    if len(faults) < 2:
        return
    repair = Repair(trials, faults[0])
    for fix in islice(repair.verified(input_fixes.other_layout(repair)), 1):
        left = Trials(trials.rebuilt(fix.set or {}) or trials.network).faults
        echoes = {id(each) for each in faults[1:] if (each.layer, each.code) not in left}
        analysis.diagnostics = [each for each in analysis.diagnostics if id(each) not in echoes]


def _fixes(repair: Repair) -> list[Fix]:
    """Return the fixes that were tried and mend the error, the likeliest first."""
    is_stale = "received" in repair.error.facts
    fixes = [*repair.verified(input_fixes.other_layout(repair))]
    keys = [*islice(repair.verified(key_fixes(repair)), _MOST_FIXES - 1)]
    others = chain(input_fixes.other_channels(repair), input_fixes.other_sizes(repair))
    inputs = [] if fixes else [*repair.verified(list(others))]
    # A declared number is simply stale; otherwise the input is the likelier mistake.
    fixes += keys + inputs if is_stale or repair.error.code == "reshape-mismatch" else inputs + keys
    if repair.is_model:
        # Nobody should edit their code for half a cure, unless it is a plainly stale number.
        fixes = [fix for fix in fixes if not fix.is_partial] or (fixes[:1] if is_stale else [])
    return fixes[:_MOST_FIXES]


def _flatten_fix(repair: Repair) -> Fix | None:
    """Advise a flatten before a dense layer, if the network then works or the size is declared."""
    size, advice = repair.arriving[0].size, f"put a `flatten` before {repair.node.title}"
    if repair.error.facts["declared"] == size:
        return Fix(advice)
    flat = with_layer(repair.trials.network, repair.position, flattens=True, in_features=size)
    # A later `dim=-1` was read as a fixed axis, but in the code it follows the flatten.
    works = all(code == "bad-axis" for _, code in Trials(flat).faults - repair.tolerated)
    return Fix(f"{advice}, and set its in_features to {size}") if works else None


def _joins_maps(repair: Repair) -> bool:
    """Return whether convolutions, crops and upsampling could make a merge's inputs agree."""
    branches = [repair.position, *repair.node.inputs, *branch_layers(repair.nodes, repair.position)]
    return (
        repair.node.layer.family is MERGE
        and not repair.node.layer.per_frame
        and all(shape.spatial for shape in repair.arriving)
        and all(repair.nodes[at].layer.family.is_convnet for at in branches)
    )


def _advice(repair: Repair) -> Iterator[str]:
    """Yield the changes that no setting can express, such as adding a layer."""
    node, error, arriving = repair.node, repair.error, repair.arriving
    if error.code == "no-spatial-axes":
        yield f"move {node.title} before the dense layers, or put a `reshape` before it"
    elif error.code == "merge-mismatch" and _joins_maps(repair):
        # Of two equal maps, the earlier is the one that skipped.
        branches = zip(arriving, node.inputs, strict=True)
        ordered = sorted(branches, key=lambda each: (each[0].spatial, -each[1]))
        (small, small_at), (large, large_at) = ordered[0], ordered[-1]
        smaller, larger = repair.nodes[small_at], repair.nodes[large_at]
        stride = repair.stride_between()
        if isinstance(node.layer, layers.Arithmetic) and (stride or small.spatial == large.spatial):
            filters = counted(small.channels, "filter")
            settings = f"{filters} and stride {stride}" if stride else filters
            yield f"put a 1×1 conv with {settings} after {larger.title}, as a shortcut"
        elif stride:
            yield f"upsample {smaller.title} {_to_size_of(larger, repair)} first"
        elif small.spatial != large.spatial:
            yield f"crop {larger.title} {_to_size_of(smaller, repair)} first"


def _to_size_of(node: Node, repair: Repair) -> str:
    """Return how to ask for a layer's size. Only a spec has the key `like`."""
    return f"to the size of {node.title}" if repair.is_model else f"with `like: {node.name}`"
