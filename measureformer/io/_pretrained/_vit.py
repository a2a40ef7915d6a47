"""ViT: image patches and a class token, with a norm before each sublayer."""

from measureformer.core import (
    MLP,
    Attention,
    Linear,
    PatchEmbedding,
    Residual,
    TokenModel,
    Transformer,
    as_weight,
)
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._weights import Weights

SKIPPED = r"embeddings\.mask_token|(pooler|decoder)\..*"
ARCHITECTURES = {"ViTModel": None, "ViTForImageClassification": "classifier"}

# The names that transformers 5 gives a block's tensors, and those in older files.
_OLDER_NAMES = {
    r"^layers\.": "encoder.layer.",
    r"\.q_proj\.": ".attention.query.",
    r"\.k_proj\.": ".attention.key.",
    r"\.v_proj\.": ".attention.value.",
    r"\.o_proj\.": ".output.dense.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


def build(config: Config, weights: Weights) -> TokenModel:
    """Build the encoder, with its classifier if it has one. Row 0 then scores the classes."""
    for pattern, replacement in _OLDER_NAMES.items():
        weights.rename(pattern, replacement)
    dim, eps = config.size("hidden_size", 768), config.number("layer_norm_eps", 1e-12)
    count = config.size("num_attention_heads", 12)
    heads = count, config.size("head_dim", dim // count)
    hidden = config.size("intermediate_size", 3072)
    activation = config.activation("hidden_act", "gelu")
    bias = config.flag("qkv_bias", True)

    def block(name: str) -> Transformer:
        attention = Attention(
            query=weights.linear(f"{name}.attention.attention.query", (dim,), heads, bias=bias),
            key=weights.linear(f"{name}.attention.attention.key", (dim,), heads, bias=bias),
            value=weights.linear(f"{name}.attention.attention.value", (dim,), heads, bias=bias),
            out=weights.linear(f"{name}.attention.output.dense", heads, (dim,)),
        )
        mlp = MLP(
            up=weights.linear(f"{name}.intermediate.dense", (dim,), (hidden,)),
            down=weights.linear(f"{name}.output.dense", (hidden,), (dim,)),
            activation=activation,
        )
        return Transformer(
            Residual(weights.norm(f"{name}.layernorm_before", dim, eps), attention),
            Residual(weights.norm(f"{name}.layernorm_after", dim, eps), mlp),
        )

    embed = _patches(config, weights, dim)
    blocks = [block(f"encoder.layer.{i}") for i in range(config.size("num_hidden_layers", 12))]
    head = None
    if "classifier.weight" in weights:
        weight = weights.take("classifier.weight", None, dim)
        head = Linear(weight.T, weights.take("classifier.bias", len(weight)))
    return TokenModel(embed, Transformer(*blocks, weights.norm("layernorm", dim, eps)), head)


def _patches(config: Config, weights: Weights, dim: int) -> PatchEmbedding:
    image, patch = config.pair("image_size", 224), config.pair("patch_size", 16)
    n = 1 + (image[0] // patch[0]) * (image[1] // patch[1])
    name = "embeddings.patch_embeddings.projection"
    kernel = weights.take(f"{name}.weight", dim, config.size("num_channels", 3), *patch)
    class_token = weights.take("embeddings.cls_token", 1, 1, dim)[0, 0]
    absolute = weights.take("embeddings.position_embeddings", 1, n, dim)[0]
    return PatchEmbedding(
        Linear(kernel.transpose(2, 3, 1, 0), weights.take(f"{name}.bias", dim)),
        as_weight(class_token, "class_token"),
        as_weight(absolute, "absolute"),
        image,
    )
