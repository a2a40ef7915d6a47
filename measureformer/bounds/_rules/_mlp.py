"""An MLP, x ↦ (f(z) ⊙ u) B with z = x A + bias. With a gate u = x U + bias, and else u = 1."""

import copy

import jax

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
from measureformer.bounds._numbers import largest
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
_STRIP = 256  # hidden units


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
        self.terms = affine(jax.tree.map(abs, layer.down), abs(self._active * self._u))
        terms = tokens.terms @ abs(self.first) + abs(self._z)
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
            ellipsoids=n * forms * (k * k * (1.2 * d + 3 * ENTRYWISE) + d * d * (4 * k + 2 * d)),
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
        return {(0, 0): form + _weighted_gram(self.first.T, -largest(-omega.transpose(1, 2, 0)))}

    def remainder(self, *ellipsoids: Array) -> list[Array]:
        arrays = ellipsoids[0], self._z, self._u, self._slopes, self._to_kink
        size = rows_at_once(8 * len(self.down) * min(len(self.down), _STRIP))
        return in_blocks(self._remainder, *arrays, size=size)

    def _remainder(
        self, moves: Array, z: Array, u: Array, slopes: Array, to_kink: Array
    ) -> list[Array]:
        # Let z move by t in E(C), and u by s in E(K). Then t ⊙ s is in E(C ⊙ K), and so on.
        on_z = _OnUnits(moves, self.first)
        on_u = None if self._up is None else _OnUnits(moves, self._up)
        # Each term of the remainder, under its powers of t and of s.
        terms: dict[tuple[int, int], _Exactly | _AtMost] = {}
        if self._f.has_kink:
            beyond = library(z).maximum(1 - to_kink / on_z.reach, 0)
            terms[1, 0] = _AtMost(beyond * (abs(u) + (on_u.reach if on_u else 0)), self.down)
        else:
            terms[2, 0] = _Exactly(u * self._f.derivative(2, z) / 2, self.down)
            terms[3, 0] = _AtMost(abs(u) * self._f.largest(3, z, on_z.reach) / 6, self.down)
            if on_u:
                terms[2, 1] = _AtMost(self._f.largest(2, z, on_z.reach) / 2, self.down)
        if on_u:
            terms[1, 1] = _Exactly(slopes, self.down)
        for start in range(0, len(self.down), _STRIP):
            C, K = on_z.strip(start), on_u and on_u.strip(start)
            powers = {1: C}
            for power in range(2, max(terms)[0] + 1):
                powers[power] = powers[power - 1] * C
            for (of_t, of_s), term in terms.items():
                term.add(start, powers[of_t] * K if of_s else powers[of_t])
        return [term.ellipsoids() for term in terms.values()]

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


class _OnUnits:
    """The ellipsoid of the hidden units' moves. It is symmetric, so half of it is enough."""

    def __init__(self, moves: Array, weight: Array) -> None:
        self._half, self._weight = times(moves, weight), weight
        self.reach = root((self._half * weight[None]).sum(1))

    def strip(self, start: int) -> Array:
        """Return some rows, from the diagonal on."""
        return self._half[:, :, start : start + _STRIP].mT @ self._weight[None, :, start:]


def _counted(rows: Array, start: int) -> Array:
    """Return the rows that meet a strip, halved where it is its own mirror image."""
    rest = rows[:, start:]
    return library(rows).concatenate([rest[:, :_STRIP] / 2, rest[:, _STRIP:]], axis=1)


class _Exactly:
    """Encloses the output, if the units are `factors` times a point of an ellipsoid."""

    def __init__(self, factors: Array, down: Array) -> None:
        self._rows, self._images = factors[:, :, None] * down[None], list[Array]()

    def add(self, start: int, strip: Array) -> None:
        self._images.append(strip @ _counted(self._rows, start))

    def ellipsoids(self) -> Array:
        half = self._rows.mT @ library(self._rows).concatenate(self._images, axis=1)
        return half + half.mT


class _AtMost:
    """The same for any smaller factors. Schur's test gives a diagonal ellipsoid for that."""

    def __init__(self, factors: Array, down: Array) -> None:
        sizes = factors * length(down)[None]
        self._sizes = (sizes + 1e-6 * sizes.mean(1, keepdims=True) + tiny(sizes) ** 0.5)[:, :, None]
        self._factors, self._down, self._sums = factors, down, 0.0

    def add(self, start: int, strip: Array) -> None:
        xp, strip, sizes = library(strip), abs(strip), self._sizes
        across = strip @ _counted(sizes, start)
        down = _counted(strip.mT @ sizes[:, start : start + _STRIP], 0)
        for sums in across, down:
            after = sizes.shape[1] - start - sums.shape[1]
            self._sums = self._sums + xp.pad(sums, ((0, 0), (start, after), (0, 0)))

    def ellipsoids(self) -> Array:
        axes = self._factors[:, :, None] * root(self._sums / self._sizes)
        return gram_blocks(axes * self._down[None])


def _weighted_gram(rows: Array, weights: Array) -> Array:
    """Return Σ weightᵢ rowᵢᵀ rowᵢ, for each token's weights."""
    return gram_blocks(root(weights)[:, :, None] * rows[None])
