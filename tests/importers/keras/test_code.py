"""Scripts and notebooks, read through Keras code, as that needs no framework."""

import json
import random
import shutil
import sys
from pathlib import Path
from textwrap import dedent

import pytest
from data.keras.programs import Program
from support import DATA, capped, cases, check_case, process, snapshot

from convcalc.importers.keras import code
from convcalc.importers.scripts.session import Script

HEAD = "import keras\nfrom keras import layers as L\n"
MODEL = "model = keras.Sequential([keras.Input((8, 8, 1)), L.Conv2D(4, 3), L.Conv2D(2, 1)])\n"
FIRST, SECOND = (3 * 3 + 1) * 4, (4 + 1) * 2


@pytest.fixture(autouse=True)
def without_keras(monkeypatch, tmp_path):
    monkeypatch.setattr(code, "find_spec", lambda name: None)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))


@pytest.fixture
def read(cli, tmp_path):
    """`table` on a script, which must leave every file as it was."""

    def call(text, *options, name=""):
        Path("net.py").write_bytes(
            text if isinstance(text, bytes) else (HEAD + dedent(text)).encode()
        )
        before = snapshot(tmp_path)
        ran = cli("table", f"net.py{name}", "--json", *options)
        assert snapshot(tmp_path) == before
        return ran

    return call


def counts(ran):
    assert ran.code == 0, ran.out + ran.err
    return ran.json["totals"]["params"], ran.json["totals"]["trainable"]


def notebook(*cells, picture=""):
    shown = [{"output_type": "display_data", "data": {"image/png": picture, "text/plain": ["🙂"]}}]
    code = [
        {"cell_type": "code", "source": cell.splitlines(keepends=True), "outputs": shown}
        for cell in cells
    ]
    return json.dumps({"cells": code, "nbformat": 4}, indent=1, ensure_ascii=False)


@pytest.mark.parametrize(
    "case", [c for c in cases("scripts") if c["args"][0].startswith(("keras_seq", "keras_unet"))]
)
def test_cases(cli, tmp_path, case):
    shutil.copytree(DATA / "scripts", tmp_path, dirs_exist_ok=True)
    check_case(ran := cli("table", *case["args"], "--json"), case)
    for error in ran.errors:
        assert error["line"] == 17
        assert {"input": [96, 96, 1]} in [fix.get("set") for fix in error["fixes"]]


def test_neither_framework_is_imported():
    ran = process(
        "table", DATA / "scripts/keras_sequential.py", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.err.splitlines()}
    assert (ran.code, "numpy" in imported) == (0, True)
    assert not imported & {"jax", "torch", "h5py", "keras.src"}


def test_a_training_script_is_read_without_data_training_or_saving(read):
    Path("best.h5").write_text("precious")
    ran = read("""
        import numpy as np, not_installed
        from tensorflow.keras.datasets import mnist
        from keras.layers.convolutional import Convolution2D
        from keras.callbacks import *
        (x, y), _ = mnist.load_data()
        x = np.expand_dims(x.astype("float32") / 255, -1)
        x[..., 0] = (x[..., 0] - np.mean(x)) / x.std(axis=(0, 3))
        classes = len(np.unique(y))
        class Stop(Callback):
            pass
        def trained():
            model = keras.models.Sequential()
            decay = keras.regularizers.l2(1)
            model.add(Convolution2D(4, 3, input_shape=x.shape[1:], kernel_regularizer=decay))
            model.add(L.Flatten())
            model.add(L.Dense(classes))
            model.compile(keras.optimizers.SGD(lr=0.1), keras.losses.categorical_crossentropy)
            print(model.summary(), f"{model.count_params():,}")
            history = model.fit(x, keras.utils.to_categorical(y), callbacks=[Stop(), EarlyStopping()])
            model.save("best.h5")
            return model
        model = trained()
        not_installed.plot(model)
    """)
    assert counts(ran)[0] == FIRST + (26 * 26 * 4 + 1) * 10


def test_a_huge_one_hot_array_is_only_a_shape(read):
    labels = "y = keras.utils.to_categorical(range(10**6))\n"
    ran = read(labels + "model = keras.Sequential([keras.Input((2,)), L.Dense(y.shape[1])])")
    assert counts(ran)[0] == (2 + 1) * 10**6


FUNCTIONAL = (
    "a = keras.Input((8, 8, 1))\nb = L.Conv2D(4, 3)(a)\nmodel = keras.Model(a, L.Conv2D(2, 1)(b))\n"
)


@pytest.mark.parametrize(
    ("text", "trainable"),
    [
        (MODEL + "model.trainable = False", 0),
        (MODEL + "model.layers[0].trainable = False", SECOND),
        (MODEL + "model.trainable = False\nmodel.get_layer('conv2d').trainable = True", 0),
        (
            MODEL + "def freeze(m):\n  for l in m.layers[1:]: l.trainable = False\nfreeze(model)",
            FIRST,
        ),
        (FUNCTIONAL + "base = keras.Model(a, b)\nbase.trainable = False", SECOND),
        (FUNCTIONAL + "for l in keras.Model(a, b).layers:\n  l.trainable = False", SECOND),
        (MODEL + "outer = keras.Sequential([model])\nouter.trainable = False", 0),
        # The layer that is thrown away takes the name `conv2d`, so `conv2d_1` is the model's first.
        ("L.Conv2D(1, 1)\n" + MODEL + "model.get_layer('conv2d_1').trainable = False", SECOND),
    ],
)
def test_freezing_counts_however_it_reaches_a_layer(read, text, trainable):
    assert counts(read(text, name=":model")) == (FIRST + SECOND, trainable)


def test_settings_of_keras_count_from_the_code_and_from_its_own_file(read):
    model = "model = keras.Sequential([keras.Input((1, 8, 8)), L.Conv2D(4, 3)])"
    assert (
        counts(read(f"keras.backend.set_image_data_format('channels_first')\n{model}"))[0] == FIRST
    )
    Path("keras.json").write_text('{"image_data_format": "channels_first", "floatx": "float16"}')
    assert read(model).json["totals"]["weight_bytes"] == 2 * FIRST


@pytest.mark.parametrize(
    ("layer", "said"),
    [
        ("L.Conv2D(4, 3, padding=1)", "'valid' or 'same'"),
        ("L.Conv2D(4, 3, stride=2)", "no argument `stride`"),
        ("L.Conv2D(4, (3, 3, 3))", "kernel_size"),
        ("L.Conv2d(4, 3)", "did you mean `Conv2D`"),
        ("L.Dense(4, 'Relu')", "did you mean 'relu'"),
        ("L.Convolution2D(4, 3, 3, border_mode='same')", "Keras 1"),
        ("L.Flatten", "takes layers"),
        ("L.Dense(1, name='conv2d')", "named `conv2d`"),
        ("L.Conv2D(4, 9)", "9"),
        ("L.Conv2D(4, 3, 2, dilation_rate=2)", "Keras"),
        ("L.LSTM(4)", "steps"),
    ],
)
def test_what_keras_refuses_is_an_error_at_its_line(read, layer, said):
    [error] = read(f"{MODEL}model.add({layer})").errors
    assert (error["line"], said in json.dumps(error)) == (4, True)


@pytest.mark.parametrize(
    ("call", "meant"),
    [("Conv2D(2, 1, stride=2)", "strides"), ("Conv2D(2, kernal_size=1)", "kernel_size")],
)
@pytest.mark.parametrize(
    "text",
    [
        "model = keras.Sequential([keras.Input((8, 8, 1)), L.Conv2D(4, 3), L.{}, L.Dense(2)])",
        "x = keras.Input((8, 8, 1)); y = L.{}(L.Conv2D(4, 3)(x))\n"
        "model = keras.Model(x, L.Dense(y.shape[1])(y))",
    ],
)
def test_a_misspelt_keyword_gets_the_rows_so_far_and_its_spelling(read, text, call, meant):
    ran = read(text.format(call))
    [error] = ran.errors
    assert (error["line"], f"did you mean `{meant}`?" in error["message"]) == (3, True)
    assert [row["shape"] for row in ran.json["layers"]] == [[8, 8, 1], [6, 6, 4]]


@pytest.mark.parametrize(
    "text",
    [
        "model = keras.Sequential([L.Conv2D(4, 3, input_shpe=(8, 8, 1))])",
        "model = keras.Sequential([L.Conv2D(4, 3, xyz=(8, 8, 1))])",
        "def make():\n  L.Dense(1, unit=2)\n  " + MODEL + "  return model",
    ],
)
def test_a_misspelt_keyword_is_the_error_also_where_no_row_has_it(read, text):
    [error] = read(text).errors
    assert "has no argument" in error["message"]


def test_the_keywords_of_keras_2_give_a_recurrent_layer_its_input(read):
    ran = read(
        "model = keras.Sequential([L.LSTM(3, input_length=7, input_dim=2, implementation=2)])"
    )
    assert (ran.json["layers"][0]["shape"], counts(ran)[0]) == ([7, 2], 4 * (2 + 3 + 1) * 3)


def test_a_shape_that_is_asked_after_a_fault_gives_the_fault(read):
    ran = read("""
        x = keras.Input((4, 4, 1))
        y = L.Conv2D(2, 5)(x)
        model = keras.Model(x, L.Dense(y.shape[-1])(y))
    """)
    assert [(each["code"], each["line"]) for each in ran.errors] == [("kernel-too-large", 5)]


def test_frames_in_the_batch_are_counted_and_must_come_out_again(read):
    text = """
        x = keras.Input((5, 8, 8, 1))
        y = L.Conv2D(4, 3)(keras.ops.reshape(x, (-1, 8, 8, 1)))
        z = keras.ops.reshape(y, (-1, 5, 6 * 6 * y.shape[-1]))
        model = keras.Model(x, L.Dense(z.shape[1])(z))
        folded = keras.Model(x, y)
    """
    assert read(text, name=":model").json["totals"]["macs"] == 5 * (6 * 6 * 4) * (3 * 3 + 5)
    assert [(e["code"], e["line"]) for e in read(text, name=":folded").errors] == [
        ("reshape-mismatch", 5)
    ]


def test_open_sizes_stay_open_in_the_code_and_input_fills_them(read):
    text = """
        x = keras.Input((None, None, 3))
        y = L.Conv2D(5, 3)(x)
        assert_open = {(None, None, None, 5): 7}[tuple(y.shape)]
        model = keras.Model(x, L.Conv2D(assert_open, 1)(y))
    """
    assert read(text, "--input", "1x9x8x3").json["layers"][-1]["shape"] == [7, 6, 7]


UNSIZED = "model = keras.Sequential([L.Conv2D(4, 3)])\n"


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("model.build((None, 9, 8, 1))", [9, 8, 1]),
        ("model(np.zeros((2, 9, 8, 1), 'float32'))", [9, 8, 1]),
        ("x = tf.random.normal(shape=[1, 9, 8, 1])\nx = model(x, training=False)", [9, 8, 1]),
        ("print(model.predict(np.random.rand(1, 9, 8, 1).astype('f')).shape)", [9, 8, 1]),
        ("model(keras.Input((9, 8, 1)))\nmodel(tf.ones((1, 5, 5, 1)))", [9, 8, 1]),
        ("x = tf.ones((1, 9, 8, 1))\nx = x[:, 1:]\nmodel(x)", None),
        ("x = tf.ones((1, 9, 8, 1))\nif len(x): x = x[:, 1:]\nmodel(x)", None),
        ("model(np.array([1, 9, 8, 1]))", None),
        ("model(tf.ones((1, 9, 8, 1)))\n" + UNSIZED, None),
    ],
)
def test_a_model_without_an_input_takes_the_shape_that_it_is_built_or_called_with(
    read, text, shape
):
    ran = read(f"import numpy as np, tensorflow as tf\n{UNSIZED}{text}", name=":model")
    if shape:
        assert (ran.json["layers"][0]["shape"], counts(ran)[0]) == (shape, FIRST)
    else:
        assert (ran.code, "--input" in ran.err) == (2, True)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("model = keras.applications.VGG16()", "pip install keras"),
        ("class model(keras.Model):\n  pass", "pip install keras"),
        (
            "import tensorflow as tf; model = keras.Model(x := keras.Input(3), tf.gather(x, 0))",
            "tensorflow",
        ),
        (MODEL[:-1] + "; model.add(L.Dense(model.count_params() // 2))", "`count_params`"),
        (MODEL[:-1] + "; model.add(L.Dense(model.count_params()))", "`count_params`"),
        (MODEL[:-1] + "; model.weights[0].trainable = False", "`weights`"),
        (MODEL[:-1] + "; model.layers[0].enable_lora(2)", "`enable_lora`"),
        (MODEL[:-1] + "; adapt = model.layers[0].enable_lora; adapt(2)", "`enable_lora`"),
        (MODEL[:-1] + "; model.layers[0].future_method()", "`future_method`"),
        (MODEL[:-1] + "; [each.quantize('int8') for each in model.layers]", "`quantize`"),
    ],
)
def test_code_that_needs_keras_says_where_and_how_to_install_it(read, text, said):
    ran = read(text)
    assert (ran.code, "net.py:3: " in ran.err, said in ran.err) == (2, True, True)


@pytest.mark.parametrize(
    ("text", "name", "is_keras"),
    [
        ("def make():\n  import keras\n  return keras.Sequential()", "", True),
        (
            "from tensorflow.keras.layers import *\nfrom numpy import *\nlayer = Dense(1)",
            ":layer",
            True,
        ),
        ("import torch\n" + HEAD + MODEL, "", True),
        (
            HEAD
            + "import torch\nx = keras.datasets.mnist.load_data()\nnet = torch.nn.Sequential()",
            "",
            False,
        ),
        (HEAD + MODEL + "import torch\nnet = torch.nn.Sequential()", ":net", False),
        ("from parts import make\nnet = make()", "", True),
    ],
)
def test_the_model_decides_the_framework(cli, text, name, is_keras):
    Path("net.py").write_text(text)
    Path("parts.py").write_text("import keras\ndef make():\n  return keras.Sequential()")
    before = sys.modules.keys() & {"keras", "torch"}
    assert Script(f"net.py{name}").is_keras == is_keras
    assert sys.modules.keys() & {"keras", "torch"} == before


def test_a_part_that_is_used_deep_inside_the_model_is_no_second_model(read):
    text = "base = keras.Sequential([L.Conv2D(4, 3)])\nx = keras.Input((8, 8, 1))\n"
    assert (
        counts(read(text + "model = keras.Model(x, L.Conv2D(2, 1)(base(x)))"))[0] == FIRST + SECOND
    )


def test_a_database_that_native_code_writes_is_left_alone(read):
    ran = read(
        f"import shelve\ndef make():\n  shelve.open('runs', 'n')['a'] = 1\n  {MODEL}  return model"
    )
    assert counts(ran)[0] == FIRST + SECOND


def test_a_setting_from_absent_data_is_an_error_also_where_a_layer_only_keeps_it(read):
    text = "options = {'filters': 2}\noptions['kernel_size'] = len(open('absent.csv').read())\n"
    [error] = read(f"{MODEL}{text}model.add(L.Conv2D(**options))").errors
    assert "absent.csv" in error["message"]


def test_a_temporary_file_is_allowed(read):
    text = f"import tempfile\ndef make():\n  tempfile.NamedTemporaryFile().close()\n  {MODEL}  return model"
    assert counts(read(text))[0] == FIRST + SECOND


SCRIPT = f'# größe\n{HEAD}data = "C:\\data\\images"\n{MODEL}model.add(L.Conv2D(2, 9))\n'


@pytest.mark.parametrize(
    "data",
    [
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("# größe\nimport keras", "# coding: cp1252\nimport keras  # größe")
        .replace("\n", "\r\n")
        .encode("cp1252"),
        SCRIPT.replace("# größe", "!pip install keras").encode(),
    ],
)
def test_a_script_as_windows_or_colab_saves_it(read, data):
    [error] = read(data).errors
    assert (error["code"], error["line"], error["column"]) == ("kernel-too-large", 6, 11)


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_a_script_that_python_could_not_read_either_says_so(read, encoding):
    [error] = read(SCRIPT.encode(encoding)).errors
    assert "UTF-8" in error["fixes"][0]["message"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_notebook_as_windows_saves_it(cli, encoding):
    cells = [
        each.replace("\n", "\r\n") for each in (f"%pip list\n{HEAD}", f"  {MODEL}  model.pop()")
    ]
    Path("My Lab.ipynb").write_bytes(notebook(*cells).replace("\n", "\r\n").encode(encoding))
    assert counts(cli("table", "My Lab.ipynb", "--json"))[0] == FIRST


def test_a_notebook_that_was_edited_is_read_anew(cli):
    for last, total in ("pass", FIRST + SECOND), ("model.pop()", FIRST):
        Path("lab.ipynb").write_text(notebook(HEAD, MODEL, last), encoding="utf-8")
        assert counts(cli("table lab.ipynb --json"))[0] == total


def nested(header, depth):
    return "".join(f"{' ' * level}{header}\n" for level in range(depth)) + " " * depth + "n = 1\n"


LARGE = {
    "pictures.ipynb": lambda: notebook(HEAD, MODEL, *["pass"] * 48, picture="A" * 2**20),
    "statements.py": lambda: (
        HEAD
        + "".join(f"if v{n - 1}:\n  v{n} = [v{n - 1}, {n}]\n" for n in range(1500))
        + nested("for i in range(2):", 12)
        + "!ls\n" * 3000
        + MODEL
    ),
}
TOO_MUCH = {
    "sum.py": lambda: "n = " + "1 + " * 100_000 + "1",
    "signs.py": lambda: "n = " + "-" * 100_000 + "1",
    "list.py": lambda: "n = [" + "0," * 1_000_000 + "]",
    "lines.ipynb": lambda: notebook("n = 1\n" * 60_000),
    "values.ipynb": lambda: '{"cells": [' + "{}," * 5_000_000 + "{}]}",
}


@pytest.mark.parametrize("file", LARGE)
def test_a_large_file_is_read_within_bounds(tmp_path, file):
    (tmp_path / file).write_text(LARGE[file](), encoding="utf-8")
    assert counts(capped("table", tmp_path / file))[0] == FIRST + SECOND


@pytest.mark.parametrize("file", TOO_MUCH)
def test_past_a_limit(tmp_path, file):
    (tmp_path / file).write_text(TOO_MUCH[file](), encoding="utf-8")
    assert [error["code"] for error in capped("table", tmp_path / file).errors] == ["limit"]


@pytest.mark.parametrize(
    "growth", ["model.add(L.ReLU())", "model = keras.Sequential([model, model])"]
)
def test_a_model_that_grows_too_far_is_refused(read, monkeypatch, growth):
    monkeypatch.setattr("convcalc.importers.keras.standin.symbols.MOST_LAYERS", 200)
    rounds = 10**9 if "add" in growth else 40
    ran = read(f"{MODEL}for _ in range({rounds}):\n  {growth}", name=":model")
    assert [error["code"] for error in ran.errors] == ["limit"]


ODD = """
    del model|model = None|model, *rest = model, 1|model.layers[:] = []|x = yield|global model|next()
    |async def f(): await model|class A(*model): pass|from . import *|import a.b.c as model|%time model
    |with model as (a, b): pass|match model:|model += model|(lambda: model)()|print(model, end=(m := model))
    |!echo 'it|model?|%%capture|\\0|\ud800|try: pass|setattr()|[model.add(l) for l in model.layers]|model()
    |type(model).add(model, 1)|keras.Model(model, model)|model(model)|L.Add()([model.output])|vars(model)
""".replace("\\0", "\0")


@pytest.mark.parametrize("seed", range(2))
def test_damaged_code_and_notebooks_never_crash(cli, monkeypatch, seed):
    # Code that lost its import is taken for PyTorch's, which would cost seconds to load each time.
    monkeypatch.setattr("convcalc.importers.formats.find_spec", lambda name: None)
    rng, codes = random.Random(seed), set()
    for number in range(25):
        lines = str(Program(1000 * seed + number)).splitlines()
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(lines))
            lines[at : at + rng.randrange(2)] = [rng.choice([*ODD.split("|"), *lines]).strip()]
        cut = rng.randrange(len(lines))
        document = json.loads(notebook("\n".join(lines[:cut]), "\n".join(lines[cut:])))
        if not number % 5:
            document["cells"][0][rng.choice(["source", "cell_type"])] = rng.choice(
                [None, 1, [1], {}]
            )
        Path("lab.ipynb").write_text(json.dumps(document))
        ran = cli("table lab.ipynb:model --json")
        assert ran.code in (0, 1, 2), "\n".join(lines) + ran.err
        codes.add(ran.code)
    assert codes >= {0, 1}


@pytest.mark.parametrize(
    ("units", "params"),
    [
        ("y.shape[-1]", (4 + 1) * 4),
        ("len(y.shape)", (4 + 1) * 4),
        ("y.shape[1]", None),
        ("x.shape[1:3][0]", None),
        ("max(tuple(y.shape)[1:])", None),
        ("1 + (y.shape == (None, 6, 6, 4))", None),
    ],
)
def test_another_input_stops_where_the_code_used_a_size_that_it_changes(read, units, params):
    text = f"""
        x = keras.Input((8, 8, 1))
        y = L.Conv2D(4, 3)(x)
        model = keras.Model(x, L.Dense({units})(y))
    """
    assert read(text, "--input", "8x8x1").code == 0
    ran = read(text, "--input", "12x12x1")
    if params:
        assert counts(ran)[0] == FIRST + params
    else:
        assert [(e["code"], e["line"]) for e in ran.errors] == [("unsupported-operation", 6)]
