"""Replace a prompt's keys and values by fewer weighted atoms that keep the predictions."""

import math
from collections.abc import Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import (
    generator,
    is_concrete,
    require_key,
    require_numbers,
    require_sizes,
    side_by_side,
    stage,
)
from measureformer.core import Rotary, TokenModel
from measureformer.decoding import _budgets, _fit, _model
from measureformer.decoding._cache import Atoms, Cache, Estimate, Head
from measureformer.decoding._estimate import estimate_error
from measureformer.decoding._identity import require_own
from measureformer.decoding._reader import capacity_for
from measureformer.decoding._rehearsal import Queries, Rehearsal, rehearse, room_after

STEPS = 200
MOST_TOKENS = 16_384


def compress(
    key: jax.Array,
    model: TokenModel,
    cache: Cache,
    *,
    ratio: float,
    steps: int = STEPS,
    estimate: bool = True,
) -> Cache:
    """Return a cache with at most the share `ratio` of the entries, and nearly the same logits.

    It sees the prompt alone. From that it makes queries like those that will follow, gives more
    atoms to the heads that lose most without them, merges each head's tokens into that many
    weighted atoms, and moves the atoms until the queries get what the whole prompt gave them.

    The sizes depend on the data, so this function cannot be traced. It reads the prompt afresh from
    `cache.ids`, so errors do not add up when a compressed cache is compressed again.

    Args:
        key: A random key.
        model: The model that made the cache. Its attention may have rotary positions, but no
            `RelativeBias`, and no window that the prompt fills.
        cache: Of at most 16,384 tokens.
        ratio: The share of the entries to keep, above 0 and up to 1.
        steps: Adam's steps for each head.
        estimate: Whether to measure `error`, for which the model writes 16 continuations.

    Returns:
        The smaller cache. Its `error` is a measured `Estimate`, and no bound.
    """
    if not is_concrete(key, model, cache, ratio):
        raise TypeError(
            "compress cannot run under jit, vmap or grad, since the sizes of its result depend on "
            "the data. Call it directly; it compiles its own parts."
        )
    require_key(key)
    require_sizes(steps=steps)
    _model.require_causal(model)
    require_own(model, cache)
    entries = _entries_to_keep(cache, ratio)
    if entries == cache._entries:
        return cache.replace(error=Estimate(0.0, 0.0)) if estimate and cache._is_whole else cache
    _require_mergeable(model, cache)
    rehearsing, shuffling, held_out = jax.random.split(key, 3)
    with stage("compressing the prompt"):
        compressor = Compressor(shuffling, model, rehearse(rehearsing, model, cache.ids))
        small = compressor.cache(entries, steps)
    if not estimate:
        return small
    with stage("estimating the error"):
        return small.replace(error=estimate_error(held_out, model, compressor.whole, small))


class Compressor:
    """A prompt whose heads have been surveyed, ready to be compressed to any size."""

    def __init__(self, key: jax.Array, model: TokenModel, rehearsal: Rehearsal) -> None:
        self.whole = rehearsal.cache
        n = len(self.whole.ids)
        self._sizes = _budgets.sizes_up_to(capacity_for(n) // 2)

        def survey(head: tuple) -> tuple[_fit.Target, jax.Array, jax.Array]:
            target = _fit.survey(*head)
            cells = _fit.nested_cells(target, self._sizes)
            return target, cells, _fit.losses(target, cells, self._sizes)

        surveyed = side_by_side(survey, _heads(key, model, rehearsal))
        self._targets, self._cells, losses = zip(*surveyed, strict=True)
        # A head that keeps every token loses nothing.
        merging = [size for size in self._sizes if size < n]
        self._choices = np.array([*merging, n])
        self._losses = np.pad(np.array(losses)[:, : len(merging)], [(0, 0), (0, 1)])
        _require_finite(self._losses)

    def budgets(self, entries: int) -> np.ndarray:
        """Return each head's number of atoms, for so many in all."""
        return self._choices[_budgets.allocate(self._losses, self._choices, entries)]

    def cache(self, entries: int, steps: int = STEPS) -> Cache:
        """Return a cache of at most so many atoms."""
        tokens, budgets = heads_of(self.whole), self.budgets(entries).tolist()

        def fit(index: int) -> Head:
            size = budgets[index]
            if size == len(self.whole.ids):
                return tokens[index]
            cells = np.asarray(self._cells[index])[self._sizes.index(size)]
            capacity = _fit.capacity_of(size)
            atoms = jax.device_get(_fit.fit(self._targets[index], cells, steps, capacity))
            keys, values, log_weights = (x[atoms.log_weights != -np.inf] for x in atoms)
            dtype = tokens[index].keys.dtype
            return Head(keys.astype(dtype), values.astype(dtype), log_weights)

        heads = side_by_side(fit, range(len(tokens)))
        _require_finite(*jax.tree.leaves(heads))
        return with_heads(self.whole, heads)


def heads_of(cache: Cache) -> list[Head]:
    """List the heads of all the attentions."""
    return [head for layer in cache._layers for head in layer.heads()]


def with_heads(cache: Cache, heads: Iterable[Head]) -> Cache:
    """Return the cache with other atoms in each head."""
    remaining = iter(heads)
    layers = (Atoms.of([next(remaining) for _ in layer.sizes]) for layer in cache._layers)
    return cache.replace(_layers=tuple(layers), error=None)


def _heads(key: jax.Array, model: TokenModel, rehearsal: Rehearsal) -> Iterator[tuple]:
    """Yield the arguments of `survey`, padded to sizes that other prompts share."""
    cache, seen, *kinds = rehearsal
    n, count = len(cache.ids), sum(kind[0].vectors.shape[1] for kind in kinds)
    order = np.resize(generator(key).permutation(count), capacity_for(count, coarse=True))
    extra = capacity_for(n) - n
    for attention, atoms, view, *parts in zip(
        _model.attentions(model), cache._layers, seen, *kinds, strict=True
    ):
        queries = [np.concatenate(arrays, axis=1) for arrays in zip(*parts, strict=True)]
        out = np.split(np.asarray(attention.out.weight), len(atoms.sizes))
        for g, head in enumerate(atoms.heads()):
            dtype = jnp.promote_types(head.keys.dtype, "float32")
            keys, values = (np.pad(x.astype(dtype), [(0, extra), (0, 0)], "edge") for x in head[:2])
            log_weights = np.pad(np.zeros(n, dtype), (0, extra), constant_values=-np.inf)
            shuffled = Queries(*(x[g, order].astype(dtype) for x in queries))
            yield Head(keys, values, log_weights), shuffled, out[g], view.stream.astype(dtype)


def _entries_to_keep(cache: Cache, ratio: float) -> int:
    require_numbers(ratio=ratio)
    if not 0 < ratio <= 1:
        raise ValueError(
            f"ratio is the share to keep, above 0 and up to 1, such as 1 / 8, but got {ratio}."
        )
    entries = math.floor(float(ratio) * cache._entries)
    least = min(_budgets.LEAST * sum(map(len, cache.sizes)), cache._entries)
    if entries < least:
        raise ValueError(
            f"Each head needs {_budgets.LEAST} atoms, so this cache of {len(cache.ids):,} tokens "
            f"cannot shrink to {ratio:.3g} of its size. Keep "
            f"{math.ceil(1e4 * least / cache._entries + 1e-6 * (least < cache._entries)) / 1e4} "
            "or more, or give a longer prompt."
        )
    return entries


def _require_mergeable(model: TokenModel, cache: Cache) -> None:
    n = len(cache.ids)
    if n > MOST_TOKENS:
        raise ValueError(f"compress takes up to {MOST_TOKENS:,} tokens, not {n:,}; give fewer.")
    if not all(isinstance(layer.encoding, Rotary | None) for layer in _model.attentions(model)):
        raise ValueError(
            "This model's attention scores each key by its position, and a merged atom has none. "
            "Use the whole cache, or a model with rotary or absolute positions."
        )
    if room_after(model, cache) < 1:
        raise ValueError(
            f"The prompt's {n:,} tokens fill the model's positions or its attention's window, so "
            "nothing could follow them in a compressed cache. Give a shorter prompt."
        )


def _require_finite(*arrays: np.ndarray) -> None:
    if not all(np.isfinite(array).all() for array in arrays):
        raise ValueError(
            "This model's keys, values or scores are NaN, or too large to fit atoms to. Check its "
            "weights, or load it in a wider float type."
        )
