"""A pair of measures that attains a ratio."""

import dataclasses
from typing import TYPE_CHECKING

import numpy as np

from measureformer.core import Cloud, Measure
from measureformer.probes._distance import POWERS, witnessed_ratio
from measureformer.probes._maps import Map, apply_reference, as_pytree, precise
from measureformer.results._figures import REFERENCE, WITNESSED, axes
from measureformer.results._serial import Result

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Witness(Result):
    """A witnessed lower bound on a Lipschitz constant, with the pair that attains it.

    The pair is in float64, and may differ by less than float32 can resolve. Layers and `w1` keep
    that precision; run your own code on it inside `jax.enable_x64(True)`.

    Attributes:
        ratio: W(f(mu), f(nu)) / W(mu, nu) by exact transport, rounded down.
        derivative: The limit of that ratio as the move shrinks, by differentiation. The two agree
            to 0.2% unless `f` changes weights, or moves its output by less than float64 resolves.
        token: The atom that moves. In W2, where all move, the one that takes most of the move;
            for a ghost, the nearest atom.
        metric: "w1" or "w2".
        moves: The kind of move that was searched.
        radius: The ball about the origin that holds the pair, if there is one.
        screened: Whether some tokens were passed over on an estimate, and not tried one by one.
        mu: The measure before the move. A sliver, if there is one, is its last atom. If the probed
            measure lies on a kink of `f`, this one may lie just beside it.
        nu: The measure after it, with the same weights.
    """

    ratio: float
    derivative: float
    token: int
    metric: str
    moves: str
    radius: float | None
    screened: bool
    mu: Measure = dataclasses.field(repr=False)
    nu: Measure = dataclasses.field(repr=False)

    def verify(self, f: Map) -> float:
        """Recompute the ratio for `f` on this pair, by dense attention in float64."""
        with precise():
            f = as_pytree(f)
            outputs = apply_reference(f, self.mu), apply_reference(f, self.nu)
            return witnessed_ratio((self.mu, self.nu), outputs, POWERS[self.metric])

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the first two coordinates of the cloud, and the largest move, magnified if small."""
        ax = axes(ax)
        x, y = Cloud.with_padding(self.mu).points, Cloud.with_padding(self.nu).points
        weights = Cloud.with_padding(self.mu).weights
        flat = x.shape[1] == 1
        mover = self.token if self.moves == "particle" else -1
        if self.metric == "w2" and not np.array_equal(x[:-1], y[:-1]):
            mover = self.token  # no split did better than moving the atoms whole
        x, y = (np.c_[z, weights] if flat else z[:, :2] for z in (x, y))
        start, move = x[mover], y[mover] - x[mover]
        length, visible = np.linalg.norm(move), 0.1 * np.ptp(x[weights > 0], axis=0).max()
        end = start + move * (visible / length if 0 < length < visible else 1)
        real, sizes = x[weights > 0], 4 + 16 * weights[weights > 0] / weights.max()
        ax.scatter(real[:, 0], real[:, 1], sizes, color=REFERENCE, alpha=0.5, linewidths=0)
        ax.scatter(*start, color=WITNESSED, label=f"token {self.token}", zorder=3)
        ax.annotate("", end, start, arrowprops={"arrowstyle": "->", "color": WITNESSED, "lw": 1.5})
        ax.update_datalim([end])
        ax.set(
            xlabel="coordinate 0",
            ylabel="weight" if flat else "coordinate 1",
            title=f"Worst {self.moves} move in {self.metric.upper()}: ratio {self.ratio:.4g}",
        )
        ax.legend(frameon=False)
        return ax
