"""Distances between measures: proven brackets and plans, the Sinkhorn loss and sliced W1."""

from measureformer.transport._bracket import Bracket
from measureformer.transport._coupling import Coupling, coupling
from measureformer.transport._distances import w1, w2
from measureformer.transport._exact import wasserstein as wasserstein
from measureformer.transport._sinkhorn import sinkhorn
from measureformer.transport._sliced import sliced_w1

__all__ = ["Bracket", "Coupling", "coupling", "sinkhorn", "sliced_w1", "w1", "w2"]
