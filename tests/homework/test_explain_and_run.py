"""`explain` and `run`."""

import math
import re
from fractions import Fraction

import numpy as np
import pytest
from random_networks import random_analysis
from support import analyze, process

from convcalc.core.table.styled import UNLIMITED
from convcalc.homework.explain.report import Explanation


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
    for seed in range(300):
        analysis = random_analysis(seed)
        for row in analysis.rows:
            explanation = Explanation(analysis, row.name)
            del explanation.sections[1:]
            for line in explanation.to_lines(UNLIMITED):
                text = "".join(piece for piece, _ in line)
                if found := re.search(r"([\d⌊⌈(][\d⌊⌋⌈⌉()·−+/., ]*) = ([\d,]*\d)\.?$", text):
                    result = int(found[2].replace(",", ""))
                    assert evaluate(found[1]) == result, (seed, text)
                    frame = row.one_frame
                    figures = {
                        "parameters": [row.params],
                        "MACs": [row.macs],
                        "FLOPs": [row.flops],
                        "size": [row.size],
                        "receptive": analysis.receptive_fields[row.position],
                        "jump": analysis.jumps[row.position],
                    }
                    sizes = [*row.shape, *(shape.size for shape in frame.arriving)]
                    assert result in figures.get(text.split()[0], sizes), (seed, text)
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
        ("32x32x3 conv 8 f=3 s=2 conv 8 f=5", ["r_prev + (f − 1)·j_prev = 3 + (5 − 1)·2 = 11"]),
        ("4 fc 3", ["4·3 = 12", "2·MACs = 2·12 = 24", "if yours calls it one"]),
        ("n=7 f=3 s=2 p=1 d=2", ["⌊(7 + 2·1 − (2·(3 − 1) + 1))/2⌋ + 1 = 3"]),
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
    assert ("convcalc.core.layers" in ran.err, "numpy" in ran.err) == (True, False)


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


@pytest.mark.parametrize(
    "words",
    [
        "5x5x2 conv 3 f=3 s=2 p=1 name=it",
        "layout=channels_first 4x5x6 conv 2 f=2x3 d=2 g=2 bias=[1,-2] name=it",
        "4x4x2 depthwise_conv 3 m=2 p=1 padding_mode=reflect name=it",
        "3x3x2 conv 2 f=1 weights=[[1,2],[3,4]] name=one conv shares=one name=it",
        "dims=1 7x2 conv 2 f=3 p=causal name=it",
        "5x5x2 maxpool 3 s=2 p=1 name=it",
        "6x6x1 avgpool 3 s=2 p=1 ceil=true name=it",
        "5x5x1 avgpool 2 p=same name=it",
        "layout=channels_first 3x2x2 fc 4 name=it",
    ],
)
def test_each_cell_worked_by_hand_comes_to_the_passes_value(cli, words):
    data = cli(f"run {words} --layer it --json").json
    assert len(data["cells"]) == math.prod(data["layers"][-1]["shape"])
    for cell in data["cells"]:
        assert eval(cell["working"].replace("·", "*")) == pytest.approx(cell["value"], abs=0.01)


def test_a_sum_that_is_0_by_hand_shows_no_rounding_error(cli):
    ran = cli("run values=[[2,0],[5,6]] conv 1 f=2 weights=[[1,0],[0,-1/3]] --layer conv1")
    assert ran.out.endswith("6·(-1/3) = 0\n\n  0\n")


def test_a_blur_by_hand(cli):
    blur = "conv 1 f=2 weights=[[1/9,1/9],[1/9,-1/3]] bias=[-9] act=relu"
    out = cli(f"run input 2x2x1 values=[[9,18],[27,3]] {blur} --layer conv1").out
    assert "9·(1/9) + 18·(1/9) + 27·(1/9) + 3·(-1/3) + (-9) = -4, and relu gives 0" in out


@pytest.mark.parametrize(
    ("layout", "said"),
    [("channels_last", "row by row"), ("channels_first", "one matrix per channel.")],
)
def test_a_block_that_reads_either_way_says_how_it_was_read(cli, layout, said):
    block = str(np.arange(27).reshape(3, 3, 3).tolist()).replace(" ", "")
    out = cli(f"run layout={layout} input 3x3x3 values={block} conv 1 f=3 weights={block}").out
    assert len(re.findall(f"The 3×3×3 (?:values|weights) were read (?:as )?{said}", out)) == 2


@pytest.mark.parametrize("layer", ["reduce mode=mean", "fc 2", "batchnorm", "flatten", "softmax"])
def test_explain_takes_an_empty_axis(cli, layer):
    assert cli(f"explain 8 custom operation=nms shape=[0,4] {layer}").code == 0


def test_run_refuses_a_custom_row_by_name(cli):
    [error] = cli("run 8 custom operation=fft name=spectrum --json").errors
    assert (error["code"], error["layer"]) == ("cannot-run", "spectrum")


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


@pytest.mark.parametrize(("token", "codes"), [(4, []), (5, ["cannot-run"]), (-1, ["cannot-run"])])
def test_a_token_id_must_be_in_the_vocabulary(cli, token, codes):
    ran = cli(f"run values=[0,{token}] embedding 2 vocabulary=5 --json")
    assert [error["code"] for error in ran.errors] == codes
