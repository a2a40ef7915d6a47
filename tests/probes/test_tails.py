import json

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import probes
from measureformer._base import panels, png


def identity(mu):
    return mu


@given(st.integers(0, 2**31), st.floats(1.01, 100))
def test_beta_is_the_least_that_satisfies_the_definition(seed, alpha):
    rng = np.random.default_rng(seed)
    points, weights = rng.integers(-2, 3, (12, 2)), rng.dirichlet(np.ones(12))  # many ties
    squares = np.sum(points**2, axis=1)
    mass = np.array([weights[squares >= square].sum() for square in squares])
    beta = probes.tails(identity, mf.Measure(points, weights), alphas=[alpha]).beta[0, 0]
    assert np.max(mass / (alpha * np.exp(-squares / beta))) == pytest.approx(1, rel=1e-4)


def test_a_light_atom_counts_and_padding_does_not():
    mu = mf.Measure([0.0, 30.0, 1e9], log_weights=[0, -900, -np.inf])
    assert probes.tails(identity, mu, alphas=[np.e]).beta[1, 0] == pytest.approx(900 / 901)


def test_a_transformer_is_followed_layer_by_layer_under_its_bound():
    rng = np.random.default_rng(0)
    points, (A, V) = rng.normal(size=(12, 2)), rng.normal(size=(2, 2, 2))
    attention = mf.Residual(mf.Attention.from_matrices(A, V))
    model = mf.Transformer(attention, mf.Linear(3 * np.eye(2)), attention)
    result = probes.tails(model, mf.Measure(points))

    kernel = np.exp(points @ A @ points.T)
    moved = points + kernel @ points @ V.T / kernel.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(
        result.beta[1], probes.tails(identity, mf.Measure(moved)).beta[0], 1e-5
    )
    np.testing.assert_allclose(result.beta[2], 9 * result.beta[1])
    assert np.isfinite(result.log_bound).all()
    assert np.all(np.log(result.beta) <= result.log_bound)
    assert np.shape(json.loads(json.dumps(result.to_dict()))["beta"]) == (4, len(result.alphas))
    figure, (ax,) = panels()
    assert len(result.plot(ax).lines) == 7
    assert png(figure)


def test_the_bound_stops_at_the_first_layer_that_nothing_covers():
    gated = mf.MLP(*[mf.Linear(np.eye(2))] * 2, gate=mf.Linear(np.eye(2)))
    result = probes.tails(mf.Transformer(mf.Linear(np.eye(2)), gated), mf.Measure(np.ones((12, 2))))
    assert np.isfinite(result.log_bound[1]).all()
    assert np.isinf(result.log_bound[2]).all()
    assert np.isfinite(result.beta).all()
    assert "from layer 2 on" in result.warnings[0]


def test_overflow_and_a_point_mass_come_back_as_data():
    mu = mf.Measure(np.zeros((12, 2)))
    assert not probes.tails(mf.Linear(np.eye(2)), mu).beta.any()
    broken = probes.tails(lambda mu: mu.map(jax.numpy.reciprocal), mu)
    assert "after layer 1" in broken.warnings[-1]


@pytest.mark.parametrize("alphas", [[1.0], [], [np.inf], [[2.0]]])
def test_bad_alphas_are_refused(alphas):
    with pytest.raises(ValueError, match="above 1"):
        probes.tails(identity, mf.Measure([1.0]), alphas=alphas)
