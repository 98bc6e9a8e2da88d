"""`check`: finding specs, claims, slips, budgets, warnings, annotations and the schema."""

import json
import re

import jsonschema
import pytest
import yaml
from support import BUNDLED, DATA, ROOT

GOOD = "input: 4\nlayers: [fc 2]\n"
BROKEN = "input: 4x4x1\nlayers:\n  - conv 2 f=5\n"


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())


def test_a_folder_is_searched_for_specs_only(cli, tmp_path):
    write(
        tmp_path,
        {
            "a.yaml": GOOD,
            "deep/b.YML": GOOD.encode("utf-16"),
            "c.json": json.dumps(yaml.safe_load(GOOD)),
            "compose.yaml": "services: {}",
            "list.yaml": "- layers",
            "chart.yaml": "map:\n  layers: [{{ bad",
            "keras.json": '{"config": {"layers": []}}',
            "old/d.yaml": BROKEN,
            "e.draft.yaml": BROKEN,
            ".hidden/f.yaml": BROKEN,
            "env/pyvenv.cfg": "",
            "env/lib/g.yaml": BROKEN,
            "model.py": "raise SystemExit(9)",
        },
    )
    ran = cli("check . a.yaml --exclude old --exclude *.draft.yaml --json")
    assert (ran.code, ran.json) == (0, {"files": 3, "skipped": 6, "diagnostics": []})
    assert cli("check . --exclude old/* --exclude e.*").out.startswith("Checked 3 files, skipped 6")
    assert cli("check old/d.yaml --exclude old").code == 1
    assert cli("check compose.yaml").code == 1


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.yaml", "layers:\n  - {type: conv"),
        ("a.yaml", "  input: [4\n  layers: []"),
        ("a.json", '{"input":{"h":4},"layers":[{"type"'),
        ("a.json", '{\n "args": {},\n "layers": [}'),
    ],
)
def test_a_spec_that_does_not_parse_is_an_error(cli, tmp_path, name, text):
    write(tmp_path, {name: text})
    assert [error["code"] for error in cli("check . --json").errors] == ["yaml-syntax"]


@pytest.mark.parametrize("target", [".", "missing.yaml", "lenet", "model.py:Net", "os:getcwd"])
def test_check_never_passes_on_nothing_and_never_runs_code(cli, tmp_path, target):
    write(tmp_path, {"model.py": "open('ran', 'w')"})
    assert (cli("check", target).code, (tmp_path / "ran").exists()) == (2, False)


@pytest.mark.parametrize(
    ("words", "slip"),
    [
        ("32x32x3 conv 8 f=5 expect.params=208", "channels-forgotten"),
        (f"32x32x3 conv 8 f=5 expect.params={5 * 5 * 3 * 8}", "bias-forgotten"),
        ("400 fc 120 expect.params=48,001", "bias-once"),
        (f"32x32x3 conv 8 f=5 expect.params={608 * 28 * 28}", "times-positions"),
        (f"8x8x4 conv 6 f=3 g=2 expect.params={(9 * 4 + 1) * 6}", "groups-ignored"),
        ("8x8x4 batchnorm expect.params=16", "batchnorm-other-framework"),
        ("convention=keras 8x8x4 batchnorm expect.params=8", "batchnorm-other-framework"),
        ("8x8x1 conv 2 f=3 s=2 expect.shape=4x4x2", "rounded-up"),
        ("8x8x1 conv 2 f=3 expect.shape=5x5x2", "plus-one-forgotten"),
        ("8x8x1 conv 2 f=3 p=2 expect.shape=8x8x2", "padding-once"),
        (f"9x9x1 conv 2 f=3 s=2 expect.size={7 * 7 * 2}", "stride-ignored"),
        (f"expect.params={9 * 2 + 72 * 3} 8x8x1 conv 2 f=3 fc 3", "bias-forgotten"),
        ("8x8x1 conv 1 f=3 expect.shape=5x5", "plus-one-forgotten"),
        ("8x8x1 conv 2 f=3 s=2 p=same expect.shape=8x8x2", "stride-ignored"),
        ("classes=[a,b,c] 4 fc 2", None),
        ("32x32x3 conv 8 f=5 expect.params=209", None),
        ("8x8x1 conv 2 f=3 expect.shape=5x5x3", None),
        ("8x8x1 conv 2 f=3 expect.receptive_field=4", None),
    ],
)
def test_a_slip_is_named_only_when_it_gives_the_number(cli, words, slip):
    [error] = cli(f"check {words} --json").errors
    assert (error["code"], error.get("slip")) == ("claim-mismatch", slip)


def test_the_course_table_mistake_is_taught_in_three_lines(cli):
    assert cli("check 32x32x3 conv 8 f=5 expect.params=208").out.splitlines() == [
        "error[claim-mismatch]: conv1 has 608 parameters, not 208",
        "  = slip: the input channels forgotten: (5·5 + 1)·8 = 208",
        "  = right: (5·5·3 + 1)·8 = 608",
    ]


def test_true_claims_pass(cli):
    claims = (
        "expect.shape=6x6x2 expect.size=72 expect.params=20 expect.weights=18 "
        "expect.biases=2 expect.macs=648 expect.rf=3"
    )
    ran = cli(f"check 8x8x1 conv 2 f=3 {claims} fc 3 expect.shape=3x1")
    assert (ran.code, "8 claims hold" in ran.out) == (0, True)


@pytest.mark.parametrize(
    ("figure", "used"),
    [
        ("params", 62006),
        ("macs", 651720),
        ("weight_bytes", 248024),
        ("peak_activation_bytes", 31104),
    ],
)
def test_a_budget_is_an_upper_bound_that_keeps_the_totals(cli, figure, used):
    assert cli(f"table lenet --set budget.{figure}={used}").code == 0
    ran = cli(f"table lenet --set budget.{figure}={used - 1} --json")
    assert (ran.code, ran.errors[0]["code"], ran.json["totals"][figure], ran.json["forward"]) == (
        1,
        "over-budget",
        used,
        "values",
    )


def test_budget_units(cli):
    assert [
        cli(f"table lenet --set budget.weight_bytes={size}").code
        for size in ("243KiB", "243KB", "0.25MB")
    ] == [0, 1, 0]


@pytest.mark.parametrize(
    ("words", "code"),
    [
        ("8x8x1 pool 2 conv 2 f=3", "pool-before-conv"),
        ("20 fc 10 softmax 10", "double-dense"),
        ("8x8x4 conv 1 f=1 add from=input,conv1", "broadcast-add"),
        ("convention=keras 8x8x1 conv 2 f=3 relu fc 5 relu fc 3", "missing-flatten"),
        ("8x8x1 conv 2 f=1 conv 2 f=3 from=input", "unused-layer"),
        ("convention=pytorch 32x32x3 conv 2 f=3", "swapped-layout"),
    ],
)
def test_warnings_fail_only_under_strict_and_can_be_ignored(cli, words, code):
    ran = cli(f"check {words} --json")
    assert (
        ran.code,
        [(found["severity"], found["code"]) for found in ran.json["diagnostics"]],
    ) == (0, [("warning", code)])
    assert cli(f"check {words} --strict").code == 1
    assert cli(f"check ignore={code} {words} --strict").code == 0


@pytest.mark.parametrize(
    "words",
    [
        "8x8x1 pool 2",
        "20 fc 10 relu softmax 10",
        "20 fc 10 softmax",
        "20 fc 8 relu name=trunk fc 4 softmax 3 from=trunk",
        "16x16x1 conv 64 f=3 name=map gap fc 2 relu fc 64 sigmoid multiply from=map,sigmoid1 gap fc 1",
    ],
)
def test_sound_networks_raise_nothing(cli, words):
    assert cli(f"check {words} --json").json["diagnostics"] == []


def test_a_steep_drop_is_a_note_that_never_fails(cli):
    ran = cli("check 170 fc 10 relu fc 2 --strict --json")
    assert (
        ran.code,
        [(found["severity"], found["code"]) for found in ran.json["diagnostics"]],
    ) == (0, [("note", "activation-drop")])
    assert cli("check 160 fc 10 relu fc 2 --json").json["diagnostics"] == []


def test_github_annotations(cli, tmp_path):
    write(tmp_path, {"a,b%.yaml": BROKEN})
    annotation, summary = cli("check . --format github").out.splitlines()
    assert annotation.startswith(
        "::error file=a%2Cb%25.yaml,line=3,col=14,title=kernel-too-large::conv1 has a 5×5 kernel"
    )
    assert ("%0Afix: " in annotation, summary) == (True, "Checked 1 file, skipped 0: 1 error.")


def test_the_pre_commit_hook_matches_specs_only():
    [hook] = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    matched = [
        name
        for name in (
            "specs/a.yaml",
            "x/net.convcalc.yml",
            "compose.yaml",
            ".github/workflows/ci.yml",
            "api/specs/openapi.yaml",
        )
        if re.search(hook["files"], name)
    ]
    assert matched == ["specs/a.yaml", "x/net.convcalc.yml"]


@pytest.fixture
def validator(cli):
    schema = cli("schema").json
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def test_the_schema_accepts_every_bundled_spec_and_other_spellings(validator):
    for path in [
        *(ROOT / "specs" / f"{name}.yaml" for name in BUNDLED),
        *(DATA / "cases").glob("*.yaml"),
    ]:
        validator.validate(yaml.safe_load(path.read_text(encoding="utf-8")))
    layers = [
        {"type": "Conv2D", "Num_Filters": 8, "f": "5x5"},
        {"fc": 10},
        "relu",
        {"pool": {"mode": "avg"}},
    ]
    validator.validate({"input_shape": "28x28", "layers": layers})


@pytest.mark.parametrize(
    "spec",
    [
        {"layer": []},
        {"layers": [{"type": "conv", "filters": 8, "kernal": 3}]},
        {"layers": [{"type": "MaxPooling2D", "filters": 8}]},
        {"layers": [{"dense": {"unit": 3}}]},
        {"layers": [{"type": "dense", "units": [3]}]},
        {"layers": [{"type": "relu", "expect": {"parms": 0}}]},
        {"blocks": {"one": {"layers": [{"type": "conv", "strid": 1}]}}},
        {"budget": {"flops": 1}},
    ],
)
def test_the_schema_refuses_a_misspelt_key(validator, spec):
    assert not validator.is_valid(spec)
