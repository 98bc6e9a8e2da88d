"""The forward pass: its independence, its agreement with the engine, and its values."""

from itertools import product

import numpy as np
import pytest
from random_networks import random_analysis

import convcalc
from convcalc.core import layers
from convcalc.core.engine.walk import walk
from convcalc.core.forward.context import EmptyArrays, SeededArrays
from convcalc.core.forward.run import forward
from convcalc.core.layers import window
from convcalc.core.layers.catalog import TYPES


def test_a_wrong_shape_rule_exits_3_and_names_the_layer(cli, monkeypatch):
    monkeypatch.setattr(window, "count_positions", lambda n, w: (n - w.kernel) // w.stride)
    ran = cli("table lenet")
    assert ran.code == 3
    assert "CONV1 gives 27×27×6, but the forward pass gives 28×28×6" in ran.err


@pytest.mark.parametrize("mode", ["values", "shapes"])
def test_a_wrong_parameter_rule_exits_3_and_names_the_layer(cli, monkeypatch, mode):
    right = layers.Dense.parameters
    monkeypatch.setattr(layers.Dense, "parameters", lambda *args: right(*args)[:1])
    ran = cli(f"table lenet --forward {mode}")
    assert ran.code == 3
    assert "FC3 has 48,000 parameters, but the forward pass counts 48,120" in ran.err


def test_the_pass_runs_when_every_rule_raises(monkeypatch):
    working = [each.network for each in map(random_analysis, range(150)) if not each.is_broken]
    networks = [convcalc.load("lenet"), *working]

    def refuse(*args):
        raise AssertionError("the forward pass called a rule")

    rules = [
        "output_shape",
        "parameters",
        "macs",
        "check",
        "windows",
        "positions",
        "named_padding",
        "sides",
        "bounds",
        "features",
    ]
    rules += ["feature_axes", "aligned", "filter_bank", "filter_count", "filter_depth", "spatial"]
    rules += ["gates", "bias_count", "directions", "widths", "projections", "shifts", "one_frame"]
    for declaration, rule in product({*TYPES.values(), layers.PerFrame}, rules):
        if hasattr(declaration, rule):
            monkeypatch.setattr(declaration, rule, refuse)
    lenet, *_ = [list(forward(network, SeededArrays())) for network in networks]
    assert [result.figures["params"] for result in lenet] == [0, 456, 0, 2416, 0, 48120, 10164, 850]
    assert lenet[4].values.shape == (1, 5, 5, 16)


def observed(network, arrays):
    rows = []
    try:
        rows += (
            (each.values.shape[1:], each.figures.get("params"), each.figures.get("macs"))
            for each in forward(network, arrays)
        )
    except ValueError:
        return rows, len(rows)
    return rows, None


@pytest.mark.parametrize("start", range(0, 1200, 100))
def test_engine_and_pass_agree_on_random_graphs_refusals_included(start):
    for seed in range(start, start + 100):
        analysis = random_analysis(seed)
        network = analysis.network
        if any(node.problems for node in network.nodes):
            continue  # a framework's refusal, made before either of the two sees the layer
        steps = list(walk(network.nodes, network.context.channels_first))
        refused = next((at for at, step in enumerate(steps) if step.errors), None)
        if refused and steps[refused].errors[0].code == "in-channels-mismatch":
            continue  # a claim, which the pass does not read
        if refused and network.nodes[refused].layer.type == "custom":
            continue  # it has no rule to disagree with
        rows = [
            (row.shape, None, None)
            if row in analysis.custom_rows
            else (row.shape, row.params, row.macs)
            for row in analysis.rows[:refused]
        ]
        expected = rows, refused
        assert observed(network, SeededArrays()) == expected, seed
        assert observed(network, EmptyArrays()) == expected, seed


def test_random_graphs_hold_every_type_and_some_refusals():
    analyses = [random_analysis(seed) for seed in range(400)]
    assert {row.layer.type for each in analyses for row in each.rows} == set(TYPES)
    assert 40 < sum(each.is_broken for each in analyses) < 200


def last_values(spec):
    *_, last = forward(convcalc.load(spec), SeededArrays(dtype=np.float64))
    return last.values[0]


@pytest.mark.parametrize(
    ("stride", "padding", "dilation", "groups"),
    [(1, 0, 1, 1), (2, 1, 1, 2), (1, 2, 2, 1), (3, 1, 2, 4)],
)
def test_convolution_equals_plain_loops(stride, padding, dilation, groups):
    rng = np.random.default_rng(0)
    image, filters, bias = (
        rng.normal(size=(7, 9, 4)),
        rng.normal(size=(8, 3, 2, 4 // groups)),
        rng.normal(size=8),
    )
    conv = {
        "filters": 8,
        "kernel": [3, 2],
        "stride": stride,
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
    }
    values = last_values(
        {
            "input": {"values": image.tolist()},
            "layers": [
                {"type": "conv", **conv, "weights": filters.tolist(), "bias": bias.tolist()}
            ],
        }
    )
    expected = (
        np.zeros(
            (
                (7 + 2 * padding - 2 * dilation - 1) // stride + 1,
                (9 + 2 * padding - dilation - 1) // stride + 1,
                8,
            )
        )
        + bias
    )
    for (row, column, out), (down, across, depth) in product(
        np.ndindex(expected.shape), np.ndindex(filters.shape[1:])
    ):
        y, x = (
            row * stride + down * dilation - padding,
            column * stride + across * dilation - padding,
        )
        if 0 <= y < 7 and 0 <= x < 9:
            channel = out // (8 // groups) * (4 // groups) + depth
            expected[row, column, out] += image[y, x, channel] * filters[out, down, across, depth]
    np.testing.assert_allclose(values, expected)


@pytest.mark.parametrize(
    ("kind", "summary"), [("maxpool", max), ("avgpool", lambda cells: sum(cells) / 6)]
)
def test_pooling_equals_plain_loops(kind, summary):
    image = np.random.default_rng(1).normal(size=(7, 8, 2))
    values = last_values({"input": {"values": image.tolist()}, "layers": [f"{kind} 3x2 s=2"]})
    expected = [
        [
            [
                summary(
                    [
                        image[y + down, x + across, channel]
                        for down in range(3)
                        for across in range(2)
                    ]
                )
                for channel in range(2)
            ]
            for x in (0, 2, 4, 6)
        ]
        for y in (0, 2, 4)
    ]
    np.testing.assert_allclose(values, expected)


def test_dense_and_softmax_equal_written_arithmetic():
    layer = {"type": "softmax", "units": 2, "weights": [[1, 0], [0, 1], [2, -1]], "bias": [0, 1]}
    scores = np.array([1 * 1 + 3 * 2, 2 * 1 + 3 * -1 + 1])
    np.testing.assert_allclose(
        last_values({"input": {"values": [1, 2, 3]}, "layers": [layer]}),
        np.exp(scores) / np.exp(scores).sum(),
    )


def test_large_convolutions_give_the_same_values_in_parts(monkeypatch):
    whole = last_values("9x11x4 conv 6 f=3 g=2 s=2 p=1")
    monkeypatch.setattr("convcalc.core.forward.weighted._VALUES_PER_PRODUCT", 500)
    np.testing.assert_allclose(last_values("9x11x4 conv 6 f=3 g=2 s=2 p=1"), whole)


@pytest.mark.parametrize(
    ("source", "option", "ran"),
    [
        ("lenet", "auto", "values"),
        ("vgg16", "auto", "shapes"),
        ("lenet", "shapes", "shapes"),
        ("lenet", "off", "off"),
        ("resnet18", "values", "values"),
    ],
)
def test_json_says_what_ran(cli, source, option, ran):
    assert cli(f"table {source} --json --forward {option}").json["forward"] == ran
