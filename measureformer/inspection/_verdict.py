"""What a report says of a whole pretrained model, in sentences and in the page's first sections."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from measureformer import io, probes
from measureformer.inspection import _figures as figures
from measureformer.inspection._findings import Answer, Prediction, Verdict
from measureformer.inspection._lead import down, informs, lead, up
from measureformer.inspection._tokens import TokenSet, one_line
from measureformer.results import Section, Table

_NOUNS: dict[io.Output, str] = {
    "classes": "the vector of logits",
    "scores": "the vector of scores",
    "embedding": "the embedding",
    "next token": "the vector of next-token logits",
    "hidden states": "the hidden states",
}
_NAMED = 3  # tokens or scores in a sentence
_LISTED = 64  # tokens in the table of nearest words


def opening(
    verdict: Verdict, answer: Answer | None, tokens: TokenSet, name: str
) -> Iterator[Section]:
    """Yield the sections that come before the blocks."""
    if verdict.prediction:
        yield _prediction(verdict, tokens)
    elif verdict.logits is not None:
        table = Table(["Output", "Score"], _ranked(verdict)[:10])
        yield Section("The model's scores", "No sigmoid is applied.", table, summary=True)
    if verdict.skipped:
        yield Section("The whole model was not attacked", verdict.skipped)
    if answer:
        yield from lead(answer, name, certificates(answer, verdict))
    yield _scale(verdict, tokens)
    if verdict.scale.neighbours:
        yield _nearest_words(verdict, tokens)


def noun(verdict: Verdict) -> str:
    """Name what the model returns."""
    return "the score" if len(verdict.labels) == 1 else _NOUNS[verdict.output]


def outcome(verdict: Verdict) -> str:
    """Say what a classifier or a scorer returns."""
    if verdict.logits is None:
        return ""
    ranked = _ranked(verdict)
    if verdict.output == "classes":
        chance = 1 / np.exp(verdict.logits - verdict.logits.max()).sum()
        return f"The prediction is {ranked[0][0]}, with probability {chance:.4f}."
    if len(ranked) == 1:
        return f"The score is {ranked[0][1]:.4g}."
    return f"The top scores are {', '.join(f'{name} {x:.4g}' for name, x in ranked[:_NAMED])}."


def yardsticks(verdict: Verdict) -> str:
    """Say how far rounding and the least real change move a token."""
    scale = verdict.scale
    sentence = f"For scale, rounding to float16 can move a token by up to {scale.rounding:.3g}"
    if scale.grey_level is not None:
        sentence += f", and one grey level in each pixel by at most {up(scale.grey_level)}"
    if scale.nearest_word is not None:
        sentence += f", and the least change of a word ({_least_swap(verdict)}) "
        sentence += f"by {scale.nearest_word:.3g}"
    return f"{sentence}."


def attack(verdict: Verdict, tokens: TokenSet) -> str:
    """Say which move changes the prediction, and which tokens carry it."""
    flip = _predicted(verdict).flip
    if flip.reason:
        return flip.reason
    sentence = f"Moving each token by {up(flip.margin)} turns it into {_rival(verdict)}."
    carriers = _carriers(flip, tokens)
    return f"{sentence} The tokens that count most are {carriers}." if carriers else sentence


def proof(verdict: Verdict) -> str:
    """Say within which margin the prediction stays, and what that is worth."""
    prediction = _predicted(verdict)
    if not prediction.proven:
        return f"No margin is proven. {prediction.refusal}".strip()
    sentence = f"It is proven to stay while each token moves by at most {down(prediction.proven)}."
    return f"{sentence} {_worth(prediction.proven, verdict)}"


def attacks(curve: probes.Sensitivity, verdict: Verdict) -> str:
    """List what the attacks reached."""
    margins = ", ".join(f"{margin:.3g}" for margin in curve.margins)
    moves = ", ".join(map(down, curve.lower))
    return f"Moving each token by {margins} can move {noun(verdict)} by at least {moves}."


def certificates(answer: Answer, verdict: Verdict) -> str:
    """Say up to which margin the curve has a useful bound, and what that is worth."""
    curve = answer.each
    useful = [k for k in range(len(curve.margins)) if informs(answer, k)]
    if not useful:
        return f"No useful bound is proven. {curve.reason or ''}".strip()
    margin, upper = curve.margins[useful[-1]], curve.upper[useful[-1]]
    return (
        f"A bound is proven for margins up to {margin:.3g}, where {answer.noun} can never move "
        f"more than {up(upper)}. {_worth(margin, verdict)}"
    )


def _worth(margin: float, verdict: Verdict) -> str:
    scale = verdict.scale
    if margin < scale.rounding:
        return (
            "That margin is too small to matter: rounding to float16 can move a token "
            f"{_times(scale.rounding / margin)} times as far."
        )
    covers = "That margin covers rounding to float16"
    if scale.grey_level is not None:
        if margin >= scale.grey_level:
            return f"{covers}, and any change of each pixel by one grey level."
        return f"{covers}, but may be too small for a change of each pixel by one grey level."
    if scale.nearest_word is None:
        return f"{covers}."
    if margin >= scale.nearest_word:
        return f"{covers}, and the nearest other word."
    times = _times(scale.nearest_word / margin)
    return f"{covers}, but is too small for the nearest other word, which is {times} times as far."


def _times(ratio: float) -> str:
    return f"{float(f'{ratio:.2g}'):,g}" if ratio < 1e6 else f"{ratio:.1e}"


def _predicted(verdict: Verdict) -> Prediction:
    assert verdict.prediction is not None
    return verdict.prediction


def _ranked(verdict: Verdict) -> list[list[Any]]:
    assert verdict.logits is not None
    order = np.argsort(-verdict.logits, kind="stable")
    return [[one_line(verdict.labels[index]), verdict.logits[index]] for index in order]


def _rival(verdict: Verdict) -> str:
    labels = _predicted(verdict).flip.labels
    assert labels is not None
    return one_line(verdict.labels[labels[1]])


def _carriers(flip: probes.Attack, tokens: TokenSet) -> str:
    if (shares := flip.shares) is None:
        return ""
    first = np.argsort(-shares, kind="stable")[:_NAMED].tolist()
    return ", ".join(f"{tokens.name(token)} ({shares[token]:.0%})" for token in first)


def _prediction(verdict: Verdict, tokens: TokenSet) -> Section:
    prediction = _predicted(verdict)
    flip, proven = prediction.flip, prediction.proven
    remark = _worth(proven, verdict) if proven else proof(verdict)
    rows = [["is proven to stay", down(proven) if proven else None, remark]]
    if not flip.reason:
        carriers = _carriers(flip, tokens)
        rows.append(
            [f"becomes {_rival(verdict)}", up(flip.margin), carriers and f"Led by {carriers}."]
        )
    paragraphs = [
        f"{outcome(verdict)} {proof(verdict)}",
        attack(verdict, tokens),
        "A margin is a Euclidean distance that every embedded token may move at once, in any "
        "direction.",
    ]
    if not flip.reason:
        paragraphs[-1] += (
            " The attack is witnessed in float64, so the true margin is no larger. It ends at "
            f"vectors that need not be any {'text' if tokens.pieces else 'picture'}."
        )
    if flip.shares is not None:
        paragraphs[-1] += " Tokens are shaded by their shares of the gradient at that end."
    shown: dict[str, Any] = {}
    if flip.shares is not None:
        shades = dict(enumerate((flip.shares / flip.shares.max()).tolist()))
        if tokens.pixels is None:
            shown["tokens"] = tokens.shaded(shades)
        else:  # The class token has no place on the picture, and so does not set its scale.
            heat = flip.shares / (flip.shares[1:].max() or 1)
            strong = {token: shade for token, shade in enumerate(heat.tolist()) if shade >= 0.5}
            shown["figure"] = figures.patches(tokens.pixels, tokens.patch, strong)
    title = f"The prediction is {one_line(verdict.labels[prediction.label])}"
    table = Table(["The prediction", "if each token moves by", ""], rows)
    return Section(title + tokens.cut_note, "\n\n".join(paragraphs), table, summary=True, **shown)


def _least_swap(verdict: Verdict) -> str:
    near = verdict.scale.neighbours
    assert near is not None
    token = int(np.where(near.are_words, near.distances, math.inf).argmin())
    return f"“{one_line(near.own[token])}” to “{one_line(near.words[token])}”"


def _scale(verdict: Verdict, tokens: TokenSet) -> Section:
    scale, near = verdict.scale, verdict.scale.neighbours
    rows: list[list[Any]] = [["rounding to float16, at most", scale.rounding]]
    if scale.grey_level is not None:
        rows.append(["one grey level in each pixel, at most", up(scale.grey_level)])
    if near and scale.nearest_word is not None:
        typical = np.median(near.distances[near.are_words])
        rows.append([f"the least change of a word, {_least_swap(verdict)}", scale.nearest_word])
        rows.append(["a change to the nearest word, median", typical])
    text = (
        f"{tokens.description} Distances are between the vectors that enter the first block, of "
        f"which the longest has length {tokens.radius:.3g}."
    )
    table = Table(["This", "moves a token by"], rows)
    return Section("A scale for the margins", text, table, summary=True)


def _nearest_words(verdict: Verdict, tokens: TokenSet) -> Section:
    near = verdict.scale.neighbours
    assert near is not None
    rows = [
        [tokens.name(token), one_line(near.words[token]), near.distances[token]]
        for token in range(min(len(tokens), _LISTED))
    ]
    text = "Each other word is embedded in the token's own place. Special tokens are no words."
    if len(tokens) > _LISTED:
        text += f" These are the first {_LISTED} tokens, and report.json has them all."
    return Section("Each token's nearest word", text, Table(["token", "word", "distance"], rows))
