"""Lipschitz constants over all measures on a ball."""

import dataclasses
import math
from typing import Literal

import numpy as np

from measureformer._base import require_sizes
from measureformer.bounds._circuit import Circuit
from measureformer.bounds._numbers import (
    as_number,
    log_sum,
    log_times,
    require_choice,
    round_up,
    saturating,
    times,
)
from measureformer.bounds._parts import Heads, Map, Normaliser
from measureformer.core import Layer

Side = Literal["both", "context", "queries"]
SIDES = ("both", "context", "queries")


@saturating
def log_lipschitz(
    model: Layer,
    *,
    radius: float,
    length: int | None = None,
    query_radius: float | None = None,
    side: Side = "both",
    uniform: bool = False,
) -> float:
    """Return log L, where W1(Fμ, Fν) ≤ L · W1(μ, ν) for all measures on a ball. Proven.

    For one attention layer with contexts in B(R) and queries in B(R'), L is the sum of

        L_context = Σₕ vₕ (1 + 2cₕ) e^(2cₕ),    L_queries = Σₕ vₕ aₕ R²  (+ 1 with a skip),

    where aₕ = |Aₕ|, vₕ = |Vₕ|, and cₕ = R (aₕ R' + |t⁰ₕ|) bounds the scores. Layers compose, each
    on the ball that the earlier ones reach. The result is this project's own, and is nearly
    attained by one layer; Lemma B.13 of Cole, Nelsen and Furuya has e^(4c).

    A mask makes the model discontinuous in W1. The constant is then for two measures on the
    positions 0, ..., `length` - 1, each of mass 1/`length`, and for the mean over positions of
    the W1 distance at each. A causal mask multiplies L_context by 1 + 1/2 + ... + 1/`length`.

    Args:
        model: Any composition of this library's layers.
        radius: R, about the origin. It may be infinite, which a pre-norm model can bear.
        length: The number of positions. Only masked layers and `uniform` read it.
        query_radius: R', for cross-attention; `radius` by default.
        side: Bound the response to the "context" alone, to the "queries" alone, or to "both",
            which is the constant of self-attention.
        uniform: Promise that both contexts are `length` tokens of equal weight. The factor
            e^(2c) is then capped at `length`.

    Returns:
        The natural logarithm; `inf` if a `Norm` has eps = 0, which makes it discontinuous.

    Raises:
        NotCovered: For a position encoding, a gated MLP or a layer of your own.

    Examples:
        >>> from measureformer.core import Attention
        >>> layer = Attention.from_matrices([[0.5]], [[1.0]])
        >>> round(math.exp(log_lipschitz(layer, radius=1.0)), 3)  # 2e + 1/2
        5.937
    """
    radius = as_number(radius, "radius", infinite=True)
    require_choice(side, "side", SIDES)
    circuit = Circuit(model)
    if length is not None:
        require_sizes(length=length)
    elif uniform or any(layer.masked for layer in circuit.attention):
        cause = "uniform=True" if uniform else "a causal or windowed layer"
        raise ValueError(f"With {cause}, the constant depends on the token count: pass length=n.")
    context = _Ball(radius, -math.inf if side == "queries" else 0.0, length or 1, uniform)
    if side == "both" and query_radius is None:
        return round_up(circuit.run(context).log_gain)
    if query_radius is not None:
        radius = as_number(query_radius, "query_radius", infinite=True)
    queries = context.reaching(radius, -math.inf if side == "context" else 0.0)
    return round_up(circuit.run(context, queries).log_gain)


@dataclasses.dataclass(frozen=True)
class _Ball:
    """Tokens within `radius` of 0, whose mean move is at most e^log_gain times the input's."""

    radius: float
    log_gain: float
    length: int
    uniform: bool

    def reaching(self, radius: float, log_gain: float) -> "_Ball":
        return dataclasses.replace(self, radius=float(radius), log_gain=float(log_gain))

    def attend(self, layer: Heads, context: "_Ball") -> "_Ball":
        score = times(context.radius, times(layer.a, self.radius) + layer.tilt_bias)
        log_share = 2 * score + math.log(_exposure(layer, self.length))
        if self.uniform:
            log_share = np.minimum(log_share, math.log(self.length))
        log_context = log_sum(log_times(np.log(layer.v), np.log1p(2 * score) + log_share))
        log_queries = log_times(np.log(layer.v @ layer.a), 2 * np.log(context.radius))
        return self.reaching(
            np.linalg.norm(layer.constant) + times(layer.v.sum(), context.radius),
            np.logaddexp(
                log_times(log_context, context.log_gain), log_times(log_queries, self.log_gain)
            ),
        )

    def transform(self, layer: Map) -> "_Ball":
        radius = layer.offset + times(layer.lipschitz, self.radius)
        return self.reaching(radius, log_times(np.log(layer.lipschitz), self.log_gain))

    def normalise(self, layer: Normaliser) -> "_Ball":
        log_steepest = log_times(np.log(layer.gain), -np.log(layer.eps) / 2)
        return self.reaching(layer.radius, log_times(log_steepest, self.log_gain))

    def add(self, other: "_Ball") -> "_Ball":
        log_gain = np.logaddexp(self.log_gain, other.log_gain)
        return self.reaching(self.radius + other.radius, log_gain)


def _exposure(layer: Heads, length: int) -> float:
    """Return the most attention that one position receives when all scores are equal."""
    if not layer.masked:
        return 1.0
    behind = length - 1 if layer.window is None else layer.window - 1
    ahead = 0 if layer.causal else behind
    positions = np.arange(length)
    seen = np.minimum(positions, behind) + 1 + np.minimum(length - 1 - positions, ahead)
    received = np.concatenate([[0.0], np.cumsum(1 / seen)])
    first, last = np.maximum(positions - ahead, 0), np.minimum(positions + behind, length - 1)
    return float(np.max(received[last + 1] - received[first]))
