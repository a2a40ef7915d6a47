"""What must hold of every layer because it acts on measures, not on arrays."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import sampling, stable

KEY = jax.random.key(0)
N, D = 6, 4
call = jax.jit(lambda layer, *measures: layer(*measures))


@functools.cache
def layers():
    attention = mf.Attention.init(KEY, dim=D, heads=2, bias=True)
    bias = mf.RelativeBias.init(KEY, heads=2, reach=2, scale=50.0)
    mlp, norm = mf.MLP.init(KEY, dim=D), mf.Norm.init(KEY, dim=D)
    gated = mf.MLP.init(KEY, dim=D, gated=True, activation="silu")
    grouped = mf.Attention.init(KEY, dim=D, heads=2, groups=1, causal=True, encoding=mf.Rotary())
    return {
        "paper": mf.Transformer.init(KEY, dim=D, depth=2, heads=2),
        "llama": mf.Transformer(mf.Residual(norm.replace(rms=True), grouped), mf.Residual(gated)),
        "windowed": attention.replace(window=3, encoding=bias, backend="tiled"),
        "pooled": mf.Sum(mf.Transformer(attention, mf.Pool()), mf.Pool("first"), mf.Pool("last")),
        "stable": mf.Transformer(
            stable.Capped(stable.GaussianAttention.init(KEY, dim=D, step=2.0, causal=True), 2.0),
            stable.Centre(0.5),
            mf.Residual(
                stable.Potentials.init(KEY, dim=D, out_dim=4 * D, anchors=3),
                stable.MaxMin(D, 2, 2, temperature=0.3),
            ),
        ),
        "cross": mf.Cross(mf.Sum(attention, mlp), norm, attention, mf.Linear.init(KEY, dim=D)),
    }


@pytest.fixture(params=["paper", "llama", "windowed", "pooled", "stable", "cross"])
def layer(request):
    with jax.enable_x64(False):
        return layers()[request.param]


def cloud(seed, n=N):
    rng = np.random.default_rng(seed)
    return mf.Measure(rng.normal(size=(n, D)), rng.dirichlet(np.ones(n)), positions=np.arange(n))


def assert_close(actual, expected):
    tolerance = 1e-11 if actual.dtype == jnp.float64 else 2e-4
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


@given(seed=st.integers(0, 1000), share=st.floats(0.01, 0.99))
def test_permuting_splitting_and_padding_change_nothing(layer, dtype, seed, share):
    mu = cloud(seed)
    rows = np.random.default_rng(seed).permutation([*range(N), 2, 0])
    weights = np.asarray(mu.weights)[rows]
    weights[rows == 2] *= [share, 1 - share]
    padding = np.flatnonzero(rows == 0)[0]
    points = np.asarray(mu.points)[rows]
    weights[padding], points[padding] = 0, np.nan
    image = call(layer, mf.Measure(points, weights, positions=rows))
    assert image.points.dtype == dtype
    expected = np.asarray(call(layer, mu).points)[rows]
    assert_close(np.asarray(image.points)[weights > 0], expected[weights > 0])


def test_vmap_over_a_padded_stack_equals_a_loop(layer):
    measures = [cloud(0, 3), cloud(1)]
    images = jax.jit(jax.vmap(layer))(mf.stack(measures))
    assert_close(images.points[0, :3], call(layer, measures[0]).points)
    assert_close(images.points[1], call(layer, measures[1]).points)


def test_both_modes_of_differentiation_match_differences(layer, x64):
    mu = cloud(0, 4).pad(N)
    rng = np.random.default_rng(0)
    inputs = jax.tree.map(lambda x: np.asarray(x, float), (layer, mu.points, mu.log_weights))
    tangent = jax.tree.map(lambda x: rng.normal(size=x.shape), inputs)

    @jax.jit
    def energy(inputs):
        layer, points, log_weights = inputs
        image = layer(mf.Measure(points, log_weights=log_weights, positions=mu.positions))
        return image.expect(lambda y: jnp.sin(y).sum())

    ahead, behind = (
        jax.tree.map(lambda x, t, h=h: x + h * t, inputs, tangent) for h in (1e-7, -1e-7)
    )
    expected = float(energy(ahead) - energy(behind)) / 2e-7
    assert jax.jvp(energy, (inputs,), (tangent,))[1] == pytest.approx(expected, rel=1e-5)
    gradient = jax.grad(energy)(inputs)
    assert sum(jax.tree.leaves(jax.tree.map(np.vdot, gradient, tangent))) == pytest.approx(
        expected, rel=1e-5
    )
    assert not np.asarray(gradient[1])[4:].any()


def test_composing_maps_equals_composing_operators(dtype):
    model = mf.Transformer.init(KEY, dim=D, depth=2, heads=2)
    mu, eta = cloud(0), cloud(1)
    middle = call(model[0], mu)
    assert_close(call(model, mu).points, call(model[1:], middle).points)
    assert_close(
        call(model, mu, eta).points, call(model[1], middle, call(model[0], mu, eta)).points
    )
    assert_close(call(model, mu, cloud(0)).points, call(model, mu).points)
    fixed_context = call(model[1], mu, call(model[0], mu, eta))
    assert_close(call(mf.Cross(*model), mu, eta).points, fixed_context.points)


def test_a_gaussian_maps_to_its_closed_form(x64):
    rng = np.random.default_rng(0)
    A, V = 0.3 * rng.normal(size=(2, 2, 2)), rng.normal(size=(2, 2, 2))
    mean, cov = np.array([0.5, -1.0]), np.array([[0.6, 0.2], [0.2, 0.4]])
    layer = mf.Residual(mf.Attention.from_matrices(A, V))
    image = call(layer, sampling.quadrature(mean, cov, order=24))
    points, weights = np.asarray(image.points), np.asarray(image.weights)
    M = np.eye(2) + sum(v @ cov @ a.T for a, v in zip(A, V, strict=True))
    assert_close(weights @ points, M @ mean + V.sum(axis=0) @ mean)
    assert_close(np.cov(points.T, aweights=weights, bias=True), M @ cov @ M.T)


def test_self_attention_costs_one_pass_and_one_trace():
    calls = []

    class Spy(mf.Layer):
        gain: jax.Array

        def at(self, mu, x, positions=None):
            calls.append(len(x))
            return self.gain * x

    for seed in range(2):
        spy = Spy(jnp.float32(seed))
        call(mf.Transformer(mf.Residual(spy, spy), mf.Transformer(spy)), cloud(seed))
    assert calls == [N] * 3


def test_a_model_trains_with_optax_as_it_is():
    model, mu = layers()["llama"], cloud(0)
    optimizer = optax.adamw(2e-2)

    def step(state, _):
        model, moments = state
        loss, gradient = jax.value_and_grad(lambda m: m(mu).expect(lambda y: y @ y))(model)
        updates, moments = optimizer.update(gradient, moments, model)
        return (optax.apply_updates(model, updates), moments), loss

    _, losses = jax.lax.scan(step, (model, optimizer.init(model)), length=100)
    assert losses[-1] < 0.02 * losses[0]
