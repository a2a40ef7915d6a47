"""Which read-out a checkpoint has of its own, and what a model without it leaves out."""

import contextlib
import re
import warnings
from collections.abc import Iterator
from typing import Literal

import jax
import numpy as np

from measureformer.core import Layer, Linear, Measure, PatchEmbedding, Pool, TokenModel, Transformer
from measureformer.io._pretrained import _sentences
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._family import Family
from measureformer.io._pretrained._weights import Weights

Output = Literal["classes", "scores", "embedding", "next token", "hidden states"]
"""What a model returns. Of classes one is predicted, while scores are read each by itself."""

_CLASSIFIER = re.compile(r".*For(Sequence|Image)Classification")
_CLASSIFIERS_TENSORS = ("classifier.weight", "classifier.out_proj.weight", "score.weight")


def with_read_out(
    family: Family, config: Config, weights: Weights, model: TokenModel
) -> tuple[TokenModel, Output]:
    """Give a model the checkpoint's own read-out, if it has one. Raise if that is unsupported."""
    source, declared = weights.source, config.architecture()
    try:
        steps = _sentences.modules(source)
    except OSError as error:  # so that a model's main files work offline
        warnings.warn(f"Going on without any read-out in modules.json. {error}", stacklevel=4)
        steps = []
    if steps:
        head = _sentences.read_out(source, steps, _width(model), weights.dtype)
        return model.replace(head=head), "embedding"
    if _CLASSIFIER.fullmatch(declared):
        model = _labelled(family.classifier(config, weights, model), config)
        exclusive = config.get("problem_type") in (None, "single_label_classification")
        return model, "classes" if exclusive and len(model.labels or ()) > 1 else "scores"
    if not declared and (_holds_classifier(weights) or _scores_classes(model)):
        raise config.refusal("architectures", "only that can say how its classifier is read")
    if declared and declared not in family.architectures:
        raise ValueError(
            f"{source.name} is a {declared:.80}, but only the heads that classify a whole text or "
            "picture, embed it or predict the next token are supported."
        )
    if family.pool:
        return model.replace(head=Transformer(Pool(family.pool))), "embedding"
    return model, plain_output(model)


def plain_output(model: TokenModel) -> Output:
    """Say what a model returns as its family builds it."""
    if model.head is None:
        return "hidden states"
    return "scores" if _scores_classes(model) else "next token"


def _labelled(model: TokenModel, config: Config) -> TokenModel:
    """Name a classifier's logits. As in transformers, one without a name is LABEL_i."""
    assert isinstance(model.head, Layer)
    token = Measure(np.zeros((1, _width(model))), positions=[0])
    count = jax.eval_shape(model.head, token).points.shape[1]
    names = config.get("id2label", {})
    if not isinstance(names, dict) or len(names) not in (0, count):
        raise config.refusal("id2label", f"the classifier has {count} outputs")
    return model.replace(labels=tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count)))


def left_out(family: Family, config: Config, weights: Weights, model: TokenModel) -> Iterator[str]:
    """Say which trained head a model lacks, as its family builds it."""
    name, heads = weights.source.name, family.architectures
    declared = config.architecture() or next(iter(heads))
    output = {
        "hidden states": "hidden states",
        "scores": "the scores of its classifier",
        "next token": "the scores of its language head",
    }[plain_output(model)]
    remedy = " Pass head=True to include it."
    if declared not in heads:
        notice = f"{name} is a {declared}, whose head is left out: the model returns {output}."
        yield notice + remedy * bool(_CLASSIFIER.fullmatch(declared))
    elif _holds_classifier(weights):
        yield f"{name} holds a classifier, which is left out: the model returns {output}."
    elif heads[declared] and model.head is None:
        yield (
            f"The weights of {name} lack {heads[declared]}.weight, which a {declared} has, "
            "so the model returns hidden states, not scores."
        )
    with contextlib.suppress(OSError, ValueError):  # The model does without this file.
        if any(step.kind == "Dense" for step in _sentences.modules(weights.source)):
            yield f"{name} pools its tokens into a trained Dense head, which is left out.{remedy}"


def _width(model: TokenModel) -> int:
    embed = model.embed
    return (embed.class_token if isinstance(embed, PatchEmbedding) else embed.tokens).shape[-1]


def _scores_classes(model: TokenModel) -> bool:
    return isinstance(model.embed, PatchEmbedding) and isinstance(model.head, Linear)


def _holds_classifier(weights: Weights) -> bool:
    return any(name in weights for name in _CLASSIFIERS_TENSORS)
