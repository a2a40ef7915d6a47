"""A measure on the host, for all that is computed in NumPy."""

import copy
import dataclasses
import functools
from typing import Any, Self

import numpy as np

from measureformer._base import is_concrete
from measureformer.core._measure import Measure, require_measure, written_weights

_LEAST_MASS = np.finfo(np.longdouble).tiny


@dataclasses.dataclass(frozen=True, eq=False)
class Cloud:
    """A measure in NumPy float64.

    `of` and `weighted` check their input and drop its padding, so code that receives their result
    need do neither. The constructor checks nothing, and its arrays may have leading batch axes.
    """

    points: np.ndarray  # [n, d]
    log_weights: np.ndarray  # [n], normalised to within rounding
    positions: np.ndarray | None = None  # [n, k], int64
    rows: np.ndarray | None = None  # [n], where each atom was in the checked input
    exact_weights: np.ndarray | None = None  # [n], of any sum, if the logarithms came from them

    @classmethod
    def of(cls, mu: Measure, name: str = "mu") -> Self:
        """Return the atoms of `mu` that have mass, with their log-weights bit for bit."""
        require_measure(mu, name)
        if not is_concrete(mu):
            raise TypeError(
                f"This is computed in float64 on the host, and JAX is tracing {name}. "
                "Call it outside jit, vmap and grad."
            )
        return cls.with_padding(mu)._support(name)

    @classmethod
    def as_written(cls, mu: Measure, name: str = "mu") -> Self | None:
        """Return the same atoms with the weights that `mu` was given, if it still knows them."""
        cloud, written = cls.of(mu, name), written_weights(mu)
        if written is None:
            return None
        return cloud.reweighted(np.maximum(written.masses()[cloud.rows], _LEAST_MASS))

    @classmethod
    def weighted(cls, points: Any, weights: Any, name: str = "the cloud") -> Self:
        """Return the `[n, d]` points whose weight is positive. The weights may have any sum."""
        points, weights = np.asarray(points, np.float64), np.asarray(weights, np.longdouble)
        if points.ndim != 2 or weights.shape != points.shape[:1]:
            raise ValueError(
                f"Expected points [n, d] and weights [n], got {points.shape} and {weights.shape}."
            )
        with np.errstate(divide="ignore", invalid="ignore"):
            return cls(points, np.zeros(len(points))).reweighted(weights)._support(name)

    @classmethod
    def with_padding(cls, mu: Measure) -> Self:
        """Return a measure, or a stack of them, row for row and unchecked."""
        points, log_weights = (np.asarray(a, np.float64) for a in (mu.points, mu.log_weights))
        if mu.positions is None:
            return cls(points, log_weights)
        positions = np.asarray(mu.positions, np.int64).reshape(*log_weights.shape, -1)
        return cls(points, log_weights, positions)

    def __len__(self) -> int:
        return self.points.shape[-2]

    @property
    def dim(self) -> int:
        """The points' dimension d."""
        return self.points.shape[-1]

    @property
    def radius(self) -> float:
        """The radius of the smallest ball about the origin that holds the points."""
        return float(np.linalg.norm(self.points, axis=-1).max())

    @property
    def weights(self) -> np.ndarray:
        """The weights, which sum to 1 in float64 even if their logarithms were float32."""
        weights = np.exp(self.log_weights)
        return weights / weights.sum(axis=-1, keepdims=True)

    @functools.cached_property
    def masses(self) -> np.ndarray:
        """The weights in extended precision, for exact transport. Only padding has mass 0."""
        masses = self.exact_weights
        if masses is None:
            masses = np.exp(self.log_weights.astype(np.longdouble))
            masses[(masses == 0) & (self.log_weights > -np.inf)] = _LEAST_MASS
        return masses / np.sort(masses).sum(axis=-1, keepdims=True)  # the same in any order

    def at(self, points: np.ndarray) -> Self:
        """Return the same atoms at new points."""
        moved = copy.copy(self)  # keeps the cached masses
        vars(moved)["points"] = points
        return moved

    def take(self, atoms: Any) -> Self:
        """Return some of the atoms, chosen by indices, a mask or a slice."""
        fields = (getattr(self, field.name) for field in dataclasses.fields(self))
        return type(self)(*(None if array is None else array[atoms] for array in fields))  # type: ignore[arg-type]

    def reweighted(self, weights: np.ndarray) -> Self:
        """Return the same atoms with new weights, of any positive sum."""
        weights = np.asarray(weights, np.longdouble)
        log_weights = (np.log(weights) - np.log(np.abs(weights).sum())).astype(np.float64)
        return dataclasses.replace(self, log_weights=log_weights, exact_weights=weights)

    def resized(self, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Return so many points and their weights: with padding, or a stratified sample."""
        slots = np.arange(size)
        if len(self) <= size:
            rows = np.minimum(slots, len(self) - 1)
            return self.points[rows], self.weights[rows] * (slots < len(self))
        levels = (slots + rng.random(size)) / size
        rows = np.searchsorted(np.cumsum(self.weights)[:-1], levels, side="right")
        return self.points[rows], np.full(size, 1 / size)

    def _support(self, name: str) -> Self:
        real = self.log_weights != -np.inf
        if not (real.any() and np.isfinite(self.log_weights[real]).all()):
            raise ValueError(
                f"The weights of {name} must not be NaN, infinite, negative or all zero."
            )
        support = dataclasses.replace(self, rows=np.arange(len(self))).take(real)
        if not np.isfinite(support.points).all():
            raise ValueError(
                f"Found NaN or an infinity in a point of {name}. Remove it, or give it weight 0."
            )
        return support
