"""The worst way to move a cloud's own atoms, from Jacobian products alone.

With J the Jacobian of the output points, v the output weights and w the input weights, the W1
constant is the largest Σᵢ vᵢ |Jᵢⱼ u| / wⱼ over tokens j and unit vectors u, and the W2 constant
is the spectral norm of diag(√v) J diag(1/√w).
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.core import Cloud, Measure
from measureformer.probes._maps import Map, checked, compiled


@dataclasses.dataclass(frozen=True)
class Move:
    """A move to first order.

    Attributes:
        rate: Output distance per unit of input distance.
        token: The atom that moves, or moves most.
        direction: `[d]` for one atom, or `[n, d]` for all.
        start: Where a sliver starts, if the move is a sliver's.
        finite: Whether the sliver travels the whole of `direction`, not a short way along it.
    """

    rate: float
    token: int
    direction: np.ndarray
    start: np.ndarray | None = None
    finite: bool = False


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale the last axis to length 1. Zero stays zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > 0, lengths, 1)


def total_shift(shifts: jax.Array, weights: jax.Array, power: Any = 1) -> jax.Array:
    """Σ weights · |shifts|^power / power, with a finite gradient at a shift of zero."""
    squares = jnp.sum(shifts**2, axis=1)
    counts = (squares != 0) & (weights > 0)
    return (
        jnp.sum(jnp.where(counts, weights * jnp.where(counts, squares, 1) ** (power / 2), 0))
        / power
    )


def best_first(moves: list[Move]) -> list[Move]:
    """Sort by rate."""
    return sorted(moves, key=lambda move: -move.rate)


def best_moves(
    climb: Callable[[int, np.ndarray, int], Move], moves: list[Move], rng: np.random.Generator
) -> list[Move]:
    """Spend ever more ascent on ever fewer of `moves`, and return them all, best first."""
    moves = best_first(moves)
    dim = moves[0].direction.shape[-1]
    # Only in low dimension can a few fresh starts find another local maximum in the direction.
    restarts = 2 if 1 < dim <= 16 else 0
    for count, steps in (8, 4), (2, 80):
        for rank, move in enumerate(moves[:count]):
            starts = [move.direction, *unit(rng.normal(size=(restarts, dim)))]
            climbed = (climb(move.token, start, steps) for start in starts)
            moves[rank] = max(move, *climbed, key=lambda move: move.rate)
        moves = best_first(moves)
    return moves


def ascend(
    gradient: Callable[[np.ndarray], np.ndarray], direction: np.ndarray, steps: int
) -> tuple[float, np.ndarray]:
    """Maximise a seminorm on the unit sphere by following its gradient, which never descends."""
    rate = 0.0
    for _ in range(steps):
        slope = gradient(direction)
        previous, rate = rate, float(np.linalg.norm(slope))
        if rate == 0:
            break
        direction = slope / rate
        if rate <= previous * (1 + 5e-5):
            break
    return rate, direction


class Jacobian:
    """The derivative of `f` in the points of `mu`, as products and never as a matrix."""

    def __init__(self, f: Map, mu: Measure, movable: np.ndarray) -> None:
        self.shape = mu.points.shape
        self.movable = movable
        self.masses = np.where(movable, Cloud.with_padding(mu).weights, 1)[:, None]
        self._dtype = mu.points.dtype
        self._linear, output_weights = _linearize(f, mu)
        self.output_weights = np.asarray(output_weights)

    def sweep(self, velocity: np.ndarray, power: int, counted: Any = True) -> np.ndarray:
        """The gradient of Σ v |J velocity|^power / power over the `counted` outputs, per mass."""
        velocity = (velocity * self.movable[:, None]).astype(self._dtype)
        weights = self.output_weights * counted
        gradient = np.asarray(_sweep(self._linear, velocity, weights, float(power)), float)
        gradient = np.where(self.movable[:, None], gradient, 0)
        if not np.isfinite(gradient).all():
            raise ValueError(
                "The derivative of f is not finite at this measure. Look for a root or a norm of "
                "zero in f, or for an overflow that rescaling the points would cure."
            )
        return gradient / self.masses


def worst_in_w2(jacobian: Jacobian, rng: np.random.Generator, *, tolerance: float = 1e-3) -> Move:
    """The top singular vector, by Lanczos iteration."""
    from scipy.sparse.linalg import LinearOperator, eigsh

    roots = np.sqrt(jacobian.masses)

    def gram(vector: np.ndarray) -> np.ndarray:
        return (roots * jacobian.sweep(vector.reshape(jacobian.shape) / roots, 2)).ravel()

    start = unit((rng.normal(size=jacobian.shape) * jacobian.movable[:, None]).ravel())
    size = start.size
    if size <= 16:
        values, vectors = np.linalg.eigh([gram(column) for column in np.eye(size)])
    elif (image := gram(start)).any():
        operator = LinearOperator((size, size), gram, dtype=float)
        values, vectors = eigsh(operator, 1, which="LA", v0=unit(image), ncv=14, tol=tolerance)
    else:
        values = np.zeros(1)
    top = (vectors[:, -1] if values[-1] > 0 else start).reshape(jacobian.shape)
    top = top * jacobian.movable[:, None]
    token = int(np.argmax(np.linalg.norm(top, axis=1)))
    return Move(float(np.sqrt(max(values[-1], 0))), token, top / roots)


def worst_in_w1(jacobian: Jacobian, rng: np.random.Generator, tries: int) -> list[Move]:
    """The best move of each of `tries` tokens, best first."""
    search = _Search(jacobian, rng)
    untried = jacobian.movable.copy()
    nominees = search.screen() if tries < untried.sum() else []
    moves = []
    for _ in range(tries):
        nominees = [token for token in nominees if untried[token]]
        token = nominees[0] if nominees else int(np.argmax(np.where(untried, search.floors, -1)))
        untried[token] = False
        moves.append(search.climb(token, search.directions[token], 3))
    return best_moves(search.climb, moves, rng)


class _Search:
    """Ascent on one token at a time, in the manner of Hager's estimate of a matrix 1-norm.

    By duality every sweep gives every token a floor under its own constant, and a direction that
    reaches that floor. The highest floor says which token to try next.
    """

    def __init__(self, jacobian: Jacobian, rng: np.random.Generator) -> None:
        self.jacobian, self.rng = jacobian, rng
        self.floors = np.zeros(jacobian.shape[0])
        self.directions = unit(rng.normal(size=jacobian.shape))

    def climb(self, token: int, direction: np.ndarray, steps: int) -> Move:
        def gradient(direction: np.ndarray) -> np.ndarray:
            velocity = np.zeros(self.jacobian.shape)
            velocity[token] = direction
            return self._sweep(velocity)[token]

        rate, direction = ascend(gradient, direction, steps)
        return Move(rate, token, direction)

    def screen(self) -> list[int]:
        """Nominate tokens from three views of the Jacobian, each blind where another sees."""
        views = [self._own_effect(), self._spectral_effect()]
        for _ in range(2):
            half = self.rng.random(len(self.floors)) < 0.5
            views += [self._effect_on_others(half), self._effect_on_others(~half)]
        leaders = np.argsort(-np.array(views), axis=1)[:, :2]
        return leaders.T.ravel().tolist()

    def _own_effect(self) -> np.ndarray:
        # Under random signs the tokens' effects on each other average out, so that this is a
        # power iteration on each diagonal block at once.
        directions = self.directions
        for _ in range(10):
            signs = self.rng.choice([-1.0, 1.0], size=(len(directions), 1))
            slopes = self._sweep(signs * directions)
            directions = unit(slopes)
        return np.linalg.norm(slopes, axis=1)

    def _spectral_effect(self) -> np.ndarray:
        velocity = worst_in_w2(self.jacobian, self.rng, tolerance=3e-2).direction
        self._sweep(velocity)
        return np.linalg.norm(velocity, axis=1)

    def _effect_on_others(self, movers: np.ndarray) -> np.ndarray:
        # A small effect on every other token adds up in W1, yet hides behind the skip connection.
        counted = ~movers if len(self.jacobian.output_weights) == len(movers) else True
        slopes = self.rng.normal(size=self.jacobian.shape) * movers[:, None]
        for _ in range(4):
            rates = np.linalg.norm(slopes, axis=1, keepdims=True)
            velocity = unit(slopes) * (rates / (rates.max() or 1)) ** 3 / self.jacobian.masses
            slopes = self._sweep(velocity, counted) * movers[:, None]
        return np.linalg.norm(slopes, axis=1)

    def _sweep(self, velocity: np.ndarray, counted: Any = True) -> np.ndarray:
        slopes = self.jacobian.sweep(velocity / (np.abs(velocity).max() or 1), 1, counted)
        rates = np.linalg.norm(slopes, axis=1)
        higher = rates > self.floors
        self.floors = np.where(higher, rates, self.floors)
        self.directions = np.where(higher[:, None], unit(slopes), self.directions)
        return slopes


@compiled
def _linearize(f: Map, mu: Measure) -> tuple[Any, jax.Array]:
    def outputs(points: jax.Array) -> tuple[jax.Array, jax.Array]:
        image = checked(f, mu.replace(points=points))
        # If f reweights its atoms, mass that an atom gains has come about this far.
        centre = image.weights @ image.points
        haul = jax.lax.stop_gradient(jnp.linalg.norm(image.points - centre[None], axis=1))
        gain = jnp.where(image.weights > 0, image.log_weights, 0)
        return jnp.column_stack([image.points, haul * gain]), image.weights

    _, linear, weights = jax.linearize(outputs, mu.points, has_aux=True)
    return linear, weights


@compiled
def _sweep(linear: Any, velocity: jax.Array, weights: jax.Array, power: float) -> jax.Array:
    pull = jax.grad(total_shift)(linear(velocity), weights, power)
    return jax.linear_transpose(linear, velocity)(pull)[0]
