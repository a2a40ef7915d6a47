"""From a move found by differentiation to a real pair that exact transport confirms."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np

from measureformer.core import Measure
from measureformer.probes._distance import Pair, paired_cost, witnessed_ratio
from measureformer.probes._maps import Map, apply_reference, support
from measureformer.probes._particles import Move
from measureformer.probes._slivers import into_ball, with_sliver

_AGREEMENT = 1e-3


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
