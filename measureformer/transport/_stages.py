"""A stage of Sinkhorn iterations at one ε: by ott-jax, or by faster loops of our own.

All follow one schedule of over-relaxation (Thibault, Chizat, Dossal and Papadakis, 2017). The
factor is near 2 at first, for the slow modes, and then falls to 1, which damps the fast ones.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from measureformer._base import float_limits
from measureformer.transport._costs import Costs, Marginal, Tile
from measureformer.transport._sums import staged_sum

_STEP_RANGE = 1e-3, 3.0  # over-relaxing a change of scaling beyond these can diverge

_FAST_STEPS, _DAMPING_STEPS = 24, 8
_BANDS = 16
_REGIONS = 16
_NEWTON_STEPS = 8
_STEP_LIMIT = 3.0  # in the logarithm of a region's scaling


class Flow(NamedTuple):
    """What a non-negative matrix moves, and at what cost. It need not be a coupling."""

    sent: jax.Array  # [n]
    received: jax.Array  # [m]
    spent: jax.Array  # [n] or [m]: sums to an upper bound on the cost


def kernel_stage(
    costs: Costs,
    f: jax.Array,
    g: jax.Array,
    epsilon: jax.Array,
    spread: jax.Array,
    regions: jax.Array | None,
) -> tuple[jax.Array, Flow]:
    """Improves `g`, given its c-transform `f`, by matrix-vector products with a stored kernel."""
    a, b = costs.x.mass, costs.y.mass
    tile = costs.whole()
    kernel = _kernel(tile, f[:, None], jnp.where(b > 0, g, -jnp.inf)[None], epsilon)

    def fit(u: jax.Array, v: jax.Array, factor: Any) -> tuple[jax.Array, jax.Array]:
        u = _relax(u, _inverse(_product(kernel, b * v)), factor)
        return u, _column_sums(a * u, kernel)

    u, v = jnp.ones_like(a), jnp.ones_like(b)
    if regions is not None:
        v = jax.lax.fori_loop(0, 2, lambda _, v: _inverse(fit(u, v, 1.0)[1]), v)
        v = _balance(kernel, a, b, v, regions)
    u, v, fitted = _scale(fit, u, v, epsilon / spread)
    rows, columns = a * u, b * jnp.minimum(v, fitted)  # no atom receives more than it holds
    flow = Flow(
        sent=rows * staged_sum(kernel, columns[None], axis=1),
        received=columns * staged_sum(kernel, rows[:, None], axis=0),
        spent=columns * staged_sum(kernel, tile.high, rows[:, None], axis=0),
    )
    return g + epsilon * jnp.log(fitted), flow


def ott_stage(
    costs: Costs, f: jax.Array, g: jax.Array, epsilon: jax.Array, spread: jax.Array
) -> tuple[jax.Array, Flow]:
    """The same by ott-jax in the log domain, on costs of any layout."""
    f, g = ott_iterations(costs, g, epsilon, spread)
    fitted = -costs.log_sum_exp(f + epsilon * jnp.log(costs.x.mass), epsilon, 0)
    return fitted, _flow(costs, f, jnp.minimum(g, fitted), epsilon)


def ott_iterations(
    costs: Costs, g: jax.Array, epsilon: jax.Array, spread: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Potentials of the plan a·b·exp((f + g - cost) / ε), whose rows are right; 0 at padding."""
    from measureformer.transport import _ott

    def step(potentials: Any, factor: jax.Array) -> Any:
        f, g = potentials
        return _ott.step(costs, f, g, epsilon, factor, _STEP_RANGE)

    f = -costs.log_sum_exp(g + epsilon * jnp.log(costs.y.mass), epsilon, 1)
    return _iterate(step, (f, g), epsilon / spread)


def regions_of(side: Marginal) -> jax.Array:
    """[m, k] indicators of the regions around atoms that are each farthest from those before."""

    def add(region: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        labels, nearest = state
        landmark = side.points[jnp.argmax(nearest)]
        squares = jnp.square(side.points - landmark[None]).sum(1)
        return jnp.where(squares < nearest, region, labels), jnp.minimum(squares, nearest)

    start = jnp.zeros(len(side.mass), int), jnp.full_like(side.mass, jnp.inf)
    labels, _ = jax.lax.fori_loop(0, _REGIONS, add, start)
    return jax.nn.one_hot(labels, _REGIONS, dtype=side.mass.dtype)


def _balance(
    kernel: jax.Array, a: jax.Array, b: jax.Array, v: jax.Array, regions: jax.Array
) -> jax.Array:
    """Rescales `v` region by region, so that each receives its mass once the rows are fitted.

    Between clusters, or to an outlier, little mass moves, and so the potentials there creep by a
    sliver of ε in each iteration. Newton's method on one offset per region gets there at once.
    """
    with jax.default_matmul_precision("highest"):
        shares = kernel @ ((b * v)[:, None] * regions)
        wanted = b @ regions

        def newton(_: jax.Array, offsets: jax.Array) -> jax.Array:
            split = shares * jnp.exp(offsets)[None]
            split /= jnp.maximum(split.sum(1, keepdims=True), float_limits(a.dtype).tiny)
            lack = wanted - a @ split
            links = ((a[:, None] * split).T @ split) * (1 - jnp.eye(_REGIONS, dtype=a.dtype))
            # Damping by the residual bounds the step of a region that is all but cut off.
            damping = jnp.abs(lack) / _STEP_LIMIT + 1e-6 * wanted + 1e-20
            return offsets + jnp.linalg.solve(jnp.diag(links.sum(1) + damping) - links, lack)

        offsets = jax.lax.fori_loop(0, _NEWTON_STEPS, newton, jnp.zeros_like(wanted))
        return v * (regions @ jnp.exp(jnp.nan_to_num(offsets, posinf=0, neginf=0)))


def _iterate(step: Callable, state: Any, sharpness: jax.Array) -> Any:
    """Runs `step(state, factor)` through the schedule; `sharpness` is ε over the costs' spread."""
    excess = jnp.clip(2 / (1 + 0.8 * jnp.sqrt(sharpness)) - 1, 0, 0.92)
    steps = _DAMPING_STEPS + jnp.minimum(2 / (1 - excess), _FAST_STEPS).astype(int)

    def advance(count: jax.Array, state: Any) -> Any:
        left = (steps - 1 - count).astype(excess.dtype)
        return step(state, 1 + excess * jnp.minimum(left / _DAMPING_STEPS, 1))

    return jax.lax.fori_loop(0, steps, advance, state)


def _scale(fit: Callable, u: jax.Array, v: jax.Array, sharpness: jax.Array) -> Any:
    """Row and column scalings whose rows are right, and those that would make the columns right.

    `fit(u, v, factor)` returns new row scalings, and what the rows then supply to each column.
    """

    def step(state: Any, factor: jax.Array) -> Any:
        u, v, fitted, started = state
        factor = jnp.where(started, factor, 1)  # the first `u` is no iterate to relax from
        v = _relax(v, fitted, factor)
        u, supply = fit(u, v, factor)
        return u, v, _inverse(supply), True

    return _iterate(step, (u, v, v, False), sharpness)[:3]


def _flow(costs: Costs, f: jax.Array, g: jax.Array, epsilon: jax.Array) -> Flow:
    """Measures the plan a·b·exp((f + g - cost) / ε)."""

    def visit(tile: Tile, f: jax.Array, g: jax.Array) -> Any:
        plan = jnp.exp((f - (tile.low - g)) * (1 / epsilon))
        plan = jax.lax.optimization_barrier(plan)  # all three sums must see one matrix
        by_row = staged_sum(plan, axis=1), staged_sum(plan, tile.high, axis=1)
        return by_row, staged_sum(plan, axis=0)

    log_a, log_b = (epsilon * jnp.log(side.mass) for side in (costs.x, costs.y))
    (sent, spent), received = costs.sweep(visit, f + log_a, g + log_b)
    return Flow(sent, received, spent)


def _kernel(tile: Tile, f: jax.Array, g: jax.Array, epsilon: jax.Array) -> jax.Array:
    """With the potentials absorbed, each row peaks at 1, so nothing overflows or is lost."""
    return jnp.exp(jnp.minimum(f - (tile.low - g), 0) * (1 / epsilon))


def _product(left: jax.Array, right: jax.Array) -> jax.Array:
    return jnp.matmul(left, right, precision="highest")


def _column_sums(weights: jax.Array, kernel: jax.Array) -> jax.Array:
    """`weights @ kernel`, which XLA's CPU backend runs faster as a batch of bands of rows."""
    if len(weights) % _BANDS or len(weights) < 32 * _BANDS:
        return _product(weights, kernel)
    bands = weights.reshape(_BANDS, -1), kernel.reshape(_BANDS, -1, kernel.shape[1])
    return jnp.einsum("bk,bkm->bm", *bands, precision="highest").sum(0)


def _inverse(sums: jax.Array) -> jax.Array:
    return 1 / jnp.maximum(sums, float(float_limits(sums.dtype).tiny) ** 0.75)


def _relax(old: jax.Array, new: jax.Array, factor: Any) -> jax.Array:
    return new * jnp.exp((factor - 1) * jnp.log(jnp.clip(new / old, *_STEP_RANGE)))
