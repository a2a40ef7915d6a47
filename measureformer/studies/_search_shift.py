"""The W1 distances between breadth-first, depth-first and mixed Countdown traces."""

import functools
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer import tasks
from measureformer._base import FITTED, PROVEN, REFERENCE, WITNESSED, panels, require_seed, track
from measureformer.core import Measure
from measureformer.results import Claim, Report, Section, Table
from measureformer.studies._store import Directory, Scale, Store, at_scale
from measureformer.transport import w1

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PAPER = "Zhang et al., arXiv:2605.19944"
_SEARCHES = ("bfs", "mixed", "dfs")
# Mean and s.d. over 10 draws of 2,000 traces a side, from github.com/Yyuzrah/AMTA4R.
_PUBLISHED = {
    "bfs-bfs": (0.19, 0.06),
    "dfs-dfs": (0.28, 0.05),
    "bfs-mixed": (1.38, 0.05),
    "dfs-mixed": (1.76, 0.06),
    "bfs-dfs": (2.97, 0.05),
}
_PUBLISHED_SOLVED = {"bfs": 0.666, "mixed": 0.696, "dfs": 0.874}
_SHIFTS = ("bfs-mixed", "dfs-mixed", "bfs-dfs")
_MEAN_DEPTH, _GOAL = 1, 9  # columns of `tasks.trace_features`
_DRAWS_AND_TRACES = {"smoke": (2, 100), "default": (5, 2000), "full": (10, 2000)}


def search_shift(*, scale: Scale = "default", seed: int = 0, directory: Directory = None) -> Report:
    """Reproduce the table of W1 distances between search traces of Zhang et al. (2605.19944).

    Traces are projected to 12 features, standardized over all three measures, and compared by
    exact W1. No model is trained.

    Args:
        scale: "smoke" takes 2 draws of 100 traces per measure, "default" 5 of 2,000, and "full"
            the published 10 of 2,000.
        seed: Decides the problems and the searches.
        directory: Keeps the features of finished draws, so that a killed run resumes.
    """
    require_seed(seed)
    draws, count = at_scale(scale, _DRAWS_AND_TRACES)
    store = Store(directory)
    features = np.empty((len(_SEARCHES), draws, count, 12))
    for index, draw in track(list(np.ndindex(features.shape[:2])), "searching"):
        config = {"search": _SEARCHES[index], "count": count, "seed": seed, "draw": draw}
        features[index, draw] = store.get("features", config, functools.partial(_draw, **config))
    pooled = features.reshape(-1, 12)
    scaled = dict(
        zip(_SEARCHES, (features - pooled.mean(axis=0)) / pooled.std(axis=0), strict=True)
    )

    distances = {}
    for pair in track(_PUBLISHED, "W1"):
        first, second = (scaled[search] for search in pair.split("-"))
        # Each draw meets the next, so that a measure is compared with a fresh sample of itself.
        sides = zip(first, np.roll(second, 1, axis=0), strict=True)
        distances[pair] = [
            float(w1(Measure(x), Measure(y), method="exact").value) for x, y in sides
        ]
    results = {
        "w1": {pair: np.mean(values) for pair, values in distances.items()},
        "w1_sd": {pair: np.std(values, ddof=1) for pair, values in distances.items()},
        "w1_by_draw": distances,
        "published_w1": {pair: mean for pair, (mean, _) in _PUBLISHED.items()},
        "solved": dict(zip(_SEARCHES, features[..., _GOAL].mean(axis=(1, 2)), strict=True)),
        "mean_features": dict(zip(_SEARCHES, features.mean(axis=(1, 2)), strict=True)),
    }
    return Report(
        name="search-shift",
        config={"scale": scale, "seed": seed, "draws": draws, "traces": count},
        results=results,
        claims=_claims(results["w1"]),
        sections=_sections(results, features),
    )


def _draw(*, search: Any, count: int, seed: int, draw: int) -> np.ndarray:
    key = jax.random.fold_in(jax.random.key(seed), draw * len(_SEARCHES) + _SEARCHES.index(search))
    traces = tasks.countdown_traces(key, count, search=search)
    return np.array([tasks.trace_features(trace) for trace in traces])


def _claims(distance: Any) -> list[Claim]:
    floor = max(distance["bfs-bfs"], distance["dfs-dfs"])
    return [
        Claim.check(
            "w1-table-error",
            "The three shifts match the published table: the largest difference.",
            max(abs(distance[pair] - _PUBLISHED[pair][0]) for pair in _SHIFTS),
            source=_PAPER,
            high=0.2,
        ),
        Claim.check(
            "w1-order",
            "Sampling noise < BFS-MIXED < DFS-MIXED < BFS-DFS: the smallest gap.",
            np.diff([floor, *(distance[pair] for pair in _SHIFTS)]).min(),
            source=_PAPER,
            low=0,
        ),
    ]


def _sections(results: dict[str, Any], features: np.ndarray) -> list[Section]:
    distances = [
        [pair, f"{mean} ± {sd}", f"{results['w1'][pair]:.2f} ± {results['w1_sd'][pair]:.2f}"]
        for pair, (mean, sd) in _PUBLISHED.items()
    ]
    solved = [
        [search, _PUBLISHED_SOLVED[search], results["solved"][search]] for search in _SEARCHES
    ]
    return [
        Section(
            "W1 between search traces",
            "Mean ± s.d. over draws. The first two rows compare two samples of one measure, and so "
            "show the sampling noise.",
            Table(["pair", "published", "measured"], distances),
            _figure(results, features),
            summary=True,
        ),
        Section(
            "Share of problems that the search solves",
            "Every problem has a solution, but both searches prune.",
            Table(["search", "published", "measured"], solved),
        ),
    ]


def _figure(results: dict[str, Any], features: np.ndarray) -> "Figure":
    figure, (table, depths) = panels(2)
    rows = np.arange(len(_PUBLISHED))
    mean, sd = np.transpose(list(_PUBLISHED.values()))
    table.barh(rows - 0.2, mean, 0.4, xerr=sd, color=REFERENCE, label="published")
    mean, sd = (list(results[name].values()) for name in ("w1", "w1_sd"))
    table.barh(rows + 0.2, mean, 0.4, xerr=sd, color=WITNESSED, label="measured")
    table.set(yticks=rows, yticklabels=list(_PUBLISHED), xlabel="W1 on 12 standardized features")
    table.invert_yaxis()
    table.legend()
    for search, values, colour in zip(
        _SEARCHES, features, (WITNESSED, FITTED, PROVEN), strict=True
    ):
        depths.ecdf(values[..., _MEAN_DEPTH].ravel(), label=search, color=colour)
    depths.set(xlabel="one feature: mean depth of a trace", ylabel="share of traces at or below")
    depths.legend()
    return figure
