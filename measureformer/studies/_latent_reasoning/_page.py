"""The tables and figures of the latent-reasoning study."""

from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer._base import REFERENCE, panels
from measureformer.results import Section, Table
from measureformer.studies._latent_reasoning._errors import NOISE
from measureformer.studies._latent_reasoning._inside import ROLE
from measureformer.studies._latent_reasoning._plan import FULL

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Found = dict[str, Any]
_FITTED = 0.99
_COLOURS = "#0072B2", "#009E73", "#E69F00", "#CC79A7", "#D55E00", "#555555"


def sections(found: dict[str, Found]) -> list[Section]:
    """Lay out the page."""
    inside = {
        name if panel["inside"] == FULL else panel["inside"]: panel
        for name, panel in found.items()
        if "inside" in panel
    }
    followed = [panel for panel in found.values() if "errors" in panel["models"][FULL]]
    return [
        Section(
            "Graphs solved against size",
            "A graph is solved if every value is right. The grey line marks the training size. A "
            f"dashed model solves under {_FITTED:.0%} of graphs from its training law, so its "
            "failure on larger ones says nothing about extrapolation.",
            figure=_curves(found),
        ),
        *(_scores(name, panel) for name, panel in found.items()),
        Section(
            "Inside",
            "Left and middle: the share of each head's output variance that an operand's name or "
            "value explains, with operands counted back from the equals sign. Right: the power "
            "spectrum of the last MLP's neurons over the operands of a + b. The table replaces "
            f"the heads whose share is at least {ROLE} by their means, and gives the percentage "
            "of nodes that are right after one step from a random state.",
            _ablations(inside),
            _mechanism(inside),
        ),
        Section(
            "An error, followed in W1",
            "The distance between a disturbed run and a clean one, in lengths of a latent vector. "
            f"Noise moves every slot by {NOISE} of that length; a wrong value changes one slot.",
            figure=_errors(followed[-1]["models"]),
        ),
    ]


def _percent(shares: Any) -> Any:
    return np.round(100 * np.array(shares), 1).tolist()


def _scores(name: str, panel: Found) -> Section:
    full = panel["models"][FULL]
    task, nodes = full["recipe"].task, full["recipe"].nodes
    rows = [
        [
            model,
            int(row["parameters"]),
            f"{row['recipe'].updates} × {row['recipe'].batch}",
            *_percent([row["fit"], *row["solved"]]),
            _percent(row["mended"]) if "mended" in row else None,
        ]
        for model, row in panel["models"].items()
    ]
    seeds, sizes = len(full["runs"]), [f"{size} nodes" for size in panel["sizes"]]
    return Section(
        f"Scores: {name}",
        f"Sums of 1 to {task.operands} operands modulo {task.modulus}, trained on {nodes} nodes. "
        f"Percentages of {panel['graphs']} graphs of each size."
        + (f" The first row is the median of {seeds} seeds." if seeds > 1 else ""),
        Table(["model", "weights", "updates × graphs", "fit", *sizes, "repair"], rows),
    )


def _ablations(inside: dict[str, Found]) -> Table:
    rows = [
        [name, block, operand + 1, np.flatnonzero(np.array(shares) >= ROLE).tolist(), *scores]
        for name, panel in inside.items()
        for block, found in zip(
            (1, 2, "1, at the operand"), [*panel["heads"], panel.get("at_operands")], strict=True
        )
        if found
        for operand, (shares, *scores) in enumerate(
            zip(
                found["explained"],
                *(_percent(found[key]) for key in ("intact", "ablated", "others")),
                strict=True,
            )
        )
    ]
    columns = ["model", "block", "operand", "heads", "intact", "ablated", "nodes without it"]
    return Table(columns, rows)


def _curves(found: dict[str, Found]) -> "Figure":
    columns = min(len(found), 3)
    figure, axes = panels(columns, -(-len(found) // columns), width=4.6 if columns == 1 else 3.7)
    for ax, (name, panel) in zip(axes, found.items(), strict=False):
        ax.axvline(panel["models"][FULL]["recipe"].nodes, color=REFERENCE, linewidth=1)
        for colour, (model, row) in zip(_COLOURS, panel["models"].items(), strict=False):
            style = ".-" if row["fit"] >= _FITTED else ".--"
            ax.plot(panel["sizes"], _percent(row["solved"]), style, color=colour, label=model)
        ax.set(title=name, xlabel="nodes", ylabel="% of graphs solved", ylim=(-3, 103))
        ax.legend(fontsize="small")
    for ax in axes[len(found) :]:
        ax.remove()
    return figure


def _mechanism(inside: dict[str, Found]) -> "Figure":
    figure, axes = panels(3, len(inside), width=3.5, height=2.6)
    for index, (name, panel) in enumerate(inside.items()):
        *blocks, waves = axes[3 * index : 3 * index + 3]
        titles = f"{name}\nblock 1: names", "block 2: values"
        for ax, title, found in zip(blocks, titles, panel["heads"], strict=True):
            operands, heads = np.shape(found["explained"])
            image = ax.imshow(found["explained"], vmin=0, vmax=1, cmap="Blues", aspect="auto")
            ax.set(title=title, xlabel="head", ylabel="operand", xticks=range(heads))
            ax.set_yticks(range(operands), map(str, range(1, operands + 1)))
        figure.colorbar(image, ax=blocks[1], label="variance explained")
        spectrum = np.array(panel["fourier"]["spectrum"])
        low = -(len(spectrum) // 2) - 0.5
        extent = (low, low + len(spectrum)) * 2
        image = waves.imshow(spectrum, origin="lower", extent=extent, cmap="Blues")
        waves.set(title="last MLP", xlabel="frequency in b", ylabel="frequency in a")
        figure.colorbar(image, ax=waves, label="share of power")
    for ax in axes:
        ax.grid(False)
    return figure


def _errors(models: dict[str, Found]) -> "Figure":
    figure, axes = panels(2)
    for ax, kind in zip(axes, ("noise", "wrong value"), strict=True):
        for colour, marker, (name, row) in zip(_COLOURS, "ox.", models.items(), strict=False):
            if "errors" in row:
                ax.plot(row["errors"][kind], marker=marker, color=colour, label=name)
        ax.set(title=kind, xlabel="steps after the injection", ylabel="W1 from the clean run")
    axes[0].legend(fontsize="small")
    return figure
