"""`explain` and `run`."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from random_networks import random_spec
from support import analyze, process

from convcalc import load
from convcalc.engine.analysis import compute
from convcalc.report.explain import explain_lines, explanation
from convcalc.report.styled import UNLIMITED


def evaluate(expression):
    for symbol, python in (
        ("⌊", "floor("),
        ("⌈", "ceil("),
        ("⌋", ")"),
        ("⌉", ")"),
        ("·", "*"),
        ("−", "-"),
        (",", ""),
    ):
        expression = expression.replace(symbol, python)
    exact = re.sub(r"(?<![\d.])\d+(?![\d.])", r"Fraction(\g<0>)", expression)
    return eval(exact, {"floor": math.floor, "ceil": math.ceil, "Fraction": Fraction})


def test_every_printed_sum_is_true_and_is_the_engines():
    evaluated = 0
    for seed in range(400):
        analysis = compute(load(random_spec(seed)))
        for row in analysis.rows:
            for line in explain_lines(explanation(analysis, row.name)[:1], UNLIMITED):
                text = "".join(piece for piece, _ in line)
                if found := re.search(r"([\d⌊⌈(][\d⌊⌋⌈⌉()·−+/., ]*) = ([\d,]*\d)\.?$", text):
                    result = int(found[2].replace(",", ""))
                    assert evaluate(found[1]) == result, (seed, text)
                    figures = {"parameters": [row.params], "MACs": [row.macs], "size": [row.size]}
                    assert result in figures.get(
                        text.split()[0], [*row.shape, row.arriving[0].size if row.arriving else 0]
                    ), (seed, text)
                    evaluated += 1
    assert evaluated > 3000


@pytest.mark.parametrize(
    ("command", "parts"),
    [
        (
            "14x14x6 conv 16 f=5",
            ["⌊(n + 2p − f)/s⌋ + 1 = ⌊(14 + 2·0 − 5)/1⌋ + 1 = 10", "(5·5·6 + 1)·16 = 2,416"],
        ),
        (
            "lenet --layer CONV1",
            [
                "6 filters of 75 weights and a bias, 456 in all",
                "784 positions",
                "3,072 to 4,704",
                "about 14 million",
            ],
        ),
        ("6x6 conv 1 f=3", ["reads 9 of 36 inputs", "input is 3×3"]),
        ("lenet --layer fc3", ["120 × 400", "120 biases"]),
        ("7x7x1 pool 2", ["The floor drops the last cell of the input"]),
        ("8x8x1 conv 1 f=3 s=2 p=same", ["0 before and 1 after"]),
        (
            "lenet",
            ["62,006 numbers in 5 layers", f"{2 * 62006:,} more numbers", "momentum", "RMSProp"],
        ),
        (
            "14x14x6 conv 16 f=5 --format latex",
            [r"\lfloor (14 + 2\cdot 0 - 5)/1\rfloor + 1 = 10", "2{,}416"],
        ),
        ("14x14x6 conv 16 f=5 --format markdown", ["`(5·5·6 + 1)·16` = **2,416**"]),
    ],
)
def test_explain_says(cli, command, parts):
    out = cli(f"explain {command}").out
    assert [part for part in parts if part not in out] == []


def test_explain_leaves_out_terms_that_do_not_apply(cli):
    plain, full = (cli(f"explain 9x9x4 conv 4 f=3 {more}").out for more in ("", "d=2 g=2"))
    assert [(term in plain, term in full) for term in ("d·(f − 1)", "/g")] == [(False, True)] * 2


@pytest.mark.parametrize(
    "command",
    [
        "explain lenet",
        "solve lenet --for input --max 20",
        "diff lenet mnist",
        "table lenet --forward off",
    ],
)
def test_numpy_is_loaded_only_to_run(command):
    ran = process(*command.split(), env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ("convcalc.layers" in ran.err, "numpy" in ran.err) == (True, False)


def test_cat_dog_follows_the_exercise(cli):
    out = cli("run cat-dog --seed 42 --std 0.1").out
    for part in (
        "5 7 3 5 7 9 2 1 6 5 3 1",
        "5 7 6 7 9 5 3 2 3 5 1 1",
        "0 0 2.843 1.006",
        "cat  0.424",
        "dog  0.576",
    ):
        assert part in out


def test_weights_come_from_one_stream_in_layer_order(cli, tmp_path):
    samples = np.random.default_rng(5).normal(size=(3, 4))
    np.save(tmp_path / "x.npy", samples)
    rng = np.random.default_rng(7)
    scores = np.maximum(samples @ rng.normal(0, 0.5, (4, 5)), 0) @ rng.normal(0, 0.5, (5, 2))
    chances = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    data = cli(
        "run 4 fc 5 relu softmax 2 --seed 7 --std 0.5 --data x.npy --labels 1,0,1 --json"
    ).json
    assert data["layers"][-1]["values"] == pytest.approx(chances[0])
    assert data["losses"] == pytest.approx(-np.log(chances[[0, 1, 2], [1, 0, 1]]))
    assert data["cost"] == pytest.approx(np.mean(data["losses"]))


def test_edges(cli):
    layers = cli("run edges --json").json["layers"]
    assert layers[1]["values"] == [[[0], [30], [30], [0]]] * 4
    assert layers[2]["values"] == [[[30], [30]]] * 2


def test_filters_are_typed_in_the_specs_layout(cli):
    spec = (
        "layout: channels_first\ninput: {values: [[[1, 2]], [[3, 4]]]}\n"
        "layers: [{conv: 1, kernel: 1x2, weights: [[[[1, 10]], [[100, 1000]]]], bias: [0.5]}]"
    )
    assert cli("run - --json", stdin=spec).json["layers"][1]["values"] == [[[4321.5]]]


@pytest.mark.parametrize(
    ("layer", "label", "cost"),
    [
        ("fc 1 weights=[1000] sigmoid", 0, 1000),
        ("fc 1 weights=[1000] activation=sigmoid", 1, 0),
        ("softmax 2 weights=[1000,-1000]", 1, 2000),
        ("fc 2 weights=[0,0]", 1, math.log(2)),
    ],
)
def test_the_loss_is_stable_for_large_scores(cli, layer, label, cost):
    assert cli(f"run input 1 values=[1] {layer} --labels {label} --json").json[
        "cost"
    ] == pytest.approx(cost)


def test_large_arrays_are_summed_up(cli):
    layers = cli("run lenet --json").json["layers"]
    assert (layers[1]["values"], layers[1]["stats"]["min"], sum(layers[-1]["values"])) == (
        None,
        0,
        pytest.approx(1),
    )
    assert (
        cli("run lenet --json").json["layers"]
        == layers
        != cli("run lenet --json --seed 1").json["layers"]
    )


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ("--labels 1,0", "needs 1"),
        ("--labels bird", "cat or dog"),
        ("--labels 2", "0 to 1"),
        ("--data flat.npy", "m×3×2×2"),
        ("--data objects.npy", "cannot read"),
        ("--data no.npy", "cannot read"),
    ],
)
def test_run_refuses_data_that_does_not_fit(cli, options, said):
    np.save("flat.npy", np.zeros((5, 12)))
    np.save("objects.npy", np.array([{}]))
    ran = cli(f"run cat-dog {options}")
    assert (ran.code, said in ran.err) == (2, True)


def test_typed_numbers_of_the_wrong_size_are_an_error():
    assert [error.code for error in analyze("edges", set={"edges.kernel": 2}).errors] == [
        "values-mismatch"
    ]
    assert analyze("edges", input="8x8x1").errors == []
