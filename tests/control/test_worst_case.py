import json

import numpy as np
import ot
import pytest
from scipy import optimize, sparse

import measureformer as mf
from measureformer import control
from measureformer._base import panels
from tests.control import reference

X, Y = reference.all_pairs(tokens=2, dim=1, cells=4)
EPSILONS = [0.0, 0.01, 0.3, 1.0, 3.5]


def linear_program(losses, x, y, weights, epsilon):
    rho = reference.rho(reference.nearest(x, 4), reference.nearest(y, 4), X, Y)
    solution = optimize.linprog(
        -np.tile(losses, len(x)),
        A_ub=rho.reshape(1, -1),
        b_ub=[epsilon],
        A_eq=sparse.kron(sparse.eye(len(x)), np.ones((1, 256))),
        b_eq=weights,
    )
    return -solution.fun


@pytest.mark.parametrize("epsilon", EPSILONS)
@pytest.mark.parametrize("seed", range(8))
def test_dual_equals_the_linear_program_and_its_law_attains_it(x64, seed, epsilon):
    rng = np.random.default_rng(seed)
    actions, (x, y) = reference.random_actions(rng, 2, 1), reference.task(rng, 8, 2, 1, noise=0.2)
    weights = rng.dirichlet(np.ones(8))
    data = control.Ensemble(x, y, weights)
    worst = control.worst_case(actions.model(), data, epsilon=epsilon, cells=4)
    expected = linear_program(reference.losses(actions, [0, 1], X, Y, 4), x, y, weights, epsilon)
    assert worst.value == pytest.approx(expected, abs=1e-8)
    assert worst.nominal_risk == pytest.approx(weights @ reference.losses(actions, [0, 1], x, y, 4))

    inputs, targets = np.asarray(worst.law.inputs.points), np.asarray(worst.law.targets.points)
    masses = np.asarray(worst.law.weights)
    attained = masses @ reference.losses(actions, [0, 1], inputs, targets, 4)
    assert attained == pytest.approx(expected, abs=1e-8)
    rho = reference.rho(reference.nearest(x, 4), reference.nearest(y, 4), inputs, targets)
    assert ot.emd2(weights, masses, rho) <= epsilon + 1e-10


@pytest.mark.parametrize("seed", range(5))
def test_robust_plan_has_the_least_worst_case(x64, seed):
    rng = np.random.default_rng(seed)
    actions, (x, y) = reference.random_actions(rng, 4, 1), reference.task(rng, 8, 2, 1, noise=0.2)
    data = control.Ensemble(x, y)
    plan = control.solve(actions, data, depth=2, cells=4, epsilon=0.3)
    values = {
        a: control.worst_case(actions[a].model(), data, epsilon=0.3, cells=4).value
        for a in reference.sequences(actions, 2)
    }
    assert plan.value == pytest.approx(min(values.values()), abs=1e-12)
    assert plan.value == pytest.approx(values[plan.choices], abs=1e-12)

    bound = control.risk_bound(plan, method="wasserstein", quantized=True)
    ceiling = bound.training_risk + 0.3 * bound.constants["lipschitz"]
    assert bound.training_risk < plan.value <= ceiling
    with pytest.raises(ValueError, match="no policy"):
        plan.policy(0, data)


def test_a_tie_at_the_highest_price_and_a_constant_loss():
    data = control.Ensemble([[[0.5]]], [[[0.5]]])
    worst = control.worst_case(mf.Transformer(), data, epsilon=0.25, cells=2)
    assert (worst.value, worst.multiplier) == pytest.approx((0.25, 1))
    assert json.loads(json.dumps(worst.to_dict()))["law"]["weights"] == pytest.approx([0.25, 0.75])
    assert "law=Ensemble(inputs=float32[2,1,1]," in "".join(repr(worst).split())
    assert worst.plot(panels()[1][0]).patches[1].get_height() == worst.value
    assert control.worst_case(mf.Transformer(), data, epsilon=1, cells=1).value == 0


def test_worst_case_refuses_unequal_masses_and_too_many_moves():
    inputs = mf.stack([mf.Measure([0.0, 0.5], [1, 2])])
    with pytest.raises(ValueError, match="equal masses"):
        control.worst_case(mf.Transformer(), control.Ensemble(inputs, inputs), epsilon=1, cells=2)
    data = control.Ensemble(*reference.task(np.random.default_rng(0), 400, 2, 2))
    with pytest.raises(ValueError, match="65536 destinations"):
        control.worst_case(mf.Transformer(), data, epsilon=1, cells=4)


def test_worst_case_refuses_positions_that_a_model_would_read_differently():
    backwards = mf.stack([mf.Measure([-0.5, 0.5], positions=[1, 0])])
    with pytest.raises(ValueError, match="positions 0 to N - 1"):
        control.worst_case(
            mf.Transformer(), control.Ensemble(backwards, backwards), epsilon=0, cells=2
        )
