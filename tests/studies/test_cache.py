import os

import jax
import numpy as np
import pytest
from scipy import special

import measureformer as mf
from measureformer import decoding
from measureformer.decoding import Head
from measureformer.studies._cache import _report, _rivals
from measureformer.studies._cache._matching import attention_matching
from measureformer.studies._cache._prompts import Prompt, plant
from measureformer.studies._cache._trial import MATCHING, OURS, SNAPKV, WHOLE, _Judge
from tests.decoding.models import attention, model_of, plain_logits, tokens
from tests.io.variants import TINY


@pytest.fixture(scope="module")
def model():
    return model_of(mf.Residual(attention(0, encoding=None)))


@pytest.fixture(scope="module")
def rehearsal(model):
    return decoding.rehearse(jax.random.key(0), model, tokens(32))


def test_attention_matching_finds_the_counts_of_repeated_keys():
    rng, counts = np.random.default_rng(0), [7, 1, 4]
    keys, values = rng.normal(size=(2, 3, 5))
    head = Head(np.repeat(keys, counts, 0), np.repeat(values, counts, 0), np.zeros(12))
    (found,) = attention_matching(head, rng.normal(size=(200, 5)), [3])
    order = np.argsort(found.log_weights)
    np.testing.assert_allclose(np.exp(found.log_weights[order]), [1, 4, 7], rtol=1e-6)
    np.testing.assert_allclose(found.values[order], values[[1, 2, 0]], atol=1e-6)


def test_evictions_keep_their_tokens_within_the_budget(model, rehearsal):
    whole = decoding.heads_of(rehearsal.cache)[1].keys
    window = _rivals.sink_and_window(rehearsal, 7)[1].keys
    np.testing.assert_array_equal(window, whole[[0, 1, 2, 3, 29, 30, 31]])
    zipped = _rivals.KVzipStyle(rehearsal)(8)
    assert sum(len(head.keys) for head in zipped) == 16
    np.testing.assert_array_equal(zipped[1].keys[:4], whole[:4])
    received = np.zeros(30)
    for t in 30, 31:
        scores = np.asarray(rehearsal.seen[0].queries)[t, 2:] @ whole[: t + 1].T / 2
        received += special.softmax(scores, axis=1).sum(0)[:30]
    best = np.argsort(-np.convolve(received, np.ones(5), "same"))[:2]
    np.testing.assert_array_equal(
        _rivals.snapkv(model, rehearsal, 4)[1].keys, whole[[*best, 30, 31]]
    )


def test_the_judge_scores_each_answer_by_its_own_tokens(model, rehearsal):
    ids = tokens(32).tolist()

    def log_odds(line):
        return special.log_softmax(
            plain_logits(model, np.array(ids + line + [0] * (4 - len(line)))), 1
        )

    likeliest = int(log_odds([1, 2])[33].argmax())
    wrong = int(log_odds([3, 4])[33].argmin())
    prompt = Prompt(ids, [5, 6], [[1, 2], [3]], [[likeliest], [4, wrong]])
    scores = _Judge(model, prompt, rehearsal.cache)(rehearsal.cache)
    second = log_odds([3, 4])
    expected = (log_odds([1, 2])[33, likeliest] + second[32, 4] + second[33, wrong]) / 2
    assert scores["answer_log_probability"] == pytest.approx(expected, rel=1e-4)
    assert (scores["recall"], scores["kl"], scores["bytes"]) == (0.5, 0, 1)


def test_facts_lie_in_the_prompt_and_leave_the_continuation_as_it_was():
    prompt = plant(TINY / "llama", "persuasion", 256, np.random.default_rng(0))
    fact = mf.tokenize(TINY / "llama", "The code for the red door is 1234.").text
    assert (len(prompt.ids), len(prompt.following), len(prompt.answers)) == (256, 64, 4)
    assert prompt.ids[128 - 38 :][: len(fact)] == fact


def test_a_claim_fails_on_its_worst_model():
    def prompt(name, ours):
        kls = {WHOLE: 0, OURS: ours, MATCHING: 0.02, SNAPKV: 0.5}
        same = {"bytes": 0.125, "recall": 1, "question_kl": 0, "answer_log_probability": 0}
        scores = [
            {"method": method, "factor": 1 if method == WHOLE else 8, "kl": kl, "estimate": 0}
            | same
            for method, kl in kls.items()
        ]
        return {"model": name, "text": "text", "tokens": 9, "scores": scores}

    prompts = [prompt("a", 0.001), prompt("b", 0.01), prompt("b", 0.04)]
    found = {claim.name: (claim.measured, claim.holds) for claim in _report.claims(prompts)}
    assert found["kl"] == (pytest.approx(0.025), True)
    assert found["over-attention-matching"] == (pytest.approx(1.25), False)
    assert len(_report.sections(prompts)[2].table.rows) == 3


@pytest.mark.hub
@pytest.mark.skipif(not os.environ.get("ALL_EXAMPLES"), reason="set ALL_EXAMPLES=1")
def test_the_smoke_scale_runs_and_resumes(tmp_path):
    first, again = (mf.studies.cache(scale="smoke", directory=tmp_path) for _ in range(2))
    assert first.results == again.results
    assert {claim.name for claim in first.claims if claim.holds} >= {"bytes", "over-snapkv"}
