"""A search of the sub-Gaussian class for the pairs that a map pulls furthest apart."""

import dataclasses
import math

import jax
import numpy as np

from measureformer.core import Measure
from measureformer.core._pointwise import require_sizes
from measureformer.core._random import generator
from measureformer.probes import _rounding
from measureformer.probes._calls import Calls
from measureformer.probes._clouds import Cloud, support
from measureformer.probes._holder_search import LEVELS, Family, Search
from measureformer.probes._maps import Map, precise
from measureformer.probes._modulus import fit_pairs
from measureformer.probes._scaling import Scaling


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
        fit = fit_pairs(call, pairs, rounding)
    return dataclasses.replace(fit, warnings=(*search.warnings(), *fit.warnings))


def _window(resolved: np.ndarray) -> np.ndarray:
    """Return the resolved levels from half the deepest on, or the last three if that is more."""
    levels = np.flatnonzero(resolved)
    if len(levels) <= 3:
        return levels
    return levels[LEVELS[levels] >= min(LEVELS[levels[-1]] / 2, LEVELS[levels[-3]])]


def _measure(batch: Cloud, level: int) -> Measure:
    return Measure(batch.points[level, 0], log_weights=batch.log_weights[level, 0])
