"""What a model is probed on: a cloud of points, a text or a picture."""

import dataclasses
import importlib.resources
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from measureformer import io
from measureformer._base import require_sizes
from measureformer.core import Cloud, Layer, Measure, TokenModel, walk

_MOST_POINTS, _FEWEST_POINTS = 2048, 32
_WORK = 2 * 10**9  # tokens × weights: about what two cores differentiate 250 times in a minute
_FEW_WEIGHTS = 50_000
_MOST_WORDS = 4096
# A text of up to _WHOLE tokens is probed whole. Of a longer one, an excerpt will do.
_WHOLE, _EXCERPT = 512, 128


@dataclasses.dataclass(frozen=True)
class TokenSet:
    """The tokens that are probed, where they came from, and how to name them.

    Attributes:
        mu: What is probed. It has no padding.
        whole: The measure that `mu` stands for.
        rows: The row in `whole` of each atom of `mu`.
        shorter: The same input with fewer tokens.
        description: A sentence or two for the reader.
        subsample: How `mu` was chosen, or "" if it is the whole.
        law: The law that `whole` was drawn from, if that is known.
        words: For a text, its tokens.
        pieces: For a text, each token's spelling.
        total: For a text, its number of tokens before any cut.
        pixels: For a picture, its pixels.
        patch: For a picture, the height and width of a patch.
        grey_level: For a picture, what one level of 255 adds to each channel of a pixel.
    """

    mu: Measure
    whole: Measure
    rows: np.ndarray
    shorter: list[Measure]
    description: str
    subsample: str = ""
    law: Callable[[jax.Array, int], Measure] | None = None
    words: io.Tokens | None = None
    pieces: list[str] | None = None
    total: int = 0
    pixels: np.ndarray | None = None
    patch: tuple[int, int] = (1, 1)
    grey_level: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def radius(self) -> float:
        """The radius of a ball about the origin that holds `mu`."""
        return Cloud.of(self.mu).radius or 1.0

    @property
    def is_cut(self) -> bool:
        """Whether part of a text was left out."""
        return self.total > len(self)

    @property
    def cut_note(self) -> str:
        """What a title adds if the text was cut, since a terminal shows no more than titles."""
        return f", on the first {len(self):,} of {self.total:,} tokens" * self.is_cut

    def shaded(self, shades: dict[int, float]) -> list[tuple[str, float]]:
        """Pair each piece of a text with its shade, and leave the spaces clear."""
        shaded = []
        for token, piece in enumerate(self.pieces or ()):
            if piece.startswith(" ") and piece != " ":
                shaded.append((" ", 0.0))
                piece = piece[1:]
            shaded.append((piece, shades.get(token, 0.0)))
        return shaded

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


def from_cloud(whole: Measure, model: Layer, seed: int, *, limit: int | None = None) -> TokenSet:
    """Choose at most `limit` atoms; by default, as many as the model's size allows."""
    if limit is None:
        limit = int(np.clip(_WORK // weight_count(model), _FEWEST_POINTS, _MOST_POINTS))
    cloud = Cloud.with_padding(whole)
    weights, positions = cloud.weights, whole.positions
    rows, subsample = np.flatnonzero(weights > 0), ""
    total = len(rows)
    if positions is None and walk.reads_positions(model):
        positions = jax.numpy.arange(len(cloud))
    if total > limit and positions is not None:
        rows = rows[:limit]
        subsample = f"the first {limit:,} of {total:,} tokens, since their order matters"
    elif total > limit:
        outermost = limit // 8
        weights = _thinned(cloud, outermost, limit, np.random.default_rng(seed))
        rows = np.flatnonzero(weights)
        subsample = (
            f"a subsample of {len(rows):,} of the {total:,} tokens: the {outermost} furthest from "
            "the origin at their own weights, and draws by weight from the rest"
        )
    mu = Measure(
        np.asarray(whole.points)[rows],
        weights[rows],
        positions=None if positions is None else np.asarray(positions)[rows],
    )
    description = f"The input is a cloud of {len(rows)} tokens."
    return TokenSet(mu, whole, rows, _subsets(mu, seed), description, subsample)


def from_text(
    name: Any,
    revision: str | None,
    model: TokenModel,
    text: str | None,
    pair: str | None,
    max_tokens: int | None,
) -> TokenSet:
    """Embed a text or a pair of them, or as much as the limits allow."""
    with io.cutting_later():
        whole = io.tokenize(name, alice() if text is None else text, pair=pair, revision=revision)
    limit = min(io.context_length(name, revision), _MOST_WORDS)
    if max_tokens is None:
        length = min(limit, _WHOLE if len(whole) <= min(limit, _WHOLE) else _EXCERPT)
    else:
        require_sizes(max_tokens=max_tokens)
        length = max_tokens
    kept = whole.excerpt(length)
    if len(kept) > limit:
        raise ValueError(
            f"{name} can be probed on at most {limit:,} tokens, but this text gives "
            f"{len(kept):,}; lower max_tokens."
        )

    subject = "The text" if text else "The text, from Alice's Adventures in Wonderland,"
    subject = subject if pair is None else "The pair"
    description = f"{subject} has {len(whole):,} tokens, and all are probed."
    if len(kept) < len(whole):
        description = (
            f"{subject} has {len(whole):,} tokens and was cut: only the first {len(kept):,} are "
            f"probed. The max_tokens option allows up to {limit:,}."
        )
        if text is not None and max_tokens is None:
            warnings.warn(description, stacklevel=3)
    for notice in io.overlength(kept, kept.cut_at):
        warnings.warn(notice, stacklevel=3)
        description += f" {notice}"
    added = len(kept) - len(kept.text)
    lengths = [length for length in _shorter_lengths(len(kept)) if length > added]
    excerpts = map(kept.excerpt, [*lengths, len(kept)])
    *shorter, mu = (model.embed(part.ids, types=part.types) for part in excerpts)
    about: dict[str, Any] = {"words": kept, "pieces": kept.pieces(), "total": len(whole)}
    return TokenSet(mu, mu, np.arange(len(kept)), shorter, description, **about)


def from_picture(
    name: Any, revision: str | None, model: TokenModel, image: Any, seed: int
) -> TokenSet:
    """Embed a picture, at the size that the model takes."""
    pixels = io.prepare_image(name, image, revision)
    mu = model.embed(pixels)
    rows, patch = np.arange(len(mu.points)), model.embed.projection.weight.shape[:2]
    description = (
        f"The picture, resized to {pixels.shape[1]} × {pixels.shape[0]}, gives a class token and "
        f"{len(rows) - 1} patches, which are named by row and column."
    )
    about = {"pixels": pixels, "patch": patch, "grey_level": io.grey_level(name, revision)}
    return TokenSet(mu, mu, rows, _subsets(mu, seed), description, **about)


def alice() -> str:
    """Return the first two chapters of Lewis Carroll's book (1865, public domain)."""
    # Users' scripts read the file from this place too.
    return (importlib.resources.files("measureformer") / "studies" / "alice.txt").read_text("utf-8")


def is_small(model: Layer) -> bool:
    """Whether the searches that call a model thousands of times are quick for this one."""
    return weight_count(model) <= _FEW_WEIGHTS


def weight_count(model: Layer) -> int:
    """Return the number of weights in `model`, or 1 if it has none."""
    return max(1, sum(np.size(leaf) for leaf in jax.tree.leaves(model)))


def atoms(mu: Measure, rows: np.ndarray) -> Measure:
    """Return some atoms of `mu`, as a measure."""
    points, log_weights = np.asarray(mu.points)[rows], np.asarray(mu.log_weights)[rows]
    positions = None if mu.positions is None else np.asarray(mu.positions)[rows]
    return Measure(points, log_weights=log_weights, positions=positions)


def one_line(text: str) -> str:
    """Show line breaks and other unprintable characters as symbols."""
    return "".join(char if char.isprintable() else "↵" if char == "\n" else "␣" for char in text)


def _shorter_lengths(n: int) -> list[int]:
    return [n // divisor for divisor in (8, 4, 2) if n // divisor >= 4]


def _subsets(mu: Measure, seed: int) -> list[Measure]:
    """Nested random subsets of the tokens. Each keeps the first, which is often special."""
    n = len(mu.points)
    order = np.r_[0, np.random.default_rng(seed).permutation(np.arange(1, n))]
    return [atoms(mu, np.sort(order[:length])) for length in _shorter_lengths(n)]


def _thinned(cloud: Cloud, outermost: int, limit: int, rng: np.random.Generator) -> np.ndarray:
    """New weights on at most `limit` atoms, with the old ones as their mean."""
    weights = cloud.weights
    # Attention is sharpest on the outermost tokens, which a plain subsample would miss.
    order = np.argsort(-np.where(weights > 0, np.linalg.norm(cloud.points, axis=1), -1))
    kept, rest = order[:outermost], order[outermost:]
    mass, draws = weights[rest].sum(), limit - outermost
    thinned = np.zeros_like(weights)
    thinned[kept] = weights[kept]
    np.add.at(thinned, rng.choice(rest, draws, p=weights[rest] / mass), mass / draws)
    return thinned
