"""`convcalc.summary` against `torchinfo.summary` on live models, by the clock.

python benchmarks/live_pytorch.py [NAME...]

Both print their table, with PyTorch's default threads. A NAME is a model of torchvision, or of timm
after `timm:`. Each tool gets a fresh process for each model, in turn, and three times are taken:

- start-up: importing the tool and calling it on a tiny model, which is paid once in a process;
- first: its first call on the model, when no cache knows any of its layers;
- later: the median of the next calls.

The median of several such processes counts. Run it on a quiet machine: load slows torchinfo's
threads most, and so flatters convcalc.
"""

import io
import multiprocessing
import sys
from contextlib import redirect_stdout
from importlib import import_module
from statistics import geometric_mean, median
from time import perf_counter

import timm
import torchvision
from torch import nn

TUNED_ON = [
    *("resnet50", "vgg16", "densenet121", "mobilenet_v2", "efficientnet_b0", "vit_b_16", "swin_t"),
    *("shufflenet_v2_x1_0", "timm:ghostnet_100", "timm:pvt_v2_b0"),
]
# The code was never profiled on these, so they tell whether its speed carries over.
HELD_OUT = [
    *("regnet_y_800mf", "convnext_tiny", "mnasnet1_0", "squeezenet1_1"),
    *("timm:resnest14d", "timm:mixer_s16_224", "timm:mobilevit_xxs", "timm:efficientnet_lite0"),
]
# These have many layers and little arithmetic, or compute much from their weights alone.
HARDEST = [
    *("shufflenet_v2_x0_5", "timm:levit_128s", "timm:xcit_nano_12_p16_224"),
    *("timm:convit_tiny", "timm:nf_regnet_b0"),
]
TOOLS = ["convcalc", "torchinfo"]
PROCESSES = 3
LATER_CALLS = 5


def seconds(tool, model, shape=(1, 3, 224, 224)):
    with redirect_stdout(io.StringIO()):
        start = perf_counter()
        import_module(tool).summary(model, shape)
        return perf_counter() - start


def times(tool, name):
    """Return the seconds of the start-up, the first call and a later call."""
    library, _, name = name.rpartition(":")
    model = timm.create_model(name) if library else torchvision.models.get_model(name)
    start_up = seconds(tool, nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU()), (1, 3, 8, 8))
    first, *later = [seconds(tool, model) for _ in range(1 + LATER_CALLS)]
    return start_up, first, median(later)


def in_fresh_process(tool, name):
    # This process has only imported PyTorch, so a fork of it is as new and saves seconds.
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(times, (tool, name))


def compare(title, names):
    kinds = "start-up", "first", "later"
    print(f"{title:28}" + "".join(f"{kind:>22}" for kind in kinds))
    ratios = []
    for name in names:
        runs = [[in_fresh_process(tool, name) for tool in TOOLS] for _ in range(PROCESSES)]
        ours, theirs = ([*map(median, zip(*each, strict=True))] for each in zip(*runs, strict=True))
        pairs = list(zip(ours, theirs, strict=True))
        ratios.append([b / a for a, b in pairs])
        cells = (f"{a * 1000:8.0f} /{b * 1000:5.0f}{b / a:6.2f}×" for a, b in pairs)
        print(f"{name:28}" + "".join(cells), flush=True)
    means = map(geometric_mean, zip(*ratios, strict=True))
    print(f"{'geometric mean':28}" + "".join(f"{mean:21.2f}×" for mean in means) + "\n")


if __name__ == "__main__":
    print("milliseconds of convcalc / of torchinfo, and how many times as fast convcalc is\n")
    if names := sys.argv[1:]:
        compare("", names)
    else:
        compare("tuned on", TUNED_ON)
        compare("held out", HELD_OUT)
        compare("hardest", HARDEST)
