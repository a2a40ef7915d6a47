"""The one entry point, and the choice of backend."""

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from measureformer.kernels._chebyshev import chebyshev
from measureformer.kernels._cudnn import cudnn
from measureformer.kernels._dense import dense, in_blocks
from measureformer.kernels._linear import in_linear_memory
from measureformer.kernels._problem import Problem, ScoreBias, pose

BACKENDS = ("auto", "dense", "tiled", "chebyshev", "pallas", "cudnn")

reference = jax.make_user_context(False)
"""Under `reference(True)`, `attend` runs the dense backend whichever one it is asked for."""


def attend(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    log_weights: ArrayLike | None = None,
    *,
    scale: ArrayLike | None = None,
    causal: bool = False,
    window: int | None = None,
    q_positions: ArrayLike | None = None,
    k_positions: ArrayLike | None = None,
    score_bias: ScoreBias | None = None,
    backend: str = "auto",
) -> Array:
    """Attention over weighted keys.

    For each head, `out_i = Σ_j w_j exp(s_ij) v_j / Σ_j w_j exp(s_ij)` with
    `s_ij = scale · q_i·k_j`, summed over the keys that query i sees. The weights need not sum to
    one. A key of log-weight `-inf` is padding: it may hold anything, even NaN, and its gradients
    are zero. A query that sees no mass gets zero.

    Args:
        q: Queries, [m, h, d].
        k: Keys, [n, g, d], with g dividing h. Query head i reads key head `i // (h // g)`.
        v: Values, [n, g, e].
        log_weights: `log w`, [n] or [g, n]. Uniform by default.
        scale: The factor on the scores, `1 / sqrt(d)` by default.
        causal: Whether a query sees only the keys whose position is at most its own.
        window: If given, a query at p sees only the keys at p' with `|p - p'| < window`.
        q_positions: Integers, [m] or [m, c], of which masks compare the first column. Row numbers
            by default.
        k_positions: The same for the keys, [n] or [n, c].
        score_bias: A function `(q, k, q_positions, k_positions)` of a tile of m' queries and n'
            keys, as they were given. Its result broadcasts to [h, m', n'] and is added to the
            scores. Gradients reach the arrays that it closes over. Dense and tiled backends only.
        backend: `"dense"` forms all the scores. `"tiled"` takes memory linear in m and n.
            `"auto"` picks one of these two by size. `"chebyshev"` interpolates, in near-linear
            time, for d <= 3. `"pallas"` and `"cudnn"` are fused kernels for accelerators.

    Returns:
        [m, h, e], in the common floating type of q, k and v. Softmax runs in float32 or wider.

    Examples:
        >>> import jax.numpy as jnp
        >>> q, k = jnp.zeros((1, 1, 1)), jnp.zeros((3, 1, 1))
        >>> v = jnp.array([1.0, 2.0, 9.0]).reshape(3, 1, 1)
        >>> round(attend(q, k, v, jnp.log(jnp.array([0.75, 0.25, 0.0]))).item(), 4)
        1.25
    """
    if backend not in BACKENDS:
        raise ValueError(f"Unknown backend {backend!r}. Choose one of {', '.join(BACKENDS)}.")
    if score_bias is not None and not callable(score_bias):
        raise TypeError(
            f"score_bias must be a function, got {type(score_bias).__name__}. To add an array, "
            "look it up by position: lambda q, k, p, r: bias[p[:, None], r[None, :]]."
        )
    problem = pose(
        q,
        k,
        v,
        log_weights,
        scale=scale,
        causal=causal,
        window=window,
        q_positions=q_positions,
        k_positions=k_positions,
    )
    if problem.is_empty:
        return jnp.zeros(problem.shape, problem.dtype)
    if reference.value:
        return in_blocks(problem, score_bias)
    if backend == "auto":
        backend = _choose(problem)
    if backend == "dense":
        return dense(problem, score_bias)
    if backend == "tiled":
        return in_linear_memory(problem, score_bias)
    if score_bias is not None:
        raise ValueError(f'backend="{backend}" takes no score_bias. Use backend="tiled".')
    if backend == "chebyshev":
        return chebyshev(problem)
    if backend == "cudnn":
        return cudnn(problem)
    # Pallas is slow to import.
    from measureformer.kernels._pallas import pallas

    return pallas(problem)


def _choose(problem: Problem) -> str:
    return "dense" if len(problem.q) * len(problem.k) <= 256 * 256 else "tiled"
