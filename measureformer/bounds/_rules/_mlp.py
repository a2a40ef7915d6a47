"""An MLP, x ↦ (f(z) ⊙ u) B with z = x A + bias. With a gate u = x U + bias, and else u = 1."""

import copy

from measureformer.bounds._activations import ACTIVATIONS
from measureformer.bounds._arrays import (
    Array,
    in_blocks,
    kept_on_host,
    length,
    library,
    root,
    rows_at_once,
    slack,
    tiny,
)
from measureformer.bounds._matrices import gram_blocks
from measureformer.bounds._rules._rule import (
    CAP,
    ENTRYWISE,
    Cost,
    Form,
    Rule,
    Tokens,
    affine,
    balance,
    times,
)
from measureformer.core import MLP

# How far a pre-activation may be assumed to move, at the price of a larger form.
_REACHES = [2.0**k for k in range(-9, 4)] + [1e9]


class MLPRule(Rule):
    """An MLP, gated or not."""

    def __init__(self, layer: MLP, tokens: Tokens) -> None:
        x, xp, first = tokens.points, library(tokens.points), layer.gate or layer.up
        self._f = ACTIVATIONS[layer.activation]
        self.first, self.down = first.weight, layer.down.weight
        self._up = None if layer.gate is None else layer.up.weight
        self._z = affine(first, x)
        self._u = xp.ones_like(self._z) if layer.gate is None else affine(layer.up, x)
        self._active, self._slopes = self._f.apply(self._z), self._f.derivative(1, self._z)
        self.output = affine(layer.down, self._active * self._u)
        terms = abs(x) @ abs(self.first) + abs(self._z)
        # A unit that reads nothing never crosses its kink.
        reads = (self.first != 0).any(0)[None]
        self._to_kink = xp.where(reads, xp.maximum(abs(self._z) - slack(x) * terms, 0), 1.0)
        if self._f.has_kink:
            self.is_smooth = (self._to_kink > 0).all()
        else:
            self.condition = 1 + terms.max()

    @staticmethod
    def cost(layer: MLP, n: int) -> Cost:
        k = len(layer.down.weight)
        d, forms = max(len(layer.up.weight), layer.down.weight.shape[1]), 2 - (layer.gate is None)
        return Cost(
            width=d,
            push=n * d * (d + ENTRYWISE),
            curvature=n * k * (3 * forms * d * d + 500 * ENTRYWISE),
            ellipsoids=n * forms * (k * k * (2 * d + 5 * ENTRYWISE) + d * d * (4 * k + 2 * d)),
            units=k,
        )

    def push(self, *moves: Array) -> Array:
        if moves[0].shape[1] >= len(self.first):
            return moves[0] @ self._jacobian()
        hidden = times(moves[0], self.first) * (self._slopes * self._u)[:, None]
        if self._up is not None:
            hidden += times(moves[0], self._up) * self._active[:, None]
        return times(hidden, self.down)

    def pull(self, rows: Array) -> tuple[Array, ...]:
        if rows.shape[1] >= len(self.first):
            return (rows @ self._jacobian().mT,)
        hidden = times(rows, self.down.T)
        pulled = times(hidden * (self._slopes * self._u)[:, None], self.first.T)
        if self._up is not None:
            pulled += times(hidden * self._active[:, None], self._up.T)
        return (pulled,)

    def own_jacobian(self) -> Array:
        def jacobians(slopes: Array, active: Array) -> Array:
            into = self.first[None] * slopes[:, None]
            return times(
                into if self._up is None else into + self._up[None] * active[:, None], self.down
            )

        size = rows_at_once(self.first.size)
        return in_blocks(jacobians, self._slopes * self._u, self._active, size=size)

    _jacobian = kept_on_host(own_jacobian)

    def curvature(self, costs: Array, *typical: Array) -> Form:
        xp, z = library(costs), self._z
        cost = root(((self.down[None] @ costs) * self.down[None]).sum(-1))  # of a unit's error
        form, mixed = 0.0, 0.0
        if self._up is not None:
            lam = balance(*((times(typical[0], w) ** 2).sum(1) for w in (self._up, self.first)))
            form = _weighted_gram(self._up.T, cost * self._f.steepest / lam)
            mixed = (cost * self._f.steepest * lam)[None]
        if self._f.has_kink:
            to_kink = self._to_kink + tiny(z)
            reaches = xp.stack([0.999 * to_kink, xp.full_like(z, _REACHES[-1])])
            bends = xp.stack([xp.zeros_like(z), 1 / to_kink])
        else:
            reaches = xp.asarray(_REACHES, z.dtype)[:, None, None]
            by_third = self._f.largest(3, z[None], reaches) * reaches / 2
            by_third += abs(self._f.derivative(2, z))[None]
            bends = xp.minimum(self._f.largest(2, z[None], reaches), by_third)
        omega = xp.maximum((cost * abs(self._u))[None] * bends + mixed, (CAP / reaches) ** 2)
        return {(0, 0): form + _weighted_gram(self.first.T, omega.min(0))}

    def remainder(self, *ellipsoids: Array) -> list[Array]:
        arrays = ellipsoids[0], self._z, self._u, self._slopes, self._to_kink
        return in_blocks(self._remainder, *arrays, size=rows_at_once(len(self.down) ** 2))

    def _remainder(
        self, moves: Array, z: Array, u: Array, slopes: Array, to_kink: Array
    ) -> list[Array]:
        # If t is in E(C) and s in E(K), then t ⊙ s is in E(C ⊙ K).
        C, reach = _on_units(moves, self.first)
        pieces, gate_reach = [], 0.0
        if self._up is not None:
            K, gate_reach = _on_units(moves, self._up)
            pieces.append(self._exactly(slopes, C * K))
        if self._f.has_kink:
            beyond = library(z).maximum(1 - to_kink / reach, 0)
            return [*pieces, self._at_most(beyond * (abs(u) + gate_reach), C)]
        powers = C * C
        pieces.append(self._exactly(u * self._f.derivative(2, z) / 2, powers))
        if self._up is not None:
            pieces.append(self._at_most(self._f.largest(2, z, reach) / 2, powers * K))
        powers *= C
        return [*pieces, self._at_most(abs(u) * self._f.largest(3, z, reach) / 6, powers)]

    def _exactly(self, factors: Array, hidden: Array) -> Array:
        """Enclose the output, if the units are `factors` times a point of E(hidden)."""
        rows = factors[:, :, None] * self.down[None]
        return rows.mT @ (hidden @ rows)

    def _at_most(self, factors: Array, hidden: Array) -> Array:
        """The same for any smaller factors. Schur's test gives a diagonal ellipsoid for that."""
        sizes = factors * length(self.down)[None]
        sizes += 1e-6 * sizes.max(1, keepdims=True) + root(0 * sizes)
        diagonal = (abs(hidden) @ sizes[:, :, None])[:, :, 0] / sizes
        return gram_blocks((factors * root(diagonal))[:, :, None] * self.down[None])

    def unit_errors(self, reach: Array) -> tuple[Array, "MLPRule", Array]:
        """Say what pre-activations that move by at most `reach` do, without a gate.

        Returns:
            How far each unit can stray from its tangent; this layer with the middle of each unit's
            slopes; and how far a slope can be from that middle.
        """
        xp = library(reach)
        if not self._f.has_kink:
            bend = self._f.largest(2, self._z, reach) * reach
            return bend * reach / 2, self, bend
        stable = reach < self._to_kink
        middle = copy.copy(self)
        vars(middle).pop("_own_jacobian_result", None)
        middle._slopes = xp.where(stable, self._slopes, 0.5)
        return xp.maximum(reach - self._to_kink, 0), middle, xp.where(stable, 0, 0.5)


def _on_units(moves: Array, weight: Array) -> tuple[Array, Array]:
    """Return the ellipsoid of the hidden units' moves, and how far each unit can go."""
    hidden = times(times(moves, weight).mT, weight)
    return hidden, root(hidden.diagonal(axis1=1, axis2=2))


def _weighted_gram(rows: Array, weights: Array) -> Array:
    """Return Σ weightᵢ rowᵢᵀ rowᵢ, for each token's weights."""
    return gram_blocks(root(weights)[:, :, None] * rows[None])
