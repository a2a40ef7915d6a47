"""DINOv2: ViT, with a gain after each sublayer and positions that are resampled to the picture."""

import math

import jax

from measureformer.core import MLP, Linear, Pool, Residual, Sum, TokenModel, Transformer
from measureformer.io._pretrained import _vit
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._images import prepared_size
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    for pattern, replacement in _vit.OLDER_ATTENTION.items():
        weights.rename(pattern, replacement)
    for unused in "layerscale_value", "apply_layernorm":  # for fresh weights, and for backbones
        config.get(unused)
    dim, eps = config.size("hidden_size", 768), config.number("layer_norm_eps", 1e-6)
    hidden = int(dim * min(config.number("mlp_ratio", 4), 2**31))

    def mlp(name: str) -> MLP:
        if not config.flag("use_swiglu_ffn", False):
            up = weights.linear(f"{name}.fc1", (dim,), (hidden,))
            down = weights.linear(f"{name}.fc2", (hidden,), (dim,))
            return MLP(up, down, config.activation("hidden_act", "gelu"))
        narrower = 8 * math.ceil(2 * hidden // 3 / 8)
        fused = weights.take(f"{name}.weights_in.weight", 2 * narrower, dim).reshape(2, -1, dim)
        biases = weights.take(f"{name}.weights_in.bias", 2 * narrower).reshape(2, -1)
        gate, up = (Linear(fused[part].T, biases[part]) for part in range(2))
        return MLP(up, weights.linear(f"{name}.weights_out", (narrower,), (dim,)), "silu", gate)

    def scaled(last: Linear, name: str) -> Linear:
        gain = weights.take(f"{name}.lambda1", dim)
        return jax.tree.map(lambda leaf: leaf * gain.reshape(*[1] * (leaf.ndim - 1), dim), last)

    def block(name: str) -> Transformer:
        attention, feed = _vit.attention(config, weights, name), mlp(f"{name}.mlp")
        attention = attention.replace(out=scaled(attention.out, f"{name}.layer_scale1"))
        feed = feed.replace(down=scaled(feed.down, f"{name}.layer_scale2"))
        return Transformer(
            Residual(weights.norm(f"{name}.norm1", dim, eps), attention),
            Residual(weights.norm(f"{name}.norm2", dim, eps), feed),
        )

    if len(set(config.pair("image_size", 224))) > 1 or len(set(config.pair("patch_size", 14))) > 1:
        raise config.refusal("image_size", "both it and patch_size must be square")
    embed = _vit.patches(config, weights, patch=14).replace(image_size=None, interpolate=True)
    blocks = [block(f"encoder.layer.{i}") for i in range(config.size("num_hidden_layers", 12))]
    return TokenModel(embed, Transformer(*blocks, weights.norm("layernorm", dim, eps)))


def _classifier(config: Config, weights: Weights, model: TokenModel) -> TokenModel:
    """Score the class token beside the patches' mean, which is a mix of it and all tokens' mean.

    That mix depends on the number of patches, so the picture's size is fixed from here on.
    """
    size, (height, width, _, dim) = (
        prepared_size(weights.source),
        model.embed.projection.weight.shape,
    )
    count = max(1, (size[0] // height) * (size[1] // width))
    scores = weights.scores("classifier", 2 * dim)
    of_class, of_patches = scores.weight[:dim], scores.weight[dim:]
    head = Sum(
        Transformer(Pool("first"), Linear(of_class - of_patches / count, scores.bias)),
        Transformer(Pool("mean"), Linear(of_patches * (1 + 1 / count))),
    )
    return model.replace(embed=model.embed.replace(image_size=size), head=head)


DINOV2 = _vit.VIT._replace(
    build=_build,
    classifier=_classifier,
    skipped=r"embeddings\.mask_token|classifier\..*",
    architectures={"Dinov2Model": None},
    pool="first",
)
