"""Relative position encodings, which attention applies to its scores."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Frozen, require_sizes, static
from measureformer.core._pointwise import as_weight


class Encoding(Frozen):
    """How attention reads positions: by turning queries and keys, or by biasing the scores."""

    def _turn(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        return x

    @property
    def _score_bias(self) -> Callable[..., jax.Array] | None:
        return None


class Rotary(Encoding, tag="rotary"):
    """Rotary positions (Su et al., arXiv:2104.09864), in Llama's rotate-half layout.

    Among the first e coordinates of a head, i and i + e/2 turn by the angle
    p · factors[i] · theta^(-2i/e).

    Args:
        theta: The base of the frequencies.
        column: The column of the positions that holds p.
        width: e, which is the whole head by default. GPT-NeoX turns a part.
        factors: A number from 0 to 1 for each of the e/2 frequencies, by which Llama 3.1 slows
            them for long texts. All are 1 by default.
    """

    theta: float = static(10_000.0)
    column: int = 0
    width: int | None = None
    factors: tuple[float, ...] | None = static(None)

    def __post_init__(self) -> None:
        if not self.theta > 0:
            raise ValueError(f"theta must be positive, but got {self.theta}.")
        if self.width is not None:
            require_sizes(width=self.width)
        if self.factors is not None:
            factors = np.asarray(self.factors, float)
            if factors.ndim != 1 or not np.all((factors >= 0) & (factors <= 1)):
                raise ValueError(f"factors must list numbers from 0 to 1, but got {self.factors}.")
            self._assign(factors=tuple(factors.tolist()))

    def _turn(self, x: jax.Array, positions: jax.Array) -> jax.Array:
        dtype = jnp.promote_types(x.dtype, jnp.float32)
        frequencies = jnp.asarray(self._frequencies(x.shape[-1]), dtype)
        angles = jnp.outer(_column(positions, self.column).astype(dtype), frequencies)[:, None]
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        first, second, rest = jnp.split(x, [len(frequencies), 2 * len(frequencies)], axis=-1)
        turned = [first * cos - second * sin, second * cos + first * sin, rest.astype(dtype)]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)

    def _frequencies(self, head_dim: int) -> np.ndarray:
        width = self.width or head_dim
        half, odd = divmod(width, 2)
        if width > head_dim:
            raise ValueError(f"Rotary's width is {width}, but a head has only {head_dim}.")
        if odd:
            what = "width" if self.width else "head dimension"
            raise ValueError(f"Rotary needs an even {what}, but got {width}.")
        if self.factors is not None and len(self.factors) != half:
            raise ValueError(
                f"Rotary has {half} frequencies here, but {len(self.factors)} factors."
            )
        return self.theta ** -(np.arange(half) / half) * np.array(self.factors or 1.0)


class RelativeBias(Encoding, tag="relative-bias"):
    """A learned score for each head and each offset between a query's position and a key's.

    Head h adds `scale * table[h, s, r + clip(p_query - p_key, -r, r)]`, where s is the key's
    segment.

    Args:
        table: `[heads, segments, 2r + 1]`.
        column: The column of the positions that holds p.
        segment_column: The column that holds s; without one, s = 0.
        scale: A fixed factor. Above 1 it makes the table learn faster.
    """

    table: jax.Array
    column: int = 0
    segment_column: int | None = None
    scale: float = static(1.0)

    def __post_init__(self) -> None:
        table = as_weight(self.table, "table")
        if table.ndim != 3 or table.shape[2] % 2 == 0:
            raise ValueError(f"table must be [heads, segments, 2r + 1], but got {table.shape}.")
        if table.shape[1] > 1 and self.segment_column is None:
            raise ValueError("The table has several segments; say which segment_column to read.")
        self._assign(table=table)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        heads: int,
        reach: int,
        segments: int = 1,
        column: int = 0,
        segment_column: int | None = None,
        scale: float = 1.0,
        dtype: Any = float,
    ) -> "RelativeBias":
        """Draw a small random table that tells offsets apart up to ±`reach`."""
        require_sizes(heads=heads, reach=reach, segments=segments)
        table = 0.02 * jax.random.normal(key, (heads, segments, 2 * reach + 1), dtype)
        return cls(table, column, segment_column, scale)

    @property
    def _score_bias(self) -> Callable[..., jax.Array]:
        return self._look_up

    def _look_up(
        self, q: jax.Array, k: jax.Array, q_positions: jax.Array, k_positions: jax.Array
    ) -> jax.Array:
        reach = self.table.shape[2] // 2
        offset = (
            _column(q_positions, self.column)[:, None] - _column(k_positions, self.column)[None]
        )
        index = jnp.clip(offset, -reach, reach) + reach
        segment = jnp.zeros_like(index)
        if self.segment_column is not None:
            segment += _column(k_positions, self.segment_column)[None]
        return self.scale * self.table.at[:, segment, index].get(mode="fill")


def _column(positions: jax.Array, column: int) -> jax.Array:
    columns = positions.reshape(len(positions), -1)
    if not 0 <= column < columns.shape[1]:
        raise ValueError(
            f"The encoding reads column {column} of the positions, which have shape "
            f"{positions.shape}; pass positions of shape [n, {column + 1}]."
        )
    return columns[:, column]
