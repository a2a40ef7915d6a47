"""Independent references in NumPy float64, and inputs that several tests share."""

import json
from pathlib import Path

import numpy as np
import ot
from scipy.spatial.distance import cdist

import measureformer as mf

CASES = json.loads((Path(__file__).parents[1] / "data" / "w1-cases.json").read_text())

PAIR = np.array([[0.0, 0.0], [1.0, 0.0]]), np.array([[0.0, 3.0], [1.0, 3.0]])
CLOUDS = np.random.default_rng(0).normal(size=(2, 32, 2)).astype(np.float32)


def pair():
    """Two measures at distance 3."""
    return mf.Measure(PAIR[0]), mf.Measure(PAIR[1])


def clouds(scale=1.0):
    return mf.Measure(scale * CLOUDS[0]), mf.Measure(scale * CLOUDS[1])


def random_pair(kind, n, m, dim, seed=0):
    generator = np.random.default_rng(seed)
    centres = 4 * generator.normal(size=(6, dim))

    def draw(size, shift):
        points = generator.normal(size=(size, dim))
        if kind == "clustered":
            points = points / 2 + centres[generator.integers(6, size=size)]
        elif kind == "heavy":
            points /= np.sqrt(generator.chisquare(3, (size, 1)) / 3)
        return mf.Measure(points + shift, generator.dirichlet(np.full(size, 4.0)))

    return draw(n, 0.0), draw(m, 0.3)


def arrays(mu):
    weights = np.exp(np.asarray(mu.log_weights, np.float64))
    return np.asarray(mu.points, np.float64)[weights > 0], weights[weights > 0] / weights.sum()


def emd(x, a, y, b, power=1, extra=0.0):
    costs = (cdist(x, y) + extra) ** power
    unit = costs.max() or 1.0
    return (unit * ot.emd2(a / a.sum(), b / b.sum(), costs / unit, numItermax=10**9)) ** (1 / power)


def exact(mu, nu):
    return emd(*arrays(mu), *arrays(nu))


def divergence(x, a, y, b, epsilon):
    """The Sinkhorn divergence by plain matrix scaling."""

    def entropic(x, a, y, b):
        kernel, u = np.exp(-cdist(x, y) / epsilon), np.ones(len(x))
        for _ in range(5000):
            v = 1 / ((a * u) @ kernel)
            old, u = u, 1 / (kernel @ (b * v))
            if np.abs(u / old - 1).max() < 1e-7:  # the value is second order in this
                break
        return epsilon * (a @ np.log(u) + b @ np.log(v))

    a, b = a / a.sum(), b / b.sum()
    return entropic(x, a, y, b) - (entropic(x, a, x, a) + entropic(y, b, y, b)) / 2


def assert_holds(bracket, value, rtol=None):
    """The bracket contains `value`, and if `rtol` is given, it closed to that."""
    lower, upper = float(bracket.lower), float(bracket.upper)
    slack = 1e-14 * value  # the reference's own rounding
    assert lower - slack <= value <= upper + slack
    assert lower <= float(bracket.value) <= upper
    if rtol is not None:
        assert bracket.converged
        assert upper - lower <= rtol * upper


def assert_optimal(plan, source, target):
    """A coupling has the right marginals and feasible potentials, and both attain its bracket."""
    (x, a), (y, b) = ((np.asarray(z, float), w / np.sum(w)) for z, w in (source, target))
    power, unit = int(plan.metric[1]), np.abs(x).max() or 1.0
    unit = 2.0 ** np.frexp(unit)[1]
    costs = cdist(x / unit, y / unit) ** power
    f, g = (side / unit**power for side in plan.potentials)
    lower, upper = (float(end / unit) ** power for end in (plan.bracket.lower, plan.bracket.upper))
    noise = 1e-13 * costs.max()

    assert np.all(plan.masses > 0) and np.all(np.diff(plan.rows * len(y) + plan.columns) > 0)
    np.testing.assert_allclose(np.bincount(plan.rows, plan.masses, len(x)), a, rtol=0, atol=1e-12)
    np.testing.assert_allclose(np.bincount(plan.columns, plan.masses, len(y)), b, 0, 1e-12)
    assert plan.masses @ costs[plan.rows, plan.columns] <= upper + noise
    assert np.all((f[:, None] + g <= costs + noise)[np.ix_(a > 0, b > 0)])
    assert a @ f + b @ g >= lower - noise or lower == 0
