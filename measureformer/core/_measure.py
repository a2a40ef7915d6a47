"""Weighted point clouds, and the ways to combine them."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Frozen, is_concrete, keeps_float64, static
from measureformer.core._atoms import (
    WrittenWeights,
    as_points,
    as_positions,
    as_real,
    read_weights,
    unmasked,
    warn_of_rounding,
)
from measureformer.core._table import atom_table

_BLOCK = 256  # terms that a matrix product may add one after another


class Measure(Frozen, tag="measure"):
    """The probability measure Σ wᵢ δ(xᵢ): a set of tokens with weights.

    Weights are normalised and stored as logarithms, so masses such as e⁻¹⁰⁰ survive in float32.
    An atom of weight 0 is padding: it changes no result, and its gradient is 0. Shapes are always
    checked, and values whenever they are concrete; invalid traced weights give NaN.

    An atom with a masked entry is padding. If rounding to JAX's float type would merge the points
    or distort their distances, a warning says so.

    Args:
        points: The atoms, `[n, d]`. A flat `[n]` means d = 1.
        weights: Non-negative masses, `[n]`; uniform by default.
        log_weights: Their logarithms, in place of `weights`; `-inf` marks padding.
        positions: Integer labels, `[n]` or `[n, k]`. Masks compare the first column, and
            encodings may read the others.

    Examples:
        >>> mu = Measure([0.0, 4.0], [3, 1])
        >>> print(mu)
        Measure(points=float32[2, 1], log_weights=float32[2])
           weight  x0
        0    0.75   0
        1    0.25   4
        >>> print(mu.expect(lambda x: x).round(3))
        [1.]
    """

    points: jax.Array
    log_weights: jax.Array
    positions: jax.Array | None
    mesh: jax.sharding.Mesh | None = static(None)
    axis: str | None = static(None)

    # The `WrittenWeights`, which `w1` bounds the distance for. They are no field, so they pass
    # neither through JAX's transformations nor into a checkpoint.
    _written = None

    def __init__(
        self, points: Any, weights: Any = None, *, log_weights: Any = None, positions: Any = None
    ) -> None:
        arrays, hidden = unmasked(points, weights, log_weights, positions)
        given, weights, log_weights, positions = arrays
        if isinstance(given, list | tuple):
            given = as_real(given, "points")
        points = as_points(given)
        n = len(points)
        dtype = jnp.promote_types(points.dtype, jnp.float32)
        log_weights, written = read_weights(weights, log_weights, n, dtype, hidden=hidden)
        if is_concrete(points, log_weights):
            points = _checked_points(np.asarray(points), np.asarray(log_weights))
            warn_of_rounding(given, points, log_weights > -np.inf)
            points, log_weights = _on_device(points), _on_device(log_weights)
        else:
            points = _finite_padding(points, log_weights)
        self._assign(
            points=jnp.asarray(points),
            log_weights=jnp.asarray(log_weights),
            positions=None if positions is None else as_positions(positions, n),
            mesh=None,
            axis=None,
            _written=written,
        )

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some fields changed. The new values are not checked."""
        copy = super().replace(**changes)
        if copy.log_weights is self.log_weights:
            copy._assign(_written=self._written)
        return copy

    @property
    @keeps_float64
    def weights(self) -> jax.Array:
        """The masses, `[n]`, which sum to 1."""
        return jnp.exp(self.log_weights)

    @keeps_float64
    def map(self, f: Callable[[jax.Array], jax.Array]) -> "Measure":
        """Return the pushforward f#μ, for `f` that takes one point `[d]` to one point."""
        require_measure(self)
        return moved(self, as_points(self._evaluate(f)))

    @keeps_float64
    def expect(self, f: Callable[[jax.Array], Any]) -> Any:
        """Return ∫ f dμ, for `f` that takes one point `[d]` to an array or a pytree of them."""
        require_measure(self)
        values = self._evaluate(f)
        return jax.tree.map(lambda value: weighted_sum(self.weights, value), values)

    @keeps_float64
    def pad(self, n: int) -> "Measure":
        """Return the same measure on `n` atoms, the new ones of weight 0."""
        require_measure(self)
        extra = n - len(self.points)
        if extra < 0:
            raise ValueError(
                f"Cannot pad {len(self.points)} atoms down to {n}. "
                "To use fewer atoms, see sampling.quantize."
            )
        if extra == 0:
            return self
        xp = _library(self)
        points, log_weights, positions = jax.tree.map(
            xp.asarray, (self.points, self.log_weights, self.positions)
        )
        # Copies of a real atom keep every function that is defined on the measure finite.
        heaviest = points[log_weights.argmax()][None] if xp is np else self._heaviest_point()
        if positions is not None:
            positions = xp.concatenate([positions, xp.repeat(positions[-1:], extra, axis=0)])
        padded = self.replace(
            points=xp.concatenate([points, xp.repeat(heaviest, extra, axis=0)]),
            log_weights=xp.pad(log_weights, (0, extra), constant_values=-np.inf),
            positions=positions,
            mesh=None,
            axis=None,
        )
        padded = jax.tree.map(_on_device, padded)
        padded._assign(_written=self._written and self._written.padded(extra))
        return padded

    def __str__(self) -> str:
        if _library(self) is jnp or self.points.ndim != 2:
            return repr(self)
        return f"{self!r}\n{atom_table(*map(np.asarray, jax.tree.leaves(self)))}"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _evaluate(self, f: Callable[[jax.Array], Any]) -> Any:
        # f may be undefined at padding, and 0 × NaN would spoil both value and gradient.
        padding = jnp.isneginf(self.log_weights)[:, None]
        return jax.vmap(f)(jnp.where(padding, self._heaviest_point(), self.points))

    def _heaviest_point(self) -> jax.Array:
        return jax.lax.stop_gradient(self.points[jnp.argmax(self.log_weights)][None])


def unfrozen(mu: Measure, freeze: Sequence[int] | None) -> np.ndarray:
    """Say which rows `freeze` leaves free, whatever they weigh."""
    if not is_concrete(freeze):
        raise TypeError("freeze cannot be traced; pass a list of integers, static under jit.")
    if freeze is not None and not np.iterable(freeze):
        raise TypeError(f"freeze must list indices of atoms; for one, pass freeze=[{freeze}].")
    n, frozen = len(mu.points), np.asarray([] if freeze is None else list(freeze))
    free = np.ones(n, bool)
    if frozen.size:
        if frozen.dtype.kind not in "iu" or frozen.min() < -n or frozen.max() >= n:
            raise ValueError(f"freeze must list indices of atoms, 0 to {n - 1}, but got {freeze}.")
        free[frozen] = False
    if not (free & (np.asarray(mu.log_weights) > -np.inf if is_concrete(mu) else True)).any():
        raise ValueError("Every atom with mass is frozen; leave at least one free to move.")
    return free


@keeps_float64
def stack(measures: Sequence[Measure]) -> Measure:
    """Pad measures to one length and stack them along a new first axis, for `jax.vmap`.

    The result is a pytree, so `jax.tree.map(lambda leaf: leaf[rows], stacked)` takes a batch.

    Examples:
        >>> batch = stack([Measure([0.0, 2.0]), Measure([5.0])])
        >>> print(jax.vmap(lambda mu: mu.expect(jnp.sum))(batch))
        [1. 5.]
    """
    measures = _alike(measures, "stack")
    n = max(len(mu.points) for mu in measures)
    padded = [mu.pad(n) for mu in measures]
    xp = _library(*padded)
    return jax.tree.map(lambda *leaves: _on_device(xp.stack(leaves)), *padded)


@keeps_float64
def mix(measures: Sequence[Measure], weights: Any = None) -> Measure:
    """Return the mixture Σ πₖ μₖ, which holds the atoms of every measure.

    Args:
        measures: Measures of one dimension.
        weights: The share πₖ of each; equal by default.
    """
    measures = _alike(measures, "mix")
    dtype = jnp.result_type(*(mu.log_weights for mu in measures))
    shares, written = read_weights(weights, None, len(measures), dtype, item="measure")
    positions = [mu.positions for mu in measures if mu.positions is not None]
    xp = _library(*measures) if is_concrete(shares) else jnp
    logs: list[Any] = [mu.log_weights for mu in measures]
    if xp is np:  # in extended precision, so that the new weights are rounded only once
        shares = _precise_logs(shares, written)
        logs = [_precise_logs(mu.log_weights, mu._written) for mu in measures]
    mixture = Measure(
        jnp.concatenate([mu.points for mu in measures]),
        log_weights=xp.concatenate([own + shares[k] for k, own in enumerate(logs)]),
        positions=jnp.concatenate(positions) if positions else None,
    )
    if xp is np and any(written_weights(mu) is None for mu in measures):
        mixture._assign(_written=None)
    return mixture


def written_weights(mu: Measure) -> WrittenWeights | None:
    """Return the weights of a concrete measure as they were written, if that is known."""
    if mu._written is not None:
        return mu._written
    logs = np.asarray(mu.log_weights)
    real = logs > -np.inf
    return WrittenWeights(real * 1.0, False) if (logs[real] == logs.max()).all() else None


def have_same_weights(mu: Measure, nu: Measure) -> bool:
    """Whether both were given the same weights, or one was given the other's `log_weights`.

    Equal logarithms do not show this, since different weights can round to them.
    """

    def borrows(written: WrittenWeights | None, lender: Measure) -> bool:
        if written is None or not written.are_logs:
            return False
        if _library(lender) is np and is_concrete(written.values):
            return np.array_equal(np.sort(written.values), np.sort(np.asarray(lender.log_weights)))
        return written.values is lender.log_weights

    first, second = mu._written, nu._written
    if first is not None and second is not None and first.equals(second):
        return True
    return mu.log_weights is nu.log_weights or borrows(first, nu) or borrows(second, mu)


def moved(mu: Measure, points: jax.Array) -> Measure:
    """Return `mu` with its atoms at new points; weights, positions and sharding stay."""
    if points.ndim != 2 or len(points) != len(mu.points):
        raise ValueError(
            f"Expected one new point for each of {len(mu.points)} atoms, as [n, d], "
            f"but got shape {points.shape}."
        )
    return mu.replace(points=_finite_padding(points, mu.log_weights))


def require_measure(mu: Any, name: str = "mu") -> None:
    """Raise unless `mu` is one measure, rather than an array or a stack."""
    if not isinstance(mu, Measure):
        raise TypeError(
            f"{name} must be a Measure, but got {type(mu).__name__}. "
            "Wrap the points: mf.Measure(points)."
        )
    if mu.points.ndim != 2:
        raise ValueError(
            f"{name} is a stack of measures (points of shape {mu.points.shape}). "
            "Functions take one measure: apply them to a stack with jax.vmap."
        )


def _library(*measures: Measure) -> Any:
    """Return NumPy if the measures can be read here, since JAX compiles for each new size."""
    arrays = all(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(measures))
    whole = all(mu.mesh is None for mu in measures)
    return np if arrays and whole and is_concrete(measures) else jnp


def _precise_logs(stored: Any, written: WrittenWeights | None) -> np.ndarray:
    """Return normalised log-weights in extended precision."""
    given, are_logs = written or (stored, True)
    with np.errstate(divide="ignore"):
        logs = (np.positive if are_logs else np.log)(np.asarray(given, np.longdouble))
    logs -= logs.max()
    return logs - np.log(np.exp(logs).sum())


def weighted_sum(weights: jax.Array, values: jax.Array) -> jax.Array:
    """Return Σ wᵢ vᵢ. One long product would drift: by 0.7% over a million equal terms."""
    if len(weights) <= 4 * _BLOCK:
        return jnp.tensordot(weights, values, 1, precision="highest")

    def blocks(array: jax.Array) -> jax.Array:
        widths = [(0, -len(array) % _BLOCK)] + [(0, 0)] * (array.ndim - 1)
        padded = jnp.pad(array, widths)
        return padded.reshape(len(padded) // _BLOCK, _BLOCK, *array.shape[1:])

    sums = jnp.einsum("bk,bk...->b...", blocks(weights), blocks(values), precision="highest")
    # Without the barrier XLA may merge the two products.
    return weighted_sum(jnp.ones(len(sums), weights.dtype), jax.lax.optimization_barrier(sums))


def _on_device(array: Any) -> jax.Array:
    # Unlike jnp.asarray, this compiles nothing.
    return array if isinstance(array, jax.Array) else jax.device_put(array)


def _finite_padding(points: jax.Array, log_weights: jax.Array) -> jax.Array:
    return jnp.where(jnp.isneginf(log_weights)[:, None] & ~jnp.isfinite(points), 0, points)


def _checked_points(points: np.ndarray, log_weights: np.ndarray) -> np.ndarray:
    broken = ~np.isfinite(points)
    if not broken.any():
        return points
    rows = np.flatnonzero(broken.any(axis=1) & (log_weights > -np.inf))
    if rows.size:
        raise ValueError(
            f"Point {rows[0]} has a coordinate that is NaN or infinite in {points.dtype}. "
            "Remove the point, give it weight 0, or rescale the cloud."
        )
    return np.where(broken, np.zeros_like(points), points)


def _alike(measures: Sequence[Measure], verb: str) -> list[Measure]:
    measures = list(measures)
    if not measures:
        raise ValueError(f"{verb} needs at least one measure, but got none.")
    for k, mu in enumerate(measures):
        require_measure(mu, f"measures[{k}]")
    dims = {mu.points.shape[1] for mu in measures}
    if len(dims) > 1:
        raise ValueError(f"{verb} needs measures of one dimension, but got {sorted(dims)}.")
    if len({None if mu.positions is None else mu.positions.shape[1:] for mu in measures}) > 1:
        raise ValueError(f"{verb} needs the same kind of positions on every measure, or on none.")
    return measures
