"""The Hölder exponent through a model: ours, and that of the paper's Theorem 3.4."""

import dataclasses
import math

import numpy as np

from measureformer.bounds._arrays import Array, library
from measureformer.bounds._circuit import Circuit
from measureformer.bounds._declared import Declared
from measureformer.bounds._numbers import (
    exp,
    largest,
    log,
    log_add,
    log_times,
    smaller,
    traced_error,
)
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered, Pooling

# The ends of the shells of the input, in units of √(β log(1/δ)). Beyond 1 there is mass δ at most.
_RADII = np.linspace(0, 1, 513)
_LOG_SATURATING = 2 * math.log(len(_RADII))  # a κ at which the innermost shells lose everything


def sharp_exponent(circuit: Circuit, beta: Array, query_beta: Array | None) -> Array:
    """Return γ*. A β of 0 stands for bounded support."""
    queries = None if query_beta is None else _Exponent.even(log(query_beta) / 2, 1.0)
    return circuit.run(_Exponent.even(log(beta) / 2, 1.0), queries).exponent


def require_continuous(layer: Declared | Heads | Normaliser | Pooling) -> None:
    """Refuse a layer that is discontinuous in W1."""
    if not isinstance(layer, Normaliser) and layer.masked:
        raise NotCovered(
            f"No Hölder result covers {layer.mask_name}, which is discontinuous in W1. "
            "log_lipschitz and log_local_lipschitz compare position by position."
        )
    if isinstance(layer, Normaliser) and layer.eps == 0:
        raise NotCovered("No Hölder result covers a Norm with eps = 0, which is discontinuous.")


@dataclasses.dataclass(frozen=True)
class _Exponent:
    """Tokens with tails of width √β = e^log_width, which move by about δ^exponent in all.

    Those that began in shell i make up about δ^shells[i] of that. Attention amplifies a move from
    far out, but hands it to tokens further in, from where the next layer amplifies it less.
    """

    log_width: Array
    exponent: Array
    shells: Array
    source: "tuple[_Exponent, Heads, _Exponent] | None" = None  # of attention: queries, it, context

    @classmethod
    def even(cls, log_width: Array, exponent: Array) -> "_Exponent":
        """Describe a move that may lie in any shell."""
        return cls(log_width, exponent, exponent + np.zeros(len(_RADII) - 1))

    def attend(self, layer: Heads, context: "_Exponent") -> "_Exponent":
        require_continuous(layer)
        xp = library(layer.a)
        steepest = largest(xp.where(layer.v > 0, layer.a, 0.0))
        log_kappa = log(steepest) + context.log_width + self.log_width
        # The shells are rounded outwards, so this closed form is better for one layer or a large κ.
        compounded = _one_layer(log_kappa) * context.exponent
        shells = _larger(context._heard(log_kappa), compounded)
        exponent = smaller(-largest(-shells), self.exponent)
        log_width = layer.log_query_gain + 2 * context.log_width + self.log_width
        return _Exponent(log_width, exponent, smaller(shells, self.shells), (self, layer, context))

    def _heard(self, log_kappa: Array) -> Array:
        """Return the exponent of the move that these tokens, as the context, give each shell."""
        kappa = exp(smaller(log_kappa, _LOG_SATURATING))
        log_shares = largest(kappa * np.outer(_RADII[1:], _RADII[1:]) - self.shells[None])
        shells = _RADII[:-1] ** 2 - smaller(log_shares, 0.0)
        return shells - traced_error(1 + shells, spacings=256)

    def pool(self, layer: Pooling, context: "_Exponent") -> "_Exponent":
        require_continuous(layer)
        return _Exponent.even(-math.inf, context.exponent)

    def follow(self, layer: Declared, context: "_Exponent") -> "_Exponent":
        require_continuous(layer)
        known, xp = layer.constants, library(layer.constants.queries)
        exponent = smaller(self.exponent, context.exponent)
        exponent = xp.where(known.queries + known.context < math.inf, exponent, 0.0)
        return _Exponent.even(log_times(self.log_width, log(known.queries)), exponent)

    def transform(self, layer: Map) -> "_Exponent":
        return _Exponent(self.log_width + log(layer.lipschitz), self.exponent, self.shells)

    def normalise(self, layer: Normaliser) -> "_Exponent":
        require_continuous(layer)
        return _Exponent(-math.inf, self.exponent, self.shells)

    def add(self, other: "_Exponent") -> "_Exponent":
        log_width = log_add(self.log_width, other.log_width)
        if other.source is not None and other.source[0] is self:
            _, layer, context = other.source
            log_width = log_times(self.log_width, layer.log_skip_gain(2 * context.log_width))
        exponent = smaller(self.exponent, other.exponent)
        return _Exponent(log_width, exponent, smaller(self.shells, other.shells))


def _one_layer(log_kappa: Array) -> Array:
    """Return 1 - κ²/4 up to κ = √2, and 1/κ² beyond."""
    xp, log_square = library(log_kappa), 2 * log_kappa
    sharp = xp.where(log_square <= math.log(2), 1 - exp(log_square) / 4, exp(-log_square))
    return xp.where(log_square == -math.inf, 1.0, _rounded_down(sharp))


def _larger(first: Array, second: Array) -> Array:
    return -smaller(-first, -second)


def _rounded_down(exponent: Array) -> Array:
    """Lower a traced exponent, which was formed from its logarithm, below the eager one."""
    return exponent / (1 + traced_error(1 - log(exponent), spacings=256))


@dataclasses.dataclass(frozen=True)
class PaperExponent:
    """Theorem 3.4, which needs attention to read the model's own input."""

    alpha: Array
    beta: Array
    exponent: Array
    untouched: bool

    def attend(self, layer: Heads, context: "PaperExponent") -> "PaperExponent":
        require_continuous(layer)
        if not (self.untouched and context.untouched):
            raise NotCovered(
                "Theorem 3.4 does not cover Attention that follows another layer. Pass that "
                'Attention alone, with the class of its own input, or use method="sharp".'
            )
        a, beta = largest(layer.a), library(layer.a).asarray(self.beta)
        k = smaller(1 / beta, 1 / (2 * beta**3 * (self.alpha * a) ** 2 + 2))
        return self._moved(_rounded_down(k / (5 * a + k)))

    def pool(self, layer: Pooling, context: "PaperExponent") -> "PaperExponent":
        require_continuous(layer)
        return self._moved(context.exponent)

    def transform(self, layer: Map) -> "PaperExponent":
        return self._moved(self.exponent)

    def normalise(self, layer: Normaliser) -> "PaperExponent":
        require_continuous(layer)
        return self._moved(self.exponent)

    def add(self, other: "PaperExponent") -> "PaperExponent":
        return self._moved(smaller(self.exponent, other.exponent))

    def _moved(self, exponent: Array) -> "PaperExponent":
        return dataclasses.replace(self, exponent=exponent, untouched=False)
