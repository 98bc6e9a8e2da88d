"""Blocks and repeats written out as one list of named, wired layers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from convcalc.diagnostics import Span, SpecError, refuse
from convcalc.layers import Input, Merge
from convcalc.layers.fields import flag, folded
from convcalc.spec.blocks import EVERY_USE, Block, Passed, Scope, check_depth
from convcalc.spec.declarations import Wiring
from convcalc.spec.document import MOST_LAYERS, span_of
from convcalc.spec.entries import Entry, check_bare_pad, read_entry, unreadable
from convcalc.spec.keys import Keys
from convcalc.spec.overrides import Pairs
from convcalc.spec.short_forms import too_many_layers
from convcalc.spec.words import MAIN, Typed
from convcalc.wording import nearest, shown

WIRING_KEYS = frozenset(Wiring.spellings().values())
_MOST_MISTAKES = 100


@dataclass(frozen=True)
class Placed:
    """A layer, a block's use or a repeat, with the rows that it became."""

    name: str
    rows: range
    keys: Keys
    uses: tuple[Span, ...]
    typed: Typed
    block: Block | None


@dataclass(frozen=True)
class Use:
    """A block with the keys of one of its uses."""

    block: Block
    keys: Keys


class Expansion:
    def __init__(
        self,
        blocks: Mapping[str, Block],
        top: Scope,
        overrides: Mapping[str, Pairs],
        keeps_claims: bool,
    ) -> None:
        self.blocks = blocks
        self.top = top
        self.overrides = overrides
        self.keeps_claims = keeps_claims
        self.entries: list[Entry] = []
        self.placed: dict[str, Placed] = {}
        self.by_lower_case: dict[str, Placed] = {}
        self.overridden: set[str] = set()
        self.mistakes: dict[Span | None, Entry] = {}

    def expand(self, layers: list[Typed], scope: Scope) -> None:
        taken = {
            value
            for typed in layers
            for key, value in typed.pairs
            if isinstance(value, str) and folded(key) == "name"
        }
        counts: Counter[str] = Counter()
        previous = scope.input
        for typed in layers:
            subject = self._read(typed, scope)
            kind = subject.block.name if isinstance(subject, Use) else subject.spelling.type
            counts[kind] += 1
            number = counts[kind]
            while (
                default := f"{kind}{number}" if (kind, number) != ("input", 1) else kind
            ) in taken:
                number += 1
            keys = subject.keys
            name = keys.values.get("name", default)
            if "name" not in keys.values:
                taken.add(default)
            name = scope.prefix + (
                default if isinstance(name, list | dict) else str(name) or default
            )
            self._place(name, subject, typed, scope, previous)
            previous = (len(self.entries) - 1,)

    def _read(self, typed: Typed, scope: Scope) -> Entry | Use:
        try:
            if typed.problems:
                raise SpecError(*typed.problems)
            typed = typed._replace(type=scope.fill(typed.type))
            block = self.blocks.get(folded(typed.type)) if isinstance(typed.type, str) else None
            if block:
                first = next(iter(block.args.spellings), MAIN)
                pairs = [(key or first, value) for key, value in typed.pairs]
                keys = Keys(block.name, {**block.args.spellings, **EVERY_USE}, typed.span).read(
                    pairs
                )
            else:
                entry = read_entry(typed, list(self.blocks))
                keys = entry.keys
                if typed.in_words and self.entries:
                    check_bare_pad(entry, typed, self.entries[-1])
            if not self.keeps_claims:
                keys.values.pop("expect", None)
            filled = {
                key: scope.fill(value, passing=bool(block)) for key, value in keys.values.items()
            }
            keys.values = {key: value for key, value in filled.items() if value is not None}
        except SpecError as error:
            entry = unreadable(typed.span, error.diagnostics)
            entry.keys.values = {
                folded(key): value for key, value in typed.pairs if folded(key) == "name"
            }
            return entry
        return Use(block, keys) if block else entry

    def _place(
        self, name: str, subject: Entry | Use, typed: Typed, scope: Scope, previous: tuple[int, ...]
    ) -> None:
        if settings := self.overrides.get(name):
            self.overridden.add(name)
            subject = self._overridden(subject, settings, typed, scope)
        keys = subject.keys
        keys.owner = name
        start = len(self.entries)
        try:
            wiring = keys.validate(
                Wiring, {key: keys.values[key] for key in WIRING_KEYS & keys.values.keys()}
            )
            if name in self.placed:
                raise refuse(
                    "name-taken", f"two layers are named `{name}`", keys.place("name"), "rename one"
                )
            if "from" in keys.values:
                previous = self._sources(keys, scope)
            if wiring.repeat:
                self._repeat(name, subject, typed, scope, previous, wiring.repeat)
            elif isinstance(subject, Use):
                self._use(name, subject.block, keys, scope, previous)
            else:
                self._add(name, subject, scope, previous)
        except SpecError as error:
            if isinstance(error, _Stop) or any(
                found.code == "limit" for found in error.diagnostics
            ):
                raise
            self._add_broken(name, subject, scope, error)
        block = subject.block if isinstance(subject, Use) else None
        placed = Placed(name, range(start, len(self.entries)), keys, scope.uses, typed, block)
        self.placed.setdefault(name, placed)
        self.by_lower_case.setdefault(name.lower(), placed)

    def _overridden(
        self, subject: Entry | Use, settings: Pairs, typed: Typed, scope: Scope
    ) -> Entry | Use:
        retyping = ("type", "mode") if folded(str(typed.type)) == "pool" else ("type",)
        for key, value in settings:
            if folded(key) in retyping:
                kept = [pair for pair in typed.pairs if folded(pair[0]) != "mode"]
                change = (
                    {"type": value} if folded(key) == "type" else {"pairs": [*kept, (key, value)]}
                )
                subject = self._read(typed._replace(**change), scope)
        keys = subject.keys
        keys.override(pair for pair in settings if folded(pair[0]) not in retyping)
        if any(folded(key) == "name" for key, _ in settings):
            keys.complain("bad-value", "--set cannot rename a layer", keys.place("name"))
        return subject

    def _repeat(
        self,
        name: str,
        subject: Entry | Use,
        typed: Typed,
        scope: Scope,
        previous: tuple[int, ...],
        times: int,
    ) -> None:
        keys = subject.keys
        once = {
            key: value
            for key, value in keys.values.items()
            if key not in ("repeat", "from", "expect", "name")
        }
        start = len(self.entries)
        twin = self._shared(name, keys, scope) if "shares" in once else None
        for number in range(1, times + 1):
            own = replace(keys, values=dict(once), spans=dict(keys.spans), problems=[])
            if twin and f"{twin.name}.{number}" in self.placed:
                own.values["shares"] = self.top.fill(f"{twin.name}.{number}", passing=True)
            self._place(f"{name}.{number}", replace(subject, keys=own), typed, scope, previous)
            previous = (len(self.entries) - 1,)
            if number == 1 and start + (len(self.entries) - start) * times > MOST_LAYERS + 1:
                raise too_many_layers(keys.place("repeat"))

    def _use(
        self, name: str, block: Block, keys: Keys, scope: Scope, previous: tuple[int, ...]
    ) -> None:
        check_depth(scope.depth, keys.span)
        args = dict(self.top.args)
        for short, argument in block.args.spellings.items():
            if argument in keys.values:
                args[short] = keys.values[argument]
            elif argument in block.args.values:
                args[short] = self.top.fill(block.args.values[argument])
            else:
                raise refuse(
                    "missing-key",
                    f"{name} needs `{argument}`, an argument of block `{block.name}`",
                    keys.span,
                )
        try:
            frozen = scope.frozen or not flag(keys.values.get("trainable", True))
        except ValueError as error:
            raise refuse(
                "bad-value", f"`trainable` of {name} {error}", keys.place("trainable")
            ) from None
        twin = self._shared(name, keys, scope)
        uses = (keys.span, *scope.uses) if keys.span else scope.uses
        inner = Scope(
            f"{name}.",
            args,
            previous,
            uses,
            scope.depth + 1,
            frozen,
            f"{twin.name}." if twin else None,
        )
        self.expand(block.layers, inner)
        if "activation" in keys.values:
            last = self.entries[-1].keys
            if "activation" in last.values:
                message = f"{name} is given an activation, but its last layer has one"
                last.complain("repeated-key", message, keys.place("activation"))
            last.values["activation"] = keys.values["activation"]
            last.spans["activation"] = keys.place("activation")

    def _add(self, name: str, entry: Entry, scope: Scope, inputs: tuple[int, ...]) -> None:
        keys = entry.keys
        entry.inputs = inputs
        if entry.declaration is Input:
            entry.inputs = ()
            if scope.depth or "from" in keys.values:
                raise refuse(
                    "bad-wiring", "an input reads nothing, and stands outside blocks", keys.span
                )
        elif not inputs:
            message = "the spec has no input"
            raise _Stop(
                *refuse(
                    "missing-key", message, keys.span, "add a shape, as in `input: [32, 32, 3]`"
                ).diagnostics
            )
        elif issubclass(entry.declaration, Merge) != (len(inputs) > 1):
            raise self._wrong_count(name, entry, scope)
        if "like" in keys.values:
            entry.like = self._find(keys.values["like"], keys.place("like"), scope)[-1]
        if twin := self._shared(name, keys, scope):
            entry.shares = twin.rows[-1]
        if scope.frozen:
            keys.values["trainable"] = False
        self._append(name, entry, scope)

    def _wrong_count(self, name: str, entry: Entry, scope: Scope) -> SpecError:
        span = entry.keys.place("from")
        if len(entry.inputs) > 1:
            return refuse(
                "bad-wiring",
                f"{name} reads one layer, not {len(entry.inputs)}",
                span,
                "join them with `concat` or `add` first",
            )
        before = self.entries[-1].name.removeprefix(scope.prefix)
        other = shown(entry.keys.values.get("from", "OTHER")).strip("[]")
        return refuse(
            "bad-wiring",
            f"{name} joins two or more layers, but reads one",
            span,
            f"name them all, as in `from: [{before}, {other}]`",
        )

    def _add_broken(self, name: str, subject: Entry | Use, scope: Scope, error: SpecError) -> None:
        entry = subject if isinstance(subject, Entry) else unreadable(subject.keys.span, ())
        entry.keys.problems = list(error.diagnostics)
        entry.inputs = ()
        self._append(name, entry, scope)
        self.mistakes.setdefault(error.diagnostics[0].span, entry)
        if len(self.mistakes) >= _MOST_MISTAKES:
            raise _Stop(*(found for each in self.mistakes.values() for found in each.keys.problems))

    def _append(self, name: str, entry: Entry, scope: Scope) -> None:
        entry.name, entry.uses = name, scope.uses
        self.entries.append(entry)
        if len(self.entries) > MOST_LAYERS + 1:
            raise too_many_layers(entry.keys.span)

    def _sources(self, keys: Keys, scope: Scope) -> tuple[int, ...]:
        names, span = keys.values["from"], keys.place("from")
        if isinstance(names, str) and "," in names and scope.prefix + names not in self.placed:
            names = [part.strip(" ()") for part in names.split(",")]
        names = names if isinstance(names, list | tuple) else [names]
        if not names:
            raise refuse("bad-wiring", f"`from` of {keys.owner} names no layer", span)
        return tuple(row for name in names for row in self._find(name, span, scope))

    def _shared(self, name: str, keys: Keys, scope: Scope) -> Placed | None:
        if "shares" in keys.values:
            return self._placed(keys.values["shares"], keys.place("shares"), scope)
        if scope.shared_prefix is None:
            return None
        return self._placed(
            scope.shared_prefix + name.removeprefix(scope.prefix),
            scope.uses[0] if scope.uses else None,
            self.top,
        )

    def _find(self, name: Any, span: Span | None, scope: Scope) -> tuple[int, ...]:
        scope = name.scope if isinstance(name, Passed) else scope
        if scope.depth and name == "input":
            return scope.input
        return (self._placed(name, span, scope).rows[-1],)

    def _placed(self, name: Any, span: Span | None, scope: Scope) -> Placed:
        scope = name.scope if isinstance(name, Passed) else scope
        full = f"{scope.prefix}{name}"
        if full == "input1" and full not in self.placed:
            full = "input"
        if found := self.placed.get(full) or self.by_lower_case.get(full.lower()):
            return found
        outer = self.placed.get(full.partition(".")[0])
        if outer and self.entries[outer.rows[-1]].keys.problems:
            return outer  # the block that should hold it is already reported
        near = [
            other.removeprefix(scope.prefix)
            for other in self.placed
            if other.startswith(scope.prefix)
        ]
        close = nearest(str(name), near)
        advice = [f"did you mean `{close}`?"] if close else []
        if scope.depth and str(name) in self.placed:
            advice = ["a block sees only its own layers and `input`: pass the name as an argument"]
        message = f"no layer named `{shown(name)}` comes before this one"
        raise refuse("unknown-layer", message, span_of(name) or span, *advice)


class _Stop(SpecError):
    """Nothing more is worth expanding."""
