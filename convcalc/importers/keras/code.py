"""Keras code in a script or a notebook. The stand-in reads it, unless it needs Keras itself."""

import ast
import json
import os
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from convcalc.core.spec.document import Document
from convcalc.core.spec.overrides import changes_a_layer
from convcalc.diagnostics import Source, SpecError, UsageError
from convcalc.importers import KERAS_PACKAGES, NeedsInput, Reader
from convcalc.importers.keras.standin import symbols
from convcalc.importers.keras.standin.layers import Layer, Model
from convcalc.importers.keras.standin.modules import look_up, standing_in
from convcalc.importers.keras.standin.symbols import GlobalState, Misspellings, NeedsKeras
from convcalc.importers.keras.structure import Arguments, LayerConfig, ModelConfig
from convcalc.importers.keras.translation import translate
from convcalc.importers.keras.wiring import model_up_to
from convcalc.importers.options import Translate, with_settings
from convcalc.importers.scripts.inputs import input_clues
from convcalc.importers.scripts.places import Places
from convcalc.importers.scripts.process import isolated
from convcalc.importers.scripts.select.known import only_reads
from convcalc.importers.scripts.session import Script, Session

_LEGACY = "TF_USE_LEGACY_KERAS"
_ASKS_FOR_LEGACY = re.compile(rb"(?m)^[^#\n]{0,80}TF_USE_LEGACY_KERAS\W+(1|[Tt]rue)")


def read_code(script: Script, args: Mapping[str, Any]) -> Reader:
    package = _package(script)
    has_keras = bool(find_spec(package))
    if has_keras and _plainly_needs_keras(script):
        return _reader(script, args, package, with_keras=True)
    first = _reader(script, args, package, with_keras=False)
    # A script cannot be undone, so its second run gets another process.
    second = cache(partial(isolated, _read_with_keras, (script.source, args), script.source))

    def read(input: Any) -> Document:
        try:
            return first(input)
        except UsageError as error:
            if not (has_keras and isinstance(error.__cause__, NeedsKeras)):
                raise
        return second()(input)

    return read


def _read_with_keras(request: tuple[str, Mapping[str, Any]]) -> Reader:
    script = Script(*request)
    return _reader(script, request[1], _package(script), with_keras=True)


def _reader(script: Script, args: Mapping[str, Any], package: str, *, with_keras: bool) -> Reader:
    places = Places()
    state = _with_keras_json(GlobalState(places, misspellings := Misspellings(places)))
    if with_keras:
        from convcalc.importers.keras.live.reading import KerasRunner

        installed = KerasRunner(script, package)
        session, misspellings = installed.session, installed.recorder.misspellings
        build: Callable[[Mapping[str, Any]], Translate] = installed.translation
    else:
        session = Session(script, places, partial(standing_in, state))
        build = partial(_built_by_stand_in, session, package, misspellings)
    built: dict[str, Translate] = {}

    def translated(input: Any, overrides: Mapping[str, Any]) -> Document:
        of_layers = {key: value for key, value in overrides.items() if changes_a_layer(key)}
        of_code = {key.partition(".")[2]: overrides[key] for key in overrides.keys() - of_layers}
        given = {**args, **of_code}
        try:
            if (key := repr(given)) not in built:
                state.names.clear()  # so that `--set` finds the same layers in each
                built[key] = build(given)
            return built[key](input, of_layers)
        except (NeedsKeras, SpecError, UsageError) as error:
            for first in misspellings.values():  # Python would have stopped there
                raise SpecError(first) from None
            if isinstance(error, NeedsKeras):
                raise _install_advice(error, session, package) from error
            if isinstance(error, NeedsInput):
                error.clues = input_clues(script.selection, session.name, script.source)
            raise

    return partial(session.with_data_files, partial(with_settings, translated))


def _package(script: Script) -> str:
    """Return the package whose Keras the code uses: `tf_keras` or `keras`."""
    if script.file and _ASKS_FOR_LEGACY.search(script.file.read_bytes()):
        os.environ[_LEGACY] = "1"  # TensorFlow reads it on being imported, before the script runs
    used = script.selection.layer_packages if script.selection else {script.where.split(".")[0]}
    is_legacy = os.environ.get(_LEGACY) in ("1", "true", "True") and "keras" not in used
    return "tf_keras" if is_legacy or "tf_keras" in used else "keras"


def _is_keras2(package: str) -> bool:
    """Tell without importing Keras: only Keras 2 has a folder `engine`."""
    spec = find_spec(package)
    folder = Path(spec.origin).parent if spec and spec.origin else None
    return package == "tf_keras" or bool(folder and (folder / "src" / "engine").is_dir())


def _built_by_stand_in(
    session: Session, package: str, misspellings: Misspellings, args: Mapping[str, Any]
) -> Translate:
    doing = session.building
    try:
        saved = session.run(partial(_as_model, session.built(args, Layer, "a Keras model")), doing)
    except symbols.UnbuildableShape as broken:
        saved = session.run(partial(model_up_to, broken.symbol, symbols.config_of), doing)
        [saved.failure] = session.explained(broken, doing).diagnostics
    saved.name = session.name
    if find_spec(package):
        for layer in saved.walk():
            layer.measure = partial(_measure_with_keras, package, layer)
    config = ModelConfig(saved, _is_keras2(package), "Keras's rules", refused=misspellings)
    return partial(translate, config, Source(session.script.source))


def _measure_with_keras(package: str, layer: LayerConfig, call: Arguments) -> list[Any]:
    """Ask the real Keras for a call's output shapes. It is slow to import, so that waits until now."""
    from convcalc.importers.keras.live.reading import measure_recorded

    return measure_recorded(package, layer, call)


def _as_model(layer: Layer) -> LayerConfig:
    saved = layer.to_config()
    return saved if isinstance(layer, Model) else LayerConfig("", "Sequential", {}, layers=[saved])


def _with_keras_json(state: GlobalState) -> GlobalState:
    """Apply the user's keras.json, as Keras does when it starts."""
    home = Path(os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras"))
    with suppress(OSError, ValueError, AttributeError):
        config = json.loads((home / "keras.json").read_bytes())
        state.data_format = config.get("image_data_format", state.data_format)
        state.dtype = config.get("floatx", state.dtype)
    return state


def _plainly_needs_keras(script: Script) -> bool:
    """Return whether the code's text shows that the stand-in will not do."""
    if not (selection := script.selection):
        return True
    program = selection.program
    if any(map(program.is_layer_class, program.classes.values())):
        return True
    # A script that saves a model usually loads that one, which is no second candidate.
    saves = not (script.name or program.words.isdisjoint(["save", "ModelCheckpoint"]))
    saves &= not any(isinstance(each, ast.Try) for each in selection.needed)
    libraries = [e for e in selection.libraries if not (saves and e.endswith("load_model"))]
    meanings = ([each, *program.meanings(each.rpartition(".")[2])] for each in libraries)
    return not all(any(map(_is_stood_in_for, each)) for each in meanings)


def _is_stood_in_for(dotted: str) -> bool:
    """Return whether the stand-in will do. An unknown library may import the real Keras itself."""
    return look_up(dotted) is not None if dotted.startswith(KERAS_PACKAGES) else only_reads(dotted)


def _install_advice(needs: NeedsKeras, session: Session, package: str) -> UsageError:
    [found] = session.explained(needs, "").diagnostics
    span = found.span
    place = f"{span.source.name}:{span.line}: " if span and span.line else ""
    if "`tensorflow." in needs.message and ".keras." not in needs.message:
        return UsageError(f"{place}{needs.message} needs TensorFlow: run pip install tensorflow")
    advice = "run pip install keras jax" if package == "keras" else f"run pip install {package}"
    if find_spec(package):
        advice = "pass the built model to convcalc.summary, or save it and give the .keras file"
    return UsageError(f"{place}{needs.message} needs Keras itself: {advice}")
