"""Attention with tokens spread over one axis of a device mesh.

Each of P devices keeps its share of the queries. In each of P rounds, every device contributes one
P-th of its keys to a block that all of them attend to. That moves as much data as a ring does, but
no block is carried from round to round, so reverse mode stores none: memory per device is
O((m + n) / P) for values and derivatives alike.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import Mesh, PartitionSpec
from jax.typing import ArrayLike

from measureformer.kernels import _tiled, _tiles
from measureformer.kernels._problem import Problem, ScoreBias, pose, rescaling_values
from measureformer.kernels._scores import Score, Total, finite_shift, higher
from measureformer.kernels._tiles import Keys, Queries, Tiling


def attend_sharded(
    mesh: Mesh,
    axis: str,
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    score_bias: ScoreBias | None = None,
    backend: str = "auto",
    **options: Any,
) -> Array:
    """`attend` over the devices along `axis`, for any numbers of queries and keys."""
    if backend not in ("auto", "dense", "tiled"):
        raise ValueError(
            f"Sharded measures run on tiles, and backend={backend!r} works on one device. "
            'Use backend="auto", or leave the measure unsharded.'
        )
    problem = pose(q, k, v, log_weights, **options)
    if problem.is_empty:
        return jnp.zeros(problem.shape, problem.dtype)
    devices = mesh.shape[axis]
    block = devices * _share(_share(len(problem.k), devices), devices)
    tiling, constants = _tiles.choose_tiling(
        problem, score_bias, _share(len(problem.q), devices), block
    )
    return _sharded(problem, mesh, axis, tiling, constants)


def _share(length: int, devices: int) -> int:
    return -(-length // devices)


@functools.partial(jax.jit, static_argnums=(1, 2))
@rescaling_values
def _sharded(problem: Problem, mesh: Mesh, axis: str, tiling: Tiling, constants: Any) -> Array:
    devices, m = mesh.shape[axis], len(problem.q)
    queries, keys = _tiled.sides(problem, biased=tiling.bias is not None)
    whole = _tiles.cut(queries, devices), _tiles.cut_keys(keys, devices)
    queries, keys = jax.tree.map(lambda x: lax.collapse(x, 0, 2), whole)
    local = functools.partial(_tiled.over_heads, functools.partial(_softmax, axis), tiling)
    split = PartitionSpec(axis)
    out = jax.shard_map(
        local, mesh=mesh, in_specs=(split, split, PartitionSpec()), out_specs=split, check_vma=False
    )(queries, keys, constants)
    return out[:m].astype(problem.dtype)


def _gather(axis: str, piece: Keys) -> Keys:
    return lax.all_gather(piece, axis, tiled=True)


def _forward(
    axis: str, tiling: Tiling, queries: Queries, keys: Keys, constants: Any
) -> tuple[Array, Total]:
    def add_round(state: tuple[Array, Total], piece: Keys) -> tuple[tuple[Array, Total], None]:
        return _merge(state, _tiled.forward(tiling, queries, _gather(axis, piece), constants)), None

    out = jnp.zeros((len(queries.vectors), *keys.values.shape[1:]), keys.values.dtype)
    zero = out[..., 0]
    pieces = _tiles.cut_keys(keys, _share(len(keys.vectors), lax.axis_size(axis)))
    return lax.scan(add_round, (out, Total(Score(zero - jnp.inf, zero), zero)), pieces)[0]


def _merge(*parts: tuple[Array, Total]) -> tuple[Array, Total]:
    """Attention over two sets of keys, from attention over each."""
    top = higher(*(total.top for _, total in parts))
    logs = [total.top.below(top) + total.log_rest for _, total in parts]
    log_rest = finite_shift(jnp.logaddexp(*logs))
    first, second = (
        jnp.exp(log - log_rest)[..., None] * out for log, (out, _) in zip(logs, parts, strict=True)
    )
    return first + second, Total(top, log_rest)


def _softmax_jvp(axis: str, tiling: Tiling, primals: tuple, tangents: tuple) -> tuple:
    out, total = _softmax(axis, tiling, *primals)
    (queries, keys, constants), (d_queries, d_keys, d_constants) = primals, _tiled.moving(tangents)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def round_sums(piece: Keys, d_piece: Keys) -> Array:
        block = queries, _gather(axis, piece), constants
        d_block = d_queries, _gather(axis, d_piece), d_constants
        return _tiled.tangent_sums(tiling, block, d_block, total)

    size = _share(len(keys.vectors), lax.axis_size(axis))
    pieces = _tiles.cut_keys(keys, size), _tiles.cut(d_keys, size, 0)
    zero = jnp.zeros((*out.shape[:-1], out.shape[-1] + 1), out.dtype)
    sums, _ = lax.scan(lambda sums, piece: (sums + round_sums(*piece), None), zero, pieces)
    return (out, total), _tiled.output_tangents(out, total, sums)


_softmax = jax.custom_jvp(_forward, nondiff_argnums=(0, 1))
_softmax.defjvp(_softmax_jvp, symbolic_zeros=True)
