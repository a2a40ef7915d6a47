"""The figures of the layer-by-layer report."""

from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer.results._figures import WITNESSED, panels
from measureformer.studies._probe_model._blocks import METRICS

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def constants(layers: list[dict[str, Any]]) -> "Figure":
    """Draw each block's constants, with and without its worst token."""
    figure, axes = panels(2, sharey=True)
    indices = [layer["layer"] for layer in layers]
    for ax, metric in zip(axes, METRICS, strict=True):
        witnesses = [layer["block"][metric] for layer in layers]
        free = [witness["constant"] for witness in witnesses]
        frozen = [(witness["frozen"] or {}).get("constant", np.nan) for witness in witnesses]
        ax.plot(indices, free, "o-", color=WITNESSED, label="all tokens free")
        ax.plot(indices, frozen, "o--", color=WITNESSED, mfc="white", label="worst token frozen")
        ax.set(xlabel="layer", title=metric.upper(), xticks=indices[:: 1 + len(indices) // 13])
        ax.set_yscale("log" if min(free) > 0 else "linear")
    axes[0].set_ylabel("witnessed constant of the block")
    axes[1].legend(frameon=False)
    return figure


def growth(layers: list[dict[str, Any]]) -> "Figure":
    """Draw the attention sublayers' constants against length, coloured by depth."""
    from matplotlib import cm, colors, ticker

    figure, axes = panels(2, sharey=True)
    lengths = layers[0]["growth"]["lengths"]
    depth = cm.ScalarMappable(colors.Normalize(0, max(layers[-1]["layer"], 1)), "viridis")
    for ax, metric in zip(axes, METRICS, strict=True):
        curves = [layer["growth"][metric]["constants"] for layer in layers]
        for layer, curve in zip(layers, curves, strict=True):
            ax.plot(lengths, curve, "o-", color=depth.to_rgba(layer["layer"]), markersize=4)
        ax.set(xlabel="tokens", title=metric.upper(), xscale="log")
        ax.set_yscale("log" if np.min(curves) > 0 else "linear")
        ax.set_xticks(lengths, map(str, lengths))
        ax.set_xticks([], minor=True)
    axes[0].set_ylabel("witnessed constant of the sublayer")
    figure.colorbar(depth, ax=axes, label="layer", ticks=ticker.MaxNLocator(integer=True))
    return figure


def patches(pixels: np.ndarray, patch: tuple[int, int], shades: dict[int, float]) -> "Figure":
    """Draw the picture, and shade the patches of the given tokens."""
    from matplotlib.patches import Rectangle

    figure, (ax,) = panels(width=4.6, height=4.6)
    rows, columns = pixels.shape[0] // patch[0], pixels.shape[1] // patch[1]
    picture = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    extent = (-0.5, columns - 0.5, rows - 0.5, -0.5)
    ax.imshow(np.broadcast_to(picture, (*pixels.shape[:2], 3)), extent=extent)
    ax.grid(False)
    ax.set(xlabel="column", ylabel="row")
    for token, shade in shades.items():
        if token:  # The class token has no place on the picture.
            row, column = divmod(token - 1, columns)
            corner, colour = (column - 0.5, row - 0.5), (0.9, 0.62, 0.0, 0.8 * shade)
            ax.add_patch(Rectangle(corner, 1, 1, facecolor=colour, edgecolor="red"))
    return figure
