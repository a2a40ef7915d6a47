"""The report's answer: if the tokens move by this much, how far can the output move?"""

import jax
import numpy as np

from measureformer import bounds, probes
from measureformer._base import stage
from measureformer.core import Layer, Measure, Pool, walk
from measureformer.inspection._findings import Answer, Prediction, affordable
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
) -> Answer:
    """Answer for moves of each token and for W1 budgets. Any `queries` stay fixed."""

    def thinned(tokens: TokenSet) -> TokenSet:
        is_few = len(tokens) <= _MOST_POINTS
        return tokens if is_few else from_cloud(tokens.whole, model, seed, limit=_MOST_POINTS)

    tokens, fixed = thinned(tokens), None if queries is None else thinned(queries).mu
    margins = probes.default_margins(tokens.mu)
    margins = margins if margin is None else np.union1d(margins, [margin])
    each = _curve(key, model, tokens.mu, margins=margins, queries=fixed)
    budgets = _curve(
        key, model, tokens.mu, margins=margins, queries=fixed, metric="w1", radius=tokens.radius
    )
    if margin is None:  # The largest that is still pinned down.
        pinned = margins[each.upper <= 2 * each.lower]
        margin = float(pinned.max(initial=margins[0]))
    prediction = _prediction(key, model, tokens.mu) if fixed is None else None
    return Answer(tokens, margin, each, budgets, prediction)


def _curve(key: jax.Array, model: Layer, mu: Measure, **options: object) -> probes.Sensitivity:
    with stage("attacks and certificates"), affordable():
        return probes.sensitivity(key, model, mu, seconds=_SECONDS, **options)  # type: ignore[arg-type]


def _prediction(key: jax.Array, model: Layer, mu: Measure) -> Prediction | None:
    """A model that ends in one pooled token of two or more numbers is taken for a classifier."""
    readers = walk.readers(model)
    if not (readers and isinstance(readers[-1], Pool)):
        return None
    logits = np.asarray(probes.apply(model, mu).points)
    if logits.shape[1] < 2 or not np.allclose(logits, logits[0]):
        return None
    with stage("the prediction's margins"):
        flip = probes.flip(key, model, mu)
        try:
            proven, refusal = bounds.certified_margin(model, mu, seconds=_SECONDS), ""
        except bounds.NotCovered as reason:
            proven, refusal = 0.0, str(reason)
    return Prediction(int(logits[0].argmax()), proven, refusal, flip)
