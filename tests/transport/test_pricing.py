"""The c-transform is never too high, whatever it prunes or rounds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from measureformer.core import Cloud
from measureformer.transport import _pricing
from measureformer.transport._cloud_pair import CloudPair


def uniform_pair(x, y, power):
    return CloudPair(*(Cloud.weighted(z, np.ones(len(z))) for z in (x, y)), power)


@given(
    seed=st.integers(0, 2**32),
    dim=st.sampled_from([2, 3, 40]),
    power=st.sampled_from([1, 2]),
    spread=st.sampled_from([1.0, 1e-6, 1e-13, 1e-25, 1e-60]),
    shape=st.sampled_from(["apart", "near", "on a line", "lattice"]),
    slope=st.sampled_from([0.0, 0.5, 1.0, 3.0]),
)
def test_a_transform_is_never_high(seed, dim, power, spread, shape, slope):
    rng = np.random.default_rng(seed)
    x, y = rng.standard_t(2, size=(2, 150, dim)).clip(-50, 50) / 100
    if shape == "near":
        y = x + 1e-7 * y
    elif shape == "on a line":  # where every column on the ray ties
        x, y = x[:, :1] * np.ones(dim), (y[:, :1] + 0.3) * np.ones(dim)
    elif shape == "lattice":
        x, y = (100 * x).round() / 100, (100 * y).round() / 100
    offset = 1.0 if spread > 1e-15 else 0.0
    x, y = offset + spread * x, offset + spread * y
    g = slope * spread ** (power - 1) * cdist(y, x[:1])[:, 0] + rng.choice([0, spread**power])
    pair, costs = uniform_pair(x, y, power), cdist(x, y) ** power
    least = (costs - g).min(axis=1)
    allowed = (costs * (1 + pair.rounding) - g).min(axis=1) + 2e-16 * np.abs(least)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_pricing, "_BOX_PAIRS", 0)
        patch.setattr(_pricing, "_BOX_ROWS", 5)
        for tolerance in 0.0, 1e-5 * costs.mean(), np.inf:
            f, _ = _pricing.transform(pair, g, tolerance, 8)
            assert np.all(f <= allowed)
            assert np.mean(least - f) <= tolerance + 1e-10 * costs.max() + 1e-15 * np.abs(g).max()


@pytest.mark.parametrize("power", [1, 2])
def test_boxes_rule_out_most_pairs_in_the_plane(power):
    x, y = np.random.default_rng(0).random((2, 20_000, 2))
    boxes = _pricing._boxes(uniform_pair(x, y, power), np.zeros(len(y)), np.arange(len(y)))
    rows, columns = zip(*boxes, strict=True)
    assert np.array_equal(np.sort(np.concatenate(rows)), np.arange(len(x)))
    assert np.dot(list(map(len, rows)), list(map(len, columns))) < len(x) * len(y) / 5
