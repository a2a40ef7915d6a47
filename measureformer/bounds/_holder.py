"""Hölder continuity on a sub-Gaussian class: the exponent, and an explicit modulus."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from measureformer._base import PROVEN, Result, axes
from measureformer.bounds._arrays import Array, library
from measureformer.bounds._circuit import Circuit, evaluate
from measureformer.bounds._exponent import PaperExponent, require_continuous, sharp_exponent
from measureformer.bounds._numbers import (
    as_array,
    exp,
    log_sum,
    log_times,
    read_number,
    require_choice,
    round_up,
    saturating,
)
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered, Pooling
from measureformer.bounds._tails import Envelope, log_tilt, query_envelope
from measureformer.core import Layer

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The proof allows any slack up to 1/2. Small distances favour small ones.
_SLACKS = 2.0 ** -np.arange(1, 13)
_LOG_2 = math.log(2)


@dataclasses.dataclass(frozen=True, eq=False)
class Modulus(Result):
    """Proven bounds on the W1 distance between outputs.

    Attributes:
        distance: The distances between inputs.
        log_bound: The logarithm of the bound at each, in the same shape.
    """

    distance: np.ndarray
    log_bound: np.ndarray

    @property
    def bound(self) -> np.ndarray:
        """The bounds, which are infinite past float64's range."""
        return exp(self.log_bound)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the bound against the distance."""
        ax = axes(ax)
        order = np.argsort(self.distance.ravel())
        distances, bounds = self.distance.ravel()[order], self.bound.ravel()[order]
        ax.loglog(distances, bounds, ".-", color=PROVEN, label="proven")
        ax.set(xlabel="W1 between inputs", ylabel="W1 between outputs")
        return ax


@saturating
def holder_exponent(
    model: Layer,
    *,
    beta: float,
    query_beta: float | None = None,
    alpha: float = 2.0,
    method: Literal["sharp", "paper"] = "sharp",
) -> float:
    """Return γ* such that the model is γ-Hölder in W1 on SG(α, β) for every γ < γ*. Proven.

    For one attention layer, with κ = maxₕ |Aₕ| √(β β_query),

        γ* = 1 - κ²/4 if κ ≤ √2,    and γ* = 1/κ² otherwise.

    This is the project's own result, and for each κ some layer admits no larger exponent. Through
    depth the bound follows the tails' width, and how far out the moved tokens lie. It is at least
    the product of the layers' exponents, and L layers with κ = 1 keep about (L + 2) / (2L + 2).
    A `Norm` bounds its tokens, so attention after one has γ* = 1. A mean `Pool` costs nothing.

    Cole, Nelsen and Furuya prove that an exponent exists (Theorems 3.4, 3.5 and 3.9). The one
    printed in their Theorem 3.9 has a counterexample and is not offered.

    Under `jit`, `vmap` and `grad` it is computed in JAX's float type, and a bad value gives 0.

    Args:
        model: Any composition of this library's layers.
        beta: β of the input, or of the context in cross-attention.
        query_beta: β of the queries, for cross-attention.
        alpha: α, which only `method="paper"` reads.
        method: "paper" gives Theorem 3.4's k / (5a + k), where a = maxₕ |Aₕ| and
            k = min(1/β, 1 / (2β³α²a² + 2)). It covers one self-attention layer and what follows it.

    Returns:
        A number in [0, 1]. It underflows to 0 in a deep model without norms.

    Raises:
        NotCovered: For a mask, a `Pool` that goes by position, a `Norm` with eps = 0, a position
            encoding, a gated MLP or a layer of your own.

    Examples:
        >>> from measureformer.core import Attention, Residual
        >>> layer = Residual(Attention.from_matrices([[-1.0]], [[1.0]]))
        >>> holder_exponent(layer, beta=1.0), round(holder_exponent(layer, beta=2.0), 6)
        (0.75, 0.25)
    """
    require_choice(method, "method", ("sharp", "paper"))
    beta = read_number(beta, "beta", strict=True)
    alpha = read_number(alpha, "alpha", least=1.0)
    if query_beta is not None:
        query_beta = read_number(query_beta, "query_beta", strict=True)
    negated = evaluate(_negated_exponent, model, beta, query_beta, alpha, method=method)
    xp = library(negated)
    exponent = xp.where(negated < 0, -negated, 0.0)
    return float(exponent) if xp is np else exponent


def _negated_exponent(
    circuit: Circuit, beta: Array, query_beta: Array | None, alpha: Array, *, method: str
) -> Array:
    """Return -γ*, which is an upper bound like the others: inf says that nothing is known."""
    if method == "sharp":
        exponent = sharp_exponent(circuit, beta, query_beta)
    elif query_beta is None:
        exponent = circuit.run(PaperExponent(alpha, beta, 1.0, untouched=True)).exponent
    else:
        raise NotCovered(
            "Theorem 3.4 does not cover cross-attention, and the exponent printed in Theorem 3.9 "
            'has a counterexample. Use method="sharp".'
        )
    return circuit.xp.where(exponent > 0, -exponent, math.inf)


@saturating
def holder_modulus(
    model: Layer,
    distance: Any,
    *,
    beta: float,
    alpha: float = 2.0,
    query_beta: float | None = None,
    query_alpha: float | None = None,
    query_distance: Any = None,
) -> Modulus:
    """Bound W1(Fμ, Fν) for all μ and ν in SG(α, β) with W1(μ, ν) ≤ `distance`. Proven.

    This makes Theorems 3.4, 3.5 and 3.9 of Cole, Nelsen and Furuya explicit, by this project's own
    proof. For one layer, the bound's log-log slope tends to `holder_exponent` as the distance tends
    to 0. The constant is not sharp: it can be many orders of magnitude above any known pair.

    Args:
        model: Any composition of this library's layers.
        distance: A W1 distance between inputs or contexts, or an array of them.
        beta: β of both inputs, or of both contexts in cross-attention.
        alpha: Their α, at least 1.
        query_beta: β of both query measures, for cross-attention.
        query_alpha: Their α; `alpha` by default.
        query_distance: W1 between them; `distance` by default, and 0 for fixed queries.

    Raises:
        NotCovered: As `holder_exponent` does.

    Examples:
        >>> from measureformer.core import Linear
        >>> print(holder_modulus(Linear([[3.0]]), [0.1, 0.2], beta=1.0).bound.round(6))
        [0.3 0.6]
    """
    if query_beta is None and query_distance is not None:
        raise ValueError("query_distance describes cross-attention: add query_beta.")
    distances = _as_distances(distance, "distance")
    query_distances = distances
    if query_distance is not None:
        query_distances = _as_distances(query_distance, "query_distance")
        distances, query_distances = np.broadcast_arrays(distances, query_distances)
    circuit = Circuit(model)
    log_bounds = np.full(distances.shape, np.inf)
    for slack in _SLACKS:
        tails = Envelope.of(alpha, beta, slack)
        query_tails = query_envelope(alpha, query_alpha, query_beta, slack)
        for index in np.ndindex(distances.shape):
            context = _Coupled(tails, np.log(distances[index]))
            log_gap = np.log(query_distances[index])
            queries = None if query_tails is None else _Coupled(query_tails, log_gap)
            log_bound = round_up(circuit.run(context, queries).log_gap)
            log_bounds[index] = min(log_bounds[index], log_bound)
    return Modulus(distances, log_bounds)


def _as_distances(values: Any, name: str) -> np.ndarray:
    distances = as_array(values, name)
    if (distances < 0).any():
        raise ValueError(f"{name} must not be negative, but got {distances.min():g}.")
    return distances


@dataclasses.dataclass(frozen=True)
class _Coupled:
    """Two coupled sets of tokens under one envelope, on average at most e^log_gap apart."""

    tails: Envelope
    log_gap: Any

    def attend(self, layer: Heads, context: "_Coupled") -> "_Coupled":
        require_continuous(layer)
        log_gap = np.logaddexp(self._through_context(layer, context), self._own(layer, context))
        return _Coupled(self.tails.attend(layer, context.tails), log_gap)

    def pool(self, layer: Pooling, context: "_Coupled") -> "_Coupled":
        require_continuous(layer)
        return _Coupled(self.tails.pool(layer, context.tails), context.log_gap)

    def transform(self, layer: Map) -> "_Coupled":
        log_gap = log_times(np.log(layer.lipschitz), self.log_gap)
        return _Coupled(self.tails.transform(layer), log_gap)

    def normalise(self, layer: Normaliser) -> "_Coupled":
        require_continuous(layer)
        log_gap = log_times(np.log(layer.gain) - math.log(layer.eps) / 2, self.log_gap)
        return _Coupled(self.tails.normalise(layer), min(log_gap, np.log(2 * layer.reach)))

    def add(self, other: "_Coupled") -> "_Coupled":
        return _Coupled(self.tails.add(other.tails), np.logaddexp(self.log_gap, other.log_gap))

    def _through_context(self, layer: Heads, context: "_Coupled") -> float:
        """Return log Σₕ vₕ E[D(τₕ)], the effect of the context's move at fixed queries."""
        if context.log_gap == -math.inf:
            return -math.inf
        # D increases, so bands of the queries' tail are charged at their far ends.
        last = 40 + max(0.0, -context.log_gap)
        depths = last * np.linspace(0, 1, 1025) ** 1.5
        log_masses = -depths[:-1] + np.log(-np.expm1(-np.diff(depths)))
        log_errors = context._log_error(log_tilt(layer, self.tails.log_quantile(depths[1:])))
        log_bands = log_sum(log_masses[:, None] + log_errors)
        # Beyond the last band D ≤ 2ρ, which is concave in the depth.
        log_beyond = context._log_rho(log_tilt(layer, self.tails.log_quantile(last + 1)))
        log_means = np.logaddexp(log_bands, _LOG_2 + log_beyond - last)
        return log_sum(log_times(np.log(layer.v), log_means))

    def _own(self, layer: Heads, context: "_Coupled") -> float:
        """Return the log of the effect of the queries' own move, by |Cov| ≤ ρ²."""
        if self.log_gap == -math.inf:
            return -math.inf
        log_rhos = context._log_rho(log_tilt(layer, self._log_reach()))
        return self.log_gap + log_sum(log_times(np.log(layer.v * layer.a), 2 * log_rhos))

    def _log_rho(self, log_tilts: np.ndarray) -> np.ndarray:
        """Return log(C + Bτ), which bounds the tokens' root mean square under a tilt τ."""
        log_c, log_b = self.tails.tilted_mean()
        return np.logaddexp(log_c, log_times(log_b, log_tilts))

    def _log_reach(self) -> float:
        """Return log √(Bℓ): how far out the tokens that make up the gap can be."""
        if self.tails.bounded:
            return self.tails.log_offset
        log_alpha, log_beta = self.tails.tail()
        s = 1 / (1 + self.tails.slack)
        log_union = _LOG_2 + log_alpha
        log_length = (log_beta + np.log(log_union + 1 / (1 - s))) / 2
        log_j = _LOG_2 + s * log_union + log_length - math.log1p(-s)
        return (log_beta - math.log(s) + np.log(np.logaddexp(0, log_j - self.log_gap))) / 2

    def _log_error(self, log_tilts: np.ndarray) -> np.ndarray:
        """Return log D(τ), which bounds the gap between the two tilted means."""
        log_rhos = self._log_rho(log_tilts)
        z = np.exp(log_times(log_tilts, self._log_reach()))
        if self.tails.bounded:
            log_slopes = np.log1p(2 * z) + 2 * z
        else:
            log_c, _ = self.tails.tilted_mean()
            factor = 2 + np.exp(log_times(log_tilts, log_rhos)) + 2 * z
            log_slopes = np.log(factor) + np.exp(log_times(log_tilts, log_c)) + z
        return np.minimum(_LOG_2 + log_rhos, self.log_gap + log_slopes)
