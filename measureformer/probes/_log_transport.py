"""Bounds on log W1 that hold for masses far below the reach of a linear program.

A solver adds masses, so it loses any below 10⁻¹⁶ of the largest. Here the mass that two measures
share is cancelled in log space first, and test functions are chosen to vanish on the heavy atoms.
"""

from typing import Any

import numpy as np

from measureformer.core import Cloud
from measureformer.transport import wasserstein

EPS = float(np.finfo(np.float64).eps)
CLEAR = 16  # a distance counts once it is this many times the blur

_BLOCK = 2**20  # coordinate differences held at a time
_LOG_TINY = -690.0  # about where a float64 underflows
_LOG_TIGHT = 1e-3  # a bracket this narrow needs no second opinion


def log_bracket(mu: Cloud, nu: Cloud) -> tuple[float, float]:
    """Return bounds on log W1(μ, ν), for clouds without padding that are known exactly."""
    lower, upper = _by_excess(mu, nu)
    if upper > lower + _LOG_TIGHT:
        lower = max(lower, float(log_dual(mu, nu, np.zeros(()), EPS)))
        if np.array_equal(mu.log_weights, nu.log_weights):
            upper = min(upper, _log_total(mu.log_weights, mu.points - nu.points))
    return lower - _margin(lower), upper + _margin(upper)


def log_lower(mu: Cloud, nu: Cloud, blur: float, rounding: float) -> float:
    """Return a lower bound on log W1(μ, ν), for clouds without padding that were computed.

    It holds even if each point is off by `blur`, and each mass by the share `rounding`.
    """
    lower, upper = _by_excess(mu, nu)
    # The blur moves each cloud by at most itself, and the masses' rounding by at most twice that.
    lower = float(_log_minus(lower, _log(6 * blur)))
    if upper > lower + _LOG_TIGHT:
        lower = max(lower, float(log_dual(mu, nu, np.array(blur), rounding)))
    return lower - _margin(lower)


def log_dual(mu: Cloud, nu: Cloud, blur: np.ndarray, rounding: float) -> np.ndarray:
    """Return the log of max |∫ g dν − ∫ g dμ| over a family of 1-Lipschitz g, for a batch.

    Each g is the distance to the k heaviest atoms of one measure. Those atoms then add nothing to
    its integral, so no heavy terms have to cancel.
    """
    return np.maximum(_one_sided(mu, nu, blur, rounding), _one_sided(nu, mu, blur, rounding))


def _one_sided(mu: Cloud, nu: Cloud, blur: np.ndarray, rounding: float) -> np.ndarray:
    order = np.argsort(-mu.log_weights, axis=-1)
    anchors = np.take_along_axis(mu.points, order[..., None], axis=-2)
    log_weights = np.take_along_axis(mu.log_weights, order, axis=-1)
    blur = blur[..., None, None]
    gained = lost = np.full(log_weights.shape, -np.inf)  # one entry for each k
    rows = max(1, _BLOCK // anchors.size)
    for start in range(0, nu.points.shape[-2], rows):
        block = slice(start, start + rows)
        g = _distances_to_first(anchors, nu.points[..., block, :])
        terms = nu.log_weights[..., block, None] + _log(np.where(g > CLEAR * blur, g - 2 * blur, 0))
        gained = np.logaddexp(gained, np.logaddexp.reduce(terms, axis=-2))
    atoms = np.arange(anchors.shape[-2])
    for start in range(0, len(atoms), rows):
        block = slice(start, start + rows)
        g = _distances_to_first(anchors, anchors[..., block, :])
        others = atoms[block, None] > atoms
        terms = log_weights[..., block, None] + _log(others * (g + 2 * blur))
        lost = np.logaddexp(lost, np.logaddexp.reduce(terms, axis=-2))
    margin = 4 * rounding + _margin(gained)
    return _log_minus(gained - margin, lost + margin).max(axis=-1)


def _distances_to_first(anchors: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Entry [j, k] is the distance from point j to the nearest of anchors 0 to k."""
    differences = points[..., :, None, :] - anchors[..., None, :, :]
    distances = np.sqrt(np.einsum("...d,...d->...", differences, differences))
    return np.minimum.accumulate(distances, axis=-1)


def _by_excess(mu: Cloud, nu: Cloud) -> tuple[float, float]:
    """Transport the positive part of μ − ν to its negative part, in units of the largest excess."""
    sites, where = np.unique(np.vstack([mu.points, nu.points]) + 0.0, axis=0, return_inverse=True)
    sides = np.repeat([0, 1], [len(mu.points), len(nu.points)])
    held, counts = np.full((2, len(sites)), -np.inf), np.zeros((2, len(sites)), int)
    np.logaddexp.at(held, (sides, where.ravel()), np.hstack([mu.log_weights, nu.log_weights]))
    np.add.at(counts, (sides, where.ravel()), 1)
    larger = held.max(axis=0)
    log_excess = _log_minus(larger, held.min(axis=0))
    unit = log_excess.max()

    # The error in each site's excess: from its own rounding, from merging atoms, and from the
    # rounding of the two totals, which spreads over all sites.
    relative = _log(counts.max(axis=0) * _margin(larger))
    errors = relative + np.where(counts.max(axis=0) > 1, larger, log_excess)
    errors = np.logaddexp(errors, larger + np.logaddexp.reduce(errors))
    errors = np.logaddexp(errors, unit + _LOG_TINY)
    slack = _log_total(errors, sites - sites[np.argmax(larger)])
    if unit == -np.inf:
        return -np.inf, slack

    excess = np.where(held[0] > held[1], 1, -1) * np.exp(log_excess - unit)
    # The weights sum to 1 only within rounding; normalising them exactly removes the imbalance.
    excess -= excess.sum() * np.exp(held[1])
    source, target = excess > 0, excess < 0
    if not (source.any() and target.any()):
        return -np.inf, slack
    bracket = wasserstein(sites[source], excess[source], sites[target], -excess[target])
    lower, upper = unit + _log(excess[source].sum()) + _log(np.array(bracket))
    # If the two parts weigh differently by rounding, the solver rescaled one of them.
    imbalance = _log(abs(excess.sum())) + unit - _log(-excess[target].sum())
    spread = _log_total(_log(-excess[target]), sites[target] - sites[np.argmax(larger)])
    slack = np.logaddexp(slack, imbalance + spread)
    return float(_log_minus(lower, slack)), float(np.logaddexp(upper, slack))


def _log_total(log_masses: np.ndarray, moves: np.ndarray) -> float:
    """Return log Σ mass · |move|."""
    return float(np.logaddexp.reduce(log_masses + _log(np.hypot.reduce(np.abs(moves), axis=1))))


def _margin(logs: Any) -> Any:
    """Return an allowance for the rounding of a logarithm, which grows with its size."""
    return 16 * EPS * (1 + np.abs(np.nan_to_num(logs, neginf=0.0)))


def _log_minus(a: np.ndarray | float, b: np.ndarray | float) -> np.ndarray:
    """Return log (eᵃ − eᵇ)₊."""
    with np.errstate(invalid="ignore", divide="ignore", over="ignore"):
        return np.where(a > b, a + np.log(-np.expm1(np.subtract(b, a))), -np.inf)


def _log(values: np.ndarray | float) -> np.ndarray:
    with np.errstate(divide="ignore"):
        return np.log(values)
