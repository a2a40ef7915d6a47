import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.special import softmax

import measureformer as mf
from measureformer.bounds import _circuit, _local, _softmax
from measureformer.core import Cloud
from tests.bounds import models
from tests.bounds.models import DIM, TOKENS, apply, exact_w1, mean_move, one_head, scales, seeds

margins = st.sampled_from([1e-4, 0.01, 0.3, 3.0])


def norm_product(model, mu, *, margin, queries=None):
    return _local.log_norm_product(model, mu, margin, queries)


@jax.jit
def jacobian(model, mu):
    return jax.jacfwd(lambda points: model(mu.replace(points=points)).points)(mu.points)


def steepest_move(model, mu):
    """Return maxⱼ Σᵢ wᵢ |∂yᵢ/∂xⱼ| / wⱼ, which the certificate's proof bounds term by term."""
    blocks = np.linalg.norm(np.asarray(jacobian(model, mu)), 2, axis=(1, 3))
    return np.max(np.asarray(mu.weights) @ blocks / np.asarray(mu.weights))


@pytest.mark.parametrize("name", models.MODELS)
@given(seed=seeds, scale=scales, margin=margins)
def test_derivatives_anywhere_in_the_balls_obey_it(name, seed, scale, margin):
    rng = np.random.default_rng(seed)
    model, mu = models.MODELS[name](rng, scale), models.cloud(rng)
    nearby = mu.replace(points=mu.points + models.in_ball(rng, margin))
    bound = norm_product(model, mu, margin=margin)
    assert math.log(steepest_move(model, nearby)) <= bound < math.inf


@given(seeds, scales, st.floats(-3, 3), st.floats(-3, 3), margins)
def test_one_dimension_where_it_is_tightest_obeys_it(seed, spread, a, v, margin):
    rng = np.random.default_rng(seed)
    model = mf.Transformer(mf.Residual(one_head(a, v)), mf.Residual(one_head(v, a)))
    mu = mf.Measure(spread * rng.normal(size=3), log_weights=3 * rng.normal(size=3))
    bound = norm_product(model, mu, margin=margin)
    for corner in np.ndindex(2, 2, 2):
        nearby = mu.replace(points=mu.points + margin * (2 * np.array(corner)[:, None] - 1))
        assert math.log(steepest_move(model, nearby)) <= bound


@settings(max_examples=100)
@given(seeds, scales, margins)
def test_every_slope_and_radius_of_a_head_holds_at_the_corners(seed, scale, margin):
    # The final constant sums and maximises these, and so would hide an error in one of them.
    rng = np.random.default_rng(seed)
    a, log_weights = scale * rng.normal(), 2 * rng.normal(size=3)
    centres, radii = rng.normal(size=4), margin * rng.uniform(size=4) ** 3
    y, x = np.split(centres + radii * (2 * np.array(list(np.ndindex(2, 2, 2, 2))) - 1), [3], axis=1)
    shares = softmax(a * x * y + log_weights, axis=1)
    means = np.sum(shares * y, axis=1, keepdims=True)

    context = _local._Balls(Cloud(centres[:3, None], log_weights, None), radii[:3], (), [])
    query = _local._Balls(Cloud(centres[3:, None], np.zeros(1), None), radii[3:], (), [])
    output = _circuit.Circuit(one_head(a)).run(context, query)
    token_slopes, query_slope = (np.exp(back(np.zeros(1))) + 1e-12 for _, back in output.sources)
    assert np.all(np.abs(means - output.cloud.points) <= output.radii + 1e-12)
    assert np.all(np.abs(shares * (1 + (y - means) * a * x)) <= token_slopes)
    assert np.all(np.abs(a * np.sum(shares * (y - means) ** 2, axis=1)) <= query_slope)


@pytest.mark.parametrize("name", ["post-norm", "causal"])
@given(seed=seeds, margin=margins)
def test_outputs_stay_in_their_balls(name, seed, margin):
    rng = np.random.default_rng(seed)
    model, mu = models.MODELS[name](rng, 1.0), models.cloud(rng)
    inputs = _local._Balls(_softmax.read_cloud(mu, "mu"), np.full(TOKENS, margin), (), [])
    balls = _circuit.Circuit(model).run(inputs)
    output = apply(model, mu.replace(points=mu.points + models.in_ball(rng, margin)))
    assert np.all(models.lengths(np.asarray(output.points) - balls.cloud.points) <= balls.radii)


@given(seeds, scales)
def test_it_is_a_w1_constant_when_tokens_are_four_margins_apart(seed, scale):
    rng = np.random.default_rng(seed)
    model, mu = models.attention(rng, scale), models.cloud(rng)
    margin = pdist(np.asarray(mu.points)).min() / 4
    first, second = (mu.replace(points=mu.points + models.in_ball(rng, margin)) for _ in range(2))
    assert exact_w1(first, second) == pytest.approx(float(mean_move(first, second)))
    ratio = exact_w1(apply(model, first), apply(model, second)) / exact_w1(first, second)
    assert math.log(ratio) <= norm_product(model, mu, margin=margin)


@given(seeds, scales, margins)
def test_fixed_queries_obey_it(seed, scale, margin):
    rng = np.random.default_rng(seed)
    model = mf.Residual(models.attention(rng, scale, query_dim=2))
    mu, queries = models.cloud(rng), models.cloud(rng, 4, 2)
    nu = mu.replace(points=mu.points + models.in_ball(rng, margin))
    ratio = mean_move(apply(model, mu, queries), apply(model, nu, queries)) / mean_move(mu, nu)
    assert math.log(ratio) <= norm_product(model, mu, margin=margin, queries=queries)


@pytest.mark.parametrize(("name", "margin", "share"), [("sharp", 0.01, 0.9), ("causal", 0.01, 0.0)])
def test_an_optimiser_cannot_break_it(name, margin, share):
    rng = np.random.default_rng(0)
    if name == "sharp":
        model, mu = one_head(-1.0), mf.Measure([-1.0, 1.0], [1.0, 1e-3])
    else:
        model, mu = models.MODELS[name](rng, 1.0), models.cloud(rng)

    def objective(offsets, moves):
        first, second = (
            mu.replace(points=mu.points + margin * models.squash(x))
            for x in (offsets, offsets + moves)
        )
        return models.log_ratio(model, first, second)

    found, _ = models.maximise(objective, [mu.points.shape] * 2)
    assert share < math.exp(found - norm_product(model, mu, margin=margin)) <= 1


def test_at_margin_zero_one_head_is_within_a_small_factor_of_its_derivative():
    rng = np.random.default_rng(0)
    layer, mu = mf.Residual(models.attention(rng, heads=1, groups=1)), models.cloud(rng)
    bound = math.exp(norm_product(layer, mu, margin=0.0))
    assert 1 <= bound / steepest_move(layer, mu) < 3


def test_running_means_attain_the_harmonic_number():
    mu = models.cloud(np.random.default_rng(0), 50, 1, uniform=True)
    found = norm_product(one_head(0.0).replace(causal=True), mu, margin=1.0)
    assert math.exp(found) == pytest.approx(np.sum(1 / np.arange(1, 51)))


def test_each_token_pays_its_own_slope_through_a_norm():
    # Only the first token is short, and its slope is 1/σ = 10 rather than 1/√eps.
    mu = mf.Measure(np.array([[0.1], [5.0], [7.0]]) * np.ones((1, DIM)))
    norm = mf.Norm(np.ones(DIM), eps=1e-12, rms=True)
    assert math.exp(norm_product(norm, mu, margin=0.0)) == pytest.approx(10.0)
    assert math.exp(norm_product(norm, mu, margin=1.0)) == pytest.approx(1e6)
    assert norm_product(norm.replace(eps=0.0), mu, margin=1.0) == math.inf


def test_blocks_change_nothing_and_traces_only_loosen_it(monkeypatch):
    rng = np.random.default_rng(0)
    model, mu = models.MODELS["causal"](rng, 1.0), models.cloud(rng, 40)
    whole = norm_product(model, mu, margin=1e-3)
    monkeypatch.setattr(_softmax, "_BLOCK_PAIRS", 7 * 40)
    assert norm_product(model, mu, margin=1e-3) == pytest.approx(whole, rel=1e-9)
    monkeypatch.setattr(_local, "_MAX_WIDTH", 0)
    assert whole < norm_product(model, mu, margin=1e-3) < whole + math.log(4)


def test_a_token_of_tiny_mass_stays_in_range():
    # The light token takes half of the heavy one's attention, so its slope is about 900/w.
    mu = mf.Measure([-30.0, 30.0], log_weights=[0.0, -1800.0])
    found = norm_product(one_head(-1.0), mu, margin=0.0)
    assert found == pytest.approx(1800 + math.log((1 + 30 * 30) / 2))


@pytest.mark.parametrize("size", [1e-200, 1.0, 1e200])
def test_a_norm_keeps_its_slope_where_squares_leave_the_float_range(size, x64):
    norm = mf.Norm.init(jax.random.key(0), dim=2, rms=True, eps=0.0)
    found = norm_product(norm, mf.Measure([[size, size]]), margin=0.0)
    assert found == pytest.approx(-math.log(size), abs=1e-7)


def test_large_equal_scores_leave_the_shares_to_the_weights(x64):
    layer = _circuit.Circuit(one_head(1e20)).readers[0]
    cloud = _softmax.read_cloud(mf.Measure([1.0, 1.0, -1.0], [1, 3, 4]), "mu")
    heads = _softmax.Softmax(layer, cloud, cloud)
    (log_shares,), _ = heads.over_heads(
        lambda head: heads.over_queries(head, lambda shares, _: (shares, None), np.zeros(3))
    )
    np.testing.assert_allclose(np.exp(log_shares[0]), [0.25, 0.75, 0], rtol=1e-14)
