"""Checks on the numbers, sizes, seeds and keys that functions take."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base._pytree import is_concrete


def require_numbers(**numbers: Any) -> None:
    """Raise unless each argument is one real number, traced or not."""
    for name, number in numbers.items():
        array = number if hasattr(number, "dtype") else np.asarray(number)
        real = any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer))
        if array.ndim != 0 or not real:
            raise TypeError(f"{name} must be one number, but got {number!r}.")


def require_positive(**numbers: Any) -> None:
    """Raise unless each argument is a finite number above 0, as far as tracing shows."""
    require_numbers(**numbers)
    for name, number in numbers.items():
        if is_concrete(number) and not 0 < number < math.inf:
            raise ValueError(f"{name} must be finite and positive, but got {number}.")


def require_not_negative(**numbers: Any) -> None:
    """Raise unless each argument is a finite number, 0 or more, as far as tracing shows."""
    require_numbers(**numbers)
    for name, number in numbers.items():
        if is_concrete(number) and not 0 <= number < math.inf:
            raise ValueError(f"{name} must be finite and not negative, but got {number}.")


def require_sizes(**sizes: Any) -> None:
    """Raise unless each argument is a positive integer."""
    for name, size in sizes.items():
        if not hasattr(size, "__index__") or size < 1:
            raise ValueError(f"{name} must be a positive integer, but got {size!r}.")


def require_seed(seed: int, name: str = "seed") -> None:
    """Raise unless both JAX and NumPy take `seed`."""
    if not isinstance(seed, int | np.integer) or not 0 <= seed < 2**31:
        raise ValueError(f"{name} must be a whole number from 0 to {2**31 - 1}, but got {seed!r}.")


def require_key(key: object) -> None:
    """Raise unless `key` is a JAX key that can be read now."""
    if isinstance(key, jax.core.Tracer):
        raise TypeError("This function draws with NumPy on the host: call it outside jit and vmap.")
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(
            f"key must be a JAX key, but got {type(key).__name__}. "
            "Make one with jax.random.key(seed)."
        )


def generator(key: jax.Array) -> np.random.Generator:
    """Return the NumPy generator that `key` seeds."""
    require_key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))
