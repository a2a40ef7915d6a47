"""Coarser copies of a cloud: its atoms grouped into cells, each standing at its centre of mass."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from measureformer.core import Cloud
from measureformer.transport._cloud_pair import positions_of, positive_weights
from measureformer.transport._plans import totals

_SPLIT_SHARE = 0.6  # of the cells, in each pass


class Cells(NamedTuple):
    """A partition of a cloud's atoms."""

    cloud: Cloud  # one atom for each cell
    labels: np.ndarray  # [n], the cell of each atom
    variances: np.ndarray  # [k], the mean squared distance to the cell's centre

    def parents(self, coarser: "Cells") -> np.ndarray:
        """For each cell, the one that holds it in a coarser partition."""
        parents = np.empty(len(self.cloud), np.intp)
        parents[self.labels] = coarser.labels
        return parents


def refinements(cloud: Cloud, position_cost: float, sizes: list[int]) -> Iterator[Cells]:
    """Nested partitions of these increasing sizes, or smaller where nothing more can be split.

    Each pass cuts the cells of most mass times variance at the mean of their widest axis.
    """
    from scipy.sparse import csc_array

    n, dim = cloud.points.shape
    coordinates = np.hstack([cloud.points, position_cost * positions_of(cloud)])
    weights = positive_weights(cloud)
    labels, atoms, count = np.zeros(n, np.intp), np.arange(n + 1), 1

    def moments() -> tuple[np.ndarray, ...]:
        """Each cell's mass and centre, each atom's offset, and the cells' scatter by axis."""
        total = csc_array((weights, labels, atoms), shape=(count, n))
        masses = np.bincount(labels, weights, count)[:, None]
        centres = total @ coordinates / masses
        offsets = coordinates - centres.take(labels, axis=0)
        return masses, centres, offsets, total @ np.square(offsets)

    masses, centres, offsets, scatter = moments()
    for size in sizes:
        if size >= n:
            yield Cells(cloud, atoms[:n], np.zeros(n))
            continue
        while count < size:
            widest = scatter.argmax(axis=1)[labels]
            beyond = offsets.take(atoms[:n] * offsets.shape[1] + widest) > 0
            upper_halves = np.bincount(labels, beyond, count)
            divisible = np.flatnonzero((upper_halves > 0) & (upper_halves < np.bincount(labels)))
            wanted = min(size - count, int(np.ceil(_SPLIT_SHARE * count)))
            chosen = divisible[np.argsort(-scatter.sum(axis=1)[divisible])[:wanted]]
            if not len(chosen):
                break
            renamed = np.arange(count).repeat(2)
            renamed[2 * chosen + 1] = count + np.arange(len(chosen))
            labels, count = renamed[2 * labels + beyond], count + len(chosen)
            masses, centres, offsets, scatter = moments()
        positions = centres[:, dim:] / position_cost if position_cost else None
        coarse = Cloud(np.ascontiguousarray(centres[:, :dim]), np.zeros(count), positions)
        coarse = coarse.reweighted(totals(labels, cloud.masses, count))
        yield Cells(coarse, labels, scatter.sum(axis=1) / masses[:, 0])
