"""GPT-2: causal, with a norm before each sublayer and fused queries, keys and values."""

from measureformer.core import MLP, Attention, Embedding, Linear, Residual, TokenModel, Transformer
from measureformer.io._pretrained import _decoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    """Build the language model. Its weights are stored inputs first, like ours."""
    config.require("is_causal", True)
    config.alias(hidden_size="n_embd", num_attention_heads="n_head", num_hidden_layers="n_layer")
    dim, depth = config.size("hidden_size", 768), config.size("num_hidden_layers", 12)
    heads = config.heads("num_attention_heads", 12, dim)
    eps = config.number("layer_norm_epsilon", 1e-5)
    hidden = config.size("n_inner", 4 * dim)
    activation = config.activation("activation_function", "gelu_new")
    scale = heads[1] ** -0.5 if config.flag("scale_attn_weights", True) else 1.0
    by_depth = config.flag("scale_attn_by_inverse_layer_idx", False)

    def dense(name: str, inputs: int, outputs: int) -> Linear:
        weight = weights.take(f"{name}.weight", inputs, outputs)
        return Linear(weight, weights.take(f"{name}.bias", outputs))

    def block(i: int) -> Transformer:
        fused = weights.take(f"h.{i}.attn.c_attn.weight", dim, 3 * dim).reshape(dim, 3, *heads)
        biases = weights.take(f"h.{i}.attn.c_attn.bias", 3 * dim).reshape(3, *heads)
        query, key, value = (Linear(fused[:, part], biases[part]) for part in range(3))
        out = Linear(
            weights.take(f"h.{i}.attn.c_proj.weight", dim, dim).reshape(*heads, dim),
            weights.take(f"h.{i}.attn.c_proj.bias", dim),
        )
        attention = Attention(
            query=query,
            key=key,
            value=value,
            out=out,
            scale=scale / (i + 1) if by_depth else scale,
            causal=True,
        )
        mlp = MLP(
            up=dense(f"h.{i}.mlp.c_fc", dim, hidden),
            down=dense(f"h.{i}.mlp.c_proj", hidden, dim),
            activation=activation,
        )
        return Transformer(
            Residual(weights.norm(f"h.{i}.ln_1", dim, eps), attention),
            Residual(weights.norm(f"h.{i}.ln_2", dim, eps), mlp),
        )

    if tied := config.flag("tie_word_embeddings", True):
        weights.tie("wte.weight", "lm_head.weight")
    tokens = weights.take("wte.weight", config.size("vocab_size", 50257), dim)
    absolute = weights.take("wpe.weight", _length(config), dim)
    blocks = [block(i) for i in range(depth)]
    return TokenModel(
        Embedding(tokens, absolute),
        Transformer(*blocks, weights.norm("ln_f", dim, eps)),
        weights.language_head(tokens, tied=tied),
    )


def _length(config: Config) -> int:
    config.alias(max_position_embeddings="n_positions")
    return config.size("max_position_embeddings", 1024)


GPT2 = Family(
    _build,
    _decoder.classifier,
    _length,
    # attn.bias is the causal mask, not a weight.
    r"h\.\d+\.attn\.(masked_)?bias|(score|classifier|qa_outputs|multiple_choice_head)\..*",
    {"GPT2LMHeadModel": "lm_head", "GPT2Model": None},
)
