"""A search of the sub-Gaussian class for the pairs that a map pulls furthest apart."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np

from measureformer._base import generator, require_sizes, track
from measureformer.core import Cloud, Measure
from measureformer.probes import _rounding
from measureformer.probes._checks import require_host, require_host_map
from measureformer.probes._log_transport import log_dual
from measureformer.probes._maps import Calls, Map, precise, support
from measureformer.probes._modulus import fit_pairs
from measureformer.probes._scaling import Scaling, fit_line

_FLAT = 0.02  # a slope known to be this near 0 shows a jump
# The pairs of one level are √β e^(-level) apart.
LEVELS = np.array([4, 6, 8, 11, 14, 17, 20, 23, 26, 29, 32, 36, 42, 48, 56, 64.0])
_TRIALS = 32  # at each level, in each step
_FRESH = 4  # of those, how many start anew
_SPRINT = 10  # steps that each independent start gets
_FEW_ATOMS = 8  # outputs up to this size are scored by the test functions that witness them


def holder(
    key: jax.Array,
    f: Map,
    *,
    dim: int,
    beta: float,
    alpha: float = 2.0,
    steps: int | None = None,
    listeners: int = 1,
) -> Scaling:
    """Search SG(α, β) for the worst pairs at each distance, and fit their Hölder exponent.

    The class holds the measures with μ(|x| > r) ≤ α exp(−r²/β). Each pair has three atoms: a heavy
    one at the origin, a *sliver* that leaves the origin in ν only, and a *listener* as heavy as the
    class allows at its radius. For 16 distances from √β e⁻⁴ to √β e⁻⁶⁴, hill-climbing places the
    sliver and the listener. It only calls `f`, in float64, and needs no derivatives.

    Each pair's ratio is witnessed as in `modulus`. The exponent is a fitted estimate over the
    smaller distances at which rounding hides nothing. A search can miss worse pairs, more easily as
    `dim` grows, so the true exponent may be lower; `bounds.holder_exponent` bounds it from below.
    The interval allows for the slow approach of the slope to its limit. If the pairs follow no
    power law, it is (0, inf), and `.warnings` says that the exponent is not resolved.

    Args:
        key: A random key.
        f: Any callable from a Measure to a Measure. If JAX can trace it, it runs in batches.
        dim: The dimension of its input.
        beta: The class's scale: 2σ² for a normal law of variance σ².
        alpha: The class's constant, at least 1.
        steps: The effort; each step calls `f` on 1,024 measures. By default 400, which takes
            seconds for a small model, or 15 if JAX cannot trace `f`.
        listeners: Up to 6. Each attention layer can pass a move on to one more listener, so a deep
            model may need several. They are added one by one, each with `steps` of its own.

    Returns:
        The fit, with the worst pairs in `.pairs`, as float64.

    Examples:
        >>> import measureformer as mf
        >>> layer = mf.Residual(mf.Attention.from_matrices([[-2.0]], [[1.0]]))
        >>> found = holder(jax.random.key(0), layer, dim=1, beta=1.0, steps=20)
        >>> abs(found.exponent - 1 / 4) < 0.03
        True
    """
    require_host("holder", beta, alpha)
    require_sizes(dim=dim, steps=1 if steps is None else steps, listeners=listeners)
    if listeners + 2 > _FEW_ATOMS:
        raise ValueError(f"The search takes up to {_FEW_ATOMS - 2} listeners, not {listeners}.")
    if not 0 < beta < math.inf or not 1 <= alpha < math.inf:
        raise ValueError(
            f"SG(α, β) needs finite alpha ≥ 1 and beta > 0, but got alpha={alpha} and beta={beta}."
        )
    require_host_map("holder", f, Measure(np.ones((1, dim))), key)
    call, family = Calls(f), Family(int(dim), float(alpha), float(beta), int(listeners))
    rng = generator(key)
    with precise():
        typical = Measure(math.sqrt(beta) * rng.normal(size=(3, dim)))
        rounding = _rounding.relative_rounding(call, typical)
        # Outputs near the origin may be differences of larger numbers, and inherit their error.
        least_size = np.nan_to_num(_rounding.size(support(call(typical))), posinf=0.0)
        search = Search(call, family, rounding, least_size)
        best = None
        for active in range(1, listeners + 1):
            search.family = dataclasses.replace(family, active=active)
            best = search.run(rng, steps or (400 if call.traceable else 15), best)
        assert best is not None
        mu, nu = family.pairs(best.codes[:, None])
        pairs = [(_measure(mu, level), _measure(nu, level)) for level in _window(best.resolved)]
        fit = _in_the_limit(fit_pairs(call, pairs, rounding), math.sqrt(beta))
    return dataclasses.replace(fit, warnings=(*search.warnings(), *fit.warnings))


def _in_the_limit(fit: Scaling, unit: float) -> Scaling:
    """Widen the interval by what a slowly varying factor beside the power law adds to the slope.

    At distance e⁻ᴸ the sliver and the listener lie about √L from the origin, so their radii can
    leave a factor of L or of 1/L. Scores that are linear in a radius leave an exponential of √L,
    whose size is unknown and is fitted.
    """
    if math.isnan(fit.exponent):
        return fit
    levels, (low, high) = math.log(unit) - fit.log_x, fit.interval
    is_flat = low > -_FLAT and high < _FLAT
    bias = fit_line(levels, np.log(levels))[0]
    low, high = low - bias, high + bias
    if len(levels) > 4:
        terms = np.column_stack([fit.log_x, np.sqrt(levels), np.ones_like(levels)])
        limit = float(np.linalg.lstsq(terms, fit.log_y)[0][0])
        low, high = min(low, limit), max(high, limit)
    if fit.exponent < 0:  # Outputs cannot grow apart without limit as their inputs meet.
        fit = dataclasses.replace(fit, exponent=0.0, log_constant=float(fit.log_y.mean()))
    if low > 0 or is_flat:
        return dataclasses.replace(fit, interval=(max(low, 0.0), max(high, bias)))
    warning = (
        "The exponent is not resolved: over the distances that could be searched, closer inputs "
        "gave no steadily closer outputs."
    )
    return dataclasses.replace(fit, interval=(0.0, math.inf), warnings=(*fit.warnings, warning))


def _window(resolved: np.ndarray) -> np.ndarray:
    """Return the resolved levels from half the deepest on, or the last three if that is more."""
    levels = np.flatnonzero(resolved)
    if len(levels) <= 3:
        return levels
    return levels[LEVELS[levels] >= min(LEVELS[levels[-1]] / 2, LEVELS[levels[-3]])]


def _measure(batch: Cloud, level: int) -> Measure:
    return Measure(batch.points[level, 0], log_weights=batch.log_weights[level, 0])


@dataclasses.dataclass(frozen=True)
class Family:
    """Pairs in SG(α, β), coded so that a good code for one level is good for the next.

    A code is a row [sliver's direction, listeners' directions, shortfall, listeners' radii]. The
    shortfall runs from 0, where the sliver is as far and light as the class allows, to 1, where it
    has half the mass and barely moves. A radius is a share of that furthest distance. Listeners
    past the first `active` ones wait at the origin.
    """

    dim: int
    alpha: float
    beta: float
    listeners: int = 1
    active: int = 1

    @property
    def atoms(self) -> int:
        """The number of atoms that a code places."""
        return self.listeners + 1

    def draw(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Return `[levels, count, atoms (dim + 1)]` random codes, half with no shortfall."""
        shape = (len(LEVELS), count)
        directions = rng.normal(size=(*shape, self.atoms * self.dim))
        shortfalls, radii = rng.uniform(-1, 1, shape), rng.random((*shape, self.listeners))
        return self.repair(np.dstack([directions, shortfalls, radii]))

    def repair(self, codes: np.ndarray) -> np.ndarray:
        """Return the nearest valid codes."""
        directions, lengths = self._parts(codes)
        directions = directions / np.linalg.norm(directions, axis=-1, keepdims=True)
        lengths = np.clip(lengths, 0, [1, *(1.2 * (np.arange(self.listeners) < self.active))])
        return np.dstack([directions.reshape(*codes.shape[:2], -1), lengths])

    def with_new_listener(self, rng: np.random.Generator, codes: np.ndarray) -> np.ndarray:
        """Return trials around each level's code, all but one with its last listener drawn anew."""
        owners = np.r_[np.repeat(np.arange(self.atoms), self.dim), np.arange(self.atoms)]
        is_new = (owners == self.active) & (np.arange(_TRIALS) > 0)[:, None]
        return np.where(is_new, self.draw(rng, _TRIALS), codes[:, None])

    def _parts(self, codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        directions = codes[..., : -self.atoms].reshape(*codes.shape[:2], self.atoms, self.dim)
        return directions, codes[..., -self.atoms :]

    def pairs(self, codes: np.ndarray) -> tuple[Cloud, Cloud]:
        """Return μ and ν for each code. They differ only in where the sliver is."""
        # Each atom but the heavy one gets just under an equal part of the tail's allowance.
        log_allowance = math.log(self.alpha / self.atoms) - 1e-6
        levels, (directions, lengths) = LEVELS[:, None], self._parts(codes)
        furthest = np.sqrt(levels + log_allowance)
        for _ in range(4):  # rises to the root of r · allowance · exp(−r²) = exp(−level)
            furthest = np.sqrt(levels + log_allowance + np.log(furthest))
        log_nearest = math.log(2) - levels
        log_reach = np.log(furthest) + lengths[..., 0] ** 2 * (log_nearest - np.log(furthest))
        radii = lengths[..., 1:] * furthest[..., None]
        log_sliver = -levels - log_reach
        log_listeners = np.minimum(log_allowance - radii**2, -math.log(4 * self.listeners))
        log_heavy = np.log1p(-np.exp(log_sliver) - np.exp(log_listeners).sum(axis=-1))
        log_weights = np.dstack([log_heavy, log_listeners, log_sliver])

        unit = math.sqrt(self.beta)
        sliver = unit * np.exp(log_reach)[..., None, None] * directions[..., :1, :]
        listeners = unit * radii[..., None] * directions[..., 1:, :]
        origin = np.zeros_like(sliver)
        return (
            Cloud(np.concatenate([origin, listeners, origin], axis=-2), log_weights),
            Cloud(np.concatenate([origin, listeners, sliver], axis=-2), log_weights),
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

    def run(self, rng: np.random.Generator, steps: int, earlier: Best | None = None) -> Best:
        """Spend half of the steps on independent starts, and the rest on the best of them.

        The starts are random, or add a listener to the `earlier` pairs.
        """

        def start() -> Best:
            if earlier is None:
                return self._best_of(self.family.draw(rng, _TRIALS))
            return self._best_of(self.family.with_new_listener(rng, earlier.codes))

        # Levels share their finds, so one climb ends in one basin, and a deep model has many.
        count = max(1, steps // (2 * _SPRINT))
        sprint = min(steps, _SPRINT)
        starts = [
            self._climb(rng, start(), range(sprint - 1))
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
    # Steps of every size, in some of the parts of a code, need no schedule.
    step = np.exp(rng.uniform(math.log(0.01), math.log(1.5), (*shape, 1)))
    step[:, [0, 1, 2, 7]] = 0
    widths, sizes = np.repeat([family.dim, 1], family.atoms), np.repeat([1, 0.5], family.atoms)
    parts = (rng.random((*shape, len(widths))) < 0.5) / np.sqrt(widths) * sizes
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
