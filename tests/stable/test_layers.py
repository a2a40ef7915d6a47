"""Each layer against its formula in NumPy float64, and at the edges of the float range."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import logsumexp

import measureformer as mf
from measureformer import stable
from measureformer.stable._numbers import spectral_bound

KEY = jax.random.key(0)
call = jax.jit(lambda layer, *measures: layer(*measures).points)


def wide(array):
    return np.asarray(array, float)


def attention(rng, *, tied, causal=False, bandwidth=1.0):
    shared = rng.normal(size=(3, 2, 2)), [0.7, -0.4], np.log([bandwidth, 2 * bandwidth])
    untied = rng.normal(size=(2, 2, 2)), rng.normal(size=(2, 2, 5)), rng.normal(size=(2, 2))
    return stable.GaussianAttention(*shared, *(() if tied else untied), causal=causal)


def pulled(layer, mu, queries):
    x, y, key = wide(queries.points), wide(mu.points), wide(layer.key)
    if layer.query is None:
        gaps = np.einsum("mnd,dhe->mnhe", x[:, None] - y[None], key)
    else:
        q = np.einsum("md,dhe->mhe", x, wide(layer.query)) + wide(layer.bias)
        gaps = q[:, None] - np.einsum("nd,dhe->nhe", y, key)[None]
    kernel = np.exp(-np.sum((gaps / np.exp(wide(layer.log_bandwidths))[:, None]) ** 2, -1) / 2)
    if layer.causal:
        kernel *= (np.asarray(queries.positions)[:, None] >= np.asarray(mu.positions))[..., None]
    sums = np.einsum("n,mnh,mnhe,h->mhe", wide(mu.weights), kernel, gaps, wide(layer.steps))
    if layer.out is None:
        return x - np.einsum("mhe,dhe->md", sums, key)
    return np.einsum("mhe,hed->md", sums, wide(layer.out))


def logits(potentials, head, mu):
    tau, theta = potentials.temperature, head.temperature
    gaps = wide(mu.points)[:, None] - wide(potentials.anchors)
    cones = np.sqrt(np.sum(gaps**2, axis=-1) + (tau / 10) ** 2)
    offsets = np.clip(wide(potentials.offsets), -35 * tau, 35 * tau)
    values = -tau * logsumexp(-(cones[:, :, None] + offsets) / tau, axis=1)
    pooled = (wide(mu.weights) @ values + wide(potentials.bias)).reshape(
        head.classes, -1, head.minima
    )
    return theta * logsumexp(-logsumexp(-pooled / theta, axis=2), axis=1)


@pytest.mark.parametrize(("tied", "causal", "n"), [(True, True, 1200), (False, False, 7)])
def test_gaussian_attention_is_its_formula(tied, causal, n, dtype):
    rng = np.random.default_rng(0)
    layer = attention(rng, tied=tied, causal=causal)
    mu = mf.Measure(rng.normal(size=(n, 3)), rng.random(n), positions=rng.integers(-3, 9, n))
    queries = mf.Measure(
        rng.normal(size=(n // 4, 3 if tied else 2)), positions=np.arange(n // 4) % 14 - 5
    )
    found, tolerance = call(layer, mu, queries), 30 * np.finfo(dtype).eps
    assert found.dtype == dtype
    np.testing.assert_allclose(found, pulled(layer, mu, queries), atol=tolerance, rtol=tolerance)


@given(power=st.integers(-30, 25), far=st.integers(0, 9), seed=st.integers(0, 99))
def test_far_tokens_and_any_unit_cost_attention_no_digits(power, far, seed):
    """Expanding the square would be off by e^(10^(2 far - 7)) at the far token."""
    rng, unit = np.random.default_rng(seed), 10.0**power
    layer, points = attention(rng, tied=True, bandwidth=unit), rng.normal(size=(2, 6, 3))
    points[:, 0] *= 10.0**far
    measures = [mf.Measure(unit * cloud, rng.random(6)) for cloud in points]
    found = jax.jit(jax.vmap(call, (None, 0)))(layer, mf.stack(measures))
    for image, mu in zip(found, measures, strict=True):
        sizes = unit + np.abs(wide(mu.points)).max(axis=1, keepdims=True)
        np.testing.assert_allclose(image / sizes, pulled(layer, mu, mu) / sizes, atol=2e-5)


@pytest.mark.parametrize("unit", [1e-28, 1.0, 1e25])
@given(far=st.integers(0, 12), spread=st.sampled_from([1.0, 100.0]), seed=st.integers(0, 99))
def test_the_read_out_is_its_formula_in_any_unit(unit, far, spread, seed):
    rng = np.random.default_rng(seed)
    weights = rng.normal(size=(5, 2)), 0.1 * spread * rng.normal(size=(5, 12)), rng.normal(size=12)
    potentials = stable.Potentials(*(unit * array for array in weights), 0.1 * unit)
    head, points = stable.MaxMin(2, 3, 2, 0.05 * unit), rng.normal(size=(4, 2))
    points[0] *= 10.0**far
    mu = mf.Measure(unit * points, [10.0**-far, 1, 2, 3])
    found = call(mf.Transformer(potentials, head), mu)
    np.testing.assert_allclose(found[0] / unit, logits(potentials, head, mu) / unit, atol=1e-5)
    assert (found == found[:1]).all()


def test_the_gradient_of_attention_takes_memory_linear_in_n():
    layer, n = stable.GaussianAttention.init(KEY, dim=4, heads=2), 2**17
    gradient = jax.jit(jax.grad(lambda layer, x: layer(mf.Measure(x)).points.var(), (0, 1)))
    compiled = gradient.lower(layer, jax.ShapeDtypeStruct((n, 4), "float32")).compile()
    tiles = 2**26 if jax.default_backend() == "cpu" else 2**32
    # All the scores would take 262,144 floats a token.
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 256 * n + tiles


@given(power=st.integers(-36, 36), kind=st.sampled_from(["normal", "identity", "rank 1", "zero"]))
def test_the_spectral_bound_is_never_below_the_norm_and_has_a_finite_gradient(power, kind):
    rng = np.random.default_rng(power + 36)
    matrix = {
        "normal": rng.normal(size=(48, 64)),
        "identity": np.eye(48, 64),
        "rank 1": np.outer(rng.normal(size=48), rng.normal(size=64)) / 8,
        "zero": np.zeros((48, 64)),
    }[kind]
    matrix = jnp.asarray(matrix * 10.0**power, jnp.float32)
    bound, gradient = jax.value_and_grad(spectral_bound)(matrix)
    norm = np.linalg.norm(wide(matrix), 2)
    assert norm <= float(bound) <= 1.004 * norm
    assert np.isfinite(gradient).all()
    assert np.vdot(wide(gradient), wide(matrix)) == pytest.approx(float(bound), rel=1e-3, abs=0)


def test_the_spectral_bound_asks_for_full_precision_products():
    products = str(jax.make_jaxpr(spectral_bound)(jnp.eye(3))).split("dot_general")[1:]
    assert products and all("HIGHEST" in product for product in products)


def test_a_cap_leaves_a_layer_within_it_alone_and_keeps_bfloat16():
    linear, mu = mf.Linear([[0.5, 0.0], [0.0, 0.25]], [1.0, 2.0]), mf.Measure([[4.0, 4.0]])
    assert call(stable.Capped(linear), mu).tolist() == [[3.0, 3.0]]
    np.testing.assert_allclose(call(stable.Capped(linear, 0.25), mu), [[2.0, 2.5]], rtol=1e-4)
    model = mf.Transformer(
        stable.Capped(stable.GaussianAttention.init(KEY, dim=2, step=3.0), 2.0),
        stable.Centre(0.5),
        stable.Potentials.init(KEY, dim=2, out_dim=8),
        stable.MaxMin.init(KEY, dim=8, classes=2),
    )
    narrow = jax.tree.map(lambda leaf: leaf.astype(jnp.bfloat16), model)
    image = jax.eval_shape(narrow, mf.Measure(jnp.ones((3, 2), jnp.bfloat16)))
    assert image.points.dtype == jnp.bfloat16


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: stable.GaussianAttention(np.eye(2), [1.0], [0.0]), r"key \[d, h, e\]"),
        (
            lambda: stable.GaussianAttention(np.ones((2, 1, 2)), [1.0], [0.0], np.ones((2, 1, 2))),
            "untied",
        ),
        (lambda: stable.GaussianAttention.init(KEY, dim=2, tied=True, out_dim=3), "drop query_dim"),
        (lambda: stable.GaussianAttention.init(KEY, dim=2, bandwidth=0.0), "bandwidth must be"),
        (lambda: stable.GaussianAttention.init(KEY, dim=2)(mf.Measure([1.0])), r"context \[n, 2\]"),
        (
            lambda: stable.GaussianAttention.init(KEY, dim=1, causal=True)(mf.Measure([1.0])),
            "positions",
        ),
        (
            lambda: stable.Potentials([[0.0]], [[0.0]], [0.0], temperature=0.0),
            "temperature must be",
        ),
        (lambda: stable.Potentials([[0.0]], [[0.0]], [0.0, 1.0]), r"offsets \[K, J\]"),
        (lambda: stable.Potentials([[0.0]], [[0.0]], [0.0])(mf.Measure([[1.0, 2.0]])), r"\[n, 1\]"),
        (lambda: stable.MaxMin(2, 1, 1, temperature=-1.0), "temperature must be"),
        (lambda: stable.MaxMin.init(KEY, dim=10, classes=2), "multiple of"),
        (lambda: stable.MaxMin(2, 1, 1)(mf.Measure([1.0])), r"\[n, 2\]"),
        (lambda: stable.Centre([1.0, 2.0]), "one number"),
        (lambda: stable.Centre(1.0)(mf.Measure([1.0]), mf.Measure([[1.0, 2.0]])), "dimension"),
        (lambda: stable.Capped(stable.Centre(1.0), 0.5), "at least 1"),
        (lambda: stable.Capped(mf.Transformer()), "cap each layer"),
        (lambda: stable.Capped(mf.MLP.init(KEY, dim=1, gated=True)), "without a gate"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()
