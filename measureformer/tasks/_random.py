"""Seeds and sizes, shared by the generators."""

import numbers

import jax
import numpy as np

from measureformer import _base

Key = jax.Array | int | np.random.Generator


def generator(key: Key) -> np.random.Generator:
    """Turn a JAX key or a seed into a NumPy generator. A generator passes through."""
    if isinstance(key, np.random.Generator | int | np.integer):
        return np.random.default_rng(key)
    return _base.generator(key)


def check_whole(name: str, value: object, least: int) -> None:
    """Refuse anything but an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
