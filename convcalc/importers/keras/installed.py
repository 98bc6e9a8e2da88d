"""Reading with the Keras that is installed: live models, and code that the stand-in cannot read."""

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from math import prod
from pathlib import Path
from typing import Any

from convcalc.diagnostics import Source, Span, SpecError, UsageError, refuse
from convcalc.importers.keras.config import Saved, SavedCall, Weight
from convcalc.importers.keras.dialects import read_config
from convcalc.importers.keras.files import parse
from convcalc.importers.keras.recognising import LAYERS, MODELS, PACKAGES
from convcalc.importers.keras.standin import datasets
from convcalc.importers.keras.standin.modules import around_keras
from convcalc.importers.keras.standin.unknown import Inert
from convcalc.importers.keras.translation import Translate, translate
from convcalc.importers.keras.wiring import symbols_in
from convcalc.importers.scripts.patching import Around, Patches, patching
from convcalc.importers.scripts.places import Places
from convcalc.importers.scripts.session import Framework, Session
from convcalc.layers.values import sizes
from convcalc.spec.document import Document


def live_translation(model: Any) -> Translate:
    source = Source(model.name, is_file=False)
    if not hasattr(model, "symbolic_call"):
        return _of_keras2(model, source)
    from convcalc.importers.keras.live import Witness

    return partial(Witness(source).read, model, model.name)


def _has_graph(model: Any) -> bool:
    return getattr(model, "_is_graph_network", False) or hasattr(model, "add")


def _of_keras2(model: Any, source: Source) -> Translate:
    """From the configuration, with the layers' own weights and shapes."""

    def note(saved: Saved, layer: Any) -> None:
        if saved.layers is not None:
            own = {each.name: each for each in getattr(layer, "layers", None) or [layer.layer]}
            for inner in (each for each in saved.layers if each.name in own):
                note(inner, own[inner.name])
        elif layer.built:
            trained = {*map(id, layer.trainable_weights)}
            saved.weights = [
                Weight(
                    prod(each.shape), each.dtype.name, id(each) in trained or not layer.trainable
                )
                for each in layer.weights
            ]
            for call, node in enumerate(layer._inbound_nodes):
                for position, output in enumerate(symbols_in(node.outputs)):
                    saved.tell(call, position, output.shape.as_list())

    if not _has_graph(model):
        message = "a live subclass of Model is read only with Keras 3"
        advice = "give keras.Model(x, model.call(x)), where x is a keras.Input"
        raise refuse("unsupported-operation", message, Span(source), advice)
    try:
        config = read_config(parse(model.to_json().encode(), Span(source)), Span(source))
    except (NotImplementedError, TypeError, ValueError) as error:
        message = f"Keras 2 cannot tell this model's configuration: {str(error).strip()[:200]}"
        raise refuse("unsupported-operation", message, Span(source), "use Keras 3") from None
    note(config.model, model)
    return partial(translate, config._replace(stated_by="Keras"), source)


def _imported() -> Any:
    """Keras takes TensorFlow for granted, but any backend gives the same figures."""
    backend = next(filter(find_spec, ("tensorflow", "jax", "torch")), "tensorflow")
    is_chosen = "KERAS_BACKEND" in os.environ
    os.environ.setdefault("KERAS_BACKEND", backend)
    try:
        return import_module("keras")
    except Exception as error:
        raise UsageError(
            f"this code needs Keras, which cannot be imported ({error}): run pip install keras jax"
        ) from None
    finally:
        if not is_chosen:
            del os.environ["KERAS_BACKEND"]


def measure_with_keras(saved: Saved, call: SavedCall) -> list[Any]:
    """For a call that the stand-in recorded. Without Keras 3 its shape stays unknown."""
    with suppress(UsageError):
        if hasattr(_imported(), "Operation"):
            from convcalc.importers.keras.live import measure_recorded

            return measure_recorded(saved, call)
    return [None]


def _instead(function: Callable[..., Any]) -> Around:
    return Around(lambda _: function)


def _skipped(name: str) -> Around:
    return _instead(lambda *args, **kwargs: Inert(f"what `{name}` gives"))


def _without_weights(get_file: Callable[..., str]) -> Callable[..., str]:
    def getting(*args: Any, **kwargs: Any) -> str:
        is_for_weights = ".applications." in sys._getframe(1).f_globals["__name__"]
        return "" if is_for_weights else get_file(*args, **kwargs)

    return getting


def _patches(keras: Any) -> Patches:
    """Training and saving are passed over, and nothing is downloaded."""
    skipped = (
        "compile fit evaluate predict train_on_batch summary save save_weights load_weights export"
    )
    layout = keras.backend.image_data_format
    loaders = {
        f"keras.datasets.{name}": {"load_data": _instead(partial(datasets.load_data, name, layout))}
        for name in datasets.SETS
    }
    return {
        "keras": {f"Model.{name}": _skipped(name) for name in skipped.split()},
        "keras.utils": {
            "plot_model": _skipped("plot_model"),
            "to_categorical": Around(datasets.also_unloaded),
        },
        "keras.src.utils.file_utils": {"get_file": Around(_without_weights)},
        "keras.src.utils.data_utils": {"get_file": Around(_without_weights)},  # Keras 2
        **loaders,
    }


class WithKeras:
    """Code, run by the installed Keras."""

    def __init__(self, source: str) -> None:
        self.keras, self.witness = _imported(), None
        if hasattr(self.keras, "Operation"):
            from convcalc.importers.keras.live import Witness

            self.witness = Witness(Source(source))
        places = self.witness.places if self.witness else Places(Path(self.keras.__file__).parent)
        is_layer = lambda each: isinstance(each, self.keras.layers.Layer)  # noqa: E731
        self.session = Session(
            source, Framework(PACKAGES, LAYERS, MODELS, is_layer, self._context), places
        )

    @contextmanager
    def _context(self) -> Iterator[None]:
        with (
            nullcontext() if find_spec("tensorflow") else around_keras(self.keras),
            patching(_patches(self.keras)),
            self.witness.watching() if self.witness else nullcontext(),
        ):
            yield

    def translation(self, args: Mapping[str, Any]) -> Translate:
        session, witness = self.session, self.witness
        try:
            with witness.noting_shapes() if witness else nullcontext():
                model = session.built(args, self.keras.layers.Layer, "a Keras model")
        except SpecError as error:
            model = error.__context__
            model = getattr(model, "cause", model)
            if not (witness and witness.saw_fail(model)):
                raise
        read = (
            partial(witness.read, model, session.name) if witness else partial(self._read2, model)
        )
        doing = f"while calling {session.name}"
        return lambda input, stated: session.run(partial(read, input, stated), doing)

    def _read2(self, model: Any, input: Any, stated: Mapping[str, Any]) -> Document:
        """With Keras 2. The model is ours, so a subclass may be built."""
        if not _has_graph(model):
            if input is None:
                raise UsageError(
                    "the model does not know its input; give it, as in --input 32x32x3"
                )
            x = self.keras.Input(sizes(input))
            is_model = isinstance(model, self.keras.Model)
            model = self.keras.Model(
                x, model.call(x) if is_model else model(x), name=self.session.name
            )
        return _of_keras2(model, Source(self.session.source))(input, stated)
