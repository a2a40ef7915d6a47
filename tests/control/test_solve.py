import json
import math

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import control
from measureformer._base import panels
from tests.control import reference


def problem(seed, *, count, pairs, tokens, dim):
    rng = np.random.default_rng(seed)
    return reference.random_actions(rng, count, dim), *reference.task(rng, pairs, tokens, dim)


def brute_force(actions, depth, x, y, cells):
    every = reference.sequences(actions, depth)
    risks = np.array([reference.losses(actions, each, x, y, cells).mean() for each in every])
    return risks.min(), [
        each for each, risk in zip(every, risks, strict=True) if risk < risks.min() + 1e-12
    ]


@pytest.mark.parametrize("seed", range(20))
def test_value_equals_brute_force_and_the_replayed_weights(x64, seed):
    actions, x, y = problem(seed, count=5, pairs=6, tokens=3, dim=2)
    plan = control.solve(actions, control.Ensemble(x, y), depth=3, cells=8)
    value, best = brute_force(actions, 3, x, y, 8)
    assert plan.value == pytest.approx(value, abs=1e-12)
    assert plan.data.risk(plan.model, cells=8) == pytest.approx(value, abs=1e-12)
    assert plan.choices in best
    assert isinstance(plan.model, mf.Transformer)


def test_a_search_that_recurses_on_the_host_equals_brute_force(x64):
    actions, x, y = problem(0, count=3, pairs=2000, tokens=3, dim=2)
    plan = control.solve(actions, control.Ensemble(x, y), depth=4)
    value, best = brute_force(actions, 4, x, y, None)
    assert plan.value == pytest.approx(value, abs=1e-12)
    assert plan.choices in best


@pytest.mark.parametrize(("pairs", "tokens", "dim"), [(35, 16, 4), (1, 1, 1)])
def test_float32_searches_of_other_shapes_equal_brute_force(pairs, tokens, dim):
    actions, x, y = problem(0, count=8, pairs=pairs, tokens=tokens, dim=dim)
    plan = control.solve(actions, control.Ensemble(x, y), depth=1)
    assert plan.value == pytest.approx(brute_force(actions, 1, x, y, None)[0], rel=1e-4)


def test_merged_states_make_an_astronomical_search_small(x64):
    actions, x, y = problem(0, count=4, pairs=300, tokens=2, dim=1)
    plan = control.solve(actions, control.Ensemble(x, y), depth=24, cells=5, limit=math.inf)
    states = [reference.nearest(x, 5)]
    for _ in range(24):
        children = (reference.run(actions, [u], state, 5) for state in states for u in range(4))
        states = {child.tobytes(): child for child in children}.values()
    value = min(np.mean((state - reference.nearest(y, 5)) ** 2) for state in states)
    assert plan.value == pytest.approx(value, abs=1e-12)
    assert reference.losses(actions, plan.choices, x, y, 5).mean() == pytest.approx(value)


def test_ties_go_to_the_lowest_index(x64):
    actions, x, y = problem(0, count=5, pairs=6, tokens=3, dim=2)
    plan = control.solve(actions[[2] * 5], control.Ensemble(x, y), depth=3, cells=8)
    assert plan.choices == (0, 0, 0)


def test_weights_of_pairs_and_tokens_count(x64):
    actions, x, y = problem(1, count=5, pairs=6, tokens=3, dim=2)
    rng = np.random.default_rng(0)
    masses, weights = rng.dirichlet(np.ones(3), 6), rng.dirichlet(np.ones(6))
    masses[0] = [0.5, 0.5, 0]
    inputs = mf.stack([mf.Measure(*each) for each in zip(x, masses, strict=True)])
    plan = control.solve(actions, control.Ensemble(inputs, y, weights), depth=3, cells=8)

    def risk(choices):
        errors = reference.run(actions, choices, x, 8, masses[:, None]) - reference.nearest(y, 8)
        return weights @ np.sum(masses[..., None] * errors**2, axis=(1, 2))

    assert plan.value == pytest.approx(min(map(risk, reference.sequences(actions, 3))), abs=1e-12)


def test_policy_gives_the_weights_in_closed_loop_and_answers_for_new_states(x64):
    actions, x, y = problem(2, count=5, pairs=6, tokens=3, dim=2)
    state = control.Ensemble(x, y)
    plan = control.solve(actions, state, depth=3, cells=8)
    for layer, choice in enumerate(plan.choices):
        assert plan.policy(layer, state) == choice
        state = state.push(actions[choice].model(), cells=8)
    _, best = brute_force(actions, 2, y, -x, 8)
    assert plan.policy(1, control.Ensemble(y, -x)) == best[0][0]
    with pytest.raises(ValueError, match="from 0 to 2"):
        plan.policy(3, state)


@pytest.mark.slow
def test_error_falls_along_nested_actions_at_the_published_size():
    errors = []
    for seed in range(20):
        data = control.Ensemble(*reference.task(np.random.default_rng(seed), 35, 4, 2))
        actions = control.Actions.sample(jax.random.key(seed), 100, dim=2)
        nested = [actions[np.arange(100) % k] for k in (10, 100)]
        plans = [control.solve(each, data, depth=2, cells=10) for each in nested]
        errors.append([plan.value for plan in plans])
    assert np.diff(errors).max() <= 1e-6
    assert np.median(errors, axis=0)[-1] <= 0.08


def test_plan_is_data_and_a_figure(x64):
    actions, x, y = problem(0, count=5, pairs=6, tokens=3, dim=2)
    plan = control.solve(actions, control.Ensemble(x, y), depth=1, cells=8)
    assert json.loads(json.dumps(plan.to_dict()))["choices"] == list(plan.choices)
    assert plan.plot(panels()[1][0]).lines[0].get_ydata()[-1] == pytest.approx(plan.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"depth": 6}, r"100\^6 = 10\^12.0 action sequences"),
        ({"depth": 10**9}, "action sequences"),
        ({"depth": 1000, "limit": math.inf}, "256 at most"),
        ({"depth": 0}, "depth must be"),
        ({"depth": 2, "cells": 2.5}, "cells must be"),
        ({"depth": 2, "epsilon": -1}, "not negative"),
        ({"depth": 2, "epsilon": 0.1}, "pass cells"),
        ({"depth": 2, "epsilon": 0.1, "cells": 10}, r"10\^16 quantized pairs"),
    ],
)
def test_bad_or_oversized_searches_are_refused(options, message):
    actions, x, y = problem(0, count=100, pairs=35, tokens=4, dim=2)
    with pytest.raises(ValueError, match=message):
        control.solve(actions, control.Ensemble(x, y), **options)


def test_data_must_fit_the_box_and_the_actions():
    actions, x, y = problem(0, count=2, pairs=3, tokens=2, dim=2)
    with pytest.raises(ValueError, match="targets must lie in the box"):
        control.solve(actions, control.Ensemble(x, y + 2), depth=1)
    with pytest.raises(ValueError, match="dimension 1, but the actions 2"):
        control.solve(actions, control.Ensemble(x[..., :1], y[..., :1]), depth=1)
    with pytest.raises(TypeError, match="Wrap the arrays"):
        control.solve(actions, (x, y), depth=1)


def test_overflowing_actions_are_named(x64):
    actions, x, y = problem(0, count=5, pairs=6, tokens=3, dim=2)
    huge = actions.replace(Q=1e200 * actions.Q, K=1e200 * actions.K)
    with pytest.raises(ValueError, match="overflows float64"):
        control.solve(huge, control.Ensemble(x, y), depth=1, cells=8)
