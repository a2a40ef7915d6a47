"""The claims, tables and figure of the arithmetic study."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer._base import FITTED, PROVEN, REFERENCE, WITNESSED, panels
from measureformer.results import Claim, Section, Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]
_PAPER = "Xu et al., arXiv:2407.17963"
_GENERALIZES = 0.95
_STYLES: dict[str, dict[str, Any]] = {
    "absolute": {"color": PROVEN, "marker": "o", "markersize": 8},
    "relative": {"color": WITNESSED, "marker": "s", "markersize": 4},
    "rotary": {"color": FITTED, "marker": "x", "linestyle": ":"},
}


def _next_length(row: Row) -> float:
    return row["accuracy"][row["digits"]]


def _best_longer(row: Row) -> float:
    return max(row["accuracy"][row["digits"] :])


def _worst_to_double(row: Row) -> float:
    return min(row["accuracy"][row["digits"] : 2 * row["digits"]])


def _worst_shorter(row: Row) -> float | None:
    return min(row["accuracy"][: row["digits"] - 1], default=None)


def _truncates(row: Row) -> float:
    return row["agreement"][row["digits"]]


def _formula_error(row: Row) -> float:
    return abs(row["accuracy"][row["digits"] + 1] - row["formula"])


_Score = Callable[[Row], float | None]
_SCORES: dict[_Score, str] = {
    _worst_shorter: "worst accuracy below n digits",
    _next_length: "accuracy at n + 1 digits",
    _best_longer: "best accuracy above n digits",
    _worst_to_double: "worst accuracy from n + 1 to 2n digits",
    _truncates: "agreement with the truncated function at n + 1 digits",
    _formula_error: "distance from the truncation's predicted accuracy at n + 2 digits",
}
# By task and encoding: each claim's name, its score, and the range that the score should fall in.
_CLAIMS: dict[tuple[str, str], list[tuple[str, _Score, dict[str, Any]]]] = {
    ("sum", "absolute"): [
        ("absolute-sum", _best_longer, {"high": 0.01}),
        ("absolute-truncation", _truncates, {"low": 0.95}),
    ],
    ("sum", "relative"): [("relative-sum", _worst_to_double, {"low": 0.95})],
    ("sum", "rotary"): [("rotary-sum", _best_longer, {"high": 0.03})],
    ("sum mod 100", "absolute"): [("mod-100", _next_length, {"low": 0.95})],
    ("sum mod 100", "relative"): [("mod-100-relative", _next_length, {"low": 0.95})],
    ("sum mod 101", "absolute"): [("mod-101", _next_length, {"high": 0.03})],
    ("sum mod 101", "relative"): [("mod-101-relative", _next_length, {"high": 0.03})],
    ("product", "absolute"): [("absolute-product", _best_longer, {"high": 0.03})],
    ("product", "relative"): [("relative-product", _best_longer, {"high": 0.03})],
    ("product in base 5", "absolute"): [("product-downward", _worst_shorter, {"low": 0.95})],
    ("product in base 5", "relative"): [("relative-downward", _worst_shorter, {"low": 0.95})],
}
_QUINARY = " The base is ours, chosen after three decimal digits had not fitted."
_ADAPTED = {
    "relative-sum": " Its recipe was chosen with scores on longer sums in view.",
    "mod-101-relative": " It was given a third digit after two had failed downward.",
    "product-downward": _QUINARY,
    "relative-downward": _QUINARY,
}


def claims(rows: list[Row]) -> list[Claim]:
    """Check the predictions on the models that fitted their training length."""
    tested = [row for row in rows if row["group"] != "ablation"]
    fit = Claim.check(
        "fit",
        "Every model learns its own training length: the least accuracy on it.",
        min(run["fit"] for row in tested for run in row["runs"]),
        low=0.95,
    )
    covered = [row for row in rows if row["group"] == "grid" and row["encoding"] != "rotary"]
    verdicts = [right for row in covered for *_, right in _directions(row) if right is not None]
    table = Claim.check(
        "wrong-predictions",
        f"Of {len(verdicts)} combinations of task, encoding and direction on which all seeds "
        "agree, each comes out as the paper's table says: the number that do not.",
        verdicts.count(False),
        source=f"{_PAPER}; the relative encoding is ours",
        high=0 if verdicts else None,
    )
    return [fit, table, *(claim for row in tested for claim in _row_claims(row))]


def _directions(row: Row) -> Iterator[tuple[float | None, bool, bool | None]]:
    """Yield the score, the prediction and whether that is right, downward and then upward."""
    for direction, score in (("downward", _worst_shorter), ("upward", _next_length)):
        predicted, median = row["predicted"][direction], score(row)
        outcomes = {(each or 0) >= _GENERALIZES for each in _by_seed(row, score)}
        is_decided = row["fitted"] and median is not None and len(outcomes) == 1
        yield median, predicted, predicted in outcomes if is_decided else None


def _by_seed(row: Row, score: _Score) -> list[Any]:
    return [score(row | run) for run in row["runs"]]


def _row_claims(row: Row) -> Iterator[Claim]:
    if row["group"] == "moduli":
        name = row["name"].removeprefix("sum ").replace(" ", "-")
        checks: list[tuple[str, _Score, dict[str, Any]]] = [(name, _formula_error, {"high": 0.05})]
    else:
        checks = _CLAIMS[row["name"], row["encoding"]]
    subject = f"{row['name'].capitalize()}, {row['encoding']} positions"
    is_published = row["encoding"] == "absolute" and row["group"] != "longer"
    source = _PAPER if is_published else f"ours, with the prediction of {_PAPER}"
    if row["encoding"] == "rotary":
        source = "ours"
    for name, score, limits in checks:
        if not row["fitted"]:
            yield Claim.check(name, f"{subject}: not fitted, so no claim. Raise effort.", None)
            continue
        statement = f"{subject}: {_SCORES[score]}.{_ADAPTED.get(name, '')}"
        claim = Claim.check(name, statement, score(row), source=source, **limits)
        each = _by_seed(row, score)
        if len({Claim.check(name, "", value, **limits).holds for value in each}) > 1:
            statement += f" Its seeds give {min(each):.3g} to {max(each):.3g}, so no verdict."
            claim = dataclasses.replace(claim, statement=statement, holds=None)
        yield claim


def sections(rows: list[Row]) -> list[Section]:
    """Lay out the page."""
    grid, moduli, ablations = (
        [row for row in rows if row["group"] in groups]
        for groups in (("grid", "longer"), ("moduli",), ("ablation",))
    )
    found = [
        Section(
            "Predicted beside measured",
            "Each model trains on problems whose longer operand has exactly n digits. Scores are "
            "percentages of exact answers, as medians over seeds. Shorter is the worst length "
            f"below n, and longer is n + 1. A model generalizes if it scores {_GENERALIZES:.0%}, "
            "and a prediction is called right or wrong only if all seeds agree.",
            Table(
                ["task", "encoding", "n", "fit", "shorter", "predicted", "longer", "predicted"],
                [_prediction(row) for row in grid],
            ),
            _figure(grid, moduli),
        )
    ]
    if moduli:
        columns = ["task", "fit", "at n + 1", "at n + 2", "formula", "truncation at n + 2"]
        text = (
            "Absolute positions. The formula is Arithmetic.predicted_accuracy, which for sums is "
            "gcd(p, 10ⁿ)/p. The last column is what the exactly truncated function scores on the "
            "same problems."
        )
        found.append(Section("Other moduli", text, Table(columns, list(map(_modulus, moduli)))))
    if ablations:
        columns = ["change", "weights", "fit", "by length, from 1", "truncation at n + 1"]
        text = (
            "The absolute sum model with one thing changed, one seed each. Fit is measured on "
            "fresh problems from the training law."
        )
        table = Table(columns, list(map(_ablation, ablations)))
        found.append(Section("Model size, data size and support", text, table))
    return found


def _percent(share: Any) -> Any:
    return np.round(100 * np.asarray(share), 1).tolist()


def _fit(row: Row) -> str:
    return f"{_percent(row['fit']):g}" + ("" if row["fitted"] else " (not fitted)")


def _prediction(row: Row) -> list[Any]:
    entries = [row["name"], row["encoding"], row["digits"], _fit(row)]
    for score, predicted, right in _directions(row):
        verdict = "generalizes" if predicted else "fails"
        if right is not None:
            verdict += ": right" if right else ": wrong"
        entries += [None if score is None else _percent(score), verdict]
    return entries


def _modulus(row: Row) -> list[Any]:
    n = row["digits"]
    scores = [*row["accuracy"][n : n + 2], row["formula"], row["truncation_accuracy"][n + 1]]
    return [row["name"], _fit(row), *_percent(scores)]


def _ablation(row: Row) -> list[Any]:
    weights = row["runs"][0]["parameters"]
    return [row["name"], weights, _fit(row), _percent(row["accuracy"]), _percent(_truncates(row))]


def _figure(grid: list[Row], moduli: list[Row]) -> "Figure":
    names = list(dict.fromkeys(row["name"] for row in grid))
    count = len(names) + bool(moduli)
    figure, axes = panels(min(count, 3), -(-count // 3), width=3.3, height=2.7)
    for ax, name in zip(axes, names, strict=False):
        for row in (row for row in grid if row["name"] == name):
            lengths = np.arange(1, len(row["accuracy"]) + 1)
            label = row["encoding"] + ("" if row["fitted"] else " (not fitted)")
            ax.plot(lengths, _percent(row["accuracy"]), label=label, **_STYLES[row["encoding"]])
        for digits in {row["digits"] for row in grid if row["name"] == name}:
            ax.axvline(digits, color=REFERENCE, linewidth=8, alpha=0.2, zorder=0)
        ax.set(title=name, xlabel="digits (shaded: training)", ylabel="% exact", ylim=(-5, 105))
        ax.locator_params(axis="x", integer=True)
        ax.legend(fontsize="small")
    if moduli:
        ax, tasks = axes[len(names)], [row["cell"].task for row in moduli]
        labels = [f"{'+' if task.operation == 'sum' else '×'}\n{task.modulus}" for task in tasks]
        measured = [row["accuracy"][row["digits"] + 1] for row in moduli]
        ax.bar(labels, _percent(measured), color=PROVEN, label="absolute")
        formula = _percent([row["formula"] for row in moduli])
        ax.plot(labels, formula, "k_", markersize=18, label="predicted")
        ax.tick_params(axis="x", labelsize="x-small")
        ax.set(title="modulo p, at n + 2 digits", xlabel="p", ylabel="% exact", ylim=(-5, 105))
        ax.legend(fontsize="small")
    for ax in axes[count:]:
        ax.remove()
    return figure
