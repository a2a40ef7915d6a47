"""What BERT's relatives share: a norm after each residual sublayer, and a head on token 0."""

from typing import Any

from measureformer.core import (
    MLP,
    Attention,
    Embedding,
    Encoding,
    Pool,
    Residual,
    TokenModel,
    Transformer,
)
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._weights import Weights

BERT_NAMES = {
    "query": "encoder.layer.{}.attention.self.query",
    "key": "encoder.layer.{}.attention.self.key",
    "value": "encoder.layer.{}.attention.self.value",
    "out": "encoder.layer.{}.attention.output.dense",
    "first norm": "encoder.layer.{}.attention.output.LayerNorm",
    "up": "encoder.layer.{}.intermediate.dense",
    "down": "encoder.layer.{}.output.dense",
    "second norm": "encoder.layer.{}.output.LayerNorm",
}


def blocks(
    config: Config,
    weights: Weights,
    names: dict[str, str],
    *,
    depth: int = 12,
    causal: bool = False,
    encoding: Encoding | None = None,
) -> Transformer:
    """Take the blocks, whose tensors have these names. `depth` is the family's default."""
    dim, eps = _width_and_eps(config)
    heads = config.heads("num_attention_heads", 12, dim)
    hidden = config.size("intermediate_size", 3072)
    activation = config.activation("hidden_act", "gelu")

    def block(index: int) -> Transformer:
        name = {part: pattern.format(index) for part, pattern in names.items()}
        attention = Attention(
            query=weights.linear(name["query"], (dim,), heads),
            key=weights.linear(name["key"], (dim,), heads),
            value=weights.linear(name["value"], (dim,), heads),
            out=weights.linear(name["out"], heads, (dim,)),
            causal=causal,
            encoding=encoding,
        )
        mlp = MLP(
            up=weights.linear(name["up"], (dim,), (hidden,)),
            down=weights.linear(name["down"], (hidden,), (dim,)),
            activation=activation,
        )
        return Transformer(
            Residual(attention),
            weights.norm(name["first norm"], dim, eps),
            Residual(mlp),
            weights.norm(name["second norm"], dim, eps),
        )

    return Transformer(*map(block, range(config.size("num_hidden_layers", depth))))


def embedding(
    config: Config, weights: Weights, *, vocabulary: int, typed: bool, first_position: int = 0
) -> Embedding:
    """Take the embedding. `vocabulary` is the family's default."""
    dim, eps = _width_and_eps(config)

    def table(name: str, size: str, default: int) -> Any:
        return weights.take(f"embeddings.{name}_embeddings.weight", config.size(size, default), dim)

    types = table("token_type", "type_vocab_size", 2) if typed else None
    return Embedding(
        tokens=table("word", "vocab_size", vocabulary),
        absolute=table("position", "max_position_embeddings", 512)[first_position:],
        bias=None if types is None else types[0],
        norm=weights.norm("embeddings.LayerNorm", dim, eps),
        types=None if types is None or len(types) == 1 else types[1:] - types[0],
    )


def is_causal(config: Config) -> bool:
    """Whether the encoder was set up as a decoder."""
    return config.flag("is_decoder", False) and config.flag("is_causal", True)


def classifier(
    config: Config, weights: Weights, model: TokenModel, *, names: tuple[str, str], activation: str
) -> TokenModel:
    """Add the two layers that score the classes from the first token."""
    dim, _ = _width_and_eps(config)
    mlp = MLP(weights.linear(names[0], (dim,), (dim,)), weights.scores(names[1], dim), activation)
    return model.replace(head=Transformer(Pool("first"), mlp))


def _width_and_eps(config: Config) -> tuple[int, float]:
    return config.size("hidden_size", 768), config.number("layer_norm_eps", 1e-12)
