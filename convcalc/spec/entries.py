"""A layer's type and keys under their own names, before their values are read."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from convcalc.diagnostics import Diagnostic, Span, SpecError, refuse
from convcalc.layers import Dense, Input, Layer, Sliding
from convcalc.layers.base import Spatial
from convcalc.layers.catalog import NAMES, POOL_MODES, TYPES, Spelling, spelling_of
from convcalc.layers.values import folded
from convcalc.spec.declarations import Wiring
from convcalc.spec.document import Fields, Text, span_of
from convcalc.spec.keys import Keys, as_one_mistake
from convcalc.spec.notation import in_plain_terms, with_filters_named
from convcalc.spec.positional import check_bare_values
from convcalc.spec.words import MAIN, Typed
from convcalc.wording import nearest, shown

_AXES = ("height", "width", "depth", "length", "channels", "h", "w", "c")


@dataclass(slots=True)
class Entry:
    """One layer with its keys, its place in the source and its place in the graph."""

    spelling: Spelling
    declaration: type[Layer]
    keys: Keys
    name: str = ""
    inputs: tuple[int, ...] = ()
    like: int | None = None
    shares: int | None = None
    uses: tuple[Span, ...] = ()
    typed_shape: Any = None
    """An input's shape as it was typed; its keys hold the shape written out in full."""
    undone: tuple[int, ...] = ()
    """What the layer that `like` names reads, if this layer undoes it."""
    typed: Typed | None = None
    features_last: bool = False
    """Whether it works on a sequence, in a spec whose channels come first."""

    @property
    def may_read_nothing(self) -> bool:
        return 0 in self.declaration.arity

    def with_values(self, values: Mapping[str, Any]) -> "Entry":
        # Spelled out, as the solver calls this thousands of times and `replace` is slow.
        old = self.keys
        keys = Keys(
            old.owner, old.spellings, old.span, {**old.values, **values}, old.spans, old.problems
        )
        place = self.name, self.inputs, self.like, self.shares, self.uses, self.typed_shape
        rest = self.undone, self.typed, self.features_last
        return Entry(self.spelling, self.declaration, keys, *place, *rest)


def unreadable(span: Span | None, problems: Sequence[Diagnostic]) -> Entry:
    return Entry(Spelling("layer"), Layer, Keys("the layer", {}, span, problems=list(problems)))


@cache
def spellings_for(declaration: type[Layer]) -> dict[str, str]:
    wiring = dict(Wiring.spellings())
    if "like" not in declaration.rivals:
        del wiring["like"]
    # Keras lets the first layer name the network's input.
    return {
        **declaration.spellings(),
        **wiring,
        "inputshape": "input_shape",
        **declaration.spellings(),
    }


@cache
def _usual(declaration: type[Layer]) -> list[str]:
    """Its main key and its first few settings, or else what every layer takes."""
    own = [key for key in declaration.spellings().values() if key not in Spatial.model_fields]
    in_order = [key for key in declaration.model_fields if key in own]
    keys = dict.fromkeys(filter(None, [declaration.main_key, *in_order]))
    return list(keys)[:4] or ["name", "from"]


def read_entry(typed: Typed, blocks: Iterable[str] = ()) -> Entry:
    """Raises SpecError if the type is unknown; other problems stay with the entry's keys."""
    spelling = spelling_of(typed.type) if isinstance(typed.type, str) else None
    if spelling is None and isinstance(typed.type, str):
        typed = in_plain_terms(typed)
        spelling = spelling_of(typed.type)
    if spelling is None:
        raise as_one_mistake(_unknown_type(typed, blocks), shown(typed.type))
    if typed.framework:
        spelling = spelling._replace(framework=typed.framework)
    pairs = typed.pairs
    if renames := spelling.renames:
        pairs = [
            (Text.at(renames.get(folded(key), key), span_of(key, value)), value)
            for key, value in pairs
        ]
    if spelling.type in ("pool", "activation"):
        spelling, pairs = _settled(spelling, typed)
    declaration = TYPES[spelling.type]
    if spelling.type == "softmax" and any(
        key == MAIN or Dense.spellings().get(folded(key)) == "units" for key, _ in pairs
    ):
        declaration = Dense
    if declaration.main_key == "filters":
        pairs = with_filters_named(pairs)
    elif declaration is Input and (axes := [pair for pair in pairs if folded(pair[0]) in _AXES]):
        shape = Fields.at(dict(axes), span_of(axes[0][0]))
        pairs = [("shape", shape), *(pair for pair in pairs if pair not in axes)]
    keys = Keys(spelling.type, spellings_for(declaration), typed.span, usual=_usual(declaration))
    if mains := [value for key, value in pairs if key == MAIN]:
        check_bare_values(keys, declaration, spelling, typed._replace(pairs=pairs), mains)
        main = Text.at(declaration.main_key or "", span_of(mains[0]))
        pairs = [pair for pair in pairs if pair[0] != MAIN]
        if not keys.problems:
            pairs.insert(0, (main, mains[0]))
    keys.values.update(spelling.preset)
    return Entry(spelling, declaration, keys.read(pairs), typed=typed)


def _unknown_type(typed: Typed, blocks: Iterable[str]) -> SpecError:
    word = folded(str(shown(typed.type)))
    if word in ("same", "valid", "full", "causal"):
        advice = f"write `padding={word}`"
    elif word in ("filters", "filter", "with", "of", "and", "then", "by", "x"):
        advice = "write a layer as its type and then its numbers: `conv 16 f=5 s=1 p=2`"
    elif word == "view":
        advice = "write `flatten`, or `reshape` with one sample's shape and no batch axis"
    elif typed.in_words and word in Sliding.spellings():
        value = shown(typed.pairs[0][1]) if typed.pairs else "…"
        advice = f"write `{typed.type}={value}`, as a bare word starts a layer"
    elif close := nearest(word, [*blocks, *(name.replace("#", "2d") for name in NAMES)]):
        found = spelling_of(close)
        advice = f"did you mean `{found.type if found else close}`?"
    else:
        advice = "the usual types are conv, maxpool, avgpool, batchnorm, relu, flatten, dense and softmax"
    message = f"there is no layer type `{shown(typed.type)}`"
    return refuse("unknown-type", message, span_of(typed.type) or typed.span, advice)


def _settled(spelling: Spelling, typed: Typed) -> tuple[Spelling, list[tuple[str, Any]]]:
    """`pool` takes its type from `mode`, and `activation` from the function that it names."""
    is_pool = spelling.type == "pool"
    names = ("mode", "pooltype", "type") if is_pool else (MAIN, "activation", "function", "fn")
    said = next(
        (
            pair
            for pair in typed.pairs
            if folded(pair[0]) in names
            or (pair[0] == MAIN and folded(shown(pair[1])) in POOL_MODES)
        ),
        None,
    )
    word = folded(shown(said[1])) if said else ""
    if is_pool:
        kind = POOL_MODES.get(word or "max")
    else:
        found = spelling_of("identity" if word == "linear" else word)
        kind = (
            found.type if found and found.type in TYPES and TYPES[found.type] is not Dense else None
        )
    if kind is None:
        wanted = (
            "`mode` must be max or avg"
            if is_pool
            else "`activation` must name a function, such as relu"
        )
        raise refuse("bad-value", wanted, span_of(said and said[1]) or typed.span)
    return spelling._replace(type=kind), [pair for pair in typed.pairs if pair is not said]
