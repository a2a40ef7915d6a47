"""How a model changes the tails of a sub-Gaussian measure."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer._base import PROVEN, Result, axes
from measureformer.bounds._circuit import Circuit
from measureformer.bounds._numbers import as_number, exp, log_sum, log_times, round_up, saturating
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered, Pooling
from measureformer.core import Layer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Every slack gives a valid bound, so the best on a grid is one too.
_SLACKS = 2.0 ** np.arange(-12, 4.5, 0.5)


@dataclasses.dataclass(frozen=True)
class Growth(Result):
    """The proven envelope |T(μ, x)| ≤ offset + slope · |x|.

    Attributes:
        log_offset: The logarithm of `offset`, which stays in range at any depth.
        log_slope: That of `slope`; `-inf` if the outputs are bounded.
    """

    log_offset: float
    log_slope: float

    @property
    def offset(self) -> float:
        """The bound at x = 0."""
        return float(exp(self.log_offset))

    @property
    def slope(self) -> float:
        """The bound's growth with |x|."""
        return float(exp(self.log_slope))

    @saturating
    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the envelope against |x|."""
        ax = axes(ax)
        lengths = np.geomspace(1e-2, 1e3, 100)
        log_bounds = np.logaddexp(self.log_offset, self.log_slope + np.log(lengths))
        ax.semilogx(lengths, log_bounds / math.log(10), color=PROVEN, label="proven")
        ax.set(xlabel="length of the query", ylabel="log₁₀ length of the output")
        return ax


@dataclasses.dataclass(frozen=True)
class SubGaussian(Result):
    """The class SG(α, β) of measures with μ(|x| > r) ≤ α e^(-r²/β) for every r.

    Attributes:
        alpha: α.
        log_beta: The logarithm of β, which stays in range at any depth.
    """

    alpha: float
    log_beta: float

    @property
    def beta(self) -> float:
        """β, which is infinite past float64's range."""
        return float(exp(self.log_beta))

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the bound on the mass beyond each radius."""
        ax = axes(ax)
        scaled = np.linspace(0, math.sqrt(math.log(self.alpha) + 14), 200)
        masses = np.minimum(1, self.alpha * np.exp(-(scaled**2)))
        in_range = 0 < self.beta < math.inf
        radii = scaled * math.sqrt(self.beta) if in_range else scaled
        ax.semilogy(radii, masses, color=PROVEN, label="proven")
        ax.set(xlabel="radius" if in_range else "radius / √β", ylabel="mass beyond the radius")
        return ax


@saturating
def growth(model: Layer, *, beta: float, alpha: float = 2.0, slack: float = 0.25) -> Growth:
    """Bound |T(μ, x)| by offset + slope · |x|, for every x and every μ in SG(α, β). Proven.

    For attention with a skip, offset = C Σₕ vₕ and slope = |I + (B/2) Σₕ VₕAₕᵀ| + (B/2) Σₕ vₕaₕ,
    where

        B = (1 + slack) β,    C² = β (log α + (1 + slack) log(1 + 1/slack)).

    That such constants exist is Proposition 3.2 of Cole, Nelsen and Furuya. Their values are this
    project's own, and the slope is sharp for one head as `slack` tends to 0.

    Args:
        model: Any composition of this library's layers.
        beta: β of the context.
        alpha: α of the context, at least 1.
        slack: Less of it gives a smaller slope and a larger offset.

    Raises:
        NotCovered: For a mask without a `Norm` before it, a position encoding, a gated MLP or a
            layer of your own.

    Examples:
        >>> from measureformer.core import Attention, Residual
        >>> layer = Residual(Attention.from_matrices([[2.0]], [[1.0]]))
        >>> round(growth(layer, beta=1.0).slope, 6)
        3.5
    """
    inputs = Envelope.of(alpha, beta, as_number(slack, "slack", strict=True))
    output = Circuit(model).run(inputs)
    return Growth(round_up(output.log_offset), round_up(output.log_slope))


@saturating
def subgaussian(
    model: Layer,
    *,
    beta: float,
    alpha: float = 2.0,
    output_alpha: float | None = None,
    query_beta: float | None = None,
    query_alpha: float | None = None,
) -> SubGaussian:
    """Return a class that holds the model's output for every input in SG(α, β). Proven.

    That one exists is Theorem 3.3 of Cole, Nelsen and Furuya. This one is the least β' that an
    envelope of `growth` gives, which is this project's own. An attention layer without a norm
    may cube β, as it does the variance of a Gaussian.

    Args:
        model: Any composition of this library's layers.
        beta: β of the input, or of the context in cross-attention.
        alpha: Its α, at least 1.
        output_alpha: The α' at which to state the result. It must exceed 1 and be at least the
            queries' α, and a larger one gives a smaller β'. By default it is the queries' α, or 2
            if that is 1.
        query_beta: β of the queries, for cross-attention.
        query_alpha: Their α; `alpha` by default.

    Raises:
        NotCovered: As `growth` does.

    Examples:
        >>> from measureformer.core import Linear
        >>> tail = subgaussian(Linear([[3.0]]), beta=1.0)
        >>> tail.alpha, round(tail.beta, 6)
        (2.0, 9.0)
    """
    circuit = Circuit(model)
    outputs = [
        circuit.run(
            Envelope.of(alpha, beta, slack), query_envelope(alpha, query_alpha, query_beta, slack)
        )
        for slack in _SLACKS
    ]
    least = float(alpha if query_alpha is None else query_alpha)
    if output_alpha is None:
        output_alpha = least if least > 1 else 2.0
    output_alpha = as_number(output_alpha, "output_alpha", least=least, strict=least == 1)
    log_betas = [_log_beta(output, math.log(output_alpha)) for output in outputs]
    return SubGaussian(output_alpha, min(map(round_up, log_betas)))


@dataclasses.dataclass(frozen=True)
class Envelope:
    """Tokens y with |y| ≤ offset + slope · |x|, where the input x has a law in SG(α, β).

    Attention cubes β, so every quantity is a logarithm. `slack` is the share of β that each step
    gives up in exchange for a smaller α.
    """

    log_alpha: float
    log_beta: float
    slack: float
    log_offset: Any = -math.inf
    log_slope: Any = 0.0
    source: "tuple[Envelope, Heads, Envelope] | None" = None  # of attention: queries, it, context

    @classmethod
    def of(cls, alpha: float, beta: float, slack: float, prefix: str = "") -> "Envelope":
        """Describe an input in SG(α, β)."""
        alpha = as_number(alpha, f"{prefix}alpha", least=1.0)
        beta = as_number(beta, f"{prefix}beta", strict=True)
        return cls(math.log(alpha), math.log(beta), slack)

    @property
    def bounded(self) -> bool:
        """Whether the tokens lie in the ball of radius `offset`."""
        return bool(self.log_slope == -math.inf)

    def tail(self) -> tuple[float, float]:
        """Return (log α, log β) for the tokens' own law, if they are not bounded."""
        log_beta = 2 * self.log_slope + self.log_beta
        if self.log_offset == -math.inf:
            return self.log_alpha, log_beta
        excess = np.exp(2 * self.log_offset - log_beta) / self.slack
        return self.log_alpha + excess, log_beta + math.log1p(self.slack)

    def tilted_mean(self) -> tuple[float, float]:
        """Return (log C, log B) with |m(t)| ≤ C + B|t|, when these tokens are the context."""
        if self.bounded:
            return self.log_offset, -math.inf
        log_alpha, log_beta = self.tail()
        log_moment = log_alpha + (1 + self.slack) * math.log1p(1 / self.slack)
        return (log_beta + np.log(log_moment)) / 2, log_beta + math.log1p(self.slack)

    def log_quantile(self, depth: Any) -> Any:
        """Return the log of a length that at most e^-depth of the tokens exceed."""
        log_input = (self.log_beta + np.log(self.log_alpha + depth)) / 2
        return np.logaddexp(self.log_offset, log_times(self.log_slope, log_input))

    def attend(self, layer: Heads, context: "Envelope") -> "Envelope":
        """Use |V m(t)| ≤ v (C + B|t|) for each head."""
        _require_in_class(layer, context)
        log_slope = layer.log_query_gain + context.tilted_mean()[1] + self.log_slope
        output = self._within(context._log_output(layer, self.log_offset), log_slope)
        return dataclasses.replace(output, source=(self, layer, context))

    def _log_output(self, layer: Heads, log_length: Any) -> Any:
        """Bound attention's output, with these tokens as the context of a query this long."""
        log_c, log_b = self.tilted_mean()
        log_means = np.logaddexp(log_c, log_times(log_b, log_tilt(layer, log_length)))
        log_output = np.logaddexp(
            np.log(layer.offset), log_sum(log_times(np.log(layer.v), log_means))
        )
        if layer.masked:  # A query that sees nothing gets the output's bias alone.
            return max(log_output, np.log(np.linalg.norm(layer.out_bias)))
        return log_output

    def pool(self, layer: Pooling, context: "Envelope") -> "Envelope":
        """Use E|x| ≤ √(β (log α + 1)), which is the quantile at depth 1."""
        _require_in_class(layer, context)
        return self._within(context.log_quantile(1.0), -math.inf)

    def transform(self, layer: Map) -> "Envelope":
        """Use |φ(y)| ≤ |φ(0)| + L|y|."""
        log_gain = np.log(layer.lipschitz)
        log_offset = np.logaddexp(np.log(layer.offset), log_times(log_gain, self.log_offset))
        return self._within(log_offset, log_gain + self.log_slope)

    def normalise(self, layer: Normaliser) -> "Envelope":
        """A norm's outputs are bounded."""
        return self._within(np.log(layer.radius), -math.inf)

    def add(self, other: "Envelope") -> "Envelope":
        """Envelopes add, but for a skip around attention, which may pull the tokens inwards."""
        if other.source is not None and other.source[0] is self:
            _, layer, context = other.source
            log_gain = layer.log_skip_gain(context.tilted_mean()[1])
            log_own = log_times(log_gain, self.log_offset)
            log_offset = np.logaddexp(log_own, context._log_output(layer, -math.inf))
            return self._within(log_offset, log_times(log_gain, self.log_slope))
        log_offset = np.logaddexp(self.log_offset, other.log_offset)
        return self._within(log_offset, np.logaddexp(self.log_slope, other.log_slope))

    def _within(self, log_offset: Any, log_slope: Any) -> "Envelope":
        return dataclasses.replace(self, log_offset=log_offset, log_slope=log_slope, source=None)


def _require_in_class(layer: Heads | Pooling, context: Envelope) -> None:
    if layer.masked and not context.bounded:
        raise NotCovered(
            f"No result on tails covers {layer.mask_name} without a Norm before it, since the "
            "part of the context that a query sees can leave the sub-Gaussian class."
        )


def log_tilt(layer: Heads, log_length: Any) -> np.ndarray:
    """Return log(aₕ|x| + |t⁰ₕ|), the longest tilt of a query of this length, `[..., heads]`."""
    log_lengths = np.asarray(log_length)[..., None]
    return np.logaddexp(log_times(np.log(layer.a), log_lengths), np.log(layer.tilt_bias))


def query_envelope(
    alpha: float, query_alpha: float | None, query_beta: float | None, slack: float
) -> Envelope | None:
    """Describe the queries of cross-attention, or return None for self-attention."""
    if query_beta is not None:
        return Envelope.of(
            alpha if query_alpha is None else query_alpha, query_beta, slack, "query_"
        )
    if query_alpha is not None:
        raise ValueError("query_alpha describes the queries of cross-attention: add query_beta.")
    return None


def _log_beta(tokens: Envelope, log_alpha: float) -> float:
    """Return the log of the maximum over u ≥ log α of (a + b√(βu))² / (u + log α' - log α)."""
    log_scale = 2 * tokens.log_slope + tokens.log_beta
    spare = log_alpha - tokens.log_alpha
    if tokens.log_offset == -math.inf:
        return log_scale
    log_peak = 2 * np.log(spare) + log_scale - 2 * tokens.log_offset
    if log_peak > np.log(tokens.log_alpha):
        return np.logaddexp(log_scale, 2 * tokens.log_offset - math.log(spare))
    return 2 * tokens.log_quantile(0.0) - math.log(log_alpha)
