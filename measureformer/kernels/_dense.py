"""The reference backend: the whole score matrix at once, differentiated by JAX."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer import _base
from measureformer.kernels._problem import (
    Problem,
    ScoreBias,
    bias_keys,
    broadcast_bias,
    centred_keys,
    is_ordinary,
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
    if score_bias is None:
        return _one_query(problem) if _is_step(problem) else _dense(problem, None)
    # Called outside the compiled function, it may close over anything.
    p = prepare(problem)
    bias = score_bias(p.q, bias_keys(p), p.q_positions, p.k_positions)
    return _dense(problem, broadcast_bias(bias, p.q, p.k))


@jax.jit
@rescaling_values
def _dense(problem: Problem, bias: Array | None) -> Array:
    p = prepare(problem)
    (m, heads, d), (_, groups, e) = p.q.shape, p.v.shape
    # Heads go first by hand: the layouts that XLA would choose make the products twice as slow.
    q = jnp.moveaxis((p.scale * p.q).reshape(m, groups, heads // groups, d), 0, 2)
    k, v = centred_keys(p).swapaxes(0, 1), p.v.swapaxes(0, 1)
    mass, total = _softmax(p, jnp.einsum("grmd,gnd->grmn", q, k), bias)
    out = jnp.einsum("grmn,gne->grme", mass, v) / total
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
