"""Models that start from token ids or pixels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Frozen, is_concrete, require_sizes
from measureformer.core._atoms import as_positions
from measureformer.core._compose import Transformer
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure
from measureformer.core._pointwise import Linear, Norm, as_weight


class Embedding(Frozen, tag="embedding"):
    """Token ids to a uniform measure with positions: norm(tokens[id] + absolute[p] + bias).

    Args:
        tokens: `[vocabulary, d]`.
        absolute: A learned vector for each position, `[length, d]`, or None.
        bias: `[d]`, or None. BERT's token type 0 goes here.
        norm: Applied last, as in BERT, or None.
    """

    tokens: jax.Array
    absolute: jax.Array | None = None
    bias: jax.Array | None = None
    norm: Norm | None = None

    def __post_init__(self) -> None:
        tokens = as_weight(self.tokens, "tokens")
        absolute, bias = as_weight(self.absolute, "absolute"), as_weight(self.bias, "bias")
        if tokens.ndim != 2:
            raise ValueError(f"tokens must have shape [vocabulary, d], but got {tokens.shape}.")
        dim = tokens.shape[1:]
        if absolute is not None and absolute.shape[1:] != dim:
            raise ValueError(f"absolute must have shape [length, {dim[0]}], not {absolute.shape}.")
        if bias is not None and bias.shape != dim:
            raise ValueError(f"bias must have shape {dim}, but got {bias.shape}.")
        self._assign(tokens=tokens, absolute=absolute, bias=bias)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        vocabulary: int,
        dim: int,
        length: int | None = None,
        std: float = 1.0,
        dtype: Any = float,
    ) -> "Embedding":
        """Draw normal embeddings, with absolute ones for `length` positions if that is given."""
        require_sizes(vocabulary=vocabulary, dim=dim)
        first, second = jax.random.split(key)
        tokens = std * jax.random.normal(first, (vocabulary, dim), dtype)
        if length is None:
            return cls(tokens)
        require_sizes(length=length)
        return cls(tokens, std * jax.random.normal(second, (length, dim), dtype))

    def __call__(self, ids: Any, *, positions: Any = None) -> Measure:
        """Embed `[n]` ids. Positions are 0, ..., n - 1 by default."""
        ids = np.asarray(ids) if is_concrete(ids) else jnp.asarray(ids)
        if ids.ndim != 1 or not jnp.issubdtype(ids.dtype, jnp.integer):
            raise ValueError(
                f"ids must be one sequence of integers, but got {ids.dtype}{list(ids.shape)}. "
                "For a batch, use jax.vmap."
            )
        positions = np.arange(len(ids)) if positions is None else positions
        x = _rows(self.tokens, ids, "Token id") + _absolute(self.absolute, positions, len(ids))
        if self.bias is not None:
            x = x + self.bias[None]
        return Measure(x if self.norm is None else self.norm._apply(x), positions=positions)


class PatchEmbedding(Frozen, tag="patch-embedding"):
    """An image to a uniform measure on a class token and its patches, row by row, as in ViT.

    Args:
        projection: Weight `[patch height, patch width, channels, d]`.
        class_token: `[d]`.
        absolute: `[1 + patches, d]`.
        image_size: The height and width that `absolute` was trained for. An edge that no patch
            covers is ignored, and may be left off. With None, any grid of as many patches is taken.
    """

    projection: Linear
    class_token: jax.Array
    absolute: jax.Array
    image_size: tuple[int, int] | None = None

    def __call__(self, image: Any, *, positions: Any = None) -> Measure:
        """Embed a normalised image, `[height, width, channels]`."""
        image = as_weight(image, "image")
        height, width, channels, _ = self.projection.weight.shape
        n = len(self.absolute)
        if self.image_size is not None:
            rows, columns = self.image_size
            covered = rows - rows % height, columns - columns % width
            if image.shape[:2] not in (covered, (rows, columns)):
                raise ValueError(
                    f"Expected an image [{rows}, {columns}, {channels}], but got shape "
                    f"{image.shape}; resize or transpose it."
                )
            image = image[: covered[0], : covered[1]]
        fits = image.ndim == 3 and image.shape[0] % height == image.shape[1] % width == 0
        if (
            not fits
            or image.shape[2] != channels
            or image.size != (n - 1) * height * width * channels
        ):
            raise ValueError(
                f"Expected an image [height, width, {channels}] of {n - 1} patches of "
                f"{height} x {width} pixels, but got shape {image.shape}; resize or transpose it."
            )
        grid = image.reshape(image.shape[0] // height, height, -1, width, channels)
        patches = grid.swapaxes(1, 2).reshape(-1, height, width, channels)
        x = jnp.concatenate([self.class_token[None], self.projection._apply(patches)])
        positions = np.arange(n) if positions is None else positions
        return Measure(x + _absolute(self.absolute, positions, n), positions=positions)


class TiedHead(Frozen, tag="tied-head"):
    """The head that scores each word by its own embedding, and so stores no matrix."""


class TokenModel(Frozen, tag="token-model"):
    """An embedding, a transformer on the resulting measure, and a read-out.

    Args:
        embed: Called as `embed(ids or image, positions=None)`, it returns a `Measure`.
        body: `body[i]` is block i. A final norm comes last.
        head: A layer, a `TiedHead`, or None to return the last hidden states.
    """

    embed: Any
    body: Transformer
    head: Layer | TiedHead | None = None

    def __post_init__(self) -> None:
        if isinstance(self.head, TiedHead) and not isinstance(self.embed, Embedding):
            raise TypeError("A TiedHead needs an Embedding to tie to; use a Linear head instead.")

    def __call__(self, inputs: Any, *, positions: Any = None) -> jax.Array:
        """Return the head's output for each token of one sequence or image, `[n, classes]`."""
        hidden = self.body(self.embed(inputs, positions=positions))
        if isinstance(self.head, TiedHead):
            return hidden.points @ self.embed.tokens.T
        return hidden.points if self.head is None else self.head(hidden).points


def _absolute(table: jax.Array | None, positions: Any, n: int) -> jax.Array | int:
    if table is None:
        return 0
    checked = as_positions(positions, n)
    labels = np.asarray(positions) if is_concrete(positions) else checked
    return _rows(table, labels.reshape(n, -1)[:, 0], "Position")


def _rows(table: jax.Array, index: Any, name: str) -> jax.Array:
    if is_concrete(index):
        outside = index[(index < 0) | (index >= len(table))]
        if outside.size:
            raise ValueError(
                f"{name} {outside[0]} is outside this model's range, 0 to {len(table) - 1}; "
                "use the model's own tokenizer, and no more tokens than it has positions."
            )
    return table.at[index].get(mode="fill", wrap_negative_indices=False)
