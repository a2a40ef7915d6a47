"""Distances between measures: proven brackets on W1, the Sinkhorn loss and sliced W1."""

from measureformer.transport._bracket import Bracket
from measureformer.transport._exact import wasserstein as wasserstein
from measureformer.transport._sinkhorn import sinkhorn
from measureformer.transport._sliced import sliced_w1
from measureformer.transport._w1 import w1

__all__ = ["Bracket", "sinkhorn", "sliced_w1", "w1"]
