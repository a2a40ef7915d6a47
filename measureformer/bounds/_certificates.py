"""Certificates for tokens that each move a little."""

from measureformer.bounds._local import log_norm_product
from measureformer.bounds._numbers import read_number
from measureformer.core import Layer, Measure


def log_local_lipschitz(
    model: Layer, mu: Measure, *, margin: float, queries: Measure | None = None
) -> float:
    """Return log L, a Lipschitz constant for tokens that stay within `margin` of `mu`'s. Proven.

    Take two clouds x' and x'' with the weights and positions of `mu`, in which token i lies within
    `margin` of `mu`'s token i. Their outputs y' and y'' satisfy

        W1(y', y'') ≤ Σ wᵢ |y'ᵢ - y''ᵢ| ≤ L Σ wᵢ |x'ᵢ - x''ᵢ|.

    **The last sum is W1(x', x'') if the tokens of `mu` are at least 4 × `margin` apart**, or if
    each has its own position and they are compared position by position. Otherwise L is a
    constant for this token-by-token distance only.

    Each layer is bounded on balls about its own unperturbed tokens. The balls grow with depth, so
    the certificate is informative for a few layers. The result is this project's own.

    Args:
        model: Any composition of this library's layers, with or without masks.
        mu: The cloud, of at most 32,768 tokens.
        margin: How far each token may move. At 0, L bounds the derivative at `mu`.
        queries: For cross-attention, queries that stay fixed while the context moves.

    Returns:
        The natural logarithm.

    Raises:
        NotCovered: For a position encoding, a gated MLP or a layer of your own.

    Examples:
        >>> import math
        >>> from measureformer.core import Attention
        >>> running_mean = Attention.from_matrices([[0.0]], [[1.0]]).replace(causal=True)
        >>> mu = Measure([0.0, 1.0], positions=[0, 1])
        >>> round(math.exp(log_local_lipschitz(running_mean, mu, margin=0.1)), 6)
        1.5
    """
    margin = read_number(margin, "margin")
    return log_norm_product(model, mu, margin, queries)
