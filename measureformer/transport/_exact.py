"""Exact transport on the host, as a bracket that survives rounding.

Weights are normalised in extended precision, and the measures so obtained are the ones compared.
"""

import math
from typing import Any

import numpy as np

from measureformer.core import Cloud
from measureformer.transport import _simplex
from measureformer.transport._cloud_pair import EPS, LONG_EPS, CloudPair, positions_of
from measureformer.transport._simplex import SparsePlan

TIGHT = 1e-8  # the relative width that counts as exact

_DUST = 64 * EPS  # two masses this close, relatively, differ only by their normalisation
_UNDERFLOW = 1e-150  # a distance below this, in rescaled units, may have squared to zero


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
    lower, upper = rounded_outwards(*bounds(CloudPair(source, target, power)), np.dtype(float))
    return float(lower), float(upper)


def bounds(
    pair: CloudPair, rtol: float = TIGHT, potential: np.ndarray | None = None
) -> tuple[Any, Any]:
    """Bounds on the distance, in extended precision.

    `potential` is a guess at the target's, in the rows of the caller's input.
    """
    moved, slack = np.longdouble(1), np.longdouble(0)
    if pair.power == 1:
        pair, moved, slack = _cancel(pair)
    if not moved:
        return moved, slack
    pair, unit = pair.rescaled()

    if _on_a_line(pair):
        lower, upper, *_ = _by_sorting(pair)
    else:
        if potential is not None:
            potential = potential[pair.target.rows] / unit
        lower, upper, *_ = _by_pairing_or_simplex(pair, rtol, potential)

    lower, upper = (moved * unit * cost ** (1 / pair.power) for cost in (lower, upper))
    slack += moved * unit * _UNDERFLOW if pair.power == 1 else 0
    return np.maximum(lower * (1 - 4 * EPS) - slack, 0), upper * (1 + 4 * EPS) + slack


def rounded_outwards(lower: Any, upper: Any, dtype: np.dtype) -> tuple[Any, Any]:
    """The narrowest interval in `dtype` that contains this one."""
    with np.errstate(over="ignore", under="ignore"):
        below, above = dtype.type(lower), dtype.type(upper)
        return (
            np.nextafter(below, dtype.type(0)) if below > lower else below,
            np.nextafter(above, dtype.type(np.inf)) if above < upper else above,
        )


def derivatives(pair: CloudPair) -> list[Any]:
    """The gradient of W1: `(points, log-weights)` for each cloud, then the position cost.

    By the envelope theorem the optimal plan and potentials are held fixed.
    """
    pair, unit = pair.rescaled()
    if _on_a_line(pair):
        *_, plan, g = _by_sorting(pair)
        f = np.zeros(len(pair.source))
        f[plan.rows] = pair.costs_along(plan.rows, plan.columns) - g[plan.columns]
    else:
        *_, plan, g = _by_pairing_or_simplex(pair, TIGHT, None)
        f, _ = _simplex.price(pair, g)

    difference = pair.source.points[plan.rows] - pair.target.points[plan.columns]
    length = np.linalg.norm(difference, axis=1, keepdims=True)
    force = plan.mass[:, None].astype(np.float64) * difference / np.where(length > 0, length, 1)
    gradients = []
    for cloud, atoms, sign, potential in (
        (pair.source, plan.rows, 1, f),
        (pair.target, plan.columns, -1, g),
    ):
        in_points = np.zeros_like(cloud.points)
        np.add.at(in_points, atoms, sign * force)
        gradients.append((in_points, unit * cloud.masses * (potential - cloud.masses @ potential)))
    shifts = positions_of(pair.source)[plan.rows] - positions_of(pair.target)[plan.columns]
    return [*gradients, plan.mass @ np.linalg.norm(shifts, axis=1)]


def _cancel(pair: CloudPair) -> tuple[CloudPair, Any, Any]:
    """Removes the mass that the measures share, since W1 depends only on their difference.

    Returns:
        The problem for the rest, the mass that has to move, and a bound on how far
        the distance is from that mass times the rest's distance.
    """
    one, zero = np.longdouble(1), np.longdouble(0)
    keys = np.vstack([np.hstack([c.points, positions_of(c)]) for c in pair.clouds])
    keys = np.ascontiguousarray(keys + 0.0)  # adding 0.0 turns -0.0 into 0.0
    distinct, labels = np.unique(keys.view(f"V{8 * keys.shape[1]}").ravel(), return_inverse=True)
    if len(distinct) == len(keys):
        return pair, one, zero
    sites = np.split(labels, [len(pair.source)])
    if np.array_equal(_sorted_atoms(pair.source, sites[0]), _sorted_atoms(pair.target, sites[1])):
        return pair, zero, zero

    scaled, unit = pair.rescaled()
    held = np.zeros((2, len(distinct)), np.longdouble)
    doubt, reach = np.zeros_like(held)  # at each site: the excess's error, and its cost of moving
    for side, (cloud, own) in enumerate(zip(scaled.clouds, sites, strict=True)):
        held[side] = _simplex.totals(own, cloud.masses, len(distinct))
        doubt += LONG_EPS * (np.bincount(own, minlength=len(distinct)) - 1) * held[side]
        reach[own] = one * unit * (scaled.reach(cloud) + _UNDERFLOW)
    excess = held[0] - held[1]
    doubt += abs(excess.sum()) * held[1]  # the two totals are 1 only within rounding
    dust = np.abs(excess) <= _DUST * held[1]

    rest, masses, reaches = [], [], []
    for cloud, own, surplus in zip(pair.clouds, sites, (excess, -excess), strict=True):
        first = np.sort(np.unique(own, return_index=True)[1])  # keeps paired clouds paired
        first = first[(surplus[own[first]] > 0) & ~dust[own[first]]]
        if not first.size:
            return pair, zero, 2 * (np.abs(excess) + doubt) @ reach
        rest.append(cloud.take(first).reweighted(surplus[own[first]]))
        masses.append(surplus[own[first]].sum())
        reaches.append(reach[own[first]])
    imbalance = abs(masses[0] - masses[1]) * (rest[1].masses @ reaches[1])
    slack = imbalance + (np.abs(excess * dust) + doubt) @ reach
    return pair.between(*rest), masses[0], slack * (1 + pair.rounding)


def _sorted_atoms(cloud: Cloud, sites: np.ndarray) -> np.ndarray:
    """Each atom's site and mass, in an order that does not depend on the cloud's own."""
    return np.stack([sites, cloud.masses])[:, np.lexsort((cloud.masses, sites))]


def _on_a_line(pair: CloudPair) -> bool:
    return pair.source.dim == 1 and not pair.position_cost


def _by_sorting(pair: CloudPair) -> _simplex.Solution:
    """On a line the optimal plan keeps the order."""
    rows = np.argsort(pair.source.points[:, 0])
    columns = np.argsort(pair.target.points[:, 0])
    a, b = pair.source.masses[rows], pair.target.masses[columns]
    stairs = _simplex.staircase(a, b)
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

    potential = np.zeros(len(b))  # f + g = c on every edge of the path
    potential[columns[1:]] = np.cumsum(steps[np.diff(stairs.columns) > 0])
    return _simplex.Solution(max(0.0, float(value) - error), float(value) + error, plan, potential)


def _by_pairing_or_simplex(
    pair: CloudPair, rtol: float, potential: np.ndarray | None
) -> _simplex.Solution:
    """Tries moving each atom to its namesake, which is optimal for small displacements."""
    atoms = np.arange(min(map(len, pair.clouds)))
    moves = pair.costs_along(atoms, atoms)
    strangers = pair.costs_along(atoms, np.roll(atoms, len(atoms) // 2))
    if np.mean(moves < strangers / 8) < 0.5:
        return _simplex.solve(pair, rtol, potential)

    guess = np.zeros(len(pair.target))
    if not np.array_equal(pair.source.masses, pair.target.masses):
        return _simplex.solve(pair, rtol, guess if potential is None else potential)
    plan = SparsePlan(atoms, atoms, pair.source.masses)
    f, _ = _simplex.price(pair, moves / 2)
    lower, upper = _simplex.dual_value(pair, f, moves / 2), _simplex.primal_value(pair, plan)
    paired = _simplex.Solution(lower, upper, plan, moves / 2)
    if paired.meets(rtol):
        return paired
    return paired.best_with(_simplex.solve(pair, rtol, guess))
