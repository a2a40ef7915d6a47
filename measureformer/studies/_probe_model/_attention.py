"""Where a block's attention is, what it attends to, and what can be proven about it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from measureformer import bounds, probes
from measureformer.core import Attention, Layer, Measure, Residual, Transformer
from measureformer.core._compose import Composite
from measureformer.probes._clouds import reach
from measureformer.probes._maps import apply
from measureformer.probes._received import received
from measureformer.probes._tails import least_beta

# Past this constant, rounding the tokens to float32 could move them by their own length.
LOG_VACUOUS = 24 * math.log(2)
# Below this exponent, halving the input's distance lowers the bound by less than 1%.
VACUOUS_EXPONENT = 0.01


def attention_sublayer(block: Layer) -> Layer:
    """Return the block up to its first layer that reads the context, with that layer's skip."""
    if isinstance(block, Transformer):
        for index, layer in enumerate(block):
            if layer._reads_context:
                return block[: index + 1]
    return block


def attentions(model: Layer) -> list[Attention]:
    """Return every `Attention` in `model`, also those inside a user's own layers."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Attention))
    return [part for part in parts if isinstance(part, Attention)]


def first_attention(layer: Layer, mu: Measure) -> tuple[Attention, Measure] | None:
    """Return the first `Attention` in a chain, and the tokens as they reach it."""
    if isinstance(layer, Attention):
        return layer, mu
    for child in layer.layers if isinstance(layer, Transformer | Residual) else ():
        if child._reads_context:
            return first_attention(child, mu)
        mu = apply(child, mu)
    return None


def sink(attention: Attention, mu: Measure) -> dict[str, Any]:
    """Find the token that receives most attention, averaged over queries and heads."""
    shares, even = (
        np.asarray(received(layer, mu, mu)).sum(axis=0) / attention.query.weight.shape[1]
        for layer in (attention, attention.replace(scale=0.0))
    )
    token = int(shares.argmax())
    return {"token": token, "share": shares[token], "share_if_scores_were_equal": even[token]}


def certificates(layer: Layer, mu: Measure, witness: probes.Witness) -> dict[str, Any]:
    """Prove three W1 constants for `layer` at `mu`. The local one covers the witness's pair."""
    radius = reach(mu)
    return {
        "local": local_certificate(layer, mu, witness),
        "hull": _constant(lambda: bounds.log_hull_lipschitz(layer, mu)),
        "ball": _constant(lambda: log_ball_bound(layer, mu, radius=radius)) | {"radius": radius},
    }


def local_certificate(layer: Layer, mu: Measure, witness: probes.Witness) -> dict[str, Any]:
    """Prove a constant for tokens that move no further than the witness's does."""
    moves = np.asarray(witness.nu.points) - np.asarray(witness.mu.points)
    margin = np.linalg.norm(moves, axis=1).max()
    found = _constant(lambda: bounds.log_local_lipschitz(layer, mu, margin=margin))
    if "not_covered" in found:
        # A refusal names the first obstacle alone.
        found["not_covered"] = list(dict.fromkeys(_obstacles(layer))) or found["not_covered"]
    return found | {"margin": margin}


def holder_exponents(attention: Attention, mu: Measure) -> dict[str, Any]:
    """Prove the exponents of `attention` alone, on the tail class of the tokens that it reads."""
    beta = max(least_beta(mu, 2.0), 1e-30)  # A point mass at 0 is in every class.
    try:
        sharp = bounds.holder_exponent(attention, beta=beta)
        paper = bounds.holder_exponent(attention, beta=beta, method="paper")
    except bounds.NotCovered as refusal:
        return {"not_covered": [str(refusal)]}
    return {
        "beta": beta,
        "sharp": {"exponent": sharp, "vacuous": sharp < VACUOUS_EXPONENT},
        "paper": {"exponent": paper, "vacuous": paper < VACUOUS_EXPONENT},
    }


def log_ball_bound(layer: Layer, mu: Measure, **options: Any) -> float:
    """Return `bounds.log_lipschitz`, provided that it covers the context `mu`."""
    n = len(mu.points)
    in_a_row = mu.positions is not None and np.array_equal(mu.positions, np.arange(n))
    masked = any(part.causal or part.window for part in attentions(layer))
    if masked and not (in_a_row and np.ptp(np.asarray(mu.log_weights)) == 0):
        raise bounds.NotCovered(
            "Under a mask, the bound on a ball covers only tokens of equal weight at the "
            "positions 0, 1, 2 and so on."
        )
    return bounds.log_lipschitz(layer, length=n, **options)


def _constant(prove: Callable[[], float]) -> dict[str, Any]:
    try:
        log_constant = prove()
    except bounds.NotCovered as refusal:
        return {"not_covered": [str(refusal)]}
    return {"log_constant": log_constant, "vacuous": not log_constant <= LOG_VACUOUS}


def _obstacles(layer: Layer) -> Iterator[str]:
    for leaf in _leaves(layer):
        try:
            bounds.log_lipschitz(leaf, radius=1.0, length=1)
        except bounds.NotCovered as refusal:
            yield str(refusal)


def _leaves(layer: Layer) -> Iterator[Layer]:
    if not isinstance(layer, Composite):
        yield layer
        return
    for child in layer.layers:
        yield from _leaves(child)
