"""What the NVIDIA card at hand can do."""

import jax

from measureformer import _base


def compute_capability() -> float | None:
    """8.0 for an A100 and 9.0 for an H100. None if work does not go to a GPU."""
    if _base.platform() != "gpu":
        return None
    given = getattr(jax.devices("gpu")[0], "compute_capability", "")
    return float(given) if given[:1].isdigit() else 0.0  # other makers' cards have a name here
