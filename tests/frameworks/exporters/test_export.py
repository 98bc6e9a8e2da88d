"""Exported modules, run on the real engines against the NumPy pass."""

import re
import subprocess
import sys
from contextlib import ExitStack
from unittest.mock import patch

import keras
import numpy as np
import pytest
import torch
from networks_to_export import (
    LAYERS,
    ONLY_FOR_KERAS,
    ONLY_FOR_PYTORCH,
    SEQUENCES,
    SETTINGS,
    STRUCTURES,
    conv,
    net,
    random_blocks,
    working_networks,
)
from random_networks import EVERY_KIND, KINDS
from support import BUNDLED, ROOT, analyze

from convcalc.core import layers
from convcalc.core.forward.context import EmptyArrays
from convcalc.core.forward.run import forward
from convcalc.diagnostics import SpecError
from convcalc.diff.comparison import compare
from convcalc.diff.pairs import input_for_code
from convcalc.diff.report import PairReport
from convcalc.diff.strides import kept_axes, kept_by_inputs
from convcalc.exporters.keras import keras_module
from convcalc.exporters.pytorch import pytorch_module

# The weights that a spec cannot type, a separable convolution's, are all this.
UNTYPED = 0.125
BATCH = 2
RECURRENT = ("rnn", "gru", "lstm")


def built(code):
    names = {}
    exec(compile(code, "exported.py", "exec"), names)
    return names["build"]()


def moved(values, analysis, kept, *, channels_first):
    """The first `kept` axes count frames or steps."""
    if analysis.network.context.channels_first == channels_first or kept + 1 >= values.ndim:
        return values
    return np.moveaxis(values, *((-1, kept + 1) if channels_first else (kept + 1, -1)))


def pattern(shape):
    """Uneven numbers that a transposed tensor has too, transposed."""
    terms = (at * size + 0.3 * at * at for at, size in zip(np.indices(shape), shape, strict=True))
    return (np.sin(1 + sum(terms)) / 2).astype(np.float32)


def with_typed_weights(spec, settings=None):
    """The network with random numbers typed in, so that every engine has the same weights."""
    rng, settings = np.random.default_rng(0), dict(settings or {})
    for row in analyze(spec, forward="off", set=settings).rows:
        layer = (row := row.one_frame).layer
        if not isinstance(layer, layers.Convolution | layers.Dense) or row.node.shares is not None:
            continue
        is_dense = isinstance(layer, layers.Dense)
        shape = (
            (layer.features(row.arriving[0]), layer.units)
            if is_dense
            else layer.filter_bank(row.arriving[0])
        )
        if "weights" in layer.fields():
            spread = np.prod(shape[:1] if is_dense else shape[1:]) ** -0.5
            settings[f"{row.name}.weights"] = rng.normal(0, spread, shape).round(3).tolist()
        if layer.bias:
            settings[f"{row.name}.bias"] = rng.normal(size=shape[is_dense]).round(3).tolist()
    return analyze(spec, forward="off", set=settings)


class Known(EmptyArrays):
    count = BATCH

    def samples(self, position, shape, given):
        values = np.random.default_rng(position).normal(size=(BATCH, *shape))
        return (np.abs(values) % 2 // 1 if self.takes_ids else values).astype(np.float32)

    def draw(self, role, shape, fan_in):
        if isinstance(
            self.layer,
            layers.Embedding | layers.LearnedTensor | layers.Recurrent | layers.Attention,
        ):
            return pattern(shape) if role != "slope" else super().draw(role, shape, fan_in)
        return (
            np.full(shape, UNTYPED, self.dtype)
            if role == "weight"
            else super().draw(role, shape, fan_in)
        )


def ends(analysis, *, channels_first):
    """The NumPy pass's inputs, and its outputs with the scores before their last function."""
    arrays, results = Known(), []
    arrays.takes_ids = takes_ids(analysis)
    rows = forward(analysis.network, arrays)
    for row in analysis.rows:
        arrays.layer = row.one_frame.layer
        results.append(next(rows))
    inputs = [
        moved(results[at].scores, analysis, kept, channels_first=channels_first)
        for at, kept in kept_by_inputs(analysis).items()
    ]
    outputs = analysis.network.outputs
    return inputs, [(analysis.rows[at], results[at].values, results[at].scores) for at in outputs]


def takes_ids(analysis):
    return any(row.layer.type == "embedding" for row in analysis.rows)


def assert_trainable(count, analysis, code):
    """Only the number of a recurrent gate's biases is the framework's to choose."""
    assert f"has {count:,} trainable parameter" in " ".join(code.split()), code
    assert count == sum(row.trainable for row in analysis.rows) or "Each gate has" in code, code


def assert_close(got, candidates, analysis, code, *, channels_first, by_value):
    """An output of a network over frames or steps may have those in front."""
    has_front = any(kept_axes(row) for row in analysis.rows)
    expected = [
        moved(values, analysis, kept, channels_first=channels_first)
        for values in candidates
        for kept in range(values.ndim if has_front else 1)
    ]
    assert any(
        got.shape == each.shape
        and (not (by_value and np.isfinite(each).all()) or np.allclose(got, each, 2e-3, 2e-3))
        for each in expected
    ), code


def fill_pytorch(model, code):
    def fill(tensor, parts=1):
        one = (len(tensor) // parts, *tensor.shape[1:])
        tensor.data.copy_(torch.tensor(np.concatenate([pattern(one)] * parts)))

    for name, tensor in model.named_parameters():
        if "wise." in name and not name.endswith("pointwise.bias"):
            tensor.data.fill_(UNTYPED * name.endswith("weight"))
        elif re.search(rf"self\.{name.rpartition('.')[2]} = nn.Parameter\(\s*0.02", code):
            fill(tensor[0])
    for module in model.modules():
        if type(module).__name__ in (
            "Embedding",
            "RNN",
            "GRU",
            "LSTM",
            "MultiheadAttention",
            "Attention",
        ):
            for name, tensor in module.named_parameters():
                fill(tensor, 3 if name.startswith("in_proj") else 1)


def bias_counts(analysis):
    return [row.one_frame.layer.bias_count for row in analysis.rows if row.layer.type in RECURRENT]


def check_pytorch(analysis, *, by_value=True):
    code = pytorch_module(analysis)
    model = built(code).eval()
    assert_trainable(sum(p.numel() for p in model.parameters() if p.requires_grad), analysis, code)
    fill_pytorch(model, code)
    for name, tensor in model.named_parameters():
        if "bias_hh" in name and 1 in bias_counts(analysis):
            tensor.data.zero_()
    inputs, outputs = ends(analysis, channels_first=True)
    dtype = torch.long if takes_ids(analysis) else torch.float32
    with torch.no_grad():
        results = model(*(torch.tensor(each.copy(), dtype=dtype) for each in inputs))
    results = results if isinstance(results, tuple) else [results]
    for got, (row, values, scores) in zip(results, outputs, strict=True):
        is_left_out = (row.layer.activation or row.layer).type == "softmax" and "the loss" in code
        expected = [values, scores] if is_left_out else [values]
        assert_close(
            got.detach().numpy(), expected, analysis, code, channels_first=True, by_value=by_value
        )
    return code


def untyped(initializer, shape, dtype=None, **more):
    return np.full(shape, UNTYPED, np.float32)


def fill_keras(layer, analysis):
    kind = type(layer).__name__
    for tensor in layer.weights:
        shape, is_bias = tuple(tensor.shape), tensor.name == "bias"
        if kind in ("Embedding", "Parameter"):
            tensor.assign(pattern(shape[kind == "Parameter" :]).reshape(shape))
        elif kind == "MultiHeadAttention":
            rows = 0 if is_bias else 1 + ("attention_output" in tensor.path)
            sizes = [np.prod(part) for part in (shape[:rows], shape[rows:]) if part]
            tensor.assign(pattern(sizes).reshape(shape))
        elif kind in ("SimpleRNN", "GRU", "LSTM"):
            values = pattern(shape[is_bias and -1 :]) * np.ones(shape, np.float32)
            values *= max(bias_counts(analysis)) if len(shape) == 1 else 1
            if kind == "GRU":  # its gates are in another order than PyTorch's
                reset, update, new = np.split(values, 3, -1)
                values = np.concatenate([update, reset, new], -1)
            tensor.assign(values)
        elif kind == "PReLU":
            tensor.assign(np.full(shape, 0.25))


def built_keras(code):
    # JAX would compile a random draw for every shape; these weights are known, too.
    with ExitStack() as stack:
        for name in "GlorotUniform", "Orthogonal", "RandomNormal", "RandomUniform":
            stack.enter_context(
                patch.object(getattr(keras.initializers, name), "__call__", untyped)
            )
        return built(code)


def check_keras(analysis, *, by_value=True):
    code = keras_module(analysis)
    model = built_keras(code)
    assert_trainable(
        sum(np.prod(w.shape, dtype=int) for w in model.trainable_weights), analysis, code
    )
    for layer in model._flatten_layers():
        fill_keras(layer, analysis)
    inputs, outputs = ends(analysis, channels_first=False)
    results = keras.tree.flatten(model.predict_on_batch(inputs if len(inputs) > 1 else inputs[0]))
    for got, symbol, (_, values, _) in zip(results, model.outputs, outputs, strict=True):
        assert symbol.shape[1:] == got.shape[1:], code
        assert_close(got, [values], analysis, code, channels_first=False, by_value=by_value)
    return code


def differences(analysis, check, folder):
    """What `diff` finds between a network and its own export, read back."""
    if check is check_keras:
        source, options = folder / "model.json", {}
        source.write_text(built_keras(keras_module(analysis)).to_json())
    else:
        (folder / "exported.py").write_text(pytorch_module(analysis), encoding="utf-8")
        source, options = f"{folder / 'exported.py'}:build", {"input": input_for_code(analysis)}
    back = analyze(source, forward="off", **options)
    assert not back.is_broken, back.errors
    comparison = compare(analysis, back)
    return "" if comparison.is_same else PairReport(comparison).to_markdown()


def assert_clean(folder, codes):
    for number, code in enumerate(codes):
        (folder / f"model{number}.py").write_text(code, encoding="utf-8")
    for command in ["check"], ["format", "--diff"]:
        ruff = [sys.executable, "-m", "ruff", *command, "--isolated", "--no-cache", folder]
        done = subprocess.run(ruff, capture_output=True, encoding="utf-8")
        assert done.returncode == 0, done.stdout + done.stderr


CHECKS = pytest.mark.parametrize("check", [check_pytorch, check_keras])


@CHECKS
def test_rare_settings_give_the_same_values(tmp_path, check):
    own = ONLY_FOR_PYTORCH if check is check_pytorch else ONLY_FOR_KERAS
    assert_clean(tmp_path, [check(with_typed_weights(spec)) for spec in [*LAYERS, *own]])


@CHECKS
@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_give_the_same_values(tmp_path, check, name):
    spec = STRUCTURES[name]
    codes = [check(analyze(spec, forward="off"), by_value=False)]
    if "hostile" not in name:
        codes.append(check(with_typed_weights(spec)))
    assert_clean(tmp_path, codes)


@CHECKS
def test_uses_that_differ_by_a_setting_stay_different(check):
    check(with_typed_weights(STRUCTURES["arguments"], SETTINGS))


@pytest.mark.parametrize(("check", "count"), [(check_pytorch, 300), (check_keras, 30)])
def test_random_networks_give_the_same_values(tmp_path, check, count):
    codes = [check(with_typed_weights(spec)) for spec in working_networks(range(count))]
    assert len(codes) > count // 2
    assert_clean(tmp_path, codes)


# An embedding needs ids, which only an input gives: SEQUENCES has those.
CODED = [kind for kind in EVERY_KIND if kind not in ("embedding", "custom")]


def exported(check, specs):
    """The networks that the framework can hold. Any other is refused by its layer's name."""
    for spec in specs:
        analysis = with_typed_weights(spec)
        try:
            (pytorch_module if check is check_pytorch else keras_module)(analysis)
        except SpecError as error:
            [found] = error.diagnostics
            assert (found.code, found.message.split()[0]) == ("cannot-export", found.layer)
        else:
            yield analysis


@pytest.mark.parametrize(("check", "count"), [(check_pytorch, 150), (check_keras, 20)])
def test_sequences_and_frames_give_the_same_values(tmp_path, check, count):
    codes = [check(with_typed_weights(spec)) for spec in SEQUENCES]
    drawn = list(map(check, exported(check, working_networks(range(count), CODED))))
    assert len(drawn) > count // 3
    assert_clean(tmp_path, codes + drawn)


CUBIC = [
    net([5, 2], {"type": "upsample", "scale": 1.5, "mode": "cubic"}),
    net([3, 4, 5, 2], {"type": "upsample", "size": [3, 6, 7], "mode": "cubic"}),
]
SPELLED_OUT = [
    net([6, 5, 1], {"type": "reshape", "shape": [6, 5]}, conv("a")),
    net([5, 4], {"type": "attention", "heads": 2, "key_dim": 3, "causal": True}),
    net([5, 4], {"type": "gru", "units": 3, "bidirectional": True, "trainable": False}),
    net([9, 9, 2], "conv 2 f=2 s=2 d=2 p=1"),
    net([2, 6], "conv 5 f=3", "slice range=[0,3] step=2 per_frame=true", convention="pytorch"),
    net([3, 4, 1], "instancenorm name=a", "pool 3", "instancenorm shares=a", convention="keras"),
    net([3, 4, 6, 2], "pool 2 per_frame=true name=a", "max_unpool like=a per_frame=true", dims=2),
    net([1, 4, 5, 6, 2], "conv 2 f=2 per_frame=true", dims=3),
    net([3], "relu", "identity", "softmax from=relu1"),
    net([4, 5, 2], "prelu activation=prelu"),
    net([6, 2], "softplus", "pad 2", "adaptive_maxpool 1"),
    net([1, 1, 4], "pad padding=[[1,-1],[0,3]]"),
    net([4, 3, 2], "abs", "maxpool 3x1 d=2x1 ceil_mode=true"),
    net([3, 6, 5, 1], "conv 3 f=2 p=causal per_frame=true", dims=2),
    net([5, 4], "parameter 2x3x4", "relu", "attention 2 from=relu1,input", convention="pytorch"),
    net([3, 3, 1], "conv 1 f=2 constant=true weights=[[1,2],[3,4]]"),
    net([2], "fc 1 constant=true weights=[[1],[2]]"),
]


@pytest.mark.parametrize(("check", "count"), [(check_pytorch, 150), (check_keras, 40)])
def test_a_random_network_is_the_same_as_its_own_export(tmp_path, check, count):
    specs = [*working_networks(range(500, 500 + count), KINDS), *SEQUENCES, *SPELLED_OUT]
    if check is check_keras:
        specs += CUBIC
    assert len(specs) > count // 2
    for spec in specs:
        assert not differences(analyze(spec, forward="off"), check, tmp_path), spec


@CHECKS
def test_random_blocks_give_the_same_values(tmp_path, check):
    specs = [random_blocks(seed) for seed in range(8)]
    codes = [check(with_typed_weights(spec)) for spec in specs]
    codes += [check(analyze(spec, forward="off"), by_value=False) for spec in specs]
    assert_clean(tmp_path, codes)


@pytest.mark.parametrize("value", ["-inf", "inf"])
def test_infinite_padding_gives_code_that_runs(cli, tmp_path, value):
    words = f"dims=1 2x1 pad 1 value={value}"
    x, expected = np.ones((1, 1, 2), "float32"), [float(value), 1, 1, float(value)]
    assert cli(f"convert {words} --to yaml -o pad.yaml").code == 0
    for to, batch in ("pytorch", torch.tensor(x)), ("keras", x.transpose(0, 2, 1)):
        assert cli(f"convert pad.yaml --to {to} -o {to}_pad.py").code == 0
        model = built((tmp_path / f"{to}_pad.py").read_text())
        assert np.ravel(model(batch)).tolist() == expected
        assert cli(f"diff pad.yaml {to}_pad.py --exit-code").code == 0


def test_pytorch_ties_weights_that_keras_cannot():
    analysis = with_typed_weights(net([8, 9, 2], conv("a"), conv("b", stride=2, shares="a")))
    check_pytorch(analysis)
    with pytest.raises(SpecError, match="b shares the weights of a"):
        keras_module(analysis)


def test_no_layer_takes_the_name_of_a_module_s_own_attribute():
    names = [name for name in dir(torch.nn.Sequential()) if not name.startswith("_")]
    check_pytorch(analyze(net([3, 4, 2], *map(conv, names)), forward="off"), by_value=False)


@pytest.mark.parametrize(("convention", "momentum"), [("pytorch", 0.25), ("keras", 0.75)])
def test_momentum_keeps_its_meaning(convention, momentum):
    """After one batch whose mean is 4, a quarter of it is in the running mean."""
    analysis = analyze(net([1], {"type": "batchnorm", "momentum": momentum}, convention=convention))
    batch = np.array([[3.0], [5.0]], np.float32)
    in_torch, in_keras = built(pytorch_module(analysis)), built(keras_module(analysis))
    in_torch(torch.tensor(batch))
    in_keras(batch, training=True)
    assert in_torch[0].running_mean.item() == in_keras.layers[0].moving_mean.numpy().item() == 1


def window_shapes(analysis, *, channels_first):
    """What comes out of each convolution, pool and dense layer, in the framework's layout."""
    shapes = []
    for row in analysis.rows:
        if isinstance(row.layer, layers.Dense):
            shapes.append(row.shape)
        elif isinstance(row.layer, layers.Sliding):
            channels, spatial = row.output.channels, row.output.spatial
            shapes.append((channels, *spatial) if channels_first else (*spatial, channels))
    return shapes


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_spec_runs_in_pytorch_and_comes_back(cli, tmp_path, name):
    analysis = analyze(name, forward="off")
    code = cli(f"convert {name} --to pytorch").out
    assert_clean(tmp_path, [code])
    inputs, seen = input_for_code(analysis), []
    shape = list(inputs.values()) if isinstance(inputs, dict) else inputs
    with torch.device("meta"):
        model = built(code).to("meta").eval()
        for path, module in model.named_modules():
            kind = type(module).__name__
            if re.fullmatch(
                r"(Conv|ConvTranspose|MaxPool|AvgPool)\dd|Linear", kind
            ) and not path.endswith("depthwise"):
                module.register_forward_hook(lambda _, __, out: seen.append(out.shape[1:]))
        model(torch.empty(BATCH, *shape, dtype=torch.long if takes_ids(analysis) else None))
    assert seen == window_shapes(analysis, channels_first=True)
    assert sum(each.numel() for each in model.parameters()) == analysis.totals.trainable

    back = cli(
        "table",
        "model0.py:build",
        "--input",
        "x".join(map(str, shape)),
        "--json",
        "--forward",
        "off",
    )
    assert_same_network(cli, analysis, back, name, "model0.py:build")


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_spec_builds_in_keras_and_comes_back(cli, tmp_path, name):
    analysis = analyze(name, forward="off")
    code = cli(f"convert {name} --to keras").out
    assert_clean(tmp_path, [code])
    with keras.StatelessScope(initialize_variables=False):
        model = built(code)
    # Keras would draw these weights, hundreds of megabytes of them, at its next chance.
    keras.backend.clear_session(free_memory=False)
    kinds = ("Conv", "DepthwiseConv", "SeparableConv", "MaxPooling", "AveragePooling", "Dense")
    seen = [
        layer.output.shape[1:] for layer in model.layers if type(layer).__name__.startswith(kinds)
    ]
    assert sorted(seen) == sorted(window_shapes(analysis, channels_first=False))
    assert_trainable(sum(np.prod(each.shape) for each in model.trainable_weights), analysis, code)

    (tmp_path / "model.json").write_text(model.to_json())
    assert_same_network(
        cli, analysis, cli("table model.json --json --forward off"), name, "model.json"
    )


def test_diff_gives_keras_code_its_own_input_or_else_channels_last(cli, tmp_path):
    spec = "28x20x16 conv 3 f=3"
    cli(f"convert {spec} --to keras -o fixed.py")
    cli(f"convert {spec} --to pytorch -o other.py")
    code = (tmp_path / "fixed.py").read_text()
    (tmp_path / "free.py").write_text(code.replace("(28, 20, 16)", "(None, None, 16)"))
    for pair in (spec, "fixed.py"), (spec, "free.py"), ("other.py:build", "fixed.py"):
        assert cli("diff", *pair, "--exit-code").code == 0, pair
    assert cli("diff", spec.replace("28", "30"), "fixed.py", "--exit-code").code == 1


@pytest.mark.filterwarnings("ignore")  # the exporter's
@pytest.mark.parametrize("name", ["lenet", "crnn", "text_cnn", "vit"])
def test_a_bundled_spec_is_the_same_as_its_onnx_export(cli, tmp_path, name):
    analysis = analyze(name, forward="off")
    model, inputs = built(pytorch_module(analysis)).eval(), input_for_code(analysis)
    for tensor in model.parameters():  # an exporter stores equal tensors once
        tensor.data += torch.rand_like(tensor)
    shape = inputs.values() if isinstance(inputs, dict) else inputs
    x = torch.zeros(1, *shape, dtype=torch.long if takes_ids(analysis) else None)
    torch.onnx.export(model, (x,), tmp_path / "net.onnx", dynamo=False, do_constant_folding=False)
    ran = cli("diff", ROOT / "specs" / f"{name}.yaml", "net.onnx", "--exit-code")
    assert ran.code == 0, ran.out


def assert_same_network(cli, analysis, back, name, exported):
    assert back.code == 0, back.out
    assert back.json["totals"]["macs"] == analysis.totals.macs
    ran = cli("diff", ROOT / "specs" / f"{name}.yaml", exported, "--exit-code")
    assert ran.code == 0, ran.out + ran.err
