"""A search of the sub-Gaussian class for the pairs that a map pulls furthest apart."""

import dataclasses
import math

import jax
import numpy as np

from measureformer.core import Cloud, Measure
from measureformer.core._pointwise import require_sizes
from measureformer.core._random import generator
from measureformer.probes import _rounding
from measureformer.probes._holder_search import LEVELS, Family, Search
from measureformer.probes._maps import Calls, Map, precise, support
from measureformer.probes._modulus import fit_pairs
from measureformer.probes._scaling import Scaling, fit_line

_FLAT = 0.02  # a slope known to be this near 0 shows a jump


def holder(
    key: jax.Array, f: Map, *, dim: int, beta: float, alpha: float = 2.0, steps: int | None = None
) -> Scaling:
    """Search SG(α, β) for the worst pairs at each distance, and fit their Hölder exponent.

    The class holds the measures with μ(|x| > r) ≤ α exp(−r²/β). Each pair has three atoms: a heavy
    one at the origin, a *sliver* that leaves the origin in ν only, and a *listener* as heavy as the
    class allows at its radius. For 16 distances from √β e⁻⁴ to √β e⁻⁶⁴, hill-climbing places the
    sliver and the listener. It only calls `f`, in float64, and needs no derivatives.

    Each pair's ratio is witnessed as in `modulus`. The exponent is a fitted estimate over the
    smaller distances at which rounding hides nothing. A search can miss worse pairs, more easily as
    `dim` grows, so the true exponent may be lower; `bounds.holder_exponent` bounds it from below.
    The interval allows for the slow approach of the slope to its limit. If the pairs follow no
    power law, it is (0, inf), and `.warnings` says that the exponent is not resolved.

    Args:
        key: A random key.
        f: Any callable from a Measure to a Measure. If JAX can trace it, it runs in batches.
        dim: The dimension of its input.
        beta: The class's scale: 2σ² for a normal law of variance σ².
        alpha: The class's constant, at least 1.
        steps: The effort; each step calls `f` on 1,024 measures. By default 400, which takes
            seconds for a small model, or 15 if JAX cannot trace `f`.

    Returns:
        The fit, with the worst pairs in `.pairs`, as float64.

    Examples:
        >>> import measureformer as mf
        >>> layer = mf.Residual(mf.Attention.from_matrices([[-2.0]], [[1.0]]))
        >>> found = holder(jax.random.key(0), layer, dim=1, beta=1.0, steps=20)
        >>> abs(found.exponent - 1 / 4) < 0.03
        True
    """
    require_sizes(dim=dim, steps=1 if steps is None else steps)
    if not 0 < beta < math.inf or not 1 <= alpha < math.inf:
        raise ValueError(
            f"SG(α, β) needs finite alpha ≥ 1 and beta > 0, but got alpha={alpha} and beta={beta}."
        )
    call, family = Calls(f), Family(int(dim), float(alpha), float(beta))
    rng = generator(key)
    with precise():
        typical = Measure(math.sqrt(beta) * rng.normal(size=(3, dim)))
        rounding = _rounding.relative_rounding(call, typical)
        # Outputs near the origin may be differences of larger numbers, and inherit their error.
        least_size = np.nan_to_num(_rounding.size(support(call(typical))), posinf=0.0)
        search = Search(call, family, rounding, least_size)
        best = search.run(rng, steps or (400 if call.traceable else 15))
        mu, nu = family.pairs(best.codes[:, None])
        pairs = [(_measure(mu, level), _measure(nu, level)) for level in _window(best.resolved)]
        fit = _in_the_limit(fit_pairs(call, pairs, rounding), math.sqrt(beta))
    return dataclasses.replace(fit, warnings=(*search.warnings(), *fit.warnings))


def _in_the_limit(fit: Scaling, unit: float) -> Scaling:
    """Widen the interval by what a slowly varying factor beside the power law adds to the slope.

    At distance e⁻ᴸ the sliver and the listener lie about √L from the origin, so their radii can
    leave a factor of L or of 1/L. Scores that are linear in a radius leave an exponential of √L,
    whose size is unknown and is fitted.
    """
    if math.isnan(fit.exponent):
        return fit
    levels, (low, high) = math.log(unit) - fit.log_x, fit.interval
    is_flat = low > -_FLAT and high < _FLAT
    bias = fit_line(levels, np.log(levels))[0]
    low, high = low - bias, high + bias
    if len(levels) > 4:
        terms = np.column_stack([fit.log_x, np.sqrt(levels), np.ones_like(levels)])
        limit = float(np.linalg.lstsq(terms, fit.log_y)[0][0])
        low, high = min(low, limit), max(high, limit)
    if fit.exponent < 0:  # Outputs cannot grow apart without limit as their inputs meet.
        fit = dataclasses.replace(fit, exponent=0.0, log_constant=float(fit.log_y.mean()))
    if low > 0 or is_flat:
        return dataclasses.replace(fit, interval=(max(low, 0.0), max(high, bias)))
    warning = (
        "The exponent is not resolved: over the distances that could be searched, closer inputs "
        "gave no steadily closer outputs."
    )
    return dataclasses.replace(fit, interval=(0.0, math.inf), warnings=(*fit.warnings, warning))


def _window(resolved: np.ndarray) -> np.ndarray:
    """Return the resolved levels from half the deepest on, or the last three if that is more."""
    levels = np.flatnonzero(resolved)
    if len(levels) <= 3:
        return levels
    return levels[LEVELS[levels] >= min(LEVELS[levels[-1]] / 2, LEVELS[levels[-3]])]


def _measure(batch: Cloud, level: int) -> Measure:
    return Measure(batch.points[level, 0], log_weights=batch.log_weights[level, 0])
