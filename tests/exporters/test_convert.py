"""`convert`, as far as it can be checked without a framework."""

import ast

import pytest
import yaml
from networks_to_export import (
    HOSTILE,
    LAYERS,
    ONLY_FOR_KERAS,
    ONLY_FOR_PYTORCH,
    SEQUENCES,
    SETTINGS,
    STRUCTURES,
    net,
    random_blocks,
    working_networks,
)
from random_networks import EVERY_KIND
from support import BUNDLED, analyze, process

from convcalc.exporters.keras import keras_module
from convcalc.exporters.pytorch import pytorch_module
from convcalc.exporters.yaml import yaml_spec


def facts(analysis):
    """Everything that a network says. One number for all axes is the same as one for each."""

    def settled(value):
        is_uniform = isinstance(value, tuple) and len(set(value)) == 1
        return value[:1] if is_uniform else value

    network = analysis.network
    rows = [
        (
            row.name,
            type(row.layer),
            {
                key: settled(value)
                for key, value in vars(row.one_frame.layer).items()
                if key != "dims"
            },
            row.layer.per_frame,
            row.node.needs,
            row.node.shares,
            row.shape,
            row.params,
            row.trainable,
        )
        for row in analysis.rows
    ]
    kept = "description", "dtype", "classes", "ignore", "unused_params", "unused_frozen_params"
    header = {key: getattr(network.header, key) for key in kept}
    budgets = [claim[:2] for claim in network.budgets]
    return rows, network.name, network.context, header, budgets, analysis.totals


def read_back(tmp_path, source, **options):
    before = analyze(source, forward="off", **options)
    assert not before.is_broken, before.errors
    text = yaml_spec(before)
    (tmp_path / "out.yaml").write_text(text, encoding="utf-8")
    after = analyze(tmp_path / "out.yaml", forward="off")
    assert not after.errors, text
    assert facts(after) == facts(before), text
    assert yaml_spec(after) == text
    return yaml.safe_load(text)


@pytest.mark.parametrize("name", BUNDLED)
def test_a_bundled_spec_reads_back_with_its_blocks(tmp_path, name):
    header = analyze(name, forward="off").network.header
    spec = read_back(tmp_path, name)
    assert spec.get("blocks", {}).keys() == (header.blocks or {}).keys()
    assert len(spec["layers"]) == len(header.layers)


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures_read_back_item_for_item(tmp_path, name):
    spec = read_back(tmp_path, STRUCTURES[name])
    assert len(spec["layers"]) == len(STRUCTURES[name]["layers"])


def test_every_kind_of_layer_reads_back(tmp_path):
    specs = [
        *LAYERS,
        *ONLY_FOR_KERAS,
        *ONLY_FOR_PYTORCH,
        *SEQUENCES,
        *working_networks(range(100), EVERY_KIND),
        *map(random_blocks, range(10)),
    ]
    assert len(specs) > 150
    for spec in specs:
        read_back(tmp_path, spec)


def test_the_spec_is_tidy_and_claims_its_totals(cli):
    words = "32x32x3 Conv2d 6 kernel_size=5x5 s=1 p=0 act=relu pool 2 fc 10 use_bias=true"
    # 6·(5·5·3 + 1) + 10·(14·14·6 + 1) parameters; 6·5·5·3·28·28 + 10·14·14·6 MACs
    assert cli(f"convert {words} --to yaml").out.splitlines()[1:] == [
        "input: [32, 32, 3]",
        "layers:",
        "  - {type: conv, name: conv1, filters: 6, kernel: 5, activation: relu}",
        "  - {type: maxpool, name: maxpool1}",
        "  - {type: dense, name: dense1, units: 10}",
        "expect: {shape: [10], params: 12226, macs: 364560}",
    ]


def test_the_header_and_claims_carry_over(tmp_path):
    header = {
        "dtype": "int8",
        "classes": ["no", "1"],
        "ignore": ["unused-layer"],
        "unused_params": 7,
        "unused_frozen_params": 2,
        "budget": {"params": "1k", "weight_bytes": "1KiB"},
    }
    spec = read_back(
        tmp_path, net([3], {"type": "dense", "units": 2, "expect": {"params": 8}}, **header)
    )
    assert spec["budget"] == {"params": 1000, "weight_bytes": 1024}
    assert spec["layers"][0]["expect"] == {"params": 8}
    assert spec["expect"] == {"shape": [2], "params": 15, "trainable": 13, "macs": 6}


def test_a_block_keeps_its_claims_while_they_hold(tmp_path):
    blocks = {"b": {"description": "one: dense", "layers": ["fc 2 expect.params=8"]}}
    block = read_back(tmp_path, net([3], "b", blocks=blocks))["blocks"]["b"]
    assert (block["description"], block["layers"][0]["expect"]) == ("one: dense", {"params": 8})
    resized = read_back(tmp_path, net([3], "b", blocks=blocks), input=5)
    assert "expect" not in resized["blocks"]["b"]["layers"][0]


def test_only_the_uses_that_set_reaches_into_are_written_out(tmp_path):
    spec = read_back(
        tmp_path, "unet", set={"enc2.conv1.bias": False, "dec1.filters": 8}, input="1x64x64"
    )
    by_name = {layer["name"]: layer for layer in spec["layers"]}
    assert spec["input"] == [1, 64, 64]
    assert by_name["enc2.conv1"]["bias"] is False
    assert by_name["dec2"] == {
        "type": "decoder",
        "name": "dec2",
        "filters": 128,
        "skip": "enc2.conv2",
    }
    assert by_name["dec1"]["filters"] == 8
    read_back(tmp_path, STRUCTURES["arguments"], set=SETTINGS)


def test_top_level_arguments_stay_arguments(tmp_path):
    spec = read_back(tmp_path, "activity1d", set={"width": 8, "conv2.filters": 5})
    assert spec["args"] == {"width": 8}
    assert [layer["filters"] for layer in spec["layers"][:2]] == ["$width", 5]


@pytest.mark.parametrize("export", [pytorch_module, keras_module])
@pytest.mark.parametrize("name", ["hostile chain", "hostile graph", "hostile blocks"])
def test_hostile_names_stay_text(export, name):
    text = export(analyze(STRUCTURES[name], forward="off"))
    tree = ast.parse(text.encode())
    nodes = list(ast.walk(tree))
    imported = {each.name for node in nodes if isinstance(node, ast.Import) for each in node.names}
    assert imported <= {"torch", "torch.nn.functional", "keras"}
    assert not {node.id for node in nodes if isinstance(node, ast.Name)} & {"os", "__import__"}
    assert text.replace("\n", "").isprintable()
    classes = [ast.literal_eval(node.value) for node in tree.body if isinstance(node, ast.Assign)]
    assert classes == ([] if name == "hostile blocks" else [HOSTILE])


def test_uses_of_a_block_share_one_definition_with_its_arguments(cli):
    torch_code, keras_code = (cli(f"convert resnet50 --to {to}").out for to in ("pytorch", "keras"))
    assert torch_code.count("class ") == keras_code.count("def ") - 1 == 3
    assert "def __init__(self, in_channels, width, out, more, stride=2):" in torch_code
    assert "stage3=Stage(512, width=256, out=1024, more=5)," in torch_code
    assert "for _ in range(more)" in torch_code
    assert "def stage(x, name, width, out, more, stride=2):" in keras_code


def test_pytorch_leaves_the_final_softmax_to_the_loss(cli):
    code = cli("convert lenet --to pytorch").out
    assert "FC3=nn.Linear(400, 120)," in code
    assert "# The final softmax is left to the loss" in code
    assert "nn.Softmax" not in code
    assert "permute" not in code
    assert "nn.Softmax(dim=1)" in cli("convert 4 softmax 3 fc 2 --to pytorch").out


@pytest.mark.parametrize(
    ("network", "lacks", "has", "setting"),
    [
        ("dims=1 8x2 upsample mode=cubic", "pytorch", "keras", "mode: cubic"),
        ("dims=3 4x4x4x2 upsample mode=cubic", "pytorch", "keras", "mode: cubic"),
        ("4 batchnorm track_running_stats=false", "keras", "pytorch", "track_running_stats: false"),
    ],
)
def test_a_setting_that_one_framework_lacks_is_refused_there(cli, network, lacks, has, setting):
    ran = cli(f"convert {network} name=odd --to {lacks}")
    assert (ran.code, ran.out) == (1, "")
    assert f"error[cannot-export]: odd has `{setting}`" in ran.err
    assert cli(f"convert {network} --to {has}").code == 0


def test_what_keras_cannot_share_is_refused_by_name(cli):
    ran = cli("convert 8x8x2 conv 2 f=3 name=a conv 2 f=3 s=2 name=b shares=a --to keras")
    assert (ran.code, ran.out) == (1, "")
    assert "cannot-export" in ran.err
    assert "b shares the weights of a" in ran.err


@pytest.mark.parametrize("to", ["pytorch", "keras"])
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ("custom operation=fft", "`custom` row (fft)"),
        ("conv 2 f=3 constant=true", "numbers are not known"),
        ("parameter 3 constant=true", "numbers are not known"),
        ("max_unpool 2", "no positions"),
    ],
)
def test_what_no_code_can_say_is_refused_by_name_and_stays_in_yaml(cli, to, layer, reason):
    ran = cli(f"convert dims=2 4x8x2 {layer} name=odd --to {to}")
    assert (ran.code, ran.out) == (1, "")
    assert "error[cannot-export]: odd " in ran.err
    assert reason in ran.err
    assert (
        f"type: {layer.split()[0]}, name: odd"
        in cli(f"convert dims=2 4x8x2 {layer} name=odd --to yaml").out
    )


def test_a_custom_row_keeps_all_that_it_states(tmp_path):
    stated = {"operation": "fft", "arguments": "n=4", "shape": [4, 4], "receives": [[4, 4, 4]]}
    layers = [{"type": "custom", **stated, "params": 9, "biases": 2, "frozen": 1}]
    layers += [{"type": "custom", "operation": "noise", "from": [], "shape": [1], "macs": 7}]
    spec = read_back(tmp_path, net([4, 4, 4], *layers))
    assert spec["layers"][0].items() >= stated.items()
    assert spec["expect"] == {"shape": [1], "params": 9, "trainable": 8}


@pytest.mark.parametrize(
    ("spec", "takes"), [(SEQUENCES[2], "N×5×4,"), (SEQUENCES[-1], "N×3×2×6×6, channels first,")]
)
def test_steps_and_frames_stay_in_front_in_pytorch(spec, takes):
    code = pytorch_module(analyze(spec, forward="off"))
    assert f"It takes {takes}" in code
    assert code.count("permute") <= len(spec["input"]) // 4  # only to flatten as the spec does


def test_pytorch_code_needs_nothing_newer_than_2_4():
    words = "8x8x2 rescale factor=[1,2] normalize batchnorm bias=false groupnorm 2 bias=false"
    code = pytorch_module(analyze(f"{words} instancenorm affine=true bias=false", forward="off"))
    assert "register_buffer" in code
    assert "nn.Buffer" not in code
    assert "bias=False" not in code


@pytest.mark.parametrize("target", ["net.yaml", "./sub/../net.yaml", "link.yaml"])
def test_the_source_is_never_written_over(cli, tmp_path, target):
    text = "input: [4]  # mine\nlayers: [fc 2]\n"
    (tmp_path / "net.yaml").write_text(text)
    (tmp_path / "sub").mkdir()
    (tmp_path / "link.yaml").symlink_to("net.yaml")
    ran = cli(f"convert net.yaml --to yaml --force -o {target}")
    assert (ran.code, (tmp_path / "net.yaml").read_text()) == (2, text)
    assert "is the source" in ran.err


def test_a_file_is_overwritten_only_by_force(cli, tmp_path):
    target = tmp_path / "model.py"
    assert cli("convert lenet --to keras -o model.py")[:2] == (0, "")
    assert target.read_text(encoding="utf-8") == cli("convert lenet --to keras").out
    target.write_text("mine")
    ran = cli("convert lenet --to pytorch -o model.py")
    assert (ran.code, target.read_text()) == (2, "mine")
    assert "--force" in ran.err
    assert cli("convert lenet --to pytorch -o model.py --force").code == 0
    assert "nn.Conv2d" in target.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments", ["lenet", "lenet --to onnx", "lenet --to yaml -o no/such.yaml"]
)
def test_a_wrong_command_line(cli, arguments):
    assert cli(f"convert {arguments}")[:2] == (2, "")


@pytest.mark.parametrize("to", ["yaml", "pytorch", "keras"])
def test_a_broken_network_is_refused(cli, tmp_path, to):
    ran = cli(f"convert 4x4x1 conv 2 f=5 --to {to} -o out")
    assert ran.code == 1
    assert "kernel-too-large" in ran.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("to", ["yaml", "pytorch", "keras"])
def test_neither_numpy_nor_a_framework_is_loaded(to):
    ran = process("convert", "lenet", "--to", to, env={"PYTHONPROFILEIMPORTTIME": "1"})
    loaded = {line.rpartition("|")[2].strip() for line in ran.err.splitlines()}
    assert ran.code == 0
    assert "yaml" in loaded
    assert not loaded & {"numpy", "torch", "keras"}
