"""The Hölder exponent of one attention layer."""

import dataclasses
import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer import bounds, probes
from measureformer._base import FITTED, PROVEN, panels, track
from measureformer.core import Attention, Residual
from measureformer.results import Claim, Section, Table
from measureformer.studies._stability._part import Part
from measureformer.studies._store import Store

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FAMILIES = {1: "A = −κ, d = 1", 3: "A = κ uvᵀ, d = 3"}


@dataclasses.dataclass(frozen=True)
class Settings:
    """The values of κ, the families by their dimension, the search's effort, and the layers."""

    kappas: tuple[float, ...]
    dims: tuple[int, ...]
    steps: int
    depth: int


def exponents(key: jax.Array, settings: Settings, store: Store, seed: int) -> Part:
    """Compare the exponent that a blind search finds with the sharp one and the paper's."""
    runs = []
    cases = [(dim, kappa) for dim in settings.dims for kappa in settings.kappas]
    for index, (dim, kappa) in enumerate(track(cases, "Hölder exponents")):
        search = functools.partial(_search, jax.random.fold_in(key, index), dim, kappa, settings)
        runs.append(store.get("holder", [settings, seed, dim, kappa], search))
    claim = Claim.check(
        "holder-exponent-error",
        "A search that does not know the layer finds the sharp exponent (largest error over κ).",
        np.max(np.abs([np.float64(run["found"]) - run["sharp"] for run in runs])),
        high=0.05,
    )
    table = Table(
        ["layer", "κ", "fitted", "sharp, proven", "Theorem 3.4", "log of the least mass"],
        [
            [
                _FAMILIES[run["dim"]],
                *(run[name] for name in ("kappa", "found", "sharp", "paper", "least_log_mass")),
            ]
            for run in runs
        ],
    )
    text = (
        "Each layer is x + attention with V = I, on SG(2, 1), so κ = |A|. In three dimensions u "
        "and v are orthogonal and drawn at random. The search only calls the layer. Every ratio "
        "behind a fitted exponent is witnessed by a pair of three-atom measures.\n\n"
        "The sharp curve is this project's own result: every smaller exponent is proven. A fit at "
        "finite distances can fall slightly on either side of it."
    )
    return Part(runs, [claim], Section("Hölder exponent", text, table, _exponent_figure(runs)))


def _layer(A: Any) -> Residual:
    return Residual(Attention.from_matrices(A, np.eye(len(A))))


def _search(key: jax.Array, dim: int, kappa: float, settings: Settings) -> dict[str, Any]:
    turn, key = jax.random.split(key)
    basis = np.linalg.qr(np.asarray(jax.random.normal(turn, (3, 3)), float)).Q
    layer = _layer([[-kappa]] if dim == 1 else kappa * np.outer(basis[0], basis[1]))
    found = probes.holder(key, layer, dim=dim, beta=1.0, steps=settings.steps)
    return {
        "dim": dim,
        "kappa": kappa,
        "found": found.exponent,
        "interval": found.interval,
        "sharp": bounds.holder_exponent(layer, beta=1.0),
        "paper": bounds.holder_exponent(layer, beta=1.0, method="paper"),
        "least_log_mass": min(np.asarray(mu.log_weights).min() for mu, _ in found.pairs),
    }


def _exponent_figure(runs: list[dict[str, Any]]) -> "Figure":
    figure, (ax,) = panels(width=5.4)
    kappas = np.linspace(0.2, 3.1, 60)
    layers = [_layer([[-kappa]]) for kappa in kappas]
    sharp = [bounds.holder_exponent(layer, beta=1.0) for layer in layers]
    paper = [bounds.holder_exponent(layer, beta=1.0, method="paper") for layer in layers]
    ax.plot(kappas, sharp, color=PROVEN, label="proven and sharp")
    ax.plot(kappas, paper, "--", color=PROVEN, label="proven, Theorem 3.4")
    for (dim, family), marker in zip(_FAMILIES.items(), "o+", strict=True):
        points = [(run["kappa"], run["found"]) for run in runs if run["dim"] == dim]
        if points:
            style: dict[str, Any] = {"color": FITTED, "markersize": 9, "fillstyle": "none"}
            ax.plot(*np.array(points, float).T, marker, label=f"fitted, {family}", **style)
    ax.set(xlabel="κ = |A| β", ylabel="Hölder exponent")
    ax.legend(frameon=False)
    return figure
