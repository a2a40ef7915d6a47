"""Sinkhorn's iteration on a sparse graph of promising edges, where the simplex would be slow.

A round iterates on the graph, couples the mass that is still out of place, and prices all pairs,
which gives the lower bound and the next round's edges.
"""

from typing import NamedTuple

import numpy as np

from measureformer.transport._cells import refinements
from measureformer.transport._cloud_pair import CloudPair, positive_weights
from measureformer.transport._plans import Solution, SparsePlan, lifted, trimmed
from measureformer.transport._pricing import Prices, prices
from measureformer.transport._simplex import solve_densely, union

_ROUNDS = 12
_STAGES = 5, 3  # the most times that ε is halved in the first round, and in each later one
_STEPS = 80  # in a stage, at first
_DAMPING_STEPS = 8
_STEP_RANGE = 1e-3, 3.0  # over-relaxing a change of scaling beyond these can diverge
_KEPT = 8  # edges for each atom of either side that outlive a round
_LEAST_SHARE = 1e-5  # of its row's mass, for an edge to be in the plan
_REST_CELLS = 256


class _Graph(NamedTuple):
    """Edges in order of their rows. Every atom has one."""

    rows: np.ndarray
    columns: np.ndarray
    costs: np.ndarray

    def slack(self, f: np.ndarray, g: np.ndarray) -> np.ndarray:
        return self.costs - f[self.rows] - g[self.columns]

    def tightened(self, f: np.ndarray, g: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The c-transform of `g` and of that, on these edges alone."""
        f, last = np.full_like(f, np.inf), np.full_like(g, np.inf)
        np.minimum.at(f, self.rows, self.costs - g[self.columns])
        np.minimum.at(last, self.columns, self.costs - f[self.rows])
        return f, last


def improve(
    pair: CloudPair, rtol: float, best: Solution, priced: Prices, doublings: int
) -> tuple[Solution, Prices]:
    """Narrows the bracket until it meets `rtol` or stalls, from a feasible plan and prices.

    Where a little mass must cross many short edges, the iteration moves it slowly. The stages are
    then made twice as long, up to `doublings` times.
    """
    m, kept = len(pair.target), _KEPT * sum(map(len, pair.clouds))
    feasible = best.plan.rows * m + best.plan.columns  # without these, mass gets stranded
    f, g, edges = priced.f, priced.g, feasible
    steps, epsilon = _STEPS, np.inf
    for count in range(_ROUNDS):
        before = best.width
        edges = union(edges, feasible, priced.edges)
        ends = np.divmod(edges, m)
        graph = _Graph(*ends, pair.costs_along(*ends))
        if count == 0:
            epsilon = np.median(graph.slack(f, g)) / 2
        sharpest = max(rtol, 1e-5) * max(best.lower, best.upper / 100) / 1.5
        for stage in range(_STAGES[count > 0]):
            if stage < 2 or epsilon > sharpest:
                epsilon = max(epsilon / 2, sharpest)
                f, g, plan = _iterate(pair, graph, f, g, epsilon, steps)

        plan, rest = _completed(pair, plan)
        best = best.with_plan(pair, plan.joined(rest))
        if not best.meets(rtol):
            priced = prices(pair, graph.tightened(f, g)[1], rtol, best.upper)
            best = best.with_potentials(pair, priced.f, priced.g)
        if best.meets(rtol):
            break
        detours = rest.mass @ (pair.costs_along(rest.rows, rest.columns) - best.upper)
        if detours > best.width / 3:
            steps *= 2
        elif count and best.width > 0.9 * before:
            break
        if steps > _STEPS * 2**doublings:
            break
        if len(edges) > kept:
            edges = edges[np.argpartition(graph.slack(f, g), kept)[:kept]]
    return best, priced


def _iterate(
    pair: CloudPair, graph: _Graph, f: np.ndarray, g: np.ndarray, epsilon: float, steps: int
) -> tuple[np.ndarray, np.ndarray, SparsePlan]:
    """New potentials and their plan. Over-relaxation is stronger the more steps there are."""
    from scipy.sparse import csr_array

    rows, columns, _ = graph
    a, b = map(positive_weights, pair.clouds)
    f, _ = graph.tightened(f, g)  # so each row of the kernel peaks at 1
    entries = np.exp(np.maximum(-graph.slack(f, g) / epsilon, -200)) * b[columns]
    starts = np.searchsorted(rows, np.arange(len(a) + 1)).astype(np.int32)
    kernel = csr_array((entries, columns.astype(np.int32), starts), shape=(len(a), len(b)))
    transposed = kernel.T

    def relaxed(old: np.ndarray, new: np.ndarray, excess: float) -> np.ndarray:
        ratio = np.clip(new / old, *_STEP_RANGE).astype(np.float32)
        return np.clip(new * ratio ** np.float32(excess), 1e-60, 1e60)

    u, v = np.ones(len(a)), np.ones(len(b))
    for step in range(steps):
        excess = (1 - 16 / steps) * min(step, (steps - 1 - step) / _DAMPING_STEPS, 1)
        u = relaxed(u, 1 / (kernel @ v), excess)
        v = relaxed(v, b / np.maximum(transposed @ (a * u), 1e-300), excess)
    shares = u[rows] * entries * v[columns]
    plan = SparsePlan(rows, columns, a[rows] * shares).take(np.flatnonzero(shares > _LEAST_SHARE))
    return f + epsilon * np.log(u), g + epsilon * np.log(v), plan


def _completed(pair: CloudPair, plan: SparsePlan) -> tuple[SparsePlan, SparsePlan]:
    """The part of the plan that overdraws no atom, and a coarse plan for the mass that is left."""
    plan, left = trimmed(pair, plan)
    sides = zip(pair.clouds, left, strict=True)
    rest = pair.between(*(cloud.reweighted(np.maximum(mass, 1e-300)) for cloud, mass in sides))
    cells = [next(refinements(cloud, pair.position_cost, [_REST_CELLS])) for cloud in rest.clouds]
    coarse = solve_densely(pair.between(*(side.cloud for side in cells)), 0.1)
    extra = lifted(coarse.plan, rest, [side.labels for side in cells])
    return plan, extra._replace(mass=extra.mass * max(left[0].sum(), 0))
