"""Measures on the host, in float64."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from measureformer.core import Measure

Pair = tuple[Measure, Measure]


class Cloud(NamedTuple):
    """A measure on the host. Leading axes, if any, hold a batch."""

    points: np.ndarray  # [..., n, d]
    log_weights: np.ndarray  # [..., n]

    @property
    def weights(self) -> np.ndarray:
        """The masses, which sum to 1 in float64 even if their logarithms were float32."""
        weights = np.exp(self.log_weights)
        return weights / weights.sum(axis=-1, keepdims=True)


def on_host(mu: Measure) -> Cloud:
    """Copy one measure, or a stack of them, to the host."""
    return Cloud(np.asarray(mu.points, np.float64), np.asarray(mu.log_weights, np.float64))


def real_rows(mu: Measure) -> np.ndarray:
    """Return the indices of the atoms that are not padding."""
    return np.flatnonzero(~np.isneginf(np.asarray(mu.log_weights)))


def support(mu: Measure) -> Cloud:
    """Copy one measure to the host, without its padding."""
    rows = real_rows(mu)
    return Cloud(*(field[rows] for field in on_host(mu)))


def reach(mu: Measure) -> float:
    """Return the radius of the smallest ball about the origin that holds `mu`."""
    return float(np.linalg.norm(support(mu).points, axis=1).max())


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
    points, log_weights = support(mu)
    labels = np.zeros((len(points), 0), int)
    if mu.positions is not None:
        labels = np.asarray(mu.positions)[real_rows(mu)].reshape(len(points), -1)
    rows: dict[tuple[int, ...], list[int]] = {}
    for row, label in enumerate(labels.tolist()):
        rows.setdefault(tuple(label), []).append(row)
    if len(rows) == 1:
        # Normalising again would disturb the last bits, which tell what mass two measures share.
        return {label: (0.0, Cloud(points, log_weights)) for label in rows}
    shares = {label: np.logaddexp.reduce(log_weights[own]) for label, own in rows.items()}
    return {
        label: (shares[label], Cloud(points[own], log_weights[own] - shares[label]))
        for label, own in rows.items()
    }
