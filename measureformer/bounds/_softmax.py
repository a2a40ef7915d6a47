"""A cloud's way through a model in float64, which the hull and local certificates share."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from measureformer.bounds._numbers import finite_peak, log_sum
from measureformer.bounds._parts import Head, Heads, Map, Normaliser
from measureformer.core import Cloud, Measure

# A certificate visits every pair of tokens: this many take about a minute for each head.
MAX_TOKENS = 32_768
# Pairs are visited in blocks that stay in cache.
_BLOCK_PAIRS = 2**16
_EPSILON = float(np.finfo(np.float64).eps)


def read_cloud(mu: Measure, name: str) -> Cloud:
    """Return the tokens that have mass, with log-weights that are normalised in float64."""
    cloud = Cloud.of(mu, name)
    if len(cloud) > MAX_TOKENS:
        raise ValueError(
            f"A certificate takes at most {MAX_TOKENS:,} tokens, but {name} has "
            f"{len(cloud):,}. Certify a smaller cloud, such as one from sampling.quantize."
        )
    return dataclasses.replace(cloud, log_weights=cloud.log_weights - log_sum(cloud.log_weights))


def through(layer: Map | Normaliser, cloud: Cloud) -> Cloud:
    """Apply a layer that acts on each token alone."""
    _require_dim(cloud, layer.dim)
    return cloud.at(layer.apply(cloud.points))


def added(first: Cloud, second: Cloud) -> Cloud:
    """Add two functions of the same atoms."""
    _require_dim(second, first.dim)
    return first.at(first.points + second.points)


class Softmax:
    """One head's attention from `queries` to `context`, in blocks of rows."""

    def __init__(self, layer: Heads, head: Head, context: Cloud, queries: Cloud) -> None:
        _require_dim(context, layer.dim)
        _require_dim(queries, layer.query_dim)
        if layer.masked and (context.positions is None or queries.positions is None):
            raise ValueError(
                f"This model has {layer.mask_name}, so its tokens need positions: "
                "mf.Measure(points, positions=jnp.arange(n))."
            )
        self._layer, self._head, self._context, self._queries = layer, head, context, queries
        # Only differences between tokens matter, and centring keeps them from cancelling.
        self._centre = context.points.mean(axis=0)
        centred = context.points - self._centre
        self._keys = centred @ head.key
        self._tilts = queries.points @ head.tilt + head.tilt_bias
        self.tilt_lengths = np.linalg.norm(self._tilts, axis=1)
        self.values, self.pulls = centred @ head.value, centred @ head.pull

    def blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield some queries i, and log pᵢⱼ: the share of their attention that each token gets."""
        for rows in row_blocks(len(self._tilts), len(self._keys)):
            scores = self._tilts[rows] @ self._keys.T
            if self._layer.masked:
                scores = np.where(self._visible(rows), scores, -np.inf)
            # Beside a large score, the weights and the total would be rounded away.
            scores -= finite_peak(scores, axis=1)
            scores += self._context.log_weights
            yield rows, scores - log_sum(scores, axis=1)[:, None]

    def output(self, mean_values: np.ndarray) -> np.ndarray:
        """Return the head's output, given each query's mean of `values`."""
        return (mean_values + self._centre @ self._head.value) @ self._head.out

    def _visible(self, rows: slice) -> np.ndarray:
        assert self._queries.positions is not None and self._context.positions is not None
        visible = self._layer.sees(self._queries.positions[rows, 0], self._context.positions[:, 0])
        if not visible.any(axis=1).all():
            raise ValueError(
                f"Under this model's {self._layer.mask_name} a query sees no token at all. "
                "Drop that query, or check the positions."
            )
        return visible


def row_blocks(rows: int, columns: int) -> Iterator[slice]:
    """Split the rows of a `[rows, columns]` array into blocks."""
    step = max(1, _BLOCK_PAIRS // columns)
    return (slice(start, start + step) for start in range(0, rows, step))


def inflated_squares(points: np.ndarray) -> np.ndarray:
    """Return |x|², raised by all that rounding can take from |x|² + |y|² - 2x·y."""
    return np.einsum("ij,ij->i", points, points) * (1 + 4 * (points.shape[1] + 2) * _EPSILON)


def squared_distances(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return upper bounds on all squared distances, `[m, n]`, that are tight up to rounding."""
    squares = (-2 * first) @ second.T
    squares += inflated_squares(first)[:, None]
    squares += inflated_squares(second)
    return squares


def _require_dim(cloud: Cloud, dim: int) -> None:
    if cloud.dim != dim:
        raise ValueError(
            f"A layer that needs tokens of dimension {dim} got dimension {cloud.dim}. "
            "Check that the measure fits the model."
        )
