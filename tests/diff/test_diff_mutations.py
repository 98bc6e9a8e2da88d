"""`diff` against the NumPy pass: networks that it calls the same give the same values."""

import copy
import random
import zlib
from itertools import islice, permutations

import numpy as np
from random_networks import EVERY_KIND, KINDS, MERGES, random_layer, random_spec

from convcalc import load
from convcalc.core.engine.analysis import compute
from convcalc.core.forward.context import EmptyArrays
from convcalc.core.forward.run import forward
from convcalc.diagnostics import SpecError
from convcalc.diff.comparison import compare
from convcalc.diff.report import PairReport

# Graphs in which only the order of cells, or the wiring, tells one from another.
SHUFFLING = ["permute", "permute", "reshape", "flatten", "add", "add", "multiply", "concat"]
SHUFFLING += ["subtract", "reduce", "softmax", "scale", "dense", "conv", "relu", "slice", "rescale"]
WINDOWS = ["pad", "pad", "crop", "slice", "maxpool", "conv", "conv_transpose", "relu", "sigmoid"]
WINDOWS += ["upsample", "multiply", "global_avgpool", "reduce"]
BORDERS = ["pad", "pad", "crop", "crop", "slice", "slice", "avgpool", "avgpool", "maxpool"]
BORDERS += ["relu", "relu", "relu6", "clip", "abs", "rescale", "permute", "global_maxpool"]
FAMILIES = [KINDS, [kind for kind in EVERY_KIND if kind != "custom"], SHUFFLING, SHUFFLING, WINDOWS]
FAMILIES += [BORDERS]


class ByName(EmptyArrays):
    """Each layer's weights follow from its name, so that two networks can have the same."""

    dtype, count = np.float64, 2

    def __init__(self, is_uniform):
        self.is_uniform = is_uniform

    def samples(self, position, shape, given):
        return self.given

    def draw(self, role, shape, fan_in):
        values = self.random.normal(size=() if self.is_uniform else shape) + np.zeros(shape)
        return np.abs(values) + 0.5 if role == "variance" else values / fan_in**0.5


def outputs(analysis, x, names, *, is_uniform=False):
    arrays, network, results = ByName(is_uniform), analysis.network, []
    arrays.given, rows = x, forward(network, arrays)
    for node in network.nodes:
        arrays.random = np.random.default_rng(zlib.crc32(names.get(node.name, node.name).encode()))
        results.append(next(rows).values)
    return [results[at] for at in network.outputs]


def are_close(a, b):
    return a.shape == b.shape and np.allclose(a, b, rtol=1e-5, atol=1e-7, equal_nan=True)


def owners(analysis):
    return [row.name for row in analysis.rows if row.params or getattr(row.layer, "constant", 0)]


def compute_the_same(old, new):
    """With the weights of the two matched in some way; first of all, by name."""
    x = np.random.default_rng(0).normal(size=(2, *old.rows[0].shape))
    expected, theirs = outputs(old, x, {}), owners(old)
    matchings = (dict(zip(owners(new), each, strict=False)) for each in permutations(theirs))
    return any(
        len(got := outputs(new, x, names)) == len(expected) and all(map(are_close, got, expected))
        for names in [{}, *islice(matchings, 720)]
    )


def mutated(spec, analysis, kinds, rng):
    spec = copy.deepcopy(spec)
    layers, shapes = spec["layers"], {row.name: row.shape for row in analysis.rows}
    at = rng.randrange(len(layers))
    layer, earlier = layers[at], ["input", *(each["name"] for each in layers[:at])]
    is_first = spec["layout"] == "channels_first"
    sources = layer.get("from") if isinstance(layer.get("from"), list) else [layer.get("from")]
    source = rng.choice(sources or [None]) or "input"

    def redirect(old, new, among):
        for each in among:
            if isinstance(each.get("from"), list):
                each["from"] = [new if name == old else name for name in each["from"]]
            elif each.get("from") == old:
                each["from"] = new

    match rng.choice(["key", "key", "insert", "insert", "remove", "swap", "wire", "order", "own"]):
        case "key":
            other = random_layer(rng, layer["type"], shapes[source], is_first)
            key = rng.choice(sorted({*layer, *other} - {"name", "from"}))
            layer.pop(key, None)
            layer |= {key: other[key]} if key in other else {}
        case "insert":
            kind = rng.choice(["permute", "permute", "reshape", "pad", "rescale", *kinds])
            if kind not in (*MERGES, "function", "per_frame"):
                added = random_layer(rng, kind, shapes[source], is_first)
                redirect(source, "new", [layer])
                layers.insert(at, {"name": "new", "from": source, **added})
        case "remove":
            redirect(layers.pop(at)["name"], source, layers)
        case "swap" if at and layer.get("from") == layers[at - 1]["name"]:
            first = layers[at - 1]
            redirect(layer["name"], first["name"], layers[at + 1 :])
            layer["from"], first["from"] = first.get("from"), layer["name"]
            layers[at - 1 : at + 1] = layer, first
        case "wire":
            alike = [name for name in earlier if shapes[name] == shapes[source]]
            redirect(source, rng.choice(alike), [layer])
        case "order" if len(sources) > 1:
            rng.shuffle(layer["from"])
        case "order":
            spec["outputs"] = [analysis.rows[at].name for at in analysis.network.outputs][::-1]
        case "own":
            if not layer.pop("shares", None):
                layer["shares"] = rng.choice(earlier)
    return spec


def working(spec):
    try:
        analysis = compute(load(spec))
    except SpecError:
        return None
    return None if analysis.is_broken or max(row.size for row in analysis.rows) > 9999 else analysis


def mutants(seeds, each=12):
    for seed in seeds:
        kinds, rng = FAMILIES[seed % len(FAMILIES)], random.Random(seed)
        # Axes of one size let a wrong order of them pass for the right one.
        spec = random_spec(seed, kinds, sides=rng.choice([(2, 2), (4, 4), (3, 3), (3, 6)]))
        if analysis := working(spec):
            for _ in range(each):
                other = mutated(spec, analysis, kinds, rng)
                if (changed := working(other)) and other != spec:
                    yield spec, other, analysis, changed


def judge(seeds):
    """How many mutants were called the same, and how many not."""
    verdicts = [0, 0]
    for spec, other, old, new in mutants(seeds):
        comparison = compare(old, new)
        verdicts[not comparison.is_same] += 1
        if comparison.is_same:
            assert compute_the_same(old, new), (spec, other)
        else:
            assert comparison.changes or comparison.notes, (spec, other)
            assert "the same network" not in PairReport(comparison).to_markdown()
    return verdicts


def test_what_is_called_the_same_computes_the_same():
    same, different = judge(range(120))
    assert same > 50
    assert different > 200


def judge_layouts(seeds):
    """Weights may be shuffled between layouts, so here all of one tensor's are equal."""
    verdicts = [0, 0]
    for spec, other, old, _ in mutants(seeds, 4):
        is_first = spec["layout"] == "channels_first"
        shape = np.roll(spec["input"], -1 if is_first else 1).tolist()
        moved = {"layout": "channels_last" if is_first else "channels_first", "input": shape}
        for new in filter(None, [working({**each, **moved}) for each in (spec, other)]):
            is_same = compare(old, new).is_same
            verdicts[not is_same] += 1
            if is_same and old.network.nodes[1:] and len(owners(old)) == len(owners(new)):
                x = np.random.default_rng(0).normal(size=(2, *spec["input"]))
                ends = (1, -1) if is_first else (-1, 1)
                names = dict.fromkeys(owners(old) + owners(new), "")
                expected = outputs(old, x, names, is_uniform=True)
                assert any(
                    all(
                        any(are_close(a, each) for each in in_other_layouts(b, is_first))
                        for a, b in zip(
                            expected, outputs(new, given, names, is_uniform=True), strict=True
                        )
                    )
                    for given in (np.moveaxis(x, *ends), x)
                    if given.shape[1:] == tuple(shape)
                ), (spec, other)
    return verdicts


def in_other_layouts(values, to_first):
    """With the channels moved, past any number of axes that count frames or steps."""
    for at in range(1, values.ndim):
        yield np.moveaxis(values, -1, at) if to_first else np.moveaxis(values, at, -1)


def test_what_is_called_the_same_in_two_layouts_computes_the_same():
    same, different = judge_layouts(range(1000, 1050))
    assert same > 15
    assert different > 50
