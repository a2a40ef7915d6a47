"""A pair of measures that attains a ratio, and how a move found by differentiation becomes one."""

import dataclasses
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from measureformer._base import REFERENCE, WITNESSED, Result, axes
from measureformer.core import Cloud, Measure
from measureformer.probes._checks import require_host_map
from measureformer.probes._distance import POWERS, Pair, paired_cost, witnessed_ratio
from measureformer.probes._maps import Map, apply_reference, as_pytree, precise, support
from measureformer.probes._moves import Move
from measureformer.probes._slivers import into_ball, with_sliver

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_AGREEMENT = 1e-3


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Witness(Result):
    """A witnessed lower bound on a Lipschitz constant, with the pair that attains it.

    The pair is in float64, and may differ by less than float32 can resolve. Layers and `w1` keep
    that precision; run your own code on it inside `jax.enable_x64(True)`.

    Attributes:
        ratio: W(f(mu), f(nu)) / W(mu, nu) by exact transport, rounded down.
        derivative: The limit of that ratio as the move shrinks, by differentiation. The two agree
            to 0.2% unless `f` changes weights, or moves its output by less than float64 resolves.
        token: The atom that moves. In W2, where all move, the one that takes most of the move;
            for a ghost, the nearest atom.
        metric: "w1" or "w2".
        moves: The kind of move that was searched.
        radius: The ball about the origin that holds the pair, if there is one.
        screened: Whether some tokens were passed over on an estimate, and not tried one by one.
        mu: The measure before the move. A sliver, if there is one, is its last atom. If the probed
            measure lies on a kink of `f`, this one may lie just beside it.
        nu: The measure after it, with the same weights.
    """

    ratio: float
    derivative: float
    token: int
    metric: str
    moves: str
    radius: float | None
    screened: bool
    mu: Measure = dataclasses.field(repr=False)
    nu: Measure = dataclasses.field(repr=False)

    def verify(self, f: Map) -> float:
        """Recompute the ratio for `f` on this pair, by dense attention in float64."""
        with precise():
            require_host_map("Witness.verify", f, self.mu)
            f = as_pytree(f)
            outputs = apply_reference(f, self.mu), apply_reference(f, self.nu)
            return witnessed_ratio((self.mu, self.nu), outputs, POWERS[self.metric])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first two coordinates of the cloud, and the largest move, magnified if small."""
        ax = axes(ax)
        x, y = Cloud.with_padding(self.mu).points, Cloud.with_padding(self.nu).points
        weights = Cloud.with_padding(self.mu).weights
        flat = x.shape[1] == 1
        mover = self.token if self.moves == "particle" else -1
        if self.metric == "w2" and not np.array_equal(x[:-1], y[:-1]):
            mover = self.token  # no split did better than moving the atoms whole
        x, y = (np.c_[z, weights] if flat else z[:, :2] for z in (x, y))
        start, move = x[mover], y[mover] - x[mover]
        length, visible = np.linalg.norm(move), 0.1 * np.ptp(x[weights > 0], axis=0).max()
        end = start + move * (visible / length if 0 < length < visible else 1)
        real, sizes = x[weights > 0], 4 + 16 * weights[weights > 0] / weights.max()
        ax.scatter(real[:, 0], real[:, 1], sizes, color=REFERENCE, alpha=0.5, linewidths=0)
        ax.scatter(*start, color=WITNESSED, label=f"token {self.token}", zorder=3)
        ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": WITNESSED, "lw": 1.5})
        ax.update_datalim([end])
        ax.set(
            xlabel="coordinate 0",
            ylabel="weight" if flat else "coordinate 1",
            title=f"Worst {self.moves} move in {self.metric.upper()}: ratio {self.ratio:.4g}",
        )
        ax.legend(frameon=False)
        return ax


def confirm(
    f: Map, mu: Measure, move: Move, *, power: int, radius: float | None, ghost: bool
) -> tuple[float, Pair]:
    """Return the largest version of `move` whose exact ratio agrees with its rate.

    Failing that, return the one that comes nearest. Taking the highest would reward noise.
    """

    def gap(ratio: float) -> float:
        return abs(ratio - move.rate)

    if move.start is None:
        pairs = _moved_atoms(mu, move, radius)
    else:
        pairs = _moved_slivers(mu, move, radius, ghost)
    confirmed, postponed = [], []
    for pair in pairs:
        outputs = apply_reference(f, pair[0]), apply_reference(f, pair[1])
        moved = paired_cost(*pair, power)
        if not (moved and np.isfinite(outputs[1].points).all()):
            continue
        # Pairing atoms is cheap, and spares an exact solve while the step is still too long.
        estimate = paired_cost(*outputs, power) / moved
        if gap(estimate) > _AGREEMENT * move.rate:
            postponed.append((gap(estimate), pair, outputs))
            continue
        confirmed.append((witnessed_ratio(pair, outputs, power), pair))
        if gap(confirmed[-1][0]) <= 2 * _AGREEMENT * move.rate:
            return confirmed[-1]
    for _, pair, outputs in sorted(postponed, key=lambda trial: trial[0])[:3]:
        confirmed.append((witnessed_ratio(pair, outputs, power), pair))
    return min(confirmed, key=lambda trial: gap(trial[0]), default=(0.0, (mu, mu)))


def spread(mu: Measure) -> float:
    """Return the cloud's length scale, which is never 0."""
    points = support(mu).points
    return float(np.ptp(points, axis=0).max() or np.abs(points).max() or 1)


def _inward(points: np.ndarray, velocity: np.ndarray) -> np.ndarray:
    """The sign of `velocity` that keeps the fastest point from leaving a ball that it is in."""
    fastest = np.argmax(np.linalg.norm(velocity, axis=1))
    sign = -1 if points[fastest] @ velocity[fastest] > 0 else 1
    return sign * velocity / np.linalg.norm(velocity[fastest])


def _moved_atoms(mu: Measure, move: Move, radius: float | None) -> Iterator[Pair]:
    points, velocity = np.asarray(mu.points), move.direction
    if velocity.ndim == 1:
        velocity = np.zeros_like(points)
        velocity[move.token] = move.direction
    velocity = _inward(points, velocity)
    moving = velocity.any(axis=1, keepdims=True)
    for step in spread(mu) * np.logspace(-3, -11, 9):
        target = np.where(moving, into_ball(points + step * velocity, radius), points)
        yield mu, mu.replace(points=jnp.asarray(target))


def _moved_slivers(mu: Measure, move: Move, radius: float | None, ghost: bool) -> Iterator[Pair]:
    assert move.start is not None
    log_weights = np.asarray(mu.log_weights)
    direction = _inward(move.start[None], move.direction[None])[0]
    # The map is linear in the sliver while mass × rate is small, and in the step while that is.
    for effect, step in zip(np.logspace(-2, -9, 8), np.logspace(-3, -6, 8), strict=True):
        log_mass = math.log(effect / max(move.rate, 1))
        if ghost:
            rest = log_weights + math.log1p(-math.exp(log_mass))
        else:
            log_mass = min(log_mass, log_weights[move.token] - math.log(2))
            rest = log_weights.copy()
            rest[move.token] += math.log1p(-math.exp(log_mass - rest[move.token]))
        trip = move.direction if move.finite else step * spread(mu) * direction
        others = mu.replace(log_weights=jnp.asarray(rest))
        yield (
            with_sliver(others, move.token, move.start, log_mass),
            with_sliver(others, move.token, into_ball(move.start + trip, radius), log_mass),
        )
