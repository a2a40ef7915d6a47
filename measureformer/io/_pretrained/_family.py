"""What the loader needs to know of one family of models."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from measureformer.core import TokenModel
from measureformer.io._pretrained._config import Config
from measureformer.io._pretrained._weights import Weights


class Family(NamedTuple):
    """One `model_type`.

    Attributes:
        build: Makes the model, with no head but the one that `architectures` names.
        classifier: Gives that model the head that classifies its whole input.
        length: The number of positions that it was trained with.
        skipped: A pattern for the tensors that may be left out.
        architectures: The classes that `build` makes, the usual one first, and the tensor of each
            one's head. A head that served only for pretraining counts as none.
        pool: How it makes one vector of an input where it has no head, if it has a way.
    """

    build: Callable[[Config, Weights], TokenModel]
    classifier: Callable[[Config, Weights, TokenModel], TokenModel]
    length: Callable[[Config], int]
    skipped: str
    architectures: Mapping[str, str | None]
    pool: str | None = None


def trained_length(default: int) -> Callable[[Config], int]:
    """Return the usual `Family.length`."""
    return lambda config: config.size("max_position_embeddings", default)
