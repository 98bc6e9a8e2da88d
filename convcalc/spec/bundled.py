"""The specs that come with convcalc."""

from importlib import import_module
from pathlib import Path

from convcalc.layers.values import folded


def bundled_specs() -> dict[str, Path]:
    folder = Path(import_module("convcalc.specs").__path__[0])
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def find_bundled(name: str) -> Path | None:
    """`lenet`, `lenet.yaml` or `VGG-16`; never a name with a folder part."""
    stem = folded(name.lower().removesuffix(".yaml").removesuffix(".yml"))
    by_name = {folded(each): path for each, path in bundled_specs().items()}
    return by_name.get("lenet" if stem == "lenet5" else stem)
