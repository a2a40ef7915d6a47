"""How a cache knows the model that made it. Stored caches hold these hashes, so neither changes."""

import dataclasses
import hashlib
import numbers
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from measureformer._base import Frozen, is_concrete
from measureformer.core import TokenModel
from measureformer.decoding._cache import Cache
from measureformer.decoding._model import blocks

_KNOWN: weakref.WeakKeyDictionary[TokenModel, tuple[str, jax.Array]] = weakref.WeakKeyDictionary()


def require_own(model: TokenModel, cache: Any) -> None:
    """Raise unless `model` made `cache`. Traced weights cannot be compared, but all else can."""
    if not isinstance(cache, Cache):
        raise TypeError(
            "cache must come from decoding.prefill or decoding.compress, not be a "
            f"{type(cache).__name__}."
        )
    if cache.ids.ndim != 1:
        raise ValueError("This is a batch of caches. Take one at a time, or use jax.vmap.")
    architecture, weights = identity(model)
    differ = is_concrete(weights, cache._weights) and int(weights) != int(cache._weights)
    if differ or architecture != cache._architecture:
        raise ValueError(
            "This cache was made by a different model, or by this one with other weights, settings "
            "or float type. Use that model, or read the prompt again with "
            "decoding.prefill(model, cache.ids)."
        )


def identity(model: TokenModel) -> tuple[str, jax.Array]:
    """Hash the architecture and the weights, as far as the keys and values depend on them."""
    if model in _KNOWN:
        return _KNOWN[model]
    parts = model.embed, *blocks(model)
    architecture = hashlib.sha256("\n".join(_described(parts)).encode()).hexdigest()
    with jax.ensure_compile_time_eval():  # A model that a traced function closes over is known.
        weights = jnp.zeros((), jnp.uint32)
        for leaf in jax.tree.leaves(parts):
            weights = _checksum(weights, leaf)
    if is_concrete(weights):
        _KNOWN[model] = architecture, weights
    return architecture, weights


@jax.jit
def _checksum(before: jax.Array, array: jax.Array) -> jax.Array:
    """Fold an array's bits into a checksum. Unlike a library's hash, this can be traced."""
    word = jnp.uint16 if array.dtype.itemsize == 2 else jnp.uint32
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(array), word).ravel()
    x = words + (before + jnp.arange(len(words), dtype=jnp.uint32)) * jnp.uint32(0x9E3779B9)
    for factor in 0x85EBCA6B, 0xC2B2AE35:  # MurmurHash3's, so that no small changes cancel
        x = (x ^ (x >> 16)) * jnp.uint32(factor)
    return jnp.sum(x ^ (x >> 16), dtype=jnp.uint32)


def _described(tree: Any) -> Iterator[str]:
    """List the layers, shapes and settings. Defaults are left out, so a class may gain a field."""
    for part in jax.tree.leaves(tree, is_leaf=lambda part: isinstance(part, Frozen)):
        if not isinstance(part, Frozen):
            yield str(jnp.shape(part))
            continue
        yield part._tag or type(part).__name__
        for field in dataclasses.fields(part):  # type: ignore[arg-type]
            value = getattr(part, field.name)
            if field.name in part._data_fields:
                yield from _described(value)
            elif field.name != "backend" and value != field.default:
                value = float(value) if isinstance(value, numbers.Real) else value
                yield f"{field.name}={getattr(value, '__name__', value)}"
        yield "end"
