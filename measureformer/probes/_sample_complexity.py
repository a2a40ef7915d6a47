"""How fast a map's output settles as its input is sampled more finely."""

import math
from collections.abc import Callable, Iterable
from typing import Literal

import jax
import numpy as np

from measureformer._base import generator, require_key, require_sizes, track
from measureformer.core import Cloud, Measure, require_measure
from measureformer.probes._checks import require_host
from measureformer.probes._distance import bracket
from measureformer.probes._maps import Calls, Map, finite_support, support
from measureformer.probes._scaling import Scaling, distinct_sizes, fit_line, slope_weights

_RESAMPLES = 4000
_SHARED_LIMIT = 0.1  # past this share of common atoms, the error is about that much too low


def sample_complexity(
    key: jax.Array,
    f: Map,
    sampler: Callable[[jax.Array, int], Measure],
    *,
    sizes: Iterable[int],
    repeats: int = 8,
    metric: Literal["w1", "pointwise"] = "w1",
) -> Scaling:
    """Fit the rate at which f(μ_N) converges, for μ_N made of N draws from a law μ.

    The error is E W1(f(μ_N), f(μ'_N)) for two fresh, independent samples, by exact transport. It is
    at most twice E W1(f(μ_N), f(μ)). A fixed reference cloud would flatten the slope, and entropic
    transport would bend it either way. The exponent is a fitted estimate at these sizes: expect
    about −1/d for self-attention in d ≥ 3 dimensions, and −1/2 in one.

    For cross-attention, fix one side: `lambda mu: layer(mu, eta)` samples the context, and
    `lambda eta: layer(mu, eta)` the queries. `f` is compiled once for each size, if it can be.

    Args:
        key: A random key.
        f: Any callable from a Measure to a Measure.
        sampler: The law μ, as a function `(key, n) -> Measure`.
        sizes: Two or more values of N. The cost of transport grows a little faster than N².
        repeats: Independent pairs of samples at each size; at least 2.
        metric: "w1" compares the outputs as clouds. "pointwise" compares them row by row,
            Σ wᵢ |yᵢ − y'ᵢ|, which is the error at fixed queries.

    Returns:
        The mean error at each size, its log-log slope as `.exponent`, and a bootstrap interval.
        `.warnings` says when samples share atoms, as they do once a finite population runs out.

    Examples:
        >>> from measureformer import sampling
        >>> rate = sample_complexity(
        ...     jax.random.key(0), lambda mu: mu, sampling.cube(1), sizes=[16, 1024], repeats=32)
        >>> round(rate.exponent, 1)
        -0.5
    """
    require_host("sample_complexity", key, f, sampler)
    require_key(key)
    sizes = distinct_sizes(sizes)
    if len(sizes) < 2:
        raise ValueError(f"A slope needs two or more different sizes, but got {sizes}.")
    require_sizes(repeats=repeats)
    if repeats < 2:
        raise ValueError("repeats must be at least 2, or the interval has no spread to go by.")
    if metric not in ("w1", "pointwise"):
        raise ValueError(f"metric must be 'w1' or 'pointwise', but got {metric!r}.")
    if not callable(sampler):
        raise TypeError(
            f"sampler must be a function (key, n) -> Measure, but got {type(sampler).__name__}. "
            "To draw from a measure, pass sampling.empirical(mu)."
        )
    call = Calls(f)
    distance = _w1 if metric == "w1" else _pointwise
    errors, shared = np.zeros((2, len(sizes), repeats))
    for row, column in track(list(np.ndindex(errors.shape)), "sampling error"):
        samples = [sampler(_key(key, sizes[row], 2 * column + side), sizes[row]) for side in (0, 1)]
        for sample in samples:
            require_measure(sample, "What the sampler returns")
        images = [call(sample) for sample in samples]
        errors[row, column] = distance(*map(finite_support, images))
        shared[row, column] = _shared_mass(*samples)

    warnings = _population_warnings(np.array(sizes), shared.mean(axis=1))
    if metric == "w1" and images[0].positions is not None:
        warnings.append("The outputs were compared as clouds, without their positions.")
    usable = errors.any(axis=1)
    if not usable.all():
        warnings.append(f"The error is 0 at N = {np.array(sizes)[~usable].tolist()}: left out.")
    log_sizes, errors = np.log(sizes)[usable], errors[usable]
    log_errors = np.log(errors.mean(axis=1))
    exponent, log_constant = fit_line(log_sizes, log_errors)
    return Scaling(
        exponent=exponent,
        interval=_bootstrap(key, log_sizes, errors, exponent),
        log_constant=log_constant,
        log_x=log_sizes,
        log_y=log_errors,
        x_label="sample size N",
        y_label=f"{'W1' if metric == 'w1' else 'mean distance'} between two outputs",
        warnings=tuple(warnings),
    )


@jax.jit
def _key(key: jax.Array, size: int, draw: int) -> jax.Array:
    return jax.random.fold_in(jax.random.fold_in(key, size), draw)


def _w1(mu: Cloud, nu: Cloud) -> float:
    lower, upper = bracket(mu, nu)
    return (lower + upper) / 2 if lower > 0 else 0.0


def _pointwise(mu: Cloud, nu: Cloud) -> float:
    if mu.points.shape != nu.points.shape or not np.allclose(mu.log_weights, nu.log_weights):
        raise ValueError(
            "metric='pointwise' needs f to move one fixed set of queries, as in "
            "lambda mu: layer(mu, eta), but two of its outputs differ in size or weights."
        )
    return float(mu.weights @ np.linalg.norm(mu.points - nu.points, axis=1))


def _shared_mass(mu: Measure, nu: Measure) -> float:
    first, others = support(mu), {point.tobytes() for point in support(nu).points}
    return float(first.weights @ [point.tobytes() in others for point in first.points])


def _population_warnings(sizes: np.ndarray, shared: np.ndarray) -> list[str]:
    crowded = shared > _SHARED_LIMIT
    if not crowded.any():
        return []
    return [
        f"The population runs out: from N = {sizes[crowded][0]}, independent samples share "
        f"{shared[crowded][0]:.0%} or more of their atoms. The slope then tends to −1/2, the rate "
        "for a finite set, whatever law the set came from. To see the law's own rate, the cloud "
        "needs many more points than the largest sample."
    ]


def _bootstrap(
    key: jax.Array, log_sizes: np.ndarray, errors: np.ndarray, slope: float
) -> tuple[float, float]:
    """Resample the repeats at each size, and return the middle 95% of the slopes."""
    from scipy.special import stdtrit

    if math.isnan(slope):
        return math.nan, math.nan
    count, repeats = errors.shape
    picks = generator(key).integers(repeats, size=(_RESAMPLES, count, repeats))
    means = errors[np.arange(count)[:, None], picks].mean(axis=2)
    weights = slope_weights(log_sizes)
    slopes = np.log(np.maximum(means, np.finfo(float).tiny)) @ weights
    # With few repeats the plain percentiles are too close: widen them as Student's t does a
    # normal interval, at Satterthwaite's degrees of freedom.
    freedom = (repeats - 1) * np.sum(weights**2) ** 2 / np.sum(weights**4)
    widening = math.sqrt(repeats / (repeats - 1)) * stdtrit(freedom, 0.975) / 1.96
    low, high = slope + widening * (np.quantile(slopes, [0.025, 0.975]) - np.median(slopes))
    return float(low), float(high)
