"""Layers made of layers.

A composite says once, in `_wire`, how its layers are connected. That one description runs on real
tokens in `at`, and on anything else that `walk.fold` is given, such as a bound on those tokens.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Protocol, Self, TypeVar, overload

import jax
import wadler_lindig as wl

from measureformer._base import as_shapes, require_sizes
from measureformer.core._attention import Attention
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure, moved, require_measure
from measureformer.core._pointwise import MLP


class Signal(Protocol):
    """What passes from layer to layer: tokens, or something known about them."""

    def add(self, other: Self) -> Self:
        """Return the sum of two functions of the same tokens."""


S = TypeVar("S", bound=Signal)
Step = Callable[[Layer, S, S], S]
"""Takes a layer, the context and the queries to that layer's output."""


class Composite(Layer):
    """A layer that holds others, in `layers`."""

    layers: tuple[Layer, ...]
    _is_chain: ClassVar[bool] = False  # whether its first few layers are a model in themselves

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(
                    f"{type(self).__name__} takes layers as separate arguments, but got a "
                    f"{type(layer).__name__}. Unpack a list with *, or subclass mf.Layer."
                )
        self._assign(layers=layers)

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Send the queries `x` through the layers."""
        require_measure(mu)
        context = Rows.of(mu)
        # In self-attention the queries are the context's own atoms, so one pass moves both.
        is_context = x is mu.points and positions is mu.positions
        return self._wire(Rows.through, context, context if is_context else Rows(x, positions)).x

    def _wire(self, step: Step[S], context: S, queries: S) -> S:
        """Connect the layers. In self-attention, `queries` is `context`."""
        raise NotImplementedError

    def _holding_context(self, *layers: Layer) -> Layer:
        """Return these layers in the same arrangement, each handed the context as given."""
        return self.replace(layers=layers)

    def _arguments(self) -> list[wl.AbstractDoc]:
        runs = [list(run) for _, run in itertools.groupby(self.layers, repr)]
        return [
            wl.TextDoc(f"{len(run)} × " * (len(run) > 1)) + wl.pdoc(run[0], custom=as_shapes)
            for run in runs
        ]

    @property
    def _reads_context(self) -> bool:
        return any(layer._reads_context for layer in self.layers)


class Transformer(Composite, tag="transformer", init=False):
    """Layers in a chain: (G₂ ◇ G₁)(μ, x) = G₂(G₁(μ, ·)#μ, G₁(μ, x)).

    Each layer moves the context and the queries together. `len(model)`, `model[i]` and
    `model[i:j]` work as on a list.
    """

    _is_chain = True

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        depth: int,
        heads: int = 1,
        hidden: int | None = None,
        bias: bool = False,
        dtype: Any = float,
    ) -> "Transformer":
        """Draw the model of Cole, Nelsen and Furuya: residual attention, a ReLU MLP, no norm.

        Args:
            key: A random key.
            dim: The tokens' dimension.
            depth: The number of blocks. Each is `Transformer(Residual(attention), mlp)`.
            heads: Attention heads in a block.
            hidden: The MLPs' width; 4 × `dim` by default.
            bias: Whether to add biases, which the paper's model lacks.
            dtype: The weights' type.
        """
        require_sizes(depth=depth)
        blocks = []
        for first, second in jax.random.split(key, (depth, 2)):
            attention = Attention.init(first, dim=dim, heads=heads, bias=bias, dtype=dtype)
            mlp = MLP.init(second, dim=dim, hidden=hidden, bias=bias, dtype=dtype)
            blocks.append(Transformer(Residual(attention), mlp))
        return cls(*blocks)

    def _wire(self, step: Step[S], context: S, queries: S) -> S:
        return _chain(self.layers, step, context, queries)

    def _holding_context(self, *layers: Layer) -> Layer:
        return Cross(*layers)

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: int) -> Layer: ...

    @overload
    def __getitem__(self, index: slice) -> "Transformer": ...

    def __getitem__(self, index: int | slice) -> Layer:
        return Transformer(*self.layers[index]) if isinstance(index, slice) else self.layers[index]


class Residual(Composite, tag="residual", init=False):
    """A chain with a skip connection: x + Transformer(*layers)(μ, x)."""

    def _wire(self, step: Step[S], context: S, queries: S) -> S:
        return queries.add(_chain(self.layers, step, context, queries))

    def _holding_context(self, *layers: Layer) -> Layer:
        return Residual(Cross(*layers))


class Cross(Composite, tag="cross", init=False):
    """A chain that moves only the queries: each of its layers gets the context as given.

    Examples:
        Queries on the line read a context in the plane, twice.

        >>> attention = Attention.init(jax.random.key(0), dim=2, query_dim=1)
        >>> model = Cross(Residual(attention), Residual(attention))
        >>> model(Measure([[0.0, 1.0], [2.0, 3.0]]), Measure([0.0, 1.0, 2.0])).points.shape
        (3, 1)
    """

    _is_chain = True

    def _wire(self, step: Step[S], context: S, queries: S) -> S:
        for layer in self.layers:
            queries = step(layer, context, queries)
        return queries


class Sum(Composite, tag="sum", init=False):
    """Layers side by side, their outputs added."""

    def _wire(self, step: Step[S], context: S, queries: S) -> S:
        if not self.layers:
            raise ValueError("Sum needs one or more layers, but has none.")
        outputs = (step(layer, context, queries) for layer in self.layers)
        return functools.reduce(lambda total, output: total.add(output), outputs)


def _chain(layers: tuple[Layer, ...], step: Step[S], context: S, queries: S) -> S:
    for index, layer in enumerate(layers):
        output = step(layer, context, queries)
        if queries is context:
            context = output
        # A context that nothing reads again stays put, so queries may have another dimension.
        elif any(later._reads_context for later in layers[index + 1 :]):
            context = step(layer, context, context)
        queries = output
    return queries


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Real tokens as a `Signal`. They have weights if they began as the atoms of `origin`."""

    x: jax.Array
    positions: jax.Array | None
    origin: Measure | None = None

    @classmethod
    def of(cls, mu: Measure) -> "Rows":
        """Return the atoms of `mu`."""
        return cls(mu.points, mu.positions, mu)

    @functools.cached_property
    def measure(self) -> Measure:
        """The atoms of `origin`, where they are now."""
        assert self.origin is not None
        return self.origin if self.x is self.origin.points else moved(self.origin, self.x)

    @staticmethod
    def through(layer: Layer, context: "Rows", queries: "Rows") -> "Rows":
        """The `Step` that runs a layer."""
        mu = context.measure
        x = mu.points if queries is context else queries.x
        return dataclasses.replace(queries, x=layer.at(mu, x, queries.positions))

    def add(self, other: "Rows") -> "Rows":
        """Return the sum, row by row."""
        if self.x.shape != other.x.shape:
            raise ValueError(
                f"Residual and Sum add outputs of one shape, but got {self.x.shape} and "
                f"{other.x.shape}; end each branch in the same dimension."
            )
        return dataclasses.replace(self, x=self.x + other.x)
