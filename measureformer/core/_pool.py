"""The layer that reduces a measure to one token."""

import jax
import jax.numpy as jnp

from measureformer.core._layer import Layer
from measureformer.core._measure import Measure, require_measure

_KINDS = ("mean", "first", "last")


class Pool(Layer, tag="pool"):
    """Give every query the context's pooled token, so that the output is a point mass.

    Followed by a head, it makes a classifier: a model whose output holds the logits in row 0.

    Args:
        kind: "mean" takes the weighted mean of all tokens. "first" and "last" take that of the
            tokens at the lowest or the highest position that has mass, and so need positions.

    Examples:
        >>> mu = Measure([1.0, 2.0, 6.0], positions=[0, 1, 2])
        >>> print(Pool()(mu).points.ravel(), Pool("last")(mu).points.ravel())
        [3. 3. 3.] [6. 6. 6.]
    """

    kind: str = "mean"

    def __post_init__(self) -> None:
        if self.kind not in _KINDS:
            raise ValueError(f"Unknown kind {self.kind!r}; choose from {list(_KINDS)}.")

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Return the pooled token, once for each query."""
        require_measure(mu)
        chosen = self._chosen(mu.log_weights, mu.positions)
        shares = jax.nn.softmax(jnp.where(chosen, mu.log_weights, -jnp.inf))
        pooled = jnp.matmul(shares, mu.points, precision="highest").astype(mu.points.dtype)
        return jnp.broadcast_to(pooled[None], (len(x), len(pooled)))

    def _chosen(self, log_weights: jax.Array, positions: jax.Array | None) -> jax.Array:
        """Say which tokens are pooled. It takes NumPy's arrays as well as JAX's."""
        real = log_weights != -jnp.inf
        if self.kind == "mean":
            return real
        if positions is None:
            raise ValueError(
                f'Pool("{self.kind}") goes by position, so its tokens need positions: '
                "mf.Measure(points, positions=jnp.arange(n))."
            )
        order = positions.reshape(len(positions), -1)[:, 0]
        if self.kind == "first":
            return real & (order == order.min(where=real, initial=jnp.iinfo(order.dtype).max))
        return real & (order == order.max(where=real, initial=jnp.iinfo(order.dtype).min))

    @property
    def _reads_positions(self) -> bool:
        return self.kind != "mean"
