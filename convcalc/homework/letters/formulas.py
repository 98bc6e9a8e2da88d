"""A network's figures as formulas, checked by the NumPy pass with numbers put in.

A `Formula` is a whole number that carries a SymPy expression through the layers' arithmetic. The
number stands in for it wherever a rule must decide, as in `max` or `size < 1`.
"""

import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any, NamedTuple

import sympy

from convcalc.core.checks.claims import check_budgets, check_claims, right_value, undecided_budget
from convcalc.core.checks.confirmation import DEFAULT_MAX_MEMORY, run_forward
from convcalc.core.engine.analysis import Analysis, Totals, compute
from convcalc.core.layers import Input
from convcalc.core.table.documents import table_json
from convcalc.core.table.view import FooterLine, TableView, expect_lines
from convcalc.diagnostics import Diagnostic, Fix, SpecError, refuse
from convcalc.homework.letters.substitution import Letters
from convcalc.homework.mark.verdicts import with_slips
from convcalc.wording import counted, listed

Expression = Any
_MOST_PARTS = 100
_USUAL_ORDER = "DHWLFC"


def _floor(top: Expression, bottom: Expression) -> Expression:
    """Return ⌊top/bottom⌋ in one form, so that equal formulas look alike and floors merge."""
    if (exact := sympy.factor_terms(top) / bottom).is_integer:
        return exact
    if sum(1 for _ in sympy.preorder_traversal(top)) > _MOST_PARTS:
        raise refuse("limit", "the formulas grow too long; use numbers for more of the sizes", None)
    constant, terms = top.as_coeff_add()
    whole = sum(term / bottom for term in terms if (term / bottom).is_integer)
    terms = [term for term in terms if not (term / bottom).is_integer]
    if bottom.is_Integer:
        whole, constant = whole + constant // bottom, constant % bottom
    rest = sympy.Add(constant, *terms)
    if terms and all(term.could_extract_minus_sign() for term in terms):
        return whole - _floor(-rest - 1, bottom) - 1
    for term in terms:
        if isinstance(term, sympy.floor):
            inner, divisor = term.args[0].as_numer_denom()
            return whole + _floor(inner + divisor * (rest - term), divisor * bottom)
    return whole + sympy.floor(rest / bottom)


def _operators(
    on_numbers: Callable[[int, int], int], on_formulas: Callable[[Any, Any], Any] | None = None
) -> tuple[Any, Any]:
    def forward(left: int, right: int) -> Any:
        if not (isinstance(left, int) and isinstance(right, int)):
            return NotImplemented
        result: Expression = (on_formulas or on_numbers)(_expression(left), _expression(right))
        if result.is_Integer:
            return int(result)
        return Formula(on_numbers(int(left), int(right)), result)

    return forward, lambda right, left: forward(left, right)


class Formula(int):
    """A size with letters. The layers' rules see a stand-in number, and `expression` follows it."""

    expression: Expression

    def __new__(cls, stand_in: int, expression: Expression) -> "Formula":
        made = super().__new__(cls, stand_in)
        made.expression = expression
        return made

    @classmethod
    def letter(cls, name: str, stand_in: int) -> "Formula":
        return cls(stand_in, sympy.Symbol(name, integer=True, positive=True))

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv, _floor)
    __mod__, __rmod__ = _operators(operator.mod, lambda a, b: a - b * _floor(a, b))

    def __neg__(self) -> int:
        return 0 - self  # type: ignore[no-any-return]

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __eq__(self, other: object) -> bool:
        """Compare by the stand-ins, except that a formula never equals a plain number."""
        return isinstance(other, Formula) and int(self) == int(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((int(self),))

    def __format__(self, _: str) -> str:
        return _format(_factored(self.expression))

    def __str__(self) -> str:
        """Return the formula in brackets if it is a sum, so that it can be a factor."""
        return _bracketed(_factored(self.expression))

    @property
    def for_sympy(self) -> str:
        """Return text that SymPy parses. It reserves letters such as N, so those are spelled out."""
        taken = [each for each in self.expression.free_symbols if hasattr(sympy, each.name)]
        spelled = {each: sympy.Symbol(f"Symbol('{each.name}')") for each in taken}
        return str(_factored(self.expression).xreplace(spelled))


def _expression(number: int) -> Expression:
    return number.expression if isinstance(number, Formula) else sympy.Integer(int(number))


def evaluator(numbers: dict[str, int]) -> Callable[[Any], Any]:
    """Return a function that puts `numbers` in for the letters of a formula or a tuple."""
    given = {Formula.letter(name, 0).expression: sympy.Integer(n) for name, n in numbers.items()}

    @cache
    def value_of(expression: Expression) -> int:
        return int(expression.xreplace(given))

    def evaluate(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(evaluate, value))
        return value_of(value.expression) if isinstance(value, Formula) else value

    return evaluate


@lru_cache(maxsize=4096)
def _factored(expression: Expression) -> Expression:
    return sympy.factor_terms(expression, clear=False)


def _bracketed(expression: Expression) -> str:
    text = _format(expression)
    return f"({text})" if expression.is_Add else text


def _factor_order(factor: Expression) -> tuple[bool, int, str]:
    """Sort brackets before letters, as in (9C + 1)K, and letters in the order of a shape."""
    first = min((_USUAL_ORDER.find(each.name[0]) % 9 for each in factor.free_symbols), default=0)
    return factor.as_base_exp()[0].is_Symbol, first, str(factor)


def _format(expression: Expression) -> str:
    """Return the expression as it is written on a blackboard."""
    if expression.is_Add:
        terms = sorted(
            expression.as_ordered_terms(),
            key=lambda term: (term.could_extract_minus_sign(), term.is_number, not term.is_Symbol),
        )
        return " + ".join(map(_format, terms)).replace("+ −", "− ")
    if expression.could_extract_minus_sign() and expression.as_coeff_Mul()[0] < 0:
        return f"−{_bracketed(-expression)}"
    if expression.is_Mul:
        count, factors = expression.as_coeff_mul()
        joint = "·" if any(len(each.name) > 1 for each in expression.free_symbols) else ""
        texts = [*map(_bracketed, sorted(factors, key=_factor_order))]
        return joint.join(texts if count == 1 else [f"{count}", *texts])
    if expression.is_Pow:
        power = {2: "²", 3: "³"}.get(expression.exp, f"^{expression.exp} ")
        return _bracketed(expression.base) + power
    if isinstance(expression, sympy.floor):
        top, bottom = expression.args[0].as_numer_denom()
        under = f"({_format(bottom)})" if bottom.is_Mul else _bracketed(bottom)
        if bottom.is_Integer and top.as_coeff_Add()[0] == bottom - 1:
            return f"⌈{_bracketed(top - bottom + 1)}/{under}⌉"
        return f"⌊{_bracketed(top)}/{under}⌋"
    return str(expression)


_MOST_LETTERS = 26
_MOST_LAYERS = 2_000

# Keys that take small numbers, from the smallest up: a pool's padding is at most half its kernel.
_SMALL_KEYS = ("output_padding", "padding", "amount", "groups", "heads", "stride", "dilation")
_FIGURES = ("shape", "params", "biases", "trainable", "macs", "weight_bytes")
_REMAINDERS = 8

Assignment = dict[str, int]


class LetterAnalysis(NamedTuple):
    analysis: Analysis
    confirmed: list[Assignment]
    """The numbers on which NumPy agreed with every formula."""
    unfit: list[Assignment]
    """The numbers for which the network cannot be built."""


def _trials(letters: Letters) -> Iterator[Assignment]:
    """Yield the stand-ins, other numbers that divide well, and some with every remainder."""
    given = letters.keys.items()
    lower = dict.fromkeys(letter for key in _SMALL_KEYS for letter, keys in given if key in keys)
    kernels = [letter for letter, keys in given if "kernel" in keys and letter not in lower]
    small = [*lower, *kernels]
    sizes = [letter for letter in letters.keys if letter not in small]

    def windows(more: int) -> Assignment:
        """Return a different number for each letter, with kernels above strides and paddings."""
        lift = len(lower) + 1 + 2 * (more % 2)
        return {
            letter: at + 2 + (lift + more % 3 if letter in kernels else more % 2)
            for at, letter in enumerate(small)
        }

    # No sum or small multiple of one stand-in is another.
    yield windows(0) | {letter: 960 * (2 * (at + 2) ** 2 + 5) for at, letter in enumerate(sizes)}
    yield windows(0) | {letter: 96 * (at + 2) for at, letter in enumerate(sizes)}
    for more in range(1, _REMAINDERS + 1):
        yield windows(more) | {letter: 224 + 11 * at + more for at, letter in enumerate(sizes)}


def analyze_letters(letters: Letters, *, forward: bool = True) -> LetterAnalysis:
    if len(letters.keys) > _MOST_LETTERS:
        raise refuse("limit", f"a network may have {_MOST_LETTERS} letters", None)
    if any("repeat" in keys for keys in letters.keys.values()):
        raise refuse("no-formula", "`repeat` needs a number, as each copy is a row", None)
    trials = list(_trials(letters))
    network = letters.network({name: Formula.letter(name, n) for name, n in trials[0].items()})
    if len(network.nodes) > _MOST_LAYERS:
        raise refuse("limit", f"a network with letters may have {_MOST_LAYERS:,} layers", None)
    result = LetterAnalysis(compute(network), [], [])
    _check_layout(result.analysis)
    result.analysis.diagnostics = list(map(_with_typed_fixes, result.analysis.diagnostics))
    wrong: dict[object, Diagnostic] = {}
    # Of a broken network, the rows before the break are still held to the engine's numbers.
    for numbers in trials:
        trial = compute(letters.network(numbers))
        run_forward(trial, "shapes" if forward else "off", DEFAULT_MAX_MEMORY, None)
        if trial.errors and not trial.is_broken:
            raise SpecError(*trial.errors)
        if trial.is_broken and not result.analysis.is_broken:
            result.unfit.append(numbers)
            continue
        _check_formulas(result.analysis, trial, numbers)
        if trial.forward != "off":
            result.confirmed.append(numbers)
            result.analysis.forward = trial.forward
        result.analysis.forward_note = trial.forward_note
        # A claim must hold for every set of numbers. Later sets are smaller, so they are quoted.
        for found in *with_slips(trial, check_claims(trial)), *check_budgets(trial):
            wrong[found.span, found.layer] = _naming_the_numbers(found, numbers)
    for budget in network.budgets if result.analysis.totals else ():
        if isinstance(used := right_value(result.analysis, budget), Formula):
            why = f"it has {used:,}, which needs numbers for its letters"
            wrong[budget.span, None] = undecided_budget(budget, why)
    result.analysis.diagnostics += [*network.document.notes, *wrong.values()]
    return result


def format_assignment(numbers: Assignment) -> str:
    return ", ".join(f"{letter}={number}" for letter, number in numbers.items())


def _naming_the_numbers(found: Diagnostic, numbers: Assignment) -> Diagnostic:
    if found.code != "claim-mismatch":
        return found
    return replace(found, message=f"for {format_assignment(numbers)}, {found.message}")


def _check_layout(analysis: Analysis) -> None:
    """Refuse an input such as CxHxW whose letters put the channels at the other end."""
    for row in analysis.rows:
        if not isinstance(row.layer, Input) or len(row.shape) < 3:
            continue
        shape, layout = row.output, analysis.network.layout
        *sides, end = row.shape[:: 1 if shape.channels_first else -1]
        if f"{shape.channels}"[0] in "HW" and (f"{end}"[0] == "C" or end <= 4):
            meant = shape.with_spatial(sides[:: 1 if shape.channels_first else -1], end)
            fix = Fix(f"give it {end} channels", {"input": _as_typed(meant.axes)})
            message = f"under {layout}, {shape} has {shape.channels} channels"
            raise SpecError(row.node.diagnostic("ambiguous-input", message, "shape", fixes=(fix,)))


def _as_typed(value: object) -> object:
    return "x".join(map(str, value)) if isinstance(value, list | tuple) else value


def _with_typed_fixes(found: Diagnostic) -> Diagnostic:
    """Write the fixes' formulas as text, since JSON would show their stand-ins."""
    fixes = (
        replace(fix, set=fix.set and {key: _as_typed(value) for key, value in fix.set.items()})
        for fix in found.fixes
    )
    return replace(found, fixes=tuple(fixes))


def _check_formulas(analysis: Analysis, trial: Analysis, numbers: Assignment) -> None:
    evaluate = evaluator(numbers)
    for row in analysis.rows:
        if not (other := trial.by_position.get(row.position)):
            return
        if any(evaluate(getattr(row, each)) != getattr(other, each) for each in _FIGURES):
            letters = listed(numbers)
            message = f"no single formula gives the figures of {row.name} for every {letters}"
            fix = Fix("use numbers for its sizes")
            raise SpecError(row.node.diagnostic("no-formula", message, fixes=(fix,)))
        # These are found by listing cells, which a letter does not always survive.
        for figure in "receptive_fields", "jumps":
            own, right = getattr(analysis, figure), getattr(trial, figure)
            if evaluate(own[row.position]) != right[row.position]:
                own[row.position] = None


@dataclass(kw_only=True)
class FormulaView(TableView):
    lettered: LetterAnalysis
    has_formulas = True

    def footer(self, totals: Totals) -> Iterator[FooterLine]:
        """Yield the lines that hold for any numbers, which shares and memory do not."""
        yield "Total", f"{totals.params:,} parameters", "bold"
        if totals.macs and {"macs", "flops"} & {column.key for column in self.columns}:
            yield "MACs", f"{totals.macs:,}", ""
            yield "FLOPs", f"{2 * totals.macs:,} (2 × MACs)", ""
        if unfit := self.lettered.unfit:
            example = format_assignment(unfit[0])
            yield "Fits", f"only some numbers: the network cannot be built for {example}", "amber"
        yield from expect_lines(self.analysis)
        if confirmed := self.lettered.confirmed:
            example = format_assignment(min(confirmed, key=lambda numbers: sum(numbers.values())))
            sets = f"{counted(len(confirmed), 'set')} of numbers, such as {example}"
            yield "Forward", f"✓ NumPy confirmed the formulas on {sets}", "green"
        else:
            reason = self.analysis.forward_note
            yield "Forward", f"not run: {reason}" if reason else "not run", "dim"


def formulas_json(view: TableView) -> Any:
    """Return the table's JSON with each formula as text that SymPy parses."""
    data = table_json(view)
    if data["totals"]:  # which layer is the peak depends on the numbers
        data["totals"]["peak_activation_bytes"] = None
    return _as_text(data)


def _as_text(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _as_text(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return list(map(_as_text, data))
    return data.for_sympy if isinstance(data, Formula) else data
