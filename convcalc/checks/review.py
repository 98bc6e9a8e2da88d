"""Every check, run over the engine's figures."""

from collections.abc import Iterable
from dataclasses import replace

from convcalc.checks.claims import check_budgets, check_claims
from convcalc.checks.confirmation import DEFAULT_MAX_MEMORY, Mode, Progress, run_forward
from convcalc.checks.lints import lint
from convcalc.diagnostics import Diagnostic
from convcalc.engine.analysis import Analysis, compute
from convcalc.spec.network import Network


def review(
    network: Network,
    forward: Mode = "auto",
    batch: int = 1,
    max_memory: int = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> Analysis:
    analysis = compute(network, batch)
    run_forward(analysis, forward, max_memory, progress)
    found = [
        *network.document.notes,
        *analysis.diagnostics,
        *check_claims(analysis),
        *check_budgets(analysis),
        *lint(analysis),
    ]
    analysis.diagnostics = once_each(
        each for each in found if each.code not in network.header.ignore
    )
    return analysis


def once_each(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """A mistake in a block is one mistake however often the block is used."""
    groups: dict[object, list[Diagnostic]] = {}
    for found in diagnostics:
        has_place = found.span is not None and found.span.line and found.layer
        sameness = (
            (found.code, found.span, found.label or found.message.replace(found.layer or "", "", 1))
            if has_place
            else id(found)
        )
        groups.setdefault(sameness, []).append(found)
    return [
        replace(
            first,
            notes=(
                *first.notes,
                f"the same goes for {len(twins):,} more from this line, up to `{twins[-1].layer}`",
            ),
            facts={**first.facts, "twins": [twin.layer for twin in twins]},
        )
        if twins
        else first
        for first, *twins in groups.values()
    ]
