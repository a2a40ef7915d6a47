"""BERT and MiniLM: a norm after each residual sublayer."""

from typing import Any

from measureformer.core import MLP, Attention, Embedding, Residual, TokenModel, Transformer
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._weights import Weights

SKIPPED = r"embeddings\.(position_ids|token_type_ids)|(pooler|cls|classifier|qa_outputs)\..*"
# A head that served only for pretraining is no part of what people take BERT for.
ARCHITECTURES = dict.fromkeys(["BertModel", "BertForMaskedLM", "BertForPreTraining"])


def build(config: Config, weights: Weights) -> TokenModel:
    """Build the encoder. Task heads are left out, so the model returns hidden states."""
    config.require("position_embedding_type", "absolute")
    dim, eps = config.size("hidden_size", 768), config.number("layer_norm_eps", 1e-12)
    heads = config.heads("num_attention_heads", 12, dim)
    hidden = config.size("intermediate_size", 3072)
    activation = config.activation("hidden_act", "gelu")
    causal = config.flag("is_decoder", False) and config.flag("is_causal", True)

    def block(name: str) -> Transformer:
        attention = Attention(
            query=weights.linear(f"{name}.attention.self.query", (dim,), heads),
            key=weights.linear(f"{name}.attention.self.key", (dim,), heads),
            value=weights.linear(f"{name}.attention.self.value", (dim,), heads),
            out=weights.linear(f"{name}.attention.output.dense", heads, (dim,)),
            causal=causal,
        )
        mlp = MLP(
            up=weights.linear(f"{name}.intermediate.dense", (dim,), (hidden,)),
            down=weights.linear(f"{name}.output.dense", (hidden,), (dim,)),
            activation=activation,
        )
        return Transformer(
            Residual(attention),
            weights.norm(f"{name}.attention.output.LayerNorm", dim, eps),
            Residual(mlp),
            weights.norm(f"{name}.output.LayerNorm", dim, eps),
        )

    def table(name: str, size: str, default: int) -> Any:
        return weights.take(f"embeddings.{name}_embeddings.weight", config.size(size, default), dim)

    if config.flag("tie_word_embeddings", True):
        weights.tie("embeddings.word_embeddings.weight", "cls.predictions.decoder.weight")
    embed = Embedding(
        tokens=table("word", "vocab_size", 30522),
        absolute=table("position", "max_position_embeddings", 512),
        bias=table("token_type", "type_vocab_size", 2)[0],
        norm=weights.norm("embeddings.LayerNorm", dim, eps),
    )
    blocks = [block(f"encoder.layer.{i}") for i in range(config.size("num_hidden_layers", 12))]
    return TokenModel(embed, Transformer(*blocks))
