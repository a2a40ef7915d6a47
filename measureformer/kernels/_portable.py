"""A sweep in plain XLA, for any accelerator.

All heads go at once, and every loop has a fixed length. A branch, or a loop of unknown length,
would make the device wait for the host, so a tile that the mask hides is computed all the same.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from measureformer.kernels import _tiles
from measureformer.kernels._sweep import Named, Sweep, lengthen


@dataclasses.dataclass(frozen=True)
class _Unit:
    """One head's matrices and vectors, as plain arrays."""

    precision: str | None
    query_axis: int

    def pairs(self, row_matrix: Array, column_matrix: Array) -> Array:
        if self.query_axis == 0:
            return self._product("qd,kd->qk", row_matrix, column_matrix)
        # Every sweep must round a score alike, and the transposed product would not.
        return lax.optimization_barrier(self._product("qd,kd->qk", column_matrix, row_matrix)).T

    def mix(self, tile: Array, column_matrix: Array, onto: Array) -> Array:
        return onto + self._product("rc,cd->rd", tile.astype(column_matrix.dtype), column_matrix)

    def spread(self, vector: Array, like: Array, axis: int) -> Array:
        return lax.broadcast_in_dim(vector, like.shape, (axis,))

    def reduce(self, reduction: Callable, tile: Array) -> Array:
        return reduction(tile, axis=1)

    def at_edge(self, hide: Callable, scores: Any) -> Any:
        return hide(scores)

    def _product(self, formula: str, left: Array, right: Array) -> Array:
        # bfloat16 has no digits that a higher precision could keep.
        precision = "default" if left.dtype == jnp.bfloat16 else self.precision
        wide = jnp.promote_types(left.dtype, jnp.float32)
        return jnp.einsum(formula, left, right, precision=precision, preferred_element_type=wide)


def run(sweep: Sweep, rows: Named, columns: Named) -> Named:
    """The sums of a sweep."""
    (heads, m), n = rows["position"].shape, columns["position"].shape[1]
    # Every sweep cuts the same tiles, since a product's rounding may depend on its shape.
    tile_shape = functools.partial(_tiles.squarish, area=_tiles.MOST_SCORES // heads)
    height, width = tile_shape(m, n) if sweep.query_axis == 0 else tile_shape(n, m)[::-1]
    step = jax.vmap(functools.partial(sweep.step, sweep, _Unit(sweep.precision, sweep.query_axis)))

    def tiles(side: Named, size: int) -> Named:
        def cut(x: Array) -> Array:
            x = x.astype(sweep.dtype) if x.ndim == 3 else x
            return x.reshape(heads, x.shape[1] // size, size, *x.shape[2:]).swapaxes(0, 1)

        return jax.tree.map(cut, lengthen(side, size))

    def row_sums(row: Named) -> Named:
        # Taking after an input, the sums vary over the same axes inside a user's shard_map.
        like = functools.partial(jnp.full_like, rows["vector"])
        start = {
            name: like(sweep.start(name), shape=(heads, height, size)[: 2 + (size is not None)])
            for name, size in sweep.sums.items()
        }
        return lax.scan(lambda sums, column: (step(sums, row, column), None), start, streamed)[0]

    def join(x: Array) -> Array:
        return lax.collapse(x.swapaxes(0, 1), 1, 3)[:, :m]

    streamed = tiles(columns, width)
    return jax.tree.map(join, lax.map(row_sums, tiles(rows, height)))
