"""The arithmetic that the layers' constants rest on."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from measureformer import bounds
from measureformer._base import require_positive


def widest(*arrays: Any) -> Any:
    """Return the type to compute in: that of the arrays, and at least float32."""
    return jnp.result_type(*jax.tree.leaves(arrays), jnp.float32)


@jax.jit
def spectral_bound(matrix: jax.Array) -> jax.Array:
    """Return an upper bound on a matrix's norm, within 0.7% of it up to rank 1,024."""
    with jax.default_matmul_precision("highest"):
        return bounds.spectral_bound(matrix.astype(widest(matrix)))


def length(vector: jax.Array) -> jax.Array:
    """Return an upper bound on a vector's length, with a finite derivative at 0."""
    return spectral_bound(vector.reshape(-1, 1))


def larger(first: Any, second: Any) -> jax.Array:
    """Return the maximum. That of JAX loses its derivative if XLA recomputes one side."""
    return jnp.where(first < second, second, first)


def smaller(first: Any, second: Any) -> jax.Array:
    """Likewise the minimum."""
    return -larger(-first, -second)


def share_within(constant: jax.Array, budget: Any) -> jax.Array:
    """Return min(1, `budget` / `constant`), with a finite derivative at a constant of 0."""
    is_over = constant > budget
    return jnp.where(is_over, budget / jnp.where(is_over, constant, 1), 1)


def as_length(value: Any, name: str) -> float:
    """Return a static, positive length as a float."""
    require_positive(**{name: value})
    if math.isinf(1 / float(value)):
        raise ValueError(f"{name} is too small to divide by: {value}. Rescale the points.")
    return float(value)
