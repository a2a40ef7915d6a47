"""The study of training as optimal control."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np

from measureformer._base import require_seed, track
from measureformer.results import Claim, Report, guarantee, self_check
from measureformer.studies._optimal_control import _search as search
from measureformer.studies._optimal_control import _training as training
from measureformer.studies._optimal_control._sections import sections
from measureformer.studies._optimal_control._tasks import TARGET_NOISE
from measureformer.studies._store import Directory, Scale, Store, at_scale


@dataclasses.dataclass(frozen=True)
class _Settings:
    """How much to run. The two dicts give the number of resamples at each sample size."""

    exact_problems: int
    action_counts: list[int]
    action_runs: int
    tiny_resamples: dict[int, int]
    published_resamples: dict[int, int]
    grids: list[int]
    grid_pairs: int
    robust_resamples: int
    training_pairs: list[int]
    training_runs: int
    noisy_runs: int
    steps: int


_DEFAULT = _Settings(
    exact_problems=5,
    action_counts=[10, 20, 40, 70, 100],
    action_runs=20,
    tiny_resamples={35: 500, 200: 500, 1000: 100, 5000: 100},
    published_resamples={35: 100, 200: 20, 1000: 5, 5000: 3},
    grids=[10, 40, 160, 640],
    grid_pairs=1000,
    robust_resamples=100,
    training_pairs=[8, 35],
    training_runs=32,
    noisy_runs=256,  # so many that the share of wins has a standard error under 0.03
    steps=800,
)
_SETTINGS = {
    "smoke": _Settings(
        exact_problems=1,
        action_counts=[2, 10],
        action_runs=1,
        tiny_resamples={35: 5},
        published_resamples={35: 2},
        grids=[10],
        grid_pairs=35,
        robust_resamples=2,
        training_pairs=[35],
        training_runs=1,
        noisy_runs=1,
        steps=20,
    ),
    "default": _DEFAULT,
    "full": dataclasses.replace(
        _DEFAULT,
        exact_problems=20,
        tiny_resamples={35: 500, 200: 500, 1000: 500, 5000: 500},
        published_resamples={35: 500, 200: 50, 1000: 15, 5000: 3},
    ),
}


def optimal_control(
    *, scale: Scale = "default", seed: int = 0, directory: Directory = None
) -> Report:
    """Train small transformers by dynamic programming, bound their risk, and make them robust.

    It measures the error against the number of actions, the bounds against the true risk and the
    sample size, the error of quantization, and robust against plain training under shift.

    Args:
        scale: "smoke" takes seconds, "default" about four minutes, and "full" about five.
        seed: The source of all data and action sets.
        directory: Where to keep finished parts, so that an interrupted run resumes.
    """
    require_seed(seed)
    settings = at_scale(scale, _SETTINGS)
    results = _measure(settings, seed, Store(directory))
    return Report(
        name="optimal-control",
        config={"scale": scale, "seed": seed} | dataclasses.asdict(settings),
        results=results,
        claims=_claims(results),
        sections=sections(results),
    )


def _measure(settings: _Settings, seed: int, store: Store) -> dict[str, Any]:
    def stored(measure: Callable[..., Any], run: int = 0, **options: Any) -> Any:
        name, config = measure.__name__, {"seed": seed, "run": run} | options
        rng = np.random.default_rng(zlib.crc32(f"{name} {config}".encode()))
        return store.get(name, config, lambda: measure(rng, **options))

    counts, steps = settings.action_counts, settings.steps

    def trained(pairs: int) -> dict[str, Any]:
        # The smallest sample has noisy targets too: it is the case that invites overfitting.
        is_noisy = pairs == min(settings.training_pairs)
        noise = TARGET_NOISE if is_noisy else 0.0
        count = settings.noisy_runs if is_noisy else settings.training_runs
        runs = stored(training.gradient_training, pairs=pairs, noise=noise, steps=steps, runs=count)
        return {"pairs": pairs, "target_noise": noise, "runs": runs}

    return {
        "dp_error": stored(search.exactness, problems=settings.exact_problems),
        "action_counts": counts,
        "action_runs": [
            stored(training.action_counts, run, counts=counts, steps=steps)
            for run in track(range(settings.action_runs), "nested action sets")
        ],
        "tiny_bounds": [
            stored(search.tiny_bounds, pairs=pairs, resamples=resamples)
            for pairs, resamples in track(settings.tiny_resamples.items(), "bounds, tiny task")
        ],
        "published_bounds": [
            stored(search.published_bounds, pairs=pairs, resamples=resamples, actions=max(counts))
            for pairs, resamples in track(settings.published_resamples.items(), "bounds")
        ],
        "quantization": stored(
            search.quantization,
            grids=settings.grids,
            pairs=settings.grid_pairs,
            actions=max(counts),
        ),
        "robust_plans": stored(training.robust_plans, resamples=settings.robust_resamples),
        "gradient_training": [trained(pairs) for pairs in settings.training_pairs],
    }


def _claims(results: dict[str, Any]) -> list[Claim]:
    errors = np.array([run["random"]["training"] for run in results["action_runs"]])
    bounds = results["tiny_bounds"] + results["published_bounds"]
    largest = results["published_bounds"][-1]
    plain, *_, robust = results["robust_plans"]["worst near the true law"]
    small = results["gradient_training"][0]

    def wins(rival: str, test: str) -> float:
        return float(np.mean([run["robust"][test] < run[rival][test] for run in small["runs"]]))

    share = f"Share of runs on {small['pairs']} noisy pairs in which the robust loss beats"
    return [
        Claim.check(
            "dp-error",
            "Dynamic programming equals brute force, and its open-loop weights attain the value.",
            results["dp_error"],
            source="arXiv:2603.09571",
            high=1e-9,
        ),
        self_check(
            Claim.check(
                "nested-rise",
                "Training error never rises along nested action sets, beyond float32 rounding.",
                np.diff(errors).max(),
                high=1e-6,
            )
        ),
        Claim.check(
            "training-error",
            f"Median training error with {results['action_counts'][-1]} random actions.",
            np.median(errors[:, -1]),
            high=0.08,
        ),
        Claim.check(
            "bound-failures",
            "No 95% bound fails in more than 5% of resamples, at any sample size.",
            max(max(row["failures"].values()) for row in bounds),
            high=0.05,
        ),
        Claim.check(
            "bound-over-constant",
            f"At n = {largest['pairs']} the finite-class bound is below the best constant's risk.",
            largest["bounds"]["finite-class"] / largest["constant_risk"],
            high=1,
        ),
        guarantee(
            "rounding-over-bound",
            "Rounding moves no output farther than its proven bound.",
            max(row["error"] / row["error_bound"] for row in results["quantization"]),
        ),
        Claim.check(
            "robust-gain",
            f"Share of the exact worst-case risk at radius {training.SHIFT} that the robust "
            "plan removes.",
            1 - robust / plain,
            low=0.2,
        ),
        Claim.check(
            "robust-wins",
            f"{share} plain training: the lower of under noise and under ascent.",
            min(wins("plain", "noise"), wins("plain", "ascent")),
            low=0.75,
        ),
        Claim.check(
            "robust-over-noise",
            f"{share} training with input noise, under ascent.",
            wins("input noise", "ascent"),
        ),
    ]
