"""Weighted attention against PyTorch and `jax.nn.dot_product_attention`."""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

import measureformer as mf
from benchmarks._attention import Case, ceilings
from benchmarks.harness import Row, compiled, race

OURS, TORCH, JAX = "measureformer", "PyTorch", "jax.nn"
# Tokens, heads and head dimension.
SHORT = (128, 12, 32), (256, 12, 64), (512, 12, 64), (1024, 8, 16), (1024, 8, 64)
LONG = (4096, 1, 4), (16384, 1, 4), (8192, 2, 16), (4096, 4, 32), (4096, 8, 64)
CAUSAL = (1024, 8, 64), (16384, 1, 4), (4096, 8, 64)
TANGENT = (256, 12, 64), (1024, 8, 64), (4096, 4, 32)


def run(quick: bool) -> Iterator[Row]:
    """Values, gradients and tangents, with and without a mask, and then a long layer."""
    cases = [
        *((shape, mode, False) for mode in ("forward", "gradient") for shape in SHORT + LONG),
        *((shape, mode, True) for mode in ("forward", "gradient") for shape in CAUSAL),
        *((shape, "tangent", False) for shape in TANGENT),
    ]
    for shape, mode, causal in cases[::4] if quick else cases:
        yield _against_peers(Case(*shape, mode, causal=causal), 3 if quick else 9)
    if not quick:
        yield _long_layer(65536)


def _against_peers(case: Case, rounds: int) -> Row:
    # jax.nn holds two float32 copies of its scores, or four for a derivative.
    fits = case.scores * (1 if case.mode == "forward" else 2) <= 2**27
    contenders = {
        OURS: case.ours(),
        TORCH: case.pytorch(),
        JAX: case.jax_nn() if fits else "memory",
    }
    targets = {}
    if case.mode != "tangent" and jax.default_backend() == "cpu":
        targets[TORCH] = 1.5 if case.d == 4 and not case.causal else 0.9
        if case.n >= 4096:
            targets[JAX] = 3.0
    row = race(str(case), contenders, rounds=rounds, targets=targets)
    row.notes.update(case.shares(row.ours.median))
    return row


def _long_layer(n: int) -> Row:
    rng = np.random.default_rng(0)
    mu = mf.Measure(rng.normal(size=(n, 4)), rng.random(n))
    layer = mf.Attention.from_matrices(np.eye(4) / 2, np.eye(4))
    gradient = jax.grad(lambda layer, mu: jnp.square(layer(mu).points).sum(), (0, 1))
    flops, exps = ceilings()
    notes = {"ceiling, GFLOP/s": flops / 1e9, "ceiling, G exp/s": exps / 1e9}
    work = f"A layer and its gradient, n = {n:,}, d = 4"
    return race(work, {OURS: compiled(gradient, layer, mu)}, rounds=0, notes=notes)
