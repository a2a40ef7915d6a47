"""Brackets by iteration, in float32 unless stated. Shapes repeat, to compile little."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer.transport import _costs, _host
from tests.transport.references import (
    CASES,
    CLOUDS,
    arrays,
    assert_holds,
    clouds,
    exact,
    random_pair,
)

pytestmark = pytest.mark.full_xla


@jax.jit
def auto(mu, nu, rtol):
    return mf.w1(mu, nu, rtol=rtol)


@jax.jit
def to_moved(mu, points):
    return mf.w1(mu, mu.replace(points=points))


def by_sinkhorn(mu, nu, **options):
    return mf.w1(mu.pad(64), nu.pad(64), method="sinkhorn", **options)


@pytest.fixture
def exact_calls(monkeypatch):
    calls, solve = [], _host.bracket
    monkeypatch.setattr(_host, "bracket", lambda *args: calls.append(1) or solve(*args))
    return calls


def in_the_plane(points, weights, size):
    extra = (0, size - len(points))
    weights = np.pad(weights or np.ones(len(points)), extra)
    return mf.Measure(np.pad(points, (extra, (0, 2 - len(points[0])))), weights)


def case_measures(case, size):
    return in_the_plane(case["x"], case["a"], size), in_the_plane(case["y"], case["b"], size)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_cases_by_sinkhorn(case):
    bracket = by_sinkhorn(*case_measures(case, 64))
    assert_holds(bracket, case["w1"])
    if case["name"] in ("rare-mass-1", "shared-outlier-1"):
        assert not bracket.converged  # the marginals look right, and the distance is not
    elif case["w1"] == 0:
        assert bracket.converged and bracket.upper < 1e-4
    else:
        assert_holds(bracket, case["w1"], 1e-3)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_cases_by_the_whole_ladder(case):
    assert_holds(auto(*case_measures(case, 96), 1e-3), case["w1"], 1e-3)


def test_sinkhorn_runs_on_ott_alone(monkeypatch, exact_calls, x64):
    from measureformer.transport import _ott

    calls, solve = [], _ott.Sinkhorn.__call__
    monkeypatch.setattr(
        _ott.Sinkhorn, "__call__", lambda *a, **k: calls.append(1) or solve(*a, **k)
    )
    mu, nu = random_pair("normal", 30, 20, 2)
    bracket = mf.w1(mu, nu, method="sinkhorn")
    assert_holds(bracket, exact(mu, nu), 1e-3)
    assert calls and not exact_calls and bracket.lower.dtype == np.float64


@pytest.mark.parametrize("rtol", [1.0, 0.3, 1e-2, 0.0])
def test_the_flag_is_the_width_however_soon_the_solver_stops(rtol):
    bracket = by_sinkhorn(*clouds(), rtol=rtol)
    assert_holds(bracket, exact(*clouds()))
    assert (
        bracket.converged == (rtol > 0) == (bracket.upper - bracket.lower <= rtol * bracket.upper)
    )


def test_a_small_move_is_not_blurred_away():
    mu, _ = clouds()
    assert by_sinkhorn(mu, mu).upper == 0
    nu = mf.Measure(CLOUDS[0] + np.float32([[2**-10, 0]]))
    assert_holds(by_sinkhorn(mu, nu), exact(mu, nu), 1e-4)


def test_bfloat16_is_solved_in_float32():
    mu, nu = (mf.Measure(points.astype(jnp.bfloat16)) for points in CLOUDS)
    for bracket in by_sinkhorn(mu, nu), mf.w1(mu, nu, method="exact"):
        assert bracket.lower.dtype == np.float32
        assert_holds(bracket, exact(mu, nu), 1e-3)


def test_a_nan_point_is_an_error_or_nan():
    mu, nu = clouds()
    mu = mu.replace(points=mu.points.at[3, 0].set(np.nan))
    with pytest.raises(ValueError, match="NaN"):
        by_sinkhorn(mu, nu)
    bracket = auto(mu.pad(96), nu.pad(96), 1e-3)
    assert np.isnan(bracket.lower) and np.isnan(bracket.upper) and not bracket.converged


@given(
    st.integers(0, 2**32),
    st.sampled_from([0.0, 1e-6, 1e-3, 1.0]),
    st.sampled_from([0.0, 1e-2, 30.0]),
    st.sampled_from([0.0, 1e3]),
    st.integers(-30, 30),
)
def test_brackets_stay_true_in_float32(seed, move, reweighting, offset, exponent):
    generator = np.random.default_rng(seed)
    x, logs = generator.standard_t(2, size=(32, 2)) + offset, generator.normal(size=32)
    y = x + move * generator.normal(size=x.shape)
    mu = mf.Measure(2.0**exponent * x, log_weights=logs)
    nu = mf.Measure(2.0**exponent * y, log_weights=logs + reweighting * generator.normal(size=32))
    value, noise = exact(mu, nu), 2.0**exponent * 1e-13
    for bracket in by_sinkhorn(mu, nu), auto(mu.pad(96), nu.pad(96), 1e-2):
        assert float(bracket.lower) - noise <= value <= float(bracket.upper) + noise


@pytest.mark.parametrize("dim", [3, 64])
@pytest.mark.parametrize("kind", ["normal", "clustered", "heavy"])
def test_auto_meets_the_tolerance(kind, dim, exact_calls):
    mu, nu = random_pair(kind, 600, 600, dim)
    value = exact(mu, nu)
    assert_holds(auto(mu, nu, 0.03), value, 0.03)
    assert not exact_calls
    assert_holds(auto(mu, nu, 1e-3), value, 1e-3)


@pytest.mark.parametrize("dim", [3, 64])
def test_nearly_equal_clouds(dim, exact_calls):
    generator = np.random.default_rng(1)
    mu, _ = random_pair("normal", 600, 1, dim)
    assert to_moved(mu, mu.points).upper == 0
    nu = mu.replace(points=mu.points + np.float32(1e-4 * generator.normal(size=(600, dim))))
    assert_holds(to_moved(mu, nu.points), exact(mu, nu), 1e-4)
    assert_holds(auto(mu, nu, 1e-3), exact(mu, nu))  # as two arguments, the weights might differ
    assert not exact_calls
    nu = mf.Measure(nu.points, arrays(mu)[1] * (1 + 0.01 * generator.normal(size=600)))
    assert_holds(mf.w1(mu, nu), exact(mu, nu), 1e-3)
    assert_holds(auto(mu, nu, 1e-3), exact(mu, nu))


def test_long_sums_of_equal_terms_stay_inside_the_bracket():
    mu, nu = mf.Measure(np.full((600, 64), 0.1)), mf.Measure(np.full((600, 64), 0.7))
    assert_holds(auto(mu, nu, 1e-3), 8 * (float(np.float32(0.7)) - float(np.float32(0.1))), 1e-3)


def test_on_an_accelerator_an_eager_call_iterates_and_the_host_finishes(monkeypatch, exact_calls):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    mu, nu = random_pair("clustered", 1010, 1001, 2)
    assert_holds(mf.w1(mu, nu, rtol=1e-4), exact(mu, nu), 1e-4)
    assert exact_calls
    assert_holds(mf.w1(mu, nu, rtol=0.1), exact(mu, nu), 0.1)
    assert len(exact_calls) == 1


def test_vmap_calls_the_exact_solver_only_where_it_is_needed(exact_calls):
    pairs = [random_pair("normal", n, 96, 2, seed=n) for n in (96, 50)]
    batch = map(mf.stack, zip(*pairs, strict=True))
    brackets = jax.vmap(auto)(*batch, np.float32([0.02, 1e-5]))
    for k, rtol in enumerate([0.02, 1e-5]):
        bracket = jax.tree.map(lambda field, k=k: np.asarray(field)[k], brackets)
        assert_holds(bracket, exact(*pairs[k]), rtol)
    assert len(exact_calls) == 1


def test_strips_give_the_same_bracket_as_a_stored_matrix(monkeypatch):
    monkeypatch.setattr(_costs, "STORED_PAIRS", 0)
    mu, nu = random_pair("heavy", 301, 203, 10)
    assert_holds(mf.w1(mu, nu, method="sinkhorn", rtol=1e-2), exact(mu, nu), 1e-2)


def shaped(n, dim):
    leaves = (jax.ShapeDtypeStruct(shape, np.float32) for shape in [(n, dim), (n,)])
    return jax.tree.unflatten(jax.tree.structure(clouds()[0]), leaves)


def test_no_array_is_quadratic_and_products_are_at_full_precision():
    large = shaped(32768, 64)
    text = jax.jit(lambda mu, nu: mf.w1(mu, nu, method="sinkhorn")).lower(large, large).as_text()
    sizes = [np.prod(list(map(int, s.split("x")))) for s in re.findall(r"tensor<([\dx]+)x\w", text)]
    assert max(sizes) <= 128 * 32768
    products = [line for line in text.splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
