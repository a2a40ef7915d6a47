"""Risk under a shift of distribution, after Zhang, Zhang, Zhou and Chen (arXiv:2605.19944)."""

import math
from typing import Any

import numpy as np

from measureformer.bounds._numbers import as_array, as_number
from measureformer.core import Cloud, Measure


def shifted_risk(risk: float, distance: float, *, lipschitz: float, misfit: float = 0.0) -> float:
    """Return R_source + K · W1 + 2ε, the Kantorovich bound on the risk after a shift.

    It is proven if each example's loss is within ε of a K-Lipschitz function of its features. With
    a fitted K, it is only as good as the fit.

    Args:
        risk: The risk on the source distribution.
        distance: W1 between the source's and the target's features, or a bound on it.
        lipschitz: K.
        misfit: ε.

    Examples:
        >>> shifted_risk(0.125, 2.0, lipschitz=0.25, misfit=0.0625)
        0.75
    """
    shift = as_number(lipschitz, "lipschitz") * as_number(distance, "distance")
    source = as_number(risk, "risk", least=-math.inf)
    return source + shift + 2 * as_number(misfit, "misfit")


def depth_floor(
    depths: Measure | Any, *, layers: int, depth_per_layer: float = 1.0, constant: float = 1.0
) -> float:
    """Return C · P(depth > α L), the term for problems too deep for a model of L layers.

    That L layers reach no further than depth α L is an assumption of the paper's Theorem 2, and
    no value is known for α or C.

    Args:
        depths: The greatest depth in each target problem, as `[n]` or a one-dimensional `Measure`.
        layers: L.
        depth_per_layer: α.
        constant: C.

    Examples:
        >>> depth_floor([2, 4, 6, 8], layers=3, depth_per_layer=2.0)
        0.25
    """
    reach = as_number(layers, "layers") * as_number(depth_per_layer, "depth_per_layer")
    cloud = Cloud.of(depths, "depths") if isinstance(depths, Measure) else None
    values = as_array(depths, "depths") if cloud is None else cloud.points
    if values.size == 0 or values.shape[1:] not in ((), (1,)) or values.ndim == 0:
        raise ValueError(f"depths needs one number per problem, but has shape {values.shape}.")
    too_deep = np.average(values.ravel() > reach, weights=None if cloud is None else cloud.weights)
    return as_number(constant, "constant") * float(too_deep)


def width_term(width: int, *, constant: float = 1.0) -> float:
    """Return C / √m, the approximation term of Theorem 2 for a model of width m.

    Args:
        width: m.
        constant: C, for which no value is known.

    Examples:
        >>> width_term(64, constant=2.0)
        0.25
    """
    return as_number(constant, "constant") / math.sqrt(as_number(width, "width", least=1.0))
