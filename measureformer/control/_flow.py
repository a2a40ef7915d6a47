"""Attention in continuous depth, for a cloud of tokens and for a Gaussian."""

from __future__ import annotations

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Result, axes, plain
from measureformer.control._gaussian import AttentionField, Gaussian, require_type
from measureformer.control._integrate import checked_times, integrate, mask
from measureformer.core import Layer, Measure, require_measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ELLIPSES = 6
# A step of a Gaussian costs far less than one of a cloud.
_TOKEN_STEPS, _GAUSSIAN_STEPS = 2**12, 2**16


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Flow(Result):
    """The outcome of `flow`, as a pytree. `path[i]` is the Measure or Gaussian at `times[i]`.

    Attributes:
        times: `[k]`.
        states: All k of them, stacked: `states.points` is `[k, n, d]`, or `states.mean` is
            `[k, d]` and `states.cov` `[k, d, d]`. These are infinite where `reached` is false.
        reached: `[k]`. False after a blow-up or an overflow, or when the steps ran out.
        blow_up_time: When the tokens or the covariance become infinite, or infinity if they were
            not seen to. Attention alone never does that to finitely many tokens.
    """

    times: jax.Array
    states: Any
    reached: jax.Array
    blow_up_time: jax.Array

    def __len__(self) -> int:
        return len(self.times)

    def __getitem__(self, index: int) -> Any:
        row = range(len(self))[operator.index(index)]
        return jax.tree.map(lambda leaf: leaf[row], self.states)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as strict JSON data, with the tokens' weights given once."""
        states = self.states
        if isinstance(states, Measure):
            states = {"points": states.points, "weights": self[0].weights}
        return plain(vars(self) | {"states": states})

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the tokens' paths, or the mean's with 2σ ellipses.

        They are shown in the first two coordinates, or against time if d = 1.
        """
        reached = np.asarray(self.reached)
        times, states = jax.tree.map(lambda x: np.asarray(x)[reached], (self.times, self.states))
        ax = axes(ax)
        if isinstance(states, Gaussian):
            dim = states.mean.shape[1]
            _draw_gaussians(ax, times, np.asarray(states.mean), np.asarray(states.cov))
        else:
            dim = states.points.shape[2]
            _draw_tokens(ax, times, states.points[:, np.isfinite(self[0].log_weights)])
        xlabel, ylabel = ("time", "$x$") if dim == 1 else ("$x_1$", "$x_2$")
        ax.set(xlabel=xlabel, ylabel=ylabel, title=self._outcome())
        return ax

    def _outcome(self) -> str:
        if np.isfinite(self.blow_up_time):
            return f"blows up at t = {float(self.blow_up_time):.4g}"
        return "finished" if np.all(self.reached) else "stopped early"


def _draw_tokens(ax: Axes, times: np.ndarray, paths: np.ndarray) -> None:
    if paths.shape[2] == 1:
        ax.plot(times, paths[..., 0], color="C0", linewidth=0.6)
        return
    ax.plot(paths[..., 0], paths[..., 1], color="C0", linewidth=0.6)
    ax.scatter(paths[-1:, :, 0], paths[-1:, :, 1], color="C0", s=8)


def _draw_gaussians(ax: Axes, times: np.ndarray, means: np.ndarray, covs: np.ndarray) -> None:
    if means.shape[1] == 1:
        mean, spread = means[:, 0], 2 * np.sqrt(np.maximum(covs[:, 0, 0], 0))
        ax.plot(times, mean, color="C1")
        ax.fill_between(times, mean - spread, mean + spread, color="C1", alpha=0.2)
        return
    ax.plot(means[:, 0], means[:, 1], color="C1")
    for index in np.linspace(0, len(times) - 1, min(_ELLIPSES, len(times))).astype(int):
        ax.plot(*_ellipse(means[index, :2], covs[index, :2, :2]), "C1", linewidth=0.8)


def _ellipse(mean: np.ndarray, cov: np.ndarray) -> np.ndarray:
    variances, directions = np.linalg.eigh(cov)
    angles = np.linspace(0, 2 * np.pi, 100)
    circle = np.stack([np.cos(angles), np.sin(angles)])
    return mean[:, None] + 2 * directions * np.sqrt(np.maximum(variances, 0)) @ circle


def flow(
    field: Layer,
    start: Measure | Gaussian,
    times: Any,
    *,
    tolerance: float | None = None,
    max_steps: int | None = None,
) -> Flow:
    """Move every token by x' = Γ(μₜ, x), the limit of many small residual layers.

    A `Gaussian` stands for infinitely many tokens. Under an `AttentionField` it stays Gaussian,
    and follows the equations of Alcalde, Ji and Zuazua (arXiv:2606.07600):

        m' = (Y + V) m + b,    Σ' = YΣ + ΣYᵀ,    where Y = A + VΣB.

    The solver is diffrax's Tsit5 with adaptive steps. The flow works under `jit`, `vmap` and
    `grad`. It reports trouble in `reached` and `blow_up_time`, never as NaN, and tells a blow-up
    in finite time from exponential growth.

    Args:
        field: The tokens' velocity: any layer that keeps their dimension, or for a Gaussian an
            `AttentionField`.
        start: The weighted cloud or the Gaussian at time 0. Weights and positions never change.
        times: When to record it: one time, or `[k]` in rising order.
        tolerance: The relative and absolute error allowed in a step; by default 1.4e-5 in
            float32 and 1.1e-11 in float64.
        max_steps: Give up after this many; by default 4,096, or 65,536 for a Gaussian.

    Examples:
        >>> import measureformer as mf
        >>> mean = mf.Attention.from_matrices([[0.0]], [[1.0]])
        >>> path = flow(mean, mf.Measure([0.0, 2.0]), 1.0)
        >>> [round(x, 2) for x in path[-1].points.ravel().tolist()]
        [1.72, 3.72]
        >>> field = AttentionField(A=[[0.0]], B=[[1.0]], V=[[1.0]])
        >>> path = flow(field, Gaussian(0.0, 1.0), [0.25, 1.0])
        >>> print(path.states.cov.ravel().round(2), path.blow_up_time.round(2))
        [ 2. inf] 0.5
    """
    if isinstance(start, Gaussian):
        require_type(AttentionField, field=field)
        follow, steps = _follow_gaussian, _GAUSSIAN_STEPS
    else:
        require_measure(start, "start")
        if not isinstance(field, Layer):
            raise TypeError(
                f"field must be a Layer, but got {type(field).__name__}; subclass mf.Layer."
            )
        follow, steps = _follow_tokens, _TOKEN_STEPS
    steps = steps if max_steps is None else max_steps
    return follow(field, start, checked_times(times, tolerance, steps), tolerance, steps)


@functools.partial(jax.jit, static_argnames=("tolerance", "max_steps"))
def _follow_tokens(
    field: Layer, mu: Measure, times: jax.Array, tolerance: float | None, max_steps: int
) -> Flow:
    output = jax.eval_shape(lambda: field(mu).points)
    if output.shape != mu.points.shape:
        raise ValueError(
            f"The field gives velocities {output.shape} for tokens {mu.points.shape}; "
            "use a layer that keeps the dimension."
        )
    dtype = jnp.result_type(output, mu.log_weights)
    real = jnp.isfinite(mu.log_weights)[:, None]

    def velocity(x: jax.Array) -> jax.Array:
        # Padding stays put, so it can neither blow up nor shorten the steps.
        return jnp.where(real, field(mu.replace(points=x)).points, 0).astype(dtype)

    def size(x: jax.Array) -> jax.Array:
        return jnp.max(jnp.where(real, jnp.abs(x), 0))

    times = times.astype(dtype)
    solution = integrate(velocity, size, mu.points.astype(dtype), times, tolerance, max_steps)
    states = jax.vmap(lambda points: mu.replace(points=points))(solution.states)
    return Flow(times, states, solution.reached, solution.blow_up_time)


@functools.partial(jax.jit, static_argnames=("tolerance", "max_steps"))
def _follow_gaussian(
    field: AttentionField,
    start: Gaussian,
    times: jax.Array,
    tolerance: float | None,
    max_steps: int,
) -> Flow:
    if field.b.shape != start.mean.shape:
        raise ValueError(
            f"The field has dimension {len(field.b)}, but the Gaussian's mean has shape "
            f"{start.mean.shape}."
        )
    dtype = jnp.result_type(jnp.float32, *jax.tree.leaves((field, start)))

    # We follow a factor F with Σ = F Σ₀ Fᵀ, so Σ keeps its sign and rank, and has no units.
    def covariance(factor: jax.Array) -> jax.Array:
        return factor @ start.cov @ factor.mT

    def velocity(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        mean, factor = state
        Y = field.A + field.V @ covariance(factor) @ field.B
        return (Y + field.V) @ mean + field.b, Y @ factor

    def size(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        return jnp.trace(covariance(state[1]))

    times = times.astype(dtype)
    state = start.mean.astype(dtype), jnp.eye(len(start.mean), dtype=dtype)
    with jax.default_matmul_precision("highest"):
        solution = integrate(velocity, size, state, times, tolerance, max_steps)
        means, factors = solution.states
        covs = jax.vmap(covariance)(jnp.where(jnp.isfinite(factors), factors, 0))
    reached = solution.reached & jnp.isfinite(covs).all(axis=(1, 2))
    states = start.replace(mean=mask(means, reached), cov=mask(covs / 2 + covs.mT / 2, reached))
    return Flow(times, states, reached, solution.blow_up_time)
