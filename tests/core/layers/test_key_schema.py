"""Layers and the spec's other mappings are frozen values, whose keys are read once."""

import copy
import pickle

import pytest

from convcalc.core.layers import Conv, Custom, Dense, Upsample
from convcalc.core.layers.key_schema import BadKeys


def test_keys_are_read_and_the_rest_take_their_defaults():
    conv = Conv.from_keys({"type": "conv", "filters": "1k", "kernel": "3x5"})
    assert (conv.filters, conv.kernel, conv.stride) == (1000, (3, 5), (1,))
    assert Custom.from_keys({"type": "custom", "operation": "x", "macs": "7"}).stated_macs == 7


def test_every_mistake_is_reported_in_the_order_of_the_fields():
    with pytest.raises(BadKeys) as caught:
        Conv.from_keys({"type": "conv", "groups": 0, "stride": "wide"})
    assert [(key, reason and str(reason)) for key, reason in caught.value.reasons.items()] == [
        ("kernel", None),
        ("stride", "must be a whole number, not wide"),
        ("filters", None),
        ("groups", "must be at least 1, not 0"),
    ]


def test_a_layer_is_a_frozen_value():
    dense = Dense(type="dense", units=3)
    same = Dense.from_keys({"units": "3", "bias": "yes", "type": "dense"})
    assert len({dense, same, dense.copy_with(units=4)}) == 2
    with pytest.raises(AttributeError, match="frozen"):
        dense.units = 4


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_knows_which_keys_were_given(clone):
    layer = Upsample.from_keys({"type": "upsample", "scale": 2})
    assert (clone(layer), clone(layer).given) == (layer, {"type": "upsample", "scale": (2.0,)})
