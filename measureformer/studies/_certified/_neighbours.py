"""The nearest neighbour in W1, which needs no training and has a certificate of its own."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

from measureformer.core import Cloud, Measure


class Neighbours:
    """An exact search among labelled clouds, which solves few transport problems.

    Each solution gives a function of slope 1, and so a lower bound on the distance to every other
    cloud. The search solves the problem of least bound until no bound can change its answer.
    """

    def __init__(self, clouds: Sequence[Measure], labels: np.ndarray) -> None:
        self._clouds, self._labels = list(map(Cloud.of, clouds)), labels
        points = np.concatenate([cloud.points for cloud in self._clouds])
        self._grid, rows = np.unique(points, axis=0, return_inverse=True)
        owners = np.repeat(np.arange(len(labels)), list(map(len, self._clouds)))
        masses = np.concatenate([cloud.weights for cloud in self._clouds])
        self._masses = sparse.csr_array((masses, (owners, rows.ravel())))

    def classify(self, mu: Measure) -> tuple[int, float]:
        """Return the nearest cloud's label, and half of its lead over any of another class."""
        import ot

        query = Cloud.of(mu)
        to_grid = cdist(query.points, self._grid)
        distances, solved = np.zeros(len(self._labels)), np.zeros(len(self._labels), bool)
        while True:
            nearest = distances.argmin()
            rival = np.where(self._labels == self._labels[nearest], np.inf, distances).argmin()
            if solved[nearest] and solved[rival]:
                return int(self._labels[nearest]), float(distances[rival] - distances[nearest]) / 2
            k = rival if solved[nearest] else nearest
            other = self._clouds[k]
            costs = cdist(query.points, other.points)
            distance, dual = ot.emd2(query.weights, other.weights, costs, log=True)
            potential = np.min(to_grid - dual["u"][:, None], axis=0)
            bounds = query.weights @ dual["u"] + self._masses @ potential
            distances = np.where(solved, distances, np.maximum(distances, bounds))
            distances[k], solved[k] = distance, True
