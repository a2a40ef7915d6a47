"""RoBERTa and XLM-R: BERT, with positions that start after the padding token's id."""

import functools

from measureformer.core import TokenModel
from measureformer.io._pretrained import _encoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    config.require("position_embedding_type", "absolute")
    if config.flag("tie_word_embeddings", True):
        weights.tie("embeddings.word_embeddings.weight", "lm_head.decoder.weight")
    first = _first_position(config)
    return TokenModel(
        _encoder.embedding(config, weights, vocabulary=50265, typed=True, first_position=first),
        _encoder.blocks(config, weights, _encoder.BERT_NAMES, causal=_encoder.is_causal(config)),
    )


def _first_position(config: Config) -> int:
    padding, rows = config.get("pad_token_id", 1), config.size("max_position_embeddings", 512)
    if type(padding) is not int or not 0 <= padding < rows - 1:
        raise config.refusal("pad_token_id", f"it must leave some of the {rows} positions")
    return padding + 1


ROBERTA = Family(
    _build,
    functools.partial(
        _encoder.classifier, names=("classifier.dense", "classifier.out_proj"), activation="tanh"
    ),
    lambda config: config.size("max_position_embeddings", 512) - _first_position(config),
    r"embeddings\.(position_ids|token_type_ids)|(pooler|lm_head|classifier|qa_outputs)\..*",
    dict.fromkeys(
        ["RobertaModel", "RobertaForMaskedLM", "XLMRobertaModel", "XLMRobertaForMaskedLM"]
    ),
)
