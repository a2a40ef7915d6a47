"""The text, tables and figures of the optimal-control study."""

from typing import Any

import numpy as np

from measureformer._base import FITTED, PROVEN, REFERENCE, WITNESSED, panels
from measureformer.results import Section, Table
from measureformer.studies._optimal_control._training import (
    METHODS,
    PLAN_EPSILONS,
    PLAN_OFFSET,
    SHIFT,
    TRAINING_EPSILON,
)


def sections(results: dict[str, Any]) -> list[Section]:
    """Lay out the study's page."""
    return [
        _actions(results["action_counts"], results["action_runs"]),
        _bounds({"published size": results["published_bounds"], "tiny": results["tiny_bounds"]}),
        _quantization(results["quantization"]),
        _robust_plans(results["robust_plans"]),
        _gradient_training(results["gradient_training"]),
    ]


def _actions(counts: list[int], runs: list[dict[str, Any]]) -> Section:
    figure, (ax,) = panels(width=5.6)
    medians = {}
    for kind, colour in (("random", WITNESSED), ("fitted", FITTED)):
        for split, style in (("training", "o-"), ("test", "s--")):
            errors = [run[kind][split] for run in runs]
            low, median, high = np.quantile(errors, [0.25, 0.5, 0.75], axis=0)
            medians[f"{kind}, {split}"] = median
            ax.plot(counts, median, style, color=colour, label=f"{kind}, {split}")
            ax.fill_between(counts, low, high, color=colour, alpha=0.12, linewidth=0)
    ax.set(xlabel="actions", ylabel="error", ylim=(0, None))
    ax.legend(ncols=2)
    return Section(
        "Error against the number of actions",
        f"Medians and quartiles of {len(runs)} runs on 35 sequences of 4 tokens in the plane. "
        "Training error is that of the rounded dynamics, and test error that of the unrounded "
        "model. Fitted actions are two layers trained by gradient on a separate split, jittered.",
        Table(["actions", *medians], list(zip(counts, *medians.values(), strict=True))),
        figure,
    )


def _bounds(by_task: dict[str, list[dict[str, Any]]]) -> Section:
    figure, axes = panels(len(by_task), height=3.8)
    styles = {"finite-class": "o-", "total-variation": "^--", "wasserstein": "s:"}
    table = []
    for ax, (task, rows) in zip(axes, by_task.items(), strict=True):
        sizes = [row["pairs"] for row in rows]
        for method in rows[0]["bounds"]:
            values = [row["bounds"][method] for row in rows]
            label = f"{method.replace('wasserstein', 'Wasserstein')} bound"
            ax.loglog(sizes, values, styles[method], color=PROVEN, label=label)
        ax.loglog(sizes, [row["risk"] for row in rows], "o-", color=WITNESSED, label="true risk")
        ax.axhline(rows[-1]["ceiling"], color=REFERENCE, label="loss ceiling")
        ax.axhline(rows[-1]["constant_risk"], color=REFERENCE, ls="--", label="best constant")
        ax.set(xlabel="training pairs", ylabel="risk", title=task)
        for row in rows:
            scale = [row[name] for name in ("risk", "constant_risk", "ceiling")]
            for method, value in row["bounds"].items():
                failures = [row["failures"][method], row["resamples"]]
                table.append([task, method, row["pairs"], value, *scale, *failures])
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside right center")
    columns = ["task", "method", "n", "bound", "true risk", "best constant", "ceiling"]
    return Section(
        "Bounds against the true risk",
        "Medians of proven 95% bounds. One above the loss ceiling is vacuous, and one below the "
        "best constant shows that the model has learned. The tiny task has a known law on 256 "
        "pairs, so its risk is exact; at the published size it is a mean over 20,000 test pairs. "
        "The bounds are ours, and follow the route in the abstract of arXiv:2607.27975.",
        Table([*columns, "share failed", "resamples"], table),
        figure,
    )


def _quantization(rows: list[dict[str, float]]) -> Section:
    figure, (ax,) = panels()
    cells = [row["cells"] for row in rows]
    ax.loglog(cells, [row["error_bound"] for row in rows], "o-", color=PROVEN, label="proven")
    ax.loglog(cells, [row["error"] for row in rows], "o-", color=WITNESSED, label="witnessed")
    ax.set(xlabel="cells per axis", ylabel="largest move of an output token")
    ax.legend()
    return Section(
        "Quantization error",
        "How far rounding moves an output token on the test set, and two bounds on the unrounded "
        "model's risk: the finite-class bound applied directly, and transferred from the grid.",
        Table([name.replace("_", " ") for name in rows[0]], [list(row.values()) for row in rows]),
        figure,
    )


def _robust_plans(risks: dict[str, list[float]]) -> Section:
    return Section(
        "Robust dynamic programming",
        f"Mean risks on the tiny task of plans trained at radius ε. The offset adds {PLAN_OFFSET} "
        f"to every input. Worst cases are exact, over a W1 ball of radius {SHIFT}.",
        Table(["ε", *risks], list(zip(PLAN_EPSILONS, *risks.values(), strict=True))),
    )


def _gradient_training(cases: list[dict[str, Any]]) -> Section:
    figure, axes = panels(len(cases), sharey=True)
    tests = list(cases[0]["runs"][0]["plain"])
    colours = dict(zip(METHODS, (REFERENCE, WITNESSED, FITTED), strict=True))
    table, noise_wins = [], 0
    for ax, case in zip(axes, cases, strict=True):
        title = f"{case['pairs']} pairs, target noise {case['target_noise']:g}"
        medians = {
            method: np.median([list(run[method].values()) for run in case["runs"]], axis=0)
            for method in METHODS
        }
        for index, (method, risks) in enumerate(medians.items()):
            places = np.arange(len(tests)) + 0.27 * (index - 1)
            ax.bar(places, risks, 0.27, color=colours[method], label=method)
            table.append([title, method, *risks])
        ax.set_xticks(range(len(tests)), [test.replace(", ", ",\n") for test in tests], size=8)
        ax.set_title(title)
        noise_wins += int(np.sum(medians["input noise"] <= medians["robust"]))
    axes[0].set_ylabel("median test risk")
    axes[0].legend()
    return Section(
        "Robust training by gradient",
        f"Median test risk after training with the plain loss, the robust loss at radius "
        f"{TRAINING_EPSILON}, or Gaussian input noise of {SHIFT}. Every test shift has size "
        f"{SHIFT}. Ascent is a witnessed lower bound on the worst case.\n\n"
        f"Plain input noise does at least as well as the robust loss in {noise_wins} of these "
        f"{len(tests) * len(cases)} comparisons.",
        Table(["data", "training", *tests], table),
        figure,
    )
