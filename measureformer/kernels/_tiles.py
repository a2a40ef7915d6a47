"""Tiles of the score matrix: how they are cut, scored and skipped.

A tile is [..., keys, queries]. With queries on the last axis, both of attention's products have a
long inner loop however small the head dimension is. The leading axes are empty, because heads go
one at a time, except under a score bias, which is computed for all heads at once.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from measureformer import _base
from measureformer.kernels._operation import varying_alike
from measureformer.kernels._problem import Mask, Problem, ScoreBias, broadcast_bias, order, prepare
from measureformer.kernels._scores import Score, differentiable_sum

# In an accelerator's tile, over all heads. A small one does not repay its kernels' launches.
_FEWEST_SCORES, MOST_SCORES = 2**20, 2**25
_SHORTEST_SIDE = 128  # of a tile that still fills a matrix unit


class Queries(NamedTuple):
    """Queries, along the first axis. As a tangent, it has None for what does not move."""

    vectors: Any  # scaled
    positions: Any
    given: Any  # as the score bias expects them, or None


class Keys(NamedTuple):
    """Keys, along the first axis. As a tangent, it has None for what does not move."""

    vectors: Any  # centred
    positions: Any
    given: Any
    log_weights: Any
    values: Any


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Tiling:
    """All that is static."""

    mask: Mask
    rows: int  # the most queries in a tile
    columns: int  # and the most keys
    bias: Any = None  # traced for one tile
    branches: bool = True  # to save work; otherwise every tile is visited in the same way


def choose_tiling(
    problem: Problem, score_bias: ScoreBias | None, m: int, n: int, *, branches: bool = True
) -> tuple[Tiling, Sequence[Any]]:
    """Tiles for m queries and n keys, and the arrays that the bias closes over."""
    heads = 1 if score_bias is None else problem.q.shape[1]
    if branches:
        rows, columns = tile_shape(m, n, heads, bool(problem.mask))
    else:
        # A batch is not known yet. Tiles the size of one member's input stay in proportion to it.
        numbers = problem.q.size + problem.k.size + problem.v.size
        rows, columns = squarish(m, n, min(max(numbers, _FEWEST_SCORES), MOST_SCORES) // heads)
    if score_bias is None:
        return Tiling(problem.mask, rows, columns, None, branches), []
    closed = jax.make_jaxpr(score_bias)(*_like_one_tile.eval_shape(problem, rows, columns))
    return Tiling(problem.mask, rows, columns, closed.jaxpr, branches), closed.consts


@functools.partial(jax.jit, static_argnums=(1, 2))
def _like_one_tile(problem: Problem, rows: int, columns: int) -> Sequence[Array]:
    p = prepare(problem)
    tiles = [(p.q, rows), (p.k, columns), (p.q_positions, rows), (p.k_positions, columns)]
    return varying_alike([jnp.zeros_like(x, shape=(size, *x.shape[1:])) for x, size in tiles])


def tile_shape(m: int, n: int, heads: int, masked: bool) -> tuple[int, int]:
    """Queries and keys per tile: up to 2 MiB of scores on a CPU, and 128 MiB on an accelerator."""
    side = 512 if _base.platform() == "cpu" else 4096
    # Smaller tiles waste less along the edge of a mask, which matters most when they are few.
    columns = side if masked and n < 24 * side else 2 * side
    area = side * columns // min(heads, 8)
    rows = even_share(m, area // min(n, columns))
    return rows, even_share(n, area // rows)


def squarish(m: int, n: int, area: int) -> tuple[int, int]:
    """Queries and keys per tile on an accelerator: about as many of each, unless one is short."""
    area = max(area, _SHORTEST_SIDE**2)
    side = 2 ** ((area.bit_length() - 1) // 2)
    rows = even_share(m, area // min(n, side))
    return rows, even_share(n, area // rows)


def even_share(length: int, most: int) -> int:
    """The size of the fewest equal tiles that cover `length`, rounded up to suit vector units."""
    if length <= most:
        return length
    share = -(-length // -(-length // most))
    return min(most, share + -share % 16)


def cut(tree: Any, size: int, fill: float | None = None) -> Any:
    """Split the first axis into tiles. The last is completed with `fill`, or with its last row."""

    def cut_one(x: Array) -> Array:
        missing = -len(x) % size
        if missing:
            last = x[-1:] if fill is None else jnp.full((), fill, x.dtype)
            x = jnp.concatenate([x, jnp.broadcast_to(last, (missing, *x.shape[1:]))])
        return x.reshape(len(x) // size, size, *x.shape[1:])

    return jax.tree.map(cut_one, tree)


def cut_keys(keys: Keys, size: int) -> Keys:
    """Split keys into tiles, completed with keys of no mass."""
    return cut(keys, size)._replace(log_weights=cut(keys.log_weights, size, -jnp.inf))


def scores(tiling: Tiling, queries: Queries, keys: Keys, constants: Any) -> Score:
    """One tile's scores, with log-weights, bias and mask."""
    products = _products(queries, keys)
    log_weights = jnp.broadcast_to(per_key(keys.log_weights), products.shape)
    added = None if tiling.bias is None else bias(tiling, queries, keys, constants)
    tile = differentiable_sum(products, log_weights, added)
    return tile.where(_seen(tiling, queries, keys, products)) if tiling.mask else tile


def rounded_scores(tiling: Tiling, queries: Queries, keys: Keys, constants: Any) -> Array:
    """One tile's scores as single floats, which is quicker, and enough where they are small."""
    if tiling.bias is not None:
        return scores(tiling, queries, keys, constants).high
    tile = _products(queries, keys) + per_key(keys.log_weights)
    return jnp.where(_seen(tiling, queries, keys, tile), tile, -jnp.inf) if tiling.mask else tile


def _products(queries: Queries, keys: Keys) -> Array:
    return jnp.einsum("n...d,m...d->...nm", keys.vectors, queries.vectors)


def _seen(tiling: Tiling, queries: Queries, keys: Keys, like: Array) -> Array:
    seen = tiling.mask.sees(order(queries.positions)[None, :], order(keys.positions)[:, None])
    return jnp.broadcast_to(seen, like.shape)


def per_key(x: Array) -> Array:
    """[keys, ...] as a tile's column."""
    return jnp.moveaxis(x, 0, -1)[..., :, None]


def per_query(x: Array) -> Array:
    """[queries, ...] as a tile's row."""
    return jnp.moveaxis(x, 0, -1)[..., None, :]


def bias(tiling: Tiling, queries: Queries, keys: Keys, constants: Any) -> Array:
    """The score bias of one tile."""
    arguments = varying_alike([queries.given, keys.given, queries.positions, keys.positions])
    (tile,) = jax.core.eval_jaxpr(tiling.bias, constants, *arguments)
    return broadcast_bias(tile, queries.given, keys.given).swapaxes(1, 2)


def visible(tiling: Tiling, queries: Queries, tiles: Keys) -> Array:
    """For each tile of keys, whether the ranges of positions let these queries see any of it."""
    if not tiling.mask:
        return jnp.ones(len(tiles.positions), bool)
    q, k = order(queries.positions), jax.vmap(order)(tiles.positions)
    return in_any_of_batch(tiling.mask.sees_any(q.min(), q.max(), k.min(axis=1), k.max(axis=1)))


def partly_hidden(tiling: Tiling, queries: Queries, tiles: Keys) -> Array:
    """For each tile of keys, whether the mask may hide some of it from some of these queries."""
    q, k = order(queries.positions), jax.vmap(order)(tiles.positions)
    return in_any_of_batch(~tiling.mask.sees_all(q.min(), q.max(), k.min(axis=1), k.max(axis=1)))


def span(seen: Array) -> tuple[Array, Array]:
    """Along the last axis, the index of the first true entry, and that of the last plus one."""
    index = jnp.broadcast_to(jnp.arange(seen.shape[-1], dtype=jnp.int32), seen.shape)
    stop = jnp.where(seen, index + 1, 0).max(axis=-1)
    return jnp.minimum(jnp.where(seen, index, seen.shape[-1]).min(axis=-1), stop), stop


# A cond whose predicate is batched runs both branches, and cannot be transposed. Visiting or
# masking a tile needlessly is harmless, so a whole batch does what any of its members needs.
@jax.custom_batching.custom_vmap
def in_any_of_batch(flags: Array) -> Array:
    """The flags; under `vmap`, whether each is set for any member of the batch."""
    return flags


in_any_of_batch.def_vmap(lambda _size, _axes, flags: (in_any_of_batch(flags.any(axis=0)), False))


def with_ones(x: Array) -> Array:
    """Append a coordinate of ones, so that a product with x also gives a plain sum."""
    return jnp.concatenate([x, jnp.ones_like(x[..., :1])], axis=-1)
