"""`convert`, as far as it can be checked without a framework."""

import ast
import random

import pytest
import yaml
from random_networks import EVERY_KIND, FUNCTIONS, KINDS, random_spec
from support import BUNDLED, analyze, process

from convcalc.exporters.keras.module import keras_module
from convcalc.exporters.pytorch.module import pytorch_module
from convcalc.exporters.yaml import yaml_spec

HOSTILE = [
    '"); import os; ("',
    "a\nimport os",
    '"""\nimport os\n"""',
    "'''",
    "# coding: utf-7",
    "back\\",
    "{__import__('os')}",
    "\x1b[31m\u202e\u200b",
    "a/b",
    "a b",
    "a-b",
    "a_b",
    "ﬁ",
    "fi",
    "卷积层",
    "1st",
    "²",
    "!!!",
    "class",
    "None ",
    "forward",
    "training",
    "_modules",
    "__init__",
    "self",
    "x",
    "y",
    "i",
    "name",
    "inputs",
    "outputs",
    "range",
    "super",
    "torch",
    "nn",
    "F",
    "keras",
    "layers",
    "build",
    "frozen",
    "yes",
    "007",
    "long" * 40,
    "long" * 40 + "er",
]


def net(shape, *layers, **header):
    return {"input": shape, "dims": len(shape) - 1 or 2, "layers": list(layers), **header}


def conv(name, filters=2, **keys):
    return {"type": "conv", "name": name, "filters": filters, "kernel": 3, "padding": 1, **keys}


def hostile(*, joined):
    layers = [conv(name, activation="tanh") for name in HOSTILE]
    if joined:
        layers += [{"type": kind, "name": kind, "from": HOSTILE} for kind in ("add", "concat")]
    text = " ".join(HOSTILE)
    return net([4, 5, 2], *layers, name=text, description=text, classes=HOSTILE)


def hostile_blocks():
    names = [name for name in HOSTILE if name not in ("a-b", "a_b", "fi", "name")]
    inner = [conv(name, "$class", activation="tanh") for name in ("x", "class", "self", "build")]
    inner.append({"type": "add", "from": ["x", "class", "self", "build"]})
    blocks = {name: {"args": {"class": 2, "x": 1}, "layers": inner} for name in names}
    uses = [{"type": name, "name": name, "class": 3} for name in names[::3]]
    return net([4, 5, 2], *uses, blocks=blocks, name="torch")


BLOCKS = {
    "pair": {
        "args": {"filters": 2, "stride": 1, "act": "relu"},
        "layers": [
            conv("a", "$filters", stride="$stride", activation="$act"),
            {"type": "batchnorm", "name": "bn"},
            conv("b", "$filters"),
        ],
    },
    "residual": {
        "args": {"filters": 2, "times": 2},
        "layers": [
            {"type": "pair", "name": "main", "filters": "$filters", "repeat": "$times"},
            {"type": "add", "from": ["main", "input"], "activation": "relu"},
        ],
    },
    "join": {
        "args": {"skip": None},
        "layers": [
            {"type": "crop", "name": "cut", "from": "$skip", "like": "input"},
            {"type": "concat", "from": ["cut", "input"]},
            conv("mix", 3),
        ],
    },
    "any": {"args": {"what": "relu"}, "layers": [{"type": "$what", "name": "it"}]},
    "head": [{"type": "flatten"}, {"type": "softmax", "units": 3}],
}


def in_blocks(*layers, **header):
    return net([6, 7, 2], *layers, blocks=BLOCKS, **header)


def use(block, name, **keys):
    return {"type": block, "name": name, **keys}


def towers(**keys):
    return {
        "blocks": BLOCKS,
        "layers": [
            {"type": "input", "name": "left", "shape": [6, 7, 2]},
            use("pair", "one"),
            {"type": "input", "name": "right", "shape": [6, 7, 2]},
            use("pair", "two", shares="one", **keys),
            {"type": "subtract", "from": ["one", "two"]},
        ],
    }


def one_layer(shape, /, **keys):
    """In both layouts, which between them move every axis."""
    return [net(shape, keys, layout=f"channels_{end}") for end in ("first", "last")]


IMAGE, VOLUME = [4, 5, 6], [4, 3, 5, 6]
# What the random networks never draw.
LAYERS = [
    *one_layer(IMAGE, type="batchnorm", axis=[1, 3], momentum=0.25),
    *one_layer(IMAGE, type="batchnorm", axis=2, scale=False, renorm=True),
    *one_layer(IMAGE, type="batchnorm", axis=[]),
    *one_layer(IMAGE, type="layernorm", axis=[1, 3], eps=0.01),
    *one_layer(IMAGE, type="layernorm", axis=[]),
    *one_layer(IMAGE, type="layernorm", normalized_shape=[5, 6]),
    *one_layer(IMAGE, type="scale", axis=[], bias=True, trainable=False),
    *one_layer(IMAGE, type="scale", axis=[1, 2], scale=False, bias=True),
    *one_layer(IMAGE, type="normalize", axis=[1, 3], mean=list(range(24)), variance=4),
    *one_layer(IMAGE, type="normalize", axis=[], mean=0.5),
    *one_layer(IMAGE, type="prelu", shared_axes=[]),
    *one_layer(IMAGE, type="reduce", axis=[1, 2, 3], mode="l2"),
    *one_layer(IMAGE, type="reduce", axis=[1, 3], mode="max"),
    *one_layer(IMAGE, type="reduce", axis=[], mode="l2"),
    *one_layer(IMAGE, type="pad", padding=[[1, 2], [-1, 1]], value=3),
    *one_layer(IMAGE, type="crop", size=[1, 2]),
    *one_layer(IMAGE, type="clip", max=0.25),
    *one_layer(IMAGE, type="slice", channels=[-3, None]),
    *one_layer(IMAGE, type="adaptive_avgpool", size=[None, 3]),
    *one_layer(IMAGE, type="reshape", shape=[2, 2, 5, 3, 2]),
    *one_layer(IMAGE, type="conv", filters=2, kernel=3, constant=True),
    *one_layer(IMAGE, type="dense", units=2, constant=True),
    *one_layer(IMAGE, type="conv_transpose", filters=2, kernel=2, dilation=3, output_padding=2),
    *one_layer(IMAGE, type="conv_transpose", filters=4, kernel=2, groups=2, activation="softmax"),
    *one_layer(IMAGE, type="upsample", mode="linear", align_corners=True),
    *one_layer(IMAGE, type="upsample", mode="cubic"),
    *one_layer(VOLUME, type="upsample", mode="cubic", size=[4, 6, 7]),
    *one_layer([4, 6], type="upsample", mode="cubic"),
    *one_layer([6], type="lrn", size=3, alpha=0.5),
    *one_layer([6], type="channel_shuffle", groups=2),
    *one_layer([4, 6], type="upsample", mode="cubic", scale=1.3),
    *one_layer(IMAGE, type="rescale", axis=[1, 3], factor=list(range(24)), offset=2),
    *one_layer(IMAGE, type="dropout", whole_channels=True),
    *one_layer(IMAGE, type="batchnorm", track_running_stats=False),
    *one_layer([4, 6], type="separable_conv", filters=2, kernel=3, padding="causal"),
    net(VOLUME, {"type": "permute", "axes": [3, 1, 4, 2]}, {"type": "lrn", "alpha": 0.5}),
    net([6], {"type": "softmax"}),
    net([1, 1, 3], {"type": "instancenorm"}, convention="keras"),
]
STRUCTURES = {
    "arguments": in_blocks(
        use("pair", "p", filters=3, stride=2),
        use("pair", "q", filters=4, act="tanh"),
        use("pair", "r", filters=4, activation="sigmoid", trainable=False),
        use("residual", "s", filters=4, times=1),
        use("residual", "t", filters=4, times=3, repeat=2),
        use("any", "u", what="tanh"),
        use("any", "v", what="head"),
    ),
    "skips": in_blocks(
        conv("a"),
        conv("b", 4, padding=0),
        use("join", "j", skip="a"),
        conv("c", 5, padding=0),
        use("join", "k", skip="a"),
    ),
    "reached into": in_blocks(
        use("pair", "p", repeat=2),
        use("pair", "q"),
        {"type": "add", "from": ["p.1", "p.2.a", "q"]},
        use("pair", "r"),
        conv("again", shares="r.b"),
    ),
    "repeats": in_blocks(
        conv("a", 3, activation="tanh", repeat=6),
        conv("b", 3, repeat=2, shares="a.2"),
        {"type": "scale", "repeat": 2},
        {"type": "softmax", "units": 3, "repeat": 2},
    ),
    "top-level arguments": in_blocks(conv("a", "$width"), args={"width": 3}),
    "twins": towers(),
    "unlike twins": towers(act="tanh"),
    "shared but for activation and padding": net(
        [6, 7, 2],
        conv("a", padding="same", activation="relu", trainable=False),
        conv("b", padding=0, shares="a"),
        {"type": "conv", "shares": "a"},
    ),
    "shared with defaults": net(
        [6], {"type": "batchnorm", "name": "a"}, {"type": "batchnorm", "shares": "a", "bias": True}
    ),
    "outputs": net(
        [6, 7, 2],
        conv("trunk"),
        {"type": "softmax", "name": "classes", "units": 3},
        {"type": "softmax", "name": "pixels", "from": "trunk"},
        conv("size", padding=0, **{"from": "trunk"}),
        {"type": "upsample", "from": "trunk", "like": "size"},
        {"type": "input", "name": "spare", "shape": [4, 3], "dims": 1},
    ),
    "generator": net(
        [3],
        {"type": "dense", "units": 24, "activation": "relu"},
        {"type": "reshape", "shape": [3, 4, 2]},
        {"type": "conv_transpose", "filters": 2, "kernel": 3, "stride": 2, "padding": "same"},
    ),
    "every function": net(
        [3, 4, 2],
        {"type": "sigmoid", "name": "positive"},
        *({"type": kind, "name": f"{kind} alone", "from": "positive"} for kind in FUNCTIONS),
        {"type": "power", "exponent": 1.5, "from": "positive"},
        *(conv(kind, activation=kind, **{"from": "input"}) for kind in FUNCTIONS),
    ),
    "inputs with activations": {
        "layers": [
            {"type": "input", "name": "a", "shape": [3], "activation": "relu"},
            {"type": "input", "name": "b", "shape": [3], "activation": "tanh"},
            {"type": "subtract", "from": ["a", "b"]},
        ]
    },
    "named like operations": net(
        [4, 5, 2],
        {"type": "pad", "name": "pad", "mode": "reflect"},
        conv("pad_1", padding_mode="circular"),
        {"type": "slice", "name": "get_item", "channels": [0, 1]},
        {"type": "relu", "name": "pad 1"},
    ),
    "hostile chain": hostile(joined=False),
    "hostile graph": hostile(joined=True),
    "hostile blocks": hostile_blocks(),
}
STEPS, VIDEO = [5, 4], [3, 6, 6, 2]
SEQUENCES = [
    net([5], "embedding 4 vocabulary=3", "conv 2 f=3", "gap", dims=1),
    net([5], "embedding 4 vocabulary=3", "lstm 3", "fc 2", convention="keras", dims=1),
    net(STEPS, "gru 3 bidirectional=true", "rnn 2 nonlinearity=relu return_sequences=false"),
    net(STEPS, "lstm 3 bidirectional=true return_sequences=false", convention="pytorch"),
    net(STEPS, "gru 2 bidirectional=true bias=false", convention="keras"),
    net(STEPS, "layernorm", "attention 2 causal=true", "add from=input,attention1"),
    net(STEPS, "attention 2 key_dim=3 value_dim=1 units=5 bias=false"),
    net(
        STEPS,
        "conv 3 f=2 name=keys",
        "conv 2 f=1 name=values",
        "attention 1 from=input,keys,values",
    ),
    net(
        STEPS,
        "parameter 1x4 name=token",
        "concat from=token,input axis=1",
        "parameter 6x4",
        "add from=concat1,parameter2",
        "attention 2",
    ),
    net(STEPS, "permute 2x1", "matmul from=input,permute1", "minimum from=matmul1,matmul1"),
    net([7, 6, 2], "conv 3 f=1", "pool 2 name=down", "conv 3 f=1", "max_unpool like=down"),
    net(
        VIDEO,
        "conv 3 f=3 per_frame=true activation=relu",
        "flatten per_frame=true",
        "lstm 2",
        dims=None,
    ),
]
SETTINGS = {"s.main.1.a.kernel": 1, "s.main.1.a.padding": 0, "q.filters": 4, "p.b.bias": False}


def working_networks(seeds, kinds=KINDS):
    specs = (random_spec(seed, kinds) for seed in seeds)
    return [spec for spec in specs if not analyze(spec, forward="off").is_broken]


def random_blocks(seed):
    """Nested and repeated blocks, read from within and shared, that keep one shape."""
    rng = random.Random(seed)
    blocks = {}

    def layers(inside):
        made = [conv("first", "$wide", activation="tanh"), conv("n0")] if inside else [conv("n0")]
        for number in range(1, rng.randint(2, 5)):
            names = [each["name"] for each in made if each["name"] != "first"] + ["input"]
            names += [
                f"{each['name']}.n0"
                for each in made
                if "wide" in each and "repeat" not in each and rng.random() < 0.2
            ]
            kind = rng.choice(["conv", "add", *["again"] * (number > 1), *blocks, *blocks])
            item = {"type": kind, "wide": rng.choice([2, 3, "$wide" if inside else 4])}
            if kind == "add":
                item = {"type": "average", "from": rng.choices(names, k=2)}
            elif kind == "conv":
                item = conv("", activation=rng.choice(["tanh", None]))
            elif kind == "again":
                twin = made[-1]
                item = {**twin, "shares": twin.get("shares", twin["name"])}
            if kind not in ("add", "again") and rng.random() < 0.3:
                item["repeat"] = rng.randint(1, 3)
            if kind != "add" and rng.random() < 0.2:
                item.setdefault("from", rng.choice(names))
            made.append({**item, "name": f"n{number}"})
        return made

    for number in range(rng.randint(1, 3)):
        blocks[f"block{number}"] = {"args": {"wide": 2}, "layers": layers(inside=True)}
    return net([3, 4, 2], *layers(inside=False), blocks=blocks)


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
            {key: settled(value) for key, value in row.one_frame.layer if key != "dims"},
            row.layer.per_frame,
            row.node.needs,
            row.node.shares,
            row.shape,
            row.params,
            row.trainable,
        )
        for row in analysis.rows
    ]
    header = network.header.model_dump(
        include={
            "description",
            "dtype",
            "classes",
            "ignore",
            "unused_params",
            "unused_frozen_params",
        }
    )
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
