"""The `dtype` option of `load` and `from_pretrained`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def float_type(dtype: Any) -> np.dtype:
    """Return the float type that the user asked for, if JAX can hold it; None is JAX's default."""
    if dtype is None or dtype is float:
        return jax.dtypes.canonicalize_dtype(float)
    dtype = jnp.dtype(dtype)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise ValueError(f"dtype must be a floating type, such as float32, but got {dtype}.")
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(
            f"JAX would round {dtype} weights to float32. "
            "Load and use the model inside `with jax.enable_x64(True):`."
        )
    return dtype
