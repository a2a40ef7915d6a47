"""Weighted tokens that integrate like a Gaussian."""

from typing import Any

import jax.numpy as jnp
import numpy as np

from measureformer._base import require_sizes
from measureformer.core import Measure
from measureformer.sampling._moments import mean_and_root

MAX_ATOMS = 2**22
MAX_ORDER = 256


def quadrature(mean: Any, cov: Any, *, order: int = 16) -> Measure:
    """Return the Gauss-Hermite rule for N(mean, cov), as a measure on `order`^d atoms.

    It integrates polynomials of degree below 2 · `order` exactly, so attention against it
    converges far faster than against samples. It is not close to the Gaussian in W1.

    Args:
        mean: `[d]`, or a number for d = 1.
        cov: `[d, d]`, its diagonal `[d]`, or one variance. If traced, it must be positive definite.
        order: Nodes along each axis, at most 256. There may be at most 2²² atoms in all.

    Examples:
        >>> mu = quadrature(0.0, 1.0, order=3)
        >>> print(mu.expect(lambda x: x**4).round(4))
        [3.]
    """
    require_sizes(order=order)
    mean, root = mean_and_root(mean, cov)
    dim = len(mean)
    if order > MAX_ORDER or int(order) ** dim > MAX_ATOMS:
        raise ValueError(
            f"A rule of order {order} in {dim} dimensions is past the limits of order {MAX_ORDER} "
            f"and {MAX_ATOMS} atoms. Lower the order, or draw from sampling.gaussian."
        )
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    places = int(order) ** np.arange(dim - 1, -1, -1)
    grid = np.arange(int(order) ** dim)[:, None] // places % order
    xp: Any = np if isinstance(root, np.ndarray) else jnp
    # A sum of products, since a matrix product may run in low precision on an accelerator.
    standard = nodes[grid].astype(root.dtype)
    points = mean[None] + sum(xp.outer(standard[:, k], root[:, k]) for k in range(dim))
    return Measure(points, log_weights=np.log(weights)[grid].sum(axis=1))
