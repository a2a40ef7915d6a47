"""The cuDNN backend, which takes no bias per key, so log-weights ride in extra key columns.

One half-precision number keeps 8 or 11 bits. Three columns, each holding what the earlier ones
lost, keep a float32 log-weight, and the kernel adds them up in its float32 accumulator.
"""

import dataclasses
import functools
import numbers

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer import _base
from measureformer.kernels._cards import compute_capability
from measureformer.kernels._linear import in_linear_memory
from measureformer.kernels._operation import Operation, lower_with_devices
from measureformer.kernels._problem import (
    Problem,
    centred_keys,
    order,
    prepare,
    relative,
    rescaling_values,
)
from measureformer.kernels._scores import LARGEST_HALF_SCORE
from measureformer.kernels._sweep import widen
from measureformer.kernels._tiles import in_any_of_batch

# The queries' entry in the first extra column, which extends the short range of float16.
_LEVER = 1024.0


def cudnn(problem: Problem) -> Array:
    """Attention by cuDNN's fused kernel on a GPU; elsewhere the same arrays go through XLA."""
    if problem.dtype not in (jnp.bfloat16, jnp.float16):
        raise TypeError(
            f'backend="cudnn" takes bfloat16 or float16, got {problem.dtype}. '
            'Cast q, k and v, or use backend="tiled".'
        )
    capability = compute_capability()
    if capability is not None and capability < 8:
        raise ValueError(
            'backend="cudnn" needs an NVIDIA GPU of compute capability 8.0 (Ampere) or more. This '
            f'one has {capability}. Use backend="auto".'
        )
    widest = 128 if capability is not None and capability < 9 else 256
    if _width(problem, problem.log_weights is not None) > widest:
        raise ValueError(
            f'On this device backend="cudnn" takes head dimensions up to {widest}, less 3 for '
            f"log-weights, got {problem.q.shape[2]} and "
            f'{problem.v.shape[2]}. Use backend="auto".'
        )
    if _width(problem, _is_folded(problem)) > widest:
        return in_linear_memory(problem)
    # The kernel applies a constant scale in float32, which spares q a second rounding.
    if isinstance(problem.scale, numbers.Real) and 1e-3 <= float(problem.scale) <= 1e3:
        return _cudnn(dataclasses.replace(problem, scale=1.0), float(problem.scale))
    return _cudnn(problem, 1.0)


def _is_folded(problem: Problem) -> bool:
    """The kernel's gradient needs even lengths, and only a log-weight can hide an added key."""
    return problem.log_weights is not None or len(problem.k) % 2 == 1


def _width(problem: Problem, folded: bool) -> int:
    width = max(problem.q.shape[2] + 3 * folded, problem.v.shape[2])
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


def _kernel(scale: float, causal: bool, *arrays: Array) -> Array:
    """Attention on q, k, v and perhaps a mask.

    JAX's own rule for `vmap` needs all of them batched, and it has none for a tangent.
    """

    def through_xla(q: Array, k: Array, v: Array, mask: Array | None = None) -> list[Array]:
        # A CPU has no float16 product with a float32 accumulator. Widening changes no entry.
        wide = (x.astype(jnp.float32) for x in (q, k, v))
        return [attention(*wide, mask=mask, implementation="xla").astype(q.dtype)]

    def through_cudnn(q: Array, k: Array, v: Array, mask: Array | None = None) -> list[Array]:
        return [attention(q, k, v, mask=mask, implementation="cudnn")]

    attention = functools.partial(jax.nn.dot_product_attention, scale=scale, is_causal=causal)
    run = through_xla
    if _base.platform() == "gpu":
        lower_with_devices()
        run = through_cudnn
    operation = Operation(run, plain=through_xla, stacked=True, reversible=True)
    return operation(*(x[None] for x in arrays))[0][0]


@functools.partial(jax.jit, static_argnums=1)
@rescaling_values
def _cudnn(problem: Problem, scale: float) -> Array:
    def on_tiles() -> Array:
        return in_linear_memory(dataclasses.replace(problem, scale=scale * problem.scale))

    is_mild = _is_mild(lax.stop_gradient(prepare(problem)), scale, problem.dtype)
    return lax.cond(in_any_of_batch(~is_mild), on_tiles, lambda: _fused(problem, scale))


def _is_mild(p: Problem, scale: float, half: jnp.dtype) -> Array:
    """Whether the scaled queries fit the half type, and every query's top score is small."""
    q, k = jnp.abs(p.scale * p.q), centred_keys(p)
    largest = scale * jnp.linalg.norm(q, axis=2).max() * jnp.linalg.norm(k, axis=2).max()
    if p.mask:
        # A query may see only the lightest keys.
        largest -= jnp.where(p.log_weights == -jnp.inf, 0, relative(p.log_weights)).min()
    return (largest <= LARGEST_HALF_SCORE) & (q.max() <= float(jnp.finfo(half).max))


def _fused(problem: Problem, scale: float) -> Array:
    p = prepare(problem)
    (m, heads, _), (n, groups, e) = p.q.shape, p.v.shape

    def evened(x: Array, fill: float = 0.0) -> Array:
        return jnp.pad(x, [(0, len(x) % 2)] + [(0, 0)] * (x.ndim - 1), constant_values=fill)

    q, k, v = map(evened, (p.scale * p.q, centred_keys(p), p.v))
    if _is_folded(problem):
        q, k = fold(q, k, evened(relative(p.log_weights).T / scale, -jnp.inf), problem.dtype)
    width = _width(problem, _is_folded(problem))
    vectors = [widen(x.astype(problem.dtype), width) for x in (q, k, v)]

    in_row_order = problem.q_positions is None and problem.k_positions is None
    if not p.mask or (in_row_order and p.mask.window is None):
        # A query that sees only padding averages its values, which are zero.
        return _kernel(scale, p.mask.causal, *vectors)[:m, :, :e]

    # Any other mask goes as an array.
    seen = p.mask.sees(order(p.q_positions)[:, None], order(p.k_positions)[None, :])
    out = _kernel(scale, False, *vectors, jnp.pad(seen, ((0, m % 2), (0, n % 2)))[None])[:m, :, :e]
    sees_mass = (seen[:, None, :] & (p.log_weights != -jnp.inf)[None]).any(axis=2)
    return jnp.where(jnp.repeat(sees_mass, heads // groups, axis=1)[:, :, None], out, 0)
