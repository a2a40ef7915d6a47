"""An attention layer's heads at given tokens: queries, keys, values, shares and the Jacobian.

Indices: i is a query and j a key; h and g are heads; e and f are coordinates within a head; a and b
those of a token; r counts moves. The score's scale is part of the queries.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import true_float64
from measureformer.bounds._arrays import (
    Array,
    constant,
    contract,
    epsilon,
    in_blocks,
    kept_on_host,
    length,
    library,
    rows_at_once,
    slack,
)
from measureformer.bounds._matrices import identities
from measureformer.bounds._rules._rule import Rule, Tokens, affine, times
from measureformer.core import Attention, Rotary

# Up to this width, one product with the whole Jacobian is faster than going through the heads.
NARROW = 12


@dataclasses.dataclass(frozen=True, eq=False)
class Projection:
    """The linear map from a token to its heads: a weight `[d, h, e]`, then the token's rotation."""

    weight: Array
    turns: Array | None = None  # [n, e, e]

    def take(self, rows: Array) -> "Projection":
        """Return the map of some of the tokens."""
        return self if self.turns is None else Projection(self.weight, self.turns[rows])

    def turn(self, heads: Array, *, back: bool = False) -> Array:
        """Rotate `[n, ..., e]`."""
        if self.turns is None:
            return heads
        flat = heads.reshape(len(heads), -1, heads.shape[-1])
        return (flat @ (self.turns.mT if back else self.turns)).reshape(heads.shape)

    def push(self, moves: Array) -> Array:
        """Take `[n, r, d]` to `[n, r, h, e]`."""
        flat = times(moves, self.weight.reshape(len(self.weight), -1))
        return self.turn(flat.reshape(*moves.shape[:2], *self.weight.shape[1:]))

    def pull(self, rows: Array) -> Array:
        """Take `[n, r, h, e]` back to `[n, r, d]`."""
        flat = self.turn(rows, back=True).reshape(*rows.shape[:2], -1)
        return times(flat, self.weight.reshape(len(self.weight), -1).T)

    def matrices(self, count: int) -> Array:
        """Return each token's own weight, `[n, d, h, e]`."""
        return self.turn(
            library(self.weight).broadcast_to(self.weight, (count, *self.weight.shape))
        )


class Heads(Rule):
    """The part of attention's rule that is exact.

    Attributes:
        q: `[m, h, e]`.
        k: `[n, h, e]`, less a constant.
        v: `[n, h, f]`, less a constant.
        p: The shares of attention, `[m, n, h]`.
        log_p: Their logarithms, which are finite for every visible key, however small its share.
        visible: `[m, n, 1]`.
        out: The output's weight, `[h, f, d']`.
    """

    def __init__(self, layer: Attention, queries: Tokens, context: Tokens) -> None:
        xp, (_, heads, width) = library(context.points), layer.query.weight.shape
        if layer._reads_positions and (queries.positions is None or context.positions is None):
            raise ValueError(
                "This attention is causal, windowed or has an encoding, so its tokens need "
                "positions: mf.Measure(points, positions=jnp.arange(n))."
            )
        scale = width**-0.5 if layer.scale is None else layer.scale

        def shared(array: Array) -> Array:
            return xp.repeat(array, heads // array.shape[1], axis=1)

        self.is_self = queries is context
        self.query = Projection(scale * layer.query.weight, _turns(layer, queries))
        self.key = Projection(shared(layer.key.weight), _turns(layer, context))
        self.value, self.out = Projection(shared(layer.value.weight)), layer.out.weight
        self.q = self.query.turn(scale * affine(layer.query, queries.points))
        k = self.key.turn(shared(affine(layer.key, context.points)))
        v = shared(affine(layer.value, context.points))
        self.k, self.v = k - k.mean(0, keepdims=True), v - v.mean(0, keepdims=True)

        scores = contract("ihe,jhe->ijh", self.q, self.k) + _score_bias(layer, queries, context)
        self.visible = _visible(layer, queries, context)[:, :, None]
        self.log_p = _log_softmax(scores, context.log_weights, self.visible)
        self.p = xp.exp(self.log_p)
        mixed = contract("ijh,jhf->ihf", self.p, v)
        self.output = xp.tensordot(mixed, self.out, 2)
        if layer.out.bias is not None:
            self.output = self.output + layer.out.bias[None]
        scores = _largest_head(self.q, self.query, queries) * _largest_head(k, self.key, context)
        self.condition = 1 + scores.max()
        self._narrow = max(len(self.key.weight), self.out.shape[2]) <= NARROW

    def centred(self, keys: Array, rows: Array = slice(None)) -> Array:
        """Return `[n, h, e]` less its mean under each query's shares, as `[m, n, h, e]`."""
        return keys[None] - contract("ijh,jhe->ihe", self.p[rows], keys)[:, None]

    def covariance(self, rows: Array) -> Array:
        """Return that of keys and values under each query's shares, `[m, h, e, f]`."""
        weighted = self.p[rows][..., None] * self.centred(self.k, rows)
        return contract("ijhe,ijhf->ihef", weighted, self.centred(self.v, rows))

    def by_queries(self, f: Callable[[Array], Any], entries: int) -> Any:
        """Call `f` on blocks of the queries' indices, if it needs so many entries for each."""
        return in_blocks(f, library(self.q).arange(len(self.q)), size=rows_at_once(entries))

    def jacobian_by_own(self, *, as_key: bool) -> Array:
        """Return how each output follows its query, and if `as_key` the same token as a key too."""

        def on_rows(rows: Array) -> Array:
            weights = self.query.take(rows).matrices(len(rows))
            heads = contract("iahe,ihef->iahf", weights, self.covariance(rows))
            if as_key:
                values = self.v[rows] - contract("ijh,jhf->ihf", self.p[rows], self.v)
                tilts = (self.key.take(rows).matrices(len(rows)) * self.q[rows][:, None]).sum(-1)
                own = self.value.weight[None] + tilts[..., None] * values[:, None]
                heads = heads + self.p[rows, rows][:, None, :, None] * own
            return library(heads).tensordot(heads, self.out, 2)

        return self.by_queries(on_rows, self.query.weight.size + self.k.size)

    @kept_on_host
    def _jacobians(self) -> tuple[Array, Array]:
        """By the queries, `[m, d, d']`, and by the context, `[m, d', n, d]`."""
        keys = self.key.matrices(len(self.k))
        through_values = contract("ahf,hfb->hab", self.value.weight, self.out)

        def on_rows(rows: Array) -> Array:
            tilts = contract("jahe,ihe->ijha", keys, self.q[rows]) * self.p[rows][..., None]
            values = contract("ijhf,hfb->ijhb", self.centred(self.v, rows), self.out)
            blocks = contract("ijh,hab->ijab", self.p[rows], through_values) + tilts.mT @ values
            return blocks.transpose(0, 3, 1, 2)

        by_context = self.by_queries(on_rows, keys.size)
        return self.jacobian_by_own(as_key=False), by_context.copy()

    def push(self, *moves: Array) -> Array:
        if self._narrow:
            own, others = self._jacobians()
            return moves[0] @ own + contract("ibja,jra->irb", others, moves[1])

        def on_moves(queries: Array, context: Array) -> Array:
            scores = contract("irhe,jhe->hrij", self.query.push(queries), self.k)
            scores = scores + contract("ihe,jrhe->hrij", self.q, self.key.push(context))
            heads = contract("hrij,jhf->irhf", self._through_softmax(scores), self.v)
            heads = heads + contract("ijh,jrhf->irhf", self.p, self.value.push(context))
            return library(heads).tensordot(heads, self.out, 2)

        return self._by_moves(on_moves, *moves)

    def pull(self, rows: Array) -> tuple[Array, ...]:
        if self._narrow:
            own, others = self._jacobians()
            return rows @ own.mT, contract("irb,ibja->jra", rows, others)

        def on_moves(rows: Array) -> tuple[Array, Array]:
            heads = Projection(self.out.transpose(2, 0, 1)).push(rows)
            scores = self._through_softmax(contract("irhf,jhf->hrij", heads, self.v))
            keys = self.key.pull(contract("hrij,ihe->jrhe", scores, self.q))
            values = self.value.pull(contract("irhf,ijh->jrhf", heads, self.p))
            return self.query.pull(contract("hrij,jhe->irhe", scores, self.k)), keys + values

        return self._by_moves(on_moves, rows)

    def _through_softmax(self, scores: Array) -> Array:
        p = self.p.transpose(2, 0, 1)[:, None]
        return p * (scores - (p * scores).sum(-1, keepdims=True))

    def _by_moves(self, f: Callable[..., Any], *moves: Array) -> Any:
        """Call `f` on a few of the moves at a time."""

        def swapped(arrays: Any) -> Any:
            return jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)

        size = rows_at_once(4 * (math.prod(self.p.shape) + self.k.size))
        return swapped(
            in_blocks(lambda *few: swapped(f(*swapped(few))), *swapped(moves), size=size)
        )


def _largest_head(heads: Array, projection: Projection, tokens: Tokens) -> Array:
    """The size of each head's queries or keys, as far as their rounding is concerned."""
    cancelled = (length(tokens.terms) - length(tokens.points)).max()
    size = length(heads).max(0) + cancelled * length(projection.weight, 0).max(1)
    if projection.turns is None:
        return size
    return size * (1 + abs(tokens.positions).max() * epsilon(size) / slack(size))  # type: ignore[arg-type]


def _visible(layer: Attention, queries: Tokens, context: Tokens) -> Array:
    visible = queries.matter[:, None] & (context.log_weights != -math.inf)[None]
    if layer.causal or layer.window is not None:
        assert queries.positions is not None and context.positions is not None
        offsets = queries.positions[:, :1] - context.positions[None, :, 0]
        visible = visible & (abs(offsets) < (layer.window or math.inf))
        visible = visible & ((offsets >= 0) | (not layer.causal))
    return visible


def _log_softmax(scores: Array, log_weights: Array, visible: Array) -> Array:
    """A query that sees no key gets no shares."""
    xp = library(scores)
    sees = visible.any(1, keepdims=True)

    def lowered(terms: Array) -> Array:
        terms = xp.where(visible, terms, -xp.inf)
        return terms - xp.where(sees, constant(terms).max(1, keepdims=True), 0)

    # Beside a large score, the weights would be rounded away.
    terms = lowered(lowered(scores) + log_weights[None, :, None])
    return terms - xp.log(xp.where(sees, xp.exp(terms).sum(1, keepdims=True), 1))


def _turns(layer: Attention, tokens: Tokens) -> Array | None:
    if not isinstance(layer.encoding, Rotary):
        return None
    axes = identities(tokens.points, len(tokens.points), layer.key.weight.shape[2])
    return _by_the_layer(Rotary._turn, layer.encoding, axes, tokens.positions)


def _score_bias(layer: Attention, queries: Tokens, context: Tokens) -> Array:
    if layer.encoding is None or layer.encoding._score_bias is None:
        return 0.0
    bias = _by_the_layer(
        lambda encoding, *positions: encoding._score_bias(None, None, *positions),
        layer.encoding,
        queries.positions,
        context.positions,
    )
    return bias.transpose(1, 2, 0)


def _by_the_layer(f: Callable[..., Array], *arguments: Any) -> Array:
    """Run an encoding's own JAX code, in float64 if the arguments are on the host."""
    if library(*jax.tree.leaves(arguments)) is jnp:
        return f(*arguments)
    with true_float64(), jax.ensure_compile_time_eval():
        return np.asarray(f(*jax.tree.map(jnp.asarray, arguments)))
