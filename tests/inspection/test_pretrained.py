"""The part of a report that speaks of a whole pretrained model."""

import dataclasses
import json
from unittest import mock

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import studies
from measureformer.cli import main
from measureformer.inspection import _pretrained, _probe, _verdict
from measureformer.inspection._findings import Neighbours, Prediction, Scale, Verdict
from measureformer.inspection._pretrained import _as_layer
from measureformer.inspection._scale import scale_of
from measureformer.inspection._tokens import from_picture, from_text
from measureformer.io import prepare_image, whole_model
from tests.io.variants import RECORDED, TINY, write

TEXT, PAIR = "Alice was so", "very down"


@pytest.fixture(autouse=True)
def _without_blocks():
    with mock.patch.object(_probe, "measure_blocks", return_value=[]):
        yield


def test_the_command_opens_with_a_prediction_and_its_two_margins(tmp_path, capsys):
    files = {"tokenizer.json": (TINY / "gpt2" / "tokenizer.json").read_text()}
    folder = write(
        tmp_path / "model", "gpt2-classifier", files, id2label={0: "<b>", 1: "<i>", 2: "<u>"}
    )
    for name, text in ("text", TEXT), ("pair", PAIR):
        (tmp_path / name).write_text(text)
    files = [f"--{name}={tmp_path / name}" for name in ("model", "text", "pair")]
    assert main(["probe", *files, f"--out={tmp_path}"]) == 0
    found = json.loads((tmp_path / "report.json").read_text())["results"]["input"]

    model, tokens = mf.from_pretrained(folder, head=True), mf.tokenize(folder, TEXT, pair=PAIR)
    logits = jax.jit(lambda model: model(tokens.ids, types=tokens.types))(model)[0]
    np.testing.assert_allclose(found["output"]["logits"], logits, atol=1e-5)
    prediction, label = found["prediction"], model.labels[logits.argmax()]
    assert prediction["label"] == logits.argmax() != prediction["flip_label"]
    assert 0 < prediction["certified_margin"] < prediction["flip_margin"]
    assert sum(prediction["shares"]) == pytest.approx(1)

    lines = capsys.readouterr().out.splitlines()
    starts = [f"The prediction is {label}", "For scale", "Moving each token", "It is proven"]
    assert [line[: len(start)] for line, start in zip(lines, starts, strict=False)] == starts
    page = (tmp_path / "report.html").read_text()
    assert label not in page and "&lt;" in page and "rgba(230, 159, 0, 1.00)" in page


def test_the_attack_is_announced_before_a_certificate_is_begun_and_outlasts_its_refusal():
    said = []

    def certify(*arguments, **limits):
        assert "turns it into" in said[-1]
        return real(*arguments, **limits)

    real = mf.bounds.certified_margin
    with mock.patch.object(mf.bounds, "certified_margin", certify):
        options = {"image": RECORDED["picture"], "seconds": 0, "announce": said.append}
        report = studies.probe_model(TINY / "vit", **options)
    assert "No margin is proven. The tight certificate would take about" in said[-1]
    assert report.results["input"]["prediction"]["flip_margin"] > 0
    assert report.sections[0].figure.axes[0].patches


def test_a_language_models_curve_is_that_of_its_last_logits(x64):
    report = studies.probe_model(TINY / "llama", text=TEXT, margin=2e-5)
    curve = report.results["input"]["sensitivity"]
    assert curve["lower"] < curve["upper"] < 2 * curve["lower"]
    assert "next-token logits" in report.sections[0].title

    model = mf.from_pretrained(TINY / "llama")
    mu = model.embed(mf.tokenize(TINY / "llama", TEXT).ids)
    last = jax.jit(jax.jacrev(lambda x: model.head(model.body(mu.replace(points=x))).points[-1]))
    jacobian = np.asarray(last(mu.points))
    ways = np.random.default_rng(0).normal(size=(50, len(jacobian)))
    for _ in range(100):
        pulls = np.einsum("sv,vjd->sjd", ways, jacobian)
        ways = np.einsum("vjd,sjd->sv", jacobian, pulls / np.linalg.norm(pulls, axis=2)[..., None])
    assert curve["lower"] / 2e-5 == pytest.approx(np.linalg.norm(ways, axis=1).max(), rel=0.01)


def test_a_tied_head_keeps_its_distances(x64):
    model, output = whole_model(TINY / "gpt2")
    factor, words = _as_layer(model, output)[-1].weight, model.embed.tokens
    np.testing.assert_allclose(factor @ factor.T, words.T @ words, atol=1e-12)


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_the_nearest_words_are_those_of_a_plain_search(name):
    model = mf.from_pretrained(TINY / name)
    tokens = from_text(TINY / name, None, model, TEXT, PAIR, None)
    scale, words, points = scale_of(model, tokens), tokens.words, np.asarray(tokens.mu.points)
    ids = np.arange(3 if name == "bert" else 0, len(model.embed.tokens))
    everywhere = jax.vmap(lambda word: model.embed(word + 0 * words.ids, types=words.types).points)
    distances = np.linalg.norm(np.asarray(jax.jit(everywhere)(ids)) - points[None], axis=2)
    distances[ids[:, None] == words.ids[None]] = np.inf
    np.testing.assert_allclose(scale.neighbours.distances, distances.min(axis=0), rtol=1e-5)
    assert scale.neighbours.words == list(map(words.spell, ids[distances.argmin(axis=0)].tolist()))
    steps = np.spacing(np.abs(points).astype(np.float16)).astype(float)
    assert scale.rounding == pytest.approx(np.linalg.norm(steps, axis=1).max() / 2)


def test_no_change_of_one_grey_level_exceeds_the_scale():
    model, grey = mf.from_pretrained(TINY / "vit"), np.full((8, 12, 3), 100, np.uint8)
    tokens = from_picture(TINY / "vit", None, model, grey, 0)
    rows, signs = np.asarray(model.embed.projection.weight).reshape(48, 8), np.ones(48)
    for _ in range(20):
        signs = np.sign(rows @ (signs @ rows))
    changed = (100 + np.tile(signs.reshape(4, 4, 3), (2, 3, 1))).astype(np.uint8)
    moves = model.embed(prepare_image(TINY / "vit", changed)).points - tokens.mu.points
    assert 1 <= scale_of(model, tokens).grey_level / np.linalg.norm(moves[1]) < 1.5


def test_an_attack_that_would_not_fit_is_priced_and_left_out():
    with mock.patch.object(_pretrained, "_PER_SECOND", 1.0):
        report = studies.probe_model(TINY / "gpt2", text=TEXT)
    assert "would take about" in report.results["input"]["not_attacked"]
    assert report.sections[0].title == "The whole model was not attacked"


@pytest.mark.parametrize(
    ("proven", "words"),
    [
        (1e-4, "too small to matter: rounding to float16 can move a token 40 times as far"),
        (0.01, "too small for the nearest other word, which is 1,200 times as far"),
        (13.0, "covers rounding to float16, and the nearest other word"),
    ],
)
def test_a_margin_is_read_against_the_scale(proven, words):
    near = Neighbours(["c", "d"], ["a", "b"], np.array([1.0, 12.0]), np.array([False, True]))
    verdict = Verdict("classes", Scale(0.004, near))
    verdict = dataclasses.replace(verdict, prediction=Prediction(None, proven))
    assert words in _verdict.proof(verdict)
