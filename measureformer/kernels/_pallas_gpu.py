"""A sweep as a Mosaic kernel for Hopper GPUs.

One warpgroup owns 64 rows. Tiles of columns are copied into shared memory a step ahead of the
tensor cores. Those have no float32 product, so a float32 matrix is held as three bfloat16 pieces
and multiplied in six passes.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from measureformer.kernels._sweep import Named, Sweep, widen

_HEIGHT = 64
_SHARED_BYTES = 220 * 1024
_WIDEST = 256


@dataclasses.dataclass(frozen=True)
class _Unit:
    """Matrices are lists of pieces in shared memory, and vectors have one axis."""

    query_axis: int

    def pairs(self, row_matrix: Sequence[Any], column_matrix: Sequence[Any]) -> Array:
        columns = [_transposed(x) for x in column_matrix]
        # Every sweep must round a score alike, whichever side its queries are on.
        return _product(row_matrix, columns, mirrored=self.query_axis == 1)

    def mix(self, tile: Array, column_matrix: Sequence[Any]) -> Array:
        pieces = [tile.astype(jnp.bfloat16)]
        for _ in column_matrix[1:]:
            tile -= pieces[-1].astype(jnp.float32)
            pieces.append(tile.astype(jnp.bfloat16))
        return _product(pieces, column_matrix)

    def spread(self, vector: Array, like: Array, axis: int) -> Array:
        return lax.broadcast_in_dim(vector, like.shape, (axis,))

    def reduce(self, reduction: Callable, tile: Array) -> Array:
        return reduction(tile, axis=1)


def _transposed(matrix: Any) -> Any:
    return matrix.transpose((1, 0))


def _product(left: Sequence[Any], right: Sequence[Any], *, mirrored: bool = False) -> Array:
    # The smallest terms go first; those below float32's precision are left out.
    terms = [(i, order - i) for order in reversed(range(len(left))) for i in range(order + 1)]
    return _accumulate([(left[j], right[i]) if mirrored else (left[i], right[j]) for i, j in terms])


def _accumulate(factors: list[tuple[Any, Any]]) -> Array:
    """Σ a @ b on the tensor cores."""

    def body(accumulator: Any) -> Array:
        for a, b in factors:
            plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    a, b = factors[0]
    return pl.run_scoped(body, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _count_pieces(sweep: Sweep) -> int:
    return 3 if sweep.dtype == jnp.float32 else 1


def _split(matrix: Array, count: int) -> Array:
    """[heads, count, tokens, width] in bfloat16, which sums to the matrix over its second axis."""
    rest, pieces = widen(matrix, 64), []
    for _ in range(count):
        # A cast there and back could be optimised away.
        pieces.append(lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7))
        rest -= pieces[-1]
    return jnp.stack(pieces, axis=1).astype(jnp.bfloat16)


def schedule(sweep: Sweep, rows: Named, columns: Named) -> tuple[int, int] | None:
    """The columns in a tile and the tiles in flight, or None if the heads are too wide to fit."""
    row_widths, column_widths = (
        [x.shape[2] + -x.shape[2] % 64 for x in side.values() if x.ndim == 3]
        for side in (rows, columns)
    )
    if max(column_widths) > _WIDEST:
        return None
    choices = [(64, 2), (64, 1), (32, 1)]
    if sweep.dtype == jnp.bfloat16 and len(column_widths) + len(row_widths) <= 3:
        choices.insert(0, (128, 2))
    for width, stages in choices:
        elements = _HEIGHT * sum(row_widths) + stages * width * sum(column_widths)
        if 2 * _count_pieces(sweep) * elements <= _SHARED_BYTES:
            return width, stages
    return None


def run(sweep: Sweep, rows: Named, columns: Named, *, interpret: Any = None) -> Named:
    """The sums of a sweep whose lengths are multiples of 128, and which has a `schedule`."""
    tiling = schedule(sweep, rows, columns)
    assert tiling is not None
    (width, stages), (heads, m) = tiling, rows["position"].shape
    spans = sweep.spans(rows, columns, _HEIGHT, width)
    pieces = _count_pieces(sweep)
    rows, columns = jax.tree.map(lambda x: _split(x, pieces) if x.ndim == 3 else x, (rows, columns))

    def buffers(side: Named, slots: int, length: int) -> tuple[Named, Any]:
        swizzle = min(128, 2 * width)
        layout = plgpu.TilingTransform((8, swizzle // 2)), plgpu.SwizzleTransform(swizzle)
        shared = {
            name: plgpu.SMEM((slots * pieces, length, x.shape[3]), x.dtype, transforms=layout)
            if x.ndim == 4
            else plgpu.SMEM((slots, length), x.dtype)
            for name, x in side.items()
            if sweep.mask or name != "position"
        }
        copies = sum(pieces if side[name].ndim == 4 else 1 for name in shared)
        return shared, plgpu.Barrier(num_arrivals=copies, num_barriers=slots)

    shapes = [
        jax.ShapeDtypeStruct((heads, m, size + -size % 64) if size else (heads, m), jnp.float32)
        for size in sweep.sums.values()
    ]
    inputs, structure = jax.tree.flatten((spans, rows, columns))

    def kernel(*refs: Any) -> None:
        outputs = dict(zip(sweep.sums, refs[len(inputs) : -2], strict=True))
        spans, rows, columns = jax.tree.unflatten(structure, refs[: len(inputs)])
        row_stream = _Stream(rows, _HEIGHT, pieces, *refs[-2])
        column_stream = _Stream(columns, width, pieces, *refs[-1])
        _sweep_row(sweep, spans, row_stream, column_stream, stages, outputs)

    sums = plgpu.kernel(
        kernel,
        out_type=shapes,
        scratch_types=[buffers(rows, 1, _HEIGHT), buffers(columns, stages, width)],
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
        grid=(heads * m // _HEIGHT,),
        grid_names=("tile",),
        kernel_name=f"attend_{sweep.step.__name__}",
        interpret=interpret,
    )(*inputs)
    sizes = zip(sweep.sums.items(), sums, strict=True)
    return {name: x[:, :, :size] if size else x for (name, size), x in sizes}


@dataclasses.dataclass(frozen=True)
class _Stream:
    """One side's arrays in global memory, and their slots in shared memory."""

    arrays: Named
    size: int
    pieces: int
    shared: Named
    barrier: Any

    def _pieces(self, name: str, slot: Any) -> list[Any]:
        return [self.shared[name].at[slot * self.pieces + piece] for piece in range(self.pieces)]

    def fetch(self, head: Array, tile: Array, slot: Any) -> None:
        """Start copying a tile into a slot."""
        tokens, barrier = pl.ds(tile * self.size, self.size), self.barrier.at[slot]
        for name, shared in self.shared.items():
            source = self.arrays[name]
            if shared.ndim == 2:
                plgpu.copy_gmem_to_smem(source.at[head, tokens], shared.at[slot], barrier)
                continue
            for piece, target in enumerate(self._pieces(name, slot)):
                plgpu.copy_gmem_to_smem(source.at[head, piece, tokens], target, barrier)

    def read(self, slot: Any) -> Named:
        """Wait for a slot. Vectors come into registers, and matrices stay where they are."""
        plgpu.barrier_wait(self.barrier.at[slot])
        return {
            name: shared[slot] if shared.ndim == 2 else self._pieces(name, slot)
            for name, shared in self.shared.items()
        }


def _sweep_row(
    sweep: Sweep, spans: Any, rows: _Stream, columns: _Stream, stages: int, outputs: Named
) -> None:
    tile, per_head = lax.axis_index("tile"), jnp.int32(spans[0].shape[1])
    head, row = lax.div(tile, per_head), lax.rem(tile, per_head)
    first, stop = spans[0][head, row], spans[1][head, row]

    def fetch(column: Array, slot: Any) -> None:
        pl.when(column < stop)(functools.partial(columns.fetch, head, column, slot))

    rows.fetch(head, row, 0)
    for slot in range(stages):
        fetch(first + slot, slot)
    still = rows.read(0)

    def visit(column: Array, sums: Named) -> Named:
        slot = lax.rem(column - first, jnp.int32(stages))
        sums = sweep.step(sweep, _Unit(sweep.query_axis), sums, still, columns.read(slot))
        # The reads of this slot must be ordered before the copy that overwrites it.
        plgpu.commit_smem()
        fetch(column + stages, slot)
        return sums

    start = {
        name: jnp.full((_HEIGHT, *ref.shape[2:]), sweep.start(name), ref.dtype)
        for name, ref in outputs.items()
    }
    for name, value in lax.fori_loop(first, stop, visit, start).items():
        outputs[name][head, pl.ds(row * _HEIGHT, _HEIGHT)] = value
