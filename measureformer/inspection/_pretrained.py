"""The answer for a whole pretrained model: how far its prediction or its embedding can move."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from measureformer import bounds, io, probes
from measureformer._base import stage
from measureformer.core import Layer, Linear, Pool, TokenModel, Transformer, walk
from measureformer.inspection import _verdict as says
from measureformer.inspection._findings import Answer, Prediction, Verdict, pinned_margin
from measureformer.inspection._scale import scale_of
from measureformer.inspection._tokens import TokenSet, weight_count

Announce = Callable[[str], None]

# Only a classifier's margin is worth a long wait: it is the first thing that its user asks for.
_MARGIN_SECONDS, _CURVE_SECONDS = 360.0, 120.0
# Lower limits than these stop the certificates alone.
_ATTACK_SECONDS, _ATTACK_GIBIBYTES = 600.0, 4.0
_PER_SECOND = 2.5e10  # operations, on two cores
_WORDS_AT_ONCE = 4096


@dataclasses.dataclass(frozen=True)
class Question:
    """What the caller asks of the whole model, and where each result goes once it is known."""

    margin: float | None
    seconds: float | None
    gibibytes: float
    announce: Announce

    def limits(self, usual_seconds: float) -> dict[str, Any]:
        """Return what one certificate may cost."""
        seconds = usual_seconds if self.seconds is None else self.seconds
        return {"seconds": seconds, "gibibytes": self.gibibytes}


def examine(
    key: jax.Array, model: TokenModel, output: io.Output, tokens: TokenSet, question: Question
) -> tuple[Verdict, Answer | None]:
    """Go from the quickest result to the slowest. A classifier gets a curve only on request."""
    layer, verdict = _as_layer(model, output), Verdict(output, scale_of(model, tokens))
    if output in ("classes", "scores"):
        logits = np.asarray(probes.apply(layer, tokens.mu).points[0], float)
        labels = model.labels or [f"LABEL_{index}" for index in range(len(logits))]
        verdict = dataclasses.replace(verdict, labels=labels, logits=logits)
    for sentence in filter(None, (says.outcome(verdict), says.yardsticks(verdict))):
        question.announce(sentence)
    if skipped := _too_costly(model.body, tokens, question):
        question.announce(skipped)
        return dataclasses.replace(verdict, skipped=skipped), None
    if output == "classes":
        verdict = _with_margins(key, layer, tokens, verdict, question)
        if question.margin is None:
            return verdict, None
    return verdict, _curve(key, layer, tokens, verdict, question)


def _too_costly(body: Layer, tokens: TokenSet, question: Question) -> str:
    """Say what a hundred gradients would cost, if that is too much. Shapes alone decide."""
    (n, dim), weights = tokens.mu.points.shape, weight_count(body)
    heads = [attention.query.weight.shape[1] for attention in walk.attentions(body)]
    seconds = 100 * n * (4 * weights + 12 * len(heads) * n * dim) / _PER_SECOND
    gibibytes = 8 * (weights + 3 * sum(heads) * n**2 + 30 * len(heads) * n * dim) / 2**30
    most_seconds = max(question.seconds or 0, _ATTACK_SECONDS)
    most_gibibytes = max(question.gibibytes, _ATTACK_GIBIBYTES)
    if seconds <= most_seconds and gibibytes <= most_gibibytes:
        return ""
    return (
        f"An attack on the whole model would take about {seconds:.0f} s and {gibibytes:.3g} GiB, "
        f"against seconds={most_seconds:g} and gibibytes={most_gibibytes:g}. Raise those, or probe "
        "fewer tokens."
    )


def _as_layer(model: TokenModel, output: io.Output) -> Layer:
    """Return the map from the embedded tokens to the model's answer."""
    if model.head is None:
        return model.body
    if output == "next token":
        words = model.head.weight.T if isinstance(model.head, Linear) else model.embed.tokens
        return Transformer(model.body, Pool("last"), _isometric(np.asarray(words)))
    assert isinstance(model.head, Layer)
    if isinstance(model.head, Linear):  # ViT's, which scores every token
        return Transformer(model.body, Pool("first"), model.head)
    return Transformer(model.body, model.head)


def _isometric(words: np.ndarray) -> Linear:
    """Return a d × d map that stretches every move as the logits of the whole vocabulary do."""
    blocks = np.split(words, range(_WORDS_AT_ONCE, len(words), _WORDS_AT_ONCE))
    wide = (block.astype(float) for block in blocks)
    squares, axes = np.linalg.eigh(sum(block.T @ block for block in wide))
    with probes.precise():
        return Linear(axes * np.sqrt(np.maximum(squares, 0)))


def _restarts(layer: Layer, tokens: TokenSet) -> int:
    """Restarts help on small models, and would take minutes on any other."""
    return 4 if weight_count(layer) * len(tokens) < 1e7 else 0


def _with_margins(
    key: jax.Array, layer: Layer, tokens: TokenSet, verdict: Verdict, question: Question
) -> Verdict:
    with stage("searching for a move that changes the prediction"):
        flip = probes.flip(key, layer, tokens.mu, restarts=_restarts(layer, tokens))
    prediction = Prediction(flip)
    question.announce(says.attack(dataclasses.replace(verdict, prediction=prediction), tokens))
    limits = question.limits(_MARGIN_SECONDS)
    with stage(f"proving a margin, which may take {limits['seconds']:g} s"):
        prediction = prediction.certified(layer, tokens.mu, **limits)
    verdict = dataclasses.replace(verdict, prediction=prediction)
    question.announce(says.proof(verdict))
    return verdict


def _curve(
    key: jax.Array, layer: Layer, tokens: TokenSet, verdict: Verdict, question: Question
) -> Answer:
    mu, margin = tokens.mu, question.margin
    # Five powers of ten, from where certificates hold to about a tenth of the way to another word.
    largest = probes.default_margins(mu)[-1]
    margins = np.array([float(f"{largest / 10**power:.0e}") for power in range(4, -1, -1)])
    margins = margins if margin is None else np.union1d(margins, [margin])
    with stage("attacks"):
        curve = probes.attack_curve(key, layer, mu, margins, restarts=_restarts(layer, tokens))
    question.announce(says.attacks(curve, verdict))
    limits = question.limits(_CURVE_SECONDS)
    try:
        bounds.require_affordable(layer, mu, margins=len(margins), **limits)
        with stage(f"certificates, which may take {limits['seconds']:g} s"):
            curve = probes.certified_curve(curve, layer, mu, **limits)
    except bounds.NotCovered as reason:
        curve = dataclasses.replace(curve, reason=str(reason))
    if margin is None:
        felt = margins[margins >= verdict.scale.rounding].min(initial=margins[-1])
        margin = pinned_margin(curve, felt)
    answer = Answer(tokens, margin, curve, None, None, says.noun(verdict))
    question.announce(says.certificates(answer, verdict))
    return answer
