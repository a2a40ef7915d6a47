"""The three-atom pairs that `holder` tries, and the hill-climbing that places their atoms."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from measureformer.core import Cloud
from measureformer.probes import _rounding
from measureformer.probes._log_transport import log_dual
from measureformer.probes._maps import Calls
from measureformer.results._progress import track

# The pairs of one level are √β e^(-level) apart.
LEVELS = np.array([4, 6, 8, 11, 14, 17, 20, 23, 26, 29, 32, 36, 42, 48, 56, 64.0])
_TRIALS = 32  # at each level, in each step
_FRESH = 4  # of those, how many start anew
_SPRINT = 10  # steps that each independent start gets
_FEW_ATOMS = 8  # outputs up to this size are scored by the test functions that witness them


@dataclasses.dataclass(frozen=True)
class Family:
    """Pairs in SG(α, β), coded so that a good code for one level is good for the next.

    A code is a row [sliver's direction, listener's direction, shortfall, radius]. The shortfall
    runs from 0, where the sliver is as far and light as the class allows, to 1, where it has half
    the mass and barely moves. The listener's radius is a share of that furthest distance.
    """

    dim: int
    alpha: float
    beta: float

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `[levels, count, 2 dim + 2]` random codes, half of them with no shortfall."""
        shape = (len(LEVELS), count)
        directions = rng.normal(size=(*shape, 2 * self.dim))
        return self.repair(np.dstack([directions, rng.uniform(-1, 1, shape), rng.random(shape)]))

    def repair(self, codes: np.ndarray) -> np.ndarray:
        """Return the nearest valid codes."""
        directions = codes[..., :-2].reshape(*codes.shape[:2], 2, self.dim)
        directions = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        lengths = np.clip(codes[..., -2:], 0, [1, 1.2])
        return np.dstack([directions.reshape(*codes.shape[:2], -1), lengths])

    def pairs(self, codes: np.ndarray) -> tuple[Cloud, Cloud]:
        """Return μ and ν for each code. They differ only in where the sliver is."""
        # The sliver and the listener each get just under half of the tail's allowance.
        log_allowance = math.log(self.alpha / 2) - 1e-6
        levels = LEVELS[:, None]
        furthest = np.sqrt(levels + log_allowance)
        for _ in range(4):  # rises to the root of r · (α/2) exp(−r²) = exp(−level), from below
            furthest = np.sqrt(levels + log_allowance + np.log(furthest))
        log_nearest = math.log(2) - levels
        log_reach = np.log(furthest) + codes[..., -2] ** 2 * (log_nearest - np.log(furthest))
        radius = codes[..., -1] * furthest
        log_sliver = -levels - log_reach
        log_listener = np.minimum(log_allowance - radius**2, math.log(1 / 4))
        log_heavy = np.log1p(-np.exp(log_sliver) - np.exp(log_listener))
        log_weights = np.dstack([log_heavy, log_listener, log_sliver])

        unit = math.sqrt(self.beta)
        sliver = unit * np.exp(log_reach)[..., None] * codes[..., : self.dim]
        listener = unit * radius[..., None] * codes[..., self.dim : -2]
        origin = np.zeros_like(sliver)
        return (
            Cloud(np.stack([origin, listener, origin], axis=-2), log_weights),
            Cloud(np.stack([origin, listener, sliver], axis=-2), log_weights),
        )


class Best(NamedTuple):
    """The best pair so far at each level."""

    codes: np.ndarray
    scores: np.ndarray  # the log distance between its outputs
    resolved: np.ndarray  # whether that is well above rounding


@dataclasses.dataclass
class Search:
    """Hill-climbing on the distance between the outputs, at all levels at once."""

    call: Calls
    family: Family
    rounding: float
    least_size: np.ndarray
    failures: int = 0

    def run(self, rng: np.random.Generator, steps: int) -> Best:
        """Spend half of the steps on independent starts, and the rest on the best of them."""
        # Levels share their finds, so one climb ends in one basin, and a deep model has many.
        count = max(1, steps // (2 * _SPRINT))
        sprint = min(steps, _SPRINT)
        starts = [
            self._climb(rng, self._best_of(self.family.draw(rng, _TRIALS)), range(sprint - 1))
            for _ in track(range(count), "Hölder search: starts")
        ]
        winners = np.argmax([start.scores for start in starts], axis=0), np.arange(len(LEVELS))
        best = Best(*(np.stack(field)[winners] for field in zip(*starts, strict=True)))
        return self._climb(rng, best, track(range(steps - count * sprint), "Hölder search"))

    def _climb(self, rng: np.random.Generator, best: Best, steps: Iterable[int]) -> Best:
        for _ in steps:
            best = self._best_of(_proposals(rng, self.family, best.codes))
        return best

    def _best_of(self, codes: np.ndarray) -> Best:
        mu, nu = self.family.pairs(codes)
        both = np.stack([mu.points, nu.points]), np.stack([mu.log_weights, nu.log_weights])
        images = self.call.each(Cloud(*(x.reshape(-1, *x.shape[3:]) for x in both)))
        finite = _rounding.is_finite(images)
        self.failures += int(np.sum(~finite))
        points = np.where(finite[:, None, None], images.points, 0)
        log_weights = np.where(finite[:, None], images.log_weights, 0)
        mu, nu = map(Cloud, np.split(points, 2), np.split(log_weights, 2))

        blur = self.rounding * np.maximum(_rounding.size(mu, nu), self.least_size)
        score = log_dual if points.shape[1] <= _FEW_ATOMS else _log_row_by_row
        scores = np.where(finite.reshape(2, -1).all(0), score(mu, nu, blur, self.rounding), -np.inf)
        resolved = (scores > _rounding.log_floor(blur)).reshape(codes.shape[:2])
        scores = scores.reshape(codes.shape[:2])
        winners = np.arange(len(codes)), scores.argmax(axis=1)
        return Best(codes[winners], scores[winners], resolved[winners])

    def warnings(self) -> list[str]:
        """Return what limited the search."""
        found = []
        if self.failures:
            found.append(f"f gave NaN or overflowed on {self.failures} measures: skipped.")
        if self.rounding > 1e-10:
            found.append(
                f"f's outputs are good to only {self.rounding:.0e} of their size, as if it "
                "computed in float32. That hides the smaller distances, so the exponent may "
                "read high."
            )
        return found


def _proposals(rng: np.random.Generator, family: Family, best: np.ndarray) -> np.ndarray:
    """Return codes to try at each level: its own best, other levels', changes to them, new ones."""
    levels, width = best.shape
    shape = (levels, _TRIALS - _FRESH)
    donors = np.tile(np.arange(levels)[:, None], shape[1])
    donors[:, 1:9] = np.clip(donors[:, 1:9] + [-1, 1, -1, 1, -2, 2, 0, 0], 0, levels - 1)
    donors[:, 7:9] = rng.integers(levels, size=(levels, 2))
    # Steps of every size, in some of the four parts of a code, need no schedule.
    step = np.exp(rng.uniform(math.log(0.01), math.log(1.5), (*shape, 1)))
    step[:, [0, 1, 2, 7]] = 0
    widths = [family.dim, family.dim, 1, 1]
    parts = (rng.random((*shape, 4)) < 0.5) / np.sqrt(widths) * [1, 1, 0.5, 0.5]
    moves = step * np.repeat(parts, widths, axis=-1) * rng.normal(size=(*shape, width))
    return np.hstack([family.repair(best[donors] + moves), family.draw(rng, _FRESH)])


def _log_row_by_row(mu: Cloud, nu: Cloud, blur: np.ndarray, rounding: float) -> np.ndarray:
    """Return the log cost of moving each atom to its namesake: a guide for large outputs."""
    moves = np.linalg.norm(nu.points - mu.points, axis=-1)
    changes = np.abs(np.exp(nu.log_weights) - np.exp(mu.log_weights))
    cost = np.exp(mu.log_weights) * np.where(moves > blur[:, None], moves, 0)
    cost += changes * np.linalg.norm(nu.points, axis=-1)
    with np.errstate(divide="ignore"):
        return np.log(cost.sum(axis=-1))
