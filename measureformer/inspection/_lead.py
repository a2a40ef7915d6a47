"""The top of the page: the answer in a sentence, a few rows and a figure."""

import decimal
import math
from collections.abc import Iterator
from typing import Any

from measureformer.inspection import _figures as figures
from measureformer.inspection._findings import LOOSE, Answer, Prediction
from measureformer.results import Section, Table


def lead(answer: Answer, subject: str, on_proof: str = "") -> Iterator[Section]:
    """Yield the sections that answer the question for `subject`, such as "your model".

    `on_proof` replaces the usual remark on a bound that is absent.
    """
    each, at = answer.each, answer.index
    sentence = f"If each token moves by at most {answer.margin:.3g}, {answer.noun} "
    sentence += f"can move by at least {down(each.lower[at])}"
    if informs(answer, at):
        sentence += f" and can never move more than {up(each.upper[at])}"
    else:
        sentence += ", and no useful bound is proven"

    rows: list[list[Any]] = []
    for k in sorted({0, at, min(at + 1, len(each.margins) - 1), len(each.margins) - 1}):
        proven = up(each.upper[k]) if informs(answer, k) else None
        rows.append([f"each token by {each.margins[k]:.3g}", down(each.lower[k]), proven])
    if budgets := answer.budgets:
        lower, upper = budgets.lower[at], budgets.upper[at]
        proven = up(upper) if upper <= LOOSE * lower else None
        rows.append([f"any mass, by {answer.margin:.3g} in W1", down(lower), proven])
    if answer.tokens.subsample:
        sentence += f" (on {len(answer.tokens):,} of the tokens)"
    table = Table(["The input moves", "The output moves at least", "and at most"], rows)
    text = _explanation(answer, subject, on_proof)
    yield Section(
        sentence + answer.tokens.cut_note, text, table, figures.band(answer), summary=True
    )
    if answer.prediction:
        yield _prediction(answer.prediction)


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


def _prediction(found: Prediction) -> Section:
    flip = found.flip
    rows = [["It is proven to stay", down(found.proven) if found.proven else None]]
    if flip.labels is not None and not flip.reason:
        rows.append([f"An attack turns it into {flip.labels[1]}", up(flip.margin)])
    text = "\n\n".join(
        [
            "The model pools its tokens, so its output is read as logits.",
            found.refusal,
            flip.reason or "",
        ]
    )
    table = Table(["The label", "if each token moves by"], rows)
    return Section(f"The prediction is label {found.label}", text, table, summary=True)


def _rounded(value: float, rounding: str) -> str:
    """Three digits, on the side that keeps the statement true."""
    return f"{float(decimal.Context(3, rounding).create_decimal_from_float(float(value))):.3g}"


def down(value: float) -> str:
    """Write a lower bound."""
    return _rounded(value, decimal.ROUND_FLOOR)


def up(value: float) -> str:
    """Write an upper bound."""
    return _rounded(value, decimal.ROUND_CEILING)
