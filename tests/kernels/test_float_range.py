"""Every backend against float64 NumPy, in value, tangent and gradient, over the float range.

Queries and keys are small multiples of powers of two, so their products are exact in any type and
every error is the kernel's own. An error is measured against the size of the terms that are summed.
"""

import functools
from typing import NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from measureformer.kernels import attend
from tests.kernels.reference import arrays, assert_close, attention

pytestmark = pytest.mark.full_xla


class Inputs(NamedTuple):
    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    log_weights: np.ndarray


def draw(seed, m, n):
    """One head. The last column is free to move every score: it is 1 in k and 0 in q."""
    rng = np.random.default_rng(seed)
    q, k = (rng.integers(-12, 13, (length, 3)) / 8 for length in (m, n))
    q[:, -1], k[:, -1] = 0, rng.choice([1, 1, 1, -1], n)
    return Inputs(q, k, rng.normal(size=(n, 2)), rng.integers(-16, 17, n) / 8)


def top_score(x, top):
    """Moves each query's best product to within 1/64 of `top`, by a change of that column."""
    q, k = x.q.copy(), x.k.copy()
    k[:, -1] = 1
    k[-1, -1] = -np.sign(top)  # One loser on the far side keeps the keys from being centred.
    q[:, -1] = np.round(64 * (top - (q @ k.T + x.log_weights)[:, :-1].max(axis=1))) / 64
    return x._replace(q=q, k=k)


def sharpened(x, power):
    return x._replace(q=x.q * 2.0**power)


def repeated(x, power):
    return sharpened(x._replace(k=x.k[np.arange(len(x.k)) % 3]), power)


def offset_keys(x, power):
    return x._replace(k=x.k + np.array([2.0**power, 0, 0]))


def offset_weights(x, offset, share=1.0):
    first = np.arange(len(x.k)) < share * len(x.k)
    return x._replace(log_weights=np.where(first, offset, x.log_weights))


def padded(x):
    absent = np.arange(len(x.k)) % 3 == 0
    k, v = (np.where(absent[:, None], np.nan, y) for y in (x.k, x.v))
    return Inputs(x.q, k, v, np.where(absent, -np.inf, x.log_weights))


def sized_values(x, power):
    return x._replace(v=x.v * 2.0**power)


def sweep(x, dtype):
    """The inputs that have broken a kernel, and their neighbours."""
    info = np.finfo(dtype)
    edge, most = np.log(float(info.max)), info.maxexp
    for top in np.r_[edge + np.arange(-8, 1.5, 0.5), 62:66, -18:-14, -edge + np.arange(-2, 6)]:
        yield f"top score {top:.1f}", top_score(x, top)
    for power in (-most // 2, 3, 6, 12, 26, most // 2):
        yield f"products of 2^{power}", sharpened(x, power)
        yield f"repeated keys, products of 2^{power}", repeated(x, power)
    for power in (8, info.nmant - 4):
        yield f"keys near 2^{power}", offset_keys(x, power)
    for offset in (-100, 100, -1e4, -1e7, 1e7, -1e9, -1e30, float(info.min), float(info.max)):
        yield f"log-weights of {offset:g}", offset_weights(x, offset)
        yield f"some log-weights of {offset:g}", offset_weights(x, offset, 0.3)
    for power in (most - 12, most // 2, -most // 2, 30 - most):
        yield f"values of 2^{power}", sized_values(x, power)
        yield f"values of 2^{power}, top score 60", top_score(sized_values(x, power), 60)
    yield "padding", padded(x)
    yield "padding, sharp", padded(repeated(x, 12))


def expected(x, dx, cotangent, seen):
    """The output, its tangent and the four gradients, each with the size of its terms."""
    live = x.log_weights > -np.inf
    q, k, v = x.q, np.where(live[:, None], x.k, 0), np.where(live[:, None], x.v, 0)
    # Softmax ignores a shift of the keys, and so must the sizes.
    k = k - np.clip(0, k[live].min(axis=0), k[live].max(axis=0))
    seen, products = seen & live, q @ k.T
    with np.errstate(all="ignore"):
        scores = np.where(seen, products / 2 + x.log_weights / 2, -np.inf)
        best = scores.argmax(axis=1)[:, None]
        gaps = products - np.take_along_axis(products, best, 1)
        gaps = np.where(seen, gaps + (x.log_weights - x.log_weights[best]), -np.inf)
        p = np.where(seen.any(axis=1, keepdims=True), softmax(gaps, axis=1), 0)

    def formulas(q, k, v, dq, dk, dv, dw, cotangent, sign):
        out = p @ v
        ds = p * (dq @ k.T + q @ dk.T + dw)
        pushed = ds @ v + sign * ds.sum(axis=1, keepdims=True) * out + p @ dv
        pulled = p * (cotangent @ v.T + sign * (cotangent * out).sum(axis=1, keepdims=True))
        return out, pushed, pulled @ k, pulled.T @ q, p.T @ cotangent, pulled.sum(axis=0)

    terms = q, k, v, *dx, cotangent
    with np.errstate(over="ignore", invalid="ignore"):
        return formulas(*terms, -1), formulas(*map(np.abs, terms), 1)


@functools.partial(jax.jit, static_argnames=("backend", "causal", "window", "score_bias"))
def first_order(x, dx, cotangent, **options):
    def one_head(q, k, v, log_weights):
        return attend(q[:, None], k[:, None], v[:, None], log_weights, scale=1.0, **options)[:, 0]

    out, push = jax.linearize(one_head, *x)
    return out, push(*dx), *jax.linear_transpose(push, *x)(cotangent)


def wrong_parts(x, dtype, tolerance=2**7, **options):
    """The names of the results that miss by more than `tolerance` roundings of their terms."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    x = Inputs(*(y.astype(dtype) for y in x))
    dx = Inputs(*(rng.normal(size=y.shape).astype(dtype) for y in x))
    dx = dx._replace(v=dx.v * np.nanmax(np.abs(x.v)))
    cotangent = rng.normal(size=(len(x.q), x.v.shape[1])).astype(dtype)
    gap = np.arange(len(x.q))[:, None] - np.arange(len(x.k))
    seen = ((gap >= 0) | (not options.get("causal"))) & (abs(gap) < options.get("window", np.inf))
    wanted, sizes = expected(*jax.tree.map(np.float64, (x, dx, cotangent)), seen)
    names = "output", "tangent", *(f"gradient in {name}" for name in Inputs._fields)
    found = first_order(x, dx, cotangent, **options)
    return [
        name
        for name, ours, right, size in zip(names, found, wanted, sizes, strict=True)
        if size.max() < info.max / 4
        and not np.abs(ours - right).max() <= tolerance * (info.eps * size.max() + info.tiny)
    ]


MASKS = {"no mask": {}, "causal": {"causal": True}, "window": {"window": 5}}


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_the_exact_backends(backend, mask, dtype, small_tiles):
    cases = sweep(draw(0, 35, 37), dtype)
    wrong = {name: wrong_parts(x, dtype, backend=backend, **MASKS[mask]) for name, x in cases}
    assert not {name: parts for name, parts in wrong.items() if parts}


@pytest.mark.parametrize(("m", "n"), [(256, 256), (256, 257), (513, 1025)])
def test_either_side_of_the_default_backends_thresholds(m, n):
    wrong = {name: wrong_parts(x, "f4") for name, x in sweep(draw(1, m, n), "f4")}
    assert not {name: parts for name, parts in wrong.items() if parts}


@pytest.mark.parametrize("bias", [None, lambda *_: -3.0], ids=["no bias", "bias"])
def test_the_accelerators_tiles(as_on_an_accelerator, small_tiles, bias):
    options = {"backend": "tiled", "causal": True, "score_bias": bias}
    wrong = {name: wrong_parts(x, "f4", **options) for name, x in sweep(draw(0, 34, 39), "f4")}
    assert not {name: parts for name, parts in wrong.items() if parts}


def test_the_accelerators_sweeps_round_large_products_alike(as_on_an_accelerator):
    q, k, v, _ = arrays(0, 3, 700, d=64)
    gradient = jax.jit(jax.grad(lambda v, q, k: attend(q, k, v, backend="tiled").sum()))
    for size in 1e3, 1e7, 1e9:
        assert gradient(v, size * q, k)[..., 0].sum() == pytest.approx(6, rel=1e-5)


def test_the_fused_kernels():
    cases = sweep(draw(2, 20, 150), "f4")
    wrong = {name: wrong_parts(x, "f4", backend="pallas", causal=True) for name, x in cases}
    assert not {name: parts for name, parts in wrong.items() if parts}


def test_interpolation():
    """Its checks accept 2e-5 in the output, and a digit or two less in derivatives."""
    cases = sweep(draw(3, 2048, 600), "f4")
    flat = {name: x._replace(q=x.q[:, :1], k=x.k[:, :1]) for name, x in cases if "top" not in name}
    wrong = {name: wrong_parts(x, "f4", 2**14, backend="chebyshev") for name, x in flat.items()}
    assert not {name: parts for name, parts in wrong.items() if parts}


@pytest.mark.parametrize("backend", ["dense", "tiled"])
@given(
    seed=st.integers(0, 2**16),
    product=st.integers(-60, 60),
    values=st.integers(-90, 110),
    offset=st.floats(width=32, allow_nan=False, allow_infinity=False),
    share=st.floats(0, 1),
    repeats=st.booleans(),
)
def test_several_extremes_at_once(
    backend, small_tiles, seed, product, values, offset, share, repeats
):
    x = (repeated if repeats else sharpened)(draw(seed, 35, 37), product)
    x = offset_weights(sized_values(x, values), offset, share)
    assert not wrong_parts(x, "f4", backend=backend, causal=True)


@pytest.mark.parametrize("backend", ["dense", "tiled"])
@pytest.mark.parametrize("offset", [-1e9, 1e7, -3e38])
def test_a_constant_in_the_bias_changes_nothing(backend, offset):
    q, k, v, log_weights = arrays(0, 20, 30)
    bias = lambda q, k, p, r: jnp.full((1, 1, 1), offset)  # noqa: E731
    out = attend(q, k, v, log_weights, score_bias=bias, backend=backend)
    assert_close(out, attention(q, k, v, log_weights), 2e-6)


def assert_constants_keep_their_digits(backend):
    q, k, v, log_weights = arrays(1, 20, 30, padding=3)
    log_weights -= 1e7
    out = jax.jit(lambda v: attend(q, k, v, log_weights, backend=backend))(v)
    assert_close(out, attention(q, k, v, log_weights), 2e-6)
    # With a cotangent of ones, the values' gradient is the attention that each key receives.
    total = jax.jit(jax.grad(lambda v: attend(q, k, v, log_weights, backend=backend).sum()))(v)
    shares = attention(q, k, np.eye(30)[:, None], log_weights).sum(axis=(0, 1))
    assert_close(total[:, 0, 0], shares, 2e-6)


@pytest.mark.parametrize("backend", ["dense", "tiled", "pallas"])
def test_scores_that_the_compiler_could_fold(backend):
    assert_constants_keep_their_digits(backend)


def test_scores_that_the_compiler_could_fold_on_an_accelerator(as_on_an_accelerator):
    assert_constants_keep_their_digits("tiled")


def test_gaussian_input_whose_top_scores_lie_just_below_overflow():
    q, k, v = np.random.default_rng(2).normal(size=(3, 512, 8, 16)).astype("f4")
    assert_close(attend(4 * q, 4 * k, v), attention(4 * q, 4 * k, v), 1e-4)


@pytest.mark.parametrize("backend", ["dense", "tiled", "pallas"])
def test_shares_sum_to_one_when_products_are_large_and_rounded(backend):
    q, k, v = np.random.default_rng(0).normal(size=(3, 300, 1, 2)).astype("f4")
    k = np.repeat(k[:30], 10, axis=0)
    gradient = jax.grad(lambda v: attend(1e4 * q, 1e4 * k, v, backend=backend)[..., 0].sum())(v)
    assert gradient.sum() == pytest.approx(300, rel=1e-5)


def test_interpolation_is_refused_where_only_its_slope_is_wrong():
    k, v = np.random.default_rng(0).normal(size=(2, 1024, 1, 1)).astype("f4")
    k[-1] = 1e4
    q, log_weights = np.zeros((4096, 1, 1), "f4"), np.r_[np.zeros(1023), -100]
    slopes = jax.grad(lambda q: attend(q, k, v, log_weights, backend="chebyshev").sum())(q)
    covariance = np.cov(k[:-1].ravel(), v[:-1].ravel(), bias=True)[0, 1]
    np.testing.assert_allclose(slopes, covariance, rtol=1e-4)


@pytest.mark.parametrize("backend", ["dense", "tiled"])
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_overflow_give_nan_and_not_a_number_that_looks_right(backend, sign):
    q, k = np.full((1, 1, 1), sign * 1e30, "f4"), np.array([1e30, 3e30], "f4").reshape(2, 1, 1)
    assert np.isnan(attend(q, k, np.ones((2, 1, 1), "f4"), backend=backend)).all()


@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_a_window_at_the_end_of_the_integers(backend):
    q, k, v, _ = arrays(0, 6, 6)
    last = np.arange(6, dtype="i4") + (np.iinfo("i4").max - 5)
    out = attend(q, k, v, window=3, q_positions=last, k_positions=last, backend=backend)
    assert_close(out, attention(q, k, v, window=3), 2e-6)
    with pytest.raises(ValueError, match="cannot hold"):
        attend(q, k, v, causal=True, k_positions=np.arange(6) + 2**40, backend=backend)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_a_constant_in_the_log_weights_changes_nothing(self):
        q, k, v, _ = arrays(0, 20, 30)
        for backend in ("dense", "tiled"):
            run = self.variant(functools.partial(attend, backend=backend))
            assert_close(run(q, k, v, np.full(30, -1e7, "f4")), attention(q, k, v), 2e-6)


@pytest.mark.parametrize("backend", ["dense", "tiled"])
def test_new_values_scales_and_positions_are_not_traced_again(backend):
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def run(primals, scale, positions):
        return attend(*primals, scale=scale, causal=True, k_positions=positions, backend=backend)

    for seed, scale in enumerate((0.5, 40.0)):
        primals, positions = arrays(seed, 9, 9), np.roll(np.arange(9), seed)
        wanted = attention(*primals, scale=scale, causal=True, k_positions=positions)
        assert_close(run(primals, scale, positions), wanted, 1e-5)


@pytest.mark.parametrize(("offset", "size"), [(0, 1), (2.0**17, 1), (0, 1e38), (0, 1e-37)])
def test_one_query_on_many_keys(offset, size):
    rng = np.random.default_rng(0)
    q, k = np.float32(rng.normal(size=(1, 4, 3))), np.float32(rng.normal(size=(300, 2, 3)) + offset)
    v = np.float32(size * rng.uniform(1, 3, (300, 2, 5)))
    scores = np.einsum("hd,nhd->hn", q[0], np.float64(k[:201]).repeat(2, axis=1)) / np.sqrt(3)
    shares = softmax(scores, axis=1)
    expected = np.einsum("hn,nhe->he", shares, np.float64(v[:201]).repeat(2, axis=1))

    def first(v):
        return attend(q, k, v, causal=True, q_positions=np.array([200]))[0]

    np.testing.assert_allclose(first(v), expected, rtol=2e-6)
    slope = jax.grad(lambda v: first(v)[3, 0])(v)
    np.testing.assert_allclose(slope[:201, 1, 0], shares[3], rtol=1e-5)
