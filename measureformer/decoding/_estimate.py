"""Measure what a compressed cache costs, on continuations that had no part in making it."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer.core import TokenModel
from measureformer.decoding import _model
from measureformer.decoding._cache import Cache, Estimate
from measureformer.decoding._generate import continuations
from measureformer.decoding._reader import Reader
from measureformer.decoding._rehearsal import room_after

_COUNT, _LENGTH = 16, 16  # of the continuations


def estimate_error(key: jax.Array, model: TokenModel, whole: Cache, small: Cache) -> Estimate:
    """Estimate the KL divergence from the predictions of `whole` to those of `small`."""
    ids, expected = sample(key, model, whole, _COUNT, min(_LENGTH, room_after(model, whole)))
    means = np.asarray(divergence(expected, branch_logits(model, ids, small)), float).mean(axis=0)
    return Estimate(float(means.mean()), float(means.std(ddof=1) / math.sqrt(_COUNT)))


def sample(
    key: jax.Array, model: TokenModel, cache: Cache, count: int, length: int
) -> tuple[np.ndarray, jax.Array]:
    """Draw continuations `[length, count]` at temperature 1, with the logits after each token."""
    hidden = jnp.tile(cache._last_hidden[None], (count, 1))
    drawn = continuations(key, model, Reader(model, cache, length * count), hidden, 1.0)
    ids, logits = zip(*itertools.islice(drawn, length + 1), strict=True)
    return np.stack(ids[:-1]), jnp.stack(logits[1:])


def branch_logits(model: TokenModel, ids: np.ndarray, cache: Cache) -> jax.Array:
    """Return the logits after each token of several continuations, `[length, count, words]`."""
    hidden = Reader(model, cache, ids.size).read(ids)
    return _model.read_out(model, hidden).reshape(*ids.shape, -1)


@jax.jit
def divergence(expected: Any, got: Any) -> jax.Array:
    """Return KL(softmax(expected) ‖ softmax(got)), along the last axis."""
    p, q = (jax.nn.log_softmax(x.astype(jnp.result_type(x, "float32"))) for x in (expected, got))
    return jnp.maximum(jnp.sum(jnp.exp(p) * (p - q), axis=-1, where=p != -jnp.inf), 0)
