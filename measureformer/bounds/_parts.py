"""Each kind of layer, reduced to the float64 matrices and norms that the theory speaks of."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from measureformer.bounds._numbers import as_array, spectral_norm
from measureformer.core import MLP, Attention, Linear, Norm


class NotCovered(ValueError):
    """Raised when no result covers a layer. The message names the layer and says why."""


@dataclasses.dataclass(frozen=True)
class Head:
    """The head x ↦ V m(Aᵀx + t⁰), where m(t) is the context's mean under the tilt e^(t·y).

    A and V stay factored, in orthonormal coordinates of the head's own width, so that lengths
    there are the lengths of the theory.
    """

    tilt: np.ndarray  # x @ tilt + tilt_bias is t
    tilt_bias: np.ndarray
    key: np.ndarray  # y @ key is y, in the coordinates of t
    pull: np.ndarray  # y @ pull is A y
    value: np.ndarray  # y @ value is V y
    out: np.ndarray  # from the coordinates of V y to the output's
    a: float
    v: float


@dataclasses.dataclass(frozen=True)
class Heads:
    """An attention layer: the sum of its heads, plus a constant."""

    heads: tuple[Head, ...]
    constant: np.ndarray
    out_bias: np.ndarray
    causal: bool
    window: int | None
    dim: int
    query_dim: int

    @functools.cached_property
    def a(self) -> np.ndarray:
        """|Aₕ|, for each head."""
        return np.array([head.a for head in self.heads])

    @functools.cached_property
    def v(self) -> np.ndarray:
        """|Vₕ|, for each head."""
        return np.array([head.v for head in self.heads])

    @functools.cached_property
    def tilt_bias(self) -> np.ndarray:
        """|t⁰ₕ|, for each head."""
        return np.array([np.linalg.norm(head.tilt_bias) for head in self.heads])

    @property
    def masked(self) -> bool:
        """Whether a query sees only part of the context."""
        return self.causal or self.window is not None

    @property
    def mask_name(self) -> str:
        """The layer's name in a refusal."""
        return "causal Attention" if self.causal else "windowed Attention"

    def sees(self, query_positions: np.ndarray, positions: np.ndarray) -> np.ndarray:
        """Return which tokens each query sees, `[m, n]`."""
        offsets = query_positions[:, None] - positions[None]
        near = np.abs(offsets) < (math.inf if self.window is None else self.window)
        return near & (offsets >= 0) if self.causal else near


@dataclasses.dataclass(frozen=True)
class Map:
    """A `Linear` or an `MLP`: a map of one token, with a global Lipschitz constant."""

    apply: Callable[[np.ndarray], np.ndarray]
    lipschitz: float
    dim: int

    @functools.cached_property
    def offset(self) -> float:
        """|φ(0)|."""
        return float(np.linalg.norm(self.apply(np.zeros((1, self.dim)))))


@dataclasses.dataclass(frozen=True)
class Normaliser:
    """A `Norm`: x ↦ g ⊙ Px / σ(x) + b, with σ(x)² = |Px|²/d + eps."""

    scale: np.ndarray
    bias: np.ndarray
    eps: float
    rms: bool

    @property
    def dim(self) -> int:
        """The tokens' dimension d."""
        return len(self.scale)

    @functools.cached_property
    def gain(self) -> float:
        """G = |diag(g) P|."""
        return spectral_norm(self.centre(np.diag(self.scale)))

    @property
    def reach(self) -> float:
        """A bound on the distance of any output from b."""
        return math.sqrt(self.dim) * self.gain

    @property
    def radius(self) -> float:
        """A bound on the length of any output."""
        return self.reach + float(np.linalg.norm(self.bias))

    def centre(self, tokens: np.ndarray) -> np.ndarray:
        """Return Px."""
        return tokens if self.rms else tokens - tokens.mean(axis=1, keepdims=True)

    def least_deviation(self, tokens: np.ndarray, radii: np.ndarray | float = 0.0) -> np.ndarray:
        """Return the least σ within `radii` of each token."""
        lengths = np.hypot.reduce(self.centre(tokens), axis=1, initial=0.0)  # squares may overflow
        return np.hypot(np.maximum(lengths - radii, 0) / math.sqrt(self.dim), math.sqrt(self.eps))

    def apply(self, tokens: np.ndarray) -> np.ndarray:
        """Normalise each token."""
        deviations = self.least_deviation(tokens)
        units = self.centre(tokens) / np.where(deviations == 0, 1, deviations)[:, None]
        return units * self.scale + self.bias


def read_attention(layer: Attention) -> Heads:
    """Factor each head, and fold the biases into t⁰ and one constant. A key's bias cancels."""
    if layer.encoding is not None:
        raise NotCovered(
            f"No result covers Attention with a {type(layer.encoding).__name__} encoding. "
            "Measure it with probes.lipschitz instead."
        )
    (query, query_bias), (key, _), (value, value_bias) = (
        _affine(linear, inputs=1) for linear in (layer.query, layer.key, layer.value)
    )
    out, out_bias = _affine(layer.out, inputs=2)
    scale = query.shape[2] ** -0.5 if layer.scale is None else layer.scale
    heads, constant = [], out_bias
    for h in range(len(out)):
        group = h // (len(out) // key.shape[1])
        key_basis, key_factor = np.linalg.qr(key[:, group])
        out_basis, out_factor = np.linalg.qr(out[h].T)
        tilt = scale * query[:, h] @ key_factor.T
        tilt_factor = np.linalg.qr(tilt).R
        values = value[:, group] @ out_factor.T
        heads.append(
            Head(
                tilt=tilt,
                tilt_bias=scale * query_bias[h] @ key_factor.T,
                key=key_basis,
                pull=key_basis @ tilt_factor.T,
                value=values,
                out=out_basis.T,
                a=spectral_norm(tilt_factor),
                v=spectral_norm(values),
            )
        )
        constant = constant + value_bias[group] @ out[h]
    return Heads(tuple(heads), constant, out_bias, layer.causal, layer.window, len(key), len(query))


def read_linear(layer: Linear) -> Map:
    """Read an affine map."""
    if layer.weight.ndim != 2:
        raise NotCovered(
            f"No result covers a Linear of shape {layer.weight.shape} outside Attention."
        )
    weight, bias = _affine(layer, inputs=1)
    return Map(lambda tokens: tokens @ weight + bias, spectral_norm(weight), len(weight))


def read_mlp(layer: MLP) -> Map:
    """Read an MLP, whose constant is |W₂| max|act'| |W₁|."""
    if layer.gate is not None:
        raise NotCovered(
            "No result covers a gated MLP, which has no global Lipschitz constant. "
            "Measure it with probes.lipschitz instead."
        )
    if layer.activation not in ACTIVATIONS:
        raise NotCovered(f"No result covers an MLP with the activation {layer.activation!r}.")
    activation, steepest = ACTIVATIONS[layer.activation]
    up, down = read_linear(layer.up), read_linear(layer.down)
    return Map(
        lambda tokens: down.apply(activation(up.apply(tokens))),
        down.lipschitz * steepest * up.lipschitz,
        up.dim,
    )


def read_norm(layer: Norm) -> Normaliser:
    """Read a LayerNorm or an RMSNorm."""
    scale = as_array(layer.scale, _WEIGHTS)
    bias = np.zeros_like(scale) if layer.bias is None else as_array(layer.bias, _WEIGHTS)
    return Normaliser(scale, bias, layer.eps, layer.rms)


def _affine(layer: Linear, *, inputs: int) -> tuple[np.ndarray, np.ndarray]:
    weight = as_array(layer.weight, _WEIGHTS)
    bias = as_array(0.0 if layer.bias is None else layer.bias, _WEIGHTS)
    return weight, np.broadcast_to(bias, weight.shape[inputs:])


def _gelu(x: np.ndarray) -> np.ndarray:
    from scipy.special import ndtr

    return x * ndtr(x)


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * (1 + np.tanh(math.sqrt(2 / math.pi) * x * (1 + 0.044715 * x * x))) / 2


_WEIGHTS = "the model's weights"

# Each activation, with its steepest slope rounded up.
ACTIVATIONS: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "relu": (lambda x: np.maximum(x, 0), 1.0),
    "gelu": (_gelu, 1.12891),
    "gelu_tanh": (_gelu_tanh, 1.12900),
    "silu": (lambda x: x * (1 + np.tanh(x / 2)) / 2, 1.09984),
    "tanh": (np.tanh, 1.0),
}
