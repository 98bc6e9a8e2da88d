"""A JSON Schema for editors, made from the same declarations that read a spec."""

from collections.abc import Iterable, Mapping
from typing import Any

from convcalc.core.layers import Dense, Layer
from convcalc.core.layers.catalog import NAMES, TYPES, spelling_of
from convcalc.core.layers.key_schema import Field, KeySchema
from convcalc.core.spec.build import NETWORK_KEYS
from convcalc.core.spec.declarations import Budget, Header, LayerExpect, NetworkExpect, Wiring
from convcalc.core.spec.entries import spellings_for

Schema = dict[str, Any]

_EVERY_LAYER = ["type", *spellings_for(Layer)]


def _pattern(names: Iterable[str]) -> str:
    """Match the names in any letter case, with `_` and `-` anywhere. `#` is 1d, 2d or 3d."""

    def spelled(name: str) -> str:
        letters = (f"[{each}{each.upper()}]" if each.isalpha() else each for each in name)
        return "[-_]?".join(letters).replace("#", "[123][dD]")

    return f"^({'|'.join(map(spelled, names))})$"


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _type_and_default(field: Field) -> Schema:
    # Text is always among the types: `50k`, `5x5` and `$name` are text.
    kept = {"type": [*field.reader.json_types.split(), "string", "null"]} if field.reader else {}
    has_default = isinstance(field.default, int | float | str)
    return kept | {"default": field.default} if has_default else kept


def _keys(
    declarations: Iterable[type[KeySchema]], spellings: Mapping[str, str], special: Schema
) -> Schema:
    """Return the schema of a mapping. `special` has the keys that no declaration describes."""
    declared = (field for each in declarations for field in each.fields().values())
    known = {field.key: _type_and_default(field) for field in declared} | special
    fields = {key: known.get(key, {}) for key in spellings.values()}
    shared = [_ref("key_of_every_layer")] if "type" in fields else []
    own = _pattern(each for each in spellings if not (shared and each in _EVERY_LAYER))
    patterns = [*shared, {"pattern": own}, _ref("joined_key")]
    # The patterns decide, but what a person is shown is the list.
    names = {"if": {"anyOf": patterns}, "else": {"enum": list(fields)}}
    return {"type": "object", "properties": fields, "propertyNames": names}


def _figures_schema(declaration: type[KeySchema]) -> Schema:
    return {**_keys([declaration], declaration.spellings(), {}), "type": ["object", "null"]}


def _layer_keys(kind: str) -> Schema:
    own = TYPES.get(kind, TYPES["maxpool" if kind == "pool" else "identity"])
    declarations = [own, Dense] if kind == "softmax" else [own]
    spellings = {name: key for each in declarations for name, key in spellings_for(each).items()}
    spellings |= {"type": "type", **({"mode": "mode"} if kind == "pool" else {})}
    special: dict[str, Schema] = {
        "type": {"type": "string"},
        "expect": _ref("expect"),
        "mode": {"type": "string"},
        "shape": {"type": ["array", "string", "integer", "object"]},
    }
    return _keys([*declarations, Wiring], spellings, special)


def spec_schema() -> Schema:
    # Types that take the same keys share one definition.
    names: dict[str, list[str]] = {}
    definitions: Schema = {}
    for name, spelling in NAMES.items():
        kind = spelling.type
        same = kind if kind in ("pool", "activation", "softmax") else TYPES[kind].__name__
        if same not in definitions:
            definitions[same] = _layer_keys(kind)
        names.setdefault(same, []).extend(
            [name, f"{name}#"] if spelling_of(f"{name}2d") else [name]
        )
    by_type = [
        {"if": {"properties": {"type": {"pattern": _pattern(spelled)}}}, "then": _ref(same)}
        for same, spelled in names.items()
    ]
    is_untyped = {"type": "object", "not": {"required": ["type"]}}
    short_forms = {
        _pattern(spelled): {"if": is_untyped, "then": _ref(same)} for same, spelled in names.items()
    }
    definitions["key_of_every_layer"] = {"pattern": _pattern(_EVERY_LAYER)}
    # These are `expect.params`, `expected_shape`, and what YAML makes of the end of `(3, 3)` inside { }.
    definitions["joined_key"] = {"pattern": r"^(expect(ed)?[._]|(budget|args)\.|-?\d+\)*$)"}
    definitions["expect"] = _figures_schema(LayerExpect)
    definitions["layer"] = {
        "type": ["object", "string", "array"],
        "properties": {"type": {"type": "string", "examples": list(TYPES)}},
        # A type that is not listed may be a block, whose keys only convcalc can check.
        "if": {"type": "object", "required": ["type"]},
        "then": {"allOf": by_type},
        "else": {"patternProperties": short_forms},
    }
    definitions["layers"] = {
        "type": ["array", "object", "string"],
        "items": _ref("layer"),
        "additionalProperties": _ref("layer"),
    }
    block = {
        "type": ["object", "array"],
        "items": _ref("layer"),
        "properties": {
            "args": {"type": "object"},
            "description": {"type": "string"},
            "layers": _ref("layers"),
        },
        "additionalProperties": False,
    }
    special = {
        "layers": _ref("layers"),
        "blocks": {"type": "object", "additionalProperties": block},
        "args": {"type": "object"},
        "expect": _figures_schema(NetworkExpect),
        "budget": _figures_schema(Budget),
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "convcalc spec",
        **_keys([Header], dict.fromkeys(NETWORK_KEYS, "layers") | Header.spellings(), special),
        "definitions": definitions,
    }
