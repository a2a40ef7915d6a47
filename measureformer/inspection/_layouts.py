"""Findings as the `results` of report.json. These keys are released, and so never change."""

from typing import Any

from measureformer.inspection._findings import (
    VACUOUS_EXPONENT,
    Answer,
    Block,
    Bound,
    Constant,
    Exponents,
    Findings,
    Prediction,
    Response,
    Verdict,
)
from measureformer.inspection._tokens import TokenSet


def results(found: Findings) -> dict[str, Any]:
    """Return an entry for each input of the whole model, or for the text or picture, and blocks."""
    entries: dict[str, Any] = {response.role: _response(response) for response in found.responses}
    entries = entries or {"input": _input(found.tokens)}
    if found.verdict:
        entries["input"] |= _verdict(found.verdict)
    if found.answer:  # Programs loop over the inputs, so it goes under the first of them.
        next(iter(entries.values()))["sensitivity"] = _answer(found.answer)
    return entries | ({"layers": list(map(_block, found.blocks))} if found.blocks else {})


def _prediction(found: Prediction) -> dict[str, Any]:
    return {
        "label": found.label,
        "certified_margin": found.proven,
        "not_certified": found.refusal or None,
        "flip_margin": found.flip.margin,
        "flip_label": found.new_label,
        "shares": found.flip.shares,
    }


def _verdict(found: Verdict) -> dict[str, Any]:
    scale, near = found.scale, found.scale.neighbours
    return {
        "output": {"kind": found.output, "labels": list(found.labels), "logits": found.logits},
        "prediction": found.prediction and _prediction(found.prediction),
        "not_attacked": found.skipped or None,
        "scale": {
            "float16": scale.rounding,
            "grey_level": scale.grey_level,
            "nearest_words": near and near.words,
            "nearest_distances": near and near.distances,
        },
    }


def _answer(found: Answer) -> dict[str, Any]:
    return {
        "margin": found.margin,
        "lower": found.each.lower[found.index],
        "upper": found.each.upper[found.index],
        "probed": len(found.tokens),
        "subsample": found.tokens.subsample or None,
        "winf": found.each,
        "w1": found.budgets,
        "global_constants": found.constants,
        "prediction_in_w1": found.prediction_in_w1 and _prediction(found.prediction_in_w1),
        "prediction": found.prediction and _prediction(found.prediction),
    }


def _input(tokens: TokenSet) -> dict[str, Any]:
    return {
        "description": tokens.description,
        "tokens": len(tokens),
        "total_tokens": tokens.total or len(tokens),
        "cut": tokens.is_cut,
        "labels": [tokens.label(token) for token in range(len(tokens))],
    }


def _response(found: Response) -> dict[str, Any]:
    size, dim = found.tokens.whole.points.shape
    return {
        "size": size,
        "dim": dim,
        "probed": len(found.tokens),
        "subsample": found.tokens.subsample or None,
        "radius": found.tokens.radius,
        "lipschitz": {
            metric: {
                "ratio": constant.ratio,
                "derivative": constant.witness.derivative,
                "token": constant.token,
                "screened": constant.witness.screened,
            }
            for metric, constant in found.constants.items()
        },
        "margin": found.margin,
        "bounds": {
            kind: {
                "scope": bound.scope,
                "witnessed": bound.witnessed,
                "log_bound": bound.log_constant,
                "reason": " ".join(bound.refusals),
            }
            for kind, bound in found.bounds.items()
        },
        "tails": found.tails,
        "holder": {"beta": found.beta, "proven": found.proven_exponent, "fitted": found.holder},
        "sample_complexity": found.sampling,
        "notes": found.notes,
    }


def _block(block: Block) -> dict[str, Any]:
    whole, sublayer = block.whole, block.sublayer
    return {
        "layer": block.index,
        "block": {
            **{
                metric: _constant(constant)
                | {"frozen": constant.frozen and _constant(constant.frozen)}
                for metric, constant in whole.constants.items()
            },
            "certificate": _certificate("local", whole.bounds["local"]),
        },
        "attention": {
            **{metric: _constant(constant) for metric, constant in sublayer.constants.items()},
            "certificates": {kind: _certificate(kind, b) for kind, b in sublayer.bounds.items()},
            "holder": block.exponents and _exponents(block.exponents),
        },
        "growth": {"lengths": block.lengths, **block.growth},
        "tails": block.tail,
        "sink": block.sink,
    }


def _constant(constant: Constant) -> dict[str, Any]:
    return {"constant": constant.ratio, "token": constant.token}


def _certificate(kind: str, bound: Bound) -> dict[str, Any]:
    entry: dict[str, Any] = {"not_covered": bound.refusals}
    if bound.log_constant is not None:
        entry = {"log_constant": bound.log_constant, "vacuous": bound.is_vacuous}
    if bound.extent is not None:
        entry["radius" if kind == "ball" else "margin"] = bound.extent
    return entry


def _exponents(exponents: Exponents) -> dict[str, Any]:
    if exponents.refusals:
        return {"not_covered": exponents.refusals}
    return {"beta": exponents.beta} | {
        method: {"exponent": exponent, "vacuous": exponent < VACUOUS_EXPONENT}
        for method, exponent in exponents.proven.items()
    }
