"""The text, tables and figures of the approximation study."""

from typing import Any

from measureformer._base import FITTED, PROVEN, REFERENCE, WITNESSED, panels, tick_at
from measureformer.results import Section, Table
from measureformer.studies._approximation._planar import SIZES, TOKENS
from measureformer.studies._approximation._task import FLOOR
from measureformer.studies._approximation._trial import SPREADS, Settings

Runs = dict[str, dict[str, Any]]


def sections(runs: Runs, settings: Settings) -> list[Section]:
    """Lay out the study's page."""
    return [_by_width(runs, settings), _by_size(runs, settings), _point_mass(runs)]


def _by_width(runs: Runs, settings: Settings) -> Section:
    figure, axes = panels(3, width=3.2, height=3.0, sharey=True)
    rows = []
    for ax, (target, found) in zip(axes, runs.items(), strict=True):
        errors = [model["approximation"] for model in found["transformers"]]
        ax.loglog(settings.widths, errors, "o-", color=WITNESSED, label="transformer")
        ax.axhline(found["mlp"]["approximation"], color=REFERENCE, ls="--", label="no attention")
        tick_at(ax, settings.widths)
        ax.set(title=target, xlabel="width")
        rows.append([target, *errors, found["mlp"]["approximation"]])
    axes[0].set(ylabel="approximation error in W1")
    axes[0].legend(frameon=False)
    text = (
        f"Each model has {settings.depth} blocks and trains for {settings.steps} steps on fresh "
        f"samples of {settings.tokens} tokens, with the W1 distance to the target's image of the "
        f"sample as its loss. The error is W1(F(μ), G(μ)), averaged over {settings.held_out} "
        f"held-out laws, each given as {settings.grid} quantiles.\n\n"
        "One head with A = 0 and V = −1 centres exactly, so that error is the optimiser's and "
        "the quantile grid's. The control is the widest network without its attention layers, "
        "trained in the same way."
    )
    columns = ["target", *(f"width {width}" for width in settings.widths), "no attention"]
    return Section("Approximation error", text, Table(columns, rows), figure)


def _by_size(runs: Runs, settings: Settings) -> Section:
    figure, axes = panels(3, width=3.2, height=3.0, sharey=True)
    rows = []
    for ax, (target, found) in zip(axes, runs.items(), strict=True):
        widest, sizes = found["transformers"][-1], settings.sizes
        ax.loglog(sizes, widest["total"], "o-", color=WITNESSED, label="total")
        ax.loglog(sizes, widest["sampling"], ".--", color=FITTED, label="sampling")
        ax.axhline(widest["approximation"], color=WITNESSED, ls=":", label="approximation")
        ax.loglog(sizes, widest["iid"], color=REFERENCE, lw=1, label="N draws from G(μ)")
        ax.loglog(sizes, found["mlp"]["total"], "--", color=REFERENCE, label="total, no attention")
        tick_at(ax, sizes)
        ax.set(title=target, xlabel="sample size N")
        at_largest = [widest[name][-1] for name in ("total", "sampling", "iid")]
        rows.append([target, *at_largest, found["slope"], found["gain_over_mlp"]])
    # Centring's approximation error is so small that it would flatten every other line.
    least = min(found["transformers"][-1]["sampling"][-1] for found in runs.values())
    axes[0].set(ylabel="held-out W1", ylim=(least / 10, 1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    text = (
        "The widest model, with its weights fixed, reads N independent draws from each held-out "
        "law. The total error is at most the approximation error plus the sampling error. The "
        f"table is at N = {settings.sizes[-1]}."
    )
    columns = ["target", "total", "sampling", "N draws from G(μ)", "sampling slope", "gain"]
    return Section("Sampling error", text, Table(columns, rows), figure)


def _point_mass(runs: Runs) -> Section:
    errors = runs["blur"]["transformers"][-1]["shrinking"]
    figure, (ax,) = panels()
    ax.plot(SPREADS, errors, "o-", color=WITNESSED, label="widest transformer")
    ax.plot([0], [FLOOR], "_", color=PROVEN, ms=22, mew=2, label="proven floor at h = 0")
    ax.set_xscale("symlog", linthresh=0.01, linscale=0.5)
    ax.set(
        xlabel="spread h of the input N(0, h²)", ylabel="error of the blur in W1", ylim=(0, None)
    )
    ax.legend(frameon=False)
    text = (
        "A transformer moves atoms and cannot split one. So its image of a point mass is a point "
        f"mass, at least σ E|Z| = {FLOOR:.4f} from the blurred law. As the input narrows, its "
        "error has to climb to that floor. Training drew no component narrower than 0.3."
    )
    table = Table(["h", "error"], list(zip(SPREADS, errors, strict=True)))
    return Section("A point mass", text, table, figure)


def in_the_plane(runs: Runs) -> Section:
    """Show the planar maps' errors against the size of the context."""
    figure, axes = panels(2, width=3.8, height=3.2, sharey=True)
    rows = []
    for ax, (target, found) in zip(axes, runs.items(), strict=True):
        (model,) = found["transformers"]
        ax.loglog(SIZES, model["total"], "o-", color=WITNESSED, label="transformer")
        ax.axhline(model["approximation"], color=WITNESSED, ls=":", label="on the law itself")
        ax.loglog(SIZES, model["plug_in"], color=REFERENCE, lw=1, label="exact map of the sample")
        ax.loglog(SIZES, found["mlp"]["total"], "--", color=REFERENCE, label="no attention")
        ax.set_xticks(SIZES, [f"{size:,}" for size in SIZES])
        ax.set(title=target, xlabel="tokens in the context")
        rows.append([target, *model["total"], model["approximation"], found["mlp"]["total"][-1]])
    axes[0].set(ylabel="held-out W1")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    text = (
        "Whitening gives a planar law mean 0 and covariance I. Recolouring is cross-attention: it "
        "maps queries from another law by x ↦ m + Σ^½ x, with the context's mean and covariance. "
        f"Both train on {TOKENS} tokens, with the Sinkhorn divergence as the loss. The error is "
        "the exact W1 between the learned and the true images of the same held-out queries."
    )
    columns = ["target", *(f"N = {size:,}" for size in SIZES), "the law itself", "no attention"]
    return Section("In the plane", text, Table(columns, rows), figure)
