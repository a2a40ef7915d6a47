"""From a name or a folder to a model."""

import contextlib
import os
import warnings
from collections.abc import Iterator
from typing import Any

from measureformer.core import PatchEmbedding, TokenModel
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
        hidden states. Called on an image, ViT scores the classes in row 0. A warning names
        any head or adapter that the files declare and the model is without.

    Raises:
        ValueError: Names an architecture, a tensor or an option that is not supported.
        OSError: A file is missing or could not be downloaded.
    """
    dtype = float_type(dtype)
    source = Source(name_or_folder)
    config = _config(source)
    family = config.choice("model_type", _FAMILIES)
    config.require("quantization_config", None)
    with Weights(source, config, dtype) as weights:
        model = family.build(config, weights)
        config.refuse_unread()
        weights.refuse_unread(family.SKIPPED)
    for difference in _differences(source, config, family.ARCHITECTURES, model):
        warnings.warn(difference, stacklevel=2)
    return model


def context_length(name_or_folder: str | os.PathLike[str]) -> int:
    """Return the number of positions that a text model was trained with."""
    config = _config(Source(name_or_folder))
    family = config.get("model_type")
    if family == "gpt2":
        return _gpt2.length(config)
    return config.size("max_position_embeddings", 2048 if family == "llama" else 512)


def _config(source: Source) -> Config:
    config = Config(read_json(source.require("config.json")))
    config.require("configuration_files", None)  # These would take the place of config.json.
    return config


def _differences(
    source: Source, config: Config, heads: dict[str, str | None], model: TokenModel
) -> Iterator[str]:
    """Say how `model` differs from the one that the files declare.

    `heads` gives the head of each architecture that the family builds, the usual one first.
    """
    declared = config.architecture() or next(iter(heads))
    output = "hidden states" if model.head is None else "the scores of its language head"
    if isinstance(model.embed, PatchEmbedding) and model.head is not None:
        output = "the scores of its classifier"
    if declared not in heads:
        yield f"{source.name} is a {declared}, whose head is left out: the model returns {output}."
    elif heads[declared] and model.head is None:
        yield (
            f"The weights of {source.name} lack {heads[declared]}.weight, which a {declared} has, "
            "so the model returns hidden states, not scores."
        )
    # transformers too goes on without an adapter when it cannot ask for one.
    with contextlib.suppress(OSError):
        if source.find("adapter_config.json"):
            yield (
                f"{source.name} holds an adapter (adapter_config.json), which is left out. "
                "To include it, save the model after peft's merge_and_unload."
            )
