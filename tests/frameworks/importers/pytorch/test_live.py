"""Live models: the forms of their input, leaving them as they were, and which rows are exact."""

import copy
import random
import runpy
import subprocess
import sys
import threading
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DATA, analyze
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import convcalc


class Net(nn.Module):
    """A model from a function of itself and the inputs, and its parts."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


class Restless(nn.Module):
    """Its `forward` changes all that it can."""

    def __init__(self, reads_values):
        super().__init__()
        self.conv, self.norm, self.frozen = (
            nn.Conv2d(3, 4, 3),
            nn.BatchNorm2d(4),
            nn.Dropout().eval(),
        )
        self.register_buffer("calls", torch.zeros(()))
        self.register_buffer("total", torch.zeros(4))
        self.seen, self.reads_values = [], reads_values
        self.log = SimpleNamespace(steps=0, recent=({"maps": deque()},))

    def forward(self, x):
        self.calls += 1
        self.conv.weight.data.clamp_(-0.01, 0.01)
        self.conv.bias.data = self.conv.bias.data * 2
        self.conv.bias.requires_grad_(False)
        self.last = x = self.norm(self.conv(x + torch.randn_like(x) * random.random()))
        self.seen.append(x)
        self.log.steps += 1
        self.log.recent[0]["maps"].append(x)
        F.relu(self.norm.weight.data.neg_(), inplace=True)
        F.batch_norm(x, self.norm.running_mean, self.norm.running_var, training=True)
        self.total += x.mean((0, 2, 3))
        return x * 2 if self.reads_values and x.sum() > 0 else self.frozen(x)


@pytest.mark.parametrize("reads_values", [False, True])
def test_the_model_is_left_as_it_was(reads_values):
    model = Restless(reads_values)
    before, states = copy.deepcopy(model), (torch.get_rng_state(), random.getstate())
    analysis = analyze(model, input=(3, 8, 8), set={"conv.stride": 2})
    assert analysis.last_output.shape == (4, 3, 3)
    assert analysis.network.document.model_facts.sizes_depend_on_values == reads_values
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert [each.training for each in model.modules()] == [True, True, True, False]
    assert (model.seen, model.conv.stride, model.conv.bias.requires_grad) == ([], (1, 1), True)
    assert vars(model).keys() == vars(before).keys() and model.log == before.log
    assert not any(map(vars, model.state_dict(keep_vars=True).values()))
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]


@pytest.mark.parametrize("slots", [False, True])
def test_helper_objects_are_left_as_they_were(slots):
    @dataclass(slots=slots)
    class Cache:
        total: torch.Tensor
        counts: np.ndarray
        keys: object = None

    def forward(net, x):
        net.cache.keys = x
        net.cache.total.add_(1)
        net.cache.counts[0] += 1
        return net.fc(x)

    cache = Cache(torch.zeros(1), np.zeros(2))
    assert analyze(Net(forward, fc=nn.Linear(4, 2), cache=cache), input=[4]).totals.params == 10
    assert (cache.keys, cache.total.tolist(), cache.counts.tolist()) == (None, [0], [0, 0])


@pytest.mark.parametrize(
    ("seeded", "draw"),
    [
        (lambda: torch.Generator().manual_seed(1), lambda own: torch.rand(4, generator=own)),
        (lambda: random.Random(1), lambda own: own.random()),
        (lambda: np.random.default_rng(1), lambda own: own.random()),
        (lambda: np.random.RandomState(1), lambda own: own.rand()),
    ],
)
def test_a_models_own_random_numbers_go_on_where_they_were(seeded, draw):
    model = Net(lambda net, x: net.fc(x * draw(net.own)), fc=nn.Linear(4, 2), own=seeded())
    assert analyze(model, input=[4]).totals.params == (4 + 1) * 2
    assert np.array_equal(draw(model.own), draw(seeded()))


ACTIVATIONS, LATEST = {}, None


def test_what_hooks_have_recorded_is_kept():
    class Recorder:
        def hook(self, module, args, output=None):
            self.args = args

    def into_globals(module, args, output):
        global LATEST
        LATEST = ACTIVATIONS["fc"] = output

    def into_closure(module, args, output):
        nonlocal last
        last = output

    model, recorder, outputs, last = nn.Linear(4, 2), Recorder(), [], None
    model.register_forward_pre_hook(recorder.hook)
    model.register_forward_hook(into_globals)
    model.register_forward_hook(into_closure)
    model.register_forward_hook(partial(lambda into, *call: into.append(call[-1]), outputs))
    real = model(x := torch.ones(1, 4))
    assert analyze(model, input=[4]).totals.params == (4 + 1) * 2
    assert recorder.args[0] is x and len(outputs) == 1
    assert LATEST is ACTIVATIONS["fc"] is last is outputs[0] is real


def test_a_configuration_that_refuses_changes_is_left_whole():
    class Frozen(dict):
        def update(self, *args):
            raise TypeError("frozen")

        copy = __setitem__ = update

    model = nn.Linear(3, 2)
    model.config = Frozen(width=2)
    assert convcalc.analyze(convcalc.load(model, input=[3])).totals.params == 3 * 2 + 2
    assert model.config == {"width": 2}


@pytest.mark.filterwarnings("ignore")
def test_observers_keep_their_ranges():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Conv2d(3, 4, 3))
    model.qconfig = quantization.get_default_qat_qconfig()
    model = quantization.prepare_qat(model)
    before = copy.deepcopy(model.state_dict())
    assert analyze(model, input=(3, 8, 8)).totals.params == (27 + 1) * 4
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_lazy_layers_stay_lazy():
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(2))
    assert analyze(model, input=(3, 4, 4)).totals.params == (48 + 1) * 2
    assert type(model[1]) is nn.LazyLinear and model[1].has_uninitialized_params()


def test_a_lazy_model_that_cannot_be_copied_runs_as_its_twin_afterwards():
    def build():
        model = nn.Sequential(nn.LazyConv2d(2, 3), nn.LazyBatchNorm2d())
        model.lock = threading.Lock()
        return model

    def run(model):
        torch.manual_seed(0)
        return model(torch.rand(2, 1, 5, 5))

    model = build()
    assert analyze(model, input=(3, 4, 4)).totals.params == (27 + 1) * 2 + 2 * 2
    assert torch.equal(run(model), run(build()))


def test_a_pool_without_a_stride_follows_its_new_kernel(tmp_path):
    (tmp_path / "net.py").write_text("from torch import nn\nnet = nn.Sequential(nn.AvgPool1d(2))")
    analysis = analyze(f"{tmp_path}/net.py:net", input=(1, 12), set={"0.kernel": 3})
    assert analysis.last_output.shape == nn.AvgPool1d(3)(torch.ones(1, 12)).shape


class Two(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.words = nn.Conv2d(3, 4, 3), nn.Embedding(10, 4)

    def forward(self, image, label, gain=1):
        return {"scores": self.conv(image) * self.words(label)[:, :, None, None] * gain}


IMAGES, LABELS = torch.zeros(5, 3, 8, 8), torch.zeros(5, dtype=torch.long)


@pytest.mark.parametrize(
    "input",
    [
        (IMAGES, LABELS),
        [IMAGES, LABELS, 2],
        {"label": LABELS, "image": IMAGES},
        [(3, 8, 8), (1,)],
        {"image": "3x8x8", "label": 1},
    ],
)
def test_forms_of_several_inputs(input):
    analysis = analyze(Two(), input=input)
    assert (analysis.last_output.shape, analysis.totals.macs) == ((4, 6, 6), 27 * 4 * 36)


@pytest.mark.parametrize("input", [(7, 6), torch.zeros(7, 2, 6)])
def test_steps_may_come_before_the_batch(input):
    analysis = analyze(Net(lambda net, x: net.lstm(x)[0], lstm=nn.LSTM(6, 4)), input=input)
    assert [(row.node.type, row.shape) for row in analysis.rows[1:]] == [("lstm", (7, 4))]
    assert analysis.totals.macs == 4 * 4 * (6 + 4) * 7


def test_a_wrapper_that_takes_any_keywords_gets_a_dict_as_keywords():
    class Wrapper(Two):
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    class OfBatch(Two):
        def forward(self, batch, **kwargs):
            return super().forward(**batch)

    for model in Wrapper(), OfBatch():
        assert analyze(model, input={"label": LABELS, "image": IMAGES}).last_output.shape == (
            4,
            6,
            6,
        )


def test_a_list_of_images_is_what_a_detector_takes():
    model = Net(lambda net, images: net.conv(torch.stack(images)), conv=nn.Conv2d(3, 4, 3))
    assert analyze(model, input=[torch.zeros(3, 8, 8)]).totals.macs == 27 * 4 * 36


def test_products_of_a_constant_with_a_batch_count_for_one_sample():
    def forward(net, x):
        return x + net.fc(torch.ones(2, len(x), 3)).sum(0)

    assert analyze(Net(forward, fc=nn.Linear(3, 4)), input=(4,)).totals.macs == 2 * 3 * 4


def test_a_sample_may_be_frames_of_volumes():
    model = Net(lambda net, x: net.conv(x.flatten(0, 1)).view(len(x), -1), conv=nn.Conv3d(1, 2, 2))
    analysis = analyze(model, input=torch.zeros(4, 2, 1, 3, 3, 3))
    assert (analysis.last_output.shape, analysis.totals.macs) == ((32,), 32 * 8)


def test_frames_of_volumes_may_be_given_as_a_shape():
    model = Net(lambda net, x: F.max_pool3d(x.flatten(0, 1), 2).unflatten(0, (-1, 8)))
    assert analyze(model, input=(8, 1, 6, 11, 3)).last_output.shape == (8, 1, 3, 5, 1)


def test_named_axes_are_one_sample():
    model = Net(lambda net, x: net.conv(x.reshape(len(x), 8, 8)), conv=nn.Conv1d(8, 4, 3))
    analysis = analyze(model, input={"channels": 1, "height": 8, "width": 8})
    assert analysis.rows[0].shape == (1, 8, 8)


@pytest.mark.parametrize(
    "convert", [torch.Tensor, torch.FloatTensor, nn.Parameter, lambda x: torch.tensor(x.numpy())]
)
def test_a_tensor_may_be_made_anew_on_the_way(convert):
    model = Net(lambda net, x: net.b(convert(net.a(x))), a=nn.Linear(4, 2), b=nn.Linear(2, 3))
    analysis = analyze(model, input=(4,))
    assert (analysis.last_output.shape, analysis.totals.macs) == ((3,), 4 * 2 + 2 * 3)
    assert not analysis.diagnostics


def test_a_norm_without_weights_that_is_called_twice_shares_its_statistics():
    model = Net(lambda net, x: net.norm(net.norm(x)), norm=nn.BatchNorm2d(3, affine=False))
    assert convcalc.load(model, input=(3, 4, 4)).document.root["layers"][2]["shares"] == "norm"


@pytest.mark.parametrize(("shape", "fix"), [((9, 9, 3), {"input": [3, 9, 9]}), ((1, 3, 3), None)])
def test_channels_first_is_a_fix_only_if_the_model_then_runs(shape, fix):
    with pytest.raises(convcalc.SpecError) as raised:
        convcalc.load(nn.Conv2d(3, 4, 8), input=shape)
    assert (raised.value.diagnostics[0].fixes[0].set or None) == fix


@pytest.mark.parametrize(
    "noise",
    [
        lambda: 0.1 * torch.randn(4),
        lambda: torch.rand(()),
        lambda: torch.empty(1, 4).uniform_(),
        lambda: torch.randn_like(torch.ones(4)),
        lambda: torch.bernoulli(torch.full((4,), 0.5)),
        lambda: torch.randperm(4).float(),
        lambda: torch.distributions.Beta(2.0, 2.0).sample(),
        lambda: torch.distributions.Normal(0, 1).sample((4,)),
    ],
)
def test_noise_that_all_samples_share_is_no_fixed_number(noise):
    analysis = analyze(Net(lambda net, x: net.fc(x * noise()), fc=nn.Linear(4, 2)), input=[4])
    assert [row.layer.type for row in analysis.rows[1:]] == ["custom", "dense"]
    assert analysis.totals.params == (4 + 1) * 2


def test_noise_may_be_drawn_in_place():
    model = Net(lambda net, x: net.fc(x.data.new(x.size()).normal_().mul(x)), fc=nn.Linear(4, 6))
    analysis = analyze(model, input=(4,))
    assert (analysis.errors, analysis.totals.macs) == ([], 4 * 6)


def test_exponential_noise_is_not_the_exponential_function():
    analysis = analyze(Net(lambda net, x: x.clone().exponential_()), input=(4,))
    assert [row.layer.type for row in analysis.rows[1:]] == ["custom"]


def test_sequences_of_a_made_up_input_are_packed_at_full_length():
    def forward(net, ids):
        lengths = (ids != 0).sum(1)
        packed = nn.utils.rnn.pack_padded_sequence(net.words(ids), lengths, True, False)
        return net.gru(packed)[1][-1]

    model = Net(forward, words=nn.Embedding(9, 4), gru=nn.GRU(4, 5, batch_first=True))
    analysis = analyze(model, input=(6,))
    assert (analysis.errors, analysis.totals.macs) == ([], 3 * 5 * (4 + 5) * 6)


def from_ones(net, x):
    return net.part(x, torch.ones(4, x.size(0), 5))[0]


def masked(net, x):
    keys = x[:, :2, : net.part.kdim]
    return net.part(x, keys, keys, key_padding_mask=keys[..., 0] > 0)[0]


ATTENTION = partial(nn.MultiheadAttention, 6, 2, batch_first=True)
SEQUENCE_PARTS = {
    "masked attention": (masked, ATTENTION),
    "narrow keys": (masked, partial(ATTENTION, kdim=4, vdim=4)),
    "extra keys": (masked, partial(ATTENTION, add_bias_kv=True, add_zero_attn=True)),
    "a layer": (lambda net, x: net.part(x)[0], partial(nn.LSTM, 6, 5, 2, batch_first=True)),
    "a projection": (
        lambda net, x: net.part(x)[0],
        partial(nn.LSTM, 6, 5, 2, batch_first=True, bidirectional=True, proj_size=3),
    ),
    "a first state": (from_ones, partial(nn.GRU, 6, 5, 2, batch_first=True, bidirectional=True)),
    "a cell": (lambda net, x: net.part(x[:, 0])[0], partial(nn.LSTMCell, 6, 5)),
}


@pytest.mark.parametrize("name", SEQUENCE_PARTS)
def test_a_part_for_sequences_has_pytorchs_shape_and_macs(name):
    function, part = SEQUENCE_PARTS[name]
    analysis = analyze(Net(function, part=part()), input=(3, 6))
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        output = Net(function, part=part())(torch.empty(1, 3, 6))
    assert (analysis.errors, analysis.last_output.shape) == ([], output.shape[1:])
    assert analysis.totals.macs == counter.get_total_flops() // 2


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_recurrent_layers_output_has_its_steps_first_in_memory(batch_first):
    def forward(net, x):
        steps = net.gru(x if batch_first else x.transpose(0, 1))[0]
        return steps.view(-1, 5).view(steps.shape)

    model = Net(forward, gru=nn.GRU(6, 5, batch_first=batch_first))
    with pytest.raises(RuntimeError) if batch_first else nullcontext():
        model(torch.zeros(2, 3, 6))
    notes = analyze(model, input=(3, 6)).diagnostics
    assert any("only on a batch of 1" in each.message for each in notes) == batch_first


def test_masked_attention_counts_the_steps_and_not_the_samples():
    def forward(net, ids):
        steps = net.words(ids).transpose(0, 1)
        return net.attend(steps, steps, steps, ids == 0, need_weights=False)[0]

    model = Net(forward, words=nn.Embedding(9, 6), attend=nn.MultiheadAttention(6, 2))
    assert analyze(model, input=(20,)).totals.macs == 4 * 20 * 6 * 6 + 2 * 20 * 20 * 6


def test_a_mask_for_each_sample_but_not_each_head_is_refused_as_pytorch_does():
    model = Net(lambda net, x: net.part(x, x, x, attn_mask=x[..., :3])[0], part=ATTENTION())
    with pytest.raises(RuntimeError, match="attn_mask"):
        model(torch.zeros(2, 3, 6))
    assert "attn_mask" in analyze(model, input=torch.zeros(2, 3, 6)).errors[0].message


def test_a_computed_table_that_is_repeated_for_each_sample_counts_once():
    def forward(net, x):
        return x + net.fc(torch.ones(1, 3, 2)).repeat(x.size(0), 1, 1)

    analysis = analyze(Net(forward, fc=nn.Linear(2, 6)), input=(3, 6))
    assert (analysis.diagnostics, analysis.totals.macs) == ([], 3 * 2 * 6)


def test_forward_may_take_a_gradient():
    def forward(net, x):
        with torch.enable_grad():
            return torch.autograd.grad(net.fc(x.requires_grad_()).sum(), x)[0]

    analysis = analyze(Net(forward, fc=nn.Linear(4, 1)), input=(4,))
    assert (analysis.errors, analysis.last_output.shape, analysis.totals.macs) == ([], (4,), None)


def test_the_type_that_autocast_gives_is_checked():
    def forward(net, x):
        with torch.autocast("cpu", torch.bfloat16):
            x = net.first(x)
        return net.second(x)

    model = Net(forward, first=nn.Conv2d(3, 3, 1), second=nn.Conv2d(3, 3, 1))
    assert analyze(model.first, input=(3, 4, 4)).errors == []
    assert "BFloat16" in analyze(model, input=(3, 4, 4)).errors[0].message


@pytest.mark.parametrize(
    ("ids", "runs"), [([[0, 1], [2, 2]], True), ([[0, 1], [2, 3]], False), ([[0.0, 1.0]], False)]
)
def test_an_example_must_hold_ids_that_the_embedding_has(ids, runs):
    assert (analyze(nn.Embedding(3, 4), input=torch.tensor(ids)).errors == []) == runs


def test_a_time_step_is_a_bare_number_if_that_keeps_the_samples_apart():
    class Denoiser(nn.Module):
        def forward(self, image, step):
            return image + (step[:, None] * torch.ones(1, 3))[..., None, None]

    assert analyze(Denoiser(), input=[(3, 8, 8), (1,)]).last_output.shape == (3, 8, 8)


@pytest.mark.parametrize("layer", [nn.Linear(100, 2), nn.BatchNorm2d(144)])
def test_a_layer_of_a_sequential_is_shown_as_pytorch_prints_it(layer):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Sequential(nn.Flatten(), layer))
    [error] = analyze(model, input=(3, 8, 8)).errors
    assert (error.span.source.name, error.span.source.lines) == ("Sequential.1.1", [repr(layer)])


def test_a_broken_model_gets_its_line():
    model = Net(lambda net, x: net.fc(x.flatten(1)), fc=nn.Linear(10, 2))
    [error] = analyze(model, input=(3, 4, 4)).errors
    assert "net.fc(x.flatten(1))" in error.span.source.lines[error.span.line - 1]
    assert error.fixes[0].set == {"fc.in_features": 48}


def test_torchscript_is_one_row():
    model = nn.Sequential(torch.jit.script(nn.Conv2d(3, 4, 3)), nn.ReLU())
    analysis = analyze(model, input=(3, 8, 8))
    assert (analysis.last_output.shape, analysis.totals.params) == ((4, 6, 6), 28 * 4)
    assert analysis.totals.macs in (27 * 4 * 36, None)
    assert model[0].training


def test_weights_of_several_types_have_their_own_bytes():
    model = Net(lambda net, x: net.b(net.a(x).half()), a=nn.Linear(4, 3), b=nn.Linear(3, 2).half())
    assert analyze(model, input=(4,)).totals.weight_bytes == 15 * 4 + 8 * 2


def test_unused_weights_of_another_type_have_their_own_bytes():
    model = Net(lambda net, x: net.a(x), a=nn.Linear(4, 3), spare=nn.Linear(3, 2).half())
    analysis = analyze(model, input=(4,))
    assert (analysis.totals.params, analysis.totals.weight_bytes) == (15 + 8, 15 * 4 + 8 * 2)
    assert (analysis.diagnostics, analysis.last_output.shape) == ([], (3,))


PAIRS = runpy.run_path(str(DATA / "models" / "pairs.py"))


@pytest.mark.parametrize("pair", [name[:-2] for name in PAIRS if name.endswith("_a")])
def test_models_that_compute_different_things_are_different_specs(pair):
    a, b = (convcalc.load(PAIRS[f"{pair}_{side}"](), input=(3, 8, 8)).document for side in "ab")
    assert a.root != b.root


@pytest.mark.parametrize("name", ["tied", "blur", "gate_a", "divide_a"])
def test_what_no_layer_says_is_custom(name):
    model = PAIRS[name]()
    analysis = analyze(model, input=(3, 8, 8))
    assert len(analysis.custom_rows) == 1
    assert analysis.totals.params == sum(each.numel() for each in model.parameters())


def test_dropout_of_whole_channels_is_its_own_layer():
    plain, whole = (analyze(kind(), input=(3, 8, 8)).rows[1] for kind in (nn.Dropout, nn.Dropout2d))
    assert (plain.layer.whole_channels, whole.layer.whole_channels) == (False, True)


def test_a_shared_activation_belongs_to_the_block_that_calls_it(cli):
    ran = cli(
        "table", f"{DATA}/models/shared_activation.py", "--input", "3x8x8", "--depth", "1", "--json"
    )
    assert [row["name"] for row in ran.json["layers"]] == ["input", "0", "1", "2"]


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        ({"pool.stride": 1}, (4, 2, 2)),
        ({"conv.kernel": 1, "conv.filters": 2}, (2, 1, 1)),
        ({"avgpool.f": 1, "pool_2.kernel": 1}, (4, 2, 2)),
    ],
)
def test_a_setting_is_written_into_every_call(settings, shape):
    def forward(net, x):
        return F.avg_pool2d(net.pool(net.pool(net.conv(x))), 2)

    model = Net(forward, conv=nn.Conv2d(3, 4, 3), pool=nn.MaxPool2d(2, 2))
    assert analyze(model, input=(3, 8, 8), set=settings).last_output.shape == shape


@pytest.mark.parametrize(
    ("source", "shape"),
    [("timm:test_vit", (3, 160, 160)), ("torchvision:inception_v3", (3, 299, 299))],
)
def test_a_librarys_model_has_its_own_input(source, shape):
    assert analyze(source).rows[0].shape == shape


@pytest.mark.parametrize(
    "source", ["torchvision:vit_b_32", "torchvision:swin_t", "timm:swin_tiny_patch4_window7_224"]
)
def test_few_rows_of_a_transformer_are_custom(source):
    analysis = analyze(source, forward="off")
    assert len(analysis.custom_rows) < 0.05 * len(analysis.rows)


def test_a_mistyped_name_gets_the_nearest():
    with pytest.raises(convcalc.UsageError, match="did you mean `resnet18`"):
        convcalc.load("torchvision:resnet_18")


def test_operations_along_the_steps_of_a_sequence_stay_along_them():
    def twice(net, x):
        steps = net.lstm(x)[0].softmax(1)
        return torch.cat([steps, steps], 1)

    model = Net(twice, lstm=nn.LSTM(6, 4, batch_first=True))
    rows = convcalc.analyze(convcalc.load(model, input=(5, 6))).rows
    assert rows[-1].shape == model(torch.zeros(1, 5, 6)).shape[1:]
    [function] = [row.layer.activation or row.layer for row in rows[-2:-1]]
    assert (function.type, function.axis) == ("softmax", 1)


@pytest.mark.parametrize("axis", [0, 1])
def test_vmap_is_the_loop_that_it_stands_for(axis):
    model = Net(lambda net, x: torch.vmap(net.fc, axis, axis)(x), fc=nn.Linear(6, 4))
    analysis = convcalc.analyze(convcalc.load(model, input=(3, 6)))
    assert (analysis.errors, analysis.rows[-1].shape) == ([], (3, 4))
    assert (analysis.totals.params, analysis.totals.macs) == ((6 + 1) * 4, 3 * 6 * 4)


def test_torchvision_is_imported_without_the_compiler_which_still_loads_when_asked():
    program = """
import sys, convcalc, convcalc.importers
convcalc.importers.may_run_here = 'anything'  # as the command does
print(convcalc.analyze(convcalc.load("torchvision:resnet18")).totals.params)
print([name for name in sys.modules if name.startswith("torch._dynamo")])
print(sys.modules["torchvision.ops.roi_align"].is_compile_supported("cpu") in (True, False))
print("torch._dynamo" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.split() == ["11689512", "[]", "True", "True"], done.stderr


@pytest.mark.parametrize(
    "shape, part",
    [
        ((3, 8, 8), nn.Conv3d(1, 4, (3, 1, 2))),
        ((3, 8, 8), nn.Conv3d(1, 4, (3, 2, 1))),
        ((3, 8, 8), nn.ConvTranspose3d(1, 4, (1, 3, 3))),
        ((3, 8), nn.ZeroPad2d((1, 1, 2, 2))),
        ((6, 8), nn.ZeroPad2d((-1, -1, -2, -2))),
    ],
)
def test_a_layer_may_have_more_spatial_axes_than_the_input(shape, part):
    model, example = Net(lambda net, x: net.part(x.unsqueeze(1)), part=part), torch.zeros(2, *shape)
    analysis = analyze(model, input=example)
    assert not analysis.errors
    assert analysis.last_output.shape == model(example).shape[1:]


def test_like_calls_on_other_layouts_get_their_own_results():
    def forward(net, x):
        first = (x + net.offset.exp()).view(len(x), -1)
        return first, (x.transpose(1, 2) + net.offset.exp()).view(len(x), -1)

    model = Net(forward, offset=nn.Parameter(torch.rand(4, 4)))
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        model(torch.zeros(2, 4, 4))
    [error] = analyze(model, input=torch.zeros(2, 4, 4)).errors
    assert "view size is not compatible" in error.message
