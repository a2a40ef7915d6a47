"""Measures, and the layers that map one measure to another."""

from measureformer._base import static
from measureformer.core import walk as walk
from measureformer.core._atoms import as_floats as as_floats
from measureformer.core._atoms import as_log_weights as as_log_weights
from measureformer.core._atoms import as_points as as_points
from measureformer.core._atoms import near_origin as near_origin
from measureformer.core._atoms import power_of_two as power_of_two
from measureformer.core._attention import Attention
from measureformer.core._attention import kernel_for as kernel_for
from measureformer.core._cloud import Cloud as Cloud
from measureformer.core._compose import Composite as Composite
from measureformer.core._compose import Cross, Residual, Sum, Transformer
from measureformer.core._compose import Rows as Rows
from measureformer.core._encodings import Encoding as Encoding
from measureformer.core._encodings import RelativeBias, Rotary
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure, mix, stack
from measureformer.core._measure import have_same_weights as have_same_weights
from measureformer.core._measure import moved as moved
from measureformer.core._measure import require_measure as require_measure
from measureformer.core._measure import unfrozen as unfrozen
from measureformer.core._measure import weighted_sum as weighted_sum
from measureformer.core._pointwise import MLP, Linear, Norm
from measureformer.core._pointwise import Pointwise as Pointwise
from measureformer.core._pointwise import as_weight as as_weight
from measureformer.core._pool import Pool
from measureformer.core._sharding import shard
from measureformer.core._tokens import Embedding, PatchEmbedding, TiedHead, TokenModel

__all__ = [
    "MLP",
    "Attention",
    "Cross",
    "Embedding",
    "Layer",
    "Linear",
    "Measure",
    "Norm",
    "PatchEmbedding",
    "Pool",
    "RelativeBias",
    "Residual",
    "Rotary",
    "Sum",
    "TiedHead",
    "TokenModel",
    "Transformer",
    "mix",
    "shard",
    "stack",
    "static",
]
