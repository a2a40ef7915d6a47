"""Tails through depth, with a heavy-tailed control."""

import dataclasses
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer import probes, sampling
from measureformer._base import PROVEN, REFERENCE, WITNESSED, panels
from measureformer.core import Attention, Residual, Transformer
from measureformer.results import Claim, Section, Table, guarantee, show_log
from measureformer.studies._stability._part import PAPER, Part
from measureformer.studies._store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DIM = 4


@dataclasses.dataclass(frozen=True)
class Settings:
    """The model's depth, the clouds' sizes, and the clouds drawn at each."""

    depth: int
    sizes: tuple[int, ...]
    repeats: int


def through_depth(key: jax.Array, settings: Settings, store: Store, seed: int) -> Part:
    """Compare each layer's exact β at α = 2 with the proven one."""
    results = store.get("tails", [settings, seed], lambda: _measure(key, settings))
    ratio = max(run["largest_ratio"] for run in results.values())
    growth = {
        name: results[name]["beta"][-1][-1] / results[name]["beta"][0][-1]
        for name in ("random", "heavy")
    }
    claims = [
        guarantee(
            "tail-bound-ratio",
            "After every layer, β is within the proven bound (largest measured / proven).",
            ratio,
            source=f"{PAPER}, Theorem 3.3; the constants are ours",
        ),
        Claim.check(
            "heavy-tail-growth",
            "How much more the output's β grows with the sample for Student's law than the normal.",
            growth["heavy"] / growth["random"],
        ),
    ]
    columns = ["layer"]
    for name in ("random", "aligned"):
        columns += [f"{name}: measured β", "proven"]
    rows = [
        [layer]
        + [
            entry
            for run in (results["random"], results["aligned"])
            for entry in (run["beta"][-1][layer], show_log(float(run["log_bound"][layer])))
        ]
        for layer in range(settings.depth + 1)
    ]
    text = (
        f"Standard normal clouds in {_DIM} dimensions pass through two models. The random one is "
        "the paper's architecture at initialisation. The aligned one has only residual attention, "
        "with A = I/4 and V = I/2, which stretches a Gaussian in every direction. β is "
        f"the least for which the cloud is in SG(2, β); each value is a median of "
        f"{settings.repeats} clouds.\n\n"
        "The control draws from Student's law with 3 degrees of freedom, which is in no class. "
        "Each of its clouds still is, but β keeps growing with the sample."
    )
    figure = _figure(results, settings)
    return Part(results, claims, Section("Tails", text, Table(columns, rows), figure))


def _measure(key: jax.Array, settings: Settings) -> dict[str, Any]:
    model_key, key = jax.random.split(key)
    random = Transformer.init(model_key, dim=_DIM, depth=settings.depth, heads=2)
    stretch = Residual(Attention.from_matrices(np.eye(_DIM) / 4, np.eye(_DIM) / 2))
    normal = sampling.gaussian(np.zeros(_DIM), 1.0)
    runs = {
        "random": (random, normal, settings.sizes),
        "aligned": (Transformer(*[stretch] * settings.depth), normal, settings.sizes[-1:]),
        "heavy": (random, sampling.student_t(_DIM, 3.0), settings.sizes),
    }
    results = {}
    for name, (model, law, sizes) in runs.items():
        found = [
            [
                probes.tails(model, law(cloud_key, size), alphas=[2.0])
                for cloud_key in jax.random.split(jax.random.fold_in(key, size), settings.repeats)
            ]
            for size in sizes
        ]
        # Both are [size, repeat, layer].
        beta = np.array([[tails.beta[:, 0] for tails in row] for row in found])
        log_bound = np.array([[tails.log_bound[:, 0] for tails in row] for row in found])
        results[name] = {
            "sizes": sizes,
            "beta": np.median(beta, axis=1),
            "log_bound": np.median(log_bound[-1], axis=0),
            "largest_ratio": np.exp(np.log(beta) - log_bound)[..., 1:].max(),
        }
    return results


def _figure(results: dict[str, Any], settings: Settings) -> "Figure":
    figure, (left, right) = panels(2)
    layers = np.arange(settings.depth + 1)
    for name, style in ("random", "o-"), ("aligned", "s--"):
        proven = np.array(results[name]["log_bound"], float) / math.log(10)
        left.plot(layers, proven, style, color=PROVEN, label=f"proven, {name}")
        measured = np.log10(results[name]["beta"][-1])
        left.plot(layers, measured, style, color=WITNESSED, label=f"measured, {name}")
    left.set_yscale("symlog", linthresh=1, linscale=0.5)
    left.yaxis.set_major_formatter("{x:g}")
    left.set(xlabel="layer", ylabel="log₁₀ β", xticks=layers, title="Through depth")
    for name, law, colour in ("heavy", "Student", REFERENCE), ("random", "normal", WITNESSED):
        beta = np.array(results[name]["beta"])
        right.loglog(settings.sizes, beta[:, -1], "o-", color=colour, label=f"{law}, output")
        right.loglog(settings.sizes, beta[:, 0], ":", color=colour, label=f"{law}, input")
    right.set(xlabel="sample size N", ylabel="β", title="Heavy-tailed control")
    for ax in left, right:
        ax.legend(frameon=False, fontsize="small")
    return figure
