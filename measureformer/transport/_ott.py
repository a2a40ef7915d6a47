"""ott-jax's Sinkhorn solver on our costs. Importing this loads ott, so do it late."""

import math
import warnings
from typing import Any

import jax
import jax.numpy as jnp

from measureformer.transport._costs import Costs

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "JAXopt is no longer maintained", DeprecationWarning)
    from ott.geometry.geometry import Geometry
    from ott.problems.linear.linear_problem import LinearProblem
    from ott.solvers.linear.sinkhorn import Sinkhorn


@jax.tree_util.register_pytree_node_class
class _SweptGeometry(Geometry):
    """A geometry whose soft minima are sweeps of `Costs`, with a guarded over-relaxation."""

    def __init__(self, costs: Costs, epsilon: Any, factor: Any, limits: Any) -> None:
        super().__init__(epsilon=epsilon)
        self.costs, self.factor, self.limits = costs, factor, limits

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.costs.x.mass), len(self.costs.y.mass)

    @property
    def dtype(self) -> Any:
        return self.costs.dtype

    def apply_lse_kernel(self, f: Any, g: Any, eps: Any, vec: Any = None, axis: int = 0) -> Any:
        return self.costs.log_sum_exp(g if axis == 1 else f, eps, axis), jnp.ones(1, self.dtype)

    def update_potential(
        self, f: Any, g: Any, log_marginal: Any, iteration: Any = None, axis: int = 0
    ) -> jax.Array:
        new = super().update_potential(f, g, log_marginal, iteration, axis)
        change = jnp.where(jnp.isfinite(new), new - (f if axis == 1 else g), 0)
        least, most = (self.epsilon * math.log(limit) for limit in self.limits)
        return new + (self.factor - 1) * jnp.clip(change, least, most)

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self.costs, self._epsilon_init, self.factor), self.limits

    @classmethod
    def tree_unflatten(cls, limits: Any, children: Any) -> "_SweptGeometry":
        return cls(*children, limits)  # type: ignore[call-arg]


def step(
    costs: Costs,
    f: jax.Array,
    g: jax.Array,
    epsilon: Any,
    factor: Any = 1.0,
    limits: tuple[float, float] = (1.0, 1.0),
    *,
    parallel: bool = False,
) -> tuple[jax.Array, jax.Array]:
    """One iteration. Callers decide when to stop: ott's own test is blind to distances.

    Args:
        costs: The problem.
        f: With `g`, the potentials of the plan a·b·exp((f + g - cost) / ε).
        g: See `f`. Both must be finite, and are returned as 0 at padding.
        epsilon: The regularisation.
        factor: Of over-relaxation.
        limits: The range within which a change of scaling is over-relaxed.
        parallel: Whether both updates start from the given potentials.
    """
    a, b = costs.x.mass, costs.y.mass
    log_a, log_b = epsilon * jnp.log(a), epsilon * jnp.log(b)  # ott's potentials include these
    solver = Sinkhorn(
        min_iterations=1, max_iterations=1, inner_iterations=1, parallel_dual_updates=parallel
    )
    problem = LinearProblem(_SweptGeometry(costs, epsilon, factor, limits), a, b)
    with jax.numpy_rank_promotion("allow"):  # ott relies on it
        solution = solver(problem, init=(f + log_a, g + log_b))
    return jnp.where(a > 0, solution.f - log_a, 0), jnp.where(b > 0, solution.g - log_b, 0)
