"""GPT-NeoX and Pythia: attention beside the MLP, and rotary positions on part of each head."""

from measureformer.core import (
    MLP,
    Attention,
    Embedding,
    Linear,
    Residual,
    Sum,
    TokenModel,
    Transformer,
)
from measureformer.io._pretrained import _decoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family, trained_length
from measureformer.io._pretrained._rotary import rotary
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    config.require("is_causal", True)
    config.spell(rope_theta="rotary_emb_base", partial_rotary_factor="rotary_pct")
    config.get("max_position_embeddings")  # The training length: rotary positions have no end.
    dim, eps = config.size("hidden_size", 6144), config.number("layer_norm_eps", 1e-5)
    count, width = config.heads("num_attention_heads", 64, dim)
    hidden = config.size("intermediate_size", 24576)
    activation = config.activation("hidden_act", "gelu")
    bias, parallel = config.flag("attention_bias", True), config.flag("use_parallel_residual", True)

    def block(name: str) -> Transformer:
        # Each head's query, key and value lie side by side.
        joint = f"{name}.attention.query_key_value"
        fused = weights.take(f"{joint}.weight", 3 * dim, dim).T.reshape(dim, count, 3, width)
        biases = weights.take(f"{joint}.bias", 3 * dim).reshape(count, 3, width) if bias else None
        query, key, value = (
            Linear(fused[:, :, part], None if biases is None else biases[:, part])
            for part in range(3)
        )
        out = weights.linear(f"{name}.attention.dense", (count, width), (dim,), bias=bias)
        encoding = rotary(config, width, share=0.25)
        attention = Attention(
            query=query, key=key, value=value, out=out, causal=True, encoding=encoding
        )
        mlp = MLP(
            up=weights.linear(f"{name}.mlp.dense_h_to_4h", (dim,), (hidden,)),
            down=weights.linear(f"{name}.mlp.dense_4h_to_h", (hidden,), (dim,)),
            activation=activation,
        )
        first = weights.norm(f"{name}.input_layernorm", dim, eps), attention
        second = weights.norm(f"{name}.post_attention_layernorm", dim, eps), mlp
        if parallel:
            return Transformer(Sum(Residual(*first), Transformer(*second)))
        return Transformer(Residual(*first), Residual(*second))

    weights.rename(r"^embed_out\.", "lm_head.")
    if tied := config.flag("tie_word_embeddings", False):
        weights.tie("embed_in.weight", "lm_head.weight")
    tokens = weights.take("embed_in.weight", config.size("vocab_size", 50432), dim)
    blocks = [block(f"layers.{i}") for i in range(config.size("num_hidden_layers", 44))]
    return TokenModel(
        Embedding(tokens),
        Transformer(*blocks, weights.norm("final_layer_norm", dim, eps)),
        weights.language_head(tokens, tied=tied),
    )


NEOX = Family(
    _build,
    _decoder.classifier,
    trained_length(2048),
    # attention.bias is the causal mask, not a weight.
    rf"layers\.\d+\.attention\.(masked_)?bias|{_decoder.SKIPPED}",
    {"GPTNeoXForCausalLM": "embed_out", "GPTNeoXModel": None},
)
