"""A network as a graph of layers, with its blocks expanded and its convention applied."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from convcalc.core.layers import Layer, ShapeError
from convcalc.core.spec.declarations import Header
from convcalc.core.spec.document import Document, RawLayer
from convcalc.core.spec.entries import Block, Entry
from convcalc.core.spec.keys import Keys
from convcalc.diagnostics import Diagnostic, Span, UsageError
from convcalc.wording import counted, nearest


class Context(NamedTuple):
    """What a spec says once and every layer follows."""

    convention: str = "textbook"
    channels_first: bool = False
    dims: int = 2
    per_channel: bool = False
    """Whether the input's values are one matrix per channel, though its channels are last."""


@dataclass(slots=True, repr=False)
class Node:
    """A layer in its place in the graph. It refers to other layers by their index in `nodes`."""

    name: str
    layer: Layer
    inputs: tuple[int, ...]
    """The layers whose values it reads."""
    needs: tuple[int, ...]
    """`inputs`, and the layer that `like` names, of which it reads only the size."""
    shares: int | None
    entry: Entry
    problems: tuple[Diagnostic, ...] = ()
    """Why the layer cannot be built; `layer` is then of no use."""

    def __repr__(self) -> str:
        return f"<Node {self.name!r}: {self.type}>"

    @property
    def type(self) -> str:
        """Return the type as the spec has it, so the dense layer `softmax 10` is a softmax."""
        return self.entry.spelling.type

    @property
    def title(self) -> str:
        """Return what a message calls the layer: its name, unless that is a bare number."""
        return self.entry.keys.owner

    def diagnostic(
        self, code: str, message: str, key: str | None = None, **more: Any
    ) -> Diagnostic:
        span = self.entry.keys.place(key)
        return Diagnostic(code, message, span, self.name, uses=self.entry.uses, **more)


def explain_error(entry: Entry, error: ShapeError) -> Diagnostic:
    # A kernel such as 5x5x3 claims the channels too.
    is_depth = error.key == "in_channels" and error.key not in entry.keys.values
    key = error.key or ""
    word = entry.word_for(key)
    message = f"{entry.keys.owner} {error.problem.replace(key, word)}"
    span = entry.keys.place("kernel" if is_depth else key)
    facts = {"key": error.key, "word": word, **error.facts}
    return Diagnostic(
        error.code, message, span, entry.name, error.label, uses=entry.uses, facts=facts
    )


class PlacedItem(NamedTuple):
    """A layer, a block's use or a repeat, with the rows that it became."""

    name: str
    rows: range
    keys: Keys
    uses: tuple[Span, ...]
    raw: RawLayer
    block: Block | None


class Claim(NamedTuple):
    """One figure that the spec expects, or sets a budget for."""

    figure: str
    value: Any
    span: Span | None
    subject: PlacedItem | None = None
    """The layer or block that it is about, or None for the whole network."""
    typed: Any = None
    """The value as it was written: 73M says less than 73000000."""

    @property
    def layer(self) -> str | None:
        return self.subject.name if self.subject else None


@dataclass(frozen=True, repr=False)
class Network:
    name: str
    nodes: tuple[Node, ...]
    context: Context
    header: Header
    claims: tuple[Claim, ...]
    unreadable_claims: tuple[Diagnostic, ...]
    budgets: tuple[Claim, ...]
    placed: Mapping[str, PlacedItem]
    """Every layer, use of a block and repeat, by its name."""
    document: Document
    named_outputs: tuple[int, ...] = ()
    """The layers that the spec's `outputs` names."""

    def __repr__(self) -> str:
        return f"<Network {self.name!r} of {counted(len(self.nodes), 'layer')}>"

    @property
    def convention(self) -> str:
        return self.context.convention

    @property
    def layout(self) -> str:
        return "channels_first" if self.context.channels_first else "channels_last"

    @cached_property
    def readers(self) -> list[list[int]]:
        """Return, for each layer, the layers that need it, in order."""
        readers: list[list[int]] = [[] for _ in self.nodes]
        for index, node in enumerate(self.nodes):
            for source in node.needs:
                readers[source].append(index)
        return readers

    @cached_property
    def outputs(self) -> tuple[int, ...]:
        """Return the layers that the spec names as outputs, or else those that nothing reads."""
        read = {source for node in self.nodes for source in node.inputs}
        return self.named_outputs or tuple(at for at in range(len(self.nodes)) if at not in read)

    def find(self, name: str) -> PlacedItem:
        return self.placed[known_name(name, self.placed)]

    def with_nodes(self, changed: Mapping[int, Node]) -> "Network":
        nodes = list(self.nodes)
        for index, node in changed.items():
            nodes[index] = node
        return replace(self, nodes=tuple(nodes))


def known_name(name: str, names: Mapping[str, object]) -> str:
    """Return the layer's name that an option means. Case matters only if it tells two apart."""
    if name in names:
        return name
    matches = [other for other in names if other.lower() == name.lower()]
    if len(matches) == 1:
        return matches[0]
    real_names = {other.lower(): other for other in names}
    close = nearest(name.lower(), list(real_names))
    hint = f"did you mean `{real_names[close]}`?" if close else "`convcalc table` lists the names"
    raise UsageError(f"there is no layer named `{name}`; {hint}")


def chain(nodes: Sequence[Node], position: int) -> Iterator[int]:
    """Yield `position` and then the layers before it, following each one's first input."""
    yield position
    while nodes[position].inputs:
        position = nodes[position].inputs[0]
        yield position


def gate_layers(nodes: Sequence[Node], position: int) -> list[int]:
    """Return the layers from `position` back to a global pool or its like, if one is near."""
    run = []
    for at in chain(nodes, position):
        run.append(at)
        if nodes[at].layer.summarizes:
            return run
        if len(run) > 12:
            break
    return []
