"""Read a prompt, score what follows it, and write more."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import (
    float_limits,
    is_concrete,
    require_key,
    require_not_negative,
    require_sizes,
)
from measureformer.core import TokenModel
from measureformer.decoding import _model
from measureformer.decoding._cache import Cache, library
from measureformer.decoding._identity import identity, require_own
from measureformer.decoding._reader import Reader, Seen

_NO_TOKEN = -1


def prefill(model: TokenModel, ids: Any, *, cache: Cache | None = None) -> Cache:
    """Read a prompt once, and return the keys and values that later tokens will attend to.

    Args:
        model: A causal language model.
        ids: The prompt's tokens, `[n]`.
        cache: An earlier part of the prompt, whole or compressed, which `ids` continue. Its
            `error` was measured without them, and is not carried over.

    Examples:
        >>> import measureformer as mf
        >>> key = jax.random.key(0)
        >>> body = mf.Transformer(mf.Residual(mf.Attention.init(key, dim=8, heads=2, causal=True)))
        >>> model = mf.TokenModel(mf.Embedding.init(key, vocabulary=9, dim=8), body, mf.TiedHead())
        >>> prefill(model, [3, 1, 4, 1, 5]).sizes
        ((5, 5),)
    """
    return remember(model, _checked(model, ids, cache), cache)


def remember(
    model: TokenModel, ids: Any, cache: Cache | None, seen: list[Seen] | None = None
) -> Cache:
    """`prefill` for checked arguments. Each attention's view of the ids is added to `seen`."""
    reader = Reader(model, cache, len(ids))
    last = reader.read(ids, seen)[-1]
    if cache is not None:
        xp = library(cache, ids)
        ids = xp.concatenate([xp.asarray(cache.ids), ids])
    return Cache(jax.device_put(ids), reader.atoms(), last, *identity(model))


def logits(model: TokenModel, ids: Any, *, cache: Cache | None = None) -> jax.Array:
    """Score the token that comes after each of `ids`, as `[len(ids), vocabulary]`.

    With a whole cache these are the last rows of `model(prompt + ids)`, up to rounding.

    Args:
        model: A causal language model.
        ids: The tokens that follow the cache, `[n]`.
        cache: What came before them, if anything did.
    """
    ids = _checked(model, ids, cache)
    return _model.read_out(model, Reader(model, cache, len(ids)).read(ids))


def generate(
    key: jax.Array,
    model: TokenModel,
    ids: Any,
    *,
    steps: int,
    cache: Cache | None = None,
    temperature: float = 0.0,
    end_ids: Sequence[int] | None = None,
) -> np.ndarray:
    """Write the tokens that follow a prompt, one at a time.

    The answer's length depends on its tokens, so this function cannot be traced. Its steps are
    compiled all the same, once.

    Args:
        key: A random key, which temperature 0 does not use.
        model: A causal language model.
        ids: The prompt, or the part of it that follows the cache. After a cache it may be empty.
        steps: The most tokens to write.
        cache: The start of the prompt.
        temperature: 0 takes the likeliest token. Otherwise tokens are drawn from the softmax of
            the logits divided by this.
        end_ids: Tokens that end the answer; `model.end_ids` by default. With `()`, none does.

    Returns:
        The new ids. The last is an end token, if the model wrote one.
    """
    if not is_concrete(key, model, ids, cache, temperature):
        raise TypeError(
            "generate cannot run under jit, vmap or grad, since its length depends on its tokens. "
            "Call it directly; it compiles its own steps."
        )
    require_key(key)
    require_sizes(steps=steps)
    require_not_negative(temperature=temperature)
    ids = _checked(model, ids, cache, more=steps - 1, allow_empty=cache is not None)
    ends = (
        (model.end_ids or ())
        if end_ids is None
        else model.embed._checked(np.ravel(end_ids), "end_ids")
    )
    reader = Reader(model, cache, len(ids) + steps - 1)
    hidden = reader.read(ids)[-1] if len(ids) else cache._last_hidden  # type: ignore[union-attr]
    written = []
    for (token,), _ in continuations(key, model, reader, hidden[None], temperature):
        written.append(token)
        if token in ends or len(written) == steps:
            break
    return np.array(written)


def continuations(
    key: jax.Array, model: TokenModel, reader: Reader, hidden: jax.Array, temperature: float
) -> Iterator[tuple[np.ndarray, jax.Array]]:
    """Yield the next token of each row of `hidden`, with the logits it came from, without end."""
    vocabulary = len(model.embed.tokens)
    while True:
        scores = _model.read_out(model, hidden)
        if scores.shape[1] != vocabulary:
            raise ValueError(
                f"This model gives {scores.shape[1]:,} numbers for a token, but has {vocabulary:,} "
                "words, so they are no logits of the next token. Give it a language head, such as "
                "mf.TiedHead()."
            )
        key, drawn = _choose(key, scores, float(temperature))
        tokens = np.asarray(drawn)
        if (tokens == _NO_TOKEN).any():
            raise ValueError(
                "The model's logits are NaN or infinite. Check its weights, or load it in a wider "
                "float type."
            )
        yield tokens, scores
        hidden = reader.read(tokens[None])


@jax.jit
def _choose(key: jax.Array, scores: jax.Array, temperature: float) -> tuple[jax.Array, jax.Array]:
    key, draw = jax.random.split(key)
    scores = scores.astype(jnp.result_type(scores, "float32"))
    top = scores.max(axis=1, keepdims=True)
    is_sound = jnp.isfinite(top[:, 0]) & ~jnp.isnan(scores).any(axis=1)
    cooled = jnp.where(jnp.isneginf(scores), scores, (scores - top) / temperature)
    tokens = jax.lax.cond(
        temperature >= float_limits(scores.dtype).tiny,
        lambda: jax.random.categorical(draw, cooled),
        lambda: scores.argmax(axis=1),
    )
    return key, jnp.where(is_sound, tokens, _NO_TOKEN).astype(jnp.int32)


def _checked(
    model: TokenModel, ids: Any, cache: Cache | None, *, more: int = 0, allow_empty: bool = False
) -> Any:
    """Check a call's arguments, and return the ids as an array."""
    _model.require_causal(model)
    if cache is not None:
        require_own(model, cache)
    if ids is None or isinstance(ids, str) or hasattr(ids, "ids"):
        raise TypeError(
            f"ids must list token ids, such as mf.tokenize(name, text).ids or [], but got a "
            f"{type(ids).__name__}."
        )
    ids = model.embed._checked(ids, "ids")
    if not (len(ids) or allow_empty):
        raise ValueError("ids is empty; give at least one token.")
    _model.require_room(model, cache, len(ids) + more)
    return ids
