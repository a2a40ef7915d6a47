"""The debiased Sinkhorn divergence, as a loss."""

from typing import Any, Literal, NamedTuple, overload

import jax
import jax.numpy as jnp

from measureformer._base import is_concrete, keeps_float64, require_positive
from measureformer.core import Measure
from measureformer.transport import _sums
from measureformer.transport._costs import Costs, Tile, with_costs
from measureformer.transport._measures import BAD_POINT, cast, checked, working_dtype
from measureformer.transport._stages import ott_iterations

_EPSILON_SCALE = 0.05  # ott-jax's default, of the costs' standard deviation
_MAX_STAGES, _MAX_SYMMETRIC_STEPS = 64, 200
_MARGINAL_TOLERANCE = 1e-6  # where to stop, unless rounding stops it sooner
_CONVERGED = 1e-2  # misplaced mass times its distance, over ε


class _Term(NamedTuple):
    """OT between two measures, and its derivatives. Pairs hold the source's, then the target's."""

    value: jax.Array
    entropy: jax.Array  # KL(plan | a ⊗ b), the derivative in ε
    potentials: tuple[jax.Array, jax.Array]
    forces: tuple[jax.Array, jax.Array]


@overload
def sinkhorn(
    mu: Measure, nu: Measure, *, epsilon: Any = ..., with_converged: Literal[False] = ...
) -> jax.Array: ...
@overload
def sinkhorn(
    mu: Measure, nu: Measure, *, epsilon: Any = ..., with_converged: Literal[True]
) -> tuple[jax.Array, jax.Array]: ...
@keeps_float64
def sinkhorn(mu: Measure, nu: Measure, *, epsilon: Any = None, with_converged: bool = False) -> Any:
    """Return the Sinkhorn divergence with Euclidean cost, by ott-jax: a loss, and not a distance.

    S = OT(μ, ν) - OT(μ, μ)/2 - OT(ν, ν)/2, where OT is the least ⟨P, |x - y|⟩ + ε KL(P | μ ⊗ ν)
    over couplings P (Feydy et al., 2019). It is an estimate that tends to W1 as ε falls, and it
    understates moves smaller than ε, so for a bound or a ratio use `w1`. Positions are ignored.

    First derivatives, forward and reverse, hold the optimal plans fixed. They are finite at
    coincident points, 0 at padding, and need no [n, m, d] array. Second derivatives raise.

    Args:
        mu: A measure.
        nu: Another, in the same dimension.
        epsilon: The blur ε, a distance. By default 0.05 times the standard deviation of |x - y|
            under μ ⊗ ν, which derivatives treat as a constant.
        with_converged: Also return whether the iterations converged, as `has_aux=True` expects:
            whether the mass still out of place, times its distance, is under ε / 100 or rounding.

    Examples:
        >>> import measureformer as mf
        >>> print(sinkhorn(mf.Measure([[0, 0]]), mf.Measure([[3, 4]])).round(3))
        5.0
    """
    mu, nu = checked(mu, nu, 0.0)
    dtype = working_dtype(mu, nu)
    if epsilon is not None:
        require_positive(epsilon=epsilon)
        epsilon = jnp.asarray(epsilon, dtype)
    value, converged = _compiled(cast(mu, dtype), cast(nu, dtype), epsilon)
    if is_concrete(value) and jnp.isnan(value):
        raise ValueError(BAD_POINT)
    return (value, converged) if with_converged else value


@jax.custom_jvp
def _divergence(x: Measure, y: Measure, epsilon: Any) -> Any:
    (value, converged, _), _ = _solve(x, y, epsilon)  # XLA drops the derivatives
    return value, converged


@_divergence.defjvp
def _divergence_jvp(primals: Any, tangents: Any) -> Any:
    (value, converged, entropy), gradients = _solve(*primals)
    rate = 0 if primals[2] is None else entropy * tangents[2]
    for (in_points, in_log_weights), change in zip(gradients, tangents[:2], strict=True):
        rate += jnp.sum(in_points * change.points) + jnp.sum(in_log_weights * change.log_weights)
    return (value, converged), (rate, jnp.zeros((), jax.dtypes.float0))


_compiled = jax.jit(_divergence)


@jax.custom_jvp
def _solve(x: Measure, y: Measure, epsilon: Any) -> Any:
    """(value, converged, derivative in ε), and each side's gradient in points and log-weights."""

    def solve(costs: Costs) -> Any:
        across = costs.stored()
        mean, deviation = _moments(across)
        if epsilon is None:
            blur = _EPSILON_SCALE * jnp.maximum(deviation, mean / 100)
        else:
            blur = jnp.where(epsilon > 0, epsilon / costs.unit, jnp.nan)
        blur = jnp.maximum(blur, 16 * costs.roundoff * mean + costs.underflow)

        own = [_self_term(costs.between(side, side).stored(), blur) for side in (costs.x, costs.y)]
        term, converged = _cross_term(across, blur, mean, own[1].potentials[0])
        value = term.value - (own[0].value + own[1].value) / 2
        entropy = term.entropy - (own[0].entropy + own[1].entropy) / 2
        gradients = []
        for k, side in enumerate((costs.x, costs.y)):
            potential = term.potentials[k] - own[k].potentials[0]
            potential -= costs.total(side.mass * potential)
            gradients.append(
                (term.forces[k] - own[k].forces[0], costs.unit * side.mass * potential)
            )
        return (costs.unit * jnp.maximum(value, 0), converged, entropy), tuple(gradients)

    return with_costs(solve, x, y, jnp.zeros((), x.points.dtype), subtract=True)


@_solve.defjvp
def _refuse_second_derivatives(*_: Any) -> Any:
    raise TypeError("mf.sinkhorn has first derivatives only; take differences of its gradient.")


def _moments(costs: Costs) -> tuple[jax.Array, jax.Array]:
    """The mean and the standard deviation of the cost under the product of the measures."""

    def expect(function: Any) -> jax.Array:
        def visit(tile: Tile, _: None, mass: jax.Array) -> tuple[jax.Array, None]:
            return (mass * function(tile.low)).sum(1), None

        return costs.total(costs.x.mass * costs.sweep(visit, None, costs.y.mass)[0])[0]

    mean = expect(lambda cost: cost)
    return mean, jnp.sqrt(expect(lambda cost: jnp.square(cost - mean)))


def _self_term(costs: Costs, epsilon: jax.Array) -> _Term:
    """OT(μ, μ), whose averaged symmetric iteration needs no annealing."""
    from measureformer.transport import _ott

    def unfinished(state: Any) -> jax.Array:
        f, change, steps = state
        noise = 4 * costs.roundoff * (epsilon + _sums.largest(jnp.abs(f), costs.axis_name))
        return (change > _MARGINAL_TOLERANCE * epsilon + noise) & (steps < _MAX_SYMMETRIC_STEPS)

    def advance(state: Any) -> Any:
        f, _, steps = state
        step = (_ott.step(costs, f, f, epsilon, parallel=True)[0] - f) / 2
        return f + step, _sums.largest(jnp.abs(step), costs.axis_name), steps + 1

    start = jnp.zeros_like(costs.x.mass), jnp.full((), jnp.inf, costs.dtype), 0
    return _term(costs, jax.lax.while_loop(unfinished, advance, start)[0], epsilon)


def _cross_term(
    costs: Costs, epsilon: jax.Array, mean: jax.Array, guess: jax.Array
) -> tuple[_Term, jax.Array]:
    """OT(μ, ν) and whether it converged. `guess` is the potential that would be right if μ = ν."""
    b, reach = costs.y.mass, costs.y.reach
    radius = costs.total(b * reach)[0]
    noise = 4 * costs.roundoff * (4 + mean / epsilon)
    goal = radius * jnp.clip(noise, _MARGINAL_TOLERANCE, 1e-4)

    def misplaced(f: jax.Array, g: jax.Array, blur: jax.Array) -> jax.Array:
        fitted = -costs.log_sum_exp(f + blur * jnp.log(costs.x.mass), blur, 0)
        error = jnp.abs(jnp.expm1(jnp.minimum((g - fitted) / blur, 40)))
        return costs.total(b * error * reach)[0]

    def unfinished(state: Any) -> jax.Array:
        _, _, error, stages = state
        return (error > goal) & (stages < _MAX_STAGES)

    def advance(state: Any) -> Any:
        g, blur, _, stages = state
        f, g = ott_iterations(costs, g, blur, spread)
        error = misplaced(f, g, blur)
        patient = (error > blur / 8) & (stages % 4 < 3)  # sharpening too soon strands mass
        sharper = jnp.where(patient, blur, jnp.maximum(0.3 * blur, epsilon))
        return g, sharper, jnp.where(blur > epsilon, jnp.inf, error), stages + 1

    spread = jnp.maximum(mean, epsilon)
    error = misplaced(_soft_transform(costs, guess, epsilon), guess, epsilon)
    first = jnp.where(error <= epsilon / 8, epsilon, jnp.maximum(0.1 * spread, epsilon))
    g, _, error, _ = jax.lax.while_loop(unfinished, advance, (guess, first, error, 0))
    return _term(costs, g, epsilon), error <= jnp.maximum(goal, _CONVERGED * epsilon)


def _soft_transform(costs: Costs, g: jax.Array, epsilon: jax.Array) -> jax.Array:
    return -costs.log_sum_exp(g + epsilon * jnp.log(costs.y.mass), epsilon, 1)


def _term(costs: Costs, g: jax.Array, epsilon: jax.Array) -> _Term:
    """The dual value at `g`, and the derivatives that the envelope theorem gives there."""
    x, y = costs.x, costs.y
    f = _soft_transform(costs, g, epsilon)
    value = costs.total(x.mass * f)[0] + costs.total(y.mass * g)[0]

    def visit(tile: Tile, row: Any, column: Any) -> Any:
        (shifted_f, u), (shifted_g, v) = row, column
        plan = jnp.exp(jnp.minimum(shifted_f + (shifted_g - tile.low), 0) / epsilon)
        tension = plan / jnp.where(tile.low > 0, tile.low, jnp.inf)  # 0 from a coincident pair

        def pull(coordinates: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            force = tension * (coordinates[0][:, None] - coordinates[1][None])
            return force.sum(1), -force.sum(0)

        on_rows, on_columns = jax.lax.map(pull, (u[:, 0].T, v[0].T))
        return (on_rows.T, (plan * tile.low).sum(1)), on_columns.T

    rows = f + epsilon * jnp.log(x.mass), x.points
    columns = g + epsilon * jnp.log(y.mass), y.points
    (on_x, spent), on_y = costs.sweep(visit, rows, columns)
    return _Term(value, (value - costs.total(spent)[0]) / epsilon, (f, g), (on_x, on_y))
