"""Where JAX computes."""

import contextlib
from collections.abc import Iterator

import jax


def platform() -> str:
    """Return "cpu", "gpu" or "tpu": the kind of device that takes new work."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return device if isinstance(device, str) else device.platform


@contextlib.contextmanager
def true_float64() -> Iterator[None]:
    """Enable float64 in this block. A TPU only imitates it, so there the work goes to the host."""
    host = jax.default_device("cpu") if platform() == "tpu" else contextlib.nullcontext()
    with jax.enable_x64(True), host:
        yield
