"""Probe a whole model through one of its inputs, and prove what can be proven of it."""

import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np

from measureformer import bounds, probes, sampling
from measureformer.core import Cloud, Layer, Measure
from measureformer.inspection._findings import ALPHA, Bound, Constant, Metric, Response, Role
from measureformer.inspection._together import together
from measureformer.inspection._tokens import TokenSet, from_cloud, is_small

_SLIVER_TOKENS = 128
_SECONDS = 3.0  # for a method of the local certificate


@dataclasses.dataclass(frozen=True)
class Input:
    """One input of a model. In cross-attention, `fixed` is the other one."""

    role: Role
    model: Layer
    tokens: TokenSet
    fixed: TokenSet | None

    @property
    def f(self) -> probes.Map:
        """The model as a map of this input alone."""
        if self.fixed is None:
            return self.model
        call = _of_context if self.role == "context" else _of_queries
        return jax.tree_util.Partial(call, self.model, self.fixed.mu)

    @property
    def context_and_queries(self) -> tuple[TokenSet, TokenSet]:
        """The two inputs, in the model's order."""
        other = self.tokens if self.fixed is None else self.fixed
        return (other, self.tokens) if self.role == "queries" else (self.tokens, other)


def inputs(model: Layer, tokens: TokenSet, queries: TokenSet | None) -> list[Input]:
    """Return the one input of self-attention, or the two of cross-attention."""
    if queries is None:
        return [Input("tokens", model, tokens, None)]
    return [Input("context", model, tokens, queries), Input("queries", model, queries, tokens)]


def measure_response(key: jax.Array, given: Input, margin: float, seed: int) -> Response:
    """Run every probe that suits an input, and compute every bound that covers it."""
    tokens, notes = given.tokens, dict[str, str]()

    def local() -> tuple[Constant, Constant, dict[str, Bound]]:
        w1 = _constant(key, given, "w1", radius=tokens.radius)
        w2 = _constant(key, given, "w2")
        return w1, w2, {} if given.role == "queries" else _certificates(key, given, w1, margin)

    slivers, (w1, w2, proven), sampled, holder = together(
        given.model,
        "local constants, slivers and rates",
        lambda: _slivers(key, given, seed, notes),
        local,
        lambda: _sampling(key, given, notes),
        lambda: _holder(key, given, notes),
    )
    return Response(
        role=given.role,
        tokens=tokens,
        constants={"w1": w1, "w2": w2},
        margin=margin,
        bounds=proven | {"ball": _ball(given, {"particle": w1.ratio} | slivers)},
        tails=probes.tails(given.f, tokens.mu),
        beta=_beta(tokens),
        proven_exponent=_proven_exponent(given, notes),
        holder=holder,
        sampling=sampled,
        notes=dict(sorted(notes.items())),  # in one order, whichever search ends first
    )


def _of_context(model: Layer, queries: Measure, mu: Measure) -> Measure:
    return model(mu, queries)


def _of_queries(model: Layer, mu: Measure, queries: Measure) -> Measure:
    return model(mu, queries)


def _constant(key: jax.Array, given: Input, metric: Metric, **options: Any) -> Constant:
    witness = probes.lipschitz(key, given.f, given.tokens.mu, metric=metric, **options)
    return Constant(witness, int(given.tokens.rows[witness.token]))


def _certificates(key: jax.Array, given: Input, w1: Constant, margin: float) -> dict[str, Bound]:
    mu, model = given.tokens.mu, given.model
    queries = None if given.fixed is None else given.fixed.mu
    reach = max(margin, w1.reach(mu))
    local = Bound.prove(
        lambda: bounds.log_local_lipschitz(
            model, mu, margin=reach, queries=queries, seconds=_SECONDS
        ),
        {"particle": w1.ratio},
        scope=f"tokens moved by at most {reach:.2g}, token by token",
    )
    part = bounds.hull_part(model)
    scope = f"any reweighting{', merging' * bounds.hull_covers_merging(part)} or pruning"
    if part is not model:
        scope = f"first block only: {scope}"
        w1 = _constant(key, dataclasses.replace(given, model=part), "w1")
    reach = max(margin, w1.reach(mu))
    hull = Bound.prove(
        lambda: bounds.log_hull_lipschitz(part, mu, margin=reach, queries=queries),
        {"particle": w1.ratio},
        scope=scope,
    )
    return {"local": local, "hull": hull}


def _ball(given: Input, witnessed: dict[str, float]) -> Bound:
    context, queries = given.context_and_queries

    def log_constant() -> float:
        bounds.require_ball_covers(given.model, context.mu)
        return bounds.log_lipschitz(
            given.model,
            radius=context.radius,
            length=len(context),
            query_radius=queries.radius,
            side="both" if given.role == "tokens" else given.role,
        )

    scope = f"any two measures within {given.tokens.radius:.3g} of the origin"
    if given.tokens.mu.positions is not None:
        scope += ", position by position"
    return Bound.prove(log_constant, witnessed, scope=scope)


def _slivers(key: jax.Array, given: Input, seed: int, notes: dict[str, str]) -> dict[str, float]:
    if not is_small(given.model):
        notes["slivers"] = (
            "Slivers were not searched, as the model is large; probes.lipschitz can do it."
        )
        return {}
    thin = functools.partial(from_cloud, model=given.model, seed=seed, limit=_SLIVER_TOKENS)
    few = thin(given.tokens.mu)
    f = dataclasses.replace(given, fixed=None if given.fixed is None else thin(given.fixed.mu)).f
    if few.subsample:
        notes["slivers"] = f"Slivers were searched on {len(few)} of the probed tokens."
    kinds = ["split", "teleport"] + ["ghost"] * bounds.ball_covers_ghosts(few.mu)
    found = probes.witnesses(key, f, few.mu, kinds, radius=given.tokens.radius, tries=24)
    return {moves: witness.ratio for moves, witness in found.items()}


def _beta(tokens: TokenSet) -> float:
    return probes.least_beta(tokens.mu, ALPHA) or 1.0  # A point mass at 0 is in every class.


def _proven_exponent(given: Input, notes: dict[str, str]) -> float | None:
    context, queries = given.context_and_queries
    query_beta = None if given.fixed is None else _beta(queries)
    try:
        return bounds.holder_exponent(given.model, beta=_beta(context), query_beta=query_beta)
    except bounds.NotCovered as reason:
        notes["proven_exponent"] = f"No exponent is proven. {reason}"
        return None


def _holder(key: jax.Array, given: Input, notes: dict[str, str]) -> probes.Scaling | None:
    mu = given.tokens.mu
    if given.fixed is not None:
        why = "the worst pairs of cross-attention need both inputs to vary"
    elif mu.positions is not None:
        why = "its pairs have no positions"
    elif not is_small(given.model):
        why = "the model is large; probes.holder can do it"
    else:
        dim, beta = mu.points.shape[1], _beta(given.tokens)
        return probes.holder(key, given.f, dim=dim, beta=beta, alpha=ALPHA)
    notes["holder"] = f"The search for worst pairs was left out, as {why}."
    return None


def _sampling(key: jax.Array, given: Input, notes: dict[str, str]) -> probes.Scaling | None:
    tokens = given.tokens
    if tokens.mu.positions is not None:
        notes["sample_complexity"] = "Tokens with positions are a sequence, and were not resampled."
        return None
    # Stay well short of the population, where the rate turns into a finite set's.
    population = math.inf if tokens.law else 1 / np.sum(Cloud.of(tokens.whole).weights ** 2)
    largest = 2 ** int(math.log2(np.clip(population / 16, 32, 512)))
    return probes.sample_complexity(
        key,
        given.f,
        tokens.law or sampling.empirical(tokens.whole),
        sizes=[largest // 16, largest // 4, largest // 2, largest],
        metric="pointwise" if given.role == "context" else "w1",
    )
