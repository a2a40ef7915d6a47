"""Lipschitz constants over all measures on a ball."""

import dataclasses
import functools
import math
from typing import Literal

import numpy as np

from measureformer._base import require_sizes
from measureformer.bounds._arrays import Array, library
from measureformer.bounds._circuit import Circuit, evaluate
from measureformer.bounds._declared import Declared, EntryConstants
from measureformer.bounds._numbers import (
    log,
    log_add,
    log_sum,
    log_times,
    read_number,
    require_choice,
    round_up,
    saturating,
    smaller,
    times,
)
from measureformer.bounds._parts import Heads, Map, Normaliser, Pooling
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
    A mean `Pool` has the constant 1. One that takes the first or last token counts as a mask, and
    has the constant `length`.

    The layers of `stable`, and any of your own that declare their `Constants`, need no ball. If
    they read positions, the constant is again position by position, but for any masses.

    Under `jit`, `vmap` and `grad` it is computed in JAX's float type, and a bad value gives `inf`.

    Args:
        model: Any composition of this library's layers, and of layers that declare constants.
        radius: R, about the origin. It may be infinite, which a stable or a pre-norm model can
            bear.
        length: The number of positions. Only masks, such a `Pool` and `uniform` read it.
        query_radius: R', for cross-attention; `radius` by default.
        side: Bound the response to the "context" alone, to the "queries" alone, or to "both",
            which is the constant of self-attention.
        uniform: Promise that both contexts are `length` tokens of equal weight. The factor
            e^(2c) is then capped at `length`.

    Returns:
        The natural logarithm; `inf` if a `Norm` has eps = 0, which makes it discontinuous.

    Raises:
        NotCovered: For a position encoding, a gated MLP, or a layer of your own that declares
            no constants.

    Examples:
        >>> from measureformer.core import Attention
        >>> layer = Attention.from_matrices([[0.5]], [[1.0]])
        >>> round(math.exp(log_lipschitz(layer, radius=1.0)), 3)  # 2e + 1/2
        5.937
    """
    radius = read_number(radius, "radius", infinite=True)
    require_choice(side, "side", SIDES)
    if length is not None:
        require_sizes(length=length)
        length = int(length)
    if query_radius is not None:
        query_radius = read_number(query_radius, "query_radius", infinite=True)
    options = {"length": length, "side": side, "uniform": bool(uniform)}
    return evaluate(_log_constant, model, radius, query_radius, **options)


def _log_constant(
    circuit: Circuit,
    radius: Array,
    query_radius: Array | None,
    *,
    length: int | None,
    side: Side,
    uniform: bool,
) -> Array:
    masked = next((layer for layer in circuit.readers if layer.masked), None)
    if length is None and (uniform or masked):
        cause = masked.mask_name if isinstance(masked, Pooling) else "a causal or windowed layer"
        cause = "uniform=True" if uniform else cause
        raise ValueError(f"With {cause}, the constant depends on the token count: pass length=n.")
    xp, ball = circuit.xp, functools.partial(Ball.of, length=length or 1, uniform=uniform)
    context = ball(xp.asarray(radius), moves=side != "queries")
    if side == "both" and query_radius is None:
        return round_up(circuit.run(context).log_gain)
    radius = radius if query_radius is None else query_radius
    queries = ball(xp.asarray(radius), moves=side != "context")
    return round_up(circuit.run(context, queries).log_gain)


@dataclasses.dataclass(frozen=True)
class Ball:
    """Tokens within `radius` of 0, whose mean move is at most e^log_gain times the input's.

    `log_entry_gain` says the same of the largest entry of each token's move.
    """

    radius: Array
    log_gain: Array
    log_entry_gain: Array
    length: int
    uniform: bool

    @classmethod
    def of(cls, radius: Array, *, moves: bool, length: int = 1, uniform: bool = False) -> "Ball":
        """Describe an input."""
        log_gain = library(radius).asarray(0.0 if moves else -math.inf)
        return cls(radius, log_gain, log_gain, length, uniform)

    def reaching(self, radius: Array, log_gain: Array, log_entry_gain: Array = None) -> "Ball":
        log_entry_gain = log_gain if log_entry_gain is None else log_entry_gain
        return Ball(radius, log_gain, log_entry_gain, self.length, self.uniform)

    def follow(self, layer: Declared, context: "Ball") -> "Ball":
        known = layer.constants
        radius = times(known.queries, self.radius) + times(known.context, context.radius)
        log_gain = _log_sum(known.queries, self.log_gain, known.context, context.log_gain)
        if context is self:
            log_gain = log_times(log(known.both), self.log_gain)
        if not isinstance(known, EntryConstants):
            return self.reaching(known.offset + radius, log_gain)
        log_entry_gain = _log_sum(
            known.entry_queries, self.log_entry_gain, known.entry_context, context.log_gain
        )
        log_gain = smaller(log_gain, log_entry_gain + math.log(known.entries) / 2)
        return self.reaching(known.offset + radius, log_gain, log_entry_gain)

    def attend(self, layer: Heads, context: "Ball") -> "Ball":
        score = times(context.radius, times(layer.a, self.radius) + layer.tilt_bias)
        log_share = 2 * score + math.log(_exposure(layer, self.length))
        if self.uniform:
            log_share = smaller(log_share, math.log(self.length))
        log_context = log_sum(log_times(log(layer.v), library(score).log1p(2 * score) + log_share))
        log_queries = log_times(layer.log_query_gain, 2 * log(context.radius))
        return self.reaching(
            layer.offset + times(layer.v.sum(), context.radius),
            log_add(
                log_times(log_context, context.log_gain), log_times(log_queries, self.log_gain)
            ),
        )

    def pool(self, layer: Pooling, context: "Ball") -> "Ball":
        # One position can hold all of the mean move.
        log_share = math.log(self.length) if layer.masked else 0.0
        return self.reaching(
            context.radius, context.log_gain + log_share, context.log_entry_gain + log_share
        )

    def transform(self, layer: Map) -> "Ball":
        radius = layer.offset + times(layer.lipschitz, self.radius)
        return self.reaching(radius, log_times(log(layer.lipschitz), self.log_gain))

    def normalise(self, layer: Normaliser) -> "Ball":
        log_steepest = log_times(log(layer.gain), -log(layer.eps) / 2)
        return self.reaching(layer.radius, log_times(log_steepest, self.log_gain))

    def add(self, other: "Ball") -> "Ball":
        return self.reaching(
            self.radius + other.radius,
            log_add(self.log_gain, other.log_gain),
            log_add(self.log_entry_gain, other.log_entry_gain),
        )


def _log_sum(first: Array, log_first: Array, second: Array, log_second: Array) -> Array:
    """Return the log of first · e^log_first + second · e^log_second."""
    xp = library(log_first, log_second)
    first, second = log(xp.asarray(first)), log(xp.asarray(second))
    return log_add(log_times(first, log_first), log_times(second, log_second))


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
