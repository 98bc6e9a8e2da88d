"""Live models of Keras 2, which are read from their JSON."""

from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Any

from convcalc.diagnostics import Source, Span, UsageError, refuse
from convcalc.importers.keras.config import Saved, Weight
from convcalc.importers.keras.dialects import read_config
from convcalc.importers.keras.files import parse
from convcalc.importers.keras.translation import Translate, translate
from convcalc.importers.keras.wiring import symbols_in
from convcalc.layers.values import sizes
from convcalc.spec.document import Document


def _has_graph(model: Any) -> bool:
    return getattr(model, "_is_graph_network", False) or hasattr(model, "add")


def translation(model: Any, source: Source) -> Translate:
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


def read_own(
    keras: Any, model: Any, name: str, source: Source, input: Any, stated: Mapping[str, Any]
) -> Document:
    """Of a model that we had the code make, so that a subclass may be built."""
    if not _has_graph(model):
        if input is None:
            raise UsageError("the model does not know its input; give it, as in --input 32x32x3")
        x = keras.Input(sizes(input))
        output = model.call(x) if isinstance(model, keras.Model) else model(x)
        model = keras.Model(x, output, name=name)
    return translation(model, source)(input, stated)
