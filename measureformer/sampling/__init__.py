"""Laws to draw tokens from, and ways to stand in for a measure with another.

A sampler is any function `(key, n) -> Measure`. Those made here draw `n` independent atoms of
equal weight, and work under `jit` and `vmap` with `n` static.
"""

from measureformer.sampling._laws import (
    ball,
    cube,
    empirical,
    gaussian,
    mixture,
    sphere,
    student_t,
)
from measureformer.sampling._moments import as_moments as as_moments
from measureformer.sampling._quadrature import quadrature
from measureformer.sampling._quantize import as_indices as as_indices
from measureformer.sampling._quantize import find_clusters as find_clusters
from measureformer.sampling._quantize import lloyd as lloyd
from measureformer.sampling._quantize import merge_clusters as merge_clusters
from measureformer.sampling._quantize import quantize
from measureformer.sampling._truncate import truncate

__all__ = [
    "ball",
    "cube",
    "empirical",
    "gaussian",
    "mixture",
    "quadrature",
    "quantize",
    "sphere",
    "student_t",
    "truncate",
]
