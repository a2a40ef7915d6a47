"""A sweep as a Pallas kernel for TPUs. On a CPU it runs in Pallas's interpreter."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from measureformer.kernels._sweep import Named, Sweep, lengthen, widen
from measureformer.kernels._tiles import MOST_SCORES

_LANES = 128


class _Unit:
    """Vectors are [rows, 1] or [1, columns]."""

    def pairs(self, row_matrix: Array, column_matrix: Array) -> Array:
        return _product(row_matrix, column_matrix, 1)

    def mix(self, tile: Array, column_matrix: Array, onto: Array) -> Array:
        return onto + _product(tile.astype(column_matrix.dtype), column_matrix, 0)

    def spread(self, vector: Array, like: Array, axis: int) -> Array:
        return jnp.broadcast_to(vector, like.shape)

    def reduce(self, reduction: Callable, tile: Array) -> Array:
        return reduction(tile, axis=1, keepdims=True)

    def at_edge(self, hide: Callable, scores: Any) -> Any:
        return hide(scores)


def _product(left: Array, right: Array, axis: int) -> Array:
    precision = "highest" if left.dtype == jnp.float32 else "default"
    contraction = ((1,), (axis,)), ((), ())
    return lax.dot_general(left, right, contraction, precision, jnp.float32)


def is_compact(rows: Named, columns: Named) -> bool:
    """Whether padding, in the largest sweep, adds no more than the portable sweeps' tiles take.

    The kernel pads lengths and widths to whole lanes, and so a row's single number to 128.
    """
    d, e = ((rows | columns)[name].shape[2] for name in ("vector", "value"))
    widths, added = [d, d, e, e, *[1] * 6], 0
    for heads, length in rows["position"].shape, columns["position"].shape:
        padded = (length + -length % _multiple(length)) * sum(w + -w % _LANES for w in widths)
        added += heads * (padded - length * sum(widths))
    return added <= 4 * MOST_SCORES


def _multiple(length: int) -> int:
    return 4 * _LANES if length > 4096 else _LANES


def run(sweep: Sweep, rows: Named, columns: Named, *, interpret: bool = False) -> Named:
    """The sums of a sweep."""
    whole = [lengthen(side, _multiple(side["position"].shape[1])) for side in (rows, columns)]
    with jax.enable_x64(False):  # The kernel's indices and constants must be 32 bits wide.
        sums = _call(sweep, *whole, interpret=interpret)
    return {name: x[:, : rows["position"].shape[1]] for name, x in sums.items()}


def _call(sweep: Sweep, rows: Named, columns: Named, *, interpret: bool) -> Named:
    (heads, m), n = rows["position"].shape, columns["position"].shape[1]
    widest = max(x.shape[2] for x in columns.values() if x.ndim == 3)
    most = 512 if widest <= _LANES else _LANES
    height, width = math.gcd(m, most), math.gcd(n, most)
    first, stop = (x.ravel() for x in sweep.spans(rows, columns, height, width))

    def laid_out(side: Named, unit_axis: int) -> Named:
        return {
            name: widen(x, _LANES).astype(sweep.dtype)
            if x.ndim == 3
            else jnp.expand_dims(x, unit_axis)
            for name, x in side.items()
        }

    def row_block(x: Any) -> pl.BlockSpec:
        return pl.BlockSpec((None, height, x.shape[2]), lambda head, row, *_: (head, row, 0))

    def column_block(x: Array) -> pl.BlockSpec:
        def index(head: Array, row: Array, column: Array, first: Any, stop: Any) -> tuple:
            # A skipped tile repeats its neighbour's index, so that it is not even fetched.
            span = head * (m // height) + row
            column = jnp.maximum(jnp.minimum(jnp.maximum(column, first[span]), stop[span] - 1), 0)
            return (head, 0, column) if x.shape[1] == 1 else (head, column, 0)

        return pl.BlockSpec(
            (None, 1, width) if x.shape[1] == 1 else (None, width, x.shape[2]), index
        )

    def kernel(first: Any, stop: Any, rows: Named, columns: Named, sums: Named) -> None:
        span, column = pl.program_id(0) * (m // height) + pl.program_id(1), pl.program_id(2)

        @pl.when(column == 0)
        def _() -> None:
            for name, ref in sums.items():
                ref[...] = jnp.full(ref.shape, sweep.start(name), ref.dtype)

        @pl.when((first[span] <= column) & (column < stop[span]))
        def _() -> None:
            tiles = jax.tree.map(lambda ref: ref[...], (sums, rows, columns))
            for name, value in sweep.step(sweep, _Unit(), *tiles).items():
                sums[name][...] = value

    rows, columns = laid_out(rows, 2), laid_out(columns, 1)
    shapes = {
        name: jax.ShapeDtypeStruct((heads, m, size + -size % _LANES if size else 1), jnp.float32)
        for name, size in sweep.sums.items()
    }
    sums = pl.pallas_call(
        kernel,
        out_shape=shapes,
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(heads, m // height, n // width),
            in_specs=[jax.tree.map(row_block, rows), jax.tree.map(column_block, columns)],
            out_specs=jax.tree.map(row_block, shapes),
        ),
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "parallel", "arbitrary")
        ),
        interpret=interpret,
        name=f"attend_{sweep.step.__name__}",
    )(first, stop, rows, columns)
    return {
        name: sums[name][:, :, :size] if size else sums[name][:, :, 0]
        for name, size in sweep.sums.items()
    }
