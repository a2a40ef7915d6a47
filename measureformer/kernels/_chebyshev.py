"""The Chebyshev backend: near-linear time for head dimensions up to 3.

A head's output is a smooth function of the query alone. It is computed exactly on a grid over the
box that holds the queries, and interpolated. Grids are tried from coarse to fine until one passes
its error estimate; if none does, or none would save time, the head runs on tiles.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer.kernels import _grid
from measureformer.kernels._operation import Operation
from measureformer.kernels._problem import (
    Problem,
    centred_keys,
    pose,
    prepare,
    relative,
    rescaling_values,
)
from measureformer.kernels._tiled import tiled

# Nodes per axis, by head dimension.
_SIZES = {1: (64, 256, 1024), 2: (32, 64, 128, 256), 3: (24, 40, 64, 96)}
# At each end of each axis this many queries are computed exactly, and do not stretch the box.
_OUTLIERS = 16


def chebyshev(problem: Problem) -> Array:
    """Attention by interpolation where that is accurate, and by tiles elsewhere."""
    if problem.mask:
        raise ValueError(
            'backend="chebyshev" needs every query to see the same keys, so it takes neither '
            'causal nor window. Use backend="tiled".'
        )
    if problem.q.shape[2] not in _SIZES:
        raise ValueError(
            f'backend="chebyshev" takes head dimensions 1 to 3, got {problem.q.shape[2]}. '
            'Use backend="tiled".'
        )
    return _chebyshev(problem)


@jax.jit
@rescaling_values
def _chebyshev(problem: Problem) -> Array:
    p = prepare(problem)
    (m, heads, d), (_, groups, e) = p.q.shape, p.v.shape
    # The query heads of one group share a grid.
    q = (p.scale * p.q).reshape(m, groups, -1, d).swapaxes(0, 1).reshape(groups, -1, d)
    arrays = q, centred_keys(p).swapaxes(0, 1), p.v.swapaxes(0, 1), p.log_weights

    def head(arrays: tuple[Array, ...]) -> Array:
        (choice,) = Operation(choose_grid)(*lax.stop_gradient(arrays))
        return Operation(_run_choice)(choice, *arrays)[0]

    out = lax.map(head, arrays).reshape(groups, m, -1, e)
    return out.swapaxes(0, 1).reshape(m, heads, e).astype(problem.dtype)


def grid_sizes(q: Array, v: Array) -> list[int]:
    """The grids that take at most half the arithmetic of tiles, where an exp costs about 20."""
    (m, d), (n, e) = q.shape, v.shape
    saved = (m - 4 * d * _OUTLIERS) * n * (d + e + 20)
    costs = {size: (m + 2 * n) * (size**d * (e + 1) + 20 * d * size) for size in _SIZES[d]}
    return [size for size, cost in costs.items() if 2 * cost <= saved]


def choose_grid(q: Array, k: Array, v: Array, log_weights: Array) -> list[Array]:
    """The index in `grid_sizes` of the first grid that is fine enough, or their number."""
    choice, sizes = jnp.int32(0), grid_sizes(q, v)
    if sizes:
        choice += len(sizes) * _grid.too_faint(q, k)
        _, _, k, log_weights = _to_unit_box(q, k, log_weights)
    for index, size in enumerate(sizes):
        resolves = functools.partial(_grid.resolves, size, k, v, log_weights)
        choice += ~lax.cond(choice == index, resolves, lambda: True)
    return [choice]


def _run_choice(choice: Array, q: Array, k: Array, v: Array, log_weights: Array) -> list[Array]:
    sizes = grid_sizes(q, v)
    if not sizes:
        return [_exact(q, k, v, log_weights)]

    def interpolated() -> Array:
        outliers, x, unit_k, unit_log_weights = _to_unit_box(q, k, log_weights)
        typical = _grid.typical_value(v, unit_log_weights)

        def on_grid(size: int) -> Array:
            grid, _, _ = _grid.evaluate(size, unit_k, v - typical, unit_log_weights)
            return _grid.interpolate(grid, x)

        out = typical + lax.switch(choice, [functools.partial(on_grid, size) for size in sizes])
        return out.at[outliers].set(_exact(q[outliers], k, v, log_weights))

    return [lax.cond(choice < len(sizes), interpolated, lambda: _exact(q, k, v, log_weights))]


def _exact(q: Array, k: Array, v: Array, log_weights: Array) -> Array:
    return tiled(pose(q[:, None], k[:, None], v[:, None], log_weights, scale=1.0))[:, 0]


def _to_unit_box(q: Array, k: Array, log_weights: Array) -> tuple[Array, Array, Array, Array]:
    """The outliers' rows, and the same attention with all other queries in [-1, 1]^d."""
    fixed_q, fixed_k = lax.stop_gradient((q, k))
    top = lax.top_k(jnp.concatenate([fixed_q.T, -fixed_q.T]), _OUTLIERS)
    # Once XLA merges the slice below into top_k, it sorts all the queries.
    extremes, outliers = lax.optimization_barrier(top)
    high, minus_low = jnp.split(extremes[None, :, -1], 2, axis=1)
    centre = (high - minus_low) / 2
    # Derivatives in q need some width, even if all the queries coincide.
    spread = jnp.ptp(fixed_k, axis=0, keepdims=True)
    # At the very edge of the box, a slope would magnify rounding by the square of the grid's size.
    radius = jnp.maximum(1.01 * (high + minus_low) / 2, 1 / jnp.where(spread > 0, spread, 1))
    x = jnp.where((q <= high) & (-q <= minus_low), (q - centre) / radius, 0)
    return outliers.ravel(), x, k * radius, relative(log_weights) + (k * centre).sum(axis=1)
