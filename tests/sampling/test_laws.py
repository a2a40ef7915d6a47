import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import measureformer as mf
from measureformer import sampling

N = 4000


def draw(sampler):
    mu = sampler(jax.random.key(0), N)
    np.testing.assert_allclose(mu.weights, 1 / N, rtol=1e-5)
    return np.asarray(mu.points, float)


def follows(values, law):
    return stats.kstest(values, law.cdf).pvalue > 1e-3


@pytest.mark.parametrize("cov", [2.0, [1.0, 4.0, 0.25], [[2, 1, 0], [1, 2, -1], [0, -1, 3]]])
def test_gaussian_whitens_to_chi_square(cov):
    mean = np.array([1.0, -2.0, 0.5])
    matrix = np.array(cov) if np.ndim(cov) == 2 else np.eye(3) * cov
    x = draw(sampling.gaussian(mean, cov)) - mean
    assert follows(np.sum(x @ np.linalg.inv(matrix) * x, axis=1), stats.chi2(3))


def test_singular_gaussian_lies_on_its_subspace():
    x = draw(sampling.gaussian(np.zeros(3), np.outer([1, 2, 2], [1, 2, 2])))
    assert np.abs(np.cross(x, [1, 2, 2])).max() < 1e-4
    assert follows(x[:, 0], stats.norm())


def test_ball_sphere_and_cube_are_uniform():
    inside, surface = draw(sampling.ball(3, 2.0)), draw(sampling.sphere(3, 2.0))
    assert follows((np.linalg.norm(inside, axis=1) / 2) ** 3, stats.uniform())
    np.testing.assert_allclose(np.linalg.norm(surface, axis=1), 2, rtol=1e-6)
    assert follows(surface[:, 0], stats.uniform(-2, 4))  # Archimedes
    assert follows(draw(sampling.cube(3, -1, 2)).ravel(), stats.uniform(-1, 3))


def test_student_t_shares_one_scale_among_coordinates():
    x = draw(sampling.student_t(3, 2.5, scale=2.0))
    assert follows(np.sum(x**2, axis=1) / 12, stats.f(3, 2.5))


def test_mixture_picks_components_by_their_shares():
    x = draw(sampling.mixture([sampling.cube(3, 0, 1), sampling.cube(3, 1, 4)], [1, 3]))
    assert follows(x[:, 0], stats.uniform(0, 4))
    assert np.all((x[:, 0] < 1) == (x[:, 2] < 1))


def test_empirical_follows_weights_and_keeps_positions():
    mu = mf.Measure([9.0, 0.0, 1.0, 9.0], [0, 1, 3, 0], positions=[9, 0, 1, 9])
    sample = sampling.empirical(mu)(jax.random.key(0), N)
    np.testing.assert_array_equal(sample.points[:, 0], sample.positions)
    assert set(np.unique(sample.points)) == {0, 1}
    assert stats.binomtest(int(np.sum(sample.positions)), N, 0.75).pvalue > 1e-3


def test_gaussian_is_the_same_law_under_transformations(dtype):
    cov = np.array([[2.0, 1.0], [1.0, 2.0]])

    def points(key, cov):
        return sampling.gaussian(np.ones(2), cov)(key, 5).points

    keys = jax.random.split(jax.random.key(1), 2)
    batch = jax.jit(jax.vmap(points, (0, None)))(keys, jnp.asarray(cov))
    assert batch.dtype == dtype
    np.testing.assert_allclose(batch[1], points(keys[1], cov), atol=1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sampling.gaussian([0, 0], np.eye(3)), "shape"),
        (lambda: sampling.gaussian([0, 0], [[1, 1], [0, 1]]), "symmetric"),
        (lambda: sampling.gaussian([0, 0], [[1, 2], [2, 1]]), "semi-definite"),
        (lambda: sampling.gaussian(0, -1), "semi-definite"),
        (lambda: sampling.gaussian(np.nan, 1), "finite"),
        (lambda: sampling.ball(0), "dim"),
        (lambda: sampling.sphere(2, -1.0), "radius"),
        (lambda: sampling.cube(2, 1, 1), "low < high"),
        (lambda: sampling.student_t(2, 0), "df"),
        (lambda: sampling.mixture(sampling.cube(1)), "a list of samplers"),
        (lambda: sampling.mixture([mf.Measure([0.0])]), "mf.mix"),
        (lambda: sampling.mixture([sampling.cube(1)], [1, 2]), "one per sampler"),
        (lambda: sampling.cube(1)(jax.random.key(0), 0), "n must"),
        (lambda: draw(sampling.mixture([sampling.cube(3), sampling.cube(1)])), "one dimension"),
    ],
)
def test_bad_laws_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_size_that_is_no_number_is_named():
    with pytest.raises(TypeError, match="low must be one number"):
        sampling.cube(2, [0, 0], [1, 2])
    with pytest.raises(TypeError, match="radius must be one number"):
        sampling.ball(2, "1")


@pytest.mark.parametrize("size", [2**12, 2**12 + 2, 2**20])
def test_light_atoms_among_many_are_drawn_in_proportion(size):
    light = np.arange(size) % 2
    mu = mf.Measure(light, np.where(light, 1, 99))
    share = float(sampling.empirical(mu)(jax.random.key(0), 10**5).points.mean())
    assert share == pytest.approx(0.01, abs=0.0015)  # five standard errors


def test_a_cube_may_span_the_float_range():
    points = np.asarray(sampling.cube(1, -3e38, 3e38)(jax.random.key(0), 100).points)
    assert -3e38 <= points.min() < -2e38 and 2e38 < points.max() <= 3e38
