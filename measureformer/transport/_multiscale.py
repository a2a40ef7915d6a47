"""Transport from coarse to fine: each level of cells gives the next its first plan and potentials.

Where the clouds move far beside the size of a cell, a coarse level already closes the bracket for
the atoms themselves, and the finer ones are never built.
"""

import contextlib

import numpy as np

from measureformer._base import stage
from measureformer.core import Cloud
from measureformer.transport import _scaling, _simplex
from measureformer.transport._cells import Cells, refinements
from measureformer.transport._cloud_pair import EPS, CloudPair
from measureformer.transport._plans import (
    Solution,
    SparsePlan,
    dual_value,
    lifted,
    primal_value,
    staircase,
)
from measureformer.transport._pricing import prices, tolerance_for, transform
from measureformer.transport._sites import merged

FINEST = 2**18  # the most cells or atoms that a level has on either side
DENSE_PAIRS = 2**16  # up to here the simplex is given every edge at once

_COARSEST = 100
_START_RTOL = 0.02  # for a level that only starts the next one
_SCALING_ATOMS = 12_000  # on both sides together; from here Sinkhorn is faster than the simplex
_SCALING_RTOL = 1e-3  # and it hands over to the simplex at this width
_SIMPLEX_PAIRS = 2**32  # beyond this, the simplex is not even the last resort
_LOSS_PER_BLUR = 1.3  # what a bracket typically loses on the way from cells to atoms
_SHOWN_PAIRS = 2**25


def solve(pair: CloudPair, rtol: float, guess: np.ndarray | None = None) -> Solution:
    """Brackets the optimal cost to `rtol` if it can.

    Args:
        pair: Rescaled.
        rtol: The relative width at which to stop.
        guess: At the target's potential. It takes the place of the coarse levels.
    """
    n, m = map(len, pair.clouds)
    if n * m <= DENSE_PAIRS:
        return _simplex.solve_densely(pair, rtol)
    # Atoms at one point would all propose the same few edges.
    (source, rows, source_sites), (target, columns, target_sites) = map(merged, pair.clouds)
    if len(rows) < n or len(columns) < m:
        found = solve(pair.between(source, target), rtol, None if guess is None else guess[columns])
        plan = lifted(found.plan, pair, [source_sites, target_sites])
        return Solution.of(pair, found.f[source_sites], found.g[target_sites], plan)
    if guess is None or max(n, m) > FINEST:
        return _level_by_level(pair, rtol)
    return _solve_from(pair, rtol, staircase(source.masses, target.masses), guess)


def extended_potentials(
    pair: CloudPair, anchors: Cloud, potential: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Feasible potentials for `pair`, from one on some points that stand in for its target."""
    f, _ = transform(pair.between(pair.source, anchors), potential, tolerance)
    if pair.power == 2:
        return f, transform(pair.reversed(), f, tolerance)[0]
    # f is 1-Lipschitz, so g can be -f. That needs f from above, which any one anchor gives.
    inner = pair.between(pair.target, anchors)
    nearest = transform(inner, potential, tolerance)[1][:, 0]
    costs = inner.costs_along(np.arange(len(nearest)), nearest) * (1 + 4 * pair.rounding)
    g = potential[nearest] - costs
    return f, g - EPS * np.abs(g)


def _level_by_level(pair: CloudPair, rtol: float) -> Solution:
    atoms = max(map(len, pair.clouds))
    sizes = [min(atoms, FINEST)]
    while sizes[0] > _COARSEST:
        sizes.insert(0, sizes[0] // 4)
    levels = zip(*(refinements(c, pair.position_cost, sizes) for c in pair.clouds), strict=True)

    coarser = next(levels)
    coarse = pair.between(*(side.cloud for side in coarser))
    found = _simplex.solve_densely(coarse, _START_RTOL)
    for size, cells in zip(sizes[1:], levels, strict=True):
        level = pair.between(*(side.cloud for side in cells))
        plan = lifted(
            found.plan, level, [c.parents(p) for c, p in zip(cells, coarser, strict=True)]
        )
        g, _ = transform(pair.between(level.target, coarse.source), found.f, np.inf)
        if size == atoms:
            return _solve_from(level, rtol, plan, g)

        loss = _LOSS_PER_BLUR * _blur(level, cells, plan)
        can_close, is_last = loss < 0.85 * rtol, size == sizes[-1]
        goal = max(rtol, loss / 2) if is_last else _START_RTOL
        found = _solve_from(level, min(rtol - loss, rtol / 2) if can_close else goal, plan, g)
        if can_close or is_last:
            with _progress(pair, "from the cells to the atoms"):
                whole = _for_atoms(pair, rtol, cells, found)
            if whole.meets(rtol):
                break
        coarse, coarser = level, cells
    return whole


def _solve_from(pair: CloudPair, rtol: float, plan: SparsePlan, g: np.ndarray) -> Solution:
    """Solves one level, given a feasible plan and a guess at the target's potential."""
    n, m = map(len, pair.clouds)
    with _progress(pair, f"between {n:,} and {m:,} points, to {100 * rtol:.2g}%"):
        upper = primal_value(pair, plan)
        priced = prices(pair, g, rtol, upper)
        best = Solution(dual_value(pair, priced.f, priced.g), priced.f, priced.g, upper, plan)
        if n + m > _SCALING_ATOMS and not best.meets(rtol):
            # Where the simplex is still quick, it takes over at the first sign of trouble.
            quick = n * m <= _simplex.MAX_PAIRS
            goal, doublings = (max(rtol, _SCALING_RTOL), 1) if quick else (rtol, 4)
            best, priced = _scaling.improve(pair, goal, best, priced, doublings)
        if n * m <= _SIMPLEX_PAIRS and not best.meets(rtol):
            best = _simplex.improve(pair, rtol, best, priced)
    return best


def _blur(level: CloudPair, cells: tuple[Cells, ...], plan: SparsePlan) -> float:
    """The share of the plan's cost that is added by spreading each cell's mass over its atoms."""
    costs = level.costs_along(plan.rows, plan.columns)
    spread = cells[0].variances[plan.rows] + cells[1].variances[plan.columns]
    blurred = plan.mass @ (costs ** (2 / level.power) + spread) ** (level.power / 2)
    return float(1 - plan.mass @ costs / blurred) if blurred else 0.0


def _for_atoms(pair: CloudPair, rtol: float, cells: tuple[Cells, ...], found: Solution) -> Solution:
    """The plan and potentials of a level of cells, carried over to the atoms."""
    tolerance = tolerance_for(rtol, found.upper)
    plan = lifted(found.plan, pair, [side.labels for side in cells])
    whole = Solution.of(pair, *extended_potentials(pair, cells[1].cloud, found.g, tolerance), plan)
    if whole.meets(rtol):
        return whole
    g, f = extended_potentials(pair.reversed(), cells[0].cloud, found.f, tolerance)
    return whole.with_potentials(pair, f, g)


def _progress(pair: CloudPair, step: str) -> contextlib.AbstractContextManager:
    is_long = len(pair.source) * len(pair.target) >= _SHOWN_PAIRS
    return stage(f"Transport {step}") if is_long else contextlib.nullcontext()
