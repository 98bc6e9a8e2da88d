"""What `forward` does is undone whole or not at all, and no tensor without values stays behind."""

import functools
import gc
import queue
import random
import runpy
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import DATA, analyze
from torch import nn
from torch.nn.utils import parametrize

import convcalc

PROGRAMS = ["compiled", "escaped_tensors", "lazy_hook", "list_of_images", "sharded", "thirteen"]


class Net(nn.Module):
    """A dense layer of 10 parameters, with a function of the model and its input before it."""

    def __init__(self, before):
        super().__init__()
        self.before, self.fc = before, nn.Linear(4, 2)

    def forward(self, x):
        return self.fc(self.before(self, x))


def read(model, input=(4,)):
    analysis = analyze(model, input=input)
    assert (analysis.errors, analysis.totals.params) == ([], 10)
    return analysis


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(name, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")  # so that it is unset again afterwards
    if name == "sharded" and torch.__version__ < "2.6":
        pytest.skip("fully_shard is public since PyTorch 2.6")
    runpy.run_path(str(DATA / "live" / f"{name}.py"))


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


INSTALLS = {
    "forward hook": lambda net: net.fc.register_forward_hook(lambda m, args, y: 2 * y),
    "pre-hook": lambda net: net.fc.register_forward_pre_hook(
        lambda m, args, kwargs: ((2 * args[0],), kwargs), with_kwargs=True
    ),
    "backward hook": lambda net: net.fc.register_full_backward_pre_hook(lambda m, g: (2 * g[0],)),
    "tensor hook": lambda net: net.fc.weight.register_hook(lambda grad: 2 * grad),
    "parametrization": lambda net: parametrize.register_parametrization(net.fc, "bias", Doubled()),
    "weights": lambda net: net.fc.weight.data.mul_(2),
    "buffer": lambda net: net.register_buffer("table", torch.ones(3), persistent=False),
}


@pytest.mark.parametrize("install", INSTALLS.values(), ids=INSTALLS)
@pytest.mark.parametrize("flag", ["attribute", "class", "closure", "tensor", "library object"])
def test_what_is_set_up_on_first_use_is_set_up_once(install, flag):
    def build():
        class Once(Net):
            pass

        def first_use(net, x):
            owner = {
                "attribute": net,
                "class": Once,
                "closure": first_use,
                "tensor": net.fc.weight,
                "library object": net.transform,
            }[flag]
            if not hasattr(owner, "is_set_up"):
                owner.is_set_up = True
                install(net)
            return x

        torch.manual_seed(0)
        model = Once(first_use)
        model.transform = torch.distributions.ExpTransform()
        return model

    model, twin = build(), build()
    read(model)
    assert type(model.fc) is nn.Linear and not model._non_persistent_buffers_set
    outputs = [each(torch.ones(3, 4)) for each in (model, twin)]
    sum(outputs).sum().backward()
    assert torch.equal(*outputs) and torch.equal(model.fc.weight.grad, twin.fc.weight.grad)


def test_a_hook_that_a_cached_function_installs_is_installed_once():
    install = functools.cache(INSTALLS["forward hook"])
    model = Net(lambda net, x: install(net) and x)
    read(model)
    model(torch.ones(1, 4))
    assert len(model.fc._forward_hooks) == 1


def test_a_hook_for_all_modules_is_taken_out_with_its_flag():
    def first_use(net, x):
        net.handle = nn.modules.module.register_module_forward_hook(lambda *call: None)
        return x

    read(Net(first_use))
    assert not nn.modules.module._global_forward_hooks


CACHE = {}


def cached_in_a_global(x):
    return CACHE.setdefault("ones", torch.ones_like(x[0:]))


def test_a_cache_in_a_global_is_emptied_again():
    read(Net(lambda net, x: x + cached_in_a_global(x)))
    assert CACHE == {}


@pytest.mark.parametrize("is_broken", [False, True])
def test_a_tensor_in_a_cache_out_of_reach_gets_its_true_values(is_broken):
    store = functools.cache(dict)
    store()  # a cache that is in use cannot be put back

    def remembering(net, x):
        twos = torch.ones_like(x).mul_(2)
        store().setdefault("twos", twos[:, :3])
        return x[:, :3] if is_broken else x

    assert bool(analyze(Net(remembering), input=(4,)).errors) == is_broken
    assert store()["twos"][0].tolist() == [2, 2, 2] and not vars(store()["twos"])


def test_a_queue_gets_what_an_ordinary_call_would_put_in_it():
    model, outputs, x = Net(lambda net, x: x.relu()), queue.Queue(), torch.randn(1, 4)
    model.fc.register_forward_hook(lambda module, args, output: outputs.put(output))
    read(model, x)
    torch.testing.assert_close(outputs.get_nowait()[:1], model(x))


def test_a_queue_gets_what_a_layer_wrote_in_place_through_a_view():
    def half_rectified(net, x):
        x = x.clone()
        net.relu(x[:, :2])
        return x

    model, inputs = Net(half_rectified), queue.Queue()
    model.relu = nn.ReLU(inplace=True)
    model.fc.register_forward_pre_hook(lambda module, args: inputs.put(args[0]))
    read(model, -torch.ones(1, 4))
    assert inputs.get_nowait()[0].tolist() == [0, 0, -1, -1]


def test_what_a_global_hook_records_is_taken_out():
    outputs = []
    with nn.modules.module.register_module_forward_hook(lambda *call: outputs.append(call[-1])):
        read(Net(lambda net, x: x))
    assert outputs == []


@pytest.mark.parametrize("features", [4, 5])
def test_an_ordinary_model_needs_no_garbage_collection(features, monkeypatch):
    monkeypatch.setattr("convcalc.importers.pytorch.trace.replay.gc", None)
    model = Net(lambda net, x: F.relu(x.clone(), inplace=True).erf())
    assert bool(analyze(model, input=(features,)).errors) == (features == 5)


def test_an_example_is_not_kept_or_changed():
    example = torch.ones(2, 4)
    read(Net(lambda net, x: x.mul_(3) if x.sum() > 0 else x), example)
    alive = weakref.ref(example)
    assert example.tolist() == [[1] * 4] * 2 and not vars(example)
    del example
    gc.collect()
    assert alive() is None


NOISES = {
    "rand": lambda x: x * torch.rand(4),
    "randn_like": lambda x: x + torch.randn_like(x),
    "dropout": lambda x: F.dropout(x, training=True),
    "exponential": lambda x: x * torch.empty(4).exponential_(),
    "randperm": lambda x: x[:, torch.randperm(4)],
    "on values": lambda x: F.gumbel_softmax(x) if x.sum() > 0 else x,
    "python": lambda x: x * random.random(),
    "numpy": lambda x: x * np.random.rand(),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_random_numbers_go_on_where_they_were(noise):
    def next_draws(action):
        torch.manual_seed(1), random.seed(1), np.random.seed(1)
        action()
        return torch.rand(()).item(), random.random(), np.random.rand()

    model = Net(lambda net, x: noise(x))
    assert next_draws(lambda: read(model)) == next_draws(lambda: None)


def test_another_threads_pytorch_works_as_usual(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", True)

    def as_usual():
        draw, layer = torch.rand(3), nn.InstanceNorm1d(2, affine=True)
        torch.save(draw, tmp_path / "draw.pt")
        with pytest.raises(ValueError, match="num_features"):
            layer(torch.ones(1, 3, 4))
        with pytest.raises(ValueError, match="scale"):
            torch.distributions.Normal(0, -1)
        assert layer(torch.ones(1, 2, 4)).requires_grad
        assert torch.autograd.Variable(draw, requires_grad=True).requires_grad
        return torch.load(tmp_path / "draw.pt", weights_only=True)

    def in_the_middle(net, x):
        draws.put(pool.submit(as_usual).result())
        return x + torch.rand(4)

    model, draws = Net(in_the_middle), queue.Queue()
    torch.manual_seed(5)
    expected = [torch.rand(3), torch.rand(3)]
    torch.manual_seed(5)
    with ThreadPoolExecutor(1) as pool:
        read(model)
    torch.testing.assert_close([draws.get_nowait(), torch.rand(3)], expected, rtol=0, atol=0)


def test_calls_from_several_threads_take_turns():
    def alone(net, x):
        assert running.acquire(blocking=False)
        threading.Event().wait(0.01)
        running.release()
        return x

    model, running, call = Net(alone), threading.Lock(), nn.Module._call_impl
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(read, [model] * 8))
    assert model.training and nn.Module._call_impl is call


def test_an_interrupt_leaves_the_model_as_it_was():
    def interrupted(net, x):
        net.last = x
        net.fc.weight.data.zero_()
        raise KeyboardInterrupt

    model, call = Net(interrupted), nn.Module._call_impl
    with pytest.raises(KeyboardInterrupt):
        read(model)
    assert model.training and model.fc.weight.any() and not hasattr(model, "last")
    assert nn.Module._call_impl is call and torch.is_grad_enabled()


def test_an_interrupt_waits_until_the_model_is_put_back(monkeypatch):
    def interrupted_once(*args):
        monkeypatch.undo()
        raise KeyboardInterrupt

    model = Net(lambda net, x: x)
    monkeypatch.setattr(
        "convcalc.importers.pytorch.trace.snapshot._refill_container", interrupted_once
    )
    with pytest.raises(KeyboardInterrupt):
        read(model)
    assert model.training and model.fc.training


def test_a_forward_that_never_ends_is_stopped_at_its_line(monkeypatch):
    def endless(net, x):
        while x.shape[1]:
            x = x + 1

    model = Net(endless)
    monkeypatch.setenv("CONVCALC_TIME_LIMIT", "0.2")
    with pytest.raises(convcalc.SpecError, match=r"did not finish within 0\.2 s") as raised:
        read(model)
    assert raised.value.diagnostics[0].span.line - endless.__code__.co_firstlineno in (1, 2)
    assert model.training


def test_a_train_method_that_trains_is_not_called():
    class Trainer(Net):
        def train(self, epochs=3):
            raise AssertionError

    read(Trainer(lambda net, x: x))


def test_a_forward_that_calls_backward_is_refused():
    model = Net(lambda net, x: net.fc(x).sum().backward())
    [error] = analyze(model, input=(4,)).errors
    assert "calls `backward`" in error.message and model.fc.weight.grad is None


def unusable(graph, inputs):
    raise AssertionError("the compiler was started")


@pytest.mark.parametrize("fullgraph", [False, True])
@pytest.mark.parametrize("what", ["model", "part", "part in place", "forward", "function"])
def test_compiled_code_is_read_as_it_was_written(what, fullgraph):
    options = {"backend": unusable, "fullgraph": fullgraph}
    model = Net(lambda net, x: x.relu())
    if what == "model":
        model = torch.compile(model, **options)
    elif what == "part":
        model.fc = torch.compile(model.fc, **options)
    elif what == "part in place":
        model.fc.compile(**options)
    elif what == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        model.before = torch.compile(model.before, **options)
    assert [row.layer.type for row in read(model).rows[1:]] == ["relu", "dense"]


def test_compiled_code_is_still_compiled_afterwards():
    graphs = queue.Queue()
    model = Net(lambda net, x: x.relu())
    model.compile(backend=lambda graph, inputs: graphs.put(graph) or graph)
    read(model)
    model(torch.ones(1, 4))
    assert graphs.qsize() == 1


def test_data_parallel_below_the_root_runs_on_one_device():
    model = Net(lambda net, x: x)
    model.fc = nn.DataParallel(model.fc)
    model.fc.device_ids, model.fc.src_device_obj = [0, 1], torch.device("cuda:0")  # as with GPUs
    assert read(model).totals.macs == 4 * 2


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_not_judged_by_the_kernels_of_the_cpu(dtype):
    model = Net(lambda net, x: F.avg_pool3d(x, 2).flatten(1)).to(dtype)
    assert read(model, (4, 2, 2, 2)).totals.weight_bytes == 10 * 2


def test_half_precision_may_take_a_fourier_transform():
    model = Net(lambda net, x: torch.fft.irfft2(torch.fft.rfft2(x) * 2)).half()
    assert read(model, (4, 4)).last_output.shape == (4, 2)


def test_half_precision_must_still_match_its_input():
    [error] = analyze(Net(lambda net, x: x.float()).half(), input=(4,)).errors
    assert "Half" in error.message


SCRIPTS = {
    "compiled model": "model = torch.compile(model)",
    "compiled part": "model[0] = torch.compile(model[0])",
    "compiled in place": "model[0].compile()",
    "half precision": "model.half()",
    "data parallel": "model[0] = nn.DataParallel(model[0])\nmodel[0].device_ids = [0, 1]",
}


@pytest.mark.parametrize("line", SCRIPTS.values(), ids=SCRIPTS)
def test_a_script_may_wrap_or_convert_its_model(line, tmp_path):
    built = "model = nn.Sequential(nn.Conv3d(1, 4, 3), nn.AvgPool3d(2))"
    (tmp_path / "net.py").write_text(f"import torch\nfrom torch import nn\n{built}\n{line}\n")
    analysis = analyze(f"{tmp_path}/net.py:model", input=(1, 4, 4, 4))
    assert (analysis.errors, analysis.totals.params) == ([], (27 + 1) * 4)
