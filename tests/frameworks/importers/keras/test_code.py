"""Keras code and live Keras models, against what Keras itself builds."""

import random
import shutil
import sys
from pathlib import Path
from textwrap import dedent

import keras
import numpy as np
import pytest
from data.keras.answers import describe, differences
from data.keras.programs import Program
from keras import layers as L
from keras import ops
from support import DATA, analyze, cases, check_case, snapshot

from convcalc.diagnostics import Source
from convcalc.importers.keras import code
from convcalc.importers.keras.live.recorder import Recorder
from convcalc.importers.keras.standin.modules import around_keras

pytestmark = pytest.mark.filterwarnings("ignore")


def built_by_keras(text):
    keras.backend.clear_session(free_memory=False)
    with around_keras(keras), Recorder(Source(""), keras).recording():
        exec(text, names := {})
    return names["model"]


@pytest.mark.parametrize("seed", range(100))
def test_the_stand_in_builds_what_keras_builds(cli, monkeypatch, seed):
    Path("net.py").write_text(text := str(Program(seed)))
    monkeypatch.setattr(code, "find_spec", lambda name: None)
    try:
        model = built_by_keras(text)
    except ValueError:
        model = None
    # Keras builds some layers whose output is empty, and fails only once they run.
    if model is None or not all(
        map(all, (answer := describe(model, values=False))["shapes"].values())
    ):
        ran = cli("table net.py:model --json")
        assert (ran.code, bool(ran.errors[0]["line"]), bool(ran.json["layers"])) == (
            1,
            True,
            True,
        ), text
    else:
        # Operators are numbered otherwise, as Keras runs a Lambda more than once.
        answer["shapes"] = {
            name: shape for name, shape in answer["shapes"].items() if "lambda" not in name
        }
        assert differences("net.py:model", answer) == [], text


@pytest.mark.parametrize("case", [c for c in cases("scripts") if c["args"][0].startswith("keras")])
def test_cases(cli, tmp_path, case):
    shutil.copytree(DATA / "scripts", tmp_path, dirs_exist_ok=True)
    before = snapshot(tmp_path)
    check_case(cli("table", *case["args"], "--json"), case)
    assert snapshot(tmp_path) == before


@pytest.fixture
def read(cli, tmp_path):
    def call(text, *options):
        Path("net.py").write_text("import keras\nfrom keras import layers as L\n" + dedent(text))
        before = snapshot(tmp_path)
        ran = cli("table", "net.py", "--json", *options)
        assert snapshot(tmp_path) == before
        return ran

    return call


def test_a_pretrained_base_needs_no_download_and_nothing_is_trained_or_run_twice(read):
    ran = read("""
        from tensorflow.keras.applications import VGG16
        def build():
            (x, y), _ = print("building") or keras.datasets.cifar10.load_data()
            y = keras.utils.to_categorical(y)
            base = VGG16(include_top=False, input_shape=x.shape[1:])
            base.trainable = False
            model = keras.Sequential([base, L.Flatten(), L.Dense(y.shape[1])])
            model.compile(keras.optimizers.Adam(), "mse")
            model.summary()
            history = model.fit(x / 255, y)
            model.save("model.keras")
            return model
    """)
    totals, head = ran.json["totals"], (512 + 1) * 10
    assert (totals["params"], totals["trainable"]) == (14_714_688 + head, head)
    assert ran.err.count("building") == 1


def test_a_saved_model_that_is_only_tried_is_no_second_model(read):
    ran = read("""
        try:
            earlier = keras.models.load_model("absent.h5")
        except Exception:
            pass
        net = keras.Sequential([keras.Input((4,)), L.Dense(3)])
        net.save("absent.h5")
    """)
    assert ran.json["totals"]["params"] == (4 + 1) * 3


def test_keras_itself_takes_over_where_the_stand_in_has_no_answer(read):
    ran = read("""
        import numpy as np
        width = L.Flatten()(np.ones((1, 2, 3))).shape[1]
        model = keras.Sequential([keras.Input((4,)), L.Dense(width)])
    """)
    assert ran.json["totals"]["params"] == (4 + 1) * 2 * 3


@pytest.mark.parametrize(
    "text",
    [
        "model.weights[0].trainable = False",
        "kernel, bias = model.layers[0].weights\nkernel.trainable = False",
        "for each in model.trainable_variables[:1]:\n    each.trainable = False",
        "def freeze(each):\n    each.trainable = False\nfreeze(model.layers[0].kernel)",
    ],
)
def test_a_single_weight_may_be_frozen(read, text):
    totals = read(f"model = keras.Sequential([keras.Input((4,)), L.Dense(3)])\n{text}").json[
        "totals"
    ]
    assert (totals["params"], totals["trainable"]) == (4 * 3 + 3, 3)


@pytest.mark.parametrize("labels", ["[0, 4, 2]", "[[0], [4]]", "[[[[1], [2]]] * 6]"])
def test_labels_become_one_hot_as_in_keras(read, labels):
    real = keras.utils.to_categorical(eval(labels))
    ran = read(f"""
        y = keras.utils.to_categorical({labels})
        model = keras.Sequential([keras.Input(y.shape), L.Dense(int(y.sum()))])
    """)
    assert ran.json["layers"][-1]["shape"] == [*real.shape[:-1], real.sum()]


def test_code_that_keras_refuses_gets_its_table_line_and_fixes(read):
    ran = read("""
        class Twice(L.Layer):
            def call(self, x):
                return 2 * x
        x = keras.Input((9, 9, 1))
        y = L.UpSampling2D()(L.MaxPooling2D()(Twice()(x)))
        model = keras.Model(x, L.Add()([x, y]))
    """)
    [error] = ran.errors
    assert (error["code"], error["line"], bool(error["fixes"])) == ("merge-mismatch", 9, True)
    assert ran.json["layers"][-1]["shape"] == [8, 8, 1]


class Block(L.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = L.Conv2D(4, 3), L.BatchNormalization()

    def call(self, x, training=None):
        return ops.relu(self.norm(self.conv(x), training=training))


class Folded(L.Layer):
    """It moves the rows into the batch, and back."""

    def __init__(self):
        super().__init__()
        self.conv = L.Conv1D(2, 1)

    def call(self, x):
        _, height, width, channels = x.shape
        return ops.reshape(self.conv(ops.reshape(x, (-1, width, channels))), (-1, height, width, 2))


class Net(keras.Model):
    def __init__(self):
        super().__init__()
        self.blocks, self.folded = [Block(), Block()], Folded()
        self.flatten, self.dropout, self.dense = L.Flatten(), L.Dropout(0.5), L.Dense(3)
        self.unused = self.add_weight(shape=(7,))

    def build(self, shape):
        self.shift = self.add_weight(shape=shape[1:])

    def call(self, x):
        x = x + self.shift
        for block in self.blocks:
            x = block(x)
        return self.dense(self.dropout(self.flatten(self.folded(x))))


def state(model):
    layers = model._flatten_layers()
    facts = [(each.built, len(each._inbound_nodes), sorted(vars(each))) for each in layers]
    return facts, [np.asarray(each).tobytes() for each in model.variables], random.getstate()


@pytest.mark.parametrize(
    "make", [Net, lambda: keras.Sequential([Block(), L.Lambda(lambda x: x[:, ::2]), L.Dense(2)])]
)
def test_a_live_model_is_left_as_it_was_and_builds_afterwards_for_any_input(make):
    model, name = make(), L.ReLU().name
    before = state(model)
    first = analyze(model, input=(9, 8, 1))
    assert state(model) == before
    assert L.ReLU().name == f"re_lu_{int(name[6:] or 0) + 1}"
    output = model(np.ones((2, 12, 12, 2)))
    before = state(model)
    built = analyze(model)
    assert state(model) == before
    assert (built.totals.params, built.rows[-1].shape) == (model.count_params(), output.shape[1:])
    assert built.totals.trainable == sum(np.size(each) for each in model.trainable_weights)
    (twin := make())(np.ones((1, 9, 8, 1)))
    assert first.totals.params == twin.count_params()


def test_a_subclass_shows_its_layers_and_a_fault_at_the_line_that_calls_it():
    kinds = [row.layer.type for row in analyze(Net(), input=(9, 8, 1)).rows]
    assert kinds[:6] == ["input", "custom", "conv", "batchnorm", "relu", "conv"]
    [error] = analyze(Net(), input=(4, 4, 1)).errors
    assert error.code == "kernel-too-large"
    assert "self.conv(x)" in error.span.source.lines[error.span.line - 1]


def test_a_subclass_with_two_inputs():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.tower = L.Dense(4)

        def call(self, inputs):
            left, right = inputs
            return self.tower(left) - self.tower(right)

    assert analyze(Pair(), input=[[5], [5]]).totals.params == (5 + 1) * 4


def test_reading_code_leaves_the_real_keras_in_place(read):
    read(
        "keras.config.set_image_data_format('channels_first')\n"
        "model = keras.Sequential([keras.Input((3,)), L.Dense(1)])"
    )
    assert (sys.modules["keras"], keras.config.image_data_format()) == (keras, "channels_last")


@pytest.mark.parametrize(
    "call",
    [
        "L.Activation('glu')(x)",
        "L.Dot(1, normalize=True)([L.Flatten()(x)] * 2)",
        "L.Softmax(axis=[1, 2])(x)",
        "L.MultiHeadAttention(2, 3, output_shape=(2, 3))(x, x)",
        "L.Bidirectional(L.LSTM(3), merge_mode=None)(L.Reshape((-1, 4))(x))[1]",
        "keras.ops.pad(x, [[0, 0], [1, 1], [1, 1], [1, 1]])",
        "x**x",
    ],
)
def test_keras_measures_a_recorded_call_that_no_layer_type_says(read, call):
    ran = read(f"x = keras.Input((6, 6, 4))\nmodel = keras.Model(x, L.Dense(2)({call}))")
    model = built_by_keras(Path("net.py").read_text())
    assert "custom" in [row["type"] for row in ran.json["layers"]]
    assert ran.json["totals"]["params"] == model.count_params()
    assert ran.json["layers"][-1]["shape"] == list(model.output.shape[1:])


@pytest.mark.parametrize(("axis", "lines"), [(-1, []), (1, [9])])
def test_another_input_stops_where_the_code_used_a_size_that_it_changes(read, axis, lines):
    text = f"""
        class Square(L.Layer):
            def call(self, x):
                return keras.ops.reshape(x, (-1, x.shape[1] * x.shape[2], x.shape[3]))
        x = keras.Input((8, 8, 1))
        y = Square()(x)
        model = keras.Model(x, L.Dense(y.shape[{axis}])(y))
    """
    assert [error["line"] for error in read(text, "--input", "12x12x1").errors] == lines


@pytest.mark.parametrize(("axis", "lines"), [(-1, []), (1, [8])])
def test_a_models_output_shape_is_such_a_size_too(read, axis, lines):
    text = f"""
        class Same(L.Layer):
            def call(self, x):
                return x
        model = keras.Sequential([keras.Input((8, 8, 1)), Same()])
        model.add(L.Dense(model.output_shape[{axis}]))
    """
    assert [error["line"] for error in read(text, "--input", "12x12x1").errors] == lines
