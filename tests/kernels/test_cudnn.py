"""The folding of log-weights. Without a GPU, the folded arrays go through XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from measureformer.kernels import _cudnn, attend
from tests.kernels import reference
from tests.kernels.reference import arrays, assert_close, assert_first_order

pytestmark = pytest.mark.full_xla

cudnn = functools.partial(attend, backend="cudnn")


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_three_half_columns_keep_a_float32_log_weight(half):
    bias = -np.geomspace(1e-3, 1e6, 200, dtype=np.float32)[:, None]
    fold = jax.jit(_cudnn.fold, static_argnums=3)
    folded = fold(np.zeros((1, 1, 1), np.float32), np.zeros((200, 1, 1), np.float32), bias, half)
    q, k = (np.asarray(x[:, 0].astype(half), float) for x in folded)
    np.testing.assert_allclose(k @ q.T, bias, rtol=2e-7, atol=1e-7)


@pytest.mark.parametrize("half", [jnp.bfloat16, jnp.float16])
def test_large_log_weights_keep_their_small_differences(half):
    q, k, v, log_weights = arrays(0, 9, 14, heads=4, groups=2, dtype=half, padding=2)
    # The keys after the third matter only through their scores, which cancel a log-weight of -512.
    q[:, :, 0], k[:, :, 0] = 2, np.where(np.arange(14) < 3, 0, 512)[:, None]
    log_weights[:, 3:] -= 512
    k[:2] = v[:2] = np.nan
    out = cudnn(q, k, v, log_weights, scale=0.5)
    assert out.dtype == half
    expected = reference.attention(q, k, v, log_weights, scale=0.5)
    assert_close(out, expected, 2 * jnp.finfo(half).eps)


@pytest.mark.parametrize(
    "options",
    [
        {"causal": True},
        {"window": 2},
        {"causal": True, "q_positions": np.arange(9) - 1, "k_positions": np.arange(13) // 2},
    ],
)
def test_masks_and_gradients(options):
    primals = arrays(1, 9, 13, e=9, dtype=jnp.bfloat16, padding=2)

    def results(backend, dtype):
        function = functools.partial(attend, backend=backend, **options)
        out, pull = jax.vjp(function, *(x.astype(dtype) for x in primals[:3]), primals[3])
        return out, *pull(jnp.ones_like(out))

    run = jax.jit(results, static_argnums=(0, 1))
    ours, exact = run("cudnn", jnp.bfloat16), run("dense", jnp.float32)
    assert not ours[0][0].any()
    for actual, expected in zip(ours, exact, strict=True):
        assert_close(actual, expected, 0.03)


def test_no_weights_and_a_traced_scale():
    q, k, v, _ = arrays(2, 9, 14, dtype=jnp.bfloat16)
    out = jax.jit(lambda scale: cudnn(q, k, v, scale=scale))(-0.5)
    assert_close(out, reference.attention(q, k, v, scale=-0.5), 0.02)


@pytest.mark.parametrize("causal", [False, True])
def test_odd_lengths_without_weights_in_both_modes(causal):
    functions = (functools.partial(f, causal=causal) for f in (cudnn, reference.attention))
    assert_first_order(*functions, arrays(3, 9, 5, dtype=jnp.bfloat16)[:3], 0.02)


@pytest.mark.parametrize("batched", range(5))
def test_vmap_over_any_one_argument(batched):
    members = [[*arrays(seed, 9, 9, heads=4, groups=2, dtype=jnp.bfloat16)] for seed in (4, 5)]
    members = [[*member, np.arange(9) // (1 + index)] for index, member in enumerate(members)]

    def one(function, argument):
        *primals, positions = *members[0][:batched], argument, *members[0][batched + 1 :]
        return function(*primals, causal=True, k_positions=positions)

    batch = np.stack([member[batched] for member in members])
    expected = np.stack([one(reference.attention, argument) for argument in batch])
    assert_close(jax.jit(jax.vmap(functools.partial(one, cudnn)))(batch), expected, 0.02)


@pytest.mark.parametrize(
    ("capability", "d", "message"),
    [(9.0, 256, "up to 256"), (8.9, 128, "up to 128"), (7.5, 8, "Ampere")],
)
def test_what_a_card_cannot_do_is_refused(monkeypatch, capability, d, message):
    monkeypatch.setattr(_cudnn, "compute_capability", lambda: capability)
    with pytest.raises(ValueError, match=message):
        cudnn(*arrays(0, 2, 2, d=d, dtype=jnp.bfloat16))


def test_the_widest_heads_at_an_odd_length():
    q, k, v, _ = arrays(6, 4, 5, d=256, dtype=jnp.bfloat16)
    assert_close(cudnn(q, k, v), reference.attention(q, k, v), 0.02)
