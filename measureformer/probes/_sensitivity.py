"""How far the output moves against how far the tokens do: attacks below, a certificate above."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal

import jax
import numpy as np

from measureformer import bounds
from measureformer._base import PROVEN, REFERENCE, WITNESSED, Result, axes, require_numbers, track
from measureformer.core import Cloud, Layer, Measure, require_measure
from measureformer.probes._attack import Attack, furthest
from measureformer.probes._checks import USE_BOUNDS, require_host, require_host_map
from measureformer.probes._maps import Map, precise, with_dtype
from measureformer.probes._search import Search

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MARGINS = (3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1)
_HEADROOM = 1e3  # how far above the attacks a figure follows the certificate


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Sensitivity(Result):
    """At each of k margins, a band that holds the furthest that the output can move in W1.

    Attributes:
        margins: `[k]`, in increasing order.
        lower: `[k]`, witnessed: an attack within the margin moves the output this far.
        upper: `[k]`, proven: no move within the margin moves it further. It is inf where nothing
            is known.
        metric: "winf" or "w1", in which the margins are measured.
        radius: The ball about the origin that holds the moves, if there is one.
        reason: Why `upper` is inf, or None if it is finite throughout.
        attacks: The attack behind each entry of `lower`. `to_dict` leaves them out.
    """

    margins: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    metric: str
    radius: float | None
    reason: str | None
    attacks: tuple[Attack, ...] = dataclasses.field(repr=False, metadata={"json": False})

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw output distance against input distance on log-log axes, with the band shaded."""
        ax = axes(ax)
        ax.set(xscale="log", yscale="log")
        seen, known = self.lower > 0, np.isfinite(self.upper) & (self.upper > 0)
        values = np.r_[self.lower[seen], self.upper[known]]
        bottom, top = (values.min(), values.max()) if values.size else (0.1, 1.0)
        # A vacuous certificate leaves by the top, and does not flatten the rest.
        top = min(top, _HEADROOM * self.lower.max()) if seen.any() else top
        bottom, top = min(bottom, top) / 2, 2 * top
        if known.any():
            upper = np.minimum(self.upper, 1e30 * top)
            band = np.maximum(self.lower, bottom), np.where(known, upper, 1e30 * top)
            ax.fill_between(self.margins, *band, color=REFERENCE, alpha=0.15, linewidth=0)
            label = "proven: never more"
            ax.plot(self.margins[known], upper[known], "v-", color=PROVEN, ms=4, label=label)
        label = "witnessed: an attack" + ("" if known.any() else " (no proven bound)")
        ax.plot(self.margins[seen], self.lower[seen], "^-", color=WITNESSED, ms=4, label=label)
        ax.set(
            xlabel="distance that each token may move" if self.metric == "winf" else "W1 budget",
            ylabel="W1 between outputs",
            xlim=(self.margins[0] / 1.5, self.margins[-1] * 1.5),
            ylim=(bottom, top),
        )
        ax.legend(frameon=False, loc="best")
        return ax


def sensitivity(
    key: jax.Array,
    f: Map,
    mu: Measure,
    *,
    margins: Any = None,
    metric: Literal["winf", "w1"] = "winf",
    freeze: Sequence[int] | None = None,
    radius: float | None = None,
    queries: Measure | None = None,
    seconds: float = 300.0,
    restarts: int | None = None,
) -> Sensitivity:
    """Bracket how far the output can move, at each of several margins.

    `attack` gives the lower curve, with one compilation for all margins, and each margin starts
    from the best moves of the one before. `bounds.output_distance` gives the upper curve if `f` is
    a layer that it covers. Otherwise `.upper` is inf, and `.reason` says why.

    Args:
        key: A random key.
        f: Any map from a Measure to a Measure.
        mu: The tokens.
        margins: Positive distances, which are sorted. By default there are eight, from 3e-5 to 0.1
            times the power of ten nearest to the tokens' distance from their mean.
        metric: "winf" or "w1", as in `attack`.
        freeze: Indices of atoms that may not move.
        radius: Keep the moves in this ball about the origin. Under "w1" attention has in general
            no finite bound without one.
        queries: The fixed queries of cross-attention, if `f` is a layer and `mu` its context.
        seconds: Skip a certificate that would take longer than this.
        restarts: The attacks' effort, as in `attack`.

    Examples:
        >>> import measureformer as mf
        >>> double, mu = mf.Linear([[2.0]]), mf.Measure([0.0, 1.0])
        >>> curve = sensitivity(jax.random.key(0), double, mu, margins=[0.01, 0.1])
        >>> print(curve.lower.round(3), curve.upper.round(3))
        [0.02 0.2 ] [0.02 0.2 ]
    """
    require_measure(mu)
    require_host("sensitivity", margins, queries, radius, seconds, instead=USE_BOUNDS)
    require_host_map("sensitivity", f, mu, key, instead=USE_BOUNDS)
    require_numbers(seconds=seconds)
    if not seconds >= 0:
        raise ValueError(f"seconds must not be negative, but got {seconds}.")
    curve = attack_curve(
        key,
        _with_queries(f, queries),
        mu,
        _margins(margins, mu),
        metric=metric,
        radius=radius,
        freeze=freeze,
        restarts=restarts,
    )
    return certified_curve(curve, f, mu, freeze=freeze, queries=queries, seconds=seconds)


def attack_curve(
    key: jax.Array,
    f: Map,
    mu: Measure,
    margins: np.ndarray,
    *,
    metric: str = "winf",
    radius: float | None = None,
    freeze: Sequence[int] | None = None,
    restarts: int | None = None,
) -> Sensitivity:
    """The witnessed half of `sensitivity`, at sorted margins."""
    with precise():
        search = Search(key, f, mu, metric=metric, radius=radius, freeze=freeze, restarts=restarts)
        attacks = [furthest(search, margin) for margin in track(margins.tolist(), "attacks")]
        if metric == "w1":
            # The best places for slivers are narrow peaks, which a later margin may find first.
            for k in reversed(range(len(margins) - 1)):
                attacks[k] = _further(attacks[k], furthest(search, margins[k], fresh=False))
    # A move within one margin is within all that follow.
    attacks = list(itertools.accumulate(attacks, _further))
    return Sensitivity(
        margins=margins,
        lower=np.array([found.distance for found in attacks]),
        upper=np.full(len(margins), math.inf),
        metric=metric,
        radius=search.radius,
        reason="No certificate was asked for.",
        attacks=tuple(attacks),
    )


def certified_curve(curve: Sensitivity, f: Map, mu: Measure, **options: Any) -> Sensitivity:
    """Add the proven half. The options are those of `bounds.output_distance`."""
    options |= {"metric": curve.metric, "radius": curve.radius or math.inf}
    upper, reason = _certificate(f, mu, curve.margins, **options)
    return dataclasses.replace(curve, upper=upper, reason=reason)


def _further(first: Attack, second: Attack) -> Attack:
    return second if second.distance > first.distance else first


def _certificate(
    f: Map, mu: Measure, margins: np.ndarray, **options: Any
) -> tuple[np.ndarray, str | None]:
    nothing = np.full(len(margins), math.inf)
    if not isinstance(f, Layer):
        return nothing, (
            "f is a plain callable, and a proof reads a model's layers. Pass the layer itself, "
            "with queries= for cross-attention."
        )
    try:
        upper = np.asarray(bounds.output_distance(f, mu, margin=margins, **options), np.float64)
    except bounds.NotCovered as refusal:
        return nothing, str(refusal)
    upper = np.where(np.isnan(upper), math.inf, upper)
    if np.isfinite(upper).all():
        return upper, None
    reason = f"No finite bound is known at a margin of {margins[np.isinf(upper)][0]:.3g}."
    if options["metric"] == "w1" and options["radius"] == math.inf:
        reason += " A W1 budget can carry a sliver any distance; pass a radius to limit it."
    return upper, reason


def default_margins(mu: Measure) -> np.ndarray:
    """Return eight round distances, in proportion to the cloud's size."""
    cloud = Cloud.of(mu)
    deviations = np.sum((cloud.points - cloud.weights @ cloud.points) ** 2, axis=1)
    size = math.sqrt(cloud.weights @ deviations)
    power = round(math.log10(size if size > 1e-12 * cloud.radius else cloud.radius or 1))
    return np.array([float(f"{margin * 10.0**power:.0e}") for margin in _MARGINS])


def _margins(margins: Any, mu: Measure) -> np.ndarray:
    if margins is None:
        return default_margins(mu)
    given = np.atleast_1d(margins)
    numbers = given.ndim == 1 and given.size and given.dtype.kind in "fiu"
    if not (numbers and np.all((given > 0) & (given < math.inf))):
        raise ValueError(f"margins must list finite, positive distances, but got {margins!r}.")
    return np.sort(given.astype(float))


def _with_queries(f: Map, queries: Measure | None) -> Map:
    if queries is None:
        return f
    require_measure(queries, "queries")
    if not isinstance(f, Layer):
        raise TypeError(
            f"queries needs f to be a Layer, but f is a {type(f).__name__}. Pass the layer, or fix "
            "the queries yourself: lambda mu: layer(mu, queries)."
        )
    return jax.tree_util.Partial(_of_context, f, queries)


def _of_context(layer: Layer, queries: Measure, mu: Measure) -> Measure:
    return layer(mu, with_dtype(queries, mu.points.dtype))
