"""Distances that a reader knows, by which to judge a margin."""

import numpy as np

from measureformer import io
from measureformer.core import Embedding, PatchEmbedding, TokenModel
from measureformer.inspection._findings import Neighbours, Scale
from measureformer.inspection._tokens import TokenSet

_AT_ONCE = 64  # tokens, each compared with the whole vocabulary


def scale_of(model: TokenModel, tokens: TokenSet) -> Scale:
    """Measure rounding, and the least change that the input itself can make."""
    points = np.asarray(tokens.mu.points)
    # Half a step in every coordinate. These very tokens may be stored in float16, and not move.
    steps = np.maximum(2.0 ** (np.frexp(points)[1] - 11), 2.0**-24) * (points != 0)
    rounding = float(np.linalg.norm(steps, axis=1).max() / 2)
    if tokens.words is not None:
        return Scale(rounding, neighbours=_neighbours(model.embed, tokens.words, points))
    assert tokens.grey_level is not None
    return Scale(rounding, grey_level=_by_one_level(model.embed, tokens.grey_level))


def _by_one_level(embed: PatchEmbedding, level: np.ndarray) -> float:
    """Bound how far a patch moves if each channel of each pixel changes by up to one level."""
    weight = np.asarray(embed.projection.weight, float) * level[:, None]
    rows = weight.reshape(-1, weight.shape[-1])
    return float(
        min(np.linalg.norm(rows, 2) * len(rows) ** 0.5, np.linalg.norm(rows, axis=1).sum())
    )


def _neighbours(embed: Embedding, words: io.Tokens, points: np.ndarray) -> Neighbours | None:
    """For each token, find the other word that would lie nearest if it stood in that place."""
    ordinary = words.ordinary_ids()
    ordinary = ordinary[ordinary < len(embed.tokens)]
    if len(ordinary) < 2:
        return None
    blank = embed.replace(tokens=0 * embed.tokens[:1], norm=None)
    places = np.asarray(blank(0 * words.ids, types=words.types).points)
    table, nearest = np.asarray(embed.tokens)[ordinary], []
    for start in range(0, len(points), _AT_ONCE):
        rows = slice(start, start + _AT_ONCE)
        squares = _squared_distances(embed, table, places[rows], points[rows])
        squares[ordinary[:, None] == words.ids[None, rows]] = np.inf
        nearest += ordinary[squares.argmin(axis=0)].tolist()
    swapped = np.asarray(embed(np.array(nearest), types=words.types).points)
    return Neighbours(
        own=[words.spell(word) for word in words.ids.tolist()],
        words=[words.spell(word) for word in nearest],
        distances=np.linalg.norm(swapped - points, axis=1).astype(float),
        are_words=np.isin(words.ids, ordinary),
    )


def _squared_distances(
    embed: Embedding, words: np.ndarray, places: np.ndarray, points: np.ndarray
) -> np.ndarray:
    """Return |norm(word + place) - point|², `[words, places]`, by matrix products alone."""

    def of_sums(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return (first**2).sum(1)[:, None] + 2 * first @ second.T + (second**2).sum(1)[None]

    if (norm := embed.norm) is None:
        return of_sums(words, places - points)
    if not norm.rms:
        words, places = (part - part.mean(axis=1, keepdims=True) for part in (words, places))
    variances = of_sums(words, places) / words.shape[1] + norm.eps
    words, places = (part * np.asarray(norm.scale) for part in (words, places))
    points = points if norm.bias is None else points - np.asarray(norm.bias)
    along = words @ points.T + (places * points).sum(1)[None]
    return of_sums(words, places) / variances - 2 * along / variances**0.5 + (points**2).sum(1)
