"""Upper bounds on matrices, and ellipsoids. A matrix S stands for E(S) = {S^½ u : |u| ≤ 1}."""

import numpy as np

from measureformer.bounds._arrays import (
    Array,
    constant,
    in_blocks,
    length,
    library,
    repeat,
    root,
    rows_at_once,
    slack,
)
from measureformer.bounds._numbers import top_eigenvalue

# Past this order, confirming an estimate is several times cheaper than finding all eigenvalues.
_LARGE = 1024
_RANK, _ASCENTS, _MOMENTUM = 8, 60, 0.7


def trace(matrices: Array) -> Array:
    """Return the trace over the last two axes."""
    return matrices.trace(axis1=-2, axis2=-1)


def identities(like: Array, count: int, dim: int) -> Array:
    """Return `count` identity matrices, in the library and the type of `like`."""
    xp = library(like)
    return xp.broadcast_to(xp.eye(dim, dtype=like.dtype), (count, dim, dim))


def outer(vectors: Array) -> Array:
    """Return y yᵀ, whose ellipsoid is the segment from -y to y."""
    return vectors[..., :, None] * vectors[..., None, :]


def enclose(*pieces: Array, metric: Array = None) -> Array:
    """Return an ellipsoid that holds the sum of the pieces: (Σ t) Σ S / t, for any t > 0.

    The t are the roots of the traces, in which `metric` weighs the coordinates if it is given.
    """
    if len(pieces) == 1:
        return pieces[0]
    diagonals = (piece.diagonal(axis1=-2, axis2=-1) for piece in pieces)
    sizes = [root((d if metric is None else metric * d).sum(-1)) for d in diagonals]
    total = pieces[0] * (sum(sizes) / sizes[0])[..., None, None]
    for piece, size in zip(pieces[1:], sizes[1:], strict=True):
        total += piece * (sum(sizes) / size)[..., None, None]
    return total


def thickened(ellipsoids: Array) -> Array:
    """Widen each ellipsoid by all that rounding may have taken from its thinnest axis."""
    width = slack(ellipsoids) * abs(trace(ellipsoids)) / ellipsoids.shape[-1] ** 0.5
    widened = width[:, None, None] * identities(ellipsoids, 1, ellipsoids.shape[-1])
    widened += ellipsoids
    return widened


def support(ellipsoids: Array, directions: Array) -> Array:
    """Return the largest g·a over each token's ellipsoid, for directions g of shape `[n, r, d]`."""
    rounding = slack(ellipsoids) * abs(trace(ellipsoids))[:, None, None] * directions
    return root(((directions @ ellipsoids + rounding) * directions).sum(-1))


def eigenvalue_bound(matrices: Array, squarings: int) -> Array:
    """Bound the top eigenvalue of positive matrices by products alone: |S^p|^(1/p), p = 2^k."""
    bound = size = length(matrices, (-2, -1))
    for k in range(1, squarings + 1):
        matrices = gram_blocks(matrices / size[..., None, None])
        size = length(matrices, (-2, -1))
        bound = bound * size ** (0.5**k)
    return bound


def spectral_bound(matrix: Array) -> Array:
    """Bound a matrix's largest singular value by products alone, smoothly and to any order.

    It is the Schatten norm of order 1,024, so at most rank^(1/1024) times too large. In JAX, call
    it under the highest matmul precision.
    """
    xp = library(matrix)
    unit = abs(constant(matrix)).max()
    scaled = (matrix if len(matrix) >= matrix.shape[1] else matrix.T) / xp.where(unit > 0, unit, 1)
    return unit * root(eigenvalue_bound(gram_blocks(scaled), 8)) * (1 + 1e-5)


def longest_axes(ellipsoids: Array) -> Array:
    """Return the radius of the ball that holds each ellipsoid."""
    return root(top_eigenvalue(ellipsoids))


def confirmed_top(matrix: Array) -> Array:
    """Return the top eigenvalue of one symmetric matrix, or for a large one 0.2% more.

    Lanczos iteration then proposes λ, and a Cholesky factor of λI - S proves it.
    """
    if library(matrix) is not np or len(matrix) <= _LARGE or not np.isfinite(matrix).all():
        return top_eigenvalue(matrix)
    from scipy.linalg import cholesky
    from scipy.sparse.linalg import ArpackError, eigsh

    start = np.random.default_rng(0).normal(size=len(matrix))
    try:
        top = 1.002 * eigsh(matrix, 1, which="LA", v0=start, tol=1e-3, maxiter=50)[0][0]
        rest = -matrix
        rest[np.diag_indices(len(matrix))] += top
        cholesky(rest.T, overwrite_a=True, check_finite=False)
    except (ArpackError, np.linalg.LinAlgError):
        return np.linalg.eigvalsh(matrix)[-1]
    return top


def block_norm(blocks: Array) -> Array:
    """Bound max Σᵢ |Σⱼ uⱼ Bᵢⱼ| over unit vectors uⱼ, for each of k matrices `[k, m, n, d, d']`.

    For any positive a and b, it is at most √(Σa Σb) times the spectral norm of Bᵢⱼ / √(aᵢ bⱼ).
    Ascent on the semidefinite relaxation, in which each uⱼ has a few rows, finds the best a and b.
    """
    return in_blocks(_block_norm, blocks, size=rows_at_once(blocks[0].size))


def _block_norm(blocks: Array) -> Array:
    xp, (count, m, n, dim, out_dim) = library(blocks), blocks.shape
    scale = abs(constant(blocks)).max((1, 2, 3, 4))
    divisor = xp.where(scale == 0, 1, scale)[:, None, None]
    matrix = blocks.transpose(0, 2, 3, 1, 4).reshape(count, n * dim, m * out_dim) / divisor
    fixed, rank = constant(matrix), min(_RANK, n * dim, m * out_dim)

    def sizes(rows: Array, tokens: int) -> Array:
        """The size of each token's part, at each of its coordinates."""
        found = root((rows * rows).sum(1).reshape(count, tokens, -1).sum(2))
        found = found + slack(blocks) * found.mean(1, keepdims=True)
        return xp.repeat(found, rows.shape[2] // tokens, axis=1)[:, None]

    def ascend(state: tuple[Array, Array]) -> tuple[Array, Array]:
        u, before = state
        images = (u + _MOMENTUM * (u - before)) @ fixed
        pulls = images / sizes(images, m) @ fixed.mT
        return pulls / sizes(pulls, n), u

    start = np.random.default_rng(0).normal(size=(n * dim, rank)).T
    u = xp.tile(xp.asarray(start, blocks.dtype)[None], (count, 1, 1))
    u, _ = repeat(ascend, (u, u), _ASCENTS)
    a = sizes(u @ fixed, m)
    b = sizes(u @ fixed / a @ fixed.mT, n)
    scaled = fixed / xp.sqrt(b.mT) / xp.sqrt(a)
    gram = scaled @ scaled.mT if n * dim <= m * out_dim else scaled.mT @ scaled
    top = confirmed_top(gram[0])[None] if count == 1 else top_eigenvalue(gram)
    bound = root(a.sum((1, 2)) / out_dim * b.sum((1, 2)) / dim * top)
    # The top eigenvalue is repeated at the optimum, so the relaxation gives the derivative.
    relaxed = sizes(u @ matrix, m).sum((1, 2)) / out_dim
    return scale * (bound + (relaxed - constant(relaxed)))


def gram_blocks(rows: Array) -> Array:
    """Return Σ yᵀy over each token's rows `[..., r, d]`."""
    # BLAS halves the work of a product with a transposed view, which pays unless it is tiny.
    return rows.mT @ rows if rows.shape[-1] >= 16 else rows.mT.copy() @ rows
