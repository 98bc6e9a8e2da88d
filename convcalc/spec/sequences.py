"""Which layers work on (steps, features), whose features come last in every layout."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

from convcalc import layers

Row = TypeVar("Row", bound=Hashable)

ALONG_FEATURES = (layers.Softmax, layers.LayerNorm, layers.Concat)
"""Without an `axis`, these act on a sequence's features as they do on an image's channels."""
_KEEP_STEPS = (*ALONG_FEATURES, layers.Cellwise, layers.Dense, layers.Arithmetic, layers.Learned)


def sequences_among(rows: Iterable[tuple[Row, type[layers.Layer], Iterable[Row]]]) -> set[Row]:
    """Each row comes with its kind of layer and the rows that it reads."""
    found: set[Row] = set()
    for row, kind, inputs in rows:
        if (
            kind.reads_steps
            or kind is layers.Embedding
            or (not found.isdisjoint(inputs) and issubclass(kind, _KEEP_STEPS))
        ):
            found.add(row)
    return found
