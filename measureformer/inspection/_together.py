"""Independent searches side by side.

A small model's programs keep one core busy at most, and so does compiling them.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax

from measureformer import probes
from measureformer._base import stage
from measureformer.core import Layer
from measureformer.inspection._findings import affordable
from measureformer.inspection._tokens import is_small


def together(model: Layer, label: str, *jobs: Callable[[], Any]) -> list[Any]:
    """Run jobs that probe `model`, and return their results in order. Put the longest first."""
    import ot  # noqa: F401  It loads SciPy, which two threads must not import at once.

    device = jax.config.values["jax_default_device"]

    def run(job: Callable[[], Any]) -> Any:
        with jax.default_device(device), probes.precise():  # JAX's settings belong to a thread
            return job()

    # The warning filters belong to the process, so they are set and restored from here.
    with stage(label), affordable():
        if not is_small(model):
            return [run(job) for job in jobs]
        pool = ThreadPoolExecutor(os.cpu_count())
        try:
            return list(pool.map(run, jobs))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for a search
