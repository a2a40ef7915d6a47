"""`w2` and `coupling`."""

import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from matplotlib.figure import Figure
from scipy.spatial.distance import cdist

import measureformer as mf
from tests.transport.references import (
    arrays,
    assert_holds,
    assert_optimal,
    emd,
    pair,
    random_pair,
)

compiled_w2 = jax.jit(mf.w2)


@pytest.mark.parametrize("dim", [1, 3, 20])
def test_w2_agrees_with_pot(dim, dtype):
    mu, nu = random_pair("heavy", 40, 30, dim)
    value = emd(*arrays(mu), *arrays(nu), 2)
    assert_holds(compiled_w2(mu, nu), value, 1e-3)
    bracket = mf.w2(mu, nu)
    assert bracket.converged and bracket.value.dtype == dtype
    assert bracket.value == pytest.approx(value, rel=1e-6)


@given(
    st.sampled_from([0.5, 0.3, 1e-9]),
    st.sampled_from([0.0, 1e-2, 1e-5, 1e-8, 1e-13]),
    st.sampled_from([-140, -60, 0, 120]),
)
def test_w2_holds_for_the_written_weights(first, change, exponent):
    """A mass m that has to go a distance r gives r·√m, however the weights' logarithms round."""
    points = np.float32([[0, 0], [3, 4]]) * np.float32(2.0**exponent)
    a, b = np.array([first, 1 - first]), np.array([first + change, 1 - first - change])
    moved = abs(b[0] / b.astype(np.longdouble).sum() - a[0] / a.astype(np.longdouble).sum())
    mu, nu = mf.Measure(points, a), mf.Measure(points, b)
    for bracket in mf.w2(mu, nu), compiled_w2(mu, nu), mf.coupling(mu, nu, metric="w2").bracket:
        assert float(bracket.lower) <= 5 * 2.0**exponent * np.sqrt(moved) <= float(bracket.upper)
        width = float(bracket.upper) - float(bracket.lower)
        if bracket.converged and moved > 1e-14 and exponent > -126:  # or it is rounding away from 0
            assert width <= 1e-3 * float(bracket.upper)


def test_w2_of_a_small_move_stays_tight_and_of_no_move_is_zero():
    mu, _ = random_pair("normal", 20, 1, 2)
    moved = jax.jit(lambda mu, step: mf.w2(mu, mu.map(lambda x: x + step)))
    assert_holds(
        moved(mu, 2.0**-10), emd(*arrays(mu), *arrays(mu.map(lambda x: x + 2**-10)), 2), 1e-3
    )
    for bracket in moved(mu, 0.0), mf.w2(mu, mu), mf.w2(mf.Measure([1.0]), mf.Measure([1.0])):
        assert bracket.upper == 0 and bracket.converged


@pytest.mark.parametrize("dim", [1, 3])
def test_w2_has_the_derivatives_of_the_exact_distance(dim, x64):
    rng = np.random.default_rng(0)
    shapes = (6, dim), (6,), (5, dim), (5,), ()
    point, step = ([1 + rng.random(shape) for shape in shapes] for _ in range(2))
    p, q = np.arange(6), np.arange(5)[::-1]

    def distance(x, log_a, y, log_b, cost):
        mu = mf.Measure(9 * x, log_weights=log_a, positions=p if dim > 1 else None)
        nu = mf.Measure(9 * y, log_weights=log_b, positions=q if dim > 1 else None)
        return mf.w2(mu, nu, position_cost=cost).value

    def reference(t):
        x, log_a, y, log_b, cost = (at + t * s for at, s in zip(point, step, strict=True))
        shifts = cost * cdist(p[:, None], q[:, None]) * (dim > 1)
        return emd(9 * x, np.exp(log_a), 9 * y, np.exp(log_b), 2, shifts)

    value, rate = jax.jvp(distance, point, step)
    assert value == pytest.approx(reference(0), rel=1e-9)
    assert rate == pytest.approx((reference(1e-6) - reference(-1e-6)) / 2e-6, abs=1e-6)


@given(st.integers(0, 2**32), st.sampled_from([1, 2, 20]), st.sampled_from(["w1", "w2"]))
def test_plans_on_lattices_with_ties_and_padding(seed, dim, metric):
    rng = np.random.default_rng(seed)
    x, y = (rng.integers(3, size=(n, dim)) for n in rng.integers(1, 12, 2))
    a, b = (np.append(rng.integers(0, 4, len(z) - 1), 1.0) for z in (x, y))
    plan = mf.coupling(mf.Measure(x, a), mf.Measure(y, b), metric=metric)
    assert_optimal(plan, (x, a), (y, b))
    assert len(plan.masses) < 2 * (len(x) + len(y)) and plan.bracket.converged
    assert plan.bracket.value == pytest.approx(emd(x, a, y, b, int(metric[1])), abs=1e-6)


def test_a_plan_follows_the_cost_of_positions():
    mu, nu = (mf.Measure([0.0, 1.0], positions=positions) for positions in ([0, 1], [1, 0]))
    plans = [mf.coupling(mu, nu, position_cost=cost) for cost in (0.25, 4)]
    assert [list(plan.columns) for plan in plans] == [[0, 1], [1, 0]]


def test_many_atoms_with_positions_agree_with_pot():
    mu, nu = random_pair("normal", 300, 280, 2)
    p, q = 2**29 + np.arange(300), 2**29 + np.arange(280)[::-1]
    value = emd(*arrays(mu), *arrays(nu), extra=0.01 * cdist(p[:, None], q[:, None]))
    mu, nu = mu.replace(positions=p), nu.replace(positions=q)
    assert_holds(mf.w1(mu, nu, position_cost=0.01), value, 1e-3)


def test_a_coupling_refuses_what_it_cannot_do():
    with pytest.raises(ValueError, match="metric 'w3'"):
        mf.coupling(*pair(), metric="w3")
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(mf.coupling)(*pair())


def test_a_coupling_prints_and_serialises():
    plan = mf.coupling(*pair())
    fields = json.loads(json.dumps(plan.to_dict()))
    assert list(fields) == ["rows", "columns", "masses", "potentials", "bracket", "metric"]
    assert fields["masses"] == [0.5, 0.5] and fields["bracket"]["value"] == 3
    assert "_pair" not in repr(plan)


@pytest.mark.parametrize(
    ("size", "dim", "drawn"), [(5, 1, 9), (5, 2, 9), (5, 4, 9), (1500, 1, 2000)]
)
def test_a_plot_joins_the_atoms_that_trade_mass(size, dim, drawn):
    plan = mf.coupling(*random_pair("normal", size, size, dim))
    moves, *clouds = plan.plot(Figure().subplots()).collections
    segments = np.array(moves.get_segments())
    assert len(segments) == drawn
    for end, cloud in enumerate(clouds):
        assert cdist(segments[:, end], cloud.get_offsets()).min(axis=1).max() == 0
