"""Arithmetic on bounds, in NumPy or in JAX, and the checks of their arguments.

0 and inf are ordinary values here. JAX multiplies even a discarded branch's derivative by 0, so
each function keeps its derivative finite at both.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import float_limits, is_concrete, platform, require_numbers
from measureformer.bounds._arrays import Array, constant, epsilon, library

# log 0 = -inf and overflow to inf are both meant: they stand for "no effect" and "no bound".
saturating = np.errstate(divide="ignore", over="ignore", invalid="ignore", under="ignore")

# Far above float64's error in these sums, and far below anything that a user could notice.
_ROUNDING = 1e-11
# A traced bound adds this many of its own floats' spacings, and so stays above the eager one.
_SPACINGS = 256
_EPSILON = math.ulp(1.0)


def spacing(array: Array) -> float:
    """Return the floats' relative spacing. A traced array's includes the host's, to cover both."""
    return _EPSILON if library(array) is np else _EPSILON + epsilon(array)


def traced_error(size: Array, spacings: float = 4) -> Array:
    """Return what a trace allows for rounding in numbers of this size. The host allows nothing."""
    return 0.0 if library(size) is np else spacings * spacing(size) * constant(abs(size))


def round_up(log_bound: Array) -> Array:
    """Widen the logarithm of a bound for rounding. An undefined one becomes infinite."""
    if library(log_bound) is jnp:
        widened = log_bound + (_ROUNDING + _SPACINGS * spacing(log_bound)) * (1 + abs(log_bound))
        limit = jnp.where(log_bound == -jnp.inf, -jnp.inf, jnp.inf)
        return jnp.where(jnp.isfinite(log_bound), widened, limit)
    if math.isnan(log_bound):
        return math.inf
    if math.isinf(log_bound):
        return float(log_bound)
    return float(log_bound + _ROUNDING * (1 + abs(log_bound)))


def _elementwise(
    on_host: Callable[..., Array], traced: Callable[..., Array], *slopes: Callable[..., Array]
) -> Callable[..., Array]:
    """Join two forms of a function. Each of `slopes` takes its value and arguments to a partial."""

    def differentiate(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> Any:
        value, change = guarded(*primals), 0.0
        for slope, tangent in zip(slopes, tangents, strict=True):
            partial = slope(value, *primals)
            change += jnp.where(jnp.isfinite(value) & jnp.isfinite(partial), partial, 0) * tangent
        return value, change

    guarded = jax.custom_jvp(lambda *arrays: traced(*arrays))
    guarded.defjvp(differentiate)
    compiled = jax.jit(guarded)  # so that it is traced once for each shape
    return lambda *arrays: on_host(*arrays) if library(*arrays) is np else compiled(*arrays)


def _host_times(first: Array, second: Array) -> Array:
    return np.where((first == 0) | (second == 0), 0.0, first * second)


def _traced_times(first: Array, second: Array) -> Array:
    least = float_limits(jnp.result_type(first, second)).tiny  # XLA flushes anything smaller to 0
    return jnp.where((first == 0) | (second == 0), 0.0, jnp.maximum(first * second, least))


log = _elementwise(np.log, jnp.log, lambda _, x: 1 / x)
log_add = _elementwise(
    np.logaddexp,
    jnp.logaddexp,
    lambda z, x, _: jnp.exp(x - z),
    lambda z, _, y: jnp.exp(y - z),
)
# The product of two bounds. A zero factor wins over an infinite one.
times = _elementwise(_host_times, _traced_times, lambda _, x, y: y, lambda _, x, y: x)
hypot = _elementwise(np.hypot, jnp.hypot, lambda z, x, _: x / z, lambda z, _, y: y / z)
_exp = _elementwise(np.exp, jnp.exp, lambda value, _: value)
# JAX finds the winner of a minimum or a maximum by testing for equality with it. XLA may recompute
# the two sides with different rounding, and the derivative is then 0 or NaN.
smaller = _elementwise(
    np.minimum,
    jnp.minimum,
    lambda _, x, y: 1.0 * (x <= y),
    lambda _, x, y: 1.0 * (x > y),
)


def largest(values: Array) -> Array:
    """Return the maximum along the last axis, with the derivative of one entry that attains it."""
    if library(values) is np:
        return values.max(axis=-1)
    return jnp.take_along_axis(values, values.argmax(axis=-1, keepdims=True), axis=-1)[..., 0]


def exp(log_value: Array) -> Array:
    """Return e^x, which is infinite past the floats' range."""
    with np.errstate(over="ignore"):
        return _exp(log_value)


def log_times(first: Array, second: Array) -> Array:
    """Multiply two bounds that are given by their logarithms, as `times` does."""
    zero = (first == -np.inf) | (second == -np.inf)
    return library(first, second).where(zero, -np.inf, first + second)


def log_sum(terms: Array, axis: int = 0, factors: Array | None = None) -> Array:
    """Return log Σ factors · exp(terms)."""
    peak = finite_peak(terms, axis)
    powers = _exp(terms - peak)
    return log((powers if factors is None else powers * factors).sum(axis)) + peak.squeeze(axis)


def finite_peak(terms: Array, axis: int) -> Array:
    """Return a shift that keeps exp(terms - shift) in range."""
    xp, peak = library(terms), constant(terms).max(axis, keepdims=True)
    return xp.where(xp.isfinite(peak), peak, 0.0)


def sqrt(squares: Array) -> Array:
    """Return a square root. A traced one allows for squares that underflowed."""
    if library(squares) is np:
        return np.sqrt(squares)
    least = 16 * float_limits(squares.dtype).tiny
    return jnp.sqrt(jnp.where(squares < least, least, squares))


def norm(vectors: Array) -> Array:
    """Return lengths along the last axis, even where their squares are out of range."""
    if library(vectors) is np:
        return np.hypot.reduce(vectors, axis=-1, initial=0.0)
    unit = constant(abs(vectors)).max(axis=-1)
    scaled = vectors / (unit + (unit == 0))[..., None]
    return unit * sqrt((scaled * scaled).sum(axis=-1))


def one_by_one(factorise: Callable[[Array], Any], matrices: Array) -> Any:
    """Factorise each matrix of a stack, as constants. Under `vmap` too, a CPU takes them in turn.

    There jaxlib spreads a batch over XLA's threads and waits for them. When as many batches run at
    once as there are threads, they wait for ever.
    """
    if library(matrices) is np or platform() != "cpu":
        return factorise(constant(matrices))
    each = jax.custom_batching.sequential_vmap(lambda matrix: factorise(matrix))
    for _ in matrices.shape[2:]:
        each = jax.vmap(each)
    return each(constant(matrices))


def top_eigenvalue(matrices: Array) -> Array:
    """Return the largest eigenvalue of each symmetric matrix, or inf if it is not finite."""
    xp = library(matrices)
    if xp is np and np.isfinite(matrices).all():
        return np.linalg.eigvalsh(matrices)[..., -1]
    finite = xp.isfinite(matrices).all(axis=(-2, -1))
    matrices = xp.where(finite[..., None, None], matrices, 0.0)
    values, vectors = one_by_one(xp.linalg.eigh, matrices)
    top = vectors[..., -1:]
    return xp.where(finite, _with_slopes(values[..., -1], top * top.mT, matrices), np.inf)


def spectral_norm(matrices: Array) -> Array:
    """Return the largest singular value of each matrix, from the smaller Gram matrix."""
    wide = matrices if matrices.shape[-2] <= matrices.shape[-1] else matrices.mT
    unit = abs(constant(wide)).max(axis=(-2, -1))
    scaled = constant(wide) / (unit + (unit == 0))[..., None, None]
    if library(wide) is np:
        return unit * np.sqrt(top_eigenvalue(scaled @ scaled.mT))
    values, vectors = one_by_one(jnp.linalg.eigh, scaled @ scaled.mT)
    size, left = jnp.sqrt(values[..., -1]), vectors[..., -1:]
    slopes = (
        left * (left * scaled).sum(axis=-2, keepdims=True) / jnp.maximum(size, 1)[..., None, None]
    )
    return _with_slopes(unit * size, slopes, wide)


def _with_slopes(values: Array, slopes: Array, matrices: Array) -> Array:
    """Give values the derivative uᵀ dM v, which needs no gap in the matrices' spectra."""
    return values + (slopes * (matrices - constant(matrices))).sum(axis=(-2, -1))


def metric_factor(matrices: Array) -> Array:
    """Return an R of few rows with |Rx| = |Mx| for every x, for each matrix M."""
    if library(matrices) is np:
        return np.linalg.qr(matrices, mode="r")
    # QR has no derivative at a deficient rank. With Q held still, RᵀR has that of MᵀM at any rank.
    return one_by_one(jnp.linalg.qr, matrices).Q.mT @ matrices


def as_array(values: Any, name: str) -> np.ndarray:
    """Return finite `values` as a float64 NumPy array."""
    require_concrete(values, name)
    array = np.asarray(values, np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"Found NaN or an infinity in {name}, so there is nothing to bound.")
    return array


def require_concrete(values: Any, name: str) -> None:
    """Raise if `values` is being traced by JAX."""
    if not is_concrete(values):
        raise TypeError(
            f"This bound is computed in float64 on the host, and JAX is tracing {name}. "
            "Call it outside jit, vmap and grad, or use one that can be traced: log_lipschitz, "
            "log_local_lipschitz, log_hull_lipschitz, output_distance, certified_margin or "
            "holder_exponent."
        )


def as_number(
    value: Any, name: str, *, least: float = 0.0, strict: bool = False, infinite: bool = False
) -> float:
    """Return `value` as a float that is at least `least`, or above it if `strict`."""
    require_concrete(value, name)
    require_numbers(**{name: value})
    number = float(value)
    in_range = number > least if strict else number >= least
    if not in_range or (math.isinf(number) and not infinite):
        kind = "a number" if infinite else "a finite number"
        limit = "above" if strict else "of at least"
        raise ValueError(f"{name} must be {kind} {limit} {least:g}, but got {number:g}.")
    return number


def read_number(
    value: Any, name: str, *, least: float = 0.0, strict: bool = False, infinite: bool = False
) -> Any:
    """Do as `as_number`, but pass a traced number on. It becomes NaN if it is out of range."""
    if is_concrete(value):
        return as_number(value, name, least=least, strict=strict, infinite=infinite)
    require_numbers(**{name: value})
    number = jnp.asarray(value, float)
    in_range = number > least if strict else number >= least
    return jnp.where(in_range & (infinite | jnp.isfinite(number)), number, jnp.nan)


def require_choice(value: str, name: str, choices: tuple[str, ...]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}; choose from {list(choices)}.")
