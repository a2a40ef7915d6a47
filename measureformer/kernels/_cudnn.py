"""The cuDNN backend, which takes no bias per key, so log-weights ride in extra key columns.

One half-precision number keeps 8 or 11 bits. Three columns, each holding what the earlier ones
lost, keep a float32 log-weight, and the kernel adds them up in its float32 accumulator.
"""

import dataclasses
import functools
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer.kernels._problem import (
    Problem,
    centred_keys,
    order,
    prepare,
    relative,
    rescaling_values,
)
from measureformer.kernels._tiled import tiled
from measureformer.kernels._tiles import in_any_of_batch

_WIDEST = 256
# The queries' entry in the first extra column, which extends the short range of float16.
_LEVER = 1024.0
# The kernel rounds scores and their log-sum-exp to float32. Up to this size, that costs a share no
# more than float16's own rounding.
_LARGEST_SCORE = 2.0**12


def cudnn(problem: Problem) -> Array:
    """Attention by cuDNN's fused kernel on a GPU; elsewhere the same arrays go through XLA."""
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            f'backend="cudnn" takes bfloat16 or float16, got {problem.dtype}. '
            'Cast q, k and v, or use backend="tiled".'
        )
    if _width(problem) > _WIDEST:
        raise ValueError(
            f'backend="cudnn" takes head dimensions up to {_WIDEST}, less 3 for log-weights, got '
            f'{problem.q.shape[2]} and {problem.v.shape[2]}. Use backend="tiled".'
        )
    # The kernel applies a constant scale in float32, which spares q a second rounding.
    if isinstance(problem.scale, numbers.Real) and 1e-3 <= float(problem.scale) <= 1e3:
        return _cudnn(dataclasses.replace(problem, scale=1.0), float(problem.scale))
    return _cudnn(problem, 1.0)


def _width(problem: Problem) -> int:
    extra = 0 if problem.log_weights is None else 3
    width = max(problem.q.shape[2] + extra, problem.v.shape[2])
    return width + -width % 8


def fold(q: Array, k: Array, bias: Array, dtype: jnp.dtype) -> tuple[Array, Array]:
    """Extend q and k, in float32, so that q·k gains `bias` [n, g] even once rounded to `dtype`."""
    half = jnp.finfo(dtype)
    # A cast there and back could be optimised away.
    rounded = functools.partial(
        lax.reduce_precision, exponent_bits=half.nexp, mantissa_bits=half.nmant
    )
    floor = -min(float(half.max) * _LEVER / 2, 2.0**100)
    bias = jnp.where(bias < floor, floor, bias)
    first = lax.stop_gradient(rounded(bias / _LEVER))
    second = rounded(bias - _LEVER * first)
    third = lax.stop_gradient(bias - _LEVER * first - second)
    levers = jnp.broadcast_to(jnp.array([_LEVER, 1, 1], q.dtype), (*q.shape[:2], 3))
    pieces = jnp.stack([first, second, third], axis=-1)
    return jnp.concatenate([q, levers], axis=-1), jnp.concatenate([k, pieces], axis=-1)


def _kernel(q: Array, k: Array, v: Array, **options: Any) -> Array:
    if jax.default_backend() == "gpu":
        return jax.nn.dot_product_attention(q, k, v, implementation="cudnn", **options)
    # A CPU has no float16 product with a float32 accumulator. Widening changes no entry.
    wide = (x.astype(jnp.float32) for x in (q, k, v))
    return jax.nn.dot_product_attention(*wide, implementation="xla", **options).astype(q.dtype)


@functools.partial(jax.jit, static_argnums=1)
@rescaling_values
def _cudnn(problem: Problem, scale: float) -> Array:
    def on_tiles() -> Array:
        return tiled(dataclasses.replace(problem, scale=scale * problem.scale))

    is_mild = _is_mild(lax.stop_gradient(prepare(problem)), scale, problem.dtype)
    return lax.cond(in_any_of_batch(~is_mild), on_tiles, lambda: _fused(problem, scale))


def _is_mild(p: Problem, scale: float, half: jnp.dtype) -> Array:
    """Whether the scaled queries fit the half type, and every query's top score is small."""
    q, k = jnp.abs(p.scale * p.q), centred_keys(p)
    largest = scale * jnp.linalg.norm(q, axis=2).max() * jnp.linalg.norm(k, axis=2).max()
    if p.mask:
        # A query may see only the lightest keys.
        largest -= jnp.where(p.log_weights == -jnp.inf, 0, relative(p.log_weights)).min()
    return (largest <= _LARGEST_SCORE) & (q.max() <= float(jnp.finfo(half).max))


def _fused(problem: Problem, scale: float) -> Array:
    p = prepare(problem)
    (m, heads, _), (n, groups, e) = p.q.shape, p.v.shape
    q, k = p.scale * p.q, centred_keys(p)
    if problem.log_weights is not None:
        q, k = fold(q, k, relative(p.log_weights).T / scale, problem.dtype)

    def widen(x: Array, rows: int) -> Array:
        padding = (0, rows), (0, 0), (0, _width(problem) - x.shape[2])
        return jnp.pad(x.astype(problem.dtype), padding)

    kernel = functools.partial(_kernel, scale=scale)
    in_row_order = problem.q_positions is None and problem.k_positions is None
    if not p.mask or (in_row_order and p.mask.window is None):
        # A query that sees only padding averages its values, which are zero.
        return kernel(widen(q, 0), widen(k, 0), widen(p.v, 0), is_causal=p.mask.causal)[:, :, :e]

    # Any other mask goes as an array, with which cuDNN's gradient needs even lengths.
    seen = p.mask.sees(order(p.q_positions)[:, None], order(p.k_positions)[None, :])
    mask = jnp.pad(seen, ((0, m % 2), (0, n % 2)))[None, None]
    out = kernel(widen(q, m % 2), widen(k, n % 2), widen(p.v, n % 2), mask=mask)[:m, :, :e]
    sees_mass = (seen[:, None, :] & (p.log_weights != -jnp.inf)[None]).any(axis=2)
    return jnp.where(jnp.repeat(sees_mass, heads // groups, axis=1)[:, :, None], out, 0)
