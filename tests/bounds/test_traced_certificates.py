"""The tight certificates under jit, vmap and grad."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds
from measureformer.bounds._arrays import least
from tests.bounds import models
from tests.bounds.test_certificates import llama

pytestmark = pytest.mark.full_xla


def paper(rng):
    return mf.Transformer(mf.Residual(models.attention(rng, heads=2)), models.mlp(rng))


def local(model, mu, margin):
    return bounds.log_local_lipschitz(model, mu, margin=margin)


def distance(model, mu, margin):
    return bounds.output_distance(model, mu, margin=margin, freeze=[1])


def safe_margin(model, mu, _):
    return bounds.certified_margin(mf.Transformer(model, mf.Pool()), mu)


@pytest.mark.parametrize(
    ("bound", "draw"),
    [
        pytest.param(local, paper, marks=pytest.mark.slow),
        (distance, lambda rng: llama(rng, 1.0)),
        pytest.param(safe_margin, paper, marks=pytest.mark.slow),
    ],
)
def test_a_traced_bound_and_its_gradient_are_the_eager_ones(bound, draw):
    rng = np.random.default_rng(0)
    model, mu, margin = draw(rng), models.cloud(rng, 4, uniform=True).pad(5), 3e-3
    value, gradient = jax.jit(jax.value_and_grad(bound, (0, 2)))(model, mu, margin)
    assert isinstance(bound(model, mu, margin), float)
    assert value == pytest.approx(bound(model, mu, margin), rel=1e-5)

    direction = jax.tree.map(
        lambda x: np.asarray(x) * rng.normal(size=np.shape(x)), (model, margin)
    )
    ends = [
        jax.tree.map(lambda x, d, h=h: x + h * d, (model, margin), direction) for h in (1e-3, -1e-3)
    ]
    above, below = (bound(moved, mu, other) for moved, other in ends)
    slope = sum(jax.tree.leaves(jax.tree.map(jnp.vdot, gradient, direction)))
    assert slope == pytest.approx((above - below) / 2e-3, rel=0.01)


def test_a_sweep_in_float32_is_a_little_above_float64_and_bad_values_give_no_bound():
    with jax.enable_x64(False):
        rng = np.random.default_rng(0)
        grid, mu = [paper(rng) for _ in range(4)], models.cloud(rng, 4, uniform=True)
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves).at[3].set(jnp.nan), *grid)
        margins = jnp.array([1e-3, 0.0, -1.0, 1e-3])
        for bound in local, distance:
            found = jax.jit(jax.vmap(bound, (0, None, 0)))(stacked, mu, margins)
            assert found.dtype == "float32" and (found[2:] == np.inf).all()
            for k in 0, 1:
                exact = bound(grid[k], mu, float(margins[k]))
                assert exact <= found[k] <= exact + 0.01 * abs(exact)


def test_a_margin_with_no_bound_spoils_no_gradient_and_a_bad_value_gives_no_bound():
    mu, zeros = mf.Measure([[1.0], [2.0]]), jnp.zeros((1, 2))
    assert not jax.jit(jax.grad(lambda w: safe_margin(mf.Linear(w), mu, 0)))(zeros).any()

    @jax.jit
    def first(margin, bias):
        model = mf.Norm(jnp.ones(1), bias, eps=1.0, rms=True)
        return jax.value_and_grad(lambda e: distance(model, mu, [e, 1e4 * e])[0])(margin)

    assert first(1e-3, jnp.zeros(1))[1] == pytest.approx(0.5 * 2**-1.5, rel=0.02)
    assert first(1e-3, jnp.full(1, jnp.nan))[0] == first(-1.0, jnp.zeros(1))[0] == np.inf


def test_a_second_derivative_is_refused():
    for bound in bounds.log_lipschitz, lambda f, radius: distance(f, mf.Measure([0, 1]), radius):
        with pytest.raises(TypeError, match="first derivatives only"):
            jax.hessian(lambda w, bound=bound: bound(mf.Linear(w), radius=1.0))(jnp.ones((1, 2)))


def test_a_method_that_overflows_does_not_spoil_the_gradient():
    def bound(x):
        return least([lambda x: jnp.exp(1e3 * x) - jnp.exp(2e3 * x), lambda x: x**2], x)

    assert jax.value_and_grad(bound)(3.0) == (9, 6) == jax.jvp(bound, (3.0,), (1.0,))
