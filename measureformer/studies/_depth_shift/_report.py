"""The claims, tables and figure of the depth-shift study."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer._base import FITTED, PROVEN, WITNESSED, panels
from measureformer.results import Claim, Section, Table, self_check
from measureformer.studies._depth_shift._trial import SHIFT

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]
_ANALOGUE = "ours, on bracket words; Zhang et al. (arXiv:2605.19944) use Countdown"


def claims(rows: list[Row], layers: int) -> list[Claim]:
    """Check the paper's statements on these models. `layers` is that of the middle shapes."""
    correlations = _correlations(rows, "shift")
    absolute, rotary = _where(rows, encoding="absolute"), _where(rows, encoding="rotary")
    found = [
        Claim.check(
            "risk-follows-w1",
            "Risk rises with the W1 shift: the median Spearman correlation over models. The test "
            "laws got even depth caps after odd ones were seen to break the order.",
            np.median(correlations),
            source=_ANALOGUE,
            low=0.9,
        ),
        Claim.check(
            "risk-follows-w1-share",
            "The share of models whose correlation is at least 0.9.",
            np.mean(correlations >= 0.9),
            source=_ANALOGUE,
            low=0.9,
        ),
        Claim.check(
            "risk-follows-w1-odd-cap",
            "The same share with a sixth test law, whose depth cap is one above the training cap.",
            np.mean(_correlations(rows, "shift_with_odd_cap") >= 0.9),
        ),
        self_check(
            Claim.check(
                "rope-flips",
                f"A shift of {SHIFT} positions changes no RoPE prediction: the worst share.",
                max(row["flips"] for row in rotary),
                high=1e-4,
            )
        ),
        Claim.check(
            "absolute-flips",
            "The same shift changes an absolute encoding's predictions: the mean share changed.",
            np.mean([row["flips"] for row in absolute]),
            source=_ANALOGUE,
            low=0.01,
        ),
        Claim.check(
            "rope-under-shift",
            "Mean risk on deeper words, absolute less RoPE: positive if RoPE helps.",
            _mean(absolute, _shifted) - _mean(rotary, _shifted),
        ),
    ]
    wide, middle, deep = (_where(rows, layers=count) for count in (layers // 2, layers, 2 * layers))
    if not middle:
        return found
    return [
        *found,
        Claim.check(
            "fit",
            f"Models of {layers} or more layers learn the training law: their mean risk on it.",
            _mean(middle + deep, _familiar),
            high=0.01,
        ),
        Claim.check(
            "layers-beat-width",
            f"At about equal size, {layers} layers beat {layers // 2} on the training law: the gap "
            "in mean risk.",
            _mean(wide, _familiar) - _mean(middle, _familiar),
            source=_ANALOGUE,
            low=1e-6,  # a tie is no win
        ),
        Claim.check(
            "layers-under-shift",
            "Mean risk on deeper words, wide less deep shapes: positive if layers help.",
            _mean(wide, _shifted) - _mean(deep, _shifted),
        ),
    ]


def sections(rows: list[Row]) -> list[Section]:
    """Lay out the page."""
    groups = sorted({(row["layers"], row["encoding"]) for row in rows})
    summary = [
        [*group, *_percentages(_where(rows, layers=group[0], encoding=group[1]))]
        for group in groups
    ]
    each = [
        [
            f"{row['layers']} × {row['dim']}",
            row["parameters"],
            row["max_depth"],
            row["encoding"],
            *_percentages([row]),
            row["shift"]["correlation"],
            row["shift"]["constant"],
        ]
        for row in rows
    ]
    scores = ["% risk, training law", "% risk, deeper", "% flipped", "% flipped at closers"]
    return [
        Section(
            "Risk against the shift",
            "Each line is one model, trained on Dyck-4 words of 48 tokens. W1 is measured from the "
            "training law on four standardized features of the nesting depth. Risk is the share of "
            "closing brackets given the wrong kind. This is an analogue of the paper's Countdown "
            "grid, not a reproduction.",
            figure=_figure(rows),
        ),
        Section(
            "Means by layers and encoding",
            f"A prediction is flipped if its argmax changes when all positions move by {SHIFT}. "
            "The four opening brackets are equally likely, so a flip among them is no error; the "
            "last column counts only predictions of a closing bracket.",
            Table(["layers", "encoding", *scores], summary),
        ),
        Section(
            "Every model",
            "K is fitted: the least constant with |change in risk| ≤ K · W1 on the five test laws.",
            Table(
                ["shape", "weights", "training depth", "encoding", *scores, "Spearman", "K"], each
            ),
        ),
    ]


def _where(rows: list[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row[name] == value for name, value in wanted.items())]


def _correlations(rows: list[Row], laws: str) -> np.ndarray:
    # A model whose risk never moves has no correlation, and counts against the claim.
    found = np.array([row[laws]["correlation"] or 0.0 for row in rows])
    return found.round(9)  # one swap among five is 0.9 less rounding


def _familiar(row: Row) -> float:
    return row["shift"]["risk"][0]


def _shifted(row: Row) -> float:
    return float(np.mean(row["shift"]["risk"][1:]))


def _mean(rows: list[Row], score: Callable[[Row], float]) -> float:
    return float(np.mean([score(row) for row in rows]))


def _percentages(rows: list[Row]) -> list[float]:
    scores = (_familiar, _shifted, lambda row: row["flips"], lambda row: row["closing_flips"])
    return [round(100 * _mean(rows, score), 2) for score in scores]


def _figure(rows: list[Row]) -> "Figure":
    depths = sorted({row["max_depth"] for row in rows})
    colours = dict(
        zip(sorted({row["layers"] for row in rows}), (PROVEN, WITNESSED, FITTED), strict=False)
    )
    figure, axes = panels(len(depths), width=4.6 if len(depths) == 1 else 3.3, sharey=True)
    for ax, depth in zip(axes, depths, strict=True):
        lines = {}
        for row in _where(rows, max_depth=depth):
            (lines[f"{row['layers']}-layer, {row['encoding']}"],) = ax.plot(
                row["shift"]["distance"],
                100 * np.array(row["shift"]["risk"]),
                ".-" if row["encoding"] == "absolute" else ".--",
                color=colours[row["layers"]],
                linewidth=1,
            )
        ax.set(title=f"trained to depth {depth}", xlabel="W1 from the training law")
    axes[0].set(ylabel="% of closing brackets wrong")
    axes[-1].legend(lines.values(), lines.keys(), fontsize="small")
    return figure
