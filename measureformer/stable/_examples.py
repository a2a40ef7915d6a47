"""Labelled clouds of unequal sizes, and batches of one shape drawn from them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from measureformer.core import Cloud, Measure

_MOST_ATOMS = 512
_BATCH, _BATCH_ON_A_GRID = 32, 128


class Examples:
    """A training set on the host.

    If it may `share` points, and the clouds have few distinct ones, every batch is on that grid.
    """

    def __init__(
        self, clouds: Sequence[Measure], labels: Any, batch: int | None, *, share: bool
    ) -> None:
        if isinstance(clouds, Measure):
            raise TypeError("clouds must be a list of Measures, one for each label, not a Measure.")
        self._clouds = [Cloud.of(mu, f"clouds[{index}]") for index, mu in enumerate(clouds)]
        self._labels = _checked_labels(labels, len(self._clouds))
        self.classes = int(self._labels.max()) + 1
        if len(dims := sorted({cloud.dim for cloud in self._clouds})) > 1:
            raise ValueError(f"The clouds must have one dimension, but have {dims}.")
        sizes = np.array([len(cloud) for cloud in self._clouds])
        self._width = int(min(sizes.max(), 3 * np.median(sizes), _MOST_ATOMS))
        self._grid: np.ndarray | None = None
        if share:
            points = np.concatenate([cloud.points for cloud in self._clouds])
            grid, rows = np.unique(points, axis=0, return_inverse=True)
            # On a grid each potential is computed once, and a cloud costs only a weighted sum.
            if len(grid) <= (batch or _BATCH) * self._width:
                self._grid, self._rows = grid, np.split(rows.ravel(), np.cumsum(sizes)[:-1])
        self._batch = batch or (_BATCH if self._grid is None else _BATCH_ON_A_GRID)

    def draw(self, rng: np.random.Generator, *, least: int = 1) -> tuple[np.ndarray, ...]:
        """Return a batch's points, log-weights and labels. A grid's points have no batch axis."""
        count = min(max(self._batch, least), len(self._clouds))
        chosen = rng.choice(len(self._clouds), count, replace=False)
        if self._grid is None:
            fitted = [self._clouds[k].resized(self._width, rng) for k in chosen]
            points, weights = map(np.stack, zip(*fitted, strict=True))
        else:
            points, weights = self._grid, np.zeros((count, len(self._grid)))
            for row, k in zip(weights, chosen, strict=True):
                np.add.at(row, self._rows[k], self._clouds[k].weights)
        with np.errstate(divide="ignore"):
            return points, np.log(weights), self._labels[chosen]


def _checked_labels(labels: Any, count: int) -> np.ndarray:
    labels = np.asarray(labels)
    if labels.shape != (count,):
        raise ValueError(f"Expected one label for each of {count} clouds, not {labels.shape}.")
    remedy = "Number them with np.unique(labels, return_inverse=True)."
    if count and labels.dtype.kind not in "biu":
        raise TypeError(f"labels must be integers, but are of type {labels.dtype}. {remedy}")
    present = np.unique(labels).astype(int)
    if len(present) < 2:
        raise ValueError(f"A classifier needs two or more classes, but the labels hold {present}.")
    if present[0] != 0 or present[-1] != len(present) - 1:
        raise ValueError(
            f"labels must use every number from 0 up, but they hold {len(present)} numbers from "
            f"{present[0]} to {present[-1]}. {remedy}"
        )
    return labels.astype(np.int32)
