"""The reference backend: the whole score matrix at once, differentiated by JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer import _base
from measureformer.kernels._cards import compute_capability
from measureformer.kernels._problem import (
    Problem,
    ScoreBias,
    bias_keys,
    broadcast_bias,
    centred_keys,
    is_ordinary,
    late_factor,
    order,
    prepare,
    rescaling_values,
)
from measureformer.kernels._scores import differentiable_sum, divisor, highest

_BLOCK = 2**22  # scores held at a time
_MANY = 256  # keys, from which one query takes less time than copying them does


def in_blocks(problem: Problem, score_bias: ScoreBias | None = None) -> Array:
    """`dense` on a few queries at a time, in memory linear in the number of keys."""
    m, heads, _ = problem.shape
    rows = max(1, _BLOCK // (heads * len(problem.k)))
    if m <= rows:
        return dense(problem, score_bias)

    def one(query: tuple[Array, Array]) -> Array:
        q, position = query
        alone = dataclasses.replace(problem, q=q[None], q_positions=position[None])
        return dense(alone, score_bias)[0]

    positions = jnp.arange(m) if problem.q_positions is None else problem.q_positions
    return lax.map(one, (problem.q, positions), batch_size=rows)


def dense(problem: Problem, score_bias: ScoreBias | None = None) -> Array:
    """Attention through an [h, m, n] array of scores."""
    if score_bias is None and _is_step(problem):
        return _one_query(problem)
    if score_bias is None:
        return _dense(problem, None, _multiplies_in_bfloat16(problem))
    # Called outside the compiled function, it may close over anything.
    p = prepare(problem)
    bias = score_bias(p.q, bias_keys(p), p.q_positions, p.k_positions)
    return _dense(problem, broadcast_bias(bias, p.q, p.k))


def _multiplies_in_bfloat16(problem: Problem) -> bool:
    if problem.dtype != jnp.bfloat16 or jax.default_matmul_precision.value is not None:
        return False
    capability = compute_capability()
    return _base.platform() == "tpu" if capability is None else capability >= 8


@functools.partial(jax.jit, static_argnums=2)
@rescaling_values
def _dense(problem: Problem, bias: Array | None, in_bfloat16: bool = False) -> Array:
    p = prepare(problem)
    (m, heads, d), (_, groups, e) = p.q.shape, p.v.shape
    # Heads go first by hand: the layouts that XLA would choose make the products twice as slow.
    q = jnp.moveaxis((p.scale * p.q).reshape(m, groups, heads // groups, d), 0, 2)
    k, v = centred_keys(p).swapaxes(0, 1), p.v.swapaxes(0, 1)
    # Unlike a cast, this algorithm leaves the derivatives between the products in float32.
    precision = lax.DotAlgorithmPreset.BF16_BF16_F32 if in_bfloat16 else None
    factor = late_factor(p.scale, jnp.bfloat16 if in_bfloat16 else q.dtype)
    products = factor * jnp.einsum("grmd,gnd->grmn", q / factor, k, precision=precision)
    mass, total = _softmax(p, products, bias)
    mix = functools.partial(jnp.einsum, "grmn,gne->grme", precision=precision)
    # Dividing last is quicker, but a rounded cotangent would then not cancel the values' mean.
    out = mix(mass / total, v) if in_bfloat16 else mix(mass, v) / total
    return out.reshape(heads, m, e).swapaxes(0, 1).astype(problem.dtype)


def _is_step(problem: Problem) -> bool:
    is_shaped = len(problem.q) == 1 and len(problem.k) >= _MANY and problem.log_weights is None
    return is_shaped and _base.platform() == "cpu"  # An accelerator would stall at its branch.


@jax.jit
def _one_query(problem: Problem) -> Array:
    """A step of generation. Ordinary keys and values are read where they lie, and never copied."""

    def in_place() -> Array:
        p = prepare(problem)
        (_, heads, d), (n, groups, e) = p.q.shape, p.v.shape
        # One product serves all key heads, as a query is 0 beside those that it does not read.
        is_own = jnp.eye(groups, dtype=bool)[:, None, :, None]
        q = jnp.where(is_own, (p.scale * p.q).reshape(groups, -1, 1, d), 0).reshape(heads, -1)
        products = lax.optimization_barrier(p.k.reshape(n, -1) @ lax.optimization_barrier(q.T))
        mass, total = _softmax(p, products.T.reshape(groups, -1, 1, n), None)
        sums = (mass.reshape(heads, n) @ p.v.reshape(n, -1)).reshape(groups, -1, groups, e)
        out = jnp.where(is_own, sums, 0).sum(axis=2, keepdims=True) / total
        return out.reshape(1, heads, e).astype(problem.dtype)

    return lax.cond(is_ordinary(prepare(problem)), in_place, lambda: _dense(problem, None))


def _softmax(p: Problem, products: Array, bias: Array | None) -> tuple[Array, Array]:
    """Each key's mass and each query's total, for products [g, h / g, m, n]."""
    log_weights = jnp.broadcast_to(p.log_weights[:, None, None, :], products.shape)
    bias = None if bias is None else bias.reshape(products.shape)
    scores = differentiable_sum(products, log_weights, bias)
    if p.mask:
        seen = p.mask.sees(order(p.q_positions)[:, None], order(p.k_positions)[None, :])
        scores = scores.where(seen[None, None])
    over_keys = functools.partial(jnp.max, axis=-1, keepdims=True)
    top = highest(lax.stop_gradient(scores), over_keys)
    mass = jnp.exp(scores.below(top))
    return mass, divisor(mass.sum(axis=-1, keepdims=True), top)
