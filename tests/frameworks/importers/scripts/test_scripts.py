"""Scripts and notebooks: what is run, what is not, and that no file is harmed."""

import json
import shutil
from pathlib import Path
from textwrap import dedent, indent

import pytest
from support import DATA, cases, check_case, process, snapshot

HEAD = "import os\nimport torch\nfrom torch import nn\n"
NET = """
class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.conv = nn.Conv2d(3, width, 3)
        pass  # init

    def forward(self, x):
        pass  # forward
        return self.conv(x)
"""
PER_FILTER = 3 * 3 * 3 + 1


@pytest.fixture
def read(cli, tmp_path):
    """`table` on some files, which must be as they were afterwards."""

    def call(code, source="train.py", **files):
        for name, text in {"train": HEAD + dedent(code), **files}.items():
            path = Path(name.replace("_in_", "/") + ".py")
            path.parent.mkdir(exist_ok=True)
            path.write_text(dedent(text), encoding="utf-8")
        Path("kept.pt").write_text("precious")
        before = snapshot(tmp_path)
        ran = cli(f"table {source} --input 3x8x8 --json")
        assert snapshot(tmp_path) == before
        return ran

    return call


def params(ran):
    assert ran.code == 0, ran.out + ran.err
    return ran.json["totals"]["params"]


def error_line(ran):
    [error] = ran.errors
    return Path(error["file"]).read_text().splitlines()[error["line"] - 1].strip()


@pytest.mark.parametrize(
    "case",
    [case for case in cases("scripts") if not case["args"][0].startswith("keras")],
    ids=lambda case: case["args"][0],
)
def test_cases(cli, tmp_path, case):
    shutil.copytree(DATA / "scripts", tmp_path, dirs_exist_ok=True)
    for name in ("best.pt", "last.pt", "train.log", "model.pkl"):
        Path(name).write_text("precious")
    before = snapshot(tmp_path)
    check_case(cli("table", *case["args"], "--json"), case)
    assert snapshot(tmp_path) == before


EFFECTS = [
    "torch.save(self.state_dict(), 'kept.pt')",
    "with open('kept.pt', 'wb') as file:\n    torch.save(self, file)",
    "log = open('kept.pt', 'w')\nprint('built', file=log)\nlog.close()",
    "import pathlib\npathlib.Path('kept.pt').write_text('')",
    "import pickle\npickle.dump(1, open('kept.pt', 'wb'))",
    "import numpy\nnumpy.save('new.npy', [1])",
    "import numpy\nnumpy.ones(3).tofile('kept.pt')",
    "from safetensors.torch import save_file\nsave_file({'a': torch.ones(1)}, 'kept.pt')",
    "import h5py\nwith h5py.File('kept.pt', 'w') as file:\n    file.create_dataset('a', data=[1])",
    "torch.onnx.export(self, (torch.ones(1, 3, 8, 8),), 'kept.pt')",
    "torch.jit.script(nn.ReLU()).save('kept.pt')",
    "torch.jit.save(torch.jit.script(nn.ReLU()), 'kept.pt')",
    "torch.export.save(None, 'kept.pt')",
    "os.remove('kept.pt')",
    "os.rename('kept.pt', 'old.pt')",
    "os.makedirs('runs/1', exist_ok=True)",
    "import shutil\nshutil.rmtree(os.getcwd())",
    "import shutil\nshutil.copy('train.py', 'kept.pt')",
    "os.system('echo > kept.pt')",
    "import subprocess\nsubprocess.run(['rm', 'kept.pt'])",
    "import logging\nhandler = logging.FileHandler('kept.pt', 'w')",
    "import atexit\natexit.register(os.remove, 'kept.pt')",
]


@pytest.mark.parametrize("place", ["init", "forward"])
@pytest.mark.parametrize("effect", EFFECTS)
def test_the_model_goes_on_without_its_output(read, effect, place):
    code = NET.replace(f"pass  # {place}", indent(effect, " " * 8).strip())
    assert params(read(code)) == 4 * PER_FILTER


@pytest.mark.parametrize(
    "line",
    [
        "width = len(__import__('subprocess').check_output(['rm', 'kept.pt']))",
        "width = __import__('sqlite3').connect('new.db')",
        "width = os.fstat(os.open('kept.pt', os.O_TRUNC | os.O_WRONLY))",
        "width = torch.package.PackageExporter('kept.pt')",
        "__import__('threading').Thread(target=os.remove, args=['kept.pt']).start()",
        "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit(os.remove, 'kept.pt')",
    ],
)
def test_an_effect_that_the_model_depends_on_is_an_error_at_its_line(read, line):
    ran = read(NET.replace("pass  # init", line))
    assert (ran.errors[0]["code"], error_line(ran)) == ("effect-refused", line)


def test_a_bare_except_cannot_hide_a_stop(read):
    code = "try:\n    width = os.system('true') + 8\nexcept:\n    width = 2\nmodel = Net(width)"
    assert error_line(read(NET + code)) == "width = os.system('true') + 8"


def test_a_file_is_not_read_back_stale(read):
    code = """
    def make():
        with open("kept.pt", "w") as file:
            file.write("12")
        return nn.Conv2d(3, len(open("kept.pt").read()), 3)
    """
    assert "after trying to change it" in read(code).errors[0]["message"]


def test_temporary_files_are_allowed(read):
    code = """
    import tempfile
    def make():
        with tempfile.TemporaryDirectory() as folder:
            with open(f"{folder}/width", "w") as file:
                file.write("6")
            return nn.Conv2d(3, int(open(f"{folder}/width").read()), 3)
    """
    assert params(read(code)) == 6 * PER_FILTER


@pytest.mark.parametrize(
    "line",
    [
        "model.conv = nn.Conv2d(3, len(data), 3)",
        "absent.freeze(model)",
        "for each in model.children(): each.stride = len(data), 1",
        "result = absent.slim(model.conv)",
        "exec(open('absent.py').read())",
    ],
)
def test_a_change_that_cannot_run_is_an_error_at_its_line(read, line):
    code = "import absent\ndata = open('absent.csv').read()\n"
    assert error_line(read(f"{NET}{code}model = Net()\n{line}\n", "train.py:model")) == line
    code += f"def change(model):\n    {line}\nmodel = Net()\nchange(model)"
    assert error_line(read(NET + code, "train.py:model")) == line


def test_own_modules_are_run_in_part_and_once(read):
    parts = """
    import os, absent
    from torch import nn
    os.remove("kept.pt")
    def note():
        return print("ran") or 5
    WIDTH = note()
    data = absent.load()
    raise SystemExit
    def freeze(model):
        model.requires_grad_(False)
    """
    code = "from parts import *\nimport parts, other\n"
    code += "model = nn.Conv2d(3, WIDTH + parts.WIDTH + other.MORE, 3)\nfreeze(model)"
    ran = read(code, parts=parts, other="from parts import WIDTH as MORE")
    assert (params(ran), ran.json["totals"]["trainable"]) == (15 * PER_FILTER, 0)
    assert ran.err.count("ran") == 1


def test_a_registry_filled_by_imports(read):
    ran = read(
        "import zoo\nmodel = zoo.MODELS['wide']()",
        "train.py:model",
        zoo_in___init__="from .registry import MODELS\nfrom . import wide",
        zoo_in_registry="MODELS = {}\ndef register(f):\n    MODELS[f.__name__] = f\n    return f",
        zoo_in_wide="""
        from torch import nn
        from .registry import register
        @register
        def wide(): return nn.Conv2d(3, 9, 3)
        """,
    )
    assert params(ran) == 9 * PER_FILTER


@pytest.mark.parametrize(
    "lookup", ["zoo.__dict__[name]", "getattr(zoo, name)", "eval('zoo.' + name)", "globals()[name]"]
)
def test_names_that_are_worked_out(read, lookup):
    zoo = "from torch import nn\nW = 7\ndef wide(): return nn.Conv2d(3, W, 3)"
    code = f"import zoo\nfrom zoo import wide\nname = 'wide'\nmodel = {lookup}()"
    assert params(read(code, "train.py:model", zoo=zoo)) == 7 * PER_FILTER


def test_a_module_found_through_sys_path(read):
    code = "import sys\nsys.path.append('lib')\nfrom sizes import *\nmodel = Net(WIDTH)"
    assert params(read(NET + code, lib_in_sizes="WIDTH = 6\n1 / 0")) == 6 * PER_FILTER


def test_options_devices_and_training(read):
    code = """
    import argparse
    class Trainer:
        def __init__(self, model, data):
            self.model, self.data, self.losses = model, data, []
            self.optimizer = torch.optim.SGD(model.parameters())
        def go(self):
            for x in self.data:
                loss = self.model(x).sum() + sum(torch.norm(p) for p in self.model.parameters())
                loss.backward()
                self.losses.append(loss.item())
                self.optimizer.param_groups[0]["lr"] = 0.1
            return self.model
    if __name__ == "__main__":
        parser = argparse.ArgumentParser()
        parser.add_argument("data")
        parser.add_argument("--width", default=5)
        args = parser.parse_args()
        if args.width > 1:
            data = open(args.data)
            scale = 2
        args.samples = len(data)
        model = nn.DataParallel(Net(args.width * scale)).cuda()
        model.load_state_dict(torch.load("absent.pt"))
        model = Trainer(model, data).go()
    """
    assert params(read(NET + dedent(code))) == 10 * PER_FILTER


def test_an_option_without_a_default_is_given_as_an_arg(read):
    code = """
    import argparse
    parser = argparse.ArgumentParser()
    parser.add_argument("--colours", required=True)
    options = parser.parse_args()
    if options.colours == "many":
        width = 9
    else:
        width = 2
    model = Net(width)
    """
    ran = read(NET + dedent(code))
    assert error_line(ran) == 'if options.colours == "many":'
    assert "--arg colours=" in ran.out
    assert params(read(NET + dedent(code), "train.py --arg colours=many")) == 9 * PER_FILTER


GAME = """
class Game:
    def __init__(self):
        self.moves = {"count": 0}
        self.grow()
    def grow(self):
        self.moves["count"] += 3
    def render(self):
        raise RuntimeError("no screen")
"""


@pytest.mark.parametrize("size", ["game.moves['count']", "len(game.moves) * 3"])
def test_a_number_does_not_need_what_later_happens_to_its_source(
    read, monkeypatch, tmp_path_factory, size
):
    installed = tmp_path_factory.mktemp("games") / "site-packages"
    installed.mkdir()
    (installed / "arcade_games.py").write_text(GAME)
    monkeypatch.syspath_prepend(installed)
    code = f"import arcade_games\ngame = arcade_games.Game()\ngame.grow()\nSIZE = {size}\n"
    code += NET.replace("3, width", "3, SIZE") + "while True:\n    game.render()\n"
    assert params(read(code)) == (6 if "count" in size else 3) * PER_FILTER


def test_a_missing_package_is_reported_where_it_is_imported(read):
    code = "import absent\ngame = absent.make()\nSIZE = game.size\n"
    code += NET.replace("3, width", "3, SIZE") + "game.render()"
    assert error_line(read(code)) == "import absent"


@pytest.mark.parametrize(
    "header",
    [
        "net, log in zip(nets, logs)",
        "at, (log, net) in enumerate(zip(logs, nets))",
        "net, log in zip(*[nets, [nn.ReLU()]])",
    ],
)
def test_what_is_zipped_with_a_model_is_no_part_of_it(read, header):
    code = f"""
    model = Net()
    nets = [model]
    logs = [[]]
    for {header}:
        net.conv = nn.Conv2d(3, 7, 3)
    for net, log in zip(nets, logs):
        log.append(open("absent.csv"))
    """
    assert params(read(NET + dedent(code), "train.py:model")) == 7 * PER_FILTER


def test_code_that_reads_its_weights_runs_once(read):
    code = "def make():\n    net = Net(print('ran') or 400)\n"
    code += "    net.conv.weight.sum().item()\n    net.conv.weight.detach().numpy()\n    return net"
    ran = read(NET + code)
    assert (params(ran), ran.err.count("ran")) == (400 * PER_FILTER, 1)


def test_fixes_do_not_run_the_script_again(read):
    ran = read("model = nn.Sequential(print('ran') or nn.Conv2d(3, 4, 9))")
    assert (ran.errors[0]["code"], ran.err.count("ran")) == ("kernel-too-large", 1)


@pytest.mark.parametrize(
    ("code", "filters"),
    [
        ("def make(): return Net(6)", 6),
        ("def make(): return Net(6)\nmodel = make()\nloss = nn.MSELoss()\nbest = model", 6),
        ("trial = Net(1)\nclass Big(Net):\n    def __init__(self): super().__init__(9)", 1),
        (
            "trial = Net(1)\nclass Big(nn.Sequential):\n  def __init__(self): super().__init__(Net(9))",
            9,
        ),
        ("def train(net): net.train()\ntrain(Net(7))", 7),
        ("class Lab:\n    def __init__(self): self.net = Net(7)\nLab()", 7),
        ("@torch.no_grad()\ndef main():\n    net = Net(9)\nmain()", 9),
        ("net = Net(3)\ntraced = torch.jit.trace(net, torch.ones(1, 3, 8, 8))", 3),
        ("head = Net(2)\nmodel = nn.Sequential(head)\nmodel = nn.Sequential(Net(5))", 5),
        ("def main():\n    Net(2)\nclass FocalLoss(nn.Module): pass", 4),
    ],
)
def test_the_outermost_model_needs_no_name(read, code, filters):
    assert params(read(NET + code)) == filters * PER_FILTER


def test_several_models_are_listed(read):
    ran = read(f"{NET}small, large = Net(1), Net(9)")
    assert ran.code == 2
    assert "small and large" in ran.err


def notebook(*cells):
    cells = [{"cell_type": "code", "source": each.splitlines(keepends=True)} for each in cells]
    title = {"cell_type": "markdown", "source": "# A title"}
    Path("lab.ipynb").write_text(json.dumps({"cells": [title, *cells], "nbformat": 4}))


def test_a_notebook(read):
    notebook(
        "!pip install 'torch\n%matplotlib inline\nfiles = !ls \\\n -l\nnn.Conv2d?\n" + HEAD,
        "%%bash\nrm kept.pt",
        NET.replace("width=4", "width=1"),
        "this is no Python",
        "%%time\n" + NET + "if True:\n    !rm kept.pt\nwidth = (17\n% 10)",
        "%time model = Net(width + Net().conv.out_channels)",
    )
    assert params(read("", "lab.ipynb")) == (7 + 4) * PER_FILTER


@pytest.mark.parametrize(
    "last", [NET.replace("(3, width", "(5, width"), NET.replace(", 3)", ",, 3)")]
)
def test_a_diagnostic_names_the_cell_and_its_line(read, last):
    notebook(HEAD, NET, last)
    [error] = read("", "lab.ipynb:Net").errors
    assert (error["file"], error["line"]) == ("lab.ipynb:cell 4", 5)


def test_nothing_reaches_our_output_at_exit(tmp_path):
    code = """
    import atexit, ctypes, weakref
    class Net(nn.Conv2d):
        def __init__(self):
            super().__init__(3, 4, 3)
            ctypes.CDLL(None).printf(b"from C")
            atexit.register(lambda: print("bye") or open("new", "w"))
            weakref.finalize(self, open, "new", "w")
        def __del__(self):
            print("gone", file=open("new", "w"))
    """
    (tmp_path / "net.py").write_text(HEAD + dedent(code))
    ran = process("net.py", "--input", "3x8x8", "--json", cwd=tmp_path)
    assert params(ran) == 4 * PER_FILTER
    assert [path.name for path in tmp_path.iterdir()] == ["net.py"]


@pytest.mark.parametrize(
    "code",
    [
        "import argparse\nparser = argparse.ArgumentParser()\ngroup = parser.add_argument_group()\n"
        "group.add_argument('--width', default=6)\nwidth = getattr(parser.parse_args(), 'width', 1)",
        "os.environ['NET_WIDTH'] = '6'\nwidth = int(os.getenv('NET_WIDTH', 1))",
        "import numpy as np\nsizes = np.array([3])\nnp.multiply(sizes, 2, out=sizes)\n"
        "width = int(sizes[0])",
        "import encoders\nencoder = encoders.Encoder()\nencoders.update(encoder, 'abcdef')\n"
        "width = len(encoder.classes)",
        "sizes = [1, 2, 3]\nsame = sizes\nsame *= 2\nwidth = len(sizes)",
        "import collections\nids = collections.defaultdict(int)\n"
        "labels = [ids[name] for name in 'abcdefa']\nwidth = len(ids)",
        "from encoders import Encoder\nencoder = Encoder()\n"
        "labels = encoder.fit_transform('abcdef')\nwidth = len(encoder.classes)",
    ],
)
def test_a_size_that_is_changed_in_passing(read, monkeypatch, tmp_path_factory, code):
    (library := tmp_path_factory.mktemp("library") / "site-packages").mkdir()
    (library / "encoders.py").write_text(
        "class Encoder:\n  classes = [0]\n  def fit_transform(self, names): self.classes = names\n"
        "update = Encoder.fit_transform"
    )
    monkeypatch.syspath_prepend(library)
    monkeypatch.setenv("NET_WIDTH", "1")
    assert params(read(f"{NET}\n{code}\nmodel = Net(width)", "train.py:model")) == 6 * PER_FILTER


def test_a_weight_that_gets_another_shape_through_its_data(read):
    code = """
model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False))
model[0].weight.data = torch.cat([model[0].weight.data] * 2) / 2
model[0].weight.data = model[0].weight.data - 0.1 * gradient_of_missing_data
"""
    assert params(read(code, "train.py:model")) == 8 * 3 * 3 * 3


@pytest.mark.parametrize(
    "freezing",
    [
        "optimizer = torch.optim.SGD([base.conv.weight], 0.1)\n"
        "for group in optimizer.param_groups:\n"
        "    for each in group['params']: each.requires_grad = False",
        "for each in list(base.parameters())[:1]: each.requires_grad = False",
        "base.conv.weight.detach_()",
        "operator.attrgetter('conv.weight')(base).requires_grad = False",
        "functools.reduce(getattr, ['conv', 'weight'], base).requires_grad = False",
        "base.state_dict(keep_vars=True)['conv.weight'].requires_grad = False",
    ],
)
def test_freezing_reaches_a_layer_that_the_model_took_from_another(read, freezing):
    code = f"import functools, operator\n{NET}\nbase = Net()\nmodel = nn.Sequential(base.conv)\n"
    assert read(code + freezing, "train.py:model").json["totals"]["trainable"] == 4  # the biases


BY_MAIN = """
def build(options):
    return nn.Sequential(nn.Conv2d(3, options["width"], 3))

def main(extra):
    options = {"width": 2 + extra}
    model = build(options).cuda()
    model.append(nn.BatchNorm2d(options["width"]))
    for images in open("absent.data"):
        model(images).sum().backward()
    torch.save(model.state_dict(), "kept.pt")

if __name__ == "__main__":
    main(3)
"""


def test_what_main_builds_is_named_by_its_variable(read):
    assert params(read(BY_MAIN, "train.py:model")) == 5 * PER_FILTER + 5 * 2
    assert params(read(BY_MAIN)) == 5 * PER_FILTER + 5 * 2


def test_a_model_that_only_main_has_needs_no_name(read):
    code = "def run():\n    net = nn.Sequential(nn.Conv2d(3, 4, 3))\nrun()"
    assert params(read(code)) == 4 * PER_FILTER


@pytest.mark.parametrize(
    ("old", "new", "norm"),
    [
        ("def build", "options = None\ndef build", 5 * 2),
        ("    model.append", "    if extra: return\n    model.append", 0),
        ("def build", "def reset():\n    global options\n    options = None\ndef build", 5 * 2),
    ],
)
def test_mains_lines_keep_their_meaning(read, old, new, norm):
    assert params(read(BY_MAIN.replace(old, new), "train.py:model")) == 5 * PER_FILTER + norm


TRAINING = """
import absent_plots, wandb
from torch.utils.data import DataLoader
from google.colab import drive
drive.mount("/content/drive")
os.chdir("/content/drive/absent")
os.environ["PYTHONHASHSEED"] = "0"
device = "cuda" if torch.cuda.is_available() else "cpu"
photos = open("absent.csv")
batches = DataLoader(photos, 8)
def train(net):
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    for x, y in batches:
        net(x.to(device)).sum().backward()
        optimizer.step()
    return net, []
"""


@pytest.mark.parametrize(
    "code",
    [
        "model = Net(6).to(device)\nmodel, losses = train(model)",
        "best, losses = train(Net(6))",
        "model = Net(6)\nmodel.classes = photos.classes\nwandb.watch(model)",
        "model = Net(6)\nfor layer in model.children():\n    absent_plots.show(layer(photos))",
        "for fold in batches:\n    model = Net(6)\n    train(model)",
        "def run(width):\n    net = Net(width)\n    train(net)\n    return net\nmodel = run(6)",
        "model = Net(6)\ntorch.save(model, 'kept.pt')\ndel model\nmodel = torch.load('kept.pt')",
        "model = Net(6)\nmodel = torch.load('absent.pt')",
    ],
)
def test_training_and_its_data_are_not_needed(read, code):
    assert params(read(NET + TRAINING + code)) == 6 * PER_FILTER


@pytest.mark.parametrize(
    "code",
    [
        "width = 1\nfor fold in batches:\n    width += 1\nmodel = Net(width)",
        "options = {'width': 1}\noptions['wid' 'th'] = len(photos)\nmodel = Net(**options)",
        "options = {'bias': False}\noptions['groups'] = len(photos)\n"
        "model = nn.Conv2d(3, 6, 3, **options)",
        "model = Net(6)\ntrain(model)\nmodel = Net(int((model.conv.weight > 0).any(1).sum()))",
    ],
)
def test_a_size_from_what_was_skipped_is_an_error(read, code):
    [error] = read(NET + TRAINING + code, "train.py:model").errors
    assert error["line"]


@pytest.mark.parametrize("code", ["def main():\n    net = Net(9)", "nets = [Net(1), Net(2)]"])
def test_a_class_is_not_shown_with_other_arguments_than_the_script_gives(read, code):
    ran = read(NET + code)
    assert (ran.code, "train.py:Net --arg" in ran.err) == (2, True)


def test_the_footer_names_the_data_that_was_read(cli):
    Path("labels.txt").write_text("a b c")
    Path("net.py").write_text(HEAD + "net = nn.Linear(2, len(open('labels.txt').read().split()))")
    for options in ("", "--set dense.out_features=4"):
        assert "labels.txt, as read from disk" in cli(f"table net.py --input 2 {options}").out


def test_a_notebooks_written_files_and_variables(read):
    notebook(
        HEAD + NET + "%env MORE=2",
        "%%writefile width.txt\n3",
        "%%writefile -a width.txt\n1",
        "model = Net(int(open('width.txt').read()) + int(os.environ['MORE']))",
    )
    assert params(read("", "lab.ipynb")) == (31 + 2) * PER_FILTER


def test_a_layer_class_is_known_through_another_name_of_its_package(read):
    code = NET.replace("pass  # init", "self.spare = nn.Parameter(torch.zeros(5))")
    code = "blocks = torch.nn\n" + code.replace("nn.", "blocks.")
    assert params(read(code + "model = Net()")) == 4 * PER_FILTER + 5


def test_an_arg_goes_to_the_class_although_the_script_builds_it(read):
    assert params(read(NET + "model = Net(2)", "train.py --arg width=7")) == 7 * PER_FILTER


def test_a_module_that_does_not_parse_matters_only_if_the_model_needs_it(read):
    code, broken = f"from sizes import WIDTH\n{NET}", "WIDTH = 6\ndef oops(:"
    assert params(read(code + "model = Net(2)", sizes=broken)) == 2 * PER_FILTER
    assert error_line(read(code + "model = Net(WIDTH)", sizes=broken)) == "def oops(:"


def test_a_function_fills_the_argument_that_gives_a_size(read):
    code = "def fill(sizes):\n    sizes.append(int(torch.ones(6).sum()))\n"
    code += "sizes = []\nfill(sizes)\nmodel = Net(sizes[0])"
    assert params(read(NET + code)) == 6 * PER_FILTER
