"""Layers made of layers."""

from collections.abc import Iterator
from typing import Any, overload

import jax

from measureformer.core._attention import Attention
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure, moved
from measureformer.core._pointwise import MLP, require_sizes
from measureformer.core._printing import counted
from measureformer.results._text import format_call


class Composite(Layer):
    """A layer that holds others, in `layers`."""

    layers: tuple[Layer, ...]

    def __init__(self, *layers: Layer) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                raise TypeError(
                    f"{type(self).__name__} takes layers as separate arguments, but got a "
                    f"{type(layer).__name__}. Unpack a list with *, or subclass mf.Layer."
                )
        self._assign(layers=layers)

    def __repr__(self) -> str:
        return format_call(type(self).__name__, counted(map(repr, self.layers)))

    @property
    def _reads_context(self) -> bool:
        return any(layer._reads_context for layer in self.layers)


class Transformer(Composite, tag="transformer", init=False):
    """Layers in a chain: (G₂ ◇ G₁)(μ, x) = G₂(G₁(μ, ·)#μ, G₁(μ, x)).

    Each layer moves the context and the queries together. `len(model)`, `model[i]` and
    `model[i:j]` work as on a list.
    """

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

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Send the queries `x` through the chain."""
        return _through(self.layers, mu, x, positions)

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

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Add the chain's output to `x`."""
        update = _through(self.layers, mu, x, positions)
        if update.shape != x.shape:
            raise ValueError(
                f"Residual adds its layers' output {update.shape} to their input {x.shape}; "
                "end the chain in the queries' dimension."
            )
        return x + update


class Cross(Composite, tag="cross", init=False):
    """A chain that moves only the queries: each of its layers gets the context as given.

    Examples:
        Queries on the line read a context in the plane, twice.

        >>> attention = Attention.init(jax.random.key(0), dim=2, query_dim=1)
        >>> model = Cross(Residual(attention), Residual(attention))
        >>> model(Measure([[0.0, 1.0], [2.0, 3.0]]), Measure([0.0, 1.0, 2.0])).points.shape
        (3, 1)
    """

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Send the queries `x` through the chain, against the fixed context."""
        for layer in self.layers:
            x = layer.at(mu, x, positions)
        return x


class Sum(Composite, tag="sum", init=False):
    """Layers side by side, their outputs added."""

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Add up what each layer makes of `x`."""
        outputs = [layer.at(mu, x, positions) for layer in self.layers]
        shapes = [output.shape for output in outputs]
        if len(set(shapes)) != 1:
            raise ValueError(f"Sum needs one or more layers of one output shape, but got {shapes}.")
        return sum(outputs[1:], outputs[0])


def _through(
    layers: tuple[Layer, ...], mu: Measure, x: jax.Array, positions: jax.Array | None
) -> jax.Array:
    # In self-attention the queries are the context's own atoms, so one pass moves both.
    if x is mu.points and positions is mu.positions:
        for layer in layers:
            mu = moved(mu, layer.at(mu, mu.points, positions))
        return mu.points
    for index, layer in enumerate(layers):
        x = layer.at(mu, x, positions)
        # A context that nothing reads again stays put, so queries may have another dimension.
        if any(later._reads_context for later in layers[index + 1 :]):
            mu = layer(mu)
    return x
