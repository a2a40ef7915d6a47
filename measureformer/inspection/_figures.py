"""The figures of a report."""

import math
from typing import TYPE_CHECKING

import numpy as np

from measureformer import probes
from measureformer._base import PROVEN, REFERENCE, WITNESSED, panels, tick_at
from measureformer.inspection._findings import BOUND_NAMES, METRICS, Answer, Block, Response
from measureformer.results import show_log

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARKERS = {"particle": "o", "split": "s", "teleport": "^", "ghost": "D"}
_DECADES_PAST_WITNESSES = 6  # A bound further out would squeeze all else into a corner.


def band(answer: Answer) -> "Figure":
    """Draw output distance against input distance, for moves of each token and for W1 budgets."""
    curves = {"Each token moves": answer.each, "Any mass moves": answer.budgets}
    figure, axes = panels(1 if answer.budgets is None else 2)
    for ax, (title, curve) in zip(axes, curves.items(), strict=False):
        assert curve is not None
        curve.plot(ax).set_title(title)
        if curve.metric == "w1":
            linear = curve.margins * curve.lower[0] / curve.margins[0]
            ax.plot(curve.margins, linear, ":", color=REFERENCE, label="slope 1")
            ax.legend(frameon=False, loc="lower right")
    return figure


def worst_moves(found: Response) -> "Figure":
    """Draw the cloud and its worst move, in each metric."""
    figure, axes = panels(2)
    for ax, constant in zip(axes, found.constants.values(), strict=True):
        constant.witness.plot(ax)
        ax.legend([ax.collections[1]], [f"token {constant.token}"], frameon=False)
    return figure


def gaps(found: Response) -> "Figure":
    """Draw each bound beside the witnesses that it covers."""
    figure, (ax,) = panels(width=9.2, height=1.5 + 0.6 * len(found.bounds))
    shown = [ratio for bound in found.bounds.values() for ratio in bound.witnessed.values()]
    edge = math.log10(max([1, *shown])) + _DECADES_PAST_WITNESSES
    for height, bound in enumerate(found.bounds.values()):
        witnessed = {moves: math.log10(ratio) for moves, ratio in bound.witnessed.items() if ratio}
        for moves, place in witnessed.items():
            style = {"marker": _MARKERS[moves], "facecolors": "none", "edgecolors": WITNESSED}
            ax.scatter(place, height, label=f"witnessed: {moves}", **style)  # type: ignore[arg-type]
        if bound.log_constant is None or not math.isfinite(bound.log_constant):
            continue
        place = min(bound.log_constant / math.log(10), edge)
        if place < edge:
            ax.scatter(place, height, marker="|", s=300, lw=3, color=PROVEN, label="proven")
        else:
            ax.scatter(edge, height, marker=">", color=PROVEN, label="proven, off the scale")
            ax.text(edge, height - 0.15, show_log(bound.log_constant), color=PROVEN, ha="right")
        if witnessed:
            ax.hlines(height, max(witnessed.values()), place, REFERENCE, ":", zorder=0)
    ax.set_yticks(range(len(found.bounds)), [BOUND_NAMES[kind] for kind in found.bounds])
    ax.set(xlabel="log₁₀ of the W1 constant", ylim=(len(found.bounds) - 0.5, -0.5))
    legend = dict(zip(*reversed(ax.get_legend_handles_labels()), strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    return figure


def tails(found: Response) -> "Figure":
    """Draw the tails, and the fit of the Hölder exponent if there is one."""
    figure, axes = panels(1 if found.holder is None else 2)
    found.tails.plot(axes[0]).set_title("Tails")
    if found.holder is not None:
        found.holder.plot(axes[1]).set_title("The worst pairs found")
    return figure


def rate(sampling: probes.Scaling) -> "Figure":
    """Draw the error against the sample size."""
    figure, (ax,) = panels(width=5.4)
    sampling.plot(ax)
    return figure


def constants(blocks: list[Block]) -> "Figure":
    """Draw each block's constants, with and without its worst token."""
    figure, axes = panels(2, sharey=True)
    indices = [block.index for block in blocks]
    for ax, metric in zip(axes, METRICS, strict=True):
        found = [block.whole.constants[metric] for block in blocks]
        free = [constant.ratio for constant in found]
        frozen = [constant.frozen.ratio if constant.frozen else np.nan for constant in found]
        ax.plot(indices, free, "o-", color=WITNESSED, label="all tokens free")
        ax.plot(indices, frozen, "o--", color=WITNESSED, mfc="white", label="worst token frozen")
        ax.set(xlabel="layer", title=metric.upper(), xticks=indices[:: 1 + len(indices) // 13])
        ax.set_yscale("log" if min(free) > 0 else "linear")
    axes[0].set_ylabel("witnessed constant of the block")
    axes[1].legend(frameon=False)
    return figure


def growth(blocks: list[Block]) -> "Figure":
    """Draw the attention sublayers' constants against length, coloured by depth."""
    from matplotlib import cm, colors, ticker

    figure, axes = panels(2, sharey=True)
    lengths = blocks[0].lengths
    depth = cm.ScalarMappable(colors.Normalize(0, max(blocks[-1].index, 1)), "viridis")
    for ax, metric in zip(axes, METRICS, strict=True):
        curves = [block.growth[metric].constants for block in blocks]
        for block, curve in zip(blocks, curves, strict=True):
            ax.plot(lengths, curve, "o-", color=depth.to_rgba(np.array(block.index)), markersize=4)
        ax.set(xlabel="tokens", title=metric.upper(), xscale="log")
        ax.set_yscale("log" if np.min(curves) > 0 else "linear")
        tick_at(ax, lengths)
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
