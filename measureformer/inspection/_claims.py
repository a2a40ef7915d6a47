"""What a report concludes, and its checks of each witness against its derivative and its bounds."""

from collections.abc import Iterator

import numpy as np

from measureformer.inspection._findings import (
    BOUND_NAMES,
    METRICS,
    Answer,
    Block,
    Findings,
    Prediction,
    Response,
)
from measureformer.inspection._tokens import TokenSet
from measureformer.results import Claim, guarantee, self_check


def claims(found: Findings) -> list[Claim]:
    """Return those on the whole model, then those on its blocks."""
    whole = [claim for response in found.responses for claim in _of_response(response)]
    whole += _of_answer(found.answer) if found.answer else []
    predictions = (part.prediction for part in (found.answer, found.verdict) if part)
    whole += map(_of_prediction, filter(None, predictions))
    return whole + (list(_of_blocks(found.tokens, found.blocks)) if found.blocks else [])


def _of_answer(found: Answer) -> Iterator[Claim]:
    for curve in filter(None, (found.each, found.budgets)):
        moved = curve.lower > 0
        with np.errstate(divide="ignore"):
            share = (curve.lower[moved] / curve.upper[moved]).max(initial=0)
        statement = f"No attack in {curve.metric} exceeds its certificate (witnessed / proven)."
        yield self_check(guarantee(f"{curve.metric}-attacks-under-bound", statement, share))
    if found.prediction_in_w1:
        yield _of_prediction(found.prediction_in_w1, "w1-")
    if constants := found.constants:
        shares = [
            value and value / (constants.proven[name] or 1e-300)
            for name, value in constants.witnessed.items()
        ]
        statement = "No pair of measures exceeds a global constant (witnessed / proven)."
        yield self_check(guarantee("under-global-constants", statement, max(shares)))


def _of_prediction(found: Prediction, prefix: str = "") -> Claim:
    share = found.proven and found.proven / (found.flip.margin or 1e-300)
    statement = "No attack changes the label within its certified margin (proven / witnessed)."
    return self_check(guarantee(f"{prefix}flip-beyond-certified-margin", statement, share))


def _of_response(found: Response) -> Iterator[Claim]:
    role = found.role
    for metric, constant in found.constants.items():
        derivative = constant.witness.derivative
        claim = Claim.check(
            f"{role}-{metric}-confirmed",
            f"Exact transport confirms the {metric.upper()} derivative in the {role} "
            "(relative gap).",
            abs(constant.ratio - derivative) / (derivative or 1),
            high=0.01,
        )
        yield self_check(claim)
    for kind, bound in found.bounds.items():
        if bound.share is not None:
            name = BOUND_NAMES[kind].lower()
            statement = f"No move of the {role} exceeds the {name} (witnessed / proven)."
            yield self_check(guarantee(f"{role}-under-{kind}-bound", statement, bound.share))


def _of_blocks(tokens: TokenSet, blocks: list[Block]) -> Iterator[Claim]:
    if tokens.is_cut:
        yield Claim.check("tokens-probed", tokens.description, len(tokens))
    for metric in METRICS:
        name = metric.upper()
        worst = max(blocks, key=lambda block: block.whole.constants[metric].ratio)
        constant = worst.whole.constants[metric]
        statement = (
            f"The largest witnessed {name} constant of a block is in layer {worst.index}, at "
            f"token {tokens.name(constant.token)}."
        )
        yield Claim.check(f"largest-{metric}", statement, constant.ratio)
        slopes = [block.growth[metric].slope for block in blocks]
        if np.isfinite(slopes).all():
            statement = f"Mean fitted slope of the attention sublayer's {name} constant in length."
            yield Claim.check(f"{metric}-slope", statement, np.mean(slopes))

    parts = [part for block in blocks for part in (block.whole, block.sublayer)]
    if shares := [share for part in parts if (share := part.bounds["local"].share) is not None]:
        statement = "No witness exceeds its local certificate (the largest ratio of the two)."
        yield self_check(guarantee("witness-below-certificate", statement, max(shares)))
