"""What the suites on attention share: data, the float64 reference, the peers and the ceilings."""

import functools
import time
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

import measureformer as mf
from benchmarks.harness import Contender, compiled, missing

Mode = Literal["forward", "gradient", "tangent"]
MODES: tuple[Mode, ...] = ("forward", "gradient", "tangent")

# The loss of a backward pass reads only these queries, so that a float64 gradient stays cheap. No
# contender can profit from that, since the cotangent is data.
CHECKED = 32
# Matrix products and exponentials for each score.
_OPERATIONS = {"forward": (2, 1), "gradient": (7, 2), "tangent": (7, 2)}


class Case:
    """Gaussian q, k and v of shape [batch, n, heads, d], with Dirichlet weights.

    Every contender returns the output, followed by dq, dk and dv for a gradient, or by the output's
    tangent as (q, k, v) moves along (k, v, q).
    """

    def __init__(
        self,
        n: int,
        heads: int,
        d: int,
        mode: Mode = "forward",
        *,
        batch: int = 1,
        causal: bool = False,
        dtype: Any = jnp.float32,
    ) -> None:
        rng = np.random.default_rng(0)
        self.n, self.heads, self.d, self.batch = n, heads, d, batch
        self.mode, self.causal, self.dtype = mode, causal, jnp.dtype(dtype)
        vectors = rng.standard_normal((4, batch, n, heads, d), dtype=np.float32)
        self.rows = np.unique(np.linspace(0, n - 1, CHECKED).astype(int))
        vectors[3][:, ~np.isin(np.arange(n), self.rows)] = 0
        self.q, self.k, self.v, self.cotangent = (jnp.asarray(x, dtype) for x in vectors)
        self.log_weights = jnp.asarray(np.log(rng.dirichlet(np.ones(n))), jnp.float32)
        # An accelerator multiplies float32 in fewer bits by default.
        full = dtype == jnp.float32 and jax.default_backend() == "cpu"
        self.tolerance = 1e-4 if full else 3e-2

    def __str__(self) -> str:
        batch = f"{self.batch} x " * (self.batch > 1)
        sizes = f"{batch}n = {self.n:,}, h = {self.heads}, d = {self.d}"
        return f"{self.mode.capitalize()}, {sizes}{', causal' * self.causal}"

    @property
    def scores(self) -> int:
        """The number of scores, with those that a mask hides."""
        return self.batch * self.heads * self.n**2

    def error(self, result: Any, *, weighted: bool = True) -> float:
        """The largest error of any array for the batch's last member, over its largest entry."""
        q, k, v, g, *actual = (
            np.asarray(x[-1]).astype(float).swapaxes(0, 1)
            for x in (self.q, self.k, self.v, self.cotangent, *result[:4])
        )
        rows, scale = self.rows, self.d**-0.5
        scores = scale * q[:, rows] @ k.mT + weighted * np.asarray(self.log_weights, float)
        if self.causal:
            scores[:, rows[:, None] < np.arange(self.n)] = -np.inf
        p = np.exp(scores - scores.max(axis=2, keepdims=True))
        p /= p.sum(axis=2, keepdims=True)
        expected = [p @ v]
        if self.mode == "gradient":
            g = g[:, rows]
            ds = scale * p * (g @ v.mT - (g * expected[0]).sum(axis=2, keepdims=True))
            expected += [ds @ k, ds.mT @ q[:, rows], p.mT @ g]
        elif self.mode == "tangent":
            dp = scale * p * (k[:, rows] @ k.mT + q[:, rows] @ v.mT)
            expected += [dp @ v + p @ q - dp.sum(axis=2, keepdims=True) * expected[0]]
        actual[:2] = [x[:, rows] for x in actual[:2]]
        pairs = zip(actual, expected, strict=True)
        return float(np.max([abs(a - b).max() / abs(b).max() for a, b in pairs]))

    def _enter(self, function: Callable[..., jax.Array], *, weighted: bool = True) -> Contender:
        def work(positions: jax.Array, cotangent: jax.Array, *primals: jax.Array) -> tuple:
            at_positions = functools.partial(function, positions)
            q, k, v, log_weights = primals
            if self.mode == "gradient":
                out, pull = jax.vjp(at_positions, *primals)
                return out, *pull(cotangent)
            if self.mode == "tangent":
                return jax.jvp(lambda *qkv: at_positions(*qkv, log_weights), (q, k, v), (k, v, q))
            return (at_positions(*primals),)

        arguments = jnp.arange(self.n), self.cotangent, self.q, self.k, self.v, self.log_weights
        error = functools.partial(self.error, weighted=weighted)
        return compiled(work, *arguments, error=error, tolerance=self.tolerance)

    def ours(self, backend: str = "auto") -> Contender:
        """`mf.attend`. Positions arrive as traced arrays, as they do in a layer."""

        def function(positions: jax.Array, *primals: jax.Array) -> jax.Array:
            *vectors, log_weights = primals
            options = {"q_positions": positions, "k_positions": positions, "causal": self.causal}
            one = functools.partial(mf.attend, log_weights=log_weights, backend=backend, **options)
            if self.batch == 1:
                return one(*(x[0] for x in vectors))[None]
            return jax.vmap(one)(*vectors)

        return self._enter(function)

    def jax_nn(self, implementation: Any = "xla", *, weighted: bool = True) -> Contender:
        """`jax.nn.dot_product_attention`, with the log-weights as a broadcast bias."""

        def function(_: jax.Array, *primals: jax.Array) -> jax.Array:
            *vectors, log_weights = primals
            bias = log_weights[None, None, None] if weighted else None
            options = {"is_causal": self.causal, "implementation": implementation}
            return jax.nn.dot_product_attention(*vectors, bias, **options)

        return self._enter(function, weighted=weighted)

    def pytorch(self) -> Contender | str:
        """PyTorch's fused attention, or its plain one for a tangent, which the fused one lacks.

        It gets the weights as a key bias, and does not differentiate them. Its causal kernel and
        its flash attention on a GPU take no bias, so they attend without weights.
        """
        if reason := missing("torch"):
            return reason
        import torch
        from torch.nn.attention import SDPBackend, sdpa_kernel

        device = {"cpu": "cpu", "gpu": "cuda"}.get(jax.default_backend())
        if device is None or (device == "cuda" and not torch.cuda.is_available()):
            return "it cannot use JAX's device"
        dtype = getattr(torch, self.dtype.name)
        q, k, v, cotangent = (
            torch.tensor(np.asarray(x, np.float32).swapaxes(1, 2).copy()).to(device, dtype)
            for x in (self.q, self.k, self.v, self.cotangent)
        )
        vectors = tuple(x.requires_grad_(self.mode == "gradient") for x in (q, k, v))
        weighted = device == "cpu" and not self.causal
        bias = torch.tensor(np.asarray(self.log_weights))[None, None, None] if weighted else None
        sdpa = torch.nn.functional.scaled_dot_product_attention
        function = functools.partial(sdpa, attn_mask=bias, is_causal=self.causal)

        def results() -> tuple:
            if self.mode == "tangent":
                with sdpa_kernel(SDPBackend.MATH):
                    return torch.func.jvp(function, vectors, (k, v, q))
            out = function(*vectors)
            if self.mode == "gradient":
                return out, *torch.autograd.grad(out, vectors, cotangent)
            return (out,)

        def call() -> tuple:
            tensors = results()
            if device == "cuda":
                torch.cuda.synchronize()
            return tensors

        def error(tensors: tuple) -> float:
            arrays = [x.detach().float().cpu().numpy().swapaxes(1, 2) for x in tensors]
            return self.error(arrays, weighted=weighted)

        return Contender(call, error, self.tolerance)

    def shares(self, seconds: float) -> dict[str, str]:
        """The rates of products and exponentials, as shares of the measured ceilings."""
        rate = self.scores / seconds / (2 if self.causal else 1)
        (products, exponentials), (flops, exps) = _OPERATIONS[self.mode], ceilings()
        return {
            "matmul ceiling": f"{2 * products * self.d * rate / flops:.0%}",
            "exp ceiling": f"{exponentials * rate / exps:.0%}",
        }


@functools.cache
def ceilings() -> tuple[float, float]:
    """Floating-point operations per second of a large product, and exponentials per second."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    square, tile, steps = jnp.ones((side, side)), jnp.ones((side // 4, side // 2)), 100

    def exponentials(x: jax.Array) -> jax.Array:
        return jax.lax.fori_loop(0, steps, lambda _, x: jnp.exp(-x), x)

    def best(function: Callable[..., jax.Array], x: jax.Array) -> float:
        call, times = compiled(function, x).call, []
        for _ in range(7):
            start = time.perf_counter()
            call().block_until_ready()
            times.append(time.perf_counter() - start)
        return min(times)

    return 2 * side**3 / best(lambda x: x @ x, square), steps * tile.size / best(exponentials, tile)
