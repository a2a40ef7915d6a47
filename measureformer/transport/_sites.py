"""Atoms that stand at the same point: merged within a cloud, or cancelled between two."""

from typing import Any

import numpy as np

from measureformer.core import Cloud
from measureformer.transport._cloud_pair import EPS, LONG_EPS, UNDERFLOW, CloudPair, positions_of
from measureformer.transport._plans import totals

_DUST = 64 * EPS  # two masses this close, relatively, differ only by their normalisation


def sites_of(*clouds: Cloud) -> tuple[int, list[np.ndarray]]:
    """How many distinct points the clouds have, and the number of each atom's."""
    keys = np.vstack([np.hstack([cloud.points, positions_of(cloud)]) for cloud in clouds])
    # Comparing whole rows is slow, and only those whose first coordinates tie need it.
    order = np.argsort(keys[:, 0])
    tied = np.diff(keys[order, 0]) == 0
    suspects = np.sort(order[np.append(tied, False) | np.append(False, tied)])
    rows = np.ascontiguousarray(keys[suspects] + 0.0)  # adding 0.0 turns -0.0 into 0.0
    _, first, group = np.unique(rows.view(f"V{8 * keys.shape[1]}").ravel(), True, True)
    earliest = np.arange(len(keys))
    earliest[suspects] = suspects[first][group]
    numbers = np.cumsum(earliest == np.arange(len(keys))) - 1
    ends = np.cumsum([len(cloud) for cloud in clouds])
    return int(numbers[-1]) + 1, np.split(numbers[earliest], ends[:-1])


def merged(cloud: Cloud) -> tuple[Cloud, np.ndarray, np.ndarray]:
    """The cloud with one atom at each of its points, the atoms kept, and where each atom went."""
    count, (sites,) = sites_of(cloud)
    if count == len(cloud):
        return cloud, sites, sites
    kept = first_atoms(sites)
    return cloud.take(kept).reweighted(totals(sites, cloud.masses, count)), kept, sites


def first_atoms(sites: np.ndarray) -> np.ndarray:
    """The first atom at each site, in the cloud's order, which keeps paired clouds paired."""
    return np.sort(np.unique(sites, return_index=True)[1])


def are_equal(pair: CloudPair, sites: list[np.ndarray]) -> bool:
    """Whether the clouds list the same atoms, in any order."""
    source, target = (
        np.stack([own, cloud.masses])[:, np.lexsort((cloud.masses, own))]
        for cloud, own in zip(pair.clouds, sites, strict=True)
    )
    return np.array_equal(source, target)


def cancel(pair: CloudPair, count: int, sites: list[np.ndarray]) -> tuple[CloudPair, Any, Any]:
    """Removes the mass that the measures share, since W1 depends only on their difference.

    Returns:
        The problem for the rest, the mass that has to move, and a bound on how far
        the distance is from that mass times the rest's distance.
    """
    one, zero = np.longdouble(1), np.longdouble(0)
    scaled, unit = pair.rescaled()
    held = np.zeros((2, count), np.longdouble)
    doubt, reach = np.zeros_like(held)  # at each site: the excess's error, and its cost of moving
    for side, (cloud, own) in enumerate(zip(scaled.clouds, sites, strict=True)):
        held[side] = totals(own, cloud.masses, count)
        doubt += LONG_EPS * (np.bincount(own, minlength=count) - 1) * held[side]
        reach[own] = one * unit * (scaled.reach(cloud) + UNDERFLOW)
    excess = held[0] - held[1]
    doubt += abs(excess.sum()) * held[1]  # the two totals are 1 only within rounding
    dust = np.abs(excess) <= _DUST * held[1]

    rest, masses, reaches = [], [], []
    for cloud, own, surplus in zip(pair.clouds, sites, (excess, -excess), strict=True):
        first = first_atoms(own)
        first = first[(surplus[own[first]] > 0) & ~dust[own[first]]]
        if not first.size:
            return pair, zero, 2 * (np.abs(excess) + doubt) @ reach
        rest.append(cloud.take(first).reweighted(surplus[own[first]]))
        masses.append(surplus[own[first]].sum())
        reaches.append(reach[own[first]])
    imbalance = abs(masses[0] - masses[1]) * (rest[1].masses @ reaches[1])
    slack = imbalance + (np.abs(excess * dust) + doubt) @ reach
    return pair.between(*rest), masses[0], slack * (1 + pair.rounding)
