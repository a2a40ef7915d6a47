"""POT's network simplex, with its answer checked from both sides.

Small problems get every edge at once. Large ones are solved on a few promising edges, which are
renewed until the two bounds meet (column generation), in memory linear in n + m.
"""

from typing import Any

import numpy as np

from measureformer.transport._cloud_pair import CloudPair
from measureformer.transport._plans import Solution, SparsePlan
from measureformer.transport._pricing import Prices, prices, transform

MAX_PAIRS = 2**28  # 16,384 atoms a side

_ROUNDS = 60
_FORGETFUL_ROUNDS = 6  # after these no edge is dropped, so that the rounds cannot cycle
_KEPT = 3  # edges for each atom of either side that outlive a round
_DUST = 1e-14  # a flow below this is the solver's rounding
_COST_RANGE = 2.0**10  # costs this far above any that the plan uses can be capped


def check_size(n: int, m: int) -> None:
    """Refuses a problem that would keep the simplex busy for many minutes."""
    if n * m > MAX_PAIRS:
        raise ValueError(
            f"Exact transport takes at most {MAX_PAIRS:,} pairs of atoms, got {n:,} x {m:,}. "
            'Use method="auto" for a bracket, mf.sinkhorn for a gradient, or fewer atoms.'
        )


def solve_densely(pair: CloudPair, rtol: float) -> Solution:
    """Brackets the optimal cost to `rtol`, or as closely as float64 allows."""
    best, cap = None, np.inf
    for _ in range(_ROUNDS):
        plan, g = _on_all_edges(pair, cap)
        found = Solution.of(pair, transform(pair, g)[0], g, plan)
        best = found if best is None else best.best_with(found)
        if not best.meets(rtol):
            best = best.best_with(_polished(pair, plan, found.f, g))
        if best.meets(rtol) or not (cap := _lower_cap(pair, plan, cap)):
            break
    assert best is not None
    return best


def improve(pair: CloudPair, rtol: float, best: Solution, priced: Prices) -> Solution:
    """The same by column generation, from a feasible plan and the latest prices."""
    m, kept = len(pair.target), _KEPT * sum(map(len, pair.clouds))
    plan, edges, cap = best.plan, np.empty(0, np.intp), np.inf
    for count in range(_ROUNDS):
        edges = union(edges, plan.rows * m + plan.columns, priced.edges)
        plan, f, g, slack = _on_edges(pair, edges, priced, cap)
        best = best.with_plan(pair, plan)
        if not best.meets(rtol):
            priced = prices(pair, g, rtol, best.upper)
            best = best.with_potentials(pair, priced.f, priced.g)
        if best.meets(rtol):
            break
        if _can_improve(pair, edges, priced.edges, f, g):
            if count < _FORGETFUL_ROUNDS and len(edges) > kept:
                edges = edges[np.argpartition(slack, kept)[:kept]]
            continue
        # Only rounding is left: the solver's is relative to the largest cost, used or not.
        best = best.best_with(_polished(pair, plan, priced.f, g))
        if best.meets(rtol) or not (cap := _lower_cap(pair, plan, cap)):
            break
    return best


def union(*edges: np.ndarray) -> np.ndarray:
    """As `np.union1d`, whose hashing is several times slower than a sort."""
    merged = np.sort(np.concatenate(edges))
    return merged[np.diff(merged, prepend=-1) > 0]


def _can_improve(
    pair: CloudPair, edges: np.ndarray, proposed: np.ndarray, f: np.ndarray, g: np.ndarray
) -> bool:
    """Whether an edge that the solver has not seen is cheaper than its potentials allow."""
    rows, columns = np.divmod(proposed, len(pair.target))
    cheaper = proposed[pair.costs_along(rows, columns) < f[rows] + g[columns]]
    return len(union(edges, cheaper)) > len(edges)


def _lower_cap(pair: CloudPair, plan: SparsePlan, cap: float) -> float:
    """A cap on the costs that spares those the plan uses, or 0 if it would gain little."""
    used = pair.costs_along(plan.rows, plan.columns)[plan.mass > _DUST]
    tighter = _COST_RANGE * used.max(initial=0.0)
    largest = pair.reach(pair.source).max() + pair.reach(pair.target).max()
    return tighter if tighter < min(cap, largest) / 2 else 0.0


def _polished(pair: CloudPair, plan: SparsePlan, f: np.ndarray, g: np.ndarray) -> Solution:
    """The plan's flows and the potentials, worked out afresh in extended precision.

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
    g = (1 - 2.0**-30) * potentials[len(pair.source) :].astype(np.float64)
    return Solution.of(pair, transform(pair, g)[0], g, plan._replace(mass=mass))


def _on_all_edges(pair: CloudPair, cap: float) -> tuple[SparsePlan, np.ndarray]:
    """POT's plan and the target's potential."""
    costs = np.concatenate([block for _, block in pair.cost_blocks(slice(None), slice(None))])
    flows, _, g = _network_simplex(pair, np.minimum(costs, cap, out=costs))
    used = np.flatnonzero(flows > 0)
    return SparsePlan(*np.divmod(used, len(pair.target)), flows.ravel()[used]), g


def _on_edges(
    pair: CloudPair, edges: np.ndarray, priced: Prices, cap: float
) -> tuple[SparsePlan, np.ndarray, np.ndarray, np.ndarray]:
    """POT's plan and both potentials, and the slack that these leave on each edge."""
    from scipy.sparse import coo_array

    rows, columns = np.divmod(edges, len(pair.target))
    costs = np.minimum(pair.costs_along(rows, columns), cap)
    # Taking good potentials off the costs keeps the optimum, and saves two pivots in three.
    f, g = (potential * (cap == np.inf) for potential in (priced.f, priced.g))
    f = f + (costs - f[rows] - g[columns]).min()
    reduced = np.maximum(costs - f[rows] - g[columns], 0)
    matrix = coo_array((reduced.copy(), (rows, columns)), shape=(len(f), len(g)))
    matrix.has_canonical_format = True  # or POT sorts the edges again
    flows, u, v = _network_simplex(pair, matrix)
    plan = SparsePlan(flows.row.astype(np.intp), flows.col.astype(np.intp), flows.data)
    return plan, f + u, g + v, reduced - u[rows] - v[columns]


def _network_simplex(pair: CloudPair, costs: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """POT's flows and potentials for a dense or sparse matrix of costs, which is overwritten."""
    import ot

    unit = costs.max() or 1.0  # the solver's tolerances are absolute
    costs /= unit
    a, b = pair.source.masses.astype(np.float64), pair.target.masses.astype(np.float64)
    flows, log = ot.emd(a, b, costs, numItermax=2**40, log=True, check_marginals=False)
    return flows, unit * log["u"], unit * log["v"]
