"""Distances between the measures of a pair, in float64 on the host."""

import math

import numpy as np

from measureformer.core import Measure
from measureformer.probes._clouds import Cloud, Pair, by_position, on_host
from measureformer.transport._exact import wasserstein

POWERS = {"w1": 1, "w2": 2}


def bracket(mu: Cloud, nu: Cloud, power: int = 1) -> tuple[float, float]:
    """Return proven bounds on W1 or W2 between two clouds."""
    if len(mu.points) == len(nu.points) == 1:
        exact = float(np.linalg.norm(mu.points - nu.points))
        return exact, exact
    return wasserstein(mu.points, mu.weights, nu.points, nu.weights, power=power)


def paired_cost(mu: Measure, nu: Measure, power: int) -> float:
    """The cost of sending each atom to its namesake: an upper bound, infinite if masses differ."""
    first, second = on_host(mu), on_host(nu)
    if not np.array_equal(first.weights, second.weights):
        return math.inf
    return _mean_length(first.points - second.points, first.weights, power)


def witnessed_ratio(inputs: Pair, outputs: Pair, power: int) -> float:
    """A lower bound on the outputs' distance over an upper bound on the inputs'."""
    moved = _distance(*inputs, power)[1]
    image = on_host(outputs[0])
    # Rounding moves the outputs too, and over a tiny input distance that would pass for a ratio.
    size = _mean_length(image.points, image.weights, power)
    rounding = 4 * size * 2.0 ** -(52 if outputs[0].points.dtype == np.float64 else 23)
    return max(0.0, _distance(*outputs, power)[0] - rounding) / moved if moved else 0.0


def _distance(mu: Measure, nu: Measure, power: int) -> tuple[float, float]:
    """Proven bounds on W1 or W2. Measures with positions are compared position by position."""
    if mu.positions is None or nu.positions is None:
        lower, upper = bracket(on_host(mu), on_host(nu), power)
        return lower, min(upper, paired_cost(mu, nu, power))
    costs = [
        math.exp(share) * np.array(bracket(first, second, power)) ** power
        for share, first, second in by_position(mu, nu)
    ]
    lower, upper = np.sum(costs, axis=0) ** (1 / power)
    return float(lower), float(upper)


def _mean_length(vectors: np.ndarray, weights: np.ndarray, power: int) -> float:
    return float(weights @ np.linalg.norm(vectors, axis=1) ** power) ** (1 / power)
