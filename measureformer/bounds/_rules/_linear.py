"""The layers and the connections that are linear, and so have no curvature."""

import jax

from measureformer.bounds._arrays import Array, contract, library, root, special
from measureformer.bounds._matrices import trace
from measureformer.bounds._rules._rule import (
    ENTRYWISE,
    Cost,
    Rule,
    Tokens,
    affine,
    require_dim,
    times,
)
from measureformer.core import Linear, Pool


class LinearRule(Rule):
    """An affine map of each token."""

    is_linear = True

    def __init__(self, layer: Linear, tokens: Tokens) -> None:
        self._weight, self.output = layer.weight, affine(layer, tokens.points)
        self.terms = affine(jax.tree.map(abs, layer), tokens.terms)

    @staticmethod
    def cost(layer: Linear, n: int) -> Cost:
        width = max(layer.weight.shape)
        return Cost(width, n * layer.weight.size, ellipsoids=2 * n * width * layer.weight.size)

    def push(self, *moves: Array) -> Array:
        return times(moves[0], self._weight)

    def pull(self, rows: Array) -> tuple[Array, ...]:
        return (times(rows, self._weight.T),)

    def own_jacobian(self) -> Array:
        shape = len(self.output), *self._weight.shape
        return library(self._weight).broadcast_to(self._weight, shape)


class Addition(Rule):
    """The sum of two functions of the same tokens."""

    is_linear = True

    def __init__(self, first: Tokens, second: Tokens) -> None:
        require_dim(second.points, first.points.shape[1])
        self.output, self.terms = first.points + second.points, first.terms + second.terms

    def push(self, *moves: Array) -> Array:
        return moves[0] + moves[1]

    def pull(self, rows: Array) -> tuple[Array, ...]:
        return rows, rows


class Mixing(Rule):
    """Fixed combinations `[m, n]` of the tokens of its one input."""

    is_linear = True

    def __init__(self, shares: Array, tokens: Tokens) -> None:
        self._shares, self.output = shares, shares @ tokens.points
        self.terms = shares @ tokens.terms

    def push(self, *moves: Array) -> Array:
        return contract("ij,jra->ira", self._shares, moves[0])

    def pull(self, rows: Array) -> tuple[Array, ...]:
        return (contract("ij,ira->jra", self._shares, rows),)

    def own_jacobian(self) -> None:
        return None

    def from_others(self, context: Array) -> Array:
        sizes = root(trace(context))
        total = contract("ij,jab->iab", self._shares / sizes[None], context)
        return (self._shares @ sizes)[:, None, None] * total


class PoolRule(Mixing):
    """The context's one pooled token."""

    def __init__(self, layer: Pool, tokens: Tokens) -> None:
        xp, log_weights = library(tokens.points), tokens.log_weights
        chosen = xp.where(layer._chosen(log_weights, tokens.positions), log_weights, -xp.inf)
        super().__init__(special(chosen).softmax(chosen)[None], tokens)

    @staticmethod
    def cost(layer: Pool, n: int) -> Cost:
        return Cost(1, ENTRYWISE * n)
