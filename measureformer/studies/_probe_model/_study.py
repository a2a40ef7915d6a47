"""The layer-by-layer report on a model, for a text, a picture or a cloud of points."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from measureformer.core import Layer, Measure, PatchEmbedding, Transformer
from measureformer.io._pretrained import from_pretrained, revision
from measureformer.results import Report
from measureformer.results._progress import stage
from measureformer.studies._probe_model._blocks import chosen_blocks, measure_blocks
from measureformer.studies._probe_model._claims import claims
from measureformer.studies._probe_model._inputs import Input, from_cloud, from_picture, from_text
from measureformer.studies._probe_model._page import sections


def probe_model(
    model: str | os.PathLike[str],
    *,
    text: str | None = None,
    image: Any = None,
    max_tokens: int | None = None,
    layers: Sequence[int] | None = None,
    seed: int = 0,
) -> Report:
    """Report, block by block, how far a pretrained model's tokens can move its output.

    Each block is probed at the hidden states that reach it. The report holds its witnessed W1 and
    W2 constants with the token that attains them, and again with that token frozen; the tails and
    the attention sink; and for the attention sublayer, the fitted growth with length and the
    proven bounds beside the witness. A bound that is vacuous or does not apply is marked so.

    Args:
        model: A hub name or a folder; see `from_pretrained`.
        text: The text itself, not a path. By default, the opening of *Alice's Adventures in
            Wonderland*.
        image: For a vision model: a path, a Pillow image or a uint8 array `[height, width, 3]`.
        max_tokens: Probe at most this many tokens, from the start of the text. By default a text
            that fits both the model and 512 tokens is probed whole, and a longer one is cut to
            128, with a warning. The report always states a cut. The limit is 4,096.
        layers: The blocks to probe, counted from 0; all of them by default.
        seed: Seeds the searches.
    """
    if text is not None and image is not None:
        raise ValueError("Give a text or an image, not both.")
    with stage("loading the model"):
        loaded = from_pretrained(model)
    if isinstance(loaded.embed, PatchEmbedding):
        if image is None or max_tokens is not None:
            raise ValueError(
                f"{model} reads whole pictures: give it an image, and neither a text nor a token "
                "limit."
            )
        given = from_picture(model, loaded, image, seed)
    elif image is not None:
        raise ValueError(f"{model} reads text, not pictures: give it a text.")
    else:
        given = from_text(model, loaded, text, max_tokens)
    config = {"model": os.fspath(model), "revision": revision(model)}
    return _report(loaded.body, given, layers, seed, config)


def probe_layers(
    model: Layer, mu: Measure, *, rows: np.ndarray | None = None, seed: int = 0
) -> Report:
    """Make the same report for any layer on a cloud. The blocks of a `Transformer` go singly.

    If `mu` was taken from a larger cloud, `rows` gives each atom's number there.
    """
    body = model if isinstance(model, Transformer) else Transformer(model)
    return _report(body, from_cloud(mu, seed), None, seed, {}, rows)


def _report(
    body: Transformer,
    given: Input,
    layers: Sequence[int] | None,
    seed: int,
    config: dict[str, Any],
    rows: np.ndarray | None = None,
) -> Report:
    blocks = chosen_blocks(body, layers)
    found = measure_blocks(jax.random.key(seed), body, given.mu, given.shorter, blocks)
    if rows is not None:
        found = [_renumbered(layer, rows) for layer in found]
    n = len(given.mu.points)
    summary = {
        "description": given.description,
        "tokens": n,
        "total_tokens": given.total or n,
        "cut": given.cut,
        "labels": [given.label(token) for token in range(n)],
    }
    return Report(
        name="probe",
        config=config | {"tokens": n, "layers": blocks, "seed": seed},
        results={"input": summary, "layers": found},
        claims=claims(given, found),
        sections=sections(given, found),
    )


def _renumbered(found: Any, rows: np.ndarray) -> Any:
    if not isinstance(found, dict):
        return found
    return {
        name: rows[value] if name in ("token", "longest_token") else _renumbered(value, rows)
        for name, value in found.items()
    }
