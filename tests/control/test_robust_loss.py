import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import control, training
from tests.control import reference


def risk(model, data):
    return data.risk(model)


def linear(w, batch):
    return jnp.mean(batch[0] @ w)


def test_linear_loss_gains_epsilon_times_the_norm(dtype):
    w, x = jnp.array([3.0, -4.0]), np.random.default_rng(0).normal(size=(5, 3, 2))
    robust = control.robust_loss(linear, epsilon=0.2)
    value, gradient = jax.jit(jax.value_and_grad(robust))(w, (x,))
    tolerance = 100 * np.finfo(dtype).eps
    np.testing.assert_allclose(value, np.mean(x @ np.asarray(w)) + 0.2 * 5, rtol=tolerance)
    np.testing.assert_allclose(gradient, x.mean(axis=(0, 1)) + 0.2 * w / 5, rtol=tolerance)


def test_light_tokens_move_as_far_as_heavy_ones_and_padding_stays():
    mu = mf.Measure([0.0, 1.0, 2.0], [100, 1, 0])
    moved = control.perturb(lambda _, nu: nu.expect(jnp.sum), None, mu, epsilon=0.5)
    np.testing.assert_allclose(moved.points.ravel(), [0.5, 1.5, 2.0], rtol=1e-5)


attack = jax.jit(functools.partial(control.perturb, risk, box=1.0))


@given(st.integers(0, 1000), st.floats(0.015625, 1))
def test_ascent_keeps_to_the_ball_and_the_box_and_raises_the_loss(seed, epsilon):
    rng = np.random.default_rng(seed)
    (x, y), weights = reference.task(rng, 6, 3, 2), rng.dirichlet(np.ones(6))
    data = control.Ensemble(x, y, weights)
    moved = attack(mf.Transformer(), data, epsilon=epsilon)
    shifts = np.asarray(moved.inputs.points) - x
    assert np.sqrt(weights @ np.sum(shifts**2, axis=2).mean(axis=1)) <= epsilon + 1e-6
    assert np.abs(moved.inputs.points).max() <= 1 + 1e-6
    assert moved.risk() > data.risk()
    np.testing.assert_array_equal(moved.targets.points, data.targets.points)


@pytest.mark.parametrize(("slope", "shift"), [(0.0, 0.0), (1e-30, 0.5), (1e30, 0.5)])
def test_extreme_gradients_give_no_nan(slope, shift):
    run = jax.jit(functools.partial(control.perturb, linear, epsilon=0.5))
    np.testing.assert_allclose(run(jnp.array([slope]), (jnp.zeros((3, 1)),))[0], shift, rtol=1e-6)


def test_a_token_with_no_gradient_does_not_spoil_the_others():
    def length(_, x):
        return jnp.linalg.norm(x, axis=1).mean()

    moved = control.perturb(length, None, np.float32([[0], [1]]), epsilon=0.5)
    np.testing.assert_allclose(moved, [[0], [1 + 0.5 * 2**0.5]], rtol=1e-6)


def test_batches_keep_their_form():
    x, labels = jnp.zeros((2, 1), jnp.bfloat16), jnp.arange(2)
    named = collections.namedtuple("Batch", "x labels")(x, labels)
    for batch, first in [(named, 0), ([x, labels], 0), ({"inputs": x, "y": labels}, "inputs")]:
        moved = control.perturb(lambda _, b, k=first: b[k].sum(), None, batch, epsilon=0.5)
        assert jax.tree.structure(moved) == jax.tree.structure(batch)
        assert moved[first].dtype == x.dtype
        assert moved[first].ravel().tolist() == [0.5, 0.5]


def test_training_reaches_the_known_robust_minimizer():
    # With x = y = 1, the robust loss (|w - 1| + ε|w|)² is least at w = 0 once ε > 1.
    def loss(w, batch):
        return jnp.mean((w * batch[0] - batch[1]) ** 2)

    fitted = training.fit(
        jax.random.key(0),
        0.8,
        control.robust_loss(loss, epsilon=2.0),
        lambda key, step: (np.ones((4, 1)), 1.0),
        optimizer=optax.sgd(optax.linear_schedule(0.02, 0.0, 200)),
        steps=200,
    )
    assert fitted.model == pytest.approx(0, abs=0.02)


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="epsilon must be"):
        control.robust_loss(linear, epsilon=-0.1)
    with pytest.raises(TypeError, match="perturb their embeddings"):
        control.perturb(linear, None, (jnp.zeros((2, 3), int),), epsilon=0.1)
    with pytest.raises(ValueError, match="add an axis"):
        control.perturb(linear, None, (jnp.zeros(3),), epsilon=0.1)
