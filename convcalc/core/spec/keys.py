"""Reading a mapping's keys into the fields of a KeySchema, whose `aliases` give other spellings."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import starmap
from typing import Any, TypeVar

from convcalc.core.layers.catalog import spelling_of
from convcalc.core.layers.key_schema import BadKeys, KeySchema
from convcalc.core.layers.values import BeyondLimit, normalized
from convcalc.core.spec.document import Fields, RepeatedKey, Text, is_null, span_of
from convcalc.core.spec.notations import LETTER
from convcalc.diagnostics import Diagnostic, Fix, Span, SpecError, refuse
from convcalc.wording import excerpt, listed, nearest

Schema = TypeVar("Schema", bound=KeySchema)

_HOW_TO_GIVE = {
    "kernel": "give the filter's size: `f=3` in words, or `kernel: 3` in a file",
    "filters": "give the number of filters: `conv 16` in words, or `filters: 16` in a file",
    "units": "give the number of units after the type, as in `fc 10`, or write `units: 10` in a file",
}


@dataclass(slots=True)
class Keys:
    """The keys of one mapping under their own names, with where each value stands."""

    owner: str
    """What messages call the mapping, such as "conv1" or "the spec"."""
    spellings: Mapping[str, str]
    span: Span | None
    values: dict[str, Any] = field(default_factory=dict)
    spans: dict[str, Span | None] = field(default_factory=dict)
    problems: list[Diagnostic] = field(default_factory=list)
    usual: Sequence[str] = ()
    """The keys to name when an unknown one resembles none."""

    def read(self, pairs: Iterable[tuple[str, Any]]) -> "Keys":
        typed_as: dict[str, str] = {}
        before = None
        for key, value in pairs:
            name = self.spellings.get(normalized(key))
            if value == "" and isinstance(before, str) and re.match(r"[-\d]", key):
                before = self._cut_at_comma(Text.at(f"{before},{key}", span_of(before)))
                continue
            if name is None:
                self._read_dotted(key, value)
            elif name in typed_as:
                message = f"{self.owner} is given `{name}` twice"
                if normalized(typed_as[name]) != normalized(key):
                    message += f", as `{typed_as[name]}` and as `{key}`"
                self.complain("repeated-key", message, span_of(key, value), "keep one of them")
            else:
                typed_as[name] = key
                self._store(name, key, value)
            before = value
        return self

    def override(self, pairs: Iterable[tuple[str, Any]]) -> None:
        for key, value in pairs:
            if name := self.spellings.get(normalized(key)):
                self._store(name, key, value)
            else:
                self._read_dotted(key, value, replaces=True)

    def _store(self, name: str, key: str, value: Any) -> None:
        if is_null(value):
            self.values.pop(name, None)
        else:
            self.values[name] = value
            self.spans[name] = span_of(value, key) if value != "" else span_of(key)

    def _read_dotted(self, key: str, value: Any, *, replaces: bool = False) -> None:
        """Read `expect.params` as `params` inside `expect`, and complain of any other key."""
        outer, _, inner = re.sub("(?i)^expect(?:ed)?_", "expect.", key).partition(".")
        name = self.spellings.get(normalized(outer), "")
        held = self.values.get(name, {})
        if not (inner and name in ("expect", "budget", "args") and isinstance(held, dict)):
            self._unknown(key, value)
            return
        fields = Fields.at(held, span_of(held, key))
        inner = Text.at(inner, span_of(key))
        if inner in fields and not replaces:
            self.complain("repeated-key", f"{self.owner} is given `{key}` twice", span_of(key))
        # Whoever reads the inner mapping knows its aliases, so it applies the setting.
        fields[Override.at(inner, inner.span) if replaces else inner] = value
        self.values[name] = fields

    def _cut_at_comma(self, whole: Text) -> Text:
        """Complain of a value that YAML cut at a comma, in place of the complaint on its start."""
        self.problems = [each for each in self.problems if each.span != whole.span]
        is_count = re.fullmatch(r"\d{1,3}(,\d{3})+", whole)
        rewrite = whole.replace(",", "") if is_count else f"[{whole.replace(',', ', ')}]"
        message = f"{{ }} cuts `{excerpt(whole)}` at its comma"
        advice = f"write {excerpt(rewrite, 80)}"
        self.complain("cut-at-comma", message, whole.span, advice, mistake="comma")
        return Text.at(whole[:100], whole.span)

    def _unknown(self, key: str, value: Any) -> None:
        span = span_of(key)
        if value == "" and (glued := re.fullmatch(r"(\w+)\s*[:=]\s*(.+)", key)):
            why = f"no colon and space follow `{glued[1]}`"
            message = f"`{excerpt(key)}` is read as one key, as {why}"
            advice = f"write `{glued[1]}: {excerpt(glued[2])}`"
            self.complain("yaml-syntax", message, span, advice, mistake="colon")
        else:
            close = nearest(normalized(key), list(self.spellings))
            advice = f"did you mean `{self.spellings[close]}`?" if close else self._usual_keys()
            if self.usual and not close and (layer := spelling_of(key)):
                advice = f"`{layer.type}` is a layer of its own: add it to `layers`"
            message = f"{self.owner} has no key `{excerpt(key)}`"
            self.complain("unknown-key", message, span, advice, mistake=key)

    def _usual_keys(self) -> str:
        keys = [f"`{name}`" for name in dict.fromkeys([*self.usual, *self.spellings.values()])]
        if self.usual:
            return f"its usual keys are {listed(keys[: len(self.usual)])}"
        return f"it takes {listed(keys, most=12) or 'none'}"

    def complain(
        self, code: str, message: str, span: Span | None, *advice: str, mistake: str = ""
    ) -> None:
        """Record an error. Those of one `mistake` are shown as one, however many layers make it."""
        fixes, facts = tuple(map(Fix, advice)), {"mistake": mistake} if mistake else {}
        self.problems.append(Diagnostic(code, message, span or self.span, fixes=fixes, facts=facts))

    def checked(self) -> "Keys":
        """Return these keys, or raise SpecError with their problems."""
        if self.problems:
            raise SpecError(*self.problems)
        return self

    def place(self, key: str | None) -> Span | None:
        return self.spans.get(key or "") or self.span

    def validate(self, schema: type[Schema], values: Mapping[str, Any] | None = None) -> Schema:
        """Return the schema with these values, or raise SpecError with each problem once."""
        try:
            made = schema.from_keys(self.values if values is None else values)
        except BadKeys as error:
            found = filter(None, starmap(self._problem, error.reasons.items()))
            raise SpecError(*self.problems, *found) from None
        self.checked()
        return made

    def _problem(self, key: str, reason: ValueError | None) -> Diagnostic | None:
        """Return the error for a refused or missing key, unless its cause is already reported."""
        # A misspelt key is the same mistake as the key that is then missing.
        if reason is None and not self.problems:
            advice = (Fix(_HOW_TO_GIVE[key]),) if key in _HOW_TO_GIVE else ()
            return Diagnostic("missing-key", f"{self.owner} needs `{key}`", self.span, fixes=advice)
        # A key that was not typed is a default taken from one that is reported.
        if key not in self.values or any(each.span == self.place(key) for each in self.problems):
            return None
        found = bad_value(f"`{key}` of {self.owner}", self.values[key], reason, self.place(key))
        return replace(found, facts={"field": key})


def bad_value(subject: str, value: Any, reason: object, span: Span | None) -> Diagnostic:
    """Return the error for a value that its reader refused."""
    code = "limit" if isinstance(reason, BeyondLimit) else "bad-value"
    parts = value[:8] if isinstance(value, list) else re.split("[x×]", excerpt(value))
    has_letter = any(isinstance(part, str) and re.fullmatch(LETTER, part) for part in parts)
    advice = Fix("letters work on the command line, in `table` and `explain`")
    return Diagnostic(code, f"{subject} {reason}", span, fixes=(advice,) if has_letter else ())


class Override(RepeatedKey):
    """A key that `--set` put into a nested mapping, where it replaces what was typed."""

    __slots__ = ()


class HashedKeys(dict[str, Any]):
    """A layer's keys, hashed by their text so that a cache can hold them."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(repr(self))


def require_mapping(value: Any, owner: str, span: Span | None = None) -> Mapping[str, Any]:
    if not isinstance(value, dict):
        message = f"{owner} must be a mapping of keys to values, not {excerpt(value)}"
        raise refuse("bad-value", message, span_of(value) or span)
    return value


def read_keys(
    value: Any, spellings: Mapping[str, str], owner: str, span: Span | None = None
) -> Keys:
    pairs = require_mapping(value, owner, span).items()
    keys = Keys(owner, spellings, span_of(value) or span)
    keys.read(pair for pair in pairs if not isinstance(pair[0], Override))
    keys.override(pair for pair in pairs if isinstance(pair[0], Override))
    return keys
