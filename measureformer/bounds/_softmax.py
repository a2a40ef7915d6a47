"""A cloud's way through a model, which the hull and local certificates share."""

import dataclasses
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.bounds._arrays import Array, library
from measureformer.bounds._numbers import (
    finite_peak,
    largest,
    log_add,
    log_sum,
    norm,
    spacing,
    sqrt,
    traced_error,
)
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered
from measureformer.core import Cloud, Measure, require_measure

# A certificate visits every pair of tokens: this many take about a minute for each head.
MAX_TOKENS = 32_768
# Pairs are visited in blocks that stay in cache. XLA prefers larger ones.
_BLOCK_PAIRS, _TRACED_PAIRS = 2**16, 2**20

T = TypeVar("T")


def read_cloud(mu: Measure, name: str, xp: ModuleType = np) -> Cloud:
    """Return the tokens that have mass, with log-weights that are normalised afresh."""
    cloud = Cloud.of(mu, name) if xp is np else _with_harmless_padding(mu, name)
    if len(cloud) > MAX_TOKENS:
        raise ValueError(
            f"A certificate takes at most {MAX_TOKENS:,} tokens, but {name} has "
            f"{len(cloud):,}. Certify a smaller cloud, such as one from sampling.quantize."
        )
    return dataclasses.replace(cloud, log_weights=cloud.log_weights - log_sum(cloud.log_weights))


def _with_harmless_padding(mu: Measure, name: str) -> Cloud:
    """A trace cannot drop padding. As massless copies of a real token, it changes no maximum."""
    require_measure(mu, name)
    count = len(mu.points)
    rows = jnp.where(mu.log_weights == -jnp.inf, mu.log_weights.argmax(), jnp.arange(count))
    positions = None if mu.positions is None else mu.positions.reshape(count, -1)[rows]
    arrays: Any = mu.points[rows], mu.log_weights, positions
    return Cloud(*arrays)


def log_steepest(log_costs: Array, cloud: Cloud) -> Array:
    """Return the log of the largest cost for a unit of mass, over the tokens that have mass."""
    xp, log_weights = library(cloud.points), cloud.log_weights
    log_ratios = log_costs - log_weights + traced_error(log_weights)
    return largest(xp.where(log_weights == -np.inf, -np.inf, log_ratios))


def blur(cloud: Cloud) -> Array:
    """Return how far a trace's rounding may have put each token from its place."""
    return 0.0 if library(cloud.points) is np else traced_error(norm(cloud.points))


def through(layer: Map | Normaliser, cloud: Cloud) -> Cloud:
    """Apply a layer that acts on each token alone."""
    _require_dim(cloud, layer.dim)
    return cloud.at(layer.apply(cloud.points))


def added(first: Cloud, second: Cloud) -> Cloud:
    """Add two functions of the same atoms."""
    _require_dim(second, first.dim)
    return first.at(first.points + second.points)


def pooled(log_shares: Array, context: Cloud, queries: Cloud) -> Cloud:
    """Give every query one weighted mean of the context."""
    xp = library(log_shares)
    mean = xp.exp(log_shares) @ context.points
    return queries.at(xp.broadcast_to(mean, (len(queries), context.dim)))


class Head(NamedTuple):
    """What one head makes of m queries and n tokens. Tokens are measured from their centre."""

    queries: Array  # [m, e]
    tilts: Array  # [m], the lengths of t
    keys: Array  # [n, e]
    contents: Array  # [n, e], the values before `to_value`
    to_value: Array
    values: Array  # [n, e], V y
    pulls: Array  # [n, e], A y
    a: Array
    v: Array


class Softmax:
    """A layer's attention from `queries` to `context`, head by head and in blocks of rows."""

    def __init__(self, layer: Heads, context: Cloud, queries: Cloud) -> None:
        _require_dim(context, layer.key.shape[1])
        _require_dim(queries, layer.query.shape[1])
        if layer.masked and (context.positions is None or queries.positions is None):
            raise ValueError(
                f"This model has {layer.mask_name}, so its tokens need positions: "
                "mf.Measure(points, positions=jnp.arange(n))."
            )
        self._layer, self._context, self._queries = layer, context, queries
        # Only differences between tokens matter, and centring keeps them from cancelling.
        real = context.log_weights != -np.inf
        self._centre = (real[:, None] * context.points).sum(axis=0) / real.sum()
        centred = context.points - self._centre
        asked = queries.points @ layer.query + layer.query_bias[:, None]
        keys, contents = centred @ layer.key, centred @ layer.value
        values, pulls = contents @ layer.to_value, keys @ layer.to_pull
        tilts = norm(asked @ layer.to_tilt)
        self.heads = Head(
            asked, tilts, keys, contents, layer.to_value, values, pulls, layer.a, layer.v
        )
        # Rounding changes a score as a move of its token would.
        self.blur = 0.0 if library(centred) is np else blur(context).max()

    def over_heads(self, f: Callable[..., T], *arrays: Array) -> T:
        """Stack `f(head, ...)` over the heads, which are the first axis of `arrays` too."""
        heads, count, width = self.heads.keys.shape
        if library(self._centre) is np:
            each = zip(map(Head, *self.heads), *arrays, strict=True)
            return jax.tree.map(lambda *results: np.array(results), *(f(*row) for row in each))
        if heads * count * max(len(self._queries), width**2) <= _TRACED_PAIRS:
            return jax.vmap(f)(self.heads, *arrays)
        return jax.lax.map(jax.checkpoint(lambda row: f(*row)), (self.heads, *arrays))

    def over_queries(
        self, head: Head, f: Callable[..., tuple[T, Array]], log_costs: Array, *arrays: Array
    ) -> tuple[T, Array]:
        """Do as `over_rows`, and first pass log pᵢⱼ: each token's share of the attention."""
        positions = self._queries.positions if self._layer.masked else None

        def on_block(log_costs: Array, queries: Array, positions: Array, *rows: Array) -> Any:
            scores = queries @ head.keys.T
            if positions is not None:
                scores = library(scores).where(self._visible(positions), scores, -np.inf)
            # Beside a large score, the weights and the total would be rounded away.
            scores -= finite_peak(scores, axis=1)
            scores += self._context.log_weights
            return f(scores - log_sum(scores, axis=1)[:, None], log_costs, *rows)

        return over_rows(on_block, len(head.keys), log_costs, head.queries, positions, *arrays)

    def output(self, means: Array) -> Cloud:
        """Return the layer's output, given each head's and query's mean of `contents`."""
        layer = self._layer
        joined = (means + (self._centre @ layer.value)[:, None]).swapaxes(0, 1)
        out = layer.out.reshape(-1, len(layer.constant))
        return self._queries.at(joined.reshape(len(joined), -1) @ out + layer.constant)

    def _visible(self, positions: Array) -> Array:
        assert self._context.positions is not None
        visible = self._layer.sees(positions[:, 0], self._context.positions[:, 0])
        # In a trace such a query's shares are NaN, which stands for no bound.
        if library(visible) is np and not visible.any(axis=1).all():
            raise NotCovered(
                f"Under this model's {self._layer.mask_name} a query sees no token at all. "
                "Drop that query, or check the positions."
            )
        return visible


def over_rows(
    f: Callable[..., tuple[T, Array]], columns: int, log_costs: Array, *arrays: Array
) -> tuple[T, Array]:
    """Visit a `[rows, columns]` table in blocks, as `f(log_costs, *arrays)` on some of the rows.

    `f` returns results for each row, which are joined, and None or the log of a sum over its rows,
    in which a row of cost 0 must count for nothing. Those sums are added up.
    """
    xp, count = library(log_costs), len(log_costs)
    size = max(1, (_BLOCK_PAIRS if xp is np else _TRACED_PAIRS) // columns)
    if size >= count:
        return f(log_costs, *arrays)
    if xp is np:
        # Once it has freed a large buffer, glibc reuses the blocks' pages and does not unmap them.
        np.empty(32 * _BLOCK_PAIRS)
        results = []
        log_total: Array = -np.inf
        for start in range(0, count, size):
            rows = slice(start, start + size)
            result, log_part = f(*(x if x is None else x[rows] for x in (log_costs, *arrays)))
            results.append(result)
            log_total = log_part if log_part is None else log_add(log_total, log_part)
        return jax.tree.map(lambda *parts: np.concatenate(parts), *results), log_total
    # The last block is filled with copies of the last row, at no cost.
    index = np.arange(count + -count % size).reshape(-1, size)
    blocks = jax.tree.map(lambda array: array[np.minimum(index, count - 1)], (log_costs, *arrays))
    blocks = (jnp.where(index < count, blocks[0], -jnp.inf), *blocks[1:])
    stacked, log_parts = jax.lax.map(jax.checkpoint(lambda block: f(*block)), blocks)
    joined = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:])[:count], stacked)
    return joined, log_parts if log_parts is None else log_sum(log_parts)


def inflated_squares(points: Array) -> Array:
    """Return |x|², raised by all that rounding can take from |x|² + |y|² - 2x·y."""
    squares = library(points).einsum("ij,ij->i", points, points)
    return squares * (1 + 4 * (points.shape[1] + 2) * spacing(points))


def squared_distances(first: Array, second: Array) -> Array:
    """Return upper bounds on all squared distances, `[m, n]`, that are tight up to rounding."""
    squares = (-2 * first) @ second.T
    squares += inflated_squares(first)[:, None]
    squares += inflated_squares(second)
    return squares


def diameter(points: Array) -> Array:
    """Return the largest distance between two points."""

    def furthest(_: Array, rows: Array) -> tuple[Array, None]:
        return largest(squared_distances(rows, points)), None

    return sqrt(largest(over_rows(furthest, len(points), points[:, 0], points)[0]))


def _require_dim(cloud: Cloud, dim: int) -> None:
    if cloud.dim != dim:
        raise ValueError(
            f"A layer that needs tokens of dimension {dim} got dimension {cloud.dim}. "
            "Check that the measure fits the model."
        )
