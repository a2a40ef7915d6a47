import functools
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import measureformer as mf

RNG = np.random.default_rng(0)
X, CONTEXT, BATCH = RNG.normal(size=(5, 8)), RNG.normal(size=(7, 3)), RNG.normal(size=(2, 3, 5, 8))
EXACT = {"rtol": 1e-9, "atol": 1e-10}
# NNX attention takes its softmax in float32, even for float64 input. Linen does not.
SINGLE = {"rtol": 1e-5, "atol": 1e-5}


@pytest.fixture(autouse=True)
def as_flax_runs(x64):
    with jax.numpy_rank_promotion("allow"):
        yield


def filled(shapes):
    """Random float64 values, so that no bias is 0 and no scale is 1."""
    rng = np.random.default_rng(1)
    return jax.tree.map(lambda leaf: jax.device_put(rng.normal(size=leaf.shape) / 2), shapes)


def split(build):
    graph, shapes = nnx.split(nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0))))
    return graph, filled(shapes)


def assert_same_function(theirs, ours, params, tolerance=EXACT):
    """Compare outputs, and gradients in the parameters and the tokens."""

    def with_gradients(function):
        output, pullback = jax.vjp(function, params, jnp.asarray(X))
        return output, pullback(jnp.cos(output))

    expected, found = jax.jit(lambda: (with_gradients(theirs), with_gradients(ours)))()
    jax.tree.map(functools.partial(np.testing.assert_allclose, **tolerance), found, expected)


attention = functools.partial(nnx.MultiHeadAttention, 4, 8, decode=False, keep_rngs=False)
NNX = {
    "attention": functools.partial(attention, 12, 6),
    "sequence": lambda rngs: nnx.Sequential(
        nnx.LayerNorm(8, epsilon=0.1, rngs=rngs),
        nnx.Linear(8, 6, rngs=rngs),
        nnx.gelu,
        nnx.Dropout(0.5, deterministic=True),
        nnx.LinearGeneral(6, 4, use_bias=False, rngs=rngs),
        nnx.tanh,
        nnx.Linear(4, 3, rngs=rngs),
        nnx.RMSNorm(3, rngs=rngs),
        nnx.LayerNorm(3, use_scale=False, use_bias=False, rngs=rngs),
    ),
}
LINEN = {
    "attention": linen.MultiHeadAttention(2, qkv_features=6, out_features=3, use_bias=False),
    "sequence": linen.Sequential(
        [
            linen.RMSNorm(epsilon=0.1),
            linen.MultiHeadDotProductAttention(2, dropout_rate=0.5, deterministic=True),
            linen.Dense(6),
            functools.partial(linen.gelu, approximate=False),
            linen.DenseGeneral(4),
            linen.LayerNorm(use_scale=False),
        ]
    ),
}


@pytest.mark.parametrize(("name", "tolerance"), [("attention", SINGLE), ("sequence", EXACT)])
def test_nnx_outputs_and_gradients_match(name, tolerance):
    graph, state = split(NNX[name])
    assert_same_function(
        lambda state, x: nnx.merge(graph, state)(x),
        lambda state, x: mf.from_flax(nnx.merge(graph, state))(mf.Measure(x)).points,
        state,
        tolerance,
    )


@pytest.mark.parametrize("module", LINEN.values(), ids=LINEN)
def test_linen_outputs_and_gradients_match(module):
    params = filled(jax.eval_shape(module.init, jax.random.key(0), X))
    assert_same_function(
        module.apply, lambda params, x: mf.from_flax(module, params)(mf.Measure(x)).points, params
    )


@pytest.mark.skipif(
    "num_kv_heads" not in inspect.signature(nnx.MultiHeadAttention.__init__).parameters,
    reason="this Flax has no grouped heads",
)
def test_grouped_cross_attention_matches():
    module = nnx.merge(*split(functools.partial(attention, in_kv_features=3, num_kv_heads=2)))
    found = jax.jit(mf.from_flax(module))(mf.Measure(CONTEXT), mf.Measure(X)).points
    np.testing.assert_allclose(found, jax.jit(lambda: module(X, CONTEXT))(), **SINGLE)


def test_linen_parameters_may_be_bare_boxed_or_bound():
    module, kernel = linen.Dense(2, use_bias=False), jnp.asarray(X[:, :2])
    boxed = {"params": {"kernel": linen.Partitioned(kernel, ("a", None))}}
    for arguments in [(module, {"kernel": kernel}), (module, boxed), (module.bind(boxed),)]:
        np.testing.assert_array_equal(mf.from_flax(*arguments).weight, kernel)


class Doubled(linen.Dense):
    def __call__(self, x):
        return 2 * super().__call__(x)


DENSE = {"kernel": np.ones((2, 3)), "bias": np.ones(3)}


@pytest.mark.parametrize(
    ("module", "params", "message"),
    [
        (linen.MultiHeadAttention(2, normalize_qk=True), {}, "normalize_qk=True"),
        (linen.MultiHeadAttention(2, decode=True), {}, "decode=True"),
        (linen.MultiHeadAttention(2, attention_fn=max), {}, "attention_fn"),
        (linen.LayerNorm(reduction_axes=(0, 1)), {}, "reduction_axes"),
        (linen.LayerNorm(use_scale=False, use_bias=False), {}, "does not know its dimension"),
        (linen.DenseGeneral(3, axis=0), DENSE, "axis=0"),
        (linen.Conv(3, 1), DENSE, "Cannot convert a Conv"),
        (Doubled(3), DENSE, "Cannot convert a Doubled"),
        (linen.Dense(3), None, "needs its parameters"),
        (linen.Dense(3), {"Dense_0": DENSE}, r"\['Dense_0'\], but not 'kernel'"),
        (linen.Dense(4), DENSE, "features=4"),
        (linen.Sequential([linen.Dense(3), linen.relu]), {"layers_0": DENSE}, "relu must come"),
        (linen.Sequential([linen.elu]), {}, "No layer matches elu"),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(module, params, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mf.from_flax(module, params)


@pytest.fixture
def flax_attention():
    return nnx.merge(*split(attention))


def test_to_flax_matches_flax_on_batches_with_padding_and_a_causal_mask(flax_attention):
    real = np.arange(5) < np.array([[5, 1, 3], [2, 4, 5]])[..., None]
    mask = real[..., None, None, :] & np.tri(5, dtype=bool)
    module = mf.to_flax(mf.from_flax(flax_attention).replace(causal=True))
    found = nnx.jit(lambda module: module(BATCH, weights=real))(module)
    np.testing.assert_allclose(found, jax.jit(lambda: flax_attention(BATCH, mask=mask))(), **SINGLE)


def test_to_flax_takes_a_shared_context_and_measures(flax_attention):
    module = mf.to_flax(mf.from_flax(flax_attention))
    expected = jax.jit(lambda: flax_attention(BATCH[0], np.broadcast_to(X, BATCH[0].shape)))()
    np.testing.assert_allclose(jax.jit(lambda: module(BATCH[0], context=X))(), expected, **SINGLE)
    moved = jax.jit(lambda: module(mf.Measure(BATCH[0, 0]), context=mf.Measure(X)))()
    np.testing.assert_allclose(moved.points, expected[0], **SINGLE)
    with pytest.raises(ValueError, match=r"weights must broadcast to \(5,\)"):
        module(X, weights=np.ones(4))


class Centre(mf.Layer):
    strength: float

    def at(self, mu, x, positions=None):
        return x - self.strength * mu.expect(lambda y: y)[None]


def test_a_layer_trains_inside_a_flax_model_as_it_does_alone(flax_attention):
    layer = mf.Transformer(mf.Residual(mf.from_flax(flax_attention)), Centre(0.5))
    head = nnx.merge(*split(functools.partial(nnx.Linear, 8, 1)))
    model = nnx.Sequential(mf.to_flax(layer), head)
    optimizer = nnx.Optimizer(model, optax.sgd(0.01), wrt=nnx.Param)
    traces = []

    @jax.jit
    @jax.grad
    def gradient(layer):
        return jnp.mean(head(layer(mf.Measure(X)).points) ** 2)

    @nnx.jit
    def step(model, optimizer):
        traces.append(None)
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(X) ** 2))(model)
        optimizer.update(model, gradients)
        return loss

    expected = jax.tree.map(lambda weight, slope: weight - 0.01 * slope, layer, gradient(layer))
    first = step(model, optimizer)
    trained = mf.from_flax(model.layers[0])
    jax.tree.map(functools.partial(np.testing.assert_allclose, **EXACT), trained, expected)
    losses = [step(model, optimizer) for _ in range(30)]
    assert losses[-1] < first / 4
    assert len(traces) <= 2  # The Python float becomes an ordinary array in the first step.
