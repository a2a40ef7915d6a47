"""How far past its training size a recursive latent reasoner solves graphs, and how it does so."""

from typing import Any, Literal

import numpy as np

from measureformer._base import require_positive, require_seed, require_sizes, track
from measureformer.results import Report
from measureformer.studies._latent_reasoning._claims import claims
from measureformer.studies._latent_reasoning._errors import errors
from measureformer.studies._latent_reasoning._inside import at_operands, fourier, heads
from measureformer.studies._latent_reasoning._page import sections
from measureformer.studies._latent_reasoning._plan import FULL, Panel, plan
from measureformer.studies._latent_reasoning._recipe import Run
from measureformer.studies._latent_reasoning._scores import repair, scores
from measureformer.studies._store import Directory, Scale, Store, at_scale


def latent_reasoning(
    *,
    scale: Scale | Literal["paper"] = "default",
    seed: int = 0,
    directory: Directory = None,
    dim: int | None = None,
    layers: int = 2,
    effort: float = 1.0,
) -> Report:
    """Train on small computation graphs and test on larger ones, as in arXiv:2510.14095.

    Args:
        scale: "smoke" trains one tiny model. "default" trains the full model and the feed-forward
            rung on 8 nodes modulo 7. "full" adds the paper's task and architecture at up to 128
            nodes, all six rungs, and what our priors are worth. "paper" is the paper's own
            configuration, which needs an accelerator.
        seed: Decides the weights and the data.
        directory: Keeps the trained models and their scores, so that a killed run resumes.
        dim: The width of every model; each task has its own by default.
        layers: The blocks in a step, 2 or more.
        effort: Multiplies the number of training steps.
    """
    require_sizes(dim=1 if dim is None else dim, layers=layers)
    require_positive(effort=effort)
    if layers < 2:
        raise ValueError("layers must be 2 or more: one block reads names, the next finds values.")
    require_seed(seed)
    panels = at_scale(scale, plan(dim=dim, layers=layers, effort=effort))
    store = Store(directory)
    found = {panel.name: _panel(store, panel, seed) for panel in panels}
    return Report(
        name="latent-reasoning",
        config={"scale": scale, "seed": seed, "dim": dim, "layers": layers, "effort": effort},
        results={"panels": found},
        claims=claims(found),
        sections=sections(found),
    )


def _panel(store: Store, panel: Panel, seed: int) -> dict[str, Any]:
    """Train and measure a panel's models. Scores are medians; the rest is of the first seed."""
    found: dict[str, Any] = {"sizes": list(panel.sizes), "graphs": panel.graphs, "models": {}}
    for name in track(list(panel.models), panel.name):
        recipe, repeats = panel.models[name], panel.seeds if name == FULL else 1
        runs = [Run(store, recipe, seed, repeat) for repeat in range(repeats)]
        each = [run.measure(scores, sizes=panel.sizes, count=panel.graphs) for run in runs]
        if recipe.steps is None and recipe.anchored:
            for run, row in zip(runs, each, strict=True):
                row |= run.measure(repair, nodes=panel.sizes[-1], count=panel.graphs)
        row = {key: np.median([run[key] for run in each], axis=0).tolist() for key in each[0]}
        row |= {"recipe": recipe, "runs": each, "files": [run.file for run in runs]}
        if recipe.steps is None and panel.follow_errors:
            row["errors"] = runs[0].measure(errors, count=min(panel.graphs, 64))
        if name == panel.look_inside:
            found["inside"] = name
            found["heads"] = runs[0].measure(heads, count=panel.graphs)
            if not recipe.slots_only:
                found["at_operands"] = runs[0].measure(at_operands, count=panel.graphs)
            found["fourier"] = runs[0].measure(fourier, repeats=4)
        found["models"][name] = row
    return found
