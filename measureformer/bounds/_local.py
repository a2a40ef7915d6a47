"""The norm product: a certificate for tokens that each move a little, through any depth."""

import dataclasses
from collections.abc import Callable

import numpy as np

from measureformer.bounds._arrays import Array, constant, library
from measureformer.bounds._circuit import Circuit, evaluate
from measureformer.bounds._numbers import (
    largest,
    log,
    log_add,
    log_sum,
    log_times,
    round_up,
    saturating,
    smaller,
    spacing,
    sqrt,
    times,
    top_eigenvalue,
)
from measureformer.bounds._parts import Heads, Map, Normaliser, Pooling
from measureformer.bounds._softmax import (
    Head,
    Softmax,
    added,
    blur,
    inflated_squares,
    log_steepest,
    pooled,
    read_cloud,
    squared_distances,
    through,
)
from measureformer.core import Cloud, Layer, Measure

# Past these sizes a trace stands in for the top eigenvalue of each query's covariance.
_MAX_WIDTH, _MAX_PRODUCTS = 128, 2**32

# Takes the log cost of moving each output token by a unit to that of moving each input token.
_Pullback = Callable[[Array], Array]


@saturating
def log_norm_product(model: Layer, mu: Measure, margin: Array, queries: Measure | None) -> Array:
    """Return the log of a token-by-token constant, from the norm of each layer's Jacobian."""
    return evaluate(_log_constant, model, mu, margin, queries)


def _log_constant(circuit: Circuit, mu: Measure, margin: Array, queries: Measure | None) -> Array:
    xp = circuit.xp
    tape: list[_Balls] = []
    cloud = read_cloud(mu, "mu", xp)
    context = _Balls(cloud, xp.full(len(cloud), margin, float), (), tape)
    if queries is None:
        output = circuit.run(context)
    else:
        fixed = read_cloud(queries, "queries", xp)
        output = circuit.run(context, _Balls(fixed, xp.zeros(len(fixed)), (), tape))
    # As in backpropagation, but with norms for Jacobians: what does moving each token cost?
    log_costs = {output: output.cloud.log_weights}
    for balls in reversed(tape):
        if balls in log_costs:
            for source, pull_back in balls.sources:
                new = pull_back(log_costs[balls])
                log_costs[source] = log_add(log_costs[source], new) if source in log_costs else new
    tape.clear()
    return round_up(log_steepest(log_costs.get(context, -np.inf), cloud))


@dataclasses.dataclass(frozen=True, eq=False)
class _Balls:
    """Tokens that stay within `radii` of the cloud's, and the earlier tokens that they follow."""

    cloud: Cloud
    radii: Array
    sources: tuple[tuple["_Balls", _Pullback], ...]
    tape: list["_Balls"]

    def __post_init__(self) -> None:
        self.tape.append(self)

    def attend(self, layer: Heads, context: "_Balls") -> "_Balls":
        heads = _HeadsOnBalls(layer, context, self)
        to_queries = _scaling(heads.query_slopes.sum(axis=0))
        sources = ((context, heads.log_context_costs), (self, to_queries))
        return _Balls(heads.output, heads.shifts.sum(axis=0), sources, self.tape)

    def pool(self, layer: Pooling, context: "_Balls") -> "_Balls":
        log_shares = layer.log_shares(context.cloud)
        xp = library(log_shares)
        radii = xp.full(len(self.cloud), times(xp.exp(log_shares), context.radii).sum())
        sources = ((context, lambda log_costs: log_times(log_sum(log_costs), log_shares)),)
        return _Balls(pooled(log_shares, context.cloud, self.cloud), radii, sources, self.tape)

    def transform(self, layer: Map) -> "_Balls":
        sources = ((self, _scaling(layer.lipschitz)),)
        radii = times(layer.lipschitz, self.radii)
        return _Balls(through(layer, self.cloud), radii, sources, self.tape)

    def normalise(self, layer: Normaliser) -> "_Balls":
        xp, cloud = library(self.radii), through(layer, self.cloud)
        least = layer.least_deviation(self.cloud.points, self.radii + blur(self.cloud))
        slopes = times(layer.gain, xp.where(least == 0, np.inf, 1 / (least + (least == 0))))
        radii = smaller(times(slopes, self.radii), 2 * layer.reach)
        return _Balls(cloud, radii, ((self, _scaling(slopes)),), self.tape)

    def add(self, other: "_Balls") -> "_Balls":
        sources = ((self, lambda log_costs: log_costs), (other, lambda log_costs: log_costs))
        return _Balls(added(self.cloud, other.cloud), self.radii + other.radii, sources, self.tape)


def _scaling(slopes: Array) -> _Pullback:
    return lambda log_costs: log_times(log_costs, log(slopes))


class _HeadsOnBalls:
    """Bounds on each head that hold wherever the tokens are in their balls.

    Attributes:
        output: The layer's output at the balls' centres.
        query_slopes: How fast each output can follow its own query, `[heads, m]`.
        shifts: How far each output can move, `[heads, m]`.
    """

    def __init__(self, layer: Heads, context: _Balls, queries: _Balls) -> None:
        self._softmax = softmax = Softmax(layer, context.cloud, queries.cloud)
        self._xp = library(context.radii)
        self._radii, self._query_radii = context.radii, queries.radii
        self._means, self._mean_pulls, self._drifts, values, pulls, moves = softmax.over_heads(
            self._spreads
        )
        a, v = layer.a[:, None], layer.v[:, None]
        values, pulls = values + v * moves, pulls + a * moves
        self.query_slopes = times(values, pulls)
        tilts = softmax.heads.tilts + a * queries.radii
        speeds = v * moves + times(values, queries.radii * pulls + tilts * moves)
        self.shifts = smaller(speeds, values)
        self.output = softmax.output(self._means)

    def _spreads(self, head: Head) -> tuple[Array, ...]:
        """Return each query's means at the centres, and its spreads anywhere in the balls."""
        xp, count, widest = self._xp, len(head.tilts), largest(self._radii)
        value_spread, pull_spread = _Spread(head.values, count), _Spread(head.pulls, count)
        unit = constant(widest)  # keeps the squares in range
        squares = (self._radii / (unit + (unit == 0))) ** 2

        def on_block(log_shares: Array, _: Array, tilts: Array, radii: Array) -> tuple[Array, None]:
            shares = xp.exp(log_shares)
            means, mean_pulls = shares @ head.contents, shares @ head.pulls
            drifts = shares @ self._radii + self._softmax.blur
            pull_squares = squared_distances(mean_pulls, head.pulls)
            most = xp.exp(self._log_most(log_shares, pull_squares, drifts, tilts, radii))
            mean_values = means @ head.to_value
            value_squares = squared_distances(mean_values, head.values)
            values = value_spread.about(mean_values, value_squares, most)
            pulls = pull_spread.about(mean_pulls, pull_squares, most)
            moves = smaller(unit * sqrt(most @ squares), widest)
            return (means, mean_pulls, drifts, values, pulls, moves), None

        tilts = head.tilts + head.a * self._query_radii
        return self._softmax.over_queries(head, on_block, tilts, tilts, self._query_radii)[0]

    def log_context_costs(self, log_costs: Array) -> Array:
        """Return log Σᵢ costᵢ |∂ outputᵢ / ∂ tokenⱼ|, for each token j."""

        def on_head(head: Head, means: Array, *others: Array) -> Array:
            def on_block(log_shares: Array, log_costs: Array, *rows: Array) -> tuple[None, Array]:
                tilts, radii, mean_values, mean_pulls, drifts, shifts = rows
                pull_squares = squared_distances(mean_pulls, head.pulls)
                log_terms = self._log_most(log_shares, pull_squares, drifts, tilts, radii)
                log_terms += log_costs[:, None]
                slopes = sqrt(squared_distances(mean_values, head.values))
                slopes += head.v * self._radii
                slopes += shifts[:, None]
                slopes *= tilts[:, None]
                slopes += head.v
                return None, log_sum(log_terms, factors=slopes)

            tilts = head.tilts + head.a * self._query_radii
            rows = tilts, self._query_radii, means @ head.to_value, *others
            return self._softmax.over_queries(head, on_block, log_costs, *rows)[1]

        arrays = self._means, self._mean_pulls, self._drifts, self.shifts
        return log_sum(self._softmax.over_heads(on_head, *arrays))

    def _log_most(
        self, log_shares: Array, pull_squares: Array, drifts: Array, tilts: Array, radii: Array
    ) -> Array:
        """Return the log of the most attention that each query can pay to each token."""
        rise = sqrt(pull_squares)
        rise *= radii[:, None]
        rise += tilts[:, None] * (self._radii + drifts[:, None])
        return smaller(log_shares + rise, 0.0)


class _Spread:
    """The standard deviation of some points, at most, in any direction and under any weights."""

    def __init__(self, points: Array, queries: int) -> None:
        self._xp, self._points, self._products = library(points), points, None
        count, width = points.shape
        if width <= _MAX_WIDTH and max(queries, 512) * count * width**2 <= _MAX_PRODUCTS:
            self._products = self._xp.einsum("ji,jk->jik", points, points).reshape(count, -1)

    def about(self, centres: Array, squares: Array, most: Array) -> Array:
        """Bound the spread about each centre, for probabilities that are at most `most`."""
        variances = smaller(self._xp.einsum("ij,ij->i", most, squares), largest(squares))
        if self._products is not None:
            variances = smaller(variances, self._top_eigenvalues(centres, most))
        return sqrt(variances)

    def _top_eigenvalues(self, centres: Array, most: Array) -> Array:
        count, width = self._points.shape
        masses = most.sum(axis=1)
        # Σ p (y - m)(y - m)ᵀ = Σ p yyᵀ - m uᵀ - u mᵀ, with u = Σ p (y - m/2).
        mixed = centres[:, :, None] * (most @ self._points - masses[:, None] * centres / 2)[:, None]
        moments = (most @ self._products).reshape(-1, width, width) - mixed - mixed.swapaxes(1, 2)
        sizes = most @ inflated_squares(self._points) + masses * inflated_squares(centres)
        return top_eigenvalue(moments) + 4 * (count + width) * spacing(sizes) * sizes
