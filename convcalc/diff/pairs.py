"""Reading what is to be compared: two sources, or the specs of two folders, paired by path."""

import filecmp
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from convcalc import output
from convcalc.api import analyze
from convcalc.core.engine.analysis import Analysis, Totals, compute
from convcalc.core.spec.inputs import OneSample, named_axes
from convcalc.diagnostics import Diagnostic, SpecError, UsageError, in_file
from convcalc.diff.comparison import Comparison, compare
from convcalc.diff.strides import axis_order, kept_by_inputs
from convcalc.importers.formats import runs_code
from convcalc.sources import Overrides, read_source

# Of two sources, the earlier kind is likelier to state its input.
_FILE, _KERAS, _PYTORCH = range(3)
# By the number of axes, with the channels.
_SPATIAL_AXES = {2: ("length",), 3: ("height", "width"), 4: ("depth", "height", "width")}


def _source_kind(source: str) -> int:
    if not runs_code(source):
        return _FILE
    from convcalc.importers.scripts.session import Script

    return _KERAS if Script(source).is_keras else _PYTORCH


def read_pair(before: str, after: str, overrides: Overrides, *, bundled: bool) -> list[Analysis]:
    """Read two working networks. Code that states no input takes the other side's."""

    def read(source: str, given: Overrides) -> Analysis:
        return analyze(read_source(source, given, bundled=bundled), forward="off").checked()

    if _source_kind(before) == _source_kind(after):
        return [read(before, overrides), read(after, overrides)]
    spec, code = sorted([before, after], key=_source_kind)
    # The two may differ in layout, so the axes of --input go by name where that is clear.
    args = {} if _source_kind(spec) == _FILE else overrides.args
    found = {spec: read(spec, replace(overrides, input=named_axes(overrides.input), args=args))}
    is_keras, overrides = _source_kind(code) == _KERAS, replace(overrides, settings=())
    if is_keras and overrides.input is None:
        with suppress(UsageError):  # unless its sizes are open, a Keras model has its own input
            found[code] = read(code, overrides)
    if code not in found:
        shapes = input_for_code(found[spec], channels_first=not is_keras)
        found[code] = read(code, replace(overrides, input=shapes))
    return [found[before], found[after]]


def input_for_code(analysis: Analysis, *, channels_first: bool = True) -> object:
    """Return a network's inputs as a model takes them, with names for axes that could be misread."""
    shapes: list[object] = []
    for at, kept in kept_by_inputs(analysis).items():
        shape = analysis.rows[at].output
        order = axis_order(shape, kept, channels_first=channels_first)
        sizes, spatial = [shape.axes[axis] for axis in order], _SPATIAL_AXES.get(len(order), ())
        names = ("channels", *spatial) if channels_first else (*spatial, "channels")
        shapes.append(dict(zip(names, sizes, strict=True)) if spatial else OneSample(sizes))
    return shapes if shapes[1:] else shapes[0]


class SpecChange(NamedTuple):
    path: str
    status: Literal["same", "changed", "added", "removed", "mended", "broken"]
    before: Totals | None
    after: Totals | None
    comparison: Comparison | None = None
    """It is set if there is something to report: a difference, or an exception that applied."""
    errors: Sequence[Diagnostic] = ()
    """The errors of the new version."""


def compare_folders(
    folders: Sequence[str], exclude: list[str], overrides: Overrides
) -> Iterator[SpecChange]:
    from convcalc.ci.discovery import Target, find_targets

    def read(target: Target | None) -> Analysis | list[Diagnostic] | None:
        """Return the spec's analysis, or its errors, or None if the folder has no such spec."""
        if not target:
            return None
        try:
            network = target.read(overrides, bundled=False)
            return compute(network).checked() if network else None
        except SpecError as error:
            return in_file(target.name, error.diagnostics)

    old, new = (
        {Path(each.name).relative_to(top).as_posix(): each for each in find_targets([top], exclude)}
        for top in folders
    )
    paths = sorted(old.keys() | new.keys())
    for path in output.tracked(paths, "Comparing", len(paths), wanted=len(paths) > 20):
        after = read(new.get(path))
        is_copy = False  # most specs of a pull request are, and need no second reading
        with suppress(KeyError, OSError):
            is_copy = filecmp.cmp(old[path].name, new[path].name, shallow=False)
        before = after if is_copy and isinstance(after, Analysis) else read(old.get(path))
        totals = getattr(before, "totals", None), getattr(after, "totals", None)
        if isinstance(after, list):
            yield SpecChange(path, "broken", *totals, errors=after)
        elif not after:
            yield from [SpecChange(path, "removed", *totals)] if before else ()
        elif not isinstance(before, Analysis):
            yield SpecChange(path, "mended" if before else "added", *totals)
        elif before is after:
            yield SpecChange(path, "same", *totals)
        else:
            found = compare(before, after)
            shown = found if found.exceptions or not found.is_same else None
            yield SpecChange(path, "same" if found.is_same else "changed", *totals, shown)
