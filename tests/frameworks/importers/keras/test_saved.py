"""Models built in Keras and saved: convcalc must read Keras's totals, shapes and values."""

from inspect import signature

import keras
import numpy as np
import pytest
from data.keras import make
from data.keras.answers import describe, differences
from keras import layers as L
from keras import ops  # noqa: F401  (the cases use it)
from support import analyze

from convcalc.diagnostics import SpecError

pytestmark = pytest.mark.filterwarnings("ignore")

IMAGE, SEQUENCE, VOLUME = (9, 7, 4), (9, 4), (5, 6, 7, 2)
FIRST = {"data_format": "channels_first"}

FUNCTIONS = """
    linear relu relu6 leaky_relu elu celu selu gelu silu swish mish hard_silu hard_swish sigmoid
    hard_sigmoid hard_tanh log_sigmoid tanh softplus softsign softmax log_softmax exponential
"""

# Each case is Python, applied to an input `x`, so that a failure shows what was built.
CASES = {
    IMAGE: [
        "L.Conv2D(6, (3, 2), (2, 1), 'same', groups=2, use_bias=False, activation='relu')(x)",
        "L.Conv2D(3, 3, dilation_rate=(2, 1), activation='softmax')(x)",
        "L.Conv2D(3, 3, activation=L.LeakyReLU(0.15), trainable=False)(x)",
        "L.Conv2D(3, 3, activation=L.PReLU(shared_axes=[1, 2]))(x)",
        "L.Conv2D(3, 3, activation=L.ReLU(0.2, 0.1))(x)",
        "L.Conv2D(3, 3, activation=ops.relu6)(x)",
        "L.DepthwiseConv2D(3, 2, 'same', depth_multiplier=2)(x)",
        "L.SeparableConv2D(5, 3, depth_multiplier=2, dilation_rate=2)(x)",
        "L.Conv2DTranspose(3, 3, 2, 'same')(x)",
        "L.Conv2DTranspose(3, 2, 3)(x)",
        "L.Conv2DTranspose(3, 3, 2, 'same', output_padding=0)(x)",
        "L.MaxPooling2D(3, 2, 'same')(x)",
        "L.AveragePooling2D((3, 2), padding='same')(x)",
        "L.GlobalMaxPooling2D(keepdims=True)(x)",
        "L.AdaptiveAveragePooling2D((3, 1))(x)",
        "L.ZeroPadding2D(((1, 2), (0, 3)))(x)",
        "L.Cropping2D((1, 2))(x)",
        "L.UpSampling2D((2, 3))(x)",
        "L.UpSampling2D(interpolation='bilinear')(x)",
        "L.Resizing(12, 20)(x)",
        "L.Resizing(4, 5)(x)",
        "L.CenterCrop(4, 4)(x)",
        "L.Rescaling(1 / 255, -1)(x)",
        "L.Rescaling(np.arange(4.0), [1, 2, 3, 4])(x)",
        "L.Normalization()(x)",
        "L.Normalization(axis=None)(x)",
        "L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])(x)",
        "L.BatchNormalization(axis=1, scale=False, epsilon=0.5)(x)",
        "L.BatchNormalization(center=False, renorm=True)(x)",
        "L.LayerNormalization(axis=[1, 2], epsilon=0.5)(x)",
        "L.GroupNormalization(2, epsilon=0.5)(x)",
        "L.GroupNormalization(-1, center=False)(x)",
        "L.UnitNormalization()(x)",
        "L.RMSNormalization(epsilon=0.5)(x)",
        "L.PReLU()(x)",
        "L.ReLU(6)(x * 2)",
        "L.ReLU(1.5)(x)",
        "L.ReLU(2, 0.1)(x)",
        "L.LeakyReLU()(x)",
        "L.ELU(0.4)(x)",
        "L.Softmax(axis=1)(x)",
        "L.Dense(3, activation='gelu')(x)",
        "L.Reshape((-1, 2))(L.Permute((3, 1, 2))(x))",
        "L.SpatialDropout2D(0.2)(L.GaussianNoise(1)(L.Dropout(0.3)(x)))",
        "L.RandomZoom(0.1)(L.RandomRotation(0.1)(L.RandomFlip()(L.RandomContrast(0.1)(x))))",
        "L.Pipeline([L.RandomTranslation(0.1, 0.1), L.Rescaling(2)], name='steps')(x) + 1",
        "L.Multiply()([x, L.GlobalAveragePooling2D()(x)])",
        "L.Add()([x, x[:, 0]])",
        "L.Average()([x, -x * 3, x + 1])",
        "L.Maximum()([x, 1 - x])",
        "L.Minimum()([x, 1 - x, x / 2])",
        "L.Concatenate(axis=2)([x, x[:, :, :3]])",
        "L.Add()(inputs=[x, x])",
        "L.Rescaling(np.arange(9.0).reshape(9, 1, 1))(x)",
        "L.BatchNormalization(scale=0, center=1)(L.Conv2D(2, 1, use_bias=0)(x))",
        "ops.roll(x, (1, -2), (1, 2))",
        "ops.matmul(x, ops.transpose(x, (0, 1, 3, 2)))",
        "L.TimeDistributed(L.Conv1D(3, 2, strides=2))(x)",
        "L.TimeDistributed(L.Dense(3))(x)",
        *(f"L.Activation('{name}')(x)" for name in FUNCTIONS.split()),
        # One model with both layouts.
        f"L.Conv2D(2, 2)(L.Conv2D(2, 2)(L.Conv2D(3, 2, activation='softmax', **{FIRST})(x)))",
        f"L.Conv2D(2, 2)(L.Reshape((3, 3, 1))(L.GlobalMaxPooling2D(**{FIRST})(x)))",
        # Channels first.
        f"L.Conv2D(3, 2, activation='softmax', **{FIRST})(x)",
        f"L.Flatten(**{FIRST})(L.MaxPooling2D(**{FIRST})(x))",
        f"L.Concatenate(1)([L.Conv2D(3, 1, **{FIRST})(x), L.BatchNormalization()(x)])",
        f"L.Multiply()([L.Conv2D(3, 1, **{FIRST})(x), x[:, 0, 0]])",
        f"L.Conv2D(3, 1, **{FIRST})(x) * np.arange(3.0).reshape(3, 1, 1)",
        f"L.CenterCrop(3, 2, **{FIRST})(L.UpSampling2D(**{FIRST})(x))",
        # Operators.
        "(2 / (x * x + 1) - x) * np.arange(4.0) / 3",
        "ops.sqrt(ops.abs(x)) + x**2 + ops.log(ops.exp(x) + 1)",
        "ops.minimum(ops.maximum(x, -1), ops.clip(x * 2, 0, 1))",
        "x[:, 1:-1, ::2, :100]",
        "x[..., ::-1]",
        "x[:, None, -1, :, 1:3]",
        "ops.sum(x, (1, 2)) + ops.max(ops.mean(x, 1), -2)",
        "ops.squeeze(ops.expand_dims(ops.mean(x, -1, keepdims=True), 1), -1)",
        "ops.transpose(x, (0, 2, 3, 1))",
        "ops.stack(ops.split(x, 2, -1), 1)",
        "ops.pad(x, ((0, 0), (1, 2), (3, 0), (0, 0)), 'reflect')",
        "ops.pad(x, ((0, 0), (0, 0), (1, 0), (0, 2)), constant_values=2)",
        "ops.image.resize(ops.cast(x, 'float32'), (18, 14), 'nearest')",
        "ops.softmax(ops.gelu(ops.hard_sigmoid(ops.elu(x, 0.5))), 2)",
        "ops.normalize(x, axis=1)",
        "keras.activations.relu(x, 0.1, 2)",
        "keras.applications.densenet.preprocess_input(x[..., :3])",
    ],
    SEQUENCE: [
        "L.Conv1D(3, 3, padding='causal', dilation_rate=2)(x)",
        "L.SeparableConv1D(3, 3)(L.DepthwiseConv1D(2)(L.Conv1DTranspose(2, 3, 2)(x)))",
        "L.UpSampling1D(3)(L.Cropping1D((2, 1))(L.ZeroPadding1D((1, 3))(L.MaxPooling1D(2)(x))))",
        "L.RepeatVector(3)(L.GlobalAveragePooling1D()(x))",
        f"L.ZeroPadding1D(1)(L.AveragePooling1D(2, **{FIRST})(L.Conv1D(3, 1, **{FIRST})(x)))",
        "L.Conv3D(2, (2, 2, 3))(L.Reshape((2, 3, 3, 2))(L.Conv1D(4, 1)(x)))",
        "L.SimpleRNN(3, 'relu', use_bias=False)(x)",
        "L.GRU(3, return_sequences=True)(x)",
        "L.GRU(3, reset_after=False, bias_initializer='zeros')(x)",
        "L.Bidirectional(L.LSTM(3, unit_forget_bias=False))(x)",
        "L.MultiHeadAttention(2, 3)(x, x)",
        "L.MultiHeadAttention(2, 3, output_shape=7)(x, x[:, :5], key=x[:, 4:])",
        "L.MultiHeadAttention(2, 3, use_bias=False)(x, x, use_causal_mask=True)",
        "L.Dot((1, 1))([x, x[..., :3]])",
        "L.Dot(-1)([x, x[:, :3]])",
        "L.Dot(1)([x[:, 0], x[:, 1]])",
    ],
    VOLUME: [
        "L.MaxPooling3D((1, 2, 2))(L.Conv3D(3, (1, 2, 3), padding='same')(x))",
        "L.UpSampling3D((1, 2, 1))(L.Cropping3D(((1, 0), (0, 2), (1, 1)))(x))",
        "L.TimeDistributed(L.Flatten())(L.TimeDistributed(L.Conv2D(3, 3, 2))(x))",
        "L.TimeDistributed(L.GlobalMaxPooling2D())(L.TimeDistributed(L.MaxPooling2D())(x))",
        "L.TimeDistributed(L.BatchNormalization())(x)",
        "L.TimeDistributed(L.TimeDistributed(L.SeparableConv1D(3, 2, activation='softmax')))(x)",
        "L.TimeDistributed(L.Permute((3, 1, 2)))(L.TimeDistributed(L.UpSampling2D())(x))",
    ],
}


def built(shape, code):
    x = keras.Input(shape)
    return keras.Model(x, eval(code, {**globals(), "x": x}))


def assert_read_right(model, folder, suffixes=("json", "h5"), **options):
    answer = describe(model, **options)
    answer["shapes"].pop("steps", None)  # a Pipeline has a row for each of its layers
    assert differences(model, answer) == []
    for suffix in suffixes:
        assert differences(make.save(model, folder / f"model.{suffix}"), answer) == []


@pytest.mark.parametrize(("shape", "code"), [(s, c) for s, codes in CASES.items() for c in codes])
def test_a_layer_or_operator_is_read_as_keras_runs_it(shape, code, tmp_path):
    assert_read_right(built(shape, code), tmp_path)


@pytest.mark.parametrize("build", make.FILES)
def test_the_saved_models_are_read_from_this_keras_too(build, tmp_path):
    assert_read_right(build(), tmp_path, make.FILES[build])


def test_every_augmentation_layer_keeps_its_shape_and_holds_no_weights(tmp_path):
    x, outputs = keras.Input((16, 16, 3)), []
    for name in dir(L):
        if name.startswith(("Rand", "AugMix", "AutoContrast", "CutMix", "MixUp", "Solar")):
            keys = signature(getattr(L, name).__init__).parameters.values()
            needed = [key.name for key in keys if key.default is key.empty][1:-1]
            values = dict.fromkeys(needed, 12 if name == "RandomCrop" else 0.5)
            outputs.append(getattr(L, name)(**{"factor": 4} if "Poster" in name else values)(x))
    assert len(outputs) > 20
    assert_read_right(keras.Model(x, outputs), tmp_path, ["json"], values=False)


def small_base():
    x = keras.Input(IMAGE)
    y = L.BatchNormalization()(L.Conv2D(2, 3)(x))
    return keras.Model(x, [y, L.Conv2D(3, 3)(y)])


@pytest.mark.parametrize("frozen", ["base", "whole"])
def test_a_layer_thawed_inside_a_frozen_model(frozen, tmp_path):
    base, x = small_base(), keras.Input(IMAGE)
    model = keras.Model(x, L.Dense(2)(base(x)[1]))
    (base if frozen == "base" else model).trainable = False
    base.layers[-1].trainable = True
    assert_read_right(model, tmp_path)


def test_named_inputs_and_outputs_of_a_nested_model(tmp_path):
    b, a = keras.Input((3,), name="b"), keras.Input((5,), name="a")
    inner = keras.Model({"z": a, "y": b}, {"q": L.Dense(2)(a), "p": L.Dense(4)(b)})
    c = keras.Input((3,), name="c")
    listed = keras.Model([c, b], L.Subtract()([c, 2 * b]))
    one, two = keras.Input((3,)), keras.Input((5,))
    results = inner({"z": two, "y": one})
    ends = [L.Dense(7)(results["q"]), results["p"], listed({"b": -one, "c": one})]
    assert_read_right(keras.Model([one, two], L.Concatenate()(ends)), tmp_path)


def test_a_model_shared_by_two_nested_models_counts_once(tmp_path):
    core = keras.Sequential([L.Dense(3), L.Dense(3)])
    x = keras.Input((3,))
    y = keras.Sequential([core])(keras.Sequential([L.Dense(3), core])(x))
    assert_read_right(keras.Model(x, y), tmp_path, ["keras"])


def test_input_fills_the_open_sizes_of_a_nested_application(tmp_path):
    def model(shape):
        keras.backend.clear_session()
        with keras.StatelessScope(initialize_variables=False):
            base = keras.applications.MobileNetV3Small(shape, weights=None, include_top=False)
            base.trainable = False
            return keras.Sequential([keras.Input(shape), base, L.GlobalMaxPooling2D(), L.Dense(2)])

    path = make.save(model((None, None, 3)), tmp_path / "open.json")
    answer = describe(model((96, 160, 3)), values=False)
    assert differences(path, answer, input="96x160x3") == []


class Dense(L.Layer):
    """Someone's own class, under the name of one of Keras's."""

    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units, self.hidden = units, L.Dense(8)
        self.norm, self.last = L.BatchNormalization(), L.Dense(units)

    def call(self, x):
        return self.last(self.norm(self.hidden(x)))


class Gate(L.Layer):
    def build(self, shape):
        self.gate = self.add_weight(shape=shape[1:], dtype="float16")
        self.gain = self.add_weight(shape=())

    def call(self, x):
        return (x * self.gate * self.gain)[:, ::2]


def own_function(x):
    return x * x


def quantized(layer):
    layer.build((None, *SEQUENCE))
    layer.quantize("int8")
    return layer


# No layer type says these exactly, or convcalc's fresh weights are not Keras's.
FIGURES_ONLY = {
    IMAGE: [
        "L.Lambda(lambda x: x[:, 1:] / 2)(x)",
        "L.Lambda(lambda x: ops.sin(x))(x)",
        "keras.Sequential([L.Lambda(lambda x: x[:, 1:]), L.Dropout(0.1), L.Dense(2), Gate()])(x)",
        "L.TimeDistributed(L.Lambda(lambda x: x[:, 1:]))(x)",
        "Gate(trainable=False)(x)",
        "Dense(5)(x)",
        "(lambda shared: shared(shared(x)))(Dense(4))",
        "L.Conv2D(3, 3, activation=own_function)(x)",
        "L.Conv2D(3, 3, activation='tanh_shrink', dtype='float16')(L.Conv2D(2, 1)(x))",
        "L.BatchNormalization(dtype='bfloat16')(L.Dense(2, dtype='mixed_float16')(x))",
        "L.ReLU(threshold=1)(L.AlphaDropout(0.1)(x))",
        "L.UpSampling2D((2, 3), interpolation='lanczos3')(x)",
        "L.Resizing(5, 11, 'nearest')(L.Resizing(8, 8, 'bicubic')(x))",
        "L.LayerNormalization(rms_scaling=True)(L.GroupNormalization(7, axis=2)(x))",
        "L.Resizing(8, 14, crop_to_aspect_ratio=True)(x)",
        "L.Resizing(18, 22, pad_to_aspect_ratio=True)(x)",
        "L.CenterCrop(8, 14)(x)",
        "L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1], invert=True)(x)",
        "L.GroupNormalization(3, axis=1)(x)",
        "ops.swapaxes(x, 1, -1)",
        "x[..., :1] * np.ones(3)",
        "L.SpectralNormalization(L.Dense(2))(x)",
        "L.ConvLSTM1D(3, 2, strides=2)(x)",
        "L.ConvLSTM1D(3, 3, padding='same', return_sequences=True, use_bias=False)(x)",
        "x * np.ones((9, 7, 1)) + ops.cumsum(x, 1)",
        "L.Embedding(11, 3)(x)",
    ],
    SEQUENCE: [
        "L.Conv1D(2, 3, lora_rank=2)(L.Dense(2, lora_rank=1)(x))",
        "L.MultiHeadAttention(2, 3, 5)(x, x)",
        "quantized(L.Dense(6))(x)",
        "L.LSTM(3, go_backwards=True)(x)",
        "L.Add()(L.LSTM(3, return_state=True)(x))",
        "L.GRU(4)(x, initial_state=x[:, 0])",
        "L.Bidirectional(L.GRU(3, return_sequences=True), 'sum')(x)",
        "L.LSTM(2)(L.Embedding(11, 3, mask_zero=True)(x[..., 0]))",
        "L.MultiHeadAttention(2, 3)(x, x, return_attention_scores=True)[1]",
        "L.MultiHeadAttention(2, 3)(x, x, attention_mask=ops.matmul(x, L.Permute((2, 1))(x)))",
        "L.Attention(use_scale=True)([x, x])",
        "L.EinsumDense('abc,cd->abd', (9, 5), bias_axes='d')(x)",
    ],
    VOLUME: [
        "L.ConvLSTM2D(3, (2, 3))(x)",
        "x // 2 + (x > 0)",
        "ops.reshape(L.Conv2D(3, 3)(ops.reshape(x, (-1, 6, 7, 2))), (-1, 5, 60))",
    ],
    (2, *VOLUME): ["L.TimeDistributed(L.Conv3D(2, 3))(x)"],
}


@pytest.mark.parametrize(
    ("shape", "code"), [(s, c) for s, codes in FIGURES_ONLY.items() for c in codes]
)
def test_any_other_layer_has_the_figures_that_keras_gives(shape, code, tmp_path):
    model = built(shape, f"L.Dense(2)({code})")
    stored = sum(np.asarray(weight).nbytes for weight in model.weights)
    for source in model, *(make.save(model, tmp_path / f"model.{s}") for s in ("keras", "h5")):
        analysis = analyze(source)
        totals = analysis.totals
        assert (totals.params, totals.weight_bytes) == (model.count_params(), stored), source
        if not (str(source).endswith(".h5") and "Sequential" in code):  # which tells no shapes
            assert analysis.rows[-1].shape == model.output.shape[1:]
        # A file does not say which of a custom layer's own tensors are trained.
        if source is model or "quantized" not in code:
            assert totals.trainable == describe(model, values=False)["trainable"], source


def test_a_convolutional_lstm_has_two_convolutions_for_each_gate():
    totals = analyze(built(VOLUME, "L.ConvLSTM2D(3, (2, 3))(x)")).totals
    assert totals.macs == 4 * 5 * (5 * 5 * 3) * (2 * 3) * (2 + 3)


@pytest.mark.parametrize("code", ["ops.mean(x)", "x[0]", "ops.concatenate([x, x])"])
def test_an_operator_on_the_batch_is_refused(code, tmp_path):
    with pytest.raises(SpecError, match="cannot express"):
        analyze(make.save(built(IMAGE, code), tmp_path / "model.json"))


@pytest.mark.parametrize("wrap", [L.TimeDistributed, lambda layer: keras.Sequential([layer])])
def test_json_is_refused_where_a_layer_may_be_shared(wrap, tmp_path):
    def model(first, second):
        x = keras.Input(SEQUENCE)
        return keras.Model(x, wrap(second)(wrap(first)(x)))

    shared = model(dense := L.Dense(4, name="both"), dense)
    with pytest.raises(SpecError, match="`both` is in the model twice"):
        analyze(make.save(shared, tmp_path / "shared.json"))
    apart = model(L.Dense(4), L.Dense(4))
    unlike = model(L.Dense(5, name="one"), L.Dense(5, name="one"))  # the inputs differ in width
    for each, suffix in (shared, "keras"), (apart, "json"), (unlike, "json"):
        totals = analyze(make.save(each, tmp_path / f"model.{suffix}")).totals
        assert totals.params == each.count_params()


def test_two_files_of_one_model_with_a_custom_row_are_the_same(cli, tmp_path):
    models = {name: built(SEQUENCE, "L.LSTM(3, go_backwards=True)(x)") for name in "ab"}
    models["other"] = built(SEQUENCE, "L.LSTM(3, 'relu', go_backwards=True)(x)")
    for name, model in models.items():
        make.save(model, tmp_path / f"{name}.keras")
    assert cli("diff a.keras b.keras --exit-code").code == 0
    assert cli("diff a.keras other.keras --exit-code").code == 1
