"""Hugging Face models, read from their files without PyTorch. Each family has one module."""

from measureformer.io._pretrained._images import prepare_image
from measureformer.io._pretrained._load import context_length, from_pretrained
from measureformer.io._pretrained._source import revision
from measureformer.io._pretrained._text import Tokens, tokenize

__all__ = ["Tokens", "context_length", "from_pretrained", "prepare_image", "revision", "tokenize"]
