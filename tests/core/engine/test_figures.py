"""The figures beyond shapes and parameters."""

import random
import re

import numpy as np
import pytest
from random_networks import random_spec
from support import analyze

from convcalc.core.forward.context import SeededArrays
from convcalc.core.forward.run import forward


def test_lenet_json_is_as_documented(cli):
    data = cli("table lenet --json").json
    assert data["layers"][1] == {
        "name": "CONV1",
        "type": "conv",
        "from": ["input"],
        "shape": [28, 28, 6],
        "size": 4704,
        "params": (5 * 5 * 3 + 1) * 6,
        "biases": 6,
        "trainable": 456,
        "macs": 5 * 5 * 3 * 6 * 28 * 28,
        "receptive_field": [5, 5],
        "jump": [1, 1],
    }
    assert data["totals"] == {
        "params": 62006,
        "trainable": 62006,
        "macs": 352800 + 240000 + 48000 + 10080 + 840,
        "weight_layers": 5,
        "weight_bytes": 62006 * 4,
        "peak_activation_bytes": (3072 + 4704) * 4,
        "weights": 62006 - 236,
        "biases": 6 + 16 + 120 + 84 + 10,
        "non_trainable": 0,
        "unused_params": 0,
        "total_activation_bytes": (3072 + 4704 + 1176 + 1600 + 400 + 120 + 84 + 10) * 4,
    }
    assert data["diagnostics"] == []


def test_memory_follows_dtype_and_batch(cli):
    totals = cli("table lenet --json --batch 8 --set dtype=int8").json["totals"]
    assert (totals["weight_bytes"], totals["peak_activation_bytes"]) == (62006, 8 * (3072 + 4704))
    assert totals["macs"] == 651720


def test_a_skip_stays_alive_until_its_last_reader():
    analysis = analyze("4x4x1 conv 2 f=1 name=skip conv 5 f=1 conv 2 f=1 add from=skip,conv3")
    assert analysis.totals.peak_activation_bytes == 4 * 16 * (2 + 5 + 2)


def test_frozen_shared_and_running_statistics():
    spec = "8x8x4 conv 4 f=1 trainable=false conv shares=conv1 batchnorm"
    keras, pytorch = (
        analyze(spec, set={"convention": name, "layout": "channels_last"}).totals
        for name in ("keras", "pytorch")
    )
    assert (keras.params, keras.trainable, keras.macs) == (20 + 4 * 4, 2 * 4, 2 * 16 * 64)
    assert (pytorch.params, pytorch.trainable) == (20 + 2 * 4, 2 * 4)


@pytest.mark.parametrize(
    ("source", "layer", "field"),
    [
        ("vgg16", "maxpool5", (212, 212)),
        ("vgg16", "flatten1", None),
        ("alexnet", "maxpool3", (195, 195)),
        ("resnet18", "stage4", (435, 435)),
    ],
)
def test_published_receptive_fields(source, layer, field):
    analysis = analyze(source, "off")
    assert analysis.receptive_fields[analysis.network.find(layer).rows[-1]] == field


class Positive(SeededArrays):
    """With weights that cannot cancel, raising a pixel moves every output that reads it."""

    def draw(self, role, shape, fan_in):
        return np.ones(shape) * (role != "bias")


def outputs(network, samples):
    *_, last = forward(network, Positive(data=samples, dtype=np.float64))
    return last.values


WINDOWED = [
    "conv",
    "conv",
    "depthwise_conv",
    "conv_transpose",
    "maxpool",
    "avgpool",
    "upsample",
    "pad",
    "crop",
    "add",
    "concat",
]


def plain_1d_spec(seed):
    spec = random_spec(seed, WINDOWED, 4, sides=(150, 160))
    for layer in spec["layers"]:
        # Copied padding reaches across the input, and a function could hide a change.
        for key in ("activation", "padding_mode", *["mode"] * (layer["type"] == "pad")):
            layer.pop(key, None)
    return spec


def test_receptive_field_is_what_moves_when_a_pixel_changes():
    tested = 0
    for seed in (seed for seed in range(900) if random.Random(seed).choice([1, 2, 2, 2, 3]) == 1):
        analysis = analyze(plain_1d_spec(seed), "off")
        if analysis.is_broken or not (
            field := analysis.receptive_fields[analysis.rows[-1].position]
        ):
            continue
        shape, last = analysis.rows[0].output, analysis.rows[-1].output
        [length] = shape.spatial
        # Sample i has pixel i raised, in every channel.
        pixels = np.repeat(np.eye(length)[:, None], shape.channels, 1)
        moved = (
            outputs(analysis.network, pixels if shape.channels_first else pixels.swapaxes(1, 2)) > 0
        )
        moved = moved.any(1 if last.channels_first else 2)
        spans = [np.ptp(np.flatnonzero(cell)) + 1 for cell in moved.T if cell.any()]
        if field[0] < length // 2 and last.spatial[0] > 8:
            assert max(spans) == field[0], seed
            tested += 1
    assert tested > 60


def test_receptive_field_through_branches_on_unequal_axes():
    analysis = analyze(
        "20x30x1 conv 1 f=3x1 p=same name=a conv 1 f=1x5 d=2 p=same from=input name=b add from=a,b pool 2x3"
    )
    pixels = np.eye(600).reshape(600, 20, 30, 1)
    rows, columns = np.nonzero(outputs(analysis.network, pixels)[:, 5, 5, 0].reshape(20, 30))
    assert analysis.receptive_fields[4] == (np.ptp(rows) + 1, np.ptp(columns) + 1) == (3 + 1, 9 + 2)


def test_shifting_the_input_by_the_total_stride_shifts_the_map_by_one_cell(cli):
    analysis = analyze("lenet", "off")
    [stride] = {reach.shift for reach in analysis.dependences[3]}
    assert (
        f"by {stride} cells shifts this map by one cell" in cli("explain lenet --layer CONV2").out
    )
    image = np.random.default_rng(0).random((32, 32, 3))
    samples = np.stack([image, np.roll(image, stride, axis=1), np.roll(image, stride - 1, axis=1)])
    still, shifted, short = list(forward(analysis.network, SeededArrays(data=samples)))[3].values
    np.testing.assert_allclose(shifted[:, 1:], still[:, :-1], atol=1e-5)
    assert not np.allclose(short[:, 1:], still[:, :-1], atol=1e-2)


def test_flops_are_twice_the_macs_and_labelled_so(cli):
    out = cli("table 8x8x3 conv 4 f=3 --columns flops").out
    assert "2×MACs" in out
    assert out.count(f"{2 * 3 * 3 * 3 * 4 * 6 * 6:,}") == 2  # the row and the total


def test_the_jump_is_the_product_of_the_strides(cli):
    rows = cli("table 32x32x1 conv 1 f=3 s=2x1 pool 3 upsample 4 flatten --json").json["layers"]
    assert [row["jump"] for row in rows] == [[1, 1], [2, 1], [6, 3], [1.5, 0.75], None]


def test_training_memory_is_the_textbooks_sum(cli):
    out = cli("table 10 fc 20 trainable=false fc 5 --columns memory --batch 3").out
    weights, gradients, activations = 4 * (220 + 105), 4 * 105, 4 * 3 * (10 + 20 + 5)
    for copies in 1, 2, 3:  # plain descent, momentum and Adam
        assert f"{weights + copies * gradients + activations:,} bytes" in out
    assert f"{activations} bytes of activations in all" in out


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("8x9x1 conv 1 f=3 s=2", "conv1, which reads 7×9 of 8×9 cells"),
        ("11x11x1 pool 2 pool 2", "maxpool1 and maxpool2"),
        ("7x7x1 conv 1 f=3 s=2", None),
        ("8x8x1 conv 1 f=3 s=2 p=1", None),  # only padding is left unread
        ("8x8x1 conv 1 f=1 s=2", None),  # it skips cells on purpose
        ("11x11x1 pool 2 ceil_mode=true", None),
    ],
)
def test_a_stride_that_drops_cells_is_mentioned(cli, words, said):
    out = " ".join(cli(f"table {words}").out.split())
    assert f"Stride does not fit in {said}" in out if said else "Stride" not in out


def test_a_long_table_says_how_to_unfold_it(cli):
    assert "126 rows, folded to fit: --depth all" in cli("resnet50").out.splitlines()[1]
    assert "folded" not in cli("table resnet50 --depth 3").out + cli("table lenet").out


@pytest.mark.parametrize("format", ["rich", "csv", "markdown", "latex", "json"])
def test_a_blank_table_has_the_questions_and_no_answers(cli, format):
    ran = cli(f"table lenet --blank --columns all --format {format}")
    text = (ran.out + ran.err).replace(",", "")
    for given in "3072", "filters=16", "units=120", "f=5":
        assert given in text
    for answer in "28", "4704", "456", "48120", "62006", "352800", "█":
        assert not re.search(rf"(?<!\d){answer}(?!\d)", text)
