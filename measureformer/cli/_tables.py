"""The flags that say how to read point files."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import measureformer as mf

if TYPE_CHECKING:
    from measureformer.io import PointFile


@dataclasses.dataclass(frozen=True)
class Tables:
    """How to read point files. Each is worked out from the file by default.

    Attributes:
        columns: The coordinates, as names or numbers from 0, with commas between: x,y.
        weights: The column of weights, or "none" for equal weights.
        delimiter: One character, or "tab".
        decimal: The decimal mark.
        header: Whether the first row names the columns.
    """

    columns: str | None = None
    weights: str | None = None
    delimiter: str | None = None
    decimal: Literal[".", ","] | None = None
    header: Literal["yes", "no"] | None = None

    def read(self, *paths: Path) -> list[PointFile]:
        """Read point files, with their columns matched by name."""
        from measureformer.io import read_matched

        return read_matched(
            paths,
            columns=None if self.columns is None else [c.strip() for c in self.columns.split(",")],
            weights=False if self.weights == "none" else self.weights,
            delimiter=self.delimiter,
            decimal=self.decimal,
            header=None if self.header is None else self.header == "yes",
        )


def standardized(mu: mf.Measure) -> mf.Measure:
    """Give each column mean 0 and variance 1."""
    import numpy as np

    points, weights = np.asarray(mu.points), np.exp(np.asarray(mu.log_weights))
    weights /= weights.sum()
    # Scaling by a power of two is exact, and keeps the squares from overflowing.
    points = np.ldexp(points, -np.frexp(np.abs(points).max(axis=0))[1])
    points -= weights @ points
    spread = np.sqrt(weights @ points**2)
    constant = np.ptp(points[weights > 0], axis=0) == 0
    return mf.Measure(np.where(constant, 0, points / np.where(constant, 1, spread)), weights)
