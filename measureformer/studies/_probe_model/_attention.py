"""Where a block's attention is, what it attends to, and what can be proven about it."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer import bounds, kernels, probes
from measureformer.core import Attention, Layer, Measure, Residual, Transformer
from measureformer.core._compose import Composite
from measureformer.probes._maps import apply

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
    shares = np.asarray(_received(attention, mu, attention.scale))
    token = int(shares.argmax())
    even = np.asarray(_received(attention, mu, 0.0))[token]
    return {"token": token, "share": shares[token], "share_if_scores_were_equal": even}


@jax.jit
def _received(attention: Attention, mu: Measure, scale: float | None) -> jax.Array:
    q, k, _ = attention._project(mu, mu.points, mu.positions)
    encoding = attention.encoding

    # The output is linear in the values, and the shares are its coefficients.
    def mean_output(values: jax.Array) -> jax.Array:
        heads = kernels.attend(
            q,
            k,
            jnp.broadcast_to(values[:, None, None], (*k.shape[:2], 1)),
            mu.log_weights,
            scale=scale,
            causal=attention.causal,
            window=attention.window,
            q_positions=mu.positions,
            k_positions=mu.positions,
            score_bias=None if encoding is None else encoding._score_bias,
        )
        return mu.weights @ heads.mean(axis=(1, 2))

    return jax.grad(mean_output)(jnp.ones(len(k), k.dtype))


def tail_beta(mu: Measure) -> float:
    """Return the least β for which `mu` is in SG(2, β)."""
    return float(probes.tails(Transformer(), mu, alphas=[2.0]).beta[0, 0])


def certificates(layer: Layer, mu: Measure, witness: probes.Witness) -> dict[str, Any]:
    """Prove three W1 constants for `layer` at `mu`. The local one covers the witness's pair."""
    radius = np.linalg.norm(np.asarray(mu.points, float), axis=1).max()
    return {
        "local": local_certificate(layer, mu, witness),
        "hull": _constant(lambda: bounds.log_hull_lipschitz(layer, mu)),
        "ball": _constant(lambda: _log_ball(layer, mu, radius)) | {"radius": radius},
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
    beta = max(tail_beta(mu), 1e-30)  # A point mass at 0 is in every class.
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


def _log_ball(layer: Layer, mu: Measure, radius: float) -> float:
    n = len(mu.points)
    in_a_row = mu.positions is not None and np.array_equal(mu.positions, np.arange(n))
    masked = any(
        isinstance(leaf, Attention) and (leaf.causal or leaf.window) for leaf in _leaves(layer)
    )
    if masked and not (in_a_row and np.ptp(np.asarray(mu.log_weights)) == 0):
        raise bounds.NotCovered(
            "Under a mask, the bound on a ball covers only tokens of equal weight at the "
            "positions 0, 1, 2 and so on."
        )
    return bounds.log_lipschitz(layer, radius=radius, length=n)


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
