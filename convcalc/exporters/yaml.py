"""A network as a tidy spec."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import yaml

from convcalc.core import layers
from convcalc.core.engine.analysis import Analysis
from convcalc.core.layers import KeyTag, Layer
from convcalc.core.layers.values import Numbers, normalized
from convcalc.core.spec import convention
from convcalc.core.spec.blocks import read_args
from convcalc.core.spec.build import build
from convcalc.core.spec.declarations import Header
from convcalc.core.spec.inputs import looks_channels_first
from convcalc.core.spec.network import Network, Node
from convcalc.core.spec.overrides import by_layer
from convcalc.core.spec.yaml_reader import read_yaml
from convcalc.diagnostics import Source, SpecError
from convcalc.exporters.blocks import Part, descendants, outline
from convcalc.exporters.translator import nested

Item = dict[str, Any]

_ONE_OR_SEVERAL = {"axis", "factor", "offset", "mean", "variance", "normalized_shape"}
_PLAIN_KEYS = ("dtype", "classes", "ignore", "unused_params", "unused_frozen_params", "incomplete")
_FIRST_KEYS = ("type", "name", "from", "like", "shares")
_LAST_KEYS = ("dims", "activation", "trainable", "repeat", "expect")


def yaml_spec(analysis: Analysis) -> str:
    """Return the spec, with its blocks, repeats and arguments if those read back the same."""
    network = analysis.network
    rows = _rows(network)
    parts = outline(network)
    if network.header.args or any(part.children for part in parts):
        text = _spec_text(analysis, *_as_typed(network, parts, rows))
        with suppress(SpecError):
            again = build(read_yaml(Source("", text.encode())))
            if not any(node.problems for node in again.nodes) and _rows(again) == rows:
                return text
    return _spec_text(analysis, {}, {}, _with_claims(network, rows))


def _own_settings(node: Node, network: Network) -> Item:
    """Return a layer's keys under the type that it was given, so `softmax 10` stays as it is."""
    layer = node.layer.frame_layer
    if node.type != layer.type:
        layer = layer.copy_with(activation=None)
    frames = node.layer.per_frame
    keys = _settings(layer, network) | {"type": node.type}
    return keys | {"per_frame": frames if frames > 1 else True} if frames else keys


def _rows(network: Network) -> list[Item]:
    """Return the keys of every layer, with blocks and repeats written out."""
    nodes, rows = network.nodes, []
    for position, node in enumerate(nodes):
        keys = {"name": node.name, **_own_settings(node, network)}
        readers = (nodes[at].layer for at in network.readers[position])
        if keys["type"] == "input" and any(each.per_frame for each in readers):
            # Without its own `dims`, the spec's would be taken for those of one frame.
            keys |= {"dims": len(keys["shape"]) - 1} if len(keys["shape"]) <= 4 else {}
        if node.inputs != (position - 1,) and node.layer.arity.stop > 1:
            sources = [nodes[at].name for at in node.inputs]
            keys["from"] = sources[0] if len(sources) == 1 else sources
        if len(node.needs) > len(node.inputs):
            keys["like"] = nodes[node.needs[len(node.inputs)]].name
        if node.shares is not None:
            # A layer that says nothing else takes every setting from the owner of its weights.
            owner = nodes[node.shares]
            if node.layer == owner.layer:
                keys = {key: keys[key] for key in _FIRST_KEYS if key in keys}
            elif not keys.keys() - {*_FIRST_KEYS, "activation"}:
                keys["trainable"] = True
            keys["shares"] = owner.name
        rows.append(keys)
    return rows


def _with_claims(network: Network, rows: Iterable[Item]) -> list[Item]:
    items = []
    for keys in rows:
        expect = network.placed[keys["name"]].keys.values.get("expect")
        items.append(keys | {"expect": _plain(expect)} if expect else keys)
    return items


def _in_order(layer: Layer) -> list[str]:
    keys = (key for key in layer.fields() if key != "activation")
    return sorted(keys, key=lambda key: key != layer.main_key)


def _settings(layer: Layer, network: Network, *, fused: bool = False) -> Item:
    """Return the layer's type and the keys that differ from their defaults."""
    fields = layer.fields()
    given = {
        key: value
        for key, value in vars(layer).items()
        if value is not None and key not in layer.internal
    }
    defaults = {
        **layer.defaults(),
        **convention.defaults(network.convention, layer.type, given, fused=fused),
        "dims": network.context.dims,
        **({"stride": layer.kernel} if isinstance(layer, layers.Pool) else {}),
    }
    if isinstance(layer, layers.Input):
        given["dims"] = len(layer.shape) - 1 if 1 < len(layer.shape) <= 4 else network.context.dims
    keys: Item = {"type": layer.type}
    for key in filter(given.__contains__, _in_order(layer)):
        per_axis = key in layer.keys_tagged(KeyTag.PER_AXIS)
        tidy = _tidy(key, given[key], per_axis=per_axis)
        if tidy != _tidy(key, defaults[key], per_axis=per_axis):
            keys[fields[key].key] = tidy
    if layer.activation:
        function = _settings(layer.activation, network, fused=True)
        keys["activation"] = function if len(function) > 1 else function["type"]
    return keys


def _tidy(key: str, value: Any, *, per_axis: bool = False) -> Any:
    if isinstance(value, Numbers):
        return nested([_tidy("", number) for number in value.flat], value.shape)
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return int(value)
    if not isinstance(value, tuple | list):
        return value
    free = None if key == "channels" else -1
    # A pair of padding is one number if both its sides are.
    items = [free if item is None else _tidy("", item, per_axis=per_axis) for item in value]
    if per_axis and not isinstance(items[0], list) and items.count(items[0]) == len(items):
        return items[0]
    return items[0] if len(items) == 1 and key in _ONE_OR_SEVERAL else items


def _plain(value: Any) -> Any:
    """Turn typed text into the numbers and booleans that it spells."""
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if not isinstance(value, str):
        return value
    for read in (int, float):
        with suppress(ValueError):
            if str(number := read(value)) == value and value[-1].isdigit():
                return number
    return {"true": True, "false": False}.get(value, str(value))


def _as_typed(
    network: Network, parts: list[Part], rows: list[Item]
) -> tuple[Item, Item, list[Item]]:
    """Return the arguments, blocks and layers. A use that `--set` changed inside is expanded."""
    args = _plain(read_args(network.header.args, "the spec", None).values)
    by_short_name = {normalized(name): value for name, value in args.items()}
    changed = {name.lower() for name in by_layer(network.document.settings)}
    blocks: Item = {}
    items: list[Item] = []
    written_out: dict[str, str] = {}
    for part in parts:
        inner = list(descendants(part.children))
        if any(each.placed.name.lower() in changed for each in inner):
            items += _with_claims(network, rows[part.rows.start : part.rows.stop])
            for each in part, *inner:
                written_out[each.placed.name] = rows[each.rows[-1]]["name"]
            continue
        values = part.placed.keys.values
        typed = {
            key: part.typed[key]
            if key in part.bound and by_short_name.get(part.bound[key]) == _plain(value)
            else value
            for key, value in values.items()
        }
        item = _item(part, typed, network, "")
        references = item.keys() - {"type", "name"}
        items.append(item | {key: _renamed(item[key], written_out) for key in references})
        for use in reversed([part, *inner]):
            if use.block and use.block.name not in blocks:
                blocks[use.block.name] = _block(use, network)
    return args, blocks, items


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def _block(use: Part, network: Network) -> Item:
    assert use.block
    declared = use.block.args
    args = {name: _plain(declared.values.get(name)) for name in declared.spellings.values()}
    prefix = f"{use.placed.name}."
    items = [_item(child, child.typed, network, prefix) for child in use.children]
    definition = network.header.blocks[use.block.name]
    about = definition.get("description") if isinstance(definition, Mapping) else None
    return {"description": _plain(about), "args": args, "layers": items}


def _item(part: Part, typed: Mapping[str, Any], network: Network, prefix: str) -> Item:
    """Return one item of `layers`, tidied except for its wiring and `$arguments`."""
    placed = part.placed
    keys: Item = {"name": placed.name.removeprefix(prefix)}
    if placed.block:
        keys |= {"type": placed.block.name, **_plain(typed)}
    else:
        node = network.nodes[part.rows[0]]
        layer, settings = node.layer.frame_layer, _own_settings(node, network)
        written = (key for key in _in_order(layer) if key in settings or "$" in str(typed.get(key)))
        keys |= dict.fromkeys(written) | settings
        for key in {"activation", "trainable"} - typed.keys():  # these came from the block's use
            keys.pop(key, None)
        wiring = (*_FIRST_KEYS[2:], "repeat", "expect")
        keys |= {k: _plain(typed[k]) for k in typed if k in wiring or "$" in str(typed[k])}
    if "expect" not in placed.keys.values:  # --set and --input void the claims
        keys.pop("expect", None)
    if "$" in str(placed.raw.type) and prefix:
        keys["type"] = str(placed.raw.type)
    return keys


def _header(network: Network) -> Item:
    header, context = network.header, network.context
    keys: Item = {"name": network.name, "description": header.description}
    if network.convention != "textbook":
        keys["convention"] = network.convention
    shapes = [node.layer.shape for node in network.nodes if isinstance(node.layer, layers.Input)]
    if context.channels_first != (network.convention == "pytorch") or (
        "convention" not in keys
        and any(len(shape) == 3 and looks_channels_first(shape) for shape in shapes)
    ):
        keys["layout"] = network.layout
    if context.dims != 2 or any(len(shape) not in (1, 3) for shape in shapes):
        keys["dims"] = context.dims
    for key in _PLAIN_KEYS:
        if (value := getattr(header, key)) != Header.defaults()[key]:
            keys[key] = list(value) if isinstance(value, tuple) else value
    return {key: value for key, value in keys.items() if value is not None}


class _Dumper(getattr(yaml, "CSafeDumper", yaml.SafeDumper)):  # type: ignore[misc]
    def ignore_aliases(self, data: object) -> bool:
        return True

    def represent_text(self, text: str) -> Any:
        style = None if text.isprintable() else '"'
        return self.represent_scalar("tag:yaml.org,2002:str", str(text), style)


_Dumper.add_multi_representer(str, _Dumper.represent_text)
_Dumper.add_representer(str, _Dumper.represent_text)


def _dumped(value: Any, *, flow: bool | None = None) -> str:
    options: Item = {"sort_keys": False, "allow_unicode": True, "width": 2**30}
    return str(yaml.dump(value, Dumper=_Dumper, default_flow_style=flow, **options)).rstrip("\n")


def _pair(key: str, value: Any) -> str:
    """Return `key: value` on one line."""
    if isinstance(value, str):
        return _dumped({key: value}, flow=False)
    return _dumped({key: value}, flow=True)[1:-1]


def _layer_lines(items: Iterable[Item], indent: str) -> Iterator[str]:
    yield f"{indent}layers:"
    for keys in items:
        middle = (key for key in keys if key not in (*_FIRST_KEYS, *_LAST_KEYS))
        ordered = {key: keys[key] for key in (*_FIRST_KEYS, *middle, *_LAST_KEYS) if key in keys}
        is_tall = any(isinstance(keys.get(key), list) for key in ("values", "weights"))
        text = _dumped(ordered, flow=None if is_tall else True)
        yield f"{indent}  - " + text.replace("\n", f"\n{indent}    ")


def _spec_text(analysis: Analysis, args: Item, blocks: Item, items: list[Item]) -> str:
    network, totals = analysis.network, analysis.totals
    assert totals
    header = _header(network) | ({"args": args} if args else {})
    first, *rest = items
    is_plain_input = first == {"type": "input", "name": "input", "shape": first.get("shape")}
    if is_plain_input and rest and rest[0]["type"] != "input":
        header["input"], items = first["shape"], rest
    lines = [_pair(key, value) for key, value in header.items()]
    if blocks:
        lines += ["", "blocks:"]
        for name, block in blocks.items():
            lines.append(f"  {_dumped([name], flow=True)[1:-1]}:")
            lines += (f"    {_pair(k, block[k])}" for k in ("description", "args") if block[k])
            lines += _layer_lines(block["layers"], "    ")
        lines.append("")
    lines += _layer_lines(items, "")
    if network.named_outputs:
        lines.append(_pair("outputs", [network.nodes[at].name for at in network.outputs]))
    expect = {
        "shape": None if network.header.incomplete else list(analysis.last_output.shape),
        "params": totals.params,
        "trainable": totals.trainable if totals.non_trainable else None,
        "macs": totals.macs,
    }
    lines.append(_pair("expect", {key: n for key, n in expect.items() if n is not None}))
    if network.budgets:
        lines.append(_pair("budget", {claim.figure: claim.value for claim in network.budgets}))
    return "\n".join(lines) + "\n"
