"""Check a mean and a covariance, and factor the covariance."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from measureformer._base import is_concrete
from measureformer.core import as_floats


def as_moments(mean: Any, cov: Any) -> tuple[Any, Any]:
    """Return the mean as `[d]` and the covariance as `[d, d]`: in NumPy and checked if concrete."""
    xp: Any = np if is_concrete(mean, cov) else jnp
    mean, cov = xp.atleast_1d(as_floats(mean, "mean")), xp.asarray(as_floats(cov, "cov"))
    dim = len(mean)
    if mean.ndim != 1 or dim == 0 or cov.shape not in ((), (dim,), (dim, dim)):
        raise ValueError(
            "mean must have shape [d], and cov [d, d], [d] or none at all, "
            f"but got {mean.shape} and {cov.shape}."
        )
    dtype = jnp.result_type(mean, cov, jnp.float32)
    if cov.ndim < 2:
        cov = xp.diag(xp.broadcast_to(cov, (dim,)))
    mean, cov = mean.astype(dtype), cov.astype(dtype)
    if xp is np:
        _require_valid(mean, cov.astype(np.float64))
    return mean, cov


def mean_and_root(mean: Any, cov: Any) -> tuple[Any, Any]:
    """Return the mean as `[d]`, and a matrix L with L Lᵀ = cov: Cholesky's, where that exists."""
    mean, cov = as_moments(mean, cov)
    if not isinstance(cov, np.ndarray):
        return mean, jnp.linalg.cholesky(cov)
    try:
        root = np.linalg.cholesky(cov.astype(np.float64))
    except np.linalg.LinAlgError:
        variances, directions = np.linalg.eigh(cov.astype(np.float64))
        root = directions * np.sqrt(np.maximum(variances, 0))
    return mean, root.astype(cov.dtype)


def _require_valid(mean: np.ndarray, cov: np.ndarray) -> None:
    if not (np.isfinite(mean).all() and np.isfinite(cov).all()):
        raise ValueError("mean and cov must be finite, but hold NaN or an infinity.")
    # A covariance computed in float32 may reach us in either precision.
    rounding = 8 * len(cov) * np.finfo(np.float32).eps * np.abs(cov).max()
    if np.abs(cov - cov.T).max() > rounding:
        raise ValueError("cov must be symmetric. If it is a factor L, pass L @ L.T.")
    if (least := np.linalg.eigvalsh(cov)[0]) < -rounding:
        raise ValueError(f"cov must be positive semi-definite, but has the eigenvalue {least:.3g}.")
