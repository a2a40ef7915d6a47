"""What a model remembers of a prompt: weighted atoms of keys and values, for each head."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig as wl

from measureformer._base import Frozen, as_numbers, is_concrete, static
from measureformer.core import Measure


class Head(NamedTuple):
    """The atoms of one key head: keys `[m, e]`, values `[m, f]` and log-weights `[m]`."""

    keys: Any
    values: Any
    log_weights: Any


class Atoms(Frozen, tag="cached-atoms"):
    """The atoms of one attention, head after head, with no padding between them.

    A token weighs 1. Weights are not normalised, since later tokens compete with them.
    """

    keys: jax.Array
    values: jax.Array
    log_weights: jax.Array
    sizes: tuple[int, ...]

    @classmethod
    def of(cls, heads: Sequence[Head]) -> "Atoms":
        """Join the heads."""
        xp = library(heads)
        joined = (jax.device_put(xp.concatenate(parts)) for parts in zip(*heads, strict=True))
        return cls(*joined, sizes=tuple(len(head.keys) for head in heads))  # type: ignore[misc]

    def heads(self) -> list[Head]:
        """Part the heads again."""
        xp, ends = library(self), np.cumsum(self.sizes)[:-1]
        parts = (xp.split(xp.asarray(x), ends) for x in (self.keys, self.values, self.log_weights))
        return [Head(*head) for head in zip(*parts, strict=True)]


class Estimate(Frozen, tag="cache-error"):
    """A measured KL divergence from the whole prompt's predictions. It is no bound.

    Attributes:
        kl: The mean over held-out continuations that the model sampled, in nats for each token.
        standard_error: That of the mean, between the continuations.
    """

    kl: float = static()
    standard_error: float = static()

    def __float__(self) -> float:
        return self.kl

    def __str__(self) -> str:
        return f"{self.kl:.2g} ± {self.standard_error:.1g} nats a token (an estimate, not a bound)"


class Cache(Frozen, tag="cache"):
    """A prompt as one model reads it: a weighted measure on keys and values, for each head.

    `prefill` and `compress` make one, and `mf.save` and `mf.load` store it. No function changes
    it, so one cache serves any number of continuations.

    Attributes:
        ids: The tokens that it stands for, `[n]`.
        error: The `Estimate` that `compress` measured, or None.
    """

    ids: jax.Array
    _layers: tuple[Atoms, ...]
    _last_hidden: jax.Array  # which predicts the first token to follow
    _architecture: str  # this and the next are hashes of the model
    _weights: jax.Array
    error: Estimate | None = None

    @property
    def sizes(self) -> tuple[tuple[int, ...], ...]:
        """The number of atoms in each key head of each attention."""
        return tuple(layer.sizes for layer in self._layers)

    @property
    def nbytes(self) -> int:
        """The memory that all its arrays take."""
        return sum(leaf.nbytes for leaf in jax.tree.leaves(self))

    def measure(self, layer: int, head: int) -> Measure:
        """Return one head's atoms, each a key followed by its value, with weights that sum to 1.

        Args:
            layer: The attention, counted from 0.
            head: Its key head.
        """
        if layer not in range(len(self.sizes)) or head not in range(len(self.sizes[layer])):
            raise IndexError(f"There is no head {head} in layer {layer}; cache.sizes lists them.")
        keys, values, log_weights = self._layers[layer].heads()[head]
        return Measure(jnp.concatenate([keys, values], axis=1), log_weights=log_weights)

    @property
    def _entries(self) -> int:
        return sum(map(sum, self.sizes))

    @property
    def _is_whole(self) -> bool:
        return all(size == self.ids.shape[-1] for sizes in self.sizes for size in sizes)

    def _arguments(self) -> list[wl.AbstractDoc]:
        shown = {"tokens": self.ids.shape[-1], "heads": sum(map(len, self.sizes))}
        shown |= {"entries": self._entries, "nbytes": self.nbytes}
        error = [] if self.error is None else [wl.TextDoc(f"error={self.error}")]
        return wl.named_objs(shown.items(), custom=as_numbers) + error


def library(*trees: Any) -> Any:
    """Return NumPy if the arrays can be read, since JAX would compile for each ragged size."""
    return np if is_concrete(trees) else jnp
