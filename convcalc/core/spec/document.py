"""A spec as it was typed: plain lists, mappings and text that remember their place."""

from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from convcalc.diagnostics import Diagnostic, Source, Span

MOST_BYTES = 5_000_000
MOST_LAYERS = 100_000
MOST_NESTING = 32
HOW_TO_WRITE = (
    "write the input's shape, then each layer with its filters, f (size), s (stride) and "
    "p (padding): convcalc 32x32x3 conv 6 f=5 s=1 p=0 pool 2 fc 10"
)


class Located:
    """A value of a spec that remembers its place."""

    __slots__ = ()
    span: Span | None

    @classmethod
    def at(cls, content: Any, span: Span | None) -> Self:
        made = cls(content)  # type: ignore[call-arg]
        made.span = span  # type: ignore[misc]
        return made


class Text(str, Located):
    """A scalar. It stays text until a key's type reads it, so YAML's guesses never apply."""

    __slots__ = ("span",)

    def abuts(self, other: object) -> bool:
        """Return whether only a comma lies between this text and `other`."""
        here, there = self.span, span_of(other)
        if not (here and there):
            return False
        return (here.line, here.column + here.length + 1) == (there.line, there.column)


class RepeatedKey(Text):
    """A key that equals no other, so that a mapping keeps both and its reader can refuse them."""

    __slots__ = ()
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class Items(list[Any], Located):
    __slots__ = ("span",)


class Fields(dict[str, Any], Located):
    __slots__ = ("span",)


def span_of(*values: object) -> Span | None:
    """Return the place of the first of `values` that has one."""
    for value in values:
        if span := getattr(value, "span", None):
            return span  # type: ignore[no-any-return]
    return None


def part_of(text: str, start: int, end: int) -> Text:
    """Return a slice of `text`, with its own place."""
    span = span_of(text)
    if span and span.line:
        quote = max(span.length - len(text), 0) // 2
        span = span._replace(column=span.column + quote + start, length=end - start)
    return Text.at(text[start:end], span)


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, str) and value == "None")


POSITIONAL = ""
"""The key of a bare value, which the layer's type will name."""


class RawLayer(NamedTuple):
    """One item of `layers`, whichever way it was written."""

    type: Any
    pairs: list[tuple[str, Any]]
    span: Span | None
    problems: tuple[Diagnostic, ...] = ()
    in_words: bool = False
    follows_words: bool = False
    """Whether another layer in words comes before it in the same text."""
    call: Text | None = None
    """Its text, if it is written as a call."""
    framework: str | None = None
    """The framework whose signature it was read by, if it is a pasted call."""
    hides_padding: bool = False
    """Whether its notation, as in CONV5-10, leaves the padding to be said elsewhere."""
    for_shapes: "Callable[[Any], RawLayer] | None" = None
    """For a pasted call that depends on its inputs' shapes, it takes those and returns the layer."""


class CallReader(NamedTuple):
    """What reads a framework's calls among a spec's layers. The core knows no signatures."""

    read_calls: Callable[[list[RawLayer], Container[str]], list[RawLayer]]
    """Takes the layers with their calls read as words, and the names of the blocks."""
    argument_names: Callable[[str], Iterable[str]]
    """Gives the arguments of a class such as `Conv2d` in order, or none if it is unknown."""


@dataclass(frozen=True)
class ModelFacts:
    """What an importer knows of a model that its layers do not say. This is plain data."""

    stop_reason: Diagnostic | None = None
    """Why a broken model's layers stop short. It is the error once those before it are mended."""
    code_reads_sizes: bool = False
    """Whether the model's code looks at sizes, so that it must be read again after any change."""
    repeated_calls: tuple[tuple[str, ...], ...] = ()
    """Groups of rows that are calls of one module, so that a setting for one is for all."""
    custom_figures_from: str = "the spec"
    """Where the figures of `custom` rows came from, such as "PyTorch"."""
    sizes_depend_on_values: bool = False
    """Whether the figures hold for one input alone."""
    unwritten: Mapping[str, Span | None] = field(default_factory=dict)
    """What the model does that no row holds, and where. Only `read_in_mode` looks for it all."""
    data_files: tuple[str, ...] = ()
    """The user's files and folders that a script read from disk to build the model."""
    counts_stored_weights: bool = False
    """Whether the total counts what a file stores, which may not be what its model trained."""
    possible_buffers: Mapping[str, str] | None = None
    """By row, a checksum of the tensors that count as weights but may be buffers. It is None for
    a format that tells the two apart."""
    classes: Mapping[str, str] = field(default_factory=dict)
    """The class of each module by its dotted name, such as "Bottleneck" for `layer1.0`."""
    unused_modules: tuple[str, ...] = ()
    """The names of the modules, or of single parameters, that the forward pass never uses."""


_FACTS_OF_A_SPEC = ModelFacts()


@dataclass(frozen=True)
class ImportedModel:
    """The PyTorch, Keras or ONNX model behind a Document, and the ways to read it again."""

    facts: ModelFacts = _FACTS_OF_A_SPEC
    read_with_input: "Callable[[Any], Document] | None" = None
    """Reads the model for another input, as its layers may depend on the sizes."""
    read_with_settings: "Callable[[Mapping[str, Any]], Document] | None" = None
    """Reads the model with `LAYER.KEY` settings and `input` written into it, or raises UsageError.
    The Document that it returns keeps those settings when it is read again in turn."""
    read_in_mode: "Callable[[bool], Document] | None" = None
    """Reads the model as it trains (True) or evaluates (False), with the same input and settings.
    The Document that it returns stays in that mode. A spec or ONNX file lacks it."""


@dataclass(frozen=True)
class Document:
    """A spec's top-level mapping, with where it came from and what the options change in it."""

    root: Mapping[str, Any]
    source: Source
    settings: tuple[tuple[str, Any], ...] = ()
    """What `--set` and `--input` gave, in order."""
    keeps_claims: bool = True
    """Whether the `expect` keys of `root` still describe the network."""
    notes: tuple[Diagnostic, ...] = ()
    """What the reader has to say about the source."""
    model: ImportedModel | None = None
    """The model that `root` was translated from. It is None for a spec."""
    call_reader: CallReader | None = None
    """Without one, a call such as `Conv2d(16, f=3)` is read as words."""
    in_words: bool = False
    """Whether it was typed as words, where a question about sizes needs no filter count."""
    one_formula: bool = False
    """Whether it is `n=7 f=3 s=2`, which asks for one output size and nothing more."""
    key: str = ""
    """The key that `root` stands under in a larger file, such as `model`."""
    anchor_keys: frozenset[str] = frozenset()
    """Top-level keys that hold a YAML anchor which the spec uses."""

    @property
    def model_facts(self) -> ModelFacts:
        """Return the model's facts, or for a spec the defaults."""
        return self.model.facts if self.model else _FACTS_OF_A_SPEC

    def with_model(self, **changes: Any) -> Self:
        """Return a copy with other values for some fields of `model`."""
        return replace(self, model=replace(self.model or ImportedModel(), **changes))

    def with_settings(self, settings: Mapping[str, Any], *, keep_claims: bool = False) -> Self:
        if not settings:
            return self
        pairs = (*self.settings, *settings.items())
        return replace(self, settings=pairs, keeps_claims=self.keeps_claims and keep_claims)
