"""Qwen3: Qwen2, with an RMS norm on each head's queries and keys in the place of the biases."""

from measureformer.core import TokenModel
from measureformer.io._pretrained import _decoder, _qwen2
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    config.assume(**_qwen2.DEFAULTS, head_dim=128)
    biased, window = "q k v o" * config.flag("attention_bias", False), _qwen2.windows(config)
    return _decoder.build(config, weights, biased=biased, window=window, normed_heads=True)


QWEN3 = _qwen2.QWEN2._replace(
    build=_build, architectures={"Qwen3ForCausalLM": "lm_head", "Qwen3Model": None}
)
