import numpy as np
import pytest
from scipy import stats

from measureformer import studies
from measureformer.studies._approximation._planar import Law, image
from measureformer.studies._approximation._task import TARGETS, Mixtures, image_of_samples, mean_w1


@pytest.fixture(scope="module")
def report():
    return studies.approximation(scale="smoke")


@pytest.mark.parametrize("target", TARGETS)
def test_closed_forms_and_training_targets_match_simulation(target):
    rng = np.random.default_rng(0)
    laws = Mixtures.draw(rng, 2)
    x = laws.sample(rng, 20_000)
    simulated = {
        "centre": x - x.mean(axis=1, keepdims=True),
        "standardise": stats.zscore(x, axis=1),
        "blur": x + rng.normal(size=x.shape),
    }[target]
    assert mean_w1(laws.image(target).quantiles(1000), simulated) < 0.03
    assert mean_w1(image_of_samples(target, x), simulated) < 0.03
    assert mean_w1(x, simulated) > 0.1


def test_planar_targets_have_their_moments_and_quadrature_has_the_laws():
    rng = np.random.default_rng(0)
    law = Law.draw(rng)
    x, mu = law.sample(rng, 100_000), law.measure()
    white = image("whiten", x, x)
    np.testing.assert_allclose(np.cov(white.T, bias=True), np.eye(2), atol=1e-12)
    np.testing.assert_allclose(image("recolour", x, white), x, atol=1e-12)
    by_law = image("whiten", mu.points, x, np.asarray(mu.weights, float))
    assert np.abs(by_law - white).mean() < 0.01


def test_w1_between_rows_is_scipys():
    x, y = np.random.default_rng(0).normal(size=(2, 1, 6))
    assert mean_w1(x, y[:, :4]) == pytest.approx(stats.wasserstein_distance(x[0], y[0, :4]))


def test_the_split_obeys_the_triangle_inequality(report):
    for found in report.results.values():
        model = found["transformers"][-1]
        gap = np.abs(np.subtract(model["total"], model["sampling"]))
        assert np.all(gap <= model["approximation"] + 1e-12)
        assert model["sampling"][-1] < model["sampling"][0]


def test_attention_learns_what_an_mlp_cannot(report):
    assert report.results["centre"]["gain_over_mlp"] > 3


def test_claims_carry_their_ranges_and_the_floor_holds(report):
    claims = {claim.name: claim for claim in report.claims}
    assert claims["gain-over-mlp"].expected == {"min": 3}
    assert claims["sampling-slope"].expected == {"min": -0.7, "max": -0.3}
    assert claims["point-mass-floor"].expected == {"min": 0.98}
    assert claims["point-mass-floor"].holds


def test_bad_options_are_refused():
    with pytest.raises(ValueError, match="Unknown scale"):
        studies.approximation(scale="huge")
    with pytest.raises(ValueError, match="seed"):
        studies.approximation(scale="smoke", seed=-1)
