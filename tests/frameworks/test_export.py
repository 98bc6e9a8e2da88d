"""Exported modules, run on the real engines against the NumPy pass."""

import re
import subprocess
import sys
from unittest.mock import patch

import keras
import numpy as np
import pytest
import torch
from support import BUNDLED, ROOT, analyze
from test_convert import LAYERS, SETTINGS, STRUCTURES, conv, net, random_blocks, working_networks

from convcalc import layers
from convcalc.diagnostics import SpecError
from convcalc.exporters.keras.module import keras_module
from convcalc.exporters.pytorch.module import pytorch_module
from convcalc.forward.arrays import EmptyArrays
from convcalc.forward.run import forward

# The weights that a spec cannot type, a separable convolution's, are all this.
UNTYPED = 0.125
BATCH = 2


def built(code):
    names = {}
    exec(compile(code, "exported.py", "exec"), names)
    return names["build"]()


def moved(values, analysis, *, channels_first):
    if analysis.network.context.channels_first == channels_first:
        return values
    return np.moveaxis(values, -1, 1) if channels_first else np.moveaxis(values, 1, -1)


def with_typed_weights(spec, settings=None):
    """The network with random numbers typed in, so that every engine has the same weights."""
    rng, settings = np.random.default_rng(0), dict(settings or {})
    for row in analyze(spec, forward="off", set=settings).rows:
        layer = row.layer
        if not row.is_weight_layer or row.node.shares is not None:
            continue
        is_dense = isinstance(layer, layers.Dense)
        shape = (
            (layer.features(row.arriving[0]), layer.units)
            if is_dense
            else layer.filter_bank(row.arriving[0])
        )
        if "weights" in type(layer).model_fields:
            spread = np.prod(shape[:1] if is_dense else shape[1:]) ** -0.5
            settings[f"{row.name}.weights"] = rng.normal(0, spread, shape).round(3).tolist()
        if layer.bias:
            settings[f"{row.name}.bias"] = rng.normal(size=shape[is_dense]).round(3).tolist()
    return analyze(spec, forward="off", set=settings)


class Known(EmptyArrays):
    def samples(self, position, shape, given):
        return np.random.default_rng(position).normal(size=(BATCH, *shape)).astype(np.float32)

    def draw(self, role, shape, fan_in):
        return (
            np.full(shape, UNTYPED, self.dtype)
            if role == "weight"
            else super().draw(role, shape, fan_in)
        )


def ends(analysis, *, channels_first):
    """The NumPy pass's inputs, and its outputs with the scores before their last function."""
    nodes = analysis.network.nodes
    read = {at for node in nodes for at in node.inputs}
    results = [
        [
            moved(each, analysis, channels_first=channels_first)
            for each in (result.values, result.scores)
        ]
        for result in forward(analysis.network, Known())
    ]
    inputs = [results[at][0] for at, node in enumerate(nodes) if not node.inputs]
    return inputs, [(analysis.rows[at], *results[at]) for at in range(len(nodes)) if at not in read]


def trainable(analysis):
    return sum(row.trainable for row in analysis.rows)


def assert_close(got, expected, code, *, by_value):
    assert got.shape == expected.shape, code
    if by_value and np.isfinite(expected).all():
        np.testing.assert_allclose(got, expected, rtol=2e-3, atol=2e-3, err_msg=code)


def check_pytorch(analysis, *, by_value=True):
    code = pytorch_module(analysis)
    model = built(code).eval()
    assert sum(each.numel() for each in model.parameters() if each.requires_grad) == trainable(
        analysis
    ), code
    for name, tensor in model.named_parameters():
        if "wise." in name and not name.endswith("pointwise.bias"):
            tensor.data.fill_(UNTYPED * name.endswith("weight"))
    inputs, outputs = ends(analysis, channels_first=True)
    with torch.no_grad():
        results = model(*(torch.tensor(each.copy()) for each in inputs))
    results = results if isinstance(results, tuple) else [results]
    for got, (row, values, scores) in zip(results, outputs, strict=True):
        last = row.layer.activation or row.layer
        is_left_out = (
            last.type == "softmax" and row.output.position(last.axis) == row.output.channel_axis
        )
        assert_close(got.numpy(), scores if is_left_out else values, code, by_value=by_value)
    return code


def untyped(initializer, shape, dtype=None):
    return np.full(shape, UNTYPED, np.float32)


def check_keras(analysis, *, by_value=True):
    code = keras_module(analysis)
    # JAX would compile a random draw for every shape; these weights are known, too.
    with patch.object(keras.initializers.GlorotUniform, "__call__", untyped):
        model = built(code)
    assert sum(np.prod(each.shape) for each in model.trainable_weights) == trainable(analysis), code
    for tensor in model.weights:
        if tensor.name == "alpha":
            tensor.assign(np.full(tensor.shape, 0.25))
    inputs, outputs = ends(analysis, channels_first=False)
    results = keras.tree.flatten(model.predict_on_batch(inputs if len(inputs) > 1 else inputs[0]))
    for got, symbol, (_, values, _) in zip(results, model.outputs, outputs, strict=True):
        assert symbol.shape[1:] == values.shape[1:], code
        assert_close(
            np.asarray(got), values, code, by_value=by_value and "values differ" not in code
        )
    return code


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
    assert_clean(tmp_path, [check(with_typed_weights(spec)) for spec in LAYERS])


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


@CHECKS
def test_random_blocks_give_the_same_values(tmp_path, check):
    specs = [random_blocks(seed) for seed in range(8)]
    codes = [check(with_typed_weights(spec)) for spec in specs]
    codes += [check(analyze(spec, forward="off"), by_value=False) for spec in specs]
    assert_clean(tmp_path, codes)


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
        if isinstance(row.layer, layers.Sliding | layers.Dense):
            channels, spatial = row.output.channels, row.output.spatial
            shapes.append((channels, *spatial) if channels_first else (*spatial, channels))
    return shapes


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_spec_runs_in_pytorch_and_comes_back(cli, tmp_path, name):
    analysis = analyze(name, forward="off")
    code = cli(f"convert {name} --to pytorch").out
    assert_clean(tmp_path, [code])
    first = analysis.rows[0].output
    shape, seen = (first.channels, *first.spatial), []
    with torch.device("meta"):
        model = built(code).to("meta").eval()
        for path, module in model.named_modules():
            kind = type(module).__name__
            if re.fullmatch(
                r"(Conv|ConvTranspose|MaxPool|AvgPool)\dd|Linear", kind
            ) and not path.endswith("depthwise"):
                module.register_forward_hook(lambda _, __, out: seen.append(out.shape[1:]))
        model(torch.empty(BATCH, *shape))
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
    assert sum(np.prod(each.shape) for each in model.trainable_weights) == analysis.totals.trainable

    (tmp_path / "model.json").write_text(model.to_json())
    assert_same_network(
        cli, analysis, cli("table model.json --json --forward off"), name, "model.json"
    )


def assert_same_network(cli, analysis, back, name, exported):
    assert back.code == 0, back.out
    totals = back.json["totals"]
    assert (totals["trainable"], totals["macs"]) == (
        analysis.totals.trainable,
        analysis.totals.macs,
    )
    ran = cli("diff", ROOT / "specs" / f"{name}.yaml", exported, "--exit-code")
    assert ran.code == 0, ran.out + ran.err
