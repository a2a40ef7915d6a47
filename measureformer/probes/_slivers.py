"""The worst way to move a sliver of mass: split from an atom, teleported, or added as a ghost.

The sliver is one more atom, so light that the map is linear in its mass. Derivatives in its
place and its mass then give each rate exactly, for any callable.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.core import Measure
from measureformer.probes._maps import Map, compiled
from measureformer.probes._moves import GAIN, Move, as_moves, best_first, draw_noise, unit
from measureformer.probes._particles import Leads, Noise, race, total_shift

# Attention would have to favour the sliver by e^200 before its rate read too low.
_LOG_MASS = -200.0
_STARTS, _CLIMBERS, _STEPS = 96, 6, 40


def with_sliver(mu: Measure, token: Any, point: Any, log_mass: Any) -> Measure:
    """Append an atom at `point`, with the position of `token`. Nothing is renormalised."""
    positions = mu.positions
    return mu.replace(
        points=jnp.concatenate([mu.points, point[None]]),
        log_weights=jnp.append(mu.log_weights, log_mass),
        positions=None
        if positions is None
        else jnp.concatenate([positions, positions[token][None]]),
    )


def into_ball(points: np.ndarray, radius: float | None) -> np.ndarray:
    """Project onto the ball about the origin, if there is one."""
    if radius is None:
        return points
    lengths = np.linalg.norm(points, axis=-1, keepdims=True)
    return np.where(lengths > radius, unit(points) * radius, points)


@dataclasses.dataclass(frozen=True)
class Slivers:
    """The three searches on one map and one float64 measure. Each starts from the one before."""

    f: Map
    mu: Measure
    movable: np.ndarray
    rng: np.random.Generator

    @functools.cached_property
    def points(self) -> np.ndarray:
        return np.asarray(self.mu.points)

    def split(self, particles: list[Move], power: int) -> list[Move]:
        """Try a sliver of each token in `particles`, and return the moves best first."""
        entered, directions = np.zeros(len(self.points), bool), np.zeros_like(self.points)
        for move in particles:
            entered[move.token], directions[move.token] = True, move.direction
        noise = draw_noise(self.rng, self.mu)
        moves = as_moves(_race_splits(self.f, self.mu, entered, directions, noise, power))
        return [dataclasses.replace(move, start=self.points[move.token]) for move in moves]

    def teleport(self, splits: list[Move], radius: float) -> list[Move]:
        """Climb on a sliver's destination. A split is the limit of a short trip."""

        def trial(token: int, point: np.ndarray) -> tuple[Move, np.ndarray]:
            start = self.points[token]
            if np.linalg.norm(point - start) <= 1e-6 * radius:
                return Move(0.0, token, point - start, start, True), np.zeros_like(point)
            rate, slope = _teleport_rate(self.f, self.mu, token, point)
            return Move(_finite(rate), token, point - start, start, True), np.asarray(slope)

        def climb(move: Move) -> Move:
            start = self.points[move.token] + move.direction
            return _climb(lambda point, _: trial(move.token, point), move, start, radius)

        targets = self._places(radius)
        starts = [trial(self._nearest(point)[0], point)[0] for point in targets]
        for move in splits[:4]:
            for reach in -1, -0.1, 0.1, 1:
                point = into_ball(move.start + reach * radius * move.direction, radius)
                starts.append(trial(move.token, point)[0])
        moves = best_first([climb(move) for move in best_first(starts)[:_CLIMBERS]])
        target = self.points[moves[0].token] + moves[0].direction
        sources = [trial(token, target)[0] for token in self._nearest(target)[:32]]
        return best_first([climb(best_first(sources)[0]), *moves, splits[0]])

    def ghost(self, teleports: list[Move], radius: float) -> list[Move]:
        """Climb on a ghost's place and direction. Some point of a teleport's path beats it."""

        def trial(point: np.ndarray, last: Move) -> tuple[Move, np.ndarray]:
            rate, (slope, turn) = _ghost_rate(self.f, self.mu, last.token, point, last.direction)
            rate = _finite(np.linalg.norm(turn)) if rate > 0 else 0.0
            direction = unit(np.asarray(turn)) if rate else last.direction
            return Move(rate, last.token, direction, point), np.asarray(slope)

        best = teleports[0]
        path = np.linspace(0, 1, 17 if best.finite else 1)[:, None] * best.direction + best.start
        along = dataclasses.replace(best, direction=unit(best.direction))
        starts = [trial(point, along)[0] for point in path]
        for point in self._places(radius):
            guess = Move(0.0, self._nearest(point)[0], unit(self.rng.normal(size=point.shape)))
            starts.append(trial(point, guess)[0])
        moves = [_climb(trial, move, move.start, radius) for move in best_first(starts)[:_CLIMBERS]]
        if self.mu.positions is None:
            moves = [dataclasses.replace(m, token=self._nearest(m.start)[0]) for m in moves]
        return best_first(moves)

    def _places(self, radius: float) -> np.ndarray:
        """Points of the ball: most on its surface, where attention is sharpest."""
        dim, third = self.points.shape[1], _STARTS // 3
        outermost = self.points[np.argsort(-np.linalg.norm(self.points, axis=1))[:third]]
        surface = unit(np.concatenate([outermost, self.rng.normal(size=(third, dim))]))
        inside = unit(self.rng.normal(size=(third, dim))) * self.rng.random((third, 1))
        return radius * np.unique(np.concatenate([surface, inside]), axis=0)

    def _nearest(self, point: Any) -> list[int]:
        tokens = np.flatnonzero(self.movable)
        return tokens[np.argsort(np.linalg.norm(self.points[tokens] - point, axis=1))].tolist()


def _climb(
    trial: Callable[[np.ndarray, Move], tuple[Move, np.ndarray]],
    move: Move,
    point: Any,
    radius: float,
) -> Move:
    """Projected ascent in the ball, with a step that grows on success and shrinks on failure."""
    move, slope = trial(point, move)
    step = 0.2 * radius
    for _ in range(_STEPS):
        if step < 1e-3 * radius or not np.isfinite(slope).all():
            break
        outward = slope @ unit(point)
        if outward > 0 and np.linalg.norm(point) >= radius * (1 - 1e-9):
            slope = slope - outward * unit(point)
        proposal = into_ball(point + step * unit(slope), radius)
        candidate, candidate_slope = trial(proposal, move)
        if candidate.rate > move.rate * (1 + 1e-6):
            move, point, slope, step = candidate, proposal, candidate_slope, 1.5 * step
        else:
            step /= 3
    return move


def _finite(rate: Any) -> float:
    return float(rate) if np.isfinite(rate) else 0.0


def _nudge_rate(
    f: Map, mu: Measure, token: int, point: jax.Array, direction: jax.Array, power: int = 1
) -> jax.Array:
    def outputs(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        image = f(with_sliver(mu, token, point, _LOG_MASS))
        return image.points, image.log_weights

    _, shifts, log_weights = jax.jvp(outputs, (point,), (direction,), has_aux=True)
    per_mass = jnp.exp(log_weights - _LOG_MASS)
    return (power * total_shift(shifts, per_mass, power)) ** (1 / power)


@functools.partial(compiled, static_argnums=5)
def _race_splits(
    f: Map, mu: Measure, entered: Any, directions: Any, noise: Noise, power: int
) -> Leads:
    def sweep(token: Any, direction: jax.Array) -> jax.Array:
        slope = jax.grad(_nudge_rate, argnums=4)(f, mu, token, mu.points[token], direction, power)
        return jnp.zeros_like(mu.points).at[token].set(jnp.where(jnp.isfinite(slope), slope, 0))

    nothing = jnp.zeros(len(entered))
    return race(sweep, entered, Leads(nothing, directions), nothing, noise, len(entered), GAIN)


_ghost_rate = compiled(jax.value_and_grad(_nudge_rate, argnums=(3, 4)))


@compiled
@functools.partial(jax.value_and_grad, argnums=3)
def _teleport_rate(f: Map, mu: Measure, token: int, point: jax.Array) -> jax.Array:
    def imprint(point: jax.Array) -> jax.Array:
        """Each output's displacement times its weight, per unit of the sliver's mass."""

        def outputs(log_mass: jax.Array) -> tuple[jax.Array, jax.Array]:
            image = f(with_sliver(mu, token, point, log_mass))
            return image.points, image.log_weights

        points, shifts, log_weights = jax.jvp(outputs, (_LOG_MASS,), (1.0,), has_aux=True)
        per_mass = jnp.exp(log_weights - _LOG_MASS)[:, None]
        is_sliver = per_mass < math.exp(10)
        return per_mass * jnp.where(is_sliver, points, shifts)

    start = mu.points[token]
    there, here = jax.vmap(imprint)(jnp.stack([point, start]))
    return total_shift(there - here, jnp.ones(len(here))) / jnp.linalg.norm(point - start)
