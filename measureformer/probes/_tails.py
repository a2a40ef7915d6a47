"""The sub-Gaussian class of a cloud, as it passes through a model."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from measureformer import bounds
from measureformer._base import PROVEN, REFERENCE, WITNESSED, Result, axes
from measureformer.core import Cloud, Layer, Measure, Transformer, require_measure, walk
from measureformer.probes._checks import require_host_map
from measureformer.probes._maps import Calls, Map, precise, support, widen

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ALPHAS = (1.25, 1.5, 2.0, 4.0, 8.0, 16.0, 64.0, 256.0)


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tails(Result):
    """The least β for which a cloud is in SG(α, β), at its input and after each layer.

    Attributes:
        alphas: The values of α, `[k]`.
        beta: The exact β(α), `[layers + 1, k]`. Row 0 is the input.
        log_bound: The log of a proven bound on it, of the same shape, which holds for every input
            with this one's β(α). It is infinite where nothing is proven.
        warnings: Why a bound or a measurement is missing, as sentences.
    """

    alphas: np.ndarray
    beta: np.ndarray
    log_bound: np.ndarray
    warnings: tuple[str, ...] = ()

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw β against α for each layer, darker with depth, and the bounds dashed."""
        ax = axes(ax)
        with np.errstate(divide="ignore"):
            exact, proven = np.log10(self.beta), self.log_bound / math.log(10)
        ax.plot(self.alphas, exact[0], color=REFERENCE, label="input")
        depth = len(exact) - 1
        for layer in range(1, depth + 1):
            style: dict[str, Any] = {"alpha": 0.25 + 0.75 * layer / depth}
            name = f"after layer {layer}" if layer in (1, depth) else ""
            ax.plot(self.alphas, exact[layer], color=WITNESSED, label=name, **style)
            if np.isfinite(proven[layer]).any():
                label = name and f"proven {name}"
                ax.plot(self.alphas, proven[layer], "--", color=PROVEN, label=label, **style)
        if np.any(proven[np.isfinite(proven)] > 20):
            ax.set_yscale("symlog", linthresh=10, linscale=2)
            ax.yaxis.set_major_formatter("{x:g}")
        ax.set(xlabel="α", ylabel="log₁₀ β", xscale="log")
        ax.legend(frameon=False, fontsize="small")
        return ax


def tails(f: Map, mu: Measure, *, alphas: Sequence[float] = _ALPHAS) -> Tails:
    """Measure how `f` changes the tails of `mu`, beside what is proven.

    SG(α, β) holds the measures with μ(|x| > r) ≤ α exp(−r²/β). For a cloud, the least such β is

        β(α) = maxᵢ |xᵢ|² / log(α / Sᵢ),    Sᵢ = μ(|x| ≥ |xᵢ|).

    This is exact. Every cloud has a finite β, so the curve is no test of the law behind it: a heavy
    tail shows as a β that keeps growing with the sample. The bound is `bounds.subgaussian`.

    Args:
        f: Any callable from a Measure to a Measure, run in float64. A `Transformer` is followed
            through `f[0]`, `f[1]` and so on; anything else counts as one layer.
        mu: The input.
        alphas: The values of α, each above 1.

    Examples:
        >>> import measureformer as mf
        >>> result = tails(mf.Linear([[3.0]]), Measure([-1.0, 1.0]), alphas=[math.e])
        >>> print(result.beta.ravel(), np.exp(result.log_bound).round(6).ravel())
        [1. 9.] [1. 9.]
    """
    require_measure(mu)
    require_host_map("tails", f, mu, alphas)
    grid = np.atleast_1d(np.asarray(alphas, float))
    if grid.ndim != 1 or grid.size == 0 or not np.all((grid > 1) & (grid < math.inf)):
        raise ValueError(f"alphas must be one or more finite numbers above 1, but got {alphas}.")
    layers = list(walk.blocks(f))
    with precise():
        mu = widen(mu)
        curves = [_curve(support(mu), grid)]
        for layer in layers:
            mu = Calls(layer)(mu)
            curves.append(_curve(support(mu), grid))
    beta = np.array(curves)
    log_bound, warnings = _bounds(layers, grid, beta[0])
    broken = np.flatnonzero(~np.isfinite(beta).all(axis=1))
    if broken.size:
        warnings.append(f"The tokens overflow or hold NaN after layer {broken[0]}.")
    return Tails(alphas=grid, beta=beta, log_bound=log_bound, warnings=tuple(warnings))


def least_beta(mu: Measure, alpha: float) -> float:
    """Return the least β for which `mu` is in SG(`alpha`, β)."""
    return float(tails(Transformer(), mu, alphas=[alpha]).beta[0, 0])


def _curve(cloud: Cloud, alphas: np.ndarray) -> np.ndarray:
    squares = np.einsum("nd,nd->n", cloud.points, cloud.points)
    order = np.argsort(-squares)
    # Among tied atoms the last has the whole tail, and so attains the maximum.
    log_tail = np.minimum(np.logaddexp.accumulate(cloud.log_weights[order]), 0)
    return np.max(squares[order] / (np.log(alphas)[:, None] - log_tail), axis=1)


def _bounds(layers: list[Any], alphas: np.ndarray, beta: np.ndarray) -> tuple[Any, list[str]]:
    log_bound = np.full((len(layers) + 1, len(alphas)), np.inf)
    beta = np.maximum(beta, np.finfo(float).tiny)  # a point mass at 0 is in every class
    log_bound[0] = np.log(beta)
    if not all(isinstance(layer, Layer) for layer in layers):
        return log_bound, ["Nothing is proven for a callable that is not one of our layers."]
    for depth in range(1, len(layers) + 1):
        model = Transformer(*layers[:depth])
        try:
            log_bound[depth] = [
                bounds.subgaussian(model, beta=float(b), alpha=float(a)).log_beta
                for a, b in zip(alphas, beta, strict=True)
            ]
        except bounds.NotCovered as reason:
            return log_bound, [f"No bound on the tails is proven from layer {depth} on. {reason}"]
    return log_bound, []
