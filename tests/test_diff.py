"""`diff` goes by what layers do."""

import pytest

START = "16x16x4 "


def differ(cli, before, after):
    return cli("diff", before, after, "--exit-code", "--json")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("conv 8 f=3 activation=relu name=a", "conv 8 f=3 name=b relu"),
        ("conv 8 f=3 p=same", "conv 8 f=3 p=1"),
        ("conv 8 f=3 s=2 p=same", "pad padding=[[0,1],[0,1]] conv 8 f=3 s=2"),
        ("softmax 10", "flatten fc 10 softmax"),
        ("gap fc 2", "adaptive_avgpool 1 reshape 4 fc 2"),
        ("relu pool 2 fc 3", "pool 2 relu fc 3"),
        ("conv 4 f=1 silu", "conv 4 f=1 sigmoid multiply from=conv1,sigmoid1"),
        (
            "relu tanh add from=input,relu1,tanh1",
            "relu tanh add from=input,relu1 add from=add1,tanh1",
        ),
        ("gap fc 2", "reshape -1x4 gap fc 2"),
        ("gap fc 2", "reduce 2 reduce 1 fc 2"),
        ("deconv 3 f=3 s=2 p=same", "deconv 3 f=3 s=2 crop amount=[[0,1],[0,1]]"),
        ("conv 4 f=1 d=2", "conv 4 f=1"),
        (
            "conv 4 f=3 trainable=false activation=prelu",
            "conv 4 f=3 trainable=false prelu trainable=false",
        ),
        ("pad padding=1 mode=reflect conv 4 f=3", "conv 4 f=3 p=1 padding_mode=reflect"),
        ("depthwise_conv 3", "conv 4 f=3 g=4"),
        ("separable_conv 6 f=3", "depthwise_conv 3 conv 6 f=1"),
        (
            "conv 4 f=3 p=1 name=a conv 4 f=1 from=input name=b add from=a,b",
            "conv 4 f=1 name=b conv 4 f=3 p=1 from=input name=a add from=b,a",
        ),
    ],
)
def test_two_ways_to_write_one_network(cli, before, after):
    ran = differ(cli, START + before, START + after)
    assert (ran.code, ran.json["same"], ran.json["changes"]) == (0, True, [])


def test_layout_and_convention_do_not_count(cli):
    keras = "convention=keras 16x12x3 conv 8 f=3 batchnorm layernorm fc 8 flatten fc 2"
    pytorch = (
        "convention=pytorch 3x16x12 conv 8 f=3 batchnorm "
        "permute 2x3x1 layernorm axis=-1 fc 8 permute 3x1x2 flatten fc 2"
    )
    assert differ(cli, keras, pytorch).code == 0


@pytest.mark.parametrize(
    ("before", "after", "changes"),
    [
        ("conv 8 f=3 relu", "conv 8 f=3 tanh", ["removed", "added"]),
        ("pool 2", "avgpool 2", ["changed"]),
        ("conv 8 f=3 s=2 p=1", "conv 8 f=3 s=2 p=same", ["changed"]),
        ("conv 8 f=3", "conv 8 f=3 trainable=false", ["changed"]),
        ("dropout 0.5", "dropout 0.2", ["changed"]),
        ("conv 8 f=3 fc 2", "conv 6 f=3 fc 2", ["changed", "resized"]),
        ("conv 8 f=3 fc 2", "conv 8 f=3 batchnorm fc 2", ["added"]),
        ("fc 2 softmax", "fc 2", ["removed"]),
        ("relu tanh add from=tanh1,input", "relu tanh add from=tanh1,relu1", ["rewired"]),
    ],
)
def test_drift_is_found_and_placed(cli, before, after, changes):
    ran = differ(cli, START + before, START + after)
    assert (ran.code, [change["change"] for change in ran.json["changes"]]) == (1, changes)


TWINS = "conv 4 f=1 name=a conv 4 f=1 from=input name=b "


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("silu pool 2", "pool 2 silu"),
        ("relu avgpool 2", "avgpool 2 relu"),
        ("flatten softmax", "softmax flatten"),
        ("conv 4 f=3 flatten", "conv 4 f=3"),
        ("conv 4 f=1x3 permute 2x1x3", "conv 4 f=1x3"),
        (
            TWINS + "multiply from=a,b add from=multiply1,a",
            TWINS + "multiply from=a,a add from=multiply1,b",
        ),
        (
            "conv 4 f=1 conv 4 f=1 conv shares=conv1 conv shares=conv2",
            "conv 4 f=1 conv 4 f=1 conv shares=conv2 conv shares=conv1",
        ),
        ("pad padding=1 value=5 conv 4 f=3", "conv 4 f=3 p=1"),
        ("pad padding=1 mode=reflect conv 4 f=3 p=1", "conv 4 f=3 p=2 padding_mode=reflect"),
        ("pad padding=1 mode=reflect pool 3 s=1", "pool 3 s=1 p=1"),
    ],
)
def test_networks_with_equal_counts_can_still_differ(cli, before, after):
    ran = differ(cli, START + before, START + after)
    assert (ran.code, bool(ran.json["changes"])) == (1, True)


def test_totals_and_markdown(cli):
    sources = START + "conv 8 f=3", START + "conv 8 f=5"
    old, new = (9 * 4 + 1) * 8, (25 * 4 + 1) * 8
    assert differ(cli, *sources).json["totals"]["params"] == {
        "before": old,
        "after": new,
        "change": new - old,
    }
    ran = cli("diff", *sources, "--format", "markdown")
    assert (ran.code, "| Parameters | 296 | 808 | +512 (173%) |" in ran.out) == (0, True)


def test_a_guard_never_falls_back_on_a_bundled_spec_and_a_broken_side_fails(cli):
    assert [
        cli(f"diff lenet {rest}").code for rest in ("lenet", "lenet --exit-code", "'4x4 pool 5'")
    ] == [0, 2, 1]
