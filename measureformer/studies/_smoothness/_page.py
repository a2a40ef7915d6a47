"""The page of the smoothness study."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer._base import REFERENCE, literal, panels, tick_at
from measureformer.results import Section, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# Each measurement's title, and the power of n that is drawn beside it.
_KINDS = {
    "w2": ("W2 on text", 0.25, "$n^{1/4}$"),
    "adversarial": ("W2 on adversarial input", 0.5, "$n^{1/2}$"),
    "w1": ("W1 on text", 1.0, "$n$"),
}

_TEXT = """\
Each constant is witnessed, on the first, middle and last attention of a model. The slopes are \
fitted to log constant against log length, and averaged over passages of Alice's Adventures in \
Wonderland. As in the paper, the map is attention with its skip and norm in BERT's family, and \
attention alone, on normalised tokens, in GPT-2's.

The adversarial input is one token at Ru and all others at −Ru, where R is the median length of \
the real tokens and u is the direction that scores lowest against itself, summed over heads. It is \
not the embedding of any text.

The W2 constant is the spectral norm of the Jacobian, which the paper measures. The W1 constant, \
measured on the middle layer, is ours."""


def sections(curves: list[dict[str, Any]]) -> list[Section]:
    """Lay out the curves."""
    rows = []
    for curve in curves:
        slopes = [curve[kind]["slope"] if kind in curve else None for kind in _KINDS]
        longest = [_typical(curve, kind)[-1] if kind in curve else None for kind in ("w2", "w1")]
        name = Path(curve["model"]).name
        rows.append([name, curve["layer"], *slopes, curve["lengths"][-1], *longest])
    columns = ["model", "layer", "W2 slope", "adversarial", "W1 slope", "at n", "W2", "W1"]
    return [Section("Constants against length", _TEXT, Table(columns, rows), _figure(curves))]


def _typical(curve: dict[str, Any], kind: str) -> np.ndarray:
    return np.exp(np.log(curve[kind]["constants"]).mean(axis=0))


def _figure(curves: list[dict[str, Any]]) -> "Figure":
    figure, axes = panels(3, width=3.4, height=4.2, sharey=True)
    models = list(dict.fromkeys(curve["model"] for curve in curves))
    lengths = np.array(max((curve["lengths"] for curve in curves), key=len))
    for ax, (kind, (title, power, formula)) in zip(axes, _KINDS.items(), strict=True):
        drawn = [curve for curve in curves if kind in curve]
        for curve in drawn:
            layers = [other["layer"] for other in curves if other["model"] == curve["model"]]
            ax.plot(
                curve["lengths"],
                _typical(curve, kind),
                ("o:", "o-", "o--")[layers.index(curve["layer"])],
                color=f"C{models.index(curve['model'])}",
                markersize=3,
                label=literal(f"{Path(curve['model']).name}, layer {curve['layer']}"),
            )
        start = min(_typical(curve, kind)[0] for curve in drawn) / 2
        guide = start * (lengths / lengths[0]) ** power
        ax.plot(lengths, guide, color=REFERENCE, linewidth=2.5, alpha=0.5)
        ax.annotate(formula, (lengths[-1], guide[-1]), (-14, -18), textcoords="offset points")
        ax.set(xlabel="tokens, n", title=title, xscale="log", yscale="log")
        tick_at(ax, lengths)
    axes[0].set_ylabel("witnessed constant")
    handles, labels = axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(models), frameon=False)
    return figure
