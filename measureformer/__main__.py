"""The `measureformer` program, which also runs as `python -m measureformer`."""

import gc
import os
import sys
from importlib.metadata import version

from measureformer.cli import INTERRUPTED, main


def run() -> None:
    """Run the command line, and end the process with its status."""
    _start_quickly()
    status = main()
    if status == INTERRUPTED:
        # XLA may still be compiling on another thread, which crashes if Python shuts down first.
        try:
            sys.stdout.flush()
        finally:
            os._exit(status)
    sys.exit(status)


def _start_quickly() -> None:
    """Settings for the whole process, which a program may choose and a library may not."""
    # POT imports every array library that it finds, though we hand it only NumPy arrays.
    for library in "PYTORCH", "TENSORFLOW", "CUPY", "JAX":
        os.environ.setdefault(f"POT_BACKEND_DISABLE_{library}", "1")
    if version("jaxlib").startswith("0.10."):  # XLA aborts on a flag that it does not know
        # The older code generator compiles our many small programs in two thirds of the time.
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"--xla_cpu_use_fusion_emitters=false {flags}".strip()
    # Tracing makes millions of long-lived objects, which each collection would walk again.
    gc.set_threshold(200_000, 50, 100)


if __name__ == "__main__":
    run()
