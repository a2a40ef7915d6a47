"""The measurements and bounds of the main report, for one input of a model."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import numpy as np

from measureformer import bounds, probes, sampling
from measureformer.core import MLP, Attention, Cross, Layer, Measure, Norm, Transformer
from measureformer.probes._clouds import on_host
from measureformer.probes._lipschitz import witnesses as witnesses_of_each
from measureformer.probes._maps import Map
from measureformer.probes._tails import least_beta
from measureformer.results._progress import stage
from measureformer.studies._probe._sample import Sample, sample, weight_count
from measureformer.studies._probe_model._attention import log_ball_bound

ALPHA = 2.0
_SLIVER_MOVES = ("split", "teleport", "ghost")

# The searches for slivers and for a Hölder exponent call the model thousands of times.
_SEARCH_WEIGHTS, _SLIVER_TOKENS = 50_000, 128


@dataclasses.dataclass(frozen=True)
class Side:
    """One input of a model. In cross-attention, `other` is the input that stays fixed."""

    name: Literal["tokens", "context", "queries"]
    model: Layer
    input: Sample
    other: Sample | None

    @property
    def f(self) -> Map:
        """The model as a map of this input alone."""
        if self.other is None:
            return self.model
        call = _of_context if self.name == "context" else _of_queries
        return jax.tree_util.Partial(call, self.model, self.other.cloud)

    @property
    def context_and_queries(self) -> tuple[Sample, Sample]:
        """The two inputs, in the model's order."""
        other = self.other or self.input
        return (other, self.input) if self.name == "queries" else (self.input, other)


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Witnessed ratios under the bound that covers their pairs.

    Attributes:
        scope: Which pairs, in words.
        witnessed: The ratio of each kind of move.
        log_bound: The proven constant's logarithm, or None if no result covers the model.
        reason: Why there is none.
    """

    scope: str
    witnessed: dict[str, float]
    log_bound: float | None
    reason: str = ""


@dataclasses.dataclass(frozen=True)
class Findings:
    """All that the report says of one side. What was left out is None, with a note."""

    side: Side
    witnesses: dict[str, probes.Witness]
    margin: float
    comparisons: dict[str, Comparison]
    tails: probes.Tails
    beta: float
    proven_exponent: float | None
    holder: probes.Scaling | None
    sampling: probes.Scaling | None
    notes: dict[str, str]

    def token(self, metric: str) -> int:
        """The worst token's row in the cloud as given."""
        return int(self.side.input.rows[self.witnesses[metric].token])

    def to_dict(self) -> dict[str, Any]:
        """The side's entry in report.json."""
        given = self.side.input
        return {
            "size": len(given.whole.points),
            "dim": given.whole.points.shape[1],
            "probed": len(given.rows),
            "subsample": given.note or None,
            "radius": given.radius,
            "lipschitz": {
                metric: {
                    "ratio": witness.ratio,
                    "derivative": witness.derivative,
                    "token": self.token(metric),
                    "screened": witness.screened,
                }
                for metric, witness in self.witnesses.items()
            },
            "margin": self.margin,
            "bounds": self.comparisons,
            "tails": self.tails,
            "holder": {"beta": self.beta, "proven": self.proven_exponent, "fitted": self.holder},
            "sample_complexity": self.sampling,
            "notes": self.notes,
        }


def measure_side(key: jax.Array, side: Side, seed: int) -> Findings:
    """Run every probe that suits `side`, and compute every bound that covers it."""
    given, notes = side.input, dict[str, str]()
    with stage("local constants"):
        witnesses = {
            "w1": probes.lipschitz(key, side.f, given.cloud, radius=given.radius),
            "w2": probes.lipschitz(key, side.f, given.cloud, metric="w2"),
        }
    # No witness moves a token further than this, so the certificates cover their pairs.
    margin = 1e-3 * float(np.ptp(on_host(given.cloud).points, axis=0).max() or given.radius)
    with stage("bounds and certificates"):
        comparisons = _certificates(key, side, witnesses["w1"].ratio, margin)
    with stage("slivers of mass"):
        witnessed = {"particle": witnesses["w1"].ratio} | _slivers(key, side, seed, notes)
        comparisons["ball"] = _compare(
            f"any two measures within {given.radius:.3g} of the origin"
            + ("" if given.cloud.positions is None else ", position by position"),
            witnessed,
            functools.partial(_log_ball_bound, side),
        )
    tails = probes.tails(side.f, given.cloud)
    beta = _beta(given.cloud)
    return Findings(
        side=side,
        witnesses=witnesses,
        margin=margin,
        comparisons=comparisons,
        tails=tails,
        beta=beta,
        proven_exponent=_proven_exponent(side, notes),
        holder=_holder(key, side, beta, notes),
        sampling=_sampling(key, side, notes),
        notes=notes,
    )


def _of_context(model: Layer, queries: Measure, mu: Measure) -> Measure:
    return model(mu, queries)


def _of_queries(model: Layer, mu: Measure, queries: Measure) -> Measure:
    return model(mu, queries)


def _compare(scope: str, witnessed: dict[str, float], bound: Callable[[], float]) -> Comparison:
    try:
        return Comparison(scope, witnessed, bound())
    except bounds.NotCovered as reason:
        return Comparison(scope, witnessed, None, str(reason))


def _certificates(key: jax.Array, side: Side, ratio: float, margin: float) -> dict[str, Comparison]:
    if side.name == "queries":
        return {}
    mu, model = side.input.cloud, side.model
    options = {"margin": margin, "queries": side.other and side.other.cloud}
    local = _compare(
        f"tokens moved by at most {margin:.2g}, token by token",
        {"particle": ratio},
        lambda: bounds.log_local_lipschitz(model, mu, **options),  # type: ignore[arg-type]
    )
    # Merged tokens may leave the hull if they pass through a norm or an MLP before attention.
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Attention | MLP | Norm))
    direct = bool(parts) and isinstance(parts[0], Attention)
    block, scope = model, f"any reweighting{', merging' if direct else ''} or pruning"
    if isinstance(model, Transformer | Cross) and len(model.layers) > 1:
        # The hull certificate covers one attention, so it takes the chain as far as the second.
        reading = [index for index, layer in enumerate(model.layers) if layer._reads_context]
        if len(reading) > 1:
            block, scope = type(model)(*model.layers[: reading[1]]), f"first block only: {scope}"
            ratio = probes.lipschitz(key, dataclasses.replace(side, model=block).f, mu).ratio
    hull = _compare(
        scope,
        {"particle": ratio},
        lambda: bounds.log_hull_lipschitz(block, mu, **options),  # type: ignore[arg-type]
    )
    return {"local": local, "hull": hull}


def _log_ball_bound(side: Side) -> float:
    context, queries = side.context_and_queries
    return log_ball_bound(
        side.model,
        context.cloud,
        radius=context.radius,
        query_radius=queries.radius,
        side="both" if side.name == "tokens" else side.name,
    )


def _slivers(key: jax.Array, side: Side, seed: int, notes: dict[str, str]) -> dict[str, float]:
    if weight_count(side.model) > _SEARCH_WEIGHTS:
        notes["slivers"] = (
            "Slivers were not searched, as the model is large; probes.lipschitz can do it."
        )
        return {}
    thin = functools.partial(sample, model=side.model, seed=seed, limit=_SLIVER_TOKENS)
    few = thin(side.input.cloud)
    f = dataclasses.replace(side, other=side.other and thin(side.other.cloud)).f
    if few.note:
        notes["slivers"] = f"Slivers were searched on {len(few.rows)} of the probed tokens."
    # A ghost may take any position, which would break the equal masses that a mask's bound needs.
    kinds = _SLIVER_MOVES if few.cloud.positions is None else _SLIVER_MOVES[:2]
    found = witnesses_of_each(key, f, few.cloud, kinds, radius=side.input.radius, tries=24)
    return {moves: witness.ratio for moves, witness in found.items()}


def _beta(mu: Measure) -> float:
    return least_beta(mu, ALPHA) or 1.0  # A point mass at 0 is in every class.


def _proven_exponent(side: Side, notes: dict[str, str]) -> float | None:
    context, queries = side.context_and_queries
    query_beta = None if side.other is None else _beta(queries.cloud)
    try:
        return bounds.holder_exponent(side.model, beta=_beta(context.cloud), query_beta=query_beta)
    except bounds.NotCovered as reason:
        notes["proven_exponent"] = f"No exponent is proven. {reason}"
        return None


def _holder(
    key: jax.Array, side: Side, beta: float, notes: dict[str, str]
) -> probes.Scaling | None:
    mu = side.input.cloud
    if side.other is not None:
        why = "the worst pairs of cross-attention need both inputs to vary"
    elif mu.positions is not None:
        why = "its pairs have no positions"
    elif weight_count(side.model) > _SEARCH_WEIGHTS:
        why = "the model is large; probes.holder can do it"
    else:
        return probes.holder(key, side.f, dim=mu.points.shape[1], beta=beta, alpha=ALPHA)
    notes["holder"] = f"The search for worst pairs was left out, as {why}."
    return None


def _sampling(key: jax.Array, side: Side, notes: dict[str, str]) -> probes.Scaling | None:
    given = side.input
    if given.cloud.positions is not None:
        notes["sample_complexity"] = "Tokens with positions are a sequence, and were not resampled."
        return None
    # Stay well short of the population, where the rate turns into a finite set's.
    population = math.inf if given.law else 1 / np.sum(on_host(given.whole).weights ** 2)
    largest = 2 ** int(math.log2(np.clip(population / 16, 32, 512)))
    return probes.sample_complexity(
        key,
        side.f,
        given.law or sampling.empirical(given.whole),
        sizes=[largest // 16, largest // 4, largest // 2, largest],
        metric="pointwise" if side.name == "context" else "w1",
    )
