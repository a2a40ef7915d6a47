"""The top of the page: the answer in a sentence, a few rows and a figure."""

import decimal
import math
from collections.abc import Iterator
from typing import Any

from measureformer import probes
from measureformer.inspection import _figures as figures
from measureformer.inspection._findings import LOOSE, Answer, Prediction
from measureformer.results import Section, Table


def lead(answer: Answer, subject: str, on_proof: str = "") -> Iterator[Section]:
    """Yield the sections that answer the question for `subject`, such as "your model".

    `on_proof` replaces the usual remark on a bound that is absent.
    """
    each, at = answer.each, answer.index
    rows: list[list[Any]] = []
    for k in sorted({0, at, min(at + 1, len(each.margins) - 1), len(each.margins) - 1}):
        proven = up(each.upper[k]) if informs(answer, k) else None
        rows.append([f"each token by {each.margins[k]:.3g}", down(each.lower[k]), proven])
    if budgets := answer.budgets:
        lower, upper = budgets.lower[at], budgets.upper[at]
        proven = up(upper) if upper <= LOOSE * lower else None
        rows.append([f"any mass, by {answer.margin:.3g} in W1", down(lower), proven])
    table = Table(["The input moves", "An attack moves the output by", "No move exceeds"], rows)
    text = _explanation(answer, subject, on_proof)
    band = Section(headline(answer), text, table, figures.band(answer), summary=True)
    if answer.prediction is None:
        yield band
    else:
        label = _prediction(answer.prediction, answer.prediction_in_w1)
        # A stable classifier is built for its margin, so that comes first.
        yield from (label, band) if answer.prediction_in_w1 else (band, label)
    if answer.constants:
        yield _constants(answer.constants, answer.tokens.mu.positions is not None)


def headline(answer: Answer) -> str:
    """The answer in one sentence, without its full stop."""
    each, at = answer.each, answer.index
    sentence = f"If each token moves by at most {answer.margin:.3g}, {answer.noun} "
    sentence += f"can move by at least {down(each.lower[at])}"
    if informs(answer, at):
        sentence += f" and can never move more than {up(each.upper[at])}"
    else:
        sentence += ", and no useful bound is proven"
    if answer.tokens.subsample:
        sentence += f" (on {len(answer.tokens):,} of the tokens)"
    return sentence + answer.tokens.cut_note


def informs(answer: Answer, k: int) -> bool:
    """Whether the bound at the margin with this index tells a reader anything."""
    lower, upper = answer.each.lower[k], answer.each.upper[k]
    return upper <= LOOSE * max(lower, answer.each.margins[k])


def _explanation(answer: Answer, subject: str, on_proof: str) -> str:
    paragraphs = [
        f"The output is that of {subject}, and its moves are measured in W1, which for one vector "
        "is the Euclidean distance. The lower figure is "
        "witnessed: an attack found such a move, and exact transport confirmed it. The upper one "
        "is proven for every move. The truth lies in the shaded band, and a dash marks a bound "
        "that is absent or over a thousand times the attack."
    ]
    if answer.tokens.subsample:
        paragraphs.append(f"Both hold for {answer.tokens.subsample}.")
    if on_proof or not any(map(math.isfinite, answer.each.upper)):
        paragraphs.append(on_proof or answer.each.reason or "")
    if answer.budgets:
        paragraphs.append(
            "A W1 budget may also be spent on carrying a sliver of mass far, here anywhere within "
            f"{answer.budgets.radius:.3g} of the origin. Where such a sliver draws much attention, "
            "that curve is flatter than the dotted line of slope 1, as a Hölder exponent below 1 "
            "allows."
        )
    return "\n\n".join(paragraphs)


def _prediction(found: Prediction, in_w1: Prediction | None) -> Section:
    metrics = {"if each token moves by": found} | ({"or any mass, in W1": in_w1} if in_w1 else {})
    parts = metrics.values()
    rows = [["It is proven to stay", *(down(p.proven) if p.proven else None for p in parts)]]
    for label in dict.fromkeys(p.new_label for p in parts if p.new_label is not None):
        margins = (up(p.flip.margin) if p.new_label == label else None for p in parts)
        rows.append([f"An attack turns it into {label}", *margins])
    remarks = dict.fromkeys(text for p in parts for text in (p.refusal, p.flip.reason or ""))
    text = "\n\n".join(["The model pools its tokens, so its output is read as logits.", *remarks])
    table = Table(["The label", *metrics], rows)
    return Section(f"The prediction is label {found.label}", text, table, summary=True)


def _constants(found: probes.GlobalConstants, has_positions: bool) -> Section:
    names = {"both": "all tokens", "context": "the context alone", "queries": "a query alone"}
    sides = [side for side in names if side in found.pairs]
    lower = {side: down(found.witnessed[side]) for side in sides}
    upper = {side: up(found.proven[side]) for side in sides if math.isfinite(found.proven[side])}
    title = f"The global constant in W1 is at least {lower[sides[0]]}"
    title += f" and at most {upper[sides[0]]}" if sides[0] in upper else ", and none is proven"
    text = (
        "A global constant holds for any two measures, with any number of tokens, however far "
        "apart: points may move, appear, vanish or change weight. The witnesses come from a search "
        "over all small measures, and need not resemble these tokens. It is for the whole output, "
        "so C logits that each have the constant 1 may have √C together."
    )
    if has_positions:
        title += ", position by position"
        text += " These tokens have positions, so each position must keep its mass."
    if not found.holds:
        text += " A witness exceeds its bound. If a layer of your own declares constants, test it "
        text += "alone with probes.global_constants."
    rows = [[names[side], lower[side], upper.get(side)] for side in sides]
    table = Table(["What moves", "Witnessed", "Proven"], rows)
    return Section(title, f"{text}\n\n{found.reason or ''}", table, summary=True)


def _rounded(value: float, rounding: str) -> str:
    """Three digits, on the side that keeps the statement true."""
    return f"{float(decimal.Context(3, rounding).create_decimal_from_float(float(value))):.3g}"


def down(value: float) -> str:
    """Write a lower bound."""
    return _rounded(value, decimal.ROUND_FLOOR)


def up(value: float) -> str:
    """Write an upper bound."""
    return _rounded(value, decimal.ROUND_CEILING)
