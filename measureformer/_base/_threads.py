"""Independent jobs on all the cores, since a small compiled program keeps only one busy."""

import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax

T = TypeVar("T")
U = TypeVar("U")


def side_by_side(work: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Return `work(item)` for each item, in order, under the caller's JAX settings."""
    settings = jax.config.values

    def run(item: T) -> U:
        with (  # These settings belong to a thread.
            jax.default_device(settings["jax_default_device"]),
            jax.enable_x64(settings["jax_enable_x64"]),
            jax.default_matmul_precision(settings["jax_default_matmul_precision"]),
        ):
            return jax.block_until_ready(work(item))

    pool = ThreadPoolExecutor(os.cpu_count())
    try:
        return list(pool.map(run, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # Ctrl-C need not wait for a job
