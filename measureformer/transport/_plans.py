"""Sparse plans and potentials, and the bounds that they prove on the optimal cost.

No solver's own value is trusted. Whatever found them, a plan gives an upper bound through
`primal_value`, and feasible potentials give a lower one through `dual_value`.
"""

from typing import NamedTuple

import numpy as np

from measureformer.transport._cloud_pair import EPS, LONG_EPS, CloudPair


class SparsePlan(NamedTuple):
    """A coupling in which `mass[k]` goes from atom `rows[k]` to atom `columns[k]`."""

    rows: np.ndarray
    columns: np.ndarray
    mass: np.ndarray

    def take(self, edges: np.ndarray) -> "SparsePlan":
        return SparsePlan(self.rows[edges], self.columns[edges], self.mass[edges])

    def joined(self, other: "SparsePlan") -> "SparsePlan":
        return SparsePlan(*map(np.concatenate, zip(self, other, strict=True)))


class Solution(NamedTuple):
    """Bounds on the optimal cost, with the potentials and the plan behind them."""

    lower: float
    f: np.ndarray  # on the source
    g: np.ndarray  # on the target; f + g is at most the cost, within its rounding
    upper: float
    plan: SparsePlan

    @classmethod
    def of(cls, pair: CloudPair, f: np.ndarray, g: np.ndarray, plan: SparsePlan) -> "Solution":
        return cls(dual_value(pair, f, g), f, g, primal_value(pair, plan), plan)

    @property
    def width(self) -> float:
        return self.upper - self.lower

    def meets(self, rtol: float) -> bool:
        return self.width <= rtol * self.upper

    def with_potentials(self, pair: CloudPair, f: np.ndarray, g: np.ndarray) -> "Solution":
        """Takes these feasible potentials if they prove more."""
        lower = dual_value(pair, f, g)
        return self._replace(lower=lower, f=f, g=g) if lower >= self.lower else self

    def with_plan(self, pair: CloudPair, plan: SparsePlan) -> "Solution":
        """Takes this plan if it is cheaper."""
        upper = primal_value(pair, plan)
        return self._replace(upper=upper, plan=plan) if upper <= self.upper else self

    def best_with(self, other: "Solution") -> "Solution":
        below = self if self.lower >= other.lower else other
        above = self if self.upper < other.upper else other
        return below._replace(upper=above.upper, plan=above.plan)


def dual_value(pair: CloudPair, f: np.ndarray, g: np.ndarray) -> float:
    """A lower bound on the optimal cost, given that one potential is the other's c-transform."""
    a, b = pair.source.masses, pair.target.masses
    size = (a * np.abs(f)).sum() + (b * np.abs(g)).sum()
    value = (a * f).sum() + (b * g).sum() - (EPS / 2 + 32 * LONG_EPS) * size
    return max(0.0, float(value) * (1 - pair.rounding))


def primal_value(pair: CloudPair, plan: SparsePlan) -> float:
    """An upper bound on the optimal cost, from a plan whose marginals may be off."""
    plan, left = trimmed(pair, plan)
    value = (plan.mass * pair.costs_along(plan.rows, plan.columns)).sum()
    # What is left over may be coupled in any way. The two totals are 1 only within rounding.
    imbalance = abs(left[0].sum() - left[1].sum()) * pair.target.masses
    value += np.abs(left[0]) @ pair.reach(pair.source)
    value += (np.abs(left[1]) + imbalance) @ pair.reach(pair.target)
    return float(value) * (1 + pair.rounding)


def trimmed(pair: CloudPair, plan: SparsePlan) -> tuple[SparsePlan, list[np.ndarray]]:
    """The plan scaled down until no atom is overdrawn, and the mass that it leaves on each side."""
    sides = (plan.rows, pair.source), (plan.columns, pair.target)
    mass = np.maximum(plan.mass, 0).astype(np.longdouble)
    for atoms, cloud in sides:
        sent = totals(atoms, mass, len(cloud))
        mass *= (cloud.masses / np.maximum(sent, cloud.masses))[atoms]
    left = [cloud.masses - totals(atoms, mass, len(cloud)) for atoms, cloud in sides]
    return plan._replace(mass=mass), left


def totals(atoms: np.ndarray, mass: np.ndarray, size: int) -> np.ndarray:
    """The sum of the masses at each of `size` atoms, in extended precision."""
    sums = np.zeros(size, np.longdouble)
    np.add.at(sums, atoms, mass)
    return sums


def staircase(a: np.ndarray, b: np.ndarray) -> SparsePlan:
    """The plan that matches two lists of masses in order: a path of n + m - 1 edges."""
    breaks = np.concatenate([np.cumsum(a)[:-1], np.cumsum(b)[:-1]])
    order = np.argsort(breaks, kind="stable")
    rows = np.concatenate([[0], np.cumsum(order < len(a) - 1)])
    mass = np.diff(np.concatenate([[0], np.minimum(breaks[order], 1), [1]]))
    return SparsePlan(rows, np.arange(len(rows)) - rows, mass)


def lifted(plan: SparsePlan, pair: CloudPair, labels: list[np.ndarray]) -> SparsePlan:
    """A plan for `pair`, from one between groups of its atoms. `labels` name each atom's group."""

    def shares(cloud_masses: np.ndarray, groups: np.ndarray, ends: np.ndarray) -> SparsePlan:
        """Deals the atoms of each group out to its edges, and lists the pieces edge by edge."""
        atoms, edges = np.argsort(groups, kind="stable"), np.argsort(ends, kind="stable")
        stairs = staircase(cloud_masses[atoms], plan.mass[edges].astype(np.longdouble))
        pieces = SparsePlan(atoms[stairs.rows], edges[stairs.columns], stairs.mass)
        return pieces.take(np.argsort(pieces.columns, kind="stable"))

    sent = shares(pair.source.masses, labels[0], plan.rows)
    received = shares(pair.target.masses, labels[1], plan.columns)
    stairs = staircase(sent.mass, received.mass)
    return SparsePlan(sent.rows[stairs.rows], received.rows[stairs.columns], stairs.mass)
