"""What the layer-by-layer report runs on: a text, a picture or a cloud of points."""

import dataclasses
import importlib.resources
import warnings
from typing import Any

import numpy as np

from measureformer.core import Measure, TokenModel
from measureformer.core._pointwise import require_sizes
from measureformer.io._pretrained import context_length, prepare_image, tokenize
from measureformer.studies._probe_model._blocks import shorter_lengths, subsets

_MAX_TOKENS = 4096
# A text of up to _WHOLE tokens is probed whole. Of a longer one, an excerpt will do.
_WHOLE, _EXCERPT = 512, 128


@dataclasses.dataclass(frozen=True)
class Input:
    """What a model is probed on, and how to name its tokens.

    Attributes:
        mu: The tokens.
        shorter: The same input with fewer tokens.
        description: A sentence or two for the reader.
        pieces: For a text, each token's spelling.
        total: For a text, its number of tokens before any cut.
        pixels: For a picture, its pixels.
        patch: For a picture, the height and width of a patch.
    """

    mu: Measure
    shorter: list[Measure]
    description: str
    pieces: list[str] | None = None
    total: int | None = None
    pixels: np.ndarray | None = None
    patch: tuple[int, int] = (1, 1)

    @property
    def cut(self) -> bool:
        """Whether part of a text was left out."""
        return self.total is not None and self.total > len(self.mu.points)

    def label(self, token: int) -> str:
        """Spell a token, on one line. A point of a cloud has no label."""
        if self.pieces is not None:
            return one_line(self.pieces[token]).strip() or "␣"
        if self.pixels is None:
            return ""
        row, column = divmod(token - 1, self.pixels.shape[1] // self.patch[1])
        return f"patch ({row}, {column})" if token else "class"

    def name(self, token: int) -> str:
        """Write a token's index and label."""
        label = self.label(token)
        return f"{token} “{label}”" if self.pieces else f"{token} {label}".strip()


def alice() -> str:
    """Return the first two chapters of Lewis Carroll's book (1865, public domain)."""
    return (importlib.resources.files("measureformer.studies") / "alice.txt").read_text("utf-8")


def from_text(name: Any, model: TokenModel, text: str | None, max_tokens: int | None) -> Input:
    """Embed a text, or as much of it as the limits allow."""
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


def from_picture(name: Any, model: TokenModel, image: Any, seed: int) -> Input:
    """Embed a picture, at the size that the model takes."""
    pixels = prepare_image(name, image)
    mu = model.embed(pixels)
    height, width = model.embed.projection.weight.shape[:2]
    description = (
        f"The picture, resized to {pixels.shape[1]} × {pixels.shape[0]}, gives a class token and "
        f"{len(mu.points) - 1} patches, which are named by row and column."
    )
    return Input(mu, subsets(mu, seed), description, pixels=pixels, patch=(height, width))


def from_cloud(mu: Measure, seed: int) -> Input:
    """Take a cloud as it is."""
    if len(mu.points) > _MAX_TOKENS:
        raise ValueError(
            f"The layer-by-layer report takes at most {_MAX_TOKENS:,} tokens, but got "
            f"{len(mu.points):,}; reduce them with sampling.quantize."
        )
    return Input(mu, subsets(mu, seed), f"The input is a cloud of {len(mu.points)} tokens.")


def one_line(text: str) -> str:
    """Show line breaks and other unprintable characters as symbols."""
    return "".join(char if char.isprintable() else "↵" if char == "\n" else "␣" for char in text)
