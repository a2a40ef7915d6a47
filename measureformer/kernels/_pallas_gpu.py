"""A sweep as a Mosaic kernel for Hopper GPUs.

A block has up to two warpgroups that compute, with 64 rows each, and one that copies tiles of
columns into shared memory ahead of them. One's softmax can run while the other uses the tensor
cores, and in the bfloat16 forward sweep a barrier makes them take turns. Those cores have no
float32 product, so a float32 matrix is held as three bfloat16 pieces and multiplied in six passes.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from measureformer.kernels._sweep import Named, Sweep, lengthen, widen

_HEIGHT = 64
_SHARED_BYTES = 220 * 1024
_WIDEST = 256
# Registers for a thread. Three warpgroups must share 512 of them.
_COMPUTING_REGISTERS, _COPYING_REGISTERS = 240, 24


class Schedule(NamedTuple):
    """How a block is organised."""

    groups: int  # that compute
    width: int  # of a tile, in columns
    stages: int  # or tiles in flight
    takes_turns: bool = False  # for two groups, and a step of one `pairs` and then one `mix`


@dataclasses.dataclass(frozen=True)
class _Unit:
    """Matrices are lists of pieces in shared memory, and vectors have one axis."""

    query_axis: int
    on_edge: Any
    swap_roles: Callable[[], None] | None  # with the other group: tensor cores for softmax

    def pairs(self, row_matrix: Sequence[Any], column_matrix: Sequence[Any]) -> Array:
        columns = [_transposed(x) for x in column_matrix]
        # Every sweep must round a score alike, whichever side its queries are on.
        factors = _factors(row_matrix, columns, mirrored=self.query_axis == 1)
        return _accumulate(factors, meanwhile=self.swap_roles)

    def mix(self, tile: Array, column_matrix: Sequence[Any], onto: Array) -> Array:
        pieces = [tile.astype(jnp.bfloat16)]
        for _ in column_matrix[1:]:
            tile -= pieces[-1].astype(jnp.float32)
            pieces.append(tile.astype(jnp.bfloat16))
        if self.swap_roles:
            # The compiler must not put off the softmax until this group's turn has ended.
            pieces, onto = lax.optimization_barrier((pieces, onto))
            self.swap_roles()
        factors = _factors(pieces, column_matrix)
        # The tensor cores' sums are truncated, which float32 would notice over many tiles.
        return _accumulate(factors, onto) if len(pieces) == 1 else onto + _accumulate(factors)

    def spread(self, vector: Any, like: Array, axis: int) -> Array:
        # A vector in shared memory takes no registers until now.
        return lax.broadcast_in_dim(vector[...], like.shape, (axis,))

    def reduce(self, reduction: Callable, tile: Array) -> Array:
        return reduction(tile, axis=1)

    def at_edge(self, hide: Callable, scores: Any) -> Any:
        return lax.cond(self.on_edge, hide, lambda scores: scores, scores)


def _transposed(matrix: Any) -> Any:
    return matrix.transpose((1, 0))


def _factors(left: Sequence[Any], right: Sequence[Any], *, mirrored: bool = False) -> list[tuple]:
    # The smallest terms go first; those below float32's precision are left out.
    terms = [(i, order - i) for order in reversed(range(len(left))) for i in range(order + 1)]
    return [(left[j], right[i]) if mirrored else (left[i], right[j]) for i, j in terms]


def _accumulate(
    factors: list[tuple], onto: Array | None = None, meanwhile: Callable[[], None] | None = None
) -> Array:
    """Σ a @ b on the tensor cores, added in place to `onto`. `meanwhile` runs while they work."""

    def add(accumulator: Any) -> None:
        for a, b in factors:
            plgpu.wgmma(accumulator, a, b)
        if meanwhile:
            meanwhile()

    def fresh(accumulator: Any) -> Array:
        add(accumulator)
        return accumulator[...]

    if onto is not None:
        return pl.run_state(add)(plgpu.ACC.init(onto))
    a, b = factors[0]
    return pl.run_scoped(fresh, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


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


def fits(sweep: Sweep, rows: Named, columns: Named) -> bool:
    """Whether heads of this width leave room for the largest of the four sweeps."""
    d, e = _widths({name: (rows | columns)[name] for name in ("vector", "value")})
    return _schedule(sweep, [d, max(d, e)], [d, e, d, e]) is not None


def _widths(side: Named) -> list[int]:
    return [x.shape[2] + -x.shape[2] % 64 for x in side.values() if x.ndim == 3]


def _schedule(sweep: Sweep, row_widths: list[int], column_widths: list[int]) -> Schedule | None:
    """The largest tiles that fit, or None if the heads are too wide for any."""
    if max(column_widths) > _WIDEST:
        return None
    # Only the forward sweep in bfloat16 has the registers for 128 columns.
    is_light = sweep.dtype == jnp.bfloat16 and len(row_widths) == 1 and max(column_widths) <= 128
    # Groups that take turns are half a step apart, so a third slot keeps a copy in flight.
    light = [Schedule(2, 128, stages, takes_turns=True) for stages in (3, 2)]
    others = [Schedule(2, 64, 2), Schedule(1, 64, 2), Schedule(1, 64, 1), Schedule(1, 32, 1)]
    for plan in light * is_light + others:
        held = plan.groups * _HEIGHT * sum(row_widths)
        streamed = plan.stages * plan.width * sum(column_widths)
        if 2 * _count_pieces(sweep) * (held + streamed) <= _SHARED_BYTES:
            return plan
    return None


def run(sweep: Sweep, rows: Named, columns: Named, *, interpret: Any = None) -> Named:
    """The sums of a sweep that `fits`."""
    with jax.enable_x64(False):  # The kernel's indices and constants must be 32 bits wide.
        sums = _call(sweep, lengthen(rows, 128), lengthen(columns, 128), interpret)
    return {name: x[:, : rows["position"].shape[1]] for name, x in sums.items()}


def _call(sweep: Sweep, rows: Named, columns: Named, interpret: Any) -> Named:
    plan = _schedule(sweep, _widths(rows), _widths(columns))
    assert plan is not None
    (groups, width, stages, _), (heads, m) = plan, rows["position"].shape
    tiling = rows, columns, groups * _HEIGHT, width
    spans = sweep.spans(*tiling) + (sweep.interiors(*tiling) if sweep.mask else ())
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
        *arrays, row_buffers, column_buffers, consumed, turn = refs
        spans, rows, columns = jax.tree.unflatten(structure, arrays[: len(inputs)])
        column_stream = _Stream(columns, width, pieces, *column_buffers)
        block = _Block.find(plan, spans, column_stream, consumed, turn)
        outputs = dict(zip(sweep.sums, arrays[len(inputs) :], strict=True))
        row_stream, group = _Stream(rows, _HEIGHT, pieces, *row_buffers), lax.axis_index("group")
        pl.when(group < groups)(lambda: block.compute(sweep, group, row_stream, outputs))
        pl.when(group == groups)(block.supply)

    sums = plgpu.kernel(
        kernel,
        out_type=shapes,
        scratch_types=[
            buffers(rows, groups, _HEIGHT),
            buffers(columns, stages, width),
            plgpu.Barrier(num_arrivals=groups, num_barriers=stages),
            plgpu.Barrier(num_arrivals=groups),
        ],
        compiler_params=plgpu.CompilerParams(
            approx_math=sweep.rounded, lowering_semantics=plgpu.LoweringSemantics.Warpgroup
        ),
        grid=(heads * m // (groups * _HEIGHT),),
        grid_names=("tile",),
        num_threads=groups + 1,
        thread_name="group",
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
        """Wait for a slot to fill, and return its arrays."""
        plgpu.barrier_wait(self.barrier.at[slot])
        return {
            name: shared.at[slot] if shared.ndim == 2 else self._pieces(name, slot)
            for name, shared in self.shared.items()
        }


@dataclasses.dataclass(frozen=True)
class _Block:
    """The warpgroups that share one stream of columns, from tile `first` to before `stop`."""

    plan: Schedule
    columns: _Stream
    consumed: Any  # for each slot, a barrier that opens once every group has done with it
    turn: Any  # a barrier at which the groups meet
    head: Array
    row: Array
    first: Array
    stop: Array
    interior: list[Array]

    @classmethod
    def find(
        cls, plan: Schedule, spans: Any, columns: _Stream, consumed: Any, turn: Any
    ) -> "_Block":
        """The block that this thread belongs to."""
        tile, per_head = lax.axis_index("tile"), jnp.int32(spans[0].shape[1])
        head, row = lax.div(tile, per_head), lax.rem(tile, per_head)
        first, stop, *interior = (span[head, row] for span in spans)
        return cls(plan, columns, consumed, turn, head, row, first, stop, interior)

    def _slot(self, column: Array) -> Array:
        return lax.rem(column - self.first, jnp.int32(self.plan.stages))

    def _meet(self) -> None:
        plgpu.barrier_arrive(self.turn)
        plgpu.barrier_wait(self.turn)

    def supply(self) -> None:
        """Refill each slot as soon as it is free."""
        if self.plan.groups > 1:
            plgpu.set_max_registers(_COPYING_REGISTERS, action="decrease")

        @pl.loop(self.first, self.stop)
        def _(column: Array) -> None:
            slot, is_refill = self._slot(column), column >= self.first + self.plan.stages
            pl.when(is_refill)(lambda: plgpu.barrier_wait(self.consumed.at[slot]))
            self.columns.fetch(self.head, column, slot)

    def compute(self, sweep: Sweep, group: Array, rows: _Stream, outputs: Named) -> None:
        """Sweep the columns past one group's rows, and write its sums."""
        if self.plan.groups > 1:
            plgpu.set_max_registers(_COMPUTING_REGISTERS, action="increase")
        row = self.row * self.plan.groups + group
        rows.fetch(self.head, row, group)
        still = rows.read(group)

        def visit(column: Array, sums: Named) -> Named:
            slot, edge = self._slot(column), None
            if sweep.mask:
                edge = (column < self.interior[0]) | (column >= self.interior[1])
            unit = _Unit(sweep.query_axis, edge, self._meet if self.plan.takes_turns else None)
            sums = sweep.step(sweep, unit, sums, still, self.columns.read(slot))

            @pl.when(column + self.plan.stages < self.stop)
            def _() -> None:
                # The reads of this slot must be ordered before the copy that overwrites it.
                plgpu.commit_smem()
                plgpu.barrier_arrive(self.consumed.at[slot])

            return sums

        start = {
            name: jnp.full((_HEIGHT, *ref.shape[2:]), sweep.start(name), ref.dtype)
            for name, ref in outputs.items()
        }
        # A step has two meetings. One more, before or after, puts the groups half a step apart.
        if self.plan.takes_turns:
            pl.when(group == 1)(self._meet)
        sums = lax.fori_loop(self.first, self.stop, visit, start)
        if self.plan.takes_turns:
            pl.when(group == 0)(self._meet)
        for name, value in sums.items():
            outputs[name][self.head, pl.ds(row * _HEIGHT, _HEIGHT)] = value
