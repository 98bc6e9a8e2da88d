"""Reading a model for an input, into a Document or into the error that stopped it."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from threading import RLock
from typing import Any

from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import build
from convcalc.core.spec.document import Document, ModelFacts, span_of
from convcalc.core.spec.overrides import split_key
from convcalc.diagnostics import Diagnostic, Fix, Source, Span, SpecError, refuse
from convcalc.importers import NeedsInput, Reader
from convcalc.importers.builder import Builder, Tensor
from convcalc.importers.pytorch.graph import Graph, Modules
from convcalc.importers.pytorch.graph.custom_rows import dtype_name
from convcalc.importers.pytorch.graph.values import CallSite, GraphRow
from convcalc.importers.pytorch.inputs import input_guesses, new_builder, open_shapes
from convcalc.importers.pytorch.modules import Build, Built, new_places, unwrapped
from convcalc.importers.pytorch.trace.attempts import Attempt, CodeRunner, PlanRunner
from convcalc.importers.pytorch.trace.edits import ArgumentEdits, repeat_key
from convcalc.importers.scripts.places import Places
from convcalc.importers.time_limit import time_limit
from convcalc.wording import counted, format_shape

# These keys change no call of the model's, so they are set in the spec alone.
_NOT_IN_CODE = {"activation", "trainable", "dtype", "bias_dtype", "output_dtype", "name", "weights"}
# A run patches PyTorch and changes the model for a while, so threads take turns.
_TURN = RLock()


def live_reader(module: Any, args: Mapping[str, Any]) -> Reader:
    """Return what reads a module and leaves it as it was. `args` go to its `forward`."""
    make = partial(unwrapped, module, type(module).__name__)
    built = make(args)
    source = Source(type(built[0]).__name__, is_file=False)
    model = ModelReader(source.name, source, new_places(), _run_live, make, args, built)

    def read(input: Any) -> Document:
        if input is None:
            raise model.needs_input('convcalc.summary(model, "3x224x224")')
        return model.read(input)

    return read


def _run_live(action: Callable[[], None]) -> None:
    """Run the code of a live model, without its warnings and within the time limit."""
    with warnings.catch_warnings(action="ignore"), time_limit():
        action()


@dataclass(frozen=True)
class ModelReader:
    """A model that can be read for any input, and with settings written into it."""

    name: str
    source: Source
    places: Places
    run_code: CodeRunner
    build: Build
    args: Mapping[str, Any]
    built: Built
    edits: ArgumentEdits = field(default_factory=ArgumentEdits)

    def read(self, input: Any) -> Document:
        with _TURN:
            modules = list(self.built[0].named_modules(remove_duplicate=False))
            self._refuse_if_sharded(modules)
            attempt = self._attempt(modules, input)
            document, names = self._document(attempt, span_of(input))
        shapes = [list(each.axes) for each in attempt.guess.samples]
        is_single = len(shapes) == 1

        def with_first(first: Any) -> Any:
            return first if is_single else [first, *(each or [1] for each in shapes[1:])]

        def in_code(settings: Mapping[str, Any]) -> Document:
            given = with_first(settings["input"]) if "input" in settings else input
            return self._with_settings(document, names, given, settings)

        def in_mode(training: bool) -> Document:
            return replace(self, edits=replace(self.edits, training=training)).read(input)

        return document.with_model(
            read_with_input=lambda first: self.read(with_first(first)),
            read_with_settings=in_code,
            read_in_mode=in_mode,
        )

    def needs_input(self, example: str) -> NeedsInput:
        advice = f"give one sample's shape, channels first, as in `{example}`"
        needs = NeedsInput(f"a PyTorch model does not know its input: {advice}")
        needs.open_shapes = open_shapes(self.built[0])
        return needs

    def _refuse_if_sharded(self, modules: Modules) -> None:
        """Refuse a sharded model, which would gather its weights in a way that nothing undoes."""
        parts = (each for _, module in modules for each in (module, *module._parameters.values()))
        names = {base.__name__ for kind in {*map(type, parts)} for base in kind.__mro__}
        if found := names & {"FSDPModule", "FullyShardedDataParallel", "DTensor"}:
            raise refuse(
                "unsupported-operation",
                f"convcalc cannot read {self.name}, whose weights are sharded ({max(found)})",
                Span(self.source),
                "give the model before it is sharded",
            )

    def _attempt(self, modules: Modules, input: Any) -> Attempt:
        _, arguments = self.built
        ways, problem = input_guesses(modules, input, arguments, self.source)
        runner = PlanRunner(modules, self.edits, self.run_code, self.places, self.source)
        failed = []
        for guess in ways:
            attempt = runner.best(guess)
            if not attempt.works:
                failed.append(attempt)
                continue
            # A `1` is better read as a bare number, if only that keeps the samples apart.
            bare_ways = (way for way in ways if any(not each.axes for each in way.samples))
            for bare in bare_ways if attempt.graph.plan.may_mix else ():
                if (other := runner.best(bare)).works and not other.graph.plan.may_mix:
                    return other
            return attempt
        if problem:
            raise problem
        attempt = max(failed, key=_rank_of_failure)
        if swapped := _with_channels_first(attempt.graph):
            axes = attempt.graph.rows[0].axes
            [first, *_], _ = input_guesses(modules, swapped, arguments, self.source)
            runs = runner.best(first).works
            raise refuse(
                "channels-last-input",
                f"PyTorch puts channels first, so {format_shape(axes)} has "
                f"{counted(axes[0], 'channel')}, but the first convolution takes {swapped[0]}",
                span_of(input) or Span(self.source),
                Fix("put the channels first", {"input": swapped} if runs else None),
            )
        return attempt

    def _document(
        self, attempt: Attempt, input_span: Span | None
    ) -> tuple[Document, dict[GraphRow, str]]:
        builder, graph = new_builder(self.source), attempt.graph
        builder.header["name"] = self.name
        builder.take_dtype({dtype_name(each.dtype) for each in graph.weights.parameters})
        outputs = [each.row for each in attempt.outputs]
        if attempt.stop:  # all the rows so far
            outputs = [row for row in graph.rows if not row.is_by_product]
        names = _write_rows(builder, graph.rows, outputs, self.places, input_span)
        unused = [] if attempt.error else graph.weights.unused()
        for dtype in dict.fromkeys(each.dtype for each in unused):
            own = [each for each in unused if each.dtype == dtype]
            frozen = sum(each.numel() for each in own if not each.requires_grad)
            builder.count_as_unused(dtype_name(dtype), sum(each.numel() for each in own), frozen)
        if attempt.error:
            if not graph.rows:
                raise SpecError(attempt.error)
            builder.end_short()
        else:
            builder.end_with([names[row] for row in outputs])
        builder.notes += _batch_notes(attempt)
        repeats: dict[object, list[str]] = {}
        for row, name in names.items():
            if row.kind != "input" and not row.is_final_state:
                repeats.setdefault(repeat_key(row), []).append(name)
        if attempt.needs_values and not graph.unwritten:
            graph.unwritten["reads the values of a tensor"] = None
        unwritten = graph.unwritten.items()
        facts = ModelFacts(
            unwritten={action: site and site.span(self.places) for action, site in unwritten},
            stop_reason=attempt.error,
            code_reads_sizes=graph.reads_sizes or any(row.kind == "slice" for row in names),
            repeated_calls=tuple(tuple(group) for group in repeats.values() if group[1:]),
            custom_figures_from="PyTorch",
            sizes_depend_on_values=attempt.needs_values,
            classes=graph.weights.classes | builder.classes,
            unused_modules=graph.weights.unused_modules() if unused else (),
        )
        return builder.document().with_model(facts=facts), names

    def _with_settings(
        self,
        document: Document,
        names: dict[GraphRow, str],
        input: Any,
        settings: Mapping[str, Any],
    ) -> Document:
        """Read the model again, with the settings written into its arguments and layers."""
        args = {key[len("args.") :]: settings[key] for key in settings if key.startswith("args.")}
        of_layers = {key: value for key, value in settings.items() if split_key(key)[0]}
        model, for_spec = self, {}
        if args:
            args = {**self.args, **args}
            model = replace(model, args=args, built=self.build(args))
        if of_layers:
            changed = document.with_settings(of_layers)
            network, rows = build(changed), {name: row for row, name in reversed(names.items())}
            for setting, value in of_layers.items():
                name, typed = split_key(setting)
                node = network.nodes[network.find(name).rows[-1]]
                if node.problems:
                    return changed  # the engine says what is wrong with it
                key = node.entry.keys.spellings.get(normalized(typed), typed)
                if key in _NOT_IN_CODE or rows[node.name].kind == "input":
                    for_spec[setting] = value
                else:
                    layer = getattr(node.layer, "layer", node.layer)
                    edits = model.edits.with_setting(node.name, rows[node.name], key, layer)
                    model = replace(model, edits=edits)
        return model.read(input).with_settings(for_spec)


def _rank_of_failure(attempt: Attempt) -> tuple[int, ...]:
    """Rank a failed attempt: the one that gets furthest was probably meant."""
    has_wrong_rank = any(row.is_broken and "dims" in row.keys for row in attempt.graph.rows)
    return attempt.progress, not has_wrong_rank, attempt.graph.is_broken, attempt.guess.at == 0


def _batch_notes(attempt: Attempt) -> list[Diagnostic]:
    guess = attempt.guess
    if attempt.only_batch:
        message = f"the model runs only on a batch of {attempt.only_batch}"
        if guess.samples[1:]:  # a recurrent layer's state has it second
            message += " when each input has its batch first"
    elif (guess.batch or 1) > 1 and guess.samples[0].example is None:
        sample = format_shape(guess.samples[0].axes)
        message = f"the input is read as a batch of {guess.batch} samples of {sample}"
    else:
        return []
    return [Diagnostic("input-batch", f"{message}; the figures are for one sample")]


def _with_channels_first(graph: Graph) -> list[int] | None:
    """Return the input's shape with its last axis first, if the first layer wants that."""
    first = next((row for row in graph.rows if row.weights_key), None)
    if not (first and "kernel" in first.keys and graph.rows[0].name == "input"):
        return None
    *spatial, last = axes = graph.rows[0].axes
    is_swapped = first.keys.get("in_channels") == last != axes[0] == first.inputs[0].axes[0]
    return [last, *spatial] if spatial and is_swapped else None


def _write_rows(
    builder: Builder,
    rows: Sequence[GraphRow],
    outputs: Sequence[GraphRow],
    places: Places,
    input_span: Span | None,
) -> dict[GraphRow, str]:
    """Write each row that leads to an output, to weights or to an error. Return their names."""
    readers = Counter([*outputs, *(row for row in rows if row.is_kept or row.is_broken)])
    for row in reversed(rows):
        if row in readers:
            for source in (*row.inputs, row.like) if row.like else row.inputs:
                readers[source] = readers.get(source, 0) + 1
    # A recurrent layer of which only the final state is read gives just that.
    absorbed = {
        row.inputs[0]: row
        for row in readers
        if row.is_final_state and readers[row.inputs[0]] == 1 + row.inputs[0].is_kept
    }
    left = [row for row in rows if row in readers and row not in absorbed.values()]
    made_by = Counter(row.call for row in left)
    written: dict[GraphRow | None, Tensor] = {}
    span_at = cache(partial(CallSite.span, places=places))
    for row in left:
        call, keys = row.call, dict(row.keys)
        is_alone = not call.has_inner_rows and made_by[call] == 1
        label = keys["operation"] if row.kind == "custom" else row.kind
        name = row.name or (is_alone and call.path) or f"{call.path}.{label}".lstrip(".")
        # A row that stands for a whole module has the line that constructed it.
        is_whole_module = call.made_at and (row.name == call.path or (is_alone and call.is_stock))
        span = places.span(call.made_at) if is_whole_module else row.site and span_at(row.site)
        span = span or call.printed_span(builder.source)
        if row.kind == "input":
            made = builder.input(name, row.axes, input_span)
        else:
            if "dtype" in keys and keys["dtype"] == builder.dtype:
                del keys["dtype"]
            if row in absorbed:
                keys["return_sequences"] = False
            inputs = [written[each] for each in row.inputs]
            made = builder.place(row.kind, name, inputs, keys, span, written.get(row.like))
            if row.weights_key and row.kind != "custom":
                builder.share(made.name, [row.weights_key])
        if name == call.path:  # a second call of the module has a numbered name
            builder.classes[made.name] = type(call.module).__name__
        written[row] = written[absorbed.get(row, row)] = made
    return {row: tensor.name for row, tensor in written.items() if row}
