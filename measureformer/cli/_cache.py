"""The folder of compiled programs, which lets a command's later runs skip compiling."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from typing import Any

MOST_BYTES = 256 * 2**20


@contextlib.contextmanager
def compilation_cache(*, enabled: bool) -> Iterator[None]:
    """Keep what JAX compiles in the user's cache folder, unless JAX was given a folder already."""
    import jax
    import platformdirs
    from jax.experimental.compilation_cache.compilation_cache import reset_cache

    if not enabled or jax.config.values["jax_compilation_cache_dir"]:
        yield
        return
    folder = platformdirs.user_cache_path("measureformer") / "programs"
    settings = {
        "jax_compilation_cache_dir": str(folder),
        "jax_compilation_cache_max_size": MOST_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.0,
    }
    before = {name: jax.config.values[name] for name in settings}

    def configure(values: dict[str, Any]) -> None:
        for name, value in values.items():
            jax.config.update(name, value)
        reset_cache()

    def show(message: Warning | str, *details: Any) -> None:
        if "persistent compilation cache" in str(message):
            # JAX compiles afresh when it cannot read an entry, but would never replace that entry.
            configure(before)
            shutil.rmtree(folder, ignore_errors=True)
        else:
            show_others(message, *details)

    with warnings.catch_warnings():
        show_others, warnings.showwarning = warnings.showwarning, show  # type: ignore[assignment]
        configure(settings)
        try:
            yield
        finally:
            configure(before)
