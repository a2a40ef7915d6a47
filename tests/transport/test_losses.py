"""The Sinkhorn divergence and sliced W1. Most measures are padded to one shape, to compile once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from tests.transport.references import CLOUDS, PAIR, arrays, clouds, divergence, exact, random_pair

KEY = jax.random.key(0)


def padded(points, weights=None, filler=0.0):
    weights = np.ones(len(points)) if weights is None else weights
    extra = (0, 33 - len(points))
    points = np.pad(np.float32(points), (extra, (0, 0)), constant_values=filler)
    return points, np.pad(np.float32(weights), extra)


def loss(x, a, y, b, epsilon=None):
    return mf.sinkhorn(mf.Measure(x, a), mf.Measure(y, b), epsilon=epsilon, with_converged=True)


with_gradient = jax.jit(jax.value_and_grad(loss, argnums=(0, 1), has_aux=True))


def test_value_and_forward_derivative_agree_with_numpy(x64):
    generator = np.random.default_rng(0)
    mu, nu = random_pair("normal", 7, 5, 11)
    point = *arrays(mu), *arrays(nu), np.float64(0.5)
    step = tuple(p * generator.normal(size=p.shape) for p in point)

    def reference(t):
        return divergence(*(p + t * s for p, s in zip(point, step, strict=True)))

    value, rate = jax.jit(lambda p, s: jax.jvp(lambda *p: loss(*p)[0], p, s))(point, step)
    assert value == pytest.approx(reference(0), rel=1e-8)
    assert rate == pytest.approx((reference(1e-4) - reference(-1e-4)) / 2e-4, rel=1e-4)


def test_the_gradient_agrees_with_numpy_in_float32():
    (x, a), (y, b) = map(arrays, random_pair("normal", 20, 12, 2))
    dx = np.random.default_rng(1).normal(size=x.shape)
    (value, converged), (in_x, _) = with_gradient(*padded(x, a), *padded(y, b), 0.3)
    ends = [divergence(x + t * dx, a, y, b, 0.3) for t in (1e-4, -1e-4)]
    assert converged and value == pytest.approx(np.mean(ends), rel=1e-5)
    assert np.sum(np.asarray(in_x)[:20] * dx) == pytest.approx((ends[0] - ends[1]) / 2e-4, abs=1e-4)


@pytest.mark.parametrize("epsilon", [0.1, 0.5])
def test_a_measure_is_at_zero_from_itself(epsilon):
    (value, converged), gradients = with_gradient(*padded(CLOUDS[0]), *padded(CLOUDS[0]), epsilon)
    assert converged and 0 <= value < 1e-6
    assert all(np.abs(gradient).max() < 1e-5 for gradient in gradients)


def test_coincident_points_pull_with_no_force():
    x, y = np.array([[0, 0], [1, 0]]), np.array([[0, 0], [1, 1]])
    (value, _), (gradient, _) = with_gradient(*padded(x), *padded(y), 0.05)
    assert value == pytest.approx(0.5, abs=1e-4)
    np.testing.assert_allclose(gradient[:2], [[0, 0], [0, -0.5]], atol=1e-4)


@pytest.mark.parametrize("epsilon", [0.05, 0.1])
def test_differentiating_does_not_change_the_value(epsilon):
    problem = *padded(PAIR[0]), *padded(PAIR[1]), epsilon
    (value, _), (gradient, _) = with_gradient(*problem)
    assert value == pytest.approx(float(loss(*problem)[0]), rel=1e-6)
    assert value == pytest.approx(divergence(PAIR[0], np.ones(2), PAIR[1], np.ones(2), epsilon))
    np.testing.assert_allclose(np.sum(gradient, axis=0), [0, -1], atol=1e-2)


def test_the_default_epsilon_is_weighted_and_padding_changes_nothing():
    x, y = CLOUDS.astype(np.float64)
    epsilon = 0.05 * np.linalg.norm(x[:, None] - y[None], axis=2).std()
    (expected, _), _ = with_gradient(*padded(x), *padded(y), float(epsilon))
    for filler in 0.0, 1000.0, np.nan:
        (value, converged), gradients = with_gradient(*padded(x, filler=filler), *padded(y))
        assert converged and value == pytest.approx(float(expected), rel=1e-5)
        assert all(np.isfinite(g).all() and not np.asarray(g)[32].any() for g in gradients)


@pytest.mark.parametrize("scale", [0.0, 2.0**-80, 1.0, 2.0**70])
def test_the_default_epsilon_survives_constant_costs_at_any_scale(scale):
    (value, _), (gradient, _) = with_gradient(*padded([[0, 0]]), *padded([[3 * scale, 4 * scale]]))
    assert value == pytest.approx(5 * scale, rel=1e-5, abs=0)
    np.testing.assert_allclose(gradient[0], np.sign(scale) * np.array([-0.6, -0.8]), rtol=1e-3)


def test_failing_to_converge_is_reported():
    (value, converged), _ = with_gradient(*padded(CLOUDS[0]), *padded(CLOUDS[1]), 1e-5)
    assert not converged and value == pytest.approx(exact(*clouds()), rel=1e-2)
    ends, rare = [[0, 0], [4096, 0]], [0.5 + 2**-12, 0.5 - 2**-12]
    (value, converged), _ = with_gradient(*padded(ends), *padded(ends, rare), 0.01)
    assert converged == (abs(value - 1) < 0.01)


def test_epsilon_must_be_positive():
    with pytest.raises(ValueError, match="epsilon"):
        mf.sinkhorn(*clouds(), epsilon=0)
    assert np.isnan(with_gradient(*padded(PAIR[0]), *padded(PAIR[1]), -1.0)[0][0])


def test_second_derivatives_are_refused():
    mu, nu = clouds()
    with pytest.raises(TypeError, match="first derivatives only"):
        jax.eval_shape(jax.hessian(lambda x: mf.sinkhorn(mu.replace(points=x), nu)), mu.points)


def test_a_batched_gradient_holds_no_array_of_all_differences():
    batch = mf.stack([mf.Measure(np.zeros((4096, 64), jnp.bfloat16))] * 2)
    lowered = jax.jit(jax.vmap(jax.value_and_grad(mf.sinkhorn))).lower(batch, batch)
    shapes = re.findall(r"tensor<([\dx]+)x\w", lowered.as_text())
    assert max(np.prod(list(map(int, shape.split("x")))) for shape in shapes) <= 2 * 4096**2
    assert lowered.out_info[0].dtype == np.float32


def test_sliced_w1_of_a_translation_is_its_mean_shadow():
    value = mf.sliced_w1(KEY, *map(mf.Measure, PAIR), directions=4096)
    assert value == pytest.approx(3 * 2 / np.pi, rel=0.03)


def test_sliced_w1_is_a_lower_bound_that_depends_on_the_key():
    for seed in range(5):
        mu, nu = random_pair("heavy", 20, 30, 3, seed)
        values = {float(mf.sliced_w1(jax.random.key(k), mu, nu)) for k in range(2)}
        assert len(values) == 2 and 0 < min(values) <= max(values) <= exact(mu, nu)


@pytest.mark.parametrize("rubbish", [np.nan, np.inf])
def test_sliced_w1_refuses_a_point_that_is_not_finite(rubbish):
    mu, nu = random_pair("heavy", 20, 30, 3)
    points = np.array(mu.points)
    points[3, 0] = rubbish
    with pytest.raises(ValueError, match="NaN or infinite"):
        mf.sliced_w1(KEY, mu.replace(points=jnp.asarray(points)), nu)


def test_sliced_w1_is_w1_on_a_line_and_ignores_padding():
    mu, nu = random_pair("normal", 11, 1, 1)
    assert mf.sliced_w1(KEY, mu, nu) == pytest.approx(exact(mu, nu), rel=1e-5)
    mu = mf.Measure([0.0] * 10 + [2.0**30], [0.1] * 10 + [0])
    value, gradient = jax.value_and_grad(mf.sliced_w1, 1)(KEY, mu, mf.Measure([1.0]))
    assert value == pytest.approx(1, rel=1e-5)
    np.testing.assert_allclose(gradient.points[:, 0], [-0.1] * 10 + [0], rtol=1e-4)
