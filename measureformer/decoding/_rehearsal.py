"""Queries like those that will follow a prompt, made from the prompt alone."""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from measureformer.core import Attention, Rotary, TokenModel
from measureformer.decoding import _model
from measureformer.decoding._cache import Cache
from measureformer.decoding._generate import remember
from measureformer.decoding._reader import Reader, Seen

HORIZON = 64  # how far past the prompt the queries are placed
_PASSAGE = 32  # tokens that are read again as one piece
_AT_ONCE = 16  # passages that are read together


class Queries(NamedTuple):
    """Queries of one attention, and what each gets from the tokens after the prompt: its rest.

    All arrays are `[g, count, r, ...]`, for the r query heads of each of g key heads.
    """

    vectors: Any  # with the attention's scale
    rest_log_mass: Any
    rest_output: Any


class Rehearsal(NamedTuple):
    """A prompt's whole cache, each attention's view of the prompt, and two kinds of query."""

    cache: Cache
    seen: list[Seen]
    moved: list[Queries]
    reread: list[Queries]


def room_after(model: TokenModel, cache: Cache) -> int:
    """Return the number of positions after the prompt that may be rehearsed."""
    limits = filter(None, [_model.position_limit(model), _model.least_window(model)])
    return min([HORIZON, *(limit - len(cache.ids) for limit in limits)])


def rehearse(key: Array, model: TokenModel, ids: Any) -> Rehearsal:
    """Read the prompt, and make queries like those that will follow it."""
    seen: list[Seen] = []
    cache = remember(model, ids, None, seen)
    first, second = jax.random.split(key)
    moved = _moved_forward(first, model, cache, seen)
    return Rehearsal(cache, seen, moved, _reread(second, model, cache))


def _moved_forward(key: Array, model: TokenModel, cache: Cache, seen: list[Seen]) -> list[Queries]:
    """Turn the prompt's own queries to positions after it, each with the tokens just before it."""
    n, room = len(cache.ids), room_after(model, cache)
    ahead = jnp.minimum(jax.random.randint(key, (n,), 0, room), np.maximum(np.arange(n) - 1, 0))
    turns = n + ahead - np.arange(n)
    return [
        _queries(layer, view, ahead, turns, reach=HORIZON)
        for layer, view in zip(_model.attentions(model), seen, strict=True)
    ]


def _reread(key: Array, model: TokenModel, cache: Cache) -> list[Queries]:
    """Read each passage of the prompt as if it came next, so that the model looks it up."""
    ids = np.asarray(cache.ids)
    length = min(_PASSAGE, room_after(model, cache), len(ids))
    rounds = math.ceil(len(ids) / length / _AT_ONCE)
    # A short prompt's passages overlap, since atoms that are fitted to few queries overfit.
    count = _AT_ONCE if rounds == 1 else math.ceil(len(ids) / length / rounds)
    starts = np.linspace(0, len(ids) - length, rounds * count).astype(int).reshape(rounds, 1, count)
    return queries_of(key, model, cache, ids[starts + np.arange(length)[:, None]])


def queries_of(key: Array, model: TokenModel, cache: Cache, ids: np.ndarray) -> list[Queries]:
    """Read continuations, `[rounds, length, count]`, and turn their queries a little further on."""
    rounds, length, count = ids.shape
    spare = room_after(model, cache) - length
    all_turns = np.asarray(jax.random.randint(key, (rounds, length * count), 0, spare + 1))
    reader, parts = Reader(model, cache, length * count), []
    back = np.arange(length * count) // count
    for batch, turns in zip(ids, all_turns, strict=True):
        seen: list[Seen] = []
        reader.rewind()
        reader.read(batch, seen)
        collect = functools.partial(_queries, back=back, turns=turns, reach=length, branches=count)
        parts.append(list(map(collect, _model.attentions(model), seen)))
    return joined(*parts)


def joined(*kinds: list[Queries]) -> list[Queries]:
    """Join several sets of queries, attention by attention."""
    return [
        Queries(*(np.concatenate(arrays, axis=1) for arrays in zip(*layer, strict=True)))
        for layer in zip(*kinds, strict=True)
    ]


@functools.partial(jax.jit, static_argnames=("reach", "branches"))
def _queries(
    layer: Attention, seen: Seen, back: Array, turns: Array, *, reach: int, branches: int = 1
) -> Queries:
    """Give each query a rest of itself and `back` earlier tokens, and move it on by `turns`."""
    q, k, v = (x.astype(jnp.result_type(x, "float32")) for x in seen[:3])
    (count, _, e), groups = q.shape, k.shape[1]
    q *= 1 / math.sqrt(e) if layer.scale is None else layer.scale
    length = count // branches

    def in_blocks(x: Array) -> Array:
        """As `[block, reach, branch, ...]`. A rest lies in the query's block and the one before."""
        x = x.reshape(length, branches, *x.shape[1:])
        x = jnp.pad(x, [(0, -length % reach)] + [(0, 0)] * (x.ndim - 1))
        return x.reshape(-1, reach, *x.shape[1:])

    def with_earlier(x: Array) -> Array:
        return jnp.concatenate([jnp.roll(x, 1, axis=0), x], axis=1) if length > reach else x

    k, v = with_earlier(in_blocks(k)), with_earlier(in_blocks(v))
    scores = jnp.einsum("ctbgre,csbge->cbgrts", in_blocks(q.reshape(count, groups, -1, e)), k)
    distance = jnp.arange(reach)[:, None] - jnp.arange(reach - k.shape[1], reach)[None]
    most = in_blocks(back).swapaxes(1, 2)[:, :, None, None, :, None]
    distance = distance[None, None, None, None]
    scores = jnp.where((distance >= 0) & (distance <= most), scores, -jnp.inf)
    log_mass = jax.nn.logsumexp(scores, axis=-1, keepdims=True)
    output = jnp.einsum("cbgrts,csbgf->gctbrf", jnp.exp(scores - log_mass), v)
    log_mass = jnp.einsum("cbgrt->gctbr", log_mass[..., 0])
    if isinstance(layer.encoding, Rotary):
        q = layer.encoding._turn(q, turns)
    return Queries(
        q.reshape(count, groups, -1, e).swapaxes(0, 1),
        log_mass.reshape(groups, -1, *log_mass.shape[4:])[:, :count],
        output.reshape(groups, -1, *output.shape[4:])[:, :count],
    )
