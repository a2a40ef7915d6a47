"""From a name or a folder to a model."""

import os
from typing import Any

from measureformer.core import TokenModel
from measureformer.io._dtypes import float_type
from measureformer.io._pretrained import _bert, _gpt2, _llama, _vit
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, read_json
from measureformer.io._pretrained._weights import Weights

_FAMILIES = {"bert": _bert, "gpt2": _gpt2, "llama": _llama, "vit": _vit}


def from_pretrained(name_or_folder: str | os.PathLike[str], *, dtype: Any = None) -> TokenModel:
    """Load a BERT (or MiniLM), GPT-2, ViT or Llama model from Hugging Face files.

    The result is made of this library's layers: `model.embed(ids)` is a `Measure`,
    `model.body[i]` is block i, and a final norm comes last. No pickle is read and no code is run.

    Args:
        name_or_folder: A folder with `config.json` and safetensors weights, in one file or in
            shards; or a hub name such as `"distilbert/distilgpt2"`, which needs the `hub` extra.
        dtype: The weights' type. By default it is JAX's default float, whatever is on disk.

    Returns:
        The model. Called on token ids, GPT-2 and Llama score the next token, and BERT returns
        hidden states. Called on an image, ViT scores the classes in row 0.

    Raises:
        ValueError: Names an architecture, a tensor or an option that is not supported.
        OSError: A file is missing or could not be downloaded.
    """
    dtype = float_type(dtype)
    source = Source(name_or_folder)
    config = _config(source)
    family = config.choice("model_type", _FAMILIES)
    config.require("quantization_config", None)
    with Weights(source, dtype) as weights:
        model = family.build(config, weights)
        config.refuse_unread()
        weights.refuse_unread(family.SKIPPED)
    return model


def context_length(name_or_folder: str | os.PathLike[str]) -> int:
    """Return the number of positions that a text model was trained with."""
    config = _config(Source(name_or_folder))
    return config.size("n_positions", config.size("max_position_embeddings", 512))


def _config(source: Source) -> Config:
    return Config(read_json(source.require("config.json")))
