import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import sampling


@given(st.integers(0, 2**31), st.floats(0.1, 3.0), st.sampled_from([1.0, 1e30]))
def test_atoms_move_along_their_rays_into_the_ball(seed, radius, scale):
    rng = np.random.default_rng(seed)
    points = scale * rng.normal(size=(8, 3))
    mu = mf.Measure(points, rng.random(8), positions=np.arange(8))
    result = sampling.truncate(mu, radius)
    expected = points * np.minimum(1, radius / np.linalg.norm(points, axis=1, keepdims=True))
    np.testing.assert_allclose(result.points, expected, rtol=1e-5)
    np.testing.assert_array_equal(result.log_weights, mu.log_weights)
    np.testing.assert_array_equal(result.positions, mu.positions)


def test_gradient_is_finite_at_the_origin():
    def total(points):
        return sampling.truncate(mf.Measure(points), 1.0).points.sum()

    gradient = jax.jit(jax.grad(total))(np.array([[0.0, 0.0], [2.0, 0.0]]))
    np.testing.assert_allclose(gradient, [[1, 1], [0, 0.5]], atol=1e-6)


def test_a_negative_radius_is_refused():
    with pytest.raises(ValueError, match="radius"):
        sampling.truncate(mf.Measure([1.0]), -1.0)


@pytest.mark.parametrize("scale", [2.0**-120, 2.0**125])
def test_atoms_at_the_edges_of_the_float_range_are_projected(scale):
    mu = sampling.truncate(mf.Measure([[3 * scale, 4 * scale]]), 2.0**-122)
    np.testing.assert_allclose(mu.points, 2.0**-122 * np.array([[0.6, 0.8]]), rtol=1e-6)
