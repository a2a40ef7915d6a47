"""Turn what a user passes as points, weights and positions into checked arrays.

Concrete input is handled by NumPy: that compiles nothing for each new size, and takes the
logarithm of a float64 weight before any cast to float32 can flush it to zero.
"""

import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import float_limits, is_concrete, is_imitated

_LAST_PAIRED_BIT = 2.0**-42  # a relative change that a pair of float32s is sure to keep
_LN2_HIGH = 355 / 512  # few bits, so that its product with an exponent is exact
_LN2_LOW = -2.1219444005469057e-4
_SAMPLE = 2048  # points that show a cloud's scale
_COARSE = 1e-3  # rounding by this share of that scale changes the cloud
_NOISE = 1e-14  # what float64 arithmetic leaves, relatively, between points meant to be equal


class WrittenWeights(NamedTuple):
    """A measure's weights as they were given, before their logarithms were rounded."""

    values: Any  # an exact copy in NumPy, or the traced array itself
    are_logs: bool

    def masses(self) -> np.ndarray:
        """Return concrete weights in extended precision, with a peak near 1."""
        values = self.values.astype(np.longdouble)
        if self.are_logs:
            return np.exp(values - values.max())
        return np.ldexp(values, -np.frexp(values.max())[1])

    def padded(self, extra: int) -> "WrittenWeights | None":
        """Return concrete weights, followed by some zeros."""
        if not is_concrete(self.values):
            return None
        zero = -np.inf if self.are_logs else 0
        return self._replace(values=np.pad(self.values, (0, extra), constant_values=zero))

    def equals(self, other: "WrittenWeights") -> bool:
        """Whether the two are known to agree, row for row."""
        if self.are_logs != other.are_logs:
            return False
        on_host = all(isinstance(side.values, np.ndarray) for side in (self, other))
        return np.array_equal(self.values, other.values) if on_host else self.values is other.values


def as_floats(values: Any, name: str) -> Any:
    """Return `values` as an array of the float type that JAX will compute in."""
    array = as_real(values, name)
    wanted = array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float
    with np.errstate(over="ignore"):
        return array.astype(jax.dtypes.canonicalize_dtype(wanted))


def as_points(points: Any) -> Any:
    """Return a non-empty `[n, d]` float array."""
    points = as_floats(points, "points")
    if points.ndim == 1:
        points = points[:, None]
    if points.ndim != 2:
        raise ValueError(
            f"points must have shape [n, d] or [n], but got {points.shape}. "
            "For a batch, make one Measure of each cloud, then use mf.stack and jax.vmap."
        )
    if points.size == 0:
        raise ValueError(f"points of shape {points.shape} are empty; pass at least one point.")
    return points


def as_log_weights(
    weights: Any, log_weights: Any, n: int, dtype: Any, *, item: str = "point"
) -> Any:
    """Return `[n]` normalised log-weights from either form, or uniform ones from neither."""
    return read_weights(weights, log_weights, n, dtype, item=item)[0]


def read_weights(
    weights: Any, log_weights: Any, n: int, dtype: Any, *, item: str = "point", hidden: Any = None
) -> tuple[Any, WrittenWeights | None]:
    """Return normalised log-weights, and what was given.

    W1 brackets rely on two facts. Apart from a constant, each logarithm l is within
    eps·(1 + |l|) of the true one. And the logarithms are all equal only if the weights were.
    Atoms that are `hidden` get weight 0.
    """
    if weights is not None and log_weights is not None:
        raise ValueError("Got both weights and log_weights; pass one of them.")
    if weights is None and log_weights is None:
        if hidden is None:
            return np.full(n, -np.log(n), dtype), None
        weights = np.ones(n)
    are_logs = weights is None
    name = "log_weights" if are_logs else "weights"
    given = as_real(log_weights if are_logs else weights, name)
    if given.shape != (n,):
        raise ValueError(f"{name} must have shape ({n},), one per {item}, but got {given.shape}.")
    xp: Any = np if is_concrete(given) else jnp
    given = xp.asarray(given)
    if hidden is not None:
        given = xp.where(hidden, -np.inf if are_logs else 0, given)

    if xp is jnp:
        floats = given.astype(jnp.promote_types(given.dtype, dtype))
        logs = jax.nn.log_softmax(floats if are_logs else _relative_logs(floats, jnp))
    else:
        given = _checked_weights(given, name)
        logs = given - given.max() if are_logs else _relative_logs(given, np)
        logs -= np.log(np.exp(logs).sum())
    with np.errstate(over="ignore"):
        return _kept_unequal(logs.astype(dtype), given, xp), WrittenWeights(given, are_logs)


def unmasked(*arrays: Any) -> tuple[list[Any], np.ndarray | None]:
    """Return a measure's arrays without their masks, and which atoms a mask touched, if any."""
    filled, masks = [], []
    for array in map(_with_mask, arrays):
        if np.ma.is_masked(array) and array.ndim:
            masks.append(np.ma.getmaskarray(array).reshape(len(array), -1))
            array = array.filled(0)
        filled.append(array)
    if not masks:
        return filled, None
    if len({len(mask) for mask in masks} | {len(filled[0])}) > 1:
        raise ValueError("Points, weights and positions must have one row for each atom.")
    hidden = np.asarray(np.hstack(masks).any(axis=1))
    if hidden.all():
        raise ValueError("Every atom has a masked entry; fill some in, or drop the masked columns.")
    if partial := np.sum(hidden & ~np.any([mask.all(axis=1) for mask in masks], axis=0)):
        warnings.warn(
            f"{partial} of {len(hidden)} atoms are masked only in part, and get weight 0. "
            "To keep them, fill in what is masked.",
            stacklevel=3,
        )
    return filled, hidden


def warn_of_rounding(given: Any, stored: np.ndarray, real: np.ndarray) -> None:
    """Warn if the float type cannot tell the `real` points apart as `given` does."""
    given = np.asarray(given).reshape(stored.shape)
    if given.dtype == stored.dtype or given.dtype.itemsize < 4:
        return
    if not real.all():
        given, stored = given[real], stored[real]
    if _is_too_coarse(given, stored):
        remedy = "Subtract a common offset first, or rescale them"
        if stored.dtype != np.float64:
            remedy += ", or build the measure under jax.enable_x64(True)"
        warnings.warn(
            f"Rounding these {given.dtype} points to {stored.dtype} merges some of them, or "
            f"distorts their distances. {remedy}.",
            stacklevel=3,
        )


def near_origin(points: jax.Array, real: jax.Array) -> jax.Array:
    """Translate the `real` points until their bounding box touches 0, and put the others at 0.

    No coordinate grows, so none loses digits, as those near 0 would if an outlier were the centre.
    """
    fixed, real = jax.lax.stop_gradient(points), real[:, None]
    low, high = jnp.where(real, fixed, jnp.inf).min(0), jnp.where(real, fixed, -jnp.inf).max(0)
    return jnp.where(real, points - jnp.clip(0, low, high)[None], 0)


def power_of_two(size: jax.Array) -> jax.Array:
    """Return the one just below `size`, well inside its type's range. Dividing by it is exact."""
    info = float_limits(size.dtype)
    size = jnp.clip(jax.lax.stop_gradient(size), 2.0 ** (info.minexp + 8), 2.0 ** (info.maxexp - 8))
    bits = jax.lax.bitcast_convert_type(size.astype(info.dtype), f"int{info.bits}")
    power = jax.lax.bitcast_convert_type(bits >> info.nmant << info.nmant, info.dtype)
    return power.astype(size.dtype)


def as_positions(positions: Any, n: int) -> jax.Array:
    """Return `[n]` or `[n, k]` int32 labels."""
    positions = as_real(positions, "positions")
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, but got {positions.dtype}; round and cast.")
    if positions.ndim not in (1, 2) or len(positions) != n or positions.size == 0:
        raise ValueError(f"positions must have shape ({n},) or ({n}, k), not {positions.shape}.")
    if is_concrete(positions) and np.abs(np.asarray(positions, float)).max() >= 2**30:
        raise ValueError("positions must be below 2^30 in size; subtract the first, or rank them.")
    return jnp.asarray(positions.astype(jnp.int32))


def _with_mask(values: Any) -> Any:
    """NumPy drops the masks of the rows in a list, unless it is asked for a masked array."""
    if isinstance(values, list | tuple) and np.ma.MaskedArray in map(type, values):
        return np.ma.stack(values)
    return values


def as_real(values: Any, name: str) -> Any:
    """Return `values` as an array of their own type, which must be real."""
    if np.ma.is_masked(_with_mask(values)):
        raise ValueError(f"{name} has masked entries; fill them in with .filled(), or remove them.")
    if isinstance(values, jax.Array) or not is_concrete(values):
        array = jnp.asarray(values)
    else:
        try:
            array = np.asarray(values)  # type: ignore[assignment]
        except ValueError as error:
            raise ValueError(f"{name} has rows of unequal length; make them equal.") from error
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise TypeError(f"{name} must be an array of real numbers, but got {array.dtype}.")
    return array


def _checked_weights(given: np.ndarray, name: str) -> np.ndarray:
    """Return an exact copy in float64 or wider, or raise if these are no weights."""
    wide = given.dtype == np.longdouble or (given.dtype.kind in "iu" and given.max() > 2**53)
    values: np.ndarray = given.astype(np.longdouble if wide else np.float64)
    zero = 0 if name == "weights" else -np.inf
    invalid = np.flatnonzero(~((zero <= values) & (values < np.inf)))
    if invalid.size:
        rule = "finite and not negative" if name == "weights" else "finite, or -inf for padding"
        raise ValueError(f"{name}[{invalid[0]}] is {given[invalid[0]]}; {name} must be {rule}.")
    if name == "weights" and given.dtype.itemsize <= 4:
        subnormal = (values > 0) & (values < np.finfo(np.float32).tiny)
        if subnormal.any():
            values[subnormal] = 0
            warnings.warn(
                f"{subnormal.sum()} of the weights are too small for {given.dtype}, and count as 0 "
                "as they do under jit. To keep them, pass log_weights or float64 weights.",
                stacklevel=4,
            )
    if values.max() == zero:
        raise ValueError("Every weight is zero; give at least one atom a positive weight.")
    return values


def _relative_logs(weights: Any, xp: Any) -> Any:
    """Return log(w / max w), with no underflow, and no rounding that grows with their unit."""
    empty = weights == 0
    positive = xp.where(empty, 1, weights)
    if xp is jnp and float_limits(weights.dtype).dtype != weights.dtype:
        # A TPU's compiler refuses the shifts in this frexp, and its float64 has digits to spare.
        return jnp.where(empty, -math.inf, jnp.log(positive) - jnp.log(weights.max()))
    mantissas, exponents = xp.frexp(positive)
    logs, top = xp.log(mantissas), xp.argmax(weights)
    steps = (exponents - exponents[top]).astype(weights.dtype)
    rest = (logs - logs[top]) + steps * _LN2_LOW
    return xp.where(empty, -math.inf, steps * _LN2_HIGH + rest)


def _kept_unequal(logs: Any, given: Any, xp: Any) -> Any:
    """Lower the lighter atoms by one last bit if rounding has made unequal weights uniform."""
    fixed = logs if xp is np else jax.lax.stop_gradient(logs)
    real, top = fixed > -math.inf, fixed.max()
    step = top * _LAST_PAIRED_BIT if is_imitated(top.dtype) else xp.nextafter(top, 2 * top) - top
    lighter = real & (given < given.max()) & xp.all(~real | (fixed - top > step))
    return xp.where(lighter, logs + step, logs)


def _is_too_coarse(given: np.ndarray, stored: np.ndarray) -> bool:
    """In a large cloud some points always merge by chance, so rounding is judged by its scale."""
    if given.dtype.kind in "iu":
        if max(-int(given.min()), int(given.max())) <= 2 ** (np.finfo(stored.dtype).nmant + 1):
            return False
        given = given.astype(np.longdouble)
        if _merged_gaps(given, stored, 0).size:
            return True
    size, info = max(given.max(), -given.min()), np.finfo(stored.dtype)
    if 0 < size < float(info.tiny):
        return True  # XLA takes all of these for 0
    rows = slice(None, None, -(-len(given) // _SAMPLE))
    sample = given[rows]
    if len(_merged_gaps(sample, stored[rows], _NOISE)) > len(sample) / 10:
        return True
    # A median, since an outlier must not hide that the other points have lost their shape.
    distances = np.abs(sample - sample[np.argsort(sample[:, 0])[len(sample) // 2]]).max(axis=1)
    tolerance = _COARSE * np.sort(distances)[len(sample) // 2]
    if size * float(info.eps) <= tolerance:
        return False
    errors, extent = np.abs(given - stored).max(axis=1), np.ptp(given, axis=0).max()
    if extent > _NOISE * size and errors.max() > _COARSE * extent:
        return True
    far = np.abs(given).max(axis=1) * float(info.eps) > tolerance
    return bool((_merged_gaps(given[far], stored[far], _NOISE) > tolerance).any())


def _merged_gaps(given: np.ndarray, stored: np.ndarray, noise: float) -> np.ndarray:
    """Return the distances, above a relative `noise`, between points that are stored as one."""
    if np.diff(np.sort(stored[:, 0])).all():
        return np.empty(0)
    keys = np.ascontiguousarray(stored + 0).view(f"V{stored.itemsize * stored.shape[1]}").ravel()
    order = np.argsort(keys)
    twins = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
    first, second = given[order[twins]], given[order[twins + 1]]
    gaps = np.abs(first - second).max(axis=1)
    return gaps[gaps > noise * np.abs(first).max(axis=1)]
