"""The moves that a search by derivatives finds, brought to the host to be confirmed."""

import dataclasses
from typing import Any

import numpy as np

from measureformer.core import Measure
from measureformer.probes._maps import Map, compiled
from measureformer.probes._particles import Leads, Noise, linearize, worst_in_w1, worst_in_w2

GAIN = 5e-5  # an ascent stops once a step gains less

_linearize = compiled(linearize)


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


def best_first(moves: list[Move]) -> list[Move]:
    """Sort by rate."""
    return sorted(moves, key=lambda move: -move.rate)


def draw_noise(rng: np.random.Generator, mu: Measure) -> Noise:
    """Draw the random numbers for one search at `mu`."""
    return Noise.draw(lambda size: rng.normal(size=size).astype(mu.points.dtype), *mu.points.shape)


def as_moves(leads: Leads) -> list[Move]:
    """Return the moves of the tokens that were tried, best first."""
    rates, directions = _finite(leads.rates), np.asarray(leads.directions, float)
    tried = np.flatnonzero(rates >= 0).tolist()
    return best_first([Move(float(rates[token]), token, directions[token]) for token in tried])


class Particles:
    """The searches of `slope`, on one linearisation."""

    def __init__(self, f: Map, mu: Measure, movable: np.ndarray, rng: np.random.Generator) -> None:
        self._jacobian, self._noise = _linearize(f, mu, movable), draw_noise(rng, mu)
        self._count = int(movable.sum())

    def in_w1(self, tries: int) -> list[Move]:
        """The best move of each of `tries` tokens, best first."""
        screened = tries < self._count
        return as_moves(worst_in_w1(self._jacobian, self._noise, tries, GAIN, screened=screened))

    def in_w2(self) -> Move:
        """The best move of all tokens at once."""
        rate, top = map(_finite, worst_in_w2(self._jacobian, self._noise, 1e-3))
        token = int(np.argmax(np.linalg.norm(top, axis=1)))
        return Move(float(rate), token, top / np.sqrt(np.asarray(self._jacobian.masses, float)))


def _finite(found: Any) -> np.ndarray:
    found = np.asarray(found, float)
    if not np.isfinite(found).all():
        raise ValueError(
            "The derivative of f is not finite at this measure. Look for a root or a norm of "
            "zero in f, or for an overflow that rescaling the points would cure."
        )
    return found
