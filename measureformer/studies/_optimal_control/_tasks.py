"""The two tasks of the optimal-control study. Both imitate attention with identity weights."""

import itertools

import jax
import numpy as np

from measureformer import control

DEPTH = 2
TOKENS, DIM, CELLS = 4, 2, 10
TINY_ACTIONS, TINY_CELLS = 30, 4
TARGET_NOISE = 0.2


def teacher(x: np.ndarray) -> np.ndarray:
    """Return the targets of sequences `[n, N, d]`: self-attention at inverse temperature 1/2."""
    kernel = np.exp(0.5 * x @ x.mT)
    return kernel / kernel.sum(axis=2, keepdims=True) @ x


def draw(
    rng: np.random.Generator, count: int, *, tokens: int = TOKENS, noise: float = 0.0
) -> control.Ensemble:
    """Draw `count` pairs of the published task, with uniform inputs."""
    x = rng.uniform(-1, 1, (count, tokens, DIM))
    return control.Ensemble(x, np.clip(teacher(x) + noise * rng.normal(size=x.shape), -1, 1))


def new_key(rng: np.random.Generator) -> jax.Array:
    """Draw a JAX key."""
    return jax.random.key(rng.integers(2**31))


def shifted(data: control.Ensemble, shift: float | np.ndarray) -> control.Ensemble:
    """Move the inputs inside the box, and leave the targets."""
    inputs = np.clip(np.asarray(data.inputs.points) + shift, -1, 1)
    return data.replace(inputs=data.inputs.replace(points=inputs.astype(data.weights.dtype)))


class TinyTask:
    """Two tokens on four cells of a line, with noisy targets: a known law on 256 pairs.

    Attributes:
        law: Every pair with its probability, so that a risk on it is exact.
    """

    def __init__(self) -> None:
        from scipy.special import ndtr

        edges = np.linspace(-1, 1, TINY_CELLS + 1)
        centres = (edges[1:] + edges[:-1]) / 2
        edges[[0, -1]] = -np.inf, np.inf
        cells = np.array(list(itertools.product(range(TINY_CELLS), repeat=4))).reshape(-1, 2, 2, 1)
        self._inputs, self._targets = centres[cells[:, 0]], centres[cells[:, 1]]
        clean = teacher(self._inputs)
        above, below = (ndtr((edges[cells[:, 1] + k] - clean) / TARGET_NOISE) for k in (1, 0))
        masses = np.prod(above - below, axis=(1, 2))
        self._masses = masses / masses.sum()
        self.law = control.Ensemble(self._inputs, self._targets, self._masses)

    def draw(self, rng: np.random.Generator, count: int) -> control.Ensemble:
        """Draw `count` independent pairs."""
        rows = rng.choice(len(self._masses), count, p=self._masses)
        return control.Ensemble(self._inputs[rows], self._targets[rows])
