"""The read-out of a sentence-transformers model, which modules.json lists."""

import contextlib
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from measureformer.core import MLP, Layer, Linear, Norm, Pool, Transformer
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._source import Source, read_json
from measureformer.io._pretrained._weights import Weights, is_inside

_POOLS = {"cls": "first", "mean": "mean", "lasttoken": "last"}
_OLDER_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_ACTIVATIONS = {
    "torch.nn.modules.linear.Identity": None,
    "torch.nn.modules.activation.Tanh": "tanh",
    "torch.nn.modules.activation.ReLU": "relu",
    "torch.nn.modules.activation.GELU": "gelu",
}
# Settings by which `encode` changes the text before the model sees it, or the vector after.
_AROUND = {
    "sentence_bert_config.json": ["do_lower_case"],
    "config_sentence_transformers.json": ["default_prompt_name", "truncate_dim"],
}


class Module(NamedTuple):
    """One step after the transformer: its class, and the folder of its files."""

    kind: str
    folder: str


def modules(source: Source) -> list[Module]:
    """List the steps after the transformer. Most models have none."""
    path = source.find("modules.json")
    found = []
    for entry in [] if path is None else read_json(path, list):
        if not (isinstance(entry, dict) and is_inside(entry.get("path"))):
            raise ValueError(f"{path} must list modules, each with a path in that folder.")
        package, _, kind = str(entry.get("type")).rpartition(".")
        is_own = package.partition(".")[0] == "sentence_transformers"
        found.append(Module(kind if is_own else f"{package}.{kind}", entry["path"]))
    return found[1:] if found[:1] == [Module("Transformer", "")] else found


def length(source: Source) -> int | None:
    """Return the number of tokens after which sentence-transformers cuts a text, if it is known."""
    stated = {
        "sentence_bert_config.json": "max_seq_length",
        "tokenizer_config.json": "model_max_length",
    }
    with contextlib.suppress(OSError, ValueError):  # The tokens do not depend on it.
        for file, name in stated.items() if modules(source) else ():
            if (path := source.find(file)) and type(limit := read_json(path).get(name)) is int:
                return limit
    return None


def read_out(source: Source, steps: list[Module], dim: int, dtype: np.dtype) -> Transformer:
    """Build the steps, which pool the tokens and then map that one vector."""
    kinds = [step.kind for step in steps]
    if kinds[0] != "Pooling" or set(kinds[1:]) - {"Dense", "Normalize"}:
        raise ValueError(
            f"modules.json lists {', '.join(kinds):.200}, but only Pooling and then any Dense and "
            "Normalize are supported."
        )
    layers: list[Layer] = [_pool(_config(source, steps[0]))]
    for step in steps[1:]:
        if step.kind == "Normalize":
            file = f"{step.folder}/config.json"  # which older models lack
            _require_on_sentence(Config(source.overrides(file) or {}, file))
            layers.append(Norm(jnp.full(dim, dim**-0.5, dtype), eps=0.0, rms=True))
        else:
            dense, dim = _dense(source, step, dim, dtype)
            layers.append(dense)
    return Transformer(*layers)


def differences(source: Source) -> list[str]:
    """Name each setting that sentence-transformers would apply around the model."""
    return [
        f"{file} sets {name}, which sentence-transformers applies and this model does not. "
        "Apply it to the text or the output yourself."
        for file, names in _AROUND.items()
        for name in filter((source.overrides(file) or {}).get, names)
    ]


def _config(source: Source, step: Module) -> Config:
    file = f"{step.folder}/config.json"
    return Config(read_json(source.require(file)), file)


def _require_on_sentence(config: Config) -> None:
    for name in "module_input_name", "module_output_name":
        config.require(name, "sentence_embedding")


def _pool(config: Config) -> Pool:
    older = [mode for name, mode in _OLDER_SWITCHES.items() if config.flag(name, False)]
    stated = config.get("pooling_mode", older or "mean")
    for mode, kind in _POOLS.items():
        if stated in (mode, [mode]):
            return Pool(kind)
    raise ValueError(
        f"The model pools by {stated!r:.80}, but only one of {', '.join(_POOLS)} is supported."
    )


def _dense(source: Source, step: Module, dim: int, dtype: np.dtype) -> tuple[Layer, int]:
    config = _config(source, step)
    config.require("use_residual", False)
    _require_on_sentence(config)
    width = config.size("out_features")
    activation = config.choice(
        "activation_function", _ACTIVATIONS, "torch.nn.modules.activation.Tanh"
    )
    with Weights(source, [source.require(f"{step.folder}/model.safetensors")], dtype) as weights:
        linear = weights.linear("linear", (dim,), (width,), bias=config.flag("bias", True))
        weights.refuse_unread("")
    if activation is None:
        return linear, width
    return MLP(linear, Linear(jnp.eye(width, dtype=dtype)), activation), width
