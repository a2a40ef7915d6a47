"""How much of a map's output is rounding error."""

import math

import numpy as np

from measureformer.core import Cloud, Measure
from measureformer.probes._log_transport import CLEAR, EPS
from measureformer.probes._maps import Calls, support

_STEP = 1e-6  # smooth change leaves no fourth difference at this step, yet float32 feels it
_SAFETY = 8


def relative_rounding(call: Calls, mu: Measure) -> float:
    """Estimate the error in f's outputs near `mu`, as a share of their size.

    A map may return float64 and still compute in float32, so the type says too little. High
    differences along a short line isolate the noise, as in Moré and Wild's method.
    """
    points = np.asarray(mu.points)
    start, direction = np.random.default_rng(0).normal(size=(2, *points.shape))
    length = np.abs(points).max() or 1.0
    # Starting beside the atoms avoids a kink that they may have been placed on.
    line = [points + length * (start / 100 + k * _STEP * direction) for k in range(8)]
    images = [
        support(call(Measure(x, log_weights=mu.log_weights, positions=mu.positions))) for x in line
    ]
    noise = 0.0
    if len({image.points.shape for image in images}) == 1 and all(map(is_finite, images)):
        differences = np.diff([image.points for image in images], 4, axis=0)
        # A fourth difference has 70 times the variance of one value.
        typical = np.quantile(np.linalg.norm(differences, axis=-1), 0.75) / math.sqrt(70)
        noise = typical / (size(*images) or 1.0)
    return _SAFETY * max(EPS, float(noise))


def size(*images: Cloud) -> np.ndarray:
    """Return the largest norm of an atom, for each entry of a batch."""
    return np.max([np.linalg.norm(image.points, axis=-1).max(axis=-1) for image in images], axis=0)


def is_finite(image: Cloud) -> np.ndarray:
    """Whether a cloud is free of NaN and overflow, for each entry of a batch."""
    return (np.abs(image.points) < 1e150).all(axis=(-2, -1)) & (image.log_weights < 1).all(axis=-1)


def log_floor(blur: np.ndarray) -> np.ndarray:
    """Return the log of the distance that heavy atoms could make up without being seen to move."""
    with np.errstate(divide="ignore"):
        return np.log(4 * CLEAR * blur)
