"""Mixtures of two normal laws on the line, and three maps of measures to learn on them."""

import math
from typing import NamedTuple

import numpy as np

TARGETS = ("centre", "standardise", "blur")
BLUR = 1.0  # the standard deviation of the blur
FLOOR = BLUR * math.sqrt(2 / math.pi)  # σ E|Z|: no point mass is nearer to a blurred one in W1

_BLUR_NODES = 32


class Mixtures(NamedTuple):
    """A batch of laws Σ shareₖ N(meanₖ, scaleₖ²). Each field is `[laws, 2]`."""

    shares: np.ndarray
    means: np.ndarray
    scales: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, count: int) -> "Mixtures":
        """Draw laws uniformly from a box of parameters."""
        share = rng.uniform(0.2, 0.8, count)
        shares = np.stack([share, 1 - share], axis=1)
        return cls(shares, rng.uniform(-2, 2, (count, 2)), rng.uniform(0.3, 1, (count, 2)))

    def sample(self, rng: np.random.Generator, n: int) -> np.ndarray:
        """Return `[laws, n]` independent draws."""
        labels = (rng.random((len(self.shares), n)) > self.shares[:, :1]).astype(int)
        means, scales = (np.take_along_axis(x, labels, 1) for x in (self.means, self.scales))
        return means + scales * rng.normal(size=labels.shape)

    def quantiles(self, n: int) -> np.ndarray:
        """Return the `[laws, n]` quantiles at (i + ½) / n, by bisection."""
        from scipy.special import ndtr

        shares, means, scales = (field[:, :, None] for field in self)
        levels = (np.arange(n) + 0.5) / n
        low, high = np.min(means - 8 * scales, axis=1), np.max(means + 8 * scales, axis=1)
        for _ in range(32):
            middle = (low + high) / 2
            below = np.sum(shares * ndtr((middle[:, None] - means) / scales), axis=1) < levels
            low, high = np.where(below, middle, low), np.where(below, high, middle)
        return (low + high) / 2

    def image(self, target: str) -> "Mixtures":
        """Return G(μ) for each law, which is again such a mixture."""
        if target == "blur":
            return self._replace(scales=np.hypot(self.scales, BLUR))
        means = self.means - np.sum(self.shares * self.means, axis=1, keepdims=True)
        variance = np.sum(self.shares * (means**2 + self.scales**2), axis=1, keepdims=True)
        spread = np.sqrt(variance) if target == "standardise" else 1.0
        return Mixtures(self.shares, means / spread, self.scales / spread)


def image_of_samples(target: str, samples: np.ndarray) -> np.ndarray:
    """Return G(μ_N) for each row of `samples`, as N sorted atoms. Training sees nothing else."""
    if target == "blur":
        blurred = samples[:, :, None] + BLUR * normal_quantiles(_BLUR_NODES)
        ordered = np.sort(blurred.reshape(len(samples), -1), axis=1)
        return ordered.reshape(blurred.shape).mean(axis=2)
    centred = np.sort(samples - samples.mean(axis=1, keepdims=True), axis=1)
    return centred / centred.std(axis=1, keepdims=True) if target == "standardise" else centred


def normal_quantiles(n: int) -> np.ndarray:
    """Return the standard normal law's quantiles at (i + ½) / n."""
    from scipy.special import ndtri

    return ndtri((np.arange(n) + 0.5) / n)


def mean_w1(first: np.ndarray, second: np.ndarray) -> float:
    """Return the mean exact W1 between the rows of two arrays of equally weighted atoms."""
    size = np.lcm(first.shape[1], second.shape[1])
    first, second = (np.repeat(np.sort(x, axis=1), size // x.shape[1], 1) for x in (first, second))
    return float(np.abs(first - second).mean())
