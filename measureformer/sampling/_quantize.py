"""Stand in for a measure with a few weighted atoms."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import float_limits, is_concrete, keeps_float64, require_sizes
from measureformer.core import Measure, as_points, near_origin, power_of_two, require_measure

_MAX_STEPS = 50
_PAIRS_AT_ONCE = 2**17
_FEW_DIMENSIONS = 16
_BLOCK = 256  # terms that are added one after another
_EXTENT = 2.0**40  # of the features: squares fit float32 from here down to 2⁻¹⁰⁰ of it


@keeps_float64
def quantize(
    key: jax.Array, mu: Measure, size: int, *, keep: Any = (), features: Any = None
) -> Measure:
    """Reduce a measure to `size` weighted atoms, by weighted k-means.

    Each new atom sits at the mean of a cluster of old ones and carries their mass, so the mean of
    `mu` is kept. The clusters come from greedy k-means++ and Lloyd's iteration, which find a local
    optimum. Positions are dropped, so the result serves maps that do not read them. It works under
    `jit` and `vmap` with `size` static, and derivatives hold the clusters fixed.

    Args:
        key: A random key.
        mu: The measure.
        size: The number of atoms. Those not needed are padding; if `mu` has no more than this,
            it comes back as it is.
        keep: Indices of atoms that stay exactly as they are, such as an attention sink. They
            count towards `size`, and come first.
        features: `[n, k]`. Clusters are formed by distance between these, in place of the points.

    Examples:
        >>> mu = Measure([0.0, 1.0, 2.0, 9.0])
        >>> nu = quantize(jax.random.key(0), mu, 2, keep=[3])
        >>> print(nu.points.ravel().round(3), (4 * nu.weights).round())
        [9. 1.] [1. 3.]
    """
    require_measure(mu)
    require_sizes(size=size)
    n = len(mu.points)
    keep = as_indices(keep, n)
    features = mu.points if features is None else as_points(features)
    if len(features) != n:
        raise ValueError(f"features must have one row for each of {n} atoms, not {len(features)}.")
    if size >= n:
        return mu.replace(positions=None)
    if size <= len(keep):
        raise ValueError(
            f"Keeping {len(keep)} atoms leaves none of {size} for the rest; raise size."
        )
    if is_concrete(features, mu.log_weights):
        real = np.asarray(mu.log_weights) > -np.inf
        if not np.isfinite(np.asarray(features)[real]).all():
            raise ValueError("features must be finite at every atom that has mass.")
    return merge_clusters(mu, find_clusters(key, features, mu.log_weights, keep, size, size), size)


def as_indices(keep: Any, n: int) -> jax.Array:
    """Return `keep` as a list of distinct atoms. Negative indices count from the end."""
    concrete = is_concrete(keep)
    indices = (np.asarray(keep) if concrete else jnp.asarray(keep)).reshape(-1)
    if indices.size and not jnp.issubdtype(indices.dtype, jnp.integer):
        raise TypeError(f"keep must hold indices of atoms, but got {indices.dtype}.")
    if concrete and (np.any((indices < -n) | (indices >= n)) or len({*indices % n}) < len(indices)):
        raise ValueError(f"keep must list distinct atoms from 0 to {n - 1}, but got {indices}.")
    return jnp.asarray(indices.astype(np.int32) % n)


@functools.partial(jax.jit, static_argnames="capacity")
def find_clusters(
    key: jax.Array,
    features: jax.Array,
    log_weights: jax.Array,
    keep: jax.Array,
    size: int | jax.Array,
    capacity: int,
) -> jax.Array:
    """Return each atom's cluster, below `size`. Sizes up to `capacity` share one compilation."""
    features, log_weights = jax.lax.stop_gradient((features, log_weights))
    log_weights = log_weights.at[keep].set(-jnp.inf)
    x = _standardised(features.astype(jnp.result_type(features, jnp.float32)), log_weights)
    clusters = _seed(key, x, log_weights, size - len(keep))
    clusters = lloyd(x, log_weights, clusters, capacity - len(keep), _MAX_STEPS)
    return (clusters + len(keep)).at[keep].set(jnp.arange(len(keep), dtype=clusters.dtype))


def lloyd(
    x: jax.Array, log_weights: jax.Array, clusters: jax.Array, capacity: int, steps: int
) -> jax.Array:
    """Move each atom to the nearest cluster's mean, until none moves or the steps run out."""

    def improve(state: tuple[Any, ...]) -> tuple[Any, ...]:
        step, _, clusters = state
        centres, log_masses = _centroids(x, log_weights, clusters, capacity)
        return step + 1, clusters, _nearest(x, centres, log_masses > -jnp.inf)

    def is_moving(state: tuple[Any, ...]) -> jax.Array:
        step, before, clusters = state
        return (step < steps) & (before != clusters).any()

    return jax.lax.while_loop(is_moving, improve, (0, jnp.full_like(clusters, -1), clusters))[2]


@functools.partial(jax.jit, static_argnames="capacity")
def merge_clusters(mu: Measure, clusters: jax.Array, capacity: int) -> Measure:
    """Replace each cluster by one atom at its mean. An empty one is padding at a real atom."""
    x = jnp.where(jnp.isneginf(mu.log_weights)[:, None], 0, mu.points)
    x = x.astype(jnp.result_type(x, mu.log_weights))
    # In a unit of its own, no cluster's sums overflow, and none of their terms is flushed to 0.
    units = power_of_two(jax.ops.segment_max(jnp.abs(jax.lax.stop_gradient(x)), clusters, capacity))
    centres, log_masses = _centroids(x / units[clusters], mu.log_weights, clusters, capacity)
    centres *= units
    filler = centres[jnp.argmax(log_masses)][None]
    centres = jnp.where(jnp.isneginf(log_masses)[:, None], filler, centres)
    return mu.replace(
        points=centres.astype(mu.points.dtype),
        log_weights=log_masses,
        positions=None,
        mesh=None,
        axis=None,
    )


def _standardised(x: jax.Array, log_weights: jax.Array) -> jax.Array:
    """Centre and scale the atoms that have mass, so that their squares fit the float type."""
    x = near_origin(x, ~jnp.isneginf(log_weights))
    # The barrier keeps XLA from joining the two factors, whose product may overflow.
    return _EXTENT * jax.lax.optimization_barrier(x / power_of_two(jnp.abs(x).max()))


def _seed(key: jax.Array, x: jax.Array, log_weights: jax.Array, count: Any) -> jax.Array:
    """Add centres one by one: the best of a few atoms, drawn in proportion to their error."""

    def add(index: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        errors, clusters = state
        log_errors = log_weights + jnp.log(errors)
        odds = jnp.exp(log_errors - jnp.nan_to_num(log_errors.max()))
        trials = jax.random.choice(jax.random.fold_in(key, index), len(x), (6,), p=odds)
        squares = jax.vmap(_squares, (None, 0))(x, x[trials])
        costs = jnp.minimum(squares, errors[None]) @ jnp.exp(log_weights).astype(x.dtype)
        best = squares[jnp.argmin(costs)]
        return jnp.minimum(best, errors), jnp.where(best < errors, index, clusters).astype(
            jnp.int32
        )

    beyond = 5 * x.shape[1] * jnp.maximum(jnp.abs(x).max(), 1) ** 2  # every squared distance
    start = jnp.full(len(x), beyond), jnp.zeros(len(x), jnp.int32)
    return jax.lax.fori_loop(0, count, add, start)[1]


def _nearest(x: jax.Array, centres: jax.Array, in_use: jax.Array) -> jax.Array:
    def by_subtraction(point: jax.Array) -> jax.Array:
        return jnp.argmin(jnp.where(in_use, _squares(centres, point), jnp.inf)).astype(jnp.int32)

    origin = jnp.where(in_use[:, None], centres, 0).sum(0) / jnp.maximum(in_use.sum(), 1)
    shifted = centres - origin[None]
    norms = jnp.where(in_use, jnp.sum(shifted**2, axis=1), jnp.inf)
    surely = 1 - (x.shape[1] + 8) * float(float_limits(x.dtype).eps)

    def by_product(point: jax.Array) -> jax.Array:
        """Far faster, but it cancels digits, so it only rules centres out. The rest subtract."""
        offset = point - origin
        products = jnp.dot(shifted, offset, precision="highest")
        floors = surely * (norms + jnp.sum(offset**2)) - 2 * products

        def measure(state: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            floors, least, best = state
            trial = jnp.argmin(floors).astype(jnp.int32)
            square = jnp.sum((centres[trial] - point) ** 2)
            floors = jnp.where(jnp.arange(len(floors)) == trial, jnp.inf, floors)
            return floors, jnp.fmin(square, least), jnp.where(square < least, trial, best)

        first = measure((floors, jnp.full((), jnp.inf, x.dtype), jnp.zeros((), jnp.int32)))
        return jax.lax.while_loop(lambda state: state[0].min() < state[1], measure, first)[2]

    nearest = by_subtraction if x.shape[1] <= _FEW_DIMENSIONS else by_product
    if len(x) * len(centres) <= _PAIRS_AT_ONCE:
        return jax.vmap(nearest)(x)
    return jax.lax.map(nearest, x, batch_size=max(64, _PAIRS_AT_ONCE // len(centres)))


def _squares(x: jax.Array, point: jax.Array) -> jax.Array:
    if len(point) > _FEW_DIMENSIONS:
        return jnp.sum((x - point[None]) ** 2, axis=1)
    # XLA reduces a short axis several times slower than it adds the terms.
    return functools.reduce(jnp.add, [(x[:, k] - point[k]) ** 2 for k in range(len(point))])


def _centroids(
    x: jax.Array, log_weights: jax.Array, clusters: jax.Array, count: int
) -> tuple[jax.Array, jax.Array]:
    """Return each cluster's mean and log-mass, which holds masses too small for a float."""
    peaks = jax.ops.segment_max(jax.lax.stop_gradient(log_weights), clusters, count)
    empty = jnp.isneginf(peaks)
    shares = jnp.exp(log_weights - jnp.where(empty, 0, peaks)[clusters])
    totals = jnp.where(empty, 1, _cluster_sums(shares, clusters, count))
    shares = (shares / totals[clusters])[:, None]
    # A rough mean is corrected by the mean offset from it, whose rounding is relative to the
    # cluster's width and not to its distance from 0.
    rough = jax.lax.stop_gradient(_cluster_sums(shares * x, clusters, count))
    return rough + _cluster_sums(shares * (x - rough[clusters]), clusters, count), peaks + jnp.log(
        totals
    )


def _cluster_sums(values: jax.Array, clusters: jax.Array, count: int) -> jax.Array:
    """Sum each cluster's values in blocks of atoms, since one long running sum drifts."""
    size = max(_BLOCK, 4 * count)
    blocks = -(-len(clusters) // size)
    slots = jnp.arange(len(clusters)) // size * count + clusters
    sums = jax.ops.segment_sum(values, slots, blocks * count)
    # The barrier keeps XLA from starting the running sums at whatever is added to them next.
    return jax.lax.optimization_barrier(sums).reshape(blocks, count, *values.shape[1:]).sum(0)
