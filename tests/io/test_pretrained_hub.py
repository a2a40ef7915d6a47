import json
from pathlib import Path

import jax
import numpy as np
import pytest

import measureformer as mf
from measureformer import probes
from measureformer.io._pretrained import tokenize

pytestmark = pytest.mark.hub

DATA = Path(__file__).parents[1] / "data"
MODELS = json.loads((DATA / "pretrained-reference.json").read_text())["models"]
STATES = dict(np.load(DATA / "pretrained-reference.npz"))


@pytest.mark.parametrize("short", MODELS)
def test_hidden_states_match_the_reference(short, dtype):
    name = MODELS[short]["name"]
    ids = tokenize(name, MODELS[short]["text"]).ids
    np.testing.assert_array_equal(ids, STATES[f"{short}_ids"])
    model = mf.from_pretrained(name, dtype=dtype)
    embedded = model.embed(ids)
    middle = model.body[:3](embedded)
    found = {"embedded": embedded, "block3_input": middle, "final": model.body[3:](middle)}
    for stage, mu in found.items():
        expected = STATES[f"{short}_{stage}"]
        tolerance = 1e-6 if dtype == "float64" else 1e-4 * np.abs(expected).max()
        np.testing.assert_allclose(mu.points, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize("short", MODELS)
def test_block_spectral_norms_match_the_reference(short):
    body = mf.from_pretrained(MODELS[short]["name"]).body
    for index, stage in [(0, "embedded"), (3, "block3_input")]:
        points = STATES[f"{short}_{stage}"]
        mu = mf.Measure(points, positions=np.arange(len(points)))
        witness = probes.lipschitz(jax.random.key(0), body[index], mu, metric="w2")
        assert witness.ratio == pytest.approx(
            MODELS[short][f"block{index}_spectral_norm"], rel=1e-2
        )


def test_minilm_reads_past_its_tokenizers_limit_of_128():
    with pytest.warns(UserWarning, match="only 256"):
        assert len(tokenize(MODELS["minilm"]["name"], "rabbit " * 300)) == 302


def test_pieces_join_into_the_text():
    text = "Heavy tails\nbreak 兔 proofs."
    pieces = tokenize(MODELS["distilgpt2"]["name"], text).pieces()
    assert "".join(piece for piece in pieces if piece != "…") == text


def test_greedy_text_is_that_of_transformers():
    name = "distilbert/distilgpt2"
    model, tokens = mf.from_pretrained(name), tokenize(name, "The keeper counted the ships")
    new = mf.decoding.generate(jax.random.key(0), model, tokens.ids, steps=12)
    assert model.end_ids == (50256,)
    assert tokens.decode(new) == ", and the captain counted the ships.\n\n\n\n"  # transformers 5.2
