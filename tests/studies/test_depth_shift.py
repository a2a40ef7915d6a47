import collections

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import studies, tasks, training
from measureformer.core import Embedding
from measureformer.studies._depth_shift import _study as _depth_shift
from measureformer.studies._depth_shift._trial import _risk


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("depth")
    return directory, studies.depth_shift(scale="smoke", directory=directory)


def test_tiny_models_already_show_the_effects(run):
    _, report = run
    holds = {claim.name: claim.holds for claim in report.claims}
    assert holds["rope-flips"] and holds["absolute-flips"] and holds["rope-under-shift"] is None
    for model in report.results["models"]:
        shift = model["shift"]
        assert np.all(np.diff(shift["distance"]) > 0)
        assert shift["risk"][0] < shift["risk"][-1] < 0.75  # guessing is wrong 3 times in 4


def test_finished_models_are_kept(run, monkeypatch):
    directory, report = run
    monkeypatch.delattr(training, "fit")
    assert studies.depth_shift(scale="smoke", directory=directory) == report


def test_risk_counts_closing_brackets_of_the_wrong_kind():
    # This model closes whichever kind it saw last, which is wrong after a closer of another kind.
    logits = np.eye(8)[np.arange(8) // 2 * 2 + 1]
    model = mf.TokenModel(Embedding(logits), mf.Transformer())
    words = tasks.dyck(0, 5, length=12)
    wrong = (words[:, 1:] % 2 == 1) & (words[:, 1:] // 2 != words[:, :-1] // 2)
    np.testing.assert_allclose(jax.device_get(_risk(model, words)), wrong.sum(axis=1) / 6, 1e-6)


def test_the_full_grid_has_54_trials_of_three_sizes_and_reports_them(monkeypatch):
    def made_up(key, trial, directory):
        risk = np.array([0.1 / trial.layers, 0.2, 0.3]) + 0.02 * (trial.encoding == "absolute")
        correlation = None if trial.max_depth == 2 else 0.8999999999999999
        shift = {"distance": [0, 1, 2], "risk": risk, "correlation": correlation, "constant": 1}
        shifts = {"shift": shift, "shift_with_odd_cap": shift | {"correlation": 0.5}}
        return {"parameters": 1, **shifts, "flips": 0.001, "closing_flips": 0}

    monkeypatch.setattr(_depth_shift, "run_trial", made_up)
    report = studies.depth_shift(scale="full")
    shapes = collections.Counter((row["layers"], row["dim"]) for row in report.results["models"])
    assert list(shapes.values()) == [6] * 9
    sizes = np.reshape([layers * dim**2 for layers, dim in shapes], (3, 3))
    assert np.all(sizes.max(axis=1) <= 1.13 * sizes.min(axis=1))
    found = {claim.name: (claim.measured, claim.holds) for claim in report.claims}
    assert found["risk-follows-w1-share"] == (pytest.approx(2 / 3), False)
    assert found["risk-follows-w1-odd-cap"] == (0, None)
    assert found["layers-beat-width"] == (pytest.approx(0.05), True)
    assert found["rope-under-shift"] == (pytest.approx(0.02), None)
    assert found["rope-flips"] == (0.001, False) and found["absolute-flips"][1] is False
    assert "4 × 32" in report.to_html()


@pytest.mark.parametrize("options", [{"dim": 20}, {"layers": 3}, {"effort": 0}, {"scale": "big"}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        studies.depth_shift(**options)
