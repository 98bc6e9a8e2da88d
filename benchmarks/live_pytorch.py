"""`convcalc.summary` against `torchinfo.summary`, on the same live models in one process.

python benchmarks/live_pytorch.py [NAME...]

Both print their table. Each is timed in turn, in CPU time, and the median of its calls counts.
"""

import io
import sys
import time
from contextlib import redirect_stdout
from statistics import geometric_mean, median

import torchinfo
import torchvision

import convcalc

MODELS = [
    "resnet50",
    "vgg16",
    "densenet121",
    "mobilenet_v2",
    "efficientnet_b0",
    "vit_b_16",
    "swin_t",
]
CALLS = 5


def seconds(summary, model):
    with redirect_stdout(io.StringIO()):
        start = time.process_time()
        summary(model, (1, 3, 224, 224))
        return time.process_time() - start


def main(names):
    print(f"{'':16}{'convcalc':>10}{'torchinfo':>11}{'ratio':>7}{'first call':>12}")
    ratios = []
    for name in names:
        model = torchvision.models.get_model(name)
        pairs = [
            (seconds(convcalc.summary, model), seconds(torchinfo.summary, model))
            for _ in range(CALLS)
        ]
        ours, theirs = map(median, zip(*pairs, strict=True))
        ratios.append(theirs / ours)
        times = f"{ours * 1000:7.0f} ms{theirs * 1000:8.0f} ms"
        print(f"{name:16}{times}{ratios[-1]:6.1f}×{pairs[0][1] / pairs[0][0]:11.1f}×", flush=True)
    print(f"geometric mean {geometric_mean(ratios):.1f}×")


if __name__ == "__main__":
    main(sys.argv[1:] or MODELS)
