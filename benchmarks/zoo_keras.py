"""Saves each Keras model of the zoo, and compares convcalc's totals and shapes with Keras's.

python benchmarks/zoo_keras.py [NAME...]    NAME is any model of keras.applications
"""

import json
import os
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parent.parent / "tests"
ZOO = {
    entry["name"]: entry
    for entry in json.loads((TESTS / "data" / "zoo.json").read_text())
    if entry["framework"] == "keras"
}


def check(name: str, folder: Path) -> tuple[dict, list[str]]:
    """Keras's answer, and every difference from it or from the zoo's totals."""
    import keras
    from data.keras.answers import describe, differences

    keras.backend.clear_session()
    build = getattr(keras.applications, name)
    published = ZOO.get(name, {})
    # Drawing the weights would take most of the time, and only the configuration is read.
    with keras.StatelessScope(initialize_variables=False):
        model = build(weights=None, input_shape=published.get("input"))
        if None in model.input_shape[1:]:
            model = build(weights=None, input_shape=(224, 224, 3))
    answer = describe(model, values=False)
    path = folder / f"{name}.json"
    path.write_text(model.to_json())
    found = differences(path, answer)
    return answer, found + [
        f"{key}: Keras has {answer[key]}, the zoo {published[key]}"
        for key in ("total", "trainable", "non_trainable")
        if published and published[key] != answer[key]
    ]


def main(names: list[str]) -> int:
    wrong = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in names:
            answer, found = check(name, Path(folder))
            wrong += bool(found)
            figures = f"{answer['total']:>12,} parameters {len(answer['shapes']):>5} shapes"
            print(f"{name:<20}{figures}  {'; '.join(found[:5]) or 'equal'}", flush=True)
    print(f"{len(names) - wrong} of {len(names)} equal Keras")
    return 1 if wrong else 0


if __name__ == "__main__":
    os.environ.setdefault("KERAS_BACKEND", "jax")
    sys.path.insert(0, str(TESTS))
    sys.exit(main(sys.argv[1:] or list(ZOO)))
