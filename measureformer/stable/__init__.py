"""Layers whose W1 constant is small, global and proven, and the training that uses it.

`GaussianAttention` and `Centre` move a cloud, `Potentials` reads it, and `MaxMin` turns the
readings into logits. `Capped` holds a layer under a stated constant. No constant depends on the
number of tokens, on their dimension or on how far they lie from the origin.
"""

from measureformer.stable._attention import GaussianAttention
from measureformer.stable._capped import Capped
from measureformer.stable._centre import Centre
from measureformer.stable._loss import margin_loss
from measureformer.stable._readout import MaxMin, Potentials
from measureformer.stable._train import train_classifier

__all__ = [
    "Capped",
    "Centre",
    "GaussianAttention",
    "MaxMin",
    "Potentials",
    "margin_loss",
    "train_classifier",
]
