"""Certified accuracy in W1, and what attention adds under a proven constant."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from measureformer._base import require_seed, track
from measureformer.results import Claim, Report, guarantee
from measureformer.studies._certified import _clusters, _data, _trial
from measureformer.studies._certified._sections import sections
from measureformer.studies._certified._trial import Plan
from measureformer.studies._store import Directory, Scale, Store, at_scale


@dataclasses.dataclass(frozen=True)
class _Settings:
    repeats: int
    data: dict[str, Plan]
    clusters: tuple[tuple[str, float, int], ...]  # each model's kind, budget and updates
    held_out_mixtures: int


def _steps(potentials: int, attention: int, softmax: int) -> dict[str, int]:
    return {
        "potentials": potentials,
        "brief": attention,
        "attention": attention,
        "softmax": softmax,
    }


_CLUSTERS = ("attention", 4.0, 300), ("pointwise", 4.0, 300), ("softmax", math.inf, 1000)
_SCALES = {
    "smoke": _Settings(
        repeats=1,
        data={"digits": Plan({"potentials": 100}, {"potentials": 2}, 8, {"anchors": 16}, 160)},
        clusters=(("attention", 4.0, 40),),
        held_out_mixtures=16,
    ),
    "default": _Settings(
        repeats=3,
        data={
            "digits": Plan(_steps(2000, 200, 600), {"potentials": 16, "softmax": 3}, 450),
            "patches": Plan({"potentials": 600}, {"potentials": 4}, 0),
        },
        clusters=_CLUSTERS,
        held_out_mixtures=1024,
    ),
    "full": _Settings(
        repeats=3,
        data={
            "digits": Plan(_steps(2000, 1000, 2000), {"potentials": 40, "softmax": 10}, 450),
            "patches": Plan(_steps(1500, 600, 1500), {"potentials": 10, "softmax": 5}, 100),
            "mnist": Plan(
                {"potentials": 3000, "shifted": 3000} | _steps(3000, 300, 3000),
                {"potentials": 10, "softmax": 3},
                1000,
                {"anchors": 256, "maxima": 16, "minima": 8},
            ),
        },
        clusters=(("attention", 2.0, 300), *_CLUSTERS, ("attention", 16.0, 300)),
        held_out_mixtures=1024,
    ),
}
# The least clean accuracy and median certified margin that are claimed.
_TARGETS = {"digits": (0.95, 0.09), "patches": (0.9, 0.03), "mnist": (0.93, 0.2)}


def certified(*, scale: Scale = "default", seed: int = 0, directory: Directory = None) -> Report:
    """Train classifiers that are stable by construction, and certify and attack them in W1.

    The data are pictures of digits, read as weighted clouds of pixels or of patches. Beside the
    model of `stable.train_classifier` stand the same model with Gaussian attention, an
    unconstrained softmax transformer, and the nearest neighbour in W1. A second task sends each
    point to the centre of its cluster, under a proven constant. Figures are medians over three
    trainings, on held-out data. The study needs the `data` extra.

    Args:
        scale: "smoke" runs in seconds, with too little training for the claims; "full" adds MNIST,
            and gives the figures in the docs.
        seed: The source of all randomness, the held-out part included; not negative.
        directory: Where to keep checkpoints and finished models' results, so that a run resumes.
    """
    require_seed(seed)
    settings, store = at_scale(scale, _SCALES), Store(directory)
    keys = jax.random.split(jax.random.key(seed), settings.repeats)
    results = {
        "classifiers": {
            name: _classifiers(store, keys, name, plan, seed)
            for name, plan in settings.data.items()
        },
        "clusters": [
            _cluster_model(store, keys, (*model, settings.held_out_mixtures), seed)
            for model in track(settings.clusters, "clusters")
        ],
    }
    return Report(
        name="certified",
        config={"scale": scale, "seed": seed} | dataclasses.asdict(settings),
        results=results,
        claims=list(_claims(results)),
        sections=sections(results, settings.repeats),
    )


def _classifiers(store: Store, keys: jax.Array, name: str, plan: Plan, seed: int) -> dict[str, Any]:
    split, found = _data.load(name, seed, plan.count), {}
    for kind in track(list(plan.steps), _data.TITLES[name]):
        runs = []
        for repeat, key in enumerate(keys):
            piece = f"{name}-{kind}", (plan, seed, repeat)
            run = functools.partial(_trial.run, key, split, plan, kind, repeat)
            runs.append(store.get(*piece, functools.partial(run, store.scratch(*piece))))
        found[kind] = _summary(runs)
    if plan.neighbours:
        search = functools.partial(_trial.nearest_neighbour, split, plan.neighbours)
        found["neighbour"] = _summary([store.get(f"{name}-neighbour", (plan, seed), search)])
    return found


def _summary(runs: list[dict[str, Any]]) -> dict[str, Any]:
    """Take medians over the trainings, and pool the attacks, which were on different clouds."""
    proven = np.array([run["margins"][k] for run in runs for k in run["attacked"]])
    flips = np.array([float(margin) for run in runs for margin in run["flips"]])
    gaps = flips[proven > 0] / proven[proven > 0]
    return {
        "accuracy": np.median([run["accuracy"] for run in runs]),
        "margin": np.median([np.median(run["margins"]) for run in runs]),
        "constant": runs[0]["constant"] and np.median([run["constant"] for run in runs]),
        "flip": np.median(flips) if flips.size else None,
        "gap": np.median(gaps) if gaps.size else None,
        "least_gap": gaps.min() if gaps.size else None,
        "attacked": {"proven": proven, "flips": flips},
        "runs": runs,
    }


def _cluster_model(
    store: Store, keys: jax.Array, model: tuple[str, float, int, int], seed: int
) -> dict[str, Any]:
    runs = []
    for repeat, key in enumerate(keys):
        piece = "clusters", (model, seed, repeat)
        runs.append(
            store.get(*piece, functools.partial(_clusters.run, key, *model, store.scratch(*piece)))
        )
    return {
        "kind": model[0],
        "budget": model[1],
        "log_constant": max(float(run["log_constant"]) for run in runs),
        **{name: np.median([run[name] for run in runs]) for name in ("error", "error_on_more")},
    }


def _claims(results: dict[str, Any]) -> Iterator[Claim]:
    for name, models in results["classifiers"].items():
        found, title, (accuracy, margin) = models["potentials"], _data.TITLES[name], _TARGETS[name]
        statement = f"{title}: the stable classifier's held-out accuracy."
        yield Claim.check(f"{name}-accuracy", statement, found["accuracy"], low=accuracy)
        statement = f"{title}: its median certified margin, in {_data.UNITS[name]}."
        yield Claim.check(f"{name}-margin", statement, found["margin"], low=margin)
        statement = f"{title}: the least flip found over the certified margin (median)."
        # The potentials' slopes need not all be attained in one direction in many dimensions.
        most = None if name == "patches" else 1.2
        yield Claim.check(f"{name}-gap", statement, found["gap"], high=most)
        if "attention" in models:
            statement = f"{title}: the median margin with attention over that without it."
            ratio = models["attention"]["margin"] / models["brief"]["margin"]
            yield Claim.check(f"{name}-attention", statement, ratio)

    stable = [models["potentials"] for models in results["classifiers"].values()]
    statement = "No attack changes a label within its certified margin (proven / witnessed)."
    if gaps := [found["least_gap"] for found in stable if found["least_gap"] is not None]:
        yield guarantee("flips-beyond-certificates", statement, 1 / max(min(gaps), 1e-300))
    statement = "Sampling moves no logit further than it moves the cloud in W1 (the largest ratio)."
    share = max(found["runs"][0]["sampling"]["largest_share"] for found in stable)
    yield guarantee("sampling-under-bound", statement, share)
    (capped,) = (m for m in results["clusters"] if (m["kind"], m["budget"]) == ("attention", 4))
    statement = (
        "One Gaussian layer sends points towards their clusters' centres: error over input's."
    )
    yield Claim.check("cluster-error", statement, capped["error"], high=0.65)
    statement = "That layer's proven constant is within its budget."
    yield Claim.check("cluster-constant", statement, math.exp(capped["log_constant"]), high=4)
