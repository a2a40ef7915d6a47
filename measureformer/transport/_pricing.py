"""The c-transform f_i = min_j (c_ij - g_j), which makes potentials feasible and proposes edges.

It is the only step that must account for every pair of atoms. In low dimension most pairs are ruled
out a box at a time, and the rest can be bounded from below in float32.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from measureformer.transport._cloud_pair import BLOCK, EPS, CloudPair
from measureformer.transport._plans import dual_value

_CANDIDATES = 8  # edges proposed by each atom
_ROUGH_RTOL = 1e-4  # float32 seldom serves a narrower bracket
_PRUNED_DIM = 5  # above this, a box rules out too few pairs to pay for itself
_BOX_ROWS, _BOX_PAIRS = 48, 2**19  # a box with fewer rows, or fewer pairs, is not split
_SINGLE = 2.0**-24  # the roundoff of float32
_FLUSHED = 2.0**-120  # more than any float32 term that underflows


class Prices(NamedTuple):
    """Feasible potentials, and the edges i·m + j that are nearly tight for them."""

    f: np.ndarray
    g: np.ndarray
    edges: np.ndarray


def prices(pair: CloudPair, g: np.ndarray, rtol: float, upper: float) -> Prices:
    """Transforms `g` to the source, and back unless it is by then within `rtol` of `upper`."""
    n, m = map(len, pair.clouds)
    tolerance = tolerance_for(rtol, upper)
    f, columns = transform(pair, g, tolerance, _CANDIDATES)
    edges = (np.arange(n)[:, None] * m + columns).ravel()
    if dual_value(pair, f, g) >= (1 - rtol) * upper:
        return Prices(f, g, edges)
    g, rows = transform(pair.reversed(), f, tolerance, _CANDIDATES)
    return Prices(f, g, np.append(edges, rows * m + np.arange(m)[:, None]))


def tolerance_for(rtol: float, upper: float) -> float:
    """What a transform may lose, if the bracket is to close."""
    return rtol * upper / 10 if rtol >= _ROUGH_RTOL else 0.0


def transform(
    pair: CloudPair, g: np.ndarray, tolerance: float = 0.0, candidates: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """The c-transform of `g`, and for each row some columns that come near its minimum.

    The columns are shuffled and cut into equal runs, and each run gives its best, which costs far
    less than a partial sort.

    Args:
        pair: Rescaled.
        g: A potential on the target.
        tolerance: By how much the result may be low on average. It is never high.
        candidates: How many columns to return for each row.
    """
    n, m = map(len, pair.clouds)
    rough = tolerance > 0 and not pair.position_cost
    f, nearest, winners = np.empty(n), np.empty(n, np.intp), np.empty((n, candidates), np.intp)
    order = np.random.default_rng(0).permutation(m) if candidates > 1 else np.arange(m)
    for rows, columns in _boxes(pair, g, order):
        columns = np.append(columns, columns[-1].repeat(-len(columns) % candidates))
        starts = np.arange(0, len(columns), len(columns) // candidates)
        for part, slack, offset in (_rough_slacks if rough else _slacks)(pair, g, rows, columns):
            lines = np.arange(len(part))
            runs = starts + slack.reshape(len(part), candidates, -1).argmin(axis=2)
            best = runs[lines, slack[lines[:, None], runs].argmin(axis=1)]
            least = slack[lines, best].astype(np.float64)
            f[part] = least - 2 * _SINGLE * np.abs(least) + offset if rough else least
            nearest[part], winners[part] = columns[best], columns[runs]
    if rough and tolerance < np.inf:
        loss = pair.costs_along(np.arange(n), nearest) - g[nearest] - f
        if pair.source.masses @ loss > tolerance:
            return transform(pair, g, 0.0, candidates)
    return f, winners


def _slacks(
    pair: CloudPair, g: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """Some rows, c - g for them less an offset, and the offset."""
    potential = g[columns]
    for part, costs in pair.cost_blocks(rows, columns):
        yield rows[part], np.subtract(costs, potential, out=costs), 0.0


def _rough_slacks(
    pair: CloudPair, g: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, float]]:
    """The same in float32, from one matrix product, with every rounding error pushed downwards."""
    x, y = pair.source.points.take(rows, axis=0), pair.target.points.take(columns, axis=0)
    centre, dim = x.mean(axis=0), pair.source.dim
    u, v = x - centre, y - centre
    u_norms, v_norms = np.einsum("nd,nd->n", u, u), np.einsum("nd,nd->n", v, v)
    # The casts, the product and the root together err by less than this share of |u|² + |v|².
    shrink = 1 - (2 * dim + 16) * _SINGLE
    left, right = np.ones((len(u), dim + 2), np.float32), np.ones((dim + 2, len(v)), np.float32)
    left[:, :dim], left[:, dim] = -2 * u, shrink * u_norms - (dim + 2) * _FLUSHED
    right[:dim], right[dim + 1] = v.T, shrink * v_norms

    potential = g[columns]
    offset = potential[np.argmin(v_norms ** (pair.power / 2) - potential)]
    potential = potential - offset
    potential = (potential + 2 * _SINGLE * np.abs(potential) + _FLUSHED).astype(np.float32)

    zeros = np.zeros_like(potential)  # twice as fast as the scalar
    height = max(16, BLOCK // len(columns))
    for start in range(0, len(rows), height):
        slack = left[start : start + height] @ right
        if pair.power == 1:
            np.sqrt(np.maximum(slack, zeros, out=slack), out=slack)
        yield rows[start : start + height], np.subtract(slack, potential, out=slack), -offset


def _boxes(
    pair: CloudPair, g: np.ndarray, columns: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Groups of nearby rows, each with all the columns that could be best for one of them."""
    rows = np.arange(len(pair.source))
    if pair.source.dim > _PRUNED_DIM or pair.position_cost:
        yield rows, columns
        return
    stack = [(rows, pair.source.points.T.copy(), columns, pair.target.points[columns].T.copy())]
    while stack:
        rows, x, columns, y = stack.pop()
        if len(rows) <= _BOX_ROWS or len(rows) * len(columns) <= _BOX_PAIRS:
            yield rows, columns
            continue
        middle = len(rows) // 2
        order = np.argpartition(x[np.ptp(x, axis=1).argmax()], middle)
        for half in order[:middle], order[middle:]:
            inside = x.take(half, axis=1)
            kept = np.flatnonzero(_contenders(inside, y, g[columns], pair.power))
            stack.append((rows[half], inside, columns[kept], y.take(kept, axis=1)))


def _contenders(x: np.ndarray, y: np.ndarray, g: np.ndarray, power: int) -> np.ndarray:
    """Which of the columns `y` [d, m] can beat a good one, b, at some point of `x` [d, n].

    Let u be the unit vectors from the box's centre to the columns, and D the distance to b. A step
    h from the centre lets column j gain at most |h|·|u_j - u_b| + |h|² / 2D on b, and never more
    than 2|h|. For squared costs the gain is at most 2|h|·|y_j - y_b|.
    """

    def lengths(vectors: np.ndarray) -> np.ndarray:
        return np.sqrt(np.einsum("dn,dn->n", vectors, vectors)) + 1e-140  # covers underflow

    centre = (x.min(axis=1, keepdims=True) + x.max(axis=1, keepdims=True)) / 2
    radius, gaps = lengths(x - centre).max(), y - centre
    distances = lengths(gaps)
    slack = distances**power - g
    if power == 1:
        bends = np.minimum(radius / (2 * distances), 2)
        best = (slack + radius * bends).argmin()
        cosines = (gaps[:, best] / distances[best]) @ gaps / distances
        turn = np.sqrt(2 + 1e-9 - 2 * cosines)
        gain = radius * np.minimum(turn + bends[best], 2)
    else:
        best = slack.argmin()
        gain = 2 * radius * lengths(y - y[:, best, None])
    rounding = 1e-9 * (distances[best] + radius) ** power + 4 * EPS * abs(g[best]) + 1e-139
    return (1 - 1e-9) * distances**power - g - 4 * EPS * np.abs(g) <= slack[best] + gain + rounding
