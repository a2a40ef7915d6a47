"""The host's solvers as JAX sees them: called directly on arrays, or from compiled code."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from measureformer.core import Cloud, Measure
from measureformer.transport import _exact, _simplex
from measureformer.transport._bracket import Bracket, Parameters, Strategy, weight_allowance
from measureformer.transport._cloud_pair import LONG_EPS, CloudPair, positions_of
from measureformer.transport._plans import Solution

_MASS_EPS = 16 * LONG_EPS  # of a mass, once it has been normalised in extended precision


def bracket(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters, potential: Any = None
) -> Bracket:
    """The distance as NumPy scalars, rounded outwards. Values that are not finite raise."""
    if potential is not None:
        potential = np.nan_to_num(np.asarray(potential, np.float64), posinf=0, neginf=0)
    if strategy.power == 1:
        found = _solve(strategy, mu, nu, parameters, potential)
    else:
        pair, *rounding = _as_written(strategy, mu, nu, parameters)
        found = *_exact.bounds(pair, _goal(strategy, parameters)), *rounding
    return _widened(strategy, mu, nu, parameters, *found)


def solution(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters
) -> tuple[CloudPair, Solution, Bracket]:
    """The atoms that have mass, a plan and potentials for them, and the bracket these prove."""
    pair, *rounding = _as_written(strategy, mu, nu, parameters)
    found = _exact.solution(pair, _goal(strategy, parameters))
    return pair, found, _widened(strategy, mu, nu, parameters, found.lower, found.upper, *rounding)


def traced_bracket(strategy: Strategy, *arguments: Any) -> Bracket:
    """`bracket` under a JAX transformation, where invalid input gives NaN."""
    number, flag = jax.ShapeDtypeStruct((), strategy.dtype), jax.ShapeDtypeStruct((), np.int32)

    def solve(*arguments: Any) -> tuple[Any, ...]:
        return dataclasses.astuple(bracket(strategy, *arguments))

    lower, upper, value, converged = _call(solve, (number, number, number, flag), *arguments)
    return Bracket(lower, upper, value, converged == 1)


def traced_gradient(power: int, mu: Measure, nu: Measure, position_cost: Any) -> tuple[Any, ...]:
    """The gradient in μ's points and log-weights, the same for ν, and `position_cost`."""

    def differentiate(mu: Measure, nu: Measure, position_cost: Any) -> list[np.ndarray]:
        pair = _pair_of(power, mu, nu, position_cost)
        *sides, in_cost = _exact.derivatives(pair)
        gradients = []
        for measure, cloud, parts in zip((mu, nu), pair.clouds, sides, strict=True):
            for whole, part in zip((measure.points, measure.log_weights), parts, strict=True):
                gradients.append(np.zeros_like(whole))
                gradients[-1][cloud.rows] = part
        return [*gradients, in_cost]

    like = mu.points, mu.log_weights, nu.points, nu.log_weights, position_cost
    shapes = tuple(jax.ShapeDtypeStruct(array.shape, array.dtype) for array in like)
    return _call(differentiate, shapes, mu, nu, position_cost)


def _widened(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters, *found: Any
) -> Bracket:
    """`found` is two bounds on the distance, then `_allowances`' first and last, as costs."""
    lower, upper, allowance, floor = found
    if strategy.power == 2:
        shift, floor = np.sqrt(allowance), np.sqrt(floor)
        lower = np.sqrt(max(lower - shift, 0)) * np.sqrt(lower + shift) * (1 - 4 * LONG_EPS)
        upper, allowance = np.hypot(upper, shift) * (1 + 4 * LONG_EPS), 0
    if mu.positions is not None and np.asarray(parameters.position_cost).dtype == np.float32:
        allowance += upper * 2.0**-24  # under jit, this cost has been rounded too
    if not strategy.eager and (upper + allowance > 0 or _is_tiny(mu.points) or _is_tiny(nu.points)):
        # On XLA's threads, NumPy too takes subnormal numbers for 0.
        flushed = 4 * np.longdouble(np.finfo(strategy.held_as).tiny) * mu.points.shape[1] ** 0.5
        allowance, floor = allowance + flushed, floor + 2 * flushed

    with np.errstate(over="ignore", under="ignore"):
        value = strategy.dtype.type(lower / 2 + upper / 2)
    near_zero = upper + allowance <= floor
    interval = np.maximum(lower - allowance, 0), upper + allowance
    lower, upper = map(strategy.dtype.type, _exact.rounded_outwards(*interval, strategy.held_as))
    closed = near_zero or float(upper) - float(lower) <= float(parameters.rtol) * float(upper)
    return Bracket(lower, upper, value, np.isfinite(upper) & closed)  # type: ignore[arg-type]


def _solve(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters, potential: Any
) -> tuple[Any, Any, Any, Any]:
    """Bounds, what to widen them by for the weights' rounding, and what counts as 0."""
    stored, (source, target) = _stored_and_written(strategy, mu, nu, parameters)
    allowance, residue, floor = _allowances(
        stored, (source, target), strategy.weight_eps, parameters.same_weights
    )
    rtol = float(parameters.rtol)

    def closed(lower: Any, upper: Any) -> bool:
        return bool(upper - lower <= rtol * upper)

    goal = tightest = _goal(strategy, parameters)
    if len(stored.source) * len(stored.target) <= _simplex.MAX_PAIRS:
        tightest = _exact.TIGHT
    lower, upper = _exact.bounds(stored, goal, potential)
    if goal > tightest and not closed(lower - allowance, upper + allowance):
        lower, upper = _exact.bounds(stored, tightest, potential)

    logs = stored.source.log_weights
    if upper == 0 and parameters.same_weights and len(np.unique(logs)) == len(logs):
        return lower, upper, 0, floor  # each weight, known by its logarithm, has stayed in place
    is_enough = allowance <= residue or closed(lower - allowance, upper + allowance)
    is_enough = is_enough or (upper - lower > 2 * allowance and tightest > _exact.TIGHT)
    if is_enough or source is None or target is None:
        return lower, upper, allowance, floor
    # The weights' errors may largely cancel, which only a second solve can show.
    written = _exact.bounds(stored.between(source, target), tightest, potential)
    both = min(lower, written[0]), max(upper, written[1])
    lower, upper = both if closed(*both) or lower == 0 else written
    return lower, upper, residue if both[1] else 0, floor


def _as_written(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters
) -> tuple[CloudPair, Any, Any]:
    """The problem, with the written weights if they are known; its allowance; what counts as 0."""
    stored, (source, target) = _stored_and_written(strategy, mu, nu, parameters)
    allowance, residue, floor = _allowances(
        stored, (source, target), strategy.weight_eps, parameters.same_weights
    )
    if source is None or target is None:
        return stored, allowance, floor
    return stored.between(source, target), residue, floor


def _stored_and_written(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters
) -> tuple[CloudPair, list[Cloud | None]]:
    stored = _pair_of(strategy.power, mu, nu, parameters.position_cost)
    sides = zip((mu, nu), stored.clouds, strict=True)
    return stored, [Cloud.as_written(side) if np.ptp(c.log_weights) else c for side, c in sides]


def _goal(strategy: Strategy, parameters: Parameters) -> float:
    """The solver's tolerance, which leaves room for the weights' rounding."""
    rtol = 0.0 if strategy.method == "exact" else float(parameters.rtol)
    return max(0.9 * rtol, _exact.TIGHT)


def _pair_of(power: int, mu: Measure, nu: Measure, position_cost: Any) -> CloudPair:
    cost = 0.0 if mu.positions is None else float(position_cost)
    if not 0 <= cost < np.inf:
        raise ValueError(f"position_cost must be finite and not negative, but got {cost}.")
    return CloudPair(Cloud.of(mu, "mu"), Cloud.of(nu, "nu"), power, cost)


def _allowances(
    stored: CloudPair, written: tuple[Cloud | None, Cloud | None], eps: float, same_weights: Any
) -> tuple[Any, Any, Any]:
    """How far rounded weights can move the optimal cost.

    Returns:
        A bound on the change from the stored weights to the written ones; the part of it that is
        owed to extended precision; and the cost that rounding alone could explain.
    """
    source, target = stored.clouds

    def costs_to(cloud: Cloud, points: np.ndarray, positions: np.ndarray) -> np.ndarray:
        # With halves and hypot, nothing overflows or underflows on the way.
        gaps = np.hypot.reduce(cloud.points / 2 - points / 2, axis=1, initial=0.0)
        shifts = np.linalg.norm(positions_of(cloud) - positions, axis=1)
        return 2 * gaps.astype(np.longdouble) + np.longdouble(stored.position_cost) * shifts

    def at_worst(cloud: Cloud, reach: np.ndarray, eps: float) -> Any:
        log_weights = np.maximum(cloud.log_weights, -2e4)  # no mass is lighter
        return weight_allowance(cloud.masses, log_weights, reach, eps, np.sum)

    if len(source) == len(target) and not any(np.ptp(c.log_weights) for c in stored.clouds):
        eps = 0.0  # only equal weights are stored as equal throughout
    allowance = residue = floor = np.longdouble(0)
    for cloud, other, exact in zip(stored.clouds, (target, source), written, strict=True):
        weights = cloud.weights
        centre = weights @ cloud.points, weights @ positions_of(cloud)
        reach = costs_to(cloud, *centre)  # no optimal potential changes more from the centre
        if stored.power == 2:
            reach *= reach + 2 * costs_to(other, *centre).max()
        worst = at_worst(cloud, reach, eps) if np.ptp(cloud.log_weights) else 0
        last_digits = at_worst(cloud, reach, _MASS_EPS) if eps else 0
        change = worst if exact is None else np.abs(exact.masses - cloud.masses) @ reach
        allowance, residue = allowance + change + last_digits, residue + last_digits
        floor += 3 * last_digits + 4 * len(cloud) * LONG_EPS * (cloud.masses @ reach)
        if stored.power == 1:  # the root of `worst` would be too large to pass for 0
            floor += 3 * worst

    if eps and same_weights and np.array_equal(source.log_weights, target.log_weights):
        moves = costs_to(source, target.points, positions_of(target))
        if stored.power == 1:
            alike = [at_worst(source, moves, error) for error in (eps + _MASS_EPS, _MASS_EPS)]
        else:  # the mass that is in doubt can go to its namesake, and the rest as before
            worst = 5 * (1 + min(-source.log_weights.min(), 2e4)) * (source.masses @ moves**2)
            alike = [(eps + _MASS_EPS) * worst, _MASS_EPS * worst]
        allowance, residue = min(allowance, alike[0]), min(residue, alike[1])
    return allowance, residue, floor


def _is_tiny(points: Any) -> bool:
    """Whether a coordinate, or a difference of two, may be subnormal. Only the bits can tell."""
    info = np.finfo(points.dtype)
    sizes = points.view(f"uint{info.bits}") << 1
    return bool(np.any((sizes > 0) & (sizes >> (info.nmant + 1) <= info.nmant + 1)))


def _call(function: Callable, results: tuple[Any, ...], *arguments: Any) -> tuple[Any, ...]:
    """Runs `function` on the host from compiled code; its ValueError becomes NaN.

    Arrays cross as 32-bit words. The callback may run on a thread that is outside the caller's
    `jax.enable_x64`, where JAX would round float64 to float32.
    """
    import ot  # noqa: F401  Imported here, and not on one of XLA's threads.

    leaves, tree = jax.tree.flatten(arguments)
    layouts = [(leaf.shape, leaf.dtype) for leaf in leaves]

    def on_host(*words: Any) -> list[np.ndarray]:
        arrays = [
            np.ravel(np.asarray(flat)).view(dtype).reshape(shape)
            for flat, (shape, dtype) in zip(words, layouts, strict=True)
        ]
        try:
            values = function(*jax.tree.unflatten(tree, arrays))
        except ValueError:
            values = [np.full(r.shape, np.nan if r.dtype.kind == "f" else 0) for r in results]
        return [
            np.ravel(np.asarray(value, result.dtype)).view(np.uint32).reshape(packed.shape)
            for value, result, packed in zip(values, results, packed_results, strict=True)
        ]

    def pack(array: jax.Array) -> jax.Array:
        return jax.lax.bitcast_convert_type(array, np.uint32)

    packed_results = [jax.eval_shape(pack, result) for result in results]
    words = jax.pure_callback(on_host, packed_results, *map(pack, leaves), vmap_method="sequential")
    return tuple(
        jax.lax.bitcast_convert_type(word, result.dtype)
        for word, result in zip(words, results, strict=True)
    )
