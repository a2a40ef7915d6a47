"""Bellman's recursion over the states that an ensemble can reach.

Arrays here put the sample axis last, as `[N, d, n]`: N and d are tiny, so only n can fill a vector
register.
"""

import functools
import hashlib
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import track
from measureformer.control._actions import Actions
from measureformer.control._ensemble import Ensemble
from measureformer.control._grid import snap

# A compiled call covers at least this many sequence-samples, which hides the cost of dispatch.
_CALL_SIZE = 2**14
_MAX_NESTING = 8
_MAX_REMEMBERED = 2**20


class _Fixed(NamedTuple):
    """The part of the state that no layer changes."""

    targets: jax.Array
    log_masses: jax.Array
    weights: jax.Array


def search(
    actions: Actions, data: Ensemble, depth: int, cells: int | None
) -> tuple[float, tuple[int, ...]]:
    """Return the least risk that `depth` layers reach, and the first sequence that reaches it.

    The first layers are expanded on the host, where equal states merge. The last few are tried
    exhaustively in one compiled call, depth first, so memory does not grow with the search.
    """
    start, fixed = _lay_out(actions, data, cells)
    compiled = 1
    while len(actions) ** compiled * start.shape[2] < _CALL_SIZE and compiled < _MAX_NESTING:
        compiled += 1
    known: dict[tuple[int, bytes], tuple[float, tuple[int, ...]]] = {}

    def value(state: jax.Array, remaining: int) -> tuple[float, tuple[int, ...]]:
        if remaining <= compiled:
            risk, choices = jax.device_get(_best(actions, state, fixed, remaining, cells))
            if np.isnan(risk):
                raise ValueError(f"An action overflows {risk.dtype}; scale the weights down.")
            return float(risk), tuple(choices.tolist())
        indices: Iterable[int] = range(len(actions))
        options = []
        for index in track(indices, "searching") if remaining == depth else indices:
            child = _advance(actions, index, state, fixed, cells)
            name = (remaining, hashlib.blake2b(np.asarray(child).data, digest_size=16).digest())
            risk, rest = known.get(name) or value(child, remaining - 1)
            if len(known) < _MAX_REMEMBERED:
                known[name] = risk, rest
            options.append((risk, (index, *rest)))
        return min(options)

    return value(start, depth)


def require_feasible(actions: Actions, data: Ensemble, depth: int, limit: float) -> None:
    """Raise if the search would take more than `limit` operations were no states to merge."""
    count, tokens, dim = data.inputs.points.shape
    log_sequences = depth * math.log10(len(actions))
    log_work = log_sequences + math.log10(count * tokens * dim * max(tokens, dim))
    if log_work > math.log10(limit):
        raise ValueError(
            f"The search covers {len(actions)}^{depth} = 10^{log_sequences:.1f} action sequences "
            f"on {count} pairs: 10^{log_work:.1f} operations, against a limit of {limit:.3g}. "
            "Use fewer actions, layers or pairs, or raise `limit`."
        )


@functools.partial(jax.jit, static_argnames="cells")
def images(actions: Actions, points: jax.Array, cells: int) -> jax.Array:
    """Return each action's image of sequences `[n, N, d]` of equal masses: `[count, n, N, d]`."""
    state = jnp.moveaxis(points, 0, -1)
    log_masses = jnp.zeros_like(state[:, 0])
    moved = jax.lax.map(lambda action: _layer(action, state, log_masses, cells), actions)
    return jnp.moveaxis(moved, -1, 1)


def _lay_out(actions: Actions, data: Ensemble, cells: int | None) -> tuple[jax.Array, _Fixed]:
    arrays = [
        snap(np.asarray(data.inputs.points), cells),
        snap(np.asarray(data.targets.points), cells),
        np.asarray(data.inputs.log_weights),
    ]
    weights = np.asarray(data.weights)
    rows, weights = _merge_pairs(np.hstack([x.reshape(len(x), -1) for x in arrays]), weights)
    dtype = jnp.result_type(weights, *jax.tree.leaves(actions))
    laid_out = [np.moveaxis(x[rows], 0, -1) for x in arrays]
    start, *fixed = jax.device_put([x.astype(dtype, order="C") for x in (*laid_out, weights)])
    return start, _Fixed(*fixed)


def _merge_pairs(pairs: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    _, rows, inverse = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    # Padding to a power of two lets resamples of one law share a compiled search.
    size = 1 << (len(rows) - 1).bit_length()
    if 2 * size > len(pairs):
        return np.arange(len(pairs)), weights
    merged = np.bincount(inverse.ravel(), weights, minlength=size)
    return np.resize(rows, size), merged.astype(weights.dtype)


def _reduce(whole: Any, pairwise: Any, x: jax.Array, axis: int) -> jax.Array:
    # On large arrays XLA's CPU reductions over a short axis are three times slower than slices.
    if x.size >= 2**11 and x.shape[axis] <= 16:
        return functools.reduce(pairwise, jnp.unstack(x, axis=axis))
    return whole(x, axis=axis)


_sum = functools.partial(_reduce, jnp.sum, jnp.add)
_max = functools.partial(_reduce, jnp.max, jnp.maximum)


def _layer(action: Actions, x: jax.Array, log_masses: jax.Array, cells: int | None) -> jax.Array:
    def times(matrix: jax.Array, tokens: jax.Array) -> jax.Array:
        return _sum(matrix[None, :, :, None] * tokens[:, None], axis=2)

    hidden = jax.nn.relu(times(action.A, x) + action.b[None, :, None])
    keys = times(action.beta * jnp.matmul(action.Q.T, action.K, precision="highest"), x)
    scores = _sum(x[:, None] * keys[None], axis=2) + log_masses[None]
    kernel = jnp.exp(scores - _max(scores, axis=1)[:, None])
    means = _sum(kernel[:, :, None] * x[None], axis=1) / _sum(kernel, axis=1)[:, None]
    return snap(jnp.clip(times(action.W, hidden) + times(action.V, means), -1, 1), cells)


@functools.partial(jax.jit, static_argnames="cells")
def _advance(
    actions: Actions, index: int, state: jax.Array, fixed: _Fixed, cells: int | None
) -> jax.Array:
    return _layer(jax.tree.map(lambda leaf: leaf[index], actions), state, fixed.log_masses, cells)


@functools.partial(jax.jit, static_argnames=("depth", "cells"))
def _best(
    actions: Actions, state: jax.Array, fixed: _Fixed, depth: int, cells: int | None
) -> tuple[jax.Array, jax.Array]:
    if depth == 0:
        errors = jnp.sum((state - fixed.targets) ** 2, axis=1)
        risk = jnp.sum(errors * jnp.exp(fixed.log_masses) * fixed.weights[None])
        return risk, jnp.zeros(0, jnp.int32)

    def outcome(action: Actions) -> tuple[jax.Array, jax.Array]:
        child = _layer(action, state, fixed.log_masses, cells)
        return _best(actions, child, fixed, depth - 1, cells)

    # One action at a time: vmap is slower here, and jaxlib 0.10 miscompiles it on CPU at N = 16.
    risks, rests = jax.lax.map(outcome, actions)
    choice = jnp.argmin(risks).astype(jnp.int32)
    return risks[choice], jnp.concatenate([choice[None], rests[choice]])
