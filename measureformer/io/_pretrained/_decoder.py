"""What Llama's relatives share: RMS norms, gated MLPs, grouped heads and rotary positions."""

from collections.abc import Callable

from measureformer.core import (
    MLP,
    Attention,
    Embedding,
    Linear,
    Norm,
    Pool,
    Residual,
    TokenModel,
    Transformer,
)
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._rotary import rotary
from measureformer.io._pretrained._weights import Weights

SKIPPED = r".*rotary_emb\.inv_freq|(score|classifier|qa_outputs)\..*"


def build(
    config: Config,
    weights: Weights,
    *,
    biased: str = "",
    window: Callable[[int], int | None] = lambda _: None,
    normed_heads: bool = False,
) -> TokenModel:
    """Build a language model.

    Args:
        config: With the family's defaults.
        weights: Its tensors.
        biased: The maps that have a bias, such as "q k v o up gate down".
        window: Gives that of the block with this index.
        normed_heads: Whether each head's queries and keys are normalised.
    """
    dim, eps = config.size("hidden_size", 4096), config.number("rms_norm_eps", 1e-6)
    count, hidden = config.size("num_attention_heads", 32), config.size("intermediate_size")
    heads = count, config.size("head_dim", dim // count)
    groups = config.size("num_key_value_heads", count), heads[1]
    if count % groups[0]:
        raise config.refusal("num_key_value_heads", f"it must divide the {count} heads")
    activation = config.activation("hidden_act", "silu")
    config.require("is_causal", True)
    config.get("max_position_embeddings")  # The training length: rotary positions have no end.

    def block(index: int) -> Transformer:
        def linear(part: str, inputs: tuple[int, ...], outputs: tuple[int, ...]) -> Linear:
            name = f"layers.{index}.{'self_attn' if len(part) == 1 else 'mlp'}.{part}_proj"
            return weights.linear(name, inputs, outputs, bias=part in biased.split())

        def norm(name: str, size: int) -> Norm:
            return weights.norm(f"layers.{index}.{name}", size, eps, rms=True)

        attention = Attention(
            query=linear("q", (dim,), heads),
            key=linear("k", (dim,), groups),
            value=linear("v", (dim,), groups),
            out=linear("o", heads, (dim,)),
            causal=True,
            window=window(index),
            encoding=rotary(config, heads[1]),
            query_norm=norm("self_attn.q_norm", heads[1]) if normed_heads else None,
            key_norm=norm("self_attn.k_norm", heads[1]) if normed_heads else None,
        )
        mlp = MLP(
            up=linear("up", (dim,), (hidden,)),
            gate=linear("gate", (dim,), (hidden,)),
            down=linear("down", (hidden,), (dim,)),
            activation=activation,
        )
        return Transformer(
            Residual(norm("input_layernorm", dim), attention),
            Residual(norm("post_attention_layernorm", dim), mlp),
        )

    if tied := config.flag("tie_word_embeddings", False):
        weights.tie("embed_tokens.weight", "lm_head.weight")
    tokens = weights.take("embed_tokens.weight", config.size("vocab_size"), dim)
    blocks = map(block, range(config.size("num_hidden_layers", 32)))
    return TokenModel(
        Embedding(tokens),
        Transformer(*blocks, weights.norm("norm", dim, eps, rms=True)),
        weights.language_head(tokens, tied=tied),
    )


def classifier(config: Config, weights: Weights, model: TokenModel) -> TokenModel:
    """Score the classes from the last token, as every causal family does."""
    scores = weights.scores("score", model.embed.tokens.shape[1], bias=False)
    return model.replace(head=Transformer(Pool("last"), scores))
