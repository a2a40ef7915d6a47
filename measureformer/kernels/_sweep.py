"""Attention and its derivatives as four sweeps, written once for every accelerator.

A sweep holds a tile of rows still and streams tiles of columns past it, updating sums that belong
to the rows. Rows are queries, except in the sweep for the keys' gradients. Every array has a first
axis of independent heads; a matrix is [heads, tokens, width] and a vector [heads, tokens].
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from measureformer.kernels._problem import Mask
from measureformer.kernels._scores import Score, Total, add_up, higher, highest
from measureformer.kernels._tiles import span

Named = dict[str, Any]

# The three vectors that hold each query's `Total`.
TOTAL = "top", "top_low", "log_rest"


class Unit(Protocol):
    """The operations on tiles that each kind of hardware does in its own way."""

    def pairs(self, row_matrix: Any, column_matrix: Any) -> Array:
        """The inner product of each row with each column, in float32."""

    def mix(self, tile: Array, column_matrix: Any) -> Array:
        """The product `tile @ column_matrix`, in float32."""

    def spread(self, vector: Array, like: Array, axis: int) -> Array:
        """A vector over the rows (axis 0) or the columns (axis 1), in the shape of `like`."""

    def reduce(self, reduction: Callable, tile: Array) -> Array:
        """A vector over the rows: `jnp.sum` or `jnp.max` of each."""


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One kernel.

    Attributes:
        step: `(sweep, unit, sums, rows, columns) -> sums` for one tile.
        sums: The width of each sum, or None for a vector.
        mask: The mask, over `rows["position"]` and `columns["position"]`.
        dtype: The type in which matrices are stored and multiplied.
        query_axis: The axis of a tile along which the queries lie.
    """

    step: Callable[..., Named]
    sums: dict[str, int | None]
    mask: Mask
    dtype: Any
    query_axis: int = 0

    def start(self, name: str) -> float:
        """The value of a sum before the first tile."""
        return -jnp.inf if name == "top" else 0.0

    def spans(self, rows: Named, columns: Named, height: int, width: int) -> tuple[Array, Array]:
        """For each tile of rows, the first tile of columns to visit, and the last plus one."""
        heads = len(rows["position"])
        row = rows["position"].reshape(heads, -1, 1, height)
        column = columns["position"].reshape(heads, 1, -1, width)
        q, k = (row, column) if self.query_axis == 0 else (column, row)
        if self.mask:
            seen = self.mask.sees_any(q.min(3), q.max(3), k.min(3), k.max(3))
        else:
            seen = jnp.ones((heads, row.shape[1], column.shape[2]), bool)
        return span(seen)


def _scores(sweep: Sweep, unit: Unit, rows: Named, columns: Named) -> Score:
    queries, keys = (rows, columns) if sweep.query_axis == 0 else (columns, rows)
    products = unit.pairs(rows["vector"], columns["vector"])
    scores = add_up(products, unit.spread(keys["log_weight"], products, 1 - sweep.query_axis))
    if not sweep.mask:
        return scores
    q = unit.spread(queries["position"], products, sweep.query_axis)
    k = unit.spread(keys["position"], products, 1 - sweep.query_axis)
    return scores.where(sweep.mask.sees(q, k))


def _shares(sweep: Sweep, unit: Unit, rows: Named, columns: Named) -> Array:
    scores = _scores(sweep, unit, rows, columns)
    queries = rows if sweep.query_axis == 0 else columns
    high, low, log_rest = (unit.spread(queries[x], scores.high, sweep.query_axis) for x in TOTAL)
    return Total(Score(high, low), log_rest).shares(scores)


def forward(sweep: Sweep, unit: Unit, sums: Named, queries: Named, keys: Named) -> Named:
    """The online softmax."""
    scores = _scores(sweep, unit, queries, keys)
    spread = functools.partial(unit.spread, like=scores.high, axis=0)
    before = Score(sums["top"], sums["top_low"])
    top = higher(before, highest(scores, functools.partial(unit.reduce, jnp.max), spread))
    p, decay = jnp.exp(scores.below(Score(*map(spread, top)))), jnp.exp(before.below(top))
    return {
        "top": top.high,
        "top_low": top.low,
        "total": decay * sums["total"] + unit.reduce(jnp.sum, p),
        "out": unit.spread(decay, sums["out"], 0) * sums["out"] + unit.mix(p, keys["value"]),
    }


def tangent(sweep: Sweep, unit: Unit, sums: Named, queries: Named, keys: Named) -> Named:
    """Σ p ds and Σ p (ds v + dv)."""
    p = _shares(sweep, unit, queries, keys)
    ds = unit.pairs(queries["d_vector"], keys["vector"])
    ds += unit.pairs(queries["vector"], keys["d_vector"])
    moved = p * (ds + unit.spread(keys["d_log_weight"], p, 1))
    return {
        "total": sums["total"] + unit.reduce(jnp.sum, moved),
        "out": sums["out"] + unit.mix(moved, keys["value"]) + unit.mix(p, keys["d_value"]),
    }


def query_gradient(sweep: Sweep, unit: Unit, sums: Named, queries: Named, keys: Named) -> Named:
    """The transpose of `tangent` in the queries, from cotangents "out" and "total"."""
    p = _shares(sweep, unit, queries, keys)
    ds = p * (unit.pairs(queries["out"], keys["value"]) + unit.spread(queries["total"], p, 0))
    return {"vector": sums["vector"] + unit.mix(ds, keys["vector"])}


def key_gradient(sweep: Sweep, unit: Unit, sums: Named, keys: Named, queries: Named) -> Named:
    """The transpose of `tangent` in the keys, the values and the log-weights."""
    p = _shares(sweep, unit, keys, queries)
    ds = p * (unit.pairs(keys["value"], queries["out"]) + unit.spread(queries["total"], p, 1))
    return {
        "vector": sums["vector"] + unit.mix(ds, queries["vector"]),
        "value": sums["value"] + unit.mix(p, queries["out"]),
        "log_weight": sums["log_weight"] + unit.reduce(jnp.sum, ds),
    }


def widen(matrix: Array, multiple: int) -> Array:
    """Pad a matrix's width with zeros."""
    return jnp.pad(matrix, ((0, 0), (0, 0), (0, -matrix.shape[2] % multiple)))
