"""What every study shares: its scales, and finished cells kept on disk so that it can resume."""

import dataclasses
import hashlib
import json
import numbers
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from measureformer.results._files import require_writable, write_atomically
from measureformer.results._serial import plain

Scale = Literal["smoke", "default", "full"]
Directory = str | os.PathLike[str] | None
T = TypeVar("T")


def at_scale(scale: str, settings: Mapping[str, T]) -> T:
    """Return a study's settings for `scale`."""
    if scale not in settings:
        raise ValueError(f"Unknown scale {scale!r}; choose from {list(settings)}.")
    return settings[scale]


def require_seed(seed: int) -> None:
    """Raise unless both JAX and NumPy take `seed`."""
    if not isinstance(seed, numbers.Integral) or not 0 <= seed < 2**31:
        raise ValueError(f"seed must be a whole number from 0 to {2**31 - 1}, but got {seed!r}.")


@dataclasses.dataclass(frozen=True)
class Cells:
    """The independent pieces of a study, each stored under a digest of all that determines it.

    Attributes:
        directory: The study's output folder. With None, nothing is kept.
    """

    directory: Directory

    def __post_init__(self) -> None:
        if self.directory is not None:
            require_writable(self.directory)

    def get(self, name: str, config: Any, compute: Callable[[], Any]) -> Any:
        """Return `compute()` as plain JSON data, from disk if this cell has finished before."""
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
        """Return a folder name of this cell's own, for training checkpoints."""
        if self.directory is None:
            return None
        digest = hashlib.sha256(json.dumps(plain(config), sort_keys=True).encode()).hexdigest()
        return Path(self.directory) / "cells" / f"{name}-{digest[:12]}"
