"""Models that start from token ids or pixels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import wadler_lindig as wl

from measureformer._base import Frozen, as_numbers, is_concrete, require_sizes
from measureformer.core._atoms import as_positions
from measureformer.core._bicubic import resampled
from measureformer.core._compose import Transformer
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure
from measureformer.core._pointwise import Linear, Norm, as_weight


class Embedding(Frozen, tag="embedding"):
    """Token ids to a uniform measure with positions.

    A token of type t at position p becomes norm(tokens[id] + absolute[p] + bias + types[t - 1]),
    where type 0 lacks the last term.

    Args:
        tokens: `[vocabulary, d]`.
        absolute: A learned vector for each position, `[length, d]`, or None.
        bias: `[d]`, or None. BERT's token type 0 goes here.
        norm: Applied last, as in BERT, or None.
        types: What the token types 1, 2, ... add to that, `[k, d]`. With None, 0 is the only type.
    """

    tokens: jax.Array
    absolute: jax.Array | None = None
    bias: jax.Array | None = None
    norm: Norm | None = None
    types: jax.Array | None = None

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
        types = as_weight(self.types, "types")
        if types is not None and types.shape[1:] != dim:
            raise ValueError(f"types must have shape [k, {dim[0]}], but got {types.shape}.")
        self._assign(tokens=tokens, absolute=absolute, bias=bias, types=types)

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

    def __call__(self, ids: Any, *, positions: Any = None, types: Any = None) -> Measure:
        """Embed `[n]` ids. By default the positions are 0, ..., n - 1, and every type is 0."""
        ids = _integers(ids, "ids")
        positions = np.arange(len(ids)) if positions is None else positions
        x = _rows(self.tokens, ids, "Token id") + _absolute(self.absolute, positions, len(ids))
        if self.bias is not None:
            x = x + self.bias[None]
        if types is not None:
            x = x + self._of_types(types, len(ids))
        return Measure(x if self.norm is None else self.norm._apply(x), positions=positions)

    def _checked(self, ids: Any, name: str) -> Any:
        """Return ids as `int32[n]`, for a caller that compiles the look-up. There may be none."""
        is_empty = is_concrete(ids) and not np.size(ids)
        ids = np.zeros(0, int) if is_empty else _integers(ids, name)
        _require_rows(self.tokens, ids, "Token id")
        return ids.astype(np.int32)

    def _of_types(self, types: Any, n: int) -> jax.Array:
        types = _integers(types, "types")
        if len(types) != n:
            raise ValueError(f"There are {n} ids but {len(types)} types; give one type for each.")
        if self.types is None and is_concrete(types) and types.any():
            raise ValueError(
                "This embedding has no token types, so it cannot tell two texts apart by them. "
                "Leave out types, or load the model again with from_pretrained if it has them."
            )
        zero = jnp.zeros_like(self.tokens[:1])
        table = zero if self.types is None else jnp.concatenate([zero, self.types])
        return _rows(table, types, "Token type")


class PatchEmbedding(Frozen, tag="patch-embedding"):
    """An image to a uniform measure on a class token and its patches, row by row, as in ViT.

    Args:
        projection: Weight `[patch height, patch width, channels, d]`.
        class_token: `[d]`.
        absolute: `[1 + patches, d]`.
        image_size: The height and width that it takes. An edge that no patch covers is ignored,
            and may be left off. With None, any grid of as many patches is taken.
        interpolate: Whether `absolute` is a square grid that is resampled to fit the image, as in
            DINOv2. Without an `image_size`, any image is then taken.
    """

    projection: Linear
    class_token: jax.Array
    absolute: jax.Array
    image_size: tuple[int, int] | None = None
    interpolate: bool = False

    def __call__(self, image: Any, *, positions: Any = None) -> Measure:
        """Embed a normalised image, `[height, width, channels]`."""
        image = self._covered(as_weight(image, "image"))
        height, width, channels, _ = self.projection.weight.shape
        rows, columns = image.shape[0] // height, image.shape[1] // width
        grid = image.reshape(rows, height, columns, width, channels)
        patches = grid.swapaxes(1, 2).reshape(-1, height, width, channels)
        x = jnp.concatenate([self.class_token[None], self.projection._apply(patches)])
        absolute = self.absolute
        if self.interpolate:
            absolute = jnp.concatenate([absolute[:1], resampled(absolute[1:], rows, columns)])
        positions = np.arange(len(x)) if positions is None else positions
        return Measure(x + _absolute(absolute, positions, len(x)), positions=positions)

    def _covered(self, image: jax.Array) -> jax.Array:
        """Return the part of an image that the patches cover, or raise if it does not fit."""
        height, width, channels, _ = self.projection.weight.shape
        patches = len(self.absolute) - 1
        if image.ndim == 3 and image.shape[2] == channels:
            size = image.shape[:2]
            part = image[: size[0] - size[0] % height, : size[1] - size[1] % width]
            if self.image_size is None:
                fits = self.interpolate or part.shape == image.shape
            else:
                rows, columns = self.image_size
                fits = size in [(rows, columns), (rows - rows % height, columns - columns % width)]
            count = part.size // (height * width * channels)
            if fits and (count > 0 if self.interpolate else count == patches):
                return part
        wanted = f"[height, width, {channels}] of {'one or more' if self.interpolate else patches}"
        wanted += f" patches of {height} x {width} pixels"
        if self.image_size is not None:
            wanted = str([*self.image_size, channels])
        raise ValueError(
            f"Expected an image {wanted}, but got shape {image.shape}; resize or transpose it."
        )


class TiedHead(Frozen, tag="tied-head"):
    """The head that scores each word by its own embedding, and so stores no matrix."""


class TokenModel(Frozen, tag="token-model"):
    """An embedding, a transformer on the resulting measure, and a read-out.

    Args:
        embed: Called as `embed(ids or image, positions=None)`, it returns a `Measure`.
        body: `body[i]` is block i. A final norm comes last.
        head: A layer, a `TiedHead`, or None to return the last hidden states.
        labels: The names of a classifier's logits.
        end_ids: The tokens with which a language model ends a text; see `decoding.generate`.
    """

    embed: Any
    body: Transformer
    head: Layer | TiedHead | None = None
    labels: tuple[str, ...] | None = None
    end_ids: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if isinstance(self.head, TiedHead) and not isinstance(self.embed, Embedding):
            raise TypeError("A TiedHead needs an Embedding to tie to; use a Linear head instead.")
        if self.labels is not None:
            labels = tuple(self.labels)
            if isinstance(self.labels, str) or not all(isinstance(name, str) for name in labels):
                raise TypeError(f"labels must list a name for each logit, not {self.labels!r:.80}.")
            self._assign(labels=labels)
        if self.end_ids is not None:
            ends = _integers(self.end_ids, "end_ids").tolist() if np.size(self.end_ids) else []
            self._assign(end_ids=tuple(ends))

    def _arguments(self) -> list[wl.AbstractDoc]:
        names = wl.named_objs([("labels", self.labels)] * bool(self.labels), custom=as_numbers)
        return Frozen._arguments(self.replace(labels=None)) + names  # which may be a thousand

    def __call__(self, inputs: Any, *, positions: Any = None, types: Any = None) -> jax.Array:
        """Return the head's output for each token of one sequence or image, `[n, classes]`."""
        if isinstance(inputs, Measure):
            raise TypeError(
                "A TokenModel takes ids or pixels, not a Measure. The map of measures is "
                "model.body, or with the head mf.Transformer(model.body, model.head)."
            )
        if types is not None and isinstance(self.embed, PatchEmbedding):
            raise ValueError("This model reads pictures, which have no token types.")
        given = {} if types is None else {"types": types}  # a user's own `embed` may take none
        return self._read_out(self.body(self.embed(inputs, positions=positions, **given)))

    def _read_out(self, hidden: Measure) -> jax.Array:
        if isinstance(self.head, TiedHead):
            x, words = hidden.points, self.embed.tokens
            return (words @ x[0])[None] if len(x) == 1 else x @ words.T  # see Linear._apply
        return hidden.points if self.head is None else self.head(hidden).points


def _integers(values: Any, name: str) -> Any:
    values = np.asarray(values) if is_concrete(values) else jnp.asarray(values)
    if values.ndim != 1 or not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(
            f"{name} must be one sequence of integers, but got {values.dtype}{list(values.shape)}. "
            "For a batch, use jax.vmap."
        )
    return values


def _absolute(table: jax.Array | None, positions: Any, n: int) -> jax.Array | int:
    if table is None:
        return 0
    checked = as_positions(positions, n)
    labels = np.asarray(positions) if is_concrete(positions) else checked
    return _rows(table, labels.reshape(n, -1)[:, 0], "Position")


def _rows(table: jax.Array, index: Any, name: str) -> jax.Array:
    _require_rows(table, index, name)
    return table.at[index].get(mode="fill", wrap_negative_indices=False)


def _require_rows(table: jax.Array, index: Any, name: str) -> None:
    if is_concrete(index):
        outside = index[(index < 0) | (index >= len(table))]
        if outside.size:
            raise ValueError(
                f"{name} {outside[0]} is outside this model's range, 0 to {len(table) - 1}; "
                "use the model's own tokenizer, and no more tokens than it has positions."
            )
