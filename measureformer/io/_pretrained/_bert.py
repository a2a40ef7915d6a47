"""BERT and MiniLM."""

import functools

from measureformer.core import TokenModel
from measureformer.io._pretrained import _encoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family, trained_length
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    config.require("position_embedding_type", "absolute")
    if config.flag("tie_word_embeddings", True):
        weights.tie("embeddings.word_embeddings.weight", "cls.predictions.decoder.weight")
    return TokenModel(
        _encoder.embedding(config, weights, vocabulary=30522, typed=True),
        _encoder.blocks(config, weights, _encoder.BERT_NAMES, causal=_encoder.is_causal(config)),
    )


BERT = Family(
    _build,
    functools.partial(_encoder.classifier, names=("pooler.dense", "classifier"), activation="tanh"),
    trained_length(512),
    r"embeddings\.(position_ids|token_type_ids)|(pooler|cls|classifier|qa_outputs)\..*",
    dict.fromkeys(["BertModel", "BertForMaskedLM", "BertForPreTraining"]),
)
