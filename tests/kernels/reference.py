"""Weighted attention and its tangent in NumPy float64, straight from the formulas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.kernels import attend


def arrays(seed, m, n, *, heads=2, groups=1, d=3, e=2, dtype="float32", padding=0):
    """Random q, k, v and log-weights [g, n], of which the first `padding` keys have no mass."""
    rng = np.random.default_rng(seed)
    shapes = (m, heads, d), (n, groups, d), (n, groups, e), (groups, n)
    q, k, v, log_weights = (rng.normal(size=shape) for shape in shapes)
    log_weights[:, :padding] = -np.inf
    wide = jnp.promote_types(dtype, "float32")
    return q.astype(dtype), k.astype(dtype), v.astype(dtype), log_weights.astype(wide)


def attention(
    q,
    k,
    v,
    log_weights=None,
    *,
    scale=None,
    causal=False,
    window=None,
    q_positions=None,
    k_positions=None,
    bias=0.0,
):
    """Complex input gives derivatives by the complex step."""
    q, k, v = (np.asarray(x) for x in (q, k, v))
    q, k, v = (x if np.iscomplexobj(x) else x.astype(float) for x in (q, k, v))
    (m, heads, d), (n, groups, _) = q.shape, k.shape
    log_weights = np.broadcast_to(0.0 if log_weights is None else log_weights, (groups, n))
    p = np.arange(m) if q_positions is None else np.reshape(q_positions, (m, -1))[:, 0]
    r = np.arange(n) if k_positions is None else np.reshape(k_positions, (n, -1))[:, 0]
    gap = p.astype(np.int64)[:, None] - r.astype(np.int64)
    seen = ((gap >= 0) | (not causal)) & (np.abs(gap) < (window or np.inf))
    bias, out = np.broadcast_to(bias, (heads, m, n)), []
    for head in range(heads):
        group = head // (heads // groups)
        live = log_weights[group].real > -np.inf
        scores = (d**-0.5 if scale is None else scale) * q[:, head] @ k[live, group].T
        scores = scores + log_weights[group, live] + bias[head][:, live]
        top = np.where(seen[:, live], scores.real, -1e300).max(axis=1, initial=-1e300)
        mass = np.exp(np.where(seen[:, live], scores - top[:, None], 0)) * seen[:, live]
        total = mass.sum(axis=1, keepdims=True)
        out.append(mass @ v[live, group] / np.where(total == 0, 1, total))
    return np.stack(out, axis=1)


def tangent(function, primals, tangents):
    """The directional derivative by the complex step, which is exact to rounding."""
    step = 1e-30
    pairs = zip(primals, tangents, strict=True)
    moved = [np.asarray(x, float) + 1j * step * np.asarray(dx, float) for x, dx in pairs]
    return function(*moved).imag / step


def first_order(**options):
    """A program with the value, the tangent and the gradients of `attend`."""

    def derivatives(*primals):
        out, push = jax.linearize(functools.partial(attend, **options), *primals)
        return push(*primals), jax.linear_transpose(push, *primals)(out)

    return derivatives


def assert_close(actual, expected, tolerance):
    """Agreement to `tolerance` times the largest expected entry."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= tolerance * np.abs(expected).max()


def assert_first_order(function, reference, primals, tolerance):
    """Check the value, the JVP and the gradient in each argument against the reference."""
    rng = np.random.default_rng(1)
    tangents = tuple(rng.normal(size=x.shape).astype(x.dtype) for x in primals)
    expected = reference(*primals)
    cotangent = rng.normal(size=expected.shape).astype(primals[0].dtype)

    @jax.jit
    def derivatives(primals, tangents, cotangent):
        out, push = jax.linearize(function, *primals)
        return out, push(*tangents), jax.linear_transpose(push, *primals)(cotangent)

    out, pushed, gradients = derivatives(primals, tangents, cotangent)
    assert out.dtype == primals[0].dtype
    assert_close(out, expected, tolerance)
    total = 0
    for index, gradient in enumerate(gradients):
        alone = [dx * (i == index) for i, dx in enumerate(tangents)]
        partial = tangent(reference, primals, alone)
        terms = np.asarray(gradient, float) * np.asarray(tangents[index], float)
        wanted = (partial * cotangent.astype(float)).sum()
        assert abs(terms.sum() - wanted) <= 4 * tolerance * max(np.linalg.norm(terms), 1e-2), index
        total = total + partial
    assert_close(pushed, total, 4 * tolerance)


def assert_batched_curvature_is_dense(backend, primals, positions, tolerance):
    """Check second derivatives against the dense backend, under vmap over the keys' positions."""
    q, k, v, log_weights = primals

    def curvature(backend, positions):
        def loss(q, log_weights):
            out = attend(q, k, v, log_weights, causal=True, k_positions=positions, backend=backend)
            return jnp.sin(out).sum()

        return jax.jvp(jax.grad(loss, (0, 1)), (q, log_weights), (q, log_weights))

    ours, dense = (
        jax.jit(jax.vmap(functools.partial(curvature, name)))(positions)
        for name in (backend, "dense")
    )
    jax.tree.map(functools.partial(assert_close, tolerance=tolerance), ours, dense)
