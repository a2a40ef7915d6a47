import json

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import probes, sampling
from measureformer._base import panels
from measureformer.probes._sample_complexity import _bootstrap
from measureformer.probes._scaling import fit_line

KEY = jax.random.key(0)


def identity(mu):
    return mu


def on_host(draw):
    """A sampler that compiles nothing."""

    def sampler(key, n):
        return mf.Measure(draw(np.random.default_rng(np.asarray(jax.random.key_data(key))), n))

    return sampler


def cube(dim):
    return on_host(lambda rng, n: rng.random((n, dim)))


def test_error_on_the_unit_interval_is_the_known_constant():
    rate = probes.sample_complexity(KEY, identity, cube(1), sizes=[64, 256, 1024], repeats=150)
    np.testing.assert_allclose(rate.y, 0.443 / np.sqrt(rate.x), rtol=0.12)
    assert rate.interval[0] < -0.5 < rate.interval[1]
    assert rate.interval[1] - rate.interval[0] < 0.1
    assert rate.warnings == ()


def test_a_gaussian_in_three_dimensions_shows_no_solver_or_reference_bias():
    normal = on_host(lambda rng, n: rng.normal(size=(n, 3)))
    rate = probes.sample_complexity(KEY, identity, normal, sizes=[64, 128, 256, 512])
    assert rate.exponent == pytest.approx(-0.31, abs=0.05)


def test_the_context_is_cheaper_to_sample_than_the_queries():
    layer = mf.Residual(mf.Attention.from_matrices(np.eye(5), np.eye(5)))
    fixed = cube(5)(KEY, 32)
    options = {"sizes": [32, 256], "repeats": 32}

    def of_context(mu):
        return layer(mu, fixed)

    context = probes.sample_complexity(KEY, of_context, cube(5), **options)
    pointwise = probes.sample_complexity(KEY, of_context, cube(5), metric="pointwise", **options)
    queries = probes.sample_complexity(KEY, lambda eta: layer(fixed, eta), cube(5), **options)
    assert pointwise.exponent == pytest.approx(-0.5, abs=0.1)
    assert queries.exponent == pytest.approx(-0.23, abs=0.05)
    assert np.all(context.y <= pointwise.y * (1 + 1e-6))
    np.testing.assert_allclose(context.y, pointwise.y, rtol=0.05)


def test_f_is_traced_once_for_each_size():
    traces = []

    def double(mu):
        traces.append(len(mu.points))
        return mu.map(lambda x: 2 * x)

    def double_in_numpy(mu):
        return mf.Measure(2 * np.asarray(mu.points))

    traced = probes.sample_complexity(KEY, double, cube(2), sizes=[8, 4, 8])
    direct = probes.sample_complexity(KEY, double_in_numpy, cube(2), sizes=[4, 8])
    assert traces == [4, 8]
    np.testing.assert_allclose(traced.y, direct.y)


def test_a_finite_population_is_reported_as_data():
    population = sampling.empirical(cube(3)(KEY, 200))
    rate = probes.sample_complexity(KEY, identity, population, sizes=[4, 128], repeats=4)
    (warning,) = rate.warnings
    assert "runs out: from N = 128" in warning
    assert json.loads(json.dumps(rate.to_dict(), allow_nan=False))["warnings"] == [warning]
    assert rate.plot(panels()[1][0]).get_xscale() == "log"


def test_a_constant_map_has_no_exponent():
    rate = probes.sample_complexity(KEY, lambda mu: mf.Measure([1.0]), cube(2), sizes=[4, 8])
    assert rate.to_dict()["exponent"] is None
    assert "The error is 0" in rate.warnings[0]


@pytest.mark.parametrize("repeats", [3, 8])
def test_the_interval_covers_the_true_slope(repeats):
    rng, sizes = np.random.default_rng(0), 2.0 ** np.arange(4, 8)
    covered = []
    for _ in range(200):
        errors = rng.gamma(6, size=(4, repeats)) / np.sqrt(sizes)[:, None]
        slope, _ = fit_line(np.log(sizes), np.log(errors.mean(axis=1)))
        low, high = _bootstrap(KEY, np.log(sizes), errors, slope)
        covered.append(low < -0.5 < high)
    assert 0.9 <= np.mean(covered) < 1


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sizes": [8, 8]}, ValueError, "two or more"),
        ({"sizes": 8}, ValueError, "two or more"),
        ({"sizes": [0, 8]}, ValueError, r"sizes\[0\]"),
        ({"repeats": 1}, ValueError, "at least 2"),
        ({"metric": "w3"}, ValueError, "metric"),
        ({"sampler": mf.Measure([0.0])}, TypeError, "sampling.empirical"),
        ({"sampler": lambda key, n: np.zeros((n, 2))}, TypeError, "the sampler returns"),
        ({"f": lambda mu: mu.points}, TypeError, "f returns"),
        ({"f": lambda mu: mu.map(lambda x: x / 0)}, ValueError, "NaN or an infinity"),
    ],
)
def test_bad_input_is_refused(change, error, message):
    arguments = {"f": identity, "sampler": cube(2), "sizes": [4, 8]} | change
    with pytest.raises(error, match=message):
        probes.sample_complexity(KEY, **arguments)
