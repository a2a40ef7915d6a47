"""The text, tables and figures of the study of stable models."""

from typing import Any

import numpy as np

from measureformer._base import FITTED, PROVEN, REFERENCE, WITNESSED, panels
from measureformer.results import Section, Table, show_log
from measureformer.studies._certified._clusters import MORE_POINTS, NOISE, POINTS
from measureformer.studies._certified._data import TITLES, UNITS
from measureformer.studies._certified._trial import SAMPLE_SIZES

_CLASSIFIERS = {
    "potentials": "potentials",
    "shifted": "potentials, with shifted copies",
    "brief": "potentials, brief training",
    "attention": "attention and potentials, brief training",
    "softmax": "softmax transformer",
    "neighbour": "nearest neighbour",
}
_MAPS = {
    "attention": "Gaussian attention",
    "pointwise": "an MLP, with no attention",
    "softmax": "softmax transformer",
}
Classifiers = dict[str, dict[str, Any]]


def sections(results: dict[str, Any], repeats: int) -> list[Section]:
    """Lay out the study's page."""
    classifiers = results["classifiers"]
    return [
        _accuracy(classifiers, repeats),
        _flips(classifiers),
        _clusters(results["clusters"]),
        _sampling(classifiers),
    ]


def _accuracy(classifiers: Classifiers, repeats: int) -> Section:
    figure, axes = panels(len(classifiers), width=4.2, height=3.7, sharey=True)
    rows = []
    for ax, (name, models) in zip(axes, classifiers.items(), strict=True):
        attacked = models["potentials"]["attacked"]
        curves = [
            (attacked["flips"], "potentials, attacked", WITNESSED, "-"),
            (attacked["proven"], "potentials, certified", PROVEN, "-"),
        ]
        everything = np.concatenate([run["margins"] for run in models["potentials"]["runs"]])
        curves.append((everything, "potentials, certified on all clouds", PROVEN, "--"))
        if "softmax" in models:
            curves.append(
                (models["softmax"]["attacked"]["flips"], "softmax, attacked", WITNESSED, ":")
            )
        if "neighbour" in models:
            margins = models["neighbour"]["runs"][0]["margins"]
            curves.append((margins, "nearest neighbour, certified", REFERENCE, "--"))
        grid = np.linspace(0, 1.3 * max(attacked["proven"]) or 1, 400)
        for margins, label, color, style in curves:
            if len(margins):
                shares = np.mean(np.array(margins)[None] > grid[:, None], axis=1)
                ax.plot(grid, 100 * shares, style, color=color, label=label)
        ax.set(title=TITLES[name], xlabel=f"W1 margin, in {UNITS[name]}", ylim=(0, 101))
        for kind, found in models.items():
            counts = len(found["runs"][0]["margins"]), len(found["attacked"]["flips"])
            margin = None if kind == "softmax" else found["margin"]
            figures = (
                100 * found["accuracy"],
                margin,
                found["flip"],
                found["gap"],
                found["constant"],
            )
            rows.append([TITLES[name], _CLASSIFIERS[kind], *figures, *counts])
    axes[0].set(ylabel="held-out accuracy, %")
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=len(axes), frameon=False)
    text = (
        "A cloud is certified at a margin if its label is right, and is proven to stay so under "
        "any change of that size in W1: points may move, appear, vanish or change weight. It is "
        "attacked if probes.flip found such a change. The two solid curves are on the same clouds, "
        "and their true robust accuracy lies between them. The other curves have their own.\n\n"
        f"Accuracies and certified margins are medians over {repeats} trainings, and a wrong label "
        "counts as the margin 0. The flip is a median over the clouds that were attacked, which "
        "differ from one training to the next, and the gap is that of a cloud's flip over its "
        "certificate. The constant is that of the layers before the potentials. The softmax "
        "transformer has no useful certificate."
    )
    columns = ["data", "model", "accuracy, %", "certified", "flip", "gap", "constant"]
    columns += ["clouds", "attacked"]
    return Section("Certified accuracy", text, Table(columns, rows), figure)


def _flips(classifiers: Classifiers) -> Section:
    examples = [
        example
        for name, models in classifiers.items()
        for example in models["potentials"]["runs"][0]["examples"]
        if name != "patches"
    ]
    title = "A cloud beside the nearest one found that flips it"
    if not examples:
        return Section(title, "None of the attacked clouds was classified rightly.")
    figure, axes = panels(len(examples), 2, width=2.7, height=2.9)
    for left, right, example in zip(axes, axes[len(examples) :], examples, strict=False):
        before, after, weights = (np.array(example[key]) for key in ("before", "after", "weights"))
        costs = weights * np.linalg.norm(after - before, axis=1)
        moved, areas = costs > 0.01 * costs.sum(), 3000 * weights
        left.scatter(before[:, 0], before[:, 1], areas, color=REFERENCE, linewidths=0)
        colors = np.where(moved, WITNESSED, REFERENCE)
        right.scatter(after[:, 0], after[:, 1], areas, color=colors, linewidths=0)
        trips = np.stack([before[moved], after[moved]]).transpose(2, 0, 1)
        right.plot(*trips, color=WITNESSED, lw=0.8)
        old, new = example["labels"]
        left.set_title(f"{old}, proven within {example['proven']:.3f}", fontsize=10)
        right.set_title(f"{new}, at a distance of {float(example['margin']):.3f}", fontsize=10)
        # An attack may send a sliver of almost no mass very far.
        low, high = before.min() - 2, before.max() + 2
        for ax in left, right:
            ax.set(xlim=(low, high), ylim=(high, low), aspect="equal", xticks=[], yticks=[])
    text = (
        "Above are the first held-out clouds that were classified rightly, with each atom's area "
        "in proportion to its mass. Below is the attack on each, with its main moves in blue."
    )
    return Section(title, text, figure=figure)


def _clusters(models: list[dict[str, Any]]) -> Section:
    rows = [
        [_MAPS[m["kind"]], show_log(m["log_constant"]), m["error"], m["error_on_more"]]
        for m in sorted(models, key=lambda m: (m["kind"], m["budget"]))
    ]
    text = (
        f"Each cloud has {POINTS} points in two to four clusters, with centres uniform in "
        f"[−1, 1]² and a standard deviation of {NOISE}. The error is the mean distance from a "
        "point's image to its cluster's centre, over that of the point itself, so 1 is doing "
        f"nothing. The same weights then read {MORE_POINTS} points."
    )
    columns = ["model", "proven constant", "error", f"error on {MORE_POINTS} points"]
    return Section("Points to their clusters' centres", text, Table(columns, rows))


def _sampling(classifiers: Classifiers) -> Section:
    figure, axes = panels(len(classifiers), width=4.2, height=3.7)
    rows = []
    for ax, (name, models) in zip(axes, classifiers.items(), strict=True):
        found = models["potentials"]["runs"][0]["sampling"]
        ax.loglog(
            SAMPLE_SIZES, found["expected_bound"], ":", color=PROVEN, label="proven in advance"
        )
        ax.loglog(SAMPLE_SIZES, found["w1"], "v-", color=PROVEN, label="proven: the sample's W1")
        ax.loglog(SAMPLE_SIZES, found["change"], "o-", color=FITTED, label="measured")
        ax.set(title=TITLES[name], xlabel="sample size N")
        columns = (found[key] for key in ("change", "w1", "expected_bound"))
        shares = (100 * share for share in found["certified"])
        rows += [[TITLES[name], *row] for row in zip(SAMPLE_SIZES, *columns, shares, strict=True)]
    axes[0].set(ylabel="largest change of a logit")
    legend = axes[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=1 + len(axes), frameon=False)
    text = (
        "The classifier reads N draws from a held-out cloud in its place. No logit can move "
        "further than W1 between the two. Before any sample is drawn, the expected largest change "
        "is at most D √(log(2J) / 2N) in any dimension, for J potentials and a cloud of diameter "
        "D. The last column is the share of samples that lie within the certified margin."
    )
    table = Table(["data", "N", "measured", "W1", "in advance", "label certified, %"], rows)
    return Section("Sampling error", text, table, figure)
