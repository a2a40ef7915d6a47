"""Sampling rates of self-attention, and of each side of cross-attention."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer import probes, sampling
from measureformer._base import panels, track
from measureformer.core import Attention, Measure, Residual, Transformer
from measureformer.results import Claim, Section, Table
from measureformer.studies._stability._part import PAPER, Part
from measureformer.studies._store import Store

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LAWS = ("cube", "normal")
# The error varies more from sample to sample in few dimensions, so those get more repeats.
_EFFORT = {1: 64, 3: 3, 5: 2, 8: 1}
_AMBIENT, _INTRINSIC = 8, 3
_CROSS_DIM = 5
_CROSS_CASES = {
    "context": "context, on a ball",
    "pointwise": "context, at fixed queries",
    "queries": "queries, on a ball",
    "unbounded": "context, normal laws, A = 2I",
}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The sample sizes, the dimensions, the least repeats, and the size of a fixed side."""

    sizes: tuple[int, ...]
    dims: tuple[int, ...]
    repeats: int
    queries: int


def self_attention(key: jax.Array, settings: Settings, store: Store, seed: int) -> Part:
    """Fit the output's sampling rate in each dimension, and on a low-dimensional support."""
    cases = [(law, dim, dim) for law in _LAWS for dim in settings.dims]
    cases.append(("normal", _INTRINSIC, _AMBIENT))
    runs = []
    for index, case in enumerate(track(cases, "sampling rates")):
        fit = functools.partial(_self_rate, jax.random.fold_in(key, index), settings, *case)
        runs.append(store.get("sampling", [settings, seed, case], fit))
    claim = Claim.check(
        "sampling-slope-error",
        "Self-attention's output converges at its input's rate, about N^(-1/d) for the intrinsic "
        "d (largest difference in slope).",
        max(abs(run["exponent"] - run["input_slope"]) for run in runs),
        source=f"ours; {PAPER}, Theorem 3.7, guarantee only N^(-γ/d)",
        high=0.05,
    )
    table = Table(
        ["law", "dimension", "fitted slope", "95% interval", "input's slope", "limit"],
        [
            [
                run["law"],
                _dimension(run),
                *_slope(run),
                run["input_slope"],
                -1 / max(2, run["dim"]),
            ]
            for run in runs
        ],
    )
    figure, axes = panels(2, sharey=True)
    for ax, law in zip(axes, _LAWS, strict=True):
        own = [run for run in runs if run["law"] == law]
        _draw(ax, own, [f"d = {_dimension(run)}" for run in own])
        ax.set(title=f"{law.capitalize()} law")
    text = (
        "The layer is x + attention with A = I/4 and V = I/2. The error is the exact W1 between "
        "its outputs on two independent samples of size N. The input's slope is the same fit "
        "with no layer, on the same samples. The last law lies on a "
        f"random {_INTRINSIC}-dimensional subspace of R^{_AMBIENT}."
    )
    return Part(runs, [claim], Section("Sampling rates", text, table, figure))


def cross_attention(key: jax.Array, settings: Settings, store: Store, seed: int) -> Part:
    """Fit the rate in the context's size and in the number of queries."""
    runs = {}
    for index, case in enumerate(track(_CROSS_CASES, "cross-attention rates")):
        fit = functools.partial(_cross_rate, jax.random.fold_in(key, index), settings, case)
        runs[case] = store.get("cross", [settings, seed, case], fit)
    source = f"{PAPER}, Theorem 3.10"
    claims = [
        Claim.check(
            "context-slope",
            "On bounded laws in 5 dimensions, the error falls like N^(-1/2) in the context's size.",
            runs["context"]["exponent"],
            source=source,
            low=-0.6,
            high=-0.4,
        ),
        Claim.check(
            "query-slope",
            "It falls only like M^(-1/5) in the number of queries.",
            runs["queries"]["exponent"],
            source=source,
            low=-0.28,
            high=-0.16,
        ),
        Claim.check(
            "unbounded-context-slope",
            "With normal laws and sharp attention, the slope in the context's size is flatter.",
            runs["unbounded"]["exponent"],
            source="Bohbot et al., arXiv:2512.10656",
        ),
    ]
    table = Table(
        ["what is sampled", "fitted slope", "95% interval"],
        [[label, *_slope(runs[case])] for case, label in _CROSS_CASES.items()],
    )
    figure, (ax,) = panels(width=6.4)
    _draw(ax, list(runs.values()), list(_CROSS_CASES.values()))
    text = (
        f"One side is sampled afresh while the other stays fixed at {settings.queries} tokens, in "
        f"{_CROSS_DIM} dimensions, with A = V = I unless stated. At fixed queries the outputs are "
        "compared query by query, and otherwise in W1."
    )
    return Part(runs, claims, Section("Cross-attention", text, table, figure))


def _layer(dim: int, a: float, v: float) -> Residual:
    return Residual(Attention.from_matrices(a * np.eye(dim), v * np.eye(dim)))


def _self_rate(key: jax.Array, settings: Settings, law: str, dim: int, ambient: int) -> Any:
    turn, key = jax.random.split(key)
    if law == "cube":
        sampler = sampling.cube(dim)
    elif dim == ambient:
        sampler = sampling.gaussian(np.zeros(dim), 1.0)
    else:
        basis = np.linalg.qr(np.asarray(jax.random.normal(turn, (ambient, dim)), float)).Q
        sampler = sampling.gaussian(np.zeros(ambient), basis @ basis.T)
    layer, repeats = _layer(ambient, 0.25, 0.5), settings.repeats * _EFFORT[dim]
    fit, plain = (
        probes.sample_complexity(key, f, sampler, sizes=settings.sizes, repeats=repeats)
        for f in (layer, Transformer())
    )
    case = {"law": law, "dim": dim, "ambient": ambient, "input_slope": plain.exponent}
    return case | _summary(fit)


def _cross_rate(key: jax.Array, settings: Settings, case: str) -> dict[str, Any]:
    unbounded = case == "unbounded"
    law = sampling.gaussian(np.zeros(_CROSS_DIM), 1.0) if unbounded else sampling.ball(_CROSS_DIM)
    layer = _layer(_CROSS_DIM, 2.0 if unbounded else 1.0, 1.0)
    fixed_key, key = jax.random.split(key)
    side = _of_queries if case == "queries" else _of_context
    fit = probes.sample_complexity(
        key,
        jax.tree_util.Partial(side, layer, law(fixed_key, settings.queries)),
        law,
        sizes=settings.sizes,
        repeats=settings.repeats * (2 if case == "queries" else 12),
        metric="pointwise" if case == "pointwise" else "w1",
    )
    return _summary(fit)


def _of_context(layer: Residual, queries: Measure, context: Measure) -> Measure:
    return layer(context, queries)


def _of_queries(layer: Residual, context: Measure, queries: Measure) -> Measure:
    return layer(context, queries)


def _summary(fit: Any) -> dict[str, Any]:
    sizes = np.round(fit.x).astype(int)
    return {"exponent": fit.exponent, "interval": fit.interval, "sizes": sizes, "errors": fit.y}


def _dimension(run: dict[str, Any]) -> str:
    return str(run["dim"]) if run["dim"] == run["ambient"] else f"{run['dim']} in {run['ambient']}"


def _slope(run: dict[str, Any]) -> list[str]:
    return [f"{run['exponent']:.3f}", "{:.3f} to {:.3f}".format(*run["interval"])]


def _draw(ax: "Axes", runs: Sequence[dict[str, Any]], labels: Sequence[str]) -> None:
    for run, label in zip(runs, labels, strict=True):
        ax.loglog(run["sizes"], run["errors"], ".-", label=f"{label}: {run['exponent']:.2f}")
    ax.set(xlabel="sample size", ylabel="distance between two outputs")
    ax.legend(
        frameon=False, fontsize="small", title="slope", loc="upper left", bbox_to_anchor=(1, 1)
    )
