"""The claims, text, tables and figures of the main report."""

import dataclasses
import math
from typing import Any

from measureformer.results import Claim, Section, Table
from measureformer.results._figures import PROVEN, REFERENCE, WITNESSED, panels
from measureformer.results._sections import show, show_log
from measureformer.studies._probe._measure import ALPHA, Comparison, Findings

_BOUNDS = {"local": "Local certificate", "hull": "Hull certificate", "ball": "Bound on the ball"}
_MARKERS = {"particle": "o", "split": "s", "teleport": "^", "ghost": "D"}


def claims(found: Findings) -> list[Claim]:
    """Check each witness against its derivative, and against each bound that covers it."""
    name = found.side.name
    result = [
        Claim.check(
            f"{name}-{metric}-confirmed",
            f"Exact transport confirms the {metric.upper()} derivative in the {name} "
            "(relative gap).",
            abs(witness.ratio - witness.derivative) / (witness.derivative or 1),
            high=0.01,
        )
        for metric, witness in found.witnesses.items()
    ]
    for kind, comparison in found.comparisons.items():
        if comparison.log_bound is not None:
            worst = max(comparison.witnessed.values())
            result.append(
                Claim.check(
                    f"{name}-under-{kind}-bound",
                    f"No move of the {name} exceeds the {_BOUNDS[kind].lower()} "
                    "(witnessed / proven).",
                    math.exp(math.log(worst) - comparison.log_bound) if worst else 0.0,
                    high=1,
                )
            )
    return result


def sections(found: list[Findings], config: dict[str, Any]) -> list[Section]:
    """Lay out the page: a summary of each side first, then the details of each."""
    model = "your model"
    if config["model"] == "random":
        model = f"a random transformer (depth {config['depth']}, heads {config['heads']})"
    result = [_summary(finding, model) for finding in found]
    if "warning" in config:
        result.insert(1, Section("Caution", config["warning"]))
    for finding in found:
        suffix = "" if len(found) == 1 else f": {finding.side.name}"
        for part in _constants, _bounds, _tails, _sampling:
            section = part(finding)
            result.append(dataclasses.replace(section, title=section.title + suffix))
    return result


def _summary(found: Findings, model: str) -> Section:
    side, given = found.side, found.side.input
    n, dim = given.whole.points.shape
    rows: list[list[Any]] = []
    for metric, witness in found.witnesses.items():
        how = f"token {found.token(metric)}" + (", after screening" if witness.screened else "")
        rows.append([f"Local constant in {metric.upper()}", witness.ratio, "witnessed", how])
    for kind, comparison in found.comparisons.items():
        rows.append([_BOUNDS[kind], _proven(comparison), "proven", comparison.scope])
    where = f"on SG({ALPHA:g}, {found.beta:.3g})"
    rows.append(["Hölder exponent, at least", found.proven_exponent, "proven", where])
    if found.holder is not None:
        flat = found.holder.exponent < 0.02
        how = "about 0: closer inputs gave no closer outputs" if flat else "the worst pairs found"
        rows.append(["Hölder exponent", found.holder.exponent, "fitted", how])
    if found.sampling is not None:
        low, high = found.sampling.interval
        interval = f"95% interval {low:.2f} to {high:.2f}" if low <= high else "the error is 0"
        rows.append(["Slope of error in sample size", found.sampling.exponent, "fitted", interval])
    if given.note:
        rows.append(["Tokens probed", len(given.rows), "", given.note])

    source = "drawn from a standard normal law" if given.law else "as given"
    text = (
        f"If the {side.name} {'moves' if side.name == 'context' else 'move'} by a small distance, "
        f"how far can the output of {model} move? Here some move of one token is stretched "
        f"{show(found.witnesses['w1'].ratio)} times in W1. The cloud has {n:,} tokens of dimension "
        f"{dim}, {source}; they are counted from 0.\n\n"
        "A witnessed number comes from a real pair of measures, so the true constant is at least "
        "that. A proven one is a guarantee. A fitted one is an estimate."
    )
    title = "Summary" if side.name == "tokens" else f"Summary: {side.name}"
    return Section(title, text, Table(["Quantity", "Value", "Kind", "Note"], rows), summary=True)


def _constants(found: Findings) -> Section:
    figure, axes = panels(2)
    for ax, (metric, witness) in zip(axes, found.witnesses.items(), strict=True):
        witness.plot(ax).legend(
            [ax.collections[1]], [f"token {found.token(metric)}"], frameon=False
        )
    text = (
        "Derivatives find the move of the tokens that the model stretches most, and exact "
        "transport confirms it on a real pair. In W1 the worst move is always one token's. In W2 "
        "all tokens move, and the figure marks the one that moves most. Arrows are magnified."
    )
    if found.witnesses["w1"].screened:
        text += " In W1 the tokens were screened, and only the most promising were tried singly."
    return Section("Local constants", text, figure=figure)


def _bounds(found: Findings) -> Section:
    figure, (ax,) = panels(width=9.2, height=1.5 + 0.6 * len(found.comparisons))
    rows, reasons = [], []
    for height, (kind, comparison) in enumerate(found.comparisons.items()):
        witnessed = {moves: ratio for moves, ratio in comparison.witnessed.items() if ratio > 0}
        for moves, ratio in witnessed.items():
            style = {"marker": _MARKERS[moves], "facecolors": "none", "edgecolors": WITNESSED}
            ax.scatter(math.log10(ratio), height, label=f"witnessed: {moves}", **style)  # type: ignore[arg-type]
        if comparison.log_bound is None:
            reasons.append(f"{_BOUNDS[kind]}: {comparison.reason}")
        elif math.isfinite(comparison.log_bound):
            bound = comparison.log_bound / math.log(10)
            ax.scatter(bound, height, marker="|", s=300, lw=3, color=PROVEN, label="proven")
            if witnessed:
                ends = math.log10(max(witnessed.values())), bound
                ax.hlines(height, *ends, color=REFERENCE, linestyles=":", zorder=0)
        rows.append([_BOUNDS[kind], comparison.scope, comparison.witnessed, _proven(comparison)])
    ax.set_xscale("symlog", linthresh=4, linscale=2)
    ax.margins(x=0.08)
    low, high = ax.get_xlim()
    ticks = [*range(-4, 5), *(10**k for k in range(1, 12, 1 if high < 1e5 else 2))]
    ax.set_xticks([tick for tick in ticks if low <= tick <= high])
    ax.xaxis.set_major_formatter("{x:g}")
    ax.set_yticks(range(len(rows)), [_BOUNDS[kind] for kind in found.comparisons])
    ax.set(
        xlabel="log₁₀ of the W1 constant (the axis is compressed past 4)",
        ylim=(len(rows) - 0.5, -0.5),
    )
    legend = dict(zip(*reversed(ax.get_legend_handles_labels()), strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside right center", frameon=False)
    text = (
        "Each true constant lies between the witnesses and the bound of its row. The certificates "
        "read these tokens, while the bound on the ball must allow for any, and is far larger. "
        "The local certificate measures an input's move token by token, which equals W1 when one "
        "token moves, or when no two are closer than four times the margin.\n\n"
        "A particle move shifts a token whole. A split shifts a sliver of one, a teleport carries "
        "that sliver anywhere in the ball, and a ghost is a sliver added anywhere and then shifted."
    )
    table = Table(["Bound", "Holds for", "Witnessed", "Proven"], rows)
    paragraphs = [text, found.notes.get("slivers", ""), *reasons]
    return Section("Witnessed beside proven", "\n\n".join(paragraphs), table, figure)


def _tails(found: Findings) -> Section:
    figure, axes = panels(1 if found.holder is None else 2)
    found.tails.plot(axes[0]).set_title("Tails")
    paragraphs = [
        "SG(α, β) holds the measures whose mass beyond a radius r is at most α exp(−r²/β). These "
        f"tokens are in SG({ALPHA:g}, {found.beta:.3g}). On such a class a transformer need not be "
        "Lipschitz, only Hölder: inputs δ apart give outputs about δ^γ apart, or less.",
        *found.tails.warnings,
        found.notes.get("proven_exponent", ""),
        found.notes.get("holder", ""),
    ]
    if found.proven_exponent is not None:
        verdict = ", which is too small to be of use" if found.proven_exponent < 1e-3 else ""
        paragraphs[0] += f" Every γ below {found.proven_exponent:.3g} is proven{verdict}."
    if found.holder is not None:
        found.holder.plot(axes[1]).set_title("The worst pairs found")
        paragraphs += found.holder.warnings
    return Section("Tails and the Hölder exponent", "\n\n".join(paragraphs), figure=figure)


def _sampling(found: Findings) -> Section:
    title = "Error against sample size"
    if found.sampling is None:
        return Section(title, found.notes["sample_complexity"])
    figure, (ax,) = panels(width=5.4)
    found.sampling.plot(ax)
    expected = "−1/2 at fixed queries, or flatter where attention is sharp"
    if found.side.name != "context":
        expected = "−1/d for a cloud that fills d ≥ 3 dimensions, and −1/2 for fewer"
    text = (
        f"Two independent samples of size N from the {found.side.name} go through the model, and "
        f"their outputs are compared exactly. Expect a slope near {expected}."
    )
    return Section(title, "\n\n".join([text, *found.sampling.warnings]), figure=figure)


def _proven(comparison: Comparison) -> str:
    return "not covered" if comparison.log_bound is None else show_log(comparison.log_bound)
