"""How far data sets lie from one another in W1, and how risk follows that distance."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from measureformer._base import FITTED, WITNESSED, Result, axes, literal
from measureformer.core import Measure, require_measure
from measureformer.probes._checks import require_host
from measureformer.probes._maps import precise
from measureformer.transport import w1

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Shift(Result):
    """The W1 distance from a source data set to each of k targets, and the risk on them.

    The last four fields are None if no `risk` was given.

    Attributes:
        names: The targets' names.
        distance: `[k]`, W1 between the samples' features: the midpoint of the next two.
        lower: `[k]`, proven lower bounds on it.
        upper: `[k]`, proven upper bounds on it.
        source_risk: The risk R_S on the source.
        risk: `[k]`, the risk R_T on each target.
        constant: The least K with |R_T − R_S| ≤ K · W1 on these targets. It is fitted: another
            target may need more. It is infinite if the risk moved and the features did not.
        correlation: Spearman's correlation of risk with distance over the targets; NaN if either
            is constant.
    """

    names: tuple[str, ...]
    distance: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    source_risk: float | None = None
    risk: np.ndarray | None = None
    constant: float | None = None
    correlation: float | None = None

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw risk against distance under the fitted line, or the distances alone."""
        ax = axes(ax)
        names = [literal(name) for name in self.names]
        if self.risk is None or self.source_risk is None or self.constant is None:
            ax.barh(names, self.distance, color=WITNESSED)
            ax.set(xlabel="W1 from the source")
            return ax
        ax.plot([0, *self.distance], [self.source_risk, *self.risk], "o", color=WITNESSED)
        for name, distance, risk in zip(names, self.distance, self.risk, strict=True):
            ax.annotate(name, (distance, risk), xytext=(5, -9), textcoords="offset points")
        if np.isfinite(self.constant):
            ends = np.array([0, self.distance.max()])
            label = f"fitted, K = {self.constant:.3g}"
            ax.plot(ends, self.source_risk + self.constant * ends, "--", color=FITTED, label=label)
            ax.legend()
        ax.set(xlabel="W1 from the source", ylabel="risk")
        return ax


def shift(
    source: Any,
    targets: Any,
    *,
    features: Callable[[Any], Any] | None = None,
    risk: Callable[[Any], Any] | None = None,
    standardize: bool = True,
) -> Shift:
    """Measure W1(Φ#source, Φ#target) under features Φ, and set the risk against it.

    If the loss is a K-Lipschitz function of Φ up to ε, then |R_T − R_S| ≤ K · W1 + 2ε (Zhang et
    al., arXiv:2605.19944; see `bounds.shifted_risk`). This measures both sides and fits K. Two
    samples of one law are a positive distance apart, so include a second sample of the source
    among the targets to see that floor. The size limit of `w1` applies to distinct feature vectors.

    Args:
        source: A data set: any sequence of examples, or a `Measure`, whose atoms are examples.
        targets: Another data set, or a mapping from names to several.
        features: Φ, from one example to a number or a vector. By default an example is its own.
        risk: From a whole data set to its risk, or to one loss per example.
        standardize: Divide each feature by its s.d. over all the sets, each set counting equally.
            Distances then depend on which targets are given together.

    Examples:
        >>> from measureformer import probes
        >>> found = probes.shift(
        ...     ["a", "bb"], {"longer": ["ccc", "dddd"]}, features=len, standardize=False,
        ...     risk=lambda words: [len(word) / 10 for word in words])
        >>> print(found.distance.round(3), round(found.constant, 3))
        [2.] 0.1
    """
    named = dict(targets) if isinstance(targets, Mapping) else {"target": targets}
    if not named:
        raise ValueError("targets is empty; give at least one data set.")
    sets = [("source", source), *named.items()]
    require_host("shift", [data for _, data in sets if isinstance(data, Measure | jax.Array)])
    clouds = [_cloud(name, data, features) for name, data in sets]
    dims = [points.shape[1] for points, _ in clouds]
    if len(set(dims)) > 1:
        raise ValueError(f"Every data set needs the same number of features, but they have {dims}.")
    centre, scale = _pooled_moments(clouds) if standardize else (0.0, 1.0)
    with precise():
        mu, *others = (_distinct((points - centre) / scale, mass) for points, mass in clouds)
        brackets = [w1(mu, nu, method="exact") for nu in others]
        lower, upper = np.array([[float(b.lower), float(b.upper)] for b in brackets]).T
    found = Shift(
        names=tuple(map(str, named)), distance=(lower + upper) / 2, lower=lower, upper=upper
    )
    if risk is None:
        return found

    risks = np.array(
        [
            _mean(name, risk(data), mass)
            for (name, data), (_, mass) in zip(sets, clouds, strict=True)
        ]
    )
    change = np.abs(risks[1:] - risks[0])
    # Reordering a data set moves its mean by rounding, which must not count as a change.
    moved = change > 1e-6 * np.abs(risks).max()
    with np.errstate(divide="ignore"):
        ratios = change[moved] / np.where(lower > 0, found.distance, 0)[moved]
    return dataclasses.replace(
        found,
        source_risk=float(risks[0]),
        risk=risks[1:],
        constant=float(ratios.max(initial=0)),
        correlation=_spearman(found.distance, risks[1:]),
    )


def _cloud(name: str, data: Any, features: Callable | None) -> tuple[np.ndarray, np.ndarray]:
    """Return a data set's features `[n, d]` and masses `[n]`."""
    mass = None
    if isinstance(data, Measure):
        require_measure(data, name)
        data, mass = np.asarray(data.points), np.exp(np.asarray(data.log_weights, float))
    if isinstance(data, str | bytes) or not hasattr(data, "__len__"):
        raise TypeError(f"{name!r} must be a list or array of examples, not {type(data).__name__}.")
    if len(data) == 0:
        raise ValueError(f"The data set {name!r} is empty.")
    rows = data if features is None else [features(example) for example in data]
    try:
        points = np.asarray(rows, dtype=float).reshape(len(data), -1)
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The features of {name!r} are not numeric vectors of one length. Pass features=, a "
            "function from one example to such a vector."
        ) from error
    mass = np.ones(len(points)) if mass is None else mass
    points = np.where(mass[:, None] > 0, points, 0)
    broken = np.flatnonzero(~np.isfinite(points).all(axis=1))
    if broken.size:
        raise ValueError(
            f"Example {broken[0]} of {name!r} has a feature that is NaN or infinite; remove it."
        )
    return points, mass / mass.sum()


def _pooled_moments(clouds: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Any, Any]:
    points, mass = (np.concatenate(parts) for parts in zip(*clouds, strict=True))
    # Measuring from one example makes a constant feature exactly zero, whatever its value.
    origin = points[mass.argmax()]
    mean = np.average(points - origin, axis=0, weights=mass)
    deviation = np.sqrt(np.average((points - origin - mean) ** 2, axis=0, weights=mass))
    return origin + mean, np.where(deviation > 0, deviation, 1)


def _distinct(points: np.ndarray, mass: np.ndarray) -> Measure:
    """Merge equal rows, of which counting features give many."""
    rows, index = np.unique(points, axis=0, return_inverse=True)
    return Measure(rows, np.bincount(index.ravel(), mass))


def _mean(name: str, losses: Any, mass: np.ndarray) -> float:
    losses = np.asarray(losses, dtype=float)
    if losses.shape not in ((), mass.shape):
        raise ValueError(
            f"risk must return a number or one loss per example, but gave shape {losses.shape} "
            f"for the {len(mass)} examples of {name!r}."
        )
    mean = float(losses if losses.ndim == 0 else losses[mass > 0] @ mass[mass > 0])
    if not np.isfinite(mean):
        raise ValueError(f"The risk on {name!r} is {mean}; it must be finite.")
    return mean


def _spearman(x: np.ndarray, y: np.ndarray) -> float:
    from scipy.stats import spearmanr

    return float(spearmanr(x, y).statistic) if np.ptp(x) > 0 and np.ptp(y) > 0 else float("nan")
