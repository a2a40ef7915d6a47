"""The Hölder exponent and its constant through depth, proven and searched for."""

import functools
import math
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer import bounds, probes
from measureformer._base import FITTED, PROVEN, panels, track
from measureformer.core import Attention, Residual, Transformer
from measureformer.results import Claim, Section, Table, guarantee, show_log
from measureformer.studies._stability._holder import Settings
from measureformer.studies._stability._part import Part
from measureformer.studies._store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def through_depth(key: jax.Array, settings: Settings, store: Store, seed: int) -> Part:
    """Stack the layer with A = -1 and V = 1, and search each stack with a listener a layer."""
    runs = []
    for depth in track(range(1, settings.depth + 1), "Hölder exponents at depth"):
        search = functools.partial(_search, jax.random.fold_in(key, depth), depth, settings.steps)
        runs.append(store.get("holder-depth", [settings.steps, seed, depth], search))
    log_share = max(run["log_witnessed_constant"] - run["log_proven_constant"] for run in runs)
    claims = [
        guarantee(
            "holder-constant-ratio",
            "At each depth, the Hölder constant is within its bound (largest witnessed / proven).",
            math.exp(log_share),
        ),
        Claim.check(
            "holder-depth-gap",
            f"At depth {settings.depth}, the fitted exponent lies this far above the proven one.",
            runs[-1]["found"] - runs[-1]["proven"],
        ),
    ]
    table = Table(
        ["layers", "proven exponent", "fitted exponent", "witnessed constant", "proven constant"],
        [
            [run["depth"], run["proven"], run["found"]]
            + [show_log(run[f"log_{kind}_constant"]) for kind in ("witnessed", "proven")]
            for run in runs
        ],
    )
    text = (
        "Each layer is x + attention with A = −1 and V = 1, on SG(2, 1). The search adds one atom "
        "to its pairs for each layer. A constant is the largest output distance over the input "
        "distance to the power of the proven exponent, at the distances that the fit used."
    )
    return Part(runs, claims, Section("Hölder exponent at depth", text, table, _figure(runs)))


def _search(key: jax.Array, depth: int, steps: int) -> dict[str, Any]:
    model = Transformer(*[Residual(Attention.from_matrices([[-1.0]], [[1.0]]))] * depth)
    found = probes.holder(key, model, dim=1, beta=1.0, steps=steps, listeners=depth)
    proven = bounds.holder_exponent(model, beta=1.0)
    log_bounds = bounds.holder_modulus(model, found.x, beta=1.0).log_bound
    return {
        "depth": depth,
        "found": found.exponent,
        "interval": found.interval,
        "proven": proven,
        "log_distances": found.log_x,
        "log_witnessed_constant": np.max(found.log_y - proven * found.log_x),
        "log_proven_constant": np.max(log_bounds - proven * found.log_x),
    }


def _figure(runs: list[dict[str, Any]]) -> "Figure":
    figure, (ax,) = panels(width=5.4)
    depths, found, proven = ([run[name] for run in runs] for name in ("depth", "found", "proven"))
    low, high = np.array([run["interval"] for run in runs], float).T
    ax.fill_between(depths, low, high, color=FITTED, alpha=0.15, linewidth=0)
    ax.plot(depths, found, "o-", color=FITTED, label="fitted, with its interval")
    ax.plot(depths, proven, "o-", color=PROVEN, label="proven")
    ax.set(xlabel="layers", ylabel="Hölder exponent", xticks=depths, ylim=(0, 1))
    ax.legend(frameon=False, loc="lower left")
    return figure
