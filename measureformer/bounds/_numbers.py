"""Float64 arithmetic on the host, which no JAX setting or accelerator can make less exact."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete, require_numbers

# log 0 = -inf and overflow to inf are both meant: they stand for "no effect" and "no bound".
saturating = np.errstate(divide="ignore", over="ignore", invalid="ignore", under="ignore")

# Far above float64's error in these sums, and far below anything that a user could notice.
_ROUNDING = 1e-11


def round_up(log_bound: Any) -> float:
    """Widen the logarithm of a bound for rounding. An undefined one becomes infinite."""
    if math.isnan(log_bound):
        return math.inf
    if math.isinf(log_bound):
        return float(log_bound)
    return float(log_bound + _ROUNDING * (1 + abs(log_bound)))


def exp(log_value: Any) -> Any:
    """Return e^x, which is infinite past float64's range."""
    with np.errstate(over="ignore"):
        return np.exp(log_value)


def times(first: Any, second: Any) -> Any:
    """Multiply two bounds. A zero factor wins over an infinite one."""
    return np.where((first == 0) | (second == 0), 0.0, first * second)


def log_times(first: Any, second: Any) -> Any:
    """Multiply two bounds that are given by their logarithms, as `times` does."""
    return np.where((first == -np.inf) | (second == -np.inf), -np.inf, first + second)


def log_sum(terms: np.ndarray, axis: int = 0) -> Any:
    """Return log Σ exp(terms)."""
    peak = finite_peak(terms, axis)
    return np.log(np.exp(terms - peak).sum(axis)) + peak.squeeze(axis)


def finite_peak(terms: np.ndarray, axis: int) -> np.ndarray:
    """Return a shift that keeps exp(terms - shift) in range."""
    peak = terms.max(axis, keepdims=True)
    return np.where(np.isfinite(peak), peak, 0.0)


def spectral_norm(matrix: np.ndarray) -> float:
    """Return the largest singular value, from the smaller Gram matrix."""
    unit = np.abs(matrix).max()
    if unit == 0:
        return 0.0
    matrix = (matrix if len(matrix) <= matrix.shape[1] else matrix.T) / unit
    return float(unit * np.sqrt(np.linalg.eigvalsh(matrix @ matrix.T)[-1]))


def as_array(values: Any, name: str) -> np.ndarray:
    """Return finite `values` as a float64 NumPy array."""
    require_concrete(values, name)
    array = np.asarray(values, np.float64)
    if not np.isfinite(array).all():
        raise ValueError(f"Found NaN or an infinity in {name}, so there is nothing to bound.")
    return array


def require_concrete(values: Any, name: str) -> None:
    """Raise if `values` is being traced by JAX."""
    if not is_concrete(values):
        raise TypeError(
            f"Bounds are computed in float64 on the host, and JAX is tracing {name}. "
            "Call the bound outside jit, vmap and grad."
        )


def as_number(
    value: Any, name: str, *, least: float = 0.0, strict: bool = False, infinite: bool = False
) -> float:
    """Return `value` as a float that is at least `least`, or above it if `strict`."""
    require_concrete(value, name)
    require_numbers(**{name: value})
    number = float(value)
    in_range = number > least if strict else number >= least
    if not in_range or (math.isinf(number) and not infinite):
        kind = "a number" if infinite else "a finite number"
        limit = "above" if strict else "of at least"
        raise ValueError(f"{name} must be {kind} {limit} {least:g}, but got {number:g}.")
    return number


def read_number(
    value: Any, name: str, *, least: float = 0.0, strict: bool = False, infinite: bool = False
) -> Any:
    """Do as `as_number`, but pass a traced number on. It becomes NaN if it is out of range."""
    if is_concrete(value):
        return as_number(value, name, least=least, strict=strict, infinite=infinite)
    require_numbers(**{name: value})
    number = jnp.asarray(value, float)
    in_range = number > least if strict else number >= least
    return jnp.where(in_range & (infinite | jnp.isfinite(number)), number, jnp.nan)


def require_choice(value: str, name: str, choices: tuple[str, ...]) -> None:
    """Raise unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"Unknown {name} {value!r}; choose from {list(choices)}.")
