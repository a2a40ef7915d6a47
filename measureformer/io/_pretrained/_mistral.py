"""Mistral: Llama, with one window for every block."""

from measureformer.core import TokenModel
from measureformer.io._pretrained import _decoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family, trained_length
from measureformer.io._pretrained._weights import Weights


def _build(config: Config, weights: Weights) -> TokenModel:
    config.assume(vocab_size=32000, intermediate_size=14336)
    config.assume(num_key_value_heads=8, sliding_window=4096)
    config.require("layer_types", None)  # With these, transformers builds another family.
    window = None if config.get("sliding_window") is None else config.size("sliding_window")
    return _decoder.build(config, weights, window=lambda _: window)


MISTRAL = Family(
    _build,
    _decoder.classifier,
    trained_length(131_072),
    _decoder.SKIPPED,
    {"MistralForCausalLM": "lm_head", "MistralModel": None},
)
