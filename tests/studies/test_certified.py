import sys

import jax
import numpy as np
import ot
import pytest

import measureformer as mf
from measureformer import studies
from measureformer.studies._certified import _clusters, _data, _softmax
from measureformer.studies._certified._neighbours import Neighbours
from measureformer.studies._certified._study import _claims


def test_a_smoke_run_makes_its_claims_and_no_guarantee_fails():
    report = studies.certified(scale="smoke")
    claims = {claim.name: claim for claim in report.claims}
    assert claims["digits-accuracy"].expected == {"min": 0.95}
    assert claims["digits-accuracy"].measured > 0.7
    assert claims["digits-margin"].expected == {"min": 0.09}
    assert claims["digits-gap"].expected == {"max": 1.2}
    assert claims["cluster-error"].measured < 0.75
    for name in "flips-beyond-certificates", "sampling-under-bound", "cluster-constant":
        assert claims[name].holds and claims[name].measured > 0.1
    sampling = report.results["classifiers"]["digits"]["potentials"]["runs"][0]["sampling"]
    assert np.all(np.array(sampling["change"]) < sampling["expected_bound"])
    assert report.to_html().count("<img") == 3
    report.results["classifiers"]["digits"]["potentials"]["least_gap"] = 0.0
    assert not {c.name: c.holds for c in _claims(report.results)}["flips-beyond-certificates"]


def test_the_pruned_search_finds_the_neighbours_that_a_full_one_does():
    split = _data.load("digits", 0, 100)
    search = Neighbours(split.clouds, split.labels)

    def w1(mu, nu):
        a, b = (np.asarray(each.weights, float) for each in (mu, nu))
        costs = ot.dist(*(np.asarray(each.points, float) for each in (mu, nu)), "euclidean")
        return ot.emd2(a / a.sum(), b / b.sum(), costs)

    for mu in split.held_out[:4]:
        distances = np.array([w1(mu, nu) for nu in split.clouds])
        label = split.labels[distances.argmin()]
        margin = (distances[split.labels != label].min() - distances.min()) / 2
        assert search.classify(mu) == (label, pytest.approx(margin, abs=1e-6))


def test_pictures_become_clouds():
    picture = np.zeros((4, 5))
    picture[0, 1], picture[3, 1] = 1, 3
    pixels = _data.as_pixels(picture)
    assert pixels.points.tolist() == [[1, 0], [1, 3]]
    np.testing.assert_allclose(pixels.weights, [0.25, 0.75], rtol=1e-6)
    assert _data.as_patches(picture).points.sum(axis=1).tolist() == [1, 1, 3, 3]


def test_the_softmax_rival_learns_and_doing_nothing_scores_1():
    clouds, labels = [mf.Measure([-9.0, 9.0]), mf.Measure([0.0])], np.arange(2)
    model = _softmax.train_classifier(jax.random.key(0), clouds, labels, 30, None)
    assert jax.jit(jax.vmap(model))(mf.stack(clouds)).points[:, 0].argmax(axis=1).tolist() == [0, 1]
    assert _clusters.error(mf.Transformer(), _clusters.draw(np.random.default_rng(0), 2)) == 1


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlxtend.data", None)
    with pytest.raises(ModuleNotFoundError, match=r"measureformer\[data\]"):
        _data.load("mnist", 0, None)
