"""The small causal decoder of the arithmetic and depth-shift studies, and how they keep runs."""

import functools
import numbers
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from measureformer.core import (
    MLP,
    Attention,
    Embedding,
    Linear,
    Measure,
    Norm,
    RelativeBias,
    Residual,
    Rotary,
    TokenModel,
    Transformer,
)
from measureformer.studies._store import Store

HEADS = 4


@functools.partial(
    jax.jit, static_argnames=("encoding", "vocabulary", "length", "layers", "dim", "gated", "local")
)
def decoder(
    key: jax.Array,
    *,
    encoding: str,
    vocabulary: int,
    length: int,
    layers: int,
    dim: int,
    gated: bool = False,
    local: bool = False,
) -> TokenModel:
    """Draw a pre-RMS-norm decoder with "absolute", "rotary" or "relative" positions.

    The relative encoding reads the position labels of `tasks.Arithmetic`: each head learns a bias
    on the key's segment and the difference in digit significance, clipped to ±2. If `local`, the
    bias of the two clipped offsets starts at -4. The MLPs are ReLU, or SwiGLU if `gated`.
    """
    embed_key, head_key, *block_keys = jax.random.split(key, layers + 2)
    norm = Norm.init(key, dim=dim, rms=True, bias=False)
    blocks = []
    for block_key in block_keys:
        attention_key, bias_key, mlp_key = jax.random.split(block_key, 3)
        relative: Rotary | RelativeBias | None = Rotary() if encoding == "rotary" else None
        if encoding == "relative":
            relative = RelativeBias.init(
                bias_key, heads=HEADS, reach=2, segments=4, column=2, segment_column=1, scale=8.0
            )
            if local:
                relative = relative.replace(table=relative.table.at[..., [0, -1]].add(-0.5))
        attention = Attention.init(
            attention_key, dim=dim, heads=HEADS, causal=True, encoding=relative
        )
        if gated:
            mlp = MLP.init(
                mlp_key, dim=dim, hidden=3 * dim, activation="silu", gated=True, bias=False
            )
        else:
            mlp = MLP.init(mlp_key, dim=dim, bias=False)
        blocks.append(Transformer(Residual(norm, attention), Residual(norm, mlp)))
    table_length = length if encoding == "absolute" else None
    embed = Embedding.init(embed_key, vocabulary=vocabulary, dim=dim, length=table_length, std=0.65)
    head = Linear.init(head_key, dim=dim, out_dim=vocabulary)
    return TokenModel(embed, Transformer(*blocks, norm), head)


def last_logits(model: TokenModel, embedded: Measure, count: int) -> jax.Array:
    """Return the logits of the last `count` tokens, running the last block on those alone."""
    context = model.body[:-2](embedded)
    queries = Measure(context.points[-count:], positions=context.positions[-count:])  # type: ignore[index]
    return model.head(model.body[-2:](context, queries)).points  # type: ignore[misc,operator]


def parameter_count(model: Any) -> int:
    """Count the model's weights."""
    return sum(leaf.size for leaf in jax.tree.leaves(model))


def check_size(*, dim: int, layers: int, effort: float) -> None:
    """Refuse a model size or a training length that cannot be run."""
    # Rotary needs an even dimension in each head.
    if not isinstance(dim, numbers.Integral) or dim < 1 or dim % (2 * HEADS):
        raise ValueError(f"dim must be a positive multiple of {2 * HEADS}; got {dim!r}.")
    if not isinstance(layers, numbers.Integral) or layers < 1:
        raise ValueError(f"layers must be a whole number, 1 or more; got {layers!r}.")
    if not 0 < effort < float("inf"):
        raise ValueError(f"effort multiplies the steps, so it must be positive; got {effort!r}.")


def trained(
    store: Store,
    run: Callable[[jax.Array, Any, Path | None], dict[str, Any]],
    trial: Any,
    *,
    seed: int,
    repeat: int = 0,
) -> dict[str, Any]:
    """Return `run(key, trial, checkpoint folder)`, from disk if it has finished before."""
    config = {"cell": trial, "seed": seed, "repeat": repeat}
    scratch = store.scratch(trial.encoding, config)
    key = jax.random.fold_in(jax.random.key(seed), repeat)
    result = store.get(trial.encoding, config, lambda: run(key, trial, scratch))
    if scratch is not None:
        shutil.rmtree(scratch, ignore_errors=True)  # the scores are kept, so the checkpoint can go
    return result
