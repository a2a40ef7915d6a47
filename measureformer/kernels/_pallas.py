"""The Pallas backend: each sweep is one fused kernel, where the device has one that suits."""

import functools

import jax.numpy as jnp
from jax import Array, lax

from measureformer.kernels import _pallas_gpu, _pallas_tpu, _portable, _sweep
from measureformer.kernels._cards import compute_capability
from measureformer.kernels._linear import in_linear_memory
from measureformer.kernels._problem import Problem
from measureformer.kernels._sweep import Launch, Named, Sweep
from measureformer.kernels._swept import swept


def pallas(problem: Problem) -> Array:
    """Attention by Pallas kernels on a Hopper GPU or a TPU, and by their interpreter elsewhere."""
    if problem.dtype == jnp.float64:
        # No fused product keeps float64, in which the probes verify their witnesses.
        return in_linear_memory(problem)
    if (capability := compute_capability()) not in (None, 9.0):
        raise ValueError(
            'On a GPU, backend="pallas" needs Hopper (H100, H200), of compute capability 9.0. '
            f'This one has {capability}. Use backend="auto" or backend="cudnn".'
        )
    return swept(problem, _launch, "highest")


def _launch(sweep: Sweep, rows: Named, columns: Named) -> Named:
    """All four sweeps must round a score alike, so no choice here depends on which one this is."""
    on_tpu = _pallas_tpu.run if _pallas_tpu.is_compact(rows, columns) else _portable.run
    runs: dict[str, Launch] = {
        "cuda": _on_hopper,
        "tpu": on_tpu,
        "default": functools.partial(_pallas_tpu.run, interpret=True),
    }
    bound = {platform: functools.partial(run, sweep) for platform, run in runs.items()}
    if rows["position"].dtype == jnp.int32:
        return lax.platform_dependent(rows, columns, **bound)
    narrow, fit = _narrowed(rows, columns)
    sums = lax.platform_dependent(*narrow, **bound)
    return {name: jnp.where(fit | (not sweep.mask), x, jnp.nan) for name, x in sums.items()}


def _narrowed(*sides: Named) -> tuple[list[Named], Array]:
    """The sides with positions in the kernels' 32 bits, and whether their differences fit there."""
    positions = jnp.concatenate([side["position"] for side in sides], axis=1)
    first = positions.min(axis=1, keepdims=True)
    narrow = [side | {"position": (side["position"] - first).astype(jnp.int32)} for side in sides]
    return narrow, jnp.all((positions - first).astype(jnp.int32) == positions - first)


def _on_hopper(sweep: Sweep, rows: Named, columns: Named) -> Named:
    if not _pallas_gpu.fits(sweep, rows, columns):
        return _portable.run(sweep, rows, columns)
    if sweep.dtype != jnp.bfloat16:
        return _pallas_gpu.run(sweep, rows, columns)
    # Scores of two floats would cost more than bfloat16's products do, and are seldom needed.
    return lax.cond(
        _sweep.can_round(rows, columns),
        functools.partial(_sweep.run_rounded, _pallas_gpu.run, sweep),
        functools.partial(_portable.run, sweep),
        rows,
        columns,
    )
