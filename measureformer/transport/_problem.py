"""A transport problem on the host: float64 points, extended-precision masses."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from measureformer.transport._atoms import BAD_POINT

EPS = float(np.finfo(np.float64).eps)
LONG_EPS = float(np.finfo(np.longdouble).eps)  # equals EPS where the platform has nothing wider

_BLOCK = 2**17  # costs computed at a time, so that they stay in cache
_PRODUCT_DIM = 16  # above this dimension a matrix product beats subtracting pair by pair
_CLOSE = 2.0**-10  # a square this small beside |x|² + |y|² has lost digits, and is recomputed


class Cloud(NamedTuple):
    """Atoms of positive mass."""

    points: np.ndarray  # [n, d]
    positions: np.ndarray  # [n, k]; k = 0 when positions cost nothing
    mass: np.ndarray  # [n], longdouble
    origin: np.ndarray  # [n], the row that each atom had in the caller's arrays

    @property
    def size(self) -> int:
        return len(self.mass)

    def take(self, rows: Any) -> "Cloud":
        return Cloud(*(field[rows] for field in self))

    def normalised(self) -> "Cloud":
        return self._replace(mass=self.mass / np.sort(self.mass).sum())  # the same in any order


class Plan(NamedTuple):
    """A sparse coupling: `mass[k]` goes from atom `rows[k]` to atom `columns[k]`."""

    rows: np.ndarray
    columns: np.ndarray
    mass: np.ndarray


def cloud(points: Any, weights: Any, positions: Any = None) -> Cloud:
    """Drops the padding and normalises the rest, or raises if that leaves no measure."""
    points = np.asarray(points, np.float64)
    mass = np.asarray(weights, np.longdouble)
    if points.ndim != 2 or mass.shape != points.shape[:1]:
        raise ValueError(
            f"Expected points [n, d] and weights [n], got {points.shape} and {mass.shape}."
        )
    if not (np.isfinite(mass).all() and (mass >= 0).all() and mass.any()):
        raise ValueError("Weights must be finite and non-negative, and not all zero.")
    if positions is None:
        positions = np.empty((len(mass), 0))
    whole = Cloud(points, np.asarray(positions, np.float64), mass, np.arange(len(mass)))
    support = whole.take(mass > 0)
    if not np.isfinite(support.points).all():
        raise ValueError(BAD_POINT)
    return support.normalised()


@dataclasses.dataclass(frozen=True)
class Problem:
    """Moving `source` to `target` at cost (|x - y| + position_cost·|p - q|)^power."""

    source: Cloud
    target: Cloud
    power: int = 1
    position_cost: float = 0.0

    @property
    def pairs(self) -> int:
        return self.source.size * self.target.size

    @property
    def rounding(self) -> float:
        """A bound on the relative error of any computed cost."""
        dim = self.source.points.shape[1] + self.source.positions.shape[1]
        return (dim + 8) * EPS / (_CLOSE / 2 if dim > _PRODUCT_DIM else 1)

    def between(self, source: Cloud, target: Cloud) -> "Problem":
        return dataclasses.replace(self, source=source, target=target)

    def reversed(self) -> "Problem":
        return self.between(self.target, self.source)

    def rescaled(self) -> tuple["Problem", float]:
        """The problem in units of a power of two where no square overflows, and that unit."""
        clouds = self.source, self.target
        largest = max(self.position_cost, *(np.abs(c.points).max(initial=0.0) for c in clouds))
        unit = math.ldexp(1.0, math.frexp(largest)[1] - 1)
        source, target = (c._replace(points=c.points / unit) for c in clouds)
        return Problem(source, target, self.power, self.position_cost / unit), unit

    def costs_along(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """The cost of each listed pair."""
        costs = _gaps(self.source.points, self.target.points, rows, columns)
        if self.position_cost:
            shifts = _gaps(self.source.positions, self.target.positions, rows, columns)
            costs += self.position_cost * shifts
        return costs**self.power

    def cost_blocks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """The cost matrix, a few rows at a time."""
        from scipy.spatial.distance import cdist

        height = max(16, _BLOCK // self.target.size)
        blocks = [slice(start, start + height) for start in range(0, self.source.size, height)]
        squares = _squares(self.source.points, self.target.points, blocks)
        for rows, costs in zip(blocks, squares, strict=True):
            if self.position_cost:
                shifts = cdist(self.source.positions[rows], self.target.positions)
                costs = (np.sqrt(costs) + self.position_cost * shifts) ** self.power
            elif self.power == 1:
                np.sqrt(costs, out=costs)
            yield rows, costs

    def reach(self, atoms: Cloud) -> np.ndarray:
        """A number for each atom, such that a pair costs at most the sum of its two numbers."""
        middle = self.source.size // 2
        centre = np.partition(self.source.points, middle, axis=0)[middle : middle + 1]
        radius = np.linalg.norm(atoms.points - centre, axis=1)
        shift = np.linalg.norm(atoms.positions - self.source.positions[:1], axis=1)
        return self.power * (radius + self.position_cost * shift) ** self.power


def _gaps(x: np.ndarray, y: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """|x[rows] - y[columns]|, without holding every difference at once."""
    squares = np.empty(len(rows))
    step = max(1, _BLOCK // max(1, x.shape[1]))
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        difference = x[rows[part]] - y[columns[part]]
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
