"""Where, upstream, the numbers in an error came from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis, Row
from convcalc.core.layers.facts import DENSE, INPUT
from convcalc.core.spec.network import Node, chain
from convcalc.diagnostics import Diagnostic
from convcalc.wording import counted, format_shape


def with_cause(analysis: Analysis, error: Diagnostic, position: int) -> Diagnostic:
    """Return the error of the layer at `position`, with notes on the layers that led to it."""
    nodes = analysis.network.nodes
    sources = analysis.rows_in(nodes[position].inputs)
    if len(sources) < max(len(nodes[position].inputs), 1) or nodes[position].problems:
        return error
    upstream = [*_upstream(analysis, position)]
    notes: list[str] = []
    match error.code:
        case "merge-mismatch":
            notes = [*_merge_causes(analysis, position, sources)]
        case "in-channels-mismatch" | "groups-mismatch":
            origin = _latest(upstream, lambda row: row.output.channels != row.arriving[0].channels)
            notes = [f"{_named(origin)} gives {counted(origin.output.channels, 'channel')}"]
        case "no-spatial-axes":
            origin = _latest(upstream, lambda row: bool(row.arriving[0].spatial))
            was = f"turned {origin.arriving[0]} into" if origin.arriving else "is"
            notes = [f"{_named(origin)} {was} a vector"]
        case "in-features-mismatch" if nodes[position].layer.frame_layer.reads_sequence:
            origin = _latest(upstream, lambda row: row.shape[-1] != row.arriving[0].axes[-1])
            notes = [f"{_named(origin)} gives {counted(origin.shape[-1], 'feature')} for each step"]
        case "in-features-mismatch":
            origin = _latest(upstream, lambda row: row.output != row.arriving[0])
            is_flatten = isinstance(origin.layer, layers.Reshaping)
            volume = origin.arriving[0] if is_flatten else origin.output
            if volume.spatial:
                how = "" if volume.size == error.facts["received"] else "the last axis of "
                error = replace(error, message=f"{error.message} ({how}{volume})")
                notes = [*_shrinking_notes(upstream)]
            else:
                notes = [f"{_named(origin)} gives {origin.size}"]
        case "kernel-too-large" | "empty-output" | "map-too-small":
            notes = [*_shrinking_notes(upstream)]
        case "reshape-mismatch" | "crop-mismatch":
            notes = [*_shrinking_notes(upstream)]
    return replace(error, notes=(*error.notes, *notes))


def lacks_flatten(analysis: Analysis, error: Diagnostic) -> bool:
    """Return whether the error is that of a dense layer which reads only the last axis of maps."""
    position = analysis.network.placed[str(error.layer)].rows[-1]
    if "received" not in error.facts or analysis.network.nodes[position].layer.family is not DENSE:
        return False
    upstream = [*_upstream(analysis, position)]
    volume = upstream[0].output
    # After a permute or a reshape, the last axis may well hold features.
    origin = _latest(upstream, lambda row: row.output.spatial != row.arriving[0].spatial)
    is_image = not origin.arriving and len(volume.spatial) > 1
    are_maps = volume.channels_first and (is_image or isinstance(origin.layer, layers.Spatial))
    declared, received = error.facts["declared"], error.facts["received"]
    return volume.size != received and (are_maps or volume.size == declared)


def _upstream(analysis: Analysis, position: int) -> Iterator[Row]:
    """Yield the layers before this one, nearest first, with the shapes of one frame."""
    nodes = analysis.network.nodes
    frame_axes = nodes[position].layer.per_frame
    for row in analysis.rows_in(chain(nodes, nodes[position].inputs[0])):
        joins_learned = not all(analysis.origins[source] for source in row.node.inputs)
        if row.layer.per_frame != frame_axes or joins_learned:
            frame = row.output.with_axes(row.shape[frame_axes:] or row.shape)
            yield replace(row, arriving=(), output=frame)
            return
        yield row.one_frame


def _quoted(row: Row) -> str:
    """Return the layer's name in quotes or, if that is a bare number, what errors call it."""
    return f"`{row.name}`" if row.title == row.name else row.title


def _named(row: Row) -> str:
    span = row.node.entry.keys.span
    has_line = span and span.line and span.source.is_file
    return f"{_quoted(row)} on line {span.line}" if span and has_line else _quoted(row)


def _latest(upstream: list[Row], changes: Callable[[Row], bool]) -> Row:
    return next(row for row in upstream if not row.arriving or changes(row))


def _changes_size(row: Row) -> bool:
    sizes = row.output.spatial
    return bool(row.arriving and sizes) and sizes != row.arriving[0].spatial


def _resize_note(row: Row) -> str:
    before, after = row.arriving[0].spatial, row.output.spatial
    verb = "reduced" if after < before else "enlarged"
    return f"{_named(row)} {verb} {format_shape(before) or 'a vector'} to {format_shape(after)}"


def _shrinking_notes(upstream: list[Row]) -> Iterator[str]:
    steps, start = [row for row in upstream if _changes_size(row)], upstream[-1].output
    origin = "the input" if upstream[-1].layer.family is INPUT else _quoted(upstream[-1])
    if not steps:
        if start.spatial:
            layout = "channels first" if start.channels_first else "channels last"
            channels = counted(start.channels, "channel")
            yield f"with {layout}, {origin} {start} is {format_shape(start.spatial)} with {channels}"
        return
    yield _resize_note(steps[0])
    if len(steps) > 1 and start.spatial:
        sizes = [start.spatial, *(row.output.spatial for row in reversed(steps))]
        written = [str(each[0]) if len(set(each)) == 1 else format_shape(each) for each in sizes]
        shown = written if len(written) <= 12 else [*written[:3], "…", *written[-8:]]
        yield f"from {origin}: {' → '.join(shown)}"


def _ancestors(nodes: Sequence[Node], position: int) -> set[int]:
    """Return `position` and every layer that feeds it."""
    found = {position}
    for at in range(position, 0, -1):
        if at in found:
            found.update(nodes[at].inputs)
    return found


def branch_layers(nodes: Sequence[Node], position: int) -> list[int]:
    """Return the layers between a merge and the fork where its branches part, nearest first."""
    sides = [_ancestors(nodes, source) for source in nodes[position].inputs[:8]]
    return sorted(set.union(*sides) - set.intersection(*sides), reverse=True)


def _merge_causes(analysis: Analysis, position: int, sources: list[Row]) -> Iterator[str]:
    between = analysis.rows_in(branch_layers(analysis.network.nodes, position))
    if len({row.output.spatial for row in sources}) > 1:
        spatial = (row for row in between if isinstance(row.layer, layers.Spatial))
        changes = list(filter(_changes_size, spatial))
        if rounded := next(_roundings(changes), None):
            yield rounded
        else:
            yield from map(_resize_note, changes[:2])
    for row in {row.output: row for row in sources[:8]}.values():
        yield f"{_named(row)} gives {row.output}"


def _roundings(changes: list[Row]) -> Iterator[str]:
    """Name the strides that did not divide their input, on a branch that later grows back."""
    if not any(row.output.spatial > row.arriving[0].spatial for row in changes):
        return
    for row in reversed(changes):
        for along, after in zip(row.layer.reach(*row.arriving)[0], row.shape, strict=True):
            if along and along.window and along.window_kind == "sliding":
                before, back = row.arriving[0].axes[along.axis], after * along.window.stride
                if before % along.window.stride:
                    way = "down" if back < before else "up"
                    yield f"{_named(row)} rounded {before} {way} to {after}, which comes back as {back}"
