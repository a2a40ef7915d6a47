"""Shrink one prompt's cache by every method, and score each."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from measureformer import decoding
from measureformer.core import TokenModel
from measureformer.decoding import Cache, Head
from measureformer.studies._cache import _rivals
from measureformer.studies._cache._matching import attention_matching
from measureformer.studies._cache._prompts import Prompt

HEADLINE = 8  # the claims are made where one entry in this many is kept
WHOLE, OURS, MATCHING, SNAPKV = "whole cache", "weighted atoms", "Attention Matching", "SnapKV"
_SAMPLES = 16, 32  # continuations, and their length, that Attention Matching gets as well


def run_trial(
    key: jax.Array, model: TokenModel, prompt: Prompt, factors: Sequence[int]
) -> list[dict[str, Any]]:
    """Return a row for the whole cache, and one for each method and factor of compression."""
    # These are the steps of `compress`, whose first two serve every factor.
    rehearsing, shuffling, held_out, sampling = jax.random.split(key, 4)
    rehearsal = decoding.rehearse(rehearsing, model, np.array(prompt.ids, np.int32))
    compressor = decoding.Compressor(shuffling, model, rehearsal)
    whole = rehearsal.cache
    judge = _Judge(model, prompt, whole)
    rows = [{"method": WHOLE, "factor": 1} | judge(whole)]
    for method, factor, heads in _methods(sampling, model, rehearsal, compressor, factors):
        small = decoding.with_heads(whole, heads)
        rows.append({"method": method, "factor": factor} | judge(small))
        if (method, factor) == (OURS, HEADLINE):
            rows[-1]["estimate"] = decoding.estimate_error(held_out, model, whole, small).kl
    return rows


def _methods(
    key: jax.Array,
    model: TokenModel,
    rehearsal: decoding.Rehearsal,
    compressor: decoding.Compressor,
    factors: Sequence[int],
) -> Iterator[tuple[str, int, Sequence[Head]]]:
    whole, kvzip = rehearsal.cache, _rivals.KVzipStyle(rehearsal)
    for factor in factors:
        size = len(whole.ids) // factor
        ours = decoding.heads_of(compressor.cache(whole._entries // factor))
        yield OURS, factor, ours
        yield "unweighted atoms", factor, _rivals.unweighted(ours)
        yield "KVzip-style", factor, kvzip(size)
        yield SNAPKV, factor, _rivals.snapkv(model, rehearsal, size)
        yield "sink and window", factor, _rivals.sink_and_window(rehearsal, size)
    drawing, turning = jax.random.split(key)
    written, _ = decoding.sample(drawing, model, whole, *_SAMPLES)
    sampled = decoding.queries_of(turning, model, whole, written[None])
    queries = _rivals.by_head(decoding.joined(rehearsal.moved, rehearsal.reread, sampled))
    budgets = np.transpose([compressor.budgets(whole._entries // factor) for factor in factors])
    vectors = (head.vectors for head in queries)
    matched = map(attention_matching, decoding.heads_of(whole), vectors, budgets.tolist())
    for factor, heads in zip(factors, zip(*matched, strict=True), strict=True):
        yield MATCHING, factor, heads


class _Judge:
    """Compares a cache's predictions with those of the whole one."""

    def __init__(self, model: TokenModel, prompt: Prompt, whole: Cache) -> None:
        self._model, self._prompt, self._nbytes = model, prompt, whole.nbytes
        lines = [q + a for q, a in zip(prompt.questions, prompt.answers, strict=True)]
        self._quiz = np.array(list(itertools.zip_longest(*lines, fillvalue=0)), np.int32)
        places = np.arange(len(self._quiz))[:, None] + 1  # of the token that each row predicts
        self._is_real = places < [len(line) for line in lines]
        self._is_answer = self._is_real & (places >= [len(q) for q in prompt.questions])
        self._expected = self._logits(whole)

    def _logits(self, cache: Cache) -> tuple[jax.Array, jax.Array]:
        following = decoding.logits(self._model, self._prompt.following, cache=cache)
        return following, decoding.branch_logits(self._model, self._quiz, cache)

    def __call__(self, cache: Cache) -> dict[str, float]:
        got = self._logits(cache)
        kl, question_kl = map(np.asarray, map(decoding.divergence, self._expected, got))
        log_odds, right = np.asarray(jax.nn.log_softmax(got[1])), np.roll(self._quiz, -1, axis=0)
        of_right = np.take_along_axis(log_odds, right[..., None], axis=2)[..., 0]
        return {
            "bytes": cache.nbytes / self._nbytes,
            "kl": kl.mean(),
            "question_kl": question_kl.mean(where=self._is_real),
            "recall": np.all(
                log_odds.argmax(axis=2) == right, axis=0, where=self._is_answer
            ).mean(),
            "answer_log_probability": of_right.sum(axis=0, where=self._is_answer).mean(),
        }
