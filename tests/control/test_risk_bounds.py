import json
import math

import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import rel_entr

from measureformer import control
from measureformer._base import panels
from measureformer.control._risk_bounds import METHODS, kl_upper_bound
from tests.control import reference

X, Y = reference.all_pairs(tokens=2, dim=1, cells=4)


def tiny(seed, count=6):
    """Return actions, every sequence's loss on every pair, and a law on the pairs."""
    rng = np.random.default_rng(seed)
    actions = reference.random_actions(rng, count, 1)
    table = {a: reference.losses(actions, a, X, Y, 4) for a in reference.sequences(actions, 2)}
    law = np.exp(-np.sum((Y - reference.attend(X, X, X)) ** 2, axis=(1, 2)) / 0.1)
    return rng, actions, table, law / law.sum()


def plan_on(rows, actions):
    return control.solve(actions, control.Ensemble(X[rows], Y[rows]), depth=2, cells=4)


def published(seed, pairs, count, cells=10):
    rng = np.random.default_rng(seed)
    actions = reference.random_actions(rng, count, 2)
    data = control.Ensemble(*reference.task(rng, pairs, 4, 2))
    return control.solve(actions, data, depth=2, cells=cells)


@given(st.floats(0, 0.9), st.floats(1e-4, 0.5))
def test_kl_inverse_spends_the_budget_and_beats_pinsker(mean, budget):
    bound = kl_upper_bound(mean, budget)
    assert rel_entr(mean, bound) + rel_entr(1 - mean, 1 - bound) == pytest.approx(budget)
    assert mean < bound <= mean + math.sqrt(budget / 2) + 1e-12


def test_the_union_term_is_enough_and_is_needed():
    best = np.random.default_rng(0).binomial(200, 0.3, (2000, 1000)).min(axis=1) / 200
    means, counts = np.unique(best, return_counts=True)

    def failures(classes):
        bounds = np.array([kl_upper_bound(mean, math.log(classes / 0.05) / 200) for mean in means])
        return counts[bounds < 0.3].sum() / 2000

    assert failures(1000) <= 0.05
    assert failures(1) > 0.9


def test_bounds_cover_the_known_risk_over_resamples(x64):
    rng, actions, table, law = tiny(0)
    failures = np.zeros(3)
    for _ in range(500):
        plan = plan_on(rng.choice(256, 35, p=law), actions)
        bounds = [control.risk_bound(plan, method=method, quantized=True) for method in METHODS]
        failures += [bound.value < law @ table[plan.choices] for bound in bounds]
    assert failures.max() / 500 <= 0.05


@pytest.mark.parametrize("seed", range(4))
def test_wasserstein_constants_match_enumeration_and_bound_every_gap(x64, seed):
    rng, actions, table, law = tiny(seed)
    rows = rng.choice(256, 35, p=law)
    plan = plan_on(rows, actions)
    bound = control.risk_bound(plan, method="wasserstein", failure=0.1, quantized=True)
    rho = reference.rho(X, Y, X, Y)
    lipschitz = max(
        np.max(np.abs(loss[:, None] - loss) / (rho + np.eye(256))) for loss in table.values()
    )
    tau = math.sqrt(255 / 35) / 2 + math.sqrt(math.log(10) / 70)
    assert bound.constants["lipschitz"] == pytest.approx(lipschitz, abs=1e-12)
    assert bound.value == pytest.approx(plan.value + lipschitz * rho.max() * tau)
    by_tv = control.risk_bound(plan, method="total-variation", failure=0.1, quantized=True)
    assert by_tv.value == pytest.approx(plan.value + 2.25 * tau)

    empirical = np.bincount(rows, minlength=256) / 35
    gap = max(abs((law - empirical) @ loss) for loss in table.values())
    assert 0 < gap <= bound.constants["lipschitz"] * ot.emd2(law, empirical, rho)


def test_finite_class_bound_counts_every_sequence_and_uses_the_unrounded_risk(x64):
    plan = published(0, pairs=35, count=10)
    x, y = np.asarray(plan.data.inputs.points), np.asarray(plan.data.targets.points)
    bound = control.risk_bound(plan, failure=0.01)
    risk = reference.losses(plan.actions, plan.choices, x, y).mean()
    divergence = rel_entr([risk / 8, 1 - risk / 8], [bound.value / 8, 1 - bound.value / 8]).sum()
    assert divergence == pytest.approx(math.log(10**2 / 0.01) / 35)
    assert bound.value > risk == pytest.approx(bound.training_risk)
    assert bound.ceiling == pytest.approx(8)
    assert bound.constant_risk == pytest.approx(y.var(axis=0).sum(axis=1).mean())


def test_a_vacuous_bound_shows_as_one(x64):
    plan = published(0, pairs=35, count=10)
    useful, vacuous = control.risk_bound(plan), control.risk_bound(plan, method="wasserstein")
    assert vacuous.vacuous
    assert not useful.vacuous
    fields = json.loads(json.dumps(vacuous.to_dict()))
    assert fields["vacuous"] is True and fields["constants"]["pairs"] == 1e16
    assert "vacuous=True" in repr(vacuous)
    assert "vacuous" in vacuous.plot(panels()[1][0]).get_title()


@pytest.mark.parametrize("cells", [10, 40, 160, 640])
def test_rounding_stays_within_its_bound_and_the_risk_transfers(x64, cells):
    for seed in range(5):
        plan = published(seed, pairs=35, count=10, cells=cells)
        x, y = reference.task(np.random.default_rng(100), 2000, 4, 2)
        exact, rounded = (reference.run(plan.actions, plan.choices, x, g) for g in (None, cells))
        assert np.linalg.norm(exact - rounded, axis=2).max() <= plan.rounding_error

        quantized = control.risk_bound(plan, quantized=True)
        bound = quantized.transfer()
        error = plan.rounding_error + math.sqrt(2) / cells
        assert bound.value == pytest.approx((math.sqrt(quantized.value) + error) ** 2)
        assert bound.value >= reference.losses(plan.actions, plan.choices, x, y).mean()


def test_a_bound_on_the_model_is_transferred_once(x64):
    plan = published(0, pairs=35, count=10)
    on_grid = control.risk_bound(plan, method="wasserstein", quantized=True)
    on_model = control.risk_bound(plan, method="wasserstein")
    assert on_grid.value < on_grid.transfer().value == on_model.value == on_model.transfer().value
    assert on_model.training_risk == pytest.approx(plan.data.risk(plan.model))
    assert on_grid.quantized and not on_model.quantized


def test_rounding_error_in_closed_form():
    one = np.ones((1, 1, 1))
    actions = control.Actions(
        W=2 * one, A=3 * one, b=one[0], Q=4 * one, K=one, V=-5 * one, beta=0.25
    )
    plan = control.solve(actions, control.Ensemble(one, one), depth=2, cells=10)
    constant = 2 * 3 + 5 * (1 + 2 * 0.25 * 4)
    assert plan.rounding_error == pytest.approx(0.1 * (constant**2 + constant + 1))


def test_bounds_refuse_what_they_do_not_cover(x64):
    plan = published(0, pairs=35, count=10)
    with pytest.raises(ValueError, match="between 0 and 1"):
        control.risk_bound(plan, failure=5)
    with pytest.raises(ValueError, match="Unknown method"):
        control.risk_bound(plan, method="w1")
    with pytest.raises(ValueError, match="pass cells"):
        control.risk_bound(published(0, pairs=35, count=10, cells=None), method="wasserstein")
    weighted = control.Ensemble(plan.data.inputs, plan.data.targets, np.arange(35))
    with pytest.raises(ValueError, match="equal weight"):
        control.risk_bound(control.solve(plan.actions, weighted, depth=2, cells=10))
