"""All that a GPU or a TPU should show, in eight minutes. A CPU rehearses it at toy sizes.

Every backend is first checked against float64, and one that fails is not timed.
"""

import dataclasses
import functools
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp

import measureformer as mf
from benchmarks import transport
from benchmarks._attention import MODES, Case, Mode
from benchmarks.harness import Contender, Row, Timing, compiled, race
from measureformer import probes

XLA, CUDNN, TORCH = "XLA", "unweighted cuDNN", "PyTorch"
LAST_START = 7 * 60  # seconds, after which no further row is begun
REPEATS = 10  # calls in a timed round, since one is too short to wake a card's clocks


@dataclasses.dataclass(frozen=True)
class Sizes:
    """Attention as (batch, tokens, heads, head dimension), and the points of the other work."""

    long: tuple[int, int, int, int] = 1, 16_384, 2, 64
    batched: tuple[int, int, int, int] = 64, 1024, 8, 64
    short: tuple[int, int, int, int] = 1, 512, 12, 64
    checked: tuple[int, int, int, int] = 2, 1001, 3, 64
    points: int = 2048


TOY = Sizes((1, 300, 1, 8), (2, 40, 2, 8), (1, 32, 2, 8), (2, 35, 2, 8), 64)


def run(quick: bool) -> Iterator[Row]:
    """The checks, and then the timings, the most wanted first."""
    start, sizes = time.monotonic(), TOY if jax.default_backend() == "cpu" else Sizes()
    modes, failed = MODES[:1] if quick else MODES, set()
    for backend, dtype in _backends():
        for mode in modes[-2:]:  # Both derivatives come with the value.
            row = _check(backend, dtype, mode, sizes)
            if not row.ours.correct and dtype == jnp.bfloat16:
                failed.add(backend)
            yield row
    timed = [name for name, dtype in _backends() if dtype == jnp.bfloat16 and name not in failed]
    jobs = [
        *(functools.partial(_attention, sizes.long, mode, timed) for mode in modes),
        functools.partial(_sinkhorn, sizes.points),
        functools.partial(transport.one_problem, "Gaussian", sizes.points, 64, 1, with_ott=True),
        functools.partial(_probe, sizes.points // 4),
        *(
            functools.partial(_attention, shape, mode, timed)
            for shape in (sizes.batched, sizes.short)
            for mode in modes
        ),
    ]
    for done, job in enumerate(jobs):
        if time.monotonic() - start > LAST_START:
            print(f"Out of time: the last {len(jobs) - done} cases were not run.", file=sys.stderr)
            return
        yield from job()


def _backends() -> list[tuple[str, Any]]:
    """The backends that this device has, with their types. A CPU stands in for every device."""
    device, both = jax.devices()[0], (jnp.bfloat16, jnp.float32)
    capability = float(getattr(device, "compute_capability", 9.0))
    backends = [("auto", dtype) for dtype in both]
    backends += [("dense", jnp.float32), ("chebyshev", jnp.float32)]
    if device.platform != "tpu" and capability >= 8:
        backends += [("cudnn", jnp.bfloat16)]
    if capability == 9:
        backends += [("pallas", dtype) for dtype in both]
    return backends


def _check(backend: str, dtype: Any, mode: Mode, sizes: Sizes) -> Row:
    batch, n, heads, d = sizes.checked
    if backend == "chebyshev":
        case = Case(4 * n, 1, 1, mode, dtype=dtype)
    else:
        case = Case(n, heads, d, mode, batch=batch, causal=True, dtype=dtype)
    work = f"Check of {backend} in {case.dtype}: {case}"
    try:
        return race(work, {backend: case.ours(backend)}, rounds=0)
    except Exception as error:  # The other backends still deserve the device's time.
        traceback.print_exc()
        wrong = Timing([float("nan")], None, None, None, correct=False)
        return Row(work, {backend: wrong}, {}, {}, notes={"raised": type(error).__name__})


def _attention(shape: tuple[int, ...], mode: Mode, backends: list[str]) -> Iterator[Row]:
    batch, n, heads, d = shape
    case = Case(n, heads, d, mode, batch=batch, dtype=jnp.bfloat16)
    peers: dict[str, Contender | str] = {XLA: case.jax_nn(), TORCH: case.pytorch()}
    if mode == "tangent":
        peers[CUDNN] = "it has no tangent"
    elif jax.default_backend() == "gpu" and "cudnn" in backends:
        peers[CUDNN] = case.jax_nn("cudnn", weighted=False)
    else:
        peers[CUDNN] = "it does not run on this device"
    for backend in backends:
        is_fused = backend != "auto" and mode != "tangent"
        targets = {XLA: 5.0, CUDNN: 0.8} if is_fused and shape == Sizes().long else None
        entered = {backend: case.ours(backend), **peers}
        repeated = {name: _repeated(one) for name, one in entered.items()}
        yield race(f"{case}, bfloat16, {backend}", repeated, targets=targets)


def _repeated(contender: Contender | str) -> Contender | str:
    if isinstance(contender, str):
        return contender

    def call() -> Any:
        for _ in range(REPEATS):
            result = jax.block_until_ready(contender.call())
        return result

    return dataclasses.replace(contender, call=call, time_factor=1 / REPEATS)


def _sinkhorn(n: int) -> Iterator[Row]:
    from ott.geometry import costs, pointcloud
    from ott.tools.sinkhorn_divergence import sinkhorn_divergence

    def theirs(mu: mf.Measure, nu: mf.Measure) -> jax.Array:
        options = {"a": mu.weights, "b": nu.weights, "cost_fn": costs.Euclidean(), "epsilon": 0.05}
        return sinkhorn_divergence(pointcloud.PointCloud, mu.points, nu.points, **options)[0]

    pair = transport.clouds("Gaussian", n, 3)
    peer = compiled(theirs, *pair)
    ours = functools.partial(mf.sinkhorn, epsilon=0.05)
    checks = {"error": _relative_to(float(peer.call())), "tolerance": 0.02}
    contenders = {"ours": compiled(ours, *pair, **checks), "ott-jax": peer}
    yield race(f"sinkhorn, n = {n:,}, d = 3", contenders, rounds=3)


def _relative_to(expected: float) -> Callable[[Any], float]:
    return lambda value: abs(float(value) / expected - 1)


def _probe(n: int) -> Iterator[Row]:
    key = jax.random.key(0)
    model = mf.Transformer.init(key, dim=32, depth=2, heads=4)
    search = functools.partial(probes.lipschitz, key, model, transport.clouds("Gaussian", n, 32)[0])
    ours = Contender(search, lambda found: _relative_to(found.derivative)(found.ratio), 0.01)
    yield race(f"probes.lipschitz, two blocks of width 32, n = {n:,}", {"ours": ours}, rounds=1)
