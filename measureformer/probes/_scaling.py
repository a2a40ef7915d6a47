"""A power law fitted to measurements."""

import dataclasses
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np

from measureformer._base import FITTED, WITNESSED, Result, axes, require_sizes, tick_at
from measureformer.core import Measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scaling(Result):
    """The fitted estimate y ≈ C · x^exponent, and the measurements behind it.

    For `sample_complexity`, x is the sample size and y the mean error. For `holder` and `modulus`,
    x is an upper bound on a pair's W1 distance and y a lower bound on that of its images, so each
    y / x is witnessed. They are kept as logarithms, since they may be too small for a float.

    Attributes:
        exponent: The least-squares slope of log y on log x; for `holder`, at least 0. It is NaN if
            fewer than two measurements could be used, and `warnings` then says why.
        interval: A 95% interval for that slope over this range of x. That of `holder` is widened
            to cover the gap between that slope and its limit; the others are not.
        log_constant: log C.
        log_x: `[k]`.
        log_y: `[k]`.
        x_label: What x is.
        y_label: What y is.
        pairs: The pair of measures behind each measurement, if there is one.
        warnings: Reasons to read the fit with care, as sentences.
    """

    exponent: float
    interval: tuple[float, float]
    log_constant: float
    log_x: np.ndarray
    log_y: np.ndarray
    x_label: str
    y_label: str
    pairs: tuple[tuple[Measure, Measure], ...] = dataclasses.field(default=(), repr=False)
    warnings: tuple[str, ...] = ()

    @property
    def x(self) -> np.ndarray:
        """The measurements' x, `[k]`."""
        return np.exp(self.log_x)

    @property
    def y(self) -> np.ndarray:
        """The measurements' y, `[k]`."""
        return np.exp(self.log_y)

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the measurements and the fitted line, on logarithmic axes."""
        ax = axes(ax)
        logs = np.array([self.log_x, self.log_y, self.log_constant + self.exponent * self.log_x])
        if np.all(np.abs(logs[:2]) < 600):
            x, y, line = np.exp(logs)
            ax.set(xlabel=self.x_label, ylabel=self.y_label, xscale="log", yscale="log")
            if np.ptp(self.log_x) < math.log(1000):
                tick_at(ax, [x.min(), x.max()], "{:.4g}")
        else:
            x, y, line = logs / math.log(10)
            ax.set(xlabel=f"log₁₀ of {self.x_label}", ylabel=f"log₁₀ of {self.y_label}")
        ax.plot(x, y, "o", color=WITNESSED, label="witnessed" if self.pairs else "measured")
        if math.isfinite(self.exponent):
            low, high = self.interval
            label = f"fitted slope {self.exponent:.3f} ({low:.3f} to {high:.3f})"
            label = label if math.isfinite(high) else "slope not resolved"
            ax.plot(x, line, color=FITTED, label=label)
        ax.legend(frameon=False)
        return ax


def distinct_sizes(sizes: Iterable[int]) -> list[int]:
    """Return positive integers in order, each once."""
    given = list(sizes) if isinstance(sizes, Iterable) else [sizes]
    require_sizes(**{f"sizes[{k}]": size for k, size in enumerate(given)})
    return sorted({int(size) for size in given})


def fit_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return the least-squares slope and intercept, or NaN without two different x."""
    if len(np.unique(x)) < 2:
        return math.nan, math.nan
    slope = float(slope_weights(x) @ y)
    return slope, float(y.mean() - slope * x.mean())


def slope_interval(x: np.ndarray, y: np.ndarray) -> tuple[float, float]:
    """Return Student's 95% interval for the slope, from the scatter about the line."""
    from scipy.special import stdtrit

    (slope, intercept), freedom = fit_line(x, y), len(x) - 2
    if math.isnan(slope):
        return math.nan, math.nan
    if freedom == 0:
        return -math.inf, math.inf
    scatter = np.linalg.norm(y - intercept - slope * x) / math.sqrt(freedom)
    half = float(stdtrit(freedom, 0.975) * np.linalg.norm(slope_weights(x)) * scatter)
    return slope - half, slope + half


def slope_weights(x: np.ndarray) -> np.ndarray:
    """Return the vector whose product with y is the least-squares slope of y on x."""
    centred = x - x.mean()
    return centred / (centred @ centred)
