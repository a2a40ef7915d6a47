"""One head's attention on a tensor grid of Chebyshev nodes in [-1, 1]^d, and its interpolant."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from measureformer._base import float_limits
from measureformer.kernels._scores import finite_shift
from measureformer.kernels._tiles import cut, with_ones

# Rounding to TF32 would swamp the error estimate.
_matmul = functools.partial(jnp.matmul, precision="highest")
# Slopes may have two digits fewer than values.
_SLACK = 100


def _nodes(size: int) -> np.ndarray:
    """The extrema of T_(size - 1), which include both ends."""
    return np.cos(np.pi * np.arange(size) / (size - 1))


def _transforms(size: int) -> tuple[np.ndarray, np.ndarray]:
    """The matrices from values at the nodes to Chebyshev coefficients, and back."""
    to_values = np.cos(np.pi * np.outer(np.arange(size), np.arange(size)) / (size - 1))
    ends = np.r_[0.5, np.ones(size - 2), 0.5]
    return np.outer(ends, ends) * to_values * 2 / (size - 1), to_values


def _along(matrix: np.ndarray, grid: Array, axis: int) -> Array:
    turned = jnp.tensordot(jnp.asarray(matrix, grid.dtype), grid, (1, axis), precision="highest")
    return jnp.moveaxis(turned, 0, axis)


def _products(factors: list[Array]) -> Array:
    """All products of one row from each of the factors, which are [rows, tokens]."""
    return functools.reduce(lambda a, b: lax.collapse(a[:, None] * b[None], 0, 2), factors)


def _block(size: int, d: int, columns: int) -> int:
    """Tokens per step, so that the longest factor stays in cache."""
    return int(np.clip(2**19 // max(size ** (d - 1), size * columns), 256, 4096))


def evaluate(size: int, k: Array, v: Array, log_weights: Array) -> tuple[Array, Array, Array]:
    """The output [e, size, ...] at the nodes, the log of their total mass, and their shifted mass.

    exp(x·k) is a product over the axes, so a block of keys costs one matrix product for the grid.
    """
    d, columns = k.shape[1], v.shape[1] + 1
    block, split = _block(size, d, columns), min(d, 2)
    nodes = jnp.asarray(_nodes(size), k.dtype)
    blocks = cut(k, block), cut(log_weights / d, block, -jnp.inf)

    def exponents(k: Array, share: Array) -> Array:
        return nodes[None, :, None] * k.T[:, None, :] + share[None, None, :]

    tops = lax.map(lambda x: exponents(*x).max(axis=2), lax.stop_gradient(blocks))
    shift = finite_shift(tops.max(axis=0))

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def block_sums(k: Array, share: Array, v: Array) -> Array:
        factors = [v.T, *jnp.exp(exponents(k, share) - shift[:, :, None])]
        sums = _matmul(_products(factors[:split]), _products(factors[split:]).T)
        return sums.reshape(columns, *[size] * d)

    zero = jnp.zeros((columns, *[size] * d), k.dtype)
    values = cut(with_ones(v), block)
    sums, _ = lax.scan(lambda sums, x: (sums + block_sums(*x), None), zero, (*blocks, values))
    mass = lax.stop_gradient(sums[-1])
    # The derivative of a ratio squares its denominator, so that is first brought to 1.
    sums = sums / jnp.where(mass == 0, 1, mass)[None]
    log_total = jnp.log(mass) + sum(jnp.meshgrid(*shift, indexing="ij"))
    return sums[:-1] / sums[-1:], log_total, mass


def typical_value(v: Array, log_weights: Array) -> Array:
    """The output at the box's centre, [1, e]. Grids hold the rest, so slopes keep their digits."""
    v, log_weights = lax.stop_gradient((v, log_weights))
    heaviest = v[jnp.argmax(log_weights)][None]
    return heaviest + _matmul(jax.nn.softmax(log_weights)[None], v - heaviest)


def tolerance(dtype: np.dtype) -> float:
    """The error that a grid may make in the output, as a share of its size."""
    return 2e-5 if float_limits(dtype).bits == 32 else 1e-9


def too_faint(q: Array, k: Array) -> Array:
    """Whether the scores vary so little that a grid's rounding would swamp their derivatives."""
    variation = (jnp.abs(q).max(axis=0) * jnp.ptp(k, axis=0)).max()
    rounding = 4 * float_limits(k.dtype).eps
    return (variation > 0) & (variation * _SLACK * tolerance(k.dtype) < rounding)


def resolves(size: int, k: Array, v: Array, log_weights: Array) -> Array:
    """Whether this grid is estimated to give the output to within `tolerance`."""
    typical = typical_value(v, log_weights)
    out, log_total, mass = evaluate(size, k, v - typical, log_weights)
    number = float_limits(k.dtype)
    share, rounding = tolerance(k.dtype), 4 * number.eps
    axes = tuple(range(1, out.ndim))
    out_size = jnp.abs(out + jnp.expand_dims(typical[0], axes)).mean(axes)
    allowed = share * out_size + rounding * _matmul(jax.nn.softmax(log_weights), jnp.abs(v))
    log_noise = rounding * jnp.abs(log_total).max()
    # Along an axis where the keys agree, the slope is zero and only its rounding is left.
    is_flat = jnp.ptp(k, axis=0) == 0
    slopes = jnp.stack([_resolves_slope(out, axis, _SLACK * share) for axis in axes])
    return (
        (mass.min() >= number.tiny ** (2 / 3))
        & (log_noise <= _SLACK * share)
        & (_tail(out) <= allowed).all()
        & (slopes | is_flat).all()
        # Derivatives need the weights themselves resolved, even where the values hide them.
        & (_tail(log_total[None])[0] <= share + log_noise)
        & (_bend(log_total) <= math.pi**2 / (4 * math.log(1 / share)))
    )


def _top_degrees(size: int) -> np.ndarray:
    """The matrix that keeps, of values at the nodes, the part in the top sixth of the degrees."""
    to_coefficients, to_values = _transforms(size)
    return to_values[:, -size // 6 :] @ to_coefficients[-size // 6 :]


def _tail(grid: Array) -> Array:
    """For each of [e, size, ...], the most that the top degrees add at a node."""
    top, axes = _top_degrees(grid.shape[1]), tuple(range(1, grid.ndim))
    centred = grid - grid.mean(axes, keepdims=True)
    return jnp.max(sum(jnp.abs(_along(top, centred, axis)) for axis in axes), axes)


def _resolves_slope(grid: Array, axis: int, share: float) -> Array:
    """Whether the top degrees, which also show the rounding, add little to the mean slope."""
    size, axes = grid.shape[1], tuple(range(1, grid.ndim))
    to_coefficients, to_values = _transforms(size)
    derivative = to_values[:, :-1] @ np.polynomial.chebyshev.chebder(to_coefficients)
    slope, error = (
        jnp.abs(_along(matrix, grid, axis)).mean(axes)
        for matrix in (derivative, derivative @ _top_degrees(size))
    )
    return (error <= share * slope).all()


def _bend(log_total: Array) -> Array:
    """The furthest that the convex log_total falls below the chord between a node's neighbours.

    Each key's log-share is a linear function minus log_total. So a small bend means that no key can
    rise and fall again between two nodes, where the coefficients would never show it. A bend b is
    a Gaussian bump whose spectrum has fallen to exp(-π² / 4b) at the grid's limit.
    """
    nodes = _nodes(len(log_total))
    share = (nodes[1:-1] - nodes[2:]) / (nodes[:-2] - nodes[2:])
    rows = np.eye(len(nodes))
    gap = share[:, None] * rows[:-2] + (1 - share[:, None]) * rows[2:] - rows[1:-1]
    return jnp.stack([_along(gap, log_total, axis).max() for axis in range(log_total.ndim)]).max()


def interpolate(grid: Array, x: Array) -> Array:
    """The polynomial through the values [e, size, ...] at the nodes, at the points x [m, d]."""
    (e, size, *_), (m, d) = grid.shape, x.shape
    for axis in range(1, d + 1):
        grid = _along(_transforms(size)[0], grid, axis)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def at(x: Array) -> Array:
        first, *others = (_polynomials(coordinate, size) for coordinate in x.T)
        if not others:
            return _matmul(grid, first).T
        partial = _matmul(grid.reshape(e * size, -1), _products(others))
        terms = lax.collapse(partial.reshape(e, size, -1) * first[None], 0, 2)
        # On CPU this product is several times faster than a sum over the middle axis.
        return _matmul(jnp.repeat(jnp.eye(e, dtype=x.dtype), size, axis=1), terms).T

    return lax.map(at, cut(x, _block(size, d, e))).reshape(-1, e)[:m]


def _polynomials(x: Array, size: int) -> Array:
    """T_0(x), ..., T_(size - 1)(x)."""

    def step(pair: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], Array]:
        this, following = pair
        return (following, 2 * x * following - this), this

    return lax.scan(step, (jnp.ones_like(x), x), length=size)[1]
