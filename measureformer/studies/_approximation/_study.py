"""Universal approximation of maps of measures, as an experiment."""

import dataclasses
import functools
from typing import Any

import numpy as np

from measureformer._base import require_seed, track
from measureformer.results import Claim, Report, self_check
from measureformer.studies._approximation import _planar
from measureformer.studies._approximation._sections import Runs, in_the_plane, sections
from measureformer.studies._approximation._task import FLOOR, TARGETS
from measureformer.studies._approximation._trial import Settings, run
from measureformer.studies._store import Directory, Scale, Store, at_scale

_SCALES = {
    "smoke": Settings(
        widths=(2, 8), steps=150, sizes=(8, 64), grid=64, held_out=16, depth=1, tokens=16
    ),
    "default": Settings(
        widths=(2, 4, 16), steps=2000, sizes=(8, 32, 128, 512), grid=512, held_out=128
    ),
    "full": Settings(
        widths=(2, 4, 8, 16),
        steps=2000,
        sizes=(16, 64, 256, 1024),
        grid=1024,
        held_out=128,
        planar=True,
    ),
}
_THEOREM = "Cole, Nelsen and Furuya, Theorem 3.11"


def approximation(
    *, scale: Scale = "default", seed: int = 0, directory: Directory = None
) -> Report:
    """Train transformers on samples to centre, standardise and blur measures.

    Theorem 3.11 of Cole, Nelsen and Furuya (arXiv:2610.07717) says that some transformer F comes
    close to any continuous map of measures G, and nothing on its size or on training. On held-out
    mixtures of two normal laws on the line, the study measures each term of

        W1(F(μ_N), G(μ)) ≤ W1(F(μ), G(μ)) + W1(F(μ_N), F(μ)),

    the first against width and the second against N. Its controls are a network without attention,
    and a point mass, which no transformer can blur. In the plane it trains a self-attention and a
    cross-attention map with `sinkhorn`, and tests them on up to 100 times the training tokens.

    Args:
        scale: "smoke" runs in seconds, with too little training for the claims. "full" adds the
            maps in the plane, and gives the figures in the docs.
        seed: The source of all randomness; not negative.
        directory: Where to keep checkpoints and finished models' results, so that a run resumes.
    """
    require_seed(seed)
    settings, store = at_scale(scale, _SCALES), Store(directory)
    models = [(width, True) for width in settings.widths] + [(settings.widths[-1], False)]
    runs: Runs = {target: {"transformers": []} for target in TARGETS}
    for target, width, attends in track([(t, *m) for t in TARGETS for m in models], "models"):
        config = (settings, seed, target, width, attends)
        train = functools.partial(run, *config, store.scratch(target, config))
        result = store.get(target, config, train)
        if attends:
            runs[target]["transformers"].append(result)
        else:
            runs[target]["mlp"] = result
    for found in runs.values():
        found |= _summary(found, settings.sizes)
    planar = {t: _planar_runs(settings, seed, t, store) for t in _planar.TARGETS if settings.planar}
    return Report(
        name="approximation",
        config={"scale": scale, "seed": seed} | dataclasses.asdict(settings),
        results=runs | planar,
        claims=_claims(runs) + (_planar_claims(planar) if planar else []),
        sections=sections(runs, settings) + ([in_the_plane(planar)] if planar else []),
    )


def _summary(found: dict[str, Any], sizes: tuple[int, ...]) -> dict[str, float]:
    widest = found["transformers"][-1]
    return {
        "gain_over_mlp": found["mlp"]["total"][-1] / widest["total"][-1],
        "slope": np.polyfit(np.log(sizes), np.log(widest["sampling"]), 1)[0],
    }


def _planar_runs(settings: Settings, seed: int, target: str, store: Store) -> dict[str, Any]:
    def trained(attends: bool) -> dict[str, Any]:
        config = (settings, seed, target, attends)
        train = functools.partial(_planar.run, *config, store.scratch(target, config))
        return store.get(target, config, train)

    found = {"transformers": [trained(True)], "mlp": trained(False)}
    return found | _summary(found, _planar.SIZES)


def _planar_claims(runs: Runs) -> list[Claim]:
    totals = [found["transformers"][0]["total"] for found in runs.values()]
    return [
        Claim.check(
            "planar-gain",
            "In the plane, at 100 times the training tokens: a context-free MLP's error over the "
            "transformer's (the lesser of self- and cross-attention).",
            min(found["gain_over_mlp"] for found in runs.values()),
            low=3,
        ),
        Claim.check(
            "more-tokens",
            "More tokens than in training help: the error at 100 times as many over that at the "
            "training size (the greater of the two maps).",
            max(total[-1] / total[0] for total in totals),
            high=1,
        ),
    ]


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
            source=f"ours; {_THEOREM} says only that some transformer comes close",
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
        self_check(
            Claim.check(
                "point-mass-floor",
                "No transformer blurs a point mass: its error over the proven floor σ E|Z|.",
                runs["blur"]["transformers"][-1]["shrinking"][-1] / FLOOR,
                low=0.98,
            )
        ),
    ]
