"""From a name or a folder to a model."""

import contextlib
import os
import warnings
from typing import Any, Literal, NamedTuple

from measureformer.core import TokenModel
from measureformer.io._dtypes import float_type
from measureformer.io._pretrained import _heads, _sentences
from measureformer.io._pretrained._bert import BERT
from measureformer.io._pretrained._chat import end_ids
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._dinov2 import DINOV2
from measureformer.io._pretrained._distilbert import DISTILBERT
from measureformer.io._pretrained._gpt2 import GPT2
from measureformer.io._pretrained._llama import LLAMA
from measureformer.io._pretrained._mistral import MISTRAL
from measureformer.io._pretrained._mpnet import MPNET
from measureformer.io._pretrained._neox import NEOX
from measureformer.io._pretrained._qwen2 import QWEN2
from measureformer.io._pretrained._qwen3 import QWEN3
from measureformer.io._pretrained._roberta import ROBERTA
from measureformer.io._pretrained._source import Source, read_json
from measureformer.io._pretrained._vit import VIT
from measureformer.io._pretrained._weights import Weights, weight_files

_FAMILIES = {
    "bert": BERT,
    "dinov2": DINOV2,
    "distilbert": DISTILBERT,
    "gpt2": GPT2,
    "gpt_neox": NEOX,
    "llama": LLAMA,
    "mistral": MISTRAL,
    "mpnet": MPNET,
    "qwen2": QWEN2,
    "qwen3": QWEN3,
    "roberta": ROBERTA,
    "vit": VIT,
    "xlm-roberta": ROBERTA,
}


class Pretrained(NamedTuple):
    """A model, and what it returns."""

    model: TokenModel
    output: _heads.Output


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    dtype: Any = None,
    head: bool = False,
    revision: str | None = None,
) -> TokenModel:
    """Load a model from Hugging Face files.

    The families are BERT (and MiniLM), DistilBERT, RoBERTa, XLM-R and MPNet; GPT-2, GPT-NeoX,
    Llama, Mistral, Qwen2 and Qwen3; and ViT and DINOv2. The result is made of this library's
    layers: `model.embed(ids)` is a `Measure`, `model.body[i]` is block i, and a final norm comes
    last. No pickle is read and no code is run.

    Args:
        name_or_folder: A folder with `config.json` and safetensors weights, in one file or in
            shards; or a hub name such as `"distilbert/distilgpt2"`, which needs the `hub` extra.
        dtype: The weights' type. By default it is JAX's default float, whatever is on disk.
        head: Add the checkpoint's own read-out: its classifier, whose logits `model.labels` names,
            or its sentence pooling and normalisation. The answer is then in row 0, and
            `Transformer(model.body, model.head)` is the layer that probes and bounds take. A
            language model keeps its language head.
        revision: A branch, a tag or a commit on the hub; the main branch by default.

    Returns:
        The model. Without `head`, a language model scores the next token, ViT scores its classes
        in row 0, and the others return hidden states. A warning names any trained head or adapter
        that the files hold and the model is without.

    Raises:
        ValueError: Names an architecture, a head, a tensor or an option that is not supported.
        OSError: A file is missing or could not be downloaded.
    """
    source = Source(name_or_folder, revision)
    model, output = _load(source, dtype, "required" if head else "none")
    if head and output == "hidden states":
        raise ValueError(
            f"{source.name} has no classifier, sentence pooling or language head of its own. Load "
            "it without head=True, and pool its hidden states with mf.Pool."
        )
    return model


def whole_model(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> Pretrained:
    """Load a model with its read-out, or else without one and with a warning that says why."""
    return _load(Source(name_or_folder, revision), None, "if supported")


def context_length(name_or_folder: str | os.PathLike[str], revision: str | None = None) -> int:
    """Return the number of positions that a text model was trained with."""
    config = _config(Source(name_or_folder, revision))
    return config.choice("model_type", _FAMILIES).length(config)


def _load(
    source: Source, dtype: Any, head: Literal["none", "if supported", "required"]
) -> Pretrained:
    dtype, config = float_type(dtype), _config(source)
    family = config.choice("model_type", _FAMILIES)
    config.require("quantization_config", None)
    with Weights(source, weight_files(source, config), dtype) as weights:
        model = family.build(config, weights)
        config.refuse_unread()
        weights.refuse_unread(family.skipped)
        output, notices = _heads.plain_output(model), list[str]()
        if head != "none":
            try:
                model, output = _heads.with_read_out(family, config, weights, model)
            except (ValueError, OSError) as refusal:
                if head == "required":
                    raise
                notices.append(f"{refusal} Going on without that head.")
        if head == "none" or (output == "hidden states" and not notices):
            notices += _heads.left_out(family, config, weights, model)
    if output == "next token":
        model = model.replace(end_ids=end_ids(source, config))
    if output == "embedding":
        notices += _sentences.differences(source)
    # transformers too goes on without an adapter when it cannot ask for one.
    with contextlib.suppress(OSError):
        if source.find("adapter_config.json"):
            notices.append(
                f"{source.name} holds an adapter (adapter_config.json), which is left out. "
                "To include it, save the model after peft's merge_and_unload."
            )
    for notice in notices:
        warnings.warn(notice, stacklevel=3)
    return Pretrained(model, output)


def _config(source: Source) -> Config:
    config = Config(read_json(source.require("config.json")))
    config.require("configuration_files", None)  # These would take the place of config.json.
    return config
