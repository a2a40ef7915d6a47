"""The default backends as an accelerator runs them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from measureformer.kernels import _tiles, attend
from tests.kernels import reference, test_attend
from tests.kernels.reference import arrays, assert_close, assert_first_order
from tests.kernels.test_attend import SHUFFLED, M, N
from tests.lowered import with_bfloat16_products

pytestmark = pytest.mark.usefixtures("as_on_an_accelerator", "small_tiles")
tiled = functools.partial(attend, backend="tiled")
squarish = _tiles.squarish


@pytest.mark.parametrize(
    "options", [{}, {"causal": True, "window": 6, "scale": -0.7, **SHUFFLED}], ids=["all", "masked"]
)
def test_value_and_derivatives(dtype, options):
    primals = arrays(0, M, N, heads=4, groups=2, dtype=dtype, padding=18)
    functions = (functools.partial(f, **options) for f in (tiled, reference.attention))
    assert_first_order(*functions, primals, 40 * jnp.finfo(dtype).eps)


def test_a_score_bias():
    test_attend.test_gradients_reach_a_bias_and_the_scale("tiled")


@pytest.mark.parametrize("offset", [0, -1e9])
def test_a_score_bias_with_sharp_scores_and_queries_that_see_nothing(offset):
    q, k, v, log_weights = arrays(9, N, N, padding=18)
    options = {"scale": 30.0, "window": 9}
    bias = lambda *_: jnp.float32(offset)  # noqa: E731
    function = functools.partial(tiled, score_bias=bias, **options)
    expected = functools.partial(reference.attention, **options)
    assert_first_order(function, expected, (q, k, v, log_weights), 3e-5)
    gradient = jax.grad(lambda q: function(q, k, v).sum())
    assert "stablehlo.case" not in jax.jit(gradient).lower(q).as_text()


@pytest.mark.parametrize(("precision", "count"), [(None, 6), ("highest", 0)])
def test_short_input_is_multiplied_in_bfloat16_unless_a_precision_is_set(precision, count):
    gradient = jax.value_and_grad(lambda *x: attend(*x).astype("float32").sum(), range(4))
    with jax.default_matmul_precision(precision):
        text = jax.jit(gradient).lower(*arrays(0, M, N, dtype=jnp.bfloat16)).as_text()
    assert text.count("lhs_precision_type = bf16") == count


def test_bfloat16_queries_are_not_rounded_again_after_scaling():
    q, k, v, log_weights = arrays(1, M, N, d=8, dtype=jnp.bfloat16)
    scale = np.float32(0.7)
    assert_first_order(
        lambda *primals: tiled(*primals[:4], scale=primals[4]),
        lambda *primals: reference.attention(*primals[:4], scale=primals[4]),
        (q, k, v, log_weights, scale),
        0.02,
    )
    # With scores in the hundreds, a second rounding would move them by tenths.
    q = (40 * arrays(1, 500, N, d=8)[0]).astype(q.dtype)
    expected = reference.attention(q, k, v, log_weights, scale=scale)
    for backend in "dense", "tiled":
        function = functools.partial(attend, scale=scale, backend=backend)
        assert_close(with_bfloat16_products(function, q, k, v, log_weights), expected, 2**-7)


def test_the_values_mean_cancels_in_the_gradients_of_short_bfloat16_input():
    q, k, v, log_weights = arrays(1, M, N, e=8, dtype=jnp.bfloat16)
    primals = q, k, (v + 30).astype(v.dtype), log_weights
    gradient = jax.grad(lambda *primals: attend(*primals).astype("float32").sum(), range(4))
    expected = jax.jit(gradient)(*(x.astype("float32") for x in primals))
    found = with_bfloat16_products(gradient, *primals)
    jax.tree.map(functools.partial(assert_close, tolerance=0.02), found, expected)


def test_a_scale_of_zero_gives_the_weighted_mean():
    q, k, v, log_weights = arrays(1, M, N, dtype=jnp.bfloat16)
    expected = reference.attention(q, k, v, log_weights, scale=0.0)
    assert_close(tiled(q, k, v, log_weights, scale=0.0), expected, 2**-6)


def test_a_batch_with_its_own_positions_and_second_derivatives(x64):
    primals = arrays(2, M, N, dtype="float64")
    positions = np.stack([np.arange(N), np.arange(N)[::-1] // 2])
    reference.assert_batched_curvature_is_dense("tiled", primals, positions, 1e-12)


def test_inside_a_users_shard_map():
    q, k, v, log_weights = arrays(3, M, N)
    mesh = jax.sharding.Mesh(jax.devices()[:1], ("batch",))
    split, whole = jax.sharding.PartitionSpec("batch"), jax.sharding.PartitionSpec()
    local = functools.partial(tiled, log_weights=log_weights)
    function = jax.shard_map(local, mesh=mesh, in_specs=(split, whole, whole), out_specs=split)
    expected = functools.partial(reference.attention, log_weights=log_weights)
    assert_first_order(function, expected, (q, k, v), 5e-6)


def test_float64_that_is_enabled_inside_the_compiled_function():
    primals = arrays(4, M, N)

    @jax.jit
    def error(*primals):
        with jax.enable_x64(True):
            wide = [x.astype("float64") for x in primals]
            return jnp.abs(tiled(*wide) - attend(*wide, backend="dense")).max().astype("float32")

    assert error(*primals) < 1e-14


@pytest.mark.parametrize(("dtype", "operands"), [("float32", "f32"), (jnp.bfloat16, "bf16")])
def test_the_program_has_no_branch_and_the_right_products(dtype, operands):
    def loss(*primals):
        with jax.default_matmul_precision("highest"):
            return tiled(*primals, causal=True).astype("float32").sum()

    text = (
        jax.jit(jax.value_and_grad(loss, range(4))).lower(*arrays(0, M, N, dtype=dtype)).as_text()
    )
    assert "stablehlo.case" not in text
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products
    for line in products:
        assert re.search(rf"x{operands}>, tensor<[\dx]+{operands}>\) -> tensor<[\dx]+f32>", line)
        assert ("HIGHEST" in line) == (operands == "f32")


@pytest.mark.parametrize("heads", [1, 12, 128, 1000])
@pytest.mark.parametrize(("m", "n"), [(1, 10**6), (10**6, 3), (8192, 8192), (301, 77_777)])
def test_a_tile_of_all_heads_keeps_to_its_size(heads, m, n):
    height, width = squarish(m, n, _tiles.MOST_SCORES // heads)
    assert min(heads * m * n, _tiles.MOST_SCORES / 8) <= heads * height * width
    assert heads * height * width <= _tiles.MOST_SCORES


def test_positions_that_need_64_bits(x64):
    times = np.arange(N) * 10**9
    options = {"causal": True, "q_positions": times[:M], "k_positions": times}
    functions = (functools.partial(f, **options) for f in (tiled, reference.attention))
    assert_first_order(*functions, arrays(5, M, N), 5e-6)


@pytest.mark.parametrize("backend", ["tiled", "cudnn"])
def test_a_batch_along_an_explicit_axis_and_an_empty_one(backend):
    q, k, v, _ = arrays(6, 4, 6, dtype=jnp.bfloat16)
    each = jax.vmap(jax.value_and_grad(lambda q: attend(q, k, v, backend=backend)[0, 0, 0]))
    count = jax.device_count()
    with jax.set_mesh(jax.make_mesh((count,), ("batch",))):
        values, _ = jax.jit(each)(jax.device_put(np.stack([q] * 2 * count), jax.P("batch")))
    assert_close(values, np.full(2 * count, reference.attention(q, k, v)[0, 0, 0]), 0.02)
    assert each(q[None][:0])[1].shape == (0, *q.shape)


def test_heads_of_no_width_average_the_values():
    primals = arrays(7, M, N, d=0)
    functions = (
        functools.partial(f, *primals[:2], scale=1.0) for f in (tiled, reference.attention)
    )
    assert_first_order(*functions, primals[2:], 5e-6)


def test_a_second_derivative_transposed_in_its_inner_tangent():
    q, k, v, _ = arrays(8, 5, 7, e=3)

    def transposed(backend):
        def first(q, direction):
            return jax.jvp(lambda q: attend(q, k, v, backend=backend), [q], [direction])[1]

        def second(direction):
            return jax.jvp(lambda q: first(q, direction), [q], [q])[1]

        return jax.jit(jax.linear_transpose(second, q))(q)[0]

    assert_close(transposed("tiled"), transposed("dense"), 1e-5)
