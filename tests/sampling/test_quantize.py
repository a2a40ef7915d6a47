import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

import measureformer as mf
from measureformer import sampling

KEY = jax.random.key(0)
RNG = np.random.default_rng(0)
POINTS, WEIGHTS = RNG.normal(size=(12, 2)), RNG.dirichlet(np.ones(12))


def atoms(mu):
    return np.asarray(mu.points, float), np.exp(np.asarray(mu.log_weights, float))


@given(
    points=arrays(float, (12, 2), elements=st.integers(-3, 3)),
    weights=arrays(float, 12, elements=st.sampled_from([0, 1, 7])).filter(np.any),
    kept=st.integers(0, 11),
)
def test_mass_mean_and_kept_atoms_are_preserved(points, weights, kept):
    mu = mf.Measure(points, weights, positions=np.arange(12))
    nu = sampling.quantize(KEY, mu, 4, keep=[kept])
    (x, a), (y, b) = atoms(mu), atoms(nu)
    assert y.shape == (4, 2)
    assert nu.positions is None
    assert b.sum() == pytest.approx(1, abs=1e-6)
    np.testing.assert_allclose(b @ y, a @ x, atol=1e-5)
    assert b[0] == a[kept]
    assert a[kept] == 0 or (y[0] == x[kept]).all()


@pytest.mark.parametrize(("n", "dim", "size"), [(300, 20, 8), (4200, 2, 256)])
def test_atoms_are_the_means_of_their_cells_and_as_good_as_scikit_learns(n, dim, size):
    from sklearn.cluster import KMeans

    rng = np.random.default_rng(1)
    x, a = rng.normal(size=(n, dim)), rng.dirichlet(np.ones(n))
    y, b = atoms(sampling.quantize(KEY, mf.Measure(x, a), size))
    squares = ((x[:, None] - y[None]) ** 2).sum(axis=2)
    members = a[:, None] * np.eye(size)[squares.argmin(axis=1)]
    np.testing.assert_allclose(members.sum(axis=0), b, rtol=1e-4)
    np.testing.assert_allclose(members.T @ x / b[:, None], y, atol=1e-4)
    reference = KMeans(size, n_init=1, random_state=0).fit(x, sample_weight=a).inertia_
    assert a @ squares.min(axis=1) < 1.05 * reference


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (2.0**-80, 0), (2.0**70, 0), (1, 2.0**14)])
def test_few_distinct_atoms_are_found_exactly_at_any_scale(scale, offset):
    centres = np.array([[0.0, 0], [1, 0], [2, 5]]) * scale + offset
    points = np.repeat(centres, [6, 4, 2], axis=0)
    points[-1], log_weights = 1e30, np.r_[np.zeros(10), -200, -np.inf]
    nu = sampling.quantize(KEY, mf.Measure(points, log_weights=log_weights), 4)
    order = np.argsort(-np.asarray(nu.log_weights))
    np.testing.assert_allclose(np.asarray(nu.points)[order[:3]], centres, rtol=1e-6)
    expected = [np.log(0.6), np.log(0.4), -200 - np.log(10), -np.inf]
    np.testing.assert_allclose(np.asarray(nu.log_weights)[order], expected, rtol=1e-6)


def test_features_decide_the_cells():
    groups = np.arange(12) % 4
    y, b = atoms(sampling.quantize(KEY, mf.Measure(POINTS), 4, features=np.c_[groups, groups]))
    expected = POINTS.reshape(3, 4, 2).mean(axis=0)
    np.testing.assert_allclose(np.sort(y, axis=0), np.sort(expected, axis=0), atol=1e-6)
    np.testing.assert_allclose(b, 0.25, rtol=1e-6)


def test_a_small_measure_comes_back_as_it_is():
    mu = mf.Measure(POINTS, WEIGHTS)
    np.testing.assert_array_equal(sampling.quantize(KEY, mu, 99).points, mu.points)


def test_jit_vmap_and_the_gradient_of_the_mean(x64):
    weights = np.where(np.arange(12) < 3, WEIGHTS, 0)

    def mean(points, keep):
        nu = sampling.quantize(KEY, mf.Measure(points, weights), 5, keep=keep)
        return nu.expect(jnp.sum)

    gradients = jax.jit(jax.vmap(jax.grad(mean)))(np.stack([POINTS, -POINTS]), np.array([0, 11]))
    expected = np.broadcast_to((weights / weights.sum())[:, None], (2, 12, 2))
    np.testing.assert_allclose(gradients, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (0, {}, "positive integer"),
        (2, {"keep": [0, 1]}, "raise size"),
        (4, {"keep": [12]}, "from 0 to 11"),
        (4, {"keep": [11, -1]}, "distinct"),
        (4, {"keep": [0.5]}, "indices"),
        (4, {"features": np.ones(3)}, "one row for each"),
        (4, {"features": np.full(12, np.nan)}, "finite"),
    ],
)
def test_bad_arguments(size, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sampling.quantize(KEY, mf.Measure(POINTS), size, **options)


@pytest.mark.parametrize("centre", [200.0, -3e38, 1e-35])
def test_the_mean_of_many_atoms_does_not_drift(centre):
    atom = sampling.quantize(KEY, mf.Measure(np.full(10**6, centre, "f4")), 1)
    assert atom.points[0, 0] == pytest.approx(centre, rel=1e-6, abs=0)
    assert atom.weights[0] == pytest.approx(1, abs=1e-5)


@pytest.mark.parametrize("dim", [16, 17, 64])
@given(seed=st.integers(0, 2**32), gap=st.sampled_from([1e3, 1e5]), exponent=st.integers(-100, 100))
def test_close_clusters_are_told_apart_beside_far_ones(dim, seed, gap, exponent):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(4, dim)) + gap * np.array([[0], [0], [1], [1]])
    centres = (2.0**exponent * centres).astype("f4")
    y, b = atoms(sampling.quantize(KEY, mf.Measure(np.repeat(centres, [1, 2, 3, 4], axis=0)), 4))
    np.testing.assert_array_equal(y[np.argsort(b)], centres)
    np.testing.assert_allclose(np.sort(b), [0.1, 0.2, 0.3, 0.4], rtol=1e-6)
