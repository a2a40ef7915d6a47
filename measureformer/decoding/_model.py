"""What decoding needs of a model, and how a cache knows the model that made it."""

import dataclasses
import hashlib
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from measureformer._base import Frozen, digest, is_concrete
from measureformer.core import Attention, Embedding, Layer, Measure, TokenModel, walk
from measureformer.decoding._cache import Cache

_FINGERPRINTS: weakref.WeakKeyDictionary[TokenModel, str] = weakref.WeakKeyDictionary()


def blocks(model: TokenModel) -> tuple[Layer, ...]:
    """List the maps that the tokens pass in turn, up to the read-out of each token alone."""
    return (*walk.blocks(model.body), *[model.head] * _head_reads_context(model))  # type: ignore


def attentions(model: TokenModel) -> list[Attention]:
    """List the attentions in the order in which they run. A cache has atoms for each."""
    return [layer for block in blocks(model) for layer in walk.reads(block)]  # type: ignore[misc]


@jax.jit
def read_out(model: TokenModel, hidden: jax.Array) -> jax.Array:
    """Turn the last block's output, `[n, d]`, into logits."""
    return hidden if _head_reads_context(model) else model._read_out(Measure(hidden))


def _head_reads_context(model: TokenModel) -> bool:
    return isinstance(model.head, Layer) and model.head._reads_context


def require_causal(model: Any) -> None:
    """Raise unless each token's output depends on earlier tokens alone, through attention."""
    if not isinstance(model, TokenModel) or not isinstance(model.embed, Embedding):
        what = f"one with a {type(model.embed).__name__}" if hasattr(model, "embed") else None
        raise TypeError(
            "Decoding takes a TokenModel with an Embedding, as from_pretrained returns for a "
            f"language model, but got {what or f'a {type(model).__name__}'}."
        )
    for layer in attentions(model):
        if type(layer).at is not Attention.at:
            raise ValueError(
                f"This model holds a {type(layer).__name__}, which may read the other tokens in a "
                "way that no cache can hold. Decoding takes causal Attention, and the library's "
                "layers that act on each token alone."
            )
        if not layer.causal:
            raise ValueError(
                "This model has attention that is not causal, so each new token would change the "
                "earlier ones. Use a language model such as GPT-2, or build it with causal=True."
            )


def position_limit(model: TokenModel) -> int | None:
    """Return the number of positions that the embedding has a vector for, if it has any."""
    return None if model.embed.absolute is None else len(model.embed.absolute)


def require_room(model: TokenModel, cache: Cache | None, count: int) -> None:
    """Raise unless the model can read `count` more tokens after the cache."""
    total = count + (0 if cache is None else len(cache.ids))
    if total > (position_limit(model) or total):
        raise ValueError(
            f"This needs {total:,} positions, and the model has {position_limit(model):,}. Give "
            "fewer tokens or steps; a compressed prompt takes as many positions as the whole one."
        )
    if cache is not None and not cache._is_whole and total > (least_window(model) or total):
        raise ValueError(
            f"This needs {total:,} positions, but the model's attention has a window of "
            f"{least_window(model):,}, which merged tokens cannot leave one by one. Give fewer "
            "tokens or steps, or use the whole cache."
        )


def least_window(model: TokenModel) -> int | None:
    """Return the shortest window of any attention, if one has a window."""
    return min((layer.window for layer in attentions(model) if layer.window), default=None)


def require_own(model: TokenModel, cache: Any) -> None:
    """Raise unless `model` made `cache`. Traced weights can be checked by their shapes alone."""
    if not isinstance(cache, Cache):
        raise TypeError(
            f"cache must come from decoding.prefill or decoding.compress, not be a "
            f"{type(cache).__name__}."
        )
    if cache.ids.ndim != 1:
        raise ValueError("This is a batch of caches. Take one at a time, or use jax.vmap.")
    held = [(len(x.sizes), x.keys.shape[1], x.values.shape[1]) for x in cache._layers]
    needed = [(*x.key.weight.shape[1:], x.value.weight.shape[2]) for x in attentions(model)]
    if held != needed or len({cache._fingerprint, fingerprint(model)} - {None}) > 1:
        raise ValueError(
            "This cache was made by a different model, or by this one with other weights, settings "
            "or float type. Use that model, or read the prompt again with "
            "decoding.prefill(model, cache.ids)."
        )


def fingerprint(model: TokenModel) -> str | None:
    """Hash all that the keys and values depend on. Stored caches hold this, so it cannot change."""
    if not is_concrete(model):
        return None
    if model not in _FINGERPRINTS:
        parts = model.embed, *blocks(model)
        text = "\n".join([digest(parts), *_settings(parts)])
        _FINGERPRINTS[model] = hashlib.sha256(text.encode()).hexdigest()
    return _FINGERPRINTS[model]


def _settings(tree: Any) -> Iterator[str]:
    """Describe the layers. Defaults are left out, so that a class may gain a field."""
    for part in jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Frozen)):
        if not isinstance(part, Frozen):
            continue
        yield part._tag or type(part).__name__
        for field in dataclasses.fields(part):  # type: ignore[arg-type]
            value = getattr(part, field.name)
            if field.name in part._data_fields:
                yield from _settings(value)
            elif field.name != "backend" and value != field.default:
                yield f"{field.name}={getattr(value, '__name__', value)}"
        yield "end"
