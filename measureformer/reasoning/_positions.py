"""DeBERTa's relative positions, for causal attention."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from measureformer.core import Encoding

# On the content-free term, so that it learns as fast as the products beside it.
_BIAS_SCALE = 4.0


class Disentangled(Encoding, tag="disentangled"):
    """Add (q·key[δ] + query[δ]·k) / √e + 4 bias[δ] to a score (He et al., arXiv:2006.03654).

    δ is the number of positions by which the key precedes the query, clipped to the tables.

    Args:
        query: `[heads, reach + 1, e]`.
        key: `[heads, reach + 1, e]`.
        bias: `[heads, reach + 1]`.
    """

    query: jax.Array
    key: jax.Array
    bias: jax.Array

    @classmethod
    def init(
        cls, key: jax.Array, *, heads: int, head_dim: int, reach: int, focus: float = 0.0
    ) -> "Disentangled":
        """Draw small tables, in which head h favours the key h + 1 positions back by `focus`."""
        queries, keys = 0.02 * jax.random.normal(key, (2, heads, reach + 1, head_dim))
        favoured = jax.nn.one_hot(1 + jnp.arange(heads) % reach, reach + 1)
        return cls(queries, keys, favoured * (focus / _BIAS_SCALE))

    @property
    def _score_bias(self) -> Callable[..., jax.Array]:
        return self._scores

    def _scores(
        self, q: jax.Array, k: jax.Array, q_positions: jax.Array, k_positions: jax.Array
    ) -> jax.Array:
        offset = jnp.clip(q_positions[:, None] - k_positions[None], 0, self.bias.shape[1] - 1)
        scale = q.shape[2] ** -0.5
        by_query = scale * jnp.einsum("mhe,hre->mrh", q, self.key) + _BIAS_SCALE * self.bias.T[None]
        by_key = scale * jnp.einsum("nhe,hre->nrh", k, self.query)
        rows, columns = jnp.arange(len(q))[:, None], jnp.arange(len(k))[None]
        return (by_query[rows, offset] + by_key[columns, offset]).transpose(2, 0, 1)
