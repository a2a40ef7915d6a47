"""The measurements of the layer-by-layer report, as plain data."""

from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np

from measureformer import probes
from measureformer.core import Layer, Measure, Transformer
from measureformer.probes._clouds import real_rows
from measureformer.probes._maps import apply
from measureformer.probes._scaling import fit_line
from measureformer.probes._tails import least_beta
from measureformer.results._progress import track
from measureformer.studies._probe_model._attention import (
    attention_sublayer,
    certificates,
    first_attention,
    holder_exponents,
    local_certificate,
    sink,
)

Metric = Literal["w1", "w2"]
METRICS: tuple[Metric, ...] = ("w1", "w2")


def chosen_blocks(body: Transformer, layers: Sequence[int] | None) -> list[int]:
    """Return the indices to probe. By default, layers that act on each token alone are left out."""
    every = list(range(len(body)))
    blocks = [index for index in every if body[index]._reads_context] or every
    if not blocks:
        raise ValueError("The model has no layers to probe.")
    if layers is None:
        return blocks
    if len(layers) == 0 or any(index not in blocks for index in layers):
        raise ValueError(f"layers must list some of the blocks {blocks}, but got {list(layers)}.")
    return [index for index in blocks if index in layers]


def shorter_lengths(n: int) -> list[int]:
    """Return the lengths below `n` at which growth is measured."""
    return [n // divisor for divisor in (8, 4, 2) if n // divisor >= 4]


def subsets(mu: Measure, seed: int) -> list[Measure]:
    """Return nested random subsets of the tokens. Each keeps the first, which is often special."""
    real = real_rows(mu)
    order = np.r_[real[0], np.random.default_rng(seed).permutation(real[1:])]
    return [_atoms(mu, np.sort(order[:length])) for length in shorter_lengths(len(real))]


def measure_blocks(
    key: jax.Array, body: Transformer, mu: Measure, shorter: list[Measure], blocks: list[int]
) -> list[dict[str, Any]]:
    """Send `mu` and its `shorter` versions through `body`, and probe the listed blocks."""
    found = []
    for index, block in enumerate(track(body[: blocks[-1] + 1], "blocks")):
        if index in blocks:
            measured = _measure(jax.random.fold_in(key, index), block, mu, shorter)
            found.append({"layer": index} | measured)
        if index < blocks[-1]:
            mu, *shorter = (apply(block, nu) for nu in (mu, *shorter))
    return found


def _measure(key: jax.Array, block: Layer, mu: Measure, shorter: list[Measure]) -> dict[str, Any]:
    pairs = {metric: _with_and_without(key, block, mu, metric) for metric in METRICS}
    whole: dict[str, Any] = {
        metric: _summary(free) | {"frozen": frozen and _summary(frozen)}
        for metric, (free, frozen) in pairs.items()
    }
    whole["certificate"] = local_certificate(block, mu, pairs["w1"][0])

    sublayer = attention_sublayer(block)
    clouds = [*shorter, mu]
    lengths = [len(real_rows(nu)) for nu in clouds]
    attention: dict[str, Any] = {}
    growth: dict[str, Any] = {"lengths": lengths}
    for metric in METRICS:
        witnesses = [probes.lipschitz(key, sublayer, nu, metric=metric) for nu in clouds]
        ratios = [witness.ratio for witness in witnesses]
        growth[metric] = {"constants": ratios, "slope": log_slope(lengths, ratios)}
        attention[metric] = _summary(witnesses[-1])
        if metric == "w1":
            attention["certificates"] = certificates(sublayer, mu, witnesses[-1])

    inner = first_attention(sublayer, mu)
    attention["holder"] = inner and holder_exponents(*inner)
    return {
        "block": whole,
        "attention": attention,
        "growth": growth,
        "tails": _tails(mu),
        "sink": inner and sink(*inner),
    }


def log_slope(lengths: Sequence[int], constants: Sequence[float]) -> float:
    """Return the fitted slope of log constant on log length, or NaN if there is none."""
    if min(constants) <= 0:
        return float("nan")
    return fit_line(np.log(lengths), np.log(constants))[0]


def _with_and_without(
    key: jax.Array, block: Layer, mu: Measure, metric: Metric
) -> tuple[probes.Witness, probes.Witness | None]:
    """Return the worst move, and the worst that leaves its token in place."""
    free = probes.lipschitz(key, block, mu, metric=metric)
    if len(real_rows(mu)) == 1:
        return free, None
    frozen = probes.lipschitz(key, block, mu, metric=metric, freeze=[free.token])
    # A W1 move is one token's, so if the second search does better, the two just change places.
    return (frozen, free) if metric == "w1" and frozen.ratio > free.ratio else (free, frozen)


def _summary(witness: probes.Witness) -> dict[str, Any]:
    return {"constant": witness.ratio, "token": witness.token}


def _tails(mu: Measure) -> dict[str, Any]:
    real = real_rows(mu)
    lengths = np.linalg.norm(np.asarray(mu.points, float)[real], axis=1)
    longest = real[lengths.argmax()]
    rest = real[real != longest]
    return {
        "beta": least_beta(mu, 2.0),
        "median_length": np.median(lengths),
        "longest_length": lengths.max(),
        "longest_token": longest,
        "beta_without_longest": least_beta(_atoms(mu, rest), 2.0) if rest.size else None,
    }


def _atoms(mu: Measure, rows: np.ndarray) -> Measure:
    points, log_weights = np.asarray(mu.points)[rows], np.asarray(mu.log_weights)[rows]
    positions = None if mu.positions is None else np.asarray(mu.positions)[rows]
    return Measure(points, log_weights=log_weights, positions=positions)
