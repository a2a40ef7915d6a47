"""The cost matrix on the device: stored, or recomputed strip by strip and round a ring of devices.

Everything the iterative solvers do is a `Costs.sweep`, so they need not know which.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from measureformer._base import float_limits, static
from measureformer.core import Measure, power_of_two
from measureformer.transport import _sums
from measureformer.transport._measures import padded_to_multiple, placement_of

STORED_PAIRS = 2**25  # the largest matrix that is held in memory: 128 MiB in float32
STRIP = 128  # rows computed at a time when the matrix is not stored
FUSED_DIM = 8  # coordinates that XLA subtracts and adds up well in one loop


class Coordinates(NamedTuple):
    """All that a cost depends on, and so all that travels between devices."""

    points: jax.Array
    positions: jax.Array | None
    norms: jax.Array | None  # squared; present when costs come from a matrix product


class Marginal(NamedTuple):
    """One measure, or this device's share of it."""

    coordinates: Coordinates
    points: jax.Array  # exactly as given, but for the unit; `coordinates` may have been centred
    mass: jax.Array  # 0 only at padding
    log_weights: jax.Array  # as stored
    reach: jax.Array  # the cost of moving to a centre that both measures share


class Tile(NamedTuple):
    """Part of the cost matrix. Costs lie between `low` and `high`, up to `Costs.relative_error`."""

    low: jax.Array
    high: jax.Array
    axis: int  # the one to reduce


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Costs:
    """The costs between two measures, in multiples of `unit`."""

    x: Marginal
    y: Marginal
    position_cost: jax.Array
    unit: jax.Array
    flushed: jax.Array  # by how much any cost is off because a coordinate was too small to hold
    matrix: tuple[jax.Array, jax.Array | None] | None
    axis_name: str | None = static()
    streamed: bool = static()

    @property
    def dtype(self) -> Any:
        return self.x.mass.dtype

    @property
    def devices(self) -> int:
        return 1 if self.axis_name is None else jax.lax.axis_size(self.axis_name)

    @property
    def roundoff(self) -> float:
        return float(float_limits(self.dtype).eps) / 2

    @property
    def underflow(self) -> float:
        """More than any cost, or any mass times a cost, that was flushed to zero."""
        least = float(float_limits(self.dtype).tiny)
        return 4 * (least * self.x.coordinates.points.shape[1]) ** 0.5

    @property
    def relative_error(self) -> float:
        """Of one cost."""
        points, positions, _ = self.x.coordinates
        return (points.shape[1] + (0 if positions is None else positions.shape[1]) + 12) * (
            self.roundoff
        )

    @property
    def sum_error(self) -> float:
        """The relative error of a mass, plus that of a `total` of positive terms."""
        return (2 * (_sums.COMPENSATED_ERROR + self.devices) + 12) * self.roundoff

    @property
    def sweep_error(self) -> float:
        """`sum_error`, plus the relative error of a staged sum along a row or a column."""
        size = max(len(self.x.mass), len(self.y.mass))
        steps = _sums.additions(size) + (size // STRIP + self.devices if self.streamed else 0)
        return self.sum_error + steps * self.roundoff

    def total(self, *values: jax.Array) -> jax.Array:
        """The sum of each vector over all its atoms."""
        return _sums.total(jnp.stack(values), self.axis_name)

    def between(self, x: Marginal, y: Marginal) -> "Costs":
        return dataclasses.replace(self, x=x, y=y, matrix=None)

    def stored(self) -> "Costs":
        """The same costs, computed once if they are few enough."""
        if self.streamed:
            return self
        low, high, _ = self._tile(self.x.coordinates, _as_columns(self.y.coordinates))
        matrix = jax.lax.optimization_barrier((low, None if high is low else high))
        return dataclasses.replace(self, matrix=matrix)

    def in_strips(self) -> "Costs":
        """The same costs for a single sweep of rows, which is faster if it stays in cache."""
        return dataclasses.replace(self, streamed=self.streamed or len(self.x.mass) % STRIP == 0)

    def whole(self, axis: int = 1) -> Tile:
        """The matrix as one tile."""
        if self.matrix is None:
            return self._tile(self.x.coordinates, _as_columns(self.y.coordinates))._replace(
                axis=axis
            )
        low, high = self.matrix
        return Tile(low, low if high is None else high, axis)

    def sweep(
        self, visit: Callable, own: Any, other: Any, *, axis: int = 1, merge: Callable = jnp.add
    ) -> tuple[Any, Any]:
        """Reduces the matrix along `axis`, for each atom of the side that remains.

        Args:
            visit: Maps `(tile, own, other)` to results for the tile's own atoms and for its other
                atoms (or None). Its arguments have an axis inserted, to broadcast with the tile.
            own: Values of the atoms that remain: those of x if `axis` is 1.
            other: Values of the atoms that are reduced over.
            axis: 1 or 0.
            merge: Combines results for the same own atoms. Those for the other atoms are added.
        """
        if not self.streamed:
            return visit(self.whole(axis), _expand(own, axis), _expand(other, 1 - axis))
        here, there = (
            (self.x.coordinates, self.y.coordinates)
            if axis == 1
            else (self.y.coordinates, self.x.coordinates)
        )
        strips = jax.tree.map(lambda a: a.reshape(-1, STRIP, *a.shape[1:]), (here, own))

        def visit_strip(strip: Any, guests: Any) -> tuple[Any, Any]:
            tile = self._tile(strip[0], guests[0])
            return visit(tile, _expand(strip[1], 1), _expand(guests[1], 0))

        def host(guests: Any) -> tuple[Any, Any]:
            def step(sums: Any, strip: Any) -> tuple[Any, Any]:
                mine, theirs = visit_strip(strip, guests)
                return jax.tree.map(jnp.add, sums, theirs), mine

            shapes = jax.eval_shape(visit_strip, jax.tree.map(lambda a: a[0], strips), guests)
            sums, mine = jax.lax.scan(step, jax.tree.map(jnp.zeros_like, shapes[1]), strips)
            return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:]), mine), sums

        if self.axis_name is None:
            return host((_as_columns(there), other))
        return _round_the_ring(host, (_as_columns(there), other), merge, self.axis_name)

    def transform(self, potential: jax.Array, axis: int) -> jax.Array:
        """The c-transform min (cost - potential) along `axis`, leaving out padding."""

        def visit(tile: Tile, _: None, other: jax.Array) -> tuple[jax.Array, None]:
            return (tile.low - other).min(tile.axis), None

        potential = jnp.where((self.y if axis == 1 else self.x).mass > 0, potential, -jnp.inf)
        return self.sweep(visit, None, potential, axis=axis, merge=jnp.minimum)[0]

    def log_sum_exp(self, potential: jax.Array, epsilon: Any, axis: int) -> jax.Array:
        """ε log Σ exp((potential - cost) / ε) along `axis`."""

        def visit(tile: Tile, _: None, other: jax.Array) -> tuple[jax.Array, None]:
            gains = other - tile.low
            peak = jnp.maximum(gains.max(tile.axis), float_limits(self.dtype).min)
            terms = jnp.exp((gains - jnp.expand_dims(peak, tile.axis)) * (1 / epsilon))
            return peak + epsilon * jnp.log(terms.sum(tile.axis)), None

        def merge(one: jax.Array, other: jax.Array) -> jax.Array:
            peak, gap = jnp.maximum(one, other), jnp.nan_to_num(jnp.abs(one - other), nan=jnp.inf)
            return peak + epsilon * jnp.log1p(jnp.exp(-gap / epsilon))

        return self.sweep(visit, None, potential, axis=axis, merge=merge)[0]

    def times(self, mass: jax.Array) -> jax.Array:
        """An upper bound on the matrix times a non-negative vector."""

        def visit(tile: Tile, _: None, other: jax.Array) -> tuple[jax.Array, None]:
            return jnp.matmul(tile.high, other[0], precision="highest"), None

        return self.sweep(visit, None, mass)[0] * (1 + 2 * len(mass) * self.roundoff)

    def _tile(self, x: Coordinates, y: Coordinates) -> Tile:
        """The costs from some coordinates to others, which come `_as_columns`."""
        if x.norms is None or y.norms is None:
            low = high = jnp.sqrt(_squared_gaps(x.points, y.points))
        else:
            norms = x.norms[:, None] + y.norms[None]
            squares = norms - 2 * jnp.matmul(x.points, y.points, precision="highest")
            dim = x.points.shape[1]
            error = (dim + _sums.COMPENSATED_ERROR + 12) * self.roundoff * norms
            low, high = jnp.sqrt(jnp.maximum(squares - error, 0)), jnp.sqrt(squares + error)
        if x.positions is None or y.positions is None:
            return Tile(low, high, 1)
        shifts = self.position_cost * jnp.sqrt(_squared_gaps(x.positions, y.positions, self.dtype))
        moved = low + shifts
        return Tile(moved, moved if high is low else high + shifts, 1)


def with_costs(
    solve: Callable[[Costs], tuple[Any, Any]],
    x: Measure,
    y: Measure,
    position_cost: jax.Array,
    *,
    subtract: bool = False,
) -> tuple[Any, Any]:
    """Runs `solve`, on every device of the measures' mesh if they have one.

    Args:
        solve: Returns scalars, and a pair of pytrees with a row for each atom of x and of y.
        x: The source.
        y: The target.
        position_cost: A scalar.
        subtract: Whether small costs must be accurate even in high dimension, at some expense.
    """
    placement = placement_of(x, y)
    axis_name = None if placement is None else placement[1]
    streamed = placement is not None or len(x.points) * len(y.points) > STORED_PAIRS

    def run(x: Measure, y: Measure, position_cost: jax.Array) -> tuple[Any, Any]:
        source, target = (padded_to_multiple(side, STRIP if streamed else 1) for side in (x, y))
        scalars, rows = solve(
            _prepare(source, target, position_cost, axis_name, streamed, subtract)
        )
        return scalars, _trim(rows, x, y)

    if placement is None:
        return run(x, y, position_cost)
    mesh, spread, same = placement[0], PartitionSpec(axis_name), PartitionSpec()
    on_mesh = jax.shard_map(
        run, mesh=mesh, in_specs=(spread, spread, same), out_specs=(same, spread), check_vma=False
    )
    source, target = (padded_to_multiple(side, mesh.shape[axis_name]) for side in (x, y))
    scalars, rows = on_mesh(source, target, position_cost)
    return scalars, _trim(rows, x, y)


def _prepare(
    x: Measure,
    y: Measure,
    position_cost: Any,
    axis_name: str | None,
    streamed: bool,
    subtract: bool,
) -> Costs:
    """Rescales by a power of two, which is exact, and moves the padding to the centre."""
    total = functools.partial(_sums.total, axis_name=axis_name)
    dtype = x.points.dtype
    supports = [~jnp.isneginf(side.log_weights) for side in (x, y)]
    points = [jnp.where(s[:, None], a.points, 0) for s, a in zip(supports, (x, y), strict=True)]
    size = functools.reduce(jnp.maximum, [_sums.largest(jnp.abs(p), axis_name) for p in points])
    unit = power_of_two(size if x.positions is None else jnp.maximum(size, position_cost))
    flushed = _flushed(points[0], unit, axis_name) + _flushed(points[1], unit, axis_name)
    points, position_cost = [p / unit for p in points], position_cost / unit

    least = float(float_limits(dtype).tiny) ** 0.75  # keeps every real atom in the support
    masses = [
        jnp.where(support, jnp.maximum(jnp.exp(side.log_weights), least), 0)
        for support, side in zip(supports, (x, y), strict=True)
    ]
    masses = [mass / total(mass) for mass in masses]

    def mean(arrays: list[Any]) -> jax.Array:
        one, other = (total(m[None] * a.T) for m, a in zip(masses, arrays, strict=True))
        return (one + other)[None] / 2

    centre, sides = mean(points), []
    for side, cloud, mass in zip((x, y), points, masses, strict=True):
        cloud = jnp.where(mass[:, None] > 0, cloud, centre)
        norms = _sums.total(jnp.square(cloud - centre))
        reach = jnp.sqrt(norms)
        if side.positions is not None:
            middle = mean([x.positions, y.positions]).astype(side.positions.dtype)
            reach += position_cost * jnp.linalg.norm(
                (side.positions - middle).astype(dtype), axis=1
            )
        if subtract or cloud.shape[1] <= FUSED_DIM:
            coordinates = Coordinates(cloud, side.positions, None)
        else:
            coordinates = Coordinates(cloud - centre, side.positions, norms)
        sides.append(Marginal(coordinates, cloud, mass, side.log_weights, reach))
    return Costs(sides[0], sides[1], position_cost, unit, flushed, None, axis_name, streamed)


def _flushed(points: jax.Array, unit: jax.Array, axis_name: str | None) -> Any:
    """How far, in units, the points move when XLA takes their subnormal coordinates for 0."""
    info = float_limits(points.dtype)
    size_bits = jax.lax.bitcast_convert_type(points.astype(info.dtype), f"uint{info.bits}") << 1
    lost = (jax.lax.optimization_barrier(size_bits) != 0) & (points / unit == 0)
    least = float(info.tiny) * points.shape[1] ** 0.5 / jnp.minimum(unit, 1)
    return jnp.where(_sums.largest(lost, axis_name), 2 * least, 0)


def _trim(rows: Any, x: Measure, y: Measure) -> tuple[Any, Any]:
    n, m = len(x.points), len(y.points)
    return jax.tree.map(lambda a: a[:n], rows[0]), jax.tree.map(lambda a: a[:m], rows[1])


def _squared_gaps(x: jax.Array, y: jax.Array, dtype: Any = None) -> jax.Array:
    """|x - y|² for x [n, d] and y [d, m], subtracting first, and with no [n, m, d] array."""

    def add(squares: Any, columns: tuple[jax.Array, jax.Array]) -> tuple[Any, None]:
        for u, v in zip(*columns, strict=True):
            squares += jnp.square((u[:, None] - v[None]).astype(dtype or x.dtype))
        return squares, None

    if x.shape[1] <= FUSED_DIM:
        return add(0, (x.T, y))[0]
    padded = (jnp.pad(a, ((0, -len(a) % FUSED_DIM), (0, 0))) for a in (x.T, y))
    u, v = (a.reshape(-1, FUSED_DIM, a.shape[1]) for a in padded)
    return jax.lax.scan(add, jnp.zeros((len(x), y.shape[1]), dtype or x.dtype), (u, v))[0]


def _round_the_ring(host: Callable, guests: Any, merge: Callable, axis_name: str) -> Any:
    """Lets each device `host` every device's guests, whose sums travel with them and come home."""
    devices = jax.lax.axis_size(axis_name)
    onwards = [(k, (k + 1) % devices) for k in range(devices)]

    def hop(count: jax.Array, state: Any) -> Any:
        mine, theirs, guests = state
        new, more = host(guests)
        mine = jax.tree.map(lambda a, b: jnp.where(count == 0, b, merge(a, b)), mine, new)
        travellers = jax.tree.map(jnp.add, theirs, more), guests
        return mine, *jax.lax.ppermute(travellers, axis_name, onwards)

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(host, guests))
    return jax.lax.fori_loop(0, devices, hop, (*blank, guests))[:2]


def _as_columns(coordinates: Coordinates) -> Coordinates:
    """Puts the atoms on the last axis, in memory too, which doubles the speed of a tile."""
    return jax.lax.optimization_barrier(jax.tree.map(jnp.transpose, coordinates))


def _expand(values: Any, axis: int) -> Any:
    return jax.tree.map(lambda array: jnp.expand_dims(array, axis), values)
