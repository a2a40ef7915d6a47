"""Where JAX computes."""

import jax


def platform() -> str:
    """Return "cpu", "gpu" or "tpu": the kind of device that takes new work."""
    device = jax.config.values["jax_default_device"] or jax.default_backend()
    return device if isinstance(device, str) else device.platform
