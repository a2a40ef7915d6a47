"""Multi-head attention against a measure."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from measureformer import kernels
from measureformer._base import require_sizes, static
from measureformer.core._encodings import Encoding
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure, require_measure
from measureformer.core._pointwise import Linear, Norm, as_weight, random_linear, require_linears


class Attention(Layer, tag="attention"):
    """Softmax attention in which each key counts by its weight.

    A head gives ∫ value(y) e^s dμ(y) / ∫ e^s dμ(y), with s = scale · query(x)·key(y), and `out`
    joins the heads. There is no skip connection: wrap the layer in `Residual` for one.

    Args:
        query: Weight `[d_query, h, e]`.
        key: Weight `[d, g, e]`. With g < h, each group of h/g heads shares keys and values.
        value: Weight `[d, g, f]`.
        out: Weight `[h, f, d_out]`.
        scale: 1/√e by default.
        causal: A query sees only keys at its own position or before.
        window: A query sees only keys fewer than this many positions away.
        encoding: A `Rotary` or a `RelativeBias`.
        backend: The kernel; see `attend`.
        query_norm: A `Norm` of dimension e for each head's query, before any rotation, as in
            Qwen3. No bound covers attention with such a norm.
        key_norm: Likewise for the keys.
    """

    query: Linear
    key: Linear
    value: Linear
    out: Linear
    scale: float | None = static(None)
    causal: bool = False
    window: int | None = None
    encoding: Encoding | None = None
    backend: str = "auto"
    query_norm: Norm | None = None
    key_norm: Norm | None = None

    def __init__(
        self,
        *,
        query: Linear,
        key: Linear,
        value: Linear,
        out: Linear,
        scale: float | None = None,
        causal: bool = False,
        window: int | None = None,
        encoding: Encoding | None = None,
        backend: str = "auto",
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
    ) -> None:
        require_linears(3, query=query, key=key, value=value, out=out)
        q, k, v, o = (linear.weight.shape for linear in (query, key, value, out))
        if q[2] != k[2] or k[:2] != v[:2] or o[:2] != (q[1], v[2]) or q[1] % k[1]:
            raise ValueError(
                "Attention needs query [d_query, h, e], key [d, g, e], value [d, g, f] and "
                f"out [h, f, d_out], with g dividing h, but got {q}, {k}, {v} and {o}."
            )
        if window is not None:
            require_sizes(window=window)
        if not isinstance(encoding, Encoding | None):
            raise TypeError(f"encoding must be a Rotary or a RelativeBias, but got {encoding!r}.")
        for name, norm in ("query_norm", query_norm), ("key_norm", key_norm):
            if norm is not None and not (isinstance(norm, Norm) and len(norm.scale) == q[2]):
                raise ValueError(f"{name} must be a Norm of a head's dimension, {q[2]}: {norm!r}.")
        self._assign(query=query, key=key, value=value, out=out, encoding=encoding)
        self._assign(query_norm=query_norm, key_norm=key_norm)
        scale = None if scale is None else float(scale)
        self._assign(scale=scale, causal=causal, window=window, backend=backend)

    @classmethod
    def init(
        cls,
        key: jax.Array,
        *,
        dim: int,
        heads: int = 1,
        head_dim: int | None = None,
        groups: int | None = None,
        query_dim: int | None = None,
        out_dim: int | None = None,
        bias: bool = False,
        causal: bool = False,
        window: int | None = None,
        encoding: Encoding | None = None,
        backend: str = "auto",
        dtype: Any = float,
    ) -> "Attention":
        """Draw weights of variance 1/fan-in.

        Args:
            key: A random key.
            dim: The context's dimension.
            heads: The number of heads.
            head_dim: `dim` / `heads`, rounded up, by default.
            groups: The number of key and value heads; `heads` by default.
            query_dim: The queries' dimension; `dim` by default.
            out_dim: `query_dim` by default.
            bias: Whether the four maps have biases, which start at zero.
            causal: As in the constructor.
            window: As in the constructor.
            encoding: As in the constructor.
            backend: As in the constructor.
            dtype: The weights' type.
        """
        require_sizes(dim=dim, heads=heads)
        head_dim = -(-dim // heads) if head_dim is None else head_dim
        groups = heads if groups is None else groups
        query_dim = dim if query_dim is None else query_dim
        out_dim = query_dim if out_dim is None else out_dim
        require_sizes(head_dim=head_dim, groups=groups, query_dim=query_dim, out_dim=out_dim)
        keys = jax.random.split(key, 4)
        draw = functools.partial(random_linear, bias=bias, dtype=dtype)
        return cls(
            query=draw(keys[0], (query_dim,), (heads, head_dim)),
            key=draw(keys[1], (dim,), (groups, head_dim)),
            value=draw(keys[2], (dim,), (groups, head_dim)),
            out=draw(keys[3], (heads, head_dim), (out_dim,)),
            causal=causal,
            window=window,
            encoding=encoding,
            backend=backend,
        )

    @classmethod
    def from_matrices(cls, A: Any, V: Any, *, backend: str = "auto") -> "Attention":
        """Build the layer of the theory: scores x·Aₕy and values Vₕy, summed over heads.

        Args:
            A: `[h, d_query, d]`; one head may drop its axis.
            V: `[h, d_out, d]`, likewise.
            backend: The kernel; see `attend`.

        Examples:
            >>> mean = Attention.from_matrices([[0.0]], [[1.0]])
            >>> print(mean(Measure([1.0, 3.0])).points.ravel())
            [2. 2.]
        """
        A, V = as_weight(A, "A"), as_weight(V, "V")
        A, V = (matrix[None] if matrix.ndim == 2 else matrix for matrix in (A, V))
        if A.ndim != 3 or V.ndim != 3 or A.shape[::2] != V.shape[::2]:
            raise ValueError(
                f"A must be [h, d_query, d] and V [h, d_out, d], but got {A.shape} and {V.shape}."
            )
        heads, _, dim = A.shape
        identity = jnp.eye(dim, dtype=jnp.result_type(A, V))[:, None]
        return cls(
            query=Linear(A.transpose(1, 0, 2)),
            key=Linear(jnp.repeat(identity, heads, axis=1)),
            value=Linear(jnp.repeat(identity, heads, axis=1)),
            out=Linear(V.transpose(0, 2, 1)),
            scale=1.0,
            backend=backend,
        )

    def at(self, mu: Measure, x: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Attend from the queries `x` to the context `mu`."""
        q, k, v = self._project(mu, x, positions)
        return self.out._apply(self._attend(q, k, v, mu, positions))

    def _attend(
        self, q: jax.Array, k: jax.Array, v: jax.Array, mu: Measure, positions: jax.Array | None
    ) -> jax.Array:
        ordered = self._reads_positions
        return kernel_for(mu)(
            q,
            k,
            v,
            mu.log_weights,
            scale=self.scale,
            causal=self.causal,
            window=self.window,
            q_positions=positions if ordered else None,
            k_positions=mu.positions if ordered else None,
            score_bias=None if self.encoding is None else self.encoding._score_bias,
            backend=self.backend,
        )

    @property
    def _reads_positions(self) -> bool:
        return self.causal or self.window is not None or self.encoding is not None

    def _project(
        self, mu: Measure, x: jax.Array, positions: jax.Array | None
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        require_measure(mu)
        q, v = self._queries(x), self.value._apply(mu.points)
        k = _by_head(self.key_norm, self.key._apply(mu.points))
        if not self._reads_positions:
            return q, k, v
        if mu.positions is None or positions is None:
            raise ValueError(
                "This attention is causal, windowed or has an encoding, so the context and the "
                "queries need positions: mf.Measure(points, positions=jnp.arange(n))."
            )
        if self.encoding is None:
            return q, k, v
        return self.encoding._turn(q, positions), self.encoding._turn(k, mu.positions), v

    def _queries(self, x: jax.Array) -> jax.Array:
        return _by_head(self.query_norm, self.query._apply(jnp.asarray(x)))


def kernel_for(mu: Measure) -> Callable[..., jax.Array]:
    """Return `attend`, on all the devices that `mu` is sharded over."""
    if mu.mesh is None or mu.axis is None:
        return kernels.attend
    return functools.partial(kernels.attend_sharded, mu.mesh, mu.axis)


def _by_head(norm: Norm | None, heads: jax.Array) -> jax.Array:
    if norm is None:
        return heads
    return norm._apply(heads.reshape(-1, heads.shape[-1])).reshape(heads.shape)
