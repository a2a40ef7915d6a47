"""The certificate for any reweighting, pruning or merging of a cloud's tokens."""

import dataclasses
import math

from measureformer.bounds._arrays import Array, library
from measureformer.bounds._circuit import Circuit, evaluate
from measureformer.bounds._numbers import (
    largest,
    log,
    log_add,
    log_sum,
    log_times,
    read_number,
    round_up,
    saturating,
    times,
)
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered, Pooling
from measureformer.bounds._softmax import (
    Head,
    Softmax,
    added,
    blur,
    diameter,
    log_steepest,
    pooled,
    read_cloud,
    through,
)
from measureformer.core import Cloud, Layer, Measure


@saturating
def log_hull_lipschitz(
    layer: Layer, mu: Measure, *, margin: float = 0.0, queries: Measure | None = None
) -> float:
    """Return log L, where W1(Fμ, Fν) ≤ L · W1(μ, ν) for every ν on the hull of μ. Proven.

    One side is `mu` itself. The other is any measure whose tokens lie within `margin` of the
    convex hull of `mu`'s: reweighted, pruned, merged or jittered. For attention with a skip,

        L = 1 + Σₕ d_V d_A / 4 + maxⱼ Σₕ Σᵢ wᵢ kᵢⱼ e^(r|tᵢ|) (v + d_V |tᵢ|),

    where wⱼkᵢⱼ is the attention from token i to token j, tᵢ is query i's tilt, r is the margin,
    and d_V and d_A are the diameters of the hull under V and A. The result is this project's own.

    **The hull is taken where attention reads the tokens.** In a pre-norm block, the *normalised*
    tokens of ν must lie within `margin` of the hull of the normalised tokens of `mu`. Reweighting
    and pruning always meet this; merging tokens before the norm need not.

    Under `jit`, `vmap` and `grad` it is computed in JAX's float type, and a bad value gives `inf`.

    Args:
        layer: A layer or block that is one attention deep: norms, MLPs and skips may come before
            and after, and so may a mean `Pool`, but no attention may take its context from
            another or from a `Pool`.
        mu: The cloud, of at most 32,768 tokens. Padding is not part of the hull.
        margin: r.
        queries: For cross-attention, queries that stay fixed while the context changes.

    Returns:
        The natural logarithm.

    Raises:
        NotCovered: For a mask, a second attention layer, a `Pool` that goes by position, a position
            encoding, a gated MLP or a layer of your own. `log_local_lipschitz` covers the first
            three.

    Examples:
        >>> from measureformer.core import Attention, Residual
        >>> add_mean = Residual(Attention.from_matrices([[0.0]], [[1.0]]))
        >>> round(math.exp(log_hull_lipschitz(add_mean, Measure([0.0, 1.0]))), 6)
        2.0
    """
    return evaluate(_log_constant, layer, mu, read_number(margin, "margin"), queries)


def _log_constant(circuit: Circuit, mu: Measure, margin: Array, queries: Measure | None) -> Array:
    xp = circuit.xp
    context = _Hull(read_cloud(mu, "mu", xp), xp.asarray(0.0), margin)
    if queries is None:
        return round_up(circuit.run(context).log_gain)
    fixed = _Hull(read_cloud(queries, "queries", xp), xp.asarray(-math.inf), margin)
    return round_up(circuit.run(context, fixed).log_gain)


@dataclasses.dataclass(frozen=True)
class _Hull:
    """The tokens of μ, which are on average within e^log_gain · W1(μ, ν) of those of ν."""

    cloud: Cloud
    log_gain: Array
    margin: Array
    barred: str = ""  # names the attention that may no longer take these tokens as its context

    def attend(self, layer: Heads, context: "_Hull") -> "_Hull":
        _require_unmasked(layer)
        if context.barred:
            raise NotCovered(
                f"The hull certificate does not cover {context.barred}, whose tokens may have left "
                "the hull. Pass one block, such as model[0], or use log_local_lipschitz."
            )
        xp, softmax = library(self.cloud.points), Softmax(layer, context.cloud, self.cloud)

        def on_head(head: Head) -> tuple[Array, Array, Array]:
            def on_block(log_shares: Array, log_senders: Array) -> tuple[Array, Array]:
                log_sent = log_sum(log_senders[:, None] + log_shares)
                return xp.exp(log_shares) @ head.contents, log_sent

            value_span = diameter(head.values) + 2 * head.v * self.margin
            pull_span = diameter(head.pulls) + 2 * head.a * self.margin
            log_slopes = log(head.v + value_span * head.tilts)
            log_slopes += (self.margin + softmax.blur) * head.tilts
            means, log_sent = softmax.over_queries(
                head, on_block, self.cloud.log_weights + log_slopes
            )
            return means, log_sent, times(value_span, pull_span / 4)

        means, log_sent, query_gains = softmax.over_heads(on_head)
        log_context = log_steepest(log_sum(log_sent), context.cloud)
        log_gain = log_add(
            log_times(log_context, context.log_gain),
            log_times(log(query_gains.sum()), self.log_gain),
        )
        return _Hull(softmax.output(means), log_gain, self.margin, "a second Attention")

    def pool(self, layer: Pooling, context: "_Hull") -> "_Hull":
        _require_unmasked(layer)
        cloud = pooled(layer.log_shares(context.cloud), context.cloud, self.cloud)
        return _Hull(cloud, context.log_gain, self.margin, "Attention after a Pool")

    def transform(self, layer: Map) -> "_Hull":
        return self._scaled(through(layer, self.cloud), log(layer.lipschitz))

    def normalise(self, layer: Normaliser) -> "_Hull":
        cloud = through(layer, self.cloud)
        # Dunkl-Williams: the slope from x to any z is at most 2G / (σ(x) + σ(z)).
        least = -largest(-layer.least_deviation(self.cloud.points, blur(self.cloud)))
        log_slope = log_times(log(2 * layer.gain), -log(least + math.sqrt(layer.eps)))
        return self._scaled(cloud, log_slope)

    def add(self, other: "_Hull") -> "_Hull":
        cloud, log_gain = added(self.cloud, other.cloud), log_add(self.log_gain, other.log_gain)
        return _Hull(cloud, log_gain, self.margin, self.barred or other.barred)

    def _scaled(self, cloud: Cloud, log_slope: Array) -> "_Hull":
        return _Hull(cloud, log_times(log_slope, self.log_gain), self.margin, self.barred)


def _require_unmasked(layer: Heads | Pooling) -> None:
    if layer.masked:
        raise NotCovered(
            f"The hull certificate does not cover {layer.mask_name}, which is discontinuous in W1. "
            "Use log_local_lipschitz, which keeps each token at its position."
        )
