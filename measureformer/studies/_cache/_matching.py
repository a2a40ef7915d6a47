"""Attention Matching (Zweiger et al., arXiv:2602.16284), reimplemented and strengthened.

It keeps original keys, chosen by orthogonal matching pursuit so that their weighted mass matches
the prompt's, and fits their values by least squares. Our additions are the rehearsed queries, the
budgets that `compress` finds for this very prompt, and a ridge that holds values near their own.
"""

from collections.abc import Sequence

import numpy as np

from measureformer.decoding import Head

_RIDGE = 0.03
_LOG_WEIGHT_RANGE = 7.0
_FLOOR = -20.0  # of a score below its query's top one, which keeps products from being subnormal


def attention_matching(head: Head, q: np.ndarray, sizes: Sequence[int]) -> list[Head]:
    """Compress one head to each of `sizes`, for the scaled queries `q`."""
    mass = q @ head.keys.T
    mass -= mass.max(axis=1, keepdims=True)
    np.exp(np.maximum(mass, _FLOOR, out=mass), out=mass)
    outputs = mass @ head.values / mass.sum(axis=1, keepdims=True)
    gram = (mass.T @ mass).astype(float)

    def compress(size: int) -> Head:
        if size == len(head.keys):
            return head
        chosen, weights = _pursue(gram, size)
        shares = np.take(mass, chosen, axis=1) * weights.astype(mass.dtype)
        shares /= shares.sum(axis=1, keepdims=True)
        shares[shares < 1e-12] = 0
        values = head.values[chosen]
        normal = shares.T @ shares + _RIDGE * np.eye(len(chosen))
        values = values + np.linalg.solve(normal, shares.T @ (outputs - shares @ values))
        return Head(head.keys[chosen], *(x.astype(mass.dtype) for x in (values, np.log(weights))))

    by_size = {size: compress(size) for size in set(sizes)}
    return [by_size[size] for size in sizes]


def _pursue(gram: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Choose keys and their weights. A key whose weight vanishes gives its place to another."""
    wanted = residual = gram.sum(axis=1)
    chosen, was_tried = np.zeros(0, int), np.zeros(len(gram), bool)
    while len(chosen) < size and not was_tried.all():
        # Past 64 keys it takes several at a time, as the authors' fast variant does from the start.
        count = min(1 + len(chosen) // 64, size - len(chosen), np.sum(~was_tried))
        best = np.argsort(np.where(was_tried, np.inf, -residual))[:count]
        chosen, was_tried[best] = np.append(chosen, best), True
        weights = _weights(gram, wanted, chosen)
        residual = wanted - weights @ gram[chosen]
        if len(chosen) == size and was_tried.sum() < 3 * size:
            chosen = chosen[weights > np.exp(-_LOG_WEIGHT_RANGE)]
    return chosen, _weights(gram, wanted, chosen)


def _weights(gram: np.ndarray, wanted: np.ndarray, chosen: np.ndarray) -> np.ndarray:
    normal = gram[chosen].take(chosen, axis=1)
    normal[np.diag_indices(len(chosen))] += 1e-10 * normal.diagonal().mean()
    return np.linalg.solve(normal, wanted[chosen]).clip(1e-12, np.exp(_LOG_WEIGHT_RANGE))
