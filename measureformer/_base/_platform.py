"""Where JAX computes, and what its floats can do there."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp


def platform() -> str:
    """Return "cpu", "gpu" or "tpu": the kind of device that takes new work."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return device if isinstance(device, str) else device.platform


def is_imitated(dtype: Any) -> bool:
    """Whether an array of this type may have been a TPU's pair of float32s, wherever it is now."""
    return dtype == jnp.float64 and jax.default_backend() == "tpu"


def float_limits(dtype: Any) -> Any:
    """Return the `finfo` that work on the device can rely on.

    A TPU's float64 is a pair of float32s. It has their range, and no promise of more precision.
    """
    return jnp.finfo(jnp.float32 if is_imitated(dtype) and platform() == "tpu" else dtype)


@contextlib.contextmanager
def true_float64() -> Iterator[None]:
    """Enable float64 in this block. A TPU only imitates it, so there the work goes to the host."""
    host = jax.default_device("cpu") if platform() == "tpu" else contextlib.nullcontext()
    with jax.enable_x64(True), host:
        yield
