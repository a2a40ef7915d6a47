"""What is proven about a model that sees only samples of its input."""

import math
from typing import Literal

from measureformer._base import require_sizes
from measureformer.bounds._ball import SIDES, Side
from measureformer.bounds._circuit import Circuit
from measureformer.bounds._exponent import sharp_exponent
from measureformer.bounds._numbers import as_number, require_choice, saturating
from measureformer.bounds._parts import NotCovered
from measureformer.bounds._tails import SubGaussian
from measureformer.core import Layer

# Proposition B.7 at ρ = 3 and k = 7, as the proof of Theorem 3.7 uses it.
_WIDENING = 7


def empirical_subgaussian(
    *,
    beta: float,
    alpha: float = 2.0,
    failure: float = 0.05,
    method: Literal["martingale", "paper"] = "martingale",
) -> SubGaussian:
    """Return a class that holds N samples of a law in SG(α, β), with high probability. Proven.

    By default it is SG(α/`failure`, β), for every N. The result is this project's own, and the
    probability is exact for a law whose tail is continuous and meets its bound.

    Args:
        beta: β of the law.
        alpha: Its α, at least 1.
        failure: The probability that the samples may fall outside the class.
        method: "paper" gives SG(3 + α/6, 7β), from Proposition B.7 of Cole, Nelsen and Furuya. It
            ignores `failure`: it fails with probability at most 2α/N², once N is large enough.

    Examples:
        >>> empirical_subgaussian(beta=1.0, alpha=2.0, failure=0.1).alpha
        20.0
    """
    require_choice(method, "method", ("martingale", "paper"))
    alpha, beta = as_number(alpha, "alpha", least=1.0), as_number(beta, "beta", strict=True)
    if method == "paper":
        return SubGaussian(3 + alpha / (_WIDENING - 1), math.log(_WIDENING * beta))
    if as_number(failure, "failure", strict=True) > 1:
        raise ValueError(f"failure is a probability, so at most 1, but got {failure}.")
    return SubGaussian(alpha / float(failure), math.log(beta))


@saturating
def sampling_exponent(
    model: Layer, *, dim: int, beta: float | None = None, side: Side = "both"
) -> float:
    """Return s such that N samples cost at most about N^s in expected W1 at the output. Proven.

    Like the fitted `probes.sample_complexity(...).exponent`, s is negative. It omits constants and
    logarithms. With d = max(`dim`, 2), and theorems from Cole, Nelsen and Furuya:

    | `side`    | bounded law                                 | law in SG(α, β)     |
    |-----------|---------------------------------------------|---------------------|
    | "both"    | -1/d (Proposition 3.8)                      | -γ/d (Theorem 3.7)  |
    | "context" | -1/2 (Theorem 3.10); -1/d past one layer    | not covered         |
    | "queries" | -1/d (Theorem 3.10)                         | -1/d (Theorem 3.10) |

    The samples can leave SG(α, β), so the proof of Theorem 3.7 takes γ on the wider class of
    Proposition B.7. So does this function: γ is `holder_exponent(model, beta=7 * beta)`, and every
    slope above s holds. That the measure which is not sampled may be sub-Gaussian is this
    project's own extension.

    Args:
        model: Any composition of this library's layers.
        dim: The dimension of the law that is sampled.
        beta: Its β; None for a law with bounded support.
        side: Sample "both" context and queries, as self-attention does, or only the "context" or
            the "queries" of cross-attention.

    Raises:
        NotCovered: For samples of an unbounded context, and as `holder_exponent` does.

    Examples:
        >>> from measureformer.core import Attention
        >>> layer = Attention.from_matrices([[1.0] * 5] * 5, [[1.0] * 5] * 5)
        >>> [sampling_exponent(layer, dim=5, side=side) for side in ("context", "queries")]
        [-0.5, -0.2]
    """
    require_choice(side, "side", SIDES)
    require_sizes(dim=dim)
    widened = 0.0 if beta is None else _WIDENING * as_number(beta, "beta", strict=True)
    circuit = Circuit(model)
    holder = float(sharp_exponent(circuit, widened, None))
    if side == "context" and beta is not None:
        raise NotCovered(
            "Theorem 3.10 does not cover Attention to samples of an unbounded context. "
            "Measure the rate with probes.sample_complexity instead."
        )
    if side == "context" and len(circuit.readers) <= 1 and not circuit.declared:
        return -0.5
    return -(holder if side == "both" else 1.0) / max(int(dim), 2)
