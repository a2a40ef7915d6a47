import dataclasses
import json
import math
import warnings
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import measureformer as mf
from measureformer import studies
from measureformer.core import walk
from measureformer.inspection import _probe
from measureformer.inspection._blocks import chosen_blocks, sink
from measureformer.inspection._tokens import from_cloud

DATA = Path(__file__).parents[1] / "data"
TINY = DATA / "pretrained"
TEXT = "Alice was so very"


def claim(report, name):
    return next(claim for claim in report.claims if claim.name == name)


def probe_layers(layer, mu):
    return _probe._report(layer, from_cloud(mu, layer, 0), None, [], chosen_blocks(layer), {}, 0)


def dense_jacobian(layer, mu):
    return np.asarray(jax.jit(jax.jacfwd(lambda x: layer(mu.replace(points=x)).points))(mu.points))


@pytest.fixture(scope="module", autouse=True)
def _blocks_alone():
    """test_pretrained.py has the part on the whole model."""
    with mock.patch.object(_probe, "examine", return_value=(None, None)):
        yield


@pytest.fixture(scope="module")
def bert_and_findings():
    with mock.patch.object(_probe, "sections", wraps=_probe.sections) as sections:
        return studies.probe_model(TINY / "bert", text=TEXT), sections.call_args.args[0]


@pytest.fixture
def bert(bert_and_findings):
    return bert_and_findings[0]


@pytest.fixture
def findings(bert_and_findings):
    return bert_and_findings[1]


@pytest.fixture(scope="module")
def second_block():
    model = mf.from_pretrained(TINY / "bert")
    return model.body[1], model.body[0](model.embed(mf.tokenize(TINY / "bert", TEXT).ids))


def test_constants_match_the_dense_jacobian(bert, second_block):
    found = bert.results["layers"][1]["block"]
    jacobian = dense_jacobian(*second_block)
    w2 = found["w2"]
    assert w2["constant"] == pytest.approx(np.linalg.norm(jacobian.reshape(48, 48), 2), rel=1e-2)
    held = np.delete(jacobian, w2["token"], axis=2).reshape(48, 40)
    assert w2["frozen"]["constant"] == pytest.approx(np.linalg.norm(held, 2), rel=1e-2)

    directions = np.random.default_rng(0).normal(size=(8, 20_000))
    directions /= np.linalg.norm(directions, axis=0)
    by_token = np.linalg.norm(jacobian @ directions, axis=1).sum(axis=0).max(axis=1)
    ceilings = np.linalg.norm(jacobian, 2, axis=(1, 3)).sum(axis=0)
    w1, frozen = found["w1"], found["w1"]["frozen"]
    assert 0.99 * by_token.max() <= w1["constant"] <= 1.01 * ceilings[w1["token"]]
    assert 0.99 * np.delete(by_token, w1["token"]).max() <= frozen["constant"] <= w1["constant"]
    assert frozen["token"] != w1["token"]


def test_certificates_stand_above_the_witness(bert):
    for layer in bert.results["layers"]:
        proven = layer["attention"]["certificates"]
        witness = math.log(layer["attention"]["w1"]["constant"])
        assert witness <= proven["local"]["log_constant"] <= proven["ball"]["log_constant"]
        assert proven["ball"]["vacuous"] and not proven["local"]["vacuous"]
        assert layer["attention"]["holder"]["paper"]["vacuous"]
    assert claim(bert, "witness-below-certificate").holds


def test_tails_match_their_definition(bert, second_block):
    lengths = np.linalg.norm(second_block[1].points, axis=1)

    def beta(lengths):
        return max(r**2 / np.log(2 / np.mean(lengths >= r)) for r in lengths)

    tails = bert.results["layers"][1]["tails"]
    assert tails["longest_token"] == lengths.argmax()
    assert tails["beta"] == pytest.approx(beta(lengths), rel=1e-4)
    assert tails["beta_without_longest"] == pytest.approx(beta(np.sort(lengths)[:-1]), rel=1e-4)


def test_the_sink_matches_an_explicit_softmax():
    attention = mf.Attention.init(jax.random.key(0), dim=4, heads=2, groups=1, causal=True)
    x, weights = np.random.default_rng(0).normal(size=(5, 4)), np.arange(1, 6) / 15
    query, key = np.asarray(attention.query.weight), np.asarray(attention.key.weight)[:, 0]
    scores = np.einsum("id,dhe,je->hij", x, query, x @ key) / math.sqrt(2)

    def received(scores):
        mass = np.tril(np.exp(scores) * weights)
        return weights @ (mass / mass.sum(axis=2, keepdims=True)).mean(axis=0)

    found = sink(walk.split(attention, mf.Measure(x, weights, positions=np.arange(5))), range(5))
    assert found.token == received(scores).argmax()
    assert found.share == pytest.approx(received(scores).max(), rel=1e-5)
    even = received(0 * scores)[found.token]
    assert found.share_if_scores_were_equal == pytest.approx(even, rel=1e-5)


def test_the_page_shows_the_text_as_text(bert, findings):
    assert bert.results["input"]["labels"] == ["[CLS]", "alice", "was", "so", "very", "[SEP]"]
    assert not bert.results["input"]["cut"]
    tokens = dataclasses.replace(findings.tokens, pieces=6 * ["<b>$"], total=9)
    sections = _probe.sections(dataclasses.replace(findings, tokens=tokens), {})
    report = mf.Report(name="probe", config={}, results={}, sections=sections)
    page = report.to_html()
    assert "«&lt;b&gt;$»" in page and "<b>" not in page
    assert "(vacuous)" in page and "first 6 of 9 tokens" in repr(report)


def test_a_llama_block_is_certified_locally_and_the_other_bounds_name_their_reason():
    report = studies.probe_model(TINY / "llama", text=TEXT, layers=[1])
    (layer,) = report.results["layers"]
    assert layer["layer"] == 1 and layer["block"]["w1"]["constant"] > 0
    certificates = layer["attention"]["certificates"]
    assert "not_covered" in certificates["hull"] and "not_covered" in certificates["ball"]
    local = np.exp(layer["block"]["certificate"]["log_constant"])
    assert 1 <= local / layer["block"]["w1"]["constant"] < 2
    assert "Rotary" in str(report.sections[-1].table.rows)


def test_a_picture_is_probed_patch_by_patch():
    picture = np.load(TINY / "recorded.npz")["picture"]
    report = studies.probe_model(TINY / "vit", image=picture, layers=[0])
    labels = report.results["input"]["labels"]
    assert (labels[0], labels[3], labels[4]) == ("class", "patch (0, 2)", "patch (1, 0)")
    assert report.sections[1].figure.axes[0].images
    assert claim(report, "witness-below-certificate").holds


def test_a_cut_is_always_stated(monkeypatch, findings):
    monkeypatch.setattr(_probe, "measure_blocks", lambda *_: findings.blocks)
    monkeypatch.setattr(_probe, "sections", lambda *_: [])
    with pytest.warns(UserWarning, match="42 tokens and was cut: only the first 32"):
        report = studies.probe_model(TINY / "bert", text=40 * "so ")
    assert report.results["input"]["cut"] and claim(report, "tokens-probed").measured == 32
    with warnings.catch_warnings(action="error"):
        report = studies.probe_model(TINY / "bert", max_tokens=6)
    assert "Wonderland" in claim(report, "tokens-probed").statement


def test_growth_on_a_cloud_matches_the_closed_form():
    # One token at 4 and n - 1 at -4: the constants are n - 1 in W1 and its root in W2.
    layer = mf.Attention.from_matrices([[-1.0]], [[1.0]])
    report = probe_layers(layer, mf.Measure([4.0] + 7 * [-4.0]))
    growth = report.results["layers"][0]["growth"]
    assert growth["lengths"] == [4, 8]
    np.testing.assert_allclose(growth["w1"]["constants"], [3, 7], rtol=1e-2)
    np.testing.assert_allclose(growth["w2"]["constants"], np.sqrt([3, 7]), rtol=1e-2)
    assert claim(report, "w1-slope").measured == pytest.approx(math.log2(7 / 3), abs=0.02)


def test_a_users_layer_on_one_token_is_measured_without_bounds():
    class Double(mf.Layer):
        def at(self, mu, x, positions=None):
            return 2 * x

    report = probe_layers(Double(), mf.Measure(jnp.ones((1, 2))))
    (layer,) = report.results["layers"]
    assert layer["block"]["w1"]["constant"] == pytest.approx(2, rel=1e-3)
    assert layer["block"]["w1"]["frozen"] is None and layer["sink"] is None
    assert "Double" in report.to_html()


def test_subsets_are_nested_and_skip_padding():
    small, large = from_cloud(mf.Measure(np.arange(20.0), np.arange(20) >= 4), None, 0).shorter
    assert (len(small.points), len(large.points)) == (4, 8)
    assert set(small.points[:, 0].tolist()) < set(large.points[:, 0].tolist()) < set(range(4, 20))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit", {}, "give it an image"),
        ("bert", {"image": "cat.png"}, "give it a text"),
        ("bert", {"image": "cat.png", "text": TEXT}, "not both"),
        ("bert", {"text": ""}, "empty"),
        ("bert", {"pair": TEXT}, "give the first"),
        ("bert", {"seconds": -1}, "not be negative"),
        ("bert", {"max_tokens": 33}, "at most 32 tokens"),
        ("bert", {"max_tokens": 0}, "positive"),
        ("gpt2", {"text": TEXT, "layers": [2]}, r"blocks \[0, 1\]"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        studies.probe_model(TINY / name, **options)


@pytest.mark.hub
def test_the_report_on_minilm_matches_the_reference():
    reference = json.loads((DATA / "pretrained-reference.json").read_text())["models"]["minilm"]
    report = studies.probe_model(reference["name"], text=reference["text"], layers=[3])
    w2 = report.results["layers"][0]["block"]["w2"]
    assert w2["constant"] == pytest.approx(reference["block3_spectral_norm"], rel=1e-2)
    assert claim(report, "witness-below-certificate").holds
