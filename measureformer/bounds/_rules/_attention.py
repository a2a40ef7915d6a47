"""How far attention can stray from its linearisation. The indices are those of `_heads`.

A tilde in docs/proofs.md, and `centred` here, subtracts the mean under a query's shares.
"""

import math

from measureformer.bounds._arrays import (
    Array,
    contract,
    in_blocks,
    length,
    library,
    root,
    rows_at_once,
    slack,
    tiny,
)
from measureformer.bounds._matrices import eigenvalue_bound, enclose, identities, outer, trace
from measureformer.bounds._numbers import largest
from measureformer.bounds._rules._heads import NARROW, Heads, Projection
from measureformer.bounds._rules._rule import CAP, ENTRYWISE, Cost, Form, balance, times
from measureformer.core import Attention

# Up to so many keys, each weighs the others' scores by the heads that matter to it. That costs n³.
_FOCUSED = 128


class AttentionRule(Heads):
    """Attention, with any mask, grouping of heads or position encoding."""

    @staticmethod
    def cost(layer: Attention, n: int) -> Cost:
        heads, _, out_dim = layer.out.weight.shape
        d = max(len(layer.query.weight), len(layer.key.weight), out_dim)
        inner = heads * max(layer.key.weight.shape[2], layer.value.weight.shape[2])
        push = 4 * n * d * inner + n * n * (4 * inner + 6 * ENTRYWISE * heads)
        push += 12 * ENTRYWISE * n * inner
        pairs = n * n * (9 * inner**2 + ENTRYWISE * heads * (10 * inner + 60 * heads + 50))
        form = 3 * d * inner * (d + 8 * ENTRYWISE) + 2 * n * inner**2 / heads
        return Cost(
            width=max(d, inner),
            push=n * d * (n * d + 4 * ENTRYWISE) if d <= NARROW else push,
            curvature=n * n * (form + 1000 * ENTRYWISE * heads),
            ellipsoids=pairs
            + min(n, _FOCUSED) ** 3 * (heads**2 + 5 * ENTRYWISE)
            + 20 * n * d * inner**2,
            kept=n * n * (2 * heads + d * d * (d <= NARROW)),
        )

    def curvature(self, costs: Array, *typical: Array) -> Form:
        # There are two stages: the scores, and then (scores, values) ↦ Σ softmax · value.
        xp, p, q = library(costs), self.p, self.q
        keys, values = self.centred(self.k), self.centred(self.v)
        metric = contract("ihfb,hgb->ihfg", contract("hfa,iab->ihfb", self.out, costs), self.out)
        ell = root(largest(xp.where(self.visible, _squares(values, metric), 0).mT))
        spread = metric @ contract("ijhf,ijhg->ihfg", p[..., None] * values, values)
        lam, mu = self._balances(metric, ell, keys, *typical)

        # Each score's move is capped at `reach`, under which no share exceeds `most`.
        log_p, price = xp.where(self.visible, self.log_p, 0), (ell + lam)[:, None]
        y = xp.logaddexp(0, math.log(CAP / 2) - (xp.log(price) + log_p) / 2)
        reach = 2 * y * (1 - xp.log1p(y) / (2 + y))
        most = xp.maximum(xp.exp(xp.minimum(log_p + reach, 0)), CAP**2 / (price * reach**2))
        # With one key in sight, attention is linear.
        curved = self.visible.sum(1) > 1
        most = xp.minimum(most, 1) * (self.visible & curved[:, None])
        omega = ell * (1 + xp.clip(2 * (most.sum(1) - 1), 0, 1)) + lam
        bilinear = root(root((spread * spread.mT).sum((2, 3))) + omega) * curved

        eye = identities(q, 1, q.shape[2])[None]
        pulls = (omega[:, None] * most)[..., None] * keys
        on_query = contract("ijhe,ijhf->ihef", pulls, keys) + (bilinear * mu)[..., None, None] * eye
        on_keys = omega[..., None, None] * outer(q) + (bilinear / mu)[..., None, None] * eye
        pulls = pulls - p[..., None] * pulls.sum(1, keepdims=True)
        weights = self.query.matrices(len(q))
        return {
            (0, 0): self.query.pull(contract("iahe,ihef->iahf", weights, on_query)),
            (1, 0): _lifted(pulls[..., None] * q[:, None, :, None], self.query, self.key),
            (1, 1): _lifted(self._centred_form(most, on_keys), self.key, self.key)
            + _lifted(self._centred_form(most, metric / lam[..., None, None]), *[self.value] * 2),
        }

    def _balances(
        self, metric: Array, ell: Array, keys: Array, queries: Array, context: Array
    ) -> tuple[Array, Array]:
        """Return λ, between the moves of scores and values, and μ, between queries and keys."""
        weights = self.p + 1e-4 * self.visible

        def sizes(dq: Array, dk: Array, dv: Array) -> Array:
            # Where tokens coincide, centring alone would leave rounding to set the balances.
            dq, dk, dv = dq[0], *(self.centred(move[0]) + move / 100 for move in (dk, dv))
            scores = (dq[:, None] * keys + self.q[:, None] * dk).sum(-1)
            squares = _squares(dv, metric), scores**2, (dk**2).sum(-1)
            means = [(weights * square).sum(1) for square in squares]
            return library(dq).stack([*means, (dq**2).sum(-1)])[None]

        moves = self.query.push(queries), self.key.push(context), self.value.push(context)
        found = in_blocks(sizes, *(move.swapaxes(0, 1) for move in moves), size=1)
        of_values, of_scores, of_keys, of_queries = found.mean(0)
        return balance(of_values, of_scores, root(ell**2 + of_values)), balance(of_keys, of_queries)

    def _centred_form(self, weights: Array, forms: Array) -> Array:
        """Return Σᵢ Σⱼ weightᵢⱼ |ỹⱼ|² in query i's form, as blocks `[n, n, h, e, e]` in the y."""
        halved = weights - self.p * weights.sum(1, keepdims=True) / 2
        mixed = contract("ijhef,ilh->jlhef", halved[..., None, None] * forms[:, None], self.p)
        eye = identities(forms, 1, len(mixed))[0, :, :, None, None, None]
        # The three terms cancel on a move that all keys share, so rounding could leave less than 0.
        own = weights + slack(forms) * (weights + self.p * weights.sum(1, keepdims=True))
        return eye * contract("ijh,ihef->jhef", own, forms)[None] - mixed - mixed.swapaxes(0, 1)

    def own_jacobian(self) -> Array:
        return self.jacobian_by_own(as_key=self.is_self)

    def from_others(self, context: Array) -> Array:
        xp, (n, heads, width) = library(context), self.k.shape
        keys, values = self._keys_and_values(context)
        mixed = _by_heads(context, self.value, self.key, "gfjhe")
        value_sizes = self._value_sizes(values)

        def on_rows(rows: Array) -> Array:
            p, q, v = self.p[rows], self.q[rows], self.centred(self.v, rows)
            if self.is_self:
                p = p * (rows[:, None] != xp.arange(n)[None])[..., None]
            scores = _pairings(outer(q.reshape(len(q), -1)).reshape(-1, *[heads, width] * 2), keys)
            sizes = root((p * p * (value_sizes + _diagonal(scores) * self._squares(v))).sum(-1))
            weights = outer(p) / sizes[..., None, None]
            half = contract("igf,gfjhe->gijhe", q, mixed)
            half += (scores / 2).transpose(3, 0, 1, 2)[..., None] * v[None]
            half *= weights.transpose(3, 0, 1, 2)[..., None]
            half = contract("gijhe,ijgf->ihegf", half, v)
            total = half + half.transpose(0, 3, 4, 1, 2)
            total += contract("ijhg,hgjef->ihegf", weights, values)
            return sizes.sum(1)[:, None, None] * self._at_output(total)

        return self.by_queries(on_rows, heads * self.v.size // 2 + self.out.size)

    def remainder(self, *ellipsoids: Array) -> list[Array]:
        xp, (queries, context), (n, heads, _) = library(self.q), ellipsoids, self.k.shape
        keys, values = self._keys_and_values(context)
        value_sizes = self._value_sizes(values)
        own_values = values.diagonal(axis1=0, axis2=1).transpose(3, 0, 1, 2).copy()

        def on_rows(rows: Array) -> list[Array]:
            p, q, k, v = (
                self.p[rows],
                self.q[rows],
                *(self.centred(x, rows) for x in (self.k, self.v)),
            )
            moves = _through_heads(queries[rows], *[self.query.take(rows)] * 2)
            # The ellipsoids, over heads, of δq·k̃, of q·δk and of δq·δk.
            by_query = xp.einsum("igjhe,ijhe->ijhg", contract("ijgf,igfhe->igjhe", k, moves), k)
            by_key = _pairings(outer(q.reshape(len(q), -1)).reshape(moves.shape), keys)
            by_both = _pairings(moves, keys)
            sizes = self._squares(v)

            focus = p * p * value_sizes
            focus = focus / (focus.sum(-1, keepdims=True) + tiny(focus) ** 0.5) + 1e-4
            scores = _centred_scores(p, by_query, enclose(by_key, by_both), focus)
            on_moves = outer(p) * scores
            on_values = outer(p) * enclose(by_both, scores * scores / 4, metric=focus)
            t1, t2 = (
                root((_diagonal(form) * size).sum(-1))[..., None, None]
                for form, size in ((on_moves, value_sizes), (on_values, sizes))
            )
            half = (on_values / t2).transpose(3, 0, 1, 2)[..., None] * v[None]
            second = contract("gijhe,ijgf->ihegf", half, v)
            second = second + contract("ijhg,hgjef->ihegf", on_moves / t1, values)
            second = (t1 + t2).sum(1) * self._at_output(second)

            reaches = (root(_diagonal(form)) for form in (by_query, by_key, by_both))
            along, around, excess = _higher_orders(self.log_p[rows], p, *reaches)
            covariance = excess[..., None, None] * self.covariance(rows)
            own_moves = moves.diagonal(axis1=1, axis2=3).transpose(0, 3, 1, 2)
            of_query = covariance.mT @ own_moves @ covariance
            t_query = root((of_query * self._output_gram()[None]).sum((2, 3)))
            rest = contract("ijhe,ijhf->ihef", (along / root(sizes))[..., None] * v, v)
            rest = rest + contract("ijh,hjef->ihef", around / root(value_sizes), own_values)
            rest = rest + of_query / t_query[..., None, None]
            total = (along * root(sizes) + around * root(value_sizes)).sum((1, 2)) + t_query.sum(1)
            rest = contract("iheb,hea->iab", contract("ihef,hfb->iheb", rest, self.out), self.out)
            return [second, total[:, None, None] * rest]

        return self.by_queries(
            on_rows,
            heads * self.v.size // 2
            + self.out.size
            + 4 * min(n, _FOCUSED) ** 2
            + 16 * n * heads**2,
        )

    def drift(self, query_radii: Array, radii: Array) -> tuple[Array, Array]:
        """Bound how far the Jacobian's blocks change, by the query `[m]` and the context `[m, n]`.

        Each token stays within its radius. There must be no rotation.
        """
        xp, (queries, keys) = library(radii), (self.query.weight, self.key.weight)
        a = _spectral_bound(contract("ahe,bhe->hab", queries, keys))[None, None]
        v = _spectral_bound(contract("ahf,hfb->hab", self.value.weight, self.out))[None, None]
        r = radii[None, :, None]

        def on_rows(rows: Array) -> tuple[Array, Array]:
            p, own = self.p[rows], query_radii[rows][:, None, None]
            ell = length(contract("ijhf,hfb->ijhb", self.centred(self.v, rows), self.out))
            k = length(contract("ijhe,ahe->ijha", self.centred(self.k, rows), queries))
            tilt = length(contract("ihe,ahe->iha", self.q[rows], keys))[:, None]
            longest = tilt + a * own
            reach = k * own + longest * r
            gain = -xp.expm1(-reach) * xp.exp(self.log_p[rows] + reach)
            change = gain * _of_the_others(p) + (p + gain) * _of_the_others(gain)
            most = p + change
            values = (change * ell + most * v * r).sum(1, keepdims=True)
            pulls = (change * k + most * a * r).sum(1, keepdims=True)
            by_context = change * (v + ell * tilt) + most * (
                (v * r + values) * longest + ell * a * own
            )
            by_query = change * ell * k + most * (v * r * (k + a * r) + ell * a * r)
            return by_query.sum((1, 2)) + (values * pulls).sum((1, 2)), by_context.sum(2)

        return self.by_queries(on_rows, len(radii) * keys.size)

    def _keys_and_values(self, context: Array) -> tuple[Array, Array]:
        return _by_heads(context, self.key, self.key), _by_heads(context, self.value, self.value)

    def _output_gram(self) -> Array:
        return self.out @ self.out.mT

    def _squares(self, values: Array) -> Array:
        """The squared length at the output of each head's part of `[m, n, h, f]`."""
        return (contract("ijhf,hfg->ijhg", values, self._output_gram()) * values).sum(-1)

    def _value_sizes(self, values: Array) -> Array:
        """The trace at the output of each head's part of each value's ellipsoid, `[1, n, h]`."""
        return library(values).einsum("hhjef,hef->jh", values, self._output_gram())[None]

    def _at_output(self, heads: Array) -> Array:
        """Take ellipsoids `[m, h, f, h, f]` through the output's weight."""
        out = self.out.reshape(-1, self.out.shape[2])
        return out.T[None] @ times(heads.reshape(-1, len(out), len(out)), out)


def _diagonal(matrices: Array) -> Array:
    return matrices.diagonal(axis1=-2, axis2=-1)


def _squares(vectors: Array, metric: Array) -> Array:
    return (contract("ijhf,ihfg->ijhg", vectors, metric) * vectors).sum(-1)


def _spectral_bound(matrices: Array) -> Array:
    return root(eigenvalue_bound(matrices @ matrices.mT, 5))


def _of_the_others(terms: Array) -> Array:
    """Sum over all keys but each one. The difference could lose the small terms."""
    total = terms.sum(1, keepdims=True)
    return total - terms + slack(terms) * total


def _lifted(blocks: Array, left: Projection, right: Projection) -> Array:
    """Take a form in heads, `[l, m, h, e, f]`, to one in tokens, `[m, l, d_left, d_right]`."""
    blocks = left.turn(blocks.mT, back=True)

    def on_rows(rows: Array) -> Array:
        half = contract("lmhfe,ahe->mlahf", blocks[:, rows], left.weight)
        pulled = right.take(rows).pull(half.reshape(len(rows), -1, *half.shape[3:]))
        return pulled.reshape(*half.shape[:3], -1)

    rows = library(blocks).arange(blocks.shape[1])
    return in_blocks(on_rows, rows, size=rows_at_once(len(blocks) * left.weight.size))


def _through_heads(ellipsoids: Array, left: Projection, right: Projection) -> Array:
    """Return each token's ellipsoid between two projections, `[n, h, e, g, f]`."""
    half = left.push(ellipsoids)
    whole = right.push(half.reshape(*half.shape[:2], -1).mT)
    return whole.reshape(len(whole), *half.shape[2:], *whole.shape[2:])


def _by_heads(ellipsoids: Array, left: Projection, right: Projection, axes: str = "hgjef") -> Array:
    """The same for the keys j, laid out for the products that follow."""

    def on_rows(rows: Array) -> Array:
        return _through_heads(ellipsoids[rows], left.take(rows), right.take(rows))

    rows = library(ellipsoids).arange(len(ellipsoids))
    whole = in_blocks(on_rows, rows, size=rows_at_once(4 * left.weight.size))
    return whole.transpose(["jhegf".index(axis) for axis in axes]).copy()


def _pairings(queries: Array, keys: Array) -> Array:
    """Return the inner product of the blocks of each two heads, `[m, n, h, g]`."""
    return contract("ihegf,hgjef->ijhg", queries, keys).copy()


def _centred_scores(p: Array, by_query: Array, by_key: Array, focus: Array) -> Array:
    """Enclose each key's score less the mean score, as a vector over heads."""
    xp, shared = library(p), outer(p) * by_key
    if p.shape[1] <= _FOCUSED:
        others = 1 - identities(p, 1, p.shape[1])
        sizes = root(focus @ _diagonal(shared).mT)
        of_others = (others / sizes) @ shared.reshape(*p.shape[:2], -1)
        of_others = of_others.reshape(shared.shape) * xp.sum(others * sizes, -1)[..., None, None]
    else:
        sizes = root(trace(shared))[..., None, None]
        of_others = _of_the_others(shared / sizes) * _of_the_others(sizes)
    return enclose(by_query, outer(_of_the_others(p)) * by_key, of_others, metric=focus)


def _higher_orders(
    log_p: Array, p: Array, by_query: Array, by_key: Array, by_both: Array
) -> tuple[Array, Array, Array]:
    """Bound what is past second order: the factors of ṽ, of δv, and of the query's linear term."""
    xp, own = library(p), by_key + by_both
    s = by_query + _of_the_others(p) * own + _of_the_others(p * own)  # at least a score's move
    # p (e^s - 1 - s - s²/2): by a geometric series where the difference would cancel, and through
    # log p elsewhere, since a share that underflows is not masked.
    small = xp.minimum(s, 1)
    series = p * small**3 / (6 - 1.5 * small)
    cubic = xp.where(s < 1, series, xp.exp(log_p + s) - p * (1 + s + s * s / 2))
    quadratic = cubic + p * s * s / 2
    excess = quadratic.sum(1) / (1 + quadratic.sum(1))  # at least 1 - 1/Z
    along = cubic + excess[:, None] * p * (own + s * s / 2)
    return along, quadratic + excess[:, None] * p * (1 + s), excess
