"""`w1`: the choice of solver, and the derivative."""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.core import Measure
from measureformer.core._numbers import require_not_negative
from measureformer.core._pytree import is_concrete, keeps_float64
from measureformer.transport import _host, _iterative, _simplex
from measureformer.transport._atoms import (
    BAD_POINT,
    Atoms,
    atoms_of,
    bucketed,
    cast,
    working_dtype,
)
from measureformer.transport._bracket import Bracket
from measureformer.transport._layout import Placement, placement_of

METHODS = ("auto", "exact", "sinkhorn")

# Below these sizes the exact solver is the quicker: than iterating, and than compiling to iterate.
_TRACED_PAIRS = 2**13
_EAGER_PAIRS, _EAGER_SIDE = 10**6, 512
_ITERATIVE_RTOL = 1e-4  # iterating seldom closes a narrower bracket


@dataclasses.dataclass(frozen=True)
class _Ladder:
    """The solvers to try, in order. At least one is present."""

    iterative: _iterative.Options | None
    exact: _host.Request | None
    dtype: np.dtype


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
    x, y = atoms_of(mu, nu, position_cost)
    cost = 0.0 if position_cost is None else position_cost
    arrays = jax.tree.leaves((x, y))
    # Inside `jax.jit` even constants become tracers once they are touched.
    eager = is_concrete(arrays, cost, rtol, jax.device_put(0.0))
    eager = eager and all(getattr(array, "is_fully_addressable", True) for array in arrays)
    ladder = _choose(method, x, y, rtol, placement_of(mu, nu), eager)
    return (_eager if eager else _compiled)(ladder, x, y, cost, rtol)


def _choose(
    method: str, x: Atoms, y: Atoms, rtol: Any, placement: Placement, eager: bool
) -> _Ladder:
    n, m = len(x.points), len(y.points)
    dtype = working_dtype(x, y)
    weight_eps = max(float(jnp.finfo(side.log_weights.dtype).eps) for side in (x, y))
    request = _host.Request(dtype, weight_eps, exact=method == "exact")
    if method == "exact":
        _check_size(x, y)
        return _Ladder(None, request, dtype)

    # Compiled code on a mesh never gathers the atoms onto one host.
    backed = method == "auto" and (eager or placement is None)
    backed = backed and (_sortable(x) or n * m <= _simplex.MAX_PAIRS)
    small = n * m < _EAGER_PAIRS or min(n, m) < _EAGER_SIDE if eager else n * m < _TRACED_PAIRS
    if backed and (small or _sortable(x) or (is_concrete(rtol) and rtol < _ITERATIVE_RTOL)):
        return _Ladder(None, request, dtype)
    options = _iterative.Options(method == "sinkhorn", backed, weight_eps, placement)
    return _Ladder(options, request if backed else None, dtype)


def _sortable(x: Atoms) -> bool:
    return x.points.shape[1] == 1 and x.positions is None


def _check_size(x: Atoms, y: Atoms) -> None:
    if not _sortable(x):
        _simplex.check_size(len(x.points), len(y.points))


def _eager(ladder: _Ladder, x: Atoms, y: Atoms, position_cost: Any, rtol: Any) -> Bracket:
    """Climbs the ladder in Python, so that the exact solver needs nothing compiled."""
    potential = None
    if ladder.iterative is not None:
        sides = [side if ladder.iterative.placement else bucketed(side) for side in (x, y)]
        numbers = np.asarray(position_cost, ladder.dtype), np.asarray(rtol, ladder.dtype)
        result, potential = _iterative.bracket(
            ladder.iterative, *(cast(side, ladder.dtype) for side in sides), *numbers
        )
        if np.isnan(np.asarray(result.lower)):
            raise ValueError(BAD_POINT)
        if ladder.exact is None or result.converged:
            return result
    assert ladder.exact is not None
    return jax.device_put(_host.bracket(ladder.exact, x, y, position_cost, rtol, potential))


@functools.partial(jax.jit, static_argnums=0)
def _compiled(ladder: _Ladder, x: Atoms, y: Atoms, position_cost: Any, rtol: Any) -> Bracket:
    numbers = (jnp.asarray(number, ladder.dtype) for number in (position_cost, rtol))
    return _traced(ladder, cast(x, ladder.dtype), cast(y, ladder.dtype), *numbers)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _traced(ladder: _Ladder, *problem: Any) -> Bracket:
    # Problems of a batch go one by one: each stops when it is done, and takes one branch.
    @jax.custom_batching.sequential_vmap
    def climb(*problem: Any) -> Bracket:
        if ladder.iterative is None:
            assert ladder.exact is not None
            return _host.traced_bracket(ladder.exact, *problem)
        result, potential = _iterative.bracket(ladder.iterative, *problem)
        if ladder.exact is None:
            return result
        finish = functools.partial(_host.traced_bracket, ladder.exact, *problem, potential)
        return jax.lax.cond(result.converged, lambda: result, finish)

    return climb(*problem)


@_traced.defjvp
def _traced_jvp(ladder: _Ladder, primals: Any, tangents: Any) -> tuple[Bracket, Bracket]:
    """Every field moves as the exact distance does."""
    _check_size(*primals[:2])
    dx, dy, dcost, _ = tangents
    changes = dx.points, dx.log_weights, dy.points, dy.log_weights, dcost
    gradients = _host.traced_gradient(*primals[:3])
    rate: Any = sum(jnp.sum(a * b) for a, b in zip(gradients, changes, strict=True))
    no_change: Any = np.zeros((), jax.dtypes.float0)
    return _traced(ladder, *primals), Bracket(rate, rate, rate, no_change)
