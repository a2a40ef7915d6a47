"""The result of `w1` and `w2`, and what their solvers on the host and on the device share."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from measureformer._base import Result, axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Bracket(Result):
    """An interval that contains a Wasserstein distance. It is a pytree of scalars.

    Attributes:
        lower: A proven lower bound: the value of feasible potentials, less rounding.
        upper: A proven upper bound: the cost of a feasible plan, plus rounding.
        value: The midpoint, which is off by at most half the width.
        converged: Whether `upper - lower <= rtol * upper`, or both are within rounding of 0.
            The bounds hold either way.
    """

    lower: jax.Array
    upper: jax.Array
    value: jax.Array
    converged: jax.Array

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the interval, or one for each problem of a batch, and return the axes."""
        ax = axes(ax)
        lower, upper, value = (np.ravel(part) for part in (self.lower, self.upper, self.value))
        problems = np.arange(len(value))
        ax.errorbar(problems, value, yerr=[value - lower, upper - value], fmt="o", capsize=4)
        ax.locator_params(axis="x", integer=True, min_n_ticks=1)
        ax.set(xlabel="problem", ylabel="distance, with its proven bounds")
        return ax


@dataclasses.dataclass(frozen=True)
class Strategy:
    """What is static about a call of `w1` or `w2`. It uses at least one of the two solvers."""

    method: str
    power: int  # 1 for W1, 2 for W2
    eager: bool  # whether it runs outside every JAX transformation
    on_device: bool  # whether the device goes first, and tries to pair the atoms row by row
    iterates: bool  # whether it goes on to Sinkhorn's iteration
    on_host: bool  # whether the host finishes what is left
    dtype: np.dtype  # of the result
    held_as: np.dtype  # whose numbers the device holds exactly: float32 for a TPU's float64
    weight_eps: float  # of the type that stored the log-weights


class Parameters(NamedTuple):
    """The numbers of a call of `w1`, which may be traced."""

    position_cost: Any
    rtol: Any
    same_weights: Any  # 1 if both measures are known to have been given the same weights, else 0


def weight_allowance(mass: Any, log_weights: Any, reach: Any, eps: float, total: Callable) -> Any:
    """The most that W1 can change if each log-weight l is off by eps·(1 + |l|), plus a constant.

    Errors d change ∫ g dμ by the covariance of d and g, and for a 1-Lipschitz g this is bounded
    twice: term by term, which suits outliers, and by Cauchy-Schwarz.

    Args:
        mass: The atoms' masses.
        log_weights: Finite, as stored.
        reach: The cost of moving each atom to some one place. If both measures have the same
            errors, it may be the cost of moving each atom to its namesake.
        eps: Of the type that stored them.
        total: Sums over atoms.
    """
    errors = 1 + abs(log_weights)
    by_terms = total(mass * reach * (errors + total(mass * errors)))
    by_squares = total(mass * errors**2) ** 0.5 * total(mass * reach**2) ** 0.5
    # The last hundredth covers terms of second order, and the rounding of these sums.
    return 1.01 * eps * by_terms.clip(max=by_squares)
