"""The global constants that a layer declares, and how the bounds read them."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any, TypeVar

import jax
import numpy as np

from measureformer._base import true_float64
from measureformer.bounds._arrays import Array, ambient
from measureformer.bounds._numbers import as_array, read_number
from measureformer.core import Layer, walk

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class Constants:
    """A layer's promise, for all measures μ and ν and all queries x and x'.

        |Γ(μ, x) - Γ(ν, x')| ≤ queries · |x - x'| + context · W1(μ, ν).

    Return it from a method `global_constants(self)`, written with `jax.numpy`, and the bounds
    compose the layer with any other. They take the promise on trust: `probes.global_constants`
    tests it. A subclass may compute anything, so it must declare its constants again.

    If the layer reads positions, the promise is for moves that keep them, and so are the bounds. A
    certificate with `metric="w1"` then gives none.

    Attributes:
        queries: The constant in the query. At 0 the output is a point mass, as a classifier's is.
        context: The constant in the context.
        both: The most by which self-attention multiplies the cost of any coupling, if that is
            known to be less than the sum of the other two.
        offset: A bound on |Γ(δ₀, 0)|. Only softmax attention needs it, if it comes later in the
            model with no `Norm` between.

    Examples:
        >>> from measureformer import bounds
        >>> class Repel(Layer):
        ...     strength: float
        ...
        ...     def at(self, mu, x, positions=None):
        ...         return x + self.strength * jnp.tanh(x - mu.expect(lambda y: y)[None])
        ...
        ...     def global_constants(self):
        ...         return bounds.Constants(1 + abs(self.strength), abs(self.strength))
        >>> round(math.exp(bounds.log_lipschitz(Repel(0.25), radius=math.inf)), 6)
        1.5
    """

    queries: Any
    context: Any
    both: Any = None
    offset: Any = math.inf


@dataclasses.dataclass(frozen=True, kw_only=True)
class EntryConstants(Constants):
    """Constants for each of the output's entries too, which can be √`entries` times smaller.

    An entry moves by at most entry_queries · maxᵢ |xᵢ - x'ᵢ| + entry_context · W1(μ, ν).
    """

    entries: int
    entry_queries: float
    entry_context: float


@dataclasses.dataclass(frozen=True)
class Declared:
    """A layer's checked constants. A `masked` layer's hold for moves that keep positions."""

    constants: Constants
    name: str
    masked: bool

    @property
    def mask_name(self) -> str:
        """The layer's name in a refusal."""
        return f"causal {self.name}"


def declares(layer: Any) -> bool:
    """Whether a layer's own class declares constants, and `at` is all that it computes."""
    kind = type(layer)
    return "global_constants" in vars(kind) and kind.__call__ is Layer.__call__


def any_declares(model: Layer) -> bool:
    """Whether some layer of a model is known by its global constants alone."""
    return any(map(declares, walk.leaves(model)))


def read_declared(layer: Any, xp: ModuleType) -> Declared:
    """Ask a layer for its constants: on the host, in float64."""
    name = type(layer).__name__
    if xp is np:
        with in_float64():
            given = widened(layer).global_constants()
    else:
        given = layer.global_constants()
    if not isinstance(given, Constants):
        raise TypeError(
            f"{name}.global_constants must return bounds.Constants(queries, context), but "
            f"returned a {type(given).__name__}."
        )

    def read(field: str, value: Any) -> Array:
        return xp.asarray(read_number(value, f"{name}'s constant `{field}`", infinite=True), float)

    checked = {field: read(field, getattr(given, field)) for field in ("queries", "context")}
    both = checked["queries"] + checked["context"] if given.both is None else given.both
    checked |= {"both": read("both", both), "offset": read("offset", given.offset)}
    return Declared(dataclasses.replace(given, **checked), name, walk.reads_positions(layer))


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """Run JAX code on concrete arrays now and in float64, even if a caller is being traced."""
    with true_float64(), jax.ensure_compile_time_eval():
        yield


def widened(model: T) -> T:
    """Return a model with finite float64 weights. Call it under `in_float64`."""
    for leaf in jax.tree.leaves(model):
        as_array(leaf, "the model's weights")
    return jax.tree.map(ambient, model)
