"""DistilBERT: BERT under other names, without token types."""

import functools

from measureformer.core import TokenModel
from measureformer.io._pretrained import _encoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family, trained_length
from measureformer.io._pretrained._weights import Weights

_NAMES = {
    "query": "layer.{}.attention.q_lin",
    "key": "layer.{}.attention.k_lin",
    "value": "layer.{}.attention.v_lin",
    "out": "layer.{}.attention.out_lin",
    "first norm": "layer.{}.sa_layer_norm",
    "up": "layer.{}.ffn.lin1",
    "down": "layer.{}.ffn.lin2",
    "second norm": "layer.{}.output_layer_norm",
}


def _build(config: Config, weights: Weights) -> TokenModel:
    config.alias(hidden_size="dim", num_attention_heads="n_heads", num_hidden_layers="n_layers")
    config.spell(intermediate_size="hidden_dim", hidden_act="activation")
    config.require("layer_norm_eps", 1e-12)
    weights.rename(r"^transformer\.", "")
    if config.flag("tie_word_embeddings", True):
        weights.tie("embeddings.word_embeddings.weight", "vocab_projector.weight")
    return TokenModel(
        _encoder.embedding(config, weights, vocabulary=30522, typed=False),
        _encoder.blocks(config, weights, _NAMES, depth=6),
    )


DISTILBERT = Family(
    _build,
    functools.partial(
        _encoder.classifier, names=("pre_classifier", "classifier"), activation="relu"
    ),
    trained_length(512),
    r"embeddings\.position_ids|(vocab_\w+|(pre_)?classifier|qa_outputs)\..*",
    dict.fromkeys(["DistilBertModel", "DistilBertForMaskedLM"]),
)
