"""Each activation with its first three derivatives, and their largest values on an interval."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from measureformer.bounds._arrays import Array, library, special

# Beyond this every derivative has reached its limit, and powers of z could overflow.
_FAR = 800.0


@dataclasses.dataclass(frozen=True)
class Activation:
    """A function f of one number.

    Attributes:
        apply: f.
        derivatives: Gives f', f'' and f'''.
        steepest: The largest |f'|, rounded up.
        has_kink: Whether it is ReLU, whose higher derivatives say nothing about its kink.
    """

    apply: Callable[[Array], Array]
    derivatives: Callable[[Array], tuple[Array, Array, Array]]
    steepest: float
    has_kink: bool = False

    def derivative(self, order: int, z: Array) -> Array:
        """Return the derivative of order 1, 2 or 3."""
        return self.derivatives(library(z).clip(z, -_FAR, _FAR))[order - 1]

    def largest(self, order: int, z: Array, reach: Array) -> Array:
        """Return the largest size of a derivative within `reach` of z: at an end, or at a peak."""
        xp = library(z, reach)
        ends = (abs(self.derivative(order, z + side * reach)) for side in (-1, 1))
        largest = xp.maximum(*ends)
        for place, height in _peaks(self, order):
            largest = xp.where(abs(z - place) <= reach, xp.maximum(largest, height), largest)
        return largest


@functools.cache
def _peaks(activation: Activation, order: int) -> list[tuple[float, float]]:
    """The local maxima of a derivative's size. Outside ±12 it only falls."""

    def size(z: np.ndarray) -> np.ndarray:
        return abs(activation.derivative(order, z))

    grid = np.linspace(-12, 12, 2401)
    sizes = size(grid)
    places = grid[1:-1][(sizes[1:-1] > sizes[:-2]) & (sizes[1:-1] >= sizes[2:])]
    for width in 1e-2, 1e-4, 1e-6:
        near = places[:, None] + np.linspace(-width, width, 201)
        places = near[np.arange(len(near)), size(near).argmax(axis=1)]
    return [(float(place), float(size(place)) * (1 + 1e-12)) for place in places]


def _relu(z: Array) -> tuple[Array, Array, Array]:
    return (z > 0).astype(z.dtype), 0 * z, 0 * z


def _gelu(z: Array) -> tuple[Array, Array, Array]:
    density = library(z).exp(-z * z / 2) / math.sqrt(2 * math.pi)
    return special(z).ndtr(z) + z * density, (2 - z * z) * density, (z * z - 4) * z * density


def _sigmoid(u: Array) -> tuple[Array, Array, Array, Array]:
    """σ and three derivatives, with no cancellation in the tails."""
    up, down = special(u).expit(u), special(u).expit(-u)
    slope = up * down
    return up, slope, slope * (down - up), slope * (1 - 6 * slope)


def _tanh(z: Array) -> tuple[Array, Array, Array]:
    _, first, second, third = _sigmoid(2 * z)
    return 4 * first, 8 * second, 16 * third


def _self_gated(linear: float, cubic: float, steepest: float) -> Activation:
    """The activation z σ(linear · z + cubic · z³)."""

    def apply(z: Array) -> Array:
        near = library(z).clip(z, -_FAR, _FAR)
        return z * special(z).expit(near * (linear + cubic * near * near))

    def derivatives(z: Array) -> tuple[Array, Array, Array]:
        s0, s1, s2, s3 = _sigmoid(z * (linear + cubic * z * z))
        u1, u2, u3 = linear + 3 * cubic * z * z, 6 * cubic * z, 6 * cubic
        g1, g2, g3 = s1 * u1, s2 * u1**2 + s1 * u2, s3 * u1**3 + 3 * s2 * u1 * u2 + s1 * u3
        return s0 + z * g1, 2 * g1 + z * g2, 3 * g2 + z * g3

    return Activation(apply, derivatives, steepest)


_GELU_GAIN = 2 * math.sqrt(2 / math.pi)

ACTIVATIONS = {
    "relu": Activation(lambda z: library(z).maximum(z, 0), _relu, 1.0, has_kink=True),
    "gelu": Activation(lambda z: z * special(z).ndtr(z), _gelu, 1.12891),
    "gelu_tanh": _self_gated(_GELU_GAIN, 0.044715 * _GELU_GAIN, 1.12900),
    "silu": _self_gated(1.0, 0.0, 1.09984),
    "tanh": Activation(lambda z: library(z).tanh(z), _tanh, 1.0),
}
