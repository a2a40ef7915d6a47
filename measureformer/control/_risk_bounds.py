"""Bounds on the risk of a plan that hold with high probability over its training set."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, Literal

import numpy as np

from measureformer._base import Result, axes, require_numbers
from measureformer.control._grid import diameter, snap
from measureformer.control._plan import Plan
from measureformer.control._space import (
    MAX_ENTRIES,
    lipschitz_constant,
    require_equal_masses,
    space_of,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


METHODS = ("finite-class", "wasserstein", "total-variation")


@dataclasses.dataclass(frozen=True, eq=False)
class RiskBound(Result):
    """A bound on the true risk, beside the two numbers that say whether it is of any use.

    Attributes:
        value: Proven to exceed the risk, with probability 1 - `failure` over i.i.d. training pairs.
        vacuous: Whether `value` is no better than `ceiling`.
        ceiling: The largest loss possible.
        constant_risk: The risk of the best constant prediction, fitted on the training set. A
            bound below this shows that the model has learned from its inputs.
        training_risk: The risk on the training set.
        quantized: Whether these are risks of the rounded dynamics, rather than of `plan.model`.
        failure: The probability that the bound fails.
        method: As given to `risk_bound`.
        constants: The terms of its formula, by name.
    """

    value: float
    vacuous: bool
    ceiling: float
    constant_risk: float
    training_risk: float
    quantized: bool
    failure: float
    method: str
    constants: dict[str, float]
    _plan: Plan = dataclasses.field(repr=False)

    def transfer(self) -> RiskBound:
        """Turn a bound U on the quantized risk into the bound (√U + E)² on that of `plan.model`.

        E is `plan.rounding_error` plus the targets' own, √d / cells. The bound is proven, by
        Minkowski's inequality, and has the confidence of U. A bound that is not quantized comes
        back as it is.
        """
        if not self.quantized:
            return self
        error = self._plan.rounding_error + math.sqrt(self._plan.actions.dim) / _grid_of(self._plan)
        root = math.sqrt(self.value) + error
        constants = self.constants | {"quantized_bound": self.value, "transfer_error": error}
        return _trivial(self._plan, None, self.failure, self.method)._at(root * root, constants)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the bound beside the training risk, the best constant and the ceiling."""
        bars = {
            "training risk": self.training_risk,
            "best constant": self.constant_risk,
            "bound": self.value,
            "loss ceiling": self.ceiling,
        }
        # A vacuous bound may be astronomical; its label keeps the number.
        heights = np.minimum(list(bars.values()), 1.5 * self.ceiling)
        ax = axes(ax)
        ax.bar_label(ax.bar(list(bars), heights), [f"{value:.3g}" for value in bars.values()])
        ax.set(ylabel="risk", title=f"{self.method} bound{' (vacuous)' if self.vacuous else ''}")
        return ax

    def _at(self, value: float, constants: dict[str, float]) -> RiskBound:
        vacuous = bool(value >= self.ceiling)
        return dataclasses.replace(self, value=value, vacuous=vacuous, constants=constants)


def risk_bound(
    plan: Plan,
    *,
    method: Literal["finite-class", "wasserstein", "total-variation"] = "finite-class",
    failure: float = 0.05,
    quantized: bool = False,
) -> RiskBound:
    """Bound the true risk of a plan, with high probability over its n training pairs. Proven.

    **"finite-class"** is Chernoff's inequality and a union over all action sequences. With D² the
    loss ceiling, δ = `failure` and kl the divergence between Bernoulli laws, the bound is

        D² max{r : kl(training risk / D² ‖ r) ≤ (T log|actions| + log(1/δ)) / n}.

    The actions, the depth and the grid must be fixed before the data are seen. If k settings
    were tried, pass `failure / k`.

    **"wasserstein"** goes through the distance between the true and the empirical law. On the M
    quantized pairs, of diameter Δ, every action sequence has a loss that is L-Lipschitz, so its
    quantized risk is at most the training risk plus

        L W1(P, Pₙ) ≤ L Δ τ,   τ = √((M - 1) / n) / 2 + √(log(1/δ) / 2n).

    L is exact on small grids; on others the ceiling over the least distance stands in for it.
    **"total-variation"** puts the ceiling in place of L Δ. These two are ours, and follow the route
    in the abstract of arXiv:2607.27975. They hold for any actions, even ones chosen from the data,
    but are vacuous unless n far exceeds M. They reach `plan.model` by `RiskBound.transfer`.

    Args:
        plan: From `solve`, on independent pairs of equal weight. Only "finite-class" can do
            without `cells`.
        method: One of the three above.
        failure: The probability that the bound fails.
        quantized: Bound the risk of the rounded dynamics, rather than that of `plan.model`.

    Examples:
        >>> import jax
        >>> from measureformer import control
        >>> x = jax.random.uniform(jax.random.key(0), (6, 3, 2), minval=-1, maxval=1)
        >>> actions = control.Actions.sample(jax.random.key(1), 5, dim=2)
        >>> plan = control.solve(actions, control.Ensemble(x, x / 2), depth=2, cells=8)
        >>> risk_bound(plan).vacuous, risk_bound(plan, method="wasserstein").vacuous
        (False, True)
    """
    _check(plan, method, failure)
    if method == "finite-class":
        return _finite_class(_trivial(plan, _grid_of(plan) if quantized else None, failure, method))
    bound = _by_distance(_trivial(plan, _grid_of(plan), failure, method))
    return bound if quantized else bound.transfer()


def _finite_class(trivial: RiskBound) -> RiskBound:
    plan = trivial._plan
    log_sequences = len(plan.choices) * math.log(len(plan.actions))
    budget = (log_sequences - math.log(trivial.failure)) / len(plan.data)
    share = kl_upper_bound(trivial.training_risk / (trivial.ceiling or 1), budget)
    return trivial._at(trivial.ceiling * share, {"kl_budget": budget})


def _by_distance(trivial: RiskBound) -> RiskBound:
    plan, cells = trivial._plan, _grid_of(trivial._plan)
    require_equal_masses(plan.data)
    count, tokens, dim = plan.data.inputs.points.shape
    with np.errstate(over="ignore"):
        pairs = float(np.float64(cells) ** (2 * tokens * dim))
    tau = math.sqrt((pairs - 1) / count) / 2 + math.sqrt(-math.log(trivial.failure) / (2 * count))
    constants, slope = {"pairs": pairs, "tau": tau}, trivial.ceiling
    if trivial.method == "wasserstein":
        lipschitz = _lipschitz(plan, cells, math.sqrt(pairs))
        constants |= {"lipschitz": lipschitz, "diameter": 2 * diameter(dim, cells)}
        slope = lipschitz * constants["diameter"]
    return trivial._at(trivial.training_risk + slope * tau, constants)


def kl_upper_bound(mean: float, budget: float) -> float:
    """Return the largest r with kl(mean ‖ r) ≤ budget, rounded up."""
    from scipy.special import rel_entr

    low, high = min(mean, 1.0), 1.0
    while low < (middle := (low + high) / 2) < high:
        if rel_entr(mean, middle) + rel_entr(1 - mean, 1 - middle) <= budget:
            low = middle
        else:
            high = middle
    return high


def _trivial(plan: Plan, cells: int | None, failure: float, method: str) -> RiskBound:
    """Return the bound that always holds: the ceiling."""
    targets = snap(np.asarray(plan.data.targets.points), cells).astype(np.float64)
    masses = np.exp(np.asarray(plan.data.inputs.log_weights, np.float64))[..., None]
    means = np.sum(masses * targets, axis=0) / np.maximum(masses.sum(axis=0), 1e-300)
    ceiling = diameter(plan.actions.dim, cells) ** 2
    return RiskBound(
        value=ceiling,
        vacuous=True,
        ceiling=ceiling,
        constant_risk=float(np.sum(masses * (targets - means) ** 2) / len(targets)),
        training_risk=_training_risk(plan, cells),
        quantized=cells is not None,
        failure=failure,
        method=method,
        constants={},
        _plan=plan,
    )


def _training_risk(plan: Plan, cells: int | None) -> float:
    if cells == plan.cells and plan.epsilon == 0:
        return plan.value
    return float(plan.data.risk(plan.model, cells=cells))


def _lipschitz(plan: Plan, cells: int, size: float) -> float:
    depth = len(plan.choices)
    # Listing the maps takes sequences × size entries, and comparing them size times as many steps.
    if size <= 512 and len(plan.actions) ** depth <= MAX_ENTRIES / size * min(1, 16 / size):
        return lipschitz_constant(space_of(plan.data, cells), plan.actions, depth)
    _, tokens, dim = plan.data.inputs.points.shape
    least_distance = 2 / cells / math.sqrt(tokens)
    return diameter(dim, cells) ** 2 / least_distance


def _grid_of(plan: Plan) -> int:
    if plan.cells is None:
        raise ValueError("This bound is about the quantized dynamics; pass cells to solve.")
    return plan.cells


def _check(plan: Plan, method: str, failure: float) -> None:
    if not isinstance(plan, Plan):
        raise TypeError(f"Expected the Plan that solve returns, but got {type(plan).__name__}.")
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}; choose from {list(METHODS)}.")
    require_numbers(failure=failure)
    if not 0 < failure < 1:
        raise ValueError(f"failure is a probability, between 0 and 1, but got {failure!r}.")
    if np.ptp(np.asarray(plan.data.weights)) > 0:
        raise ValueError(
            "Risk bounds need independent pairs of equal weight. Repeat a pair that was drawn "
            "twice instead of weighting it."
        )
