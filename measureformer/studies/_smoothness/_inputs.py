"""The models, maps and inputs of the smoothness study."""

import zlib

import jax
import numpy as np

from measureformer.core import (
    Attention,
    Embedding,
    Layer,
    Measure,
    Norm,
    TokenModel,
    Transformer,
    walk,
)
from measureformer.inspection import alice
from measureformer.io import Tokens, context_length, cutting_later, from_pretrained, tokenize

UNTRAINED = "an untrained model"


def load(name: str) -> tuple[TokenModel, Tokens, int]:
    """Return a model, the text in its tokens, and the most tokens that it takes."""
    if name == UNTRAINED:
        first, second = jax.random.split(jax.random.key(0))
        embed = Embedding.init(first, vocabulary=256, dim=8)
        model = TokenModel(embed, Transformer.init(second, dim=8, depth=1, heads=2))
        return model, Tokens([], list(alice().encode()), [], None), 512
    with cutting_later():
        return from_pretrained(name), tokenize(name, alice()), context_length(name)


def fingerprint(model: TokenModel) -> int:
    """Return a checksum of a model, so that a stored measurement is never taken for another's."""
    checksum = zlib.crc32(repr(model).encode())
    for leaf in jax.tree.leaves(model):
        checksum = zlib.crc32(np.ascontiguousarray(leaf).data, checksum)
    return checksum


def attention_map(block: Layer, mu: Measure) -> tuple[Layer, Attention, Measure]:
    """Return the map that the paper measures in `block`, its attention, and its input.

    In BERT that is attention with its skip and the norm after it. In GPT-2 it is attention alone,
    on the normalised tokens.
    """
    found = walk.split(block, mu)
    assert found is not None and isinstance(block, Transformer)
    attention, tokens, _ = found
    return (block[:2] if isinstance(block[1], Norm) else attention), attention, tokens


def adversarial(attention: Attention, like: Measure) -> Measure:
    """Return one token at Ru and all the others at -Ru, with R the median length in `like`.

    The unit vector u makes the heads' total score Σₕ u·Aₕu as negative as can be. The n - 1 copies
    then all attend to the one token, and moving it moves them all, which gives √(n - 1).
    """
    radius = np.median(np.linalg.norm(np.asarray(like.points), axis=1))
    signs = np.r_[1, np.full(len(like.points) - 1, -1)]
    points = radius * np.outer(signs, _most_repelled(attention))
    return Measure(points.astype(like.points.dtype), positions=like.positions)


def _most_repelled(attention: Attention) -> np.ndarray:
    queries, keys = (np.asarray(part.weight, float) for part in (attention.query, attention.key))
    keys = np.repeat(keys, queries.shape[1] // keys.shape[1], axis=1)
    scores = np.tensordot(queries, keys, ((1, 2), (1, 2)))
    direction = np.linalg.eigh(scores + scores.T)[1][:, 0]
    # An eigenvector's sign is up to the solver, and the biases tell u from -u.
    return direction * np.sign(direction[np.abs(direction).argmax()])
