import json
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import measureformer as mf
from measureformer import bounds
from measureformer._base import panels
from tests.bounds import models
from tests.bounds.models import DIM, TOKENS, apply, least_beta, lengths, one_head, scales, seeds

alphas = st.sampled_from([1.1, 2.0, 50.0])


@given(seeds, scales, alphas, scales)
def test_growth_matches_the_formula_on_dense_matrices(seed, beta, alpha, slack):
    layer = models.attention(np.random.default_rng(seed))
    s = 1 / (1 + slack)
    B, C = beta / s, math.sqrt(beta * (math.log(alpha) - math.log(1 - s) / s))
    offset = lengths(apply(layer, mf.Measure(np.zeros((1, DIM)))).points)[0]
    slope = np.linalg.norm(
        np.eye(DIM) + sum(B / 2 * V @ A.T for A, V, _ in models.heads_of(layer)), 2
    )
    for A, V, bias in models.heads_of(layer):
        offset += np.linalg.norm(V, 2) * (C + B * np.linalg.norm(bias))
        slope += np.linalg.norm(V, 2) * np.linalg.norm(A, 2) * B / 2
    found = bounds.growth(mf.Residual(layer), beta=beta, alpha=alpha, slack=slack)
    assert (found.offset, found.slope) == pytest.approx((offset, slope))


@pytest.mark.parametrize("name", models.MODELS)
@given(seed=seeds, scale=scales, alpha=alphas, slack=scales)
def test_random_clouds_obey_the_envelope_and_the_class(name, seed, scale, alpha, slack):
    rng = np.random.default_rng(seed)
    model, mu = models.MODELS[name](rng, scale), models.cloud(rng)
    beta, output = float(least_beta(mu, alpha)), apply(model, mu)
    envelope = bounds.growth(model, beta=beta, alpha=alpha, slack=slack)
    assert np.all(lengths(output.points) <= envelope.offset + envelope.slope * lengths(mu.points))
    for output_alpha in (None, 100 * alpha):
        tail = bounds.subgaussian(model, beta=beta, alpha=alpha, output_alpha=output_alpha)
        assert tail.alpha == (output_alpha or alpha)
        assert least_beta(output, tail.alpha) <= tail.beta


def test_a_far_atom_nearly_attains_the_slope():
    r = 400.0
    mu = mf.Measure([0.0, r], log_weights=[0.0, -(r**2)])
    x = r + 0.05
    envelope = bounds.growth(one_head(1.0), beta=1.0, alpha=1.0, slack=0.003)
    output = one_head(1.0).at(mu, jnp.array([[x]]))[0, 0]
    assert 0.99 < output / (envelope.offset + envelope.slope * x) <= 1


@pytest.mark.parametrize(("a", "gain"), [(-0.5, 1.0), (-2.0, 1.0), (-5.0, 4.0), (1.0, 2.0)])
def test_a_skip_around_an_inward_pull_attains_its_slope(a, gain, x64):
    """The query stays put in a context at 0, and is pulled furthest by one atom just in reach."""
    layer, r = mf.Residual(models.one_head(a)), 400.0
    query = mf.Measure([1.001 * r / a])
    contexts = mf.Measure([0.0]), mf.Measure([0.0, r], log_weights=[0.0, -(r**2)])
    found = max(abs(layer(mu, query).points / query.points).item() for mu in contexts)
    slope = bounds.growth(layer, beta=1.0, slack=1e-6).slope
    assert 0.99 * gain < found <= slope == pytest.approx(gain, rel=1e-5)


@given(st.floats(-300, 300))
def test_a_skips_slope_survives_any_split_of_scale_between_the_factors(log_scale):
    s = 10.0**log_scale
    with jax.enable_x64(True):
        parts = [mf.Linear(np.full((1, 1, 1), weight)) for weight in (0.6 / s, s, s, 1 / s)]
        maps = dict(zip(("query", "key", "value", "out"), parts, strict=True))
        layer = mf.Residual(mf.Attention(**maps, scale=1.0))
    assert bounds.growth(layer, beta=1.0, slack=0.01).slope == pytest.approx(1.606)


def test_an_optimiser_cannot_break_the_envelope():
    layer = one_head(1.0)
    envelope = bounds.growth(layer, beta=1.0, slack=0.1)

    def objective(directions, logits, offset):
        mu = models.in_class(directions, -(logits**2), 2.0, 1.0)
        x = mu.points[:1] + offset
        return jnp.log(
            jnp.abs(layer.at(mu, x)) / (envelope.offset + envelope.slope * jnp.abs(x))
        ).sum()

    found, _ = models.maximise(objective, [(2, 1), (2,), (1, 1)], starts=12)
    assert 0.75 < math.exp(found) <= 1


def test_an_optimiser_cannot_break_the_class():
    model = mf.Transformer(mf.Residual(one_head(0.1, 0.5)), mf.Residual(one_head(0.1, 0.5)))

    def objective(directions, logits):
        return jnp.log(least_beta(model(models.in_class(directions, logits, 2.0, 1.0)), 2.0))

    found, _ = models.maximise(objective, [(TOKENS, 1), (TOKENS,)])
    assert 0.1 < math.exp(found - bounds.subgaussian(model, beta=1.0).log_beta) <= 1


def test_beta_is_cubed_as_a_gaussians_variance_is():
    # N(0, σ²) has β = 2σ², and one layer makes its variance σ²(1 + σ²)².
    block, log_variance, depth = mf.Residual(one_head(1.0)), math.log(0.5), 9
    for _ in range(depth):
        log_variance += 2 * np.logaddexp(0, log_variance)
    tail = bounds.subgaussian(mf.Transformer(*[block] * depth), beta=1.0, alpha=1.0)
    assert math.log(2) + log_variance < tail.log_beta < math.inf == tail.beta
    shallower = bounds.subgaussian(mf.Transformer(*[block] * (depth - 1)), beta=1.0, alpha=1.0)
    assert tail.log_beta / shallower.log_beta == pytest.approx(3, abs=0.01)
    limit = bounds.subgaussian(block, beta=1.0, output_alpha=1e300)
    assert 4 < limit.beta < 4.1


@pytest.mark.parametrize("output_alpha", [2.0, 2.5, 100.0])
def test_an_affine_map_attains_the_class(output_alpha):
    tail = bounds.subgaussian(mf.Linear([[2.0]], [3.0]), beta=1.5, output_alpha=output_alpha)
    log_masses = -np.linspace(0, 60, 60_001)
    radii = 3 + 2 * np.sqrt(1.5 * (math.log(2) - log_masses))
    assert tail.beta == pytest.approx(np.max(radii**2 / (math.log(output_alpha) - log_masses)))


def test_a_norm_bounds_the_tokens():
    norm = mf.Norm(np.ones(4), rms=True)
    envelope = bounds.growth(norm, beta=7.0)
    assert (envelope.offset, envelope.slope) == pytest.approx((2.0, 0.0))
    assert bounds.subgaussian(norm, beta=7.0).beta == pytest.approx(4 / math.log(2))


@given(seeds, scales)
def test_cross_attention_obeys_the_class(seed, scale):
    rng = np.random.default_rng(seed)
    model = mf.Residual(models.attention(rng, scale, query_dim=2))
    mu, queries = models.cloud(rng), models.cloud(rng, 4, 2)
    queries = queries.replace(points=30 * queries.points)
    tail = bounds.subgaussian(
        model, beta=least_beta(mu, 2.0), query_beta=least_beta(queries, 3.0), query_alpha=3.0
    )
    assert tail.alpha == 3.0
    assert least_beta(apply(model, mu, queries), 3.0) <= tail.beta


def test_results_serialise_and_plot():
    layer = one_head(1.0)
    results = [
        bounds.growth(mf.Norm(np.ones(2)), beta=1.0),
        bounds.subgaussian(layer, beta=1.0),
        bounds.SubGaussian(2.0, 1e4),
        bounds.holder_modulus(layer, [1e-3, 1e-6], beta=1.0),
    ]
    for result, ax in zip(results, panels(len(results))[1], strict=True):
        assert (
            json.loads(json.dumps(result.to_dict(), allow_nan=False)).keys() == vars(result).keys()
        )
        assert np.isfinite(result.plot(ax).lines[0].get_xydata()).all()
