"""Transport on the host, as a bracket that survives rounding.

Weights are normalised in extended precision, and the measures so obtained are the ones compared.
"""

import dataclasses
import math
from typing import Any

import numpy as np

from measureformer.core import Cloud
from measureformer.transport import _multiscale, _simplex, _sites
from measureformer.transport._cloud_pair import EPS, LONG_EPS, UNDERFLOW, CloudPair, positions_of
from measureformer.transport._plans import Solution, SparsePlan, lifted, staircase, totals
from measureformer.transport._pricing import tolerance_for, transform

TIGHT = 1e-8  # the relative width that counts as exact

_SAMPLE = 32  # atoms that are asked whether their namesake is their nearest neighbour


def wasserstein(x: Any, a: Any, y: Any, b: Any, *, power: int = 1) -> tuple[float, float]:
    """Proven bounds on the Wasserstein distance of order `power`, in NumPy float64.

    Args:
        x: Points, [n, d].
        a: Their weights, [n], of any positive sum. An atom of weight 0 is ignored.
        y: Points, [m, d].
        b: Their weights, [m].
        power: 1 or 2.

    Returns:
        `(lower, upper)` around the distance itself, not its power.
    """
    if power not in (1, 2):
        raise ValueError(f"power must be 1 or 2, got {power!r}.")
    source, target = Cloud.weighted(x, a, "x"), Cloud.weighted(y, b, "y")
    if source.dim != target.dim:
        raise ValueError(f"The clouds must have one dimension, got {source.dim} and {target.dim}.")
    pair = CloudPair(source, target, power)
    if not _on_a_line(pair):
        _simplex.check_size(len(source), len(target))
    lower, upper = rounded_outwards(*bounds(pair), np.dtype(float))
    return float(lower), float(upper)


def bounds(
    pair: CloudPair, rtol: float = TIGHT, potential: np.ndarray | None = None
) -> tuple[Any, Any]:
    """Bounds on the distance, in extended precision.

    `potential` is a guess at the target's, in the rows of the caller's input.
    """
    moved, slack = np.longdouble(1), np.longdouble(0)
    count, sites = _sites.sites_of(*pair.clouds)
    if count < sum(map(len, pair.clouds)):
        if _sites.are_equal(pair, sites):
            return slack, slack
        if pair.power == 1:
            pair, moved, slack = _sites.cancel(pair, count, sites)
    if not moved:
        return moved, slack
    pair, unit = pair.rescaled()
    found = _solve(pair, rtol, None if potential is None else potential[pair.target.rows] / unit)
    lower, upper = _as_distances(pair, found, moved * unit)
    return np.maximum(lower - slack, 0), upper + slack


def solution(pair: CloudPair, rtol: float) -> Solution:
    """A plan and potentials for the pair itself, with the bounds that they put on the distance."""
    count, sites = _sites.sites_of(*pair.clouds)
    scaled, unit = pair.rescaled()
    shares_points = count < sum(map(len, pair.clouds))
    if shares_points and pair.power == 1 and not _on_a_line(pair):
        found = _leaving_shared_mass(scaled, rtol, count, sites)
    else:
        found = _solve(scaled, rtol)
    lower, upper = _as_distances(scaled, found, np.longdouble(unit))
    if shares_points and _sites.are_equal(pair, sites):
        lower = upper = np.longdouble(0)
    with np.errstate(over="ignore"):
        f, g = (unit ** (pair.power - 1) * (unit * side) for side in (found.f, found.g))
    return Solution(lower, f, g, upper, found.plan)


def rounded_outwards(lower: Any, upper: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """The narrowest interval in `dtype` that contains this one."""
    with np.errstate(over="ignore", under="ignore"):
        below, above = dtype.type(lower), dtype.type(upper)
        return (
            np.nextafter(below, dtype.type(0)) if below > lower else below,
            np.nextafter(above, dtype.type(np.inf)) if above < upper else above,
        )


def derivatives(pair: CloudPair) -> list[Any]:
    """The distance's gradient: `(points, log-weights)` for each cloud, then the position cost.

    By the envelope theorem the optimal plan and potentials are held fixed.
    """
    pair, unit = pair.rescaled()
    _, f, g, cost, plan = _solve(pair, TIGHT)
    pull, rate = plan.mass.astype(np.float64), 1.0
    if pair.power == 2:
        rate = 0.5 / math.sqrt(cost) if cost else 0.0  # of the root
        pull *= 2 * rate * np.sqrt(pair.costs_along(plan.rows, plan.columns))

    difference = pair.source.points[plan.rows] - pair.target.points[plan.columns]
    length = np.linalg.norm(difference, axis=1, keepdims=True)
    force = pull[:, None] * difference / np.where(length > 0, length, 1)
    gradients = []
    for cloud, atoms, sign, potential in (
        (pair.source, plan.rows, 1, f),
        (pair.target, plan.columns, -1, g),
    ):
        in_points = np.zeros_like(cloud.points)
        np.add.at(in_points, atoms, sign * force)
        centred = potential - cloud.masses @ potential
        gradients.append((in_points, unit * rate * cloud.masses * centred))
    shifts = positions_of(pair.source)[plan.rows] - positions_of(pair.target)[plan.columns]
    return [*gradients, pull @ np.linalg.norm(shifts, axis=1)]


def _as_distances(pair: CloudPair, found: Solution, unit: Any) -> tuple[Any, Any]:
    lower, upper = (cost ** (1 / pair.power) for cost in (found.lower, found.upper))
    lower, upper = max(lower * (1 - 4 * EPS) - UNDERFLOW, 0), upper * (1 + 4 * EPS) + UNDERFLOW
    return unit * lower, unit * upper


def _solve(pair: CloudPair, rtol: float, guess: np.ndarray | None = None) -> Solution:
    """Brackets the optimal cost of a rescaled pair, so that the distance is within `rtol`."""
    if _on_a_line(pair):
        return _by_sorting(pair)
    rtol = 1 - (1 - min(rtol, 1)) ** pair.power
    if not np.array_equal(pair.source.masses, pair.target.masses):
        if guess is None and _is_paired(pair):
            guess = np.zeros(len(pair.target))
        return _multiscale.solve(pair, rtol, guess)

    # Each atom can go to its namesake, which is optimal for a translation or small displacements.
    atoms = np.arange(len(pair.source))
    goal = min(rtol, TIGHT) if len(atoms) ** 2 <= _multiscale.DENSE_PAIRS else rtol
    best = Solution.of(pair, *_along_the_drift(pair), SparsePlan(atoms, atoms, pair.source.masses))
    if not best.meets(goal) and _is_paired(pair):
        guess = pair.costs_along(atoms, atoms) / 2
        f, _ = transform(pair, guess, tolerance_for(goal, best.upper))
        best = best.with_potentials(pair, f, guess)
    return best if best.meets(goal) else best.best_with(_multiscale.solve(pair, rtol, guess))


def _is_paired(pair: CloudPair) -> bool:
    """Whether most atoms are nearer to their namesake than to any other atom of the target."""
    size = min(map(len, pair.clouds))
    atoms = np.arange(0, size, -(-size // _SAMPLE))
    nearest = [costs.argmin(axis=1) for _, costs in pair.cost_blocks(atoms, slice(None))]
    return bool(np.mean(np.concatenate(nearest) == atoms) > 0.5)


def _along_the_drift(pair: CloudPair) -> tuple[np.ndarray, np.ndarray]:
    """The linear potentials that are optimal if every atom takes the mean step."""
    x, y = (cloud.points - pair.source.points[0] for cloud in pair.clouds)
    drift = pair.source.weights @ (pair.target.points - pair.source.points)
    length = np.linalg.norm(drift) + UNDERFLOW
    # |y - x| is at least u·(y - x) if |u| <= 1, and |y - x|² at least 2u·(y - x) - |u|² for any u.
    slope, constant = (drift / length, 0.0) if pair.power == 1 else (2 * drift, length**2)
    error = (pair.source.dim + 8) * EPS
    f = -x @ slope - error * (np.abs(x) @ np.abs(slope)) - (1 + error) * constant
    return f, y @ slope - error * (np.abs(y) @ np.abs(slope))


def _leaving_shared_mass(
    pair: CloudPair, rtol: float, count: int, sites: list[np.ndarray]
) -> Solution:
    """For W1, the mass that both measures have at a point may stay there."""
    held = [totals(own, c.masses, count) for c, own in zip(pair.clouds, sites, strict=True)]
    plan = SparsePlan(np.arange(count), np.arange(count), np.minimum(*held))
    f, g = (np.zeros(len(cloud)) for cloud in pair.clouds)
    numbered = (dataclasses.replace(c, rows=own) for c, own in zip(pair.clouds, sites, strict=True))
    rest, moved, _ = _sites.cancel(pair.between(*numbered), count, sites)
    if moved:
        found = _solve(rest, 0.8 * rtol)
        rows, columns, mass = found.plan
        assert rest.source.rows is not None and rest.target.rows is not None
        moves = SparsePlan(rest.source.rows[rows], rest.target.rows[columns], moved * mass)
        plan, tolerance = plan.joined(moves), tolerance_for(rtol, float(moved * found.upper))
        f, g = _multiscale.extended_potentials(pair, rest.target, found.g, tolerance)
    return Solution.of(pair, f, g, lifted(plan, pair, sites))


def _on_a_line(pair: CloudPair) -> bool:
    return pair.source.dim == 1 and not pair.position_cost


def _by_sorting(pair: CloudPair) -> Solution:
    """On a line the optimal plan keeps the order."""
    rows = np.argsort(pair.source.points[:, 0])
    columns = np.argsort(pair.target.points[:, 0])
    a, b = pair.source.masses[rows], pair.target.masses[columns]
    stairs = staircase(a, b)
    plan = SparsePlan(rows[stairs.rows], columns[stairs.columns], stairs.mass)
    costs = pair.costs_along(plan.rows, plan.columns)
    steps = np.diff(costs)

    if np.array_equal(a, b):
        value, drift = (a * pair.costs_along(rows, columns)).sum(), 0.0
    else:
        value = (plan.mass * costs).sum()
        # Rounding in the running sums shifts mass between neighbouring edges of the path.
        drift = len(costs) * LONG_EPS * np.abs(steps).sum()
    error = float(drift + value * (pair.rounding + math.log2(len(costs)) * LONG_EPS))

    f, g = np.zeros(len(a)), np.zeros(len(b))  # f + g = c on every edge of the path
    g[columns[1:]] = np.cumsum(steps[np.diff(stairs.columns) > 0])
    f[plan.rows] = costs - g[plan.columns]
    return Solution(max(0.0, float(value) - error), f, g, float(value) + error, plan)
