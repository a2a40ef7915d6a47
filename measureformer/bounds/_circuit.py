"""Running a model on what is known about its tokens, in place of the tokens.

Each bound is a `Stream`: a description of the tokens at one point of the model, with a rule for
each kind of layer. `Circuit` wires those rules together as the model wires its layers, so every
bound reads every composition.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, Protocol, Self, TypeVar

from measureformer.bounds import _parts
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered
from measureformer.core import (
    MLP,
    Attention,
    Cross,
    Layer,
    Linear,
    Norm,
    Residual,
    Sum,
    TokenModel,
    Transformer,
)

# Types are matched exactly, since a subclass may compute anything.
_COMPOSITES = (Transformer, Residual, Cross, Sum)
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
        self._parts = {layer: _READERS[type(layer)](layer) for layer in _leaves(model)}
        parts = [self._parts[layer] for layer in _leaves(model)]
        self.attention = [part for part in parts if isinstance(part, Heads)]

    def run(self, context: S, queries: S | None = None) -> S:
        """Describe the model's output. Without `queries`, the context attends to itself."""
        return self._run(self._model, context, context if queries is None else queries)

    def _run(self, layer: Any, context: S, queries: S) -> S:
        if isinstance(layer, Transformer):
            return self._chain(layer.layers, context, queries)
        if isinstance(layer, Residual):
            return queries.add(self._chain(layer.layers, context, queries))
        if isinstance(layer, Sum):
            outputs = (self._run(term, context, queries) for term in layer.layers)
            return functools.reduce(lambda total, output: total.add(output), outputs)
        if isinstance(layer, Cross):
            for step in layer.layers:
                queries = self._run(step, context, queries)
            return queries
        part = self._parts[layer]
        if isinstance(part, Heads):
            return queries.attend(part, context)
        return queries.transform(part) if isinstance(part, Map) else queries.normalise(part)

    def _chain(self, layers: tuple[Layer, ...], context: S, queries: S) -> S:
        for index, layer in enumerate(layers):
            moved = self._run(layer, context, queries)
            if queries is context:
                context = moved
            elif any(later._reads_context for later in layers[index + 1 :]):
                context = self._run(layer, context, context)
            queries = moved
        return queries


def _leaves(layer: Any) -> Iterator[Layer]:
    if type(layer) in _READERS:
        yield layer
    elif type(layer) is Sum and not layer.layers:
        raise ValueError("Sum needs one or more layers, but has none.")
    elif type(layer) in _COMPOSITES:
        for child in layer.layers:
            yield from _leaves(child)
    elif isinstance(layer, TokenModel):
        raise TypeError("A TokenModel maps ids, not measures. Pass model.body, or a block of it.")
    elif callable(layer):
        name = getattr(layer, "__name__", type(layer).__name__)
        raise NotCovered(
            f"No result covers {name}: bounds read only Attention, Linear, MLP, Norm and their "
            "compositions. Measure it with probes.lipschitz instead."
        )
    else:
        raise TypeError(f"The model must be a Layer, but got {type(layer).__name__}.")
