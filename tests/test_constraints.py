"""Tables with named, one-way, integer and one-hot columns, and images on a grid."""

import numpy as np
import pandas as pd
import pytest
import torch

import art_geometry as ag
from art_geometry.adapter.network import opened
from art_geometry.adapter.schema import Schema
from art_geometry.adapter.threats import threat_model
from tests.credit import CONSTRAINTS, EPS, JOBS, WEIGHTS, applicants, assert_valid, can_flip, decisions, scorer
from tests.support import digits, digits_classifier, distances, linear

QUIET = {"protocol": "fast", "verbose": False}
TABLE = applicants(120)
LABELS = decisions(TABLE)


def classifier():
    layer = scorer()
    return linear(layer.weight.detach().double().numpy(), layer.bias.detach().double().numpy())


@pytest.mark.parametrize("norm", [1, 2, np.inf])
def test_a_linear_model_loses_exactly_the_rows_that_can_be_flipped(norm):
    x_adv = ag.MarginAttack(classifier(), norm, EPS, constraints=CONSTRAINTS, verbose=False).generate(TABLE, LABELS)
    expected = can_flip(TABLE, norm)
    assert_valid(TABLE, x_adv, norm)
    assert 10 < expected.sum() < 110 and ((decisions(x_adv) != LABELS) == expected).all()


def test_evaluate_is_exact_and_gives_only_valid_examples():
    report = ag.evaluate(classifier(), TABLE, LABELS, eps=EPS, constraints=CONSTRAINTS, **QUIET)
    assert (report.robust == ~can_flip(TABLE, np.inf)).all() and not report.warnings
    assert_valid(TABLE, report.x_adv, np.inf)


@pytest.mark.parametrize("norm", [1, 2, np.inf])
def test_any_point_is_projected_to_a_valid_one_that_stays(norm):
    with opened(classifier(), TABLE.to_numpy(float)) as network:
        threat = threat_model(network, TABLE.shape, norm, EPS, None, Schema.of(TABLE, CONSTRAINTS))
        x = network.tensor(TABLE)
    for reach in (0.3, 1, 30):
        wild = x + reach * threat.radius * torch.randn_like(x)
        projected = threat.project(x, wild)
        assert_valid(TABLE, projected.cpu().numpy(), norm)
        assert threat.contains(x, projected).all() and not threat.contains(x, wild).any()
        torch.testing.assert_close(threat.project(x, projected), projected)


@pytest.mark.parametrize("norm", [2, np.inf])
@pytest.mark.parametrize("attack", [ag.ATRMAttack, ag.FisherSpectralAttack])
def test_the_gradient_attacks_obey_constraints_and_still_move_whole_steps(attack, norm):
    x_adv = attack(classifier(), norm, EPS, constraints=CONSTRAINTS, verbose=False).generate(TABLE, LABELS)
    assert_valid(TABLE, x_adv, norm)
    assert (decisions(x_adv) != LABELS).sum() >= (1 if norm == np.inf else 0.6) * can_flip(TABLE, norm).sum()


def test_eps_and_mask_go_by_name_in_any_order():
    budget = pd.Series(1 / np.abs(WEIGHTS), TABLE.columns)
    movable = ["cards", "income"]

    def attack(x, **threat):
        return ag.MarginAttack(classifier(), verbose=False, **threat).generate(x, LABELS)

    expected = attack(TABLE.to_numpy(float), eps=budget.to_numpy(), mask=TABLE.columns.isin(movable))
    flags = pd.Series(TABLE.columns.isin(movable), TABLE.columns)
    for threat in (
        {"eps": budget[::-1], "mask": movable},
        {"eps": budget.to_dict(), "mask": flags[::-1]},
        {"eps": budget[movable].to_dict()},
    ):
        np.testing.assert_array_equal(attack(TABLE, **threat), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": {"incme": 1}}, "'incme', which is not a column of x. Did you mean 'income'"),
        ({"mask": {"age": False}}, "mask lacks the column 'income'"),
        ({"mask": 0.1}, "mask must hold only 0 and 1"),
        ({"constraints": ag.Constraints(integer="income")}, "column 'income' holds .* steps of 1"),
        ({"constraints": ag.Constraints(one_hot=[JOBS[1:]])}, "exactly one 1"),
        ({"constraints": ag.Constraints(one_hot=JOBS)}, "two or more columns"),
        ({"constraints": ag.Constraints(increasing=[2], decreasing=["age"])}, "'age' is both"),
        ({"x": TABLE.to_numpy(float), "eps": EPS}, "x has no column names"),
        ({"x": TABLE.assign(age="old")}, "'age' of x is not numeric"),
        ({"x": TABLE.assign(age=TABLE.age.mask(TABLE.index == 7))}, "column 'age', row .*7"),
    ],
)
def test_mistakes_name_the_column(options, message):
    with pytest.raises(ValueError, match=message):
        ag.evaluate(classifier(), **{"x": TABLE, "y": LABELS, "eps": 1} | options | QUIET)


def test_a_category_whose_eps_allows_no_switch_is_named():
    attack = ag.MarginAttack(classifier(), 2, EPS | {"job": 1}, constraints=CONSTRAINTS, verbose=False)
    with pytest.warns(UserWarning, match="3 features, such as column 'job_clerk', cannot change"):
        assert (attack.generate(TABLE[:9])[:, 4:] == TABLE[:9][JOBS]).all(axis=None)


def test_l2_examples_on_a_grid_survive_being_saved_as_bytes():
    x, y, model = np.round(digits()[2][:80] * 255) / np.float32(255), digits()[3][:80], digits_classifier()
    free = ag.evaluate(model, x, y, eps=0.4, norm=2, **QUIET)
    report = ag.evaluate(model, x, y, eps=0.4, norm=2, constraints=ag.Constraints(grid=1 / 255), **QUIET)
    saved = np.round(255 * report.x_adv).astype(np.uint8) / np.float32(255)
    assert ((model.predict(saved).argmax(1) == y) == report.robust).all() and distances(saved, x, 2).max() < 0.400001
    assert 0 < report.robust.sum() <= free.robust.sum() + 1
