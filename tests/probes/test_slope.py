"""The traceable search, and what the other probes say when JAX traces them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import probes, sampling

KEY = jax.random.key(0)


@pytest.mark.parametrize("metric", ["w1", "w2"])
def test_value_and_gradient_match_the_dense_jacobian(x64, metric):
    """On a line both constants are plain functions of the Jacobian, which JAX differentiates."""
    rng = np.random.default_rng(0)
    layer = mf.Residual(mf.Attention.from_matrices([[-0.8]], [[1.3]]))
    mu = mf.Measure(rng.normal(size=30), rng.dirichlet(np.full(30, 3.0)))

    def dense(layer, mu):
        jacobian = jax.jacfwd(lambda x: layer(mu.replace(points=x)).points)(mu.points)[:, 0, :, 0]
        w = mu.weights
        if metric == "w1":
            return jnp.max(w @ jnp.abs(jacobian) / w)
        return jnp.linalg.norm(jnp.sqrt(w[:, None] / w[None]) * jacobian, 2)

    def searched(layer, mu):
        return probes.slope(KEY, layer, mu, metric=metric)

    found, expected = (jax.jit(jax.value_and_grad(g, (0, 1)))(layer, mu) for g in (searched, dense))
    for ours, theirs in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("metric", ["w1", "w2"])
def test_a_closure_under_vmap_and_grad_has_the_gradient_of_a_spectral_norm(metric):
    matrices = np.random.default_rng(0).normal(size=(3, 4, 4)).astype("f4")
    batch = mf.stack([mf.Measure(np.ones((n, 4))) for n in (1, 2, 3)])

    def norm(key, matrix, mu):
        return probes.slope(key, lambda mu: mu.map(lambda x: matrix @ x), mu, metric=metric)

    keys = jax.random.split(KEY, 3)
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(norm, 1)))(keys, matrices, batch)
    u, s, vt = np.linalg.svd(matrices)
    np.testing.assert_allclose(values, s[:, 0], rtol=1e-5)
    np.testing.assert_allclose(gradients, u[:, :, :1] * vt[:, :1], atol=5e-3)


def test_it_is_the_derivative_that_lipschitz_confirms():
    gains = np.linspace(1, 2, 40, dtype="f4")[:, None]
    mu = mf.Measure(np.ones((40, 2)))

    def f(mu):
        return mu.replace(points=gains * mu.points)

    options = {"freeze": [39], "tries": 4}
    witness = probes.lipschitz(KEY, f, mu, **options)
    assert witness.screened and witness.derivative == pytest.approx(gains[38, 0])
    assert probes.slope(KEY, f, mu, **options) == pytest.approx(witness.derivative)


def test_faults_are_named_or_come_back_as_nan():
    mu = mf.Measure([0.0])
    assert np.isnan(probes.slope(KEY, lambda mu: mu.map(jnp.sqrt), mu))
    with pytest.raises(ValueError, match="choose from"):
        probes.slope(KEY, lambda mu: mu, mu, metric="winf")
    with pytest.raises(TypeError, match="able to trace"):
        probes.slope(KEY, lambda mu: mf.Measure(np.sin(mu.points)), mu)


ON_THE_HOST = {
    "lipschitz": lambda f, mu: probes.lipschitz(KEY, f, mu),
    "attack": lambda f, mu: probes.attack(KEY, f, mu, margin=1),
    "flip": lambda f, mu: probes.flip(KEY, f, mu),
    "sensitivity": lambda f, mu: probes.sensitivity(KEY, f, mu),
    "holder": lambda f, mu: probes.holder(KEY, f, dim=1, beta=1.0),
    "modulus": lambda f, mu: probes.modulus(f, [(mu, mu)] * 2),
    "tails": probes.tails,
    "sample_complexity": lambda f, mu: probes.sample_complexity(
        KEY, f, sampling.cube(1), sizes=[2, 4]
    ),
    "compression": lambda f, mu: probes.compression(KEY, f, mu),
}


@pytest.mark.parametrize("name", ON_THE_HOST)
@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap])
def test_a_probe_on_the_host_says_so(name, transform):
    mu, way_out = mf.Measure([1.0]), "probes.slope" if name == "lipschitz" else "outside jit"
    with pytest.raises(TypeError, match=f"probes.{name} .* on the host.*{way_out}"):
        transform(lambda gain: ON_THE_HOST[name](mf.Linear(gain.reshape(1, 1)), mu))(np.ones(1))


def test_a_tracer_in_a_closure_or_in_the_data_is_seen():
    mu = mf.Measure([1.0])
    with pytest.raises(TypeError, match=r"probes\.slope"):
        jax.grad(lambda a: probes.lipschitz(KEY, lambda mu: mu.map(lambda x: a * x), mu))(1.0)
    with pytest.raises(TypeError, match="on the host"):
        jax.grad(lambda x: probes.shift(x, {"other": x}))(np.ones(2))
    with pytest.raises(TypeError, match="on the host"):
        jax.jit(lambda ids: probes.position_sensitivity(print, ids))(np.arange(2))
