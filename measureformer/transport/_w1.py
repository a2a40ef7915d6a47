"""`w1`: the choice of solver, and the derivative."""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete, keeps_float64, require_not_negative
from measureformer.core import Measure, have_same_weights
from measureformer.transport import _host, _iterative, _simplex
from measureformer.transport._bracket import Bracket, Parameters, Strategy
from measureformer.transport._measures import (
    BAD_POINT,
    bucketed,
    cast,
    checked,
    placement_of,
    working_dtype,
)

METHODS = ("auto", "exact", "sinkhorn")

# Below these sizes the exact solver is the quicker: than iterating, and than compiling to iterate.
_TRACED_PAIRS = 2**13
_EAGER_PAIRS, _EAGER_SIDE = 10**6, 512
_ITERATIVE_RTOL = 1e-4  # iterating seldom closes a narrower bracket


@keeps_float64
def w1(
    mu: Measure,
    nu: Measure,
    *,
    method: Literal["auto", "exact", "sinkhorn"] = "auto",
    rtol: float = 1e-3,
    position_cost: float | None = None,
) -> Bracket:
    """Return proven bounds on W1(μ, ν), the least mean |x - y| over couplings of μ and ν.

    The lower bound is the value of feasible Kantorovich potentials, the upper bound the cost of a
    feasible plan, and both are widened for rounding, so they hold even if a solver stops early.
    They hold for the weights as they were written, although a `Measure` rounds their logarithms.

    It works under `jax.jit` and `jax.vmap`, where invalid input gives NaN. Its first derivative is
    that of the exact distance, and costs an exact solve on the host: to train, use `sinkhorn`.

    Args:
        mu: A measure.
        nu: Another, in the same dimension.
        method: `"exact"` sorts in one dimension and otherwise runs POT's network simplex, on the
            host and for up to 2²⁸ pairs of atoms. `"sinkhorn"` runs ott-jax on the device, or the
            mesh, at any size. `"auto"` iterates where that is faster, and calls the exact solver
            if `rtol` is not met.
        rtol: The relative width at which to stop.
        position_cost: Needed if the measures have positions p and q, and makes the cost
            |x - y| + position_cost·|p - q|. At 0 they are ignored.

    Examples:
        >>> import measureformer as mf
        >>> bracket = w1(mf.Measure([[0, 0], [1, 0]]), mf.Measure([[0, 3], [1, 3]]))
        >>> print(bracket.value, bracket.lower <= 3 <= bracket.upper, bracket.converged)
        3.0 True True
    """
    if method not in METHODS:
        raise ValueError(f"Unknown method {method!r}; choose from {list(METHODS)}.")
    require_not_negative(rtol=rtol)
    mu, nu = checked(mu, nu, position_cost)
    parameters = Parameters(
        0.0 if position_cost is None else position_cost, rtol, float(have_same_weights(mu, nu))
    )
    arrays = jax.tree.leaves((mu, nu))
    # Inside `jax.jit` even constants become tracers once they are touched.
    eager = is_concrete(arrays, parameters, jax.device_put(0.0))
    eager = eager and all(getattr(array, "is_fully_addressable", True) for array in arrays)
    strategy = _choose(method, mu, nu, rtol, eager)
    return (_eager if eager else _compiled)(strategy, mu, nu, parameters)


def _choose(method: str, mu: Measure, nu: Measure, rtol: Any, eager: bool) -> Strategy:
    n, m = len(mu.points), len(nu.points)
    # Compiled code on a mesh never gathers the atoms onto one host.
    gathers = placement_of(mu, nu) is None or eager
    if method == "auto" and gathers and (_sortable(mu) or n * m <= _simplex.MAX_PAIRS):
        small = n * m < _EAGER_PAIRS or min(n, m) < _EAGER_SIDE if eager else n * m < _TRACED_PAIRS
        narrow = is_concrete(rtol) and bool(rtol < _ITERATIVE_RTOL)
        iterates, solves_exactly = not (small or narrow or _sortable(mu)), True
    else:
        iterates, solves_exactly = method != "exact", method == "exact"
    if solves_exactly:
        _check_size(mu, nu)
    weight_eps = max(float(jnp.finfo(side.log_weights.dtype).eps) for side in (mu, nu))
    return Strategy(method, eager, iterates, solves_exactly, working_dtype(mu, nu), weight_eps)


def _sortable(mu: Measure) -> bool:
    return mu.points.shape[1] == 1 and mu.positions is None


def _check_size(mu: Measure, nu: Measure) -> None:
    if not _sortable(mu):
        _simplex.check_size(len(mu.points), len(nu.points))


def _eager(strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters) -> Bracket:
    """Goes from solver to solver in Python, so that the exact one needs nothing compiled."""
    potential = None
    if strategy.iterates:
        sides = (side if placement_of(mu, nu) else bucketed(side) for side in (mu, nu))
        numbers = Parameters(*(np.asarray(number, strategy.dtype) for number in parameters))
        result, _, potential = _iterative.bracket(
            strategy, *(cast(side, strategy.dtype) for side in sides), numbers
        )
        if np.isnan(np.asarray(result.lower)):
            raise ValueError(BAD_POINT)
        if result.converged or not strategy.solves_exactly:
            return result
    return jax.device_put(_host.bracket(strategy, mu, nu, parameters, potential))


@functools.partial(jax.jit, static_argnums=0)
def _compiled(strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters) -> Bracket:
    numbers = Parameters(*(jnp.asarray(number, strategy.dtype) for number in parameters))
    return _traced(strategy, cast(mu, strategy.dtype), cast(nu, strategy.dtype), numbers)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _traced(strategy: Strategy, *problem: Any) -> Bracket:
    # Problems of a batch go one by one: each stops when it is done, and takes one branch.
    @jax.custom_batching.sequential_vmap
    def solve(*problem: Any) -> Bracket:
        if not strategy.iterates:
            return _host.traced_bracket(strategy, *problem)
        result, final, potential = _iterative.bracket(strategy, *problem)
        if not strategy.solves_exactly:
            return result
        finish = functools.partial(_host.traced_bracket, strategy, *problem, potential)
        return jax.lax.cond(final, lambda: result, finish)

    return solve(*problem)


@_traced.defjvp
def _traced_jvp(strategy: Strategy, primals: Any, tangents: Any) -> tuple[Bracket, Bracket]:
    """Every field moves as the exact distance does."""
    (mu, nu, parameters), (dmu, dnu, change) = primals, tangents
    _check_size(mu, nu)
    changes = dmu.points, dmu.log_weights, dnu.points, dnu.log_weights, change.position_cost
    gradients = _host.traced_gradient(mu, nu, parameters.position_cost)
    rate: Any = sum(jnp.sum(a * b) for a, b in zip(gradients, changes, strict=True))
    no_change: Any = np.zeros((), jax.dtypes.float0)
    return _traced(strategy, *primals), Bracket(rate, rate, rate, no_change)
