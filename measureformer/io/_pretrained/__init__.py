"""Hugging Face models, read from their files without PyTorch. Each family has one module."""

from measureformer.io._pretrained._chat import as_chat
from measureformer.io._pretrained._heads import Output
from measureformer.io._pretrained._images import grey_level, prepare_image
from measureformer.io._pretrained._load import context_length, from_pretrained, whole_model
from measureformer.io._pretrained._source import commit
from measureformer.io._pretrained._text import Tokens, cutting_later, overlength, tokenize

__all__ = [
    "Output",
    "Tokens",
    "as_chat",
    "commit",
    "context_length",
    "cutting_later",
    "from_pretrained",
    "grey_level",
    "overlength",
    "prepare_image",
    "tokenize",
    "whole_model",
]
