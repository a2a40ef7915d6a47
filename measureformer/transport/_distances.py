"""`w1` and `w2`: the choice of solver, and the derivative."""

import functools
import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import (
    float_limits,
    is_concrete,
    is_eager,
    is_imitated,
    keeps_float64,
    platform,
    require_not_negative,
)
from measureformer.core import Measure, have_same_weights
from measureformer.transport import _host, _iterative, _simplex
from measureformer.transport._bracket import Bracket, Parameters, Strategy
from measureformer.transport._costs import FUSED_DIM, STORED_PAIRS
from measureformer.transport._measures import (
    BAD_POINT,
    bucketed,
    cast,
    checked,
    placement_of,
    working_dtype,
)

METHODS = ("auto", "exact", "sinkhorn")

_LEAST_PAIRS = 2**13  # below this the host solves faster than the device iterates
_EAGER_PAIRS = 10**6  # and below this, faster than the device compiles
_LEAST_RTOL = 1e-4  # iterating seldom closes a narrower bracket
# In few dimensions the host beats a CPU's iteration from here, or from there at a loose tolerance.
_LOW_DIM_PAIRS, _LOOSE_PAIRS, _LOOSE_RTOL = 2**19, 2**21, 5e-3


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
        method: `"exact"` sorts in one dimension and otherwise ends with POT's network simplex, on
            the host and for up to 2²⁸ pairs of atoms. `"sinkhorn"` runs ott-jax on the device, or
            the mesh, at any size. `"auto"` takes the fastest way to `rtol`, at any size.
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
    return _distance(*problem(method, 1, mu, nu, rtol, position_cost))


@keeps_float64
def w2(
    mu: Measure, nu: Measure, *, rtol: float = 1e-3, position_cost: float | None = None
) -> Bracket:
    """Return proven bounds on W2(μ, ν), the least root mean square of |x - y| over couplings.

    It is solved on the host, and behaves as `w1` does under `jax.jit`, `jax.vmap` and `jax.grad`.

    Args:
        mu: A measure.
        nu: Another, in the same dimension.
        rtol: The relative width at which to stop.
        position_cost: Needed if the measures have positions; see `w1`.

    Examples:
        >>> import measureformer as mf
        >>> bracket = w2(mf.Measure([[0, 0], [9, 0]]), mf.Measure([[0, 1], [9, 7]]))
        >>> print(bracket.value, bracket.converged)
        5.0 True
    """
    return _distance(*problem("auto", 2, mu, nu, rtol, position_cost))


def problem(
    method: str, power: int, mu: Measure, nu: Measure, rtol: Any, position_cost: Any
) -> tuple[Strategy, Measure, Measure, Parameters]:
    """Checks a caller's arguments, and chooses the solvers."""
    require_not_negative(rtol=rtol)
    mu, nu = checked(mu, nu, position_cost)
    parameters = Parameters(
        0.0 if position_cost is None else position_cost, rtol, float(have_same_weights(mu, nu))
    )
    arrays = jax.tree.leaves((mu, nu))
    eager = is_eager(arrays, parameters)
    eager = eager and all(getattr(array, "is_fully_addressable", True) for array in arrays)

    # Compiled code on a mesh does not gather the atoms onto one host, if it has the choice.
    stays_on_mesh = placement_of(mu, nu) is not None and not eager and power == 1
    on_host = method == "exact" or (method == "auto" and not stays_on_mesh)
    dtype = working_dtype(mu, nu)
    held_as = float_limits(dtype).dtype
    may_use_device = method == "auto" and power == 1 and held_as == dtype
    may_use_device = may_use_device and _is_worth_the_device(mu, nu, rtol)
    iterates = not on_host or (may_use_device and _iterates(mu, nu, rtol, eager))
    on_device = iterates or (may_use_device and not eager and len(mu.points) == len(nu.points))
    if method == "exact":
        _check_size(mu, nu)
    stored_as = mu.log_weights.dtype, nu.log_weights.dtype
    weight_eps = max(float(jnp.finfo("float32" if is_imitated(x) else x).eps) for x in stored_as)
    strategy = Strategy(
        method, power, eager, on_device, iterates, on_host, dtype, held_as, weight_eps
    )
    return strategy, mu, nu, parameters


def warn_if_open(bracket: Bracket, mu: Measure, nu: Measure, rtol: Any, stacklevel: int) -> None:
    """Past the simplex's reach, a bracket can stay far wider than rounding explains."""
    n, m = len(mu.points), len(nu.points)
    if n * m > _simplex.MAX_PAIRS and not bracket.converged:
        width = 1 - float(bracket.lower) / float(bracket.upper)
        warnings.warn(
            f"For {n:,} and {m:,} atoms the bracket closed to a relative width of {width:.2g}, "
            f"not rtol={float(rtol):g}. Its bounds hold; a larger rtol gives them sooner.",
            stacklevel=stacklevel + 1,
        )


def _distance(strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters) -> Bracket:
    if not strategy.eager:
        return _compiled(strategy, mu, nu, parameters)
    bracket = _eager(strategy, mu, nu, parameters)
    if strategy.method == "auto":
        warn_if_open(bracket, mu, nu, parameters.rtol, stacklevel=4)
    return bracket


def _is_worth_the_device(mu: Measure, nu: Measure, rtol: Any) -> bool:
    is_loose = not is_concrete(rtol) or float(rtol) >= _LEAST_RTOL
    pairs = len(mu.points) * len(nu.points)
    return is_loose and not _sortable(mu) and _LEAST_PAIRS <= pairs <= STORED_PAIRS


def _iterates(mu: Measure, nu: Measure, rtol: Any, eager: bool) -> bool:
    """Whether Sinkhorn's iteration on a stored matrix should go before the host's solvers."""
    pairs = len(mu.points) * len(nu.points)
    if platform() != "cpu" or mu.points.shape[1] > FUSED_DIM:
        return not eager or pairs >= _EAGER_PAIRS
    is_loose = is_concrete(rtol) and float(rtol) >= _LOOSE_RTOL
    return not eager and pairs <= (_LOOSE_PAIRS if is_loose else _LOW_DIM_PAIRS)


def _sortable(mu: Measure) -> bool:
    return mu.points.shape[1] == 1 and mu.positions is None


def _check_size(mu: Measure, nu: Measure) -> None:
    if not _sortable(mu):
        _simplex.check_size(len(mu.points), len(nu.points))


def _eager(strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters) -> Bracket:
    """Goes from solver to solver in Python, so that the host's need nothing compiled."""
    potential = None
    if strategy.on_device:
        sides = (side if placement_of(mu, nu) else bucketed(side) for side in (mu, nu))
        numbers = Parameters(*(np.asarray(number, strategy.dtype) for number in parameters))
        result, _, potential = _iterative.bracket(
            strategy, *(cast(side, strategy.dtype) for side in sides), numbers
        )
        if np.isnan(np.asarray(result.lower)):
            raise ValueError(BAD_POINT)
        if result.converged or not strategy.on_host:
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
        if not strategy.on_device:
            return _host.traced_bracket(strategy, *problem)
        result, final, potential = _iterative.bracket(strategy, *problem)
        if not strategy.on_host:
            return result
        guess = potential if strategy.iterates else None
        finish = functools.partial(_host.traced_bracket, strategy, *problem, guess)
        return jax.lax.cond(final, lambda: result, finish)

    return solve(*problem)


@_traced.defjvp
def _traced_jvp(strategy: Strategy, primals: Any, tangents: Any) -> tuple[Bracket, Bracket]:
    """Every field moves as the exact distance does."""
    (mu, nu, parameters), (dmu, dnu, change) = primals, tangents
    _check_size(mu, nu)
    changes = dmu.points, dmu.log_weights, dnu.points, dnu.log_weights, change.position_cost
    gradients = _host.traced_gradient(strategy.power, mu, nu, parameters.position_cost)
    rate: Any = sum(jnp.sum(a * b) for a, b in zip(gradients, changes, strict=True))
    no_change: Any = np.zeros((), jax.dtypes.float0)
    return _traced(strategy, *primals), Bracket(rate, rate, rate, no_change)
