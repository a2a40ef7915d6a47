"""The result of `flow`."""

from __future__ import annotations

import dataclasses
import operator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer.control._gaussian import Gaussian
from measureformer.core import Measure
from measureformer.results._figures import axes
from measureformer.results._serial import Result, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ELLIPSES = 6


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
