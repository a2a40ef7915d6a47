"""Llama and SmolLM2: causal, with RMS norms, gated MLPs, grouped heads and rotary positions."""

from measureformer.core import MLP, Attention, Embedding, Residual, Rotary, TokenModel, Transformer
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._weights import Weights

SKIPPED = r".*rotary_emb\.inv_freq|(score|qa_outputs)\..*"
ARCHITECTURES = {"LlamaForCausalLM": "lm_head", "LLaMAForCausalLM": "lm_head", "LlamaModel": None}


def build(config: Config, weights: Weights) -> TokenModel:
    """Build the language model."""
    dim, eps = config.size("hidden_size", 4096), config.number("rms_norm_eps", 1e-6)
    count, hidden = config.size("num_attention_heads", 32), config.size("intermediate_size", 11008)
    heads = count, config.size("head_dim", dim // count)
    groups = config.size("num_key_value_heads", count), heads[1]
    if count % groups[0]:
        raise config.refusal("num_key_value_heads", f"it must divide the {count} heads")
    activation = config.activation("hidden_act", "silu")
    bias, mlp_bias = config.flag("attention_bias", False), config.flag("mlp_bias", False)
    config.require("is_causal", True)
    rotary = _rotary(config)
    config.get("max_position_embeddings")  # The training length: rotary positions have no end.

    def block(name: str) -> Transformer:
        attention = Attention(
            query=weights.linear(f"{name}.self_attn.q_proj", (dim,), heads, bias=bias),
            key=weights.linear(f"{name}.self_attn.k_proj", (dim,), groups, bias=bias),
            value=weights.linear(f"{name}.self_attn.v_proj", (dim,), groups, bias=bias),
            out=weights.linear(f"{name}.self_attn.o_proj", heads, (dim,), bias=bias),
            causal=True,
            encoding=rotary,
        )
        mlp = MLP(
            up=weights.linear(f"{name}.mlp.up_proj", (dim,), (hidden,), bias=mlp_bias),
            gate=weights.linear(f"{name}.mlp.gate_proj", (dim,), (hidden,), bias=mlp_bias),
            down=weights.linear(f"{name}.mlp.down_proj", (hidden,), (dim,), bias=mlp_bias),
            activation=activation,
        )
        return Transformer(
            Residual(weights.norm(f"{name}.input_layernorm", dim, eps, rms=True), attention),
            Residual(weights.norm(f"{name}.post_attention_layernorm", dim, eps, rms=True), mlp),
        )

    if tied := config.flag("tie_word_embeddings", False):
        weights.tie("embed_tokens.weight", "lm_head.weight")
    tokens = weights.take("embed_tokens.weight", config.size("vocab_size", 32000), dim)
    blocks = [block(f"layers.{i}") for i in range(config.size("num_hidden_layers", 32))]
    return TokenModel(
        Embedding(tokens),
        Transformer(*blocks, weights.norm("norm", dim, eps, rms=True)),
        weights.language_head(tokens, tied=tied),
    )


def _rotary(config: Config) -> Rotary:
    config.require("partial_rotary_factor", 1)
    theta = config.number("rope_theta", 10_000.0)
    # transformers 5 moved these options to the second section, but reads only the first if set.
    config.get("rope_parameters")
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    rope.require("rope_type", "default")
    rope.require("type", "default")
    rope.require("factor", 1)
    rope.require("partial_rotary_factor", 1)
    theta = rope.number("rope_theta", theta)
    rope.refuse_unread()
    return Rotary(theta)
