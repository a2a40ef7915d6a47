"""Random numbers on the host, from a JAX key."""

import jax
import numpy as np


def generator(key: jax.Array) -> np.random.Generator:
    """Return the NumPy generator that `key` seeds."""
    require_key(key)
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def require_key(key: object) -> None:
    """Raise unless `key` is a JAX key that can be read now."""
    if isinstance(key, jax.core.Tracer):
        raise TypeError("This function draws with NumPy on the host: call it outside jit and vmap.")
    if not isinstance(key, jax.Array | np.ndarray):
        raise TypeError(
            f"key must be a JAX key, but got {type(key).__name__}. "
            "Make one with jax.random.key(seed)."
        )
