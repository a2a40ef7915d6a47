"""Attention by a Gaussian kernel with no softmax, which is Lipschitz in W1 on the whole space."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from measureformer._base import require_positive, require_sizes
from measureformer.bounds import Constants
from measureformer.core import Layer, Measure, as_weight, kernel_for, require_measure
from measureformer.stable._numbers import (
    larger,
    length,
    share_within,
    smaller,
    spectral_bound,
    widest,
)
from measureformer.stable._step import step_constant, step_share

_DIP = 2 * math.exp(-1.5)  # the derivative of z e^(-|z|²/2) has its eigenvalues in [-_DIP, 1]
_FAR = 64.0  # bandwidths, at which the kernel is 0 even in float64


class GaussianAttention(Layer, tag="gaussian-attention"):
    """Pull each token towards its neighbours, in proportion to their mass.

    With κₕ(z) = z exp(-|z|²/2sₕ²), the tied layer is a gradient step on an interaction energy:

        Γ(μ, x) = x - Σₕ ηₕ Kₕᵀ ∫ κₕ(Kₕ(x - y)) dμ(y).

    It includes its skip connection. One head with |K| = 1 and η = 0.5, 1, 2 or 3 has the constant
    1.45, 1.89, 3 or 5, whatever its bandwidth. The untied layer is for cross-attention, and has
    no skip:

        Γ(μ, x) = Σₕ ηₕ Oₕ ∫ κₕ(Qₕx - Kₕy + βₕ) dμ(y).

    Memory is linear in the number of tokens. The proofs are this project's own.

    Args:
        key: K, `[d, h, e]`.
        steps: η, `[h]`. A negative one repels.
        log_bandwidths: log s, `[h]`.
        query: Q, `[d_query, h, e]`; None if the layer is tied.
        out: O, `[h, e, d_out]`; likewise.
        bias: β, `[h, e]`; likewise.
        causal: A query sees only keys at its own position or before. The constants then hold
            between measures that are compared position by position.

    Examples:
        >>> from measureformer import bounds
        >>> layer = GaussianAttention.init(jax.random.key(0), dim=1, step=1.0)
        >>> [round(x, 2) for x in layer(Measure([-0.5, 0.5, 100.0])).points.ravel().tolist()]
        [-0.3, 0.3, 100.0]
        >>> round(math.exp(bounds.log_lipschitz(layer, radius=math.inf)), 3)
        1.893
    """

    key: jax.Array
    steps: jax.Array
    log_bandwidths: jax.Array
    query: jax.Array | None = None
    out: jax.Array | None = None
    bias: jax.Array | None = None
    causal: bool = False

    def __post_init__(self) -> None:
        arrays = {name: as_weight(getattr(self, name), name) for name in self._data_fields}
        self._assign(**arrays)
        shapes = {name: array.shape for name, array in arrays.items() if array is not None}
        heads = self.key.shape[1:]
        fits = len(heads) == 2 and shapes["steps"] == shapes["log_bandwidths"] == heads[:1]
        if len(shapes) > 3:
            fits &= len(shapes) == 6 and (
                shapes["query"][1:] == shapes["out"][:-1] == shapes["bias"] == heads
            )
        if not fits:
            raise ValueError(
                "GaussianAttention needs key [d, h, e], steps [h] and log_bandwidths [h], and if "
                f"it is untied query [d_query, h, e], out [h, e, d_out] and bias [h, e]: {shapes}."
            )

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        heads: int = 1,
        head_dim: int | None = None,
        bandwidth: float = 1.0,
        step: float = 0.5,
        tied: bool | None = None,
        query_dim: int | None = None,
        out_dim: int | None = None,
        causal: bool = False,
        dtype: Any = float,
    ) -> "GaussianAttention":
        """Draw an orthogonal matrix for each head.

        Args:
            key: A random key.
            dim: The context's dimension.
            heads: The number of heads.
            head_dim: The dimension in which a head measures distance; `dim` by default.
            bandwidth: How far a token sees, in the points' unit. Several heads spread evenly, in
                logarithm, between half and twice this.
            step: The sum of the heads' steps.
            tied: By default the layer is tied unless `query_dim` or `out_dim` is given.
            query_dim: The queries' dimension; `dim` by default.
            out_dim: `query_dim` by default.
            causal: As in the constructor.
            dtype: The weights' type.
        """
        has_own_dims = (query_dim, out_dim) != (None, None)
        if tied and has_own_dims:
            raise ValueError("A tied layer keeps its dimension: drop query_dim and out_dim.")
        head_dim = dim if head_dim is None else head_dim
        query_dim = dim if query_dim is None else query_dim
        out_dim = query_dim if out_dim is None else out_dim
        require_sizes(dim=dim, heads=heads, head_dim=head_dim, query_dim=query_dim, out_dim=out_dim)
        require_positive(bandwidth=bandwidth)

        def draw(key: jax.Array, size: int) -> jax.Array:
            matrices = jax.random.orthogonal(key, size, (heads,), m=head_dim)
            return matrices.swapaxes(0, 1).astype(dtype)

        octaves = (2 * jnp.arange(heads) + 1) / heads - 1
        log_bandwidths = (jnp.log(bandwidth) + math.log(2) * octaves).astype(dtype)
        shared = draw(key, dim), jnp.full(heads, step / heads, dtype), log_bandwidths
        if tied or (tied is None and not has_own_dims):
            return cls(*shared, causal=causal)
        # With equal dimensions it starts as a tied layer's pull, for `Residual` to add.
        query, out = draw(key, query_dim), -draw(key, out_dim).transpose(1, 2, 0)
        return cls(*shared, query, out, jnp.zeros((heads, head_dim), dtype), causal)

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Attend from the queries `x` to the context `mu`."""
        require_measure(mu)
        x, query = jnp.asarray(x), self.key if self.query is None else self.query
        if (mu.points.shape[1:], x.shape[1:]) != (self.key.shape[:1], query.shape[:1]):
            raise ValueError(
                f"This layer takes a context [n, {len(self.key)}] and queries [m, {len(query)}], "
                f"but got {mu.points.shape} and {x.shape}."
            )
        if self.causal and (mu.positions is None or positions is None):
            raise ValueError(
                "This attention is causal, so the context and the queries need positions: "
                "mf.Measure(points, positions=jnp.arange(n))."
            )
        wide = widest(self, mu.points, x)
        with jax.default_matmul_precision("highest"):
            q, k = (
                jnp.tensordot(x.astype(wide), query, 1),
                jnp.tensordot(mu.points, self.key.astype(wide), 1),
            )
            q = q if self.bias is None else q + self.bias[None]
            pulls = self.steps[None, :, None] * self._pulls(q, k, mu, positions)
            if self.out is None:
                y = x - jnp.einsum("mhe,dhe->md", pulls, self.key)
            else:
                y = jnp.tensordot(pulls, self.out, 2)
        return y.astype(jnp.result_type(x, mu.points, self.key))

    def _pulls(
        self, q: jax.Array, k: jax.Array, mu: Measure, positions: jax.Array | None
    ) -> jax.Array:
        """Return ∫ κ(q - k) dμ for each query and head.

        Softmax divides by the kernel's mass. One more key, of score 0 and mass 1, reveals that
        divisor, and keeps it between 1 and 2.
        """
        bandwidths = jnp.exp(self.log_bandwidths.astype(q.dtype))[:, None, None, None]

        def scores(q: jax.Array, k: jax.Array, *_: jax.Array) -> jax.Array:
            # From differences, since |q|² - 2q·k + |k|² would lose every digit far from the origin.
            gaps = q.swapaxes(0, 1)[:, :, None, :-1] - k.swapaxes(0, 1)[:, None, :, :-1]
            gaps = jnp.clip(gaps, -_FAR * bandwidths, _FAR * bandwidths) / bandwidths
            return -k[..., -1].T[:, None] * jnp.sum(gaps * gaps, axis=-1) / 2

        keys = jnp.pad(_with_ones(k), ((1, 0), (0, 0), (0, 0)))
        order = {}
        if self.causal and positions is not None and mu.positions is not None:
            own, others = (p.reshape(len(p), -1)[:, 0] for p in (positions, mu.positions))
            first = jnp.minimum(own.min(), others.min())
            order = {"q_positions": own, "k_positions": jnp.append(first, others)}
        sums = kernel_for(mu)(
            _with_ones(q),
            keys,
            keys,
            jnp.pad(jax.nn.log_softmax(mu.log_weights.astype(q.dtype)), (1, 0)),
            scale=0.0,
            causal=self.causal,
            score_bias=scores,
            **order,
        )
        return (q * sums[..., -1:] - sums[..., :-1]) / (1 - sums[..., -1:])

    def global_constants(self) -> Constants:
        """Return the layer's proven constants."""
        if self.query is None or self.out is None or self.bias is None:
            push, pull = self._curvature()
            context = larger(push, pull)
            both = larger(*step_constant(*self._corners(push, pull)))
            # A pair that is seen one way only does not share its pull.
            both = larger(both, 1 + context) if self.causal else both
            return Constants(larger(1 + push, pull - 1), context, both, offset=0.0)
        wide = self.out.astype(widest(self))
        out = spectral_bound(jax.lax.collapse(self.steps[:, None, None] * wide, 0, 2))
        query, key = (spectral_bound(w.reshape(len(w), -1)) for w in (self.query, self.key))
        return Constants(out * query, out * key, offset=out * length(self.bias))

    def _curvature(self) -> tuple[jax.Array, jax.Array]:
        """Return (push, pull), with the Jacobian of a pair's force between -push and pull."""
        key, steps = (array.astype(widest(self)) for array in (self.key, self.steps))

        def summed(shares: jax.Array) -> jax.Array:
            return spectral_bound(
                jnp.einsum("dhe,h,fhe->df", key, shares, key, precision="highest")
            )

        return summed(jnp.maximum(-steps, _DIP * steps)), summed(jnp.maximum(steps, -_DIP * steps))

    def _corners(self, push: jax.Array, pull: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the two worst cases.

        At any gap, the shares of its push and its pull that one head reaches sum to at most
        e^(_DIP / 2) = 1.24998. The constant is convex, so the corners of that region decide.
        """
        other = 0.25 if len(self.steps) == 1 else 1
        return jnp.stack([push, other * push]), jnp.stack([other * pull, pull])

    def _within(self, budget: float) -> Self:
        if self.query is not None:
            known = self.global_constants()
            return self.replace(
                steps=self.steps * share_within(known.queries + known.context, budget)
            )
        push, pull = self._curvature()
        share = smaller(*step_share(*self._corners(push, pull), budget))
        if self.causal:
            share = smaller(share, share_within(larger(push, pull), budget - 1))
        return self.replace(steps=self.steps * share)

    @property
    def _least_constant(self) -> float:
        return float(self.query is None)

    @property
    def _reads_positions(self) -> bool:
        return self.causal


def _with_ones(x: jax.Array) -> jax.Array:
    return jnp.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1)
