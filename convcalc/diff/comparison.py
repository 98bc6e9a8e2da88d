"""Whether two networks are the same: with matching weights, they compute the same outputs."""

from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace
from functools import cache, partial
from itertools import product
from math import prod
from typing import NamedTuple

from convcalc.core import layers
from convcalc.core.checks.claims import COUNT_NOUNS, FIGURE_NAMES, format_figure, matches
from convcalc.core.engine.analysis import Analysis, Row, compute
from convcalc.core.layers import LayerNorm
from convcalc.core.spec import convention
from convcalc.core.spec.network import Claim, Network
from convcalc.diagnostics import SpecError, refuse
from convcalc.diff import spatial, strides  # noqa: F401  (its rules register)
from convcalc.diff.changes import LayerChange, changes_between
from convcalc.diff.combining import as_written, part_of_dense
from convcalc.diff.graph import (
    Assumptions,
    LayerSite,
    Op,
    OpView,
    are_equal,
    forget_free_orders,
    is_order_free_dense,
)
from convcalc.diff.pointwise import OP_RULES
from convcalc.diff.strides import axis_order, kept_by_inputs, kept_by_parameters, parameters_of
from convcalc.importers.formats import lost_in_format
from convcalc.rereading import in_mode
from convcalc.wording import listed

EXCEPTIONS = {
    "training": "what happens only in training",
    "dropout": "dropout",
    "freezing": "which weights are frozen",
    "final softmax": "a final softmax that is left to the loss",
    "default eps": "the frameworks' default eps",
    "batchnorm eps": "a batch norm's eps",
    "momentum": "a batch norm's momentum",
    "constants": "the numbers of a constant layer",
    "weights": "the values of the weights",
}
"""The differences that may not count, and what the verdict calls each."""
_ALWAYS_IGNORED = ("default eps", "batchnorm eps", "momentum", "weights")
USE_EVAL = "`--eval` leaves out what happens only in training"
_ONLY_IN_TRAINING = f"The two match only in evaluation; {USE_EVAL}."
_SPEC_FILES = (".yaml", ".yml", ".json")
Analyses = tuple[Analysis, Analysis]
Differences = tuple[list[LayerChange], list[str]]


class Comparison(NamedTuple):
    analyses: Analyses
    changes: list[LayerChange]
    notes: list[str]
    """The differences that belong to no layer."""
    exceptions: list[str]
    """The keys of the EXCEPTIONS without which the two would not be the same."""

    @property
    def is_same(self) -> bool:
        return not (self.changes or self.notes)


def analysis_in_mode(analysis: Analysis, *, training: bool) -> Analysis:
    """Read a model strictly, as it trains or evaluates. Raise SpecError if it then fails."""
    try:
        network = in_mode(analysis.network, training=training)
        return analysis if network is analysis.network else compute(network).checked()
    except SpecError as error:
        if not training:
            raise
        message = f"{analysis.network.name} fails in training: {error.diagnostics[0].message}"
        raise refuse("model-error", message, error.diagnostics[0].span, USE_EVAL) from None


def compare(before: Analysis, after: Analysis, *, only_eval: bool = False) -> Comparison:
    """Compare two working networks, in evaluation and then in training."""
    evaluating = [analysis_in_mode(each, training=False) for each in (before, after)]
    training = cache(lambda: [analysis_in_mode(each, training=True) for each in (before, after)])
    has_modes = evaluating[0] is not before or evaluating[1] is not after

    def found(ignored: Set[str]) -> Differences:
        old, new = evaluating
        reads_training = has_modes and "training" not in ignored
        if not reads_training or any(differences(old, new, {*ignored, "dropout"})):
            return differences(old, new, ignored)
        try:
            old, new = training()
            changes, notes = differences(old, new, ignored)
        except SpecError as error:
            changes, notes = [], [str(error)]
        return changes, [_ONLY_IN_TRAINING, *notes] if changes or notes else []

    ignored = {*_ALWAYS_IGNORED, *_dropped(before.network), *_dropped(after.network)}
    if only_eval:
        ignored |= {"training", "dropout"}
    if not (_tells_constants(before.network) and _tells_constants(after.network)):
        ignored.add("constants")
    changes, notes = found(ignored)
    notes += _loosened(before.network, after.network)
    if changes or notes:
        return Comparison((before, after), changes, notes, [])
    unread = {"training"} if only_eval else set()
    if any(each.network.document.model_facts.counts_stored_weights for each in (before, after)):
        unread.add("weights")  # an ONNX file may not tell its fixed numbers from its weights
    # To learn which exceptions were needed, take them away: all at once, or else one by one.
    if not any(found(unread)):
        ignored = unread
    for name in EXCEPTIONS:
        if name in ignored - unread and not any(found(ignored - {name})):
            ignored.remove(name)
    return Comparison((before, after), [], [], [name for name in EXCEPTIONS if name in ignored])


def differences(before: Analysis, after: Analysis, ignored: Set[str]) -> Differences:
    """Return the layers that differ and the other differences, apart from those `ignored`."""
    analyses, notes, tried = (before, after), [*dict.fromkeys(_notes(before, after))], []
    for assumptions in _assumptions_to_try(analyses, ignored):
        inputs_match, *ends = _ends(analyses, assumptions)
        if inputs_match and are_equal(*ends):
            return [], [*notes, *_other_buffers(analyses, assumptions)]
        tried.append((inputs_match, ends))
    inputs_match, ends = max(tried, key=lambda each: each[0])
    changes = changes_between(*ends)
    if all(change.kind == "resized" for change in changes):
        old, new = (listed(row.name for row in _outputs(each)) for each in analyses)
        outputs = f"The outputs differ, or their order: {old} → {new}."
        notes.append(outputs if inputs_match else "The inputs differ.")
    return changes, notes


def _dropped(network: Network) -> frozenset[str]:
    """Return what the network's format may lack, although the network has it."""
    return lost_in_format(network.document.source.name) if network.document.model else frozenset()


def _loosened(before: Network, after: Network) -> Iterator[str]:
    """Yield a note for each budget or claim that a spec file has raised or removed."""
    names = [each.document.source.name.lower() for each in (before, after)]
    if after.document.model or "(bundled)" in names[0] or not names[1].endswith(_SPEC_FILES):
        return
    for kind in "budget", "claim":
        new: Sequence[Claim] = getattr(after, f"{kind}s")
        by_layer = {(each.figure, each.layer): each.value for each in new}
        on_any_layer = {(each.figure, each.value) for each in new if each.subject}
        for old in getattr(before, f"{kind}s"):
            layer, was = old.layer, format_figure(old.value)
            what = f"The {kind} on {layer or 'the network'}'s {FIGURE_NAMES[old.figure]}"
            now = by_layer.get((old.figure, layer))
            is_renamed = layer and (old.figure, old.value) in on_any_layer
            if now is None and not is_renamed:
                yield f"{what} was removed: it was {was}."
            is_larger = now and old.figure in COUNT_NOUNS and now > old.value
            if is_larger and not (kind == "claim" and matches(old, now)):  # 12k allows 12,226
                yield f"{what} was raised: {was} → {now:,}."


def _outputs(analysis: Analysis) -> Sequence[Row]:
    return analysis.rows_in(analysis.network.outputs)


def _notes(before: Analysis, after: Analysis) -> Iterator[str]:
    old, new = before.network.header, after.network.header
    if old.dtype != new.dtype:
        yield f"The dtype differs: {old.dtype} → {new.dtype}."
    was, now = ({row.layer.output_dtype for row in each.rows} - {None} for each in (before, after))
    if was != now:
        yield "The two keep their activations in different types."
    if (unused := _unused(before)) != (now_unused := _unused(after)):
        yield f"Trainable parameters that no output depends on: {unused:,} → {now_unused:,}."
    for network in before.network, after.network:
        if network.header.incomplete:
            yield f"Only the first layers of {network.name} could be compared."
        if any(note.code == "unread-tensor" for note in network.document.notes):
            yield f"Some fixed numbers of {network.name} could not be compared."
        for action in network.document.model_facts.unwritten:
            yield f"{network.name} {action}, which cannot be compared."


def _other_buffers(analyses: Analyses, assumptions: Assumptions) -> Iterator[str]:
    """Yield a note if two equal networks store other numbers, which may be no weights."""
    old, new = (each.network.document.model_facts.possible_buffers for each in analyses)
    if old is None or new is None or not (old or new):
        return
    if not are_equal(*_ends(analyses, replace(assumptions, tells_buffers=True))[1:]):
        rows = [row for row in new if new[row] not in old.values()] or [*new] or [*old]
        doubt = "the files do not say whether they are weights or buffers"
        yield f"The numbers stored for {listed(rows, most=4)} differ, and {doubt}."


def _unused(analysis: Analysis) -> int:
    """Return how many trainable parameters no output depends on."""
    assert analysis.totals
    used = set(analysis.network.outputs)
    for row in reversed(analysis.rows):
        if row.position in used:
            used.update(row.node.inputs, row.node.needs[1:] if row.one_frame.layer.undoes else ())
    owners = {at if (owner := analysis.rows[at].node.shares) is None else owner for at in used}
    return analysis.totals.trainable - sum(analysis.rows[at].trainable for at in owners)


def _assumptions_to_try(analyses: Analyses, ignored: Set[str]) -> Iterator[Assumptions]:
    """Yield sets of assumptions. Each is sound, so one that finds the two equal is enough."""
    before, after = (each.network for each in analyses)
    usual_eps = {_usual_eps(before.convention), _usual_eps(after.convention)}
    usual_eps = usual_eps if "default eps" in ignored else set()
    if before.layout == after.layout:
        yield Assumptions(ignored, usual_eps)
        return
    old, new = (([*kept_by_inputs(each).values()], kept_by_parameters(each)) for each in analyses)
    for kept, freely in product([old] if old == new else [old, new], (True, False)):
        yield Assumptions(ignored, usual_eps, kept[0], kept[1], reshapes_freely=freely)


def _tells_constants(network: Network) -> bool:
    """Return whether `constant` layers can be told apart. A model has them as frozen layers."""
    constants = (getattr(node.layer.frame_layer, "constant", False) for node in network.nodes)
    return not network.document.model or any(constants)


def _usual_eps(name: str) -> float:
    defaults = convention.defaults(name, "layernorm", {}, fused=False)
    return LayerNorm(type="layernorm", **defaults).eps


def _ends(analyses: Analyses, assumptions: Assumptions) -> tuple[bool, list[Op], list[Op]]:
    """Return whether the inputs match, and each side's output ops, arranged to be most alike."""
    inputs, outputs = zip(*(canonical_form(each, assumptions) for each in analyses), strict=True)
    has_two_layouts = assumptions.kept_by_inputs is not None
    may_lack = ["final softmax" in _dropped(each.network) for each in analyses]
    kinds = {(each.network.convention, each.network.layout) for each in analyses}
    if "final softmax" not in assumptions.ignored or (all(may_lack) and len(kinds) == 1):
        may_lack = [False, False]  # two models of one kind have no habits to differ in
    ways_to_end = partial(_output_ops, has_two_layouts, any(may_lack))
    sides = zip(outputs, map(_outputs, analyses), strict=True)
    old, new = ([*map(ways_to_end, tensors, rows)] for tensors, rows in sides)
    for ways, others in zip(old, new, strict=False):
        pairs = [pair for pair in product(ways, others) if _softmax_may_go(pair, may_lack)]
        ways[0], others[0] = max(pairs, key=lambda pair: _likeness(*pair))
    ends = [ways[0] for ways in old], [ways[0] for ways in new]
    if has_two_layouts:
        for each in ends:
            forget_free_orders(each)
    return inputs[0] == inputs[1], *ends


def _softmax_may_go(ends: Sequence[Op], may_lack: Sequence[bool]) -> bool:
    """Return whether the softmaxes that these outputs omit are ones that a loss may apply."""
    old, new = (end.details for end in ends)
    if old and new:
        return may_lack[0] != may_lack[1] and (old, new)[may_lack[1]] == "log_softmax"
    return may_lack[1] if old else may_lack[0] or not new


def _likeness(a: Op, b: Op) -> tuple[bool, ...]:
    [old], [new] = a.inputs, b.inputs
    return (
        a.fingerprint == b.fingerprint and old.loops == new.loops,
        old.source.kind == new.source.kind,
        (a.geometry, old.loops) == (b.geometry, new.loops),
    )


def _is_class_softmax(x: OpView, row: Row) -> bool:
    """Return whether `x` is a softmax over the channels, or over a dense layer's units."""
    last = x.source
    if last.kind not in ("softmax", "log_softmax"):
        return False
    is_dense = last.inputs[0].source.kind == "dense"
    classes = [x.axes[row.output.channel_axis], *(x.axes[-1:] if is_dense else ())]
    return any(last.geometry == strides.as_stored(axis) for axis in classes)


def _output_ops(has_two_layouts: bool, may_lack_softmax: bool, x: OpView, row: Row) -> list[Op]:
    """Return the output with its channels in each possible place, and without its softmax."""
    rank, last, tensors = len(row.shape), x.source, [x]
    if may_lack_softmax and _is_class_softmax(x, row):
        tensors.append(x._replace(source=last.inputs[0].source))
    ends = []
    for each, kept in product(tensors, range(rank) if has_two_layouts else [rank]):
        seen = each.permuted(axis_order(row.output, kept))
        end = Op(last.site, "output", [seen.as_input()], last.size, (), seen.sizes)
        end.details = None if each is x else last.kind
        ends.append(end)
    return ends


def canonical_form(
    analysis: Analysis, assumptions: Assumptions
) -> tuple[list[Hashable], list[OpView]]:
    """Return the number and sizes of each input, and the outputs."""
    network, rows = analysis.network, analysis.rows
    shared, outputs = {node.shares for node in network.nodes}, set(network.outputs)
    kept = iter(assumptions.kept_by_inputs or ())
    keys = {at: key for key, at in parameters_of(analysis).items()}
    inputs: list[Hashable] = []
    tensors: list[OpView] = []
    unordered: set[int] = set()
    parts = set(_parts_of_dense_layers(analysis))
    for row in rows:
        owner = rows[row.position if row.node.shares is None else row.node.shares]
        site, *function = _sites(row, owner, owner.position in shared, analysis, assumptions)
        layer, sources = row.one_frame.layer, row.node.inputs
        if layer.undoes and row.node.needs[1:]:
            site.like, sources = rows[row.node.needs[1]], (*sources, row.node.needs[2])
        arriving = [tensors[at] for at in sources]
        if isinstance(layer, layers.Input):
            x = _input(site, len(inputs), next(kept, len(row.shape)))
            inputs.append(x.source.settings)
        elif not all(shape.size for shape in (row.output, *row.arriving)):
            x = as_written(site, layer, *arriving)
        elif isinstance(layer, layers.Reshape) and sources[0] in unordered:
            x = _in_one_layout(arriving[0].source, row, 0)
        elif isinstance(layer, layers.Slice) and row.position in parts:
            x = part_of_dense(site, layer, *arriving) or OP_RULES[layer](site, layer, *arriving)
        else:
            x = OP_RULES[layer](site, layer, *arriving)
        if isinstance(layer, layers.LearnedTensor) and assumptions.kept_by_inputs is not None:
            wanted = assumptions.kept_by_parameters.get(keys[owner.position], 0)
            x = _in_one_layout(x.source, row, wanted)
        if function and layer.activation:
            x = OP_RULES[layer.activation](*function, layer.activation, x)
        is_private = len(network.readers[row.position]) == 1 and row.position not in outputs
        if assumptions.reshapes_freely and is_private and _has_no_order(row, x.source, unordered):
            unordered.add(row.position)
        tensors.append(x)
    return inputs, [tensors[at] for at in network.outputs]


def _parts_of_dense_layers(analysis: Analysis) -> Iterator[int]:
    """Yield the slices that split a dense layer's result, as into queries, keys and values."""
    network = analysis.network
    shared, outputs = {node.shares for node in network.nodes}, set(network.outputs)
    for row in analysis.rows:
        is_own = row.node.shares is None and row.position not in shared
        if not (isinstance(row.layer, layers.Dense) and is_own) or row.layer.constant:
            continue
        while row.position not in outputs:
            readers = analysis.rows_in(network.readers[row.position])
            if len(readers) == 1 and readers[0].layer.rearranges:
                [row] = readers
                continue
            are_used = all(network.readers[r.position] or r.position in outputs for r in readers)
            if are_used and _take_each_cell_once(readers, row.output):
                yield from (each.position for each in readers)
            break


def _take_each_cell_once(readers: Sequence[Row], shape: layers.Shape) -> bool:
    slices = [row.layer for row in readers if isinstance(row.layer, layers.Slice)]
    axes = {shape.position(each.axis) for each in slices}
    if len(slices) < len(readers) or len(axes) != 1:
        return False
    starts, stops = zip(*sorted(each.bounds(shape) for each in slices), strict=True)
    return (*starts, shape.axes[axes.pop()]) == (0, *stops)


def _sites(
    row: Row, owner: Row, is_shared: bool, analysis: Analysis, assumptions: Assumptions
) -> Iterator[LayerSite]:
    """Yield the site of the row's layer, and then that of its activation."""
    frame, function = row.one_frame, row.layer.activation
    common = owner, is_shared, analysis.network, assumptions
    tensors = function.parameters(row.output) if function and row.params else ()
    slopes = sum(prod(each.shape) for each in tensors)
    yield LayerSite(row, row.layer, frame.arriving, *common, row.params - slopes, row.least_macs)
    if function:
        yield LayerSite(row, function, [frame.output], *common, slopes, part=-1)


def _input(site: LayerSite, number: int, kept: int) -> OpView:
    row = site.row
    sizes = tuple(row.shape[at] for at in axis_order(row.output, kept))
    return _in_one_layout(Op(site, "input", [], row.size, (number, sizes)), row, kept)


def _in_one_layout(source: Op, row: Row, kept: int) -> OpView:
    order = axis_order(row.output, kept)
    return OpView(source, strides.row_major([row.shape[at] for at in order])).unpermuted(order)


def _has_no_order(row: Row, last: Op, unordered: set[int]) -> bool:
    """Return whether the row is a dense layer's units, with only cellwise ops since."""
    while last.site.row is row and last.treats_cells_alike:
        last = last.inputs[0].source
    if row.output.spatial:
        return False
    return is_order_free_dense(last) if last.site.row is row else row.node.inputs[0] in unordered
