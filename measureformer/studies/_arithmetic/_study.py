"""Which arithmetic a transformer carries over to shorter and longer numbers."""

from typing import Any

import numpy as np

from measureformer._base import require_seed, track
from measureformer.results import Report
from measureformer.studies._arithmetic._plan import Entry, plan
from measureformer.studies._arithmetic._report import claims, sections
from measureformer.studies._arithmetic._trial import run_trial
from measureformer.studies._decoder import check_size, trained
from measureformer.studies._store import Directory, Scale, Store, at_scale


def arithmetic(
    *,
    scale: Scale = "default",
    seed: int = 0,
    directory: Directory = None,
    dim: int = 64,
    layers: int = 2,
    effort: float = 1.0,
) -> Report:
    """Train on n-digit arithmetic, test at other lengths, and compare with Xu et al. (2407.17963).

    Most scores are medians over 3 seeds. A model that has not fitted its training length proves
    nothing by failing at another, so it is marked and makes no claim. Nor is there a verdict where
    the seeds disagree.

    Args:
        scale: "smoke" trains one tiny model. "default" covers sums with absolute and relative
            positions, and sums modulo 100 and 101. "full" adds products, RoPE, more moduli, and
            changes of model size, data size and training support.
        seed: Decides the weights and the data.
        directory: Keeps finished models' scores and a checkpoint, so that a killed run resumes.
        dim: The models' width, a multiple of 8.
        layers: Their number of blocks.
        effort: Multiplies the number of training steps.
    """
    check_size(dim=dim, layers=layers, effort=effort)
    require_seed(seed)
    entries = at_scale(scale, plan(dim=dim, layers=layers, effort=effort))
    store, rows = Store(directory), []
    for entry in track(entries, "tasks"):
        repeats = range(entry.repeats)
        runs = [trained(store, run_trial, entry.trial, seed=seed, repeat=i) for i in repeats]
        rows.append(_row(entry, runs))
    return Report(
        name="arithmetic",
        config={"scale": scale, "seed": seed, "dim": dim, "layers": layers, "effort": effort},
        results={"models": rows},
        claims=claims(rows),
        sections=sections(rows),
    )


def _row(entry: Entry, runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Put an entry's predictions beside the medians of its runs."""
    trial, task = entry.trial, entry.trial.task
    medians = {
        name: np.median([run[name] for run in runs], axis=0).tolist()
        for name in ("fit", "accuracy", "agreement", "truncation_accuracy")
    }
    needed = 0.95 if task.operation == "product" or task.modulus == 101 else 0.99
    return {
        "group": entry.group,
        "name": entry.name,
        "encoding": trial.encoding,
        "digits": trial.digits,
        "fitted": medians["fit"] >= needed,
        **medians,
        "predicted": task.generalization(trial.encoding, digits=trial.digits).to_dict(),
        "formula": task.predicted_accuracy(digits=trial.digits),
        "cell": trial,
        "runs": runs,
    }
