"""The two ways in, for points and for a pretrained model's tokens, and the pipeline they share."""

import dataclasses
import math
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from measureformer import io, probes, sampling, stable
from measureformer._base import require_positive, require_sizes, stage, track
from measureformer.core import (
    MLP,
    Attention,
    Cross,
    Layer,
    Measure,
    PatchEmbedding,
    Residual,
    Transformer,
    require_measure,
)
from measureformer.inspection._answer import of_cloud
from measureformer.inspection._blocks import chosen_blocks, measure_blocks
from measureformer.inspection._claims import claims
from measureformer.inspection._findings import Answer, Findings, Verdict
from measureformer.inspection._layouts import results
from measureformer.inspection._page import sections
from measureformer.inspection._pretrained import Announce, Question, examine
from measureformer.inspection._tokens import (
    TokenSet,
    from_cloud,
    from_picture,
    from_text,
    weight_count,
)
from measureformer.inspection._whole import Input, inputs, measure_response
from measureformer.results import Report

_MAX_WEIGHTS = 10**8
_LAW_DIM, _LAW_TOKENS = 3, 128


def probe(
    mu: Measure | None = None,
    *,
    queries: Measure | None = None,
    model: Layer | None = None,
    depth: int = 2,
    heads: int = 2,
    margin: float | None = None,
    announce: Callable[[str], None] | None = None,
    seed: int = 0,
) -> Report:
    """Report how far a transformer's output can move when a cloud of tokens does.

    The report opens with a band that holds the answer at each of several distances: attacks below,
    and a certificate above. Then come the witnessed local constants in W1 and W2 with the tokens
    that attain them, the proven constants, the tails, the Hölder exponent, and the error against
    sample size. It says what it subsampled or left out, which depends on size alone.

    Args:
        mu: The tokens; by default, 128 draws from a standard normal law.
        queries: Makes it cross-attention, with `mu` as the context, and probes both sides.
        model: Your own, which without `queries` also gets a layer-by-layer part. If it reads
            positions and the tokens have none, their rows number them. By default the model is
            random: that of `Transformer.init`, or with `queries` its blocks under `Cross`.
        depth: The random model's number of blocks.
        heads: Its heads in each block.
        margin: The distance to answer for first. By default it is the largest of eight at which
            the band is within a factor of 2.
        announce: Called with the answer's sentence as soon as that is known; `print` will do.
        seed: Seeds the model, the law and the searches.
    """
    for name, cloud in ("mu", mu), ("queries", queries):
        if cloud is not None:
            require_measure(cloud, name)
    if not isinstance(model, Layer | None):
        raise TypeError(
            f"model must be a Layer, but got a {type(model).__name__}. For a TokenModel pass its "
            "body, and for any other callable see probes.lipschitz."
        )
    _require_margin(margin)
    model_key, law_key, *_ = _keys(seed)
    with probes.precise():
        law = None
        if mu is None:
            law = sampling.gaussian(jnp.zeros(_input_dim(model), jnp.float32), 1.0)
            mu = probes.with_dtype(law(law_key, _LAW_TOKENS), jnp.float32)
        config: dict[str, Any] = {"model": "given"}
        if is_given := model is not None:
            _require_fit(model, mu, queries)
        else:
            model = _random_model(model_key, mu, queries, depth, heads)
            config = {"model": "random", "depth": depth, "heads": heads}
        tokens = dataclasses.replace(from_cloud(mu, model, seed), law=law)
        whole = inputs(model, tokens, None if queries is None else from_cloud(queries, model, seed))
    if not is_given:
        config |= _saturation(whole)
    blocks = chosen_blocks(model) if is_given and queries is None else []
    key, fixed = jax.random.key(seed), whole[0].fixed
    answer = of_cloud(key, model, tokens, fixed, margin, seed, announce or _silent)
    return _report(model, tokens, answer, whole, blocks, config, seed)


def probe_model(
    model: str | os.PathLike[str],
    *,
    text: str | None = None,
    image: Any = None,
    max_tokens: int | None = None,
    layers: Sequence[int] | None = None,
    margin: float | None = None,
    pair: str | None = None,
    revision: str | None = None,
    seconds: float | None = None,
    gibibytes: float = 4.0,
    announce: Callable[[str], None] | None = None,
    seed: int = 0,
) -> Report:
    """Report how far a pretrained model's tokens can move its answer, and then each of its blocks.

    For a classifier the report opens with the prediction, the margin within which it is proven to
    stay, and the least move found that changes it. For any other model it opens with the
    sensitivity curve of the score, the embedding or the next token's logits. Both come with a
    scale: how far rounding to float16, and a change of word, move a token.

    Each block is probed at the hidden states that reach it. The report holds its witnessed W1 and
    W2 constants with the token that attains them, and again with that token frozen; the tails and
    the attention sink; and for the attention sublayer, the fitted growth with length and the
    proven bounds beside the witness. A bound that is vacuous or does not apply is marked so.

    Args:
        model: A hub name or a folder; see `from_pretrained`.
        text: The text itself, not a path. By default, the opening of *Alice's Adventures in
            Wonderland*.
        image: For a vision model: a path, a Pillow image or a uint8 array `[height, width, 3]`.
        max_tokens: Probe at most this many tokens, from the start of the text. By default a text
            that fits both the model and 512 tokens is probed whole, and a longer one is cut to
            128, with a warning. The report always states a cut. The limit is 4,096.
        layers: The blocks to probe, counted from 0; all of them by default.
        margin: A distance to answer for on the curve. With it, a classifier gets a curve too.
        pair: A second text, such as a passage for a reranker. A cut shortens this one.
        revision: A branch, a tag or a commit on the hub.
        seconds: Skip a certificate for the whole model that would take longer on two cores, and
            say what it would cost. By default it is 360 for a margin, and 120 for a curve.
        gibibytes: Likewise for memory.
        announce: Called with a sentence on each result as soon as that is known; `print` will do.
        seed: Seeds the searches.
    """
    _require_margin(margin)
    for name, limit in ("seconds", seconds or 0), ("gibibytes", gibibytes):
        if not limit >= 0:
            raise ValueError(f"{name} must not be negative, but got {limit}.")
    if image is not None and (text, pair) != (None, None):
        raise ValueError("Give a text or an image, not both.")
    if pair is not None and text is None:
        raise ValueError("pair is the second of two texts; give the first as text.")
    with stage("loading the model"):
        loaded, output = io.whole_model(model, revision)
    if isinstance(loaded.embed, PatchEmbedding):
        if image is None or max_tokens is not None:
            raise ValueError(
                f"{model} reads whole pictures: give it an image, and neither a text nor a token "
                "limit."
            )
        tokens = from_picture(model, revision, loaded, image, seed)
    elif image is not None:
        raise ValueError(f"{model} reads text, not pictures: give it a text.")
    else:
        tokens = from_text(model, revision, loaded, text, pair, max_tokens)
    blocks = chosen_blocks(loaded.body, layers)
    config = {
        "model": os.fspath(model),
        "revision": io.commit(model, revision),
        "tokens": len(tokens),
        "layers": blocks,
    }
    question = Question(margin, seconds, gibibytes, announce or _silent)
    verdict, answer = examine(jax.random.key(seed), loaded, output, tokens, question)
    return _report(
        loaded.body, tokens, answer, [], blocks, config, seed, verdict, question.announce
    )


def _silent(sentence: str) -> None:
    pass


def _report(
    model: Layer,
    tokens: TokenSet,
    answer: Answer | None,
    whole: list[Input],
    blocks: list[int],
    config: dict[str, Any],
    seed: int,
    verdict: Verdict | None = None,
    announce: Announce = _silent,
) -> Report:
    """Probe the model through each input in `whole`, then the `blocks` singly, and write it up."""
    with probes.precise():
        responses = [
            measure_response(key, given, answer.margin, seed)
            for key, given in zip(_keys(seed)[2:], track(whole, "probing"), strict=False)
            if answer
        ]
    singly = measure_blocks(jax.random.key(seed), model, tokens, blocks, announce) if blocks else []
    found = Findings(tokens, answer, responses, singly, verdict)
    return Report(
        name="probe",
        config=config | {"seed": seed},
        results=results(found),
        claims=claims(found),
        sections=sections(found, config),
    )


def _require_margin(margin: float | None) -> None:
    if margin is not None:
        require_positive(margin=margin)


def _keys(seed: int) -> jax.Array:
    """One for the random model, one for the default tokens, and one for each input's searches."""
    return jax.random.split(jax.random.key(seed), 4)


def _saturation(whole: list[Input]) -> dict[str, str]:
    """Warn, and return the warning for the report, if the tokens dwarf the random weights."""
    for tokens in (given.tokens for given in whole):
        if tokens.radius > 10 * math.sqrt(tokens.mu.points.shape[1]):
            warning = (
                f"Points reach {tokens.radius:.3g} from the origin, while random weights suit "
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
    if max(depth, heads) > 64 or 12 * depth * widest**2 > _MAX_WEIGHTS:
        raise ValueError(
            f"A random model with {depth} blocks and {heads} heads in {widest:,} dimensions is "
            f"past the limits: 64 blocks, 64 heads and {_MAX_WEIGHTS:,} weights. Lower the depth, "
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
    for part in jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, stable.Potentials)):
        if isinstance(part, stable.Potentials):
            return part.anchors.shape[1]
        if jnp.ndim(part):
            return part.shape[0]
    return _LAW_DIM


def _require_fit(model: Layer, mu: Measure, queries: Measure | None) -> None:
    if weight_count(model) > 10 * _MAX_WEIGHTS:
        raise ValueError(f"The model has over {10 * _MAX_WEIGHTS:,} weights; probe a few blocks.")
    clouds = [
        from_cloud(cloud, model, 0, limit=1).mu for cloud in (mu, queries) if cloud is not None
    ]
    try:
        jax.eval_shape(model, *clouds)
    except ValueError as error:
        dims = " and ".join(str(cloud.points.shape[1]) for cloud in clouds)
        raise ValueError(f"The model does not take points of dimension {dims}. {error}") from error
