"""ViT: image patches and a class token, with a norm before each sublayer."""

from measureformer.core import (
    MLP,
    Attention,
    Linear,
    PatchEmbedding,
    Pool,
    Residual,
    TokenModel,
    Transformer,
    as_weight,
)
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family
from measureformer.io._pretrained._weights import Weights

# The names that transformers 5 gives a block's tensors, and those in older files.
OLDER_ATTENTION = {
    r"\.q_proj\.": ".attention.query.",
    r"\.k_proj\.": ".attention.key.",
    r"\.v_proj\.": ".attention.value.",
    r"\.o_proj\.": ".output.dense.",
}
_OLDER_NAMES = OLDER_ATTENTION | {
    r"^layers\.": "encoder.layer.",
    r"\.mlp\.fc1\.": ".intermediate.dense.",
    r"\.mlp\.fc2\.": ".output.dense.",
}


def _build(config: Config, weights: Weights) -> TokenModel:
    """Build the encoder, with its classifier if it has one. Row 0 then scores the classes."""
    for pattern, replacement in _OLDER_NAMES.items():
        weights.rename(pattern, replacement)
    dim, eps = config.size("hidden_size", 768), config.number("layer_norm_eps", 1e-12)
    hidden = config.size("intermediate_size", 3072)
    activation = config.activation("hidden_act", "gelu")

    def block(name: str) -> Transformer:
        mlp = MLP(
            up=weights.linear(f"{name}.intermediate.dense", (dim,), (hidden,)),
            down=weights.linear(f"{name}.output.dense", (hidden,), (dim,)),
            activation=activation,
        )
        attends = attention(config, weights, name)
        return Transformer(
            Residual(weights.norm(f"{name}.layernorm_before", dim, eps), attends),
            Residual(weights.norm(f"{name}.layernorm_after", dim, eps), mlp),
        )

    embed = patches(config, weights, patch=16)
    blocks = [block(f"encoder.layer.{i}") for i in range(config.size("num_hidden_layers", 12))]
    head = weights.scores("classifier", dim) if "classifier.weight" in weights else None
    return TokenModel(embed, Transformer(*blocks, weights.norm("layernorm", dim, eps)), head)


def attention(config: Config, weights: Weights, block: str) -> Attention:
    """Take one block's attention."""
    dim, count = config.size("hidden_size", 768), config.size("num_attention_heads", 12)
    heads, bias = (count, config.size("head_dim", dim // count)), config.flag("qkv_bias", True)
    query, key, value = (
        weights.linear(f"{block}.attention.attention.{part}", (dim,), heads, bias=bias)
        for part in ("query", "key", "value")
    )
    out = weights.linear(f"{block}.attention.output.dense", heads, (dim,))
    return Attention(query=query, key=key, value=value, out=out)


def patches(config: Config, weights: Weights, *, patch: int) -> PatchEmbedding:
    """Take the embedding. `patch` is the family's default size."""
    dim, image = config.size("hidden_size", 768), config.pair("image_size", 224)
    height, width = config.pair("patch_size", patch)
    n = 1 + (image[0] // height) * (image[1] // width)
    name = "embeddings.patch_embeddings.projection"
    kernel = weights.take(f"{name}.weight", dim, config.size("num_channels", 3), height, width)
    class_token = weights.take("embeddings.cls_token", 1, 1, dim)[0, 0]
    absolute = weights.take("embeddings.position_embeddings", 1, n, dim)[0]
    return PatchEmbedding(
        Linear(kernel.transpose(2, 3, 1, 0), weights.take(f"{name}.bias", dim)),
        as_weight(class_token, "class_token"),
        as_weight(absolute, "absolute"),
        image,
    )


def _classifier(config: Config, weights: Weights, model: TokenModel) -> TokenModel:
    scores = model.head
    if not isinstance(scores, Linear):
        scores = weights.scores("classifier", config.size("hidden_size", 768))  # names the lack
    return model.replace(head=Transformer(Pool("first"), scores))


def _no_length(config: Config) -> int:
    raise config.refusal("model_type", "that family reads pictures, not text")


VIT = Family(
    _build,
    _classifier,
    _no_length,
    r"embeddings\.mask_token|(pooler|decoder)\..*",
    {"ViTModel": None, "ViTForImageClassification": "classifier"},
)
