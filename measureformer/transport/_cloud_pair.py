"""Two clouds on the host, and the cost of moving each atom of one to each atom of the other."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from measureformer.core import Cloud

EPS = float(np.finfo(np.float64).eps)
LONG_EPS = float(np.finfo(np.longdouble).eps)  # equals EPS where the platform has nothing wider
UNDERFLOW = 1e-150  # a distance below this, in rescaled units, may have squared to zero
BLOCK = 2**17  # costs computed at a time, so that they stay in cache

_PRODUCT_DIM = 16  # above this dimension a matrix product beats subtracting pair by pair
_CLOSE = 2.0**-10  # a square this small beside |x|² + |y|² has lost digits, and is recomputed


@dataclasses.dataclass(frozen=True)
class CloudPair:
    """Moving `source` to `target` at cost (|x - y| + position_cost·|p - q|)^power."""

    source: Cloud
    target: Cloud
    power: int = 1
    position_cost: float = 0.0

    @property
    def clouds(self) -> tuple[Cloud, Cloud]:
        return self.source, self.target

    @property
    def rounding(self) -> float:
        """A bound on the relative error of any computed cost."""
        dim = self.source.dim + positions_of(self.source).shape[1]
        return (dim + 8) * EPS / (_CLOSE / 2 if dim > _PRODUCT_DIM else 1)

    def between(self, source: Cloud, target: Cloud) -> "CloudPair":
        return dataclasses.replace(self, source=source, target=target)

    def reversed(self) -> "CloudPair":
        return self.between(self.target, self.source)

    def rescaled(self) -> tuple["CloudPair", float]:
        """The problem in units of a power of two where no square overflows, and that unit."""
        largest = max(self.position_cost, *(np.abs(c.points).max(initial=0.0) for c in self.clouds))
        unit = math.ldexp(1.0, math.frexp(largest)[1] - 1)
        source, target = (cloud.at(cloud.points / unit) for cloud in self.clouds)
        return CloudPair(source, target, self.power, self.position_cost / unit), unit

    def costs_along(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The cost of each listed pair."""
        costs = _gaps(self.source.points, self.target.points, rows, columns)
        if self.position_cost:
            shifts = _gaps(positions_of(self.source), positions_of(self.target), rows, columns)
            costs += self.position_cost * shifts
        return costs**self.power

    def cost_blocks(self, rows: Any, columns: Any) -> Iterator[tuple[slice, np.ndarray]]:
        """The costs from some atoms to others, a few of the rows at a time."""
        from scipy.spatial.distance import cdist

        x, y = self.source.points[rows], self.target.points[columns]
        height = max(16, BLOCK // len(y))
        blocks = [slice(start, start + height) for start in range(0, len(x), height)]
        if self.position_cost:
            p, q = positions_of(self.source)[rows], positions_of(self.target)[columns]
        for part, costs in zip(blocks, _squares(x, y, blocks), strict=True):
            if self.position_cost:
                costs = (np.sqrt(costs) + self.position_cost * cdist(p[part], q)) ** self.power
            elif self.power == 1:
                np.sqrt(costs, out=costs)
            yield part, costs

    def reach(self, atoms: Cloud) -> np.ndarray:
        """A number for each atom, such that a pair costs at most the sum of its two numbers."""
        middle = len(self.source) // 2
        centre = np.partition(self.source.points, middle, axis=0)[middle : middle + 1]
        radius = np.linalg.norm(atoms.points - centre, axis=1)
        shift = np.linalg.norm(positions_of(atoms) - positions_of(self.source)[:1], axis=1)
        return self.power * (radius + self.position_cost * shift) ** self.power


def positions_of(cloud: Cloud) -> np.ndarray:
    """The positions as `[n, k]` floats, with k = 0 if there are none."""
    return np.empty((len(cloud), 0)) if cloud.positions is None else cloud.positions.astype(float)


def positive_weights(cloud: Cloud) -> np.ndarray:
    """The masses in float64, for solvers that divide by them. No bound rests on these."""
    return np.maximum(cloud.masses, 1e-100).astype(np.float64)


def _gaps(x: np.ndarray, y: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """|x[rows] - y[columns]|, without holding every difference at once."""
    squares = np.empty(len(rows))
    step = max(1, BLOCK // max(1, x.shape[1]))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        difference = x.take(rows[part], axis=0) - y.take(columns[part], axis=0)
        squares[part] = np.einsum("kd,kd->k", difference, difference)
    return np.sqrt(squares)


def _squares(x: np.ndarray, y: np.ndarray, blocks: list[slice]) -> Iterator[np.ndarray]:
    """|x - y|² for each block of rows, accurate relative to itself however small it is."""
    from scipy.spatial.distance import cdist

    if x.shape[1] <= _PRODUCT_DIM:
        yield from (cdist(x[rows], y, "sqeuclidean") for rows in blocks)
        return
    centre = y.mean(axis=0)
    u, v = x - centre, y - centre
    u_norms, v_norms = np.einsum("nd,nd->n", u, u), np.einsum("nd,nd->n", v, v)
    u = np.column_stack([-2 * u, u_norms, np.ones(len(u))])
    v = np.column_stack([v, np.ones(len(v)), v_norms])
    for rows in blocks:
        squares = u[rows] @ v.T
        # Digits are lost only where |y| is near |x|, so the norm of x alone decides.
        close = np.flatnonzero(squares <= 4 * _CLOSE * u_norms[rows, None])
        if len(close) > squares.size // 8:
            squares = cdist(x[rows], y, "sqeuclidean")
        else:
            squares.flat[close] = _gaps(x[rows], y, *np.divmod(close, len(y))) ** 2
        yield squares
