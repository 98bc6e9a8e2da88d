"""Compares convcalc with PyTorch itself: parameters, MACs and every row's shape.

python benchmarks/zoo_pytorch.py              the 66 torchvision models of tests/data/zoo.json
python benchmarks/zoo_pytorch.py vgg16 ...    some of them
python benchmarks/zoo_pytorch.py --timm       a small model of each of timm's convolutional families
"""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import convcalc

ZOO = {
    entry["name"]: entry
    for entry in json.loads((Path(__file__).parent.parent / "tests/data/zoo.json").read_text())
    if entry["framework"] == "torch"
}
TIMM = """
resnet10t resnet18d resnetblur18 resnetaa34d resnetrs50 resnext26ts resnet26 resnet50_gn resnetv2_18
resnetv2_50x1_bit resnetv2_50d_gn resnetv2_50d_evos resnetv2_50d_frn res2net50_26w_4s res2next50
resnest14d resnest50d_1s4x24d seresnet18 legacy_seresnet18 legacy_senet154 ecaresnet26t skresnet18
skresnext50_32x4d efficientnet_b0 efficientnet_lite0 efficientnet_es efficientnet_b0_gn
efficientnet_blur_b0 efficientnetv2_rw_t tf_efficientnet_b0 tf_efficientnetv2_b0 tf_mixnet_s
mixnet_s tinynet_e mnasnet_small fbnetc_100 spnasnet_100 mobilenetv1_100 mobilenetv2_050 lcnet_035
mobilenetv3_small_050 tf_mobilenetv3_small_075 mobilenetv4_conv_small mobilenetv4_conv_blur_medium
hardcorenas_a regnetx_002 regnety_002 regnetz_005 regnetv_040 convnext_atto convnext_atto_ols
convnextv2_atto convnext_zepto_rms densenet121 densenetblur121d dpn68 dpn68b dla34 dla46_c
dla60_res2net hrnet_w18_small legacy_xception xception41 xception41p inception_v3 inception_v4
inception_resnet_v2 inception_next_atto nasnetalarge pnasnet5large nfnet_l0 dm_nfnet_f0 nf_resnet26
nf_regnet_b0 eca_nfnet_l0 rexnet_100 ghostnet_050 ghostnetv2_100 repghostnet_050 repvgg_a0
mobileone_s0 gernet_s cspresnet50 cspdarknet53 darknet17 cs3darknet_focus_s ese_vovnet19b_dw
vovnet39a selecsls42 tresnet_m vgg11_bn convmixer_768_32 hgnet_tiny hgnetv2_b0 rdnet_tiny
starnet_s1 fasternet_t0 focalnet_tiny_srf poolformer_s12 convformer_s18 repvit_m0_9 mambaout_femto
""".split()  # noqa: SIM905


class _Shapes(TorchFunctionMode):
    """The shape that each operation gives, without the batch."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        self.seen += _shapes_in(result)
        return result


def _shapes_in(value):
    tensors = (each for each in tree_leaves(value) if isinstance(each, torch.Tensor))
    return [tuple(each.shape[1:]) or (1,) for each in tensors]


def differences(analysis, model, *shapes, batch=2, in_steps=False):
    """Where `analysis` is not what `model` does when it is run on samples of `shapes`.

    A module's row must have the shape that a hook sees, and the rows' shapes must come in the order
    of the operations' results. With `in_steps`, one operation may have become several rows, whose
    inner shapes PyTorch never makes; only the rows with MACs must then come in order."""
    if analysis.errors:
        return [error.message for error in analysis.errors]
    by_module = defaultdict(list)
    for path, module in model.eval().named_modules():
        if not list(module.children()):
            module.register_forward_hook(
                lambda _, args, output, path=path: by_module[path].extend(_shapes_in(output))
            )
    device = next(model.parameters(), torch.zeros(())).device
    samples = [torch.rand(batch, *shape, device=device) for shape in shapes]
    with FlopCounterMode(display=False) as counter, _Shapes() as operations:
        outputs = _shapes_in(model(*samples))
    parameters = list(model.parameters())
    expected = {
        "params": sum(each.numel() for each in parameters),
        "trainable": sum(each.numel() for each in parameters if each.requires_grad),
        "macs": counter.get_total_flops() // 2 // batch,
    }
    found = [
        f"{figure} is {getattr(analysis.totals, figure):,}, not {value:,}"
        for figure, value in expected.items()
        if getattr(analysis.totals, figure) != value
    ]
    names = {row.name for row in analysis.rows}
    whole = by_module.keys() - {name.rpartition(".")[0] for name in names}
    later = iter([*map(tuple, shapes), *operations.seen])
    for row in analysis.rows:
        path, call = row.name, 1
        if path not in by_module and (again := re.fullmatch(r"(.+)_(\d+)", path)):
            path, call = again[1], int(again[2])
        if path in whole and by_module[path][call - 1 : call] != [row.shape]:
            found.append(f"{row.name} gives {row.shape}, not {by_module[path]}")
        elif (row.macs or not in_steps) and row.shape not in later:
            found.append(f"{row.name} gives {row.shape}, which no later operation does")
    if analysis.rows[-1].shape not in outputs:
        found.append(f"the last row gives {analysis.rows[-1].shape}, not one of {outputs}")
    return found


def _analyze(source, shape, **args):
    return convcalc.analyze(convcalc.load(source, input=list(shape), args=args))


def check_torchvision(name):
    import torchvision

    entry = ZOO[name]
    args = {"init_weights": False} if name in ("googlenet", "inception_v3") else {}
    analysis = _analyze(f"torchvision.models:{name}", entry["input"])
    model = torchvision.models.get_model(name, **args)
    found = differences(analysis, model, entry["input"], batch=1)
    if not found:
        ours = analysis.totals.params, analysis.totals.trainable, analysis.totals.macs
        if ours != (published := (entry["total"], entry["trainable"], entry["macs"])):
            found.append(f"parameters, trainable and MACs are {ours}, but the zoo has {published}")
    return found


def check_timm(name):
    import timm

    model = timm.create_model(name)
    shape = model.pretrained_cfg["input_size"]
    analysis = _analyze("timm:create_model", shape, model_name=name)
    return differences(analysis, model, shape, batch=1, in_steps=True)


def main(words):
    names = [word for word in words if word != "--timm"]
    check, every = (check_timm, TIMM) if "--timm" in words else (check_torchvision, list(ZOO))
    exact = 0
    for name in names or every:
        try:
            found = check(name)
        except convcalc.SpecError as error:
            found = [str(error)]
        exact += not found
        print(f"{name:30}{'; '.join(found[:3]) or 'exact'}", flush=True)
    print(f"{exact} of {len(names or every)} are exact")
    return int(exact < len(names or every))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
