"""The certificate for any reweighting, pruning or merging of a cloud's tokens."""

import dataclasses
import math

import numpy as np

from measureformer.bounds._circuit import Circuit
from measureformer.bounds._numbers import as_number, log_sum, log_times, round_up, saturating
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered
from measureformer.bounds._softmax import (
    Softmax,
    added,
    read_cloud,
    row_blocks,
    squared_distances,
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

    Args:
        layer: A layer or block that is one attention deep: norms, MLPs and skips may come before
            and after, but no attention may take its context from another.
        mu: The cloud, of at most 32,768 tokens. Padding is not part of the hull.
        margin: r.
        queries: For cross-attention, queries that stay fixed while the context changes.

    Returns:
        The natural logarithm.

    Raises:
        NotCovered: For a mask, a second attention layer, a position encoding, a gated MLP or a
            layer of your own. `log_local_lipschitz` covers the first two.

    Examples:
        >>> from measureformer.core import Attention, Residual
        >>> add_mean = Residual(Attention.from_matrices([[0.0]], [[1.0]]))
        >>> round(math.exp(log_hull_lipschitz(add_mean, Measure([0.0, 1.0]))), 6)
        2.0
    """
    margin = as_number(margin, "margin")
    circuit = Circuit(layer)
    context = _Hull(read_cloud(mu, "mu"), 0.0, margin, attended=False)
    if queries is None:
        return round_up(circuit.run(context).log_gain)
    fixed = _Hull(read_cloud(queries, "queries"), -math.inf, margin, attended=False)
    return round_up(circuit.run(context, fixed).log_gain)


@dataclasses.dataclass(frozen=True)
class _Hull:
    """The tokens of μ, which are on average within e^log_gain · W1(μ, ν) of those of ν."""

    cloud: Cloud
    log_gain: float
    margin: float
    attended: bool

    def attend(self, layer: Heads, context: "_Hull") -> "_Hull":
        _require_covered(layer, context)
        log_received = np.full(len(context.cloud), -np.inf)
        query_gain, output = 0.0, layer.constant
        for head in layer.heads:
            softmax = Softmax(layer, head, context.cloud, self.cloud)
            value_span = _diameter(softmax.values) + 2 * head.v * self.margin
            pull_span = _diameter(softmax.pulls) + 2 * head.a * self.margin
            query_gain += value_span * pull_span / 4
            tilts = softmax.tilt_lengths
            log_slopes = self.margin * tilts + np.log(head.v + value_span * tilts)
            log_senders = self.cloud.log_weights + log_slopes
            means = []
            for rows, log_shares in softmax.blocks():
                means.append(np.exp(log_shares) @ softmax.values)
                log_sent = log_sum(log_senders[rows, None] + log_shares)
                log_received = np.logaddexp(log_received, log_sent)
            output = output + softmax.output(np.concatenate(means))
        log_context = np.max(log_received - context.cloud.log_weights)
        log_gain = np.logaddexp(
            log_times(log_context, context.log_gain), log_times(np.log(query_gain), self.log_gain)
        )
        return _Hull(self.cloud.at(output), log_gain, self.margin, attended=True)

    def transform(self, layer: Map) -> "_Hull":
        return self._scaled(through(layer, self.cloud), np.log(layer.lipschitz))

    def normalise(self, layer: Normaliser) -> "_Hull":
        cloud = through(layer, self.cloud)
        # Dunkl-Williams: the slope from x to any z is at most 2G / (σ(x) + σ(z)).
        deviations = layer.least_deviation(self.cloud.points).min() + math.sqrt(layer.eps)
        return self._scaled(cloud, log_times(np.log(2 * layer.gain), -np.log(deviations)))

    def add(self, other: "_Hull") -> "_Hull":
        log_gain = np.logaddexp(self.log_gain, other.log_gain)
        attended = self.attended or other.attended
        return _Hull(added(self.cloud, other.cloud), log_gain, self.margin, attended)

    def _scaled(self, cloud: Cloud, log_slope: float) -> "_Hull":
        return dataclasses.replace(self, cloud=cloud, log_gain=log_times(log_slope, self.log_gain))


def _require_covered(layer: Heads, context: _Hull) -> None:
    if layer.masked:
        raise NotCovered(
            f"The hull certificate does not cover {layer.mask_name}, which is discontinuous in W1. "
            "Use log_local_lipschitz, which keeps each token at its position."
        )
    if context.attended:
        raise NotCovered(
            "The hull certificate does not cover a second Attention, whose tokens may have left "
            "the hull. Pass one block, such as model[0], or use log_local_lipschitz."
        )


def _diameter(points: np.ndarray) -> float:
    blocks = row_blocks(len(points), len(points))
    return math.sqrt(max(squared_distances(points[rows], points).max() for rows in blocks))
