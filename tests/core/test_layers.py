"""Each layer against an independent reference."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from scipy.special import erf, softmax

import measureformer as mf

KEY = jax.random.key(0)


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape)


@pytest.mark.parametrize("causal", [False, True])
def test_uniform_weights_give_flaxs_attention(causal, dtype):
    x, y = normal(0, 5, 3).astype(dtype), normal(1, 5, 6).astype(dtype)
    shapes = {"query": (3, 2, 4), "key": (6, 2, 4), "value": (6, 2, 4), "out": (2, 4, 3)}
    params = {
        name: {
            "kernel": normal(seed, *shape).astype(dtype),
            "bias": normal(seed + 9, *shape[2 if name == "out" else 1 :]).astype(dtype),
        }
        for seed, (name, shape) in enumerate(shapes.items())
    }
    module = linen.MultiHeadDotProductAttention(2, qkv_features=8, param_dtype=dtype)
    mask = np.tri(5, dtype=bool)[None] if causal else None
    expected = jax.jit(module.apply)({"params": params}, x, y, mask=mask)
    layer = mf.Attention(
        **{n: mf.Linear(p["kernel"], p["bias"]) for n, p in params.items()}, causal=causal
    )
    image = jax.jit(layer)(*(mf.Measure(z, positions=np.arange(5)) for z in (y, x)))
    np.testing.assert_allclose(image.points, expected, atol=1e3 * np.finfo(dtype).eps)


def test_from_matrices_is_the_formula(x64):
    A, V, x, y = normal(0, 2, 3, 4), normal(1, 2, 5, 4), normal(2, 6, 3), normal(3, 7, 4)
    weights = np.arange(1, 8) / 28
    expected = sum(
        softmax(x @ a @ y.T + np.log(weights), axis=1) @ y @ v.T for a, v in zip(A, V, strict=True)
    )
    image = jax.jit(mf.Attention.from_matrices(A, V))(mf.Measure(y, weights), mf.Measure(x))
    np.testing.assert_allclose(image.points, expected, atol=1e-12)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 3}, "even width"),
        ({"width": 6}, "only 4"),
        ({"factors": [1.0]}, "2 frequencies here, but 1"),
        ({"factors": [1.0, 2.0]}, "from 0 to 1"),
    ],
)
def test_a_rotation_that_does_not_fit_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        mf.Rotary(**options)._turn(np.ones((1, 1, 4)), np.zeros(1, int))


def test_queries_of_another_dimension_pass_through_a_block():
    attention = mf.Attention.init(KEY, dim=5, query_dim=2)
    block = mf.Transformer(mf.Residual(attention), mf.MLP.init(KEY, dim=2, out_dim=3))
    image = jax.eval_shape(block, mf.Measure(normal(0, 7, 5)), mf.Measure(normal(1, 4, 2)))
    assert image.points.shape == (4, 3)


def test_encodings_are_their_formulas(x64):
    x, p = normal(0, 5, 4), np.array([[3, 0], [9, 1], [4, 1], [4, 0], [0, 1]])
    mu, plain = mf.Measure(x, positions=p), mf.Attention.from_matrices(np.eye(4), np.eye(4))

    turned = (x[:, :2] + 1j * x[:, 2:]) * np.exp(1j * np.outer(p[:, 0], [1, 0.1]))
    expected = softmax((turned @ turned.conj().T).real, axis=1) @ x
    rotary = plain.replace(encoding=mf.Rotary(theta=100.0))
    np.testing.assert_allclose(jax.jit(rotary)(mu).points, expected, atol=1e-12)

    table = normal(1, 1, 2, 5)
    bias = [[table[0, s, 2 + np.clip(i - j, -2, 2)] for j, s in p] for i, _ in p]
    expected = softmax(x @ x.T + 3 * np.array(bias), axis=1) @ x
    biased = plain.replace(encoding=mf.RelativeBias(table, segment_column=1, scale=3.0))
    np.testing.assert_allclose(jax.jit(biased)(mu).points, expected, atol=1e-12)


def test_pointwise_layers_are_their_formulas(x64):
    x, up, down, g, b = (
        normal(0, 5, 3),
        normal(1, 3, 4),
        normal(2, 4, 3),
        normal(3, 3),
        normal(4, 3),
    )
    hidden, centred = x @ up, x - x.mean(axis=1, keepdims=True)
    cases = [
        (
            mf.MLP(mf.Linear(up), mf.Linear(down, b), "gelu"),
            hidden * (1 + erf(hidden / 2**0.5)) / 2 @ down + b,
        ),
        (
            mf.MLP(mf.Linear(up), mf.Linear(down), gate=mf.Linear(-up)),
            np.maximum(-hidden, 0) * hidden @ down,
        ),
        (mf.Norm(g, b, eps=0.1), g * centred / np.sqrt(x.var(axis=1, keepdims=True) + 0.1) + b),
        (mf.Norm(g, eps=0, rms=True), g * x / np.sqrt((x**2).mean(axis=1, keepdims=True))),
    ]
    for layer, expected in cases:
        np.testing.assert_allclose(jax.jit(layer)(mf.Measure(x)).points, expected, atol=1e-12)
    np.testing.assert_array_equal(mf.Norm(g, b, eps=0)(mf.Measure(np.ones((1, 3)))).points, [b])


def test_a_norm_without_eps_ignores_scale():
    mu = mf.Measure([[1e-25, -1e-25], [1e20, -1e20]])
    np.testing.assert_allclose(mf.Norm(np.ones(2), eps=0)(mu).points, [[1, -1]] * 2, rtol=1e-6)


def test_a_token_model_embeds_and_ties():
    tokens, absolute = normal(0, 7, 3), normal(1, 4, 3)
    model = mf.TokenModel(mf.Embedding(tokens, absolute), mf.Transformer(), mf.TiedHead())
    ids, positions = np.array([6, 0]), np.array([3, 1])
    expected = (tokens[ids] + absolute[positions]) @ tokens.T
    np.testing.assert_allclose(model(ids, positions=positions), expected, atol=1e-5)
    assert len(jax.tree.leaves(model)) == 2
    with pytest.raises(ValueError, match="Token id 7"):
        model([7])
    with pytest.raises(ValueError, match="Position 4"):
        model([0] * 5)
    assert np.isnan(jax.jit(model)(jnp.array([-1]))).all()


def test_only_a_subclasss_arrays_are_leaves():
    class Mine(mf.Layer):
        weight: jax.Array
        repeats: int = 2
        axes: tuple[int, ...] = (0, 1)
        name: str | None = None
        f: Callable[[jax.Array], jax.Array] = jnp.tanh
        eps: float = mf.static(0.1)

    assert len(jax.tree.leaves(Mine(jnp.ones(2), name="a"))) == 1
    assert "weight=float32[2]" in repr(Mine(jnp.ones(2)))
    with pytest.raises(TypeError, match="never train"):
        jax.tree.leaves(Mine(jnp.ones(2), f=mf.Linear(np.eye(2))))
    with pytest.raises(ValueError, match="already belongs"):

        class Impostor(mf.Layer, tag="attention"):
            pass


MU = np.zeros((3, 2))
SQUARE = np.eye(2)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: mf.Linear(SQUARE)(MU), TypeError, "mf.Measure"),
        (lambda: mf.Linear(np.eye(3))(mf.Measure(MU)), ValueError, r"takes \[n, 3\]"),
        (lambda: mf.Linear(SQUARE)(mf.stack([mf.Measure(MU)])), ValueError, "jax.vmap"),
        (lambda: mf.Linear(SQUARE, np.ones(3)), ValueError, "does not fit"),
        (lambda: mf.MLP(SQUARE, SQUARE), TypeError, "mf.Linear"),
        (lambda: mf.MLP(mf.Linear(SQUARE), mf.Linear(SQUARE), "swish"), ValueError, "choose from"),
        (lambda: mf.Transformer([mf.Linear(SQUARE)]), TypeError, "Unpack"),
        (lambda: mf.Transformer.init(KEY, dim=2, depth=0), ValueError, "depth"),
        (lambda: mf.Residual(mf.Linear(np.ones((2, 1))))(mf.Measure(MU)), ValueError, "Residual"),
        (lambda: mf.Attention.from_matrices(SQUARE, np.eye(3)), ValueError, "d_out"),
        (
            lambda: mf.Attention.init(KEY, dim=2, causal=True)(mf.Measure(MU)),
            ValueError,
            "need positions",
        ),
        (lambda: mf.Linear(SQUARE).replace(kernel=0), TypeError, "no field"),
    ],
)
def test_bad_input_is_named(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_equal_blocks_print_once_and_weights_as_shapes():
    class Bank(mf.Layer):
        filters: list

    text = repr(mf.Transformer.init(jax.random.key(0), dim=2, depth=12))
    assert "12 × Transformer(" in text and text.count("Attention(") == 1
    assert repr(Bank([np.ones(3), {"a": (np.ones(2),)}])) == (
        "Bank(filters=[float64[3], {'a': (float64[2],)}])"
    )
