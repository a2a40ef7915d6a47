"""Each kind of layer, reduced to the matrices and norms that the theory speaks of."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType

import numpy as np

from measureformer.bounds._activations import ACTIVATIONS
from measureformer.bounds._arrays import Array, library
from measureformer.bounds._numbers import (
    as_array,
    exp,
    hypot,
    largest,
    log,
    log_add,
    log_sum,
    log_times,
    metric_factor,
    norm,
    smaller,
    spectral_norm,
    times,
)
from measureformer.core import MLP, Attention, Cloud, Linear, Norm, Pool

_LOG_RANGE = 50.0
_INSTEAD = "The tight methods of log_local_lipschitz do, and probes.lipschitz measures it."


class NotCovered(ValueError):
    """Raised when no result covers a layer. The message names the layer and says why."""


@dataclasses.dataclass(frozen=True)
class Heads:
    """An attention layer: a constant, plus the sum of the heads x ↦ V m(Aᵀx + t⁰).

    Here m(t) is the context's mean under the tilt e^(t·y). A and V stay factored at the heads' own
    width. Each array has the heads as its first axis, and each `to_` matrix leads to coordinates
    in which lengths are those of the theory.
    """

    query: Array  # x @ query + query_bias is q, and a score is q · k
    query_bias: Array
    key: Array  # y @ key is k
    value: Array  # y @ value is u
    out: Array  # u @ out is V y
    to_tilt: Array  # q @ to_tilt is t
    to_pull: Array  # k @ to_pull is A y
    to_value: Array  # u @ to_value is V y
    constant: Array
    out_bias: Array
    causal: bool
    window: int | None

    @functools.cached_property
    def a(self) -> Array:
        """|Aₕ|, for each head."""
        return spectral_norm(self.to_tilt.mT @ self.to_pull)

    @functools.cached_property
    def v(self) -> Array:
        """|Vₕ|, for each head."""
        return spectral_norm(self.value @ self.to_value)

    @functools.cached_property
    def tilt_bias(self) -> Array:
        """|t⁰ₕ|, for each head."""
        return norm((self.query_bias[:, None] @ self.to_tilt)[:, 0])

    @functools.cached_property
    def log_query_gain(self) -> Array:
        """The logarithm of Σₕ |Vₕ| |Aₕ|."""
        return log_sum(log(self.v) + log(self.a))

    def log_skip_gain(self, log_b: Array) -> Array:
        """Return the log of the slope in |x| of x + attention, if |m(t) - Bt/2| ≤ C + B|t|/2.

        That is |I + (B/2) Σₕ VₕAₕᵀ| + (B/2) Σₕ |Vₕ| |Aₕ|, so heads that pull inwards add little.
        """
        xp, log_half = library(self.a, log_b), log_b - math.log(2)
        plain = log_add(0.0, log_times(log_b, self.log_query_gain))
        if xp is np and plain == 0:
            return plain
        drift = (self.query @ (self.key.mT @ self.value) @ self.out).sum(axis=0)
        moved = xp.eye(*drift.shape) + exp(log_half) * drift
        # What underflows in the drift is multiplied by B, the queries' map and the output's.
        log_reach = abs(log_half) + xp.log1p(abs(self.query).max()) + xp.log1p(abs(self.out).max())
        is_usable = xp.isfinite(moved).all() & (log_reach < _LOG_RANGE)
        size = spectral_norm(xp.where(is_usable, moved, xp.eye(*drift.shape)))
        sharp = log_add(log(size), log_times(log_half, self.log_query_gain))
        return xp.where(is_usable, smaller(sharp, plain), plain)

    @functools.cached_property
    def offset(self) -> Array:
        """The constant's length."""
        return norm(self.constant)

    @property
    def masked(self) -> bool:
        """Whether a query sees only part of the context."""
        return self.causal or self.window is not None

    @property
    def mask_name(self) -> str:
        """The layer's name in a refusal."""
        return "causal Attention" if self.causal else "windowed Attention"

    def sees(self, query_positions: Array, positions: Array) -> Array:
        """Return which tokens each query sees, `[m, n]`."""
        queries, tokens = query_positions[:, None], positions[None]
        if self.window is None:
            return queries >= tokens
        xp = library(queries, tokens)
        gaps = xp.maximum(queries, tokens) - xp.minimum(queries, tokens)  # negative on overflow
        near = (gaps >= 0) & (gaps <= min(self.window - 1, np.iinfo(gaps.dtype).max))
        return near & (queries >= tokens) if self.causal else near


@dataclasses.dataclass(frozen=True)
class Pooling:
    """A `Pool`: the weighted mean of all tokens, or of those at one end."""

    layer: Pool

    @property
    def masked(self) -> bool:
        """Whether it reads only part of the context."""
        return self.layer._reads_positions

    @property
    def mask_name(self) -> str:
        """The layer's name in a refusal."""
        return f'Pool("{self.layer.kind}")'

    def log_shares(self, context: Cloud) -> Array:
        """Return the log of each token's share in the output."""
        chosen = self.layer._chosen(context.log_weights, context.positions)  # type: ignore[arg-type]
        log_weights = library(chosen).where(chosen, context.log_weights, -np.inf)
        return log_weights - log_sum(log_weights)


@dataclasses.dataclass(frozen=True)
class Map:
    """A `Linear` or an `MLP`: a map of one token, with a global Lipschitz constant."""

    apply: Callable[[Array], Array]
    lipschitz: Array
    dim: int

    @functools.cached_property
    def offset(self) -> Array:
        """|φ(0)|."""
        return norm(self.apply(library(self.lipschitz).zeros((1, self.dim)))[0])


@dataclasses.dataclass(frozen=True)
class Normaliser:
    """A `Norm`: x ↦ g ⊙ Px / σ(x) + b, with σ(x)² = |Px|²/d + eps."""

    scale: Array
    bias: Array
    eps: float
    rms: bool

    @property
    def dim(self) -> int:
        """The tokens' dimension d."""
        return len(self.scale)

    @functools.cached_property
    def gain(self) -> Array:
        """G = |diag(g) P|."""
        if self.rms:
            return largest(abs(self.scale))
        return spectral_norm(self.centre(library(self.scale).diag(self.scale)))

    @property
    def reach(self) -> Array:
        """A bound on the distance of any output from b."""
        return math.sqrt(self.dim) * self.gain

    @functools.cached_property
    def radius(self) -> Array:
        """A bound on the length of any output."""
        return self.reach + norm(self.bias)

    def centre(self, tokens: Array) -> Array:
        """Return Px."""
        return tokens if self.rms else tokens - tokens.mean(axis=1, keepdims=True)

    def least_deviation(self, tokens: Array, radii: Array = 0.0) -> Array:
        """Return the least σ within `radii` of each token."""
        lengths = -smaller(radii - norm(self.centre(tokens)), 0.0)
        return hypot(lengths / math.sqrt(self.dim), math.sqrt(self.eps))

    def apply(self, tokens: Array) -> Array:
        """Normalise each token."""
        deviations = self.least_deviation(tokens)
        units = self.centre(tokens) / (deviations + (deviations == 0))[:, None]
        return units * self.scale + self.bias


def require_linear_heads(layer: Attention) -> None:
    """Raise unless queries and keys are affine in the tokens, as every proof assumes."""
    for name in "query_norm", "key_norm":
        if getattr(layer, name) is not None:
            raise NotCovered(
                f"No result covers Attention with a {name}. Measure it with probes.lipschitz or "
                "probes.attack instead."
            )


def read_attention(layer: Attention, xp: ModuleType) -> Heads:
    """Factor each head, and fold the biases into t⁰ and one constant. A key's bias cancels."""
    require_linear_heads(layer)
    if layer.encoding is not None:
        raise NotCovered(
            f"This bound does not cover Attention with a {type(layer.encoding).__name__} encoding. "
            + _INSTEAD
        )
    (query, query_bias), (key, _), (value, value_bias) = (
        _affine(linear, xp, inputs=1) for linear in (layer.query, layer.key, layer.value)
    )
    out, out_bias = _affine(layer.out, xp, inputs=2)
    scale = query.shape[2] ** -0.5 if layer.scale is None else layer.scale
    query, key, value = (weight.swapaxes(0, 1) for weight in (scale * query, key, value))
    groups = np.arange(len(out)) // (len(out) // len(key))
    return Heads(
        query=query,
        query_bias=scale * query_bias,
        key=key[groups],
        value=value[groups],
        out=out,
        to_tilt=metric_factor(key).mT[groups],
        to_pull=metric_factor(query).mT,
        to_value=metric_factor(out.mT).mT,
        constant=out_bias + value_bias[groups].ravel() @ out.reshape(-1, len(out_bias)),
        out_bias=out_bias,
        causal=layer.causal,
        window=layer.window,
    )


def read_linear(layer: Linear, xp: ModuleType) -> Map:
    """Read an affine map."""
    if layer.weight.ndim != 2:
        raise NotCovered(
            f"No result covers a Linear of shape {layer.weight.shape} outside Attention."
        )
    weight, bias = _affine(layer, xp, inputs=1)
    return Map(lambda tokens: tokens @ weight + bias, spectral_norm(weight), len(weight))


def read_mlp(layer: MLP, xp: ModuleType) -> Map:
    """Read an MLP, whose constant is |W₂| max|act'| |W₁|."""
    if layer.gate is not None:
        raise NotCovered(
            "This bound does not cover a gated MLP, which has no global Lipschitz constant. "
            + _INSTEAD
        )
    if layer.activation not in ACTIVATIONS:
        raise NotCovered(f"No result covers an MLP with the activation {layer.activation!r}.")
    activation = ACTIVATIONS[layer.activation]
    up, down = read_linear(layer.up, xp), read_linear(layer.down, xp)
    return Map(
        lambda tokens: down.apply(activation.apply(up.apply(tokens))),
        times(down.lipschitz * activation.steepest, up.lipschitz),
        up.dim,
    )


def read_norm(layer: Norm, xp: ModuleType) -> Normaliser:
    """Read a LayerNorm or an RMSNorm."""
    scale = _weights(layer.scale, xp)
    bias = xp.zeros_like(scale) if layer.bias is None else _weights(layer.bias, xp)
    return Normaliser(scale, bias, layer.eps, layer.rms)


def _affine(layer: Linear, xp: ModuleType, *, inputs: int) -> tuple[Array, Array]:
    weight = _weights(layer.weight, xp)
    bias = xp.zeros(weight.shape[inputs:])
    return weight, bias if layer.bias is None else bias + _weights(layer.bias, xp)


def _weights(values: Array, xp: ModuleType) -> Array:
    return as_array(values, "the model's weights") if xp is np else values
