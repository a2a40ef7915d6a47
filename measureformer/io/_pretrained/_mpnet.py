"""MPNet: RoBERTa, with a score for each offset between two positions and no token types."""

import numpy as np

from measureformer.core import RelativeBias, TokenModel
from measureformer.io._pretrained import _encoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family
from measureformer.io._pretrained._roberta import ROBERTA
from measureformer.io._pretrained._weights import Weights

_NAMES = _encoder.BERT_NAMES | {
    "query": "encoder.layer.{}.attention.attn.q",
    "key": "encoder.layer.{}.attention.attn.k",
    "value": "encoder.layer.{}.attention.attn.v",
    "out": "encoder.layer.{}.attention.attn.o",
    "first norm": "encoder.layer.{}.attention.LayerNorm",
}
_FIRST_POSITION = 2
# The least distance in each bucket. From 8 on they grow by √2, and keys ahead have 16 more buckets.
_BUCKETS = np.array([0, 1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 23, 32, 46, 64, 91])


def _build(config: Config, weights: Weights) -> TokenModel:
    config.require("relative_attention_num_buckets", 2 * len(_BUCKETS))
    if config.flag("tie_word_embeddings", True):
        weights.tie("embeddings.word_embeddings.weight", "lm_head.decoder.weight")
    heads = config.size("num_attention_heads", 12)
    scores = weights.take("encoder.relative_attention_bias.weight", 2 * len(_BUCKETS), heads)
    offsets = np.arange(-_BUCKETS[-1], _BUCKETS[-1] + 1)  # the query's position less the key's
    buckets = np.digitize(abs(offsets), _BUCKETS[1:]) + len(_BUCKETS) * (offsets < 0)
    return TokenModel(
        _encoder.embedding(
            config, weights, vocabulary=30527, typed=False, first_position=_FIRST_POSITION
        ),
        _encoder.blocks(config, weights, _NAMES, encoding=RelativeBias(scores[buckets].T[:, None])),
    )


MPNET = Family(
    _build,
    ROBERTA.classifier,
    lambda config: config.size("max_position_embeddings", 512) - _FIRST_POSITION,
    ROBERTA.skipped,
    dict.fromkeys(["MPNetModel", "MPNetForMaskedLM"]),
)
