"""The main report: how stable a transformer is on a cloud of points."""

import dataclasses
import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from measureformer import sampling
from measureformer.core import MLP, Attention, Cross, Layer, Measure, Residual, Transformer
from measureformer.core._measure import require_measure
from measureformer.core._pointwise import require_sizes
from measureformer.probes._maps import cast, precise
from measureformer.results import Report
from measureformer.results._progress import track
from measureformer.studies._probe import _page
from measureformer.studies._probe._measure import Side, measure_side
from measureformer.studies._probe._sample import Sample, sample, weight_count
from measureformer.studies._probe_model._study import probe_layers

MAX_WEIGHTS = 10**8

_LAW_DIM, _LAW_TOKENS = 3, 128


def probe(
    mu: Measure | None = None,
    *,
    queries: Measure | None = None,
    model: Layer | None = None,
    depth: int = 2,
    heads: int = 2,
    seed: int = 0,
) -> Report:
    """Report how far a transformer's output can move when a cloud of tokens does.

    The report holds the witnessed local constants in W1 and W2 with the tokens that attain them,
    the proven bounds and certificates, the tails, the Hölder exponent, and the error against
    sample size. It says what it subsampled or left out, which depends on size alone.

    Args:
        mu: The tokens; by default, 128 draws from a standard normal law.
        queries: Makes it cross-attention, with `mu` as the context, and probes both sides.
        model: Your own, which without `queries` also gets a layer-by-layer part. If it reads
            positions and the tokens have none, their rows number them. By default the model is
            random: that of `Transformer.init`, or with `queries` its blocks under `Cross`.
        depth: The random model's number of blocks.
        heads: Its heads in each block.
        seed: Seeds the model, the law and the searches.
    """
    model_key, law_key, *side_keys = jax.random.split(jax.random.key(seed), 4)
    for name, cloud in ("mu", mu), ("queries", queries):
        if cloud is not None:
            require_measure(cloud, name)
    if not isinstance(model, Layer | None):
        raise TypeError(
            f"model must be a Layer, but got a {type(model).__name__}. For a TokenModel pass its "
            "body, and for any other callable see probes.lipschitz."
        )
    with precise():
        law = None
        if mu is None:
            law = sampling.gaussian(jnp.zeros(_input_dim(model), jnp.float32), 1.0)
            mu = cast(law(law_key, _LAW_TOKENS), jnp.float32)
        config: dict[str, Any] = {"model": "given"}
        if given := model is not None:
            _require_fit(model, mu, queries)
        else:
            model = _random_model(model_key, mu, queries, depth, heads)
            config = {"model": "random", "depth": depth, "heads": heads}
        context = dataclasses.replace(sample(mu, model, seed), law=law)
        sides = _sides(model, context, None if queries is None else sample(queries, model, seed))
        if not given:
            config |= _saturation(sides)
        found = [
            measure_side(key, side, seed)
            for key, side in zip(side_keys, track(sides, "probing"), strict=False)
        ]
    results: dict[str, Any] = {finding.side.name: finding.to_dict() for finding in found}
    claims = [claim for finding in found for claim in _page.claims(finding)]
    sections = _page.sections(found, config)
    if given and queries is None:
        blocks = probe_layers(model, context.cloud, rows=context.rows, seed=seed)
        results["layers"] = blocks.results["layers"]
        claims += blocks.claims
        sections += blocks.sections
    return Report(
        name="probe",
        config=config | {"seed": seed},
        results=results,
        claims=claims,
        sections=sections,
    )


def _sides(model: Layer, context: Sample, queries: Sample | None) -> list[Side]:
    if queries is None:
        return [Side("tokens", model, context, None)]
    return [Side("context", model, context, queries), Side("queries", model, queries, context)]


def _saturation(sides: list[Side]) -> dict[str, str]:
    """Warn, and return the warning for the report, if the tokens dwarf the random weights."""
    for side in sides:
        if side.input.radius > 10 * math.sqrt(side.input.cloud.points.shape[1]):
            warning = (
                f"Points reach {side.input.radius:.3g} from the origin, while random weights suit "
                "coordinates near 1, so attention is saturated. Consider standardizing the columns."
            )
            warnings.warn(warning, stacklevel=3)
            return {"warning": warning}
    return {}


def _random_model(
    key: jax.Array, mu: Measure, queries: Measure | None, depth: int, heads: int
) -> Layer:
    require_sizes(depth=depth, heads=heads)
    dim = mu.points.shape[1]
    query_dim = dim if queries is None else queries.points.shape[1]
    widest = max(dim, query_dim)
    if max(depth, heads) > 64 or 12 * depth * widest**2 > MAX_WEIGHTS:
        raise ValueError(
            f"A random model with {depth} blocks and {heads} heads in {widest:,} dimensions is "
            f"past the limits: 64 blocks, 64 heads and {MAX_WEIGHTS:,} weights. Lower the depth, "
            "or use fewer columns (is each point a row?)."
        )
    if queries is None:
        return Transformer.init(key, dim=dim, depth=depth, heads=heads, dtype=jnp.float32)
    blocks = []
    for first, second in jax.random.split(key, (depth, 2)):
        attention = Attention.init(
            first, dim=dim, query_dim=query_dim, heads=heads, dtype="float32"
        )
        mlp = MLP.init(second, dim=query_dim, bias=False, dtype="float32")
        blocks.append(Cross(Residual(attention), mlp))
    return Cross(*blocks)


def _input_dim(model: Layer | None) -> int:
    """The dimension that the model's first weight takes; the default law's if there is none."""
    leaves = [leaf for leaf in jax.tree.leaves(model) if jnp.ndim(leaf)]
    return leaves[0].shape[0] if leaves else _LAW_DIM


def _require_fit(model: Layer, mu: Measure, queries: Measure | None) -> None:
    if weight_count(model) > 10 * MAX_WEIGHTS:
        raise ValueError(f"The model has over {10 * MAX_WEIGHTS:,} weights; probe a few blocks.")
    clouds = [
        sample(cloud, model, 0, limit=1).cloud for cloud in (mu, queries) if cloud is not None
    ]
    try:
        jax.eval_shape(model, *clouds)
    except ValueError as error:
        dims = " and ".join(str(cloud.points.shape[1]) for cloud in clouds)
        raise ValueError(f"The model does not take points of dimension {dims}. {error}") from error
