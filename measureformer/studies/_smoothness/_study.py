"""How the Lipschitz constant of trained attention grows with the number of tokens."""

import dataclasses
import functools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from measureformer import probes
from measureformer._base import require_seed, track
from measureformer.core import Layer, Measure, TokenModel
from measureformer.inspection import chosen_blocks, log_slope
from measureformer.io import commit
from measureformer.probes import apply
from measureformer.results import Claim, Report
from measureformer.studies._smoothness._inputs import (
    UNTRAINED,
    adversarial,
    attention_map,
    fingerprint,
    load,
)
from measureformer.studies._smoothness._page import sections
from measureformer.studies._store import Directory, Scale, Store, at_scale

_PAPER = "Castin, Ablin and Peyré, arXiv:2312.14820"
_SMALL = ("sentence-transformers/all-MiniLM-L6-v2", "distilbert/distilgpt2")
_LENGTHS = (4, 8, 16, 32, 64, 128, 256, 512)


@dataclasses.dataclass(frozen=True)
class _Settings:
    models: tuple[str, ...]
    lengths: tuple[int, ...]
    passages: int


_SETTINGS = {
    "smoke": _Settings((UNTRAINED,), (4, 16), 1),
    "default": _Settings(_SMALL, _LENGTHS[:-1], 3),
    "full": _Settings((*_SMALL, "google-bert/bert-base-uncased"), _LENGTHS, 3),
}


def smoothness(
    *,
    scale: Scale = "default",
    seed: int = 0,
    directory: Directory = None,
    models: Sequence[str | os.PathLike[str]] | None = None,
) -> Report:
    """Measure attention's local Lipschitz constant against length, in pretrained models.

    Castin, Ablin and Peyré (arXiv:2312.14820) find that the W2 constant grows like n^(1/4) on
    text, and like √n on adversarial input. This repeats their measurement on the first, middle and
    last attention of each model, and adds the W1 constant of the middle one. The constants are
    witnessed, and the slopes fitted.

    Args:
        scale: "default" downloads MiniLM and distilgpt2, and "full" BERT too. "smoke" downloads
            nothing: it runs a small untrained model, and gives its slopes no verdict.
        seed: Picks the passages of *Alice's Adventures in Wonderland*.
        directory: Where finished measurements are kept, so that a stopped run resumes.
        models: Hub names or folders of text models, in place of the scale's own.
    """
    require_seed(seed)
    settings = at_scale(scale, _SETTINGS)
    if models is not None:
        if isinstance(models, str | os.PathLike) or not models:
            raise ValueError(f"models must be a list of hub names or folders, not {models!r}.")
        settings = dataclasses.replace(settings, models=tuple(os.fspath(name) for name in models))
    curves = []
    for name in track(settings.models, "models"):
        curves += _curves(name, settings, seed, Store(directory))
    revisions = {name: commit(name) for name in settings.models if name != UNTRAINED}
    return Report(
        name="smoothness",
        config={
            "scale": scale,
            "seed": seed,
            **dataclasses.asdict(settings),
            "revisions": revisions,
        },
        results={"curves": curves},
        claims=_claims(curves, settings.models[: None if models else len(_SMALL)]),
        sections=sections(curves),
    )


def _curves(name: str, settings: _Settings, seed: int, store: Store) -> list[dict[str, Any]]:
    model, tokens, limit = load(name)
    lengths = [length for length in settings.lengths if length <= limit]
    if len(lengths) < 2:
        raise ValueError(f"{name} takes only {limit} tokens, too few to fit a slope.")
    blocks = chosen_blocks(model.body)
    middle = blocks[len(blocks) // 2]
    layers = sorted({blocks[0], middle, blocks[-1]})
    rng = np.random.default_rng(seed)
    starts = rng.integers(len(tokens) - _LENGTHS[-1], size=settings.passages)
    identity = {"weights": fingerprint(model), "seed": seed, "layers": layers}

    def constants(passage: int, length: int) -> Any:
        ids = tokens.excerpt(length, starts[passage]).ids
        # A W1 search takes about ten times the work of a W2 search, so it gets one passage.
        w1_layer = middle if passage == 0 else None
        task: dict[str, Any] = {"ids": ids, "w1_layer": w1_layer, "attack": passage == 0}
        measure = functools.partial(_measure, jax.random.key(seed), model, layers, **task)
        return store.get("constants", identity | task, measure)

    table = [
        [constants(passage, length) for passage in range(settings.passages)]
        for length in track(lengths, name)
    ]
    curves = []
    for index, layer in enumerate(layers):
        curve = {"model": name, "layer": layer, "lengths": lengths}
        for kind in table[0][0][index]:
            values = [
                [entry[index][kind] for entry in row if kind in entry[index]] for row in table
            ]
            curve[kind] = _fit(lengths, np.array(values).T)
        curves.append(curve)
    return curves


def _measure(
    key: jax.Array,
    model: TokenModel,
    layers: list[int],
    *,
    ids: np.ndarray,
    w1_layer: int | None,
    attack: bool,
) -> list[dict[str, float]]:
    """Return the constants of each of `layers`, on one passage at one length."""

    def constant(f: Layer, mu: Measure, metric: Any) -> float:
        return probes.lipschitz(key, f, mu, metric=metric).ratio

    mu, found = model.embed(ids), []
    for index, block in enumerate(model.body[: layers[-1] + 1]):
        if index in layers:
            f, attention, nu = attention_map(block, mu)
            found.append({"w2": constant(f, nu, "w2")})
            if index == w1_layer:
                found[-1]["w1"] = constant(f, nu, "w1")
            if attack:
                found[-1]["adversarial"] = constant(f, adversarial(attention, nu), "w2")
        if index < layers[-1]:
            mu = apply(block, mu)
    return found


def _fit(lengths: list[int], constants: np.ndarray) -> dict[str, Any]:
    """Fit each passage's constants, `[passages, lengths]`."""
    slopes = [log_slope(lengths, row.tolist()) for row in constants]
    return {"constants": constants, "slopes": slopes, "slope": np.mean(slopes)}


def _claims(curves: list[dict[str, Any]], models: Sequence[str]) -> list[Claim]:
    def mean_slope(kind: str) -> float:
        chosen = [curve for curve in curves if curve["model"] in models and kind in curve]
        return float(np.mean([curve[kind]["slope"] for curve in chosen]))

    names = " and ".join(Path(name).name for name in models)
    claims = [
        Claim.check(
            "w2-slope",
            "On text, the W2 constant grows like n^(1/4): the mean slope over the first, middle "
            f"and last attention of {names}.",
            mean_slope("w2"),
            source=_PAPER,
            low=0.15,
            high=0.35,
        ),
        Claim.check(
            "adversarial-slope",
            "On adversarial input, it grows like √n: the mean slope over the same layers. The "
            "input aims at all heads; it was chosen after aiming at one had given 0.39.",
            mean_slope("adversarial"),
            source=f"ours, adapted from {_PAPER}",
            low=0.4,
            high=0.6,
        ),
        Claim.check(
            "w1-slope",
            "The mean slope of the W1 constant on text, in the middle attention of those models.",
            mean_slope("w1"),
        ),
    ]
    if UNTRAINED in models:  # The paper's ranges are for trained models.
        return [dataclasses.replace(claim, expected=None, holds=None) for claim in claims]
    return claims
