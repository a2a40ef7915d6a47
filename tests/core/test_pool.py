import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import probes
from measureformer.core import walk

KINDS = ["mean", "first", "last"]
KEY = jax.random.key(0)
POINTS = np.random.default_rng(0).normal(size=(7, 3))
# Both ends are tied, and the padding lies beyond them.
WEIGHTS, ORDER = np.array([1, 0, 2, 3, 4, 0, 5.0]), np.array([8, -9, -2, 8, 3, 11, -2])
POOLED = {"mean": [0, 2, 3, 4, 6], "first": [2, 6], "last": [0, 3]}


def expected(kind):
    return np.average(POINTS[POOLED[kind]], axis=0, weights=WEIGHTS[POOLED[kind]])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("positions", [ORDER, np.stack([ORDER, -ORDER], axis=1)])
def test_it_averages_ties_and_skips_padding(kind, positions, dtype):
    mu = mf.Measure(np.where(WEIGHTS[:, None] > 0, POINTS, np.nan), WEIGHTS, positions=positions)
    for image in mf.Pool(kind)(mu), jax.jit(mf.Pool(kind))(mu):
        assert image.points.dtype == dtype
        np.testing.assert_allclose(image.points, np.tile(expected(kind), (7, 1)), atol=1e-6)
        np.testing.assert_array_equal(image.log_weights, mu.log_weights)


@pytest.mark.parametrize("kind", KINDS)
def test_queries_need_neither_positions_nor_the_same_dimension(kind):
    image = mf.Pool(kind)(mf.Measure(POINTS, WEIGHTS, positions=ORDER), mf.Measure([0.0, 1.0]))
    np.testing.assert_allclose(image.points, [expected(kind)] * 2, atol=1e-6)


def test_a_last_token_of_tiny_mass_is_still_the_last():
    mu = mf.Measure([1.0, 2.0], log_weights=[0.0, -500.0], positions=[0, 1])
    assert mf.Pool("last")(mu).points[0, 0] == 2


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="Unknown kind 'max'"):
        mf.Pool("max")
    with pytest.raises(ValueError, match="need positions"):
        mf.Pool("first")(mf.Measure([0.0]))
    with pytest.raises(TypeError, match="must be a Measure"):
        mf.Pool()(POINTS)


@pytest.mark.parametrize("kind", KINDS)
def test_only_the_ends_read_positions(kind):
    assert walk.reads_positions(mf.Transformer(mf.Residual(mf.Pool(kind)))) == (kind != "mean")


@pytest.mark.parametrize(("kind", "constant"), [("mean", 1.0), ("last", 4.0)])
def test_the_probe_finds_its_constant(kind, constant):
    mu = mf.Measure(POINTS[:4], positions=np.arange(4))
    assert probes.lipschitz(KEY, mf.Pool(kind), mu).ratio == pytest.approx(constant, rel=1e-3)
