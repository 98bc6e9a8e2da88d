"""The library's public face."""

import os
from collections.abc import Mapping
from typing import Any

from convcalc.checks.confirmation import DEFAULT_MAX_MEMORY, Mode, Progress
from convcalc.checks.review import review
from convcalc.diagnostics import Source
from convcalc.engine.analysis import Analysis
from convcalc.sources import Changes, read_source
from convcalc.spec.document import Document
from convcalc.spec.network import Network


def load(
    source: str | os.PathLike[str] | Mapping[str, Any],
    *,
    input: Any = None,
    set: Mapping[str, Any] | None = None,
    args: Mapping[str, Any] | None = None,
) -> Network:
    """Reads any SOURCE that the commands take, or a spec as a mapping.

    `input`, `set` and `args` are the options `--input`, `--set` and `--arg`. Raises SpecError when
    the source gives no network, and UsageError for a missing file or package. Mistakes in single
    layers do not raise: `analyze` reports them, with the rows that could be computed.
    """
    changes = Changes(input, [*(set or {}).items()], args or {})
    if isinstance(source, Mapping):
        return changes.applied(Document(source, Source("<mapping>", is_file=False)))
    return read_source(os.fspath(source), changes)


def analyze(
    network: Network,
    *,
    forward: Mode = "auto",
    batch: int = 1,
    max_memory: int = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> Analysis:
    """Every figure of `network`, and every finding, with causes and tried fixes."""
    analysis = review(network, forward, batch, max_memory, progress)
    if analysis.is_broken:
        from convcalc.solver.fixes import diagnose

        diagnose(analysis)
    return analysis
