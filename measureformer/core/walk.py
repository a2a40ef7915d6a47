"""The one way to look inside a model: list its layers, run over them, split it, replace a part.

Other packages never test for a kind of composite. They call these functions, which follow each
composite's own `_wire`.
"""

from typing import Any, NamedTuple, TypeGuard

import jax

from measureformer.core._attention import Attention
from measureformer.core._compose import Composite, Rows, S, Step, Transformer
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure


def _is_wired(layer: Any) -> TypeGuard[Composite]:
    """Whether `_wire` says what a layer computes. A subclass with its own `at` may do anything."""
    kind = type(layer)
    return issubclass(kind, Composite) and (kind.at, kind.__call__) == (
        Composite.at,
        Layer.__call__,
    )


def leaves(model: Layer) -> list[Layer]:
    """List the layers that are not composites, in order."""
    return (
        [leaf for layer in model.layers for leaf in leaves(layer)] if _is_wired(model) else [model]
    )


def readers(model: Layer) -> list[Layer]:
    """List the leaves that read the context."""
    return [layer for layer in leaves(model) if layer._reads_context]


def attentions(model: Layer) -> list[Attention]:
    """List every `Attention`, also those that a user's own layer holds."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: isinstance(part, Attention))
    return [part for part in parts if isinstance(part, Attention)]


def reads_positions(model: Layer) -> bool:
    """Whether some attention has a mask or a position encoding, or some pool goes by position."""
    parts = jax.tree.leaves(model, is_leaf=lambda part: hasattr(part, "_reads_positions"))
    return any(getattr(part, "_reads_positions", False) for part in parts)


def fold(model: Layer, step: Step[S], context: S, queries: S) -> S:
    """Run the model with `step` in the place of each leaf. For self-attention, pass one twice."""
    if not _is_wired(model):
        return step(model, context, queries)
    return model._wire(lambda layer, *signals: fold(layer, step, *signals), context, queries)


class _Anything:
    """A `Signal` that carries nothing."""

    def add(self, other: "_Anything") -> "_Anything":
        return _Anything()


def reads(model: Layer) -> list[Layer]:
    """List the leaves that read the context, once for each time that self-attention runs them."""
    run = []

    def step(layer: Layer, context: _Anything, queries: _Anything) -> _Anything:
        run.append(layer)
        return _Anything()

    tokens = _Anything()
    fold(model, step, tokens, tokens)
    return [layer for layer in run if layer._reads_context]


def blocks(model: Any) -> tuple[Layer, ...]:
    """List the maps of measures that a `Transformer` applies in turn. Any other is one block."""
    return model.layers if _is_wired(model) and isinstance(model, Transformer) else (model,)


def links(model: Layer) -> tuple[Layer, ...]:
    """List the layers that the queries pass in turn. Any other model is a chain of one."""
    return model.layers if _is_wired(model) and model._is_chain else (model,)


def reading_links(model: Layer) -> list[int]:
    """List the indices of the links that read the context."""
    return [index for index, link in enumerate(links(model)) if link._reads_context]


def prefix(model: Layer, count: int) -> Layer:
    """Return the model as far as its first `count` links."""
    return model if count >= len(links(model)) else model.replace(layers=links(model)[:count])


class Split(NamedTuple):
    """An attention, and the context and the queries as they reach it."""

    attention: Attention
    context: Measure
    queries: Measure


def split(model: Layer, mu: Measure, queries: Measure | None = None) -> Split | None:
    """Run the model up to its first leaf that reads the context, if that is an `Attention`."""
    first = next(iter(readers(model)), None)
    if not isinstance(first, Attention):
        return None
    return Split(first, *_reaching_first_reader(model, mu, queries))


@jax.jit
def _reaching_first_reader(
    model: Layer, mu: Measure, queries: Measure | None
) -> tuple[Measure, Measure]:
    reached = []

    def step(layer: Layer, context: Rows, queries: Rows) -> Rows:
        if layer._reads_context:
            reached.append((context.measure, queries.measure))
        return Rows.through(layer, context, queries)

    context = Rows.of(mu)
    # The compiler drops all that comes after the first reader.
    fold(model, step, context, context if queries is None else Rows.of(queries))
    return reached[0]


def replace(model: Layer, old: Layer, new: Layer) -> Layer:
    """Return the model with `new` wherever it holds the object `old`."""
    if not _is_wired(model):
        return new if model is old else model
    return model.replace(layers=tuple(replace(layer, old, new) for layer in model.layers))


def holding_context(model: Layer) -> Layer:
    """Return the model with every leaf handed the context as given, which no layer then moves."""
    return (
        model._holding_context(*map(holding_context, model.layers)) if _is_wired(model) else model
    )
