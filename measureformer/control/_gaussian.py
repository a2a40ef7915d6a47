"""Gaussians, the fields that keep them Gaussian, and what follows in closed form."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Frozen, is_concrete
from measureformer.core import Attention, Layer, Measure, as_floats, require_measure
from measureformer.sampling import as_moments


class Gaussian(Frozen, tag="gaussian"):
    """The law N(mean, cov).

    Args:
        mean: `[d]`, or a number for d = 1.
        cov: `[d, d]`, its diagonal `[d]`, or one variance. It is stored as a matrix.
    """

    mean: jax.Array
    cov: jax.Array

    def __init__(self, mean: Any, cov: Any) -> None:
        mean, cov = as_moments(mean, cov)
        self._assign(mean=jnp.asarray(mean), cov=jnp.asarray(cov))

    @classmethod
    def fit(cls, mu: Measure) -> "Gaussian":
        """Return the Gaussian with the mean and covariance of `mu`."""
        require_measure(mu)
        return _moments(mu)


class AttentionField(Layer, tag="attention-field"):
    """The velocity Ax + b + V ∫ y exp(yᵀBx) dμ(y) / ∫ exp(yᵀBx) dμ(y).

    It is affine in x when μ is Gaussian, so its flow keeps Gaussians Gaussian (Alcalde, Ji and
    Zuazua, arXiv:2606.07600).

    Args:
        A: `[d, d]`.
        B: `[d, d]`, which is β KᵀQ in the usual notation.
        V: `[d, d]`.
        b: `[d]`; zero by default.
    """

    A: jax.Array
    B: jax.Array
    V: jax.Array
    b: jax.Array

    def __init__(self, *, A: Any, B: Any, V: Any, b: Any = None) -> None:
        A, B, V = as_floats(A, "A"), as_floats(B, "B"), as_floats(V, "V")
        b = as_floats(np.zeros(A.shape[:1], A.dtype) if b is None else b, "b")
        if b.ndim != 1 or not A.shape == B.shape == V.shape == b.shape * 2:
            raise ValueError(
                "A, B and V must have shape [d, d] and b [d], but got "
                f"{A.shape}, {B.shape}, {V.shape} and {b.shape}."
            )
        if is_concrete(A, B, V, b) and not all(np.isfinite(x).all() for x in (A, B, V, b)):
            raise ValueError("A, B, V and b must be finite, but hold NaN or an infinity.")
        self._assign(A=jnp.asarray(A), B=jnp.asarray(B), V=jnp.asarray(V), b=jnp.asarray(b))

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Return the velocity of the queries `x` in the context `mu`."""
        attention = Attention.from_matrices(self.B.T, self.V)
        return attention.at(mu, x) + x @ self.A.T + self.b[None]


def equilibrium(field: AttentionField) -> Gaussian:
    """Return the Gaussian at rest whose covariance attracts others, for a field with V = vI.

    The precision H = Σ⁻¹ then obeys the linear equation H' = -HA - AᵀH - v(B + Bᵀ). If the
    eigenvalues of A have positive real parts and its rest point is positive definite, every
    covariance of full rank tends to the inverse of that point. If they have negative real parts,
    small covariances tend to 0. The mean solves (A + V + VΣB) m = -b, and attracts only if that
    matrix is stable. These conditions are ours. The solve runs on the host.

    Raises:
        ValueError: If V is no multiple of the identity, or neither case holds.

    Examples:
        >>> print(equilibrium(AttentionField(A=[[2.0]], B=[[1.0]], V=[[-1.0]])).cov)
        [[2.]]
    """
    from scipy.linalg import solve_continuous_lyapunov

    require_type(AttentionField, field=field)
    A, B, V, b = (np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(field))
    advice = "Use control.flow to see where a Gaussian goes."
    if np.abs(V - V[0, 0] * np.eye(len(V))).max() > 1e-6 * abs(V[0, 0]):
        raise ValueError(f"The equilibrium has a closed form only for V = vI. {advice}")
    rates = np.linalg.eigvals(A).real
    if rates.max() < 0:
        cov = np.zeros_like(A)
    elif rates.min() > 0:
        precision = solve_continuous_lyapunov(A.T, -V[0, 0] * (B + B.T))
        if np.linalg.eigvalsh(precision)[0] <= 0:
            raise ValueError(f"Attention does not hold back the growth that A causes. {advice}")
        cov = np.linalg.inv(precision)
    else:
        raise ValueError(
            f"The real parts of A's eigenvalues must share one sign, but are {rates}. {advice}"
        )
    drift = A + V + V @ cov @ B
    mean = np.linalg.lstsq(drift, -b)[0]
    if np.linalg.norm(drift @ mean + b) > 1e-6 * np.linalg.norm(b):
        raise ValueError(f"The covariance comes to rest, but b moves the mean for ever. {advice}")
    return Gaussian(mean.astype(field.A.dtype), ((cov + cov.T) / 2).astype(field.A.dtype))


def steer(source: Gaussian, target: Gaussian) -> AttentionField:
    """Return a constant field whose flow carries `source` to `target` in unit time.

    With O the optimal transport matrix, O Σ₀ O = Σ₁, it has A = log O and the b that solves
    ∫₀¹ exp(sA) ds b = m₁ - O m₀. Attention is not needed, so V = 0. The construction is ours,
    takes covariances of full rank, and runs on the host.

    Examples:
        >>> field = steer(Gaussian(0.0, 1.0), Gaussian(3.0, 1.0))
        >>> print(field.A, field.b)
        [[0.]] [3.]
    """
    from scipy.special import exprel

    require_type(Gaussian, source=source, target=target)
    for end in source, target:  # A flow's states may be stacked, or infinite.
        as_moments(end.mean, end.cov)
    if source.mean.shape != target.mean.shape:
        raise ValueError(
            f"source and target must have one dimension, but have {len(source.mean)} and "
            f"{len(target.mean)}."
        )
    m0, cov0, m1, cov1 = (np.asarray(x, np.float64) for x in jax.tree.leaves((source, target)))
    dtype = jnp.result_type(source.cov, target.cov)
    ranks = [int(np.linalg.matrix_rank(np.asarray(end.cov))) for end in (source, target)]
    if min(ranks) < len(m0):
        raise ValueError(
            f"steer needs covariances of full rank {len(m0)}, but got ranks {ranks}, and no flow "
            "changes a rank. Add a small multiple of the identity to each."
        )
    # Through the factors' SVD, the condition numbers of the covariances are never multiplied.
    factor0, factor1 = np.linalg.cholesky(cov0), np.linalg.cholesky(cov1)
    left, singular, _ = np.linalg.svd(factor1.T @ factor0)
    basis, roots, _ = np.linalg.svd(factor1 @ left / np.sqrt(singular))
    rates = 2 * np.log(roots)
    b = basis @ ((basis.T @ m1 - np.exp(rates) * (basis.T @ m0)) / exprel(rates))
    A, zero = (basis * rates @ basis.T).astype(dtype), np.zeros(cov0.shape, dtype)
    return AttentionField(A=A, B=zero, V=zero, b=b.astype(dtype))


def require_type(kind: type, **values: Any) -> None:
    """Raise unless each argument is of this kind."""
    for name, value in values.items():
        if not isinstance(value, kind):
            raise TypeError(
                f"{name} must be a control.{kind.__name__}, but got {type(value).__name__}."
            )


@jax.jit
def _moments(mu: Measure) -> Gaussian:
    mean = mu.expect(lambda x: x)
    return Gaussian(mean, mu.expect(lambda x: jnp.outer(x - mean, x - mean)))
