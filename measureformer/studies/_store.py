"""What every study shares: its scales, and finished pieces kept on disk so that it can resume."""

import dataclasses
import functools
import hashlib
import importlib.metadata
import json
import os
import platform
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

import jax

from measureformer._base import plain, require_writable, write_atomically

Scale = Literal["smoke", "default", "full"]
Directory = str | os.PathLike[str] | None
T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]
# The libraries whose arithmetic or random numbers reach a study's results.
_LIBRARIES = ("diffrax", "flax", "jax", "jaxlib", "numpy", "optax", "ott-jax", "pot", "scipy")


def at_scale(scale: str, settings: Mapping[str, T]) -> T:
    """Return a study's settings for `scale`."""
    if scale not in settings:
        raise ValueError(f"Unknown scale {scale!r}; choose from {list(settings)}.")
    return settings[scale]


@dataclasses.dataclass(frozen=True)
class Store:
    """The independent pieces of a study, each stored under a digest of all that determines it.

    That is its configuration, this package's files, the libraries' versions, the kind of device
    and JAX's precision. If any of them changes, the piece is computed again.

    Attributes:
        directory: The study's output folder. With None, nothing is kept.
    """

    directory: Directory

    def __post_init__(self) -> None:
        if self.directory is not None:
            require_writable(self.directory)

    def get(self, name: str, config: Any, compute: Callable[[], Any]) -> Any:
        """Return `compute()` as plain JSON data, from disk if this piece has finished before."""
        stem = self.scratch(name, config)
        if stem is None:
            return plain(compute())
        path = stem.with_name(f"{stem.name}.json")
        try:
            return json.loads(path.read_bytes())["result"]
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            pass
        result = plain(compute())
        write_atomically(path, json.dumps({"config": plain(config), "result": result}))
        return result

    def scratch(self, name: str, config: Any) -> Path | None:
        """Return a folder name of this piece's own, for training checkpoints."""
        if self.directory is None:
            return None
        key = json.dumps([plain(config), _code_digest(), _environment()], sort_keys=True)
        digest = hashlib.sha256(key.encode()).hexdigest()
        return Path(self.directory) / "cells" / f"{name}-{digest[:12]}"


@functools.cache  # the code that runs is the code that was imported, whatever is edited later
def _code_digest() -> str:
    """Digest the package's sources and the texts that studies read."""
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE.rglob("*")):
        if path.suffix in (".py", ".txt") and path.is_file():
            digest.update(path.relative_to(_PACKAGE).as_posix().encode())
            digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _environment() -> dict[str, Any]:
    settings = "jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl"
    return {
        "python": platform.python_version(),
        "device": jax.devices()[0].device_kind,
        **{name: getattr(jax.config, name) for name in settings},
        **{name: _version(name) for name in ("measureformer", *_LIBRARIES)},
    }


def _version(library: str) -> str | None:
    try:
        return importlib.metadata.version(library)
    except importlib.metadata.PackageNotFoundError:
        return None
