"""Fixes for a broken network. Each is a `--set`, tried before it is offered."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice
from math import gcd, isqrt, prod
from typing import Any

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis
from convcalc.core.layers.facts import CUSTOM, LEARNED, MERGE, RECURRENT
from convcalc.core.spec.blocks import PassedArgument
from convcalc.core.spec.network import Node, chain
from convcalc.core.spec.overrides import calls_of_module
from convcalc.diagnostics import Fix
from convcalc.solver import input_fixes
from convcalc.solver.causes import branch_layers, lacks_flatten, with_cause
from convcalc.solver.trials import Repair, Trials, with_layer
from convcalc.wording import counted, listed, with_article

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
    others = (
        [] if fixes else [*input_fixes.other_channels(repair), *input_fixes.other_sizes(repair)]
    )
    inputs = [*repair.verified(others)]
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


KeyChanges = Mapping[int, Mapping[str, Any]]
"""New values for keys, by the layer's position."""


def key_fixes(repair: Repair) -> Iterator[Fix]:
    """Yield changes to layers that mend the error, the likeliest first."""
    layer, facts = repair.layer_at(repair.position), repair.error.facts
    if isinstance(layer, layers.Sliding):
        yield from _window_fixes(layer, repair)
    match repair.error.code:
        case "in-features-mismatch" | "in-channels-mismatch":
            if facts["key"] in repair.node.entry.keys.values:
                yield from _first_value(repair, facts["key"], [facts["received"]])
            if repair.error.code == "in-channels-mismatch" and "declared" in facts:
                yield from _first_channels(repair, [facts["declared"]])
        case "heads-mismatch" if isinstance(layer, layers.Attention):
            divisors = _nearest_divisors(repair.arriving[0].axes[-1], layer.heads)
            yield from _first_value(repair, "heads", divisors)
        case "reshape-mismatch" if isinstance(layer, layers.Reshape):
            yield from _reshape_fixes(layer, repair)
        case "groups-mismatch":
            yield from _group_fixes(repair, facts["groups"])
        case "rank-mismatch":
            before = chain(repair.nodes, repair.position)
            for at in islice((at for at in before if repair.layer_at(at).family is RECURRENT), 2):
                if at != repair.position:
                    yield from _first_value(repair, "return_sequences", [True], at)
        case "merge-mismatch":
            yield from _table_fixes(repair)
            yield from _branch_fixes(repair)


def _window_fixes(layer: layers.Sliding, repair: Repair) -> Iterator[Fix]:
    key = repair.error.facts["key"]
    match repair.error.code:
        case "in-channels-mismatch" if key not in repair.node.entry.keys.values:
            # The kernel's depth made the claim.
            yield from _first_value(repair, "kernel", [list(layer.kernel)])
        case "kernel-too-large":
            sizes, kernel = repair.arriving[0].spatial, max(layer.kernel)
            least = max((kernel - max(sizes)) // 2, 1)
            words = ["same"] if _pads_by_name(repair) else []
            yield from _first_value(repair, "padding", [*words, *range(least, least + 64)])
            largest = min(kernel - 1, min(sizes) + 64)
            yield from _first_value(repair, "kernel", range(largest, 0, -1))
        case "framework-refuses" | "empty-output" | "padding-too-large":
            most = {"padding": _half_kernel(layer), "dilation": 1}.get(key, max(layer.stride))
            yield from _first_value(repair, key, range(most, -1, -1))


def _reshape_fixes(layer: layers.Reshape, repair: Repair) -> Iterator[Fix]:
    """Correct a size that follows the input, or else the layer that makes too many or too few values.

    Any other size could be changed to fit too, but the output would then be wrong.
    """
    arriving, shape = repair.arriving[0], [size or -1 for size in layer.shape]
    needed = abs(prod(shape))
    readers = repair.trials.network.readers[repair.position]
    declared = [getattr(repair.layer_at(at), "in_channels", None) for at in readers]
    for at, size in enumerate(shape):
        fitting, left_over = divmod(arriving.size * size, needed)
        follows_input = needed // size in (1, arriving.channels if arriving.spatial else 1)
        is_declared = fitting in declared and at == arriving.with_axes(shape).channel_axis
        if (follows_input or is_declared) and not left_over and -1 not in shape:
            yield from _first_value(repair, "shape", [[*shape[:at], fitting, *shape[at + 1 :]]])
            return
    for at in chain(repair.nodes, repair.position):
        maker = repair.layer_at(at)
        if maker.main_key in ("filters", "units"):
            width = getattr(maker, maker.main_key)
            count = needed if -1 in shape else max(width * needed // arriving.size, 1)
            if maker.main_key == "filters":
                yield from _first_channels(repair, [count])
            else:
                yield from _first_value(repair, "units", [count], at)
            return


def _half_kernel(layer: layers.Sliding) -> int:
    """Return the padding that keeps the size, as near as one number can."""
    return (max(layer.dilation) * (max(layer.kernel) - 1) + 1) // 2


def _pads_by_name(repair: Repair) -> bool:
    """Return whether the network writes its paddings as `same` and `valid`."""
    return repair.trials.network.convention == "keras" or any(
        isinstance(getattr(node.layer, "padding", None), str) for node in repair.nodes
    )


def _first_value(
    repair: Repair, key: str, values: Iterable[Any], at: int | None = None
) -> Iterator[Fix]:
    """Yield the first of `values` that mends the error, set in the failing layer or the one `at`."""
    position, limit = repair.position if at is None else at, repair.work_limit()
    for value in values:
        if repair.trials.work > limit:
            return
        whose = "" if at is None else f" of {repair.nodes[at].title}"
        message = f"set {repair.nodes[position].entry.word_for(key)}{whose} to {str(value).lower()}"
        if fix := _fix_if_mending(repair, {position: {key: value}}, message):
            if fix.is_partial:
                typed = repair.nodes[position].entry.keys.values.get(key)
                yield from _as_argument(repair, typed, value)
            yield fix
            return


def _as_argument(repair: Repair, typed: object, value: Any) -> Iterator[Fix]:
    """Make the same change to the block's or spec's argument that a key has its value from."""
    if not isinstance(typed, PassedArgument):
        return
    # The spec's own arguments come first, and then the outermost use, which is placed last.
    uses = reversed([each for each in repair.trials.network.placed.values() if each.block])
    owners = [] if typed.scope.depth else [("args", typed.scope.args)]
    owners += [(use.name, use.keys.values) for use in uses]
    names = (f"{owner}.{key}" for owner, args in owners for key in args if args[key] is typed)
    name = next(names, None)
    if name and repair.mends(repair.trials.rebuilt({name: value}), whole=True):
        yield Fix(f"set the argument {name.removeprefix('args.')} to {value}", {name: value})


def _fix_if_mending(repair: Repair, changes: KeyChanges, message: str) -> Fix | None:
    facts, twins = repair.error.facts, repair.model_facts.repeated_calls
    placed = repair.trials.network.placed
    calls = {at: calls_of_module(repair.nodes[at].name, twins) for at in changes}
    of_each_call = {placed[name].rows[-1]: changes[at] for at in changes for name in calls[at]}
    network = repair.trials.patched(of_each_call)
    if not repair.mends(network):
        return None
    output = repair.trials.run(network, repair.tolerated, repair.position).shapes[-1]
    if output and output.spatial and "received" not in facts:
        message += f", for {with_article(output)} output"
    is_partial = bool(repair.model_facts.stop_reason) or not repair.mends(network, whole=True)
    named = {repair.nodes[at].name: keys for at, keys in changes.items()}
    if changes.keys() == {repair.position}:
        alike = (name for name in facts.get("twins", ()) if name not in calls[repair.position])
        named |= dict.fromkeys(alike, changes[repair.position])
    settings = {
        f"{name}.{repair.nodes[placed[name].rows[-1]].entry.word_for(key)}": value
        for name, keys in named.items()
        for key, value in keys.items()
    }
    return Fix(message, settings, is_partial)


def _nearest_multiples(count: int, of: int) -> list[int]:
    below = count // of * of
    return sorted(filter(None, (below, below + of)), key=lambda each: abs(each - count))


def _nearest_divisors(count: int, near: int) -> list[int]:
    small = [each for each in range(1, min(isqrt(count), 2**16) + 1) if count % each == 0]
    divisors = {*small, *(count // each for each in small)}
    return sorted(divisors, key=lambda each: (abs(each - near), each))


def _group_fixes(repair: Repair, groups: int) -> Iterator[Fix]:
    layer, channels = repair.layer_at(repair.position), repair.arriving[0].channels
    filters = layer.filters if isinstance(layer, layers.Conv) else channels
    if channels % groups == 0:
        yield from _first_value(repair, "filters", _nearest_multiples(filters, groups))
    else:
        yield from _first_channels(repair, _nearest_multiples(channels, groups))
    yield from _first_value(repair, "groups", _nearest_divisors(gcd(channels, filters), groups))


def _first_channels(repair: Repair, counts: Iterable[int]) -> Iterator[Fix]:
    for count in counts:
        changes = _with_channels(repair, count)
        maker = repair.nodes[min(changes, default=0)].title
        if fix := _fix_if_mending(repair, changes, f"give {maker} {counted(count, 'filter')}"):
            yield fix
            return


def _with_channels(repair: Repair, count: int) -> KeyChanges:
    """Return what must change, back to the last convolution, for `count` channels to arrive."""
    changes: dict[int, dict[str, int]] = {}
    for at in chain(repair.nodes, repair.position):
        node = repair.nodes[at]
        layer = repair.layer_at(at)
        if layer.family is CUSTOM:
            break  # nothing says what it does with other channels
        is_upstream_conv = at != repair.position and layer.main_key == "filters"
        is_depthwise = isinstance(layer, layers.Conv) and layer.groups == layer.filters > 1
        if is_upstream_conv and not is_depthwise:
            changes[at] = {"filters": count}
            return dict(reversed(changes.items()))
        keys = ["filters", "groups"] if is_upstream_conv else []
        is_stale = getattr(layer, "in_channels", None) not in (None, count)
        if is_stale and "in_channels" in node.entry.keys.values:
            keys.append("in_channels")
        if keys:
            changes[at] = dict.fromkeys(keys, count)
    return {}


def _table_fixes(repair: Repair) -> Iterator[Fix]:
    """Give a learned table, such as one of positions, the shape of what it is merged with."""
    for at in repair.node.inputs[:8]:
        if repair.nodes[at].layer.family is LEARNED:
            shapes = [list(shape.axes) for shape in repair.arriving]
            yield from _first_value(repair, "shape", shapes, at)


def _branch_fixes(repair: Repair) -> Iterator[Fix]:
    sizes_differ = len({shape.spatial for shape in repair.arriving} - {()}) > 1
    by_name = _pads_by_name(repair)
    on_branches = [(at, repair.layer_at(at)) for at in branch_layers(repair.nodes, repair.position)]
    resizing_keys = "filters", "units", "kernel", "scale"
    between = [(at, layer) for at, layer in on_branches if layer.main_key in resizing_keys][:8]
    unpadded = {
        at: {"padding": "same" if by_name else _half_kernel(layer)}
        for at, layer in reversed(between)
        if isinstance(layer, layers.Convolution)
        and layer.padding in ("valid", ((0, 0),))
        and max(layer.kernel) > 2
    }
    if sizes_differ and len(unpadded) > 1:
        names = listed(repair.nodes[at].title for at in unpadded)
        if fix := _fix_if_mending(repair, unpadded, f"pad {names} so that they keep the size"):
            yield fix
    for at, layer in between:
        if layer.main_key == "units" or (layer.main_key == "filters" and not sizes_differ):
            # A sequence has its features last in every layout, and a product's inner axis is either.
            widths = {shape.channels for shape in repair.arriving}
            widths.update(size for shape in repair.arriving for size in shape.axes[-2:])
            yield from _first_value(repair, layer.main_key, sorted(widths), at)
        elif sizes_differ:
            for key, values in _resizings(layer, by_name=by_name):
                yield from _first_value(repair, key, values, at)


def _resizings(layer: layers.Layer, *, by_name: bool) -> Iterator[tuple[str, Iterable[Any]]]:
    """Yield the keys that change the size of a layer's maps, each with the values to try."""
    if isinstance(layer, layers.Upsample):
        yield "scale", range(2, 9)
    if isinstance(layer, layers.ConvTranspose):
        yield "output_padding", range(max(layer.stride))[:8]
    if isinstance(layer, layers.Sliding):
        yield "padding", ["same", "valid"] if by_name else range(_half_kernel(layer), -1, -1)[:8]
        yield "stride", (1, 2)
