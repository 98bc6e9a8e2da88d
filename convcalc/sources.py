"""What a SOURCE on the command line may be, and the Network that it gives."""

import os
import re
import sys
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from convcalc.core.layers.values import normalized
from convcalc.core.spec.build import build
from convcalc.core.spec.document import HOW_TO_WRITE, MOST_BYTES, CallReader, Document, RawLayer
from convcalc.core.spec.network import Network
from convcalc.core.spec.notations import COMMENT, looks_like_words, read_words, read_words_in
from convcalc.core.spec.overrides import changes_a_layer
from convcalc.diagnostics import Diagnostic, Source, SpecError, UsageError
from convcalc.importers import NeedsInput, Reader, formats
from convcalc.wording import excerpt, nearest

# These patterns stay text, as a spec should not wait for them to be compiled.
# How Python, or a printed model, begins. No spec begins so.
_PASTED = (
    r'(?:import|from|class|def) \w|>>> |"""'
    r"|[%!]\w+ (?!1\.)"  # a notebook's command, but not %YAML 1.1
    r"|\(\w+\): "  # a printed layer
    r"|\[?\s*[\w.]+\("  # a call
    r"|[\w.()]+(?:, *[\w.()]+)* *=(?!=)"  # an assignment
)
_CALLS = r"[\w.]+\([^\n;]*"
_MAY_IMPORT = rb"(from|import) (torch|keras|tensorflow)|%run|importlib|__import__"
_LAYER_IMPORT = rb"from (tensorflow\.)?keras\.layers import (?=\w)"
_DATA_PACKAGES = (
    "numpy|pandas|matplotlib|seaborn|plotly|scipy|sklearn|imblearn|xgboost|lightgbm|statsmodels"
    "|joblib|nltk|cv2|PIL|IPython|google|tqdm"
)
_HYDRA_TARGET = r"(?m)^[ -]*_target_: *[\"']?([\w.]+)\.(\w+)"
_SUMMARY = r"(?m)^[┃│| ]*Layer \(type"


# Few specs have a framework's calls, so these two import their readers only when asked.
def _read_calls(layers: list[RawLayer], blocks: Container[str]) -> list[RawLayer]:
    from convcalc.pasted.in_specs import with_calls_read

    return with_calls_read(layers, blocks)


def _argument_names(name: str) -> list[str]:
    from convcalc.importers.keras.signatures import keras_signature
    from convcalc.pasted.calls import pytorch_signature

    signature = pytorch_signature(name) or keras_signature(name)
    return list(signature.defaults) if signature else []


@dataclass(frozen=True)
class Overrides:
    """What `--input`, `--set` and `--arg` ask for."""

    input: Any = None
    settings: Sequence[tuple[str, Any]] = ()
    args: Mapping[str, Any] = field(default_factory=dict)
    keep_claims: bool = False
    may_guess_input: bool = False
    """Whether a size that runs will do for an input that is not known. No verdict allows that."""

    def applied(self, document: Document) -> Network:
        """Return the network of a spec, with these overrides."""
        document = replace(document, call_reader=CallReader(_read_calls, _argument_names))
        input = [] if self.input is None else [("input", self.input)]
        for key, value in (*input, *self.settings):
            document = document.with_settings({key: value}, keep_claims=self.keep_claims)
        return build(document)

    def imported(self, format: formats.Format, source: Source, model: Any = None) -> Network:
        """Return the network of a model. It is translated for its input, which `--set` may give."""
        read = format.open(formats.ReadRequest(source, self.args, model))
        try:
            return self._translated(read)
        except NeedsInput as needs:
            return self._assuming(needs, lambda overrides: overrides._translated(read))

    def pasted(self, document: Document) -> Network:
        """Return the network of words or pasted code, whose first layer may tell its input."""
        network = self.applied(document)
        if any(each.code == "missing-key" for each in network.nodes[0].problems):
            with suppress(SpecError, NeedsInput):
                needs, probe = NeedsInput(), Overrides("8x8x8").applied(document)
                keys = vars(probe.nodes[1].layer) if probe.nodes[1:] else {}
                width = keys.get("in_channels") or keys.get("in_features")
                if width and probe.convention == "pytorch" and b"Lazy" not in document.source.data:
                    needs.open_shapes = [(width, *[None] * keys.get("dims", 0))]
                    return self._assuming(needs, lambda overrides: overrides.applied(document))
        return network

    def _assuming(self, needs: NeedsInput, read: Callable[["Overrides"], Network]) -> Network:
        """Return the network for the input that its source suggests before `--set` changes it."""
        from convcalc.solver.input_fixes import assumed_input

        if self.input is not None:
            raise needs
        read_at = cache(lambda shape: read(Overrides(shape, keep_claims=True)))
        shape, why = assumed_input(needs, read_at, self.may_guess_input)
        network = read(replace(self, input=shape)) if self.settings else read_at(shape)
        if (network.claims or network.budgets) and not any(clue.is_sure for clue in needs.clues):
            raise needs
        note = Diagnostic("assumed-input", f"no input is given, so {why}")
        notes = (*network.document.notes, note)
        return replace(network, document=replace(network.document, notes=notes))

    def _translated(self, read: Reader) -> Network:
        others = [setting for setting in self.settings if setting[0] != "input"]
        given = [self.input, *(value for key, value in self.settings if key == "input")][-1]
        of_layers = {key: value for key, value in others if changes_a_layer(key)}
        rest = [setting for setting in others if setting[0] not in of_layers]
        network = replace(self, input=None, settings=rest).applied(read(given))
        if not of_layers:
            return network
        from convcalc.rereading import rebuild

        return rebuild(network, of_layers, keep_claims=self.keep_claims)


def read_object(given: Any, overrides: Overrides) -> Network:
    """Read what Python hands over: a SOURCE, a spec as a mapping or a list, or a live model."""
    if isinstance(given, os.PathLike):
        given = os.fspath(given)
    format = None if isinstance(given, str) else formats.format_of_live(given)
    is_code = isinstance(given, str) and formats.runs_code(given)
    if not (is_code or format is formats.LIVE_PYTORCH):
        overrides = replace(overrides, input=_shape_of(overrides.input))
    if format:
        return overrides.imported(format, Source(type(given).__name__, is_file=False), given)
    if isinstance(given, str):
        return read_source(given, overrides)
    if isinstance(given, list) and all(isinstance(item, str | Mapping) for item in given):
        given = {"layers": given}
    if isinstance(given, Mapping):
        if any(hasattr(each, "requires_grad") for each in given.values()):
            advice = "give the model that it is loaded into"
            raise UsageError(f"a state dict holds weights alone: {advice}")
        return overrides.applied(Document(given, Source("<mapping>", is_file=False)))
    if isinstance(given, type):
        raise UsageError(f"{given.__name__} is a class: build the model, as in {given.__name__}()")
    raise UsageError(
        f"a {type(given).__name__} is no network: give a PyTorch module, a Keras model, "
        "a file's name, or a spec as a mapping"
    )


def _shape_of(example: Any) -> Any:
    """Return the shape of an example batch, for a source that runs nothing on it."""
    if isinstance(example, list | tuple) and any(getattr(each, "ndim", 0) for each in example):
        return list(map(_shape_of, example))
    return [None, *example.shape[1:]] if getattr(example, "ndim", 0) else example


def read_source(source: str, overrides: Overrides, *, bundled: bool = True) -> Network:
    """Read a SOURCE: a model's code, `-`, a file, a bundled spec, words or pasted code."""
    if formats.runs_code(source):
        if not overrides.args and (lines := _without_framework(Path(source))):
            from convcalc.pasted.statements import read_pasted

            return overrides.pasted(read_pasted(lines))
        return overrides.imported(formats.CODE, Source(source))
    if overrides.args:
        raise UsageError("--arg is for a Python model such as model.py:Net; a spec takes --set")
    if source == "-":
        return _read_text(Source("<stdin>", read_bytes("-")), overrides)
    found = find_bundled(source) if bundled else None
    if os.path.exists(source) and not (found and os.path.isdir(source)):
        return _read_file(Path(source), overrides)
    if part := formats.PART_OF_FILE.fullmatch(source):
        path = Path(part[1])
        return overrides.applied(_read_yaml(Source(str(path), read_bytes(path)), part[2]))
    if found:
        document = _read_yaml(Source(f"{found.name} (bundled)", found.read_bytes()))
        note = Diagnostic("bundled-spec", f"no file {source} here; using the bundled spec")
        return overrides.applied(replace(document, notes=(note,)))
    if looks_like_words(source) or re.fullmatch(_CALLS, source):
        # A claim on the same line as --input or --set is about the network with them.
        return replace(overrides, keep_claims=True).pasted(read_words(source))
    if "\n" in source or ("(" in source and re.match(_PASTED, source)):
        return _read_text(Source.typed("<text>", source), overrides)
    raise UsageError(_no_such_source(source, bundled))


def _without_framework(path: Path) -> Source | None:
    """Return a script's code if it calls layers that it never imports, as copied lines do."""
    data = read_bytes(path) if path.is_file() else b""
    # Lines that import their layers but not `Sequential` were copied too.
    rest = re.sub(_LAYER_IMPORT, b"", data) if b"Sequential(" in data else data
    if not data or re.search(_MAY_IMPORT, rest):
        return None
    import ast

    from convcalc.importers.scripts.parse.cells import read_cells

    text = ""
    with suppress(SyntaxError, RecursionError):  # reading it as a script reports these
        nodes = [each for cell in read_cells(path) for each in cell.body]
        text = "\n".join(ast.unparse(each) for each in nodes if not isinstance(each, ast.Pass))
    imports = re.findall(r"(?m)^ *(?:from (?!\S*keras\.layers )(\S+)|import (.+))", text)
    packages = {re.sub(r"\W.*", "", name) for each in imports for name in "".join(each).split(", ")}
    if not all(re.fullmatch(_DATA_PACKAGES, name) for name in packages - sys.stdlib_module_names):
        return None
    if re.search(r"\b(Sequential|Conv[123][dD]|Dense|Linear)\(", text):
        is_script = path.suffix.lower() == ".py"
        return Source(str(path), data) if is_script else Source.typed(f"<{path.name}>", text)
    if "sklearn" in packages:
        raise UsageError(
            f"{path} uses scikit-learn, which convcalc does not read; give a PyTorch or Keras "
            "model, or type the layers, as in `convcalc 784 fc 100 fc 10`"
        )
    return None


def _no_such_source(source: str, bundled: bool) -> str:
    is_a_network = len(source.split()) > 1 or re.match(r"\d+[x×]\d", source)
    if is_a_network and not re.search(r"\.[A-Za-z]\w*$|/", source):
        return f"`{excerpt(source)}` is no file, and no network in words; {HOW_TO_WRITE}"
    if find_bundled(source):
        return f"there is no file {source}; this command never falls back on a bundled spec"
    if not bundled or Path(source).name != source:
        return f"there is no file {source}"
    name = normalized(Path(source).stem)
    close = nearest(name, list(bundled_specs()))
    hints = [f"did you mean the bundled spec `{close}`?"] if close else []
    if re.fullmatch(r"[\w-]+", source):
        hints.append(
            "`convcalc specs` lists the bundled specs, and a library's model is "
            f"torchvision:{source} or timm:{source}"
        )
    problem = f"there is no file {source}"
    return f"{problem}; {' '.join(hints)}" if hints else problem


def _read_file(path: Path, overrides: Overrides) -> Network:
    formats.check_is_read(path)
    if path.is_dir():
        raise UsageError(f"{path} is a folder: `convcalc check` and `convcalc compare` take those")
    if format := formats.format_named(str(path)):
        with _reading(path):
            return overrides.imported(format, Source(str(path)))
    return _read_text(Source(str(path), read_bytes(path)), overrides)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror or error}") from None


def read_bytes(path: str | Path, most: int = MOST_BYTES) -> bytes:
    """Read a file or `-`, up to one byte past `most`, which shows that it is too large."""
    if path == "-":
        return sys.stdin.buffer.read(most + 1)
    with _reading(Path(path)), open(path, "rb") as file:
        return file.read(most + 1)


def _read_text(source: Source, overrides: Overrides) -> Network:
    if format := formats.format_of(source):
        return overrides.imported(format, source)
    start = COMMENT.sub("", "\n".join(Source("", source.data[:20_000]).lines)).strip()
    if not re.search(r": |:$|^[-\[] ", start, re.MULTILINE) and looks_like_words(start):
        return overrides.applied(read_words_in(source))
    is_yaml_list = start[:1] == "[" and source.name.lower().endswith((".yaml", ".yml"))
    is_summary = re.search(_SUMMARY, start) and not re.search("(?im)^layers:", start)
    if (re.match(_PASTED, start) and not is_yaml_list) or is_summary:
        from convcalc.pasted.statements import read_pasted

        return overrides.pasted(read_pasted(source))
    targets = re.findall(_HYDRA_TARGET, start)
    if targets and not re.search(r"(?m)^ *layers:\s+- (?!_target_)", start):
        target = max(targets, key=lambda each: bool(re.search("(?i)model|net", str(each))))
        raise UsageError(
            f"{source.name} is a Hydra configuration, which only names code; give that code and "
            f"its arguments, as in `convcalc {':'.join(target)} --arg NAME=VALUE`"
        )
    return overrides.applied(_read_yaml(source))


def _read_yaml(source: Source, key: str = "") -> Document:
    from convcalc.core.spec.yaml_reader import read_yaml  # a model needs no PyYAML

    return read_yaml(source, key)


def bundled_specs() -> dict[str, Path]:
    folder = Path(import_module("convcalc.specs").__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_bundled(name: str) -> Path | None:
    """Return the bundled spec for a name such as `lenet`, `lenet.yaml` or `VGG-16`, if any."""
    stem = normalized(name.lower().removesuffix(".yaml").removesuffix(".yml"))
    by_name = {normalized(each): path for each, path in bundled_specs().items()}
    return by_name.get("lenet" if stem == "lenet5" else stem)
