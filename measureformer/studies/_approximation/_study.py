"""Universal approximation of maps of measures, as an experiment."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

from measureformer.results import Claim, Report, Section, Table
from measureformer.results._figures import FITTED, PROVEN, REFERENCE, WITNESSED, panels
from measureformer.results._progress import track
from measureformer.studies._approximation._cell import SPREADS, Settings, run
from measureformer.studies._approximation._task import BLUR, TARGETS
from measureformer.studies._cells import Cells, Directory, Scale, at_scale

_SCALES = {
    "smoke": Settings(
        widths=(2, 8), steps=150, sizes=(8, 64), grid=64, held_out=16, depth=1, tokens=16
    ),
    "default": Settings(
        widths=(2, 4, 16), steps=2000, sizes=(8, 32, 128, 512), grid=512, held_out=128
    ),
    "full": Settings(
        widths=(2, 4, 8, 16), steps=2000, sizes=(16, 64, 256, 1024), grid=1024, held_out=128
    ),
}
_FLOOR = BLUR * math.sqrt(2 / math.pi)
_THEOREM = "Cole, Nelsen and Furuya, Theorem 3.11"

Runs = dict[str, dict[str, Any]]


def approximation(
    *, scale: Scale = "default", seed: int = 0, directory: Directory = None
) -> Report:
    """Train transformers on samples to centre, standardise and blur measures.

    Theorem 3.11 of Cole, Nelsen and Furuya (arXiv:2610.07717) says that some transformer F comes
    close to any continuous map of measures G, and nothing on its size or on training. On held-out
    mixtures of two normal laws on the line, the study measures each term of

        W1(F(μ_N), G(μ)) ≤ W1(F(μ), G(μ)) + W1(F(μ_N), F(μ)),

    the first against width and the second against N. Its controls are a network without attention,
    and a point mass, which no transformer can blur.

    Args:
        scale: "smoke" runs in seconds, with too little training for the claims; "full" gives the
            figures in the docs.
        seed: The source of all randomness; not negative.
        directory: Where to keep checkpoints and finished models' results, so that a run resumes.
    """
    settings, cells = at_scale(scale, _SCALES), Cells(directory)
    if seed < 0:
        raise ValueError(f"seed must not be negative, but got {seed}.")
    models = [(width, True) for width in settings.widths] + [(settings.widths[-1], False)]
    runs: Runs = {target: {"transformers": []} for target in TARGETS}
    for target, width, attends in track([(t, *m) for t in TARGETS for m in models], "models"):
        config = (settings, seed, target, width, attends)
        train = functools.partial(run, *config, cells.scratch(target, config))
        result = cells.get(target, config, train)
        if attends:
            runs[target]["transformers"].append(result)
        else:
            runs[target]["mlp"] = result
    for found in runs.values():
        widest = found["transformers"][-1]
        found["gain_over_mlp"] = found["mlp"]["total"][-1] / widest["total"][-1]
        found["slope"] = np.polyfit(np.log(settings.sizes), np.log(widest["sampling"]), 1)[0]
    return Report(
        name="approximation",
        config={"scale": scale, "seed": seed} | dataclasses.asdict(settings),
        results=runs,
        claims=_claims(runs),
        sections=[_by_width(runs, settings), _by_size(runs, settings), _point_mass(runs)],
    )


def _claims(runs: Runs) -> list[Claim]:
    def fall(target: str) -> float:
        narrowest, *_, widest = runs[target]["transformers"]
        return widest["approximation"] / narrowest["approximation"]

    return [
        Claim.check(
            "gain-over-mlp",
            "Context matters: a context-free MLP's held-out W1 over the transformer's, at the "
            "largest N (the lesser of centring and standardising).",
            min(runs[target]["gain_over_mlp"] for target in ("centre", "standardise")),
            low=3,
        ),
        Claim.check(
            "width-ratio",
            "The approximation error falls with width: widest over narrowest (the greater of "
            "standardising and blurring).",
            max(fall("standardise"), fall("blur")),
            source=_THEOREM,
            high=1,
        ),
        Claim.check(
            "sampling-slope",
            "The sampling error falls like N^(-1/2) on the line (the slope furthest from that).",
            max((found["slope"] for found in runs.values()), key=lambda slope: abs(slope + 0.5)),
            source=f"ours; {_THEOREM} guarantees a slower rate",
            low=-0.7,
            high=-0.3,
        ),
        Claim.check(
            "point-mass-floor",
            "No transformer blurs a point mass: its error over the proven floor σ E|Z|.",
            runs["blur"]["transformers"][-1]["shrinking"][-1] / _FLOOR,
            low=0.98,
        ),
    ]


def _by_width(runs: Runs, settings: Settings) -> Section:
    figure, axes = panels(3, width=3.2, height=3.0, sharey=True)
    rows = []
    for ax, (target, found) in zip(axes, runs.items(), strict=True):
        errors = [model["approximation"] for model in found["transformers"]]
        ax.loglog(settings.widths, errors, "o-", color=WITNESSED, label="transformer")
        ax.axhline(found["mlp"]["approximation"], color=REFERENCE, ls="--", label="no attention")
        ax.set_xticks(settings.widths, map(str, settings.widths))
        ax.set_xticks([], minor=True)
        ax.set(title=target, xlabel="width")
        rows.append([target, *errors, found["mlp"]["approximation"]])
    axes[0].set(ylabel="approximation error in W1")
    axes[0].legend(frameon=False)
    text = (
        f"Each model has {settings.depth} blocks and trains for {settings.steps} steps on fresh "
        f"samples of {settings.tokens} tokens, with the W1 distance to the target's image of the "
        f"sample as its loss. The error is W1(F(μ), G(μ)), averaged over {settings.held_out} "
        f"held-out laws, each given as {settings.grid} quantiles.\n\n"
        "One head with A = 0 and V = −1 centres exactly, so that error is the optimiser's and "
        "the quantile grid's. The control is the widest network without its attention layers, "
        "trained in the same way."
    )
    columns = ["target", *(f"width {width}" for width in settings.widths), "no attention"]
    return Section("Approximation error", text, Table(columns, rows), figure)


def _by_size(runs: Runs, settings: Settings) -> Section:
    figure, axes = panels(3, width=3.2, height=3.0, sharey=True)
    rows = []
    for ax, (target, found) in zip(axes, runs.items(), strict=True):
        widest, sizes = found["transformers"][-1], settings.sizes
        ax.loglog(sizes, widest["total"], "o-", color=WITNESSED, label="total")
        ax.loglog(sizes, widest["sampling"], ".--", color=FITTED, label="sampling")
        ax.axhline(widest["approximation"], color=WITNESSED, ls=":", label="approximation")
        ax.loglog(sizes, widest["iid"], color=REFERENCE, lw=1, label="N draws from G(μ)")
        ax.loglog(sizes, found["mlp"]["total"], "--", color=REFERENCE, label="total, no attention")
        ax.set(title=target, xlabel="sample size N")
        at_largest = [widest[name][-1] for name in ("total", "sampling", "iid")]
        rows.append([target, *at_largest, found["slope"], found["gain_over_mlp"]])
    # Centring's approximation error is so small that it would flatten every other line.
    least = min(found["transformers"][-1]["sampling"][-1] for found in runs.values())
    axes[0].set(ylabel="held-out W1", ylim=(least / 10, 1))
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
    text = (
        "The widest model, with its weights fixed, reads N independent draws from each held-out "
        "law. The total error is at most the approximation error plus the sampling error. The "
        f"table is at N = {settings.sizes[-1]}."
    )
    columns = ["target", "total", "sampling", "N draws from G(μ)", "sampling slope", "gain"]
    return Section("Sampling error", text, Table(columns, rows), figure)


def _point_mass(runs: Runs) -> Section:
    errors = runs["blur"]["transformers"][-1]["shrinking"]
    figure, (ax,) = panels()
    ax.plot(SPREADS, errors, "o-", color=WITNESSED, label="widest transformer")
    ax.plot([0], [_FLOOR], "_", color=PROVEN, ms=22, mew=2, label="proven floor at h = 0")
    ax.set_xscale("symlog", linthresh=0.01, linscale=0.5)
    ax.set(
        xlabel="spread h of the input N(0, h²)", ylabel="error of the blur in W1", ylim=(0, None)
    )
    ax.legend(frameon=False)
    text = (
        "A transformer moves atoms and cannot split one. So its image of a point mass is a point "
        f"mass, at least σ E|Z| = {_FLOOR:.4f} from the blurred law. As the input narrows, its "
        "error has to climb to that floor. Training drew no component narrower than 0.3."
    )
    table = Table(["h", "error"], list(zip(SPREADS, errors, strict=True)))
    return Section("A point mass", text, table, figure)
