"""What decoding needs of a model."""

from typing import Any

import jax

from measureformer.core import Attention, Embedding, Layer, Measure, TokenModel, walk
from measureformer.decoding._cache import Cache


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
