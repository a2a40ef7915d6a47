"""Running a model on what is known about its tokens, in place of the tokens.

Each bound is a `Stream`: a description of the tokens at one point of the model, with a rule for
each kind of layer. `Circuit` folds those rules over the model, so every bound reads every
composition.
"""

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

from measureformer.bounds import _parts
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered
from measureformer.core import MLP, Attention, Layer, Linear, Norm, TokenModel, walk

# Types are matched exactly, since a subclass may compute anything.
_READERS: dict[type, Callable[[Any], Heads | Map | Normaliser]] = {
    Attention: _parts.read_attention,
    Linear: _parts.read_linear,
    MLP: _parts.read_mlp,
    Norm: _parts.read_norm,
}


class Stream(Protocol):
    """What one bound knows about the tokens at one point of a model."""

    def attend(self, layer: Heads, context: Self) -> Self:
        """Describe attention's output, with these tokens as the queries."""

    def transform(self, layer: Map) -> Self:
        """Describe the output of a `Linear` or an `MLP`."""

    def normalise(self, layer: Normaliser) -> Self:
        """Describe the output of a `Norm`."""

    def add(self, other: Self) -> Self:
        """Describe the sum of two functions of the same tokens."""


S = TypeVar("S", bound=Stream)


class Circuit:
    """A model whose layers have all been read, and so are all covered."""

    def __init__(self, model: Layer) -> None:
        self._model = model
        layers = walk.leaves(model)
        self._parts = {id(layer): read(layer) for layer in layers}
        parts = [self._parts[id(layer)] for layer in layers]
        self.attention = [part for part in parts if isinstance(part, Heads)]

    def run(self, context: S, queries: S | None = None) -> S:
        """Describe the model's output. Without `queries`, the context attends to itself."""
        return walk.fold(self._model, self._step, context, context if queries is None else queries)

    def _step(self, layer: Layer, context: S, queries: S) -> S:
        part = self._parts[id(layer)]
        if isinstance(part, Heads):
            return queries.attend(part, context)
        return queries.transform(part) if isinstance(part, Map) else queries.normalise(part)


def read(layer: Any) -> Heads | Map | Normaliser:
    """Return what the bounds need to know of one layer, or raise if none covers it."""
    if type(layer) in _READERS:
        return _READERS[type(layer)](layer)
    if isinstance(layer, TokenModel):
        raise TypeError("A TokenModel maps ids, not measures. Pass model.body, or a block of it.")
    if not callable(layer):
        raise TypeError(f"The model must be a Layer, but got {type(layer).__name__}.")
    name = getattr(layer, "__name__", type(layer).__name__)
    raise NotCovered(
        f"No result covers {name}: bounds read only Attention, Linear, MLP, Norm and their "
        "compositions. Measure it with probes.lipschitz instead."
    )
