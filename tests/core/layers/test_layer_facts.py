"""Every layer states its facts, every table knows it, and the forward pass would catch a lie."""

import pytest
from random_networks import random_analysis

import convcalc.core.forward.run
import convcalc.exporters.keras
import convcalc.exporters.pytorch  # noqa: F401  (these fill the tables)
from convcalc.core import layers
from convcalc.core.forward.context import OPERATIONS
from convcalc.core.layers.catalog import TYPES
from convcalc.exporters.keras.layers import Keras
from convcalc.exporters.pytorch.layers import PyTorch
from convcalc.homework.explain.arithmetic import count_terms, shape_steps

CLASSES = sorted(
    {*TYPES.values(), layers.PerFrame} - {layers.Input}, key=lambda kind: kind.__name__
)
TABLES = {
    "NumPy": OPERATIONS,
    "PyTorch": PyTorch.table,
    "Keras": Keras.table,
}


@pytest.mark.parametrize("table", TABLES)
def test_the_table_has_every_layer(table):
    for kind in CLASSES:
        assert callable(TABLES[table][kind(type=kind.__name__)])  # a missing one raises


def test_every_layer_states_its_family_and_reach():
    assert [kind for kind in CLASSES if kind.family is layers.Layer.family] == []
    assert [kind for kind in CLASSES if kind.reach is layers.Layer.reach] == []


def test_explain_has_every_layer_and_the_working_of_its_macs():
    rows = [row for seed in range(400) for row in random_analysis(seed).rows[1:]]
    assert {type(row.layer) for row in rows} >= set(CLASSES)
    silent = {type(row.layer) for row in rows if row.arriving and not [*shape_steps(row)]}
    assert silent == {layers.Dense}  # on a vector, it has nothing to work out
    assert [row.layer for row in rows if row.macs and not count_terms(row).weights] == []


def test_canonical_forms_give_the_same_shape_and_counts():
    seen = set()
    for seed in range(400):
        for row in random_analysis(seed).rows[1:]:
            shapes, macs = row.arriving or [row.output], 0
            for form in row.layer.canonical(*shapes):
                macs, shapes = macs + (form.macs(*shapes) or 0), [form.output_shape(*shapes)]
            assert (shapes[0].size, macs) == (row.size, row.least_macs)
            seen.add(type(row.layer))
    assert seen >= set(CLASSES)  # tests/random_networks.py makes every layer


def as_statistics(parameters):
    return lambda *given: [each._replace(role="statistic") for each in parameters(*given)]


def without_biases(parameters):
    return lambda *given: [each._replace(role="weight") for each in parameters(*given)]


def frozen_weights(parameters):
    return lambda *given: [*as_statistics(parameters)(*given)[:1], *parameters(*given)[1:]]


@pytest.mark.parametrize("forward", ["values", "shapes"])
@pytest.mark.parametrize(
    ("kind", "rule", "lie", "words"),
    [
        (layers.Conv, "macs", lambda _: lambda *given: 7, "7 MACs"),
        (layers.Dense, "macs", lambda _: lambda *given: 7, "7 MACs"),
        (layers.Dense, "parameters", frozen_weights, "trainable"),
        (layers.Conv, "parameters", without_biases, "0 biases"),
    ],
)
def test_a_wrong_rule_gets_no_tick(cli, monkeypatch, forward, kind, rule, lie, words):
    monkeypatch.setattr(kind, rule, lie(getattr(kind, rule)))
    ran = cli(f"table lenet --forward {forward}")
    assert (ran.code, "✓ NumPy" in ran.out) == (3, False)
    assert words in ran.err
