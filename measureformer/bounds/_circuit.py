"""Running a model on what is known about its tokens, in place of the tokens.

Each bound is a `Stream`: a description of the tokens at one point of the model, with a rule for
each kind of layer. `Circuit` folds those rules over the model, so every bound reads every
composition.
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, Protocol, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete
from measureformer.bounds import _parts
from measureformer.bounds._arrays import Array, ambient, differentiable_once, least
from measureformer.bounds._declared import Declared, declares, read_declared
from measureformer.bounds._parts import Heads, Map, Normaliser, NotCovered, Pooling
from measureformer.core import MLP, Attention, Layer, Linear, Measure, Norm, Pool, TokenModel, walk

Part = Declared | Heads | Map | Normaliser | Pooling

# Types are matched exactly, since a subclass may compute anything.
_READERS: dict[type, Callable[[Any, ModuleType], Part]] = {
    Attention: _parts.read_attention,
    Linear: _parts.read_linear,
    MLP: _parts.read_mlp,
    Norm: _parts.read_norm,
    Pool: lambda layer, _: Pooling(layer),
}


class Stream(Protocol):
    """What one bound knows about the tokens at one point of a model.

    A bound that can use a layer's declared constants also has `follow(layer, context)`.
    """

    def attend(self, layer: Heads, context: Self) -> Self:
        """Describe attention's output, with these tokens as the queries."""

    def pool(self, layer: Pooling, context: Self) -> Self:
        """Describe the output of a `Pool`, with these tokens as the queries."""

    def transform(self, layer: Map) -> Self:
        """Describe the output of a `Linear` or an `MLP`."""

    def normalise(self, layer: Normaliser) -> Self:
        """Describe the output of a `Norm`."""

    def add(self, other: Self) -> Self:
        """Describe the sum of two functions of the same tokens."""


S = TypeVar("S", bound=Stream)


class Circuit:
    """A model whose layers have all been read, and so are all covered."""

    def __init__(self, model: Layer, xp: ModuleType = np) -> None:
        self._model, self.xp = model, xp
        layers = walk.leaves(model)
        self._parts = {id(layer): read(layer, xp) for layer in layers}
        parts = [self._parts[id(layer)] for layer in layers]
        self.readers = [part for part in parts if isinstance(part, Heads | Pooling)]
        self.declared = [part for part in parts if isinstance(part, Declared)]

    def run(self, context: S, queries: S | None = None) -> S:
        """Describe the model's output. Without `queries`, the context attends to itself."""
        return walk.fold(self._model, self._step, context, context if queries is None else queries)

    def _step(self, layer: Layer, context: S, queries: S) -> S:
        part = self._parts[id(layer)]
        if isinstance(part, Declared):
            if not hasattr(queries, "follow"):
                raise NotCovered(
                    f"This bound does not cover {part.name}, of which only global constants are "
                    "known. log_lipschitz, output_distance and certified_margin do."
                )
            return queries.follow(part, context)
        if isinstance(part, Heads):
            return queries.attend(part, context)
        if isinstance(part, Pooling):
            return queries.pool(part, context)
        return queries.transform(part) if isinstance(part, Map) else queries.normalise(part)


def evaluate(bound: Callable[..., Array], model: Layer, *data: Any, **options: Any) -> Array:
    """Return `bound(circuit, *data, **options)`: on the host, or in JAX if anything is traced.

    `data` holds measures, numbers from `read_number` and None, and `options` is static. A trace
    cannot raise, so there a bad value gives inf. An infinite result has the derivative 0.
    """
    if is_concrete(model, data):
        return bound(Circuit(model), *data, **options)
    for layer in walk.leaves(model):
        _reader(layer)
    return _traced(bound, tuple(options.items()), *jax.tree.map(ambient, (model, *data)))


@functools.partial(jax.jit, static_argnums=(0, 1))
def _traced(bound: Callable[..., Array], options: Any, *arguments: Any) -> jax.Array:
    def checked(model: Layer, *data: Any) -> jax.Array:
        with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
            result = bound(Circuit(model, jnp), *data, **dict(options))
        return jnp.where(are_valid(model, *data), jnp.asarray(result, float), jnp.inf)

    return differentiable_once(least([checked], *arguments))


def are_valid(model: Layer, *data: Any) -> jax.Array:
    """Whether traced arguments would have passed the checks on the host."""
    valid = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(model)]
    return jnp.stack([*valid, *(_is_valid(item) for item in data if item is not None)]).all()


def _is_valid(item: Measure | jax.Array) -> jax.Array:
    if not isinstance(item, Measure):
        return ~jnp.isnan(item).any()
    real = item.log_weights != -jnp.inf
    finite = jnp.isfinite(item.log_weights) & jnp.isfinite(item.points).all(axis=1)
    return real.any() & (finite | ~real).all()


def read(layer: Any, xp: ModuleType = np) -> Part:
    """Return what the bounds need to know of one layer, or raise if none covers it."""
    return _reader(layer)(layer, xp)


def _reader(layer: Any) -> Callable[[Any, ModuleType], Part]:
    if type(layer) in _READERS:
        return _READERS[type(layer)]
    if declares(layer):
        return read_declared
    if isinstance(layer, TokenModel):
        raise TypeError("A TokenModel maps ids, not measures. Pass model.body, or a block of it.")
    if not callable(layer):
        raise TypeError(f"The model must be a Layer, but got {type(layer).__name__}.")
    name = getattr(layer, "__name__", type(layer).__name__)
    raise NotCovered(
        f"No result covers {name}: bounds read only Attention, Linear, MLP, Norm, Pool, layers "
        "whose own class defines global_constants, and their compositions. Measure it with "
        "probes.lipschitz instead."
    )
