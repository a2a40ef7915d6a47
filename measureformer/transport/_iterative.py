"""W1 on the device: bounds from Sinkhorn's potentials and plan that hold however far it got."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from measureformer._base import float_limits
from measureformer.core import Measure
from measureformer.transport import _sums
from measureformer.transport._bracket import Bracket, Parameters, Strategy, weight_allowance
from measureformer.transport._costs import Costs, Marginal, Tile, with_costs
from measureformer.transport._stages import Flow, kernel_stage, ott_stage, regions_of

_LARGE_PAIRS = 2**17  # from here on, passes over the matrix outweigh every fixed cost
_SHRINK = 0.3, 0.7  # the range of factors by which ε falls
_CACHED_PAIRS = 2**22  # beyond this, stages slow down more than the sparse simplex does
_MAX_STAGES = 200


class _State(NamedTuple):
    lower: jax.Array
    upper: jax.Array
    f: jax.Array  # the c-transform of g
    g: jax.Array
    epsilon: jax.Array
    stages: jax.Array
    mark: jax.Array  # the width when it last fell by a useful amount
    stalls: jax.Array  # stages since then


@functools.partial(jax.jit, static_argnums=0)
def bracket(
    strategy: Strategy, mu: Measure, nu: Measure, parameters: Parameters
) -> tuple[Bracket, jax.Array, jax.Array]:
    """The bracket, whether it is as narrow as it need or can be, and the last potential on ν."""
    position_cost, rtol, same_weights = parameters

    def solve(costs: Costs) -> Any:
        allowance = _allowance(costs, strategy.weight_eps, same_weights) + costs.flushed
        floor = 3 * allowance
        if not strategy.on_host:
            floor += 8 * costs.sweep_error * _typical_reach(costs)

        def closed(lower: jax.Array, upper: jax.Array) -> jax.Array:
            return jnp.isfinite(upper) & ((upper - lower <= rtol * upper) | (upper <= floor))

        def finished(lower: jax.Array, upper: jax.Array) -> jax.Array:
            out_of_reach = 2 * allowance > rtol * upper
            return closed(lower + jnp.where(out_of_reach, 2 * allowance, 0), upper)

        lower, upper, g = _by_pairing(costs)
        lower, upper = jnp.maximum(lower - allowance, 0), upper + allowance
        if strategy.iterates:
            settled = finished(lower, upper) | (strategy.on_host & (upper < 2 * lower))
            anneal = functools.partial(_anneal, costs, strategy, allowance, rtol, finished)
            lower, upper, g = jax.lax.cond(settled, lambda *known: known, anneal, lower, upper, g)

        valid = jnp.isfinite(sum(costs.total(s.mass * s.reach)[0] for s in (costs.x, costs.y)))
        valid &= position_cost >= 0
        bounds = [jnp.where(valid, bound, jnp.nan) for bound in _unscaled(costs, lower, upper)]
        finite = jnp.isfinite(bounds[1])
        result = Bracket(*bounds, closed(lower, upper) & finite)  # type: ignore[call-arg]
        return (result, finished(lower, upper) & finite), (None, costs.unit * g)

    (result, final), (_, potential) = with_costs(solve, mu, nu, position_cost)
    return result, final, potential


def _unscaled(costs: Costs, lower: jax.Array, upper: jax.Array) -> tuple[jax.Array, ...]:
    """The bounds and their midpoint in the caller's unit, where they may overflow or be flushed."""
    info = float_limits(costs.dtype)
    middle = costs.unit * (lower / 2 + upper / 2)
    lower = jnp.minimum(costs.unit * lower, info.max)
    return lower, jnp.where(upper > 0, jnp.maximum(costs.unit * upper, info.tiny), 0), middle


def _by_pairing(costs: Costs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Bounds for a cloud and its small displacement: each atom goes to its namesake.

    Half of each move is a potential that is feasible unless another atom is about as near.
    """
    x, y = costs.x, costs.y
    zero = jnp.zeros((), costs.dtype)
    unknown = zero, zero + jnp.inf, jnp.zeros_like(y.mass)
    if len(x.mass) != len(y.mass):
        return unknown
    steps, lengths = y.points - x.points, _moves(costs)
    length, reach = costs.total(x.mass * lengths, x.mass * x.reach)

    def visit(tile: Tile, name: jax.Array, other: Any) -> tuple[jax.Array, None]:
        names, g = other
        return jnp.where(name == names, jnp.inf, tile.low - g).min(1), None

    def bounds() -> tuple[jax.Array, jax.Array, jax.Array]:
        g, names = lengths / 2, jnp.arange(len(lengths))
        if costs.axis_name is not None:
            names += len(names) * jax.lax.axis_index(costs.axis_name)
        others = names, jnp.where(y.mass > 0, g, -jnp.inf)
        nearest, _ = costs.in_strips().sweep(visit, names, others, merge=jnp.minimum)
        f = jnp.minimum(nearest, g)
        error = costs.sum_error + costs.relative_error
        drift = jnp.linalg.norm(_sums.total(x.mass[None] * steps.T, costs.axis_name))
        lower = jnp.maximum(_dual_value(costs, f, g), drift - 2 * error * length)
        moved = _differ(
            costs, (x.points, x.coordinates.positions), (y.points, y.coordinates.positions)
        )
        return lower, length * (1 + error) + moved * costs.underflow, g

    paired = ~_differ(costs, x.log_weights, y.log_weights) & (length <= reach / 4)
    return jax.lax.cond(paired, bounds, lambda: unknown)


def _moves(costs: Costs) -> jax.Array:
    """The cost of moving each atom to its namesake."""
    x, y = costs.x, costs.y
    lengths = jnp.linalg.norm(y.points - x.points, axis=1)
    if x.coordinates.positions is None or y.coordinates.positions is None:
        return lengths
    shifts = (y.coordinates.positions - x.coordinates.positions).astype(costs.dtype)
    return lengths + costs.position_cost * jnp.linalg.norm(shifts, axis=1)


def _differ(costs: Costs, one: Any, other: Any) -> jax.Array:
    """Whether two pytrees of arrays differ anywhere, on any device."""
    found = jax.tree.leaves(jax.tree.map(lambda a, b: (a != b).any(), one, other))
    return _sums.largest(jnp.stack(found), costs.axis_name)


def _anneal(
    costs: Costs,
    strategy: Strategy,
    allowance: jax.Array,
    rtol: jax.Array,
    finished: Callable,
    *known: Any,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Lowers ε whenever blur, and not the plan's marginals, is most of the bracket's width."""
    costs = costs.stored()
    stage, first = _stage_for(costs, strategy)
    progress, patience = (0.7, 2) if strategy.on_host else (0.97, 12)

    budget = 6 if len(costs.x.mass) * len(costs.y.mass) < _CACHED_PAIRS else 5

    def tighten(lower: Any, upper: Any, dual: Any, primal: Any) -> tuple[jax.Array, jax.Array]:
        return jnp.fmax(lower, dual - allowance), jnp.fmin(upper, primal + allowance)

    f = costs.transform(jnp.zeros_like(costs.y.mass), 1)
    g = costs.transform(f, 0)
    dual = _dual_value(costs, f, g)
    primal = costs.total(costs.x.mass * costs.times(costs.y.mass))[0]  # the independent coupling
    primal = primal * (1 + 2 * costs.sum_error + costs.relative_error) + costs.underflow
    least = 16 * costs.roundoff * primal  # an ε below this sees only the costs' rounding
    spread = jnp.maximum(primal - dual, least)

    def unfinished(state: _State) -> jax.Array:
        hopeful = (state.stalls < patience) & (state.stages < _MAX_STAGES)
        if strategy.on_host and _is_large(costs):
            # A stage narrows the bracket about threefold: hand over unless that will soon do.
            left = budget - state.stages
            hopeful &= (left > 2) | (state.upper - state.lower < rtol * state.upper * 3.0**left)
        return hopeful & jnp.isfinite(state.upper) & ~finished(state.lower, state.upper)

    def advance(state: _State) -> _State:
        g, flow = stage(costs, state.f, state.g, state.epsilon, spread)
        g = jnp.where(costs.y.mass > 0, g, 0)
        f = costs.transform(g, 1)
        feasible = costs.transform(f, 0)
        dual, primal = _dual_value(costs, f, feasible), _primal_value(costs, flow)
        lower, upper = tighten(state.lower, state.upper, dual, primal)

        parts = flow.spent, -flow.sent * f, -flow.received * feasible
        blur = sum(costs.total(part)[0] for part in parts)
        sharpen = (2 * blur > primal - dual) & (blur > 0.5 * rtol * upper)
        shrink = jnp.clip((0.4 * rtol * upper / blur) ** 0.8, *_SHRINK)
        epsilon = jnp.maximum(jnp.where(sharpen, shrink, 1) * state.epsilon, least)

        gained = upper - lower < progress * state.mark
        mark = jnp.where(gained, upper - lower, state.mark)
        stalls = jnp.where(gained, 0, state.stalls + (epsilon == state.epsilon))
        return _State(lower, upper, f, g, epsilon, state.stages + 1, mark, stalls)

    lower, upper = tighten(known[0], known[1], dual, primal)
    zero = jnp.zeros((), int)
    state = _State(lower, upper, f, g, first * spread, zero, primal - dual, zero)
    state = jax.lax.while_loop(unfinished, advance, state)
    return state.lower, state.upper, state.g


def _stage_for(costs: Costs, strategy: Strategy) -> tuple[Callable, float]:
    """The iteration, and its first ε over the costs' spread. With less, mass gets stranded."""
    if strategy.method == "sinkhorn" or costs.streamed:
        return ott_stage, 0.07
    if not _is_large(costs):
        return functools.partial(kernel_stage, regions=None), 0.05
    return functools.partial(kernel_stage, regions=regions_of(costs.y)), 0.03


def _is_large(costs: Costs) -> bool:
    n, m = len(costs.x.mass), len(costs.y.mass)
    return n * m >= _LARGE_PAIRS and min(n, m) >= 32


def _dual_value(costs: Costs, f: jax.Array, g: jax.Array) -> jax.Array:
    """A lower bound on W1, given that f + g <= cost up to the rounding of a c-transform."""
    a, b = costs.x.mass, costs.y.mass
    value, size = costs.total(a * f, a * jnp.abs(f)) + costs.total(b * g, b * jnp.abs(g))
    value = (value - costs.sum_error * size) * (1 - costs.relative_error) - costs.underflow
    return jnp.maximum(value, 0)


def _primal_value(costs: Costs, flow: Flow) -> jax.Array:
    """An upper bound on W1 from any flow (after Altschuler, Weed and Rigollet, 2017).

    What the flow leaves behind is coupled independently. Any mass that is then still out of
    place, rounding included, goes by way of the centre, which the triangle inequality allows.
    """
    sides = (costs.x, flow.sent), (costs.y, flow.received)
    left = [jnp.maximum(side.mass - moved, 0) for side, moved in sides]
    amounts = [costs.total(mass)[0] for mass in left]
    amount = jnp.maximum(jnp.maximum(*amounts), float_limits(costs.dtype).tiny)
    value = costs.total(flow.spent)[0] + costs.total(left[0] * costs.times(left[1] / amount))[0]
    for (side, moved), mass, share in zip(sides, left, reversed(amounts), strict=True):
        astray = jnp.abs(side.mass - moved - mass * (share / amount))
        astray += costs.sweep_error * jnp.maximum(side.mass, moved)
        value += costs.total(astray * side.reach)[0]
    return value * (1 + costs.sweep_error + costs.relative_error) + costs.underflow


def _allowance(costs: Costs, eps: float, same_weights: jax.Array) -> jax.Array:
    """How far W1 for the weights as written can be from W1 for the stored ones."""
    x, y = costs.x, costs.y

    def total(terms: jax.Array) -> jax.Array:
        return costs.total(terms)[0]

    def of(side: Marginal, reach: jax.Array) -> jax.Array:
        real = side.mass > 0
        log_weights = jnp.where(real, jnp.maximum(side.log_weights, -1e3), 0)
        heaviest = _sums.largest(side.log_weights, costs.axis_name)
        # Only equal weights are stored as equal throughout, and they are then exact.
        rounded = _sums.largest(real & (log_weights != heaviest), costs.axis_name)
        allowance = weight_allowance(side.mass, log_weights, reach, eps, total)
        return jnp.where(rounded, allowance + costs.underflow, 0)

    apart = of(x, x.reach) + of(y, y.reach)
    if len(x.mass) != len(y.mass):
        return apart
    moved = _differ(costs, (x.points, x.coordinates.positions), (y.points, y.coordinates.positions))
    alike = jnp.where(moved, jnp.minimum(of(x, _moves(costs)), apart), 0)
    return jnp.where(
        (same_weights > 0) & ~_differ(costs, x.log_weights, y.log_weights), alike, apart
    )


def _typical_reach(costs: Costs) -> jax.Array:
    """The geometric mean distance to the most central atom, which one outlier cannot inflate."""
    side = costs.x
    nearness = jnp.where(side.mass > 0, -side.reach, -jnp.inf)
    central = (nearness == _sums.largest(nearness, costs.axis_name)).astype(costs.dtype)
    centre = _sums.total(central[None] * side.points.T, costs.axis_name) / costs.total(central)
    distances = jnp.linalg.norm(side.points - centre[None], axis=1)
    mass = jnp.where(distances > 0, side.mass, 0)
    logs, weight = costs.total(mass * jnp.log(distances + costs.underflow), mass)
    return jnp.where(weight > 0, jnp.exp(logs / weight), 0)
