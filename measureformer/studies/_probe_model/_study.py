"""The layer-by-layer report on a model, for a text, a picture or a cloud of points."""

import importlib.resources
import os
import warnings
from collections.abc import Sequence
from typing import Any

import jax

from measureformer.core import Layer, Measure, PatchEmbedding, TokenModel, Transformer
from measureformer.core._measure import require_measure
from measureformer.core._pointwise import require_sizes
from measureformer.io._pretrained import context_length, from_pretrained, prepare_image, tokenize
from measureformer.results import Report
from measureformer.results._progress import stage
from measureformer.studies._probe_model._blocks import (
    chosen_blocks,
    measure_blocks,
    shorter_lengths,
    subsets,
)
from measureformer.studies._probe_model._claims import claims
from measureformer.studies._probe_model._page import Input, sections

_MAX_TOKENS = 4096
# A text of up to _WHOLE tokens is probed whole. Of a longer one, an excerpt will do.
_WHOLE, _EXCERPT = 512, 128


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
        given = _picture(model, loaded, image, seed)
    elif image is not None:
        raise ValueError(f"{model} reads text, not pictures: give it a text.")
    else:
        given = _text(model, loaded, text, max_tokens)
    return _report(loaded.body, given, layers, seed, {"model": os.fspath(model)})


def probe_layers(
    model: Layer, mu: Measure, *, layers: Sequence[int] | None = None, seed: int = 0
) -> Report:
    """Make the same report for any layer on a cloud. The blocks of a `Transformer` go singly."""
    require_measure(mu)
    if not isinstance(model, Layer):
        raise TypeError(f"model must be a Layer, but got a {type(model).__name__}.")
    if len(mu.points) > _MAX_TOKENS:
        raise ValueError(
            f"The layer-by-layer report takes at most {_MAX_TOKENS:,} tokens, but got "
            f"{len(mu.points):,}; reduce them with sampling.quantize."
        )
    given = Input(mu, subsets(mu, seed), f"The input is a cloud of {len(mu.points)} tokens.")
    body = model if isinstance(model, Transformer) else Transformer(model)
    return _report(body, given, layers, seed, {})


def alice() -> str:
    """Return the first two chapters of Lewis Carroll's book (1865, public domain)."""
    return (importlib.resources.files("measureformer.studies") / "alice.txt").read_text("utf-8")


def _text(name: Any, model: TokenModel, text: str | None, max_tokens: int | None) -> Input:
    whole = tokenize(name, alice() if text is None else text)
    limit = min(context_length(name), _MAX_TOKENS)
    if max_tokens is None:
        length = min(limit, _WHOLE if len(whole) <= min(limit, _WHOLE) else _EXCERPT)
    else:
        require_sizes(max_tokens=max_tokens)
        length = max_tokens
    tokens = whole.excerpt(length)
    if len(tokens) > limit:
        raise ValueError(
            f"{name} can be probed on at most {limit:,} tokens, but this text gives "
            f"{len(tokens):,}; lower max_tokens."
        )

    cut = len(tokens) < len(whole)
    subject = "The text" if text else "The text, from Alice's Adventures in Wonderland,"
    description = f"{subject} has {len(whole):,} tokens, and all are probed."
    if cut:
        description = (
            f"{subject} has {len(whole):,} tokens and was cut: only the first {len(tokens):,} are "
            f"probed. The max_tokens option allows up to {limit:,}."
        )
        if text is not None and max_tokens is None:
            warnings.warn(description, stacklevel=3)
    added = len(tokens) - len(tokens.text)
    lengths = [length for length in shorter_lengths(len(tokens)) if length > added]
    shorter = [model.embed(tokens.excerpt(length).ids) for length in lengths]
    return Input(
        model.embed(tokens.ids), shorter, description, pieces=tokens.pieces(), total=len(whole)
    )


def _picture(name: Any, model: TokenModel, image: Any, seed: int) -> Input:
    pixels = prepare_image(name, image)
    mu = model.embed(pixels)
    height, width = model.embed.projection.weight.shape[:2]
    description = (
        f"The picture, resized to {pixels.shape[1]} × {pixels.shape[0]}, gives a class token and "
        f"{len(mu.points) - 1} patches, which are named by row and column."
    )
    return Input(mu, subsets(mu, seed), description, pixels=pixels, patch=(height, width))


def _report(
    body: Transformer, given: Input, layers: Sequence[int] | None, seed: int, config: dict[str, Any]
) -> Report:
    blocks = chosen_blocks(body, layers)
    found = measure_blocks(jax.random.key(seed), body, given.mu, given.shorter, blocks)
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
