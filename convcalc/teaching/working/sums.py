"""A sum as it is written out."""

from collections.abc import Iterable
from typing import NamedTuple


class Sum(NamedTuple):
    """`result` always comes from the engine, so a test can hold `numbers` to it."""

    label: str
    formula: str
    numbers: str
    result: int

    def __str__(self) -> str:
        return f"{self.numbers} = {self.result:,}"


Working = Sum | str
AXIS_NAMES = {1: ["length"], 2: ["height", "width"], 3: ["depth", "height", "width"]}
AXIS_LETTERS = {1: "L", 2: "HW", 3: "DHW"}


def times(factors: Iterable[int]) -> str:
    return "·".join(f"{factor:,}" for factor in factors) or "1"
