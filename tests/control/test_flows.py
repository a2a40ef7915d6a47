import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import measureformer as mf
from measureformer import control, sampling
from measureformer._base import panels

A, B = np.array([[1, -1], [0, 0.5]]), np.array([[2.0, 1], [1, 2]])
MEAN, COV = np.array([-1.0, -1]), np.array([[0.4, 0.2], [0.2, 0.2]])
EYE, ZERO = np.eye(2), np.zeros((2, 2))


def follow(times, mean=MEAN, cov=COV, **weights):
    field = control.AttentionField(**{"A": ZERO, "B": ZERO, "V": ZERO} | weights)
    return control.flow(field, control.Gaussian(mean, cov), times)


def gap(one, other):
    return max(np.abs(one.mean - other.mean).max(), np.abs(one.cov - other.cov).max())


def test_quadrature_tokens_follow_the_gaussian_equations(x64):
    # B is mild: twice this one needs 16 × 16 tokens for the same error.
    skewed = np.array([[0.5, 0.4], [-0.2, 0.3]])
    weights = {"A": A, "V": [[-1, 0.3], [-0.2, -0.7]], "b": [0.3, -0.2]}
    mu = sampling.quadrature(MEAN, COV, order=12)
    tokens = control.flow(control.AttentionField(B=skewed, **weights), mu, [0, 0.5])
    moments = control.Gaussian.fit(tokens[-1])
    assert gap(moments, follow([0, 0.5], B=skewed, **weights)[-1]) <= 1e-7
    assert gap(moments, follow([0, 0.5], B=skewed.T, **weights)[-1]) > 1e-2


def test_weighted_cloud_matches_scipy_and_padding_stays(x64):
    rng = np.random.default_rng(0)
    x, masses = rng.normal(size=(5, 2)), rng.dirichlet(np.ones(5))
    scores, V = rng.normal(size=(2, 2, 2))

    def velocity(t, flat):
        x = flat.reshape(5, 2)
        kernel = np.exp(x @ scores @ x.T) * masses
        return (kernel / kernel.sum(axis=1, keepdims=True) @ x @ V.T).ravel()

    expected = solve_ivp(velocity, (0, 1), x.ravel(), rtol=1e-11, atol=1e-11).y[:, -1]
    layer = mf.Attention.from_matrices(scores, V)
    path = control.flow(layer, mf.Measure(x, masses).pad(6), [0, 1])
    np.testing.assert_allclose(path[1].points[:5].ravel(), expected, atol=1e-8)
    np.testing.assert_array_equal(path.states.points[0, 5], path.states.points[1, 5])
    assert len(path.plot(panels()[1][0]).lines) == 5


def test_flow_under_jit_vmap_and_grad():
    def end(rate):
        path = control.flow(mf.Linear(rate * jnp.ones((1, 1))), mf.Measure([2.0]), 1.0)
        return path.states.points[0, 0, 0]

    rates = jnp.array([-1.0, 0.5])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(end)))(rates)
    np.testing.assert_allclose([values, slopes], [2 * np.exp(rates)] * 2, rtol=1e-3)


class Square(mf.Layer):
    def at(self, mu, x, positions=None):
        return x**2


def test_tokens_that_blow_up_say_when(x64):
    path = control.flow(Square(), mf.Measure([0.5, -1.0]), [1.0, 3.0])
    assert path.blow_up_time == pytest.approx(2, abs=1e-6)
    assert path.reached.tolist() == [True, False]
    np.testing.assert_allclose(path.states.points[..., 0], [[1, -0.5], [np.inf, np.inf]], rtol=1e-8)
    assert json.loads(json.dumps(path.to_dict(), allow_nan=False))["states"]["points"][1][0] == [
        "inf"
    ]
    assert path.plot(panels()[1][0]).get_title() == "blows up at t = 2"


@pytest.mark.parametrize("scale", [1e-4, 1.0, 1e4])
def test_blow_up_time_has_its_closed_form_and_no_nan(dtype, scale):
    skewed = np.array([[1, 0.8], [-0.4, -0.6]])
    expected = 1 / np.linalg.eigvals(scale * COV @ (skewed + skewed.T)).real.max()
    path = follow([expected / 2, 2 * expected], [0.0, 0.0], scale * COV, B=skewed, V=EYE)
    tolerance = 1e-8 if dtype == np.float64 else 1e-3
    np.testing.assert_allclose(path.blow_up_time, expected, rtol=tolerance)
    precision = np.linalg.inv(scale * COV) - expected / 2 * (skewed + skewed.T)
    np.testing.assert_allclose(path.states.cov[0], np.linalg.inv(precision), rtol=tolerance)
    assert path.reached.tolist() == [True, False]
    assert np.isposinf(path.states.cov[1]).all()
    assert np.isposinf(path.states.mean[1]).all()
    assert "blows up" in path.plot(panels()[1][0]).get_title()


def test_exponential_growth_is_no_blow_up_even_past_overflow(dtype):
    path = follow([20.0, 1000.0], A=EYE)
    assert path.blow_up_time == np.inf
    assert path.reached.tolist() == [True, False]
    np.testing.assert_allclose(path.states.cov[0], np.exp(40) * COV, rtol=1e-2)
    assert not np.isnan(path.states.cov).any()


def test_time_zero_and_repeated_times(x64):
    for times in ([0.0, 0.0], [1.0, 1.0]):
        path = follow(times, A=A)
        np.testing.assert_allclose(path.states.mean, [expm(t * A) @ MEAN for t in times], atol=1e-9)


def test_a_gaussian_takes_the_moments_that_a_sampler_does():
    np.testing.assert_array_equal(control.Gaussian(MEAN, 2.0).cov, 2 * EYE)
    np.testing.assert_array_equal(control.Gaussian(MEAN, [1, 3]).cov, np.diag([1, 3]))
    assert control.Gaussian(0, 1).mean.shape == (1,)


def test_a_flow_that_reaches_no_time_still_reports(x64):
    path = follow([5.0, 6.0], B=EYE, V=EYE)
    assert path.to_dict()["states"]["mean"] == [["inf", "inf"]] * 2
    assert "blows up" in path.plot(panels()[1][0]).get_title()
    with pytest.raises(ValueError, match="must be finite"):
        control.steer(control.Gaussian(MEAN, COV), path[0])
    with pytest.raises(TypeError, match="AttentionField"):
        control.flow(mf.Linear(EYE), control.Gaussian(MEAN, COV), 1.0)


def test_rank_is_conserved(x64):
    path = follow([1.0, 3.0], cov=np.ones((2, 2)), A=A, B=B, V=-EYE)
    assert [np.linalg.matrix_rank(cov, tol=1e-12) for cov in np.asarray(path.states.cov)] == [1, 1]


def test_equilibrium_of_the_reference_case_attracts(x64):
    cov = np.array([[21, -6], [-6, 4.5]]) / 26
    b = -(A - EYE - cov @ B) @ [1, 2]
    rest = control.equilibrium(control.AttentionField(A=A, B=B, V=-EYE, b=b))
    assert gap(rest, control.Gaussian([1, 2], cov)) <= 1e-12
    assert gap(rest, follow([0.0, 40.0], A=A, B=B, V=-EYE, b=b)[-1]) <= 1e-6


def test_stable_drift_collapses_to_a_point(x64):
    rest = control.equilibrium(control.AttentionField(A=-A, B=B, V=-EYE, b=[1, 2]))
    assert gap(rest, follow([0.0, 40.0], A=-A, B=B, V=-EYE, b=[1, 2])[-1]) <= 1e-6


@given(st.integers(0, 10**6), st.booleans())
def test_steering_reaches_the_target(x64, seed, same_covariance):
    rng = np.random.default_rng(seed)
    means, roots = rng.normal(size=(2, 2)), rng.normal(size=(2, 2, 2))
    covs = roots @ roots.mT
    source = control.Gaussian(means[0], covs[0])
    target = control.Gaussian(means[1], covs[0 if same_covariance else 1])
    path = control.flow(control.steer(source, target), source, [0.0, 1.0])
    assert gap(path[-1], target) <= 1e-6


def rest(**weights):
    return control.equilibrium(control.AttentionField(**{"A": A, "B": B, "V": -EYE} | weights))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: control.Gaussian(MEAN, -COV), "semi-definite"),
        (lambda: control.Gaussian(MEAN, A), "symmetric"),
        (lambda: control.AttentionField(A=A, B=B, V=np.eye(3)), r"shape \[d, d\]"),
        (lambda: follow([1.0, 0.5]), "rising order"),
        (lambda: follow([1.0], mean=[0.0], cov=[[1.0]]), "dimension 2"),
        (lambda: control.flow(mf.Linear(np.ones((1, 2))), mf.Measure([0.0]), 1), "keeps the dim"),
        (lambda: rest(V=A), "V = vI"),
        (lambda: rest(V=EYE), "does not hold back"),
        (lambda: rest(A=np.diag([1, -1])), "share one sign"),
        (lambda: rest(A=-EYE, V=EYE, b=[1, 0]), "for ever"),
        (
            lambda: control.steer(control.Gaussian(MEAN, COV), control.Gaussian(MEAN, ZERO)),
            r"ranks \[2, 0\]",
        ),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
