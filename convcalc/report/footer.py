"""What stands above and below the table: the title, and the totals in words."""

from collections import Counter
from collections.abc import Container, Iterator

from convcalc.checks.claims import NOUNS
from convcalc.engine.analysis import Analysis, Totals
from convcalc.layers.facts import POOL
from convcalc.spec.network import Network
from convcalc.wording import byte_size, counted, percent

Item = tuple[str, str, str]
"""A label, its text, and the text's style."""


def conventions(network: Network) -> str:
    return f"{network.convention} convention, {network.layout.replace('_', ' ')}"


def subtitle(network: Network) -> str:
    is_bundled = any(note.code == "bundled-spec" for note in network.document.notes)
    return conventions(network) + ", bundled spec" * is_bundled


def footer(analysis: Analysis, totals: Totals, shown: Container[str]) -> Iterator[Item]:
    """`shown` are the table's columns, each of which brings its total."""
    yield "Total", counted(totals.params, "parameter") + _split(analysis, totals), "bold"
    if totals.unused_params:
        yield (
            "",
            f"{totals.unused_params:,} of them are in no row, as the forward pass never uses them",
            "",
        )
    if totals.non_trainable or "trainable" in shown or "non_trainable" in shown:
        yield "", f"{totals.trainable:,} trainable, {totals.non_trainable:,} non-trainable", ""
    if "weights" in shown or "biases" in shown:
        yield (
            "",
            f"{counted(totals.weights, 'weight')}, {counted(totals.biases, 'bias', 'biases')}",
            "",
        )
    yield "Layers", _layer_counts(analysis, totals), ""
    if "macs" in shown:
        yield (
            "MACs",
            f"{totals.macs:,} multiply-accumulates per sample (FLOPs are about twice that)",
            "",
        )
    if "weight_bytes" in shown or "activation_bytes" in shown or analysis.batch > 1:
        dtype = analysis.network.header.dtype
        yield "Memory", f"{_bytes(totals.weight_bytes)} of {dtype} weights", ""
        yield (
            "",
            f"{_bytes(totals.peak_activation_bytes)} of activations at the peak, for a batch of {analysis.batch:,}",
            "",
        )
        yield "", "tensor bytes at inference; a GPU will report more", "dim"
    for number, budget in enumerate(analysis.network.budgets):
        used = getattr(totals, budget.figure)
        share = f" ({percent(used, budget.value)})" if budget.value else ""
        text = f"{used:,} of {budget.value:,} {NOUNS[budget.figure]}{share}"
        yield "" if number else "Budget", text, "red" if used > budget.value else ""
    codes = [error.code for error in analysis.errors]
    if claims := len(analysis.network.claims):
        wrong = "claim-mismatch" in codes
        yield (
            "Claims",
            "✗ not all hold" if wrong else f"✓ {counted(claims, 'claim holds', 'claims hold')}",
            "red" if wrong else "",
        )
    yield "Forward", *_forward(analysis, totals, disagrees="forward-mismatch" in codes)


def _bytes(count: int) -> str:
    return f"{count:,} bytes" + (f" ({byte_size(count)})" if count >= 1024 else "")


def _split(analysis: Analysis, totals: Totals) -> str:
    parts: Counter[str] = Counter()
    for row in analysis.rows:
        parts[row.layer.family.noun] += row.params
    shares = [
        f"{percent(count, totals.params)} in {kind}" for kind, count in parts.most_common() if count
    ]
    return ": " + ", ".join(shares) if len(shares) > 1 else ""


def _layer_counts(analysis: Analysis, totals: Totals) -> str:
    rows = analysis.rows
    pools = [row for row in rows if row.layer.family is POOL]
    text = f"{totals.weight_layers:,} with weights"
    if any(row.params and not row.is_weight_layer for row in rows):
        text = f"{totals.weight_layers:,} conv or dense"
    if not pools:
        return text
    before = [row for row in rows[: pools[0].position] if row.is_weight_layer]
    if before:
        text += f" ({before[-1].name} and {pools[0].name} are layer {len(before)})"
    return f"{text}, {totals.weight_layers + len(pools):,} counting the {'pool' if len(pools) == 1 else 'pools'}"


def _forward(analysis: Analysis, totals: Totals, *, disagrees: bool) -> tuple[str, str]:
    if disagrees:
        return "✗ NumPy disagrees with the formulas", "red"
    if analysis.forward == "off":
        return "not run" + (analysis.forward_note and f": {analysis.forward_note}"), "dim"
    on = (
        "on real values"
        if analysis.forward == "values"
        else "on an empty batch (shapes, not values)"
    )
    return f"✓ NumPy confirmed shapes, parameters and MACs, {on}", "green"
