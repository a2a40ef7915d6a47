"""The report's answer: if the tokens move by this much, how far can the output move?"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import jax
import numpy as np

from measureformer import bounds, probes
from measureformer._base import stage
from measureformer.core import Layer, Measure, Pool, walk
from measureformer.inspection._findings import Answer, Prediction, pinned_margin
from measureformer.inspection._lead import headline
from measureformer.inspection._together import together
from measureformer.inspection._tokens import TokenSet, from_cloud

# An attack calls the model thousands of times, so a large cloud is thinned again.
_MOST_POINTS = 256
_SECONDS = 20.0


def of_cloud(
    key: jax.Array,
    model: Layer,
    tokens: TokenSet,
    queries: TokenSet | None,
    margin: float | None,
    seed: int,
    announce: Callable[[str], None],
) -> Answer:
    """Answer for moves of each token and for W1 budgets. Any `queries` stay fixed."""

    def thinned(tokens: TokenSet) -> TokenSet:
        is_few = len(tokens) <= _MOST_POINTS
        return tokens if is_few else from_cloud(tokens.whole, model, seed, limit=_MOST_POINTS)

    tokens, fixed = thinned(tokens), None if queries is None else thinned(queries).mu
    margins = probes.default_margins(tokens.mu)
    margins = margins if margin is None else np.union1d(margins, [margin])
    curve = functools.partial(
        probes.sensitivity, key, model, tokens.mu, margins=margins, queries=fixed, seconds=_SECONDS
    )

    def first() -> Answer:
        each = curve()
        answer = Answer(tokens, pinned_margin(each, margins[0]) if margin is None else margin, each)
        if not np.any(each.lower > each.upper):  # or the report's alarm must come first
            announce(f"{headline(answer)}.")
        return answer

    answer, budgets = together(
        model, "attacks and certificates", first, lambda: curve(metric="w1", radius=tokens.radius)
    )
    constants = prediction = in_w1 = None
    if bounds.any_declares(model):
        with stage("the global constants"):
            constants = probes.global_constants(key, model, tokens.mu, queries=fixed)
    if fixed is None and _is_classifier(model, tokens.mu, constants):
        prediction = _prediction(key, model, tokens.mu, "winf")
        if constants is not None and not walk.reads_positions(model):
            in_w1 = _prediction(key, model, tokens.mu, "w1")
    return dataclasses.replace(
        answer, budgets=budgets, prediction=prediction, constants=constants, prediction_in_w1=in_w1
    )


def _is_classifier(model: Layer, mu: Measure, constants: probes.GlobalConstants | None) -> bool:
    """A model that ends in one pooled token of two or more numbers is taken for a classifier."""
    readers = walk.readers(model)
    ignores_queries = constants is not None and constants.proven["queries"] == 0
    if not (ignores_queries or (readers and isinstance(readers[-1], Pool))):
        return False
    logits = np.asarray(probes.apply(model, mu).points)
    return logits.shape[1] >= 2 and np.allclose(logits, logits[0])


def _prediction(
    key: jax.Array, model: Layer, mu: Measure, metric: Literal["winf", "w1"]
) -> Prediction:
    """Bracket the least move that changes a classifier's label."""
    with stage("the prediction's margins"):
        attacked = Prediction(probes.flip(key, model, mu, metric=metric))
        return attacked.certified(model, mu, seconds=_SECONDS)
