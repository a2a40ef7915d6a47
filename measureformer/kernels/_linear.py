"""Exact attention in linear memory, in the way that suits the device."""

import jax
from jax import Array

from measureformer import _base
from measureformer.kernels import _portable
from measureformer.kernels._problem import Problem, ScoreBias
from measureformer.kernels._swept import swept
from measureformer.kernels._tiled import tiled


def in_linear_memory(problem: Problem, score_bias: ScoreBias | None = None) -> Array:
    """A CPU gains by skipping work, and an accelerator by never asking whether it may."""
    on_cpu = _base.platform() == "cpu"
    if on_cpu or score_bias is not None:
        return tiled(problem, score_bias, branches=on_cpu)
    return swept(problem, _portable.run, jax.default_matmul_precision.value)
