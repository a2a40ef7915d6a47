"""Samplers: functions from a key and a size to a cloud of independent draws."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete, require_numbers, require_positive, require_sizes
from measureformer.core import Measure, as_log_weights, require_measure
from measureformer.sampling._moments import mean_and_root

Sampler = Callable[[jax.Array, int], Measure]

_FEW_ATOMS = 2**12  # among more, one float32 draw is too coarse to choose fairly


def gaussian(mean: Any, cov: Any) -> Sampler:
    """Return a sampler of the normal law N(mean, cov).

    Args:
        mean: `[d]`, or a number for d = 1.
        cov: `[d, d]`, its diagonal `[d]`, or one variance. A singular covariance gives a law on a
            subspace; it must then be concrete, not traced.

    Examples:
        >>> mu = gaussian([0.0, 1.0], 0.25)(jax.random.key(0), 100)
        >>> mu.points.shape
        (100, 2)
    """
    return _sampler(_gaussian, *mean_and_root(mean, cov))


def ball(dim: int, radius: float = 1.0) -> Sampler:
    """Return a sampler of the uniform law on the ball |x| ≤ `radius` in `dim` dimensions."""
    require_sizes(dim=dim)
    require_positive(radius=radius)
    return _sampler(_ball, radius, dim=dim)


def sphere(dim: int, radius: float = 1.0) -> Sampler:
    """Return a sampler of the uniform law on the sphere |x| = `radius` in `dim` dimensions."""
    require_sizes(dim=dim)
    require_positive(radius=radius)
    return _sampler(_sphere, radius, dim=dim)


def cube(dim: int, low: float = 0.0, high: float = 1.0) -> Sampler:
    """Return a sampler of the uniform law on the cube [`low`, `high`]^`dim`."""
    require_sizes(dim=dim)
    require_numbers(low=low, high=high)
    if is_concrete(low, high) and not -math.inf < low < high < math.inf:
        raise ValueError(f"A cube needs finite low < high, but got {low} and {high}.")
    return _sampler(_cube, low, high, dim=dim)


def student_t(dim: int, df: float, scale: float = 1.0) -> Sampler:
    """Return a sampler of the isotropic Student law, scale · Z / √(χ²(df) / df).

    Its tail falls as r^(-df), so it is not sub-Gaussian: use it as a heavy-tailed control.

    Args:
        dim: The dimension of the standard normal Z.
        df: Degrees of freedom. W1 is finite only for `df` > 1.
        scale: The law's width.
    """
    require_sizes(dim=dim)
    require_positive(df=df, scale=scale)
    return _sampler(_student_t, df, scale, dim=dim)


def mixture(samplers: Sequence[Sampler], weights: Any = None) -> Sampler:
    """Return a sampler of Σ πₖ lawₖ: each atom picks its own component at random.

    Args:
        samplers: Samplers of one dimension. Each is asked for all n atoms.
        weights: The share πₖ of each; equal by default.
    """
    samplers = [] if callable(samplers) else list(samplers)
    if not samplers or not all(map(callable, samplers)):
        raise ValueError(
            "mixture needs a list of samplers, each a function (key, n) -> Measure. "
            "To mix measures, use mf.mix."
        )
    shares = as_log_weights(weights, None, len(samplers), np.float64, item="sampler")

    def sample(key: jax.Array, n: int) -> Measure:
        choice, *keys = jax.random.split(key, len(samplers) + 1)
        clouds = [sampler(key, n) for sampler, key in zip(samplers, keys, strict=True)]
        shapes = [cloud.points.shape for cloud in clouds]
        if set(shapes) != {(n, shapes[0][1])}:
            raise ValueError(
                f"A mixture's samplers must each give {n} atoms of one dimension, "
                f"but gave points of shapes {shapes}."
            )
        if len({cloud.positions is None for cloud in clouds}) > 1:
            raise ValueError("A mixture needs positions from every sampler, or from none.")
        return _choose(choice, shares, clouds)

    return sample


def empirical(mu: Measure) -> Sampler:
    """Return a sampler that draws atoms of `mu` by their weights, with replacement.

    Draws weigh the same and keep their positions. Once n nears the number of atoms, draws repeat,
    and rates in n describe that finite set rather than the law behind it.

    Examples:
        >>> draws = empirical(Measure([3.0, 7.0], [1, 0]))(jax.random.key(0), 3)
        >>> print(draws.points.ravel())
        [3. 3. 3.]
    """
    require_measure(mu)

    def sample(key: jax.Array, n: int) -> Measure:
        require_sizes(n=n)
        return _resample(key, int(n), mu)

    return sample


def _sampler(draw: Callable[..., jax.Array], *parameters: Any, dim: int | None = None) -> Sampler:
    width = len(parameters[0]) if dim is None else int(dim)

    def sample(key: jax.Array, n: int) -> Measure:
        require_sizes(n=n)
        return _draw(draw, key, (int(n), width), parameters)

    return sample


# Parameters are traced, so all laws of one kind share one compilation for each shape.
@functools.partial(jax.jit, static_argnums=(0, 2))
def _draw(
    draw: Callable[..., jax.Array], key: jax.Array, shape: tuple[int, int], parameters: Any
) -> Measure:
    return Measure(draw(key, shape, *parameters))


def _gaussian(key: jax.Array, shape: tuple[int, int], mean: Any, root: Any) -> jax.Array:
    noise = jax.random.normal(key, shape, root.dtype)
    return mean[None] + jnp.matmul(noise, root.T, precision="highest")


def _sphere(key: jax.Array, shape: tuple[int, int], radius: Any) -> jax.Array:
    noise = jax.random.normal(key, shape)
    return radius * noise / jnp.linalg.norm(noise, axis=1, keepdims=True)


def _ball(key: jax.Array, shape: tuple[int, int], radius: Any) -> jax.Array:
    # Dropping two coordinates of a uniform point on a sphere leaves a uniform point in a ball.
    n, dim = shape
    return _sphere(key, (n, dim + 2), radius)[:, :dim]


def _cube(key: jax.Array, shape: tuple[int, int], low: Any, high: Any) -> jax.Array:
    # Halving is exact, and keeps the width from overflowing.
    return 2 * (low / 2 + (high / 2 - low / 2) * jax.random.uniform(key, shape))


def _student_t(key: jax.Array, shape: tuple[int, int], df: Any, scale: Any) -> jax.Array:
    first, second = jax.random.split(key)
    log_variance = jnp.log(df / 2) - jax.random.loggamma(second, df / 2, (shape[0], 1))
    return scale * jax.random.normal(first, shape) * jnp.exp(log_variance / 2)


@jax.jit
def _choose(key: jax.Array, log_shares: jax.Array, clouds: list[Measure]) -> Measure:
    n = len(clouds[0].points)
    labels = jax.random.categorical(key, log_shares, shape=(n,))
    points, log_weights, positions = jax.tree.map(
        lambda *rows: jnp.stack(rows)[labels, jnp.arange(n)],
        *((cloud.points, cloud.log_weights, cloud.positions) for cloud in clouds),
    )
    return Measure(points, log_weights=log_weights, positions=positions)


@functools.partial(jax.jit, static_argnums=1)
def _resample(key: jax.Array, n: int, mu: Measure) -> Measure:
    # Padding goes last, so that rounding in the running sum can never select it.
    real = ~jnp.isneginf(mu.log_weights)
    order = jnp.argsort(~real, stable=True)
    rows = order[jnp.minimum(_draw_indices(key, n, mu.weights[order]), real.sum() - 1)]
    return Measure(mu.points[rows], positions=None if mu.positions is None else mu.positions[rows])


def _draw_indices(key: jax.Array, n: int, weights: jax.Array) -> jax.Array:
    """Invert the running sum of the weights: over blocks of them, and then within the block."""
    size = 1 if len(weights) <= _FEW_ATOMS else 2 ** (len(weights).bit_length() // 2)
    within = jnp.cumsum(jnp.pad(weights, (0, -len(weights) % size)).reshape(-1, size), axis=1)
    totals = jnp.cumsum(within[:, -1])
    levels = totals[-1] * jax.random.uniform(key, (n,), totals.dtype)
    blocks = jnp.searchsorted(totals, levels, side="right")
    # A draw is a multiple of eps, which can exceed a weight. A second draw fills the gaps.
    fine = jax.random.uniform(jax.random.fold_in(key, 1), (n,), totals.dtype)
    rest = levels - jnp.pad(totals, (1, 0))[blocks] + jnp.finfo(totals.dtype).eps * fine
    offsets = jnp.zeros_like(blocks)
    for power in reversed(range(size.bit_length() - 1)):
        offsets += 2**power * (within[blocks, offsets + 2**power - 1] <= rest)
    return blocks * size + offsets
