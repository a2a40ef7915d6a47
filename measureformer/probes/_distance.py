"""Distances between the measures of a pair, in float64 on the host."""

import math
from collections.abc import Iterator

import numpy as np

from measureformer.core import Cloud, Measure
from measureformer.probes._maps import support
from measureformer.transport import wasserstein

Pair = tuple[Measure, Measure]

POWERS = {"w1": 1, "w2": 2}


def bracket(mu: Cloud, nu: Cloud, power: int = 1) -> tuple[float, float]:
    """Return proven bounds on W1 or W2 between two clouds."""
    if len(mu.points) == len(nu.points) == 1:
        exact = float(np.linalg.norm(mu.points - nu.points))
        return exact, exact
    return wasserstein(mu.points, mu.weights, nu.points, nu.weights, power=power)


def paired_cost(mu: Measure, nu: Measure, power: int) -> float:
    """The cost of sending each atom to its namesake: an upper bound, infinite if masses differ."""
    first, second = Cloud.with_padding(mu), Cloud.with_padding(nu)
    if not np.array_equal(first.weights, second.weights):
        return math.inf
    return _mean_length(first.points - second.points, first.weights, power)


def witnessed_ratio(inputs: Pair, outputs: Pair, power: int) -> float:
    """A lower bound on the outputs' distance over an upper bound on the inputs'."""
    moved = _distance(*inputs, power)[1]
    return witnessed_distance(outputs, power) / moved if moved else 0.0


def witnessed_distance(outputs: Pair, power: int = 1) -> float:
    """A lower bound on the distance between two outputs of a map."""
    image = support(outputs[0])
    # Rounding moves the outputs too, and over a tiny input distance that would pass for a ratio.
    size = _mean_length(image.points, image.weights, power)
    rounding = 4 * size * 2.0 ** -(52 if outputs[0].points.dtype == np.float64 else 23)
    return max(0.0, _distance(*outputs, power)[0] - rounding)


def witnessed_margin(inputs: Pair, metric: str, *, exact: bool = True) -> float:
    """An upper bound on the size of a move that keeps each atom's weight.

    Unless it is to be `exact`, W1 is bounded by sending each atom to its namesake.
    """
    first, second = map(support, inputs)
    moves = np.linalg.norm(first.points - second.points, axis=1)
    size = moves.max() if metric == "winf" else first.weights @ moves
    if metric == "w1" and exact:
        size = min(size, _distance(*inputs, 1)[1])
    return float(size * (1 + (len(first) + first.dim + 8) * 2.0**-52))


def _distance(mu: Measure, nu: Measure, power: int) -> tuple[float, float]:
    """Proven bounds on W1 or W2. Measures with positions are compared position by position."""
    if mu.positions is None or nu.positions is None:
        lower, upper = bracket(Cloud.with_padding(mu), Cloud.with_padding(nu), power)
        return lower, min(upper, paired_cost(mu, nu, power))
    costs = [
        math.exp(share) * np.array(bracket(first, second, power)) ** power
        for share, first, second in by_position(mu, nu)
    ]
    lower, upper = np.sum(costs, axis=0) ** (1 / power)
    return float(lower), float(upper)


def by_position(mu: Measure, nu: Measure) -> Iterator[tuple[float, Cloud, Cloud]]:
    """Yield the log of each position's mass, and the two measures given that position."""
    if mu.points.shape[1] != nu.points.shape[1]:
        raise ValueError(
            f"A pair's measures must have one dimension, but have {mu.points.shape[1]} "
            f"and {nu.points.shape[1]}."
        )
    first, second = _conditionals(mu), _conditionals(nu)
    if first.keys() != second.keys() or any(
        abs(first[label][0] - second[label][0]) > 1e-5 for label in first
    ):
        raise ValueError(
            "Measures with positions are compared position by position, so both measures of a "
            "pair must put the same mass on each position. Drop the positions to compare others."
        )
    for label, (share, cloud) in first.items():
        yield share, cloud, second[label][1]


def _conditionals(mu: Measure) -> dict[tuple[int, ...], tuple[float, Cloud]]:
    cloud = support(mu)
    labels = np.zeros((len(cloud), 0), int) if cloud.positions is None else cloud.positions
    rows: dict[tuple[int, ...], list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        rows.setdefault(tuple(label), []).append(row)
    if len(rows) == 1:
        # Normalising again would disturb the last bits, which tell what mass two measures share.
        return {label: (0.0, Cloud(cloud.points, cloud.log_weights)) for label in rows}
    shares = {label: np.logaddexp.reduce(cloud.log_weights[own]) for label, own in rows.items()}
    return {
        label: (shares[label], Cloud(cloud.points[own], cloud.log_weights[own] - shares[label]))
        for label, own in rows.items()
    }


def _mean_length(vectors: np.ndarray, weights: np.ndarray, power: int) -> float:
    return float(weights @ np.linalg.norm(vectors, axis=1) ** power) ** (1 / power)
