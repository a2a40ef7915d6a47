"""Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and windows in some blocks."""

from collections.abc import Callable

from measureformer.core import TokenModel
from measureformer.io._pretrained import _decoder
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family, trained_length
from measureformer.io._pretrained._weights import Weights

DEFAULTS = {"vocab_size": 151936, "intermediate_size": 22016, "num_key_value_heads": 32}


def _build(config: Config, weights: Weights) -> TokenModel:
    config.assume(**DEFAULTS)
    return _decoder.build(config, weights, biased="q k v", window=windows(config))


def windows(config: Config) -> Callable[[int], int | None]:
    """Read the window of each block."""
    config.assume(sliding_window=4096)
    is_stated, first = config.get("sliding_window") is not None, config.get("max_window_layers", 28)
    slides = config.flag("use_sliding_window", False) and is_stated
    size = config.size("sliding_window") if slides else None
    kinds = config.get("layer_types")
    if kinds is None:
        if type(first) is not int:
            raise config.refusal("max_window_layers", "it must be an integer")
        return lambda index: size if index >= first else None
    known = ["full_attention", *["sliding_attention"] * slides]
    is_whole = isinstance(kinds, list) and len(kinds) == config.size("num_hidden_layers", 32)
    if not is_whole or any(kind not in known for kind in kinds):
        raise config.refusal("layer_types", f"it must name {' or '.join(known)} for each block")
    return lambda index: size if kinds[index] == "sliding_attention" else None


QWEN2 = Family(
    _build,
    _decoder.classifier,
    trained_length(32768),
    _decoder.SKIPPED,
    {"Qwen2ForCausalLM": "lm_head", "Qwen2Model": None},
)
