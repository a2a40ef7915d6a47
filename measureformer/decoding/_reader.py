"""Run a model's own layers on new tokens, with each attention reading a cache as well."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from measureformer._base import is_concrete
from measureformer.core import Attention, Embedding, Layer, Measure, Rows, TokenModel, moved, walk
from measureformer.decoding import _model
from measureformer.decoding._cache import Atoms, Cache, Head, library
from measureformer.kernels import attend

_SHARED = -1  # the branch of the cached atoms, which every continuation sees


class Slots(NamedTuple):
    """One attention's atoms, padded so that its heads run at once, and room for new tokens.

    The cached atoms end at the slot `start`, where the new tokens begin.
    """

    keys: Array  # [capacity, g, e]
    values: Array  # [capacity, g, f]
    log_weights: Array | None  # [g, capacity], or None if all are tokens, which is faster
    start: Array


class Seen(NamedTuple):
    """One attention's view of new tokens, and the typical squared length of its block's output."""

    queries: Array
    keys: Array
    values: Array
    stream: Array


class Reader:
    """Reads tokens after a cache, which it leaves as it is.

    Blocks are compiled one by one, so that those of one shape share a program. A reader may follow
    several continuations, or branches, at once. They share the cache and do not see each other.

    Args:
        model: A causal model.
        cache: What came before, or None.
        room: The most tokens that will be read, in all branches together.
    """

    def __init__(self, model: TokenModel, cache: Cache | None, room: int) -> None:
        self._model, self._cache = model, cache
        self._length = 0 if cache is None else len(cache.ids)
        self._blocks = _model.blocks(model)
        dtype = jnp.result_type(*jax.tree.leaves((model.embed, self._blocks)))
        if cache is None:
            heads = [_no_atoms(layer, dtype) for layer in _model.attentions(model)]
        else:
            heads = [atoms.heads() for atoms in cache._layers]
        weighted = cache is not None and not cache._is_whole
        slots = (_padded(layer_heads, room, dtype, weighted) for layer_heads in heads)
        self._slots = [[next(slots) for _ in walk.reads(block)] for block in self._blocks]
        self.rewind()

    def rewind(self) -> None:
        """Forget the tokens that were read after the cache."""
        self._count = 0

    def read(self, ids: Any, seen: list[Seen] | None = None) -> Array:
        """Read ids `[t]`, or `[t, branches]`, and return the last block's output in their order.

        Each attention's `Seen` is added to `seen`, if that is given.
        """
        branches = 1 if ids.ndim == 1 else ids.shape[1]
        place = np.array([self._length, self._count, branches], np.int32)
        mu = _embed(self._model.embed, ids.reshape(-1), place)
        for index, block in enumerate(self._blocks):
            slots = self._slots[index]
            advance = _advance if is_concrete(mu, slots) else _advance_traced
            mu, self._slots[index], views = advance(
                block, mu, slots, place, branches > 1, seen is not None
            )
            if seen is not None:
                seen += views
        self._count += ids.size
        return mu.points

    def atoms(self) -> tuple[Atoms, ...]:
        """Return the cached atoms, followed by the tokens of the one branch that was read."""
        layers = []
        for index, slots in enumerate(slots for block in self._slots for slots in block):
            keys, values, log_weights = jax.tree.map(library(slots).asarray, slots[:3])
            if log_weights is None:
                log_weights = np.zeros(keys.shape[1::-1], jnp.promote_types(keys.dtype, "float32"))
            sizes = [0] * len(log_weights) if self._cache is None else self._cache.sizes[index]
            spans = [slice(max(sizes) - size, max(sizes) + self._count) for size in sizes]
            heads = [Head(keys[s, g], values[s, g], log_weights[g, s]) for g, s in enumerate(spans)]
            layers.append(Atoms.of(heads))
        return tuple(layers)


def capacity_for(size: int, *, coarse: bool = False) -> int:
    """Round a size up to one of four, or two, in each doubling, so that programs are shared."""
    step = max(64, 2 ** int(size).bit_length() // 8) * (2 if coarse else 1)
    return max(1, -(-size // step)) * step


def _no_atoms(attention: Attention, dtype: Any) -> list[Head]:
    (_, groups, e), f = attention.key.weight.shape, attention.value.weight.shape[2]
    return [Head(np.zeros((0, e), dtype), np.zeros((0, f), dtype), np.zeros(0, dtype))] * groups


def _padded(heads: list[Head], room: int, dtype: Any, weighted: bool) -> Slots:
    xp, start = library(heads), max(len(head.keys) for head in heads)
    # The layers of a compressed cache differ in size, and each size is compiled.
    after = capacity_for(start + room, coarse=weighted) - start

    def rows(x: Any) -> Any:
        return xp.pad(x.astype(dtype), [(start - len(x), after), (0, 0)])

    def weights(x: Any) -> Any:
        x = x.astype(jnp.promote_types(dtype, "float32"))
        return xp.pad(x, (start - len(x), after), constant_values=(-np.inf, 0))

    slots = Slots(
        xp.stack([rows(head.keys) for head in heads], axis=1),
        xp.stack([rows(head.values) for head in heads], axis=1),
        xp.stack([weights(head.log_weights) for head in heads]) if weighted else None,
        np.int32(start),  # type: ignore[arg-type]
    )
    return jax.device_put(slots)


def _labels(offsets: Array, place: Array) -> Array:
    """Return the position and the branch of slots so far past the cached atoms, `[n, 2]`.

    Branches take turns. Slots still to be filled lie in the future, where no query looks.
    """
    length, _, branches = place
    is_new = offsets >= 0
    position = length + jnp.where(is_new, offsets // branches, offsets)
    return jnp.stack([position, jnp.where(is_new, offsets % branches, _SHARED)], axis=1)


def _own_branch(q: Array, k: Array, q_labels: Array, k_labels: Array) -> Array:
    branch = k_labels[None, :, 1]
    return jnp.where((branch == _SHARED) | (branch == q_labels[:, 1:]), 0, -jnp.inf)


@jax.jit
def _embed(embed: Embedding, ids: Array, place: Array) -> Measure:
    return embed(ids, positions=_labels(place[1] + jnp.arange(len(ids)), place)[:, 0])


def _through_block(
    block: Layer, mu: Measure, slots: list[Slots], place: Array, branched: bool, record: bool
) -> tuple[Measure, list[Slots], list[Seen]]:
    """Send new tokens through one block, and write their keys and values into its slots."""
    filled: list[Slots] = []
    views = []

    def step(layer: Layer, context: Rows, queries: Rows) -> Rows:
        if not isinstance(layer, Attention):
            return Rows.through(layer, context, queries)
        q, k, v = layer._project(context.measure, queries.x, queries.positions)
        keys, values, log_weights, start = slots[len(filled)]
        keys = lax.dynamic_update_slice_in_dim(keys, k.astype(keys.dtype), start + place[1], 0)
        values = lax.dynamic_update_slice_in_dim(values, v.astype(keys.dtype), start + place[1], 0)
        filled.append(Slots(keys, values, log_weights, start))
        views.append((q, k, v))
        q_labels = _labels(place[1] + jnp.arange(len(q)), place)
        k_labels = _labels(jnp.arange(len(keys)) - start, place)
        bias = None if layer.encoding is None else layer.encoding._score_bias
        heads = attend(
            q,
            keys,
            values,
            log_weights,
            scale=layer.scale,
            causal=True,
            window=layer.window,
            q_positions=q_labels if branched else q_labels[:, 0],
            k_positions=k_labels if branched else k_labels[:, 0],
            score_bias=_own_branch if branched else bias,
        )
        return dataclasses.replace(queries, x=layer.out._apply(heads.astype(v.dtype)))

    tokens = Rows.of(mu)
    x = walk.fold(block, step, tokens, tokens).x
    stream = jnp.median(jnp.sum(x.astype(jnp.result_type(x, "float32")) ** 2, axis=1))
    return moved(mu, x), filled, [Seen(*view, stream) for view in views if record]


# Donated slots are filled in place. Under `vmap` they may change shape, and JAX would warn.
_advance = jax.jit(_through_block, static_argnums=(4, 5), donate_argnums=2)
_advance_traced = jax.jit(_through_block, static_argnums=(4, 5))
