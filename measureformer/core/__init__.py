"""Measures, and the layers that map one measure to another."""

from measureformer.core import walk as walk
from measureformer.core._atoms import near_origin as near_origin
from measureformer.core._atoms import power_of_two as power_of_two
from measureformer.core._attention import Attention
from measureformer.core._cloud import Cloud as Cloud
from measureformer.core._compose import Cross, Residual, Sum, Transformer
from measureformer.core._encodings import RelativeBias, Rotary
from measureformer.core._layer import Layer
from measureformer.core._measure import Measure, mix, stack
from measureformer.core._measure import have_same_weights as have_same_weights
from measureformer.core._pointwise import MLP, Linear, Norm
from measureformer.core._pytree import static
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
