"""The tiled backend: attention that never holds more than one tile of scores.

One custom JVP serves every mode of differentiation. With p = exp(s - log_total), the tangents are

    d log_total = Σ p ds,        d out = Σ p (ds v + dv) - out · d log_total.

They are linear in (ds, dv), so JAX can transpose them, and each tile of p is rebuilt from
the total rather than stored. The rule calls the function that it defines, so it nests to any order.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from measureformer.kernels import _tiles
from measureformer.kernels._operation import varying_alike
from measureformer.kernels._problem import (
    Mask,
    Problem,
    ScoreBias,
    bias_keys,
    centred_keys,
    prepare,
    rescaling_values,
)
from measureformer.kernels._scores import Score, Total, divisor, finite_shift, higher, highest
from measureformer.kernels._tiles import Keys, Queries, Tiling

# Unshifted sums are kept if the log of the total mass is in this range. Below it, terms that matter
# may underflow. Above it, the reciprocal of the total may, and a division is a product with that.
_LOWEST, _HIGHEST = -16.0, 64.0


def tiled(problem: Problem, score_bias: ScoreBias | None = None, *, branches: bool = True) -> Array:
    """Attention in memory linear in the numbers of queries and keys."""
    m, n = len(problem.q), len(problem.k)
    return _tiled(problem, *_tiles.choose_tiling(problem, score_bias, m, n, branches=branches))


@jax.jit
@rescaling_values
def _tiled(problem: Problem, tiling: Tiling, constants: Any) -> Array:
    queries, keys = sides(problem, biased=tiling.bias is not None)
    return over_heads(_softmax, tiling, queries, keys, constants).astype(problem.dtype)


def sides(problem: Problem, *, biased: bool) -> tuple[Queries, Keys]:
    """The queries and the keys, with a key head for each query head."""
    p = prepare(problem)
    repeats = p.q.shape[1] // p.k.shape[1]
    k, log_weights, v = (jnp.repeat(x, repeats, 1) for x in (centred_keys(p), p.log_weights.T, p.v))
    given_q, given_k = (p.q, bias_keys(p)) if biased else (None, None)
    queries = Queries(p.scale * p.q, p.q_positions, given_q)
    return queries, Keys(k, p.k_positions, given_k, log_weights, v)


def over_heads(
    softmax: Callable, tiling: Tiling, queries: Queries, keys: Keys, constants: Any
) -> Array:
    """The output [m, h, e], one head at a time if the bias allows."""
    if tiling.bias is not None:
        return softmax(tiling, queries, keys, constants)[0]

    def head(arrays: list[Array]) -> Array:
        q, k, log_weights, v = arrays
        head_keys = keys._replace(vectors=k, log_weights=log_weights, values=v)
        return softmax(tiling, queries._replace(vectors=q), head_keys, constants)[0]

    arrays = queries.vectors, keys.vectors, keys.log_weights, keys.values
    return lax.map(head, [x.swapaxes(0, 1) for x in arrays]).swapaxes(0, 1)


def forward(tiling: Tiling, queries: Queries, keys: Keys, constants: Any) -> tuple[Array, Total]:
    """The output [m, ..., e] and each query's total mass [m, ...].

    Tracking the largest score costs a third of the time and is seldom needed. So a row of tiles is
    first summed with no shift, and again below its exact maxima if that left the floats' range.
    After such a row, the next goes straight to its maxima. With no branches, they are tracked.
    """
    tiles = _tiles.cut_keys(keys._replace(values=_tiles.with_ones(keys.values)), tiling.columns)
    tiles = tiles._replace(values=_tokens_last(tiles.values))
    *heads, e = keys.values.shape[1:]
    # Inside a user's shard_map, loop states must start out varying over the same axes as the data.
    like, *_ = varying_alike([keys.values.sum(), *jax.tree.leaves((queries, keys, constants))])
    zero_shift = jnp.zeros_like(like, keys.values.dtype, (*heads, 1, tiling.rows))
    zero_sums = jnp.zeros_like(like, keys.values.dtype, (*heads, e + 1, tiling.rows))
    no, no_top = jnp.zeros_like(like, bool), Score(zero_shift - jnp.inf, zero_shift)

    def fold(queries: Queries, score: Callable, combine: Callable, state: Any) -> Any:
        def visit(tiling: Tiling, index: Array, state: Any) -> Any:
            keys = jax.tree.map(lambda x: x[index], tiles)
            return combine(state, score(tiling, queries, keys, constants), keys.values)

        if not (tiling.mask and tiling.branches):
            return lax.fori_loop(0, len(tiles.values), functools.partial(visit, tiling), state)
        unmasked = functools.partial(visit, dataclasses.replace(tiling, mask=Mask()))
        edges = _tiles.partly_hidden(tiling, queries, tiles)
        step = functools.partial(_either, edges, functools.partial(visit, tiling), unmasked)
        return lax.fori_loop(*_tiles.span(_tiles.visible(tiling, queries, tiles)), step, state)

    def shifted(queries: Queries) -> tuple[Score, Array]:
        top = fold(queries, _tiles.scores, _raise_top, no_top)

        def add_shifted(sums: Array, scores: Score, values: Array) -> Array:
            return sums + values @ jnp.exp(scores.below(top))

        return top, fold(queries, _tiles.scores, add_shifted, zero_sums)

    def guessing_row(sharp: Array, queries: Queries) -> tuple[Array, tuple[Array, Total]]:
        unshifted = functools.partial(fold, queries, _tiles.rounded_scores, _add_plain, zero_sums)
        plain = lax.cond(_tiles.in_any_of_batch(sharp), lambda: zero_sums, unshifted)
        in_range = jnp.isfinite(plain).all() & _is_mild(jnp.log(plain[..., -1, :]))
        kept = Score(zero_shift, zero_shift), plain
        top, sums = lax.cond(_tiles.in_any_of_batch(~in_range), shifted, lambda _: kept, queries)
        return ~_is_mild(finite_shift(top.high)), _normalised(top, sums)

    def tracking_row(queries: Queries) -> tuple[Array, Total]:
        return _normalised(*fold(queries, _tiles.scores, _add_tracking, (no_top, zero_sums)))

    rows = _tiles.cut(queries, tiling.rows)
    found = lax.scan(guessing_row, no, rows)[1] if tiling.branches else lax.map(tracking_row, rows)
    return jax.tree.map(lambda x: _join(x, len(queries.vectors)), found)


def _add_plain(sums: Array, scores: Array, values: Array) -> Array:
    return sums + values @ jnp.exp(scores)


def _raise_top(top: Score, scores: Score, _: Array) -> Score:
    return higher(top, highest(scores, functools.partial(jnp.max, axis=-2, keepdims=True)))


def _add_tracking(state: tuple[Score, Array], scores: Score, values: Array) -> tuple[Score, Array]:
    before, sums = state
    top = _raise_top(before, scores, values)
    return top, jnp.exp(before.below(top)) * sums + values @ jnp.exp(scores.below(top))


def _normalised(top: Score, sums: Array) -> tuple[Array, Total]:
    mass = divisor(sums[..., -1:, :], top)
    return sums[..., :-1, :] / mass, jax.tree.map(lambda x: x[..., 0, :], Total(top, jnp.log(mass)))


def _is_mild(logs: Array) -> Array:
    return ((logs >= _LOWEST) & (logs <= _HIGHEST)).all()


def _either(flags: Array, if_set: Callable, if_not: Callable, index: Array, state: Any) -> Any:
    return lax.cond(flags[index], if_set, if_not, index, state)


def _join(tiles: Array, m: int) -> Array:
    """[tiles, ..., rows] as [m, ...]."""
    return jnp.moveaxis(tiles, -1, 1).reshape(-1, *tiles.shape[1:-1])[:m]


def tangent_sums(tiling: Tiling, primals: tuple, tangents: tuple, total: Total) -> Array:
    """Σ p (ds [v, 1] + [dv, 0]) for each query, [m, ..., e + 1]. Linear in `tangents`."""
    (queries, keys, constants), (d_queries, d_keys, d_constants) = primals, tangents
    *heads, e = keys.values.shape[1:]
    tiles = _tiles.cut_keys(keys._replace(values=_tiles.with_ones(keys.values)), tiling.columns)
    d_rows = _tiles.cut(d_queries, tiling.rows, 0)
    # With dq and k stored tokens last, reverse mode never transposes a tile, which is slow on CPU.
    d_rows = d_rows._replace(vectors=jax.tree.map(_tokens_last, d_rows.vectors))
    columns = tiles, _tiles.cut(d_keys, tiling.columns, 0), _tokens_last(tiles.vectors)
    rows = _tiles.cut(queries, tiling.rows), d_rows, _tiles.cut(total, tiling.rows)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def visit(sums: Array, row: tuple, column: tuple) -> Array:
        (queries, d_queries, total), (seen, keys, d_keys, k_last) = row, column

        def d_scores() -> Iterator[Array]:
            if d_queries.vectors is not None:
                yield jnp.einsum("...dn,...dm->...nm", k_last, d_queries.vectors)
            if d_keys.vectors is not None:
                yield jnp.einsum("n...d,m...d->...nm", d_keys.vectors, queries.vectors)
            if d_keys.log_weights is not None:
                yield _tiles.per_key(d_keys.log_weights)
            if tiling.bias is not None:
                moves = d_queries.given, d_keys.given, d_constants
                yield from _bias_tangent(tiling, queries, keys, constants, moves)

        def step(sums: Array) -> Array:
            scores = _tiles.scores(tiling, queries, keys, constants)
            p = jax.tree.map(_tiles.per_query, total).shares(scores)
            if terms := list(d_scores()):
                ds = functools.reduce(jnp.add, terms)
                sums += jnp.einsum("n...e,...nm->...em", keys.values, p * ds)
            if d_keys.values is not None:
                moved = jnp.einsum("n...e,...nm->...em", d_keys.values, p)
                sums += jnp.pad(moved, [(0, 0)] * len(heads) + [(0, 1), (0, 0)])
            return sums

        may_skip = tiling.mask and tiling.branches
        return lax.cond(seen, step, lambda sums: sums, sums) if may_skip else step(sums)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def row_sums(row: tuple) -> Array:
        zero = jnp.zeros_like(total.log_rest, shape=(*heads, e + 1, tiling.rows))
        marked = _tiles.visible(tiling, row[0], tiles), *columns
        return lax.scan(lambda sums, column: (visit(sums, row, column), None), zero, marked)[0]

    return _join(lax.map(row_sums, rows), len(queries.vectors))


def _bias_tangent(
    tiling: Tiling, queries: Queries, keys: Keys, constants: Any, moves: tuple
) -> Iterator[Array]:
    """The tangent of one tile's bias, if any of its arguments moves."""
    arguments = [queries.given, keys.given, *constants]
    tangents = {i: x for i, x in enumerate([*moves[:2], *moves[2]]) if x is not None}

    def bias(moved: dict[int, Array]) -> Array:
        q, k, *rest = (moved.get(i, x) for i, x in enumerate(arguments))
        return _tiles.bias(tiling, queries._replace(given=q), keys._replace(given=k), rest)

    if tangents:
        yield jax.jvp(bias, ({i: arguments[i] for i in tangents},), (tangents,))[1]


def _tokens_last(tiles: Array) -> Array:
    return jnp.moveaxis(tiles, 1, -1)


def moving(tangents: Any) -> Any:
    """Tangents with None for what does not move, so that its products are never formed."""

    def still(x: Any) -> bool:
        return isinstance(x, SymbolicZero) or x.dtype == jax.dtypes.float0

    return jax.tree.map(lambda x: None if still(x) else x, tangents)


def output_tangents(out: Array, total: Total, sums: Array) -> tuple[Array, Total]:
    """The tangents of the output and of the total, from `tangent_sums`."""
    return sums[..., :-1] - out * sums[..., -1:], total.moved(sums[..., -1])


def _softmax_jvp(tiling: Tiling, primals: tuple, tangents: tuple) -> tuple:
    out, total = _softmax(tiling, *primals)
    sums = tangent_sums(tiling, primals, moving(tangents), total)
    return (out, total), output_tangents(out, total, sums)


_softmax = jax.custom_jvp(forward, nondiff_argnums=(0,))
_softmax.defjvp(_softmax_jvp, symbolic_zeros=True)
