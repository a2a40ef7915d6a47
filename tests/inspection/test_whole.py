import json

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import bounds, studies
from measureformer.cli import main
from measureformer.inspection._tokens import from_cloud


def test_the_report_finds_a_known_constant_at_its_row_in_the_file():
    layer = mf.Attention.from_matrices([[-1.0]], [[1.0]])
    mu = mf.Measure([9.0, 4.0] + [-4.0] * 7, [0] + [1] * 8)
    report = studies.probe(mu, model=layer)
    found = json.loads(report.to_json())["results"]["tokens"]
    assert found["lipschitz"]["w1"]["ratio"] == pytest.approx(7, rel=1e-2)
    assert found["lipschitz"]["w2"]["ratio"] == pytest.approx(7**0.5, rel=1e-2)
    assert found["lipschitz"]["w1"]["token"] == 1
    (layer,) = report.results["layers"]
    assert layer["block"]["w1"]["token"] == layer["sink"]["token"] == 1
    assert found["bounds"]["ball"]["log_bound"] == pytest.approx(np.log(33) + 32, rel=1e-6)
    assert all(claim.holds is not False for claim in report.claims)
    assert report.to_html().count("<img") >= 4
    assert "token 1" in str(report)


def test_the_report_leads_with_a_band_and_a_classifiers_two_margins(monkeypatch):
    """The logits are ±(the mean), which is 2, so every figure has a closed form."""
    monkeypatch.setattr("measureformer.inspection._tokens._FEW_WEIGHTS", 0)
    model = mf.Transformer(mf.Pool(), mf.Linear([[1.0, -1.0]]))
    report = studies.probe(mf.Measure([1.0, 3.0]), model=model, margin=0.5)
    found = report.results["tokens"]["sensitivity"]
    assert found["lower"] <= 0.5 * 2**0.5 <= found["upper"] <= 1.001 * found["lower"]
    figures = {
        name: found["prediction"][name] for name in ("label", "certified_margin", "flip_margin")
    }
    assert figures == pytest.approx({"label": 0, "certified_margin": 2, "flip_margin": 2}, rel=0.01)
    sentence = (
        "If each token moves by at most 0.5, the output can move by at least 0.707 and can never "
        "move more than 0.708"
    )
    assert report.sections[0].title == sentence
    assert " ".join(str(report).split()).startswith(sentence)
    assert len(report.sections[0].figure.axes) == 2
    # Checks of our own arithmetic stay in the data, and off the page.
    checks = [claim for claim in report.claims if claim.holds]
    assert checks and not any(claim.statement in report.to_html() for claim in checks)
    with pytest.raises(ValueError, match="margin must be finite and positive"):
        studies.probe(margin=0.0)


def test_a_stable_classifiers_report_has_its_global_constant_and_its_margins_in_w1(
    tmp_path, monkeypatch, capsys
):
    """The logits are the mean distances to 1 and to -1, and the mean is 0.3."""
    monkeypatch.setattr("measureformer.inspection._tokens._FEW_WEIGHTS", 0)
    monkeypatch.chdir(tmp_path)
    cones = mf.stable.Potentials([[1.0], [-1.0]], [[-9.0, 9.0], [9.0, -9.0]], [0.0, 0.0], 0.1)
    mf.save("stable.safetensors", cones)
    (tmp_path / "cloud.csv").write_text("x\n0.1\n0.5\n")
    assert main(["probe", "cloud.csv", "--model", "stable.safetensors"]) == 0
    printed = " ".join(capsys.readouterr().out.split())
    assert "The global constant in W1 is at least 1.41 and at most 1.42" in printed
    assert printed.index("The prediction is") < printed.index("No move exceeds")
    found = mf.Report.load("reports/probe").results["tokens"]["sensitivity"]
    assert found["global_constants"]["holds"]
    in_w1 = found["prediction_in_w1"]
    assert 0.299 < in_w1["certified_margin"] <= in_w1["flip_margin"] < 0.302


@pytest.mark.slow
def test_cross_attention_is_probed_on_both_sides(monkeypatch):
    monkeypatch.setattr("measureformer.inspection._tokens._FEW_WEIGHTS", 0)
    rng = np.random.default_rng(0)
    mu, eta = mf.Measure(rng.normal(size=(8, 3))), mf.Measure(rng.normal(size=(8, 2)))
    report = studies.probe(mu, queries=eta, depth=1, heads=1)
    assert [side["dim"] for side in report.results.values()] == [3, 2]
    assert len(report.claims) == 10
    assert all(claim.holds for claim in report.claims)
    assert "Slivers were not searched" in report.to_html()


def test_a_subsample_keeps_the_outermost_tokens_and_the_mean():
    rng = np.random.default_rng(0)
    points, weights = rng.normal(size=(100_000, 2)), rng.dirichlet(np.ones(100_000))
    weights *= np.exp(points[:, 0]) / (weights @ np.exp(points[:, 0]))
    chosen = from_cloud(mf.Measure(points, weights), mf.Transformer(), seed=0)
    furthest = np.linalg.norm(points, axis=1).argmax()
    assert len(chosen.rows) <= 2048 and "100,000" in chosen.subsample
    kept = np.asarray(chosen.mu.weights)
    assert kept[chosen.rows == furthest] == pytest.approx(weights[furthest], rel=1e-4)
    np.testing.assert_allclose(kept @ points[chosen.rows], weights @ points, atol=0.1)


def test_a_misfit_or_oversized_model_is_refused():
    with pytest.raises(ValueError, match="dimension 1"):
        studies.probe(mf.Measure([0.0]), model=mf.Linear.init(jax.random.key(0), dim=2))
    with pytest.raises(ValueError, match="limits"):
        studies.probe(mf.Measure(np.zeros((2, 100_000))))


def test_a_witness_above_its_bound_heads_the_report_and_fails_the_command(
    monkeypatch, tmp_path, capsys
):
    monkeypatch.setattr("measureformer.inspection._tokens._FEW_WEIGHTS", 0)
    np.save(tmp_path / "cloud.npy", np.random.default_rng(0).normal(size=(8, 1)))
    command = ["probe", str(tmp_path / "cloud.npy"), "--depth", "1", "--out", str(tmp_path)]
    assert main(command) == 0
    printed = str(capsys.readouterr())
    assert "exceeds its proven bound" not in printed and "vacuous" not in printed
    found = mf.Report.load(tmp_path).results["tokens"]["sensitivity"]
    assert found["lower"] < found["upper"] < 2 * found["lower"]

    monkeypatch.setattr(bounds, "log_lipschitz", lambda *_, **__: -1000.0)
    assert main(command) == 1
    early_answer, report = capsys.readouterr().out.split("\n", 1)
    assert early_answer.startswith("If each token moves")
    assert report.startswith("A witness exceeds its proven bound (tokens-under-ball")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert page.index("exceeds its proven bound") < page.index("<h2>")
