"""Llama and SmolLM2."""

from measureformer.core import TokenModel
from measureformer.io._pretrained import _decoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family, trained_length
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    config.assume(vocab_size=32000, intermediate_size=11008)
    biased = "q k v o " * config.flag("attention_bias", False)
    biased += "up gate down" * config.flag("mlp_bias", False)
    return _decoder.build(config, weights, biased=biased)


LLAMA = Family(
    _build,
    _decoder.classifier,
    trained_length(2048),
    _decoder.SKIPPED,
    {"LlamaForCausalLM": "lm_head", "LLaMAForCausalLM": "lm_head", "LlamaModel": None},
)
