"""What each tight certificate would cost. Shapes alone decide, so no machine changes a result."""

import math
from typing import NamedTuple

import jax

from measureformer.bounds._rules import RULES
from measureformer.bounds._rules._rule import ENTRYWISE
from measureformer.core import Layer, walk

_PER_SECOND = 3e10  # multiplications, in float64 on two cores
_GIBIBYTE = 2**30 / 8  # numbers
_OVERHEAD = 2e7  # of calling one layer's rule


class Price(NamedTuple):
    """Time on two cores and memory: an estimate, or a limit."""

    seconds: float
    gibibytes: float

    def within(self, limit: "Price") -> bool:
        """Whether both are within a limit."""
        return self.seconds <= limit.seconds and self.gibibytes <= limit.gibibytes

    def refusal(self, limit: "Price") -> str:
        """Say that this is too much, and what to do."""
        return (
            f"The tight certificate would take about {float(f'{self.seconds:.3g}'):,g} s and "
            f"{self.gibibytes:.3g} GiB, against seconds={limit.seconds:g} and "
            f"gibibytes={limit.gibibytes:g}. Raise those, or certify fewer tokens."
        )


class Prices:
    """The prices of the methods for one model on n tokens of some dimension."""

    def __init__(self, model: Layer, n: int, dim: int) -> None:
        layers = walk.leaves(model)
        costs = [RULES[type(layer)].cost(layer, n) for layer in layers]
        self._n, self._stages = n, len(layers)
        self._d = max([dim, *(cost.width for cost in costs)])
        self._size = n * self._d
        self._push = sum(cost.push + ENTRYWISE * self._size for cost in costs)
        self._curvature = sum(cost.curvature for cost in costs)
        self._ellipsoids = sum(cost.ellipsoids for cost in costs)
        weights = sum(math.prod(jax.numpy.shape(leaf)) for leaf in jax.tree.leaves(model))
        self._kept = weights + sum(cost.kept for cost in costs)
        self._units = sum(cost.units for cost in costs)

    def _price(self, work: float, numbers: float) -> Price:
        return Price(work / _PER_SECOND, (numbers + self._kept) / _GIBIBYTE)

    def _block_norms(self) -> float:
        return self._size**2 * (1000 + 100 * ENTRYWISE + self._d) + 20 * self._size * self._d**2

    def slopes(self) -> Price:
        """Of the constant at the centre, a column at a time."""
        numbers = (self._stages + 8) * self._size * self._d
        return self._price(self._size * self._push + self._block_norms(), numbers)

    def quadratic(self, passes: int) -> Price:
        """Of the constant by so many passes of the quadratic form."""
        each = 3 * self._size * self._push + self._curvature + self._size**3 / 4
        each += self._stages * (10 * ENTRYWISE * self._size**2 + _OVERHEAD)
        once = self._size * (self._push + self._stages * self._size * self._d) + self._block_norms()
        return self._price(
            once + passes * each, 10 * self._size**2 + 2 * self._stages * self._size * self._d
        )

    def duhamel(self) -> Price:
        """Of the constant by Duhamel's formula."""
        sources = self._n * (self._units + self._stages * self._d**2)
        work = (
            sources**2 * (self._n + 3 * ENTRYWISE) / 2 + self._stages**2 * self._size * self._push
        )
        return self._price(work, 4 * self._stages * self._size**2 + sources * self._n)

    def ellipsoids(self, passes: int, *, exact: bool) -> Price:
        """Of so many passes of the ellipsoids, with or without the exact linear part."""
        work = passes * (self._ellipsoids + self._stages * _OVERHEAD)
        if exact:
            work += self._size * (
                self._push + self._stages * self._size * (self._d / 4 + ENTRYWISE)
            )
        return self._price(work, (14 + exact * 2 * self._stages) * self._size * self._d)

    def jacobian(self) -> Price:
        """Of the best bound on the linear part of the output's move."""
        return self._price(
            self._size * self._push + self._block_norms() + self._size**3, 6 * self._size**2
        )
