"""The kernels, interpreted and lowered. On a Hopper GPU or a TPU, the first tests run them."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

from measureformer.kernels import _pallas, _pallas_gpu, _swept, attend
from measureformer.kernels._problem import Mask
from tests.kernels import reference
from tests.kernels.reference import arrays, assert_close, assert_first_order

pytestmark = pytest.mark.full_xla

pallas = functools.partial(attend, backend="pallas")


@pytest.mark.parametrize(
    ("dtype", "options", "tolerance"),
    [(jnp.float32, {"causal": True, "window": 100}, 5e-6), (jnp.bfloat16, {}, 0.015)],
)
def test_value_and_derivatives(dtype, options, tolerance):
    primals = arrays(0, 290, 301, heads=4, groups=2, e=5, dtype=dtype, padding=3)
    functions = (functools.partial(f, **options) for f in (pallas, reference.attention))
    assert_first_order(*functions, primals, tolerance)


def test_vmap_of_second_derivatives_with_float64_enabled(x64):
    primals = arrays(1, 7, 9)
    positions = np.stack([np.arange(9), np.arange(9)[::-1]])
    reference.assert_batched_curvature_is_dense("pallas", primals, positions, 1e-5)


@pytest.fixture
def on_interpreted_hopper(monkeypatch):
    """The interpreter runs threads, copies and barriers. Its wgmma lacks the forms that we use."""

    def accumulate(factors, onto=0, meanwhile=None):
        if meanwhile:
            meanwhile()
        products = (jnp.dot(a[...], b[...], preferred_element_type="float32") for a, b in factors)
        return sum(products, onto)

    interpreted = functools.partial(
        _pallas_gpu.run, interpret=InterpretGPUParams(detect_races=True)
    )
    monkeypatch.setattr(_pallas_gpu, "run", interpreted)
    monkeypatch.setattr(_pallas_gpu, "_transposed", lambda ref: ref[...].T)
    monkeypatch.setattr(_pallas_gpu, "_accumulate", accumulate)


@pytest.mark.parametrize(
    ("dtype", "mask", "m", "n", "d", "offset"),
    [
        pytest.param(jnp.float32, Mask(causal=True), 70, 100, 3, 0, marks=pytest.mark.gpu),
        pytest.param(jnp.bfloat16, Mask(window=300), 150, 520, 3, 100, marks=pytest.mark.slow),
        pytest.param(jnp.bfloat16, Mask(), 70, 300, 128, 0, marks=pytest.mark.slow),
        (jnp.bfloat16, Mask(), 20, 30, 3, 1e7),
    ],
    ids=["three pieces", "edges, interiors and refills", "two slots", "too large to round"],
)
def test_the_gpu_kernels_in_their_interpreter(on_interpreted_hopper, dtype, mask, m, n, d, offset):
    tolerance = 0.02 if dtype == jnp.bfloat16 else 5e-6
    primals, tangents = (arrays(i, m, n, heads=1, d=d, e=d - 1, padding=3 * i) for i in (1, 0))
    primals = primals[0] * (3 / d), *primals[1:3], primals[3] - np.float32(offset)
    cotangent = np.random.default_rng(2).normal(size=(m, 1, d - 1)).astype(np.float32)
    positions = 2 * np.arange(m, dtype=np.int32) + n // 3, np.arange(n, dtype=np.int32)
    engine = _swept.Engine(_pallas._on_hopper, mask, dtype, "highest")
    factor = np.full(1, 1.3 if dtype == jnp.bfloat16 else 1, np.float32)

    def by_head(q, k, v, log_weights):
        return q.swapaxes(0, 1), k.swapaxes(0, 1), v.swapaxes(0, 1), log_weights

    @jax.jit
    def kernels(primals):
        fixed = engine, *by_head(*primals), *(x[None] for x in positions), factor
        out, *saved = _swept._forward(*fixed)
        fixed = *fixed, *saved
        moved, total = _swept._tangent(*fixed, *by_head(*tangents))
        pulled = cotangent.swapaxes(0, 1)
        gradients = _swept._gradients(*fixed, pulled, -(pulled * out).sum(axis=2))
        moved -= out * total[:, :, None]
        return out.swapaxes(0, 1), moved.swapaxes(0, 1), by_head(*gradients)

    @jax.jit
    def dense():
        options = dataclasses.asdict(mask) | {"q_positions": positions[0], "scale": 1.0}
        function = functools.partial(attend, backend="dense", **options)
        return *jax.jvp(function, primals, tangents), jax.vjp(function, *primals)[1](cotangent)

    with jax.default_matmul_precision("highest"):
        compare = functools.partial(assert_close, tolerance=tolerance)
        jax.tree.map(compare, kernels(primals), dense())
    if offset < 2**12:  # Otherwise no kernel has run.
        assert not gpu_callbacks.get_races().races_found


@pytest.mark.parametrize(("platform", "target"), [("cuda", "mosaic_gpu"), ("tpu", "tpu_custom")])
@pytest.mark.parametrize(
    ("dtype", "n", "d", "causal"), [(jnp.float32, 301, 100, True), (jnp.bfloat16, 5000, 3, False)]
)
def test_all_four_kernels_lower(platform, target, dtype, n, d, causal):
    derivatives = reference.first_order(backend="pallas", causal=causal)
    batch = [np.stack([x, x]) for x in arrays(0, n, n, d=d, e=d, dtype=dtype)]
    text = (
        jax.jit(jax.vmap(derivatives)).trace(*batch).lower(lowering_platforms=(platform,)).as_text()
    )
    assert text.count(f"custom_call @{target}") == 4


def test_float64_is_kept(x64):
    primals = arrays(0, 2, 5, dtype="float64")
    assert_close(pallas(*primals), reference.attention(*primals), 1e-14)


@pytest.mark.parametrize(
    ("heads", "n", "d", "kernels"), [(8, 2048, 64, 1), (8, 2**20, 64, 0), (2**17, 32, 8, 0)]
)
def test_the_tpu_kernel_hands_over_where_its_padding_would_be_large(heads, n, d, kernels):
    x = jax.ShapeDtypeStruct((n, heads, d), jnp.bfloat16)
    text = jax.jit(pallas).trace(x, x, x).lower(lowering_platforms=("tpu",)).as_text()
    assert text.count("custom_call @tpu_custom") == kernels


def test_positions_too_far_apart_for_the_kernels_spoil_the_gradient_too(x64):
    q, k, v, _ = arrays(0, 3, 3)

    @jax.jit
    def gradient(times):
        options = {"causal": True, "q_positions": times, "k_positions": times}
        return jax.grad(lambda v: pallas(q, k, v, **options).sum())(v)

    assert np.isfinite(gradient(2**40 + np.arange(3))).all()
    assert np.isnan(gradient(2**40 * np.arange(3))).all()
