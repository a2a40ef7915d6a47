"""LayerNorm and RMSNorm: x ↦ √d g ⊙ û + b, where û = Px / ρ and ρ² = |Px|² + d · eps."""

import math

from measureformer.bounds._arrays import Array, length, library, root, tiny
from measureformer.bounds._matrices import eigenvalue_bound, identities, outer, support
from measureformer.bounds._rules._rule import (
    CAP,
    ENTRYWISE,
    Cost,
    Form,
    Rule,
    Tokens,
    balance,
    require_dim,
)
from measureformer.core import Norm


class NormRule(Rule):
    """A norm. Its Jacobian is P (I - û ûᵀ) diag(√d g) / ρ."""

    def __init__(self, layer: Norm, tokens: Tokens) -> None:
        x, dim, xp = tokens.points, len(layer.scale), library(tokens.points)
        require_dim(x, dim)
        self._rms, self._gain = layer.rms, math.sqrt(dim) * layer.scale
        squares = (self._centred(x) ** 2).sum(1) + dim * layer.eps
        self._rho = xp.sqrt(xp.where(squares > tiny(x), squares, xp.nan))
        self._unit = self._centred(x) / self._rho[:, None]
        self.output = self._unit * self._gain[None]
        if layer.bias is not None:
            self.output = self.output + layer.bias[None]
        self.condition = 1 + (length(tokens.terms) / self._rho).max()

    @staticmethod
    def cost(layer: Norm, n: int) -> Cost:
        d = len(layer.scale)
        return Cost(d, 5 * ENTRYWISE * n * d, ellipsoids=n * d * d * (4 * d + 30 * ENTRYWISE))

    def push(self, *moves: Array) -> Array:
        return self._across(moves[0]) * (self._gain[None] / self._rho[:, None])[:, None]

    def pull(self, rows: Array) -> tuple[Array, ...]:
        return (self._across(rows * (self._gain[None] / self._rho[:, None])[:, None]),)

    def own_jacobian(self) -> Array:
        return self.push(identities(self._unit, *self._unit.shape))

    def curvature(self, costs: Array, *typical: Array) -> Form:
        # There are two stages: ν = Δρ² / ρ², and then û ↦ û / √(1 + ν).
        xp, unit, rho = library(costs), self._unit, self._rho[:, None, None]
        metric = self._centred(self._centred(costs * outer(self._gain)[None]).mT)
        ell = root((unit[:, None] @ metric @ unit[:, :, None])[:, 0, 0])
        moves = typical[0] / rho
        phi = ((moves @ metric) * moves).sum(-1).mean(-1)
        xi = ((2 * moves @ unit[:, :, None]) ** 2).mean((1, 2))
        lam = balance(phi, xi, root(ell**2 + phi))
        most = xp.minimum(0.5, CAP / root(0.75 * ell + 0.5 * lam))  # of |ν|
        k1, k2 = 0.5 * (1 - most) ** -1.5, 0.75 * (1 - most) ** -2.5
        omega = xp.maximum(k2 * ell + k1 * lam, (CAP / most) ** 2)
        centring = self._centred(identities(unit, 1, unit.shape[1]))
        terms = (
            (4 * omega, outer(unit)),
            (k1 / lam, metric),
            (2 * root(ell**2 / 4 + omega), centring),
        )
        return {(0, 0): sum(factor[:, None, None] * form for factor, form in terms) / rho**2}

    def remainder(self, *ellipsoids: Array) -> list[Array]:
        (moves,), xp = ellipsoids, library(self._unit)
        along = support(moves, self._unit[:, None])[:, 0] / self._rho
        along = xp.where(along < 1, along, xp.nan)
        square = eigenvalue_bound(moves, 1) / self._rho**2
        # The most by which ρ / ρ' can differ from 1, on either side.
        shrink = -xp.expm1(-xp.log1p(along * (2 + along) + square) / 2)
        change = xp.maximum(along / (1 - along), shrink)
        radial = self._unit * self._gain[None] * (square / (2 * (1 - along) ** 2))[:, None]
        return [change[:, None, None] ** 2 * self.push(self.push(moves).mT), outer(radial)]

    def _centred(self, x: Array) -> Array:
        return x if self._rms else x - x.mean(-1, keepdims=True)

    def _across(self, moves: Array) -> Array:
        """Apply P (I - û ûᵀ), which is symmetric."""
        xp = library(moves)
        flat = xp.full_like(self._unit, 0.0 if self._rms else self._unit.shape[1] ** -0.5)
        removed = xp.stack([self._unit, flat], axis=1)
        return moves - (moves @ removed.mT) @ removed
