"""The `study` command."""

import functools
import inspect
from pathlib import Path
from typing import Literal

import measureformer as mf
from measureformer.cli._cache import compilation_cache
from measureformer.cli._flags import given
from measureformer.cli._output import deliver

Name = Literal[
    "stability",
    "approximation",
    "certified",
    "smoothness",
    "cache",
    "arithmetic",
    "search-shift",
    "depth-shift",
    "latent-reasoning",
    "optimal-control",
    "gaussian-flow",
]


def study(
    name: Name,
    /,
    *,
    scale: Literal["smoke", "default", "full", "paper"] = "default",
    seed: int = 0,
    dim: int | None = None,
    layers: int | None = None,
    effort: float | None = None,
    out: Path | None = None,
    json: bool = False,
    no_cache: bool = False,
) -> None:
    """Run an experiment and check its claims. After a kill, the same command resumes it.

    Args:
        name: The study.
        scale: smoke takes seconds, default up to ten minutes, and full makes the manual's figures.
            latent-reasoning also has paper, the published configuration, for an accelerator.
        seed: Seeds everything random.
        dim: The models' width, in a study that lets it be chosen.
        layers: Their depth, likewise.
        effort: A factor on their training steps, likewise.
        out: The folder for the report and for finished work; reports/NAME by default.
        json: Print the report as JSON, and nothing else.
        no_cache: Neither read nor keep compiled programs in your cache folder.
    """
    from measureformer._base import require_seed

    require_seed(seed, "--seed")
    run = getattr(mf.studies, name.replace("-", "_"))
    sizes = given(dim=dim, layers=layers, effort=effort)
    if unknown := sizes.keys() - inspect.signature(run).parameters.keys():
        raise ValueError(f"The {name} study has no --{min(unknown)} to set; leave it out.")
    directory = out or Path("reports", name)
    work = functools.partial(run, scale=scale, seed=seed, directory=directory, **sizes)
    with compilation_cache(enabled=not no_cache):
        deliver(work, directory, json=json)
