"""The certificate for tokens that each move a little, through any depth."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator

import numpy as np

from measureformer.bounds._arrays import Array
from measureformer.bounds._circuit import Circuit
from measureformer.bounds._numbers import (
    finite_peak,
    log_times,
    round_up,
    saturating,
    times,
)
from measureformer.bounds._parts import Head, Heads, Map, Normaliser
from measureformer.bounds._softmax import (
    Softmax,
    added,
    inflated_squares,
    read_cloud,
    squared_distances,
    through,
)
from measureformer.core import Cloud, Layer, Measure

# Past these sizes a trace stands in for the top eigenvalue of each query's covariance.
_MAX_WIDTH, _MAX_PRODUCTS = 128, 2**32

# Takes the log cost of moving each output token by a unit to that of moving each input token.
_Pullback = Callable[[np.ndarray], np.ndarray]


@saturating
def log_norm_product(model: Layer, mu: Measure, margin: Array, queries: Measure | None) -> Array:
    """Return the log of a token-by-token constant, from the norm of each layer's Jacobian."""
    circuit = Circuit(model)
    tape: list[_Balls] = []
    cloud = read_cloud(mu, "mu")
    context = _Balls(cloud, np.full(len(cloud), margin), (), tape)
    if queries is None:
        output = circuit.run(context)
    else:
        fixed = read_cloud(queries, "queries")
        output = circuit.run(context, _Balls(fixed, np.zeros(len(fixed)), (), tape))
    # As in backpropagation, but with norms for Jacobians: what does moving each token cost?
    log_costs = {output: output.cloud.log_weights}
    for balls in reversed(tape):
        if balls in log_costs:
            for source, pull_back in balls.sources:
                known = log_costs.get(source, -np.inf)
                log_costs[source] = np.logaddexp(known, pull_back(log_costs[balls]))
    tape.clear()
    return round_up(np.max(log_costs.get(context, -np.inf) - cloud.log_weights))


@dataclasses.dataclass(frozen=True, eq=False)
class _Balls:
    """Tokens that stay within `radii` of the cloud's, and the earlier tokens that they follow."""

    cloud: Cloud
    radii: np.ndarray
    sources: tuple[tuple["_Balls", _Pullback], ...]
    tape: list["_Balls"]

    def __post_init__(self) -> None:
        self.tape.append(self)

    def attend(self, layer: Heads, context: "_Balls") -> "_Balls":
        output, heads = layer.constant, []
        for head in layer.heads:
            heads.append(_HeadOnBalls(layer, head, context, self))
            output = output + heads[-1].output()

        def to_context(log_costs: np.ndarray) -> np.ndarray:
            terms = (term for head in heads for term in head.log_context_costs(log_costs))
            return functools.reduce(np.logaddexp, terms)

        to_queries = _scaling(np.sum([head.query_slopes for head in heads], axis=0))
        radii = np.sum([head.shifts for head in heads], axis=0)
        sources = ((context, to_context), (self, to_queries))
        return _Balls(self.cloud.at(output), radii, sources, self.tape)

    def transform(self, layer: Map) -> "_Balls":
        sources = ((self, _scaling(layer.lipschitz)),)
        return _Balls(through(layer, self.cloud), layer.lipschitz * self.radii, sources, self.tape)

    def normalise(self, layer: Normaliser) -> "_Balls":
        cloud = through(layer, self.cloud)
        slopes = times(layer.gain, 1 / layer.least_deviation(self.cloud.points, self.radii))
        radii = np.minimum(times(slopes, self.radii), 2 * layer.reach)
        return _Balls(cloud, radii, ((self, _scaling(slopes)),), self.tape)

    def add(self, other: "_Balls") -> "_Balls":
        sources = ((self, _scaling(1.0)), (other, _scaling(1.0)))
        return _Balls(added(self.cloud, other.cloud), self.radii + other.radii, sources, self.tape)


def _scaling(slopes: np.ndarray | float) -> _Pullback:
    return lambda log_costs: log_times(log_costs, np.log(slopes))


class _HeadOnBalls:
    """Bounds on one head that hold wherever the tokens are in their balls.

    Attributes:
        query_slopes: How fast each output can follow its own query.
        shifts: How far each output can move.
    """

    def __init__(self, layer: Heads, head: Head, context: _Balls, queries: _Balls) -> None:
        self._softmax = softmax = Softmax(layer, head, context.cloud, queries.cloud)
        self._v, self._radii, self._query_radii = head.v, context.radii, queries.radii
        self._tilts = softmax.tilt_lengths + head.a * queries.radii
        count = len(queries.radii)
        self._mean_values = np.empty((count, softmax.values.shape[1]))
        value_spread, pull_spread = _Spread(softmax.values, count), _Spread(softmax.pulls, count)
        values, pulls, moves = np.empty((3, count))
        for rows, log_shares in softmax.blocks():
            shares = np.exp(log_shares)
            mean_values, mean_pulls = shares @ softmax.values, shares @ softmax.pulls
            most = np.exp(self._log_most(rows, log_shares, shares))
            self._mean_values[rows] = mean_values
            values[rows] = value_spread.about(mean_values, most)
            pulls[rows] = pull_spread.about(mean_pulls, most)
            moves[rows] = np.minimum(np.sqrt(most @ self._radii**2), self._radii.max())
        values, pulls = values + head.v * moves, pulls + head.a * moves
        self.query_slopes = values * pulls
        speeds = head.v * moves + values * (queries.radii * pulls + self._tilts * moves)
        self.shifts = np.minimum(speeds, values)

    def output(self) -> np.ndarray:
        """Return the head's output at the balls' centres."""
        return self._softmax.output(self._mean_values)

    def log_context_costs(self, log_costs: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the terms of log Σᵢ costᵢ |∂ outputᵢ / ∂ tokenⱼ|, for each token j."""
        for rows, log_shares in self._softmax.blocks():
            log_terms = self._log_most(rows, log_shares, np.exp(log_shares))
            log_terms += log_costs[rows, None]
            gaps = np.sqrt(squared_distances(self._mean_values[rows], self._softmax.values))
            gaps += self._v * self._radii
            gaps += self.shifts[rows, None]
            slopes = self._v + self._tilts[rows, None] * gaps
            peak = finite_peak(log_terms, axis=0)
            yield peak[0] + np.log(np.einsum("ij,ij->j", np.exp(log_terms - peak), slopes))

    def _log_most(self, rows: slice, log_shares: np.ndarray, shares: np.ndarray) -> np.ndarray:
        """Return the log of the most attention that each query can pay to each token."""
        pulls = self._softmax.pulls
        rise = np.sqrt(squared_distances(shares @ pulls, pulls))
        rise *= self._query_radii[rows, None]
        rise += self._tilts[rows, None] * (self._radii + (shares @ self._radii)[:, None])
        return np.minimum(log_shares + rise, 0.0)


class _Spread:
    """The standard deviation of some points, at most, in any direction and under any weights."""

    def __init__(self, points: np.ndarray, queries: int) -> None:
        self._points, self._products = points, None
        count, width = points.shape
        if width <= _MAX_WIDTH and max(queries, 512) * count * width**2 <= _MAX_PRODUCTS:
            self._products = np.einsum("ji,jk->jik", points, points).reshape(count, -1)

    def about(self, centres: np.ndarray, most: np.ndarray) -> np.ndarray:
        """Bound the spread about each centre, for probabilities that are at most `most`."""
        squares = squared_distances(centres, self._points)
        variances = np.minimum(np.einsum("ij,ij->i", most, squares), squares.max(axis=1))
        if self._products is not None and np.isfinite(variances).all():
            variances = np.minimum(variances, self._top_eigenvalues(centres, most))
        return np.sqrt(variances)

    def _top_eigenvalues(self, centres: np.ndarray, most: np.ndarray) -> np.ndarray:
        count, width = self._points.shape
        masses = most.sum(axis=1)
        # Σ p (y - m)(y - m)ᵀ = Σ p yyᵀ - m uᵀ - u mᵀ, with u = Σ p (y - m/2).
        mixed = centres[:, :, None] * (most @ self._points - masses[:, None] * centres / 2)[:, None]
        moments = (most @ self._products).reshape(-1, width, width) - mixed - mixed.swapaxes(1, 2)
        sizes = most @ inflated_squares(self._points) + masses * inflated_squares(centres)
        rounding = 4 * (count + width) * math.ulp(1.0) * sizes
        return np.linalg.eigvalsh(moments)[:, -1] + rounding
