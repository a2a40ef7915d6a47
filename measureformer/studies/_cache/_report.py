"""The cache study's claims and page."""

from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer._base import REFERENCE, literal, panels, tick_at
from measureformer.results import Claim, Section, Table
from measureformer.studies._cache._trial import HEADLINE, MATCHING, OURS, SNAPKV, WHOLE

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Prompts = list[dict[str, Any]]

_COLUMNS = {
    "kl": "KL",
    "question_kl": "KL on the questions",
    "recall": "codes recalled",
    "answer_log_probability": "log-probability of a code",
}


def _by_model(prompts: Prompts) -> dict[str, Prompts]:
    return {p["model"]: [q for q in prompts if q["model"] == p["model"]] for p in prompts}


def _mean(prompts: Prompts, method: str, score: str = "kl", factor: int = HEADLINE) -> float:
    wanted = method, 1 if method == WHOLE else factor
    rows = (row for prompt in prompts for row in prompt["scores"])
    return float(np.mean([row[score] for row in rows if (row["method"], row["factor"]) == wanted]))


def _listed(prompts: Prompts, field: str) -> list[Any]:
    """List the methods or the factors, without the whole cache's."""
    return list(dict.fromkeys(row[field] for row in prompts[0]["scores"] if row["method"] != WHOLE))


def claims(prompts: Prompts) -> list[Claim]:
    """Judge each claim by the model on which it fares worst."""
    models = _by_model(prompts).values()
    at = f"At 1/{HEADLINE} of the entries,"

    def over(rival: str) -> float:
        return max(np.divide(_mean(texts, OURS), _mean(texts, rival)) for texts in models)

    lost = max(_mean(texts, WHOLE, "recall") - _mean(texts, OURS, "recall") for texts in models)
    return [
        Claim.check(
            "kl",
            f"{at} the mean KL over the next 64 real tokens is at most 0.03 nats.",
            max(_mean(texts, OURS) for texts in models),
            high=0.03,
        ),
        Claim.check(
            "over-snapkv",
            f"{at} that KL is at most a tenth of what our reimplementation of SnapKV gives.",
            over(SNAPKV),
            high=0.1,
        ),
        Claim.check(
            "over-attention-matching",
            f"{at} that KL is no more than our reimplementation of Attention Matching gives.",
            over(MATCHING),
            high=1,
        ),
        Claim.check(
            "bytes",
            f"{at} every cache takes at most 0.15 of the bytes.",
            max(_mean([prompt], OURS, "bytes") for prompt in prompts),
            high=0.15,
        ),
        Claim.check("recall-lost", f"{at} the share of codes recalled falls by this much.", lost),
    ]


def sections(prompts: Prompts) -> list[Section]:
    """Lay out the curves, the means at the headline size, and each text."""
    methods = _listed(prompts, "method")
    means = [
        [model, method, *(_mean(texts, method, score) for score in _COLUMNS)]
        for model, texts in _by_model(prompts).items()
        for method in (WHOLE, *methods)
    ]
    each = [
        [p["model"], p["text"], p["tokens"], _mean([p], OURS, "estimate")]
        + [_mean([p], method) for method in (OURS, MATCHING, SNAPKV)]
        for p in prompts
    ]
    return [
        Section(
            "Error against the share kept",
            "Each prompt has four door codes planted in it, and is compressed without what "
            "follows. KL is the divergence from the whole cache's predictions, in nats for each of "
            "the next 64 real tokens. A code is recalled if it is the likeliest answer to a "
            "question about it. Every rival is our own reimplementation.",
            figure=_curves(prompts),
        ),
        Section(
            f"Means at 1/{HEADLINE}",
            table=Table(["model", "method", *_COLUMNS.values()], means),
        ),
        Section(
            f"Each text's KL at 1/{HEADLINE}",
            "The estimate is what compress reports for the weighted atoms, from the model's own "
            "continuations. The other columns are measured on the real one.",
            table=Table(["model", "text", "tokens", "estimate", OURS, MATCHING, SNAPKV], each),
        ),
    ]


def _curves(prompts: Prompts) -> "Figure":
    models, factors = _by_model(prompts), _listed(prompts, "factor")
    figure, axes = panels(2, len(models))
    for (model, texts), kl, recall in zip(models.items(), axes[::2], axes[1::2], strict=True):
        for ax, score in (kl, "kl"), (recall, "recall"):
            for method in _listed(prompts, "method"):
                means = [_mean(texts, method, score, factor) for factor in factors]
                ax.plot(factors, means, "o-", label=method, linewidth=2.5 if method == OURS else 1)
            ax.set(xscale="log", xlabel="share of the entries kept", ylabel=_COLUMNS[score])
            ax.set_title(literal(model.rpartition("/")[2]))
            tick_at(ax, factors, "1/{}")
        kl.set_yscale("log")
        recall.axhline(_mean(texts, WHOLE, "recall"), color=REFERENCE, linestyle="--", label=WHOLE)
    figure.legend(*axes[1].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure
