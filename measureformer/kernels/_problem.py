"""What every backend starts from: checked arguments, clean padding, centred keys and the mask."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from measureformer._base import float_limits
from measureformer.kernels._scores import finite_shift

ScoreBias = Callable[[Array, Array, Array, Array], ArrayLike]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Mask:
    """Which key positions a query position sees."""

    causal: bool = False
    window: int | None = None

    def __bool__(self) -> bool:
        return self.causal or self.window is not None

    def sees(self, query: Array, key: Array) -> Array:
        """Whether each query position sees each key position, by broadcasting."""
        return self.sees_any(query, query, key, key)

    def sees_all(self, q_low: Array, q_high: Array, k_low: Array, k_high: Array) -> Array:
        """Whether every query in one range of positions sees every key in another."""
        return self.sees(q_low, k_high) & self.sees(q_high, k_low)

    def sees_any(self, q_low: Array, q_high: Array, k_low: Array, k_high: Array) -> Array:
        """Whether some query in one range of positions sees some key in another."""
        if self.window is None:
            return k_low <= q_high
        ahead = 1 if self.causal else self.window
        return (k_low <= _advance(q_high, ahead - 1)) & (q_low <= _advance(k_high, self.window - 1))


def _advance(positions: Array, steps: int) -> Array:
    """Positions so many steps on. They stop at the largest integer, where a sum would wrap."""
    last = int(jnp.iinfo(positions.dtype).max)
    steps = min(steps, last)
    return jnp.minimum(positions, last - steps) + steps


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """The arguments of `attend`. `prepare` fills in those that are None."""

    q: Array
    k: Array
    v: Array
    log_weights: Any
    scale: Any
    q_positions: Any
    k_positions: Any
    mask: Mask

    @property
    def dtype(self) -> np.dtype:
        """The type of the output. Integers count as the default float."""
        return jnp.result_type(self.q, self.k, self.v, float)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of the output."""
        return self.q.shape[0], self.q.shape[1], self.v.shape[2]

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to compute."""
        return 0 in self.shape or len(self.k) == 0


def pose(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    q_positions: ArrayLike | None = None,
    k_positions: ArrayLike | None = None,
) -> Problem:
    """Check the arguments of `attend` and gather them, without computing anything."""
    q, k, v = jnp.asarray(q), jnp.asarray(k), jnp.asarray(v)
    _check_vectors(q, k, v)
    if scale is None:
        scale = 1 / math.sqrt(max(q.shape[2], 1))
    if np.ndim(scale) != 0:
        raise ValueError(f"scale must be a scalar, got shape {np.shape(scale)}. Scale q instead.")
    if window is not None:
        if not isinstance(window, numbers.Integral) or window < 1:
            raise ValueError(f"window must be a positive Python integer or None, got {window!r}.")
        window = int(window)
    return Problem(
        q,
        k,
        v,
        _check_log_weights(log_weights, *k.shape[:2]),
        scale,
        _check_positions("q_positions", q_positions, len(q)),
        _check_positions("k_positions", k_positions, len(k)),
        Mask(bool(causal), window),
    )


def _check_vectors(q: Array, k: Array, v: Array) -> None:
    shapes = f"got q {q.shape}, k {k.shape} and v {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 3:
        raise ValueError(
            f"attend takes q [m, h, d], k [n, g, d] and v [n, g, e], {shapes}. "
            "Give a single head an axis with x[:, None], and use jax.vmap for a batch."
        )
    if q.shape[2] != k.shape[2]:
        raise ValueError(f"q and k must have the same head dimension, {shapes}.")
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(f"k and v must have the same length and number of heads, {shapes}.")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise ValueError(f"The number of key heads must divide that of query heads, {shapes}.")
    if any(jnp.iscomplexobj(x) for x in (q, k, v)):
        raise TypeError("attend takes real arrays, got complex ones. Stack the two parts.")


def _check_log_weights(log_weights: ArrayLike | None, n: int, groups: int) -> Array | None:
    if log_weights is None:
        return None
    log_weights = jnp.asarray(log_weights)
    if log_weights.dtype == bool:
        raise TypeError("log_weights is boolean. Pass a mask as jnp.where(mask, 0.0, -jnp.inf).")
    if log_weights.shape not in ((n,), (groups, n)):
        raise ValueError(
            f"log_weights must have shape ({n},) or ({groups}, {n}), got {log_weights.shape}."
        )
    concrete = not isinstance(log_weights, jax.core.Tracer) and log_weights.is_fully_addressable
    if concrete and not np.all(np.asarray(log_weights) < np.inf):
        raise ValueError(
            "log_weights holds NaN or +inf, as the log of a negative or infinite weight does. "
            "Each must be finite, or -inf for padding."
        )
    return log_weights


def _check_positions(name: str, positions: ArrayLike | None, length: int) -> Array | None:
    if positions is None:
        return None
    given, positions = positions, jnp.asarray(positions)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"{name} must be integers, got {positions.dtype}. Round and cast them.")
    if isinstance(given, np.ndarray) and given.size:
        held = np.iinfo(_position_type(positions))
        if int(given.min()) < held.min or int(given.max()) > held.max:
            raise ValueError(
                f"{name} runs from {given.min()} to {given.max()}, which {held.dtype} cannot hold. "
                "Subtract a common offset from the positions of the queries and the keys."
            )
    if positions.ndim not in (1, 2) or len(positions) != length or 0 in positions.shape[1:]:
        raise ValueError(
            f"{name} must have shape ({length},) or ({length}, k), got {positions.shape}."
        )
    return positions


def prepare(problem: Problem) -> Problem:
    """Widen to float32 or more, give log-weights the shape [g, n], and zero the padded atoms."""
    dtype = jnp.promote_types(problem.dtype, jnp.float32)
    n, groups, _ = problem.k.shape
    k, v = problem.k.astype(dtype), problem.v.astype(dtype)
    if problem.log_weights is None:
        log_weights = jnp.zeros((groups, n), dtype)
    else:
        log_weights = jnp.broadcast_to(problem.log_weights, (groups, n))
        if log_weights.dtype.itemsize > dtype.itemsize:
            wide = log_weights.astype(float).T
            log_weights = _centred(wide, wide != -jnp.inf).T
        log_weights = log_weights.astype(dtype)
        k = jnp.where(support(log_weights), k, 0)
        v = jnp.where(support(log_weights), v, 0)
    integer = _position_type(problem.q_positions, problem.k_positions)
    return Problem(
        problem.q.astype(dtype),
        k,
        v,
        log_weights,
        # Were the scores constants, XLA would regroup their sums and lose the low digits.
        jax.lax.optimization_barrier(jnp.asarray(problem.scale, dtype)),
        _or_row_numbers(problem.q_positions, len(problem.q)).astype(integer),
        _or_row_numbers(problem.k_positions, n).astype(integer),
        problem.mask,
    )


def _position_type(*positions: Array | None) -> type:
    """One signed type for these positions, so that their differences may be negative."""
    return np.int64 if any(x is not None and x.dtype.itemsize == 8 for x in positions) else np.int32


def _or_row_numbers(positions: Array | None, length: int) -> Array:
    return jnp.arange(length) if positions is None else positions


def support(log_weights: Array) -> Array:
    """Which keys carry mass, as [n, g, 1]. NaN counts as mass, so that it reaches the output."""
    return (log_weights != -jnp.inf).T[:, :, None]


def order(positions: Array) -> Array:
    """The column of positions that masks compare."""
    return positions if positions.ndim == 1 else positions[:, 0]


def centred_keys(problem: Problem) -> Array:
    """The keys of a prepared problem, moved to the origin along axes where they all lie far off.

    Softmax ignores a common shift of the keys, but rounding does not. This shift is exact, and is
    zero for ordinary keys, so neither an outlier nor a masked key costs the others any digits.
    """
    return _centred(problem.k, support(problem.log_weights))


def _centred(x: Array, live: Array) -> Array:
    fixed = jax.lax.stop_gradient(x)
    low = jnp.min(jnp.where(live, fixed, jnp.inf), axis=0, keepdims=True)
    high = jnp.max(jnp.where(live, fixed, -jnp.inf), axis=0, keepdims=True)
    nearest = jnp.clip(0, low, high)
    far = jnp.isfinite(nearest) & (jnp.abs(nearest) > 8 * (high - low))
    return x - jnp.where(far & live, nearest, 0)


def late_factor(scale: Any, dtype: Any) -> Array:
    """The part of the scale that follows the product, so that q is not rounded twice."""
    if dtype != jnp.bfloat16:
        return jnp.ones((), dtype)
    mantissa, _ = jnp.frexp(jax.lax.stop_gradient(jnp.asarray(scale, jnp.float32)))
    return jnp.where(mantissa == 0, 1, 2 * jnp.abs(mantissa))


def rescaling_values(backend: Callable[..., Array]) -> Callable[..., Array]:
    """A backend that first moves values away from both ends of the float range, exactly.

    Sums of huge values would overflow, and a share of a tiny one would be flushed to zero.
    """

    @functools.wraps(backend)
    def rescaled(problem: Problem, *arguments: Any) -> Array:
        if problem.dtype == jnp.float16:
            # Its whole range lies well inside that of the float32 sums.
            return backend(problem, *arguments)
        unit = _unit(prepare(problem).v).astype(problem.dtype)
        out = backend(dataclasses.replace(problem, v=problem.v / unit), *arguments)
        return out * jnp.repeat(unit, out.shape[1] // unit.shape[1], axis=1)

    return rescaled


def _unit(v: Array) -> Array:
    """A power of two for each coordinate of the values, which is 1 unless they are extreme."""
    size = jnp.abs(jax.lax.stop_gradient(v)).max(axis=0, keepdims=True)
    step = 2.0 ** (float_limits(size.dtype).maxexp // 4)
    is_huge, is_tiny = size > step**3, (size > 0) & (size < step**-2)
    return jnp.where(is_huge, step, jnp.where(is_tiny, 1 / step, 1))


def is_ordinary(problem: Problem) -> Array:
    """Whether a prepared problem without padding surely needs neither centring nor rescaling."""
    few = problem.k[:16]  # Keys can all lie far off only if these do.
    return (_centred(few, jnp.ones_like(few, bool)) == few).all() & (_unit(problem.v) == 1).all()


def relative(log_weights: Array) -> Array:
    """Log-weights shifted so that the heaviest key along the last axis has 0."""
    heaviest = jax.lax.stop_gradient(log_weights).max(axis=-1, keepdims=True)
    return log_weights - finite_shift(heaviest)


def bias_keys(problem: Problem) -> Array:
    """The keys of a prepared problem, with a real key at padding, where a bias may be undefined."""
    heaviest = jnp.argmax(problem.log_weights, axis=1)[None, :, None]
    real = jnp.take_along_axis(jax.lax.stop_gradient(problem.k), heaviest, axis=0)
    return jnp.where(support(problem.log_weights), problem.k, real)


def broadcast_bias(bias: ArrayLike, q: Array, k: Array) -> Array:
    """What `score_bias` returned for these queries and keys, as [h, m, n]."""
    shape = (q.shape[1], len(q), len(k))
    bias = jnp.asarray(bias, q.dtype)
    sizes = zip(reversed(bias.shape), reversed(shape), strict=False)
    if bias.ndim > 3 or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"score_bias must return an array that broadcasts to [heads, queries, keys] = {shape}, "
            f"got {bias.shape}. It is called on tiles, so build it from its four arguments."
        )
    return jnp.broadcast_to(bias, shape)
