"""POT's network simplex, with its answer checked from both sides.

The solver's status and value are never trusted: its plan is made feasible for the upper bound, and
its potentials are made feasible for the lower. Large problems are solved on a few promising edges,
which grow until the two bounds meet (column generation), in memory linear in n + m.
"""

from typing import NamedTuple

import numpy as np

from measureformer.transport._cloud_pair import EPS, LONG_EPS, CloudPair

MAX_PAIRS = 2**28  # 16,384 atoms a side

_DENSE_PAIRS = 2**18  # up to here the solver is given every edge at once
_CANDIDATES = 8  # edges proposed by each atom in a round
_ROUNDS = 60
_DUST = 1e-14  # a flow below this is the solver's rounding
_COST_RANGE = 2.0**10  # costs this far above any that the plan uses can be capped


class SparsePlan(NamedTuple):
    """A coupling in which `mass[k]` goes from atom `rows[k]` to atom `columns[k]`."""

    rows: np.ndarray
    columns: np.ndarray
    mass: np.ndarray


class Solution(NamedTuple):
    """Bounds on the optimal cost, with the plan and the target's potential behind them."""

    lower: float
    upper: float
    plan: SparsePlan
    potential: np.ndarray

    def meets(self, rtol: float) -> bool:
        return self.upper - self.lower <= rtol * self.upper

    def best_with(self, other: "Solution") -> "Solution":
        below = self if self.lower >= other.lower else other
        above = self if self.upper < other.upper else other
        return Solution(below.lower, above.upper, above.plan, below.potential)


def check_size(n: int, m: int) -> None:
    """Refuses a problem that would keep the exact solver busy for many minutes."""
    if n * m > MAX_PAIRS:
        raise ValueError(
            f"Exact transport takes at most {MAX_PAIRS:,} pairs of atoms, got {n:,} x {m:,}. "
            'Use method="sinkhorn" for a bracket, mf.sinkhorn for a gradient, or fewer atoms.'
        )


def solve(pair: CloudPair, rtol: float, potential: np.ndarray | None = None) -> Solution:
    """Brackets the optimal cost to `rtol`, or as closely as float64 allows.

    Args:
        pair: Rescaled.
        rtol: The relative width at which to stop.
        potential: A guess at the target's potential, used to choose the first edges.
    """
    n, m = map(len, pair.clouds)
    check_size(n, m)
    if n * m <= _DENSE_PAIRS or min(n, m) <= 64:
        return _refine(pair, rtol, None, None)

    # In random order, any run of atoms is a fair sample: see `price` and `_coarse_potential`.
    generator = np.random.default_rng(0)
    rows, columns = generator.permutation(n), generator.permutation(m)
    shuffled = pair.between(pair.source.take(rows), pair.target.take(columns))
    guess = _coarse_potential(shuffled) if potential is None else potential[columns]
    stairs = staircase(shuffled.source.masses, shuffled.target.masses)  # makes the edges feasible
    f, g, proposed = _proposals(shuffled, guess)
    edges = _union(stairs.rows * len(columns) + stairs.columns, proposed)
    known = Solution(dual_value(shuffled, f, g), np.inf, stairs, g)
    lower, upper, plan, potential = _refine(shuffled, rtol, edges, known)
    plan = SparsePlan(rows[plan.rows], columns[plan.columns], plan.mass)
    return Solution(lower, upper, plan, potential[np.argsort(columns)])


def staircase(a: np.ndarray, b: np.ndarray) -> SparsePlan:
    """The plan that matches two lists of masses in order: a path of n + m - 1 edges."""
    breaks = np.concatenate([np.cumsum(a)[:-1], np.cumsum(b)[:-1]])
    order = np.argsort(breaks, kind="stable")
    rows = np.concatenate([[0], np.cumsum(order < len(a) - 1)])
    mass = np.diff(np.concatenate([[0], np.minimum(breaks[order], 1), [1]]))
    return SparsePlan(rows, np.arange(len(rows)) - rows, mass)


def price(pair: CloudPair, potential: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The c-transform f_i = min_j (c_ij - g_j), and a few columns that come near each minimum.

    The columns are the winners of equal runs, which costs far less than a partial sort.
    """
    size = len(pair.target)
    width = -(-size // _CANDIDATES)
    starts = np.arange(0, size, width)
    transform = np.empty(len(pair.source))
    winners = np.empty((len(pair.source), len(starts)), np.intp)
    for rows, costs in pair.cost_blocks():
        slack = np.full((len(costs), len(starts) * width), np.inf)
        np.subtract(costs, potential, out=slack[:, :size])
        winners[rows] = starts + slack.reshape(len(costs), -1, width).argmin(axis=2)
        transform[rows] = np.take_along_axis(slack, winners[rows], axis=1).min(axis=1)
    return transform, winners


def dual_value(pair: CloudPair, f: np.ndarray, g: np.ndarray) -> float:
    """A lower bound on the optimal cost, given that one potential is the other's c-transform."""
    a, b = pair.source.masses, pair.target.masses
    size = (a * np.abs(f)).sum() + (b * np.abs(g)).sum()
    value = (a * f).sum() + (b * g).sum() - (EPS / 2 + 32 * LONG_EPS) * size
    return max(0.0, float(value) * (1 - pair.rounding))


def primal_value(pair: CloudPair, plan: SparsePlan) -> float:
    """An upper bound on the optimal cost, from a plan whose marginals may be off."""
    sides = (plan.rows, pair.source), (plan.columns, pair.target)
    mass = np.maximum(plan.mass, 0).astype(np.longdouble)
    for atoms, cloud in sides:
        sent = totals(atoms, mass, len(cloud))
        mass *= (cloud.masses / np.maximum(sent, cloud.masses))[atoms]
    value = (mass * pair.costs_along(plan.rows, plan.columns)).sum()
    left = [cloud.masses - totals(atoms, mass, len(cloud)) for atoms, cloud in sides]
    # What is left over may be coupled in any way. The two totals are 1 only within rounding.
    imbalance = abs(left[0].sum() - left[1].sum()) * pair.target.masses
    value += np.abs(left[0]) @ pair.reach(pair.source)
    value += (np.abs(left[1]) + imbalance) @ pair.reach(pair.target)
    return float(value) * (1 + pair.rounding)


def totals(atoms: np.ndarray, mass: np.ndarray, size: int) -> np.ndarray:
    """The sum of the masses at each of `size` atoms, in extended precision."""
    sums = np.zeros(size, np.longdouble)
    np.add.at(sums, atoms, mass)
    return sums


def _refine(
    pair: CloudPair, rtol: float, edges: np.ndarray | None, best: Solution | None
) -> Solution:
    """Solves on `edges` (None for all), adding edges or capping costs until the bounds meet."""
    cap = np.inf
    for _ in range(_ROUNDS):
        plan, g = _network_simplex(pair, edges, cap)
        upper = primal_value(pair, plan)
        if best is not None:
            best = best.best_with(Solution(0.0, upper, plan, g))
            if best.meets(rtol):
                break
        f, winners = price(pair, g)
        solution = Solution(dual_value(pair, f, g), upper, plan, g)
        best = solution if best is None else best.best_with(solution)
        if best.meets(rtol):
            break
        if edges is not None and len(_union(edges, _tightest(pair, g, winners))) > len(edges):
            f, g, proposed = _proposals(pair, g, (f, winners))
            best = best.best_with(Solution(dual_value(pair, f, g), upper, plan, g))
            if best.meets(rtol):
                break
            edges = _union(edges, proposed)
            continue
        # Only rounding is left: the solver's is relative to the largest cost, used or not.
        plan, g = _polished(pair, plan, f, g)
        lower = dual_value(pair, price(pair, g)[0], g)
        best = best.best_with(Solution(lower, primal_value(pair, plan), plan, g))
        used = pair.costs_along(plan.rows, plan.columns)[plan.mass > _DUST]
        tighter = _COST_RANGE * used.max(initial=0.0)
        largest = pair.reach(pair.source).max() + pair.reach(pair.target).max()
        if best.meets(rtol) or not 0 < tighter < min(cap, largest) / 2:
            break
        cap = tighter
    assert best is not None
    return best


def _polished(
    pair: CloudPair, plan: SparsePlan, f: np.ndarray, g: np.ndarray
) -> tuple[SparsePlan, np.ndarray]:
    """The plan's flows and the target's potential, worked out afresh in extended precision.

    The plan's edges form a forest. A leaf's one edge must carry all that the leaf still holds,
    and the potentials at its ends must add up to its cost.
    """
    ends = np.stack([plan.rows, len(pair.source) + plan.columns], axis=1)
    held = np.concatenate([pair.source.masses, pair.target.masses])
    degree = np.bincount(ends.ravel(), minlength=len(held))
    edge_sum = np.zeros(len(held), np.intp)  # at a leaf, this is the number of its edge
    np.add.at(edge_sum, ends.ravel(), np.arange(len(ends)).repeat(2))
    mass = plan.mass.astype(np.longdouble)
    leaves, removed = list(np.flatnonzero(degree == 1)), []
    while leaves:
        leaf = leaves.pop()
        if degree[leaf] == 1:
            edge = edge_sum[leaf]
            other = ends[edge].sum() - leaf
            mass[edge] = held[leaf]
            held[other] -= held[leaf]
            edge_sum[other] -= edge
            degree[[leaf, other]] -= 1
            leaves.append(other)
            removed.append((leaf, edge, other))

    costs = pair.costs_along(plan.rows, plan.columns)
    potentials = np.concatenate([f, g]).astype(np.longdouble)
    for leaf, edge, other in reversed(removed):
        potentials[leaf] = costs[edge] - potentials[other]
    # Shrinking towards 0 gives slack to the edges that were tight but carried nothing.
    return plan._replace(mass=mass), (1 - 2.0**-30) * potentials[len(f) :].astype(np.float64)


def _union(edges: np.ndarray, more: np.ndarray) -> np.ndarray:
    """As `np.union1d`, whose hashing is several times slower than a sort."""
    merged = np.sort(np.concatenate([edges, more]))
    return merged[np.diff(merged, prepend=-1) > 0]


def _tightest(pair: CloudPair, g: np.ndarray, winners: np.ndarray) -> np.ndarray:
    """The edge that attains each row's c-transform."""
    rows = np.arange(len(winners))
    costs = pair.costs_along(rows.repeat(winners.shape[1]), winners.ravel())
    slack = costs.reshape(winners.shape) - g[winners]
    return rows * len(pair.target) + winners[rows, slack.argmin(axis=1)]


def _proposals(
    pair: CloudPair, g: np.ndarray, priced: tuple[np.ndarray, np.ndarray] | None = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Feasible potentials made from `g`, and the edges that are nearly tight for them."""
    n, m = map(len, pair.clouds)
    f, columns = priced or price(pair, g)
    g, rows = price(pair.reversed(), f)
    by_row = np.arange(n)[:, None] * m + columns
    by_column = rows * m + np.arange(m)[:, None]
    return f, g, np.concatenate([by_row.ravel(), by_column.ravel()])


def _coarse_potential(pair: CloudPair) -> np.ndarray:
    """The target's potential, extended from a rough solution for a quarter of the atoms."""
    source, target = (cloud.take(slice(len(cloud) // 4)) for cloud in pair.clouds)
    coarse = pair.between(source, target)
    f, _ = price(coarse, solve(coarse, 1e-2).potential)
    return price(pair.between(pair.target, source), f)[0]


def _network_simplex(
    pair: CloudPair, edges: np.ndarray | None, cap: float
) -> tuple[SparsePlan, np.ndarray]:
    """POT's plan and target potential. Edge i·m + j joins source i to target j."""
    import ot
    from scipy.sparse import coo_array

    if edges is None:
        costs = np.concatenate([block for _, block in pair.cost_blocks()])
    else:
        ends = np.divmod(edges, len(pair.target))
        costs = pair.costs_along(*ends)
    np.minimum(costs, cap, out=costs)
    unit = costs.max() or 1.0  # the solver's tolerances are absolute
    costs /= unit
    if edges is not None:
        costs = coo_array((costs, ends), shape=(len(pair.source), len(pair.target)))

    a, b = pair.source.masses.astype(np.float64), pair.target.masses.astype(np.float64)
    flows, log = ot.emd(a, b, costs, numItermax=2**40, log=True, check_marginals=False)
    if edges is None:
        used = np.flatnonzero(flows > 0)
        plan = SparsePlan(*np.divmod(used, len(b)), flows.ravel()[used])
    else:
        plan = SparsePlan(flows.row.astype(np.intp), flows.col.astype(np.intp), flows.data)
    return plan, unit * log["v"]
