"""The action quantizer: a finite set of layers to choose from."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from measureformer._base import Frozen, is_concrete, require_not_negative, require_sizes
from measureformer.core import (
    MLP,
    Attention,
    Linear,
    Pointwise,
    Sum,
    Transformer,
    as_weight,
    static,
)


class Clip(Pointwise, tag="clip"):
    """Clip each coordinate to [-1, 1], which keeps the tokens in the box."""

    def _apply(self, x: jax.Array) -> jax.Array:
        return jnp.clip(x, -1, 1)


class Actions(Frozen, tag="actions"):
    """A finite list of layers, each x ↦ clip(W relu(Ax + b) + Σⱼ softmaxⱼ(β Qx·Kxⱼ) Vxⱼ).

    Indexing by a slice or a list gives a shorter list, so `actions[:k]` are nested sets. The
    arrays are trainable: `jax.grad` of a loss of `actions.model()` fits them. The risk bounds
    need a list that was fixed before the training data were seen.

    Args:
        W: `[count, d, d]`, as are `A`, `Q`, `K` and `V`.
        A: The MLP's first matrix.
        b: `[count, d]`.
        Q: The query matrix.
        K: The key matrix.
        V: The value matrix.
        beta: The inverse temperature β.

    Examples:
        >>> actions = Actions.sample(jax.random.key(0), 10, dim=2)
        >>> len(actions[:4]), len(actions[[7, 2, 7]].model())
        (4, 3)
    """

    _: dataclasses.KW_ONLY
    W: jax.Array
    A: jax.Array
    b: jax.Array
    Q: jax.Array
    K: jax.Array
    V: jax.Array
    beta: float = static(0.5)

    def __post_init__(self) -> None:
        arrays = {name: as_weight(getattr(self, name), name) for name in self._data_fields}
        shapes = {name: array.shape for name, array in arrays.items()}
        bias = shapes["b"]
        square = all(shapes[name] == bias + bias[-1:] for name in "WAQKV")
        if len(bias) != 2 or 0 in bias or not square:
            raise ValueError(
                f"Actions needs b [count, d] and five matrices [count, d, d], but got {shapes}."
            )
        if is_concrete(arrays) and not all(np.isfinite(x).all() for x in arrays.values()):
            raise ValueError("An action has a NaN or infinite weight; remove it.")
        require_not_negative(beta=self.beta)
        self._assign(**arrays, beta=float(self.beta))

    @classmethod
    def sample(
        cls, key: jax.Array, count: int, *, dim: int, scale: float = 1.0, beta: float = 0.5
    ) -> "Actions":
        """Draw `count` layers on tokens of dimension `dim`, with entries uniform on ±`scale`."""
        require_sizes(count=count, dim=dim)
        require_not_negative(scale=scale)
        W, A, b, Q, K, V = _uniform_weights(key, scale, count, dim)
        return cls(W=W, A=A, b=b, Q=Q, K=K, V=V, beta=beta)

    def jitter(self, key: jax.Array, count: int, *, scale: float = 0.1) -> "Actions":
        """Return `count` layers: these in turn, with noise uniform on ±`scale` on every entry.

        Layers fitted by gradient on a separate split, then jittered, make a far better list than
        random ones.
        """
        noise = Actions.sample(key, count, dim=self.dim, scale=scale, beta=self.beta)
        return jax.tree.map(jnp.add, self[np.arange(count) % len(self)], noise)

    def model(self) -> Transformer:
        """Return the layers in a chain. Each block is `Sum(attention, mlp)`, then a clip."""
        return _chain(self)

    @property
    def dim(self) -> int:
        """The tokens' dimension."""
        return self.b.shape[1]

    def __len__(self) -> int:
        return len(self.b)

    def __getitem__(self, index: Any) -> "Actions":
        index = index if isinstance(index, slice) else np.atleast_1d(index)
        rows = np.arange(len(self))[index] if np.size(index) else np.zeros(0, int)
        if rows.ndim != 1 or rows.size == 0:
            raise ValueError(f"{index} must select a flat list of one or more actions.")
        return _take(self, rows)


def rounding_error(layers: Actions, cells: int | None) -> float:
    """Bound how far rounding moves a token's image under `layers.model()`.

    A layer is Λ-Lipschitz in the largest token distance, with
    Λ = |W||A| + |V| (1 + 2β |QᵀK| R²) and R² = d, and each rounding adds h = √d / `cells`.
    """
    if cells is None:
        return 0.0
    W, A, _, Q, K, V = (np.asarray(leaf, np.float64) for leaf in jax.tree.leaves(layers))
    norm = functools.partial(np.linalg.matrix_norm, ord=2)
    sharpness = 2 * layers.beta * norm(Q.mT @ K) * layers.dim
    error = step = math.sqrt(layers.dim) / cells
    for constant in norm(W) * norm(A) + norm(V) * (1 + sharpness):
        error = float(constant) * error + step
    return error


@functools.partial(jax.jit, static_argnums=(2, 3))
def _uniform_weights(key: jax.Array, scale: float, count: int, dim: int) -> tuple[jax.Array, ...]:
    rows = scale * jax.random.uniform(key, (count, 5 * dim + 1, dim), minval=-1, maxval=1)
    W, A, Q, K, V = jnp.split(rows[:, 1:], 5, axis=1)
    return W, A, rows[:, 0], Q, K, V


@jax.jit
def _take(actions: Actions, rows: jax.Array) -> Actions:
    return jax.tree.map(lambda leaf: leaf[rows], actions)


@jax.jit
def _chain(actions: Actions) -> Transformer:
    blocks = []
    for W, A, b, Q, K, V in zip(*jax.tree.leaves(actions), strict=True):
        attention = Attention(
            query=Linear(Q.T[:, None]),
            key=Linear(K.T[:, None]),
            value=Linear(V.T[:, None]),
            out=Linear(jnp.eye(actions.dim, dtype=V.dtype)[None]),
            scale=actions.beta,
        )
        blocks.append(Transformer(Sum(attention, MLP(Linear(A.T, b), Linear(W.T))), Clip()))
    return Transformer(*blocks)
