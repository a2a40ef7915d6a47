"""The exact solver, and the ways in which exact solvers go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import wasserstein_distance

import measureformer as mf
from measureformer.transport import wasserstein
from tests.transport.references import (
    CASES,
    CLOUDS,
    PAIR,
    arrays,
    assert_holds,
    clouds,
    emd,
    exact,
    pair,
    random_pair,
)

GRID = np.arange(500.0)
PUBLISHED = {
    "SciPy, one dimension": (
        ([3.4, 3.9, 7.5, 7.8], [1.4, 0.9, 3.1, 7.2]),
        ([4.5, 1.4], [3.2, 3.5]),
        4.07813314380479,
    ),
    "SciPy, uniform": (([[0, 2, 3], [1, 2, 5]],), ([[3, 2, 3], [4, 2, 5]],), 3),
    "SciPy, weighted": (
        ([[0, 2.75], [2, 209.3], [0, 0]], [0.4, 5.2, 0.114]),
        ([[0.2, 0.322], [4.5, 25.1808]], [0.8, 1.5]),
        174.158402452172,
    ),
    "McCaffrey": (
        ([[1, 1], [4, 2], [6, 1]], [10, 1, 2]),
        ([[2, 1], [3, 2], [5, 1], [7, 1]], [2, 3, 7, 1]),
        2.470955191913,
    ),
    "POT": (
        (GRID, np.exp(-((GRID - 300) ** 2) / 50)),
        (GRID, np.exp(-((GRID - 400) ** 2) / 200)),
        100,
    ),
    "Rubner": (
        ([[100, 40, 22], [211, 20, 2], [32, 190, 150], [2, 100, 100]], [4, 3, 2, 1]),
        ([[0, 0, 0], [50, 100, 80], [255, 255, 255]], [5, 3, 2]),
        160.5427628,
    ),
}


def assert_tight(bounds, value, rtol=1e-6, slack=1e-12):
    lower, upper = bounds
    assert lower <= value * (1 + slack) and value * (1 - slack) <= upper
    assert upper - lower <= rtol * upper


@pytest.mark.parametrize("method", ["auto", "exact"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_known_cases(case, method, dtype):
    mu, nu = mf.Measure(case["x"], case["a"]), mf.Measure(case["y"], case["b"])
    bracket = mf.w1(mu, nu, method=method)
    assert bracket.lower.dtype == dtype
    assert_holds(bracket, case["w1"], rtol=1e-3 if dtype == "float32" else 1e-11)


@pytest.mark.parametrize("source", PUBLISHED)
def test_published_values(source, x64):
    mu, nu, value = PUBLISHED[source]
    assert mf.w1(mf.Measure(*mu), mf.Measure(*nu)).value == pytest.approx(value, rel=1e-9)


@given(st.integers(0, 2**32), st.integers(1, 12), st.integers(1, 12), st.sampled_from([1, 2, 20]))
def test_agrees_with_pot_on_lattices_full_of_ties(seed, n, m, dim):
    generator = np.random.default_rng(seed)
    x, y = generator.integers(3, size=(n, dim)), generator.integers(3, size=(m, dim))
    a, b = generator.integers(1, 4, n) * 1.0, generator.integers(1, 4, m) * 1.0
    for power in 1, 2:
        lower, upper = wasserstein(x, a, y, b, power=power)
        value = emd(x, a, y, b, power)
        assert lower**power - 1e-12 <= value**power <= upper**power + 1e-12
        assert upper**power - lower**power <= 1e-7 * upper**power + 1e-12


@pytest.mark.parametrize(("kind", "dim", "power"), [("clustered", 3, 1), ("heavy", 24, 2)])
def test_column_generation_agrees_with_the_dense_solver(kind, dim, power):
    mu, nu = random_pair(kind, 600, 530, dim)
    problem = *arrays(mu), *arrays(nu)
    assert_tight(wasserstein(*problem, power=power), emd(*problem, power), rtol=1e-7)


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)], ids=["paired", "reversed"])
@pytest.mark.parametrize("dim", [1, 4, 40])
def test_tiny_displacements_are_tight(dim, order, power):
    generator = np.random.default_rng(0)
    x, a = generator.normal(size=(60, dim)), generator.random(60)
    y = x + 1e-7 * generator.normal(size=x.shape)
    value = (a @ np.linalg.norm(y - x, axis=1) ** power / a.sum()) ** (1 / power)
    assert_tight(wasserstein(x, a, y[order], a[order], power=power), value)


@pytest.mark.parametrize("n", [50, 600])
def test_slivers_are_tight(n):
    x = np.random.default_rng(0).normal(size=(n, 4))
    a, sliver = np.ones(n), 2.0**-24
    y, b = np.vstack([x, x[:1] + 0.01]), np.concatenate([[1 - sliver], a[1:], [sliver]])
    for power in 1, 2:
        assert_tight(wasserstein(x, a, y, b, power=power), 0.02 * (sliver / n) ** (1 / power))


def test_one_dimension_is_sorted_at_any_size():
    generator = np.random.default_rng(0)
    mu, nu = (mf.Measure(generator.normal(size=n), generator.random(n)) for n in (30_000, 20_000))
    (x, a), (y, b) = arrays(mu), arrays(nu)
    assert_holds(mf.w1(mu, nu, method="exact"), wasserstein_distance(x[:, 0], y[:, 0], a, b), 1e-4)


@pytest.mark.filterwarnings("ignore:numItermax")
@pytest.mark.parametrize("cap", [10, 100])
def test_a_solver_that_stops_early_leaves_a_true_bracket_and_says_so(cap, monkeypatch):
    value, solve = exact(*clouds()), ot.emd
    monkeypatch.setattr(ot, "emd", lambda *a, **k: solve(*a, **k | {"numItermax": cap}))
    bracket = mf.w1(*clouds(), method="exact")
    assert_holds(bracket, value)
    assert not bracket.converged


def test_the_iteration_cap_is_out_of_reach(monkeypatch):
    caps, solve = [], ot.emd
    monkeypatch.setattr(ot, "emd", lambda *a, **k: caps.append(k["numItermax"]) or solve(*a, **k))
    mf.w1(*clouds(), method="exact")
    assert min(caps) > 10**9


@pytest.mark.parametrize(
    ("points", "weights", "message"),
    [
        ([[np.nan, 0], [1, 0]], [1, 1], "NaN"),
        (PAIR[0], [1.5, -0.5], "negative"),
        (PAIR[0], [0, 0], "zero"),
    ],
)
def test_invalid_input_is_an_error_or_nan_and_never_zero(points, weights, message):
    def distance(points, weights):
        return mf.w1(mf.Measure(points, weights), pair()[1])

    with pytest.raises(ValueError, match=message):
        distance(points, weights)
    with pytest.raises(ValueError, match=message):
        wasserstein(points, weights, PAIR[1], [1, 1])
    bracket = jax.jit(distance)(np.float32(points), np.float32(weights))
    assert np.isnan([bracket.lower, bracket.upper, bracket.value]).all() and not bracket.converged


@pytest.mark.parametrize("masses", [(1 + 2**-18, 1), (2, 1), (2, 2)])
def test_each_measure_is_normalised(masses):
    a, b = (np.full(2, mass / 2) for mass in masses)
    assert_tight(wasserstein(PAIR[0], a, PAIR[1], b), 3)
    assert_holds(mf.w1(mf.Measure(PAIR[0], a), mf.Measure(PAIR[1], b)), 3, 1e-6)


@pytest.mark.parametrize("exponent", [-600, -50, 600])
def test_scale_does_not_matter(exponent, x64):
    x, y = 2.0**exponent * CLOUDS.astype(np.float64)
    assert_holds(mf.w1(mf.Measure(x), mf.Measure(y)), 2.0**exponent * exact(*clouds()), 1e-12)


@pytest.mark.parametrize("gap", [0.0, 1.0], ids=["shared", "nearly shared"])
def test_a_far_atom_does_not_drown_the_rest(gap):
    mu = mf.Measure(np.vstack([CLOUDS[0], [[2.0**50, 0]]]))
    nu = mf.Measure(np.vstack([CLOUDS[1], [[2.0**50, gap]]]))
    assert_holds(mf.w1(mu, nu), (32 * exact(*clouds()) + gap) / 33, 1e-3)


def test_distances_subtract_first():
    assert_holds(mf.w1(mf.Measure([[8192.0, 8192]]), mf.Measure([[8193.0, 8192]])), 1, 1e-6)
    mu, _ = random_pair("normal", 40, 1, 64)
    bracket = mf.w1(mu, mf.Measure(mu.points[::-1], log_weights=mu.log_weights[::-1]))
    assert bracket.upper == 0 and bracket.converged


@pytest.mark.parametrize("filler", [np.nan, np.inf, 2.0**30])
def test_padding_is_dropped(filler):
    x, a = np.vstack([PAIR[0], [[filler, 0]]]), [1, 1, 0]
    assert_tight(wasserstein(x, a, PAIR[1], [1, 1]), 3)
    assert_holds(mf.w1(mf.Measure(x, a), pair()[1]), 3, 1e-6)
    line = mf.Measure([0.0] * 10 + [filler], [0.1] * 10 + [0])
    assert_holds(mf.w1(line, mf.Measure([1.0])), 1, 1e-6)


def test_the_callback_works_under_jit_and_vmap_in_both_precisions(dtype):
    pairs = [random_pair("normal", n, 5, 2, seed=n) for n in (3, 7)]
    brackets = jax.jit(jax.vmap(mf.w1))(*map(mf.stack, zip(*pairs, strict=True)))
    for k, (mu, nu) in enumerate(pairs):
        bracket = jax.tree.map(lambda field, k=k: np.asarray(field)[k], brackets)
        assert_holds(bracket, exact(mu, nu), 30 * jnp.finfo(dtype).eps + 1e-12)


@pytest.mark.parametrize("dim", [1, 3])
def test_derivatives_are_those_of_the_exact_distance(dim, x64):
    generator = np.random.default_rng(0)
    shapes = (6, dim), (6,), (5, dim), (5,)
    point, step = ([generator.normal(size=shape) for shape in shapes] for _ in range(2))

    def distance(x, log_a, y, log_b):
        return mf.w1(
            mf.Measure(x, log_weights=log_a).pad(8), mf.Measure(y, log_weights=log_b)
        ).value

    def reference(t):
        x, log_a, y, log_b = (p + t * s for p, s in zip(point, step, strict=True))
        return emd(x, np.exp(log_a), y, np.exp(log_b))

    gradient = jax.jit(jax.grad(distance, argnums=(0, 1, 2, 3)))(*point)
    rate = sum(np.sum(np.asarray(g) * s) for g, s in zip(gradient, step, strict=True))
    assert rate == pytest.approx((reference(1e-6) - reference(-1e-6)) / 2e-6, abs=1e-7)
