"""Bring a measure into a ball."""

import jax
import jax.numpy as jnp

from measureformer._base import float_limits, keeps_float64, require_positive
from measureformer.core import Measure, moved, require_measure


@keeps_float64
def truncate(mu: Measure, radius: float) -> Measure:
    """Project every atom onto the ball |x| ≤ `radius`; weights and positions stay.

    This is the truncation Π#μ in the proofs of Cole, Nelsen and Furuya (arXiv:2610.07717). No
    measure on the ball is closer to μ: W1(μ, Π#μ) = ∫ (|x| − radius)₊ dμ. Bounds that take a
    `radius` hold for the result.

    Examples:
        >>> print(truncate(Measure([-5.0, 0.5, 3.0]), 2.0).points.ravel())
        [-2.   0.5  2. ]
    """
    require_measure(mu)
    require_positive(radius=radius)
    return moved(mu, _project(mu.points, radius))


@jax.jit
def _project(points: jax.Array, radius: jax.Array) -> jax.Array:
    # Dividing by the largest coordinate keeps the squares of heavy-tailed atoms finite.
    largest = jax.lax.stop_gradient(jnp.abs(points).max(axis=1, keepdims=True))
    largest = jnp.minimum(largest, float_limits(points.dtype).max / 8)  # or 1/largest is flushed
    scaled = jnp.where(largest > 0, points / jnp.where(largest > 0, largest, 1), 1)
    length = jnp.linalg.norm(scaled, axis=1, keepdims=True)
    projected = (radius * (scaled / length)).astype(points.dtype)
    return jnp.where(largest * length > radius, projected, points)
