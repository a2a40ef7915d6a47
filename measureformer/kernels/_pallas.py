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
    on_tpu = _pallas_tpu.run if _pallas_tpu.is_compact(sweep, rows, columns) else _portable.run
    runs: dict[str, Launch] = {
        "cuda": _on_hopper,
        "tpu": on_tpu,
        "default": functools.partial(_pallas_tpu.run, interpret=True),
    }
    bound = {platform: functools.partial(run, sweep) for platform, run in runs.items()}
    return lax.platform_dependent(rows, columns, **bound)


def _on_hopper(sweep: Sweep, rows: Named, columns: Named) -> Named:
    if _pallas_gpu.schedule(sweep, rows, columns) is None:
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
