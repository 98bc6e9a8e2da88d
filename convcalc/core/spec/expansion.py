"""Blocks and repeats, written out as one list of named and wired layers."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from convcalc.core.layers import Input, Layer
from convcalc.core.layers.catalog import Spelling
from convcalc.core.layers.values import flag, normalized
from convcalc.core.spec import entries
from convcalc.core.spec.blocks import EVERY_USE, PassedArgument, Scope, check_depth
from convcalc.core.spec.declarations import WIRING_KEYS, Wiring
from convcalc.core.spec.document import MOST_LAYERS, POSITIONAL, Document, Fields, RawLayer, span_of
from convcalc.core.spec.entries import Block, Entry, read_entry
from convcalc.core.spec.keys import HashedKeys, Keys
from convcalc.core.spec.network import Context, PlacedItem
from convcalc.core.spec.nodes import imported_entry
from convcalc.core.spec.notations import too_many_layers
from convcalc.core.spec.overrides import Pairs
from convcalc.diagnostics import Diagnostic, Span, SpecError, refuse
from convcalc.wording import excerpt, nearest


class Namer:
    """Names the layers of one list. Named layers count too, so naming one renames no other."""

    def __init__(self, layers: list[RawLayer]) -> None:
        names = (value for raw in layers for key, value in raw.pairs if normalized(key) == "name")
        self.taken = {name for name in names if isinstance(name, str)}
        self.counts: Counter[str] = Counter()

    def name(self, kind: str, given: Any) -> str:
        self.counts[kind] += 1
        if given is not None and given != "" and not isinstance(given, list | dict):
            return str(given)
        number = self.counts[kind]
        name = "input" if (kind, number) == ("input", 1) else f"{kind}{number}"
        while name in self.taken:
            number += 1
            name = f"{kind}{number}"
        self.taken.add(name)
        return name


class NameIndex:
    """The items that have been placed so far, which later layers may name."""

    def __init__(self) -> None:
        self.placed: dict[str, PlacedItem] = {}
        self._by_lower_case: dict[str, PlacedItem] = {}

    def add(self, placed: PlacedItem) -> None:
        self.placed.setdefault(placed.name, placed)
        self._by_lower_case.setdefault(placed.name.lower(), placed)

    def sources(self, keys: Keys, scope: Scope, key: str = "from") -> tuple[int, ...]:
        """Return the rows that `from`, or another `key`, names."""
        names, span = keys.values[key], keys.place(key)
        if isinstance(names, str) and "," in names and scope.prefix + names not in self.placed:
            names = [part.strip(" ()") for part in names.split(",")]
        names = names if isinstance(names, (list, tuple)) else [names]
        if not names:
            raise refuse("bad-wiring", f"`{key}` of {keys.owner} names no layer", span)
        return tuple([row for name in names for row in self.rows(name, span, scope)])

    def rows(self, name: Any, span: Span | None, scope: Scope) -> tuple[int, ...]:
        """Return the row that a name means. Only a block's `input` can be several rows."""
        scope = name.scope if isinstance(name, PassedArgument) else scope
        if scope.depth and name == "input":
            return scope.input
        return (self.find(name, span, scope).rows[-1],)

    def find(self, name: Any, span: Span | None, scope: Scope) -> PlacedItem:
        scope = name.scope if isinstance(name, PassedArgument) else scope
        full = f"{scope.prefix}{name}"
        if full == "input1" and full not in self.placed:
            full = "input"
        if found := self.placed.get(full) or self._by_lower_case.get(full.lower()):
            return found
        if (outer := self.placed.get(full.partition(".")[0])) and outer.keys.problems:
            return outer  # the block that should hold it is already reported
        visible = (each for each in self.placed if each.startswith(scope.prefix))
        close = nearest(str(name), [each.removeprefix(scope.prefix) for each in visible])
        advice = [f"did you mean `{close}`?"] if close else []
        if scope.depth and str(name) in self.placed:
            advice = ["a block sees only its own layers and `input`: pass the name as an argument"]
        message = f"no layer named `{excerpt(name)}` comes before this one"
        raise refuse("unknown-layer", message, span_of(name) or span, *advice)


def _unreadable(span: Span | None, error: SpecError) -> Entry:
    keys = Keys("the layer", {}, span, problems=list(error.diagnostics))
    return Entry(Spelling("layer"), Layer, keys, RawLayer(None, [], span))


def _arguments(block: Block, keys: Keys, top: Scope) -> dict[str, object]:
    """Return a block's arguments: the use's values, the block's defaults, and the spec's own."""
    args = dict(top.args)
    for short, name in block.args.spellings.items():
        if name in keys.values:
            args[short] = keys.values[name]
        elif name in block.args.values:
            args[short] = top.fill(block.args.values[name])
        else:
            message = f"{keys.owner} needs `{name}`, an argument of block `{block.name}`"
            raise refuse("missing-key", message, keys.span)
    return args


def no_input(span: Span | None, first: RawLayer) -> SpecError:
    """Return the error for a spec without an input. `first` is the layer that would read it."""
    if first.framework:
        shape = "3x32x32" if first.framework == "pytorch" else "32x32x3"
        advice = f"give one sample's shape, as in --input {shape}"
        return refuse("missing-key", "the code does not say what its input is", span, advice)
    advice = "add a shape, as in `input: [32, 32, 3]`, or pass --input 32x32x3"
    return refuse("missing-key", "the spec has no input", span, advice)


def layer_title(name: str, document: Document) -> str:
    """Return what a message calls a layer. A `Sequential` names its layers by bare numbers."""
    if not name.replace(".", "").isdecimal():
        return name
    module_class = document.model_facts.classes.get(name)
    return f"layer {name} (`{module_class}`)" if module_class else f"layer {name}"


Rows = tuple[int, ...]

_MOST_MISTAKES = 100
_OF_A_WHOLE_REPEAT = ("repeat", "from", "expect", "name")


@dataclass
class Expansion:
    """Places a spec's items one by one, and collects their layers in `entries`."""

    document: Document
    blocks: Mapping[str, Block]
    top: Scope
    overrides: Mapping[str, Pairs]

    def __post_init__(self) -> None:
        self.entries: list[Entry] = []
        self.names = NameIndex()
        self.mistakes: dict[Span | None, tuple[Diagnostic, ...]] = {}

    def expand(self, layers: list[RawLayer], scope: Scope) -> None:
        namer, previous = Namer(layers), scope.input
        for raw in layers:
            item = self._read(raw, scope)
            if raw.in_words and self.entries:
                entries.check_bare_pad(item.keys, raw, self.entries[-1].keys)
            name = scope.prefix + namer.name(item.spelling.type, item.keys.values.get("name"))
            self._place(name, item, raw, scope, previous)
            previous = (len(self.entries) - 1,)

    def place_imported(self, rows: list[Fields], context: Context) -> None:
        """Place an importer's rows, which are named and wired."""
        placed = self.names.placed
        for row in rows:
            own, at = HashedKeys(row), len(self.entries)
            name, kind = row["name"], own.pop("type")
            wiring = {key: own.pop(key) for key in WIRING_KEYS.intersection(own)}
            if "like" in wiring:
                own["like"] = "other"
            try:
                first = imported_entry(context, kind, own)
                values, title = first.keys.checked().values, layer_title(name, self.document)
                keys = Keys(title, first.keys.spellings, row.span, values | wiring, {}, [])
                entry = Entry(first.spelling, first.layer_class, keys, first.raw, name)
                entry.layer = first.layer
                sources = row.get("from", ())
                inputs = tuple([placed[each].rows[-1] for each in sources if each in placed])
                if len(wiring) == 2 and len(sources) == len(inputs) in entry.layer_class.arity:
                    entry.inputs = inputs
                    self._append(name, entry, self.top)
                else:
                    reads = sources or not entry.may_read_nothing
                    inputs = self.names.sources(keys, self.top) if reads else ()
                    self._add(name, entry, self.top, inputs)
                self.names.add(PlacedItem(name, range(at, at + 1), keys, (), first.raw, None))
            except SpecError:
                pairs = [pair for pair in row.items() if pair[0] != "type"]
                self.expand([RawLayer(kind, pairs, row.span)], self.top)  # it keeps its place

    def _read(self, raw: RawLayer, scope: Scope) -> Entry:
        """Read a layer or a block's use. An unreadable one keeps just its name and its problems."""
        try:
            if raw.problems:
                raise SpecError(*raw.problems)
            item = self._read_as_typed(raw._replace(type=scope.fill(raw.type)))
            values, is_use = item.keys.values, bool(item.block)
            if not self.document.keeps_claims:
                values.pop("expect", None)
            filled = ((key, scope.fill(value, passing=is_use)) for key, value in values.items())
            item.keys.values = {key: value for key, value in filled if value is not None}
            if not is_use:
                entries.check_ambiguous_values(item, raw)
        except SpecError as error:
            item = _unreadable(raw.span, error)
            names = [("name", value) for key, value in raw.pairs if normalized(key) == "name"]
            item.keys.values.update(names)
        return item

    def _read_as_typed(self, raw: RawLayer) -> Entry:
        block = self.blocks.get(normalized(raw.type)) if isinstance(raw.type, str) else None
        if block is None:
            return read_entry(raw, self.blocks, self.document.call_reader)
        first = next(iter(block.args.spellings), POSITIONAL)
        keys = Keys(block.name, {**block.args.spellings, **EVERY_USE}, raw.span)
        keys.read((key or first, value) for key, value in raw.pairs)
        return Entry(Spelling(block.name), Layer, keys, raw, block=block)

    def _with_settings(self, item: Entry, settings: Pairs, raw: RawLayer, scope: Scope) -> Entry:
        """Apply `--set`. A new type has the item read again, as the type decides its keys."""
        retyping = ("type", "mode") if normalized(str(raw.type)) == "pool" else ("type",)
        pairs = [pair for pair in raw.pairs if normalized(pair[0]) not in retyping]
        for key, value in settings:
            if normalized(key) == "type":
                item = self._read(RawLayer(value, pairs, raw.span), scope)
            elif normalized(key) in retyping:
                item = self._read(raw._replace(pairs=[*pairs, (key, value)]), scope)
        item.keys.override(pair for pair in settings if normalized(pair[0]) not in retyping)
        if any(normalized(key) == "name" for key, _ in settings):
            item.keys.complain("bad-value", "--set cannot rename a layer", item.keys.place("name"))
        return item

    def _place(self, name: str, item: Entry, raw: RawLayer, scope: Scope, inputs: Rows) -> None:
        if settings := self.overrides.get(name):
            item = self._with_settings(item, settings, raw, scope)
        keys, start = item.keys, len(self.entries)
        keys.owner = layer_title(name, self.document)
        try:
            wiring = {key: keys.values[key] for key in WIRING_KEYS.intersection(keys.values)}
            times = keys.validate(Wiring, wiring).repeat
            if name in self.names.placed:
                raise refuse("name-taken", f"two layers are named `{name}`", keys.place("name"))
            if keys.values.get("from") == [] and item.may_read_nothing:
                inputs = ()
            elif "from" in keys.values:
                inputs = self.names.sources(keys, scope)
            if times:
                self._repeat(name, item, raw, scope, inputs, times)
            elif item.block:
                self._use(name, item.block, keys, scope, inputs)
            else:
                self._add(name, item, scope, inputs)
        except SpecError as error:
            is_past_limit = any(found.code == "limit" for found in error.diagnostics)
            if is_past_limit or len(self.mistakes) >= _MOST_MISTAKES:
                raise
            self._add_broken(name, item, scope, error)
        rows = range(start, len(self.entries))
        self.names.add(PlacedItem(name, rows, keys, scope.uses, raw, item.block))

    def _repeat(
        self, name: str, item: Entry, raw: RawLayer, scope: Scope, inputs: Rows, times: int
    ) -> None:
        keys, start = item.keys, len(self.entries)
        once = {key: value for key, value in keys.values.items() if key not in _OF_A_WHOLE_REPEAT}
        original = self._shared(name, keys, scope) if "shares" in once else None
        for number in range(1, times + 1):
            own = replace(keys, values=dict(once), spans=dict(keys.spans), problems=[])
            if original and f"{original.name}.{number}" in self.names.placed:
                own.values["shares"] = self.top.fill(f"{original.name}.{number}", passing=True)
            self._place(f"{name}.{number}", replace(item, keys=own), raw, scope, inputs)
            inputs = (len(self.entries) - 1,)
            if number == 1 and start + (len(self.entries) - start) * times > MOST_LAYERS + 1:
                raise too_many_layers(keys.place("repeat"))

    def _use(self, name: str, block: Block, keys: Keys, scope: Scope, inputs: Rows) -> None:
        check_depth(scope.depth, keys.span)
        try:
            is_trainable = flag(keys.values.get("trainable", True))
        except ValueError as error:
            message = f"`trainable` of {name} {error}"
            raise refuse("bad-value", message, keys.place("trainable")) from None
        original = self._shared(name, keys, scope)
        inner = Scope(
            prefix=f"{name}.",
            args=_arguments(block, keys, self.top),
            input=inputs,
            uses=(keys.span, *scope.uses) if keys.span else scope.uses,
            depth=scope.depth + 1,
            frozen=scope.frozen or not is_trainable,
            shared_prefix=f"{original.name}." if original else None,
        )
        self.expand(block.layers, inner)
        if "activation" in keys.values:
            last = self.entries[-1].keys
            if "activation" in last.values:
                message = f"{name} is given an activation, but its last layer has one"
                last.complain("repeated-key", message, keys.place("activation"))
            last.values["activation"] = keys.values["activation"]
            last.spans["activation"] = keys.place("activation")

    def _add(self, name: str, entry: Entry, scope: Scope, inputs: Rows) -> None:
        keys = entry.keys
        if entry.layer_class is Input and (scope.depth or "from" in keys.values):
            message = "an input reads nothing, and stands outside blocks"
            raise refuse("bad-wiring", message, keys.span)
        if entry.layer_class.arity[-1] == 0:
            if keys.values.get("from"):
                raise refuse("bad-wiring", f"{name} reads no layer", keys.place("from"))
        elif keys.values.get("from") != []:
            self._check_inputs(entry, scope, inputs)
            entry.inputs = inputs
        if "like" in keys.values:
            entry.like = self.names.rows(keys.values["like"], keys.place("like"), scope)[-1]
            if entry.layer_class.undoes:
                entry.undone = self.entries[entry.like].inputs
        if original := self._shared(name, keys, scope):
            entry.shares = original.rows[-1]
        if scope.frozen:
            keys.values["trainable"] = False
        self._append(name, entry, scope)

    def _check_inputs(self, entry: Entry, scope: Scope, inputs: Rows) -> None:
        name, span = entry.keys.owner, entry.keys.place("from")
        arity = entry.layer_class.arity
        if not inputs:
            raise no_input(span, entry.raw)
        if len(inputs) > arity[-1]:
            most = "one layer" if arity[-1] == 1 else f"at most {arity[-1]} layers"
            message = f"{name} reads {most}, not {len(inputs)}"
            raise refuse("bad-wiring", message, span, "join them with `concat` or `add` first")
        if len(inputs) < arity.start:
            before = self.entries[-1].name.removeprefix(scope.prefix)
            other = excerpt(entry.keys.values.get("from", "OTHER")).strip("[]")
            other = "OTHER" if other == before else other
            message = f"{name} joins two or more layers, but reads one"
            raise refuse("bad-wiring", message, span, f"name them all: `from: [{before}, {other}]`")

    def _shared(self, name: str, keys: Keys, scope: Scope) -> PlacedItem | None:
        if "shares" in keys.values:
            return self.names.find(keys.values["shares"], keys.place("shares"), scope)
        if scope.shared_prefix is None:
            return None
        original = scope.shared_prefix + name.removeprefix(scope.prefix)
        return self.names.find(original, next(iter(scope.uses), None), self.top)

    def _add_broken(self, name: str, item: Entry, scope: Scope, error: SpecError) -> None:
        item.keys.problems = list(error.diagnostics)
        entry = _unreadable(item.keys.span, error) if item.block else item
        entry.inputs = ()
        self._append(name, entry, scope)
        self.mistakes[error.diagnostics[0].span] = error.diagnostics
        if len(self.mistakes) >= _MOST_MISTAKES:
            raise SpecError(*(found for each in self.mistakes.values() for found in each))

    def _append(self, name: str, entry: Entry, scope: Scope) -> None:
        entry.name, entry.uses = name, scope.uses
        self.entries.append(entry)
        if len(self.entries) > MOST_LAYERS + 1:
            raise too_many_layers(entry.keys.span)
