"""Other ways to shrink a cache. All are our own reimplementations, in NumPy.

Each method takes the mean number of entries that a head may keep, and returns the heads.
"""

from collections.abc import Iterator

import numpy as np
from scipy import ndimage, special

from measureformer.core import TokenModel
from measureformer.decoding import Head, Queries, Rehearsal, attentions, heads_of

_SINKS = 4
_SNAP_WINDOW, _SNAP_POOLING = 64, 5


def _kept(head: Head, rows: np.ndarray) -> Head:
    return Head(*(x[rows] for x in head))


def by_head(queries: list[Queries]) -> Iterator[Queries]:
    """Yield each key head's queries, with those of its query heads in one list."""
    for layer in queries:
        for parts in zip(*map(np.asarray, layer), strict=True):
            yield Queries(*(x.reshape(-1, *x.shape[2:]) for x in parts))


def sink_and_window(rehearsal: Rehearsal, size: int) -> list[Head]:
    """StreamingLLM (Xiao et al., arXiv:2309.17453): the first four tokens, and the last ones."""
    rows = np.r_[:_SINKS, _SINKS - size : 0]
    return [_kept(head, rows) for head in heads_of(rehearsal.cache)]


def snapkv(model: TokenModel, rehearsal: Rehearsal, size: int) -> list[Head]:
    """SnapKV (Li et al., arXiv:2404.14469): the last tokens, and those that they attend to most.

    The window is the usual 64 tokens, but at most half of the size.
    """
    n, window = len(rehearsal.cache.ids), min(_SNAP_WINDOW, size // 2)
    is_seen = np.arange(n) <= np.arange(n - window, n)[:, None, None]
    kept = []
    for attention, atoms, seen in zip(
        attentions(model), rehearsal.cache._layers, rehearsal.seen, strict=True
    ):
        last = np.asarray(seen.queries)[-window:]
        last = last * (last.shape[2] ** -0.5 if attention.scale is None else attention.scale)
        for head, q in zip(atoms.heads(), np.split(last, len(atoms.sizes), axis=1), strict=True):
            shares = special.softmax(np.where(is_seen, q @ head.keys.T, -np.inf), axis=2)
            received = shares.mean(axis=(0, 1))[:-window]
            pooled = ndimage.uniform_filter1d(received, _SNAP_POOLING, mode="constant")
            kept.append(_kept(head, np.r_[np.argsort(-pooled)[: size - window], n - window : n]))
    return kept


class KVzipStyle:
    """After KVzip (Kim et al., arXiv:2505.23416): keep what is looked up in repeating the prompt.

    One threshold serves all heads. Passages are repeated one by one, without an instruction, so
    that GPT-2's positions suffice.
    """

    def __init__(self, rehearsal: Rehearsal) -> None:
        self._heads = heads_of(rehearsal.cache)
        self._scores = np.array(list(map(self._score, self._heads, by_head(rehearsal.reread))))
        self._scores[:, :_SINKS] = np.inf

    @staticmethod
    def _score(head: Head, queries: Queries) -> np.ndarray:
        scores = np.asarray(queries.vectors) @ head.keys.T
        top = scores.max(axis=1)
        log_mass = top + np.log(np.exp(np.maximum(scores - top[:, None], -30)).sum(axis=1))
        return (scores - np.logaddexp(log_mass, queries.rest_log_mass)[:, None]).max(axis=0)

    def __call__(self, size: int) -> list[Head]:
        ranks = np.argsort(np.argsort(-self._scores, axis=None)).reshape(self._scores.shape)
        return list(map(_kept, self._heads, ranks < size * len(self._heads)))


def unweighted(heads: list[Head]) -> list[Head]:
    """The same atoms, each weighing as much as one token."""
    return [head._replace(log_weights=np.zeros_like(head.log_weights)) for head in heads]
