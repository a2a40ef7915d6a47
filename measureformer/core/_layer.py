"""The protocol that every model follows."""

import jax

from measureformer._base import Frozen, keeps_float64
from measureformer.core._measure import Measure, moved, require_measure


class Layer(Frozen):
    """An in-context map Γ(μ, x), and the operator μ ↦ Γ(μ, ·)#μ that it defines.

    To write a layer, subclass this, declare its fields as in a dataclass, and write `at`. The
    subclass is a frozen pytree whose arrays are its trainable weights; see `static` for other
    fields. Give it a tag, as in `class Centre(Layer, tag="centre")`, to let `save` store it.
    To let `bounds` cover it, write `global_constants`; see `bounds.Constants`.

    Examples:
        >>> class Centre(Layer):
        ...     strength: float
        ...
        ...     def at(self, mu, x, positions=None):
        ...         return x - self.strength * mu.expect(lambda y: y)[None]
        >>> print(Centre(1.0)(Measure([1.0, 3.0])).points.ravel())
        [-1.  1.]
    """

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Evaluate Γ(μ, x).

        Args:
            mu: The context.
            x: The queries, `[m, d]`.
            positions: The queries' positions, `[m]` or `[m, k]`.

        Returns:
            Their images, `[m, d']`.
        """
        raise NotImplementedError(f"{type(self).__name__} must define at(self, mu, x, positions).")

    @keeps_float64
    def __call__(self, mu: Measure, queries: Measure | None = None) -> Measure:
        """Return Γ(μ, ·)#queries, with the queries' weights and positions.

        Args:
            mu: The context.
            queries: The measure to move; `mu` itself by default, which is self-attention.
        """
        require_measure(mu)
        queries = mu if queries is None else queries
        require_measure(queries, "queries")
        return moved(queries, self.at(mu, queries.points, queries.positions))

    @property
    def _reads_context(self) -> bool:
        return True
