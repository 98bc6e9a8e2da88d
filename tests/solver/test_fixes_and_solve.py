"""The solver, and the fixes built on it."""

import pytest
from random_networks import random_spec
from support import analyze

from convcalc.solver.solve import describe

STALE = {"FC3.in_features": 400}


def fixes(source, **options):
    [error] = analyze(source, **options).errors
    return error, {fix.message: fix.set for fix in error.fixes}


def test_a_stale_in_features():
    error, offered = fixes("lenet", input="36x36x3", set=STALE)
    assert error.message == "FC3 declares in_features 400, but receives 576 (6×6×16)"
    assert offered == {
        "set in_features to 576": {"FC3.in_features": 576},
        "use a 32×32 input (32 to 35 work)": {"input": [32, 32, 3]},
    }


def test_a_unet_names_the_rounding_and_the_sizes_on_both_sides():
    error, offered = fixes("unet", input="1x250x250")
    assert "`pool4` on line 27 rounded 31 down to 15, which comes back as 30" in error.notes
    assert offered["use a 256×256 input (multiples of 16 work)"] == {"input": [1, 256, 256]}
    assert offered["use a 240×240 input"] == {"input": [1, 240, 240]}


def test_each_axis_is_searched_by_itself():
    assert {"input": [1, 96, 304]} in fixes("unet", input="1x100x300")[1].values()
    uneven = "dims=2 21x31 conv 1 f=1 name=skip pool 2x5 upsample 2x5 add from=skip,upsample1"
    # Both axes are held to both windows, so each becomes a multiple of 2·5.
    assert {"input": [20, 30, 1]} in fixes(uneven)[1].values()
    assert {"input": [32, 64, 3]} in fixes(
        "lenet", input="40x64x3", set={"FC3.in_features": 5 * 13 * 16}
    )[1].values()


def test_no_fix_works_by_broadcasting():
    # A 1×1 map would broadcast onto the skip, which hides the mistake.
    _, offered = fixes("3x3x2 conv 2 f=1 name=skip conv 2 f=2 add from=skip,conv2")
    assert all(setting is None or "input" not in setting for setting in offered.values())


def test_a_forgotten_shortcut_stride_in_resnet50():
    _, offered = fixes("resnet50", set={"stage3.shortcut.stride": 1})
    assert {"stage3.shortcut.stride": 2} in offered.values()


@pytest.mark.parametrize(
    ("words", "setting"),
    [
        (
            "9x9x3 conv 8 f=3 conv 8 f=3 conv 8 f=3 add from=conv1,conv3",
            {"conv2.padding": 1, "conv3.padding": 1},
        ),
        ("100 fc 1000 reshape 7x7x16", {"dense1.units": 7 * 7 * 16}),
        (
            "9x9x3 conv 8 f=3 gap fc 4 fc 16 sigmoid multiply from=conv1,sigmoid1",
            {"dense2.units": 8},
        ),
        ("8x8x3 conv 8 f=3 pool 2 upsample 3 concat from=conv1,upsample1", {"upsample1.scale": 2}),
        ("dims=1 5x12 attention 5", {"attention1.heads": 4}),
        ("dims=1 5x12 gru 4 in_features=9", {"gru1.in_features": 12}),
        ("convention=keras dims=1 5x12 lstm 8 lstm 4", {"lstm1.return_sequences": True}),
        (
            "dims=1 5x12 parameter shape=4x12 add from=input,parameter1",
            {"parameter1.shape": [5, 12]},
        ),
        ("4x3x3x1 conv2d 2 f=5 per_frame=true", {"conv1.padding": 1}),
        ("9x9x1 custom operation=fft receives=8x8x1", {"input": [8, 8, 1]}),
        ("4x8x8x3 conv 2 f=9 per_frame=true", {"input": [4, 9, 9, 3]}),
        ("9x9x3 conv 8 f=3 bn 16", {"conv1.filters": 16}),
        ("64x32 conv1d 8 f=3 in_channels=64", {"layout": "channels_first"}),
        (
            "convention=pytorch 32x32x3 conv 8 f=3 p=1 in_channels=3 pool 2 flatten fc 9 in=2048",
            {"input": [3, 32, 32]},
        ),
    ],
)
def test_the_obvious_fix_is_offered_for_the_one_error(words, setting):
    assert setting in fixes(words)[1].values()


@pytest.mark.parametrize(
    ("words", "settings"),
    [
        ("100 fc 1568 reshape 7x7x16", [{"dense1.units": 7 * 7 * 16}]),
        (
            "4x4x8 conv 255 f=1 bn 255 reshape 4x4x3x8",
            [{"conv1.filters": 24, "batchnorm1.in_channels": 24}],
        ),
        ("6x6x8 conv 4 f=1 reshape 25x4", [{"reshape1.shape": [36, 4]}]),
        ("9 fc 128 reshape 4x4x4 conv 2 f=1 in_channels=8", [{"reshape1.shape": [4, 4, 8]}]),
        (
            "6x6x8 conv 4 f=1 reshape 36 fc 2 in=36",
            [{"reshape1.shape": [144], "dense1.in_features": 144}],
        ),
    ],
)
def test_a_reshape_is_mended_at_its_cause(words, settings):
    assert [each for each in fixes(words)[1].values() if "input" not in each] == settings


def test_a_blocks_argument_is_the_fix_for_all_its_repeats():
    block = {"args": {"width": None}, "layers": ["conv $width f=1", "add from=conv1,input"]}
    _, offered = fixes(
        {"input": [8, 8, 32], "blocks": {"res": block}, "layers": ["res 16 repeat=3"]}
    )
    assert next(iter(offered.values())) == {"res1.width": 32}
    assert "put a 1×1 conv with 16 filters after input, as a shortcut" in offered


def test_no_fix_changes_what_a_stated_row_receives():
    _, offered = fixes("8x8x3 conv 4 f=3 custom operation=mix params=20 bn 8")
    assert [*offered.values()] == [{"batchnorm1.in_channels": 4}]
    _, offered = fixes("8x8x3 custom operation=mix params=20 macs=900 flatten fc 2 in=300")
    assert [*offered.values()] == [{"dense1.in_features": 8 * 8 * 3}]


@pytest.mark.parametrize("name", ["k=3", "head.k=3", "a = b"])
def test_a_printed_fix_works_for_a_name_with_an_equals_sign(cli, name):
    spec = f"input: 4\nlayers: [{{type: dense, name: '{name}', units: 2, in_features: 5}}]"
    options = cli("table -", stdin=spec).err.partition("set in_features to 4: ")[2].splitlines()[0]
    assert cli(f"table - {options}", stdin=spec).code == 0


def test_a_frameworks_refusal_has_a_fix():
    error, offered = fixes("convention=pytorch 3x32x32 conv 8 f=5 s=2 p=same")
    assert (error.code, [*offered.values()]) == ("framework-refuses", [{"conv1.padding": 2}])


def test_every_fix_for_random_broken_networks_mends_its_error():
    tried = 0
    for spec in map(random_spec, range(250)):
        for error in analyze(spec, "off").errors:
            for setting in filter(None, (fix.set for fix in error.fixes)):
                assert analyze(spec, "off", set=setting).errors == [], (spec, setting)
                tried += 1
    assert tried > 10


@pytest.mark.parametrize(
    ("command", "solutions"),
    [
        ("63x63x3 conv 8 f=7 --for padding --want 63x63", [3]),
        ("63x63x3 conv 8 f=7 --for p --want 57x57x8", [0]),
        ("16x16x3 deconv 3 f=3 s=2 p=1 --for output_padding --want 32", [1]),
        ("32x32x3 conv f=3 fc 10 --for filters --at conv1 --want 30x30x12", [12]),
        ("unet --for input --max 100", [16, 32, 48, 64, 80, 96]),
        ("unet --for input.width --max 40", [16, 32]),
        ("lenet --for input --at pool2 --want 5x5", [32, 33, 34, 35]),
        ("lenet --for input.height --want 5x5 --at POOL2", [32, 33, 34, 35]),
        ("10 fc 4 --for units --set budget.params=100", list(range(1, 100 // 11 + 1))),
        ("8x8x12 conv 18 f=1 --for conv1.groups", [1, 2, 3, 6]),
        ("9x9x1 conv 1 f=3 repeat=1 --for repeat --max 20", [1, 2, 3, 4]),
        ("resnet18 --for stage1.filters --max 80", [64]),
        ("32x32x3 conv 8 f=3 expect.params=448 --for filters", [448 // 28]),
        ("9x9x1 conv 8 f=3 expect.params=448 --input 9x9x3 --for filters", [448 // 28]),
        ("32x32x3 conv 8 f=3 --set expect.params=448 --for filters", [448 // 28]),
        ("9x9x1 pool 2 expect.shape=3x3x1 --for input", [6, 7]),
        ("classes=[a,b,c] 4 fc 2 --for units", [3]),
        ("lenet --for FC3.units --max 3", [1, 2, 3]),
        ("lenet --for FC3.units --set FC3.expect.params=802", [802 // 401]),
        ("4 fc 2 custom operation=mix params=3 --for input --set budget.macs=1G", []),
        ("8x8x1 pool 2 custom operation=fft shape=4x3x1 --for input", [8, 9]),
        ("8x8x1 pool 2 custom operation=noise --for input --max 4", [2, 3, 4]),
        ("dims=1 5x12 attention 1 --for heads", [1, 2, 3, 4, 6, 12]),
    ],
)
def test_solve(cli, command, solutions):
    ran = cli(f"solve {command} --json")
    assert (ran.code, ran.json["solutions"]) == (0 if solutions else 1, solutions)


def test_solve_for_an_argument_under_a_budget(cli):
    def params(width):
        return (
            (5 * 9 + 1) * width
            + (3 * width + 1) * width
            + 3 * width
            + width * width
            + 4 * width
            + (width + 1) * 6
        )

    solutions = cli("solve activity1d --for width --set budget.params=50k --json").json["solutions"]
    assert solutions == [width for width in range(1, 1025) if params(width) <= 50_000]


def test_solve_for_an_argument_that_sizes_the_input(cli):
    spec = "args: {side: 9}\ninput: [$side, $side, 1]\nlayers: [pool 2]"
    assert cli("solve - --for side --want 3x3 --json", stdin=spec).json["solutions"] == [6, 7]


def test_no_solution_shows_the_nearest_misses(cli):
    ran = cli("solve 63x63x3 conv 8 f=6 --for padding --want 63x63")
    assert ran.code == 1
    assert "conv1.padding=2  conv1 gives 62×62×8" in ran.out
    assert "conv1.padding=3  conv1 gives 64×64×8" in ran.out


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        ("--for padding", 2, "CONV1.padding"),
        ("--for nothing", 2, "no layer has"),
        ("--for FC3.bias", 2, "whole numbers"),
        ("--for FC3.expect.params", 2, "nothing to solve"),
        ("--for CONV1.paddin", 1, "`padding`"),
        ("--for input --want x", 2, "--want"),
    ],
)
def test_solve_says_what_is_wrong_with_the_question(cli, options, code, said):
    ran = cli(f"solve lenet {options}")
    assert (ran.code, said in ran.err) == (code, True)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([3], "3"),
        (range(32, 36), "32 to 35"),
        ([1, 2, 3, 6], "1 to 3 and 6"),
        (range(16, 1025, 16), "16, 32, 48, … 1024, every 16"),
        ([n for n in range(8, 50) if n % 8 < 2], "8 to 9, 16 to 17, 24 to 25, … 48 to 49, every 8"),
    ],
)
def test_ranges_read_as_a_person_says_them(values, text):
    assert describe(values) == text


def test_a_sequence_with_other_features_is_spoken_of_in_steps(cli, tmp_path):
    spec = tmp_path / "net.yaml"
    spec.write_text(
        "convention: pytorch\ninput: [5, 12]\nlayers: [{type: lstm, units: 4, in_features: 10}]"
    )
    [error] = cli(f"table {spec} --json").errors
    assert error["notes"] == ["`input` on line 2 gives 12 features for each step"]
    assert error["fixes"][-1] == {"message": "use a 5×10 input", "set": {"input": [5, 10]}}
