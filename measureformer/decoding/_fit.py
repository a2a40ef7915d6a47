"""Fit a few weighted atoms to one key head, so that rehearsed queries get the same output."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from measureformer.core import Measure
from measureformer.decoding._cache import Head
from measureformer.decoding._rehearsal import Queries
from measureformer.sampling import lloyd, merge_clusters

_CHUNK = 128  # queries of each query head that attend at once
_TRIAL_QUERIES = 384  # on which the sizes are compared
_LEAST_SHARE = 1e-4  # of a query's attention, so that a head that ignores the prompt has cells too
_LLOYD_STEPS = 8
_BATCH = 64
_RATES = 0.009, 0.03, 0.03  # of whitened keys, of mean scores, and of values over their spread


class Target(NamedTuple):
    """What one head's atoms should reproduce. Queries are `[count, r, ...]`, in random order."""

    tokens: Head
    queries: Queries
    outputs: Array  # what each query gets from the whole prompt and its rest
    log_totals: Array  # the log of its total mass
    log_received: Array  # each token's mean share of the attention
    log_importance: Array  # the root mean square of that share
    whitener: Array  # C^(-1/2), for the queries' covariance C
    features: Array  # C^(1/2) k, so that distances are those between the keys' scores
    metric: Array  # [r, f, f]: the squared length that an error adds to the residual stream


@jax.jit
def survey(tokens: Head, queries: Queries, out: Array, stream: Array) -> Target:
    """Attend to the whole prompt. `out` is the query heads' part of the output map, `[r, f, d]`."""

    def attend(sums: Array, chunk: Queries) -> tuple[Array, Any]:
        q, rest_log_mass, rest_output = _flat(chunk)
        scores = q @ tokens.keys.T + tokens.log_weights[None]
        top = scores.max(axis=1, keepdims=True)
        mass = jnp.exp(scores - top)
        total = mass.sum(axis=1, keepdims=True)
        log_mass = top + jnp.log(total)
        share = jax.nn.sigmoid(log_mass - rest_log_mass[:, None])
        outputs = rest_output + share * (mass @ tokens.values / total - rest_output)
        factor = (jnp.maximum(share, _LEAST_SHARE) / total)[:, 0]
        sums += jnp.stack([factor @ mass, factor**2 @ mass**2])
        return sums, (outputs, jnp.logaddexp(log_mass[:, 0], rest_log_mass))

    shape, keys = queries.rest_log_mass.shape, tokens.keys
    chunks = jax.tree.map(lambda x: x.reshape(-1, _CHUNK, *x.shape[1:]), queries)
    sums, (outputs, log_totals) = lax.scan(attend, jnp.zeros((2, len(keys)), keys.dtype), chunks)
    received, squares = sums / log_totals.size
    root, whitener = _roots(_flat(queries).vectors)
    out = out.astype(keys.dtype)
    return Target(
        tokens,
        queries,
        outputs.reshape(queries.rest_output.shape),
        log_totals.reshape(shape),
        jnp.log(received + 1e-16) + tokens.log_weights,
        jnp.log(jnp.sqrt(squares) + 1e-8) + tokens.log_weights,
        whitener,
        (keys - keys[:1]) @ root,
        out @ out.swapaxes(1, 2) / jnp.where(stream > 0, stream, 1),
    )


@functools.partial(jax.jit, static_argnames="sizes")
def nested_cells(target: Target, sizes: tuple[int, ...]) -> Array:
    """Return each token's cell at each size, `[len(sizes), n]`.

    The first token, which many heads use as a sink, is cell 0 alone. Each new cell is seeded by the
    token of greatest importance times squared distance from the seeds so far.
    """
    x, importance = target.features, jnp.exp(target.log_importance)
    norms, is_first = jnp.sum(x**2, axis=1), jnp.arange(len(x)) == 0

    def add(cell: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        errors, cells = state
        seed = jnp.argmax(importance * errors)
        squares = jnp.maximum(norms + norms[seed] - 2 * x @ x[seed], 0).at[seed].set(0)
        joins = ((squares < errors) | (cell == 1)) & ~is_first
        return jnp.where(joins, squares, errors), jnp.where(joins, cell, cells).astype(jnp.int32)

    def grow(state: tuple[Array, Array], span: Array) -> tuple[tuple[Array, Array], Array]:
        state = lax.fori_loop(span[0], span[1], add, state)
        return state, state[1]

    spans = jnp.array([(1, *sizes[:-1]), sizes]).T
    return lax.scan(grow, (norms, jnp.zeros(len(x), jnp.int32)), spans)[1]


@functools.partial(jax.jit, static_argnames="sizes")
def losses(target: Target, cells: Array, sizes: tuple[int, ...]) -> Array:
    """Return the loss of the merged cells at each size, on some of the queries."""
    trial = _select(target, slice(_TRIAL_QUERIES))

    def loss(cells: Array, capacity: int) -> Array:
        return _loss(_merged(trial, cells, capacity), trial.queries, trial.outputs, trial.metric)

    capacities = np.array([capacity_of(size) for size in sizes])
    return jnp.concatenate(
        [
            lax.map(functools.partial(loss, capacity=capacity), cells[capacities == capacity])
            for capacity in np.unique(capacities).tolist()
        ]
    )


def capacity_of(size: int) -> int:
    """Round a number of atoms up to a power of two, so that few programs are compiled."""
    return max(16, 1 << (size - 1).bit_length())


@functools.partial(jax.jit, static_argnames="capacity")
def fit(target: Target, cells: Array, steps: int, capacity: int) -> Head:
    """Improve the cells by Lloyd's iteration, merge each into an atom, and refine those by Adam.

    Cells that are not in use come back as padding.
    """
    others = target.log_importance.at[0].set(-jnp.inf)
    cells = lloyd(target.features, others, cells, capacity, _LLOYD_STEPS).at[0].set(0)
    merged = _merged(target, cells, capacity)
    refined = _refined(target, merged, steps)
    # Adam's steps have a set length, so they spoil atoms that are exact already.
    trial = _select(target, slice(_TRIAL_QUERIES))
    before, after = (
        _loss(x, trial.queries, trial.outputs, trial.metric) for x in (merged, refined)
    )
    return jax.tree.map(functools.partial(jnp.where, after < before), refined, merged)


def _merged(target: Target, cells: Array, capacity: int) -> Head:
    """Put an atom at each cell's mean, weighted so that it gets the attention that the cell did."""
    keys, values, _ = target.tokens
    tokens = Measure(jnp.hstack([keys, values])).replace(log_weights=target.log_received)
    merged = merge_clusters(tokens, cells, capacity)
    keys, values = jnp.split(merged.points, [keys.shape[1]], axis=1)
    scores = keys @ _flat(target.queries).vectors.T - target.log_totals.reshape(1, -1)
    log_share = jax.nn.logsumexp(scores, axis=1) - jnp.log(scores.shape[1])
    return Head(keys, values, merged.log_weights - log_share)


def _refined(target: Target, atoms: Head, steps: int) -> Head:
    """Descend the loss, in coordinates where the queries are centred and white."""
    import optax

    mean = _flat(target.queries).vectors.mean(axis=0)
    is_real = target.tokens.log_weights[1:, None] > -jnp.inf
    spread = jnp.std(target.tokens.values[1:], axis=0, where=is_real).mean()
    metric = target.metric / _or_one(jnp.trace(target.metric, axis1=1, axis2=2).mean() * spread**2)
    key_rate, score_rate, value_rate = _RATES

    def shifted(move: Head) -> Head:
        keys = key_rate * move.keys @ target.whitener
        return Head(
            atoms.keys + keys,
            atoms.values + value_rate * spread * move.values,
            atoms.log_weights + score_rate * move.log_weights - keys @ mean,
        )

    adam = optax.adam(lambda step: 1 - step / steps, b2=0.99, eps=1e-12)

    def descend(step: Array, state: tuple[Head, Any]) -> tuple[Head, Any]:
        move, moments = state
        first = step * _BATCH % len(target.outputs)
        queries, outputs = jax.tree.map(
            lambda x: lax.dynamic_slice_in_dim(x, first, _BATCH), (target.queries, target.outputs)
        )
        slope = jax.grad(lambda move: _loss(shifted(move), queries, outputs, metric))(move)
        update, moments = adam.update(slope, moments)
        return optax.apply_updates(move, update), moments

    still = jax.tree.map(jnp.zeros_like, atoms)
    return shifted(lax.fori_loop(0, steps, descend, (still, adam.init(still)))[0])


def _loss(atoms: Head, queries: Queries, outputs: Array, metric: Array) -> Array:
    """The mean squared length of the error that these atoms add to the residual stream."""
    q, rest_log_mass, rest_output = _flat(queries)
    scores = q @ atoms.keys.T + atoms.log_weights[None]
    top = lax.stop_gradient(jnp.maximum(scores.max(axis=1), rest_log_mass))[:, None]
    mass, rest = jnp.exp(scores - top), jnp.exp(rest_log_mass[:, None] - top)
    got = (mass @ atoms.values + rest * rest_output) / (mass.sum(axis=1, keepdims=True) + rest)
    errors = (got.reshape(outputs.shape) - outputs).swapaxes(0, 1)
    return jnp.sum(errors * (errors @ metric)) / len(outputs)


def _roots(q: Array) -> tuple[Array, Array]:
    """Return the square root of the queries' covariance, kept off 0, and its inverse."""
    centred = q - q.mean(axis=0, keepdims=True)
    variances, axes = jnp.linalg.eigh(centred.T @ centred / len(q))
    variances = jnp.maximum(variances, 0)
    sizes = jnp.sqrt(_or_one(variances + 0.01 * variances.mean()))[None]
    return axes * sizes @ axes.T, axes / sizes @ axes.T


def _or_one(scale: Array) -> Array:
    return jnp.where(scale > 0, scale, 1)


def _flat(queries: Queries) -> Queries:
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), queries)


def _select(target: Target, rows: slice) -> Target:
    queries, outputs, log_totals = jax.tree.map(lambda x: x[rows], target[1:4])
    return target._replace(queries=queries, outputs=outputs, log_totals=log_totals)
