"""Small causal models, and the logits that they give without any cache."""

import jax
import numpy as np

import measureformer as mf

VOCABULARY, DIM = 23, 16


def tokens(n, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, n)


def attention(seed, **options):
    options = {"heads": 4, "groups": 2, "causal": True, "encoding": mf.Rotary()} | options
    return mf.Attention.init(jax.random.key(seed), dim=DIM, **options)


def model_of(*layers, length=None, head=mf.TiedHead()):  # noqa: B008
    embed = mf.Embedding.init(jax.random.key(9), vocabulary=VOCABULARY, dim=DIM, length=length)
    return mf.TokenModel(embed, mf.Transformer(*layers), head)


def llama(seed=0):
    key = jax.random.key(seed)
    norm, mlp = mf.Norm.init(key, dim=DIM, rms=True), mf.MLP.init(key, dim=DIM, gated=True)
    blocks = (
        mf.Transformer(mf.Residual(norm, attention(2 * seed + index)), mf.Residual(norm, mlp))
        for index in range(2)
    )
    return model_of(*blocks, norm.replace(scale=norm.scale / 4))


@jax.jit
def plain_logits(model, ids):
    return model(ids)
