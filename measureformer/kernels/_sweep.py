"""Attention and its derivatives as four sweeps, written once for every accelerator.

A sweep holds a tile of rows still and streams tiles of columns past it, updating sums that belong
to the rows. Rows are queries, except in the sweep for the keys' gradients. Every array has a first
axis of independent heads; a matrix is [heads, tokens, width] and a vector [heads, tokens].
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from measureformer.kernels._problem import Mask
from measureformer.kernels._scores import (
    LARGEST_HALF_SCORE,
    Score,
    Total,
    add_up,
    finite_shift,
    higher,
    highest,
)
from measureformer.kernels._tiles import span

Named = dict[str, Any]

# The three vectors that hold each query's `Total`.
TOTAL = "top", "top_low", "log_rest"


class Unit(Protocol):
    """The operations on tiles that each kind of hardware does in its own way."""

    def pairs(self, row_matrix: Any, column_matrix: Any) -> Array:
        """The inner product of each row with each column, in float32 or wider."""

    def mix(self, tile: Array, column_matrix: Any, onto: Array) -> Array:
        """The sum `onto + tile @ column_matrix`, in float32 or wider."""

    def spread(self, vector: Any, like: Array, axis: int) -> Array:
        """A vector over the rows (axis 0) or the columns (axis 1), in the shape of `like`."""

    def reduce(self, reduction: Callable, tile: Array) -> Array:
        """A vector over the rows: `jnp.sum` or `jnp.max` of each."""

    def at_edge(self, hide: Callable[[Any], Any], scores: Any) -> Any:
        """`hide(scores)`. It may be skipped for a tile of which the mask hides nothing."""


@dataclasses.dataclass(frozen=True)
class Sweep:
    """One kernel.

    Attributes:
        step: `(sweep, unit, sums, rows, columns) -> sums` for one tile.
        sums: The width of each sum, or None for a vector.
        mask: The mask, over `rows["position"]` and `columns["position"]`.
        dtype: The type in which matrices are stored and multiplied.
        precision: That of products which are not in bfloat16, where there is a choice.
        query_axis: The axis of a tile along which the queries lie.
        rounded: Whether scores are single floats, and logarithms to base 2; see `run_rounded`.
    """

    step: Callable[..., Named]
    sums: dict[str, int | None]
    mask: Mask
    dtype: Any
    precision: str | None = None
    query_axis: int = 0
    rounded: bool = False

    def start(self, name: str) -> float:
        """The value of a sum before the first tile."""
        return -jnp.inf if name == "top" else 0.0

    def spans(self, rows: Named, columns: Named, height: int, width: int) -> tuple[Array, Array]:
        """For each tile of rows, the first tile of columns to visit, and the last plus one."""
        q, k = self._positions(rows, columns, height, width)
        seen = self.mask.sees_any(q.min(3), q.max(3), k.min(3), k.max(3)) if self.mask else True
        return span(jnp.broadcast_to(seen, jnp.broadcast_shapes(q.shape[:3], k.shape[:3])))

    def interiors(
        self, rows: Named, columns: Named, height: int, width: int
    ) -> tuple[Array, Array]:
        """Likewise, the first run of tiles of which the mask hides nothing."""
        q, k = self._positions(rows, columns, height, width)
        whole = self.mask.sees_all(q.min(3), q.max(3), k.min(3), k.max(3))
        first, index = span(whole)[0], jnp.arange(whole.shape[2])[None, None]
        return first, jnp.where(~whole & (index >= first[:, :, None]), index, index.size).min(2)

    def _positions(self, rows: Named, columns: Named, height: int, width: int) -> list[Array]:
        """The queries' and the keys' positions, as [heads, row tiles, column tiles, tokens]."""
        heads = len(rows["position"])
        row = rows["position"].reshape(heads, -1, 1, height)
        column = columns["position"].reshape(heads, 1, -1, width)
        return [row, column] if self.query_axis == 0 else [column, row]


Launch = Callable[[Sweep, Named, Named], Named]


def _scores(sweep: Sweep, unit: Unit, rows: Named, columns: Named) -> Any:
    queries, keys = (rows, columns) if sweep.query_axis == 0 else (columns, rows)
    products = unit.pairs(rows["vector"], columns["vector"])
    if "scale" in rows:
        products *= unit.spread(rows["scale"], products, 0)
    log_weights = unit.spread(keys["log_weight"], products, 1 - sweep.query_axis)
    scores = products + log_weights if sweep.rounded else add_up(products, log_weights)

    def hide(scores: Any) -> Any:
        q = unit.spread(queries["position"], products, sweep.query_axis)
        k = unit.spread(keys["position"], products, 1 - sweep.query_axis)
        seen = sweep.mask.sees(q, k)
        return jax.tree.map(lambda x: jnp.where(seen, x, jnp.full_like(x, -jnp.inf)), scores)

    return unit.at_edge(hide, scores) if sweep.mask else scores


def _shares(sweep: Sweep, unit: Unit, rows: Named, columns: Named) -> Array:
    scores = _scores(sweep, unit, rows, columns)
    queries = rows if sweep.query_axis == 0 else columns
    if sweep.rounded:
        return jnp.exp2(scores - unit.spread(queries["log_total"], scores, sweep.query_axis))
    high, low, log_rest = (unit.spread(queries[x], scores.high, sweep.query_axis) for x in TOTAL)
    return Total(Score(high, low), log_rest).shares(scores)


def forward(sweep: Sweep, unit: Unit, sums: Named, queries: Named, keys: Named) -> Named:
    """The online softmax."""
    scores = _scores(sweep, unit, queries, keys)
    tops, p, decay = (_rounded_masses if sweep.rounded else _masses)(unit, sums, scores)
    return tops | {
        "total": decay * sums["total"] + unit.reduce(jnp.sum, p),
        "out": unit.mix(p, keys["value"], unit.spread(decay, sums["out"], 0) * sums["out"]),
    }


def _masses(unit: Unit, sums: Named, scores: Score) -> tuple[Named, Array, Array]:
    """The new top scores, the tile's masses below them, and the factor on the earlier masses."""
    spread = functools.partial(unit.spread, like=scores.high, axis=0)
    before = Score(sums["top"], sums["top_low"])
    top = higher(before, highest(scores, functools.partial(unit.reduce, jnp.max), spread))
    p, decay = jnp.exp(scores.below(Score(*map(spread, top)))), jnp.exp(before.below(top))
    return {"top": top.high, "top_low": top.low}, p, decay


def _rounded_masses(unit: Unit, sums: Named, scores: Array) -> tuple[Named, Array, Array]:
    top = jnp.maximum(sums["top"], unit.reduce(jnp.max, scores))
    shift = finite_shift(top)
    p, decay = jnp.exp2(scores - unit.spread(shift, scores, 0)), jnp.exp2(sums["top"] - shift)
    return {"top": top}, p, decay


def tangent(sweep: Sweep, unit: Unit, sums: Named, queries: Named, keys: Named) -> Named:
    """Σ p ds and Σ p (ds v + dv)."""
    p = _shares(sweep, unit, queries, keys)
    ds = unit.pairs(queries["d_vector"], keys["vector"])
    ds += unit.pairs(queries["vector"], keys["d_vector"])
    moved = p * (ds + unit.spread(keys["d_log_weight"], p, 1))
    return {
        "total": sums["total"] + unit.reduce(jnp.sum, moved),
        "out": unit.mix(moved, keys["value"], unit.mix(p, keys["d_value"], sums["out"])),
    }


def query_gradient(sweep: Sweep, unit: Unit, sums: Named, queries: Named, keys: Named) -> Named:
    """The transpose of `tangent` in the queries, from cotangents "out" and "total"."""
    p = _shares(sweep, unit, queries, keys)
    ds = p * (unit.pairs(queries["out"], keys["value"]) + unit.spread(queries["total"], p, 0))
    return {"vector": unit.mix(ds, keys["vector"], sums["vector"])}


def key_gradient(sweep: Sweep, unit: Unit, sums: Named, keys: Named, queries: Named) -> Named:
    """The transpose of `tangent` in the keys, the values and the log-weights."""
    p = _shares(sweep, unit, keys, queries)
    of_values = unit.mix(p, queries["out"], sums["value"])
    ds = p * (unit.pairs(keys["value"], queries["out"]) + unit.spread(queries["total"], p, 1))
    return {
        "vector": unit.mix(ds, queries["vector"], sums["vector"]),
        "value": of_values,
        "log_weight": sums["log_weight"] + unit.reduce(jnp.sum, ds),
    }


def can_round(rows: Named, columns: Named) -> Array:
    """Whether every score is so small that one float32 holds it as well as bfloat16 needs."""
    row, column = (jnp.linalg.norm(side["vector"], axis=2).max() for side in (rows, columns))
    log_weights = (rows | columns)["log_weight"]
    offset = jnp.abs(jnp.where(log_weights == -jnp.inf, 0, log_weights)).max()
    return rows["scale"].max() * row * column + offset <= LARGEST_HALF_SCORE


def run_rounded(launch: Launch, sweep: Sweep, rows: Named, columns: Named) -> Named:
    """A sweep in which a share costs one multiply-add, one subtraction and one `exp2`."""

    def in_base_two(side: Named) -> Named:
        side = dict(side)
        if "top" in side:
            high, low, log_rest = map(side.pop, TOTAL)
            side["log_total"] = finite_shift(high) + low + log_rest
        logs = side.keys() & {"scale", "log_weight", "log_total"}
        return side | {name: side[name] / math.log(2) for name in sorted(logs)}

    sums = {name: size for name, size in sweep.sums.items() if name != "top_low"}
    rounded = dataclasses.replace(sweep, sums=sums, rounded=True)
    found = launch(rounded, in_base_two(rows), in_base_two(columns))
    if "top" in found:
        found |= {"top": found["top"] * math.log(2), "top_low": jnp.zeros_like(found["top"])}
    return found


def lengthen(side: Named, multiple: int) -> Named:
    """Pad to whole tiles, with keys of no mass or queries of no effect."""
    missing = -side["position"].shape[1] % multiple
    fills: Named = {
        "log_weight": {"constant_values": -jnp.inf},
        "log_rest": {"constant_values": jnp.inf},
        "log_total": {"constant_values": jnp.inf},
        "position": {"mode": "edge"},
    }
    return {
        name: jnp.pad(x, [(0, 0), (0, missing), (0, 0)][: x.ndim], **fills.get(name, {}))
        for name, x in side.items()
    }


def widen(matrix: Array, multiple: int) -> Array:
    """Pad a matrix's width with zeros."""
    return jnp.pad(matrix, ((0, 0), (0, 0), (0, -matrix.shape[2] % multiple)))
