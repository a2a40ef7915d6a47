"""`coupling`: the plan and the potentials behind a bracket."""

import dataclasses
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np

from measureformer._base import REFERENCE, Result, axes, keeps_float64
from measureformer.core import Cloud, Measure
from measureformer.transport import _host
from measureformer.transport._bracket import Bracket
from measureformer.transport._cloud_pair import CloudPair
from measureformer.transport._distances import problem, warn_if_open
from measureformer.transport._plans import SparsePlan, totals

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POWERS = {"w1": 1, "w2": 2}
_DRAWN = 2000  # the most moves, and the most atoms of a side, in a plot


@dataclasses.dataclass(frozen=True, eq=False)
class Coupling(Result):
    """A sparse transport plan, with the potentials that prove how near to optimal it is.

    Attributes:
        rows: For each move, the row of μ that it leaves. Moves are sorted by row, then column.
        columns: The row of ν that it reaches.
        masses: Its mass. The masses that leave or reach an atom add up to the atom's weight.
        potentials: f on the rows of μ and g on those of ν, with f + g at most the cost, which is
            |x - y| for W1 and |x - y|² for W2. Both are 0 at padding, which the inequality omits.
        bracket: Contains the distance. The plan attains its upper end, and the potentials'
            value ∫ f dμ + ∫ g dν its lower end, or the squares of these for W2.
        metric: `"w1"` or `"w2"`.
    """

    rows: np.ndarray
    columns: np.ndarray
    masses: np.ndarray
    potentials: tuple[np.ndarray, np.ndarray]
    bracket: Bracket
    metric: str
    _pair: CloudPair
    _plan: SparsePlan  # on the atoms of `_pair`, which has no padding

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw both clouds and the moves between them, and return the axes.

        Clouds on a line are drawn one above the other, and those in over two dimensions along
        their two principal axes. A large plan is shown by 2,000 moves, sampled by mass.
        """
        from matplotlib.collections import LineCollection

        ax, plan = axes(ax), self._plan
        ends, labels = _in_the_plane(*self._pair.clouds)
        drawn, strengths = _sample(plan.mass)
        moves = np.stack([ends[0][plan.rows[drawn]], ends[1][plan.columns[drawn]]], axis=1)
        ax.add_collection(LineCollection(list(moves), colors=REFERENCE, linewidths=1.5 * strengths))
        sides = zip(self._pair.clouds, ends, "μν", ("C0", "C1"), strict=True)
        for cloud, points, name, colour in sides:
            drawn, strengths = _sample(cloud.weights)
            areas = min(36, 8000 / len(drawn)) * strengths
            x, y = points[drawn].T
            ax.scatter(x, y, s=areas, color=colour, label=name, zorder=2, linewidths=0)
        ax.set(xlabel=labels[0], ylabel=labels[1])
        ax.set_title(f"{self.metric.upper()} ≈ {float(self.bracket.value):.4g}")
        if self._pair.source.dim == 1:
            ax.set_yticks([1, 0], ["μ", "ν"])
        else:
            ax.set_aspect("equal", adjustable="datalim")
            ax.legend()
        return ax


@keeps_float64
def coupling(
    mu: Measure,
    nu: Measure,
    *,
    metric: Literal["w1", "w2"] = "w1",
    rtol: float = 1e-3,
    position_cost: float | None = None,
) -> Coupling:
    """Return a sparse plan that moves μ to ν, at a cost proven to be within `rtol` of the least.

    Its size depends on the data, so it does not work under `jax.jit`, `jax.vmap` or `jax.grad`.

    Args:
        mu: A measure.
        nu: Another, in the same dimension.
        metric: The distance that the plan should attain.
        rtol: The relative width of the bracket at which to stop.
        position_cost: Needed if the measures have positions; see `w1`.

    Examples:
        >>> import measureformer as mf
        >>> plan = coupling(mf.Measure([[0, 0], [5, 0]]), mf.Measure([[5, 1], [0, 1]], [1, 3]))
        >>> print(plan.rows, plan.columns, plan.masses)
        [0 1 1] [1 0 1] [0.5  0.25 0.25]
    """
    if metric not in _POWERS:
        raise ValueError(f"Unknown metric {metric!r}; choose from {list(_POWERS)}.")
    strategy, mu, nu, parameters = problem("auto", _POWERS[metric], mu, nu, rtol, position_cost)
    if not strategy.eager:
        raise TypeError(
            "The size of a coupling depends on the data, so it cannot be traced. Call it outside "
            "jit, vmap and grad, or use w1 or w2 there."
        )
    pair, found, bracket = _host.solution(strategy, mu, nu, parameters)
    warn_if_open(bracket, mu, nu, rtol, stacklevel=3)

    plan = _tidied(pair, found.plan)
    source_rows, target_rows = (np.asarray(cloud.rows) for cloud in pair.clouds)
    f, g = np.zeros(len(mu.points)), np.zeros(len(nu.points))
    f[source_rows], g[target_rows] = found.f, found.g
    moves = source_rows[plan.rows], target_rows[plan.columns], plan.mass
    return Coupling(*moves, (f, g), jax.device_put(bracket), metric, pair, plan)


def _tidied(pair: CloudPair, plan: SparsePlan) -> SparsePlan:
    """In order, with each edge once, and without the edges that only rounding made."""
    edges, which = np.unique(plan.rows * len(pair.target) + plan.columns, return_inverse=True)
    mass = totals(which, plan.mass, len(edges)).astype(np.float64)
    rows, columns = np.divmod(edges, len(pair.target))
    lighter = np.minimum(pair.source.masses[rows], pair.target.masses[columns])
    return SparsePlan(rows, columns, mass).take(mass > np.minimum(1e-15, 1e-6 * lighter))


def _in_the_plane(source: Cloud, target: Cloud) -> tuple[list[np.ndarray], tuple[str, str]]:
    """Where to draw each cloud's points, and the names of the two axes."""
    x, y = source.points, target.points
    if source.dim == 1:
        return [np.c_[x, np.ones(len(x))], np.c_[y, np.zeros(len(y))]], ("x", "")
    if source.dim == 2:
        return [x, y], ("first coordinate", "second coordinate")
    both = np.vstack([x, y])
    plane = np.linalg.eigh(np.cov(both.T)).eigenvectors[:, :-3:-1]
    return [x @ plane, y @ plane], ("first principal axis", "second principal axis")


def _sample(masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The items to draw, and how strongly, from 0 to 1."""
    if len(masses) <= _DRAWN:
        return np.arange(len(masses)), masses / masses.max()
    drawn = np.random.default_rng(0).choice(len(masses), _DRAWN, p=masses / masses.sum())
    return drawn, np.full(_DRAWN, 0.4)
