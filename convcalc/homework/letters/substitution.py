"""The letters on a command line, and the same network with something else in their place."""

import ast
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from convcalc.core.spec.build import build
from convcalc.core.spec.document import Fields, Items, RawLayer, Text, span_of
from convcalc.core.spec.network import Network
from convcalc.core.spec.notations import LETTER
from convcalc.diagnostics import Span, SpecError, missing_extra
from convcalc.pasted.snippet import Snippet, as_typed

if TYPE_CHECKING:
    from convcalc.homework.letters.formulas import LetterAnalysis

_MULTIPLE = re.compile(rf"([1-9]\d{{0,5}})?({LETTER})")
_BETWEEN_SIZES = re.compile(r"\s*(?:[×*,]|x(?=[A-Z\d]))\s*")
_OF_EACH_AXIS = ("shape", "receptive_field", "jump")
_AS_PYTHON = {"·": "*", "^": "**", "²": "**2", "³": "**3"}
_AS_PYTHON |= {"⌊": "((", "⌋": ")//1)", "⌈": "(-(-(", "⌉": ")//1))"}
_LONGEST_FORMULA = 200


def read_letters(network: Network, *, forward: bool = True) -> "LetterAnalysis | None":
    """Return the figures as formulas, or None, without loading SymPy, if there is no letter."""
    letters = Letters(network)
    if not letters.keys:
        return None
    if not find_spec("sympy"):
        raise missing_extra("letters", "a size that is a letter")
    from convcalc.homework.letters.formulas import analyze_letters

    return analyze_letters(letters, forward=forward)


class Letters:
    """A network's letters. The parser finds each a bad value, unlike a name such as `from=A`."""

    def __init__(self, network: Network) -> None:
        self.document = network.document
        self._keys_at: dict[Span, str] = {
            found.span: found.facts.get("field", "shape")
            for node in network.nodes
            for found in node.problems
            if found.code == "bad-value" and found.span and not found.span.source.is_file
        }
        self._figures_at: dict[Span, str] = {
            found.span: found.facts.get("field", "")
            for found in network.unreadable_claims
            if found.span and not found.span.source.is_file
        }
        self.keys: dict[str, set[str]] = {}
        """For each letter, in the order typed, the keys that it is given to."""
        self._substituted((self.document.root, self.document.settings) if self._keys_at else (), {})

    def network(self, numbers: Mapping[str, int]) -> Network:
        root, settings = self.document.root, self._substituted(self.document.settings, numbers)
        if not self.document.source.is_file:
            root = self._substituted(root, numbers)
        return build(replace(self.document, root=root, settings=settings))

    def _substituted(self, value: Any, numbers: Mapping[str, int]) -> Any:
        if isinstance(value, RawLayer):
            return value._replace(pairs=self._substituted(value.pairs, numbers))
        if isinstance(value, dict):
            fields = {key: self._substituted(each, numbers) for key, each in value.items()}
            return Fields.at(fields, span_of(value))
        if isinstance(value, list | tuple):
            parts = [self._substituted(each, numbers) for each in value]
            return Items.at(parts, span_of(value)) if isinstance(value, list) else tuple(parts)
        if not (isinstance(value, Text) and value.span):
            return value
        if value.span in self._figures_at and numbers:
            return _evaluated(value, self._figures_at[value.span], numbers)
        if value.span not in self._keys_at:
            # To the parser `2K` is two thousand, but not where K is a letter.
            is_count = value[:1].isdigit() and not value.span.source.is_file
            return _number(value, numbers) if is_count else value
        words = _BETWEEN_SIZES.split(value.strip("()"))
        if not (multiples := list(filter(None, map(_MULTIPLE.fullmatch, words)))):
            return value
        for found in multiples:
            self.keys.setdefault(found[2], set()).add(self._keys_at[value.span])
        parts = [_number(word, numbers) for word in words]
        return Items.at(parts, value.span) if len(parts) > 1 else parts[0]


def _evaluated(formula: Text, figure: str, numbers: Mapping[str, int]) -> Any:
    """Return the value of a claim such as (9C + 1)K for `numbers`. Other text stays as it is."""
    letters = "|".join(sorted(numbers, key=len, reverse=True))
    text = re.sub(letters, lambda found: f"({int(numbers[found[0]])})", formula)
    text = re.sub("[x×]", "," if figure in _OF_EACH_AXIS else "*", text)
    text = re.sub(r"(?<=[)\d])(?=\()|(?<=\))(?=\d)", "*", text.translate(str.maketrans(_AS_PYTHON)))
    if len(formula) <= _LONGEST_FORMULA and re.search(letters, formula):
        with suppress(SpecError):
            code = Snippet([text], [formula.span])
            match code.parse():
                case [ast.Expr(value=expression)]:
                    return as_typed(code.value(expression), formula.span)
    return formula


def _number(word: str, numbers: Mapping[str, int]) -> int | str:
    """Return what `K` or `2K` stands for. Any other word stays as it is."""
    found = _MULTIPLE.fullmatch(word)
    return int(found[1] or 1) * numbers[found[2]] if found and found[2] in numbers else word
