"""Probe a model block by block, each at the tokens that reach it."""

import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from measureformer import bounds, probes
from measureformer._base import stage
from measureformer.core import Cloud, Layer, Measure, walk
from measureformer.inspection._findings import (
    ALPHA,
    METRICS,
    Block,
    Bound,
    ByLength,
    Constant,
    Exponents,
    Metric,
    Segment,
    Sink,
    Tail,
)
from measureformer.inspection._tokens import TokenSet, atoms


def chosen_blocks(model: Layer, layers: Sequence[int] | None = None) -> list[int]:
    """Return the indices to probe. By default, layers that act on each token alone are left out."""
    every = walk.blocks(model)
    if not every:
        raise ValueError("The model has no layers to probe.")
    blocks = [index for index, block in enumerate(every) if walk.readers(block)]
    blocks = blocks or list(range(len(every)))
    if layers is None:
        return blocks
    if len(layers) == 0 or any(index not in blocks for index in layers):
        raise ValueError(f"layers must list some of the blocks {blocks}, but got {list(layers)}.")
    return [index for index in blocks if index in layers]


def measure_blocks(
    key: jax.Array,
    model: Layer,
    tokens: TokenSet,
    chosen: list[int],
    announce: Callable[[str], None],
) -> list[Block]:
    """Send the tokens, and their shorter versions, through the model, and probe some blocks."""
    found, clouds = list[Block](), [*tokens.shorter, tokens.mu]
    for index, block in enumerate(walk.blocks(model)[: chosen[-1] + 1]):
        if index in chosen:
            with stage(f"block {len(found) + 1} of {len(chosen)}"):
                own_key = jax.random.fold_in(key, index)
                found.append(_measure(own_key, index, block, clouds, tokens.rows))
            w1, w2 = (found[-1].whole.constants[metric] for metric in METRICS)
            announce(
                f"Layer {index} stretches a move by {w1.ratio:.4g} in W1, at token "
                f"{tokens.name(w1.token)}, and by {w2.ratio:.4g} in W2."
            )
        if index < chosen[-1]:
            clouds = [probes.apply(block, mu) for mu in clouds]
    return found


def log_slope(lengths: Sequence[int], constants: Sequence[float]) -> float:
    """Return the fitted slope of log constant on log length, or NaN if there is none."""
    if min(constants) <= 0:
        return math.nan
    return probes.fit_line(np.log(lengths), np.log(constants))[0]


def _measure(
    key: jax.Array, index: int, block: Layer, clouds: list[Measure], rows: np.ndarray
) -> Block:
    mu, lengths = clouds[-1], [len(nu.points) for nu in clouds]
    constants = {metric: _with_and_without(key, block, mu, metric, rows) for metric in METRICS}

    # The block up to its attention, with that layer's skip connection.
    reading = walk.reading_links(block)
    sublayer = walk.prefix(block, reading[0] + 1) if reading else block
    own, growth = {}, {}
    for metric in METRICS:
        witnesses = [probes.lipschitz(key, sublayer, nu, metric=metric) for nu in clouds]
        ratios = [witness.ratio for witness in witnesses]
        growth[metric] = ByLength(ratios, log_slope(lengths, ratios))
        own[metric] = Constant(witnesses[-1], int(rows[witnesses[-1].token]))

    split = walk.split(sublayer, mu)
    return Block(
        index=index,
        whole=Segment(constants, {"local": _local(block, mu, constants["w1"])}),
        sublayer=Segment(own, _certificates(sublayer, mu, own["w1"])),
        lengths=lengths,
        growth=growth,
        tail=_tail(mu, rows),
        exponents=None if split is None else _exponents(split),
        sink=None if split is None else sink(split, rows),
    )


def _with_and_without(
    key: jax.Array, block: Layer, mu: Measure, metric: Metric, rows: np.ndarray
) -> Constant:
    """The worst move, and the worst that leaves its token in place."""
    free = probes.lipschitz(key, block, mu, metric=metric)
    if len(rows) == 1:
        return Constant(free, int(rows[0]))
    frozen = probes.lipschitz(key, block, mu, metric=metric, freeze=[free.token])
    # A W1 move is one token's, so if the second search does better, the two just change places.
    if metric == "w1" and frozen.ratio > free.ratio:
        free, frozen = frozen, free
    return Constant(free, int(rows[free.token]), Constant(frozen, int(rows[frozen.token])))


def _certificates(layer: Layer, mu: Measure, w1: Constant) -> dict[str, Bound]:
    radius = Cloud.of(mu).radius

    def on_the_ball() -> float:
        bounds.require_ball_covers(layer, mu)
        return bounds.log_lipschitz(layer, radius=radius, length=len(mu.points))

    return {
        "local": _local(layer, mu, w1),
        "hull": Bound.prove(lambda: bounds.log_hull_lipschitz(layer, mu)),
        "ball": Bound.prove(on_the_ball, extent=radius),
    }


def _local(layer: Layer, mu: Measure, w1: Constant) -> Bound:
    """The certificate for tokens that move no further than the witness's do."""
    margin = w1.reach(mu)
    return Bound.prove(
        lambda: bounds.log_local_lipschitz(layer, mu, margin=margin, seconds=2.0),
        {"particle": w1.ratio},
        extent=margin,
    )


def _exponents(split: walk.Split) -> Exponents:
    # A point mass at 0 is in every class.
    beta = max(1e-30, *(probes.least_beta(mu, ALPHA) for mu in (split.context, split.queries)))
    try:
        sharp = bounds.holder_exponent(split.attention, beta=beta)
        paper = bounds.holder_exponent(split.attention, beta=beta, method="paper")
    except bounds.NotCovered as refusal:
        return Exponents(beta, {}, [str(refusal)])
    return Exponents(beta, {"sharp": sharp, "paper": paper}, [])


def sink(split: walk.Split, rows: np.ndarray) -> Sink:
    """Find the token that receives most attention."""
    attention, context, queries = split
    shares, even = (
        np.asarray(probes.received(layer, context, queries)).sum(axis=0)
        / attention.query.weight.shape[1]
        for layer in (attention, attention.replace(scale=0.0))
    )
    token = shares.argmax()
    return Sink(int(rows[token]), float(shares[token]), float(even[token]))


def _tail(mu: Measure, rows: np.ndarray) -> Tail:
    lengths = np.linalg.norm(Cloud.of(mu).points, axis=1)
    rest = np.delete(np.arange(len(rows)), lengths.argmax())
    return Tail(
        beta=probes.least_beta(mu, ALPHA),
        median_length=float(np.median(lengths)),
        longest_length=float(lengths.max()),
        longest_token=int(rows[lengths.argmax()]),
        beta_without_longest=probes.least_beta(atoms(mu, rest), ALPHA) if rest.size else None,
    )
