import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from measureformer.kernels import attend
from tests.kernels import reference
from tests.kernels.reference import arrays, assert_close, assert_first_order

pytestmark = pytest.mark.usefixtures("small_tiles")
exact_backends = pytest.mark.parametrize("backend", ["dense", "tiled"])
M, N = 21, 37
SHUFFLED = {
    "q_positions": np.random.default_rng(0).integers(0, 30, (M, 2)).astype(np.uint8),
    "k_positions": np.random.default_rng(1).integers(5, 30, (N, 2)).astype(np.uint8),
}


@exact_backends
def test_value_and_derivatives(backend, dtype):
    primals = arrays(0, M, N, heads=4, groups=2, dtype=dtype, padding=18)
    function = functools.partial(attend, backend=backend)
    assert_first_order(function, reference.attention, primals, 30 * jnp.finfo(dtype).eps)


@exact_backends
@pytest.mark.parametrize(
    "options",
    [{"causal": True}, {"window": 3, "scale": -0.7}, {"causal": True, "window": 6, **SHUFFLED}],
    ids=["causal", "window", "shuffled"],
)
def test_masks(backend, options):
    function = functools.partial(attend, backend=backend, **options)
    expected = functools.partial(reference.attention, **options)
    assert_first_order(function, expected, arrays(1, M, N, padding=2), 5e-6)


@exact_backends
def test_gradients_reach_a_bias_and_the_scale(backend):
    rows, columns = SHUFFLED["q_positions"], SHUFFLED["k_positions"]

    def bias(table, q, k, p, r):
        content = q[:, :, 0].T[:, :, None] * k[:, :, 1].T[:, None, :] ** 2
        return table[:, (p[:, None, 1] + r[None, :, 1]) % 4] + content

    def function(q, k, v, log_weights, table, scale):
        options = {"scale": scale, "score_bias": functools.partial(bias, table), **SHUFFLED}
        return attend(q, k, v, log_weights, causal=True, backend=backend, **options)

    def expected(q, k, v, log_weights, table, scale):
        options = {"scale": scale, "bias": bias(table, q, k, rows, columns), **SHUFFLED}
        return reference.attention(q, k, v, log_weights, causal=True, **options)

    table = np.linspace(-1, 1, 8, dtype=np.float32).reshape(2, 4)
    assert_first_order(function, expected, (*arrays(2, M, N), table, np.float32(0.4)), 5e-6)


@exact_backends
def test_a_bias_need_not_be_defined_at_padding(backend):
    q, k, v, log_weights = arrays(2, 5, 6, padding=2)
    k[:2] = 0

    def bias(q, k, *_):
        return q[:, :, 0].T[:, :, None] / (k**2).sum(axis=2).T[:, None, :]

    function = functools.partial(attend, k=k, v=v, log_weights=log_weights, score_bias=bias)
    live = k[2:], v[2:], log_weights[:, 2:]
    assert_first_order(
        functools.partial(function, backend=backend),
        lambda q: reference.attention(q, *live, bias=bias(q, k[2:])),
        (q,),
        5e-6,
    )


@exact_backends
def test_a_bias_may_close_over_a_random_key(backend):
    key = jax.random.key(0)

    def noise(q, k, p, r):
        return jax.vmap(lambda i: jax.random.normal(jax.random.fold_in(key, i), (), "f4"))(r)

    function = functools.partial(attend, score_bias=noise, backend=backend)
    bias = np.asarray(noise(None, None, None, np.arange(N)))
    expected = functools.partial(reference.attention, bias=bias)
    assert_first_order(function, expected, arrays(2, M, N), 5e-6)


def test_inside_a_users_shard_map():
    q, k, v, log_weights = arrays(2, M, N)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
    split, whole = jax.sharding.PartitionSpec("batch"), jax.sharding.PartitionSpec()
    local = functools.partial(attend, log_weights=log_weights, causal=True, backend="tiled")
    function = jax.shard_map(local, mesh=mesh, in_specs=(split, whole, whole), out_specs=split)
    expected = functools.partial(reference.attention, log_weights=log_weights, causal=True)
    assert_first_order(function, expected, (q, k, v), 5e-6)


@pytest.mark.parametrize("split", ["queries", "slope"])
def test_a_bias_inside_a_users_shard_map(split):
    q, k, v, _ = arrays(2, M, N)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
    specs = tuple(jax.P("batch") if name == split else jax.P() for name in ("queries", "slope"))

    def bias(slope, q, k, *_):
        return slope[0] * (q[None, :, :1, 0] / 9) * (k[None, None, :, 0, 1] / 2)

    def local(q, slope):
        first = M * jax.lax.axis_index("batch") if split == "queries" else 0
        options = {"score_bias": functools.partial(bias, slope), "backend": "tiled"}
        return attend(q, k, v, causal=True, q_positions=first + jnp.arange(M), **options)

    assert_first_order(
        jax.shard_map(local, mesh=mesh, in_specs=specs, out_specs=jax.P("batch")),
        lambda q, slope: reference.attention(q, k, v, causal=True, bias=bias(slope, q, k)),
        (q, np.float32([3])),
        5e-6,
    )


def test_second_derivatives_agree(x64):
    primals = arrays(3, M, N, dtype="float64", padding=2)
    tangents = arrays(4, M, N, dtype="float64")

    def curvatures(backend):
        def loss(*primals):
            return jnp.sin(attend(*primals, causal=True, backend=backend)).sum()

        def slope(*primals):
            return jax.jvp(loss, primals, tangents)[1]

        forward = jax.jvp(jax.grad(loss, range(4)), primals, tangents)[1]
        return forward, jax.grad(slope, range(4))(*primals)

    ours, dense = (jax.jit(curvatures, static_argnums=0)(name) for name in ("tiled", "dense"))
    jax.tree.map(functools.partial(assert_close, tolerance=1e-12), ours, dense)


@exact_backends
def test_a_batch_of_mild_and_sharp_problems_with_their_own_positions(backend):
    q, k, v, log_weights = arrays(5, N, N)
    scales = np.array([0.3, 60.0], np.float32)
    positions = np.stack([np.arange(N), np.arange(N)[::-1] // 2])

    def one(function, scale, positions, v):
        options = {"q_positions": positions, "k_positions": positions, "scale": scale}
        return function(q, k, v, log_weights, causal=True, **options)

    def batch(v):
        function = functools.partial(attend, backend=backend)
        return jax.vmap(lambda *each: one(function, *each, v))(scales, positions)

    def expected(v):
        pairs = zip(scales, positions, strict=True)
        return np.stack([one(reference.attention, *each, v) for each in pairs])

    assert_first_order(batch, expected, (v,), 3e-5)


@exact_backends
@given(
    seed=st.integers(0, 2**16),
    scale=st.floats(0, 300),
    spread=st.floats(0, 300),
    padding=st.integers(0, N - 1),
)
def test_any_sharpness_and_any_weights(backend, x64, seed, scale, spread, padding):
    q, k, v, log_weights = arrays(seed, M, N, dtype="float64")
    log_weights = np.where(np.arange(N) < padding, -np.inf, spread * log_weights[0])
    out = attend(q, k, v, log_weights, scale=scale, backend=backend)
    assert_close(out, reference.attention(q, k, v, log_weights, scale=scale), 1e-11)


@exact_backends
def test_half_precision_is_summed_in_float32(backend):
    q, k, v, log_weights = arrays(6, M, N, dtype=jnp.bfloat16)
    out = attend(q, k, v, log_weights, backend=backend)
    assert out.dtype == jnp.bfloat16
    np.testing.assert_allclose(
        np.asarray(out, float), reference.attention(q, k, v, log_weights), rtol=2**-8, atol=1e-6
    )


def test_uniform_weights_give_the_attention_of_jax():
    q, k, v, _ = arrays(7, N, N, heads=4, groups=2, e=3)
    expected = jax.jit(functools.partial(jax.nn.dot_product_attention, is_causal=True))(q, k, v)
    assert_close(attend(q, k, v, causal=True), expected, 1e-6)


def test_a_hidden_tile_is_never_read():
    q, k, v, log_weights = arrays(8, N, N)
    # A masked score still multiplies its value by zero, so only skipping keeps NaN out.
    spoilt = np.where(np.arange(N)[:, None, None] < 16, v, np.nan)

    @jax.jit
    def run(positions):
        options = {"q_positions": positions, "k_positions": positions, "backend": "tiled"}
        return jax.jvp(
            lambda q: attend(q, k, spoilt, log_weights, causal=True, **options), [q], [q]
        )

    out, moved = run(np.arange(N))
    assert_close(out[:16], reference.attention(q, k, v, log_weights, causal=True)[:16], 1e-6)
    assert np.isfinite(moved[:16]).all()


@exact_backends
def test_eager_calls_compile_once(backend, caplog):
    def bias(q, k, p, r):
        return p[:, None] * r[None, :] / 100

    attend(*arrays(0, 5, 6), scale=0.5, score_bias=bias, backend=backend)
    with jax.log_compiles():
        attend(*arrays(1, 5, 6), scale=0.7, score_bias=bias, backend=backend)
        assert "Compiling" not in caplog.text
        attend(*arrays(1, 5, 6), backend=backend)
        assert "Compiling" in caplog.text


@exact_backends
def test_products_follow_the_default_precision(backend):
    gradient = jax.grad(lambda *primals: attend(*primals, backend=backend).sum(), range(4))
    with jax.default_matmul_precision("highest"):
        text = jax.jit(gradient).lower(*arrays(0, M, N)).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    assert all("HIGHEST" in line for line in products)


@pytest.mark.parametrize(("m", "n"), [(0, 4), (4, 0)])
def test_nothing_to_attend_to(m, n):
    np.testing.assert_array_equal(attend(*arrays(0, m, n)), np.zeros((m, 2, 2)), strict=False)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((4, 3))}, ValueError, "jax.vmap"),
        ({"q": np.ones((4, 2, 5))}, ValueError, "same head dimension"),
        ({"v": np.ones((6, 1, 2))}, ValueError, "same length"),
        ({"k": np.ones((5, 3, 3)), "v": np.ones((5, 3, 2))}, ValueError, "must divide"),
        ({"q": np.ones((4, 2, 3), complex)}, TypeError, "real"),
        ({"log_weights": np.ones(4)}, ValueError, r"shape \(5,\)"),
        ({"log_weights": np.ones(5, bool)}, TypeError, "boolean"),
        ({"log_weights": np.full(5, np.nan)}, ValueError, "negative"),
        ({"scale": np.ones(2)}, ValueError, "scalar"),
        ({"window": 0}, ValueError, "positive"),
        ({"q_positions": np.arange(4.0)}, TypeError, "integers"),
        ({"k_positions": np.arange(4)}, ValueError, "k_positions"),
        ({"score_bias": lambda *_: np.ones((7, 7))}, ValueError, "broadcasts"),
        ({"score_bias": np.ones((4, 5))}, TypeError, "function"),
        ({"score_bias": lambda *_: 0.0, "backend": "pallas"}, ValueError, "no score_bias"),
        ({"backend": "flash"}, ValueError, "dense, tiled"),
        ({"backend": "chebyshev", "causal": True}, ValueError, "causal"),
        ({"backend": "cudnn"}, TypeError, "bfloat16"),
    ],
)
def test_bad_input_is_named(change, error, message):
    arguments = dict(zip(("q", "k", "v", "log_weights"), arrays(0, 4, 5), strict=True))
    with pytest.raises(error, match=message):
        attend(**arguments | change)
