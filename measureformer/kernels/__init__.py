"""Weighted attention on bare arrays: one function, and one file for each of its backends."""

from measureformer.kernels._attend import attend
from measureformer.kernels._attend import reference as reference
from measureformer.kernels._sharded import attend_sharded as attend_sharded

__all__ = ["attend"]
