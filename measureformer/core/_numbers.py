"""Checks on the single numbers that functions take as options."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from measureformer.core._pytree import is_concrete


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
