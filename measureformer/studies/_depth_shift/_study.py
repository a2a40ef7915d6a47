"""Risk against the W1 shift in nesting depth, on Dyck-4."""

import dataclasses
import itertools
import math

from measureformer._base import require_seed, track
from measureformer.results import Report
from measureformer.studies._decoder import HEADS, check_size, trained
from measureformer.studies._depth_shift._report import claims, sections
from measureformer.studies._depth_shift._trial import Trial, run_trial
from measureformer.studies._store import Directory, Scale, Store, at_scale


@dataclasses.dataclass(frozen=True)
class _Grid:
    sizes: tuple[float, ...]  # the middle shape's width, as a share of `dim`
    aspects: tuple[float, ...]  # each shape's layers, as a multiple of `layers`
    max_depths: tuple[int, ...]
    steps: int = 500
    words: int = 400


_GRIDS = {
    "smoke": _Grid((1 / 3,), (0.5,), (2,), steps=60, words=40),
    "default": _Grid((1,), (0.5, 1, 2), (4,)),
    "full": _Grid((1, 2 / 3, 1 / 2), (0.5, 1, 2), (2, 4, 6)),
}


def depth_shift(
    *,
    scale: Scale = "default",
    seed: int = 0,
    directory: Directory = None,
    dim: int = 48,
    layers: int = 2,
    effort: float = 1.0,
) -> Report:
    """Train on shallow bracket words, and set the risk on deeper ones against their W1 shift.

    A small analogue of the 54 configurations of Zhang et al. (arXiv:2605.19944), not a
    reproduction: the task is Dyck-4, where theirs is Countdown.

    Args:
        scale: "smoke" trains 2 tiny models, "default" 6, and "full" 54: 9 shapes, 3 training
            depths and 2 encodings.
        seed: Decides the weights and the data.
        directory: Keeps finished models' scores and a checkpoint, so that a killed run resumes.
        dim: The width of the largest middle shape, a multiple of 8. The other sizes have 2/3 and
            1/2 of it.
        layers: The layers of the middle shapes, an even number. Wide shapes have half as many and
            deep ones twice as many, at about the same number of weights.
        effort: Multiplies the number of training steps.
    """
    require_seed(seed)
    grid = at_scale(scale, _GRIDS)
    check_size(dim=dim, layers=layers, effort=effort)
    if layers % 2:
        raise ValueError(f"layers must be even, so that wide shapes can have half; got {layers}.")
    store, rows = Store(directory), []
    for trial in track(_plan(grid, dim, layers, effort), "models"):
        rows.append(dataclasses.asdict(trial) | trained(store, run_trial, trial, seed=seed))
    return Report(
        name="depth-shift",
        config={"scale": scale, "seed": seed, "dim": dim, "layers": layers, "effort": effort},
        results={"models": rows},
        claims=claims(rows, layers),
        sections=sections(rows),
    )


def _plan(grid: _Grid, dim: int, layers: int, effort: float) -> list[Trial]:
    """List the trials, those that share a compiled shape side by side."""
    unit, steps = 2 * HEADS, max(1, round(effort * grid.steps))
    trials = []
    for size, aspect, encoding, max_depth in itertools.product(
        grid.sizes, grid.aspects, ("absolute", "rotary"), grid.max_depths
    ):
        width = unit * max(1, round(size * dim / math.sqrt(aspect) / unit))
        trials.append(Trial(round(aspect * layers), width, max_depth, encoding, steps, grid.words))
    return trials
