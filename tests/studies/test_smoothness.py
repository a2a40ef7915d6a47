from pathlib import Path

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import probes, studies
from measureformer.studies._smoothness import _study as _smoothness
from measureformer.studies._smoothness._inputs import adversarial, attention_map, fingerprint

TINY = Path(__file__).parents[1] / "data" / "pretrained"


def test_smoke_run_fits_its_constants_and_resumes(tmp_path, monkeypatch):
    report = studies.smoothness(scale="smoke", directory=tmp_path)
    (curve,) = report.results["curves"]
    for claim, kind in zip(report.claims, ["w2", "adversarial", "w1"], strict=True):
        slope = np.polyfit(np.log(curve["lengths"]), np.log(curve[kind]["constants"][0]), 1)[0]
        assert (claim.name, claim.holds) == (f"{kind}-slope", None)
        assert claim.measured == pytest.approx(slope)
    assert "data:image/png" in report.to_html()

    monkeypatch.setattr(probes, "lipschitz", None)
    assert studies.smoothness(scale="smoke", directory=tmp_path).results == report.results


def test_claims_average_the_first_middle_and_last_layers(monkeypatch):
    def measure(key, model, layers, *, ids, w1_layer, attack):
        n = len(ids)
        return [{"w2": n ** (0.3 + 0.2 * i), "adversarial": n**0.5, "w1": n} for i in layers]

    monkeypatch.setattr(_smoothness, "_measure", measure)
    report = studies.smoothness(models=[TINY / "bert", TINY / "gpt2"])
    assert report.results["curves"][0]["lengths"] == [4, 8, 16, 32]
    assert [claim.measured for claim in report.claims] == pytest.approx([0.4, 0.5, 1.0])
    assert [claim.holds for claim in report.claims] == [False, True, None]


def test_adversarial_input_attains_the_square_root():
    attention = mf.Attention.from_matrices(np.diag([0.5, -1.0]), np.eye(2))
    mu = adversarial(attention, mf.Measure(np.tile([4.0, 0.0], (17, 1))))
    np.testing.assert_allclose(mu.points[:2], [[0, 4], [0, -4]], atol=1e-6)
    witness = probes.lipschitz(jax.random.key(0), attention, mu, metric="w2")
    assert witness.ratio == pytest.approx(4, rel=1e-2)


def test_the_map_is_the_papers():
    bert, gpt2 = mf.from_pretrained(TINY / "bert"), mf.from_pretrained(TINY / "gpt2")
    mu = gpt2.embed(np.arange(4))
    sublayer, _, tokens = attention_map(bert.body[0], mu)
    assert [type(layer) for layer in sublayer] == [mf.Residual, mf.Norm]
    np.testing.assert_array_equal(tokens.points, mu.points)
    norm, attention = gpt2.body[0][0].layers
    sublayer, _, tokens = attention_map(gpt2.body[0], mu)
    assert sublayer is attention
    np.testing.assert_allclose(tokens.points, norm(mu).points, atol=1e-5)


def test_other_weights_are_never_resumed_from():
    model = mf.from_pretrained(TINY / "gpt2")
    assert fingerprint(model) == fingerprint(mf.from_pretrained(TINY / "gpt2"))
    assert fingerprint(model) != fingerprint(jax.tree.map(lambda leaf: 2 * np.asarray(leaf), model))


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="scale"):
        studies.smoothness(scale="huge")
    with pytest.raises(ValueError, match="list"):
        studies.smoothness(models="distilbert/distilgpt2")
