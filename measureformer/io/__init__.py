"""Point files, checkpoints, Hugging Face weights and Flax modules."""

from measureformer.io._checkpoints import load, save
from measureformer.io._flax import from_flax, to_flax
from measureformer.io._points import read
from measureformer.io._pretrained import from_pretrained, tokenize

__all__ = ["from_flax", "from_pretrained", "load", "read", "save", "to_flax", "tokenize"]
