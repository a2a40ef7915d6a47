"""Print the wheels that compile for `cuda` or for `tpu`, at the versions that suit this JAX."""

import sys
from importlib.metadata import requires, version

if __name__ == "__main__":
    plugin = [f"jax-cuda13-{part}=={version('jaxlib')}" for part in ("plugin", "pjrt")]
    wheels = {
        "cuda": [*plugin, "nvidia-cuda-nvcc==13.0.*", "nvidia-nvvm==13.0.*"],
        "tpu": [line.split(";")[0] for line in requires("jax") if line.startswith("libtpu")][:1],
    }
    print(*wheels[sys.argv[1]])
