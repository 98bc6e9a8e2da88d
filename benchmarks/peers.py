"""convcalc beside torchinfo, Keras and onnx-tool: python benchmarks/peers.py"""

import os
import subprocess
import tempfile
from pathlib import Path

from timing import CONVCALC, convcalc, in_turn, python

SHAPES = {"lenet": (3, 32, 32), "vgg16": (3, 224, 224), "resnet50": (3, 224, 224)}
ROUNDS = 3


def torch_model(name: str) -> str:
    """Code that makes `model`. Our exported modules spare the peers the import of torchvision."""
    return f"import torch, {name}_pytorch; model = {name}_pytorch.build().eval(); "


def prepare(name: str, folder: Path) -> None:
    for framework in "pytorch", "keras":
        command = [CONVCALC, "convert", name, "--to", framework, "-o", f"{name}_{framework}.py"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    export = (
        f"torch.onnx.export(model, torch.zeros(1, *{SHAPES[name]}), '{name}.onnx', dynamo=False)"
    )
    subprocess.run(python(torch_model(name) + export), cwd=folder, check=True, capture_output=True)


def contests() -> dict[str, dict[str, list[str]]]:
    """Our command line, and the peers' commands for the same job."""
    found = {}
    for name, shape in SHAPES.items():
        summary = f"import torchinfo; torchinfo.summary(model, (1, *{shape}))"
        peers = {
            "onnx-tool": python(f"import onnx_tool; onnx_tool.model_profile('{name}.onnx')"),
            "torchinfo": python(torch_model(name) + summary),
        }
        found[f"table {name}"] = peers
        found[f"table {name}.onnx"] = {"onnx-tool": peers["onnx-tool"]}
        if name != "lenet":
            found[f"table {name} --forward values"] = {"torchinfo": peers["torchinfo"]}
            model = f"import torchvision; model = torchvision.models.{name}(); "
            found[f"table torchvision:{name} --input 3x224x224"] = {
                "torchinfo": python(model + summary)
            }
    found["table lenet_pytorch.py --input 3x32x32"] = {
        "`import torch` alone": python("import torch"),
        "torchinfo": found["table lenet"]["torchinfo"],
    }
    found["table lenet_keras.py"] = {
        "Keras": python("import lenet_keras; lenet_keras.build().summary()")
    }
    found["table ResNet50.keras"] = {
        "Keras": python("import keras; keras.saving.load_model('ResNet50.keras').summary()")
    }
    return found


def main() -> None:
    os.environ.setdefault("KERAS_BACKEND", "jax")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for name in SHAPES:
            prepare(name, folder)
        save = "import keras; keras.applications.ResNet50(weights=None).save('ResNet50.keras')"
        subprocess.run(python(save), cwd=folder, check=True, capture_output=True)
        print("| `convcalc …` | Ours | Peer | Peer's | Times faster |\n|---|---|---|---|---|")
        for line, peers in contests().items():
            costs = in_turn({"ours": convcalc(line), **peers}, folder, ROUNDS)
            ours = costs.pop("ours")
            for peer, theirs in costs.items():
                both = [
                    f"{each.seconds:.2f} s, {each.mebibytes:,.0f} MiB" for each in (ours, theirs)
                ]
                print(
                    f"| `{line}` | {both[0]} | {peer} | {both[1]} | {theirs.seconds / ours.seconds:.1f} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
